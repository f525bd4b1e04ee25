//! Part of the shortcut `FABRIC_MAPPED_WINDOWS`: the small messages of collectives reach a rank on this
//! host through a ring that the receiver has mapped, with no work request. Without the ring, an 8-byte
//! collective of two ranks takes 1.5 to 1.8 times as long.
//!
//! The sender allocates the ring, and offers it in a `Ring` message. A receiver that can map the ring
//! opens it. A message in the ring counts as an `Eager` message, and takes the same buffer credit. If the
//! ring is closed or full, the message goes by the queue pair.
//!
//! Two rules keep the two ways in order. Each slot has the number of requests that the sender had sent
//! before, and is read only when those have been handled. And the receiver empties the ring before it
//! handles a request. Beyond that, only a call that waits for the sender reads the ring.

use super::{ConnectionId, Context, Engine, Header, Kind};
use crate::Address;
use ferroce::{Access, ExposedMemory, MappedMemory, RemoteKey, RemoteSlice};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

/// The receiver's word: 0 while the ring is closed, and then 1 more than the count of slots read.
const READ: usize = 0;
/// Not zero if the receiver may be asleep, so that the sender must follow a slot with `Wake`.
const SLEEPING: usize = 128;
const FIRST_SLOT: usize = 256;
const SLOTS: u32 = 31;
const SLOT_BYTES: usize = 256;
const RING_BYTES: usize = FIRST_SLOT + SLOTS as usize * SLOT_BYTES;

/// A slot starts with three words: the slot's count from 1 on, which is written last; the tag; and the
/// key, the requests before and the length, in 32, 24 and 8 bits.
const COUNT: usize = 0;
const TAG: usize = 8;
const FIELDS: usize = 16;
const PAYLOAD: usize = 24;
const MAX_PAYLOAD: usize = SLOT_BYTES - PAYLOAD;
const REQUESTS_MASK: u64 = (1 << 24) - 1;

/// Where the slot with this count starts.
#[inline(always)]
fn slot(count: u64) -> usize {
    FIRST_SLOT + (count % u64::from(SLOTS)) as usize * SLOT_BYTES
}

#[inline(always)]
fn load(ring: &MappedMemory, offset: usize) -> u64 {
    let mut word = [0; 8];
    ring.read(offset, &mut word);
    u64::from_ne_bytes(word)
}

/// A primary connection's rings, one for each direction.
#[derive(Default)]
pub(super) struct Rings {
    /// Whether this end has tried to offer a ring.
    has_offered: bool,
    outbound: Option<ExposedMemory>,
    written: u64,
    /// The count up to which slots are known to be free.
    writable: u64,
    inbound: Option<MappedMemory>,
    read: u64,
    /// How many of the peer's requests this end has handled.
    handled_requests: u64,
}

impl Engine {
    /// Sends a collective's message through the connection's ring, and returns whether that was possible.
    #[inline(always)]
    pub(crate) fn send_by_ring(
        &mut self,
        conn: ConnectionId,
        header: Header,
        payload: &[u8],
    ) -> bool {
        let rings = &self.connections[conn].rings;
        if payload.len() > MAX_PAYLOAD
            || (rings.written == rings.writable && !self.find_free_slots(conn))
            || !self.take_buffer_credit(conn, Context::Collective, payload.len())
        {
            return false;
        }
        let (_, requests) = self.request_counts(conn);
        let rings = &mut self.connections[conn].rings;
        let ring = rings.outbound.as_ref().expect("it has free slots");
        rings.written += 1;
        let start = slot(rings.written);
        let fields =
            u64::from(header.key) << 32 | (requests & REQUESTS_MASK) << 8 | payload.len() as u64;
        ring.write(start + PAYLOAD, payload);
        ring.atomic(start + TAG).store(header.word, Relaxed);
        ring.atomic(start + FIELDS).store(fields, Relaxed);
        // Release pairs with the acquire fence of the receiver's read of the count.
        ring.atomic(start + COUNT).store(rings.written, Release);
        // Pairs with the fence in `ask_for_wake`: the receiver finds the slot, or this end the flag.
        fence(SeqCst);
        if ring.atomic(SLEEPING).load(Relaxed) != 0 {
            std::hint::cold_path();
            ring.atomic(SLEEPING).store(0, SeqCst);
            self.queue_one_way(conn, Header::new(Kind::Wake, 0, 0));
            self.run_scheduled();
        }
        true
    }

