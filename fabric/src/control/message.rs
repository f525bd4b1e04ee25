//! The control plane's datagrams. They may be lost, duplicated and reordered.

use super::Notice;
use crate::{Error, ErrorKind};
use ferroce::QpAddress;

/// Why a rank counts as failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureCause {
    Unresponsive,
    Left,
    Disconnected,
    DeviceError,
}

impl FailureCause {
    pub(crate) fn error(self, rank: usize) -> Error {
        let cause = match self {
            Self::Unresponsive => "has stopped answering: it is dead, suspended or cut off",
            Self::Left => "has left the job without finishing it",
            Self::Disconnected => "has failed: a connection to it broke",
            Self::DeviceError => "has failed: its device gave an error",
        };
        Error::new(ErrorKind::RankFailed, format_args!("rank {rank} {cause}")).with_rank(rank)
    }
}

/// Describes one end of a connection to the endpoint at the other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub(crate) from_endpoint: u8,
    pub(crate) to_endpoint: u8,
    pub(crate) lane: u8,
    /// Whether the sender's queue pair is already connected, and can receive.
    pub(crate) is_connected: bool,
    pub(crate) wants_answer: bool,
    pub(crate) address: QpAddress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ControlMessage {
    Ping,
    Pong,
    Failed(usize, FailureCause),
    /// The answer to `Failed`.
    FailedAck(usize),
    Hello(Hello),
    Notice(Notice),
    /// The answer to a `Notice` that needs one.
    NoticeAck(Notice),
}

impl ControlMessage {
    /// The greatest length of an encoded message.
    pub(crate) const BYTES: usize = 64;

    pub(crate) fn encode(self, from: usize) -> Vec<u8> {
        let word = |rank: usize| (rank as u32).to_le_bytes();
        let body = match self {
            Self::Ping => vec![0],
            Self::Pong => vec![1],
            Self::Failed(rank, cause) => [&[2, cause as u8][..], &word(rank)].concat(),
            Self::FailedAck(rank) => [&[3][..], &word(rank)].concat(),
            Self::Hello(hello) => {
                let mut bytes = vec![4, hello.from_endpoint, hello.to_endpoint, hello.lane];
                bytes.extend([hello.is_connected, hello.wants_answer].map(u8::from));
                [bytes, hello.address.to_bytes()].concat()
            }
            Self::Notice(notice) => [vec![5], notice.encode()].concat(),
            Self::NoticeAck(notice) => [vec![6], notice.encode()].concat(),
        };
        [&word(from)[..], &body].concat()
    }

    /// The sending rank and the message, if `bytes` is valid in a job of `size` ranks.
    pub(crate) fn decode(bytes: &[u8], size: usize) -> Option<(usize, Self)> {
        let rank = |word: &[u8]| {
            Some(u32::from_le_bytes(word.try_into().ok()?) as usize).filter(|rank| *rank < size)
        };
        let (from, body) = bytes.split_at_checked(4)?;
        let message = match *body {
            [0] => Self::Ping,
            [1] => Self::Pong,
            [2, cause, ref word @ ..] => {
                let causes = [
                    FailureCause::Unresponsive,
                    FailureCause::Left,
                    FailureCause::Disconnected,
                    FailureCause::DeviceError,
                ];
                Self::Failed(rank(word)?, *causes.get(usize::from(cause))?)
            }
            [3, ref word @ ..] => Self::FailedAck(rank(word)?),
            [4, from_endpoint, to_endpoint, lane, connected, wants_answer, ref address @ ..] => {
                Self::Hello(Hello {
                    from_endpoint,
                    to_endpoint,
                    lane,
                    is_connected: connected != 0,
                    wants_answer: wants_answer != 0,
                    address: QpAddress::from_bytes(address).ok()?,
                })
            }
            [5, ref notice @ ..] => Self::Notice(Notice::decode(notice)?),
            [6, ref notice @ ..] => Self::NoticeAck(Notice::decode(notice)?),
            _ => return None,
        };
        Some((rank(from)?, message))
    }
}
