//! Finds out which ranks have failed, and sees to it that all hear of it. It has no clock or socket.
//!
//! Each rank watches the next that lives, so the cost does not grow with the job. It counts its own
//! beats and not the time, so a job that is suspended as a whole goes on when it is resumed.

use super::note::{Note, Why};
use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// A rank that leaves so many pings unanswered has failed.
pub(super) const BEATS: u32 = 32;
/// A rank that answers is asked once in so many.
const CALM_BEATS: u32 = 4;
/// After so many, all ranks are asked: neighbours tend to fail together, with their host.
const WORRYING_BEATS: u32 = 8;

#[derive(Default)]
pub(super) struct Liveness {
    rank: usize,
    size: usize,
    beats: u32,
    unanswered: BTreeMap<usize, u32>,
    failed: BTreeMap<usize, Why>,
    /// Who has yet to confirm whose failure.
    untold: BTreeSet<(usize, usize)>,
    /// The failures that this rank's endpoints have yet to hear of.
    pub(super) news: Vec<(usize, Why)>,
    pub(super) outbox: VecDeque<(usize, Note)>,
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

    /// The other ranks that live, from the next on.
    fn others(&self) -> impl DoubleEndedIterator<Item = usize> {
        (1..self.size).map(|step| (self.rank + step) % self.size).filter(|r| !self.has_failed(*r))
    }

    pub(super) fn beat(&mut self) {
        if !self.has_failed(self.rank) {
            self.watch();
        }
        self.tell();
    }

    fn watch(&mut self) {
        let is_worried = self.unanswered.values().any(|count| *count == WORRYING_BEATS);
        let is_due = self.beats.is_multiple_of(CALM_BEATS);
        self.beats = self.beats.wrapping_add(1);
        let asked: Vec<_> =
            self.others().take(if is_worried { self.size } else { is_due.into() }).collect();
        asked.into_iter().for_each(|rank| _ = self.unanswered.entry(rank).or_default());
        for (rank, count) in self.unanswered.clone() {
            if count == BEATS {
                self.accuse(rank, Why::Silent);
            } else {
                self.unanswered.insert(rank, count + 1);
                self.outbox.push_back((rank, Note::Ping));
            }
        }
    }

    fn tell(&mut self) {
        let notes =
            self.untold.iter().map(|&(to, rank)| (to, Note::Failed(rank, self.failed[&rank])));
        self.outbox.extend(notes);
    }

    /// Says whether it is news.
    fn learn(&mut self, rank: usize, why: Why) -> bool {
        if self.has_failed(rank) {
            return false;
        }
        self.failed.insert(rank, why);
        self.unanswered.remove(&rank);
        self.untold.retain(|(to, _)| *to != rank);
        self.news.push((rank, why));
        true
    }

    /// This rank is the one that has found the failure.
    pub(super) fn accuse(&mut self, rank: usize, why: Why) {
        if self.has_failed(self.rank) || !self.learn(rank, why) {
            return;
        }
        self.outbox.push_back((rank, Note::Failed(rank, why)));
        // It may have died while it spread the news of earlier failures.
        let all = self.others().flat_map(|to| self.failed.keys().map(move |rank| (to, *rank)));
        self.untold = all.collect();
        self.tell();
    }

    /// Sends the news round the ring too. When two ranks accuse each other, each of the rest
    /// believes only the one that it hears first.
    fn pass_on(&mut self) {
        let Some(next) = self.others().next().filter(|_| !self.has_failed(self.rank)) else {
            return;
        };
        self.untold.extend(self.failed.keys().map(|rank| (next, *rank)));
        self.tell();
    }

    /// Tells the rank that watches this one. Nobody will be here to repeat it.
    pub(super) fn leave(&mut self) {
        let watcher = self.others().next_back();
        let goodbye = watcher.map(|to| (to, Note::Failed(self.rank, Why::Left)));
        self.outbox.extend([goodbye; 3].into_iter().flatten());
    }

