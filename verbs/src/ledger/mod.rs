//! Where memory waits while the device has it.
//!
//! A request's `wr_id` names its slot: the lower half says which ledger, the upper which slot in
//! it. A ledger's name is never given out twice, so a stale completion releases nothing.

mod pool;
mod ring;
mod roster;

pub(crate) use pool::Pool;
pub(crate) use ring::{Ring, RingWriter};
pub(crate) use roster::{Reservation, Roster};

use crate::Destination;
use crate::memory::Parcel;
use ferroce_driver::Operation;

/// What the library knows of a posted request.
pub(crate) struct Slot {
    pub(crate) memory: Parcel,
    /// Keeps a datagram's address handle alive.
    pub(crate) destination: Option<Destination>,
    pub(crate) tag: u64,
    pub(crate) facts: Facts,
}

/// What a completion needs beside the memory and the tag. It is written with one store.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(crate) struct Facts {
    pub(crate) length: u32,
    pub(crate) operation: u8,
    /// Whether it is a receive that starts with a network header.
    pub(crate) datagram: bool,
    /// Whether the program does not want to hear of its success.
    pub(crate) silent: bool,
    /// So that no byte is padding.
    pub(crate) unused: u8,
}

impl Slot {
    #[inline(always)]
    pub(crate) fn receive(tag: u64, memory: Parcel, datagram: bool) -> Self {
        let operation = Operation::RECEIVE.0 as u8;
        let facts = Facts { length: 0, operation, datagram, silent: false, unused: 0 };
        Self { memory, destination: None, tag, facts }
    }
}

/// From the `wr_id` of one slot to that of the next. The slot's number wraps by itself.
pub(crate) const STEP: u64 = 1 << 32;

/// Set in the `wr_id` of a request that is silent or has a destination, and in no name.
pub(crate) const SPECIAL: u64 = 1 << 30;

/// The ledger's name and the slot's number.
#[inline(always)]
pub(crate) fn split(wr_id: u64) -> (u32, u32) {
    (wr_id as u32, (wr_id >> 32) as u32)
}

#[inline(always)]
fn join(name: u32, slot: u32) -> u64 {
    u64::from(slot) << 32 | u64::from(name)
}
