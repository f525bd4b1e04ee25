//! What a send queue and a receive queue have in common: staging a batch of work requests (WRs)
//! with their slots, posting the batch, and taking back the WRs that the device refuses.

use crate::inflight::{POST_BATCH, RefusedWr, Reservation, SLOW_PATH, Slot, WrInfo};
use crate::{Memory, Refused, raw};
use ferroce_driver::contract::PostError;
use ferroce_driver::{Error, QpAttributes, QpNumber, QpState, Reserve, Result, Sge, Status};

pub(super) struct WorkQueue<R> {
    pub(super) slots: Reservation,
    /// One WR for each request of a batch. `sges` has `sges_each` SGEs for each of these WRs.
    requests: Reserve<R>,
    sges: Reserve<Sge>,
    sges_each: usize,
}

impl<R: Copy> WorkQueue<R> {
    /// # Safety
    /// All-zero bytes must be a valid `R`.
    pub(super) unsafe fn new(slots: Reservation, sges_each: u32) -> Result<Self> {
        let (batch, sges_each) =
            (slots.writer.depth().min(POST_BATCH) as usize, sges_each.max(1) as usize);
        let (requests, sges) = (Reserve::new(batch)?, Reserve::new(batch * sges_each)?);
        Ok(Self { slots, requests, sges, sges_each })
    }

    /// Whether a batch of `staged` requests must be posted before another request is added.
    #[inline(always)]
    pub(super) fn is_batch_full(&self, staged: u32) -> bool {
        staged >= POST_BATCH
    }

    /// The WR and the SGL for the request that follows `staged` others. `None` if no slot is free.
    #[inline(always)]
    pub(super) fn next_request(
        &mut self,
        staged: u32,
    ) -> Option<(&mut R, &mut [Sge], &mut Reservation)> {
        if !self.slots.writer.is_free(staged) || staged >= POST_BATCH {
            return None;
        }
        // SAFETY: there is a WR with `sges_each` SGEs for each slot, up to the size of a batch.
        unsafe {
            std::hint::assert_unchecked(self.sges_each > 0);
            let start = staged as usize * self.sges_each;
            let sges = std::slice::from_raw_parts_mut(self.sges.start().add(start), self.sges_each);
            Some((&mut *self.requests.start().add(staged as usize), sges, &mut self.slots))
        }
    }

    /// Hands the first `staged` requests to `post`.
    ///
    /// # Safety
    /// The requests must have been staged, each with its slot. `post` must report correctly how
    /// many requests it has posted.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        staged: u32,
        post: impl FnOnce(&mut [R]) -> Result<(), PostError>,
    ) -> Result<(), Refused> {
        // SAFETY: passed on from the caller.
        unsafe {
            post(self.publish(staged)).map_err(
                #[inline(always)]
                |refusal| self.take_back(staged, refusal),
            )
        }
    }

    /// # Safety
    /// `staged` requests must have been staged, each with its slot.
    #[inline(always)]
    unsafe fn publish(&mut self, staged: u32) -> &mut [R] {
        // SAFETY: passed on from the caller.
        unsafe {
            self.slots.writer.publish(staged);
            std::slice::from_raw_parts_mut(self.requests.start(), staged as usize)
        }
    }

    /// As `post`, for a batch that is being dropped, so that no caller can be given an error.
    /// Requests that `qp` refuses fail as any request does: they complete with an error, and `qp`
    /// enters the error state.
    ///
    /// # Safety
    /// As for `post`. `make_empty` must remove all memory from a request, and set the request's
    /// `wr_id`.
    #[inline(never)]
    pub(super) unsafe fn post_dropped(
        &mut self,
        qp: &mut raw::QueuePair,
        staged: u32,
        post: unsafe fn(&mut raw::QueuePair, &mut [R]) -> Result<(), PostError>,
        make_empty: impl FnOnce(&mut R, u64),
    ) {
        // SAFETY: passed on from the caller.
        let Err(PostError { posted, error }) = (unsafe { post(qp, self.publish(staged)) }) else {
            return;
        };
        // SAFETY: the device refused these requests.
        let slots = unsafe { self.slots.writer.retract(staged - posted as u32) };
        let fail = |qp: &mut raw::QueuePair| qp.modify(&QpAttributes::to(QpState::Error)).is_ok();
        // iWARP devices do not complete what is posted in the error state.
        let fails_last = qp.device().is_iwarp();
        let can_wake = (fails_last || fail(qp)) && !slots.is_empty();
        self.report(qp.number(), error, slots);

        // Only a CQE can wake a thread that sleeps on the completion queue, so the device gets an
        // empty request to complete. The empty request takes the slot and the UD address of the
        // first refused request.
        let wake_up = Slot::new(Memory::None, 0, WrInfo::WAKE_UP_WR);
        if can_wake && let Some(wr_id) = self.slots.writer.push(wake_up) {
            // SAFETY: request `posted` was staged, and the empty request has its slot.
            unsafe {
                let mut request = *self.requests.start().add(posted);
                make_empty(&mut request, wr_id | SLOW_PATH);
                if let Err(refusal) = post(qp, &mut [request]) {
                    // Without the wake-up, the next poll still finds the refused requests.
                    drop(self.take_back(1, refusal));
                }
            }
        }
        if fails_last {
            fail(qp);
        }
    }

    /// Passes `slots` to the completion queue, which reports the first with `error` and the rest as
    /// flushed.
    fn report(&self, qp: QpNumber, error: Error, slots: Vec<Slot>) {
        let (ring, mut error) = (self.slots.writer.ring().id, Some(error));
        self.slots.refused_wrs().extend(slots.into_iter().map(|slot| {
            let (status, memory) = match error.take() {
                Some(error) => (Status::LOCAL_OPERATION, slot.memory.with_refusal(error)),
                None => (Status::FLUSHED, slot.memory),
            };
            RefusedWr { ring, qp, status, slot: Slot { memory, ..slot } }
        }));
    }

    /// # Safety
    /// The last `staged` slots must be those of the post that was refused.
    #[cold]
    pub(super) unsafe fn take_back(&mut self, staged: u32, refusal: PostError) -> Refused {
        // SAFETY: the device refused these requests.
        let slots = unsafe { self.slots.writer.retract(staged - refusal.posted as u32) };
        Refused::new(refusal.error, slots.into_iter().map(tag_and_memory).collect())
    }

    /// Takes back the tag and the memory of each request whose completion has not been polled. That
    /// includes the requests that were refused in a dropped batch.
    ///
    /// # Safety
    /// The device must be done with the requests, and nothing may be staged until the slots are
    /// renewed.
    pub(super) unsafe fn reclaim(&mut self) -> impl Iterator<Item = (u64, Memory)> + use<R> {
        // SAFETY: passed on from the caller.
        let slots = unsafe { self.slots.writer.close() };
        let refused = self.slots.refused_wrs().take_back(self.slots.writer.ring().id);
        let posted = slots.into_iter().filter(|slot| !slot.info.is_wake_up());
        posted.chain(refused).map(tag_and_memory)
    }
}

fn tag_and_memory(slot: Slot) -> (u64, Memory) {
    (slot.tag, slot.memory.unpack())
}
