//! The handles through which a program learns how an operation has ended.

use super::Endpoint;
use crate::completion::{CounterState, Ended, Outcome};
use crate::engine::{Awaited, Command, OpId, Recipient};
use crate::worker::{Worker, WorkerGuard};
use crate::{Error, Result};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

/// An operation that has just been started, and whose result is an `R`.
///
/// [Wait](Self::wait) for the operation, keep a [request](Self::request), or send its completion to
/// the endpoint's [queue](Self::to_queue) or to a [counter](Self::to_counter). If this handle is
/// dropped instead, the operation continues. A failure is then returned by the next flush of the
/// operation's window, by its [scope](Endpoint::scope), or at the latest by
/// [`Job::finish`](crate::Job::finish).
///
/// ```
#[doc = include_str!("../doc_setup/two_ranks.rs.in")]
/// let window = endpoint.window::<u64>(1)?;
/// endpoint.accumulate(&[5], window.at(peer, 0), Op::Sum)?; // Dropped: the operation continues.
/// let posted = endpoint.fetch_and_op(0, window.at(peer, 0), Op::Keep)?;
/// assert_eq!(posted.wait()?, 5);
/// # Ok(()) }).unwrap();
/// ```
pub struct Posted<'a, R> {
    pub(crate) endpoint: &'a mut Endpoint,
    /// `None` for an operation that has a record, which is then the newest of its engine.
    pub(crate) ended: Option<Ended>,
    pub(crate) read: fn(Outcome) -> R,
}

impl<R> Posted<'_, R> {
    /// Locks the engine and takes the operation's record, which the caller then holds.
    #[inline(always)]
    fn lock_record(&self) -> (WorkerGuard<'_>, Option<OpId>) {
        let mut guard = self.endpoint.worker.lock();
        if let Some(ended) = self.ended {
            guard.operations.record_ended(ended.into());
        }
        let op = guard.operations.newest.take();
        (guard, op)
    }

    /// Waits until the operation has ended, as [`Endpoint::wait`] does.
    #[inline(always)]
    pub fn wait(self) -> Result<R> {
        if let Some(ended) = self.ended {
            return Ok((self.read)(ended.into()));
        }
        let (mut guard, op) = self.lock_record();
        guard.wait_and_take(op.ok_or_else(Error::ended)?).map(self.read)
    }

    /// A handle with which to [wait](Endpoint::wait) for the operation later.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/two_ranks.rs.in")]
    /// let array = job.array::<u32>(1)?;
    /// let request = endpoint.receive(peer, 7, &array)?.request();
    /// endpoint.send(peer, 7, &[42u32])?;
    /// assert_eq!(endpoint.wait(request)?.from.rank, peer);
    /// assert_eq!(array.get(0), 42);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn request(self) -> Request<R> {
        Request { op: self.lock_record().1, read: self.read, worker: self.endpoint.worker.clone() }
    }

    /// Makes [`Endpoint::next_completion`] report the operation, with `tag`.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/two_ranks.rs.in")]
    /// let window = endpoint.window::<u32>(1)?;
    /// endpoint.put(&[1], window.at(peer, 0))?.to_queue(42);
    /// let completion = endpoint.next_completion(Duration::MAX).expect("the put ends");
    /// completion.check()?;
    /// assert_eq!(completion.tag(), 42);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn to_queue(self, tag: u64) {
        if let (mut guard, Some(op)) = self.lock_record() {
            guard.operations.set_recipient(op, Recipient::Queue(tag));
        }
    }

    /// Makes `counter` count the operation when it ends.
    ///
    /// [`Counter`] has an example.
    ///
    /// # Panics
    /// If the counter is another endpoint's.
    #[track_caller]
    pub fn to_counter(self, counter: &Counter) {
        self.endpoint.assert_own(&counter.worker, "counter");
        if let (mut guard, Some(op)) = self.lock_record() {
            counter.count.given.fetch_add(1, Relaxed);
            guard.operations.set_recipient(op, Recipient::Counter(counter.count.clone()));
        }
    }
}

impl WorkerGuard<'_> {
    /// Waits for a held operation, frees its record, and returns its outcome.
    #[inline(always)]
    pub(crate) fn wait_and_take(&mut self, op: OpId) -> Result<Outcome> {
        match self.wait(Awaited::Operation(op), |engine| engine.operations.has_ended(op)) {
            Ok(()) => self.operations.take_result(op),
            Err(error) => Err(self.stop_waiting(op, error)),
        }
    }

    #[cold]
    fn stop_waiting(&mut self, op: OpId, error: Error) -> Error {
        let error = error.during(self.operations[op].name);
        self.cancel_recv(op);
        self.operations.set_recipient(op, Recipient::Group);
        error
    }
}

/// A handle for [`Endpoint::wait`] and [`Endpoint::test`]. Dropping a request has the same effect
/// as dropping a [`Posted`].
#[must_use = "pass the request to `Endpoint::wait`, or do not call `request`"]
pub struct Request<R> {
    pub(crate) op: Option<OpId>,
    pub(crate) read: fn(Outcome) -> R,
    pub(crate) worker: Arc<Worker>,
}

impl<R> Drop for Request<R> {
    fn drop(&mut self) {
        self.op.into_iter().for_each(|op| self.worker.submit(Command::RequestDropped(op)));
    }
}

/// Counts an endpoint's operations as they end. Clones share the counts, and any thread may read
/// them.
///
/// ```
#[doc = include_str!("../doc_setup/two_ranks.rs.in")]
/// let (window, counter) = (endpoint.window::<u32>(3)?, endpoint.counter());
/// for index in 0..3 {
///     endpoint.put(&[1], window.at(peer, index))?.to_counter(&counter);
/// }
/// endpoint.wait_counter(&counter, 3)?;
/// assert_eq!((counter.succeeded(), counter.failed()), (3, 0));
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct Counter {
    pub(crate) count: Arc<CounterState>,
    pub(crate) worker: Arc<Worker>,
}

impl Counter {
    /// How many of the counter's operations have succeeded.
    pub fn succeeded(&self) -> u64 {
        self.count.succeeded.load(Acquire)
    }

    /// How many of the counter's operations have failed.
    pub fn failed(&self) -> u64 {
        self.count.failed.load(Acquire)
    }

    /// The error of the first operation that failed, if any has.
    pub fn check(&self) -> Result<()> {
        self.count.first_failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl<R> fmt::Debug for Posted<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Posted").field(&self.endpoint).finish()
    }
}

impl<R> fmt::Debug for Request<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

impl fmt::Debug for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Counter({} succeeded, {} failed)", self.succeeded(), self.failed())
    }
}
