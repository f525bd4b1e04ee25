//! Completion queues. Whoever polls one also drives the queue pairs that complete on it.
//!
//! A queue's lock guards its entries and the responders of its queue pairs. It is taken after a
//! send queue's lock, and never with another completion queue's.

mod entries;
mod event_queue;
mod inboxes;

pub(crate) use entries::{Entries, Entry, Origin, Outcome};
pub use event_queue::EventQueue;

use crate::local::datagram;
use crate::local::responder::Served;
use crate::nic::Nic;
use crate::nic::key_users::Listed;
use crate::os;
use crate::queue_pair::Qp;
use crate::shared::key_table::KeyTable;
use crate::shared::layout::CqRecord;
use crate::shared::segment::View;
use crate::shared::sleep::Urgency;
use crate::shared::story::CqStory;
use crate::spin_lock::{Guard, SpinLock};
use crate::wire::watch;
use ferroce_driver::{
    Error, ErrorKind, Event, Notify, QueueId, Result, WorkCompletion, check_limit,
};
use inboxes::Inboxes;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, fence};
use std::time::{Duration, Instant};

/// Stalled queue pairs that one poll tries, so that a poll stays short.
const RESUMED_PER_POLL: usize = 16;

/// Where packets come, only one poll in so many tries them.
const POLLS_PER_RESUME: u32 = 64;

/// Who is making progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Driver {
    /// A thread of the program, in a post or a poll.
    Program,
    /// A thread of the program that is about to sleep.
    Sleeper,
    Agent,
}

pub(crate) struct Cq {
    pub(crate) nic: Arc<Nic>,
    pub(crate) id: QueueId,
    pub(crate) index: u32,
    pub(crate) record: View<CqRecord>,
    pub(crate) events: Arc<EventQueue<Event>>,
    pub(crate) channel: Option<Arc<EventQueue<QueueId>>>,
    /// How many of the queue pairs that receive here are UD.
    pub(crate) datagram_qps: AtomicU32,
    /// Whether one of its queue pairs has been connected by packets.
    pub(crate) has_packets: AtomicBool,
    inner: SpinLock<Inner>,
    /// Whether one of its responders has checked a key since one was last revoked.
    uses_keys: Listed,
    /// The queue pairs whose sends complete here and had to wait. This lock is a leaf.
    stalled: SpinLock<VecDeque<Arc<Qp>>>,
    has_stalled: AtomicBool,
    overrun_reported: AtomicBool,
}

#[derive(Default)]
pub(crate) struct Inner {
    pub(crate) entries: Entries,
    pub(crate) inboxes: Inboxes,
    /// As [`CqRecord::armed`], which only tells peers.
    armed: u32,
    /// Entries that may be polled before the inboxes need another look.
    credit: usize,
    senders: usize,
}

impl Cq {
    pub(crate) fn new(
        nic: &Arc<Nic>,
        entries: u32,
        events: Arc<EventQueue<Event>>,
        channel: Option<Arc<EventQueue<QueueId>>>,
    ) -> Result<Arc<Self>> {
        const OPERATION: &str = "create a completion queue";
        nic.cqs.insert(OPERATION, |index| {
            let record = nic.control.map(|control| control.cq(index as u32));
            let CqRecord { armed, covered, story, .. } = &*record;
            for word in [armed, covered, &story.is_overrun, &story.was_armed] {
                word.store(0, Relaxed);
            }
            story.channel.store(
                channel.as_ref().map_or(CqStory::NO_CHANNEL, |channel| channel.number()),
                Relaxed,
            );
            let cq = Self {
                nic: nic.clone(),
                id: QueueId::fresh(),
                index: index as u32,
                record,
                events,
                channel,
                datagram_qps: AtomicU32::new(0),
                has_packets: AtomicBool::new(false),
                inner: SpinLock::default(),
                uses_keys: Listed::default(),
                stalled: SpinLock::default(),
                has_stalled: AtomicBool::new(false),
                overrun_reported: AtomicBool::new(false),
            };
            cq.resize(OPERATION, entries)?;
            nic.control.story.cqs.insert(index);
            Ok(Arc::new(cq))
        })
    }

    pub(crate) fn destroy(&self) {
        self.nic.control.story.cqs.remove(self.index as usize);
        self.wait_for_responders();
        self.nic.cqs.remove(self.index as usize);
        self.stalled.lock().clear();
        self.events.remove(|event| *event == Event::CqOverrun(self.id));
        self.channel.iter().for_each(|channel| _ = channel.remove(|id| *id == self.id));
    }

