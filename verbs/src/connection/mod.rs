//! Connections by IP address and port.

mod cm_thread;
mod end;
mod endpoints;
mod established;
mod first_message;
mod handshake;
mod listener;
mod lookup;

pub(crate) use cm_thread::CmThread;
pub use end::ConnectionEnd;
pub(crate) use endpoints::resolved;
pub use established::Connection;
pub(crate) use first_message::FirstMessage;
pub use handshake::Connectable;
pub(crate) use handshake::Handshake;
#[cfg(feature = "tokio")]
pub(crate) use handshake::{Attempt, Connector};
pub use listener::{ConnectionRequest, Listener};
