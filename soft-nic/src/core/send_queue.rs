//! The send queue: the one loop that starts requests, waits for them and fails them.
//!
//! A request starts during its post if nothing holds it up. A request that has not completed by the
//! end of the post is copied to the backlog, and a poller or the progress thread resumes the queue.

use super::address::Address;
use super::data_path::{Caller, DataPath, Progress, Requester, Step, Wait};
use super::fast_path::Chain;
use super::outstanding::Outstanding;
use super::qp::Qp;
use super::sgl::IoVecs;
use super::window::{self, BIND_TYPE_1};
use super::wqe::is_remote_operation;
use super::wr::SendWr;
use crate::injected_event::InjectedEvent;
use crate::shm::debug_state::{ErrorSource, Work};
use crate::shm::sleep::Urgency;
use crate::wc_error::{Cause, WcError};
use ferroce_driver::contract::PostError;
use ferroce_driver::{Error, Event, Opcode, QpAttributes, QpState, Shortcuts, Status, Transport};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

pub(crate) struct SendQueue<P: DataPath> {
    pub(crate) requester: P::Requester,
    pub(crate) outstanding: Outstanding<P>,
    /// The count of posted requests, which wraps.
    posted: u32,
    report_drained: bool,
    has_fast_path: bool,
}

impl<P: DataPath> SendQueue<P> {
    pub(super) fn new(transport: Transport, outstanding: Outstanding<P>) -> Self {
        Self {
            requester: P::new_requester(transport),
            outstanding,
            posted: 0,
            report_drained: false,
            has_fast_path: false,
        }
    }

    /// The fast path does not look at the device's condition, so the path is closed while that matters.
    pub(super) fn follow_condition(&mut self, qp: &Qp<P>) {
        self.has_fast_path = qp.device.shortcuts.contains(Shortcuts::FAST_PATH)
            && qp.transport != Transport::Ud
            && !qp.device.condition().is_cut_off();
    }

    pub(super) fn configure(
        &mut self,
        qp: &Qp<P>,
        attributes: &QpAttributes,
        changes: &QpAttributes,
    ) {
        self.follow_condition(qp);
        self.outstanding.retry.configure(attributes);
        self.requester.configure(attributes, changes);
        if changes.state.is_some_and(|state| state != QpState::SendQueueDrained) {
            self.report_drained = false;
        }
        self.report_drained |= changes.notify_drained == Some(true);
    }

    /// Discards every request with no completion, for the reset state.
    pub(super) fn clear(&mut self, qp: &Qp<P>) {
        self.abort(qp);
        self.outstanding.backlog.clear();
        self.outstanding.completed = self.posted;
        self.requester = P::new_requester(qp.transport);
    }

    /// Forgets what is in flight. The backlog keeps the requests.
    fn abort(&mut self, qp: &Qp<P>) {
        self.requester.abort(qp);
        self.outstanding.in_flight = 0;
        self.outstanding.retry.reset();
    }

    /// How many more requests the queue would take.
    #[inline(always)]
    pub(super) fn room(&self, qp: &Qp<P>) -> u32 {
        // Acquire pairs with the release of the poll that freed the slots.
        let taken = self.posted.wrapping_sub(qp.record.sends.retired.load(Acquire));
        qp.capacity.send_depth.saturating_sub(taken.max(self.outstanding.backlog.len() as u32))
    }

    #[inline(always)]
    pub(super) fn post(
        &mut self,
        qp: &Arc<Qp<P>>,
        first: SendWr<'_, Address<P>>,
    ) -> Result<(), PostError> {
        let (room, mut posted, mut rest) = (self.room(qp), 0, first);
        while self.has_fast_path && self.outstanding.backlog.len() == 0 && qp.is_ready_to_send() {
            let most = (room - posted).min(self.outstanding.room_for_cqes());
            let outstanding = &mut self.outstanding;
            let mut chain = Chain { qp, outstanding, next: Some(rest), room: most };
            self.requester.post_at_once(qp, &mut chain);
            posted += most - chain.room;
            let Some(next) = chain.next else {
                self.count_posted(qp, posted);
                self.end_batch(qp);
                return Ok(());
            };
            rest = next;
            if chain.room > 0 || posted == room {
                break;
            }
            self.make_room_for_cqe(qp);
        }
        if self.has_fast_path && posted == 0 && self.requester.advances_alone() {
            return self.post_behind(qp, rest, room);
        }
        self.post_rest(qp, rest, (posted, room))
    }

