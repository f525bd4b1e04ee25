//! The objects that a program holds. Each keeps its parents alive, and tears down when dropped,
//! except in a forked child, whose copies belong to its parent.

mod device;
mod memory;
mod queues;

pub use device::{AddressHandle, Device, ProtectionDomain};
pub use memory::{Region, Window};
pub use queues::{Channel, CompletionQueue, QueuePair, SharedReceiveQueue};

macro_rules! opaque_debug {
    ($($name:ident),*) => {
        $(impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        })*
    };
}

opaque_debug!(AddressHandle, Device, ProtectionDomain, Region, Window);
opaque_debug!(Channel, CompletionQueue, QueuePair, SharedReceiveQueue);
