//! The progress thread's part in a [`stream`](super::stream): it sees to it that the messages on a CQ's
//! rings are served at once, for as long as messages keep coming.
//!
//! If the program polls the CQ, the polls serve the messages, and the thread only checks often that the
//! polls go on. Otherwise the thread spins. The thread leaves as soon as another thread wants its core.

use crate::path::{Cq, Nic};
use crate::shm::sleep::Urgency;
use crate::sys::are_copies_cheap;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{hint, thread};

/// A stream is over when no message has come for this long.
const LONGEST_GAP: Duration = Duration::from_micros(50);
/// The same, while the thread spins for another stream. A requester may post to several CQs in turn, as
/// a transfer over two devices does.
const LONGEST_SHARED_GAP: Duration = Duration::from_millis(2);
/// How long the thread spins before it turns to its other work.
const SPIN: Duration = Duration::from_micros(100);
/// Each look at a ring takes a cache line from the requester, so messages gather for this long.
const LOOK_INTERVAL: Duration = Duration::from_micros(3);
/// How long the thread sleeps while the program polls.
const NAP: Duration = Duration::from_micros(250);
/// A yield that takes longer than this has found a busy thread.
const CONTENDED: Duration = Duration::from_micros(200);

/// What each CQ keeps for the server.
#[derive(Default)]
pub(in crate::path) struct StreamCounts {
    /// Rises whenever bounced messages have been served. Only the holder of the CQ's lock changes it.
    batches: AtomicU32,
    /// The CQ's count of polls when the server last looked.
    polls: AtomicU32,
}

impl StreamCounts {
    #[inline]
    pub(super) fn count_batch(&self) {
        self.batches.store(self.batches.load(Relaxed).wrapping_add(1), Relaxed);
    }
}

struct ServedCq {
    cq: Arc<Cq>,
    batches: u32,
    /// When the last message was seen. `None` until the invitation is accepted.
    active_at: Option<Instant>,
    is_polled: bool,
}

impl ServedCq {
    /// Finds out whether the program has polled since the last call, and accepts the invitation once that is clear.
    fn begin_turn(&mut self, now: Instant, is_new: bool) {
        let polls = self.cq.record.debug.polls.load(Relaxed);
        self.is_polled = self.cq.path.streams.polls.swap(polls, Relaxed) != polls;
        // For a new CQ, the last call may be long ago.
        if self.active_at.is_none() && !(is_new && self.is_polled) {
            self.active_at = Some(now);
            self.cq.record.stream.accept();
        }
    }

    /// How long no message has come.
    fn gap(&mut self, now: Instant) -> Duration {
        let batches = self.cq.path.streams.batches.load(Relaxed);
        let Some(active_at) = &mut self.active_at else { return Duration::ZERO };
        if std::mem::replace(&mut self.batches, batches) != batches {
            *active_at = now;
        }
        now - *active_at
    }
}

impl Drop for ServedCq {
    fn drop(&mut self) {
        self.cq.record.stream.decline();
        // A requester that has not seen the change yet counts on one more turn.
        self.cq.nic.notifier.request_progress(self.cq.index, Urgency::Now);
    }
}

#[derive(Default)]
pub(crate) struct StreamServer {
    cqs: Vec<ServedCq>,
    /// Whether the last turn has found that another thread wants the core.
    is_contended: bool,
}

impl StreamServer {
    /// Takes the invitations among the `requested` CQs, and serves for a while. Says how long the thread may sleep.
    pub(crate) fn turn(&mut self, nic: &Nic, requested: &[usize]) -> Duration {
        let known = self.cqs.len();
        for &index in requested {
            if nic.control.cq(index as u32).stream.is_invited()
                && self.cqs.iter().all(|served| served.cq.index as usize != index)
                && let Some(cq) = nic.cqs.get(index)
            {
                self.cqs.push(ServedCq { cq, batches: 0, active_at: None, is_polled: false });
            }
        }
        if self.cqs.is_empty() || !are_copies_cheap() {
            self.cqs.clear();
            return Duration::MAX;
        }
        let (now, is_contended) = (Instant::now(), std::mem::take(&mut self.is_contended));
        for (index, served) in self.cqs.iter_mut().enumerate() {
            served.begin_turn(now, index >= known);
        }
        self.cqs.retain(|served| served.is_polled || !is_contended);
        self.leave_ended_streams(now);
        self.spin(now);
        match () {
            _ if self.has_unpolled() => Duration::ZERO,
            _ if self.cqs.is_empty() => Duration::MAX,
            _ => NAP,
        }
    }

    fn leave_ended_streams(&mut self, now: Instant) {
        let spins_on =
            self.cqs.iter_mut().any(|served| !served.is_polled && served.gap(now) <= LONGEST_GAP);
        let longest = if spins_on { LONGEST_SHARED_GAP } else { LONGEST_GAP };
        self.cqs
            .retain_mut(|served| served.gap(now) <= if served.is_polled { NAP } else { longest });
    }

    fn has_unpolled(&self) -> bool {
        self.cqs.iter().any(|served| !served.is_polled)
    }

    fn spin(&mut self, start: Instant) {
        let mut now = start;
        while self.has_unpolled() {
            if now - start >= SPIN {
                thread::yield_now();
                self.is_contended = now.elapsed() > CONTENDED;
                return;
            }
            let next_look = now + LOOK_INTERVAL;
            let unpolled = self.cqs.iter().filter(|served| !served.is_polled);
            unpolled.for_each(|served| served.cq.serve_unless_locked());
            while {
                now = Instant::now();
                now < next_look
            } {
                hint::spin_loop();
            }
            self.leave_ended_streams(now);
        }
    }
}