    /// Looks how far the receiver has read. The first call offers the ring instead.
    #[inline(never)]
    fn find_free_slots(&mut self, conn: ConnectionId) -> bool {
        let rings = &mut self.connections[conn].rings;
        if let Some(ring) = &rings.outbound {
            // Acquire pairs with the release fence of the receiver's write, after it has read the slots.
            let read = ring.atomic(READ).load(Acquire).checked_sub(1);
            rings.writable = read.map_or(0, |read| read + u64::from(SLOTS));
            return rings.written < rings.writable;
        }
        if !std::mem::replace(&mut rings.has_offered, true) && self.job.maps_windows() {
            let exposure = self.job.pd.expose(Access::REMOTE_READ | Access::REMOTE_WRITE);
            rings.outbound = exposure.allocate(RING_BYTES).ok();
            if let Some(remote) = rings.outbound.as_ref().map(ExposedMemory::remote) {
                self.queue_one_way(conn, Header::new(Kind::Ring, remote.rkey().0, remote.addr()));
                self.run_scheduled();
            }
        }
        false
    }

    /// Opens the ring that the peer offers, if the ring can be mapped.
    #[cold]
    pub(super) fn on_ring(&mut self, conn: ConnectionId, header: Header) {
        let remote = RemoteSlice::new(header.word, RING_BYTES, RemoteKey(header.key));
        let ring = self.map(conn, remote, Access::REMOTE_READ | Access::REMOTE_WRITE);
        self.connections[conn].rings.inbound =
            ring.inspect(|ring| ring.write(READ, &1u64.to_ne_bytes()));
    }

    /// Handles the messages that the peer has put in the ring before the request that has just arrived.
    #[inline(always)]
    pub(super) fn read_ring_before_request(&mut self, conn: ConnectionId) {
        while self.connections[conn].rings.inbound.is_some() && self.read_slot(conn) {}
        self.connections[conn].rings.handled_requests += 1;
    }

    /// Makes each step read the ring of `peer`, or of no endpoint.
    #[inline(always)]
    pub(crate) fn watch_ring(&mut self, peer: Option<Address>) {
        self.watched_ring =
            peer.map(|peer| self.job.ranks[peer.rank].first_endpoint + peer.endpoint);
    }

    #[inline(always)]
    fn watched_connection(&self) -> Option<ConnectionId> {
        self.ready[self.watched_ring?]
    }

    /// Handles one message of the watched ring, and returns whether there was one.
    #[inline(always)]
    pub(super) fn read_watched_ring(&mut self) -> bool {
        self.watched_connection().is_some_and(|conn| self.read_slot(conn))
    }

    /// Asks the watched ring's sender to follow its next slot with a request. The caller must then
    /// take a step, to find earlier slots.
    pub(super) fn ask_for_wake(&self) {
        let conn = self.watched_connection();
        if let Some(ring) = conn.and_then(|conn| self.connections[conn].rings.inbound.as_ref()) {
            ring.write(SLEEPING, &1u64.to_ne_bytes());
            fence(SeqCst);
        }
    }

    #[inline(always)]
    fn read_slot(&mut self, conn: ConnectionId) -> bool {
        let Rings { inbound: Some(ring), read, .. } = &self.connections[conn].rings else {
            return false;
        };
        load(ring, slot(read + 1) + COUNT) == read + 1 && self.read_written_slot(conn)
    }

    #[inline(never)]
    fn read_written_slot(&mut self, conn: ConnectionId) -> bool {
        let rings = &mut self.connections[conn].rings;
        let (ring, start) = (rings.inbound.as_ref().expect("it has a slot"), slot(rings.read + 1));
        let (tag, fields) = (load(ring, start + TAG), load(ring, start + FIELDS));
        if (fields >> 8 ^ rings.handled_requests) & REQUESTS_MASK != 0 {
            return false;
        }
        let payload = &mut [0; MAX_PAYLOAD][..MAX_PAYLOAD.min(usize::from(fields as u8))];
        ring.read(start + PAYLOAD, payload);
        rings.read += 1;
        ring.write(READ, &(rings.read + 1).to_ne_bytes());
        self.arrivals = self.arrivals.wrapping_add(1);
        self.on_eager(conn, Header::new(Kind::Eager, (fields >> 32) as u32, tag), payload);
        true
    }
}
