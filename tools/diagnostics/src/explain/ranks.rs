//! The causes of a stall that lie in a job of the fabric: which rank waits for which.

use super::words::count;
use crate::Finding;
use ferroce_fabric::status::{Blocker, EndpointStatus, Wait};
use ferroce_soft_nic::inspect::Nic;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

const DEADLOCK: &str = "deadlock";
const RANK_WAITS: &str = "rank-waits";
pub(super) const CODES: [&str; 2] = [DEADLOCK, RANK_WAITS];
/// A finding describes this many waits at most.
const MAX_DESCRIBED: usize = 6;

/// An endpoint of a rank.
#[derive(Clone, Debug, Serialize)]
pub struct RankSummary {
    pub rank: usize,
    /// The number of ranks in the job.
    pub size: usize,
    pub endpoint: usize,
    /// What one call has waited for from the first snapshot to the second, with no progress.
    pub waits_for: Option<String>,
    /// The rank that `waits_for` names.
    pub waits_for_rank: Option<usize>,
}

/// The endpoints of a process. A wait is kept only if `before` shows the same wait.
fn endpoints(before: Option<&Nic>, now: &Nic) -> Vec<EndpointStatus> {
    let lasting: BTreeSet<_> = before.iter().flat_map(|before| &before.notes).collect();
    let read = |note: &String| {
        let status = EndpointStatus::parse(note)?;
        let wait = status.wait.filter(|_| lasting.contains(note));
        Some(EndpointStatus { wait, ..status })
    };
    let mut all: Vec<_> = now.notes.iter().filter_map(read).collect();
    all.sort_by_key(|status| (status.job, status.rank, status.endpoint));
    all
}

/// The jobs that have ranks on this host, by their ids.
pub(super) struct Jobs(BTreeMap<u64, Job>);

/// The ranks of one job that are on this host.
#[derive(Default)]
struct Job {
    ranks: BTreeMap<usize, Rank>,
    /// The ranks whose waits only other such ranks could end.
    deadlocked: BTreeSet<usize>,
}

struct Rank {
    pid: u32,
    nic: u64,
    endpoints: Vec<EndpointStatus>,
}

impl Rank {
    fn waits(&self) -> impl Iterator<Item = &Wait> {
        self.endpoints.iter().filter_map(|status| status.wait.as_ref())
    }
}

impl Jobs {
    /// `before` and `now` are two snapshots of the host's soft NICs.
    pub(super) fn new(before: &[Nic], now: &[Nic]) -> Self {
        let mut jobs = BTreeMap::<_, Job>::new();
        for nic in now {
            // A stopped process cannot show that its wait has ended.
            let earlier = before.iter().find(|earlier| earlier.id == nic.id && !nic.is_stopped);
            for status in endpoints(earlier, nic) {
                let ranks = &mut jobs.entry(status.job).or_default().ranks;
                let new = Rank { pid: nic.pid, nic: nic.id, endpoints: Vec::new() };
                ranks.entry(status.rank).or_insert(new).endpoints.push(status);
            }
        }
        jobs.values_mut().for_each(Job::find_deadlocked);
        Self(jobs)
    }

    fn ranks_of<'a>(&'a self, nic: &'a Nic) -> impl Iterator<Item = (&'a Job, usize, &'a Rank)> {
        let all = self.0.values().flat_map(|job| job.ranks.iter().map(move |(n, r)| (job, *n, r)));
        all.filter(|(.., rank)| rank.nic == nic.id)
    }

    pub(super) fn summaries(&self, nic: &Nic) -> Vec<RankSummary> {
        let summary = |status: &EndpointStatus| RankSummary {
            rank: status.rank,
            size: status.size,
            endpoint: status.endpoint,
            waits_for: status.wait.as_ref().map(|wait| wait.text.clone()),
            waits_for_rank: status.wait.as_ref().and_then(|wait| wait.blocker.rank()),
        };
        self.ranks_of(nic).flat_map(|(.., rank)| &rank.endpoints).map(summary).collect()
    }

    /// One finding for each cause of the waits of this process's ranks. All processes whose ranks
    /// wait because of one cause get the same finding.
    pub(super) fn diagnose(&self, nic: &Nic) -> Vec<Finding> {
        let mut findings = Vec::new();
        for finding in self.ranks_of(nic).filter_map(|(job, rank, _)| job.diagnose(rank)) {
            if !findings.contains(&finding) {
                findings.push(finding);
            }
        }
        findings
    }
}

impl Job {
    /// Starts from the ranks all of whose endpoints wait, and removes each rank that a rank outside the
    /// set could release.
    fn find_deadlocked(&mut self) {
        let waiting = self.ranks.iter().filter(|(_, r)| r.waits().count() == r.endpoints.len());
        self.deadlocked = waiting.map(|(number, _)| *number).collect();
        loop {
            let is_held = |number: &usize| {
                let rank = &self.ranks[number];
                rank.waits().all(|wait| match wait.blocker {
                    Blocker::AnyProgram => self.deadlocked.len() == rank.endpoints[0].size,
                    Blocker::Progress(_) | Blocker::Nobody => false,
                    _ => self.blockers(wait).iter().any(|other| self.deadlocked.contains(other)),
                })
            };
            let held: BTreeSet<_> = self.deadlocked.iter().copied().filter(is_held).collect();
            if std::mem::replace(&mut self.deadlocked, held).len() == self.deadlocked.len() {
                return;
            }
        }
    }

