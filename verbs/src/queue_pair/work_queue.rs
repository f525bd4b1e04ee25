//! Stages requests, with their memory in slots, and posts them together.

use crate::ledger::{Reservation, Slot};
use crate::{Memory, Refused};
use ferroce_driver::Sge;
use ferroce_driver::contract::PostError;

/// The most requests that go to the device in one call.
const BATCH: u32 = 32;

pub(super) struct WorkQueue<R> {
    pub(super) slots: Reservation,
    /// A place for each request of a batch, and `sges_each` entries for each of those.
    requests: Box<[R]>,
    sges: Box<[Sge]>,
    sges_each: usize,
}

impl<R: Copy> WorkQueue<R> {
    pub(super) fn new(slots: Reservation, sges_each: u32, blank: R) -> Self {
        let (batch, sges_each) =
            (slots.writer.depth().min(BATCH) as usize, sges_each.max(1) as usize);
        let sges = vec![Sge::default(); batch * sges_each].into();
        Self { slots, requests: vec![blank; batch].into(), sges, sges_each }
    }

    /// Whether a batch with so many requests must be posted before it takes another.
    #[inline(always)]
    pub(super) fn is_due(&self, staged: u32) -> bool {
        staged >= BATCH
    }

    /// The place for a request behind `staged` others, and for its list, if a slot is free.
    #[inline(always)]
    pub(super) fn place(&mut self, staged: u32) -> Option<(&mut R, &mut [Sge], &mut Reservation)> {
        if !self.slots.writer.is_free(staged) || staged >= BATCH {
            return None;
        }
        // SAFETY: there is a place for each slot, up to a batch, with `sges_each` entries.
        unsafe {
            std::hint::assert_unchecked(self.sges_each > 0);
            let start = staged as usize * self.sges_each;
            let sges = self.sges.get_unchecked_mut(start..start + self.sges_each);
            Some((self.requests.get_unchecked_mut(staged as usize), sges, &mut self.slots))
        }
    }

    /// Hands the first `staged` requests to `post`.
    ///
    /// # Safety
    /// They must have been staged, each with its slot, and `post` must tell truly which it posted.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        staged: u32,
        post: impl FnOnce(&mut [R]) -> Result<(), PostError>,
    ) -> Result<(), Refused> {
        // SAFETY: passed on from the caller.
        unsafe {
            self.slots.writer.publish(staged);
            match post(self.requests.get_unchecked_mut(..staged as usize)) {
                Ok(()) => Ok(()),
                Err(refusal) => Err(self.take_back(staged, refusal)),
            }
        }
    }

    #[cold]
    unsafe fn take_back(&mut self, staged: u32, refusal: PostError) -> Refused {
        // SAFETY: the device refused these.
        let slots = unsafe { self.slots.writer.retract(staged - refusal.posted as u32) };
        Refused::new(refusal.error, slots.into_iter().map(tag_and_memory).collect())
    }

    /// Takes back what was posted and has not been polled, and starts afresh.
    ///
    /// # Safety
    /// The device must be done with it.
    pub(super) unsafe fn reclaim(&mut self) -> impl Iterator<Item = (u64, Memory)> + use<R> {
        // SAFETY: passed on from the caller, and the closed writer is replaced.
        let slots = unsafe { self.slots.writer.close() };
        self.slots.renew();
        slots.into_iter().map(tag_and_memory)
    }
}

fn tag_and_memory(slot: Slot) -> (u64, Memory) {
    (slot.tag, slot.memory.open())
}
