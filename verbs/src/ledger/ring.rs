//! The slots of a work queue, whose requests end in order.
//!
//! The queue pair fills slots and the completion queue empties them, perhaps on another thread.
//! A reset must take back the slots that are left while completions may be in the other's hands,
//! so the completion queue claims a run of slots before it empties them:
//!
//! `released <= claimed <= posted`: the completion queue owns up to `claimed`, the device from
//! there to `posted`, and the queue pair the rest. All three are `wr_id`s, so one comparison checks
//! both the ring and the place in it.

use super::{Pool, STEP, Slot, join, split};
use crossbeam_utils::CachePadded;
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

/// In `claimed`: the queue pair has taken back what was not claimed.
const CLOSED: u64 = Pool::NAMES as u64;

pub(crate) struct Ring {
    released: AtomicU64,
    /// The completion queue's copy of `claimed`.
    limit: AtomicU64,
    claimed: AtomicU64,
    slots: Box<[MaybeUninit<UnsafeCell<Slot>>]>,
    mask: u32,
    pub(crate) name: u32,
    posted: CachePadded<AtomicU64>,
}

// SAFETY: slots are `Send`, and the counts give each to one thread at a time.
unsafe impl Sync for Ring {}

impl Ring {
    #[inline(always)]
    fn slot(&self, wr_id: u64) -> *mut Slot {
        // SAFETY: the mask keeps the index below the length.
        let slot = unsafe { self.slots.get_unchecked((split(wr_id).1 & self.mask) as usize) };
        UnsafeCell::raw_get(slot.as_ptr())
    }

    /// The `wr_id` of the oldest slot that is not emptied.
    #[inline(always)]
    pub(crate) fn oldest(&self) -> u64 {
        self.released.load(Relaxed)
    }

    /// Whether `oldest`, which must be what `oldest()` gave, is claimed.
    #[inline(always)]
    pub(crate) fn is_claimed(&self, oldest: u64) -> bool {
        self.limit.load(Relaxed) != oldest
    }

    /// Whether the device has been given `wr_id`, and its slot is not emptied.
    pub(crate) fn is_posted(&self, wr_id: u64) -> bool {
        let oldest = self.oldest();
        wr_id.wrapping_sub(oldest) < self.posted.load(Acquire).wrapping_sub(oldest)
    }

    /// Claims the slots from `oldest`, which is not claimed, to `last`, which the device says has
    /// ended. It fails if the ring is closed. The device has ordered the filling of the slots
    /// before their completions.
    #[inline(always)]
    pub(crate) fn claim(&self, oldest: u64, last: u64) -> bool {
        let limit = last.wrapping_add(STEP);
        let claimed = self.claimed.compare_exchange(oldest, limit, AcqRel, Relaxed).is_ok();
        if claimed {
            self.limit.store(limit, Relaxed);
        }
        claimed
    }

    /// # Safety
    /// `oldest` must be current and claimed, and only the one completion queue may call this.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the claim makes it exclusive")]
    pub(crate) unsafe fn peek(&self, oldest: u64) -> &mut Slot {
        // SAFETY: a claimed slot is filled, and ours.
        unsafe { &mut *self.slot(oldest) }
    }

    /// Empties the oldest slot.
    ///
    /// # Safety
    /// As for `peek`.
    #[inline(always)]
    pub(crate) unsafe fn release(&self, oldest: u64) -> Slot {
        // SAFETY: a claimed slot is filled, and ours.
        let slot = unsafe { self.slot(oldest).read() };
        // Release pairs with the acquire in `room`: the slot has been read.
        self.released.store(oldest.wrapping_add(STEP), Release);
        slot
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // Slots beyond `claimed` were taken back or, if the device may still have them, leak.
        while self.is_claimed(self.oldest()) {
            // SAFETY: the slot is claimed, and nobody else has the ring.
            drop(unsafe { self.release(self.oldest()) });
        }
    }
}

/// The queue pair's end of a ring.
pub(crate) struct RingWriter {
    ring: Arc<Ring>,
    depth: u32,
    posted: u64,
    /// The first slot that was not free at the last look.
    brim: u64,
}

impl RingWriter {
    pub(crate) fn new(name: u32, depth: u32) -> Self {
        let (first, slots) = (join(name, 0), depth.next_power_of_two());
        let ring = Ring {
            released: first.into(),
            limit: first.into(),
            claimed: first.into(),
            slots: Box::new_uninit_slice(slots as usize),
            mask: slots - 1,
            name,
            posted: CachePadded::new(first.into()),
        };
        Self { ring: Arc::new(ring), depth, posted: first, brim: first }
    }

    pub(crate) fn ring(&self) -> &Arc<Ring> {
        &self.ring
    }

    #[inline(always)]
    pub(crate) fn depth(&self) -> u32 {
        self.depth
    }

    /// The slots that are free.
    #[inline(always)]
    pub(crate) fn room(&self) -> u32 {
        self.depth - split(self.posted.wrapping_sub(self.ring.released.load(Acquire))).1
    }

    /// Whether the slot that is `ahead` of the next one is free, given that those before it are.
    #[inline(always)]
    pub(crate) fn is_free(&mut self, ahead: u32) -> bool {
        self.ahead(ahead) != self.brim || {
            std::hint::cold_path();
            self.brim = self.ahead(self.room());
            self.ahead(ahead) != self.brim
        }
    }

    #[inline(always)]
    fn ahead(&self, count: u32) -> u64 {
        self.posted.wrapping_add(u64::from(count) * STEP)
    }

    /// Fills the free slot that is `ahead` of the next one, and returns its `wr_id`. Whatever was
    /// staged there before leaks.
    ///
    /// # Safety
    /// `ahead` must be below `room()`.
    #[inline(always)]
    pub(crate) unsafe fn stage(&mut self, ahead: u32, slot: Slot) -> u64 {
        let wr_id = self.ahead(ahead);
        // SAFETY: the slot is free, and so ours.
        unsafe { self.ring.slot(wr_id).write(slot) };
        wr_id
    }

    /// Gives the next `count` slots to the device. Call it before posting: a completion may be
    /// polled before the post returns.
    ///
    /// # Safety
    /// They must be staged.
    #[inline(always)]
    pub(crate) unsafe fn publish(&mut self, count: u32) {
        self.posted = self.ahead(count);
        self.ring.posted.store(self.posted, Release);
    }

    /// Takes back the last `count` slots.
    ///
    /// # Safety
    /// They must be published, and the device must not have their requests.
    pub(crate) unsafe fn retract(&mut self, count: u32) -> Vec<Slot> {
        self.posted = self.ahead(count.wrapping_neg());
        self.ring.posted.store(self.posted, Release);
        // SAFETY: no completion will claim them.
        (0..count).map(|ahead| unsafe { self.ring.slot(self.ahead(ahead)).read() }).collect()
    }

    /// Takes back every slot that is not claimed. No completion can claim one afterwards.
    ///
    /// # Safety
    /// The device must be done with them, and nothing may be staged on this writer again.
    pub(crate) unsafe fn close(&mut self) -> Vec<Slot> {
        let claimed = self.ring.claimed.fetch_or(CLOSED, AcqRel);
        // SAFETY: they are published, and the device is done with them.
        unsafe { self.retract(split(self.posted).1.wrapping_sub(split(claimed).1)) }
    }
}
