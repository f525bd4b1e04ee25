//! A message ring in a block of the shared heap: the data area, a header, and the slots. The data
//! area comes first, because copies between equal offsets in a page are the fastest.

use super::claims::Claims;
use super::heap::{Block, Heap};
use super::ring::{ConsumerPosition, DATA_BYTES, Slot};
use super::segment::{Plain, Segment, View};
use crate::sys;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

/// Written by the consumer.
#[repr(C, align(128))]
pub(crate) struct Replies {
    pub(crate) progress: ConsumerPosition,
    /// The sequence number of the last bounced message that failed, above its `WcError`; or zero.
    pub(crate) failure: AtomicU64,
    /// The sequence number of the next receive.
    pub(crate) receives: AtomicU32,
    /// Whether a thread of the program, and not the progress thread, served the last bounced message.
    pub(crate) polled: AtomicU32,
}

/// Written by the producer.
#[repr(C, align(128))]
pub(crate) struct Sender {
    /// The PSN of the requester's next request.
    pub(crate) psn: AtomicU32,
    /// The number of the requester's next slot.
    pub(crate) slot: AtomicU32,
    /// Whether the requester has ever had a request.
    pub(crate) has_started: AtomicU32,
}

/// Written by the consumer, and rarely.
#[repr(C, align(128))]
pub(crate) struct Hints {
    /// Whether the consumer paces its looks at the ring.
    pub(crate) is_paced: AtomicU32,
}

#[repr(C)]
pub(crate) struct Head {
    pub(crate) replies: Replies,
    pub(crate) sender: Sender,
    pub(crate) claims: Claims,
    pub(crate) hints: Hints,
}

// SAFETY: the type has only atomics.
unsafe impl Plain for Head {}
// SAFETY: the type has only atomics.
unsafe impl Plain for Slot {}
// SAFETY: the type is an atomic.
unsafe impl Plain for AtomicU8 {}

pub(crate) struct MessageRing {
    pub(crate) head: View<Head>,
    pub(crate) slots: View<[Slot]>,
    data: View<[AtomicU8]>,
}

impl MessageRing {
    /// A new ring in this process's heap. `slots` is a power of two.
    pub(crate) fn allocate(heap: &Arc<Heap>, slots: u32) -> io::Result<(Block, Self)> {
        let bytes = size_of::<Head>() + slots as usize * size_of::<Slot>() + DATA_BYTES as usize;
        let block = heap.allocate(bytes)?;
        let ring = Self::at(&heap.segment, block.offset(), slots).expect("the block holds it");
        Ok((block, ring))
    }

    pub(crate) fn at(segment: &Arc<Segment>, offset: u64, slots: u32) -> Option<Self> {
        let data = segment.view(offset, DATA_BYTES as usize)?;
        let offset = offset + u64::from(DATA_BYTES);
        let head = segment.view::<Head>(offset, 1)?.map(|one| &one[0]);
        let offset = offset + size_of::<Head>() as u64;
        let slots = segment.view(offset, slots.is_power_of_two().then_some(slots as usize)?)?;
        Some(Self { head, slots, data })
    }

    /// Faults the data area in. The first page faults of a long chunk would look like a peer that has stalled.
    #[cold]
    pub(crate) fn populate(&self) {
        _ = sys::populate(
            NonNull::slice_from_raw_parts(NonNull::from(&*self.data).cast(), self.data.len()),
            true,
        );
    }

    /// The `length` bytes at `position` in the data area, unless they would run off its end.
    #[inline]
    pub(crate) fn data(&self, position: u32, length: u32) -> Option<&[AtomicU8]> {
        self.data[(position % DATA_BYTES) as usize..].get(..length as usize)
    }
}
