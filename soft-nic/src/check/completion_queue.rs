//! The schedule of a completion queue: when, and in which order, completions are added to it.
//!
//! A poll returns all that has been added, as `ibv_poll_cq` promises. Polls are short because
//! completions are added late and a few at a time.

use super::FindingKind;
use super::delays::MOST_HELD;
use super::request::{Call, Queue, RequestId};
use super::state::{State, count_delivery};
use crate::core::event_queue::EventQueue;
use crate::path::{Cq, Qp};
use crate::sys;
use ferroce_driver::{Notify, QpNumber, QpState, QueueId, Result, Status, WorkCompletion};
use nix::unistd::{Pid, gettid};
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The completion of a send or a write is held for this many units of delay, in which the answer can come.
const AWAITS_ANSWER: u32 = 4;
/// After this many units, a sink is filled although nobody polls: the program may be spinning on the sink.
const OVERDUE: u32 = 10;
/// How long completions may wait unpolled in an armed queue before that is reported.
const UNNOTICED: Duration = Duration::from_secs(1);

pub(super) struct CheckedCq {
    pub(super) cq: Arc<Cq>,
    pub(super) capacity: usize,
    pub(super) channel: Option<Arc<EventQueue<QueueId>>>,
    /// The finished requests that have not been added, in the order in which they will be.
    held: VecDeque<Held>,
    added: VecDeque<(RequestId, Duration)>,
    /// When the completion that was polled last had been added.
    pub(super) last_timestamp: Option<Duration>,
    pub(super) armed: Option<Notify>,
    /// Whether a completion has been added since the last event.
    has_news: bool,
    /// An arming that has found completions in the queue, and its thread, if the program has not polled since.
    unnoticed: Option<(Instant, Call, Pid)>,
    /// The signaled send requests that have not been retired.
    pub(super) expected: usize,
    /// The slots of the queues that complete here, and the queue pairs of each shared receive queue among those.
    slots: usize,
    srq_users: HashMap<QueueId, usize>,
    is_overrun: bool,
    pub(super) was_polled: bool,
    /// The threads that sleep until a completion comes, and whether the core's CQ will wake the checker's thread.
    pub(super) sleepers: u32,
    pub(super) is_core_armed: bool,
    random: fastrand::Rng,
    arrivals: Vec<(WorkCompletion, bool)>,
}

struct Held {
    id: RequestId,
    qp: QpNumber,
    /// The number of a send request's post. A receive has none.
    serial: Option<u64>,
    /// An unsignaled read or atomic is here only to have its sink filled in order.
    is_silent: bool,
    due: Instant,
    overdue: Instant,
    /// How many more polls are to miss the completion once it is due.
    misses: u8,
    has_been_passed: bool,
}

impl CheckedCq {
    pub(super) fn new(
        cq: Arc<Cq>,
        capacity: usize,
        channel: Option<Arc<EventQueue<QueueId>>>,
        random: fastrand::Rng,
    ) -> Self {
        let (held, added, last_timestamp, armed, has_news, unnoticed, expected, slots) =
            Default::default();
        let (srq_users, is_overrun, was_polled, sleepers, is_core_armed, arrivals) =
            Default::default();
        Self {
            cq,
            capacity,
            channel,
            held,
            added,
            last_timestamp,
            armed,
            has_news,
            unnoticed,
            expected,
            slots,
            srq_users,
            is_overrun,
            was_polled,
            sleepers,
            is_core_armed,
            random,
            arrivals,
        }
    }

    /// The completions that the program has yet to poll.
    pub(super) fn len(&self) -> usize {
        self.added.len() + self.held.iter().filter(|held| !held.is_silent).count()
    }

    pub(super) fn is_overbooked(&self) -> bool {
        self.expected > self.capacity
    }

    pub(super) fn notify(&mut self) {
        (self.armed, self.has_news, self.unnoticed) = (None, false, None);
        self.channel.iter().for_each(|channel| channel.push(self.cq.id));
    }

    /// When the first held completion is due.
    pub(super) fn next_due(&self) -> Option<Instant> {
        self.held.front().map(|held| held.due)
    }

