//! The transfers of one connection: which burst goes next, and when a transfer has ended.

use super::memory::View;
use super::stream::Sender;
use super::wire::Message;
use super::{Block, Regions, block};
use crate::watched::Watched;
use crate::{Error, ErrorKind, Result};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

/// A transfer fails once it has been the oldest on this many rails that failed, with no burst finished
/// in between. Some devices do not report which request has broken a queue pair.
const ATTEMPTS: u32 = 16;

/// The blocks of a transfer, checked and cut into pieces.
#[derive(Default)]
pub(super) struct Work {
    pub(super) is_write: bool,
    /// The local memory on each device.
    pub(super) views: Vec<Option<View>>,
    pub(super) regions: Regions,
    pub(super) pieces: Vec<Block>,
}

/// Some pieces of one transfer, which go to one rail together.
pub(super) struct Burst {
    pub(super) job: u64,
    pub(super) pieces: Range<usize>,
    pub(super) bytes: usize,
}

pub(super) struct Outcome {
    pub(super) result: Result<()>,
    pub(super) is_memory_free: bool,
}

impl Outcome {
    pub(super) fn failed(error: Error) -> Self {
        Self { result: Err(error), is_memory_free: true }
    }
}

pub(super) fn panicked() -> Error {
    Error::new(ErrorKind::System, "", "the engine's thread has panicked")
}

/// Reports a transfer's outcome on drop.
struct Reporter {
    outcome: Option<Outcome>,
    to: Arc<Watched<Option<Outcome>>>,
}

impl Drop for Reporter {
    fn drop(&mut self) {
        let outcome = self
            .outcome
            .take()
            .unwrap_or_else(|| Outcome { result: Err(panicked()), is_memory_free: false });
        self.to.update(|to| *to = Some(outcome));
    }
}

/// A transfer, as the engine's thread has it.
pub(super) struct Job {
    /// This field is dropped before `reporter`, so that no view of the memory outlasts the outcome.
    work: Work,
    reporter: Reporter,
    /// The bursts that are on no rail, and have not finished.
    unposted: VecDeque<Range<usize>>,
    in_flight: usize,
    moved_bytes: usize,
    attempts: u32,
    notification: Option<Vec<u8>>,
    deadline: Option<Instant>,
    /// Why the transfer fails, once its bursts in flight have ended.
    failure: Option<Outcome>,
}

impl Job {
    pub(super) fn new(
        work: Work,
        notification: Option<Vec<u8>>,
        deadline: Option<Instant>,
        to: Arc<Watched<Option<Outcome>>>,
    ) -> Self {
        let (unposted, reporter) =
            (block::bursts(&work.pieces).collect(), Reporter { outcome: None, to });
        let (in_flight, moved_bytes, attempts, failure) = Default::default();
        Self {
            work,
            reporter,
            unposted,
            in_flight,
            moved_bytes,
            attempts,
            notification,
            deadline,
            failure,
        }
    }

    /// Ends a job that has no burst in flight.
    pub(super) fn finish(mut self, result: Result<()>) {
        self.reporter.outcome =
            self.failure.take().or(Some(Outcome { result, is_memory_free: true }));
    }
}

/// What has become of the bursts of a rail that has failed.
pub(super) struct Lost<'a> {
    pub(super) bursts: VecDeque<Burst>,
    pub(super) error: &'a Error,
    /// The burst that has caused the failure, and would cause it again.
    pub(super) culprit: Option<usize>,
    /// Why the queue pair could not be closed.
    pub(super) still_open: Option<Error>,
}

/// An id in one of the queues may belong to a job that has ended since.
#[derive(Default)]
pub(super) struct Jobs {
    all: HashMap<u64, Job>,
    /// The jobs with unposted bursts. They take turns, so that a long transfer holds up no other.
    to_post: VecDeque<u64>,
    /// The jobs that have moved their blocks, and whose notifications wait for room at the peer.
    to_notify: VecDeque<u64>,
    /// The jobs whose notifications are sent, each with the fragment number that acknowledges it.
    notified: VecDeque<(u64, u64)>,
    /// The jobs that have failed, and wait for their bursts in flight to give their memory back.
    failing: BTreeSet<u64>,
    deadlines: BTreeSet<(Instant, u64)>,
}

impl Jobs {
    pub(super) fn add(&mut self, id: u64, job: Job) {
        self.deadlines.extend(job.deadline.map(|deadline| (deadline, id)));
        self.to_post.extend((!job.unposted.is_empty()).then_some(id));
        self.all.insert(id, job);
        self.settle(id);
    }

