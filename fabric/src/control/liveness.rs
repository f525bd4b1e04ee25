//! The failure detector, which finds failed ranks and makes sure that every rank learns of them. It
//! is a state machine with no clock or socket.
//!
//! Each rank pings only the next living rank, so the cost per rank does not grow with the job.
//! Timeouts count this rank's own ticks instead of time, so a job that is suspended as a whole
//! continues when it is resumed.

use super::Notice;
use super::message::{ControlMessage, FailureCause};
use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// A rank that leaves this many pings unanswered has failed.
pub(super) const MAX_MISSED_PINGS: u32 = 32;
/// A rank that answers is pinged once in this many ticks.
const TICKS_PER_PING: u32 = 4;
/// After this many unanswered pings, every rank is pinged: neighbouring ranks often share a host,
/// and fail together.
const SUSPECT_AFTER_PINGS: u32 = 8;

#[derive(Default)]
pub(super) struct Liveness {
    rank: usize,
    size: usize,
    ticks: u32,
    /// For each rank that owes a `Pong`: how many pings it has missed.
    unanswered: BTreeMap<usize, u32>,
    failed: BTreeMap<usize, FailureCause>,
    /// Pairs of a rank to notify and a failed rank, until the `FailedAck` arrives.
    unacknowledged: BTreeSet<(usize, usize)>,
    /// The notices that their ranks have yet to acknowledge.
    unacknowledged_notices: BTreeSet<(usize, Notice)>,
    /// The failures that this rank's endpoints have yet to hear of.
    pub(super) new_failures: Vec<(usize, FailureCause)>,
    pub(super) outgoing: VecDeque<(usize, ControlMessage)>,
}

