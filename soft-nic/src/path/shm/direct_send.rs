//! Direct requests that take a receive. The requester checks the receive in the peer's shared receive
//! queue. It then puts the payload in a slot, in the ring's data area, or straight into the receive.
//!
//! Shortcut `SLOT_PACKING`: moving a cache line to another core costs more than all else about a small
//! send. So small sends of one length that are posted together share a slot.
//! The rate of 8 B sends gains 16%.
//!
//! Shortcut `BUFFERED_SEND`: a send of up to 32 KiB into the program's own memory is copied twice
//! through the ring, instead of once by system call. A stream of 4 KiB sends is 8 times as fast.

use super::direct::{Obstacle, RemoteBytes};
use super::message::{self, Chunk, Flags, INLINE_BYTES};
use super::pacing;
use super::remote_qp::RemoteQp;
use super::shared_rq::{Landing, PeerReceives, enclose};
use crate::core::key_user::{KeyUser, for_each_filled_sge};
use crate::core::wqe::Wqe;
use crate::limits::SGES;
use crate::path::Qp;
use crate::shm::key_table::LOCAL_SINK;
use crate::sys::copy::Unconditional;
use arrayvec::ArrayVec;
use ferroce_driver::{Sge, Shortcuts};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

/// The longest send that is buffered.
const BUFFERED_BYTES: u32 = 32 << 10;

/// The next slot, while it holds sends and is not published yet.
#[derive(Default)]
pub(super) struct OpenSlot {
    /// The slot's header, which counts the sends; or zero if no slot is open.
    header: u32,
    /// The length of each send, and of all together.
    length: u32,
    used: u32,
    /// Whether the last send found its receive in a run.
    has_checked_run: bool,
}

impl RemoteQp {
    #[inline(never)]
    pub(super) fn write_with_immediate(
        &mut self,
        qp: &Qp,
        wqe: Wqe<'_>,
        keys: &KeyUser,
    ) -> Result<(), Obstacle> {
        if self.receives.next().is_none() {
            return Err(self.no_receive());
        }
        self.enter(wqe.request.remote().1.0)?;
        self.reserve_slot().then_some(()).ok_or(Obstacle::Bounce)?;
        self.write::<false>(qp, wqe, keys)?;
        self.publish(wqe, Flags::PLACED, None);
        Ok(())
    }

    #[cold]
    fn no_receive(&mut self) -> Obstacle {
        if self.receives.is_srq() {
            return Obstacle::Bounce;
        }
        self.enter(0).err().unwrap_or(Obstacle::NoReceive)
    }

    #[inline(never)]
    fn check_next_receive(&mut self, length: u32) -> Result<Landing, Obstacle> {
        let Some(wqe) = self.receives.next() else { return Err(self.no_receive()) };
        PeerReceives::check(&self.peer, self.scope, wqe, length).ok_or(Obstacle::Bounce)
    }

    #[inline(always)]
    pub(super) fn send<const SHORT: bool>(
        &mut self,
        qp: &Qp,
        wqe: Wqe<'_>,
        keys: &KeyUser,
    ) -> Result<(), Obstacle> {
        let sent = match wqe.sgl.len() {
            ..=INLINE_BYTES => self.send_inline(qp, wqe),
            _ if SHORT => Err(Obstacle::Bounce),
            _ => self.send_large(qp, wqe, keys),
        };
        sent.inspect_err(|_| self.close_slot(qp))
    }

    #[inline(always)]
    fn send_inline(&mut self, qp: &Qp, wqe: Wqe<'_>) -> Result<(), Obstacle> {
        let (length, header) = (wqe.len(), message::header(wqe, Flags::INLINE));
        // A slot stays open only for plain sends, and only while it has room for another.
        let is_open = self.open_slot.header != 0;
        let joins = is_open && header == message::PLAIN && length == self.open_slot.length;
        // The check of a run in this post holds for the rest of the run.
        if !(joins && self.open_slot.has_checked_run && self.receives.is_in_run()) {
            if self.receives.is_short_of_receives() && self.is_paced() {
                pacing::wait_one_interval();
            }
            let run = self.receives.check_run(&self.peer, self.scope, length);
            self.open_slot.has_checked_run = run.is_some();
            let addresses = match run {
                Some(addresses) => addresses,
                None => self.check_next_receive(length)?.addresses,
            };
            self.undelivered = enclose(&self.undelivered, &addresses);
        }
        let (header, offset) = match joins {
            true => (self.open_slot.header + message::ONE_MORE, self.open_slot.used),
            false => {
                self.close_slot(qp);
                self.enter(0)?;
                self.reserve_slot().then_some(()).ok_or(Obstacle::Bounce)?;
                message::describe(self.slot(), wqe);
                self.note_message(wqe.is_solicited());
                (header, 0)
            }
        };
        let to = message::inline_payload(self.slot()).slice(offset as usize, length as usize);
        wqe.sgl.gather(0, to, Unconditional).or(Err(Obstacle::Bounce))?;
        (self.open_slot.header, self.open_slot.length, self.open_slot.used) =
            (header, length, offset + length);
        let has_room = length > 0 && offset + 2 * length <= INLINE_BYTES as u32;
        let may_be_joined = !wqe.request.next.is_null() && has_room && message::is_plain(header);
        if !(may_be_joined && self.shortcuts.contains(Shortcuts::SLOT_PACKING)) {
            self.close_slot(qp);
        }
        self.receives.advance();
        Ok(())
    }

