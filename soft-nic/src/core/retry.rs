//! The retry counts and timers of the oldest request in a send queue, for every path.

use super::data_path::Wait;
use crate::wc_error::{Cause, WcError};
use ferroce_driver::timers::{UNLIMITED_RNR_RETRIES, ack_timeout, rnr_delay};
use ferroce_driver::{QpAttributes, Status};
use std::time::{Duration, Instant};

/// A sleeping thread is not woken sooner than this to try a request again.
pub(crate) const SHORTEST_SLEEP: Duration = Duration::from_micros(50);
const LONGEST_SLEEP: Duration = Duration::from_millis(16);
/// With no limit on RNR retries, the pause between them grows to this.
const LONGEST_RNR_PAUSE: Duration = Duration::from_millis(2);
/// How often a request looks for a receive during an RNR wait. Each look takes a cache line from the
/// peer, which should be left to post a run of receives.
const LOOK_INTERVAL: Duration = Duration::from_micros(3);
/// A peer that is not stopped may leave a request unanswered for at least this long.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);
/// How long a request waits, whatever its retry budget, for a process to get below a resource limit.
const LONGEST_AT_A_LIMIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct RetryState {
    /// The local ACK timeout. `None` is infinite.
    timeout: Option<Duration>,
    retry_count: u8,
    rnr_retry: u8,
    /// The retries that have been spent since the last progress.
    timeouts: u8,
    rnr_naks: u32,
    obstacle: Option<Cause>,
    stall: Option<Stall>,
}

/// The timers of a request whose path keeps none of its own.
struct Stall {
    since: Instant,
    reason: Wait,
    /// The end of the present wait, or `None` if the request may be tried at any time.
    not_before: Option<Instant>,
    /// When the RNR timer ends, and when to look for a receive before then.
    rnr_until: Instant,
    look_at: Instant,
    /// Since when the peer has been missing.
    missing_since: Option<Instant>,
    /// When the peer's process was last inspected.
    inspected_at: Instant,
    /// For how many seconds in a row the peer could have answered, and has not.
    silent_seconds: u32,
}

impl RetryState {
    pub(crate) fn configure(&mut self, attributes: &QpAttributes) {
        self.timeout = attributes.timeout.and_then(ack_timeout);
        self.retry_count = attributes.retry_count.unwrap_or(0);
        self.rnr_retry = attributes.rnr_retry.unwrap_or(0);
    }

    /// Any progress gives a request all its retries back.
    #[inline]
    pub(crate) fn reset(&mut self) {
        (self.timeouts, self.rnr_naks, self.obstacle, self.stall) = (0, 0, None, None);
    }

    /// Spends a retry on an ACK timeout, or fails if none is left.
    pub(crate) fn on_timeout(&mut self, cause: Cause) -> Result<(), WcError> {
        if self.timeouts >= self.retry_count {
            return Err(WcError::new(Status::RETRY_EXCEEDED, cause));
        }
        (self.timeouts, self.obstacle) = (self.timeouts + 1, Some(cause));
        Ok(())
    }

    /// Spends an RNR retry, or fails if none is left. Returns how long the request must wait.
    pub(crate) fn on_rnr_nak(&mut self, min_rnr_timer: u8) -> Result<Duration, WcError> {
        let least = match self.rnr_retry {
            UNLIMITED_RNR_RETRIES => {
                Duration::from_micros(10 * u64::from(self.rnr_naks)).min(LONGEST_RNR_PAUSE)
            }
            retries if self.rnr_naks < retries.into() => Duration::ZERO,
            _ => return Err(WcError::new(Status::RNR_RETRY_EXCEEDED, Cause::NoReceive)),
        };
        // The NAK is an answer, so the peer is there.
        (self.timeouts, self.obstacle) = (0, Some(Cause::NoReceive));
        self.rnr_naks = self.rnr_naks.saturating_add(1);
        Ok(rnr_delay(min_rnr_timer).max(least))
    }

    /// What holds the request up, for tools, if that is more than a slow peer.
    pub(super) fn obstacle(&self) -> Option<Cause> {
        self.obstacle
    }

    pub(crate) fn set_obstacle(&mut self, cause: Cause) {
        self.obstacle = Some(cause);
    }

    /// How long the request has been stalled.
    pub(crate) fn stalled_for(&self) -> Duration {
        self.stall.as_ref().map_or(Duration::ZERO, |stall| stall.since.elapsed())
    }