impl Liveness {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, ..Self::default() }
    }

    pub(super) fn has_failed(&self, rank: usize) -> bool {
        self.failed.contains_key(&rank)
    }

    pub(super) fn failed(&self) -> Vec<usize> {
        self.failed.keys().copied().collect()
    }

    /// The other living ranks in ring order, starting with the next.
    fn others(&self) -> impl DoubleEndedIterator<Item = usize> {
        (1..self.size).map(|step| (self.rank + step) % self.size).filter(|r| !self.has_failed(*r))
    }

    pub(super) fn tick(&mut self) {
        if !self.has_failed(self.rank) {
            self.send_pings();
        }
        self.send_failures();
        self.unacknowledged_notices.retain(|(to, _)| !self.failed.contains_key(to));
        let notices = self.unacknowledged_notices.iter();
        self.outgoing.extend(notices.map(|&(to, notice)| (to, ControlMessage::Notice(notice))));
    }

    pub(super) fn send_notice(&mut self, to: usize, notice: Notice) {
        self.unacknowledged_notices.extend(notice.needs_ack().then_some((to, notice)));
        self.outgoing.push_back((to, ControlMessage::Notice(notice)));
    }

    fn send_pings(&mut self) {
        let pings_all = self.unanswered.values().any(|count| *count == SUSPECT_AFTER_PINGS);
        let is_due = self.ticks.is_multiple_of(TICKS_PER_PING);
        self.ticks = self.ticks.wrapping_add(1);
        let targets: Vec<_> =
            self.others().take(if pings_all { self.size } else { is_due.into() }).collect();
        targets.into_iter().for_each(|rank| _ = self.unanswered.entry(rank).or_default());
        for (rank, count) in self.unanswered.clone() {
            if count == MAX_MISSED_PINGS {
                self.report_failure(rank, FailureCause::Unresponsive);
            } else {
                self.unanswered.insert(rank, count + 1);
                self.outgoing.push_back((rank, ControlMessage::Ping));
            }
        }
    }

    fn send_failures(&mut self) {
        let messages = self
            .unacknowledged
            .iter()
            .map(|&(to, rank)| (to, ControlMessage::Failed(rank, self.failed[&rank])));
        self.outgoing.extend(messages);
    }

    /// Marks `rank` as failed, and returns whether that was not known before.
    fn record_failure(&mut self, rank: usize, cause: FailureCause) -> bool {
        if self.has_failed(rank) {
            return false;
        }
        self.failed.insert(rank, cause);
        self.unanswered.remove(&rank);
        self.unacknowledged.retain(|(to, _)| *to != rank);
        self.new_failures.push((rank, cause));
        true
    }

    /// Announces a failure that this rank has detected.
    pub(super) fn report_failure(&mut self, rank: usize, cause: FailureCause) {
        if self.has_failed(self.rank) || !self.record_failure(rank, cause) {
            return;
        }
        self.outgoing.push_back((rank, ControlMessage::Failed(rank, cause)));
        // Repeat all known failures, because `rank` may have died while it was announcing some of
        // them.
        let all = self.others().flat_map(|to| self.failed.keys().map(move |rank| (to, *rank)));
        self.unacknowledged = all.collect();
        self.send_failures();
    }

    /// Passes the known failures on to the next rank. When two ranks report each other, every other
    /// rank accepts only the report that it hears first, so forwarding is what makes the survivors
    /// agree.
    fn forward_failures(&mut self) {
        let Some(next) = self.others().next().filter(|_| !self.has_failed(self.rank)) else {
            return;
        };
        self.unacknowledged.extend(self.failed.keys().map(|rank| (next, *rank)));
        self.send_failures();
    }

    /// Tells the previous rank in the ring that this rank is leaving. The message is sent three
    /// times, because this rank will not be here to repeat a lost one.
    pub(super) fn leave(&mut self) {
        let watcher = self.others().next_back();
        let notice = watcher.map(|to| (to, ControlMessage::Failed(self.rank, FailureCause::Left)));
        self.outgoing.extend([notice; 3].into_iter().flatten());
    }

    pub(super) fn on_message(&mut self, from: usize, message: ControlMessage) {
        if let Some(&cause) = self.failed.get(&from) {
            if matches!(message, ControlMessage::Ping | ControlMessage::Hello(_)) {
                self.outgoing.push_back((from, ControlMessage::Failed(from, cause)));
            } else if let ControlMessage::Failed(rank, _) = message {
                self.outgoing.push_back((from, ControlMessage::FailedAck(rank)));
            }
            return;
        }
        self.unanswered.remove(&from);
        match message {
            ControlMessage::Ping if !self.has_failed(self.rank) => {
                self.outgoing.push_back((from, ControlMessage::Pong))
            }
            ControlMessage::Failed(rank, cause) => {
                if rank == from {
                    self.report_failure(rank, cause)
                } else if self.record_failure(rank, cause) {
                    self.forward_failures();
                }
                self.outgoing.push_back((from, ControlMessage::FailedAck(rank)));
            }
            ControlMessage::FailedAck(rank) => _ = self.unacknowledged.remove(&(from, rank)),
            ControlMessage::Notice(notice) if notice.needs_ack() => {
                self.outgoing.push_back((from, ControlMessage::NoticeAck(notice)))
            }
            ControlMessage::NoticeAck(notice) => {
                self.unacknowledged_notices.remove(&(from, notice));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ticks every rank but the `dead`, and delivers their messages. One message in ten is lost.
    fn tick(ranks: &mut [Liveness], dead: &[usize], random: &mut fastrand::Rng) -> usize {
        let living: Vec<_> = (0..ranks.len()).filter(|rank| !dead.contains(rank)).collect();
        living.iter().for_each(|&rank| ranks[rank].tick());
        let mut sent = 0;
        while let Some(&from) = living.iter().find(|&&rank| !ranks[rank].outgoing.is_empty()) {
            let (to, message) = ranks[from].outgoing.pop_front().unwrap();
            sent += 1;
            if !dead.contains(&to) && random.u8(..10) != 0 {
                assert_eq!(
                    ControlMessage::decode(&message.encode(from), ranks.len()),
                    Some((from, message))
                );
                ranks[to].on_message(from, message);
            }
        }
        sent
    }

    #[test]
    fn survivors_soon_agree_on_the_failed_ranks_and_then_send_little() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let size = random.usize(2..24);
            let mut ranks: Vec<_> = (0..size).map(|rank| Liveness::new(rank, size)).collect();
            for _ in 0..random.u32(..3 * MAX_MISSED_PINGS) {
                tick(&mut ranks, &[], &mut random);
            }
            let mut dead = random.choose_multiple(0..size, size / 2);
            dead.sort_unstable();
            for _ in 0..3 * MAX_MISSED_PINGS / 2 {
                tick(&mut ranks, &dead, &mut random);
            }
            for rank in (0..size).filter(|rank| !dead.contains(rank)) {
                assert_eq!(ranks[rank].failed(), dead, "seed {seed}");
            }
            let sent: usize =
                (0..MAX_MISSED_PINGS).map(|_| tick(&mut ranks, &dead, &mut random)).sum();
            assert!(sent <= size * MAX_MISSED_PINGS as usize, "seed {seed}: {sent} messages");
        }
    }

    #[test]
    fn the_other_ranks_agree_when_two_report_each_other_as_failed() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let size = random.usize(3..10);
            let mut ranks: Vec<_> = (0..size).map(|rank| Liveness::new(rank, size)).collect();
            let pair = random.choose_multiple(0..size, 2);
            let mut messages = Vec::new();
            for (from, to) in [(pair[0], pair[1]), (pair[1], pair[0])] {
                ranks[from].report_failure(to, FailureCause::Disconnected);
                messages.extend(
                    ranks[from].outgoing.drain(..).map(|(to, message)| (from, to, message)),
                );
            }
            random.shuffle(&mut messages);
            messages
                .into_iter()
                .for_each(|(from, to, message)| ranks[to].on_message(from, message));
            (0..3 * MAX_MISSED_PINGS).for_each(|_| _ = tick(&mut ranks, &[], &mut random));
            let living = ranks.iter().filter(|view| !view.has_failed(view.rank));
            let views: BTreeSet<_> = living.map(Liveness::failed).collect();
            assert!(views.len() == 1 && !views.contains(&vec![]), "seed {seed}: {views:?}");
        }
    }

    #[test]
    fn a_notice_of_an_abandoned_call_is_repeated_until_it_is_acknowledged() {
        use crate::collective_call::{AbandonCause, Call, CallId, Signature};
        let mut random = fastrand::Rng::with_seed(2);
        let mut ranks: Vec<_> = (0..20).map(|rank| Liveness::new(rank, 20)).collect();
        let call = Call { id: CallId(u64::MAX - 1), signature: Signature(77) };
        let kind = crate::control::NoticeKind::Abandoned(AbandonCause::Differs(3, Signature(5)));
        (1..20).for_each(|to| ranks[0].send_notice(to, Notice { endpoint: 2, call, kind }));
        ranks[0].outgoing.clear();
        assert_eq!(ranks[0].unacknowledged_notices.len(), 19);
        (0..MAX_MISSED_PINGS).for_each(|_| _ = tick(&mut ranks, &[], &mut random));
        assert!(ranks[0].unacknowledged_notices.is_empty() && ranks[0].failed().is_empty());
    }

    #[test]
    fn a_rank_that_was_declared_failed_learns_so_and_reports_no_other() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut ranks: Vec<_> = (0..4).map(|rank| Liveness::new(rank, 4)).collect();
        for suspended in [&[2][..], &[]] {
            (0..2 * MAX_MISSED_PINGS).for_each(|_| _ = tick(&mut ranks, suspended, &mut random));
        }
        assert!(ranks.iter().all(|rank| rank.failed() == [2]));
    }
}
