//! The messages in an inbox.
//!
//! The header is the opcode under the flags. The words of the slot are:
//!
//! | word | low half | high half |
//! | --- | --- | --- |
//! | 0 | length of the whole request | immediate, or key to invalidate |
//! | 1 | position of this chunk in the data area | its length |
//! | 2 | its offset in the request | remote key |
//! | 3 | remote address | |
//! | 4, 5 | the operands of an atomic | |
//!
//! An `INLINE` send has its payload in words 1 to 6 instead, and a `PLACED` message only word 0.
//!
//! Moving a cache line to another core costs more than all else about a small send. So plain sends
//! of one length that are posted together share a slot: their payloads follow each other, and the
//! top byte of the header counts those after the first.

use crate::completion::Outcome;
use crate::piece::Piece;
use crate::queue_pair::execute::outcome;
use crate::shared::mailbox::Mailbox;
use crate::shared::ring::Slot;
use crate::spans::Run;
use ferroce_driver::{Opcode, Operation, SendFlags, SendRequest};
use std::sync::atomic::Ordering::Relaxed;

/// The most that travels in the slot itself.
pub(super) const INLINE_BYTES: usize = 48;
/// The longest send that goes through the data area without being relayed.
pub(super) const CHUNK_BYTES: usize = 32 << 10;

/// The header of a send with no option, in its slot.
pub(super) const PLAIN: u32 = Opcode::SEND.0 | Flags::INLINE.bits();
/// What each further send in the slot adds to that.
pub(super) const ONE_MORE: u32 = 1 << 24;

/// How many messages a slot holds.
#[inline(always)]
pub(super) fn count(header: u32) -> u32 {
    if header % ONE_MORE == PLAIN { header / ONE_MORE + 1 } else { 1 }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Flags: u32 {
        const INLINE = 1 << 8;
        /// The requester has put the payload where it belongs.
        const PLACED = 1 << 9;
        const SOLICITED = 1 << 10;
        /// Nothing is checked yet, and the requester waits for a reply.
        const RELAYED = 1 << 11;
        /// The requester has seen every earlier reply, so stop discarding.
        const RESTART = 1 << 12;
        /// It is no request, but a part of the next that the target may fetch. See `help`.
        const OFFER = 1 << 13;
    }
}

/// A run of a request's bytes in the data area.
#[derive(Clone, Copy, Debug)]
pub(super) struct Chunk {
    pub(super) position: u32,
    pub(super) length: u32,
    pub(super) offset: u32,
}

/// Fills in word 0, and returns the header.
#[inline]
pub(super) fn describe(slot: &Slot, request: &SendRequest, length: usize, flags: Flags) -> u32 {
    slot.set_pair(0, length as u32, request.extra());
    let solicited = request.flags.contains(SendFlags::SOLICITED);
    request.opcode.0 | flags.bits() | if solicited { Flags::SOLICITED.bits() } else { 0 }
}

/// Fills in words 1 to 5.
pub(super) fn describe_chunk(slot: &Slot, request: &SendRequest, chunk: Chunk) {
    let ((address, key), [first, second]) = (request.remote(), request.operands());
    slot.set_pair(1, chunk.position, chunk.length);
    slot.set_pair(2, chunk.offset, key.0);
    for (word, value) in slot.words[3..].iter().zip([address, first, second]) {
        word.store(value, Relaxed);
    }
}

/// Where an inline payload goes.
#[inline]
pub(super) fn inline_payload(slot: &Slot) -> *mut u8 {
    slot.words[1..].as_ptr().cast_mut().cast()
}

/// The payload and the outcome of the slot's message number `index`, if its requester has checked
/// it and the slot is all that there is of it.
#[inline(always)]
pub(super) fn read_whole(header: u32, slot: &Slot, index: u32) -> Option<(Run, Outcome)> {
    let ((length, extra), start) = (slot.pair(0), inline_payload(slot));
    if header % ONE_MORE == PLAIN {
        let (offset, size) = (index as usize * length as usize, length as usize);
        let payload = Run::stable(start.wrapping_add(offset), size);
        let outcome = Outcome::new(Operation::RECEIVE, length);
        return (offset + size <= INLINE_BYTES).then_some((payload, outcome));
    }
    let flags = Flags::from_bits_truncate(header);
    let here = match flags - Flags::SOLICITED {
        Flags::INLINE if length as usize <= INLINE_BYTES => length as usize,
        Flags::PLACED => 0,
        _ => return None,
    };
    let solicited = flags.contains(Flags::SOLICITED);
    Some((Run::stable(start, here), outcome(Opcode(header & 0xff), length, extra, solicited)))
}

/// A message whose lengths have been checked against the inbox and against each other.
#[derive(Clone, Copy)]
pub(super) struct Message<'a> {
    slot: &'a Slot,
    pub(super) opcode: Opcode,
    pub(super) flags: Flags,
    pub(super) length: u32,
    pub(super) extra: u32,
    /// The bytes of this message, for `chunk.length`.
    pub(super) data: *mut u8,
    pub(super) chunk: Chunk,
}

impl<'a> Message<'a> {
    #[inline]
    pub(super) fn read(mailbox: &Mailbox, header: u32, slot: &'a Slot, index: u32) -> Option<Self> {
        let (opcode, flags) = (Opcode(header & 0xff), Flags::from_bits_truncate(header));
        let (length, extra) = slot.pair(0);
        let (data, chunk) = if flags.intersects(Flags::INLINE | Flags::PLACED) {
            let here = if flags.contains(Flags::PLACED) { 0 } else { length };
            let chunk = Chunk { position: 0, length: here, offset: length - here };
            let offset = index as usize * here as usize;
            let fits = offset + here as usize <= INLINE_BYTES;
            (fits.then(|| inline_payload(slot).wrapping_add(offset))?, chunk)
        } else {
            let ((position, here), (offset, _)) = (slot.pair(1), slot.pair(2));
            let data = mailbox.data(position, here).filter(|_| here <= length)?;
            (
                data,
                Some(Chunk { position, length: here, offset })
                    .filter(|_| offset <= length - here)?,
            )
        };
        Some(Self { slot, opcode, flags, length, extra, data, chunk })
    }

    /// Its part of the data area, if it has one.
    #[inline]
    pub(super) fn data_range(&self) -> Option<(u32, u32)> {
        let in_slot = self.flags.intersects(Flags::INLINE | Flags::PLACED);
        (!in_slot).then_some((self.chunk.position, self.chunk.length))
    }

    #[inline]
    pub(super) fn outcome(&self) -> Outcome {
        outcome(self.opcode, self.length, self.extra, self.flags.contains(Flags::SOLICITED))
    }

    /// What it asks for, and its data. Only a relayed one has a remote side.
    #[inline]
    pub(super) fn piece(&self) -> (Piece, Run) {
        let (Self { opcode, length, extra, chunk, flags, .. }, words) = (*self, &self.slot.words);
        let piece = Piece {
            opcode,
            offset: chunk.offset,
            length,
            is_last: chunk.offset + chunk.length == length,
            address: words[3].load(Relaxed),
            key: self.slot.pair(2).1,
            operands: [4, 5].map(|word| words[word].load(Relaxed)),
            extra,
            solicited: flags.contains(Flags::SOLICITED),
        };
        (piece, Run::stable(self.data, chunk.length as usize))
    }
}