    /// Publishes the open slot, if there is one. That must come before any other use of the peer.
    #[inline(always)]
    pub(super) fn close_slot(&mut self, qp: &Qp) {
        if self.open_slot.header != 0 {
            self.producer.publish(
                &self.ring.slots,
                std::mem::take(&mut self.open_slot.header),
                None,
            );
            qp.path.shm.next_store.store(ptr::from_ref(self.slot()).cast_mut().cast(), Relaxed);
            if self.is_paced() {
                self.prefetch_slots();
            }
        }
    }

    #[inline(never)]
    fn send_large(&mut self, qp: &Qp, wqe: Wqe<'_>, keys: &KeyUser) -> Result<(), Obstacle> {
        self.close_slot(qp);
        let Landing { addresses, is_mapped } = self.check_next_receive(wqe.len())?;
        let needs_system_call = !is_mapped && !self.is_loopback;
        let may_buffer =
            wqe.len() <= BUFFERED_BYTES && self.shortcuts.contains(Shortcuts::BUFFERED_SEND);
        if needs_system_call && may_buffer && self.copied == 0 && self.send_buffered(wqe)? {
            self.undelivered = enclose(&self.undelivered, &addresses);
            return Ok(());
        }
        self.send_in_place(qp, wqe, keys)
    }

    /// Says whether the ring had room.
    fn send_buffered(&mut self, wqe: Wqe<'_>) -> Result<bool, Obstacle> {
        self.enter(0)?;
        let (length, consumed) = (wqe.len(), || self.ring.head.replies.progress.get());
        let Some(position) = self.producer.reserve(&self.ring.slots, length, consumed) else {
            return Ok(false);
        };
        let to = self.ring.data(position, length).ok_or(Obstacle::Bounce)?;
        let gather = |stores| wqe.sgl.gather(0, to.into(), stores);
        self.bypass.copy(to.len(), gather).or(Err(Obstacle::Bounce))?;
        message::describe_chunk(self.slot(), wqe, Chunk { position, length, offset: 0 });
        self.publish(wqe, Flags::empty(), Some((position, length)));
        Ok(true)
    }

    fn send_in_place(&mut self, qp: &Qp, wqe: Wqe<'_>, keys: &KeyUser) -> Result<(), Obstacle> {
        let (receive, mut sges) = (self.receives.next(), ArrayVec::<(Sge, u32), SGES>::new());
        for_each_filled_sge(receive.ok_or(Obstacle::Bounce)?, wqe.len(), |sge, length| {
            sges.push((sge, length));
            Ok(())
        })
        .or(Err(Obstacle::Bounce))?;
        let mut done = 0;
        self.has_written = true;
        for (sge, length) in sges {
            // Each key is checked again, under its own hazard.
            let bytes =
                RemoteBytes { key: sge.lkey.0, need: LOCAL_SINK, address: sge.addr, length };
            self.enter(bytes.key)?;
            self.reserve_slot().then_some(()).ok_or(Obstacle::Bounce)?;
            let at = self.translate(bytes)?;
            self.copy_in_parts(qp, (wqe, done), keys, (bytes, at))?;
            done += length as usize;
        }
        // An offer of a cooperative copy may have taken the slot.
        self.reserve_slot().then_some(()).ok_or(Obstacle::Bounce)?;
        self.publish(wqe, Flags::PLACED, None);
        Ok(())
    }

    /// Publishes the reserved slot as a message that takes the next receive.
    #[inline(always)]
    fn publish(&mut self, wqe: Wqe<'_>, flags: Flags, data: Option<(u32, u32)>) {
        message::describe(self.slot(), wqe);
        self.producer.publish(&self.ring.slots, message::header(wqe, flags), data);
        self.receives.advance();
        self.note_message(wqe.is_solicited());
    }
}
