//! The send queue. A request is carried out while it is posted if it can be. Otherwise it joins
//! the backlog, with all behind it, and a poller or the agent resumes it.

use super::backlog::Backlog;
use super::checks::{admit, carries_data, find_local, too_early};
use super::datagrams::{self, Route};
use super::patience::Patience;
use super::send_packets::Packets;
use super::step::{Step, Wait};
use super::{BIND_TYPE_1, Qp, quick, windows};
use crate::completion::{Driver, Entry, Origin, Outcome};
use crate::fault::{Cause, Fault};
use crate::local::requester::Requester;
use crate::shared::sleep::Urgency;
use crate::shared::story::{Culprit, Work};
use crate::spans::Spans;
use arrayvec::ArrayVec;
use ferroce_driver::contract::PostError;
use ferroce_driver::{
    Capacity, Event, Opcode, Operation, Psn, QpAttributes, QpState, Result, SendFlags, SendRequest,
    Status, Transport,
};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

pub(super) struct SendQueue {
    posted: u32,
    ended: u32,
    pub(super) backlog: Backlog,
    /// How many requests at the front of the backlog wait for replies.
    in_flight: usize,
    /// Completions that go to the completion queue together.
    done: ArrayVec<Entry, 32>,
    pub(super) patience: Patience,
    // Of these three, it uses one at a time.
    requester: Requester,
    pub(super) packets: Option<Box<Packets>>,
    datagrams: datagrams::Sender,
    report_drained: bool,
}

impl SendQueue {
    pub(super) fn new(capacity: &Capacity) -> Result<Self> {
        Ok(Self {
            posted: 0,
            ended: 0,
            backlog: Backlog::new(capacity)?,
            in_flight: 0,
            done: ArrayVec::new(),
            patience: Patience::default(),
            requester: Requester::default(),
            packets: None,
            datagrams: datagrams::Sender::default(),
            report_drained: false,
        })
    }

    pub(super) fn configure(&mut self, attributes: &QpAttributes, changes: &QpAttributes) {
        self.patience.configure(attributes);
        self.requester.configure(changes);
        self.datagrams.psn = changes.sq_psn.map_or(self.datagrams.psn, |psn| psn.0);
        if let Some(packets) = &mut self.packets {
            packets.requester.configure(attributes);
            changes.sq_psn.into_iter().for_each(|psn| packets.requester.restart(psn));
        }
        if changes.state.is_some_and(|state| state != QpState::SendQueueDrained) {
            self.report_drained = false;
        }
        self.report_drained |= changes.notify_drained == Some(true);
    }

    pub(super) fn next_psn(&self, transport: Transport) -> Psn {
        match &self.packets {
            Some(packets) => packets.requester.next_psn(),
            None if transport == Transport::Ud => self.datagrams.next_psn(),
            None => self.requester.next_psn(),
        }
    }

    pub(super) fn clear(&mut self) {
        self.abandon();
        while self.backlog.pop().is_some() {}
        self.ended = self.posted;
        (self.requester, self.packets, self.datagrams) = Default::default();
    }

    /// Forgets what is in flight. The backlog keeps the requests.
    fn abandon(&mut self) {
        self.requester.disconnect();
        self.in_flight = 0;
        self.patience.refill();
    }

    /// # Safety
    /// As the contract says for `post_send`.
    #[inline(always)]
    pub(super) unsafe fn post<const CHAIN: u8>(
        &mut self,
        qp: &Arc<Qp>,
        first: &SendRequest,
    ) -> Result<(), PostError> {
        let (mut next, mut posted) = (first, 0);
        if self.backlog.len() == 0 && qp.is_ready_to_send() {
            let room = self.room(qp);
            // SAFETY: passed on from the caller.
            let done = unsafe { quick::run::<CHAIN>(qp, &mut self.requester, first, room) };
            if done.count > 0 {
                self.requester.leave();
                let (ended, record) = (self.ended, &qp.record.sends);
                self.ended = ended.wrapping_add(done.count);
                self.posted = self.ended;
                record.posted.store(self.posted, Relaxed);
                record.succeeded.add(done.count.into());
                record.bytes.add(done.bytes);
                if done.signaled {
                    // SAFETY: `run` has just carried them out.
                    qp.send_cq.with(
                        #[inline(always)]
                        |inner| unsafe {
                            quick::complete(qp, &mut inner.entries, first, done.count, ended);
                        },
                    );
                }
                if CHAIN == quick::ONE_SEND {
                    self.requester.look_ahead();
                }
            }
            let Some(rest) = done.rest else { return Ok(()) };
            (next, posted) = (rest, done.count as usize);
        }
        // SAFETY: passed on from the caller.
        unsafe { self.post_generally(qp, next) }
            .map_err(|refusal| PostError { posted: posted + refusal.posted, ..refusal })
    }

