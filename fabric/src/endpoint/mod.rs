//! The endpoint, through which one thread starts operations and waits for them.
//!
//! Each public call locks the endpoint's engine, and does its work in a method of the
//! [`WorkerGuard`](crate::worker::WorkerGuard) that stands in the same file.

mod atomics;
mod collectives;
mod flushes;
mod handles;
mod locks;
mod mapped;
mod messages;
mod one_sided;
mod start;
mod windows;

pub use collectives::Collectives;
pub use handles::{Counter, Posted, Request};
pub use locks::{Lock, LockGuard};

use crate::completion::{CounterState, Ended, Outcome};
use crate::engine::{Awaited, Limit};
use crate::worker::Worker;
use crate::{Address, Completion, Error, Result};
use mapped::MappedAccess;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

/// One thread's interface to the job, with its own share of the lanes. It comes from
/// [`Job::endpoint`](crate::Job::endpoint), and shares no lock with other endpoints.
///
/// A call that starts an operation waits only for the first connection to the peer, and for room in
/// that connection's queues. When an endpoint is dropped its operations continue, and the job can
/// hand the endpoint out again.
///
/// ```
#[doc = include_str!("../doc_setup/two_ranks.rs.in")]
/// // Each of two ranks writes to the other's part of a window.
/// let window = endpoint.window::<u64>(1)?;
/// endpoint.put(&[rank as u64 + 10], window.at(peer, 0))?;
/// endpoint.fence(&window)?;
/// assert_eq!(window.local().get(0), peer as u64 + 10);
/// # Ok(()) }).unwrap();
/// ```
pub struct Endpoint {
    pub(crate) worker: Arc<Worker>,
    pub(crate) workers: Arc<[Arc<Worker>]>,
    pub(crate) address: Address,
    mapped: MappedAccess,
}

impl Endpoint {
    pub(crate) fn new(workers: &Arc<[Arc<Worker>]>, address: Address) -> Self {
        let worker = workers[address.endpoint].clone();
        let mapped = MappedAccess::new(&worker, address.endpoint);
        Self { worker, workers: workers.clone(), address, mapped }
    }

    /// The rank that the endpoint belongs to.
    pub fn rank(&self) -> usize {
        self.address.rank
    }

    /// The endpoint's index within its rank.
    pub fn index(&self) -> usize {
        self.address.endpoint
    }

    /// How many lanes the endpoint stripes a large transfer over.
    pub fn lanes(&self) -> usize {
        self.worker.lock().lanes
    }

    /// How many queue pairs the endpoint has made so far, for its own use or a peer's.
    pub fn connections(&self) -> usize {
        self.worker.lock().connection_count()
    }

    /// For each lane, the bytes that the endpoint has moved in puts, gets and reads of large
    /// messages. What the endpoint has copied to or from a mapped window counts for lane 0.
    pub fn bytes_by_lane(&self) -> Vec<u64> {
        let mut bytes = self.worker.lock().bytes_by_lane();
        bytes[0] += self.worker.mapped_bytes.load(Relaxed) + self.mapped.bytes;
        bytes
    }

    /// Makes progress without waiting, and returns whether there was any work. With
    /// [manual](crate::Progress::Manual) progress, peers are served only by this call and by calls
    /// that wait.
    pub fn poll(&mut self) -> bool {
        self.worker.lock().step()
    }

    /// Gives the calls in `work` one deadline, `timeout` from now, in place of the builder's
    /// [`timeout`](crate::JobBuilder::timeout). An outer `within` keeps its deadline if that is
    /// earlier. The calls that have a timeout as an argument follow only that argument.
    ///
    /// A call that would wait beyond the deadline fails with
    /// [`TimedOut`](crate::ErrorKind::TimedOut), and its error says what the call waited for. A slice
    /// is never accessed after its call has returned.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/two_ranks.rs.in")]
    /// // No rank sends this message, so the receive can only time out.
    /// let error = endpoint.within(Duration::ZERO, |endpoint| {
    ///     endpoint.receive(0, 99, &mut [0u8; 8])?.wait()
    /// }).unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::TimedOut);
    /// assert!(error.to_string().contains("a message from rank 0 with tag 99"));
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn within<R>(&mut self, timeout: Duration, work: impl FnOnce(&mut Self) -> R) -> R {
        struct OuterLimit(Arc<Worker>, Limit);

        impl Drop for OuterLimit {
            fn drop(&mut self) {
                if !self.0.engine.is_poisoned() {
                    self.0.lock().limit = self.1;
                }
            }
        }

        let (mut guard, deadline) = (self.worker.lock(), Instant::now().checked_add(timeout));
        let _outer = OuterLimit(self.worker.clone(), guard.limit);
        guard.limit = Limit::Until(match guard.limit {
            Limit::Until(outer) => outer.into_iter().chain(deadline).min(),
            Limit::PerCall(_) => deadline,
        });
        drop(guard);
        work(self)
    }

