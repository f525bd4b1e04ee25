//! An RDMA device in software: `soft0`, one device for all of a user's processes on a host.
//!
//! This crate is internal and may change in any release. Programs depend on `ferroce`.
//!
//! | module | job |
//! | --- | --- |
//! | `objects` | The device and its objects, as the contract wants them |
//! | `queue_pair` | States, work queues and completion rules, whatever the path |
//! | `completion` | Completion queues, and the queues of events that descriptors signal |
//! | `local` | The data path between queue pairs on one host |
//! | `roce`, `wire` | The data path by packets: its state machines, and its sockets |
//! | `nic` | What a process has once: its tables, its peers and its agent thread |
//! | `shared` | The memory that peers map, and the lock-free structures in it |
//! | `inspect` | Reads that memory from outside, for tools |
//! | `os` | Every call to the operating system |

mod cache;
mod completion;
mod fault;
pub mod inspect;
mod limits;
mod local;
mod nic;
mod objects;
mod opening;
mod os;
mod piece;
mod queue_pair;
mod roce;
mod shared;
mod spans;
mod spin_lock;
mod summed_copy;
mod wire;
mod wishes;

/// The names of the soft NIC's threads.
pub const THREAD_NAMES: [&str; 2] = [nic::AGENT, os::UNMAP_THREAD];

pub use completion::EventQueue;
pub use limits::{NAME, describe};
pub use nic::limit_to_raise;
pub use objects::{
    AddressHandle, Channel, CompletionQueue, Connection, Device, Listener, PortHold,
    ProtectionDomain, QueuePair, Region, SharedReceiveQueue, Window,
};
pub use opening::{Settings, check_reach, describe_with, is_here};
pub use os::xdp::Rings;
pub use os::{Generation, Next, PerProcess, Thread, without_cancellation, without_fork};
pub use os::{before_unmapping, expect_unmapping, is_registered, may_be_shared, unmapping_by};
pub use roce::faults::Faults;
#[cfg(fuzzing)]
pub use roce::fuzz;
pub use wishes::{Link, Wishes, parse_address, parse_chance, parse_period, parse_time};
