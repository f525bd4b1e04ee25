//! Transfers: the RDMA reads and writes of puts, gets and rendezvous, split into segments.
//!
//! A connection has only a few segments in flight, so that a later operation does not wait behind a
//! whole large transfer. The transfers to one endpoint take turns, and each stripes its chunks over
//! the lanes. A segment is one work request: a chunk, or less if the memory is strided or staged.

use super::connection::{InFlight, SEND_DEPTH};
use super::{ConnectionId, Engine, OpId, PAYLOAD_BYTES};
use crate::memory::{Shape, StoredSide};
use ferroce::RemoteKey;
use ferroce::raw::{Opcode, SendRequest, Sge};

/// A transfer moves to its next lane after this many bytes.
pub(crate) const CHUNK_BYTES: usize = 128 << 10;
/// The most that the segments in flight on one connection may weigh. A segment weighs its length.
const MAX_LOAD: usize = 4 * CHUNK_BYTES;
/// The least that a segment weighs, which limits a connection's transfers to 32 WQEs.
const MIN_WEIGHT: usize = MAX_LOAD / 32;
/// The weight of a staged segment, which limits a connection's transfers to 8 staging slots.
const STAGED_WEIGHT: usize = MAX_LOAD / 8;
/// A call waits while this many transfers to one endpoint have segments left to post.
const MAX_QUEUED_TRANSFERS: usize = 1024;

/// Whether a transfer uses RDMA reads or RDMA writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// The remote side and the progress of one transfer. The operation has the local side, and must
/// have one outstanding event, which passes to the transfer's last segment.
pub(crate) struct Transfer {
    pub(crate) op: OpId,
    pub(crate) direction: Direction,
    pub(crate) addr: u64,
    pub(crate) rkey: RemoteKey,
    pub(crate) shape: Shape,
    pub(crate) length: usize,
    /// How many bytes have been posted.
    pub(crate) posted: usize,
    /// How many lanes the chunks are striped over.
    pub(crate) lanes: usize,
}

/// The SGE for up to `limit` contiguous bytes of an array, from `position` on. A slice has no SGE.
#[inline]
fn array_sge(local: &StoredSide, position: usize, limit: usize) -> Option<Sge> {
    let StoredSide::Array { memory, offset, shape, .. } = local else { return None };
    let ((at, run), whole) = (shape.locate(position), memory.sge());
    Some(Sge { addr: whole.addr + (offset + at) as u64, length: run.min(limit) as u32, ..whole })
}

impl Engine {
    /// How many lanes a transfer of `length` bytes can use.
    #[inline]
    pub(crate) fn lanes_for(&self, length: usize) -> usize {
        length.div_ceil(CHUNK_BYTES).clamp(1, self.lanes)
    }

    #[inline]
    pub(crate) fn can_queue_transfer(&self, conn: ConnectionId) -> bool {
        self.connections[conn].transfers.len() < MAX_QUEUED_TRANSFERS
    }

    /// Whether the transfer of `op` has segments left to post.
    pub(crate) fn is_posting(&self, conn: ConnectionId, op: OpId) -> bool {
        self.connections[conn].transfers.iter().any(|transfer| transfer.op == op)
    }

    /// Queues a transfer and starts posting. The transfer must not be empty, and its lanes must be
    /// ready.
    #[inline]
    pub(crate) fn start_transfer(&mut self, conn: ConnectionId, transfer: Transfer) {
        self.connections[conn].transfers.push_front(transfer);
        self.post_transfers(conn);
    }

    /// Posts segments until the lane of the next segment has no room.
    pub(super) fn post_transfers(&mut self, primary: ConnectionId) {
        while let Some(transfer) = self.connections[primary].transfers.front() {
            let &Transfer { op, direction, addr, rkey, shape, length, posted, lanes } = transfer;
            let readable = self.readable(primary, rkey, addr + posted as u64);
            if readable == 0 {
                continue;
            }
            let id = if lanes == 1 {
                primary
            } else {
                self.connections[primary].ready_lanes[posted / CHUNK_BYTES % lanes]
            };
            let ((offset, run), local) = (shape.locate(posted), &self.operations[op].local);
            let limit =
                run.min(readable).min(length - posted).min(CHUNK_BYTES - posted % CHUNK_BYTES);
            let direct = array_sge(local, posted, limit);
            let bytes = direct.map_or(limit.min(PAYLOAD_BYTES), |sge| sge.length as usize);
            let weight = if direct.is_some() { bytes.max(MIN_WEIGHT) } else { STAGED_WEIGHT };
            let conn = &mut self.connections[id];
            if conn.load as usize + weight > MAX_LOAD || conn.in_flight.len() == SEND_DEPTH {
                return;
            }
            let mut wr = InFlight { op: Some(op), weight: weight as u32, ..InFlight::default() };
            let sges = [match direct {
                Some(sge) => sge,
                None => {
                    let slot = match self.staging.take(&self.job.pd) {
                        Ok(slot) => *wr.slot.insert(slot),
                        Err(error) => return self.on_fatal_error(error.into()),
                    };
                    match direction {
                        // SAFETY: the slot was free.
                        Direction::Write => local.read(posted, unsafe { slot.bytes(bytes) }),
                        Direction::Read => wr.copy_out = (posted, bytes as u32),
                    }
                    slot.sge(bytes)
                }
            }];
            (conn.load, conn.bytes) = (conn.load + wr.weight, conn.bytes + bytes as u64);
            let transfers = &mut self.connections[primary].transfers;
            if posted + bytes == length {
                // The last segment inherits the operation's initial outstanding event.
                transfers.pop_front();
            } else {
                transfers[0].posted += bytes;
                transfers.rotate_left(1);
                self.operations.add_outstanding(op);
            }
            let opcode = match direction {
                Direction::Read => Opcode::READ,
                Direction::Write => Opcode::WRITE,
            };
            let mut request = SendRequest::new(0, opcode, &sges);
            // SAFETY: `wr` holds the slot, and the operation holds its array.
            unsafe { self.post(id, request.set_remote(addr + offset as u64, rkey), wr) };
        }
    }
}
