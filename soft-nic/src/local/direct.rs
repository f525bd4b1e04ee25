//! Requests that the requester carries out alone. A request that is not done here has left no
//! trace that doing it again would not overwrite. Those that use a receive are in `direct_send`.

use super::link::{Link, NOTHING};
use super::message::INLINE_BYTES;
use crate::fault::Fault;
use crate::nic::kernel_copies::KERNEL_COPY_BYTES;
use crate::os::copy::{Restartable, Unconditional};
use crate::os::{CopyError, Direction};
use crate::queue_pair::Qp;
use crate::queue_pair::execute::{atomic, needed_access};
use crate::shared::key_table::Place;
use crate::spans::{Local, Run, Spans, tail_length};
use ferroce_driver::{Access, Opcode, RemoteKey, SendRequest};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;

/// Why a request was not done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    /// It needs the target's process, or it is going to fail.
    Relay,
    NoReceive,
    /// The target has gone, failed or been reset.
    Closed,
    /// An atomic has been carried out and its result could not be stored, so it must not be repeated.
    Failed(Fault),
}

/// Another process's mapped region or window, which has been checked for writing.
pub(crate) struct Target {
    iova: u64,
    length: u64,
    start: *mut u8,
    pub(super) by: Restartable,
}

impl Target {
    #[inline(always)]
    pub(super) fn find(&self, address: u64, length: usize) -> Option<Run> {
        let within = address.wrapping_sub(self.iova);
        (self.length.checked_sub(within)? >= length as u64)
            .then_some(Run::stable(self.start.wrapping_add(within as usize), length))
    }
}

/// Evaluates `$stores`, which stores into the target's memory with the `Storer` named `$by`. Stores
/// into another process are restartable, so that the process can cancel them. The result is `None`
/// in a thread that has no restartable sequences.
macro_rules! store_in_target {
    ($link:expr, $by:ident => $stores:expr) => {
        match $link.peer.is_this {
            true => Some({
                let $by = Unconditional;
                $stores
            }),
            false => match Restartable::new($link.door.visit.permit()) {
                Some($by) => Some($stores),
                None => None,
            },
        }
        .map(|result| result.map_err(|_| $link.start_over()))
    };
}
pub(super) use store_in_target;

impl Link {
    /// # Safety
    /// `spans` must be the request's checked local side.
    #[inline(always)]
    pub(super) unsafe fn direct(
        &mut self,
        qp: &Qp,
        request: &SendRequest,
        spans: &Spans,
    ) -> Result<(), Obstacle> {
        // SAFETY: passed on from the caller.
        unsafe {
            match request.opcode {
                Opcode::WRITE => self.write(qp, request, spans),
                Opcode::SEND | Opcode::SEND_WITH_IMMEDIATE => self.send(qp, request, spans),
                Opcode::WRITE_WITH_IMMEDIATE => self.write_with_immediate(qp, request, spans),
                // The kernel's copy does not promise one store.
                Opcode::SEND_WITH_INVALIDATE | Opcode::ATOMIC_WRITE => Err(Obstacle::Relay),
                _ => {
                    // The processor would let its loads pass the stores of earlier requests.
                    fence(SeqCst);
                    self.fetch(qp, request, spans)
                }
            }
        }
    }

    /// Whether a request would be relayed, as far as can be told while others are in flight. If
    /// so, it can join them; if not, it waits until it can go directly.
    pub(super) fn will_be_relayed(&self, request: &SendRequest, length: usize) -> bool {
        let (opcode, (address, key)) = (request.opcode, request.remote());
        let may_copy = self.peer.is_this || self.peer.copy_target().is_some();
        if opcode.is_send() {
            return self.board.is_none()
                || opcode == Opcode::SEND_WITH_INVALIDATE
                || (!may_copy && length > INLINE_BYTES);
        }
        let place =
            self.peer.keys.check(key.0, self.scope, Access::empty(), address, length as u64);
        let unmapped = !self.peer.is_this && place.is_ok_and(|place| place.offset == 0);
        opcode == Opcode::ATOMIC_WRITE
            || (opcode == Opcode::WRITE_WITH_IMMEDIATE && self.board.is_none())
            || (unmapped && (opcode.is_atomic() || !may_copy))
    }

    #[inline(always)]
    pub(super) fn enter(&mut self, key: u32) -> Result<(), Obstacle> {
        if self.door.enter(&self.peer, key) { Ok(()) } else { Err(Obstacle::Closed) }
    }

    /// Marks the visit, and finds the remote side of a one-sided request unless it is empty.
    #[inline(always)]
    fn find_remote(
        &mut self,
        request: &SendRequest,
        need: Access,
        length: usize,
    ) -> Result<Option<Place>, Obstacle> {
        let (address, key) = request.remote();
        self.enter(key.0)?;
        if self.door.face.access.load(Relaxed) & need.bits() == 0 {
            return Err(Obstacle::Relay);
        }
        if length == 0 {
            return Ok(None);
        }
        let place = self.peer.keys.check(key.0, self.scope, need, address, length as u64);
        let place = place.map_err(|_| Obstacle::Relay)?;
        self.check_landed(place, length)?;
        Ok(Some(place))
    }

