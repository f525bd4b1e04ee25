//! Matches each CQE with the slot of its work request, and turns the pair into a [`Completion`].
//!
//! Slots are handed out in one place, [`Matcher::take`], which needs the first CQE to be *in
//! order*: the CQE is for the oldest slot of a cached ring. [`Matcher::slow_path_step`] handles
//! every other CQE, by rewriting the polled CQEs until the first is in order. That covers
//! unsignaled requests, shared receives, refused requests, reads on iWARP and stale CQEs.
//!
//! Two shortcuts are measured on one thread that posts and polls 8-byte messages on the soft NIC:
//!
//! - An in-order CQE skips the slow path. Without that (`Shortcuts::IN_ORDER_CQE`), a message takes
//!   1.2 times as long when posted alone, and 1.5 to 1.7 times as long in batches of 32.
//! - Rings are cached. With the lock of [`CqMembers`] for each CQE, a message takes 1.3 to 2.3
//!   times as long.

use super::Completion;
use super::poll_buffer::PollBuffer;
use super::result::{Explain, failure_of_queue_pair};
use crate::backend::dispatch;
use crate::inflight::{
    self, CqMembers, RefusedWr, RefusedWrs, Ring, RingWriter, SLOW_PATH, Slot, SlotArray, WrInfo,
};
use crate::{ConnectionEnd, raw};
use ferroce_driver::contract::CompletionQueue as _;
use ferroce_driver::{Result, Status, WorkCompletion};
use std::sync::Arc;
use std::time::Duration;

pub(crate) struct Matcher {
    pub(crate) raw: raw::CompletionQueue,
    pub(crate) cq_members: Arc<CqMembers>,
    explain: Explain,
    polled: PollBuffer,
    /// A cache of rings, indexed by the low bits of their ids.
    rings: Box<[Arc<Ring>]>,
    mask: usize,
    /// A ring of one slot, through which shared receives and refused requests pass so that they are
    /// in order. This ring also fills the unused entries of `rings`.
    transit: RingWriter,
}

impl Matcher {
    pub(super) fn new(raw: raw::CompletionQueue) -> Result<Self> {
        let rings = (raw.capacity() as usize / 8).clamp(16, 4096).next_power_of_two();
        let transit = RingWriter::new(CqMembers::TRANSIT_ID, SlotArray::new(1)?);
        Ok(Self {
            cq_members: CqMembers::new(raw.capacity()),
            explain: raw.device().explainer(),
            polled: PollBuffer::new(raw.has_timestamps),
            raw,
            rings: vec![transit.ring().clone(); rings].into(),
            mask: rings - 1,
            transit,
        })
    }

