//! Carries out a request at its target, whichever way it came. The order of the checks is that of
//! a responder's.

use super::receiver::Receiver;
use crate::cache::prefetch_next_packet;
use crate::completion::{Entries, Outcome};
use crate::fault::{Cause, Fault};
use crate::os::copy::{Atomic, Unconditional};
use crate::piece::{Piece, Refusal};
use crate::roce::Payload;
use crate::roce::tally::Count;
use crate::shared::story::{Culprit, Work};
use crate::spans::{Local, Run, Spans};
use ferroce_driver::{
    Access, CompletionFlags, Event, Opcode, Operation, QpState, Status, Transport,
};
use std::net::IpAddr;

const UNMAPPED: Refusal = Refusal::Access(Cause::Unmapped);

/// The right that a one-sided operation needs.
#[inline]
pub(crate) fn needed_access(opcode: Opcode) -> Access {
    match opcode {
        Opcode::READ => Access::REMOTE_READ,
        _ if opcode.is_atomic() => Access::REMOTE_ATOMIC,
        _ => Access::REMOTE_WRITE,
    }
}

/// What a receive reports of a message.
#[inline]
pub(crate) fn outcome(opcode: Opcode, length: u32, extra: u32, solicited: bool) -> Outcome {
    let (operation, flags) = match opcode {
        Opcode::WRITE_WITH_IMMEDIATE => (Operation::RECEIVE_WRITE, CompletionFlags::IMMEDIATE),
        Opcode::SEND_WITH_IMMEDIATE => (Operation::RECEIVE, CompletionFlags::IMMEDIATE),
        Opcode::SEND_WITH_INVALIDATE => (Operation::RECEIVE, CompletionFlags::INVALIDATED),
        _ => (Operation::RECEIVE, CompletionFlags::empty()),
    };
    let extra = if flags.is_empty() { 0 } else { extra };
    Outcome { extra, flags: flags.bits() as u8, solicited, ..Outcome::new(operation, length) }
}

/// Checks a piece and carries it out. `data` is its payload, or the place for its result.
///
/// # Safety
/// `data` must be readable or, for a read or an atomic, writable; and lie within the request.
#[inline]
pub(crate) unsafe fn carry_out(
    receiver: &mut Receiver,
    entries: &mut Entries,
    piece: &Piece,
    data: Run,
) -> Result<(), Refusal> {
    let opcode = piece.opcode;
    let uses_receive = opcode.is_send() || opcode == Opcode::WRITE_WITH_IMMEDIATE;
    if !opcode.is_send() {
        check_rights(receiver, opcode)?;
    }
    if uses_receive && !receiver.claim() {
        return Err(Refusal::NoReceive);
    }
    let (qp, keys) = (&receiver.qp, &receiver.qp.nic.keys);
    if opcode == Opcode::SEND_WITH_INVALIDATE {
        keys.invalidate_for(qp, piece.extra, false).map_err(Refusal::Access)?;
    }
    // SAFETY: passed on from the caller.
    unsafe {
        match opcode {
            _ if opcode.is_send() => fill(receiver, piece, data)?,
            _ if opcode.is_write() || opcode.fetches() => one_sided(receiver, piece, data)?,
            _ => return Err(Refusal::Invalid(Cause::UnknownOpcode)),
        }
    }
    if uses_receive && piece.is_last {
        if opcode == Opcode::SEND_WITH_INVALIDATE {
            keys.invalidate_for(qp, piece.extra, true).map_err(Refusal::Access)?;
        }
        receiver.end(entries, Ok(outcome(opcode, piece.length, piece.extra, piece.solicited)));
    }
    Ok(())
}

/// As `carry_out` for a piece of a read, whose result a packet takes.
///
/// # Safety
/// The payload must lie within the request.
#[inline]
pub(crate) unsafe fn read(
    receiver: &Receiver,
    piece: &Piece,
    into: &mut Payload<'_>,
) -> Result<(), Refusal> {
    check_rights(receiver, Opcode::READ)?;
    let (length, mut spans) = (into.bytes.len(), Spans::default());
    if length > 0 {
        let memory = locate(receiver, piece, length)?;
        spans.push(memory);
        // SAFETY: the key allows it, and stays while the completion queue's lock is held.
        unsafe { spans.fill(0, into) }.or(Err(UNMAPPED))?;
        if into.sum_after.is_none() {
            look_ahead(piece, memory);
        }
    }
    Ok(())
}

#[inline(always)]
fn check_rights(receiver: &Receiver, opcode: Opcode) -> Result<(), Refusal> {
    let is_allowed = receiver.qp.access().contains(needed_access(opcode));
    if is_allowed { Ok(()) } else { Err(Refusal::Invalid(Cause::QpForbids)) }
}

/// Puts a piece of a send into the held receive.
///
/// # Safety
/// As for `carry_out`.
#[inline]
pub(crate) unsafe fn fill(receiver: &Receiver, piece: &Piece, data: Run) -> Result<(), Refusal> {
    let mut spans = Spans::default();
    receiver.find(piece.length as usize, &mut spans).map_err(Refusal::Receive)?;
    // SAFETY: the data lies within the request, for all of which the receive was just checked.
    unsafe { spans.scatter(piece.offset as usize, data) }.map_err(Refusal::Receive)
}

