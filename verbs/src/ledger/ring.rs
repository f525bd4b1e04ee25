//! The slots of a work queue, whose requests end in order.
//!
//! The queue pair fills slots and the completion queue empties them, perhaps on another thread.
//! A reset must take back the slots that are left while completions may be in the other's hands,
//! so the completion queue claims a run of slots before it empties them:
//!
//! `released <= claimed <= posted`: the completion queue owns up to `claimed`, the device from
//! there to `posted`, and the queue pair the rest.

use super::{Slot, join};
use crossbeam_utils::CachePadded;
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// In `claimed`: the queue pair has taken back what was not claimed.
const CLOSED: u64 = 1 << 32;

pub(crate) struct Ring {
    pub(crate) name: u32,
    /// Whether its receives start with a network header.
    pub(crate) datagrams: bool,
    slots: Box<[MaybeUninit<UnsafeCell<Slot>>]>,
    posted: CachePadded<AtomicU32>,
    claimed: AtomicU64,
    released: AtomicU32,
}

// SAFETY: slots are `Send`, and the counts give each to one thread at a time.
unsafe impl Sync for Ring {}

impl Ring {
    pub(super) fn new(name: u32, depth: u32, datagrams: bool) -> Self {
        Self {
            name,
            datagrams,
            slots: Box::new_uninit_slice((depth as usize).next_power_of_two()),
            posted: CachePadded::default(),
            claimed: AtomicU64::new(0),
            released: AtomicU32::new(0),
        }
    }

    #[inline(always)]
    fn slot(&self, number: u32) -> *mut Slot {
        // SAFETY: the length is a power of two, so the mask keeps the index below it.
        let slot = unsafe { self.slots.get_unchecked(number as usize & (self.slots.len() - 1)) };
        UnsafeCell::raw_get(slot.as_ptr())
    }

    /// Claims the slots from `first`, which the device says has ended, to `last`. It fails if the
    /// ring is closed, or they are not the device's.
    #[inline(always)]
    pub(crate) fn claim(&self, first: u32, last: u32) -> bool {
        let claimed = self.claimed.load(Relaxed) as u32;
        // Acquire pairs with the release in `publish`.
        let held = self.posted.load(Acquire).wrapping_sub(claimed);
        let (first, end) = (first.wrapping_sub(claimed), last.wrapping_sub(claimed));
        let new = u64::from(last.wrapping_add(1));
        first <= end
            && end < held
            && self.claimed.compare_exchange(claimed.into(), new, AcqRel, Relaxed).is_ok()
    }

    /// Empties the oldest slot, and returns its number with it.
    ///
    /// # Safety
    /// That slot must be claimed, and only the one completion queue may call this.
    #[inline(always)]
    pub(crate) unsafe fn release(&self) -> (u32, Slot) {
        let number = self.released.load(Relaxed);
        // SAFETY: a claimed slot is filled, and ours.
        let slot = unsafe { self.slot(number).read() };
        // Release pairs with the acquire in `room`: the slot has been read.
        self.released.store(number.wrapping_add(1), Release);
        (number, slot)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // Slots beyond `claimed` were taken back or, if the device may still have them, leak.
        while *self.released.get_mut() != *self.claimed.get_mut() as u32 {
            // SAFETY: the slot is claimed, and nobody else has the ring.
            drop(unsafe { self.release() });
        }
    }
}

/// The queue pair's end of a ring.
pub(crate) struct RingWriter {
    ring: Arc<Ring>,
    depth: u32,
    posted: u32,
}

impl RingWriter {
    pub(super) fn new(ring: Arc<Ring>, depth: u32) -> Self {
        Self { ring, depth, posted: 0 }
    }

    pub(super) fn name(&self) -> u32 {
        self.ring.name
    }

    #[inline(always)]
    pub(crate) fn depth(&self) -> u32 {
        self.depth
    }

    /// The slots that are free.
    #[inline(always)]
    pub(crate) fn room(&self) -> u32 {
        self.depth - self.posted.wrapping_sub(self.ring.released.load(Acquire))
    }

    /// Fills the free slot that is `ahead` of the next one, and returns its `wr_id`. Whatever was
    /// staged there before leaks.
    ///
    /// # Safety
    /// `ahead` must be below `room()`.
    #[inline(always)]
    pub(crate) unsafe fn stage(&mut self, ahead: u32, slot: Slot) -> u64 {
        let number = self.posted.wrapping_add(ahead);
        // SAFETY: the slot is free, and so ours.
        unsafe { self.ring.slot(number).write(slot) };
        join(self.ring.name, number)
    }

    /// Gives the next `count` slots to the device. Call it before posting: a completion may be
    /// polled before the post returns.
    ///
    /// # Safety
    /// They must be staged.
    #[inline(always)]
    pub(crate) unsafe fn publish(&mut self, count: u32) {
        self.posted = self.posted.wrapping_add(count);
        self.ring.posted.store(self.posted, Release);
    }

    /// Takes back the last `count` slots.
    ///
    /// # Safety
    /// They must be published, and the device must not have their requests.
    pub(crate) unsafe fn retract(&mut self, count: u32) -> Vec<Slot> {
        self.posted = self.posted.wrapping_sub(count);
        self.ring.posted.store(self.posted, Release);
        // SAFETY: no completion will claim them.
        (0..count)
            .map(|ahead| unsafe { self.ring.slot(self.posted.wrapping_add(ahead)).read() })
            .collect()
    }

    /// Takes back every slot that is not claimed. No completion can claim one afterwards.
    ///
    /// # Safety
    /// The device must be done with them, and nothing may be staged on this writer again.
    pub(crate) unsafe fn close(&mut self) -> Vec<Slot> {
        let claimed = self.ring.claimed.fetch_or(CLOSED, AcqRel) as u32;
        // SAFETY: they are published, and the device is done with them.
        unsafe { self.retract(self.posted.wrapping_sub(claimed)) }
    }
}
