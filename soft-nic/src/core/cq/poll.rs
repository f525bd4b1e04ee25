//! Polling, waiting and arming, and the progress that each makes for the CQ's QPs.
//!
//! Shortcut `DIRECT_POLL`: while no CQE waits, a poll has the watched responders put their CQEs
//! straight into the program's array. An 8 B send's latency gains 22%.

use super::{Cq, CqState, CqeSink, spinning};
use crate::core::data_path::{Caller, DataPath, Served};
use crate::core::qp::Qp;
use crate::shm::layout::CqRecord;
use crate::shm::sleep::Urgency;
use crate::sys;
use ferroce_driver::{Departures, Error, Notify, Result, WorkCompletion};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

pub(super) const POLL: &str = "poll the completion queue";
/// The most stalled QPs that one poll resumes, so that a poll stays short.
const RESUMED_PER_POLL: usize = 16;

impl<P: DataPath> CqState<P> {
    /// Whether CQEs may bypass the queue. They would neither notify nor count toward an overrun.
    #[inline(always)]
    fn is_direct(&self) -> bool {
        self.cqes.len() == 0
            && self.armed == 0
            && self.may_poll_directly
            && !self.cqes.is_overrun
            && self.responders.receive_slots <= self.cqes.capacity()
    }
}

fn sooner(one: Option<Duration>, other: Option<Duration>) -> Option<Duration> {
    one.into_iter().chain(other).min()
}

impl<P: DataPath> Cq<P> {
    /// Makes room for one more QP in the list of stalled QPs, so that a post never allocates.
    pub(in crate::core) fn add_sender(&self) {
        let senders = self.with(|state| {
            state.senders += 1;
            state.senders
        });
        let mut stalled = self.stalled.lock();
        let more = senders.saturating_sub(stalled.len());
        stalled.reserve(more);
    }

    pub(in crate::core) fn remove_sender(&self, qp: &Arc<Qp<P>>) {
        self.with(|state| state.senders -= 1);
        self.stalled.lock().retain(|stalled| !Arc::ptr_eq(stalled, qp));
    }

    /// Lists a QP whose send queue needs to be resumed later.
    #[inline(always)]
    pub(in crate::core) fn stall(&self, qp: &Arc<Qp<P>>, caller: Caller) {
        if !qp.is_stalled.load(SeqCst) {
            self.add_stalled(qp);
        }
        if caller != Caller::ProgressThread {
            self.nic.notifier.request_progress(self.index, Urgency::Lazy);
        }
    }

    #[inline(never)]
    fn add_stalled(&self, qp: &Arc<Qp<P>>) {
        if !qp.is_stalled.swap(true, SeqCst) {
            let mut stalled = self.stalled.lock();
            stalled.push_back(qp.clone());
            self.has_stalled.store(true, Relaxed);
            drop(stalled);
            fence(SeqCst);
        }
    }

    /// Resumes stalled QPs, and says how soon those that are still stalled need another turn.
    #[inline(never)]
    fn resume_stalled(&self, caller: Caller) -> Option<Duration> {
        if caller != Caller::ProgressThread && self.record.is_unpolled.load(Relaxed) != 0 {
            self.record.is_unpolled.store(0, Relaxed);
        }
        let mut turns = if caller == Caller::Program { RESUMED_PER_POLL } else { usize::MAX };
        let mut timeout = None;
        while turns > 0 {
            let mut stalled = self.stalled.lock();
            let qp = stalled.pop_front();
            turns = (turns - 1).min(stalled.len());
            self.has_stalled.store(!stalled.is_empty(), Relaxed);
            drop(stalled);
            let Some(qp) = qp else { break };
            qp.is_stalled.store(false, SeqCst);
            timeout = sooner(timeout, qp.resume(caller));
        }
        timeout
    }

    /// The work outside the lock that may add CQEs. Says how soon a stalled QP needs another turn.
    #[inline(always)]
    fn drive(&self, caller: Caller) -> Option<Duration> {
        let resumes = P::poll(self, caller) && self.has_stalled.load(Relaxed);
        if resumes { self.resume_stalled(caller) } else { None }
    }

    /// Serves the responders if need be, and takes CQEs. Also says what the responders have left.
    #[inline(always)]
    fn take(&self, into: &mut [WorkCompletion], caller: Caller) -> Result<(usize, Served)> {
        let (mut guard, doorbell) = (self.state.lock(), &self.record.doorbell);
        let state = &mut *guard;
        let (mut count, mut left) = (0, Served::All);
        if state.is_direct() && !doorbell.is_ringing() {
            let cqes = &mut CqeSink::new(&mut state.cqes, into);
            left = state.responders.serve_watched(doorbell, cqes, caller);
            count = cqes.count;
            if state.cqes.len() == 0 && left == Served::All {
                return Ok((count, left));
            }
        } else if state.credit.min(state.cqes.len()) < into.len().max(1) {
            left = self.serve(state, caller);
            state.credit = state.cqes.len();
        }
        let is_overrun = state.cqes.is_overrun && count == 0;
        if !is_overrun && count == 0 {
            count = state.cqes.take(&self.nic.control, into);
            state.credit = state.credit.saturating_sub(count);
        }
        self.unlock(guard);
        if is_overrun {
            return Err(self.report_overrun(POLL));
        }
        if left != Served::All {
            self.nic.notifier.request_progress(self.index, Urgency::Lazy);
        }
        Ok((count, left))
    }

