//! The memory that a process shares with its peers, and the structures in that memory.
//!
//! Everything here is made of atomics, for which any bit pattern is a value. No structure has a
//! lock, so a process that is stopped or killed at any instruction leaves each structure usable.
//! Readers mask every index that they find.

#![allow(unsafe_code)]

pub(crate) mod claims;
pub(crate) mod copy_gate;
pub(crate) mod debug_state;
pub(crate) mod doorbell;
pub(crate) mod hazard;
pub(crate) mod heap;
pub(crate) mod index_set;
pub(crate) mod key_entry;
pub(crate) mod key_table;
pub(crate) mod layout;
pub(crate) mod lease_table;
pub(crate) mod message_ring;
pub(crate) mod notifier;
pub(crate) mod receive_ring;
pub(crate) mod recv_run;
pub(crate) mod ring;
pub(crate) mod segment;
pub(crate) mod sleep;
pub(crate) mod stream_flag;
pub(crate) mod this_process;

// `tests/loom` builds the files that use `super::atomic` over loom's atomics instead.
use std::sync::atomic;
