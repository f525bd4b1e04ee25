//! A transfer, from its settings to its result.

use super::Peer;
use super::jobs::{Job, Outcome, Work};
use super::worker::Command;
use crate::watched::Watched;
use crate::{Error, Result};
use ferroce_driver::check_limit;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

const NOTIFICATION_BYTES: usize = 64 << 10;

/// A transfer that has not started. [`start`](Self::start) it, [`wait`](Self::wait) for it, or
/// `.await` it.
#[must_use = "a transfer does nothing until it is started, waited for or awaited"]
pub struct TransferBuilder<M> {
    peer: Peer,
    memory: M,
    operation: &'static str,
    work: Result<Work>,
    notification: Option<Vec<u8>>,
    timeout: Duration,
    deadline: Option<Instant>,
}

impl<M> TransferBuilder<M> {
    pub(super) fn new(peer: &Peer, memory: M, operation: &'static str, work: Result<Work>) -> Self {
        let (peer, notification, timeout, deadline) = (peer.clone(), None, Duration::MAX, None);
        Self { peer, memory, operation, work, notification, timeout, deadline }
    }

    /// Sends up to 64 KiB to the peer's [program](Peer::next_notification), after all blocks have been
    /// written or read.
    ///
    /// If the transfer succeeds, the notification has arrived exactly once. If the transfer fails, the
    /// notification arrives at most once, and only if all blocks were moved.
    pub fn notify(mut self, notification: impl Into<Vec<u8>>) -> Self {
        self.notification = Some(notification.into());
        self
    }

    /// Fails the transfer with [`TimedOut`](crate::ErrorKind::TimedOut), if it has not finished this
    /// long after its start. By default a transfer goes on for as long as its connection.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// As [`timeout`](Self::timeout), at a point in time.
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// Starts the transfer, and returns at once.
    pub fn start(self) -> Transfer<M> {
        let Self { peer, memory, operation, work, notification, timeout, deadline } = self;
        let deadline = deadline.into_iter().chain(Instant::now().checked_add(timeout)).min();
        let (id, outcome) = (peer.engine().next_id(), Arc::<Watched<_>>::default());
        let length = notification.as_ref().map_or(0, Vec::len);
        match check_limit("", "the length of the notification", length, NOTIFICATION_BYTES)
            .and(work)
        {
            Ok(work) => {
                let job = Job::new(work, notification, deadline, outcome.clone());
                peer.command(Command::Start(id, Box::new(job)));
            }
            Err(error) => outcome.look(|it| *it = Some(Outcome::failed(error))),
        }
        Transfer { peer, id, operation, memory: Some(memory), outcome }
    }

    /// Starts the transfer, and [waits](Transfer::wait) for its end.
    pub fn wait(self) -> Result<M, TransferError<M>> {
        self.start().wait()
    }
}

impl<M> IntoFuture for TransferBuilder<M> {
    type Output = Result<M, TransferError<M>>;
    type IntoFuture = Transfer<M>;

    fn into_future(self) -> Transfer<M> {
        self.start()
    }
}

