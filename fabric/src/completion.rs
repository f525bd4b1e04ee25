//! What a program is told when an operation has ended.

use crate::{Address, Error, Result};
use smallvec::SmallVec;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;

/// The result of an operation.
#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) error: Option<Error>,
    pub(crate) envelope: Option<Envelope>,
    pub(crate) data: SmallVec<[u8; 8]>,
}

/// The result of an operation that has succeeded within its call, and so has no record in the engine.
#[derive(Clone, Copy)]
pub(crate) enum Ended {
    Received(Envelope),
    Done,
    /// The previous value of an element, and its size.
    Fetched([u8; 8], usize),
}

impl From<Ended> for Outcome {
    #[inline(always)]
    fn from(ended: Ended) -> Self {
        match ended {
            Ended::Received(envelope) => Self { envelope: Some(envelope), ..Self::default() },
            Ended::Done => Self::default(),
            Ended::Fetched(bytes, size) => {
                Self { data: SmallVec::from_buf_and_len(bytes, size), ..Self::default() }
            }
        }
    }
}

/// The counts that the clones of a [`Counter`](crate::Counter) share.
#[derive(Default)]
pub(crate) struct CounterState {
    /// How many operations have been assigned to the counter.
    pub(crate) given: AtomicU64,
    pub(crate) succeeded: AtomicU64,
    pub(crate) failed: AtomicU64,
    pub(crate) first_failure: OnceLock<Error>,
}

impl CounterState {
    /// Counts an ended operation. The release pairs with the acquire loads of `Counter`, so a
    /// reader that sees the count also sees the operation's data.
    pub(crate) fn add(&self, failure: Option<Error>) {
        let count = if failure.is_some() { &self.failed } else { &self.succeeded };
        failure.into_iter().for_each(|error| _ = self.first_failure.set(error));
        count.fetch_add(1, Release);
    }
}

/// The outcome of an operation that was sent [to the queue](crate::Posted::to_queue).
#[derive(Debug)]
pub struct Completion {
    pub(crate) tag: u64,
    pub(crate) outcome: Outcome,
}

impl Completion {
    /// The tag that was passed to [`Posted::to_queue`](crate::Posted::to_queue).
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The operation's error, if the operation has failed.
    pub fn check(&self) -> Result<()> {
        self.outcome.error.clone().map_or(Ok(()), Err)
    }

    /// The envelope of the message that a receive has matched.
    pub fn envelope(&self) -> Option<Envelope> {
        self.outcome.envelope
    }

    /// A handler's answer, or the bytes of the element that an atomic has fetched.
    pub fn data(&self) -> &[u8] {
        &self.outcome.data
    }
}

/// The sender, the tag and the length of a tagged message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The endpoint that sent the message.
    pub from: Address,
    /// The message's tag.
    pub tag: u64,
    /// The message's length in bytes.
    pub bytes: usize,
}