    /// Puts a completion among the held ones, by its time. `passes` picks those that it is to come before.
    fn insert(&mut self, mut new: Held, passes: impl Fn(&Held) -> bool) {
        let queue = |held: &Held| (held.qp, held.serial.is_some());
        new.due = self
            .held
            .iter()
            .filter(|held| queue(held) == queue(&new))
            .fold(new.due, |due, held| due.max(held.due));
        // Whatever follows a completion that moves must move too, if it is of the same queue.
        let mut moved: Vec<Held> = Vec::new();
        for mut held in std::mem::take(&mut self.held) {
            let is_answered = new.serial.is_none() && held.serial.is_some() && held.qp == new.qp;
            let follows = moved
                .iter()
                .rfind(|earlier| queue(earlier) == queue(&held))
                .map(|earlier| earlier.due);
            if follows.is_some()
                || (queue(&held) != queue(&new)
                    && !held.has_been_passed
                    && (is_answered || passes(&held)))
            {
                let due = if is_answered { new.due } else { held.due.max(new.due) };
                (held.due, held.has_been_passed) =
                    (follows.map_or(due, |earlier| due.max(earlier)), true);
                moved.push(held);
            } else {
                self.held.push_back(held);
            }
        }
        for mut held in [new].into_iter().chain(moved) {
            let same_queue = self.held.iter().filter(|other| queue(other) == queue(&held));
            held.due = same_queue.fold(held.due, |due, other| due.max(other.due));
            self.held.insert(self.held.partition_point(|other| other.due <= held.due), held);
        }
    }
}

impl State {
    /// Takes every CQE out of the core's CQ.
    pub(super) fn drain(&mut self, id: QueueId) {
        let checked = self.cq(id);
        let mut arrivals = std::mem::take(&mut checked.arrivals);
        checked.cq.drain(&mut arrivals);
        for (done, is_solicited) in arrivals.drain(..) {
            let request = done.wr_id as RequestId;
            if self.requests[request].send.is_some() {
                self.finish_part(request, done);
            } else {
                self.requests[request].is_solicited = is_solicited;
                self.finish_receive(request, done);
                self.hold_completion(id, request);
            }
        }
        self.cq(id).arrivals = arrivals;
    }

    /// Takes a finished request whose queue has no earlier request unfinished.
    pub(super) fn hold_completion(&mut self, cq: QueueId, id: RequestId) {
        let (request, unit, now) = (&self.requests[id], self.delays.unit(), Instant::now());
        let done = request.completion.expect("the request has finished");
        let is_silent = request.send.as_ref().is_some_and(|send| !send.wr.is_signaled())
            && done.status == Status::SUCCESS;
        if is_silent && !request.is_sink {
            return;
        }
        let serial = request.send.as_ref().map(|send| send.serial);
        let answer_may_pass = !self.reporter.is_suppressed(FindingKind::AnswerFirst);
        // Messages that their sender has held are in a hostile order already.
        let was_sent_early = self
            .qps
            .get(&done.qp_num)
            .is_some_and(|to| to.attributes.needs_receive_posted(to.qp.transport));
        let delay = match (serial, request.is_sink) {
            (None, _) if was_sent_early => unit / 8,
            (None, _) => Duration::ZERO,
            (_, true) => unit,
            (_, false) if answer_may_pass => unit * AWAITS_ANSWER,
            (_, false) => Duration::ZERO,
        };
        let checked = self.cq(cq);
        let (due, overdue, misses) = (now + delay, now + unit * OVERDUE, checked.random.u8(1..4));
        let held = Held {
            id,
            qp: done.qp_num,
            serial,
            is_silent,
            due,
            overdue,
            misses,
            has_been_passed: serial.is_some() && !answer_may_pass,
        };
        checked.insert(held, |earlier| match (earlier.serial, serial) {
            (None, None) => was_sent_early,
            (Some(earlier), Some(later)) => earlier < later,
            _ => false,
        });
        // Holding completions back must not cause an overrun, and must not delay a flush.
        let is_tight = checked.len() >= checked.capacity && checked.slots > checked.capacity;
        let kept = if is_tight || done.status != Status::SUCCESS { 0 } else { MOST_HELD };
        if checked.held.len() > kept {
            // The long delay of a stream's first completion must not pass on to its last.
            let latest = now + unit * AWAITS_ANSWER;
            checked.held.iter_mut().for_each(|held| held.due = held.due.min(latest));
        }
        while self.cq(cq).held.len() > kept {
            self.add_next(cq);
        }
    }

    /// Fills the sink of the first held completion, and adds the completion to the program's CQ.
    fn add_next(&mut self, cq: QueueId) {
        let Some(Held { id, qp, serial, is_silent, .. }) = self.cq(cq).held.pop_front() else {
            return;
        };
        // The core may have completed more requests before the filling of a sink failed their queue pair.
        let side = usize::from(serial.is_some());
        if let Some(done) = &mut self.requests[id].completion
            && done.status == Status::SUCCESS
            && self.qps.get(&qp).is_some_and(|checked| checked.has_failed[side])
        {
            done.status = Status::FLUSHED;
        }
        self.land(id);
        let request = &self.requests[id];
        let has_failed = request.completion.is_some_and(|done| done.status != Status::SUCCESS);
        if let Some(checked) = self.qps.get_mut(&qp).filter(|_| has_failed) {
            checked.has_failed[side] = checked.qp.state() == QpState::Error;
        }
        let is_solicited = request.is_solicited || has_failed;
        let checked = self.cq(cq);
        if is_silent && !has_failed {
            return;
        }
        checked.added.push_back((id, sys::monotonic_time()));
        checked.has_news = true;
        if checked.added.len() > checked.capacity
            && !std::mem::replace(&mut checked.is_overrun, true)
        {
            checked.cq.overrun();
        }
        if checked
            .armed
            .is_some_and(|armed| armed == Notify::Any || is_solicited || checked.is_overrun)
        {
            checked.notify();
        }
    }

