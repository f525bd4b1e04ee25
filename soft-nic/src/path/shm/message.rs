//! The messages in a connection's ring.
//!
//! A slot's header is the opcode under the flags. The slot's words are:
//!
//! | word | low half | high half |
//! | --- | --- | --- |
//! | 0 | length of the whole request | immediate, or key to invalidate |
//! | 1 | position of this chunk in the data area | length of the chunk |
//! | 2 | offset of the chunk in the request | remote key |
//! | 3 | remote address | |
//! | 4, 5 | the operands of an atomic | |
//!
//! An `INLINE` send has its payload in words 1 to 6 instead, and a `PLACED` message has only word 0.
//! A `COMPACT` message has its payload, or gets its result, in words 4 to 6.
//! Plain inline sends of one length may share a slot. Their payloads follow each other, and the top
//! byte of the header counts the sends after the first.

use crate::core::cq::Outcome;
use crate::core::sgl::IoVec;
use crate::core::wqe::Wqe;
use crate::fragment::Fragment;
use crate::shm::message_ring::MessageRing;
use crate::shm::ring::Slot;
use ferroce_driver::Opcode;
use std::sync::atomic::Ordering::Relaxed;

/// The most payload that travels in the slot itself.
pub(super) const INLINE_BYTES: usize = 48;
/// The same for a one-sided request.
const COMPACT_BYTES: usize = 24;

/// The header of an inline send that has no immediate and is not solicited.
pub(super) const PLAIN: u32 = Opcode::SEND.0 | Flags::INLINE.bits();
/// What each further send in the slot adds to that header.
pub(super) const ONE_MORE: u32 = 1 << 24;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Flags: u32 {
        const INLINE = 1 << 8;
        /// The requester has put the payload where it belongs.
        const PLACED = 1 << 9;
        const SOLICITED = 1 << 10;
        /// Nothing has been checked yet, and the requester waits for a reply.
        const BOUNCED = 1 << 11;
        /// The requester has seen every earlier reply, so the responder stops discarding.
        const RESTART = 1 << 12;
        /// The message offers a part of the next send. See `cooperative_copy`.
        const OFFER = 1 << 13;
        const COMPACT = 1 << 14;
    }
}

/// A part of a request's bytes in the data area.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Chunk {
    pub(super) position: u32,
    pub(super) length: u32,
    pub(super) offset: u32,
}

/// Where a message has its payload, or gets its result.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Place {
    #[default]
    Data,
    Inline,
    Compact,
}

impl Place {
    #[inline(always)]
    pub(super) fn of(wqe: Wqe<'_>) -> Self {
        match wqe.sgl.len() {
            ..=INLINE_BYTES if wqe.opcode.is_send() => Self::Inline,
            ..=COMPACT_BYTES => Self::Compact,
            _ => Self::Data,
        }
    }

    #[inline(always)]
    pub(super) fn flags(self) -> Flags {
        match self {
            Self::Data => Flags::empty(),
            Self::Inline => Flags::INLINE,
            Self::Compact => Flags::COMPACT,
        }
    }

    /// The bytes of the message in `slot`, unless they would not fit their place.
    #[inline(always)]
    pub(super) fn bytes<'a>(
        self,
        ring: &'a MessageRing,
        slot: &'a Slot,
        Chunk { position, length, .. }: Chunk,
    ) -> Option<IoVec<'a>> {
        let room = match self {
            Self::Data => return ring.data(position, length).map(IoVec::from),
            Self::Inline => inline_payload(slot),
            Self::Compact => slot.words[4..].into(),
        };
        (length as usize <= room.len()).then(|| room.slice(0, length as usize))
    }

    /// The message's part of the data area, as a position and a length.
    #[inline(always)]
    pub(super) fn extent(self, chunk: Chunk) -> Option<(u32, u32)> {
        (self == Self::Data).then_some((chunk.position, chunk.length))
    }
}

#[inline(always)]
pub(super) fn is_plain(header: u32) -> bool {
    header % ONE_MORE == PLAIN
}

/// Whether the message is bounced, and is a request that takes no receive.
#[inline(always)]
pub(super) fn is_one_sided(header: u32) -> bool {
    let opcode = Opcode(header & 0xff);
    header & Flags::BOUNCED.bits() != 0 && (opcode == Opcode::WRITE || opcode.fetches())
}

#[inline(always)]
pub(super) fn header(wqe: Wqe<'_>, flags: Flags) -> u32 {
    let solicited = if wqe.is_solicited() { Flags::SOLICITED } else { Flags::empty() };
    wqe.opcode.0 | (flags | solicited).bits()
}

/// Fills in word 0.
#[inline(always)]
pub(super) fn describe(slot: &Slot, wqe: Wqe<'_>) {
    slot.set_pair(0, wqe.len(), wqe.request.extra());
}

/// Fills in words 1 to 5. A payload in the slot goes over them afterwards.
#[inline(always)]
pub(super) fn describe_chunk(slot: &Slot, wqe: Wqe<'_>, chunk: Chunk) {
    let ((address, key), [first, second]) = (wqe.request.remote(), wqe.request.operands());
    slot.set_pair(1, chunk.position, chunk.length);
    slot.set_pair(2, chunk.offset, key.0);
    for (word, value) in slot.words[3..].iter().zip([address, first, second]) {
        word.store(value, Relaxed);
    }
}

#[inline(always)]
pub(super) fn inline_payload(slot: &Slot) -> IoVec<'_> {
    slot.words[1..].into()
}

/// What a receive reports of the message in a slot, whose length is `length`.
#[inline(always)]
pub(super) fn outcome(header: u32, length: u32, extra: u32) -> Outcome {
    Outcome::of_message(Opcode(header & 0xff), length, extra, header & Flags::SOLICITED.bits() != 0)
}

/// A message that is not `PLACED`, and whose lengths have been checked against the ring and against
/// each other.
pub(super) struct Message<'a> {
    pub(super) fragment: Fragment,
    /// The fragment's payload, or the place for its result.
    pub(super) data: IoVec<'a>,
    /// The message's part of the data area, as a position and a length.
    pub(super) extent: Option<(u32, u32)>,
}

impl<'a> Message<'a> {
    #[inline(always)]
    pub(super) fn read(ring: &'a MessageRing, header: u32, slot: &'a Slot) -> Option<Self> {
        let ((length, extra), flags) = (slot.pair(0), Flags::from_bits_truncate(header));
        let ((position, bytes), (offset, key)) = (slot.pair(1), slot.pair(2));
        let (place, chunk) = match () {
            _ if flags.contains(Flags::INLINE) => {
                (Place::Inline, Chunk { position, length, offset: 0 })
            }
            _ if flags.contains(Flags::COMPACT) => {
                (Place::Compact, Chunk { position, length: bytes, offset })
            }
            _ => (Place::Data, Chunk { position, length: bytes, offset }),
        };
        let (offset, extent) = (chunk.offset, place.extent(chunk));
        let fits = chunk.length <= length && offset <= length - chunk.length;
        let data = place.bytes(ring, slot, chunk).filter(|_| fits)?;
        let fragment = Fragment {
            opcode: Opcode(header & 0xff),
            offset,
            length,
            is_last: offset + data.len() as u32 == length,
            address: slot.words[3].load(Relaxed),
            key,
            operands: [slot.words[4].load(Relaxed), slot.words[5].load(Relaxed)],
            extra,
            solicited: flags.contains(Flags::SOLICITED),
        };
        Some(Self { fragment, data, extent })
    }
}