    /// Polls the device, unless polled CQEs are still waiting.
    #[inline(always)]
    pub(super) fn fetch(&mut self) -> Result<()> {
        if !self.polled.is_empty() {
            return Ok(());
        }
        dispatch!(&self.raw.backend, cq => {
            self.polled.refill(#[inline(always)] |into| cq.poll(into))?
        });
        if self.polled.is_empty() && self.cq_members.refused_wrs.any() {
            return self.fetch_refused_wrs();
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn fetch_refused_wrs(&mut self) -> Result<()> {
        self.polled.refill(|into| {
            (into[0].wr_id, into[0].status) = (RefusedWrs::WR_ID, Status::SUCCESS);
            Ok(1)
        })
    }

    /// As `fetch`, for a caller that is about to wait. Says whether a completion is ready.
    pub(super) fn is_ready(&mut self) -> Result<bool> {
        if self.polled.is_empty() {
            self.fetch()?;
            self.note_failures();
        }
        Ok(self.find_next())
    }

    /// Waits for the device to give CQEs. No polled CQE may be waiting.
    pub(super) fn wait(&mut self, timeout: Duration) -> Result<()> {
        self.polled.refill(|into| self.raw.wait(into, timeout)).map(|()| self.note_failures())
    }

    /// Ends the connection of each queue pair that has a failed CQE among the polled CQEs. A plain poll
    /// leaves that to the connection manager's thread, and so saves three instructions for each CQE.
    fn note_failures(&mut self) {
        for work in self.polled.all().iter().filter(|work| work.status != Status::SUCCESS) {
            let cause = Some(work).filter(|work| work.status != Status::FLUSHED);
            let describe = |work| ConnectionEnd::Failed(failure_of_queue_pair(work, self.explain));
            self.raw.device().note_failure(work.qp_num, || cause.map(describe));
        }
    }

    #[inline(always)]
    fn ring_for(&self, wr_id: u64) -> &Ring {
        // SAFETY: the mask keeps the index below the length.
        unsafe { self.rings.get_unchecked(wr_id as usize & self.mask) }
    }

    /// Runs the slow path until the first CQE is in order. Returns `false` if no CQE is left.
    #[inline(never)]
    pub(super) fn find_next(&mut self) -> bool {
        while let all @ [first, ..] = &*self.polled.all() {
            let (first, last) = (first.wr_id, all[all.len() - 1].wr_id);
            let ring = self.ring_for(first);
            if ring.claim_in_order(first, first == last) || ring.claim_run(first, last) {
                return true;
            }
            self.slow_path_step();
        }
        false
    }

    /// The next completion among the CQEs that have been polled.
    #[inline(always)]
    pub(super) fn take(&mut self) -> Option<Completion> {
        if self.polled.is_empty() {
            return None;
        }
        let mut work = *self.polled.first();
        let mut ring = self.ring_for(work.wr_id);
        if !ring.claim_in_order(work.wr_id, self.polled.len() == 1) {
            std::hint::cold_path();
            if !self.find_next() {
                return None;
            }
            work = *self.polled.first();
            ring = self.ring_for(work.wr_id);
        }
        // SAFETY: this is the ring's CQ, and the slot is the oldest, and claimed.
        let slot = unsafe { ring.release(work.wr_id) };
        self.polled.pop();
        Some(Completion::new(work, slot, self.explain))
    }

    /// Takes one step toward putting the first CQE in order, or discards a CQE that the program
    /// should not see.
    #[inline(never)]
    fn slow_path_step(&mut self) {
        let mut work = self.polled.all()[0];
        if work.wr_id == RefusedWrs::WR_ID {
            return self.take_refused_wr();
        }
        work.wr_id &= !SLOW_PATH;
        let (id, _) = inflight::split(work.wr_id);
        if self.ring_for(work.wr_id).id != id {
            match self.cq_members.ring(id) {
                Some(ring) => self.rings[id as usize & self.mask] = ring,
                None => return self.take_srq_receive(work),
            }
        }
        let ring = &self.rings[id as usize & self.mask];
        let oldest = ring.oldest();
        if !ring.is_posted(work.wr_id) {
            return self.skip();
        }
        if !ring.is_claimed(oldest) {
            let batch = self.polled.all().iter().map(|work| work.wr_id & !SLOW_PATH);
            let own =
                batch.filter(|&wr_id| inflight::split(wr_id).0 == id && ring.is_posted(wr_id));
            let newest = own.max_by_key(|wr_id| wr_id.wrapping_sub(oldest)).unwrap_or(work.wr_id);
            if !ring.claim(oldest, newest) {
                return self.skip();
            }
        }
        // SAFETY: this is the ring's CQ.
        unsafe { ring.release_silent(work.wr_id) };
        let oldest = ring.oldest();
        if !ring.is_claimed(oldest) {
            return;
        }
        // SAFETY: the slot is the oldest, and claimed.
        let info = unsafe { ring.info(oldest) };
        // If the CQE is for a later request, the oldest request gets a synthesized CQE first.
        let is_overtaken = oldest != work.wr_id;
        if is_overtaken {
            (work.wr_id, work.status) = (oldest, info.status_if_overtaken());
        }
        // SAFETY: as above.
        unsafe { ring.finish_read(oldest, work.status) };
        if is_overtaken {
            self.polled.push_front(work);
        } else if info.is_wake_up() {
            // SAFETY: as above.
            drop(unsafe { ring.release(oldest) });
            self.polled.all()[0].wr_id = RefusedWrs::WR_ID;
        } else if info.is_silent() && work.status == Status::SUCCESS {
            // SAFETY: as above.
            drop(unsafe { ring.release(oldest) });
            self.skip();
        } else {
            self.polled.all()[0].wr_id = oldest;
        }
    }

    /// Moves the slot of a shared receive into the transit ring. Any other CQE without a ring is
    /// stale, and is discarded.
    fn take_srq_receive(&mut self, work: WorkCompletion) {
        let (id, number) = inflight::split(work.wr_id);
        let found = self.cq_members.srq_slots(id, work.qp_num);
        let Some((mut slot, datagram)) =
            found.and_then(|(srq_slots, ud)| Some((srq_slots.take(number)?, ud)))
        else {
            return self.skip();
        };
        slot.info = WrInfo::receive(datagram);
        self.polled.all()[0].wr_id = self.put_in_transit(slot);
    }

    /// Inserts a CQE for the oldest refused request before the placeholder CQE. Discards the
    /// placeholder if no refused request is left.
    fn take_refused_wr(&mut self) {
        let Some(RefusedWr { qp, status, slot, .. }) = self.cq_members.refused_wrs.pop() else {
            return self.skip();
        };
        let mut work = WorkCompletion::default();
        (work.wr_id, work.status, work.qp_num) = (self.put_in_transit(slot), status, qp);
        self.polled.push_front(work);
    }

    /// Puts `slot` into the transit ring, and returns the slot's `wr_id` there.
    fn put_in_transit(&mut self, slot: Slot) -> u64 {
        let cached = &mut self.rings[CqMembers::TRANSIT_ID as usize & self.mask];
        if cached.id != CqMembers::TRANSIT_ID {
            *cached = self.transit.ring().clone();
        }
        self.transit.push(slot).expect("the previous slot has been handed out")
    }

    /// Discards the first CQE. The program takes an empty batch to mean an empty CQ, so after
    /// discarding the last CQE this function polls the device again. An error from that poll is
    /// ignored here, and recurs at the program's next poll.
    fn skip(&mut self) {
        self.polled.pop();
        _ = self.fetch();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, Request};

    #[test]
    fn completions_in_any_order_hand_back_each_request_once_and_none_as_a_false_success() {
        let device = Device::builder().device("soft0").open().unwrap();
        let pd = device.protection_domain().unwrap();
        let orders = (0..256).map(|code| [0, 2, 4, 6].map(|shift| code >> shift & 3));
        let orders = orders.filter(|order| (0..4).all(|place| order.contains(&place)));
        for (order, cut) in orders.flat_map(|order| (0..4).map(move |cut| (order, cut))) {
            let mut cq = device.completion_queue(256).unwrap();
            let mut qp = pd.queue_pair(&cq).build().unwrap();
            qp.connect(&qp.address()).unwrap();
            // The sends wait for a receive.
            (0..4).for_each(|tag| qp.post(Request::send(pd.buffer(1).unwrap()).tag(tag)).unwrap());
            let mut ended = Vec::new();
            for batch in [&order[..cut], &order[cut..]] {
                let feed = |into: &mut [WorkCompletion]| {
                    for (work, place) in into.iter_mut().zip(batch) {
                        (work.wr_id, work.status) = (place * inflight::STEP, Status::FLUSHED);
                    }
                    Ok(batch.len())
                };
                cq.0.polled.refill(feed).unwrap();
                ended.extend(cq.poll().unwrap().map(|done| (done.tag(), done.status())));
            }
            assert_eq!(ended, [0, 1, 2, 3].map(|tag| (tag, Status::FLUSHED)), "{order:?} {cut}");
            assert!(qp.close().unwrap().is_empty());
        }
    }
}
