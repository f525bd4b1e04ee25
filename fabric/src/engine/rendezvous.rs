//! The rendezvous protocol, for data that does not fit a message. The sender sends an RTS (ready to
//! send) with the data's address. The receiver fetches the data with RDMA reads, and answers `Fin`.
//!
//! Shortcut `FABRIC_PIPELINED_COPY`: a sender that must fill a bounce buffer sends the RTS after
//! the first fragment, and `FragmentReady` after each further fragment. Both ends then copy at the
//! same time. Without the shortcut, a ping-pong of 128 KiB slices takes 22% longer, and an accumulate
//! of a 1 MiB slice 38% longer.

use super::connection::Connection;
use super::{ConnectionId, Direction, Engine, Header, Kind, OpId, Transfer};
use crate::memory::{Shape, Side, SideRef, StoredSide};
use ferroce::{RemoteKey, RemoteSlice, Shortcuts};
use std::ops::Range;
use std::slice;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A smaller fragment would save less time than its `FragmentReady` message costs.
const MIN_FRAGMENT_BYTES: usize = 32 << 10;

/// The payload of an `Rts` or an `AccumulateRts` message.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Rts {
    addr: u64,
    length: u64,
    rkey: u32,
    /// The sender's operation, which the `Fin` names.
    op: u32,
    /// How many lanes the sender has connected for the reads.
    lanes: u32,
    /// How many bytes may be read already, or [`ALL_READY`].
    ready_bytes: u32,
}

const ALL_READY: u32 = u32::MAX;

/// The peer's newest RTS, while the peer is still filling the bounce buffer. The peer sends no
/// other RTS until the last fragment is ready.
pub(super) struct PartialRts {
    rkey: RemoteKey,
    /// The address up to which the bounce buffer may be read.
    end: u64,
    /// The transfer, if it has reached `end` and waits for the next fragment.
    stalled: Option<Transfer>,
}

impl PartialRts {
    pub(super) fn take_stalled(&mut self, op: OpId) -> Option<Transfer> {
        self.stalled.take_if(|transfer| transfer.op == op)
    }
}

impl Connection {
    /// How many bytes of the data of `rts` may be read already.
    pub(super) fn ready_bytes(&self, rts: Rts) -> usize {
        let partial = self.partial_rts.as_ref().filter(|partial| partial.rkey.0 == rts.rkey);
        partial.map_or(rts.len(), |partial| (partial.end - rts.addr) as usize)
    }
}

impl Rts {
    pub(super) fn len(&self) -> usize {
        self.length as usize
    }

    pub(super) fn remote(&self) -> RemoteSlice {
        RemoteSlice::new(self.addr, self.len(), RemoteKey(self.rkey))
    }
}

impl Engine {
    /// Sends an RTS for the operation's local side, which must be a contiguous array. The operation
    /// ends with the peer's `Fin`. The connection must have a message credit and `lanes` ready
    /// lanes.
    pub(crate) fn send_rts(&mut self, conn: ConnectionId, header: Header, op: OpId, lanes: usize) {
        self.send_partial_rts(conn, header, op, lanes, ALL_READY);
    }

    /// Copies `from` into the operation's bounce buffer, and announces the data as
    /// [`Self::send_rts`] does.
    pub(crate) fn copy_and_send_rts(
        &mut self,
        conn: ConnectionId,
        header: Header,
        op: OpId,
        lanes: usize,
        from: &SideRef<'_>,
    ) {
        let StoredSide::Array { memory, .. } = &self.operations[op].local else {
            unreachable!("a bounce buffer is an array")
        };
        // Each fragment needs a message credit. This function takes no step, so no other message
        // can use the credits that are counted here.
        let (addr, length) = (memory.remote().addr(), from.len());
        let is_pipelined = self.job.shortcuts.contains(Shortcuts::FABRIC_PIPELINED_COPY);
        let limit = if is_pipelined { self.credits(conn).div_ceil(2) } else { 1 };
        let size = length.div_ceil(limit).next_multiple_of(MIN_FRAGMENT_BYTES);
        for start in (0..length).step_by(size) {
            let end = length.min(start + size);
            self.fill_bounce_buffer(conn, op, from, start..end);
            if start == 0 {
                let ready_bytes =
                    if end == length { ALL_READY } else { end.min(ALL_READY as usize - 1) as u32 };
                self.send_partial_rts(conn, header, op, lanes, ready_bytes);
            } else {
                let header = Header::new(Kind::FragmentReady, 0, addr + end as u64);
                self.send_one_way(conn, header.code((end == length).into()), &[]);
            }
        }
    }

    /// Copies a range of `from` into the operation's bounce buffer. The peer must not have been
    /// told that this range is ready.
    pub(crate) fn fill_bounce_buffer(
        &mut self,
        conn: ConnectionId,
        op: OpId,
        from: &SideRef<'_>,
        range: Range<usize>,
    ) {
        let StoredSide::Array { memory, .. } = &self.operations[op].local else {
            unreachable!("a bounce buffer is an array")
        };
        assert!(range.end <= memory.len());
        // SAFETY: the range is within the bounce buffer, and the peer has not been told to read it.
        let into =
            unsafe { slice::from_raw_parts_mut(memory.as_ptr().add(range.start), range.len()) };
        match from {
            Side::Slice(bytes) => {
                let bypass = &mut self.connections[conn].bypass;
                bypass.copy(into.len(), |stores| stores.copy_slice(&bytes[range], into));
            }
            _ => from.read(range.start, into),
        }
    }

