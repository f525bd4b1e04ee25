//! One file descriptor for the notifications of many completion queues.

use crate::backend::{self, create, dispatch};
use crate::{CompletionQueue, Device};
use ferroce_driver::contract::{Channel as _, Device as _};
use ferroce_driver::{QueueId, Result};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

/// Reports which [armed](CompletionQueue::arm) completion queues have new completions. The
/// channel's descriptor is readable while a notification waits, so the channel fits into `poll`,
/// `epoll` or an event loop.
///
/// Arm the queue, poll until the queue is empty, and only then sleep: a completion that was added
/// before the queue was armed gives no notification. To wait on one queue,
/// [`CompletionQueue::wait`] is simpler, and wakes sooner.
///
/// ```
#[doc = include_str!("../doc_setup/device.rs.in")]
/// let channel = device.completion_channel()?;
/// let mut cq = channel.completion_queue(256)?;
/// # let peer_cq = device.completion_queue(256)?;
/// let mut qp = pd.queue_pair(&cq).build()?;
/// # let mut peer = pd.queue_pair(&peer_cq).build()?;
/// # qp.connect(&peer.address())?;
/// # peer.connect(&qp.address())?;
/// qp.receive(0, pd.buffer(64)?)?;
///
/// cq.arm(Notify::Any)?;
/// assert_eq!(cq.poll()?.count(), 0);
///
/// peer.post(Request::send("wake up"))?;
/// assert_eq!(channel.next(timeout)?, Some(cq.id()));
/// assert_eq!(cq.poll()?.next().unwrap().data(), b"wake up");
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Debug)]
pub struct CompletionChannel {
    pub(crate) backend: backend::Channel,
    device: Device,
}

impl CompletionChannel {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let backend = create!(device.backend(), |device| device.channel()?);
        Ok(Self { backend, device: device.clone() })
    }

    /// Creates a completion queue that reports to this channel.
    pub fn completion_queue(&self, entries: u32) -> Result<CompletionQueue> {
        self.device.completion_queue_builder(entries).channel(self).build()
    }

    /// Takes the oldest notification, waiting up to `timeout` for one.
    pub fn next(&self, timeout: Duration) -> Result<Option<QueueId>> {
        dispatch!(&self.backend, channel => channel.next(timeout))
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        dispatch!(&self.backend, channel => channel.as_fd())
    }
}
