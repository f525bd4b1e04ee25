//! The consuming end of a receive queue: the one place where a receive is matched, filled and completed.

use super::cq::{Cqe, Origin, Outcome};
use super::data_path::DataPath;
use super::qp::Qp;
use super::sgl::{IoVec, Sgl};
use super::target::Target;
use crate::fragment::Nak;
use crate::shm::debug_state::{ErrorSource, Work};
use crate::shm::receive_ring::{ReceiveRing, RecvWqe};
use crate::wc_error::{Cause, WcError};
use ferroce_driver::{Departures, Event, Operation};
use std::sync::Arc;

/// It lives under the lock of the QP's receive CQ.
pub(super) struct Receiver<P: DataPath> {
    pub(super) qp: Arc<Qp<P>>,
    /// The QP's own receives, or the one that the QP has taken from its SRQ.
    ring: ReceiveRing,
    /// The sequence number of the next receive. A message that is cut short leaves its receive for
    /// the next message.
    next: u32,
    pd: u32,
    origin: Origin,
    /// Whether the error state has raised `LastReceiveReached`.
    has_reported_last: bool,
    /// Whether the RTR state has raised `CommunicationEstablished`.
    pub(super) is_established: bool,
}

impl<P: DataPath> Receiver<P> {
    pub(super) fn new(qp: &Arc<Qp<P>>, ring: ReceiveRing) -> Self {
        let (pd, origin) = match qp.receive_queue.srq() {
            Some(srq) => (srq.pd, Origin::SharedReceive),
            None => (qp.scope.pd, Origin::Receive),
        };
        let qp = qp.clone();
        Self { qp, ring, next: 0, pd, origin, has_reported_last: false, is_established: false }
    }

    /// The next receive, which is taken from the SRQ if need be.
    #[inline(always)]
    pub(super) fn claim(&self) -> Option<RecvWqe<'_>> {
        if self.origin == Origin::SharedReceive {
            self.take_from_srq();
        }
        self.ring.get(self.next)
    }

    #[inline(never)]
    fn take_from_srq(&self) {
        if let (Some(srq), None) = (self.qp.receive_queue.srq(), self.ring.get(self.next)) {
            srq.take(&self.qp.record, |wqe| self.ring.publish_copy(self.next, wqe));
        }
    }
}

impl<P: DataPath> Target<'_, '_, P> {
    /// The sequence number of the next receive.
    #[inline]
    pub(crate) fn next_receive(&self) -> u32 {
        self.receiver.next
    }

    /// Whether the QP's own queue has `count` receives, which is not zero.
    pub(crate) fn has_receives(&self, count: u32) -> bool {
        self.receiver.ring.get(self.receiver.next.wrapping_add(count - 1)).is_some()
    }

    /// Runs `work` on the memory for the first `length` bytes of the next receive. Also returns the
    /// receive's `wr_id`.
    #[inline(always)]
    pub(crate) fn with_receive<R>(
        &self,
        length: u32,
        work: impl FnOnce(Sgl<'_>) -> Result<R, WcError>,
    ) -> Result<(u64, R), Nak> {
        let (wqe, pd) = (self.receiver.claim().ok_or(Nak::NoReceive)?, self.receiver.pd);
        let result = match wqe.only_sge().filter(|sge| (1..=sge.length).contains(&length)) {
            Some(sge) => self.keys.check_sge(pd, sge, true).and_then(
                #[inline(always)]
                |iovec| work(iovec.into()),
            ),
            None => self.keys.with_receive(pd, wqe, length, work),
        };
        Ok((wqe.wr_id(), result.map_err(Nak::Receive)?))
    }

    /// Puts a part of a message at `offset` in the next receive, which must hold `length` bytes. If
    /// the message ends here, `outcome` completes the receive.
    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        (offset, data): (u32, IoVec<'_>),
        length: u32,
        outcome: Option<Outcome>,
    ) -> Result<(), Nak> {
        let (wr_id, ()) = self.with_receive(
            length,
            #[inline(always)]
            move |sgl| sgl.scatter(offset as usize, data),
        )?;
        if let Some(outcome) = outcome {
            self.complete_receive(wr_id, Ok(outcome));
        }
        Ok(())
    }

    /// Completes the next receive for a message whose payload is in place already. `length` bytes of
    /// the payload are in the receive's own memory.
    #[inline]
    pub(crate) fn receive_in_place(&mut self, length: u32, outcome: Outcome) -> Result<(), Nak> {
        let wqe = self.receiver.claim().ok_or(Nak::NoReceive)?;
        if length > wqe.room() {
            return Err(Nak::Invalid(Cause::Malformed));
        }
        self.complete_receive(wqe.wr_id(), Ok(outcome));
        Ok(())
    }

    /// Completes the next receive, whose `wr_id` this is.
    #[inline(always)]
    fn complete_receive(&mut self, wr_id: u64, result: Result<Outcome, WcError>) {
        let Receiver { qp, next, origin, .. } = &mut *self.receiver;
        let record = &qp.record.receives;
        *next = next.wrapping_add(1);
        let (error, outcome) = match result {
            Ok(outcome) => {
                record.succeeded.add(1);
                record.bytes.add(outcome.length.into());
                (WcError::NONE, outcome)
            }
            Err(error) => {
                record.errors.add((error != WcError::FLUSHED).into());
                (
                    error,
                    Outcome {
                        operation: qp.device.failed_operation(Operation::RECEIVE.0 as u8),
                        ..Outcome::default()
                    },
                )
            }
        };
        let (retires, origin) = (*next, *origin);
        self.cqes.push(&qp.record, Cqe { wr_id, qp: qp.number, retires, origin, error, outcome });
    }

    /// Fails the next receive, and says whether there was one. No receive is taken from an SRQ for this.
    #[cold]
    pub(super) fn fail_receive(&mut self, error: WcError) -> bool {
        let Some(wqe) = self.receiver.ring.get(self.receiver.next) else { return false };
        let work = Work { wr_id: wqe.wr_id(), length: wqe.room(), ..Work::default() };
        if error != WcError::FLUSHED {
            self.qp().record.debug.record_first_error(ErrorSource::Receive, error, work);
        }
        self.complete_receive(work.wr_id, Err(error));
        true
    }

    /// Flushes every receive that is this QP's. The receives that are still in an SRQ stay there.
    pub(crate) fn flush_receives(&mut self) {
        while self.fail_receive(WcError::FLUSHED) {}
        let Receiver { qp, origin, has_reported_last, .. } = &mut *self.receiver;
        if *origin == Origin::SharedReceive && !std::mem::replace(has_reported_last, true) {
            qp.device.events.push(Event::LastReceiveReached(qp.number));
        }
    }

    /// Discards the QP's own receives with no completion. A receive from an SRQ is flushed.
    pub(super) fn discard_receives(&mut self) {
        (self.receiver.has_reported_last, self.receiver.is_established) = (false, false);
        if self.receiver.origin == Origin::SharedReceive {
            self.fail_receive(WcError::FLUSHED);
        }
        while let Some(wqe) = self.receiver.ring.get(self.receiver.next) {
            if self.qp().device.departs(Departures::RESET_KEEPS_RECEIVES) {
                self.qp().kept_receives.lock().unwrap().push((wqe.wr_id(), wqe.sges().collect()));
            }
            self.receiver.next = self.receiver.next.wrapping_add(1);
        }
    }
}