    #[inline(never)]
    pub(crate) fn poll(&self, into: &mut [WorkCompletion]) -> Result<usize> {
        self.nic.check_owner(POLL)?;
        let polls = &self.record.debug.polls;
        polls.store(polls.load(Relaxed).wrapping_add(1), Relaxed);
        self.drive(Caller::Program);
        let (count, _) = self.take(into, Caller::Program)?;
        match count {
            0 => self.count_empty_poll(),
            _ => self.empty_polls.store(0, Relaxed),
        }
        Ok(count)
    }

    #[inline(always)]
    pub(crate) fn count_empty_poll(&self) {
        let empty_polls = self.empty_polls.load(Relaxed).wrapping_add(1);
        self.empty_polls.store(empty_polls, Relaxed);
        if empty_polls.is_multiple_of(spinning::EMPTY_POLLS) {
            spinning::offer_core();
        }
    }

    /// As a poll that takes every CQE, each with whether it is solicited.
    pub(crate) fn drain(&self, into: &mut Vec<(WorkCompletion, bool)>) {
        self.drive(Caller::Program);
        let left = self.with(|state| {
            let left = self.serve(state, Caller::Program);
            state.cqes.drain(&self.nic.control, into);
            left
        });
        if left != Served::All {
            self.nic.notifier.request_progress(self.index, Urgency::Lazy);
        }
    }

    pub(crate) fn wait(&self, into: &mut [WorkCompletion], timeout: Duration) -> Result<usize> {
        let mut count = self.poll(into)?;
        if count > 0 || into.is_empty() {
            return Ok(count);
        }
        let start = Instant::now();
        loop {
            let time_left = timeout.saturating_sub(start.elapsed());
            if count > 0 || time_left.is_zero() {
                return Ok(count);
            }
            let mut polled = Ok((0, Served::All));
            self.record.waiter.sleep_unless(
                || {
                    let timeout = self.drive(Caller::Sleeper);
                    polled = self.take(into, Caller::Sleeper);
                    let (_, left) = polled.as_ref().ok().filter(|(count, _)| *count == 0)?;
                    sooner(Some(time_left), sooner(timeout, left.timeout()))
                },
                sys::futex_wait,
            );
            count = match polled?.0 {
                0 => self.poll(into)?,
                count => count,
            };
        }
    }

    pub(crate) fn arm(&self, notify: Notify) -> Result<()> {
        self.nic.check_owner("arm the completion queue")?;
        if self.channel.is_none() {
            return Err(Error::no_channel());
        }
        let renews = !self.device.departs(Departures::ARMING_IGNORES_OLD_CQES);
        if !renews {
            // The messages that have arrived are old CQEs too.
            self.serve_responders();
        }
        self.with(|state| {
            self.record.debug.was_armed.store(1, Relaxed);
            state.armed = state.armed.max(CqRecord::notify_level(notify == Notify::Solicited));
            self.record.armed.store(state.armed, Relaxed);
            // Rule S25. The providers of mlx4, mlx5, EFA, hns and bnxt_re all send their consumer index
            // when they arm, so that the adapter can notify for what the program has yet to poll.
            if renews {
                state.cqes.renew_unnotified();
            }
        });
        // Pairs with a sender's fence: the sender sees the arming, or what follows sees its message.
        fence(SeqCst);
        let is_stalled = self.drive(Caller::Sleeper).is_some();
        if self.with(|state| self.serve(state, Caller::Sleeper)) != Served::All || is_stalled {
            self.nic.notifier.request_progress(self.index, Urgency::Now);
        }
        Ok(())
    }

    /// The progress thread's look at the responders, while it spins for messages.
    pub(crate) fn serve_unless_locked(&self) {
        if let Some(mut state) = self.state.try_lock_behind_waiters() {
            self.serve(&mut state, Caller::ProgressThread);
            self.unlock(state);
        }
    }

    /// The progress thread's turn. Says how soon the thread should come back, if it has to.
    pub(crate) fn progress(&self, tick: Duration) -> Option<Duration> {
        let (mut timeout, is_unpolled) = (None, &self.record.is_unpolled);
        if self.has_stalled.load(Relaxed) {
            // Pollers clear this flag. While they do, they keep time for the stalled QPs.
            let is_alone = is_unpolled.load(Relaxed) != 0 || self.is_armed();
            // A thread that is in a long post may not poll for a while, and needs no help. The flag would
            // have each reply wake this thread, which may then take that thread's core.
            if is_alone || !self.stalled.lock().iter().any(|qp| qp.is_being_driven()) {
                is_unpolled.store(1, Relaxed);
            }
            fence(SeqCst);
            let due = self.resume_stalled(Caller::ProgressThread);
            timeout = due.map(|due| if is_alone { due } else { tick });
        }
        if timeout.is_none() && is_unpolled.load(Relaxed) != 0 {
            is_unpolled.store(0, Relaxed);
        }
        // A poller has the lock, and may be the very thread that this thread has preempted.
        let Some(mut state) = (0..64).find_map(|_| self.state.try_lock()) else {
            return sooner(timeout, Some(if self.is_armed() { tick / 32 } else { tick }));
        };
        let left = self.serve(&mut state, Caller::ProgressThread);
        let is_overrun = state.cqes.is_overrun;
        self.unlock(state);
        if is_overrun {
            self.report_overrun(POLL);
        }
        sooner(timeout, left.timeout())
    }
}
