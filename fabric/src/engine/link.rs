//! A queue pair to one endpoint of a peer, and the requests that are in flight on it.

use super::flow::Flow;
use super::message::Conversation;
use super::offer::Unfilled;
use super::staging::Slot;
use super::{Engine, OpId, SENT, Transfer};
use crate::memory::Far;
use crate::{Address, Envelope, Error, Result};
use ferroce::raw::{LocalKey, Opcode, QueuePair, SendFlags, SendRequest, Sge};
use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

pub(crate) const INLINE_BYTES: usize = 64;
pub(super) const SEND_DEPTH: usize = 128;
/// The program's calls leave the rest of a send queue to answers and to transfers.
const CALLERS_DEPTH: usize = 64;
/// Calls that only post take the completions once in so many.
const REAPED_EVERY: usize = 8;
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
    /// How many have left `flights` with success.
    pub(super) landed: u32,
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
    /// The accumulate that the peer is reading. Later ones wait for it.
    pub(super) pulled: Option<OpId>,
    pub(super) unfilled: Option<Unfilled>,
    pub(super) talk: Conversation,
    pub(super) flow: Flow,
}

#[derive(Clone, Copy)]
pub(super) enum Flight {
    /// A whole operation with no record but its tally, and perhaps the slot that it is sent from.
    Lone(u32, Option<Slot>),
    Piece(Piece),
}

#[derive(Clone, Copy, Default)]
pub(super) struct Piece {
    /// What it is a part of.
    pub(super) op: Option<OpId>,
    pub(super) weight: u32,
    pub(super) slot: Option<Slot>,
    /// For a read into the slot: where its bytes go in the operation's sink, and how many.
    pub(super) onward: (usize, u32),
}

/// What the program's handle has of an operation.
#[derive(Clone, Copy)]
pub(crate) enum Ticket {
    /// It is the newest that has a record.
    Newest,
    /// It is a receive that has succeeded within its call.
    Received(Envelope),
    /// Most small puts and sends are never asked about, so they get a record only if they are.
    Lone { link: LinkId, number: u32, tally: u32 },
}

#[inline]
pub(super) fn inline(bytes: &[u8]) -> Sge {
    Sge { addr: bytes.as_ptr() as u64, length: bytes.len() as u32, lkey: LocalKey(0) }
}