    /// Bytes that an earlier send has yet to land in can only be reached behind it, by relay.
    #[inline(always)]
    pub(super) fn check_landed(&mut self, place: Place, length: usize) -> Result<(), Obstacle> {
        if place.address < self.unlanded.end
            && self.unlanded.start < place.address.wrapping_add(length as u64)
        {
            if self.inbox.head.replies.progress.get().slot != self.producer.next().slot {
                return Err(Obstacle::Relay);
            }
            self.unlanded = NOTHING;
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) unsafe fn write(
        &mut self,
        qp: &Qp,
        request: &SendRequest,
        from: &impl Local,
    ) -> Result<(), Obstacle> {
        let length = from.len();
        let Some(place) = self.find_remote(request, Access::REMOTE_WRITE, length)? else {
            return Ok(());
        };
        // SAFETY: the key allows the write, and the mark keeps its memory from being reused.
        unsafe {
            if let Some(to) = self.peer.locate(place, length)
                && let Some(written) = store_in_target!(self, by => from.write_to(to, by))
            {
                qp.next_store.store(to.start, Relaxed);
                return written;
            }
            from.with_spans(|from| self.kernel_copy(qp, Direction::ToPeer, from, 0..length, place))
        }
    }

    /// For an access that met an unmapped page, or that the target has cancelled. Relaying finds out
    /// which. Whatever the target has revoked is checked anew, under a new mark.
    #[cold]
    pub(super) fn start_over(&mut self) -> Obstacle {
        self.close_pack();
        self.door.visit.permit().store(self.peer.identity.guard, Relaxed);
        self.door.leave(true);
        Obstacle::Relay
    }

    /// All that `key` reaches, if it is another process's and mapped. A write with that key must
    /// be the last thing done, and the result holds until something else is.
    #[inline(always)]
    pub(super) fn whole_target(&mut self, key: RemoteKey) -> Option<Target> {
        let (iova, length, place) =
            self.peer.keys.whole(key.0, self.scope, Access::REMOTE_WRITE)?;
        self.check_landed(place, length as usize).ok()?;
        let start = self.peer.segment.locate(place.offset, length as usize)?.as_ptr();
        let by = Restartable::new(self.door.visit.permit()).filter(|_| !self.peer.is_this)?;
        Some(Target { iova, length, start, by })
    }

    #[inline(always)]
    pub(super) unsafe fn fetch(
        &mut self,
        qp: &Qp,
        request: &SendRequest,
        into: &impl Local,
    ) -> Result<(), Obstacle> {
        let (opcode, length) = (request.opcode, into.len());
        let Some(place) = self.find_remote(request, needed_access(opcode), length)? else {
            return Ok(());
        };
        // SAFETY: the key allows the access, and the mark keeps its memory from being reused.
        unsafe {
            match (opcode, self.peer.locate(place, length)) {
                (Opcode::READ, Some(from)) => {
                    let copied = into.scatter(0, from);
                    // The target may have reused the memory while this process was stopped. The fence
                    // keeps the permit from being read before the bytes.
                    fence(Acquire);
                    let is_permitted = self.door.visit.permit().load(Relaxed) != 0;
                    copied.ok().filter(|()| is_permitted).ok_or_else(|| self.start_over())
                }
                (Opcode::READ, None) => into.with_spans(|into| {
                    self.kernel_copy(qp, Direction::FromPeer, into, 0..length, place)
                }),
                (_, Some(word)) if (word.start as u64 | request.remote().0).is_multiple_of(8) => {
                    let operation = atomic(opcode, request.operands());
                    let old = store_in_target!(self, by => word.atomic(operation, by));
                    let old = old.ok_or(Obstacle::Relay)??;
                    into.scatter(0, Run::stable((&raw const old).cast(), 8))
                        .map_err(Obstacle::Failed)
                }
                _ => Err(Obstacle::Relay),
            }
        }
    }

    /// Copies between `part` of the local side and memory of the target's own, by system call.
    ///
    /// # Safety
    /// The key of `place` must allow it, and have been checked under the present mark.
    #[inline(never)]
    pub(super) unsafe fn kernel_copy(
        &mut self,
        qp: &Qp,
        direction: Direction,
        local: &Spans,
        part: Range<usize>,
        place: Place,
    ) -> Result<(), Obstacle> {
        let process = self.peer.copy_target().ok_or(Obstacle::Relay)?;
        for offset in part.clone().step_by(KERNEL_COPY_BYTES) {
            let length = (part.end - offset).min(KERNEL_COPY_BYTES);
            let address = place.address.wrapping_add((offset - part.start) as u64);
            // The kernel copies iovecs in order, so the last word of a write lands last.
            let tail =
                if direction == Direction::ToPeer { tail_length(address, length) } else { 0 };
            let body = (length - tail) as u64;
            let words = [1, address, body, address.wrapping_add(body), tail as u64];
            let (iovecs, gate) = (&self.door.visit.iovecs, &self.peer.control().copy_gate);
            // The first word is the permit.
            for (word, value) in iovecs.as_flattened()[1..].iter().zip(words) {
                word.store(value, Relaxed);
            }
            // In this order, so that no process holds up another's pause while it waits for its own.
            // SAFETY: the request's keys have been checked.
            let guard = unsafe { local.guard(offset, length) }.ok_or(Obstacle::Relay)?;
            let pass =
                gate.enter(qp.nic.this.identity.slot, place.region).ok_or(Obstacle::Relay)?;
            // SAFETY: passed on from the caller.
            let copied = unsafe { process.copy(direction, local, offset, length, iovecs) };
            drop((pass, guard));
            match copied {
                Ok(()) => qp.record.sends.kernel_copies.add(1),
                Err(CopyError::Forbidden) => {
                    self.peer.forbid_copies();
                    return Err(Obstacle::Relay);
                }
                Err(CopyError::Incomplete) => return Err(self.start_over()),
            }
        }
        Ok(())
    }
}