    #[inline(always)]
    pub(super) fn room(&self, qp: &Qp) -> u32 {
        // Acquire pairs with the release of the poll that freed the slots.
        let taken = self.posted.wrapping_sub(qp.record.sends.retired.load(Acquire));
        qp.capacity.send_depth.saturating_sub(taken.max(self.backlog.len() as u32))
    }

    #[inline(never)]
    unsafe fn post_generally(
        &mut self,
        qp: &Arc<Qp>,
        first: &SendRequest,
    ) -> Result<(), PostError> {
        let (state, room) = (qp.state(), self.room(qp) as usize);
        if !state.takes_sends() {
            qp.record.story.posted_early.store(1, Relaxed);
            return Err(too_early(state));
        }
        let mut at_once =
            state == QpState::ReadyToSend && self.backlog.len() == 0 && self.packets.is_none();
        let (mut next, mut posted, mut result) = (Some(first), 0, Ok(()));
        while let Some(request) = next {
            // SAFETY: the caller keeps the chain and all that it points to in place, and `admit`
            // has checked the request against the queue's room and capacity.
            unsafe {
                if let Err(error) = admit(qp, request, posted < room) {
                    result = Err(PostError { posted, error });
                    break;
                }
                // Once it has completed, another thread may free it.
                next = request.next.as_ref();
                let step = at_once.then(|| self.start(qp, request));
                if let Some(Step::Done(length)) = step {
                    self.end(qp, request, Ok(length));
                } else {
                    if posted == 0 && state == QpState::ReadyToSend {
                        self.send_ahead(qp, request);
                    }
                    at_once = false;
                    self.defer(qp, request, step);
                }
            }
            posted += 1;
        }
        self.posted = self.posted.wrapping_add(posted as u32);
        qp.record.sends.posted.store(self.posted, Relaxed);
        if at_once {
            self.hand_over(qp);
        } else if self.resume(qp, Driver::Program).is_some()
            && qp.send_cq.record.armed.load(Relaxed) != 0
        {
            // The program is about to sleep on its channel, and will not drive this itself.
            qp.nic.this.call_agent(qp.send_cq.index, Urgency::Now);
        }
        result
    }

    /// Puts a request in the backlog. `step` is how far it came, if it was tried.
    ///
    /// # Safety
    /// The request must have been admitted, and all that it points to be in place.
    #[inline(never)]
    unsafe fn defer(&mut self, qp: &Arc<Qp>, request: &SendRequest, step: Option<Step>) {
        // SAFETY: passed on from the caller.
        unsafe {
            let is_datagram = qp.transport == Transport::Ud && request.opcode.is_send();
            let route = is_datagram.then(|| Route::share(request.destination().0));
            self.backlog.push(request, route);
        }
        if let Some(step) = step {
            self.follow(qp, step, Driver::Program);
        }
    }

    /// Checks the local side of a request, and gives it to the data path.
    ///
    /// # Safety
    /// All that the request points to must be in place.
    #[inline(always)]
    unsafe fn start(&mut self, qp: &Arc<Qp>, request: &SendRequest) -> Step {
        if !carries_data(qp.transport, request.opcode) {
            return self.start_without_data(qp, request);
        }
        let mut spans = Spans::default();
        // SAFETY: passed on from the caller. The spans stay registered while the send queue's
        // lock is held: deregistration passes through it.
        unsafe {
            match find_local(qp, request, &mut spans) {
                Ok(()) if qp.transport == Transport::Ud => self.datagrams.send(qp, request, &spans),
                Ok(()) => self.requester.start(qp, request, &spans),
                Err(fault) => Step::Fail(fault),
            }
        }
    }