    pub(super) fn hear(&mut self, from: usize, note: Note) {
        if let Some(&why) = self.failed.get(&from) {
            if matches!(note, Note::Ping | Note::Hello(_)) {
                self.outbox.push_back((from, Note::Failed(from, why)));
            } else if let Note::Failed(rank, _) = note {
                self.outbox.push_back((from, Note::Noted(rank)));
            }
            return;
        }
        self.unanswered.remove(&from);
        match note {
            Note::Ping if !self.has_failed(self.rank) => self.outbox.push_back((from, Note::Pong)),
            Note::Failed(rank, why) => {
                if rank == from {
                    self.accuse(rank, why)
                } else if self.learn(rank, why) {
                    self.pass_on();
                }
                self.outbox.push_back((from, Note::Noted(rank)));
            }
            Note::Noted(rank) => _ = self.untold.remove(&(from, rank)),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Beats all but the `dead`, and carries their notes. One in ten is lost.
    fn beat(ranks: &mut [Liveness], dead: &[usize], random: &mut fastrand::Rng) -> usize {
        let living: Vec<_> = (0..ranks.len()).filter(|rank| !dead.contains(rank)).collect();
        living.iter().for_each(|&rank| ranks[rank].beat());
        let mut sent = 0;
        while let Some(&from) = living.iter().find(|&&rank| !ranks[rank].outbox.is_empty()) {
            let (to, note) = ranks[from].outbox.pop_front().unwrap();
            sent += 1;
            if !dead.contains(&to) && random.u8(..10) != 0 {
                assert_eq!(Note::decode(&note.encode(from), ranks.len()), Some((from, note)));
                ranks[to].hear(from, note);
            }
        }
        sent
    }

    #[test]
    fn the_living_agree_on_the_dead_soon_and_then_fall_quiet() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let size = random.usize(2..24);
            let mut ranks: Vec<_> = (0..size).map(|rank| Liveness::new(rank, size)).collect();
            for _ in 0..random.u32(..3 * BEATS) {
                beat(&mut ranks, &[], &mut random);
            }
            let mut dead = random.choose_multiple(0..size, size / 2);
            dead.sort_unstable();
            for _ in 0..3 * BEATS / 2 {
                beat(&mut ranks, &dead, &mut random);
            }
            for rank in (0..size).filter(|rank| !dead.contains(rank)) {
                assert_eq!(ranks[rank].failed(), dead, "seed {seed}");
            }
            let sent: usize = (0..BEATS).map(|_| beat(&mut ranks, &dead, &mut random)).sum();
            assert!(sent <= size * BEATS as usize, "seed {seed}: {sent} notes");
        }
    }

    #[test]
    fn the_rest_agree_when_two_accuse_each_other() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let size = random.usize(3..10);
            let mut ranks: Vec<_> = (0..size).map(|rank| Liveness::new(rank, size)).collect();
            let pair = random.choose_multiple(0..size, 2);
            let mut notes = Vec::new();
            for (from, to) in [(pair[0], pair[1]), (pair[1], pair[0])] {
                ranks[from].accuse(to, Why::Disconnected);
                notes.extend(ranks[from].outbox.drain(..).map(|(to, note)| (from, to, note)));
            }
            random.shuffle(&mut notes);
            notes.into_iter().for_each(|(from, to, note)| ranks[to].hear(from, note));
            (0..3 * BEATS).for_each(|_| _ = beat(&mut ranks, &[], &mut random));
            let living = ranks.iter().filter(|view| !view.has_failed(view.rank));
            let views: BTreeSet<_> = living.map(Liveness::failed).collect();
            assert!(views.len() == 1 && !views.contains(&vec![]), "seed {seed}: {views:?}");
        }
    }

    #[test]
    fn a_rank_that_was_given_up_hears_of_it_and_accuses_nobody() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut ranks: Vec<_> = (0..4).map(|rank| Liveness::new(rank, 4)).collect();
        for suspended in [&[2][..], &[]] {
            (0..2 * BEATS).for_each(|_| _ = beat(&mut ranks, suspended, &mut random));
        }
        assert!(ranks.iter().all(|rank| rank.failed() == [2]));
    }
}