    pub(super) fn add_all(&mut self, cq: QueueId) {
        while !self.cq(cq).held.is_empty() {
            self.add_next(cq);
        }
    }

    /// Adds what an empty CQ is to give to a poll: nothing at first, and then fewer completions than are due.
    fn add_for_poll(&mut self, cq: QueueId) {
        let (checked, now) = (&self.cqs[&cq], Instant::now());
        // A program drains the CQ of a failed queue pair by polling until the CQ is empty.
        let is_over = |held: &Held| {
            self.qps.get(&held.qp).is_none_or(|checked| checked.qp.state() == QpState::Error)
        };
        if checked.held.iter().any(is_over) {
            return self.add_all(cq);
        }
        let checked = self.cq(cq);
        let due = checked.held.partition_point(|held| held.due <= now);
        let Some(first) = checked.held.front_mut().filter(|_| due > 0) else { return };
        if first.misses > 0 && now < first.overdue {
            first.misses -= 1;
            return;
        }
        let wanted = checked.random.usize(1..=(due / 2).max(1));
        for _ in 0..due {
            if self.cq(cq).added.len() < wanted {
                self.add_next(cq);
            }
        }
    }

    pub(super) fn poll(&mut self, cq: QueueId, into: &mut [WorkCompletion]) -> Result<usize> {
        self.check_recent_sources(false);
        self.pump(Some(cq));
        let checked = self.cq(cq);
        (checked.was_polled, checked.unnoticed) = (true, None);
        if checked.added.is_empty() && !into.is_empty() {
            self.add_for_poll(cq);
        }
        let checked = self.cq(cq);
        if checked.is_overrun || checked.cq.has_failed() {
            return Err(checked.cq.overrun());
        }
        let count = into.len().min(checked.added.len());
        checked.has_news &= count < checked.added.len();
        for completion in &mut into[..count] {
            let (id, time) = self.cq(cq).added.pop_front().expect("there are `count` of them");
            self.cq(cq).last_timestamp = Some(time);
            let request = &self.requests[id];
            *completion = request.completion.expect("the request has finished");
            let is_delivery = request.is_sink && completion.status == Status::SUCCESS;
            match request.queue {
                Queue::Send(number) => while self.retire_send(cq, number) != id {},
                _ => self.retire_receive(id),
            }
            if is_delivery {
                self.check_recent_sources(true);
                count_delivery();
            }
        }
        Ok(count)
    }

    fn retire_send(&mut self, cq: QueueId, number: QpNumber) -> RequestId {
        let id = self.qps[&number].sends.posted[0];
        self.check_source(id);
        self.qp(number).sends.retire_oldest();
        let is_signaled = self.forget(id).send().wr.is_signaled();
        self.cq(cq).expected -= usize::from(is_signaled);
        id
    }

    /// Whether an arming should wait, so that a completion comes just before the arming and gives no event.
    pub(super) fn expects_completion(&self, cq: QueueId) -> bool {
        let (checked, sends_here) =
            (&self.cqs[&cq], |number: &QpNumber| self.qps[number].qp.send_cq.id == cq);
        let awaits_message = |qp: &Qp| {
            let queue = qp.srq().map_or(Queue::Receive(qp.number), |srq| Queue::Shared(srq.id));
            let is_connected = matches!(qp.state(), QpState::ReadyToReceive | QpState::ReadyToSend);
            qp.receive_cq.id == cq && is_connected && self.receives[&queue].waiting > 0
        };
        self.busy.iter().any(sends_here)
            || (checked.len() == 0 && self.qps.values().any(|checked| awaits_message(&checked.qp)))
    }

    /// Only a completion that is added after the arming gives an event, so all are added before it.
    pub(super) fn arm(&mut self, cq: QueueId, notify: Notify, call: Call) {
        self.add_all(cq);
        let is_lenient = self.reporter.is_suppressed(FindingKind::MissedNotification);
        let checked = self.cqs.get_mut(&cq).expect("the completion queue is checked");
        let notify = if checked.armed == Some(Notify::Any) { Notify::Any } else { notify };
        checked.armed = Some(notify);
        if checked
            .added
            .iter()
            .any(|(id, _)| notify == Notify::Any || self.requests[*id].is_solicited)
        {
            match is_lenient && checked.has_news {
                true => checked.notify(),
                false => _ = checked.unnoticed.get_or_insert((Instant::now(), call, gettid())),
            }
        }
    }

