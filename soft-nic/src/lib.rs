//! RDMA devices in software: `soft0` and onward, which all of a user's processes on a host share.
//!
//! This crate is internal and may change in any release. Programs depend on `ferroce`.
//!
//! Each module imports only from the modules below it in this table. `tests/layers.rs` checks that.
//!
//! | module | job |
//! | --- | --- |
//! | `sysfs` | The device's files under `/sys` and `/dev` |
//! | `inspect` | Reads a process's shared memory from outside, for tools |
//! | `device` | The objects of the device contract, settings, connection management and the progress thread |
//! | `check` | The checker: a hostile schedule, and reports of bugs |
//! | `inject` | Failures on demand |
//! | `path` | The two ways to move a checked request: `shm` and `packet` |
//! | `link` | UDP, AF_XDP and a simulated network, with fault injection and capture |
//! | `core` | QPs, queues, keys, checks, receive matching, retries and completions |
//! | `roce` | RoCE v2, as pure state machines |
//! | `shm` | The memory that peers map, and the lock-free structures in it |
//! | `fragment` | A part of a request, and a responder's reasons to refuse one |
//! | `wc_error` | The status and the cause of a failed request |
//! | `injected_event` | What can be made to happen to a device |
//! | `packet_counter` | What is counted of packets |
//! | `profile` | The adapters that the device can imitate, and the device as programs see it |
//! | `identity` | The device's own answers to the queries |
//! | `limits` | The device's limits |
//! | `sys` | Linux and the processor |

// A module that needs `unsafe` says so at its top. `tests/layers.rs` lists those modules.
#![deny(unsafe_code)]

mod check;
mod core;
mod device;
mod fragment;
pub mod identity;
mod inject;
mod injected_event;
pub mod inspect;
mod limits;
mod link;
mod packet_counter;
mod path;
mod profile;
mod roce;
mod shm;
mod sys;
pub mod sysfs;
mod wc_error;

/// The names of the soft NIC's threads.
pub const THREAD_NAMES: [&str; 3] =
    [device::PROGRESS_THREAD, sys::UNMAP_THREAD, check::THREAD_NAME];

pub use crate::core::address::{check_reach, is_here};
pub use crate::core::event_queue::EventQueue;
pub use check::{Check, CheckSettings, Finding, FindingKind, before_free, parse_kinds};
pub use device::config::{Config, parse_chance, parse_device_count, parse_period, parse_time};
pub use device::plan::{find_device, parse_calls, parse_events};
pub use device::settings::Settings;
pub use device::{
    AddressHandle, Channel, CompletionQueue, Connection, Device, Listener, ProtectionDomain,
    QueuePair, Region, SharedReceiveQueue, Window,
};
pub use device::{Bind, BoundPort, CmEvent, CmId, CmListener, ConnParam, Dial, Ece};
pub use device::{Buffer, Lease, ShownNote, ShownWait, Traffic};
pub use ferroce_driver::{Link, parse_address, parse_addresses};
pub use inject::{
    CallFailure, Calls, Plan, ScheduledEvent, Trigger, VerbsCall, has_failed, on_device_failure,
};
pub use injected_event::InjectedEvent;
pub use limits::{DEVICES, NAME, default_owner, describe, device_name};
pub use link::faults::Faults;
pub use profile::{Presentation, Profile, parse_device_name};
pub use roce::cm::PortSpace;
#[cfg(fuzzing)]
pub use roce::fuzz;
pub use sys::valgrind;
pub use sys::xdp::Rings;
pub use sys::{Generation, Next, PerProcess, Thread, limit_to_raise, monotonic_time};
pub use sys::{before_unmapping, expect_unmapping, is_registered, may_be_shared, unmapping_by};
pub use sys::{without_cancellation, without_fork};
