//! Carries out one message at its target. The order of the checks is that of a responder's.

use super::message::{Flags, Message, needed_access};
use crate::completion::Entries;
use crate::fault::{Cause, Fault};
use crate::os;
use crate::queue_pair::receiver::Receiver;
use crate::spans::{Local, Run, Spans};
use ferroce_driver::{Opcode, Status};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// Why a message was not carried out. No memory was changed by it.
#[derive(Clone, Copy, Debug)]
pub(super) enum Refusal {
    NoReceive,
    /// A bad key, range or right.
    Access(Cause),
    Invalid(Cause),
    /// The receive cannot take it, and ends with this fault.
    Receive(Fault),
}

impl Refusal {
    /// What the requester is told.
    pub(super) fn reply(self) -> Fault {
        match self {
            Self::NoReceive => Fault::new(Status::RNR_RETRY_EXCEEDED, Cause::NoReceive),
            Self::Access(cause) => Fault::new(Status::REMOTE_ACCESS, cause),
            Self::Invalid(cause) => Fault::new(Status::REMOTE_INVALID_REQUEST, cause),
            Self::Receive(fault) => Fault::new(
                match fault.status() {
                    Status::LOCAL_LENGTH => Status::REMOTE_INVALID_REQUEST,
                    Status::LOCAL_ACCESS => Status::REMOTE_ACCESS,
                    _ => Status::REMOTE_OPERATION,
                },
                fault.cause,
            ),
        }
    }
}

/// A message that the requester has checked: its payload, if any, lands, and its receive ends.
#[inline]
pub(super) fn deliver(
    receiver: &mut Receiver,
    entries: &mut Entries,
    message: &Message<'_>,
) -> Result<(), Refusal> {
    if !receiver.claim() {
        return Err(Refusal::Invalid(Cause::Malformed));
    }
    if !message.flags.contains(Flags::PLACED) {
        fill(receiver, message)?;
    }
    receiver.end(entries, Ok(message.outcome()));
    Ok(())
}

#[inline]
fn fill(receiver: &Receiver, message: &Message<'_>) -> Result<(), Refusal> {
    let mut spans = Spans::default();
    receiver.find(message.length as usize, &mut spans).map_err(Refusal::Receive)?;
    if message.flags.contains(Flags::SUSPECT) {
        let mut mapped = true;
        spans.visit(0, spans.len(), |start, length| mapped &= is_mapped((start, length), true));
        if !mapped {
            return Err(Refusal::Receive(Fault::new(Status::LOCAL_PROTECTION, Cause::Unmapped)));
        }
    }
    let (offset, length) = (message.chunk.offset as usize, message.chunk.length as usize);
    // SAFETY: the chunk lies within the message, for all of which the receive was just checked.
    unsafe { spans.scatter(offset, message.data, length) };
    Ok(())
}

/// A chunk of a relayed request. The whole request is checked with each chunk.
pub(super) fn relayed(
    receiver: &mut Receiver,
    entries: &mut Entries,
    message: &Message<'_>,
) -> Result<(), Refusal> {
    let opcode = message.opcode;
    let uses_receive = opcode.is_send() || opcode == Opcode::WRITE_WITH_IMMEDIATE;
    if !opcode.is_send() && !receiver.qp.access().contains(needed_access(opcode)) {
        return Err(Refusal::Invalid(Cause::QpForbids));
    }
    if uses_receive && !receiver.claim() {
        return Err(Refusal::NoReceive);
    }
    let (qp, keys) = (&receiver.qp, &receiver.qp.nic.keys);
    if opcode == Opcode::SEND_WITH_INVALIDATE {
        keys.invalidate_for(qp, message.extra, false).map_err(Refusal::Access)?;
    }
    match opcode {
        _ if opcode.is_send() => fill(receiver, message)?,
        _ if opcode.is_write() || opcode.fetches() => one_sided(receiver, message)?,
        _ => return Err(Refusal::Invalid(Cause::UnknownOpcode)),
    }
    if uses_receive && message.is_last() {
        if opcode == Opcode::SEND_WITH_INVALIDATE {
            keys.invalidate_for(qp, message.extra, true).map_err(Refusal::Access)?;
        }
        receiver.end(entries, Ok(message.outcome()));
    }
    Ok(())
}

fn one_sided(receiver: &Receiver, message: &Message<'_>) -> Result<(), Refusal> {
    let (qp, opcode, (address, key)) = (&receiver.qp, message.opcode, message.remote());
    let (offset, length) = (message.chunk.offset as usize, message.chunk.length as usize);
    if opcode.is_atomic() && (message.length, length) != (8, 8) {
        return Err(Refusal::Invalid(Cause::Malformed));
    }
    if opcode.is_atomic() && !address.is_multiple_of(8) {
        return Err(Refusal::Invalid(Cause::Unaligned));
    }
    if length == 0 {
        return Ok(());
    }
    let keys = &qp.nic.keys.table;
    let place = keys.check(key, qp.scope, needed_access(opcode), address, message.length.into());
    let place = place.map_err(Refusal::Access)?;
    if message.flags.contains(Flags::SUSPECT) {
        let whole = (place.address as *mut u8, message.length as usize);
        if !is_mapped(whole, opcode != Opcode::READ) {
            return Err(Refusal::Access(Cause::Unmapped));
        }
    }
    let memory = (place.address as *mut u8).wrapping_add(offset);
    // SAFETY: the key allows it, and stays while the completion queue's lock is held. The chunk
    // lies within the request and within the inbox.
    unsafe {
        if opcode == Opcode::READ {
            ptr::copy_nonoverlapping(memory, message.data, length);
        } else if opcode.is_write() {
            Run { start: message.data, length }.write_to(memory);
        } else if memory.cast::<u64>().is_aligned() {
            let old = atomic(opcode, memory.cast(), message.operands());
            message.data.cast::<u64>().write_unaligned(old);
        } else {
            return Err(Refusal::Invalid(Cause::Unaligned));
        }
    }
    Ok(())
}

/// The caller's memory is not pinned, so it can be unmapped while it is registered.
#[cold]
fn is_mapped((start, length): (*mut u8, usize), write: bool) -> bool {
    NonNull::new(ptr::slice_from_raw_parts_mut(start, length))
        .is_some_and(|memory| os::populate(memory, write).is_ok())
}

/// Carries out an atomic, and returns the word's old value.
///
/// # Safety
/// `word` must be aligned and writable.
#[inline]
pub(super) unsafe fn atomic(opcode: Opcode, word: *mut u64, [operand, swap]: [u64; 2]) -> u64 {
    // SAFETY: passed on from the caller.
    let word = unsafe { AtomicU64::from_ptr(word) };
    match opcode {
        Opcode::FETCH_AND_ADD => word.fetch_add(operand, SeqCst),
        _ => word.compare_exchange(operand, swap, SeqCst, SeqCst).unwrap_or_else(|old| old),
    }
}