    /// Does for a CQ what no poll does, and says when there is more of that.
    pub(super) fn run_timers(&mut self, cq: QueueId, now: Instant) -> Option<Instant> {
        while self.cq(cq).armed.is_some() && self.cq(cq).next_due().is_some_and(|due| due <= now) {
            self.add_next(cq);
        }
        let unfilled = |held: &&Held| self.requests[held.id].arrived() > 0;
        let overdue: Vec<_> = self.cqs[&cq]
            .held
            .iter()
            .filter(unfilled)
            .filter(|held| held.overdue <= now)
            .map(|held| held.id)
            .collect();
        for id in overdue {
            self.land(id);
        }
        if let Some((_, call, thread)) =
            self.cq(cq).unnoticed.take_if(|(since, ..)| now >= *since + UNNOTICED)
        {
            self.report_unnoticed(cq, &call, thread);
        }
        let checked = &self.cqs[&cq];
        let sinks = checked
            .held
            .iter()
            .filter(|held| self.requests[held.id].arrived() > 0)
            .map(|held| held.overdue);
        let report = checked.unnoticed.as_ref().map(|(since, ..)| *since + UNNOTICED);
        sinks.chain(report).chain(checked.armed.and(checked.next_due())).min()
    }

    fn report_unnoticed(&mut self, cq: QueueId, arming: &Call, thread: Pid) {
        let checked = self.cqs.get_mut(&cq).expect("the completion queue is checked");
        let Some(posted) = checked.added.front().map(|(id, _)| &self.requests[*id].posted) else {
            return;
        };
        let is_awaited = |channel: &Arc<EventQueue<_>>| {
            channel.has_sleeper() || sys::awaits_descriptor(thread, channel.number())
        };
        let has_sleeper = checked.channel.as_ref().is_some_and(is_awaited);
        let (kind, sleeper) = match has_sleeper {
            true => (FindingKind::MissedNotification, ", and a thread waits for events"),
            false => (FindingKind::UnpolledAfterArming, ""),
        };
        let message = format_args!(
            "the completion of {posted} came before its queue was armed, so it gives no event. The queue has not been \
             polled since{sleeper}"
        );
        self.reporter.report(kind, &[posted, arming], message);
        if has_sleeper && !self.reporter.is_suppressed(kind) {
            checked.notify();
        }
    }

    /// Drops the completions of `queues`.
    pub(super) fn purge(&mut self, cq: QueueId, queues: &[Queue]) {
        let checked = self.cqs.get_mut(&cq).expect("the completion queue is checked");
        checked.held.retain(|held| !queues.contains(&self.requests[held.id].queue));
        checked.added.retain(|(id, _)| !queues.contains(&self.requests[*id].queue));
    }

    pub(super) fn destroy_cq(&mut self, cq: QueueId) {
        let Some(checked) = self.cqs.remove(&cq) else { return };
        checked.channel.iter().for_each(|channel| _ = channel.remove(|id| *id == cq));
        for id in
            checked.held.iter().map(|held| held.id).chain(checked.added.iter().map(|(id, _)| *id))
        {
            self.forget(id);
        }
    }

    /// Follows the making or the destruction of a queue pair, and advises on a CQ that has become too small.
    pub(super) fn count_slots(&mut self, qp: &Qp, is_new: bool) {
        let mut receive_slots = qp.capacity.receive_depth;
        if let Some(srq) = qp.srq() {
            let users = self.cq(qp.receive_cq.id).srq_users.entry(srq.id).or_default();
            *users = if is_new { *users + 1 } else { *users - 1 };
            receive_slots = if *users == usize::from(is_new) { srq.shape.depth } else { 0 };
        }
        for (cq, slots) in
            [(qp.send_cq.id, qp.capacity.send_depth), (qp.receive_cq.id, receive_slots)]
        {
            let checked = self.cq(cq);
            checked.slots = if is_new {
                checked.slots + slots as usize
            } else {
                checked.slots - slots as usize
            };
        }
        let both = [&self.cqs[&qp.send_cq.id], &self.cqs[&qp.receive_cq.id]];
        if let Some(CheckedCq { slots, capacity, .. }) =
            both.into_iter().find(|cq| is_new && cq.slots > cq.capacity)
        {
            let call = Call::here("The queue pair was created at", Some(qp.number));
            let message = format_args!(
                "a completion queue of {call} has {capacity} entries, and the queues that complete there have {slots} slots"
            );
            self.reporter.report(FindingKind::CqTooSmall, &[&call], message);
        }
    }
}