#[inline]
unsafe fn one_sided(receiver: &Receiver, piece: &Piece, data: Run) -> Result<(), Refusal> {
    let &Piece { opcode, address, length, .. } = piece;
    if opcode.is_atomic() && (length, data.length) != (8, 8) {
        return Err(Refusal::Invalid(Cause::Malformed));
    }
    if opcode.is_atomic() && !address.is_multiple_of(8) {
        return Err(Refusal::Invalid(Cause::Unaligned));
    }
    if data.length == 0 {
        return Ok(());
    }
    let memory = locate(receiver, piece, data.length)?;
    // SAFETY: the key allows it, and stays while the completion queue's lock is held. The caller
    // vouches for the data.
    unsafe {
        if opcode == Opcode::READ {
            data.scatter(0, memory)
        } else if opcode.is_write() {
            data.write_to(memory, Unconditional)
        } else if memory.start.cast::<u64>().is_aligned() {
            let old = memory.atomic(atomic(opcode, piece.operands), Unconditional);
            old.map(|old| data.start.cast::<u64>().write_unaligned(old))
        } else {
            return Err(Refusal::Invalid(Cause::Unaligned));
        }
    }
    .or(Err(UNMAPPED))?;
    look_ahead(piece, memory);
    Ok(())
}

/// Checks the key for the whole request, and finds the `bytes` of this piece.
#[inline(always)]
fn locate(receiver: &Receiver, piece: &Piece, bytes: usize) -> Result<Run, Refusal> {
    let (qp, &Piece { opcode, address, key, length, .. }) = (&receiver.qp, piece);
    let keys = qp.receive_cq.keys_for_responding();
    let place = keys.check(key, qp.scope, needed_access(opcode), address, length.into());
    Ok(place.map_err(Refusal::Access)?.run(length as usize).slice(piece.offset as usize, bytes))
}

#[inline(always)]
fn look_ahead(piece: &Piece, Run { start, length, .. }: Run) {
    let rest = (piece.length as usize).saturating_sub(piece.offset as usize + length);
    prefetch_next_packet((start.wrapping_add(length), rest), length, piece.opcode.is_write());
}

/// What an atomic request asks for.
#[inline(always)]
pub(crate) fn atomic(opcode: Opcode, [operand, swap]: [u64; 2]) -> Atomic {
    match opcode {
        Opcode::FETCH_AND_ADD => Atomic::FetchAdd(operand),
        _ => Atomic::CompareSwap { compare: operand, swap },
    }
}

/// Acts on a refused request at its target. Says whether that has put it in the error state.
#[cold]
pub(crate) fn refuse(
    receiver: &mut Receiver,
    entries: &mut Entries,
    refusal: Refusal,
    opcode: Option<Opcode>,
) -> bool {
    let qp = receiver.qp.clone();
    let holds_receive =
        matches!(opcode, Some(Opcode::WRITE_WITH_IMMEDIATE | Opcode::SEND_WITH_INVALIDATE));
    let report = match refusal {
        Refusal::NoReceive if qp.transport == Transport::Rc => {
            qp.record.receives.rnr_waits.add(1);
            return false;
        }
        Refusal::Receive(fault) => Ok(fault),
        Refusal::Invalid(Cause::Malformed) => Err(Event::QpFatal(qp.number)),
        _ if qp.transport != Transport::Rc => {
            qp.record.receives.dropped.add(1);
            return false;
        }
        Refusal::Access(cause) if holds_receive => Ok(Fault::new(Status::LOCAL_ACCESS, cause)),
        Refusal::Access(_) => Err(Event::QpAccessError(qp.number)),
        _ => Err(Event::QpRequestError(qp.number)),
    };
    // A NAK has no room for the cause, so this may be the only word of it.
    tracing::warn!(qp = %qp.number, cause = refusal.reply().cause.text(), "refused a request");
    qp.change_state(|state| state != QpState::Reset, QpState::Error);
    // An error that a receive can report gets no event.
    match report {
        Ok(fault) => receiver.end(entries, Err(fault)),
        Err(event) => {
            qp.record.story.blame(
                Culprit::Peer,
                refusal.reply(),
                Work { opcode, ..Work::default() },
            );
            qp.record.receives.refused.add(1);
            qp.events.push(event);
        }
    }
    true
}

/// RoCE has no service level on the wire. In its place mlx5 reports the IP version of a datagram,
/// and UCX counts on that.
pub(crate) fn packet_kind(address: IpAddr) -> u8 {
    if address.is_ipv4() { 2 } else { 1 }
}

pub(crate) struct Datagram<'a> {
    pub(crate) qkey: u32,
    /// The network header and the payload.
    pub(crate) data: &'a Spans,
    pub(crate) outcome: Outcome,
}

/// Delivers a datagram, or says why it is dropped.
///
/// # Safety
/// Its data must be readable.
pub(crate) unsafe fn deliver_datagram(
    receiver: &mut Receiver,
    entries: &mut Entries,
    datagram: &Datagram<'_>,
) -> Result<(), Count> {
    let qp = &receiver.qp;
    let is_ready = !matches!(qp.state(), QpState::Reset | QpState::Init | QpState::Error);
    let obstacle = match () {
        _ if qp.transport != Transport::Ud || !is_ready => Some(Count::NotReady),
        _ if qp.qkey() != datagram.qkey => Some(Count::BadQkey),
        _ => (!receiver.claim()).then_some(Count::NoReceive),
    };
    if let Some(obstacle) = obstacle {
        receiver.qp.record.receives.dropped.add(1);
        return Err(obstacle);
    }
    let (mut spans, length) = (Spans::default(), datagram.data.len());
    let filled = receiver.find(length, &mut spans).and_then(|()| {
        datagram.data.part(0, length).try_fold(0, |offset, from| {
            // SAFETY: the receive was just checked for this length, and the caller vouches for the data.
            unsafe { spans.scatter(offset, from) }.map(|()| offset + from.length)
        })
    });
    if let Err(fault) = filled {
        receiver.end(entries, Err(fault));
        receiver.qp.fail();
        return Err(Count::Refused);
    }
    receiver.end(entries, Ok(datagram.outcome));
    Ok(())
}
