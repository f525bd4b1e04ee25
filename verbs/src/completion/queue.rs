//! Turns the device's completions back into tags and memory.

use super::Completion;
use crate::ledger::{self, Pool, Ring, Roster};
use crate::{Memory, raw};
use ferroce_driver::{Error, ErrorKind, Notify, QueueId, Result, Status, WorkCompletion};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The completions that one poll asks the device for.
const BATCH: usize = 32;

/// Where requests and receives end.
///
/// Its queue pairs may be on other threads. If it is dropped before them they go on working until
/// their queues are full, and free their memory when they are dropped.
pub struct CompletionQueue {
    pub(crate) raw: raw::CompletionQueue,
    pub(crate) roster: Arc<Roster>,
    explain: fn(u32) -> Option<&'static str>,
    /// `fetched[cursor..filled]` are yet to be handed out. The slots of those up to `claimed` are
    /// ours, in the ring at `current`.
    fetched: Box<[WorkCompletion; BATCH]>,
    cursor: usize,
    claimed: usize,
    filled: usize,
    current: usize,
    /// Rings by the low bits of their names, to spare the roster's lock.
    rings: Box<[Option<Arc<Ring>>]>,
    /// A completion that `wait` found, and has not handed out.
    found: Option<Completion>,
}

impl CompletionQueue {
    pub(crate) fn new(raw: raw::CompletionQueue) -> Self {
        let rings = (raw.capacity() as usize / 8).clamp(16, 4096).next_power_of_two();
        Self {
            roster: Roster::new(raw.capacity()),
            explain: raw.device().explainer(),
            raw,
            fetched: Box::new([WorkCompletion::default(); BATCH]),
            cursor: 0,
            claimed: 0,
            filled: 0,
            current: 0,
            rings: vec![None; rings].into(),
            found: None,
        }
    }

    /// Its name in a channel's notifications.
    pub fn id(&self) -> QueueId {
        self.raw.id()
    }

    /// What its queue pairs' depths may add up to.
    pub fn capacity(&self) -> u32 {
        self.raw.capacity()
    }

    /// Changes its capacity, keeping the completions that it holds.
    pub fn resize(&mut self, entries: u32) -> Result<()> {
        self.roster.resize(entries, || self.raw.resize(entries).map(|()| self.raw.capacity()))
    }

