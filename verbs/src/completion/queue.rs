//! The completion queue, which hands back each request's tag and memory.

use super::Completion;
use super::matcher::Matcher;
use crate::raw;
use ferroce_driver::{Error, ErrorKind, Notify, QueueId, Result};
use std::fmt;
use std::time::{Duration, Instant};

/// A completion queue (CQ), from which the program polls the results of requests and receives.
///
/// The CQ's queue pairs may be on other threads. If the CQ is dropped first, the queue pairs go on
/// working until their queues are full, and free their memory when they are dropped.
///
/// [`next`](Self::next) waits for one completion, [`wait`](Self::wait) waits for a batch, and
/// [`poll`](Self::poll) never waits.
///
/// ```
#[doc = include_str!("../doc_setup/connected.rs.in")]
/// qp.receive(7, pd.buffer(64)?)?;
/// assert_eq!(cq.next(Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
///
/// peer.post(Request::send("hello"))?;
/// let done = cq.next(timeout)?;
/// done.check()?;
/// assert_eq!(done.tag(), 7);
/// # Ok::<(), ferroce::Error>(())
/// ```
pub struct CompletionQueue(pub(crate) Matcher);

impl CompletionQueue {
    pub(crate) fn new(raw: raw::CompletionQueue) -> Result<Self> {
        Matcher::new(raw).map(Self)
    }

    /// The CQ's id in a channel's notifications.
    pub fn id(&self) -> QueueId {
        self.0.raw.id()
    }

    /// The most that the depths of the CQ's queue pairs may add up to.
    pub fn capacity(&self) -> u32 {
        self.0.raw.capacity()
    }

    /// Changes the capacity. Completions that have not been polled are kept.
    pub fn resize(&mut self, entries: u32) -> Result<()> {
        let Matcher { raw, cq_members, .. } = &mut self.0;
        cq_members.resize(entries, || raw.resize(entries).map(|()| raw.capacity()))
    }

    /// Returns a batch of the completions that are ready, without waiting. The batch is empty only
    /// if no completion is ready. Completions that the caller does not take from the batch come
    /// again in the next batch.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/connected.rs.in")]
    /// # let target = pd.expose(Access::REMOTE_WRITE).allocate(64)?;
    /// for tag in 0..3 {
    ///     qp.post(Request::write("data", target.remote()).tag(tag))?;
    /// }
    ///
    /// // Busy polling has the lowest latency, and occupies a core.
    /// let mut tags = Vec::new();
    /// while tags.len() < 3 {
    ///     for done in cq.poll()? {
    ///         done.check()?;
    ///         tags.push(done.tag());
    ///     }
    /// }
    /// assert_eq!(tags, [0, 1, 2]);
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Completions<'_>> {
        self.0.fetch()?;
        Ok(Completions { matcher: &mut self.0 })
    }

    /// Whether the next batch has a completion.
    pub(crate) fn is_ready(&mut self) -> Result<bool> {
        self.0.is_ready()
    }

    /// As [`poll`](Self::poll), but sleeps while no completion is ready, for up to `timeout`. No
    /// wake-up can be lost, and the queue needs no channel. `Duration::MAX` waits for ever.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/connected.rs.in")]
    /// qp.receive(7, pd.buffer(64)?)?;
    /// // After a timeout the batch is empty.
    /// assert_eq!(cq.wait(Duration::ZERO)?.count(), 0);
    ///
    /// peer.post(Request::send("hello"))?;
    /// let tags: Vec<_> = cq.wait(timeout)?.map(|done| done.tag()).collect();
    /// assert_eq!(tags, [7]);
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    pub fn wait(&mut self, timeout: Duration) -> Result<Completions<'_>> {
        if !self.is_ready()? {
            let start = Instant::now();
            loop {
                self.0.wait(timeout.saturating_sub(start.elapsed()))?;
                if self.0.find_next() || start.elapsed() >= timeout {
                    break;
                }
            }
        }
        Ok(Completions { matcher: &mut self.0 })
    }

    /// Waits for one completion, which may report a failure.
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut) if no completion comes within `timeout`.
    pub fn next(&mut self, timeout: Duration) -> Result<Completion> {
        self.wait(timeout)?.next().ok_or_else(|| {
            let cause = format_args!("none came within {timeout:?}");
            Error::new(ErrorKind::TimedOut, "get a completion", cause).with_remedy(
                "check that the request is signaled, and that the peer has posted a receive",
            )
        })
    }

    /// When the device added the completion that was taken last, by the device's
    /// [clock](crate::Device::clock). Read the time before the next poll.
    ///
    /// Only a queue that was [built with timestamps](crate::CompletionQueueBuilder::timestamps) has a
    /// time, and such a queue polls one CQE at a time. An adapter gives no time for a failed request.
    pub fn timestamp(&self) -> Option<Duration> {
        self.0.raw.timestamp()
    }

    /// Asks for one notification on the CQ's [channel](crate::CompletionChannel), for a completion
    /// that is added after this call.
    pub fn arm(&mut self, notify: Notify) -> Result<()> {
        self.0.raw.arm(notify)
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("id", &self.id()).finish_non_exhaustive()
    }
}

/// A batch of completions, in the order in which they arrived.
#[must_use = "completions stay in the queue until they are taken"]
pub struct Completions<'a> {
    matcher: &'a mut Matcher,
}

impl Iterator for Completions<'_> {
    type Item = Completion;

    #[inline(always)]
    fn next(&mut self) -> Option<Completion> {
        self.matcher.take()
    }
}

impl fmt::Debug for Completions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completions").finish_non_exhaustive()
    }
}
