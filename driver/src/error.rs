//! The one error type. It names the operation, the cause and, where there is one, the remedy.

use std::{fmt, io};

/// The result of a fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`], for programs that react to some failures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is malformed, or does not go with the others.
    InvalidInput,
    /// A state change lacks an attribute that it requires.
    MissingAttribute,
    /// The object is not in a state that allows the operation.
    InvalidState,
    /// A value is above what the device, the port or the queue allows.
    LimitExceeded,
    /// The work queue has no free slot. Polling completions frees slots.
    QueueFull,
    /// There is no such device, port or address.
    NotFound,
    /// The device cannot do this.
    Unsupported,
    /// Something else still uses the object.
    Busy,
    /// A peer is suspended in the middle of an access to this memory.
    PeerStalled,
    /// The completion queue overflowed, and is unusable.
    Overrun,
    /// Nothing happened within the time given.
    TimedOut,
    /// A work request completed with an error status.
    RequestFailed,
    /// The operating system refused. [`Error::raw_os_error`] has the number.
    System,
}

/// Why an operation failed, and what to do about it.
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    operation: &'static str,
    cause: String,
    remedy: Option<String>,
    os_error: Option<i32>,
}

impl Error {
    /// `operation` completes "cannot ...", as in "create a queue pair".
    #[doc(hidden)]
    #[cold]
    pub fn new(kind: ErrorKind, operation: &'static str, cause: impl fmt::Display) -> Self {
        let cause = cause.to_string();
        Self(Box::new(Details { kind, operation, cause, remedy: None, os_error: None }))
    }

    /// A failure of the system call or library function `call`.
    #[doc(hidden)]
    #[cold]
    pub fn system(operation: &'static str, call: &str, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let mut this = Self::new(ErrorKind::System, operation, format_args!("{call}: {error}"));
        this.0.os_error = error.raw_os_error();
        this
    }

    #[doc(hidden)]
    #[must_use]
    pub fn with_remedy(mut self, remedy: impl fmt::Display) -> Self {
        self.0.remedy = Some(remedy.to_string());
        self
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What to do about it, if there is something to say. `Display` includes it.
    pub fn remedy(&self) -> Option<&str> {
        self.0.remedy.as_deref()
    }

    /// The `errno` behind the error, if the operating system gave one.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.os_error
    }
}

/// Refuses a `value` of `field` that is above `limit`.
#[inline(always)]
pub fn check_limit<T: PartialOrd + fmt::Display>(
    operation: &'static str,
    field: &str,
    value: T,
    limit: T,
) -> Result<()> {
    if value <= limit { Ok(()) } else { Err(above_limit(operation, field, value, limit)) }
}

#[cold]
#[inline(never)]
fn above_limit<T: fmt::Display>(operation: &'static str, field: &str, value: T, limit: T) -> Error {
    let cause = format_args!("{field} is {value}, above the limit of {limit}");
    Error::new(ErrorKind::LimitExceeded, operation, cause)
        .with_remedy(format_args!("use at most {limit}"))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot {}: {}", self.0.operation, self.0.cause)?;
        self.0.remedy.iter().try_for_each(|remedy| write!(f, "; {remedy}"))
    }
}

// `main` and `unwrap` print this form, so it reads as a sentence too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.0.kind)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match (error.kind(), error.raw_os_error()) {
            (_, Some(number)) => io::Error::from_raw_os_error(number).kind(),
            (ErrorKind::InvalidInput, _) => io::ErrorKind::InvalidInput,
            (ErrorKind::NotFound, _) => io::ErrorKind::NotFound,
            (ErrorKind::Unsupported, _) => io::ErrorKind::Unsupported,
            (ErrorKind::TimedOut, _) => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::Other,
        };
        io::Error::new(kind, error)
    }
}
