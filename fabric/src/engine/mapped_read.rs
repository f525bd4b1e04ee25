//! Part of the shortcut `FABRIC_MAPPED_WINDOWS`: a large message from a rank on this host is copied
//! from the sender's mapped memory straight into the receiver's slice. Otherwise it is read into staging
//! slots, 8 KiB at a time, and copied again. Without the shortcut, a 1 MiB gather or scatter of two ranks
//! takes twice as long.
//!
//! A slice is lent only during its call, so an engine has at most one such read.

use super::rendezvous::Rts;
use super::{CHUNK_BYTES, ConnectionId, Engine, OpId};
use crate::memory::Side;
use ferroce::{Access, MappedMemory};

/// A reduction copies this much at a time before it combines, so that the copy stays in the L1 cache.
const COMBINED_BYTES: usize = 8192;

pub(super) struct MappedRead {
    pub(super) op: OpId,
    conn: ConnectionId,
    rts: Rts,
    source: MappedMemory,
    copied: usize,
}

impl Engine {
    /// Starts copying the data of an accepted RTS, and returns whether that is possible. If the program
    /// has set the budget of lanes, the data is striped instead.
    pub(super) fn start_mapped_read(&mut self, op: OpId, conn: ConnectionId, rts: Rts) -> bool {
        if !self.operations[op].local.is_slice() || self.job.has_chosen_lanes {
            return false;
        }
        let source = self.map(conn, rts.remote(), Access::REMOTE_READ);
        self.mapped_read = source.map(|source| MappedRead { op, conn, rts, source, copied: 0 });
        self.mapped_read.is_some()
    }

    /// Copies the next chunk if the sender has that chunk ready, and returns whether it has.
    #[inline(never)]
    pub(super) fn continue_mapped_read(&mut self) -> bool {
        let Some(read) = &mut self.mapped_read else { return false };
        let MappedRead { op, conn, rts, copied: start, ref source } = *read;
        let end = self.connections[conn].ready_bytes(rts).min(start + CHUNK_BYTES);
        // Bytes count only if the source is still valid after they have been copied.
        match &mut self.operations[op].local {
            Side::SliceMut(into) => {
                source.read(start, &mut into[start..end]);
                read.copied = if source.is_valid() { end } else { start };
            }
            combined => {
                let mut copy = [0; COMBINED_BYTES];
                for position in (start..end).step_by(COMBINED_BYTES) {
                    let copy = &mut copy[..COMBINED_BYTES.min(end - position)];
                    source.read(position, copy);
                    if !source.is_valid() {
                        break;
                    }
                    combined.write(position, copy);
                    read.copied += copy.len();
                }
            }
        }
        let copied = read.copied;
        self.connections[conn].bytes += (copied - start) as u64;
        self.arrivals = self.arrivals.wrapping_add(copied - start);
        if copied == rts.len() {
            self.mapped_read = None;
            self.complete_one(op);
        } else if copied < end {
            // The RDMA read fails, and says why.
            self.mapped_read = None;
            self.read_rest(op, conn, rts, copied);
        }
        start < end
    }
}
