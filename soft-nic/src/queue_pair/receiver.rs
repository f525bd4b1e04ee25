//! The consuming end of a receive queue: takes receives, finds their memory and completes them.
//! It lives under the lock of the completion queue that they complete on.

use super::Qp;
use super::receives::Receives;
use crate::completion::{Entries, Entry, Origin, Outcome};
use crate::fault::Fault;
use crate::shared::receive_ring::{Posted, ReceiveRing};
use crate::shared::story::{Culprit, Work};
use crate::spans::{Local, Run, Spans};
use ferroce_driver::{Event, Operation, Sge};
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

pub(crate) struct Receiver {
    pub(crate) qp: Arc<Qp>,
    /// Receives that have ended. For a queue of its own, the sequence number of the next.
    ended: u32,
    /// The receive that is taken and not ended. An unfinished message leaves it for the next.
    held: Option<u64>,
    sges: Vec<Sge>,
    pd: u32,
    origin: Origin,
    reported_last: bool,
}

impl Receiver {
    pub(crate) fn new(qp: &Arc<Qp>) -> Self {
        let (pd, sges, origin) = match &qp.receives {
            Receives::Own(_) => (qp.scope.pd, qp.capacity.receive_sges, Origin::Receive),
            Receives::Shared(srq) => (srq.pd, srq.shape.sges, Origin::SharedReceive),
        };
        let sges = Vec::with_capacity(sges as usize);
        Self { qp: qp.clone(), ended: 0, held: None, sges, pd, origin, reported_last: false }
    }

    #[inline]
    pub(crate) fn ended(&self) -> u32 {
        self.ended
    }

    /// Takes the next receive, unless one is held. Says whether one is held now.
    #[inline]
    pub(crate) fn claim(&mut self) -> bool {
        if self.held.is_none() {
            let mut hold = |posted: Posted<'_>| {
                self.held = Some(posted.wr_id());
                self.sges.clear();
                self.sges.extend(posted.sges());
            };
            match &self.qp.receives {
                Receives::Own(own) => own.ring.get(self.ended).map_or((), &mut hold),
                Receives::Shared(srq) => srq.take(hold),
            }
        }
        self.held.is_some()
    }

    /// Finds the first `length` bytes of the held receive. They stay registered while the
    /// completion queue's lock is held: deregistration passes through it.
    #[inline]
    pub(crate) fn find(&self, length: usize, spans: &mut Spans) -> Result<(), Fault> {
        let (keys, sges) = (self.qp.receive_cq.keys_for_responding(), self.sges.iter().copied());
        keys.check_receive(self.pd, sges, length, |_, place, run| spans.push(place.run(run)))
    }

    /// The bytes that the receive which was taken last has room for.
    pub(crate) fn room(&self) -> u32 {
        self.sges.iter().fold(0, |sum, sge| sum.saturating_add(sge.length))
    }

    /// The queue pair's own receives, unless one is held.
    #[inline(always)]
    pub(crate) fn own_ring(&self) -> Option<&ReceiveRing> {
        let (Receives::Own(own), None) = (&self.qp.receives, self.held) else { return None };
        Some(&own.ring)
    }

    /// The `wr_id` and the first entry of the next of those.
    #[inline(always)]
    pub(crate) fn peek(&self) -> Option<(u64, Sge)> {
        self.own_ring()?.first(self.ended)
    }

    /// Ends `count` receives, whose completions went straight to the program.
    #[inline(always)]
    pub(crate) fn end_polled(&mut self, count: u32, bytes: u64) {
        self.ended = self.ended.wrapping_add(count);
        let record = &self.qp.record.receives;
        record.succeeded.add(count.into());
        record.bytes.add(bytes);
        // Release pairs with the poster's acquire: the slots are no longer read.
        record.retired.store(self.ended, Release);
    }

    /// Takes, fills and ends a receive for a plain send, if its first entry holds that and is in
    /// order. Says whether it did.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    pub(crate) unsafe fn take_whole(
        &mut self,
        entries: &mut Entries,
        data: Run,
        solicited: bool,
    ) -> bool {
        let Some((wr_id, sge)) = self.peek() else {
            return false;
        };
        let place = self.qp.receive_cq.keys_for_responding().check_local(self.pd, &sge, true).ok();
        let Some(place) = place.filter(|_| data.length <= sge.length as usize) else {
            return false;
        };
        // SAFETY: as `find` says, and the caller vouches for the data.
        if unsafe { place.run(data.length).scatter(0, data) }.is_err() {
            return false;
        }
        self.held = Some(wr_id);
        let outcome = Outcome::new(Operation::RECEIVE, data.length as u32);
        self.end(entries, Ok(Outcome { solicited, ..outcome }));
        true
    }

    /// Ends the held receive.
    #[inline(always)]
    pub(crate) fn end(&mut self, entries: &mut Entries, result: Result<Outcome, Fault>) {
        let Some(wr_id) = self.held.take() else { return };
        self.ended = self.ended.wrapping_add(1);
        let record = &self.qp.record.receives;
        let (fault, outcome) = match result {
            Ok(outcome) => {
                record.succeeded.add(1);
                record.bytes.add(outcome.length.into());
                (Fault::NONE, outcome)
            }
            Err(fault) => {
                if fault != Fault::FLUSHED {
                    record.errors.add(1);
                    self.qp.record.story.blame(
                        Culprit::Receive,
                        fault,
                        Work { wr_id, length: self.room(), ..Work::default() },
                    );
                }
                (fault, Outcome::default())
            }
        };
        let (qp, retires, origin) = (self.qp.number, self.ended, self.origin);
        entries.push(Entry { wr_id, qp, retires, origin, fault, outcome });
    }

    /// Flushes every receive that is this queue pair's. Shared ones that it has not taken stay.
    pub(crate) fn flush(&mut self, entries: &mut Entries) {
        self.end(entries, Err(Fault::FLUSHED));
        if self.origin == Origin::Receive {
            while self.claim() {
                self.end(entries, Err(Fault::FLUSHED));
            }
        } else if !std::mem::replace(&mut self.reported_last, true) {
            self.qp.events.push(Event::LastReceiveReached(self.qp.number));
        }
    }

    /// Discards its own receives with no completion. A shared one that it holds is flushed.
    pub(crate) fn clear(&mut self, entries: &mut Entries) {
        self.reported_last = false;
        if self.origin == Origin::SharedReceive {
            return self.end(entries, Err(Fault::FLUSHED));
        }
        while self.claim() {
            (self.held, self.ended) = (None, self.ended.wrapping_add(1));
        }
    }
}
