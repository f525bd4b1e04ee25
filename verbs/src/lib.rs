//! Safe, fast RDMA verbs, with a software NIC that needs no root and no kernel module.
//!
//! ```
#![doc = include_str!("../examples/hello.rs")]
//! ```
//!
//! # How it stays safe
//!
//! - **Buffers move.** Posting a [`Request`] moves its [`Buffer`] into the queue pair. The
//!   [`Completion`] hands the buffer back, and so does a [`Refused`] post.
//! - **Memory that peers can reach is its own type.** [`ExposedMemory`] is copied in and out, and
//!   never lends out its bytes.
//! - **Every request completes**, unless it is made [unsignaled](Request::unsignaled). A queue pair
//!   reserves its room in the [`CompletionQueue`], which therefore cannot overflow.
//! - **Objects drop in any order.** Each object keeps what it needs alive.
//!
//! Posting and polling allocate nothing, unless a sink must be registered first. The [`raw`] layer
//! takes addresses and keys instead.
//!
//! The `tokio` feature adds `AsyncCompletionQueue`, and async ways to connect and accept.

mod address;
#[cfg(feature = "tokio")]
mod asynchronous;
mod backend;
mod by_value_arc;
mod completion;
mod connection;
mod destination;
mod device;
mod inflight;
mod memory;
mod protection_domain;
mod queue_pair;
pub mod raw;
mod refused;
mod request;
mod shared_receive_queue;
#[doc(hidden)]
pub mod tool_note;

pub use address::QpAddress;
#[cfg(feature = "tokio")]
pub use asynchronous::AsyncCompletionQueue;
pub use completion::{
    Completion, CompletionChannel, CompletionQueue, CompletionQueueBuilder, Completions,
};
pub use connection::{Connectable, Connection, ConnectionRequest, Listener};
pub use destination::Destination;
pub use device::{Device, DeviceBuilder, Injector, Link, Near, devices, unusable_devices};
pub use ferroce_driver::{
    Access, Capabilities, Capacity, Counters, DeviceInfo, DeviceKind, Error, ErrorKind, Event,
    GRH_BYTES, Gid, GidEntry, GidType, GlobalRoute, Limits, LinkLayer, Mtu, Notify, Operation,
    Path, PortInfo, PortState, Psn, QpAttributes, QpNumber, QpState, QueueId, RemoteKey, Result,
    Status, Transport, WindowType,
};
#[doc(hidden)]
pub use ferroce_driver::{ErrorDescription, Shortcuts};
pub use ferroce_soft_nic::{Check, Finding, FindingKind, InjectedEvent, VerbsCall};
pub use memory::{
    Buffer, DmaBuffer, ExposedMemory, Exposure, FrozenBuffer, MappedMemory, Memory, MemoryWindow,
    RegisterError, RemoteSlice, Sink, Source,
};
pub use protection_domain::ProtectionDomain;
pub use queue_pair::{QueuePair, QueuePairBuilder, ReceiveBatch, SendBatch};
pub use refused::Refused;
pub use request::Request;
pub use shared_receive_queue::SharedReceiveQueue;
#[doc(hidden)]
pub use {
    ferroce_driver::parse_number,
    ferroce_soft_nic::{parse_address, parse_chance, parse_period, parse_time},
};
