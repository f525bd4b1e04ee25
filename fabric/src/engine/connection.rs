//! A connection: an RC queue pair to one endpoint of a peer, and its work requests in flight.
//!
//! Two endpoints have one connection for each lane in use. The *primary* connection, of lane 0,
//! also carries their messages.
//!
//! Shortcut `FABRIC_EARLY_POLL`: a call that has posted a small put or message polls the CQ now and
//! then, when the poll delays no peer. Otherwise a later call must reap a whole queue of CQEs
//! before it can post. Without the shortcut, the latency of an 8-byte put rises by 18% where it is
//! 100 ns, and by 3% where it is 300 ns.

use super::flow::Flow;
use super::mapped_ring::Rings;
use super::message::MessageState;
use super::rendezvous::PartialRts;
use super::staging::Slot;
use super::{Engine, OpId, Transfer};
use crate::Address;
use crate::memory::RemoteRange;
use ferroce::raw::{LocalKey, Opcode, QueuePair, SendFlags, SendRequest, Sge};
use ferroce::{Access, CacheBypass, MappedMemory, RemoteSlice, Shortcuts};
use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

/// The most bytes that a WQE carries inline.
pub(crate) const INLINE_BYTES: usize = 64;
pub(super) const SEND_DEPTH: usize = 128;
/// The program's calls fill a send queue only this far, which leaves room for answers and
/// transfers.
const PROGRAM_SEND_DEPTH: usize = 64;
const EARLY_POLL_INTERVAL: usize = 8;
pub(super) const RECEIVE_DEPTH: usize = 32;
/// The most CQEs that one connection can have in the CQ.
pub(super) const CQES_PER_CONNECTION: u32 = (SEND_DEPTH + RECEIVE_DEPTH) as u32;

/// An index into the engine's connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ConnectionId(pub(super) u32);

pub(crate) struct Connection {
    /// `None` once the peer has failed. The field comes first, so that the queue pair is destroyed
    /// before its receive slots are freed.
    pub(super) qp: Option<QueuePair>,
    /// One entry for each WQE in the send queue, oldest first. Every WQE is signaled.
    pub(super) in_flight: VecDeque<InFlight>,
    /// The bytes that puts, gets and rendezvous reads have moved.
    pub(super) bytes: u64,
    /// The total weight of the transfer segments in flight.
    pub(super) load: u32,
    pub(super) peer: Address,
    pub(super) lane: usize,
    /// Whether this end's queue pair has been connected to the peer's.
    pub(super) is_connected: bool,
    /// Whether the peer's end is connected too.
    pub(super) is_ready: bool,
    /// Whether the connection is in the engine's `scheduled` list.
    pub(super) is_scheduled: bool,
    /// The primary connection to the same endpoint. The fields below are used only in a primary.
    pub(super) primary: ConnectionId,
    /// The connections of lanes 0, 1 and so on, up to the first that is not ready.
    pub(super) ready_lanes: Vec<ConnectionId>,
    /// The transfers that have segments left to post, in the order of their turns.
    pub(super) transfers: VecDeque<Transfer>,
    /// The accumulate whose operands the peer is reading. Later atomics wait, to stay in order.
    pub(super) rendezvous_accumulate: Option<OpId>,
    pub(super) partial_rts: Option<PartialRts>,
    /// For the bounce buffers that the peer reads.
    pub(super) bypass: CacheBypass,
    pub(super) messages: MessageState,
    pub(super) flow: Flow,
    pub(super) rings: Rings,
}

/// What the engine must do when a posted work request completes.
#[derive(Clone, Copy, Default)]
pub(super) struct InFlight {
    /// The operation that waits for the CQE.
    pub(super) op: Option<OpId>,
    /// The work request's share of the connection's `load`.
    pub(super) weight: u32,
    /// The staging slot that the work request uses.
    pub(super) slot: Option<Slot>,
    /// For a read into the slot: the position in the operation's sink, and the length.
    pub(super) copy_out: (usize, u32),
}

impl Engine {
    /// Whether the send queue has room for a call of the program.
    #[inline]
    pub(crate) fn has_room(&self, conn: ConnectionId) -> bool {
        self.connections[conn].in_flight.len() < PROGRAM_SEND_DEPTH
    }

