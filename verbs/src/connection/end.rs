//! Why a connection has ended.

use ferroce_driver::{Error, ErrorKind};
use std::fmt;

/// Why a [`Connection`](crate::Connection) has ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ConnectionEnd {
    /// This side has disconnected, or has reset or dropped its queue pair.
    Disconnected,
    /// The peer has disconnected, its queue pair has failed, or its process has ended. The connection
    /// manager of an adapter reports all three in the same way.
    PeerLeft,
    /// This side's queue pair or device has failed. The error names the cause if a call that waits has
    /// met the failed completion or the [event](crate::Device::next_event).
    Failed(Error),
}

impl ConnectionEnd {
    /// A failure that no completion reports.
    pub(crate) fn failure(cause: impl fmt::Display) -> Self {
        Self::Failed(Error::new(ErrorKind::ConnectionAborted, "", cause))
    }

    /// A failure whose cause is not known yet.
    pub(super) fn unexplained() -> Self {
        Self::Failed(Error::new(ErrorKind::Flushed, "", "the queue pair is in the error state"))
    }

    /// Whether a failure that is reported later is the better explanation.
    pub(super) fn yields_to_a_cause(&self) -> bool {
        match self {
            Self::Disconnected => false,
            Self::PeerLeft => true,
            Self::Failed(error) => error.kind() == ErrorKind::Flushed,
        }
    }
}

impl fmt::Display for ConnectionEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Disconnected => f.write_str("this side has disconnected"),
            Self::PeerLeft => f.write_str("the peer has disconnected, failed or exited"),
            Self::Failed(error) => f.write_str(&error.explanation()),
        }
    }
}
