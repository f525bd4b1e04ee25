//! The fabric's error type, which names the operation, the cause and any rank that is to blame.

use ferroce::ErrorDescription;
use std::sync::Arc;
use std::{error, fmt};

/// The result of a fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`], for programs that react to some failures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is malformed, out of range, or does not go with the others.
    InvalidInput,
    /// A request exceeds the budget of lanes, or the size limit of a message.
    LimitExceeded,
    /// The message is longer than the receive. The message stays queued for a longer receive.
    TooLong,
    /// A rank has died or left. [`Error::rank`] says which rank.
    RankFailed,
    /// The target has no such handler, or the handler has failed.
    Handler,
    /// The ranks are in different collective calls, or have passed different arguments.
    Mismatch,
    /// The call's deadline has passed. [`Error::rank`] says which rank the call waited for, if one.
    TimedOut,
    /// The job has been finished or dropped.
    Ended,
    /// The launcher cannot be used, or the ranks cannot be started.
    Launcher,
    /// The device has refused or failed. [`source`](error::Error::source) may have the device's
    /// error.
    Device,
}

/// Why an operation failed.
///
/// ```
#[doc = include_str!("doc_setup/two_ranks.rs.in")]
/// let window = endpoint.window::<u32>(2)?;
/// let error = endpoint.put(&[1, 2, 3], window.at(1, 0)).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::InvalidInput);
/// assert!(error.to_string().contains("needs elements 0..3, and rank 1 has 2"), "{error}");
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    description: ErrorDescription<ErrorKind>,
    rank: Option<usize>,
    device: Option<Arc<ferroce::Error>>,
    /// Whether the error only follows from an error that `rank` has had.
    is_following: bool,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        let description = ErrorDescription::new(kind, "", cause);
        Self(Arc::new(Details { description, rank: None, device: None, is_following: false }))
    }

    #[cold]
    pub(crate) fn invalid(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, cause)
    }

    #[cold]
    pub(crate) fn no_rank(rank: usize, size: usize) -> Self {
        Self::invalid(format_args!("there is no rank {rank}: the job has ranks 0 to {}", size - 1))
    }

    #[cold]
    pub(crate) fn ended() -> Self {
        Self::new(ErrorKind::Ended, "the job has been finished or dropped")
    }

    pub(crate) fn launcher(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Launcher, cause)
    }

    #[cold]
    pub(crate) fn of_device(cause: String, source: ferroce::Error) -> Self {
        let mut this = Self::new(ErrorKind::Device, cause);
        Arc::make_mut(&mut this.0).device = Some(Arc::new(source));
        this
    }

    pub(crate) fn no_thread(error: std::io::Error) -> Self {
        Self::launcher(format_args!("no thread can be started: {error}"))
    }

    /// `awaited` completes "waited for ...".
    #[cold]
    pub(crate) fn timed_out(awaited: impl fmt::Display) -> Self {
        let cause = format_args!(
            "the deadline has passed while this rank waited for {awaited}; allow more time, or look for a deadlock with `ferroce explain`"
        );
        Self::new(ErrorKind::TimedOut, cause)
    }

    /// Marks the error as a consequence of an error that its [`rank`](Self::rank) has had.
    pub(crate) fn following(mut self) -> Self {
        Arc::make_mut(&mut self.0).is_following = true;
        self
    }

    /// Whether the error, which the rank `own` has had, follows from another rank's.
    pub(crate) fn follows_another_rank(&self, own: usize) -> bool {
        (self.0.is_following || self.kind() == ErrorKind::RankFailed) && self.rank() != Some(own)
    }

    /// Whether the two errors are clones of one original.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn with_rank(mut self, rank: usize) -> Self {
        Arc::make_mut(&mut self.0).rank = Some(rank);
        self
    }

    /// Names the operation that failed. `operation` completes "cannot ...", as in "take the lock".
    #[cold]
    pub(crate) fn during(mut self, operation: &'static str) -> Self {
        Arc::make_mut(&mut self.0).description.operation = operation;
        self
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.description.kind
    }

    /// The rank that has failed, refused or disagreed, or that the call has waited for in vain.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }
}

impl From<ferroce::Error> for Error {
    fn from(error: ferroce::Error) -> Self {
        Self::of_device(error.to_string(), error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0.description, f)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0.description, f)
    }
}

impl error::Error for Error {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        self.0.device.as_deref().map(|error| error as _)
    }
}
