//! Completions, the queues that they arrive in, and the channels that those notify.

mod channel;
mod fetched;
mod matcher;
mod queue;
mod result;

pub use channel::CompletionChannel;
pub use queue::{CompletionQueue, Completions};
pub use result::Completion;
