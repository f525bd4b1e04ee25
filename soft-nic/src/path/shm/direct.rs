//! One-sided requests that the requester carries out alone. A request that is not done here has left
//! no trace that doing it again would not overwrite.

use super::message::INLINE_BYTES;
use super::parts::SHORT_BYTES;
use super::remote_qp::{NO_ADDRESSES, RemoteQp};
use crate::core::key_user::KeyUser;
use crate::core::sgl::IoVec;
use crate::core::target::RemoteAccess;
use crate::core::wqe::Wqe;
use crate::path::Qp;
use crate::shm::key_table::{Grant, Translation};
use crate::sys::copy::Restartable;
use crate::wc_error::WcError;
use ferroce_driver::{Access, Opcode};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, fence};

/// Why a request was not done directly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    /// The request needs the peer's process, or is going to fail.
    Bounce,
    NoReceive,
    /// This turn of the send queue has copied enough.
    Budget,
    /// The peer has gone, failed or been reset.
    Closed,
    /// An atomic has been carried out and its result could not be stored, so it must not be repeated.
    Failed(WcError),
}

/// Memory of the peer's that a request names.
#[derive(Clone, Copy)]
pub(super) struct RemoteBytes {
    pub(super) key: u32,
    pub(super) need: Access,
    pub(super) address: u64,
    pub(super) length: u32,
}

/// All the memory behind a remote key that has been checked for writing under the present hazard.
pub(super) struct WritableRegion<'a> {
    key: u32,
    grant: Grant,
    bytes: &'a [AtomicU8],
    by: Restartable<'a>,
}

impl WritableRegion<'_> {
    /// Gives `None` for a write that has another key, is empty, long or out of range, or was cut short.
    #[inline(always)]
    pub(super) fn write(&self, wqe: Wqe<'_>) -> Option<()> {
        let ((address, key), length) = (wqe.remote(), wqe.sgl.len());
        (key == self.key && (1..=SHORT_BYTES).contains(&length)).then_some(())?;
        let offset = self.grant.offset_of(address, length as u64).ok()? as usize;
        wqe.sgl.write_to(0, self.bytes.get(offset..offset + length)?.into(), self.by).ok()
    }
}

