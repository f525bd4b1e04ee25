//! The memory that a process shares with its peers, and the structures in it.
//!
//! Everything here is made of atomics, for which any bit pattern is a value. No structure has a
//! lock or more than one producer, so a process that is stopped or killed at any instruction
//! leaves it usable. Readers mask every index that they find.

pub(crate) mod copy_gate;
pub(crate) mod doorbell;
pub(crate) mod heap;
pub(crate) mod index_set;
pub(crate) mod key_table;
pub(crate) mod layout;
pub(crate) mod mailbox;
pub(crate) mod receive_ring;
pub(crate) mod ring;
pub(crate) mod segment;
pub(crate) mod sleep;
pub(crate) mod story;
pub(crate) mod stretch;

// `tests/loom.rs` builds `doorbell`, `ring`, `sleep` and `stretch` over loom's atomics instead.
use std::sync::atomic;