    /// Whether the request has nothing to wait for but its next turn.
    pub(super) fn awaits_turn(&self) -> bool {
        self.stall.as_ref().is_some_and(|stall| stall.reason == Wait::NextTurn)
    }

    /// Whether it is too early to try the request again. `sees_receive` can end an RNR wait.
    #[inline]
    pub(super) fn is_backing_off(&mut self, sees_receive: impl FnOnce() -> bool) -> bool {
        let Some(Stall { not_before: Some(not_before), reason, look_at, .. }) = &mut self.stall
        else {
            return false;
        };
        let now = Instant::now();
        if matches!(reason, Wait::Rnr(_)) && now >= *look_at {
            *look_at = now + LOOK_INTERVAL;
            *not_before = if sees_receive() { now } else { *not_before };
        }
        now < *not_before
    }

    /// Notes that the request has to wait once more, and fails if its retries are spent.
    /// `peer_should_answer` is asked once in each second of silence.
    pub(super) fn wait(
        &mut self,
        reason: Wait,
        peer_should_answer: impl FnOnce() -> bool,
    ) -> Result<(), WcError> {
        let now = Instant::now();
        let mut stall = self.stall.take().unwrap_or(Stall {
            since: now,
            reason,
            not_before: None,
            rnr_until: now,
            look_at: now,
            missing_since: None,
            inspected_at: now,
            silent_seconds: 0,
        });
        if !matches!(reason, Wait::Replies | Wait::Busy) {
            (stall.inspected_at, stall.silent_seconds) = (now, 0);
        } else if now - stall.inspected_at >= Duration::from_secs(1) {
            let seconds = if peer_should_answer() { stall.silent_seconds + 1 } else { 0 };
            (stall.inspected_at, stall.silent_seconds) = (now, seconds);
            let silence = Duration::from_secs(seconds.into());
            if self.budget().is_some_and(|budget| silence >= budget.max(LONGEST_SILENCE)) {
                return Err(WcError::new(Status::RETRY_EXCEEDED, Cause::PeerSilent));
            }
        }
        let backoff = ((now - stall.since) / 8).clamp(Duration::from_micros(5), LONGEST_SLEEP / 4);
        let not_before = match reason {
            Wait::Replies | Wait::NextTurn => None,
            Wait::Busy | Wait::Revocation => Some(now + backoff),
            Wait::Device => {
                (self.obstacle, self.timeouts, stall.missing_since) =
                    (Some(Cause::Stalled), 0, None);
                Some(now + backoff)
            }
            Wait::Rnr(min_rnr_timer) => {
                (stall.missing_since, stall.look_at) = (None, now + LOOK_INTERVAL);
                // A try before the end of the timer spends no retry.
                if now >= stall.rnr_until {
                    stall.rnr_until = now + self.on_rnr_nak(min_rnr_timer)?;
                }
                Some(stall.rnr_until)
            }
            Wait::Peer(cause) => {
                self.on_missing_peer(cause, now - *stall.missing_since.get_or_insert(now))?;
                Some(now + backoff)
            }
        };
        self.stall = Some(Stall { reason, not_before, ..stall });
        Ok(())
    }

    /// The time of all the tries together.
    fn budget(&self) -> Option<Duration> {
        Some(self.timeout? * (u32::from(self.retry_count) + 1))
    }

    /// Spends a retry for each ACK timeout that packets would have met in the time `missing`.
    fn on_missing_peer(&mut self, cause: Cause, missing: Duration) -> Result<(), WcError> {
        self.obstacle = Some(cause);
        while self.timeout.is_some_and(|one| missing >= one * (u32::from(self.timeouts) + 1)) {
            self.on_timeout(cause)?;
        }
        match cause.is_limit() && missing >= LONGEST_AT_A_LIMIT {
            true => Err(WcError::new(Status::RETRY_EXCEEDED, cause)),
            false => Ok(()),
        }
    }

    /// How long a thread may sleep before it tries again. The longer the stall, the longer the sleep.
    pub(super) fn next_timeout(&self) -> Duration {
        let Some(stall) = &self.stall else { return SHORTEST_SLEEP };
        if self.awaits_turn() {
            return Duration::ZERO;
        }
        let now = Instant::now();
        let backoff = ((now - stall.since) / 2).clamp(SHORTEST_SLEEP, LONGEST_SLEEP);
        backoff.max(stall.not_before.unwrap_or(now).saturating_duration_since(now))
    }
}