    /// Maps memory of the connection's peer, if the peer is on this host and the device allows that.
    pub(crate) fn map(
        &self,
        conn: ConnectionId,
        remote: RemoteSlice,
        access: Access,
    ) -> Option<MappedMemory> {
        self.connections[conn].qp.as_ref().filter(|_| self.job.maps_windows())?.map(remote, access)
    }

    /// Posts one work request. The send queue must have room. A refused post shuts the engine down.
    ///
    /// # Safety
    /// The request's SGL must be valid during the call. Unless the request is inline, its memory
    /// must be the slot of `wr`, or the array of the operation of `wr`.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        conn: ConnectionId,
        request: &mut SendRequest,
        wr: InFlight,
    ) {
        let Connection { qp: Some(qp), in_flight, .. } = &mut self.connections[conn] else {
            return;
        };
        request.wr_id = u64::from(conn.0) << 1;
        // SAFETY: the caller keeps the memory valid until `wr` is removed from `in_flight`.
        match unsafe { qp.post_send(std::slice::from_mut(request)) } {
            Ok(()) => in_flight.push_back(wr),
            Err(refusal) => self.on_fatal_error(refusal.error.into()),
        }
    }

    /// Posts all of the put `op` as one inline RDMA write. The send queue must have room.
    #[inline(always)]
    pub(crate) fn put_inline(
        &mut self,
        conn: ConnectionId,
        bytes: &[u8],
        to: &RemoteRange,
        op: OpId,
    ) {
        let sges =
            [Sge { addr: bytes.as_ptr() as u64, length: bytes.len() as u32, lkey: LocalKey(0) }];
        let mut request = SendRequest::new(0, Opcode::WRITE, &sges);
        request.set_remote(to.memory.addr() + to.offset as u64, to.memory.rkey());
        request.flags |= SendFlags::INLINE;
        // SAFETY: the bytes are copied during the post.
        unsafe { self.post(conn, &mut request, InFlight { op: Some(op), ..InFlight::default() }) };
        self.connections[conn].bytes += bytes.len() as u64;
    }

    /// Reaps CQEs after every few small posts, while the newest work request is on its way.
    #[inline(always)]
    pub(crate) fn poll_early(&mut self, conn: ConnectionId) {
        if self.connections[conn].in_flight.len().is_multiple_of(EARLY_POLL_INTERVAL)
            && self.job.shortcuts.contains(Shortcuts::FABRIC_EARLY_POLL)
        {
            self.step();
        }
    }

    /// Handles the successful CQE of the connection's oldest work request.
    #[inline(always)]
    pub(super) fn on_send_completion(&mut self, id: ConnectionId) {
        let conn = &mut self.connections[id];
        let (primary, was_full) = (conn.primary, conn.in_flight.len() == SEND_DEPTH);
        let Some(InFlight { op, weight, slot, copy_out }) = conn.in_flight.pop_front() else {
            return;
        };
        self.connections[id].load -= weight;
        if was_full || (weight > 0 && !self.connections[primary].transfers.is_empty()) {
            self.schedule(primary);
        }
        if let Some(slot) = slot {
            if let (Some(op), (position, length @ 1..)) = (op, copy_out) {
                // SAFETY: the read into the slot has completed.
                self.operations[op].deliver(position, unsafe { slot.bytes(length as usize) });
            }
            self.staging.give_back(slot);
        }
        if let Some(op) = op {
            self.complete_one(op);
        }
    }

    /// Frees the staging slots of a connection whose queue pair has been destroyed.
    pub(super) fn abort_all(&mut self, id: ConnectionId) {
        let slots = self.connections[id].in_flight.drain(..).filter_map(|wr| wr.slot);
        slots.for_each(|slot| self.staging.give_back(slot));
    }

    /// Counts one CQE for `op`. After the last read of a rendezvous, also sends the `Fin`.
    #[inline(always)]
    pub(super) fn complete_one(&mut self, op: OpId) {
        if self.operations[op].fin_to.is_some() && self.operations.has_one_outstanding(op) {
            self.send_fin(op);
        }
        self.operations.complete_one(op);
    }
}

impl Index<ConnectionId> for Vec<Connection> {
    type Output = Connection;

    #[inline(always)]
    fn index(&self, conn: ConnectionId) -> &Connection {
        &self[conn.0 as usize]
    }
}

impl IndexMut<ConnectionId> for Vec<Connection> {
    #[inline(always)]
    fn index_mut(&mut self, conn: ConnectionId) -> &mut Connection {
        &mut self[conn.0 as usize]
    }
}