    #[cold]
    pub(super) fn start_without_data(&mut self, qp: &Arc<Qp>, request: &SendRequest) -> Step {
        let cause = match request.opcode {
            _ if self.in_flight > 0 => return Step::Wait(Wait::Replies),
            Opcode::BIND_WINDOW | Opcode::LOCAL_INVALIDATE | BIND_TYPE_1 => {
                if qp.transport != Transport::Ud {
                    // Our own mark may be on the very key that is about to be withdrawn.
                    self.requester.leave();
                    return windows::carry_out(qp, request);
                }
                Cause::WrongTransport
            }
            opcode if carries_data(Transport::Rc, opcode) => Cause::WrongTransport,
            _ => Cause::UnknownOpcode,
        };
        Step::Fail(Fault::new(Status::LOCAL_OPERATION, cause))
    }

    /// Ends the oldest request that has not ended.
    #[inline(always)]
    fn end(&mut self, qp: &Qp, request: &SendRequest, result: Result<u32, Fault>) {
        self.ended = self.ended.wrapping_add(1);
        let record = &qp.record.sends;
        let (fault, outcome) = match result {
            Ok(length) => {
                record.succeeded.add(1);
                record.bytes.add(length.into());
                if !request.flags.contains(SendFlags::SIGNALED) {
                    return;
                }
                let operation = match request.opcode {
                    BIND_TYPE_1 => Operation::BIND_WINDOW,
                    opcode => opcode.operation(),
                };
                (Fault::NONE, Outcome::new(operation, length))
            }
            Err(fault) => {
                record.errors.add((fault != Fault::FLUSHED).into());
                (fault, Outcome::default())
            }
        };
        if self.done.is_full() {
            self.hand_over(qp);
        }
        let (wr_id, retires) = (request.wr_id, self.ended);
        self.done.push(Entry {
            wr_id,
            qp: qp.number,
            retires,
            origin: Origin::Send,
            fault,
            outcome,
        });
    }

    pub(super) fn end_front(&mut self, qp: &Qp, result: Result<u32, Fault>) {
        if let Some(request) = self.backlog.pop() {
            self.end(qp, &request, result);
        }
        self.patience.refill();
    }

    /// Tells the peer what it was sent, and then the completion queue what has ended.
    #[inline]
    fn hand_over(&mut self, qp: &Qp) {
        self.requester.leave();
        self.datagrams.leave(&qp.nic);
        if !self.done.is_empty() {
            qp.send_cq.with(|inner| self.done.iter().for_each(|entry| inner.entries.push(*entry)));
            self.done.clear();
        }
    }

    /// Takes the backlog as far as it goes. If it is stalled, says how long it can rest.
    #[inline(never)]
    pub(super) fn resume(&mut self, qp: &Arc<Qp>, by: Driver) -> Option<Duration> {
        let rest = match self.packets.take() {
            Some(mut packets) => {
                let rest = self.resume_packets(qp, &mut packets, by);
                self.packets = Some(packets);
                rest
            }
            None => self.resume_locally(qp, by).then(|| match by {
                Driver::Program => Duration::ZERO,
                _ => self.patience.rest(),
            }),
        };
        self.hand_over(qp);
        self.tell_story(qp);
        if rest.is_some() {
            qp.send_cq.stall(qp, by);
        } else if qp.state() == QpState::SendQueueDrained
            && std::mem::take(&mut self.report_drained)
        {
            qp.events.push(Event::SendQueueDrained(qp.number));
        }
        rest
    }

    #[inline]
    fn tell_story(&self, qp: &Qp) {
        let (story, packets) = (&qp.record.story, self.packets.as_ref());
        let obstacle =
            packets.map_or(self.patience.obstacle(), |packets| packets.requester.obstacle());
        story.waiting.store(self.backlog.len() as u32, Relaxed);
        story.obstacle.store(obstacle.unwrap_or(Cause::Unknown) as u32, Relaxed);
        if obstacle.is_some() {
            story.front.set(self.front());
        }
    }

    #[cold]
    fn front(&self) -> Work {
        // SAFETY: the backlog keeps the request's list in place.
        self.backlog.get(0).map(|request| unsafe { Work::of(request) }).unwrap_or_default()
    }

