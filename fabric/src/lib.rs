//! Ranks, windows, messages and collectives over RDMA, on adapters and on the soft NIC alike.
//!
//! ```
#![doc = include_str!("../examples/ring.rs")]
//! ```
//!
//! - A [`Job`] is a set of ranks. Each thread of a rank works through an [`Endpoint`] of its own.
//! - A [`Window`] is memory on every rank that all ranks may put to, get from and accumulate into.
//! - A plain slice is free again when the call returns. An [`Array`] is used in place, until the
//!   operation completes.
//! - Collectives run among all ranks, or among a [`Group`].
//! - Any call that waits can have a deadline: see [`Endpoint::within`].
//! - Every operation reports how it ended: see [`Posted`].
//! - When a rank dies, every operation that involves the rank fails with an [`Error`] that names
//!   it.
//!
//! Most examples hide their set-up: they run on both ranks of `Job::builder().run(2, ..)`. There,
//! `job` is the [`Job`], `endpoint` is endpoint 0, `rank` is this rank, and `peer` is the other rank.

// Each module imports only from those to its right:
// job > endpoint > window > worker > engine > control > memory > job_info, and then the leaves.
mod address;
mod collective_call;
mod completion;
mod control;
mod endpoint;
mod engine;
mod error;
mod group;
mod job;
mod job_info;
mod launch;
mod memory;
mod progress;
mod sleep;
#[doc(hidden)]
pub mod status;
mod window;
mod worker;

pub use address::Address;
pub use completion::{Completion, Envelope};
pub use endpoint::{Collectives, Counter, Endpoint, Lock, LockGuard, Posted, Request};
pub use error::{Error, ErrorKind, Result};
pub use group::Group;
pub use job::{Job, JobBuilder};
pub use launch::launch;
#[doc(hidden)]
pub use launch::{Launcher, find as find_launcher};
pub use memory::{Array, Element, Op, Part, Sink, Source};
pub use progress::Progress;
pub use window::{Remote, Window};
