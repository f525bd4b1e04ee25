//! Every device that rdma-core serves: InfiniBand, RoCE, Omni-Path and iWARP.
//!
//! libibverbs and librdmacm are loaded when first needed, so a program also starts where the
//! libraries are missing. Posts and polls go straight to the provider's `post_send`, `post_recv`
//! and `poll_cq`, which every provider has. Where a provider needs more, the code asks for the
//! provider's [`Departures`](crate::Departures), and never for its name.
//!
//! | module | job |
//! | --- | --- |
//! | `library` | Loads the libraries |
//! | `discovery` | Finds the adapters, and says why some cannot be used |
//! | `description`, `trials` | What an adapter says about itself, and what only a trial shows |
//! | `context`, `device`, `events` | An open device, its implementation of the contract, and its events |
//! | `memory`, `channel`, `completions`, `shared_receives`, `queue_pair/` | The verbs objects |
//! | `held_cqes`, `unflushed`, `failed_qps` | The CQEs that the driver takes early or makes itself, and the QPs that need those |
//! | `attributes` | Queue pair attributes to and from C |
//! | `posting`, `rewriting` | The data path, and the requests that some providers need changed |
//! | `wakeup` | A descriptor that the driver can make readable too |
//! | `failures` | Turns an `errno` into its cause |
//! | `cm_id`, `listener`, `connection`, `blocking_connect` | Connections through librdmacm |

mod attributes;
mod blocking_connect;
mod channel;
mod cm_id;
mod completions;
mod connection;
mod context;
mod description;
mod device;
mod discovery;
mod events;
mod failed_qps;
mod failures;
mod held_cqes;
mod library;
mod listener;
mod memory;
mod posting;
mod queue_pair;
mod rewriting;
mod shared_receives;
mod trials;
mod unflushed;
mod wakeup;

pub use channel::Channel;
pub use completions::CompletionQueue;
pub use connection::Connection;
pub use device::{AddressHandle, Device, ProtectionDomain};
pub use discovery::{Adapter, Survey, is_drop_in, survey};
pub use listener::Listener;
pub use memory::{Region, Rights, Window};
pub use queue_pair::{PORTABLE_INLINE_BYTES, QueuePair};
pub use shared_receives::SharedReceiveQueue;

crate::opaque_debug!(Adapter, AddressHandle, Device, ProtectionDomain, Region, Window);
crate::opaque_debug!(Channel, CompletionQueue, QueuePair, SharedReceiveQueue);
crate::opaque_debug!(Connection, Listener);
