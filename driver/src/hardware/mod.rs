//! Every device that rdma-core serves: InfiniBand, RoCE, Omni-Path and iWARP.
//!
//! libibverbs and librdmacm are loaded when first needed, so a program also starts where they are
//! missing. Posts and polls go straight to the provider's classic calls, which every one has.
//!
//! | module | job |
//! | --- | --- |
//! | `library` | Loads the libraries |
//! | `discovery` | Finds the adapters, and says why some cannot be used |
//! | `description` | Turns their tables into a [`DeviceInfo`](crate::DeviceInfo) |
//! | `context`, `device` | An open device, and the contract over it |
//! | `memory`, `completions`, `shared_receives`, `queue_pair` | Its objects |
//! | `attributes` | Queue pair attributes to and from C |
//! | `posting`, `vetting` | The data path, and its detour for providers that lack something |
//! | `failures` | Turns an `errno` into its cause |
//! | `manager`, `listener`, `connection` | Connections through librdmacm |

mod attributes;
mod completions;
mod connection;
mod context;
mod description;
mod device;
mod discovery;
mod failures;
mod library;
mod listener;
mod manager;
mod memory;
mod posting;
mod queue_pair;
mod shared_receives;
mod vetting;

pub use completions::{Channel, CompletionQueue};
pub use connection::Connection;
pub use device::{AddressHandle, Device, ProtectionDomain};
pub use discovery::{Adapter, Survey, survey};
pub use listener::Listener;
pub use memory::{Region, Rights, Window};
pub use queue_pair::QueuePair;
pub use shared_receives::SharedReceiveQueue;

crate::opaque_debug!(Adapter, AddressHandle, Device, ProtectionDomain, Region, Window);
crate::opaque_debug!(Channel, CompletionQueue, QueuePair, SharedReceiveQueue);
crate::opaque_debug!(Connection, Listener);