    /// The fast path of a post that finds requests in flight.
    #[inline(never)]
    fn post_behind(
        &mut self,
        qp: &Arc<Qp<P>>,
        first: SendWr<'_, Address<P>>,
        room: u32,
    ) -> Result<(), PostError> {
        let outstanding = &mut self.outstanding;
        let may_start = outstanding.in_flight == outstanding.backlog.len() && qp.is_ready_to_send();
        let most = if may_start && outstanding.in_flight > 0 { room } else { 0 };
        let mut chain = Chain { qp, outstanding, next: Some(first), room: most };
        self.requester.post_behind(qp, &mut chain);
        let posted = most - chain.room;
        if let Some(rest) = chain.next {
            return self.post_rest(qp, rest, (posted, room));
        }
        self.count_posted(qp, posted);
        self.end_turn_unresumed(qp);
        Ok(())
    }

    #[inline(always)]
    fn count_posted(&mut self, qp: &Qp<P>, count: u32) {
        self.posted = self.posted.wrapping_add(count);
        qp.record.sends.posted.store(self.posted, Relaxed);
    }

    /// Posts a chain from `first` on. `posted` requests of the same post come before `first`.
    #[inline(never)]
    fn post_rest(
        &mut self,
        qp: &Arc<Qp<P>>,
        first: SendWr<'_, Address<P>>,
        (mut posted, room): (u32, u32),
    ) -> Result<(), PostError> {
        let Outstanding { backlog, in_flight, .. } = &self.outstanding;
        let mut may_start = *in_flight == backlog.len();
        if !qp.is_ready_to_send() {
            if posted == 0 {
                qp.check_takes_sends()?;
            }
            may_start = false;
        }
        let mut next = Some(first);
        let result = loop {
            let Some(wr) = next else { break Ok(()) };
            if let Err(error) = qp.admit(wr, posted < room) {
                break Err(PostError { posted: posted as usize, error });
            }
            // Once the request has completed, another thread may free it.
            (next, posted) = (wr.next(), posted + 1);
            match may_start.then(|| Self::start(&mut self.requester, &self.outstanding, qp, wr)) {
                Some(Ok(length)) => {
                    self.make_room_for_cqe(qp);
                    self.outstanding.complete(qp, (wr.wr_id, wr.opcode, wr.flags), Ok(length));
                }
                started => may_start = self.defer(qp, wr, started.and_then(Result::err)),
            }
        };
        self.count_posted(qp, posted);
        if may_start && self.outstanding.in_flight == 0 {
            self.end_batch(qp);
        } else if may_start && self.requester.advances_alone() {
            self.end_turn_unresumed(qp);
        } else if self.resume(qp, Caller::Program).is_some() {
            let is_unpolled = &qp.send_cq.record.is_unpolled;
            // The program may be about to sleep on its channel, or may never poll for a long request.
            if (self.outstanding.retry.awaits_turn() && is_unpolled.swap(1, Relaxed) == 0)
                || qp.send_cq.is_armed()
            {
                qp.nic.notifier.request_progress(qp.send_cq.index, Urgency::Now);
            }
        }
        result
    }

    /// Copies a request to the backlog. `step` is how far the request came, if it was started. Says
    /// whether the next request may start.
    #[inline(never)]
    fn defer(&mut self, qp: &Arc<Qp<P>>, wr: SendWr<'_, Address<P>>, step: Option<Step>) -> bool {
        self.outstanding.backlog.push(wr);
        step.is_some_and(|step| self.follow(qp, step) && step == Step::InFlight)
    }

    /// Checks a request and hands it to the path. Gives the request's length if it has succeeded.
    #[inline(always)]
    fn start(
        requester: &mut P::Requester,
        outstanding: &Outstanding<P>,
        qp: &Qp<P>,
        wr: SendWr<'_, Address<P>>,
    ) -> Result<u32, Step> {
        let condition = qp.device.condition();
        if condition.has(InjectedEvent::Stall) {
            return Err(Step::Wait(Wait::Device));
        }
        if !is_remote_operation(qp.transport, wr.opcode) {
            return Self::start_locally(requester, outstanding, qp, wr).map(|()| 0);
        }
        let (keys, room) = (&outstanding.keys, &mut IoVecs::new());
        let wqe = qp.check_wqe(wr, keys, room).map_err(Step::Fail)?;
        let step = match wr.address() {
            _ if condition.has(InjectedEvent::PortDown) => {
                Self::start_without_link(requester, outstanding, qp)
            }
            Some(address) => {
                let qkey = qp.check_datagram(wqe, address.pd).map_err(Step::Fail)?;
                P::start_datagram(requester, qp, wqe, (address, qkey))
            }
            None => requester.start(qp, wqe, keys),
        };
        if let Step::Done = step { Ok(wqe.len()) } else { Err(step) }
    }

