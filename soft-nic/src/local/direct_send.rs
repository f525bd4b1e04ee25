//! Direct requests that use a receive. The requester checks that on its target's board, and then puts
//! the payload in a slot, in the inbox, or in place.

use super::direct::{Obstacle, store_in_target};
use super::link::Link;
use super::message::{self, CHUNK_BYTES, Chunk, Flags, INLINE_BYTES};
use crate::limits::SGES;
use crate::os::copy::{Restartable, Unconditional};
use crate::queue_pair::Qp;
use crate::shared::key_table::{LOCAL_READ, Place};
use crate::shared::stretch::Alike;
use crate::spans::{Local, Run, Spans};
use arrayvec::ArrayVec;
use ferroce_driver::{Access, Opcode, SendFlags, SendRequest, Sge};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

/// How far ahead of the next receive the board is fetched.
const RECEIVES_AHEAD: u32 = 8;

#[inline(always)]
fn enclose(one: &Range<u64>, other: &Range<u64>) -> Range<u64> {
    one.start.min(other.start)..one.end.max(other.end)
}

impl Link {
    #[inline(never)]
    pub(super) unsafe fn write_with_immediate(
        &mut self,
        qp: &Qp,
        request: &SendRequest,
        from: &Spans,
    ) -> Result<(), Obstacle> {
        if self.board.as_ref().ok_or(Obstacle::Relay)?.get(self.next_receive).is_none() {
            return self.no_receive();
        }
        self.enter(request.remote().1.0)?;
        self.reserve(0).ok_or(Obstacle::Relay)?;
        // SAFETY: passed on from the caller.
        unsafe { self.write(qp, request, from)? };
        self.publish(request, from.len(), Flags::PLACED, None);
        Ok(())
    }

    fn no_receive(&mut self) -> Result<(), Obstacle> {
        self.enter(0).and(Err(Obstacle::NoReceive))
    }

    /// Finds a slot and checks the next receives, if that has not been done. It needs no mark.
    #[inline(always)]
    pub(super) fn look_ahead(&mut self) {
        self.reserve_slot();
        if self.ahead.count == 0 {
            self.check_ahead();
        }
    }

    #[inline(never)]
    fn check_ahead(&mut self) {
        let (Some(board), keys, pd) = (&self.board, &self.peer.keys, self.scope.pd) else { return };
        let many = || {
            let alike = self.stretch.from(self.next_receive)?;
            let (start, length) =
                (alike.addresses.start, alike.addresses.end.checked_sub(alike.addresses.start)?);
            let need = LOCAL_READ | Access::LOCAL_WRITE;
            let start = keys.check(alike.key, self.scope, need, start, length).ok()?.address;
            Some(Alike { addresses: start..start.wrapping_add(length), ..alike })
        };
        let one = || {
            board.prefetch(self.next_receive.wrapping_add(RECEIVES_AHEAD));
            let (_, sge) = board.first(self.next_receive)?;
            let start = keys.check_local(pd, &sge, true).ok()?.address;
            let addresses = start..start.wrapping_add(sge.length.into());
            Some(Alike { count: 1, key: sge.lkey.0, length: sge.length, addresses })
        };
        self.ahead = many().or_else(one).unwrap_or_default();
    }

    /// A send that fits a slot and the first entry of its receive. `ALONE` says that its chain
    /// has no other.
    #[inline(always)]
    pub(super) unsafe fn send_small<const ALONE: bool>(
        &mut self,
        qp: &Qp,
        request: &SendRequest,
        from: &Run,
    ) -> Result<(), Obstacle> {
        let length = from.len();
        if length > INLINE_BYTES {
            return Err(Obstacle::Relay);
        }
        if self.ahead.count == 0 || !self.peer.keys.still_receives(self.ahead.key, self.scope.pd) {
            self.check_ahead();
        }
        if length > self.ahead.length as usize || self.ahead.count == 0 || !self.reserve_slot() {
            return Err(Obstacle::Relay);
        }
        self.enter(0)?;
        let slot = self.producer.next().slot(&self.inbox.slots);
        let packed = if ALONE { 0 } else { self.packed };
        let offset = packed as usize * length;
        // SAFETY: the slot is free. It has room: that was checked above, or before the last send
        // left it open.
        unsafe { from.gather(0, message::inline_payload(slot).add(offset), length) }
            .or(Err(Obstacle::Relay))?;
        let header = message::describe(slot, request, length, Flags::INLINE);
        // SAFETY: the caller keeps the chain in place.
        let joins = |next: &SendRequest| unsafe {
            next.opcode == Opcode::SEND
                && !next.flags.contains(SendFlags::SOLICITED)
                && matches!(next.sges(), [sge] if sge.length as usize == length)
        };
        // SAFETY: as above.
        if unsafe { request.next.as_ref() }.filter(|_| !ALONE).is_some_and(|next| {
            header == message::PLAIN && offset + 2 * length <= INLINE_BYTES && joins(next)
        }) {
            self.packed += 1;
        } else {
            self.producer.publish_in(slot, header + packed * message::ONE_MORE, None);
            self.packed = 0;
            let next = self.producer.next().slot(&self.inbox.slots);
            qp.next_store.store(ptr::from_ref(next).cast_mut().cast(), Relaxed);
        }
        self.take_receive(request);
        self.unlanded = enclose(&self.unlanded, &self.ahead.addresses);
        Ok(())
    }

    /// Publishes a slot that was left open for a send which then did not join it.
    #[inline(always)]
    pub(super) fn close_pack(&mut self) {
        if self.packed > 0 {
            let more = std::mem::take(&mut self.packed) - 1;
            self.producer.publish(
                &self.inbox.slots,
                message::PLAIN + more * message::ONE_MORE,
                None,
            );
        }
    }