    /// The ranks that are known to hold up `wait`. Only a rank that waits shows its locks.
    fn blockers(&self, wait: &Wait) -> Vec<usize> {
        let Blocker::Lock(window, at) = wait.blocker else {
            return wait.blocker.rank().into_iter().collect();
        };
        let holds = |rank: &Rank| rank.waits().any(|wait| wait.held_locks.contains(&(window, at)));
        self.ranks.iter().filter(|(_, rank)| holds(rank)).map(|(number, _)| *number).collect()
    }

    /// The rank that `rank` waits for. A deadlocked rank gives another deadlocked rank.
    fn next(&self, rank: usize) -> Option<usize> {
        let (wait, is_deadlocked) =
            (self.ranks.get(&rank)?.waits().next()?, self.deadlocked.contains(&rank));
        if is_deadlocked && wait.blocker == Blocker::AnyProgram {
            return Some((rank + 1) % self.deadlocked.len());
        }
        self.blockers(wait)
            .into_iter()
            .find(|next| !is_deadlocked || self.deadlocked.contains(next))
    }

    /// The ranks from `rank` on, each of which waits for the next, until one would come again.
    fn chain(&self, rank: usize) -> Vec<usize> {
        let (mut chain, mut seen) = (vec![rank], BTreeSet::from([rank]));
        while let Some(next) = self.next(chain[chain.len() - 1]).filter(|next| seen.insert(*next)) {
            chain.push(next);
        }
        chain
    }

    fn name(&self, rank: usize) -> String {
        let place = self.ranks.get(&rank).map(|rank| format!(" (process {})", rank.pid));
        format!("rank {rank}{}", place.unwrap_or_default())
    }

    /// Says what each of `ranks` waits for.
    fn describe(&self, ranks: &[usize]) -> String {
        let describe = |rank: &usize| {
            let texts: Vec<_> = self.ranks[rank].waits().map(|wait| wait.text.as_str()).collect();
            format!("{} waits for {}", self.name(*rank), texts.join(", and for "))
        };
        let mut parts: Vec<_> = ranks.iter().take(MAX_DESCRIBED).map(describe).collect();
        if let more @ 1.. = ranks.len() - parts.len() {
            parts.push(format!("and so on, for {}", count(more as u64, "more rank")));
        }
        parts.join("; ")
    }

    fn diagnose(&self, rank: usize) -> Option<Finding> {
        let chain = self.chain(rank);
        let last = chain[chain.len() - 1];
        let mut cycle = self.next(last).map(|again| self.chain(again)).unwrap_or_default();
        let lowest = cycle.iter().enumerate().min_by_key(|(_, rank)| **rank);
        let lowest = lowest.map_or(0, |(index, _)| index);
        cycle.rotate_left(lowest);
        let numbers: Vec<_> = cycle.iter().take(MAX_DESCRIBED).map(usize::to_string).collect();
        let subject = match cycle.len() {
            0 => return self.diagnose_end(last, chain.len() > 1),
            1 => format!("rank {last}"),
            2..=MAX_DESCRIBED => format!("ranks {}", numbers.join(", ")),
            more => format!("{more} ranks"),
        };
        Some(match self.deadlocked.contains(&last) {
            true => Finding::fault(
                DEADLOCK,
                subject,
                format_args!("the waits form a cycle: {}", self.describe(&cycle)),
                "give each receive its send, make the same collective calls in the same order on all members, and release a lock before waiting for a rank that needs it. FERROCE_TIMEOUT turns such a hang into an error",
            ),
            false => Finding::fault(
                RANK_WAITS,
                subject,
                self.describe(&cycle),
                "see whether another thread of those ranks is to end a wait, and whether their packets arrive",
            )
            .into_advice(),
        })
    }

    /// The finding for the end of a chain: a rank that waits for no rank that is known.
    fn diagnose_end(&self, last: usize, is_awaited: bool) -> Option<Finding> {
        let Some(rank) = self.ranks.get(&last) else {
            let remedy = "if it runs on another host, run `ferroce explain` there";
            return Some(self.awaited(last, "it is not among this user's processes here", remedy));
        };
        match rank.waits().next() {
            Some(wait) if is_awaited || matches!(wait.blocker, Blocker::Lock(..)) => {
                let remedy = "find the rank that should end this wait, among those that wait for nothing";
                let finding = Finding::fault(RANK_WAITS, format_args!("rank {last}"), self.describe(&[last]), remedy);
                Some(finding.into_advice())
            }
            None if is_awaited => Some(self.awaited(
                last,
                "it is in no lasting wait of the fabric",
                "if it is not just busy, look at its threads in a debugger; with manual progress it must call `poll`",
            )),
            _ => None,
        }
    }

    /// The finding for a rank that others wait for.
    fn awaited(&self, rank: usize, state: &str, remedy: &str) -> Finding {
        let waiters: Vec<_> =
            self.ranks.keys().copied().filter(|other| self.next(*other) == Some(rank)).collect();
        let cause = format_args!("{state}, and {}", self.describe(&waiters));
        Finding::fault(RANK_WAITS, self.name(rank), cause, remedy).into_advice()
    }
}
