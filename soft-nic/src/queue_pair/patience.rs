//! The timers and retry counts of the request at the head of a send queue.

use super::step::Wait;
use crate::fault::{Cause, Fault};
use ferroce_driver::timers::{UNLIMITED_RNR_RETRIES, ack_timeout, rnr_delay};
use ferroce_driver::{QpAttributes, Status};
use std::time::{Duration, Instant};

/// A sleeper is not woken sooner than this to try again.
pub(super) const SHORTEST_REST: Duration = Duration::from_micros(50);
const LONGEST_REST: Duration = Duration::from_millis(16);
/// How long a process that is not stopped may leave a request unanswered, at least.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);
/// How long a request waits, whatever its retry budget, for a process to get below a limit.
const LONGEST_AT_A_LIMIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Patience {
    /// How long a peer may be missing; `None` is for ever.
    budget: Option<Duration>,
    rnr_retry: u8,
    waiting: Option<Waiting>,
}

struct Waiting {
    since: Instant,
    not_before: Instant,
    missing_since: Option<Instant>,
    /// When the silence was last looked into, and for how many seconds it has had no excuse.
    silence: (Instant, u32),
    rnr_retries: u8,
    obstacle: Option<Cause>,
}

impl Patience {
    pub(super) fn configure(&mut self, attributes: &QpAttributes) {
        let tries = u32::from(attributes.retry_count.unwrap_or(0)) + 1;
        self.budget = attributes.timeout.and_then(ack_timeout).map(|timeout| timeout * tries);
        self.rnr_retry = attributes.rnr_retry.unwrap_or(0);
    }

    /// Progress refills both counts.
    #[inline]
    pub(super) fn refill(&mut self) {
        self.waiting = None;
    }

    /// What has held the request up, if it is more than a slow peer.
    pub(super) fn obstacle(&self) -> Option<Cause> {
        self.waiting.as_ref()?.obstacle
    }

    /// Whether it is too early to try again.
    pub(super) fn holds_back(&self) -> bool {
        self.waiting.as_ref().is_some_and(|waiting| Instant::now() < waiting.not_before)
    }

    /// Notes one more reason to wait. Returns for how long it has waited, unless that is enough.
    /// `is_unexcused` is asked once in each second of silence.
    pub(super) fn wait(
        &mut self,
        reason: Wait,
        is_unexcused: impl FnOnce() -> bool,
    ) -> Result<Duration, Fault> {
        let now = Instant::now();
        let fresh = Waiting {
            since: now,
            not_before: now,
            missing_since: None,
            silence: (now, 0),
            rnr_retries: 0,
            obstacle: None,
        };
        let waiting = self.waiting.get_or_insert(fresh);
        waiting.obstacle = match reason {
            Wait::Receive(_) => Some(Cause::NoReceive),
            Wait::Peer(cause) => Some(cause),
            // Between two tries, a relayed request waits for its reply.
            Wait::Replies | Wait::Busy => waiting.obstacle,
        };
        let (looked, seconds) = waiting.silence;
        if !matches!(reason, Wait::Replies | Wait::Busy) {
            waiting.silence = (now, 0);
        } else if now - looked >= Duration::from_secs(1) {
            waiting.silence = (now, if is_unexcused() { seconds.saturating_add(1) } else { 0 });
            let silence = Duration::from_secs(waiting.silence.1.into());
            if self.budget.is_some_and(|budget| silence >= budget.max(LONGEST_SILENCE)) {
                return Err(Fault::new(Status::RETRY_EXCEEDED, Cause::PeerSilent));
            }
        }
        let age = now - waiting.since;
        let backoff = (age / 8).clamp(Duration::from_micros(5), LONGEST_REST / 4);
        let delay = match reason {
            Wait::Replies => Duration::ZERO,
            Wait::Busy => backoff,
            Wait::Receive(timer) => {
                waiting.missing_since = None;
                if self.rnr_retry != UNLIMITED_RNR_RETRIES {
                    if waiting.rnr_retries >= self.rnr_retry {
                        return Err(Fault::new(Status::RNR_RETRY_EXCEEDED, Cause::NoReceive));
                    }
                    waiting.rnr_retries += 1;
                }
                rnr_delay(timer)
            }
            Wait::Peer(cause) => {
                let missing = now - *waiting.missing_since.get_or_insert(now);
                if self.budget.is_some_and(|budget| missing >= budget)
                    || (cause.is_limit() && missing >= LONGEST_AT_A_LIMIT)
                {
                    return Err(Fault::new(Status::RETRY_EXCEEDED, cause));
                }
                backoff
            }
        };
        waiting.not_before = now + delay;
        Ok(age)
    }

    /// How long a sleeper can sleep before it tries again: longer, the longer the wait has been.
    pub(super) fn rest(&self) -> Duration {
        let Some(waiting) = &self.waiting else { return SHORTEST_REST };
        let now = Instant::now();
        let backoff = ((now - waiting.since) / 2).clamp(SHORTEST_REST, LONGEST_REST);
        backoff.max(waiting.not_before.saturating_duration_since(now))
    }
}
