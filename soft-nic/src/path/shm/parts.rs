//! Copies a direct request part by part, so that no post or poll holds its thread for long.
//!
//! Each turn of the send queue has a budget of bytes. A request that outlasts the budget stays at the
//! front of the backlog, and the next turn checks the request again and goes on at `RemoteQp::copied`.

use super::direct::{Obstacle, RemoteBytes};
use super::remote_qp::RemoteQp;
use super::stream::Advice;
use crate::core::key_user::KeyUser;
use crate::core::sgl::{IoVec, Sgl, tail_length};
use crate::core::wqe::Wqe;
use crate::path::Qp;
use crate::shm::key_table::Translation;
use crate::sys::{CopyError, Direction};
use ferroce_driver::Opcode;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;

/// A turn starts no further copy after this many bytes, and no part is longer. A part takes about a
/// millisecond where its pages are not in the cache.
const TURN_BYTES: usize = 4 << 20;
/// The length of a part while the requester waits for the peer to accept a stream.
const INVITING_PART_BYTES: usize = 128 << 10;
/// A request of up to this length is copied whole, and is not counted.
pub(super) const SHORT_BYTES: usize = 16 << 10;

/// The bytes that the send queue's present turn has copied.
#[derive(Default)]
pub(super) struct Budget {
    turn: u32,
    spent: usize,
}

impl Budget {
    #[inline(always)]
    pub(super) fn is_spent(&self, qp: &Qp) -> bool {
        self.spent >= TURN_BYTES && self.turn == qp.send_turn_number()
    }

    #[inline(always)]
    pub(super) fn spend(&mut self, qp: &Qp, bytes: usize) {
        let turn = qp.send_turn_number();
        (self.turn, self.spent) = (turn, bytes + if self.turn == turn { self.spent } else { 0 });
    }
}

impl RemoteQp {
    /// Copies between the peer's `bytes` and the request's own bytes from `first` on, as far as that is
    /// not done yet. `at` is the translation of `bytes` under the present hazard.
    #[inline(never)]
    pub(super) fn copy_in_parts(
        &mut self,
        qp: &Qp,
        (wqe, first): (Wqe<'_>, usize),
        keys: &KeyUser,
        (bytes, at): (RemoteBytes, Translation),
    ) -> Result<(), Obstacle> {
        let end = first + bytes.length as usize;
        while self.copied < end {
            if self.budget.is_spent(qp) {
                return Err(Obstacle::Budget);
            }
            let mut part = self.copied..end.min(self.copied + TURN_BYTES);
            let within = part.start - first;
            let memory = self.map(keys, bytes, at).map(|all| all.slice(within, part.len()));
            match memory.and_then(|memory| self.copy_mapped(wqe, part.start, memory)) {
                Some(true) => {}
                Some(false) => return Err(self.start_over()),
                None => part.end = self.copy_unmapped(qp, wqe, &part, at.skip(within as u64))?,
            }
            self.budget.spend(qp, part.len());
            self.copied = part.end;
        }
        Ok(())
    }

    /// Copies between `memory` and the request's bytes at `offset`, and says whether that has succeeded.
    /// Gives `None` if this thread cannot store to the peer's memory.
    #[inline(always)]
    pub(super) fn copy_mapped(
        &self,
        wqe: Wqe<'_>,
        offset: usize,
        memory: IoVec<'_>,
    ) -> Option<bool> {
        Some(match wqe.opcode {
            Opcode::READ => {
                let copied = wqe.sgl.scatter(offset, memory);
                // The peer may have reused the memory while this process was stopped. The fence keeps
                // the permit from being read before the bytes.
                fence(Acquire);
                copied.is_ok() && self.guard.slot.permit().load(Relaxed) != 0
            }
            opcode if opcode.is_send() => wqe.sgl.gather(offset, memory, self.storer()?).is_ok(),
            _ => wqe.sgl.write_to(offset, memory, self.storer()?).is_ok(),
        })
    }

    /// Copies `part`, or the start of `part`, by system call. Returns where the copy has ended.
    fn copy_unmapped(
        &mut self,
        qp: &Qp,
        wqe: Wqe<'_>,
        part: &Range<usize>,
        at: Translation,
    ) -> Result<usize, Obstacle> {
        self.peer.copy_target().ok_or(Obstacle::Bounce)?;
        let (copy, end) = match self.stream.advise() {
            Advice::Bounce => return Err(Obstacle::Bounce),
            Advice::SystemCall(copy) => (copy, part.end),
            Advice::AwaitPeer(copy, must_wake) => {
                if must_wake {
                    if part.len() > SHORT_BYTES
                        && !std::mem::replace(&mut self.is_ring_populated, true)
                    {
                        self.ring.populate();
                        self.stream.renew_invitation();
                    }
                    self.wake_progress_thread();
                }
                (copy, part.end.min(part.start + INVITING_PART_BYTES))
            }
        };
        let (sgl, part) = (wqe.sgl, part.start..end);
        match wqe.opcode {
            Opcode::READ => self.kernel_copy(qp, Direction::FromPeer, sgl, part, at)?,
            opcode if opcode.is_send() => self.copy_cooperatively(qp, sgl, part, at)?,
            _ => self.kernel_copy(qp, Direction::ToPeer, sgl, part, at)?,
        }
        copy.end();
        Ok(end)
    }

    /// Copies between `part` of the local memory and the peer's memory at `at`, by one system call. The
    /// key of `at` must have been checked under the present hazard.
    pub(super) fn kernel_copy(
        &mut self,
        qp: &Qp,
        direction: Direction,
        local: Sgl<'_>,
        part: Range<usize>,
        at: Translation,
    ) -> Result<(), Obstacle> {
        let process = self.peer.copy_target().ok_or(Obstacle::Bounce)?;
        // The kernel copies iovecs in order, so the last word of a write lands last.
        let tail =
            if direction == Direction::ToPeer { tail_length(at.address, part.len()) } else { 0 };
        let body = (part.len() - tail) as u64;
        let words = [1, at.address, body, at.address.wrapping_add(body), tail as u64];
        let (iovecs, gate) = (&self.guard.slot.iovecs, &self.peer.control().copy_gate);
        // The first word is the permit.
        for (word, value) in iovecs.as_flattened()[1..].iter().zip(words) {
            word.store(value, Relaxed);
        }
        let enter = || gate.enter(qp.nic.slot, at.region);
        match local.copy_with_process(part, (process, direction), iovecs, enter) {
            Some(Ok(())) => {
                qp.record.sends.kernel_copies.add(1);
                return Ok(());
            }
            Some(Err(CopyError::Forbidden)) => self.peer.forbid_copies(),
            Some(Err(CopyError::Incomplete)) => return Err(self.start_over()),
            None => {}
        }
        Err(Obstacle::Bounce)
    }
}