    /// A batch of the completions that are ready, without waiting. It is empty only if there are
    /// none. Those that are not taken from it come again in the next.
    #[inline]
    pub fn poll(&mut self) -> Result<Completions<'_>> {
        if self.cursor == self.filled {
            let filled = self.raw.poll(&mut self.fetched[..])?;
            self.start_over(filled);
        }
        Ok(Completions { may_fetch: self.filled > 0, queue: self })
    }

    /// As [`poll`](Self::poll), but sleeps while there is none, for up to `timeout`. No wake-up
    /// can be lost, and the queue needs no channel.
    pub fn wait(&mut self, timeout: Duration) -> Result<Completions<'_>> {
        self.found = self.poll()?.next();
        if self.found.is_none() {
            let start = Instant::now();
            while self.found.is_none() {
                let left = timeout.saturating_sub(start.elapsed());
                let filled = self.raw.wait(&mut self.fetched[..], left)?;
                self.start_over(filled);
                if filled == 0 {
                    break;
                }
                self.found = self.take();
            }
        }
        Ok(Completions { may_fetch: false, queue: self })
    }

    /// Waits for one completion, which may be of a request that failed.
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut) if none comes within `timeout`.
    pub fn next(&mut self, timeout: Duration) -> Result<Completion> {
        self.wait(timeout)?.next().ok_or_else(|| {
            let cause = format_args!("none came within {timeout:?}");
            Error::new(ErrorKind::TimedOut, "get a completion", cause).with_remedy(
                "check that the request is signaled, and that the peer has posted a receive",
            )
        })
    }

    /// Asks for one notification on its [channel](crate::CompletionChannel), for a completion that
    /// is added after this call.
    pub fn arm(&mut self, notify: Notify) -> Result<()> {
        self.raw.arm(notify)
    }

    #[inline(always)]
    fn start_over(&mut self, filled: usize) {
        (self.cursor, self.claimed, self.filled) = (0, 0, filled);
    }

    /// The next of the fetched completions that the program should see.
    #[inline(always)]
    fn take(&mut self) -> Option<Completion> {
        while self.cursor < self.filled {
            if self.cursor >= self.claimed && !self.claim() {
                match self.take_without_ring() {
                    None => continue,
                    completion => return completion,
                }
            }
            let (mut work, ring) =
                (self.fetched[self.cursor % BATCH], self.rings[self.current].as_ref()?);
            // SAFETY: slots are claimed up to this completion's, at which the cursor moves on.
            let (number, slot) = unsafe { ring.release() };
            if number == ledger::split(work.wr_id).1 {
                self.cursor += 1;
            } else {
                // It was unsignaled, and a later one's completion tells that it succeeded.
                work.status = Status::SUCCESS;
            }
            if slot.signaled
                || work.status != Status::SUCCESS
                || !matches!(slot.memory, Memory::None)
            {
                return Some(Completion::new(work, slot, ring.datagrams, self.explain));
            }
        }
        None
    }

    /// Claims the slots of the run of completions, all of one ring, that starts at the cursor.
    #[inline(always)]
    fn claim(&mut self) -> bool {
        let run = &self.fetched[self.cursor..self.filled];
        let (name, first) = ledger::split(run[0].wr_id);
        let (mut last, mut count) = (run[0].wr_id, 1);
        // Slot numbers rise within a run. Where they wrap, another run starts.
        while let Some(next) = run.get(count).map(|work| work.wr_id)
            && next > last
            && ledger::split(next).0 == name
        {
            (last, count) = (next, count + 1);
        }
        self.current = name as usize & (self.rings.len() - 1);
        let cached = &mut self.rings[self.current];
        if cached.as_ref().is_none_or(|ring| ring.name != name)
            && !look_up(&self.roster, name, cached)
        {
            return false;
        }
        let claimed = cached.as_ref().is_some_and(|ring| ring.claim(first, last as u32));
        if claimed {
            self.claimed = self.cursor + count;
        }
        claimed
    }

    /// The completion at the cursor is a shared receive's, or stale.
    #[inline(never)]
    fn take_without_ring(&mut self) -> Option<Completion> {
        let work = self.fetched[self.cursor];
        self.cursor += 1;
        let (name, number) = ledger::split(work.wr_id);
        let (pool, datagrams) = self.roster.pool(name, work.qp_num)?;
        Some(Completion::new(work, pool.take(number)?, datagrams, self.explain))
    }

    /// All that was fetched was silent. An empty batch must mean an empty queue, so fetch more. An
    /// error shows again at the next poll.
    #[cold]
    fn fetch_more(&mut self) -> bool {
        let filled = self.raw.poll(&mut self.fetched[..]).unwrap_or(0);
        self.start_over(filled);
        filled > 0
    }
}

#[inline(never)]
fn look_up(roster: &Roster, name: u32, cached: &mut Option<Arc<Ring>>) -> bool {
    let ring = (name & Pool::NAMES == 0).then(|| roster.ring(name)).flatten();
    ring.map(|ring| *cached = Some(ring)).is_some()
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("id", &self.id()).finish_non_exhaustive()
    }
}

/// A batch of completions, in the order in which they arrived.
#[derive(Debug)]
#[must_use = "completions stay in the queue until they are taken"]
pub struct Completions<'a> {
    queue: &'a mut CompletionQueue,
    /// Whether the device may have more, while this batch has given nothing.
    may_fetch: bool,
}

impl Iterator for Completions<'_> {
    type Item = Completion;

    #[inline(always)]
    fn next(&mut self) -> Option<Completion> {
        if self.queue.found.is_some() {
            self.may_fetch = false;
            return self.queue.found.take();
        }
        loop {
            if let Some(completion) = self.queue.take() {
                self.may_fetch = false;
                return Some(completion);
            }
            self.may_fetch = self.may_fetch && self.queue.fetch_more();
            if !self.may_fetch {
                return None;
            }
        }
    }
}
