//! The objects that a program holds. Each keeps its parents alive, and tears down when dropped,
//! except in a forked child, whose copies belong to its parent.

mod connection;
mod device;
mod memory;
mod queues;

pub use connection::{Connection, Listener, PortHold};
pub use device::{AddressHandle, Device, ProtectionDomain};
pub use memory::{Region, Window};
pub use queues::{Channel, CompletionQueue, QueuePair, SharedReceiveQueue};

ferroce_driver::opaque_debug!(AddressHandle, Device, ProtectionDomain, Region, Window);
ferroce_driver::opaque_debug!(Channel, CompletionQueue, QueuePair, SharedReceiveQueue);
ferroce_driver::opaque_debug!(Connection, Listener, PortHold);