    /// A reliable request spends its retries on a port that is down, and any other request is lost.
    #[cold]
    fn start_without_link(
        requester: &mut P::Requester,
        outstanding: &Outstanding<P>,
        qp: &Qp<P>,
    ) -> Step {
        if qp.transport == Transport::Rc {
            return Step::Wait(Wait::Peer(Cause::PortDown));
        }
        // Requests complete in order.
        if outstanding.in_flight > 0 {
            return Step::Wait(Wait::Replies);
        }
        // The next request must not go on from where this request has stopped.
        if requester.is_midway() {
            requester.abort(qp);
        }
        qp.record.sends.dropped.add(1);
        Step::Done
    }

    /// Carries out a request that never leaves this process, or fails one with a wrong opcode.
    #[cold]
    fn start_locally(
        requester: &mut P::Requester,
        outstanding: &Outstanding<P>,
        qp: &Qp<P>,
        wr: SendWr<'_, Address<P>>,
    ) -> Result<(), Step> {
        let is_for_window =
            matches!(wr.opcode, Opcode::BIND_WINDOW | Opcode::LOCAL_INVALIDATE | BIND_TYPE_1);
        if outstanding.in_flight > 0 {
            return Err(Step::Wait(Wait::Replies));
        }
        if is_for_window && qp.transport != Transport::Ud {
            // This QP's own hazard may name the very key that is about to be withdrawn.
            requester.end_batch(qp);
            return window::carry_out(qp, &wr);
        }
        let is_known = is_for_window || is_remote_operation(Transport::Rc, wr.opcode);
        let cause = if is_known { Cause::WrongTransport } else { Cause::UnknownOpcode };
        Err(Step::Fail(WcError::new(Status::LOCAL_OPERATION, cause)))
    }

    /// Acts on a request that was started and has not succeeded. Says whether the queue has moved.
    fn follow(&mut self, qp: &Arc<Qp<P>>, step: Step) -> bool {
        match step {
            Step::Done => unreachable!("`start` gives a length for a request that has succeeded"),
            Step::InFlight => self.outstanding.in_flight += 1,
            // Only the oldest request may fail, or spend retries.
            _ if self.outstanding.in_flight > 0 => return false,
            Step::Wait(reason) => return self.wait(qp, reason),
            Step::Fail(error) => self.fail_oldest(qp, error),
        }
        true
    }

    /// Has the oldest request wait. Says whether the request has failed instead.
    fn wait(&mut self, qp: &Arc<Qp<P>>, reason: Wait) -> bool {
        let waited = self.outstanding.retry.wait(reason, || self.requester.peer_should_answer(qp));
        match (waited, reason) {
            (Err(error), _) => self.fail_oldest(qp, error),
            (Ok(()), Wait::Rnr(_)) => qp.record.sends.rnr_waits.add(1),
            _ => {}
        }
        waited.is_err()
    }

    #[inline(always)]
    fn make_room_for_cqe(&mut self, qp: &Qp<P>) {
        if self.outstanding.is_full() {
            self.end_long_batch(qp);
        }
    }

    #[cold]
    fn end_long_batch(&mut self, qp: &Qp<P>) {
        self.end_batch(qp);
    }

    /// Tells the peer what it was sent, and then tells the CQ what has completed.
    #[inline(always)]
    fn end_batch(&mut self, qp: &Qp<P>) {
        self.requester.end_batch(qp);
        self.outstanding.publish_cqes(qp);
    }

    fn complete_front(&mut self, qp: &Qp<P>, result: Result<u32, WcError>) {
        self.make_room_for_cqe(qp);
        self.outstanding.complete_front(qp, result);
    }

    /// Takes the backlog as far as it goes. If the queue is stalled, says how soon to come back.
    #[inline(never)]
    pub(crate) fn resume(&mut self, qp: &Arc<Qp<P>>, caller: Caller) -> Option<Duration> {
        let timeout = self.run(qp, caller);
        self.end_turn(qp, caller, timeout.is_some());
        timeout
    }

    /// Ends a post whose requests advance alone.
    #[inline(always)]
    fn end_turn_unresumed(&mut self, qp: &Arc<Qp<P>>) {
        self.end_turn(qp, Caller::Program, true);
        qp.discount_send_turn();
    }

