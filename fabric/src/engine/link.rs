//! A queue pair to one endpoint of a peer, and the requests that are in flight on it.

use super::message::Conversation;
use super::staging::Slot;
use super::{Engine, OpId, Transfer};
use crate::Address;
use crate::memory::Far;
use ferroce::raw::{LocalKey, Opcode, QueuePair, SendFlags, SendRequest, Sge};
use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

pub(crate) const INLINE_BYTES: usize = 64;
pub(super) const SEND_DEPTH: usize = 128;
/// The program's calls leave the rest of a send queue to answers and to transfers.
const CALLERS_DEPTH: usize = 64;
pub(super) const RECEIVE_DEPTH: usize = 32;
/// The most completions that one link can have waiting.
pub(super) const ENTRIES: u32 = (SEND_DEPTH + RECEIVE_DEPTH) as u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkId(pub(super) u32);

pub(crate) struct Link {
    /// Until the peer fails. It goes before the memory that it receives into.
    pub(super) qp: Option<QueuePair>,
    /// In the order of the send queue. Every request is signaled.
    pub(super) flights: VecDeque<Flight>,
    /// What puts, gets and large messages have moved.
    pub(super) bytes: u64,
    /// The weight of the transfers' pieces that are in flight.
    pub(super) load: u32,
    pub(super) peer: Address,
    pub(super) lane: usize,
    pub(super) is_connected: bool,
    /// Whether the peer's end is connected too.
    pub(super) is_ready: bool,
    pub(super) is_touched: bool,
    /// The link of lane 0 to the same endpoint. Only that one uses the fields below.
    pub(super) first: LinkId,
    /// The links of lanes 0, 1 and so on, as far as they are ready.
    pub(super) stripes: Vec<LinkId>,
    pub(super) transfers: VecDeque<Transfer>,
    pub(super) talk: Conversation,
}

#[derive(Clone, Copy)]
pub(super) struct Flight {
    pub(super) op: Option<OpId>,
    pub(super) weight: u32,
    pub(super) slot: Option<Slot>,
    /// For a read into the slot: where its bytes go in the operation's sink, and how many.
    pub(super) onward: (usize, u32),
}

impl Flight {
    #[inline]
    pub(super) fn of(op: Option<OpId>, slot: Option<Slot>) -> Self {
        Self { op, weight: 0, slot, onward: (0, 0) }
    }
}

#[inline]
pub(super) fn inline(bytes: &[u8]) -> Sge {
    Sge { addr: bytes.as_ptr() as u64, length: bytes.len() as u32, lkey: LocalKey(0) }
}

impl Engine {
    /// Whether a call of the program may post on it.
    #[inline]
    pub(crate) fn has_room(&self, link: LinkId) -> bool {
        self.links[link].flights.len() < CALLERS_DEPTH
    }

    /// Its send queue must have room.
    ///
    /// # Safety
    /// What the request names must be in place, and be kept by `flight` unless it is inline.
    #[inline(always)]
    pub(super) unsafe fn post(&mut self, link: LinkId, request: &mut SendRequest, flight: Flight) {
        let Link { qp: Some(qp), flights, .. } = &mut self.links[link] else { return };
        request.wr_id = u64::from(link.0) << 1;
        // SAFETY: passed on from the caller.
        match unsafe { qp.post_send(std::slice::from_mut(request)) } {
            Ok(()) => flights.push_back(flight),
            Err(refusal) => self.break_down(refusal.error.into()),
        }
    }

    /// A put that fits a request. It is the only part of `op`.
    #[inline(always)]
    pub(crate) fn put_inline(&mut self, link: LinkId, op: OpId, bytes: &[u8], to: &Far) {
        let sges = [inline(bytes)];
        let mut request = SendRequest::new(0, Opcode::WRITE, &sges);
        request.set_remote(to.memory.addr() + to.offset as u64, to.memory.rkey());
        request.flags |= SendFlags::INLINE;
        // SAFETY: the bytes are copied during the post.
        unsafe { self.post(link, &mut request, Flight::of(Some(op), None)) };
        self.links[link].bytes += bytes.len() as u64;
    }

    /// The oldest request of the link has succeeded.
    #[inline(always)]
    pub(super) fn landed(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        let Some(Flight { op, weight, slot, onward }) = link.flights.pop_front() else { return };
        link.load -= weight;
        let first = link.first;
        if !self.links[first].transfers.is_empty() || self.links[first].talk.has_backlog() {
            self.touch(first);
        }
        if let Some(slot) = slot {
            if let (Some(op), (position, length @ 1..)) = (op, onward) {
                // SAFETY: the read into the slot has completed.
                self.operations[op].local.write(position, unsafe { slot.bytes(length as usize) });
            }
            self.staging.give_back(slot);
        }
        if let Some(op) = op {
            self.end_part(op);
        }
    }

    #[inline(always)]
    fn end_part(&mut self, op: OpId) {
        if self.operations[op].offer.is_some() && self.operations.is_last_part(op) {
            self.release_offer(op);
        }
        self.operations.end_part(op);
    }
}

impl Index<LinkId> for Vec<Link> {
    type Output = Link;

    #[inline(always)]
    fn index(&self, link: LinkId) -> &Link {
        &self[link.0 as usize]
    }
}

impl IndexMut<LinkId> for Vec<Link> {
    #[inline(always)]
    fn index_mut(&mut self, link: LinkId) -> &mut Link {
        &mut self[link.0 as usize]
    }
}
