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
//! Two layers are built on these types: [`transfer`] moves lists of blocks over several devices, and a
//! [`Server`] serves many clients through one shared receive queue.
//!
//! # The examples
//!
//! The examples in these pages run on the soft NIC. They hide their set-up, which provides these names:
//!
//! | name | what it is |
//! | --- | --- |
//! | `device`, `pd` | The [`Device`] `soft0`, and a [`ProtectionDomain`] |
//! | `qp`, `peer` | Two RC queue pairs, connected as the example of [`QueuePair`] shows |
//! | `cq`, `peer_cq` | The completion queues of `qp` and of `peer` |
//! | `listener`, `client_qp` | A [`Listener`], and the queue pair of a client that connects to the listener |
//! | `timeout` | A [`Duration`](std::time::Duration) |
//!
//! # Features
//!
//! - `tokio` adds `AsyncCompletionQueue`, and async ways to connect, accept and wait for events.
//! - `soft-nic`, which is on by default, has the software NIC. Without it a program runs only on adapters.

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
mod poller;
mod protection_domain;
mod queue_pair;
pub mod raw;
mod refused;
mod request;
mod server;
mod shared_receive_queue;
#[doc(hidden)]
pub mod tool_note;
pub mod transfer;
mod watched;

pub use address::QpAddress;
#[cfg(feature = "tokio")]
pub use asynchronous::AsyncCompletionQueue;
pub use completion::{
    Completion, CompletionChannel, CompletionQueue, CompletionQueueBuilder, Completions,
};
pub use connection::{Connectable, Connection, ConnectionEnd, ConnectionRequest, Listener};
pub use destination::Destination;
#[cfg(feature = "soft-nic")]
pub use device::Injector;
pub use device::{Device, DeviceBuilder, Near, devices, unusable_devices};
pub use ferroce_driver::{
    Access, Capabilities, Capacity, Counters, DeviceInfo, DeviceKind, Error, ErrorKind, Event,
    GRH_BYTES, Gid, GidEntry, GidType, GlobalRoute, Limits, Link, LinkLayer, Mtu, Notify,
    Operation, Path, PortInfo, PortState, Psn, QpAttributes, QpNumber, QpState, QueueId, RemoteKey,
    Result, Status, Transport, WindowType,
};
#[doc(hidden)]
pub use ferroce_driver::{CacheBypass, ErrorDescription, Shortcuts, parse_address, parse_number};
#[cfg(feature = "soft-nic")]
pub use ferroce_soft_nic::{Check, Finding, FindingKind, InjectedEvent, VerbsCall};
#[cfg(feature = "soft-nic")]
#[doc(hidden)]
pub use ferroce_soft_nic::{parse_chance, parse_period, parse_time};
pub use memory::{
    Buffer, BufferPool, BufferRange, DmaBuffer, ExposedMemory, Exposure, FrozenBuffer,
    MappedMemory, Memory, MemoryWindow, Number, RegisterError, RemoteSlice, Sink, Source,
};
pub use protection_domain::ProtectionDomain;
pub use queue_pair::{QueuePair, QueuePairBuilder, ReceiveBatch, SendBatch};
pub use refused::Refused;
pub use request::Request;
pub use server::{Client, Server, ServerBuilder, ServerEvent};
pub use shared_receive_queue::SharedReceiveQueue;