    #[inline(always)]
    fn end_turn(&mut self, qp: &Arc<Qp<P>>, caller: Caller, is_stalled: bool) {
        self.end_batch(qp);
        let shares_cq = self.outstanding.in_flight > 0 && Arc::ptr_eq(&qp.send_cq, &qp.receive_cq);
        qp.send_turns.shares_cq_in_flight.store(shares_cq, Relaxed);
        self.publish_debug_state(qp);
        if is_stalled {
            qp.send_cq.stall(qp, caller);
        } else if qp.state() == QpState::SendQueueDrained
            && self.outstanding.in_flight == 0
            && std::mem::take(&mut self.report_drained)
        {
            qp.device.events.push(Event::SendQueueDrained(qp.number));
        }
    }

    #[inline(always)]
    fn run(&mut self, qp: &Arc<Qp<P>>, caller: Caller) -> Option<Duration> {
        loop {
            let state = qp.state();
            if matches!(state, QpState::Error | QpState::SendQueueError) {
                self.flush(qp);
            }
            let is_backing_off =
                self.outstanding.retry.is_backing_off(|| self.requester.sees_receive(qp));
            let Outstanding { backlog, in_flight, .. } = &self.outstanding;
            let next = backlog.get(*in_flight).filter(|_| match state {
                QpState::SendQueueDrained => *in_flight == 0 && self.requester.is_midway(),
                state => state == QpState::ReadyToSend,
            });
            // A reset waits for this lock and discards the requests, so none may fail any more.
            if state == QpState::Reset || (*in_flight == 0 && next.is_none()) {
                return None;
            }
            if is_backing_off {
                break;
            }
            let started =
                next.map(|wr| Self::start(&mut self.requester, &self.outstanding, qp, wr));
            match started {
                Some(Ok(length)) => self.complete_front(qp, Ok(length)),
                Some(Err(step)) if self.follow(qp, step) => {}
                _ if self.outstanding.in_flight == 0 => break,
                _ => {
                    let is_awaited = started.is_some() || state != QpState::ReadyToSend;
                    match self.requester.progress(qp, &mut self.outstanding, is_awaited, caller) {
                        Progress::Advanced => {}
                        Progress::Withdrawn => self.outstanding.in_flight = 0,
                        Progress::Timer(timeout) => return Some(timeout),
                        Progress::Parked => return None,
                        Progress::Failed(error) => self.fail_oldest(qp, error),
                        stalled @ (Progress::Stalled(reason) | Progress::Discarded(reason)) => {
                            if let Progress::Discarded(_) = stalled {
                                self.outstanding.in_flight = 0;
                            }
                            if !self.wait(qp, reason) {
                                break;
                            }
                        }
                    }
                }
            }
        }
        let retry = &self.outstanding.retry;
        Some(if caller == Caller::Program { Duration::ZERO } else { retry.next_timeout() })
    }

    #[inline]
    fn publish_debug_state(&self, qp: &Qp<P>) {
        let (debug, obstacle) = (&qp.record.debug, self.outstanding.retry.obstacle());
        debug.waiting.store(self.outstanding.backlog.len() as u32, Relaxed);
        debug.obstacle.store(obstacle.unwrap_or(Cause::Unknown) as u32, Relaxed);
        if obstacle.is_some() {
            debug.front.set(self.describe_oldest());
        }
    }

    #[cold]
    fn describe_oldest(&self) -> Work {
        self.outstanding.backlog.get(0).map(SendWr::describe).unwrap_or_default()
    }

    #[cold]
    fn flush(&mut self, qp: &Qp<P>) {
        self.abort(qp);
        while self.outstanding.backlog.len() > 0 {
            self.complete_front(qp, Err(WcError::FLUSHED));
        }
    }

    /// Fails the oldest request, and with it the send queue. An RC QP fails as a whole.
    #[cold]
    pub(crate) fn fail_oldest(&mut self, qp: &Arc<Qp<P>>, error: WcError) {
        tracing::debug!(qp = %qp.number, status = ?error.status(), cause = ?error.cause, "failed");
        qp.record.debug.record_first_error(ErrorSource::Request, error, self.describe_oldest());
        self.abort(qp);
        self.complete_front(qp, Err(error));
        if qp.transport == Transport::Rc {
            // The CQE with the cause goes ahead of those of the flushed receives.
            qp.change_state(|state| state != QpState::Reset, QpState::Error);
            self.end_batch(qp);
            qp.fail();
        } else {
            let sending = |state| matches!(state, QpState::ReadyToSend | QpState::SendQueueDrained);
            qp.change_state(sending, QpState::SendQueueError);
        }
    }
}

impl<P: DataPath> Qp<P> {
    #[cold]
    pub(crate) fn check_takes_sends(&self) -> Result<(), PostError> {
        let state = self.state();
        if state.takes_sends() {
            return Ok(());
        }
        self.record.debug.posted_early.store(1, Relaxed);
        Err(PostError { posted: 0, error: Error::too_early_to_send(state) })
    }
}
