//! The error of a post, which hands the memory back.

use crate::Memory;
use ferroce_driver::Error;
use std::fmt;

/// Requests that were not posted, with their memory. `?` converts this error into an [`Error`].
///
/// ```
#[doc = include_str!("doc_setup/device.rs.in")]
/// # let cq = device.completion_queue(256)?;
/// let mut qp = pd.queue_pair(&cq).receive_depth(1).build()?;
/// qp.receive(1, pd.buffer(64)?)?;
///
/// let refused = qp.receive(2, pd.buffer(64)?).unwrap_err();
/// assert_eq!(refused.error().kind(), ErrorKind::QueueFull);
/// assert!(matches!(refused.into_requests()[..], [(2, Memory::Buffer(_))]));
/// # Ok::<(), ferroce::Error>(())
/// ```
pub struct Refused(Box<(Error, Vec<(u64, Memory)>)>);

impl Refused {
    #[cold]
    pub(crate) fn new(error: Error, requests: Vec<(u64, Memory)>) -> Self {
        Self(Box::new((error, requests)))
    }

    #[cold]
    pub(crate) fn single(error: Error, tag: u64, memory: Memory) -> Self {
        Self::new(error, vec![(tag, memory)])
    }

    /// Adds one more request to the refused requests.
    #[cold]
    pub(crate) fn and(self, tag: u64, memory: Memory) -> Self {
        self.and_all([(tag, memory)])
    }

    #[cold]
    pub(crate) fn and_all(mut self, requests: impl IntoIterator<Item = (u64, Memory)>) -> Self {
        self.0.1.extend(requests);
        self
    }

    /// Why the first request was refused.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// The tag and the memory of each request, in order.
    pub fn into_requests(self) -> Vec<(u64, Memory)> {
        self.0.1
    }
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.0.0
    }
}

impl From<Refused> for std::io::Error {
    fn from(refused: Refused) -> Self {
        refused.0.0.into()
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl fmt::Debug for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl std::error::Error for Refused {}