/// A transfer in flight. [`wait`](Self::wait) for it or `.await` it, to get its memory back.
///
/// Dropping a transfer cancels it. Once no device can touch the memory, the memory is freed, or returns
/// to its [pool](crate::BufferPool).
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> ferroce::Result<()> {
#[doc = include_str!("../doc_setup/engines.rs.in")]
/// let regions = peer.regions();
/// let region = regions.index_of("store")?;
/// let mut first = engine.pd().register(*b"helloworld")?;
/// let second = first.split_off(5);
///
/// // Both transfers are in flight at once.
/// let first = peer.write(first, &regions, [Block::new(0..5, region, 0)]).start();
/// let second = peer.write(second, &regions, [Block::new(0..5, region, 5)]).start();
/// let (first, second) = (first.await?, second.await?);
/// assert_eq!(store.slice(..10).to_vec(), [&first[..], &second[..]].concat());
/// # Ok(())
/// # }
/// ```
#[must_use = "dropping a transfer cancels it"]
pub struct Transfer<M> {
    peer: Peer,
    id: u64,
    operation: &'static str,
    /// The engine's views keep the bytes alive, so the memory may be dropped at any time. It is handed
    /// back only with the outcome, which comes after the views have been dropped.
    memory: Option<M>,
    outcome: Arc<Watched<Option<Outcome>>>,
}

impl<M> Transfer<M> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.memory.is_none() || self.outcome.look(|outcome| outcome.is_some())
    }

    /// Stops the engine from posting more blocks. The transfer fails with
    /// [`Cancelled`](crate::ErrorKind::Cancelled) once the blocks in flight have ended, unless the
    /// transfer has already finished.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/engines.rs.in")]
    /// let regions = peer.regions();
    /// let block = Block::new(0..1 << 20, regions.index_of("store")?, 0);
    /// let transfer = peer.read(engine.pd().buffer(1 << 20)?, &regions, [block]).start();
    /// transfer.cancel();
    ///
    /// // The transfer may have finished first. The buffer comes back in both cases.
    /// let buffer = transfer.wait().unwrap_or_else(|failure| {
    ///     assert_eq!(failure.error().kind(), ErrorKind::Cancelled);
    ///     failure.into_memory().unwrap()
    /// });
    /// assert_eq!(buffer.len(), 1 << 20);
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    pub fn cancel(&self) {
        if !self.is_finished() {
            self.peer.command(Command::Cancel(self.id));
        }
    }

    /// Blocks until the transfer has ended, and no device can touch its memory.
    pub fn wait(mut self) -> Result<M, TransferError<M>> {
        let outcome = self.outcome.wait(Duration::MAX, Option::take);
        self.result(outcome.expect("the wait has no end"))
    }

    fn result(
        &mut self,
        Outcome { result, is_memory_free }: Outcome,
    ) -> Result<M, TransferError<M>> {
        let memory = self.memory.take().expect("a transfer has one outcome");
        match result {
            Ok(()) => Ok(memory),
            Err(error) => Err(TransferError {
                error: error.during(self.operation),
                memory: is_memory_free.then_some(memory),
            }),
        }
    }
}

impl<M> Unpin for Transfer<M> {}

impl<M> Future for Transfer<M> {
    type Output = Result<M, TransferError<M>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.outcome.poll(context, Option::take).map(|outcome| self.result(outcome))
    }
}

impl<M> Drop for Transfer<M> {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// A transfer that has failed, with its memory. Any of its blocks may have been moved, whole or in part.
/// `?` converts this error into an [`Error`].
///
/// ```
#[doc = include_str!("../doc_setup/engines.rs.in")]
/// let regions = peer.regions();
/// let region = regions.index_of("store")?;
/// let past_the_end = Block::new(0..64, region, regions[region].len());
///
/// let failure = peer.write(engine.pd().buffer(64)?, &regions, [past_the_end]).wait().unwrap_err();
/// assert_eq!(failure.error().kind(), ErrorKind::InvalidInput);
///
/// // The buffer and the connection can be used again.
/// let buffer = failure.into_memory().unwrap();
/// peer.write(buffer, &regions, [Block::new(0..64, region, 0)]).timeout(timeout).wait()?;
/// # Ok::<(), ferroce::Error>(())
/// ```
pub struct TransferError<M> {
    error: Error,
    memory: Option<M>,
}

impl<M> TransferError<M> {
    /// Why the transfer failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The memory, which no device can touch any more. `None` only if a queue pair that had the memory
    /// could not be [closed](crate::QueuePair::close).
    pub fn into_memory(self) -> Option<M> {
        self.memory
    }
}

impl<M> From<TransferError<M>> for Error {
    fn from(failure: TransferError<M>) -> Self {
        failure.error
    }
}

impl<M> fmt::Display for TransferError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<M> fmt::Debug for TransferError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<M> std::error::Error for TransferError<M> {}

impl<M> fmt::Debug for TransferBuilder<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TransferBuilder({}, {:?})", self.operation, self.peer)
    }
}

impl<M> fmt::Debug for Transfer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Transfer({}, {:?})", self.operation, self.peer)
    }
}