    #[inline(never)]
    pub(super) unsafe fn send(
        &mut self,
        qp: &Qp,
        request: &SendRequest,
        from: &Spans,
    ) -> Result<(), Obstacle> {
        // The board is only read, so it needs no mark; `enter` then tells whether it was current.
        let board = self.board.as_ref().ok_or(Obstacle::Relay)?;
        let Some(receive) = board.get(self.next_receive) else { return self.no_receive() };
        board.prefetch(self.next_receive.wrapping_add(RECEIVES_AHEAD));
        let length = from.len();
        let (mut unlanded, mut mapped) = (self.unlanded.clone(), true);
        let note = |_, place: Place, run: usize| {
            unlanded = enclose(&unlanded, &(place.address..place.address.wrapping_add(run as u64)));
            mapped &= place.offset != 0;
        };
        let checked = self.peer.keys.check_receive(self.scope.pd, receive.sges(), length, note);
        checked.map_err(|_| Obstacle::Relay)?;

        if length <= INLINE_BYTES {
            self.enter(0)?;
            self.reserve(0).ok_or(Obstacle::Relay)?;
            let slot = self.producer.next().slot(&self.inbox.slots);
            // SAFETY: the slot is free, and has room for that much.
            unsafe { from.gather(0, message::inline_payload(slot), length) }
                .or(Err(Obstacle::Relay))?;
            self.publish(request, length, Flags::INLINE, None);
            self.unlanded = unlanded;
            return Ok(());
        }
        // SAFETY: passed on from the caller.
        unsafe {
            if !mapped && !self.peer.is_this && self.send_through_inbox(request, from)? {
                self.unlanded = unlanded;
                return Ok(());
            }
            self.send_in_place(qp, request, from)
        }
    }

    /// For memory that would take a system call, two copies of a chunk are faster than one.
    #[inline(never)]
    unsafe fn send_through_inbox(
        &mut self,
        request: &SendRequest,
        from: &Spans,
    ) -> Result<bool, Obstacle> {
        if from.len() > CHUNK_BYTES {
            return Ok(false);
        }
        self.enter(0)?;
        let length = from.len() as u32;
        let Some(position) = self.reserve(length) else { return Ok(false) };
        let to = self.inbox.data(position, length).ok_or(Obstacle::Relay)?;
        // SAFETY: that part of the data area is free.
        unsafe { from.gather(0, to, from.len()) }.or(Err(Obstacle::Relay))?;
        let slot = self.producer.next().slot(&self.inbox.slots);
        message::describe_chunk(slot, request, Chunk { position, length, offset: 0 });
        self.publish(request, from.len(), Flags::empty(), Some((position, length)));
        Ok(true)
    }

    #[inline(never)]
    unsafe fn send_in_place(
        &mut self,
        qp: &Qp,
        request: &SendRequest,
        from: &Spans,
    ) -> Result<(), Obstacle> {
        let receive = self.board.as_ref().and_then(|board| board.get(self.next_receive));
        let sges = receive.ok_or(Obstacle::Relay)?.sges().filter(|sge| sge.length != 0);
        let sges: ArrayVec<Sge, SGES> = sges.take(SGES).collect();
        let mut done = 0;
        for sge in &sges {
            // Each key is checked again, under its own mark.
            self.enter(sge.lkey.0)?;
            self.reserve(0).ok_or(Obstacle::Relay)?;
            let place = self.peer.keys.check_local(self.scope.pd, sge, true);
            let (place, run) = (place.map_err(|_| Obstacle::Relay)?, sge.length as usize);
            let run = run.min(from.len() - done);
            self.check_landed(place, run)?;
            // SAFETY: the target posted these bytes to be received into, and the mark keeps them
            // from being handed back.
            unsafe {
                let mapped = self.peer.locate(place, run);
                match mapped.and_then(|to| store_in_target!(self, by => from.copy_to(done, to, by)))
                {
                    Some(copied) => copied?,
                    None => self.copy_with_help(qp, from, done..done + run, place)?,
                }
            }
            done += run;
            if done == from.len() {
                // An offer may have taken the slot.
                self.reserve(0).ok_or(Obstacle::Relay)?;
                self.publish(request, done, Flags::PLACED, None);
                return Ok(());
            }
        }
        Err(Obstacle::Relay)
    }

    #[inline(always)]
    pub(super) fn reserve_slot(&mut self) -> bool {
        self.producer.reserve_slot(&self.inbox.slots, || self.inbox.head.replies.progress.get())
    }

    #[inline(always)]
    fn reserve(&mut self, length: u32) -> Option<u32> {
        self.producer.reserve(&self.inbox.slots, length, || self.inbox.head.replies.progress.get())
    }

    /// Publishes the reserved slot as a message that uses the next receive.
    #[inline(always)]
    fn publish(
        &mut self,
        request: &SendRequest,
        length: usize,
        how: Flags,
        data: Option<(u32, u32)>,
    ) {
        let slot = self.producer.next().slot(&self.inbox.slots);
        let header = message::describe(slot, request, length, how);
        self.producer.publish(&self.inbox.slots, header, data);
        self.take_receive(request);
    }

    #[inline(always)]
    fn take_receive(&mut self, request: &SendRequest) {
        self.next_receive = self.next_receive.wrapping_add(1);
        self.ahead.count = self.ahead.count.saturating_sub(1);
        self.add_news(request.flags.contains(SendFlags::SOLICITED));
    }
}