    fn send_partial_rts(
        &mut self,
        conn: ConnectionId,
        header: Header,
        op: OpId,
        lanes: usize,
        ready_bytes: u32,
    ) {
        let StoredSide::Array { memory, offset, length, .. } = &self.operations[op].local else {
            unreachable!("a slice is copied to an array first")
        };
        let (remote, length) = (memory.remote(), *length as u64);
        let addr = remote.addr() + *offset as u64;
        let rts =
            Rts { addr, length, rkey: remote.rkey().0, op: op.0, lanes: lanes as u32, ready_bytes };
        if header.kind == Kind::AccumulateRts {
            self.connections[conn].rendezvous_accumulate = Some(op);
        }
        self.send_one_way(conn, header, rts.as_bytes());
    }

    /// Whether an atomic can be sent now without overtaking an earlier accumulate.
    #[inline]
    pub(crate) fn can_send_atomic(&self, conn: ConnectionId) -> bool {
        self.has_credit(conn) && self.connections[conn].rendezvous_accumulate.is_none()
    }

    /// Records how much of a new RTS's data is ready, whether or not the message has a receive.
    pub(super) fn track_fragments(
        &mut self,
        conn: ConnectionId,
        Rts { addr, rkey, ready_bytes, .. }: Rts,
    ) {
        let (rkey, end) = (RemoteKey(rkey), addr + u64::from(ready_bytes));
        self.connections[conn].partial_rts =
            (ready_bytes != ALL_READY).then_some(PartialRts { rkey, end, stalled: None });
    }

    pub(super) fn on_fragment_ready(&mut self, conn: ConnectionId, header: Header) {
        let Some(partial_rts) = &mut self.connections[conn].partial_rts else {
            return self.on_protocol_error(conn);
        };
        let stalled = partial_rts.stalled.take();
        partial_rts.end = header.word;
        if header.code != 0 {
            self.connections[conn].partial_rts = None;
        }
        if let Some(transfer) = stalled {
            self.connections[conn].transfers.push_front(transfer);
            self.schedule(conn);
        }
    }

    /// How many bytes the connection's next transfer may read from `addr` on. If none, the transfer
    /// leaves the queue until its next fragment is ready, so that a slow copy delays no other
    /// transfer.
    #[inline]
    pub(super) fn readable(&mut self, conn: ConnectionId, rkey: RemoteKey, addr: u64) -> usize {
        let conn = &mut self.connections[conn];
        let Some(partial_rts) =
            conn.partial_rts.as_mut().filter(|partial_rts| partial_rts.rkey == rkey)
        else {
            return usize::MAX;
        };
        if addr >= partial_rts.end {
            partial_rts.stalled = conn.transfers.pop_front();
        }
        partial_rts.end.saturating_sub(addr) as usize
    }

    /// Starts reading the data of `rts` for `op`, which must have one outstanding event.
    pub(super) fn start_rendezvous_read(&mut self, op: OpId, conn: ConnectionId, rts: Rts) {
        self.accept_rts(op, conn, rts);
        if !self.start_mapped_read(op, conn, rts) {
            self.read_rest(op, conn, rts, 0);
        }
    }

    /// Has the end of `op` answer `rts`.
    pub(super) fn accept_rts(&mut self, op: OpId, conn: ConnectionId, rts: Rts) {
        self.mark_lanes_ready(conn, rts.lanes as usize);
        self.operations[op].fin_to = Some((conn, rts));
    }

    /// Starts reading the data of an accepted RTS from byte `posted` on.
    pub(super) fn read_rest(&mut self, op: OpId, conn: ConnectionId, rts: Rts, posted: usize) {
        let (addr, length) = (rts.addr, rts.len());
        let (rkey, lanes) =
            (RemoteKey(rts.rkey), self.ready_lane_count(conn).min(rts.lanes as usize));
        let (direction, shape) = (Direction::Read, Shape::CONTIGUOUS);
        self.start_transfer(
            conn,
            Transfer { op, direction, addr, rkey, shape, length, posted, lanes },
        );
    }

    /// Tells the sender that the data of its RTS has been read.
    #[inline(never)]
    pub(super) fn send_fin(&mut self, op: OpId) {
        if let Some((conn, rts)) = self.operations[op].fin_to.take() {
            self.queue_one_way(conn, Header::new(Kind::Fin, rts.op, 0));
        }
    }

    /// Tells the sender that the data of its RTS will never be read.
    pub(super) fn discard_rts(&mut self, conn: ConnectionId, rts: Rts) {
        self.queue_one_way(conn, Header::new(Kind::Fin, rts.op, 0).code(1));
    }
}