    /// Waits until the request's operation has ended. If the call times out, a receive that no
    /// message has matched is cancelled, and any other operation continues as if its request had
    /// been dropped.
    ///
    /// # Panics
    /// If the request is another endpoint's.
    #[track_caller]
    pub fn wait<R>(&mut self, mut request: Request<R>) -> Result<R> {
        self.assert_own(&request.worker, "request");
        let op = request.op.take().ok_or_else(Error::ended)?;
        self.worker.lock().wait_and_take(op).map(request.read)
    }

    /// Waits for up to `timeout`, and returns whether [`wait`](Self::wait) would now return at
    /// once.
    ///
    /// # Panics
    /// If the request is another endpoint's.
    #[track_caller]
    pub fn test<R>(&mut self, request: &Request<R>, timeout: Duration) -> bool {
        self.assert_own(&request.worker, "request");
        request.op.is_none_or(|op| {
            self.worker
                .lock()
                .wait_for(timeout, Awaited::Operation(op), |engine| engine.operations.has_ended(op))
        })
    }

    /// Takes the oldest completion of the operations that were [sent to the
    /// queue](Posted::to_queue). Waits for up to `timeout` if there is none.
    pub fn next_completion(&mut self, timeout: Duration) -> Option<Completion> {
        let mut guard = self.worker.lock();
        if guard.operations.queue.is_empty() {
            guard.wait_for(timeout, Awaited::Queue, |engine| {
                !engine.operations.queue.is_empty() || engine.has_ended()
            });
        }
        guard.operations.queue.pop_front()
    }

    /// A new counter, to which this endpoint's operations can be [assigned](Posted::to_counter).
    pub fn counter(&self) -> Counter {
        Counter { count: Arc::new(CounterState::default()), worker: self.worker.clone() }
    }

    /// Waits until `count` of the counter's operations have succeeded, or one has failed.
    ///
    /// # Panics
    /// If the counter is another endpoint's.
    #[track_caller]
    pub fn wait_counter(&mut self, counter: &Counter, count: u64) -> Result<()> {
        const NAME: &str = "wait for the counter";
        self.assert_own(&counter.worker, "counter");
        let given = counter.count.given.load(Relaxed);
        if count > given {
            let cause =
                format_args!("it has been given {given} operations, and would never reach {count}");
            return Err(Error::invalid(cause).during(NAME));
        }
        let is_done = |_: &mut _| counter.succeeded() >= count || counter.failed() > 0;
        let waited = self.worker.lock().wait(Awaited::Counter(&counter.count), is_done);
        waited.map_err(|error| error.during(NAME))?;
        counter.check()
    }

    /// A fence for only the operations that `work` starts. The call returns when those operations
    /// have completed, with the first failure among them. Earlier operations may still be in
    /// flight.
    ///
    /// If `work` fails or panics, or the wait times out, the operations continue outside any scope.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/two_ranks.rs.in")]
    /// let window = endpoint.window::<u32>(2)?;
    /// endpoint.scope(|endpoint| {
    ///     endpoint.put(&[1], window.at(peer, 0))?;
    ///     endpoint.put(&[2], window.at(peer, 1))?;
    ///     Ok(())
    /// })?;
    /// // Both puts have completed, so this message cannot overtake them.
    /// endpoint.send(peer, 0, &[1u8])?;
    /// endpoint.receive(peer, 0, &mut [0u8])?.wait()?;
    /// assert_eq!(window.local().to_vec(), [1, 2]);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn scope<R>(&mut self, work: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        struct OpenScope(Option<Arc<Worker>>);

        impl Drop for OpenScope {
            fn drop(&mut self) {
                self.0.iter().for_each(|worker| _ = worker.lock().operations.close_scope());
            }
        }

        self.worker.lock().operations.scopes.push(Default::default());
        let mut open = OpenScope(Some(self.worker.clone()));
        let result = work(self)?;
        let worker = open.0.take().expect("it has just been put there");
        let mut guard = worker.lock();
        let waited = guard.wait(Awaited::Scope, |engine| {
            engine.operations.scopes.last().is_none_or(|scope| scope.pending == 0)
        });
        guard.operations.release_newest();
        guard.operations.close_scope().inspect_err(|error| guard.operations.forget(error))?;
        waited.map(|()| result).map_err(|error| error.during("end the scope"))
    }

    #[track_caller]
    pub(crate) fn assert_own(&self, worker: &Arc<Worker>, what: &str) {
        assert!(Arc::ptr_eq(worker, &self.worker), "the {what} is another endpoint's");
    }

    /// The handle of an operation that has been done in a mapped window.
    #[inline(always)]
    fn done<R>(&mut self, ended: Ended, read: fn(Outcome) -> R) -> Result<Posted<'_, R>> {
        Ok(Posted { endpoint: self, ended: Some(ended), read })
    }

    /// The handle of the operation that has just been started, or its error.
    #[inline(always)]
    fn posted<R>(
        &mut self,
        name: &'static str,
        started: Result<()>,
        read: fn(Outcome) -> R,
    ) -> Result<Posted<'_, R>> {
        match started {
            Ok(()) => Ok(Posted { endpoint: self, ended: None, read }),
            Err(error) => Err(error.during(name)),
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.worker.mapped_bytes.fetch_add(self.mapped.bytes, Relaxed);
        self.worker.is_taken.store(false, Release);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({} of rank {})", self.index(), self.rank())
    }
}