    /// Says whether it is stalled.
    fn resume_locally(&mut self, qp: &Arc<Qp>, by: Driver) -> bool {
        loop {
            let state = qp.state();
            if matches!(state, QpState::Error | QpState::SendQueueError) {
                self.flush(qp);
            }
            let working = self.requester.is_working();
            if !working && (state != QpState::ReadyToSend || self.backlog.len() == 0) {
                return false;
            }
            if self.patience.holds_back() || !self.take_a_step(qp, state, by) {
                return true;
            }
        }
    }

    pub(super) fn flush(&mut self, qp: &Qp) {
        self.abandon();
        while self.backlog.len() > 0 {
            self.end_front(qp, Err(Fault::FLUSHED));
        }
    }

    /// Reads a reply, or starts a request. Says whether there may be more to do at once.
    fn take_a_step(&mut self, qp: &Arc<Qp>, state: QpState, by: Driver) -> bool {
        let mut answered = false;
        if let Some(front) = self.backlog.get(0).filter(|_| self.requester.is_working()) {
            // SAFETY: the backlog keeps the request's list in place.
            let find = |spans: &mut Spans| unsafe { find_local(qp, front, spans) };
            let step = self.requester.read_replies(qp, front, find, || answered = true);
            if answered {
                self.patience.refill();
            }
            match step {
                Step::InFlight => {}
                step @ Step::Wait(Wait::Peer(_)) => return self.follow(qp, step, by),
                // The requests behind it were discarded, unless it succeeded.
                step => {
                    self.in_flight = if let Step::Done(_) = step { self.in_flight - 1 } else { 0 };
                    return self.follow_front(qp, step, by);
                }
            }
        }
        let may_start = state == QpState::ReadyToSend || self.requester.is_mid_request();
        let step = match self.backlog.get(self.in_flight).filter(|_| may_start).copied() {
            // SAFETY: the backlog keeps what the request points to in place.
            Some(request) => unsafe { self.start(qp, &request) },
            None => Step::Wait(Wait::Replies),
        };
        self.follow(qp, step, by) || answered
    }

    /// Acts on a step of the first request that is not in flight.
    fn follow(&mut self, qp: &Arc<Qp>, step: Step, by: Driver) -> bool {
        match step {
            // It must not end before the requests in front of it.
            Step::Fail(_) if self.in_flight > 0 => {
                self.follow_front(qp, Step::Wait(Wait::Replies), by)
            }
            step => self.follow_front(qp, step, by),
        }
    }

    pub(super) fn follow_front(&mut self, qp: &Arc<Qp>, step: Step, by: Driver) -> bool {
        match step {
            Step::Done(length) => self.end_front(qp, Ok(length)),
            Step::InFlight => self.in_flight += 1,
            Step::Wait(reason) => match self.wait(qp, reason) {
                Ok(waited) => {
                    match reason {
                        Wait::Receive(_) => qp.record.sends.rnr_waits.add(1),
                        Wait::Replies => self.requester.nudge(waited, by),
                        _ => {}
                    }
                    return false;
                }
                Err(fault) => self.fail_front(qp, fault),
            },
            Step::Fail(fault) => self.fail_front(qp, fault),
        }
        true
    }

    fn wait(&mut self, qp: &Qp, reason: Wait) -> Result<Duration, Fault> {
        let (backlog, requester) = (&self.backlog, &self.requester);
        self.patience.wait(reason, || {
            backlog.get(0).is_some_and(|front| carries_data(qp.transport, front.opcode))
                && qp.transport != Transport::Ud
                && !qp.has_packets.load(Relaxed)
                && requester.could_be_answered(qp)
        })
    }

    #[cold]
    pub(super) fn fail_front(&mut self, qp: &Arc<Qp>, fault: Fault) {
        tracing::debug!(qp = %qp.number, status = ?fault.status(), cause = ?fault.cause, "failed");
        qp.record.story.blame(Culprit::Request, fault, self.front());
        self.abandon();
        self.end_front(qp, Err(fault));
        if qp.transport == Transport::Rc {
            // The cause goes ahead of the receives that are flushed for it.
            qp.change_state(|state| state != QpState::Reset, QpState::Error);
            self.hand_over(qp);
            qp.fail();
        } else {
            let sending = |state| matches!(state, QpState::ReadyToSend | QpState::SendQueueDrained);
            qp.change_state(sending, QpState::SendQueueError);
        }
    }
}