    fn finish(&mut self, id: u64) {
        if let Some(job) = self.all.remove(&id) {
            job.deadline.inspect(|deadline| _ = self.deadlines.remove(&(*deadline, id)));
            self.failing.remove(&id);
            job.finish(Ok(()));
        }
    }

    /// Ends the job, or goes on to its notification, if no burst is left.
    fn settle(&mut self, id: u64) {
        match self.all.get(&id).filter(|job| job.in_flight == 0 && job.unposted.is_empty()) {
            Some(Job { failure: None, notification: Some(_), .. }) => self.to_notify.push_back(id),
            Some(_) => self.finish(id),
            None => {}
        }
    }

    /// Posts no more of the job, which fails once its bursts in flight have ended.
    pub(super) fn fail(&mut self, id: u64, error: Error) {
        let Some(job) = self.all.get_mut(&id) else { return };
        job.failure.get_or_insert(Outcome::failed(error));
        job.unposted.clear();
        self.failing.insert(id);
        self.settle(id);
    }

    pub(super) fn fail_all(&mut self, error: &Error) {
        Vec::from_iter(self.all.keys().copied())
            .into_iter()
            .for_each(|id| self.fail(id, error.clone()));
    }

    pub(super) fn is_failing(&self, id: u64) -> bool {
        self.failing.contains(&id)
    }

    pub(super) fn is_any_failing(&self) -> bool {
        !self.failing.is_empty()
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// Fails the jobs whose deadlines have passed. `obstacle` says what holds up the connection.
    pub(super) fn expire(&mut self, now: Instant, obstacle: impl Fn() -> String) {
        while self.next_deadline().is_some_and(|deadline| deadline <= now)
            && let Some((_, id)) = self.deadlines.pop_first()
        {
            let Job { work, moved_bytes, .. } = &self.all[&id];
            let state = match work.pieces.iter().map(|piece| piece.local.len()).sum::<usize>() {
                all if all == *moved_bytes => {
                    "the peer had not acknowledged the notification".into()
                }
                all => format!("{moved_bytes} of {all} bytes had been moved"),
            };
            let cause = format_args!("at the deadline {state}{}", obstacle());
            self.fail(id, Error::new(ErrorKind::TimedOut, "", cause));
        }
    }

    /// The next burst to post. The burst counts as in flight until `on_done` or `on_lost` gets it.
    pub(super) fn next_burst(&mut self) -> Option<(Burst, &Work)> {
        let is_ready = |id: &u64| self.all.get(id).is_some_and(|job| !job.unposted.is_empty());
        let id = std::iter::from_fn(|| self.to_post.pop_front()).find(is_ready)?;
        let job = self.all.get_mut(&id)?;
        let pieces = job.unposted.pop_front()?;
        job.in_flight += 1;
        self.to_post.extend((!job.unposted.is_empty()).then_some(id));
        let bytes = job.work.pieces[pieces.clone()].iter().map(|piece| piece.local.len()).sum();
        Some((Burst { job: id, pieces, bytes }, &job.work))
    }

    pub(super) fn on_done(&mut self, burst: &Burst) {
        let Some(job) = self.all.get_mut(&burst.job) else { return };
        (job.in_flight, job.attempts) = (job.in_flight - 1, 0);
        job.moved_bytes += burst.bytes;
        self.settle(burst.job);
    }

    pub(super) fn on_lost(&mut self, Lost { bursts, error, culprit, still_open }: Lost<'_>) {
        for (index, burst) in bursts.into_iter().enumerate().rev() {
            let Some(job) = self.all.get_mut(&burst.job) else { continue };
            job.in_flight -= 1;
            job.attempts += u32::from(index == 0);
            if let Some(error) = &still_open {
                job.failure = Some(Outcome { result: Err(error.clone()), is_memory_free: false });
            }
            if job.failure.is_some() || culprit == Some(index) || job.attempts >= ATTEMPTS {
                self.fail(burst.job, error.clone());
            } else {
                self.to_post.extend(job.unposted.is_empty().then_some(burst.job));
                job.unposted.push_front(burst.pieces);
            }
        }
    }

    /// Hands the next notification to `sender`. Until then, a job that fails withdraws its notification.
    pub(super) fn send_notification(&mut self, sender: &mut Sender) {
        while sender.has_room()
            && let Some(id) = self.to_notify.pop_front()
        {
            if let Some(bytes) = self.all.get_mut(&id).and_then(|job| job.notification.take()) {
                self.notified
                    .push_back((id, sender.push(&Message::Notification(bytes).into_bytes())));
            }
        }
    }

    pub(super) fn on_acknowledged(&mut self, number: u64) {
        while let Some((id, _)) = self.notified.pop_front_if(|(_, end)| *end <= number) {
            self.finish(id);
        }
    }
}
