//! What two engines say to each other. Numbers are big-endian.
//!
//! The request for each rail carries a [`Join`], and the acceptance an [`End`]. Each send on a rail
//! is a [`Header`], perhaps followed by a fragment of a [`Message`].

use super::Regions;
use crate::RemoteSlice;
use std::net::SocketAddr;

/// The start of all private data. The last byte is the version of the protocol.
const MAGIC: [u8; 5] = *b"FRTX\x01";

/// The most devices of an engine, and so the most rails of a connection.
pub(super) const RAILS: usize = 16;

/// The size of each receive.
pub(super) const SEND_BYTES: usize = 1024;
pub(super) const FRAGMENT_BYTES: usize = SEND_BYTES - Header::BYTES;

/// Why a listener rejects a request, as the private data of the rejection.
pub(super) const NOT_AN_ENGINE: &[u8] = b"this port takes transfer engines of protocol 1";
pub(super) const UNKNOWN: &[u8] = b"unknown connection";
pub(super) const BUSY: &[u8] = b"busy";

/// Takes the first `N` bytes off `bytes`.
pub(super) fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

/// One end of a rail.
#[derive(Clone, Copy)]
pub(super) struct End {
    pub(super) engine: u64,
    /// The device's index in its engine.
    pub(super) device: u8,
    /// Memory that the other end may read, to learn that its earlier requests have arrived.
    pub(super) probe: RemoteSlice,
}

impl End {
    pub(super) fn to_bytes(self) -> Vec<u8> {
        [&MAGIC[..], &self.engine.to_be_bytes(), &[self.device], &self.probe.to_bytes()].concat()
    }

    pub(super) fn take(bytes: &mut &[u8]) -> Option<Self> {
        (take(bytes)? == MAGIC).then_some(())?;
        let (engine, [device]) = (u64::from_be_bytes(take(bytes)?), take(bytes)?);
        Some(Self { engine, device, probe: RemoteSlice::from_bytes(take(bytes)?) })
    }
}

/// Names one rail. A connection has a slot for each pair of devices, and each attempt to connect a
/// slot has the next generation.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct RailId {
    pub(super) slot: usize,
    pub(super) generation: u32,
}

impl RailId {
    /// The rail that starts a connection.
    pub(super) const FIRST: Self = Self { slot: 0, generation: 1 };
}

/// Asks for a rail.
#[derive(Clone, Copy)]
pub(super) struct Join {
    pub(super) end: End,
    /// A random number, which only the two engines know.
    pub(super) connection: u128,
    pub(super) rail: RailId,
}

impl Join {
    pub(super) fn to_bytes(self) -> Vec<u8> {
        let (RailId { slot, generation }, connection) = (self.rail, self.connection.to_be_bytes());
        [&self.end.to_bytes()[..], &connection, &[slot as u8], &generation.to_be_bytes()].concat()
    }

    pub(super) fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        let (end, connection) = (End::take(bytes)?, u128::from_be_bytes(take(bytes)?));
        let ([slot], generation) = (take(bytes)?, u32::from_be_bytes(take(bytes)?));
        let rail = RailId { slot: slot.into(), generation };
        (rail.slot < RAILS && generation > 0).then_some(Self { end, connection, rail })
    }
}

/// The sender's state. Except for the credits and the fragment, the fields only grow. So a header may
/// be lost, repeated or overtaken, as long as a later header arrives.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Header {
    /// The receives that the sender has posted again on this rail, since its last header there.
    pub(super) credits: u8,
    pub(super) is_leaving: bool,
    /// The number of the next fragment that the sender expects.
    pub(super) expected: u64,
    /// The number of the first fragment that the sender has no room for.
    pub(super) limit: u64,
    /// For each slot, the newest generation up to which the sender has closed its queue pairs.
    pub(super) closed: [u32; RAILS],
    /// The number of the fragment that follows, and whether the fragment ends its message.
    pub(super) fragment: Option<(u64, bool)>,
}

impl Header {
    pub(super) const BYTES: usize = 2 + 3 * 8 + 4 * RAILS;

    pub(super) fn to_bytes(self) -> impl Iterator<Item = u8> {
        let (number, is_last) = self.fragment.unwrap_or_default();
        let flags = u8::from(self.is_leaving)
            | u8::from(self.fragment.is_some()) << 1
            | u8::from(is_last) << 2;
        let numbers = [self.expected, self.limit, number].into_iter().flat_map(u64::to_be_bytes);
        let closed = self.closed.into_iter().flat_map(u32::to_be_bytes);
        [self.credits, flags].into_iter().chain(numbers).chain(closed)
    }

    pub(super) fn take(bytes: &mut &[u8]) -> Option<Self> {
        let [credits, flags] = take(bytes)?;
        let mut next = || take(bytes).map(u64::from_be_bytes);
        let (expected, limit, number, mut closed) = (next()?, next()?, next()?, [0; RAILS]);
        for generation in &mut closed {
            *generation = u32::from_be_bytes(take(bytes)?);
        }
        let fragment = (flags & 2 != 0).then_some((number, flags & 4 != 0));
        Some(Self { credits, is_leaving: flags & 1 != 0, expected, limit, closed, fragment })
    }
}

/// What arrives exactly once and in order. The last byte of a message gives its kind.
pub(super) enum Message {
    /// Where each device of the accepting engine listens.
    Addresses(Vec<SocketAddr>),
    Regions(Regions),
    Notification(Vec<u8>),
}

impl Message {
    pub(super) fn into_bytes(self) -> Vec<u8> {
        let (mut bytes, kind) = match self {
            Self::Addresses(all) => {
                (Vec::from_iter(all.iter().map(SocketAddr::to_string)).join(" ").into(), 0)
            }
            Self::Regions(regions) => (regions.to_bytes(), 1),
            Self::Notification(bytes) => (bytes, 2),
        };
        bytes.push(kind);
        bytes
    }

    pub(super) fn from_bytes(mut bytes: Vec<u8>) -> Option<Self> {
        Some(match bytes.pop()? {
            0 => {
                let all = str::from_utf8(&bytes).ok()?.split(' ').take(RAILS);
                Self::Addresses(all.map(|text| text.parse().ok()).collect::<Option<_>>()?)
            }
            1 => Self::Regions(Regions::from_bytes(&bytes).ok()?),
            2 => Self::Notification(bytes),
            _ => return None,
        })
    }
}