impl RemoteQp {
    /// The region of the write that has just been done, if the region is another process's and is
    /// mapped, and no send has yet to land in it.
    #[inline(always)]
    pub(super) fn writable_region(&self) -> Option<WritableRegion<'_>> {
        let (key, grant) = self.guard.cached(Access::REMOTE_WRITE)?;
        (!self.may_await_send(grant.start, grant.length)).then_some(())?;
        let bytes = self.arena.bytes(grant.start.offset, grant.length as usize)?;
        Some(WritableRegion { key, grant, bytes, by: self.storer()?? })
    }

    /// Whether a send whose payload is still in the ring may land in the `length` bytes at `at`.
    #[inline(always)]
    fn may_await_send(&self, at: Translation, length: u64) -> bool {
        at.address < self.undelivered.end
            && self.undelivered.start < at.address.wrapping_add(length)
    }

    /// With `SHORT`, this leaves out the ways that need a call, and so keeps the WQE in registers. The
    /// request must then be no longer than `SHORT_BYTES`.
    #[inline(always)]
    pub(super) fn direct<const SHORT: bool>(
        &mut self,
        qp: &Qp,
        wqe: Wqe<'_>,
        keys: &KeyUser,
    ) -> Result<(), Obstacle> {
        self.by_opcode::<SHORT>(qp, wqe, keys)?;
        if !SHORT {
            self.copied = 0;
        }
        Ok(())
    }

    #[inline(always)]
    fn by_opcode<const SHORT: bool>(
        &mut self,
        qp: &Qp,
        wqe: Wqe<'_>,
        keys: &KeyUser,
    ) -> Result<(), Obstacle> {
        let opcode = wqe.opcode;
        if opcode == Opcode::SEND || opcode == Opcode::SEND_WITH_IMMEDIATE {
            return self.send::<SHORT>(qp, wqe, keys);
        }
        self.close_slot(qp);
        if opcode == Opcode::WRITE {
            return self.write::<SHORT>(qp, wqe, keys);
        }
        match opcode {
            Opcode::WRITE_WITH_IMMEDIATE if SHORT => Err(Obstacle::Bounce),
            Opcode::WRITE_WITH_IMMEDIATE => self.write_with_immediate(qp, wqe, keys),
            // Only the owner can invalidate a key, and the kernel's copy does not promise one store.
            Opcode::SEND_WITH_INVALIDATE | Opcode::ATOMIC_WRITE => Err(Obstacle::Bounce),
            _ => self.fetch::<SHORT>(qp, wqe, keys),
        }
    }

    /// Whether a request would be bounced, as far as can be told while others are in flight. If so, the
    /// request can join them. If not, the request waits until it can go directly.
    pub(super) fn will_bounce(&self, wqe: Wqe<'_>) -> bool {
        let (opcode, (address, key)) = (wqe.opcode, wqe.request.remote());
        let may_copy = self.is_loopback || self.peer.copy_target().is_some();
        if opcode.is_send() {
            return self.receives.is_srq()
                || opcode == Opcode::SEND_WITH_INVALIDATE
                || (!may_copy && wqe.sgl.len() > INLINE_BYTES);
        }
        let at =
            self.peer.keys.check(key.0, self.scope, Access::empty(), (address, wqe.len().into()));
        let is_unmapped = !self.is_loopback && at.is_ok_and(|at| at.offset == 0);
        opcode == Opcode::ATOMIC_WRITE
            || (opcode == Opcode::WRITE_WITH_IMMEDIATE && self.receives.is_srq())
            || (is_unmapped && (opcode.is_atomic() || !may_copy))
    }

    #[inline(always)]
    pub(super) fn enter(&mut self, key: u32) -> Result<(), Obstacle> {
        if self.guard.enter(&self.peer, key) { Ok(()) } else { Err(Obstacle::Closed) }
    }

    /// Publishes the hazard, and checks a one-sided request against the peer's QP.
    #[inline(always)]
    fn begin(&mut self, wqe: Wqe<'_>, opcode: Opcode) -> Result<RemoteBytes, Obstacle> {
        let (address, key) = wqe.remote();
        let access = RemoteAccess { opcode, address };
        self.enter(key)?;
        let allowed = Access::from_bits_retain(self.guard.context.access.load(Relaxed));
        access.check_qp(allowed).or(Err(Obstacle::Bounce))?;
        Ok(RemoteBytes { key, need: access.need(), address, length: wqe.len() })
    }

    /// Checks the key of `bytes`, which the hazard must name.
    #[inline(always)]
    pub(super) fn translate(&mut self, bytes: RemoteBytes) -> Result<Translation, Obstacle> {
        // A key of zero leaves the hazard on the key before it.
        if bytes.key == 0 {
            return Err(Obstacle::Bounce);
        }
        let grant = self.guard.authorize(&self.peer, self.scope, bytes.need);
        let at = grant.and_then(|grant| grant.translate(bytes.address, bytes.length.into()));
        let at = at.or(Err(Obstacle::Bounce))?;
        // Bytes in which an earlier send has yet to land can only be reached behind that send.
        if self.may_await_send(at, bytes.length.into()) {
            if self.ring.head.replies.progress.get().slot != self.producer.next().slot {
                return Err(Obstacle::Bounce);
            }
            self.undelivered = NO_ADDRESSES;
        }
        if !self.is_loopback {
            self.arena.select(&self.peer.segment, at.offset);
        }
        Ok(at)
    }

    /// The peer's bytes, if loads and stores can reach them from this process.
    #[inline(always)]
    pub(super) fn map<'a>(
        &'a self,
        keys: &'a KeyUser,
        bytes: RemoteBytes,
        at: Translation,
    ) -> Option<IoVec<'a>> {
        if self.is_loopback {
            return keys
                .check(bytes.key, self.scope, bytes.need, (bytes.address, bytes.length))
                .ok();
        }
        self.arena.bytes(at.offset, bytes.length as usize).map(IoVec::from)
    }

    /// How to store into the peer's memory. Stores into another process are restartable, so that the
    /// process can cancel them. Gives `None` in a thread that has no restartable sequences.
    #[inline(always)]
    pub(super) fn storer(&self) -> Option<Option<Restartable<'_>>> {
        if self.is_loopback {
            Some(None)
        } else {
            Restartable::new(self.guard.slot.permit()).map(Some)
        }
    }

    #[inline(always)]
    pub(super) fn write<const SHORT: bool>(
        &mut self,
        qp: &Qp,
        wqe: Wqe<'_>,
        keys: &KeyUser,
    ) -> Result<(), Obstacle> {
        self.has_written = true;
        let bytes = self.begin(wqe, Opcode::WRITE)?;
        if bytes.length == 0 {
            return Ok(());
        }
        let at = self.translate(bytes)?;
        if !SHORT {
            return self.copy_in_parts(qp, (wqe, 0), keys, (bytes, at));
        }
        let to = self.map(keys, bytes, at).ok_or(Obstacle::Bounce)?;
        qp.path.shm.next_store.store(to.address() as *mut u8, Relaxed);
        self.copy_whole(wqe, to).then_some(()).ok_or_else(|| self.start_over())
    }

    #[inline(always)]
    fn copy_whole(&self, wqe: Wqe<'_>, memory: IoVec<'_>) -> bool {
        self.copy_mapped(wqe, 0, memory) == Some(true)
    }

    /// A read or an atomic.
    #[inline(always)]
    fn fetch<const SHORT: bool>(
        &mut self,
        qp: &Qp,
        wqe: Wqe<'_>,
        keys: &KeyUser,
    ) -> Result<(), Obstacle> {
        if std::mem::take(&mut self.has_written) {
            // The processor would let this request's loads pass the stores of earlier requests.
            fence(SeqCst);
        }
        let opcode = wqe.opcode;
        let bytes = self.begin(wqe, opcode)?;
        if bytes.length == 0 {
            return Ok(());
        }
        let at = self.translate(bytes)?;
        match (opcode, self.map(keys, bytes, at)) {
            (Opcode::READ, _) if !SHORT => self.copy_in_parts(qp, (wqe, 0), keys, (bytes, at)),
            (Opcode::READ, Some(from)) => {
                self.copy_whole(wqe, from).then_some(()).ok_or_else(|| self.start_over())
            }
            (_, Some(word)) => {
                let access = RemoteAccess { opcode, address: bytes.address };
                let operation =
                    access.atomic(word, wqe.request.operands()).or(Err(Obstacle::Bounce))?;
                let old = word.atomic(operation, self.storer().ok_or(Obstacle::Bounce)?);
                let old = old.map_err(|_| self.start_over())?.to_ne_bytes();
                wqe.sgl.scatter(0, IoVec::from(&old[..])).map_err(Obstacle::Failed)
            }
            (_, None) => Err(Obstacle::Bounce),
        }
    }

    /// For an access that has met an unmapped page, or that the peer has cancelled. Bouncing the request
    /// finds out which. Whatever the peer has revoked is checked anew, under a new hazard.
    #[cold]
    pub(super) fn start_over(&mut self) -> Obstacle {
        self.guard.slot.permit().store(self.peer.identity.guard, Relaxed);
        self.guard.leave(true);
        Obstacle::Bounce
    }
}