    pub(crate) fn capacity(&self) -> u32 {
        // In a child of a fork, a thread that is gone may hold the lock.
        let is_ours = !self.nic.generation.is_inherited();
        if is_ours { self.inner.lock().entries.capacity() as u32 } else { 0 }
    }

    pub(crate) fn resize(&self, operation: &'static str, entries: u32) -> Result<()> {
        check_limit(operation, "entries", entries, self.nic.info.limits.cq_entries)?;
        self.with(|inner| {
            inner.inboxes.serve(&self.record.doorbell, &mut inner.entries, Driver::Program);
            let least = inner.entries.len().max(1);
            if (entries as usize) < least {
                let cause = format_args!("entries is {entries}, and it needs room for {least}");
                return Err(Error::new(ErrorKind::InvalidInput, operation, cause));
            }
            let no_memory = |_| {
                crate::nic::out_of_resources(operation, "malloc", nix::errno::Errno::ENOMEM.into())
            };
            inner.entries.resize(entries as usize).map_err(no_memory)?;
            self.record.story.capacity.store(entries, Relaxed);
            Ok(())
        })
    }

    /// Runs `work` under the lock, and then tells those who wait about the entries it added.
    #[inline(always)]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut Inner) -> R) -> R {
        let mut inner = self.inner.lock();
        let result = work(&mut inner);
        self.unlock(inner);
        result
    }

    #[inline(always)]
    fn unlock(&self, mut inner: Guard<'_, Inner>) {
        self.record.story.entries.store(inner.entries.len() as u32, Relaxed);
        let Some(armed_for) = inner.entries.take_news() else { return };
        if inner.armed == 0 && !inner.entries.overrun {
            drop(inner);
            // A waiter sets its word before it takes the lock to look, so this needs no fence.
            self.record.waiter.wake(os::futex_wake);
        } else {
            self.notify(inner, armed_for);
        }
    }

    #[inline(never)]
    fn notify(&self, mut inner: Guard<'_, Inner>, armed_for: u32) {
        let (fire, overrun) = (inner.armed >= armed_for, inner.entries.overrun);
        if fire {
            inner.armed = 0;
            self.record.armed.store(0, Relaxed);
        }
        drop(inner);
        self.record.waiter.wake(os::futex_wake);
        if fire && let Some(channel) = &self.channel {
            channel.push(self.id);
        }
        if overrun {
            self.record.story.is_overrun.store(1, Relaxed);
            // The caller may hold locks that the report needs.
            self.nic.this.call_agent(self.index, Urgency::Now);
        }
    }

    /// The keys, for a responder under this queue's lock. What a key allows holds until
    /// `wait_for_responders`.
    #[inline(always)]
    pub(crate) fn keys_for_responding(&self) -> &KeyTable {
        self.uses_keys.insert(&self.nic.key_users.responders, self.index as usize);
        &self.nic.keys.table
    }

    /// Returns once its responders are done with the keys that they have checked.
    pub(crate) fn wait_for_responders(&self) {
        self.with(|inner| {
            inner.inboxes.forget();
            self.uses_keys.remove(&self.nic.key_users.responders, self.index as usize);
        });
    }

    /// Makes room for one more sender in the list of stalled ones, so that posting never has to.
    pub(crate) fn add_sender(&self) {
        let senders = self.with(|inner| {
            inner.senders += 1;
            inner.senders
        });
        let mut stalled = self.stalled.lock();
        let more = senders.saturating_sub(stalled.len());
        stalled.reserve(more);
    }

    pub(crate) fn remove_sender(&self, qp: &Arc<Qp>) {
        self.with(|inner| inner.senders -= 1);
        self.stalled.lock().retain(|stalled| !Arc::ptr_eq(stalled, qp));
    }

    /// Lists a queue pair whose send queue needs to be driven later.
    pub(crate) fn stall(&self, qp: &Arc<Qp>, by: Driver) {
        if !qp.listed.swap(true, SeqCst) {
            let mut stalled = self.stalled.lock();
            stalled.push_back(qp.clone());
            self.has_stalled.store(true, Relaxed);
            drop(stalled);
            fence(SeqCst);
        }
        if by != Driver::Agent {
            self.nic.this.call_agent(self.index, Urgency::Lazy);
        }
    }

    /// Drives stalled queue pairs, and says how long those that are still stalled can rest.
    #[inline(never)]
    fn resume(&self, by: Driver) -> Option<Duration> {
        if by != Driver::Agent && self.record.covered.load(Relaxed) != 0 {
            self.record.covered.store(0, Relaxed);
        }
        let mut turns = if by == Driver::Program { RESUMED_PER_POLL } else { usize::MAX };
        let mut rest = None;
        while turns > 0 {
            let mut stalled = self.stalled.lock();
            let qp = stalled.pop_front();
            turns = (turns - 1).min(stalled.len());
            self.has_stalled.store(!stalled.is_empty(), Relaxed);
            drop(stalled);
            let Some(qp) = qp else { break };
            qp.listed.store(false, SeqCst);
            rest = [rest, qp.resume(by)].into_iter().flatten().min();
        }
        rest
    }

    /// The work outside the lock that may add entries.
    #[inline(always)]
    fn drive(&self, by: Driver) -> Option<Duration> {
        let has_datagrams = self.datagram_qps.load(Relaxed) != 0;
        if has_datagrams && self.nic.control.datagrams.is_ringing() {
            datagram::sort(&self.nic);
        }
        if self.has_packets.load(Relaxed) || (has_datagrams && self.nic.wire.is_open()) {
            watch::drive(&self.nic, by);
            // Answers drive their own queue pairs, so only timers are left, which are slow.
            // But a poll may send for a long time, and the agent must not think that none comes.
            let is_due = self.record.story.polls.load(Relaxed).is_multiple_of(POLLS_PER_RESUME)
                || self.record.covered.load(Relaxed) != 0;
            if by == Driver::Program && !is_due {
                return None;
            }
        }
        if self.has_stalled.load(Relaxed) { self.resume(by) } else { None }
    }

    /// Polls, and says how long a sleeper may sleep.
    #[inline(always)]
    fn poll_as(&self, into: &mut [WorkCompletion], by: Driver) -> Result<(usize, Duration)> {
        self.nic.check_owner("poll the completion queue")?;
        let rest = self.drive(by);
        let mut guard = self.inner.lock();
        let inner = &mut *guard;
        let mut left = Served::All;
        if inner.credit.min(inner.entries.len()) < into.len().max(1) {
            left = inner.inboxes.serve(&self.record.doorbell, &mut inner.entries, by);
            inner.credit = inner.entries.len();
        }
        let overrun = inner.entries.overrun;
        let count = if overrun { 0 } else { inner.entries.take(&self.nic.control, into) };
        inner.credit = inner.credit.saturating_sub(count);
        self.unlock(guard);
        if overrun {
            return Err(self.report_overrun("poll the completion queue"));
        }
        if left != Served::All {
            self.nic.this.call_agent(self.index, Urgency::Lazy);
        }
        Ok((count, [rest, left.rest()].into_iter().flatten().min().unwrap_or(Duration::MAX)))
    }

    #[inline]
    pub(crate) fn poll(&self, into: &mut [WorkCompletion]) -> Result<usize> {
        let polls = &self.record.story.polls;
        polls.store(polls.load(Relaxed).wrapping_add(1), Relaxed);
        match self.skim(into) {
            Some(count) => Ok(count),
            None => self.poll_generally(into),
        }
    }

    /// The poll of a queue that is empty, and has nothing to do but watch its busy inboxes.
    #[inline(always)]
    fn skim(&self, into: &mut [WorkCompletion]) -> Option<usize> {
        if self.record.story.entries.load(Relaxed) != 0
            || self.nic.generation.is_inherited()
            || self.datagram_qps.load(Relaxed) != 0
            || self.has_stalled.load(Relaxed)
            || self.has_packets.load(Relaxed)
            || self.record.doorbell.is_ringing()
        {
            return None;
        }
        let Inner { entries, inboxes, armed, .. } = &mut *self.inner.try_lock()?;
        // What bypasses the entries would neither notify nor count toward an overrun.
        let may_overrun = entries.overrun || inboxes.receive_slots > entries.capacity();
        if !entries.is_empty() || *armed != 0 || may_overrun { None } else { inboxes.skim(into) }
    }

    #[inline(never)]
    fn poll_generally(&self, into: &mut [WorkCompletion]) -> Result<usize> {
        Ok(self.poll_as(into, Driver::Program)?.0)
    }

    pub(crate) fn wait(&self, into: &mut [WorkCompletion], timeout: Duration) -> Result<usize> {
        let mut count = self.poll(into)?;
        if count > 0 || into.is_empty() {
            return Ok(count);
        }
        let start = Instant::now();
        loop {
            let left = timeout.saturating_sub(start.elapsed());
            if count > 0 || left.is_zero() {
                return Ok(count);
            }
            let mut polled = Ok((0, left));
            self.record.waiter.sleep_unless(
                || {
                    polled = self.poll_as(into, Driver::Sleeper);
                    polled.as_ref().ok().filter(|(count, _)| *count == 0).map(|(_, rest)| *rest)
                },
                |word, value, rest| os::futex_wait(word, value, rest.min(left)),
            );
            count = match polled?.0 {
                0 => self.poll(into)?,
                count => count,
            };
        }
    }

    /// Delivers the messages that have arrived. Their senders take them as delivered already.
    pub(crate) fn settle(&self) {
        let bell = &self.record.doorbell;
        self.with(|inner| inner.inboxes.serve(bell, &mut inner.entries, Driver::Program));
    }

    pub(crate) fn arm(&self, notify: Notify) -> Result<()> {
        const OPERATION: &str = "arm the completion queue";
        self.nic.check_owner(OPERATION)?;
        if self.channel.is_none() {
            return Err(Error::no_channel());
        }
        let level = match notify {
            Notify::Solicited => CqRecord::ARMED_SOLICITED,
            _ => CqRecord::ARMED_ANY,
        };
        // What arrived before this call must not fire it.
        self.drive(Driver::Program);
        self.settle();
        self.with(|inner| {
            self.record.story.was_armed.store(1, Relaxed);
            inner.armed = inner.armed.max(level);
            self.record.armed.store(inner.armed, Relaxed);
        });
        // Pairs with a sender's fence: it sees the arming, or what follows sees its message.
        fence(SeqCst);
        if self.drive(Driver::Sleeper).is_some() {
            self.nic.this.call_agent(self.index, Urgency::Now);
        }
        self.settle();
        Ok(())
    }

    /// The agent's turn. Says how soon it should come back, if it has to.
    pub(crate) fn cover(&self, tick: Duration) -> Option<Duration> {
        let mut rest = None;
        if self.has_stalled.load(Relaxed) {
            // Pollers clear this, and while they do, they are the ones that keep time.
            let alone = self.record.covered.swap(1, SeqCst) | self.record.armed.load(Relaxed) != 0;
            fence(SeqCst);
            rest = self.resume(Driver::Agent).map(|rest| if alone { rest } else { tick });
        }
        if rest.is_none() && self.record.covered.load(Relaxed) != 0 {
            self.record.covered.store(0, Relaxed);
        }
        // A poller has the lock. It may well be the thread that this one has just preempted.
        let Some(mut guard) = (0..64).find_map(|_| self.inner.try_lock()) else {
            let armed = self.record.armed.load(Relaxed) != 0;
            return Some(rest.unwrap_or(tick).min(if armed { tick / 32 } else { tick }));
        };
        let inner = &mut *guard;
        let left = inner.inboxes.serve(&self.record.doorbell, &mut inner.entries, Driver::Agent);
        let overrun = inner.entries.overrun;
        self.unlock(guard);
        if overrun {
            self.report_overrun("poll the completion queue");
        }
        [rest, left.rest()].into_iter().flatten().min()
    }

    pub(crate) fn check_usable(&self, operation: &'static str) -> Result<()> {
        let overrun = self.inner.lock().entries.overrun;
        if overrun { Err(self.report_overrun(operation)) } else { Ok(()) }
    }

    #[cold]
    fn report_overrun(&self, operation: &'static str) -> Error {
        if !self.overrun_reported.swap(true, Relaxed) {
            self.events.push(Event::CqOverrun(self.id));
            for qp in self.nic.qps.all() {
                if [&qp.send_cq, &qp.receive_cq].iter().any(|cq| cq.id == self.id) && qp.fail() {
                    qp.events.push(Event::QpFatal(qp.number));
                }
            }
        }
        let cause = format_args!("the completion queue overflowed its {} entries", self.capacity());
        Error::new(ErrorKind::Overrun, operation, cause).with_remedy(
            "give it an entry for every request of its queue pairs, unsignaled ones too",
        )
    }
}
