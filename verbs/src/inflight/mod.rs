//! Holds the memory of each work request (WR) in flight, from its post until its CQE is polled.
//!
//! Each WR has a [`Slot`], which its `wr_id` identifies. The slots of a send or receive queue form
//! a [`Ring`], and those of a shared receive queue form an [`SrqSlots`]. A completion queue finds
//! both through its [`CqMembers`].
//!
//! A completion queue never gives two rings the same id, so a stale CQE releases no memory. The ids
//! of SRQs repeat only after 2^30 SRQs.

mod cq_members;
mod refused_wrs;
mod ring;
mod slot_array;
mod srq_slots;
mod wr_id;

pub(crate) use cq_members::{CqMembers, Reservation};
pub(crate) use refused_wrs::{RefusedWr, RefusedWrs};
pub(crate) use ring::{Ring, RingWriter};
pub(crate) use slot_array::SlotArray;
pub(crate) use srq_slots::SrqSlots;
pub(crate) use wr_id::{SLOW_PATH, STEP, split};

use crate::Memory;
use crate::memory::{PackedMemory, ReadSink};
use ferroce_driver::{Operation, Status};
use std::sync::atomic;

/// The most WRs that go to the device in one post.
pub(crate) const POST_BATCH: u32 = 32;

/// The state of one posted WR. Each slot has its own cache line.
#[repr(align(64))]
pub(crate) struct Slot {
    pub(crate) memory: PackedMemory,
    pub(crate) tag: u64,
    pub(crate) info: WrInfo,
    /// For a read on iWARP, the memory into which the Read Response arrives.
    pub(crate) read_sink: Option<Box<ReadSink>>,
}

const _: () = assert!(size_of::<Slot>() == 64);

impl Slot {
    #[inline(always)]
    pub(crate) fn new(memory: Memory, tag: u64, info: WrInfo) -> Self {
        Self { memory: PackedMemory::new(memory), tag, info, read_sink: None }
    }

    /// Ends the peer's access for a read on iWARP, and fills the read's buffers if the read has
    /// succeeded.
    pub(crate) fn finish_read(&mut self, status: Status) {
        if let Some(sink) = self.read_sink.take() {
            let mut memory =
                std::mem::replace(&mut self.memory, PackedMemory::new(Memory::None)).unpack();
            sink.finish(&mut memory, status);
            self.memory = PackedMemory::new(memory);
        }
    }
}

/// What a completion must know about its WR, besides the memory and the tag. A failed CQE reports
/// none of this.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(crate) struct WrInfo {
    pub(crate) length: u32,
    /// The operation in the low byte, and the flags above that byte.
    bits: u32,
}

impl WrInfo {
    /// The WR is a receive on a UD queue pair.
    const DATAGRAM: u32 = 1 << 8;
    /// The WR is unsignaled and holds no memory, so the program gets no completion for a success.
    const SILENT: u32 = 1 << 9;
    /// Neither the program nor the library has asked the device for a CQE.
    const UNSIGNALED: u32 = 1 << 10;
    const WAKE_UP: u32 = 1 << 11;

    /// The library's own empty WR, whose CQE wakes the completion queue to look at [`RefusedWrs`].
    pub(crate) const WAKE_UP_WR: Self =
        Self { length: 0, bits: Self::WAKE_UP | Self::SILENT | Self::UNSIGNALED };

    pub(crate) fn is_wake_up(self) -> bool {
        self.bits & Self::WAKE_UP != 0
    }

    #[inline(always)]
    pub(crate) fn request(operation: Operation, length: u32, signaled: bool, silent: bool) -> Self {
        let flags =
            if signaled { 0 } else { Self::UNSIGNALED } | if silent { Self::SILENT } else { 0 };
        Self { length, bits: operation.0 | flags }
    }

    /// The same request, after the library has asked the device for its CQE.
    pub(crate) fn signaled(self) -> Self {
        Self { bits: self.bits & !Self::UNSIGNALED, ..self }
    }

    /// The WR's status if a later WR's CQE has arrived without a CQE for this WR.
    #[inline(always)]
    pub(crate) fn status_if_overtaken(self) -> Status {
        if self.bits & Self::UNSIGNALED != 0 { Status::SUCCESS } else { Status::FLUSHED }
    }

    /// Whether the program gets no completion for this WR if a later WR's CQE arrives first.
    #[inline(always)]
    pub(crate) fn needs_no_completion(self) -> bool {
        self.is_silent() && self.status_if_overtaken() == Status::SUCCESS
    }

    #[inline(always)]
    pub(crate) fn receive(datagram: bool) -> Self {
        Self { length: 0, bits: Operation::RECEIVE.0 | if datagram { Self::DATAGRAM } else { 0 } }
    }

    #[inline(always)]
    pub(crate) fn operation(self) -> Operation {
        Operation(self.bits % Self::DATAGRAM)
    }

    /// Whether the WR is a receive that starts with a network header.
    #[inline(always)]
    pub(crate) fn is_datagram(self) -> bool {
        self.bits & Self::DATAGRAM != 0
    }

    /// Whether a success of this WR is hidden from the program.
    #[inline(always)]
    pub(crate) fn is_silent(self) -> bool {
        self.bits & Self::SILENT != 0
    }
}

#[cfg(test)]
mod tests {
    use super::wr_id::{SRQ, join};
    use super::*;

    #[test]
    fn a_closed_ring_claims_no_kind_of_wr_id() {
        let mut writer = RingWriter::new(5, SlotArray::new(4).unwrap());
        // SAFETY: nothing was posted.
        unsafe { writer.close() };
        for id in [5, 5 | SLOW_PATH as u32, 5 | SRQ] {
            assert!(!writer.ring().claim_in_order(join(id, 0), true), "{id:#x}");
        }
    }
}
