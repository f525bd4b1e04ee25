//! What a requester does when no answer comes: it probes, goes back, and in the end gives up.

use super::Sink;
use super::requester::{Entry, READ_PACKETS, Requester, Requests};
use super::tally::Count;
use crate::fault::{Cause, Fault};
use ferroce_driver::{Opcode, Status};
use std::time::{Duration, Instant};

const LONGEST_BETWEEN_PROBES: Duration = Duration::from_millis(250);

/// What has been tried since the last progress.
#[derive(Default)]
pub(super) struct Recovery {
    pub(super) timeout_at: Option<Instant>,
    pub(super) timeouts: u8,
    pub(super) probes: u32,
    pub(super) rewound_at: Option<Instant>,
    /// The peer had no receive. Nothing is sent until then, and after it only one packet.
    pub(super) held_until: Option<Instant>,
    pub(super) rnr_naks: u32,
}

impl Requester {
    /// What holds its first request up, if it is more than a lost packet or two.
    #[inline]
    pub(crate) fn obstacle(&self) -> Option<Cause> {
        match self.recovery {
            Recovery { probes: 3.., .. } | Recovery { timeouts: 1.., .. } => Some(Cause::NoAnswer),
            Recovery { rnr_naks: 1.., .. } => Some(Cause::NoReceive),
            _ => None,
        }
    }

    /// When `transmit` next has something to do, unless an answer comes first.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        match self.answered < self.next {
            true => [Some(self.probe_at()), self.recovery.timeout_at, self.owed_at()]
                .into_iter()
                .flatten()
                .min(),
            false if self.entries.is_empty() => None,
            false => Some(self.recovery.held_until.unwrap_or(self.last_news)),
        }
    }

    #[inline]
    pub(super) fn probe_at(&self) -> Instant {
        let longest = self.settings.timeout.map_or(Duration::MAX, |timeout| timeout / 8);
        self.last_news + self.round_trip.patience(longest.min(LONGEST_BETWEEN_PROBES))
    }

    /// Sends the newest packet again. The answer to that tells what is missing.
    #[cold]
    pub(super) fn ask_again(
        &mut self,
        now: Instant,
        requests: &mut impl Requests,
        sink: &mut impl Sink,
    ) {
        let newest = self.next - 1;
        let index = self.entries.partition_point(|entry| entry.end <= newest);
        let Entry { work, first, .. } = &self.entries[index];
        // Once rxe has been asked for the end of a read, it never again gives what is before that.
        let from = match work.opcode {
            Opcode::READ => (newest - (newest - first) % READ_PACKETS).max(self.answered),
            _ => newest,
        };
        sink.count(Count::Probes);
        // If its memory is gone, that shows when its turn comes again.
        _ = self.send(&self.entries[index], index, from, true, requests, sink);
        self.last_news = now;
        self.note_asking(now);
    }

    /// Recovers from a lost tail, answer or NAK. It spends no retry.
    #[cold]
    pub(super) fn probe(
        &mut self,
        now: Instant,
        requests: &mut impl Requests,
        sink: &mut impl Sink,
    ) {
        self.recovery.rewound_at = None;
        if self.asked > self.answered {
            self.round_trip.probed();
            self.recovery.probes += 1;
        }
        if self.recovery.probes <= 1 {
            return self.ask_again(now, requests, sink);
        }
        // Other responders send one NAK for a gap, and then say nothing until it is filled.
        sink.count(Count::Probes);
        self.window.collapse();
        self.rewind();
    }

    #[cold]
    pub(super) fn time_out(&mut self, sink: &mut impl Sink) -> Result<(), Fault> {
        sink.count(Count::Timeouts);
        if self.recovery.timeouts >= self.settings.retry_count {
            return Err(Fault::new(Status::RETRY_EXCEEDED, Cause::NoAnswer));
        }
        self.recovery.timeouts += 1;
        (self.recovery.timeout_at, self.recovery.rewound_at) = (None, None);
        self.window.collapse();
        self.rewind();
        Ok(())
    }

    /// Goes back to the first packet that is not answered.
    pub(super) fn rewind(&mut self) {
        (self.next, self.asked, self.cursor) = (self.answered, self.answered, 0);
        self.fetches.clear();
        self.round_trip.spoil();
    }
}
