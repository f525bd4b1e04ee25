//! Asynchronous events: what happens to a queue or a port outside any one request.

use crate::QpNumber;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Identifies a completion queue or a shared receive queue in events. It is never reused within
/// a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct QueueId(u64);

impl QueueId {
    #[doc(hidden)]
    pub fn fresh() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// Something that happened outside any one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Event {
    /// A peer used a bad key, range or right, and the queue pair is now in the error state.
    QpAccessError(QpNumber),
    /// A peer sent an invalid request, and the queue pair is now in the error state.
    QpRequestError(QpNumber),
    /// The queue pair failed for a reason that no completion can report.
    QpFatal(QpNumber),
    /// A queue pair that is not yet ready to send got its first request.
    CommunicationEstablished(QpNumber),
    /// A queue pair that was told to drain has no send in progress.
    SendQueueDrained(QpNumber),
    /// A failed queue pair will take no more receives from its shared receive queue.
    LastReceiveReached(QpNumber),
    /// The completion queue overflowed. It and its queue pairs are unusable.
    CqOverrun(QueueId),
    /// The shared receive queue holds fewer receives than its limit.
    SrqLimitReached(QueueId),
}

impl Event {
    /// The queue pair that the event is about.
    pub fn queue_pair(&self) -> Option<QpNumber> {
        match *self {
            Self::QpAccessError(qp)
            | Self::QpRequestError(qp)
            | Self::QpFatal(qp)
            | Self::CommunicationEstablished(qp)
            | Self::SendQueueDrained(qp)
            | Self::LastReceiveReached(qp) => Some(qp),
            _ => None,
        }
    }
}