fn lone_name(tally: u32) -> &'static str {
    if tally == SENT { "send" } else { "put" }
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
        let Link { qp: Some(qp), flights, peer, .. } = &mut self.links[link] else { return };
        request.wr_id = u64::from(link.0) << 1;
        // SAFETY: passed on from the caller.
        match unsafe { qp.post_send(std::slice::from_mut(request)) } {
            Ok(()) => {
                flights.push_back(flight);
                if let Flight::Lone(tally, _) = flight {
                    self.operations.count(tally, peer.rank);
                }
            }
            Err(refusal) => self.break_down(refusal.error.into()),
        }
    }

    /// For the lone flight that has just been posted, unless the engine has broken down over it.
    #[inline(always)]
    pub(super) fn ticket(&mut self, id: LinkId, tally: u32) -> Result<Ticket> {
        if let Some(error) = &self.end {
            return Err(error.clone());
        }
        let (link, in_flight) = (&self.links[id], self.links[id].flights.len());
        let number = link.landed.wrapping_add(in_flight as u32 - 1);
        let mut ticket = Ticket::Lone { link: id, number, tally };
        if !self.operations.scopes.is_empty() {
            // A scope keeps track of records.
            (self.operations.newest, ticket) = (self.redeem(ticket), Ticket::Newest);
        }
        // Now, while the request is on its way, this delays nobody.
        if in_flight.is_multiple_of(REAPED_EVERY) {
            self.step();
        }
        Ok(ticket)
    }

    /// The operation's record, which is then held.
    #[inline]
    pub(crate) fn redeem(&mut self, ticket: Ticket) -> Option<OpId> {
        match ticket {
            Ticket::Newest => self.operations.newest.take(),
            Ticket::Received(envelope) => {
                let op = self.operations.begin("", SENT, envelope.from.rank);
                self.operations[op].outcome.envelope = Some(envelope);
                self.operations.end_part(op);
                self.operations.newest.take()
            }
            Ticket::Lone { link, number, tally } => Some(self.record(link, number, tally)),
        }
    }

    #[inline(never)]
    fn record(&mut self, id: LinkId, number: u32, tally: u32) -> OpId {
        let link = &mut self.links[id];
        let (rank, place) = (link.peer.rank, number.wrapping_sub(link.landed) as i32);
        let op = self.operations.begin(lone_name(tally), tally, rank);
        self.operations.newest = None;
        match usize::try_from(place).map(|place| link.flights.get_mut(place)) {
            Err(_) => self.operations.end_part(op),
            Ok(Some(flight @ &mut Flight::Lone(_, slot))) => {
                *flight = Flight::Piece(Piece { op: Some(op), slot, ..Piece::default() });
                self.operations.uncount(tally, rank);
            }
            Ok(_) => {
                self.operations.fail(op, self.failures[rank].clone().expect("it is disconnected"))
            }
        }
        op
    }

    /// A put that fits a request. The link must have room.
    #[inline(always)]
    pub(crate) fn put_inline(&mut self, link: LinkId, bytes: &[u8], to: &Far) -> Result<Ticket> {
        let sges = [inline(bytes)];
        let mut request = SendRequest::new(0, Opcode::WRITE, &sges);
        request.set_remote(to.memory.addr() + to.offset as u64, to.memory.rkey());
        request.flags |= SendFlags::INLINE;
        // SAFETY: the bytes are copied during the post.
        unsafe { self.post(link, &mut request, Flight::Lone(to.window, None)) };
        self.links[link].bytes += bytes.len() as u64;
        self.ticket(link, to.window)
    }

    /// The oldest request of the link has succeeded.
    #[inline(always)]
    pub(super) fn landed(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        let (first, is_crowded) = (link.first, link.flights.len() == SEND_DEPTH);
        match link.flights.front() {
            None => return,
            Some(&Flight::Lone(tally, slot)) => {
                self.operations.uncount(tally, link.peer.rank);
                slot.into_iter().for_each(|slot| self.staging.give_back(slot));
            }
            Some(&Flight::Piece(piece)) => self.piece_landed(id, piece),
        }
        let link = &mut self.links[id];
        link.flights.pop_front();
        link.landed = link.landed.wrapping_add(1);
        if is_crowded {
            self.touch(first);
        }
    }

    #[inline(never)]
    fn piece_landed(&mut self, id: LinkId, Piece { op, weight, slot, onward }: Piece) {
        self.links[id].load -= weight;
        if weight > 0 && !self.links[self.links[id].first].transfers.is_empty() {
            self.touch(self.links[id].first);
        }
        if let Some(slot) = slot {
            if let (Some(op), (position, length @ 1..)) = (op, onward) {
                // SAFETY: the read into the slot has completed.
                self.operations[op].deliver(position, unsafe { slot.bytes(length as usize) });
            }
            self.staging.give_back(slot);
        }
        if let Some(op) = op {
            self.end_part(op);
        }
    }

    /// Forgets the requests of a link whose queue pair is gone.
    pub(super) fn ground(&mut self, id: LinkId, error: &Error) {
        while let Some(flight) = self.links[id].flights.pop_front() {
            let (Flight::Lone(_, slot) | Flight::Piece(Piece { slot, .. })) = flight;
            slot.into_iter().for_each(|slot| self.staging.give_back(slot));
            if let Flight::Lone(tally, _) = flight {
                self.operations.uncount(tally, self.links[id].peer.rank);
                self.operations
                    .tally(tally)
                    .failure
                    .get_or_insert_with(|| error.clone().during(lone_name(tally)));
            }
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
