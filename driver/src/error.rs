//! The verbs' error type, and the description that it shares with the fabric's error type.

use std::{fmt, io};

/// The result of a fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The operation in the errors of opening a device.
pub const OPEN: &str = "open a device";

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
    /// A peer is frozen in the middle of an access to this memory.
    PeerStalled,
    /// The completion queue overflowed, and is unusable.
    Overrun,
    /// Nothing happened within the time given.
    TimedOut,
    /// A work request completed with an error status.
    RequestFailed,
    /// A work request was not carried out, because its connection had ended or failed before.
    Flushed,
    /// libibverbs or librdmacm is not installed, or is too old.
    MissingLibrary,
    /// libibverbs has no provider for the adapter.
    MissingProvider,
    /// This user may not use the device, or the port number.
    PermissionDenied,
    /// The port has no link.
    PortDown,
    /// The port has a link, and no subnet manager has activated it.
    NoSubnetManager,
    /// The process may not pin that much memory.
    LockedMemoryLimit,
    /// The port has lost a GID or an address since the device was opened.
    AddressGone,
    /// The two ends have addresses of different kinds, such as IPv4 and IPv6.
    AddressMismatch,
    /// Another listener has the port.
    AddressInUse,
    /// There is no route to the peer, or the peer does not answer.
    Unreachable,
    /// Nothing listens at the address.
    ConnectionRefused,
    /// The listening program turned the request down. [`Error::rejection`] has its private data.
    Rejected,
    /// The other side left before the connection was made.
    ConnectionAborted,
    /// The program has cancelled the operation.
    Cancelled,
    /// The operating system refused. [`Error::raw_os_error`] has the number.
    System,
}

/// What every Ferroce error says, and how the error is printed. `K` is the crate's `ErrorKind`.
#[derive(Clone)]
pub struct ErrorDescription<K> {
    /// The class of the error.
    pub kind: K,
    /// Completes "cannot ...", as in "create a queue pair". It is empty while the operation is not
    /// known yet.
    pub operation: &'static str,
    cause: String,
    remedy: Option<String>,
}

impl<K> ErrorDescription<K> {
    /// A description with no remedy.
    pub fn new(kind: K, operation: &'static str, cause: impl fmt::Display) -> Self {
        Self { kind, operation, cause: cause.to_string(), remedy: None }
    }

    fn explanation(&self) -> String {
        self.remedy.iter().fold(self.cause.clone(), |cause, remedy| format!("{cause}; {remedy}"))
    }
}

impl<K> fmt::Display for ErrorDescription<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.operation {
            "" => f.write_str(&self.explanation()),
            operation => write!(f, "cannot {operation}: {}", self.explanation()),
        }
    }
}

// `main` and `unwrap` print this form, so it reads as a sentence too.
impl<K: fmt::Debug> fmt::Debug for ErrorDescription<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.kind)
    }
}

/// Why an operation failed, and what to do about the failure.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    description: ErrorDescription<ErrorKind>,
    os_error: Option<i32>,
    rejection: Option<Vec<u8>>,
}

impl Error {
    /// `operation` completes "cannot ...", as in "create a queue pair".
    #[doc(hidden)]
    #[cold]
    pub fn new(kind: ErrorKind, operation: &'static str, cause: impl fmt::Display) -> Self {
        let description = ErrorDescription::new(kind, operation, cause);
        Self(Box::new(Details { description, os_error: None, rejection: None }))
    }

    /// A failure of the system call or library function `call`.
    #[doc(hidden)]
    #[cold]
    pub fn system(operation: &'static str, call: &str, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        Self::new(ErrorKind::System, operation, format_args!("{call}: {error}"))
            .with_os_error(&error)
    }

    pub(crate) fn with_os_error(mut self, error: &io::Error) -> Self {
        self.0.os_error = error.raw_os_error();
        self
    }

    pub(crate) fn with_rejection(mut self, private_data: Vec<u8>) -> Self {
        self.0.rejection = Some(private_data);
        self
    }

    #[doc(hidden)]
    #[must_use]
    pub fn with_remedy(mut self, remedy: impl fmt::Display) -> Self {
        self.0.description.remedy = Some(remedy.to_string());
        self
    }

    /// The same failure, as the failure of `operation`.
    #[doc(hidden)]
    #[must_use]
    pub fn during(mut self, operation: &'static str) -> Self {
        self.0.description.operation = operation;
        self
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.description.kind
    }

    #[doc(hidden)]
    pub fn cause_alone(&self) -> &str {
        &self.0.description.cause
    }

    /// The cause and the remedy, without the operation.
    #[doc(hidden)]
    pub fn explanation(&self) -> String {
        self.0.description.explanation()
    }

    /// What to do about the error, if there is any advice. `Display` includes the remedy.
    pub fn remedy(&self) -> Option<&str> {
        self.0.description.remedy.as_deref()
    }

    /// The private data of a [`Rejected`](ErrorKind::Rejected) request, padded with zeros.
    pub fn rejection(&self) -> Option<&[u8]> {
        self.0.rejection.as_deref()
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
        fmt::Display::fmt(&self.0.description, f)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0.description, f)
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
            (ErrorKind::PermissionDenied, _) => io::ErrorKind::PermissionDenied,
            (ErrorKind::PortDown | ErrorKind::NoSubnetManager, _) => io::ErrorKind::NetworkDown,
            (ErrorKind::AddressInUse, _) => io::ErrorKind::AddrInUse,
            (ErrorKind::AddressGone, _) => io::ErrorKind::AddrNotAvailable,
            (ErrorKind::Unreachable, _) => io::ErrorKind::HostUnreachable,
            (ErrorKind::ConnectionRefused | ErrorKind::Rejected, _) => {
                io::ErrorKind::ConnectionRefused
            }
            (ErrorKind::ConnectionAborted, _) => io::ErrorKind::ConnectionAborted,
            _ => io::ErrorKind::Other,
        };
        io::Error::new(kind, error)
    }
}
