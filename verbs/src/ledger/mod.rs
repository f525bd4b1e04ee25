//! Where memory waits while the device has it.
//!
//! A request's `wr_id` names its slot: the upper half says which ledger, the lower which slot in
//! it. A ledger's name is never given out twice, so a stale completion releases nothing.

mod pool;
mod ring;
mod roster;

pub(crate) use pool::Pool;
pub(crate) use ring::{Ring, RingWriter};
pub(crate) use roster::{Reservation, Roster};

use crate::{Destination, Memory};
use ferroce_driver::Operation;

/// What the library knows of a posted request.
pub(crate) struct Slot {
    pub(crate) memory: Memory,
    /// Keeps a datagram's address handle alive.
    pub(crate) _destination: Option<Destination>,
    pub(crate) tag: u64,
    pub(crate) length: u32,
    pub(crate) operation: u8,
    /// Whether the program asked for a completion.
    pub(crate) signaled: bool,
}

impl Slot {
    #[inline(always)]
    pub(crate) fn receive(tag: u64, memory: Memory) -> Self {
        let operation = Operation::RECEIVE.0 as u8;
        Self { memory, _destination: None, tag, length: 0, operation, signaled: true }
    }
}

/// The ledger's name and the slot's number.
#[inline(always)]
pub(crate) fn split(wr_id: u64) -> (u32, u32) {
    ((wr_id >> 32) as u32, wr_id as u32)
}

#[inline(always)]
fn join(name: u32, slot: u32) -> u64 {
    u64::from(name) << 32 | u64::from(slot)
}
