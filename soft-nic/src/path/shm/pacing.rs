//! Shortcut `PACING`: the two ends of a stream of sends keep their distance.
//! Single 8 B sends are twice as fast between cores that share no cache, and no slower between
//! cores that do.
//!
//! An end that keeps up with the other reads each cache line while the other end is about to write it.
//! Every post then waits for a line to cross between the cores twice. So in a stream, a polling responder
//! lets messages gather for [`INTERVAL`], and a requester that runs short of receives lets those gather.
//!
//! While pacing is on, the requester also leaves out its announcements, and the fence that they need. The
//! responder makes up for them: it keeps the progress thread checking, and it ends pacing before any
//! thread sleeps. A message that crosses the end of pacing is found by one more look, an interval later.

use crate::shm::message_ring::MessageRing;
use crate::shm::ring::Cursor;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// The most that pacing delays a message.
const INTERVAL: Duration = Duration::from_micros(2);
/// Pacing pays only if an interval brings this many slots or receives.
pub(super) const LEAST_GATHERED: u32 = 6;
/// Pacing ends after this many intervals in a row that brought too few.
const LEAN_INTERVALS: u32 = 3;
/// The progress thread ends pacing if no poll has looked at the ring for this long.
const UNPOLLED: Duration = Duration::from_micros(100);
/// Pacing needs this many posted receives, or the requester would run out during an interval.
pub(super) const LEAST_RECEIVES: u32 = 64;
/// Pacing is tried after this many slots that the QP has not answered with a post. The number doubles
/// each time that pacing does not last.
const FIRST_TRIAL: u32 = 128;
const RAREST_TRIAL: u32 = 1 << 16;

/// The responder's state.
pub(super) struct Pacing {
    /// While pacing is on: when to look at the requester's position again.
    look_at: Option<Instant>,
    /// The slot up to which the requester had published at the last look.
    limit: u32,
    /// The slot at which pacing began, or at which the wait for a trial began.
    since: u32,
    trial_after: u32,
    lean_intervals: u32,
    /// The number of the QP's send turn at `since`.
    send_turn: u32,
}

impl Default for Pacing {
    fn default() -> Self {
        Self {
            look_at: None,
            limit: 0,
            since: 0,
            trial_after: FIRST_TRIAL,
            lean_intervals: 0,
            send_turn: 0,
        }
    }
}

impl Pacing {
    #[inline(always)]
    pub(super) fn is_on(&self) -> bool {
        self.look_at.is_some()
    }

    /// Whether it is time to try pacing, now that the responder has come to `cursor`.
    #[inline(always)]
    pub(super) fn is_trial_due(&mut self, cursor: Cursor, send_turn: u32) -> bool {
        if self.send_turn != send_turn {
            (self.send_turn, self.since) = (send_turn, cursor.slot);
        }
        cursor.slot.wrapping_sub(self.since) >= self.trial_after
    }

    /// Starts the trial that is due, or skips it.
    pub(super) fn try_if(&mut self, is_possible: bool, ring: &MessageRing, cursor: Cursor) {
        (self.since, self.limit, self.lean_intervals) = (cursor.slot, cursor.slot, 0);
        if is_possible {
            self.look_at = Some(Instant::now() + INTERVAL);
            ring.head.hints.is_paced.store(1, Relaxed);
        }
    }

    /// How many slots a poll may take from `cursor` on. Gives `None` if pacing should end.
    #[inline(always)]
    pub(super) fn allowance(&mut self, ring: &MessageRing, cursor: Cursor) -> Option<u32> {
        let ahead = |limit: u32| limit.wrapping_sub(cursor.slot).cast_signed().max(0) as u32;
        if ahead(self.limit) > 0 && cursor.peek(&ring.slots).is_some() {
            return Some(ahead(self.limit));
        }
        let now = Instant::now();
        if now < self.look_at? {
            return Some(0);
        }
        // The position is only a hint. Each slot's own stamp says whether the slot is published.
        (self.limit, self.look_at) = (ring.head.sender.slot.load(Relaxed), Some(now + INTERVAL));
        let gathered = cursor.peek(&ring.slots).map_or(0, |_| ahead(self.limit).max(1));
        self.lean_intervals = if gathered < LEAST_GATHERED { self.lean_intervals + 1 } else { 0 };
        (self.lean_intervals < LEAN_INTERVALS).then_some(gathered)
    }

    pub(super) fn is_polled(&self) -> bool {
        self.look_at.is_some_and(|at| at.elapsed() < UNPOLLED)
    }

    /// The responder must look at the ring next, and once more after `Served::RECHECK`.
    #[cold]
    pub(super) fn end(&mut self, ring: &MessageRing, cursor: Cursor) {
        self.trial_after = match cursor.slot.wrapping_sub(self.since) {
            ..FIRST_TRIAL => (2 * self.trial_after).min(RAREST_TRIAL),
            _ => FIRST_TRIAL,
        };
        (self.since, self.look_at) = (cursor.slot, None);
        ring.head.hints.is_paced.store(0, SeqCst);
        wait_one_interval();
    }
}

#[cold]
pub(super) fn wait_one_interval() {
    let start = Instant::now();
    while start.elapsed() < INTERVAL {
        std::hint::spin_loop();
    }
}
