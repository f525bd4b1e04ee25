//! The objects that a program holds, and the settings and the thread behind them. Each object keeps its parents alive, and tears down when dropped,
//! except in a forked child, whose copies belong to its parent.

mod cm;
pub(crate) mod config;
mod imitation;
mod injection;
mod memory;
mod open;
pub(crate) mod plan;
mod port_monitor;
mod progress_thread;
mod published;
mod queue_pair;
mod queues;
mod running;
pub(crate) mod settings;
#[cfg(test)]
mod tests;
mod window;

pub use crate::path::shm::lease::Lease;
pub use cm::{
    Bind, BoundPort, CmEvent, CmId, CmListener, ConnParam, Connection, Dial, Ece, Listener,
};
pub use memory::{Buffer, Region};
pub use open::{AddressHandle, Device, ProtectionDomain};
pub(crate) use progress_thread::NAME as PROGRESS_THREAD;
pub use published::{ShownNote, ShownWait, Traffic};
pub use queue_pair::QueuePair;
pub use queues::{Channel, CompletionQueue, SharedReceiveQueue};
pub use window::Window;

ferroce_driver::opaque_debug!(AddressHandle, Buffer, Device, ProtectionDomain, Region, Window);
ferroce_driver::opaque_debug!(Channel, CompletionQueue, Lease, QueuePair, SharedReceiveQueue);
ferroce_driver::opaque_debug!(
    ShownWait, Traffic, BoundPort, CmId, CmListener, Connection, Listener
);
