//! The state that a process publishes only for tools, which read the state while the process runs or is stopped.
//!
//! Nothing is ordered here. A reader that catches a change half-way gets the rest at its next look.

use super::index_set::IndexSet;
use crate::limits::{COMPLETION_QUEUES, DEVICES, QUEUE_PAIRS};
use crate::packet_counter::PacketCounter;
use crate::wc_error::{Cause, WcError};
use ferroce_driver::Opcode;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

const _: () = assert!(QUEUE_PAIRS <= IndexSet::CAPACITY && COMPLETION_QUEUES <= IndexSet::CAPACITY);

/// The start of the memory file. The first two fields stay as they are in every version.
#[repr(C)]
pub(crate) struct DebugState {
    pub(crate) version: AtomicU64,
    /// The inode of the socket that holds the process's slot. Peers and forked children have the
    /// memory file too, but not the socket.
    pub(crate) socket: AtomicU64,
    pub(crate) id: AtomicU64,
    pub(crate) user: AtomicU32,
    pub(crate) slot: AtomicU32,
    pub(crate) qps: IndexSet,
    pub(crate) cqs: IndexSet,
    sleepers: [AtomicU32; COMPLETION_QUEUES],
    pub(crate) destroyed: SharedTotals,
    /// How many CM exchanges are in each state, by `roce::cm::exchange::State`.
    pub(crate) exchanges: [AtomicU32; 8],
    /// Rises whenever an exchange changes its state.
    pub(crate) exchange_changes: AtomicU32,
    pub(crate) waits: [WaitRecord; 32],
    pub(crate) devices: [DeviceRecord; DEVICES],
    /// The indices of the `notes` that are in use.
    pub(crate) used_notes: IndexSet,
    /// Lines of text in which the libraries above the verbs tell tools what they are doing.
    pub(crate) notes: [Note; NOTES],
}

pub(crate) const NOTES: usize = 4096;
pub(crate) type Note = Name<64>;

/// A name of up to `8 * N` bytes, padded with zeros.
#[repr(C)]
pub(crate) struct Name<const N: usize>([AtomicU64; N]);

impl<const N: usize> Name<N> {
    fn word(name: &str, index: usize) -> u64 {
        let byte = |place| name.as_bytes().get(8 * index + place).copied().unwrap_or(0);
        u64::from_ne_bytes(std::array::from_fn(byte))
    }

    pub(crate) fn set(&self, name: &str) {
        self.0
            .iter()
            .enumerate()
            .for_each(|(index, word)| word.store(Self::word(name, index), Relaxed));
    }

    pub(crate) fn get(&self) -> Option<String> {
        let words = self.0.each_ref().map(|word| word.load(Relaxed).to_ne_bytes());
        let name = String::from_utf8_lossy(words.as_flattened());
        (words[0][0] != 0).then(|| name.trim_end_matches('\0').to_owned())
    }
}

/// One of the process's devices, over all the times that the process has opened it.
#[repr(C)]
pub(crate) struct DeviceRecord {
    /// Empty if the process has no such device.
    pub(crate) name: Name<8>,
    /// A `Condition`.
    pub(crate) condition: AtomicU32,
    pub(crate) failed_calls: AtomicU32,
    pub(crate) packet_counters: [AtomicU64; PacketCounter::NAMES.len()],
}

/// A call of the C library in which a thread waits.
#[repr(C)]
pub(crate) struct WaitRecord {
    /// The record is free while the name's first word is 0.
    call: Name<4>,
    /// How many events the call waits for the program to acknowledge.
    unacknowledged: AtomicU32,
}

impl WaitRecord {
    /// Takes the record, if it is free.
    pub(crate) fn claim(&self, call: &str, unacknowledged: u32) -> bool {
        let first = Name::<4>::word(call, 0);
        let is_ours = self.call.0[0].compare_exchange(0, first, Relaxed, Relaxed).is_ok();
        if is_ours {
            self.call.set(call);
            self.unacknowledged.store(unacknowledged, Relaxed);
        }
        is_ours
    }

    pub(crate) fn release(&self) {
        self.call.0[0].store(0, Relaxed);
    }

    pub(crate) fn get(&self) -> Option<(String, u32)> {
        Some((self.call.get()?, self.unacknowledged.load(Relaxed)))
    }
}

/// The traffic of a queue pair, or of several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// The requests that have succeeded.
    pub requests: u64,
    /// The bytes of those requests.
    pub request_bytes: u64,
    /// The receives that have succeeded.
    pub receives: u64,
    /// The bytes of those receives.
    pub receive_bytes: u64,
    /// Packets that were sent again.
    pub retransmitted: u64,
    /// Failed requests and receives, not counting flushes, and the peer's requests that failed the QP.
    pub errors: u64,
}

impl Totals {
    /// The names of the fields, in their order.
    pub const NAMES: [&str; 6] =
        ["requests", "request_bytes", "receives", "receive_bytes", "retransmitted", "errors"];

    /// The fields, in their order.
    pub fn to_array(self) -> [u64; 6] {
        [
            self.requests,
            self.request_bytes,
            self.receives,
            self.receive_bytes,
            self.retransmitted,
            self.errors,
        ]
    }

    fn from_array(
        [requests, request_bytes, receives, receive_bytes, retransmitted, errors]: [u64; 6],
    ) -> Self {
        Self { requests, request_bytes, receives, receive_bytes, retransmitted, errors }
    }
}

impl std::iter::Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let add = |sums: [u64; 6], more: Self| {
            std::array::from_fn(|index| sums[index].wrapping_add(more.to_array()[index]))
        };
        Self::from_array(all.fold([0; 6], add))
    }
}

/// [`Totals`] that several threads or processes add to. Zeroed memory is a value.
#[derive(Debug, Default)]
#[repr(C)]
pub struct SharedTotals([AtomicU64; 6]);

impl SharedTotals {
    /// Adds the traffic of a queue pair that is destroyed.
    pub fn add(&self, totals: Totals) {
        self.0
            .iter()
            .zip(totals.to_array())
            .for_each(|(sum, count)| _ = sum.fetch_add(count, Relaxed));
    }

    /// The sums so far.
    pub fn get(&self) -> Totals {
        Totals::from_array(self.0.each_ref().map(|sum| sum.load(Relaxed)))
    }
}

impl DebugState {
    /// 1 while a thread sleeps on the completion channel with this descriptor.
    pub(crate) fn sleeper(&self, channel: u32) -> &AtomicU32 {
        &self.sleepers[channel as usize % COMPLETION_QUEUES]
    }
}

/// A work request, as far as it is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// The program's own number for the request.
    pub wr_id: u64,
    /// The opcode. A receive has none.
    pub opcode: Option<Opcode>,
    /// The length in bytes.
    pub length: u32,
    /// The remote address of a one-sided request.
    pub address: u64,
    /// The remote key of a one-sided request.
    pub key: u32,
}

#[repr(C)]
pub(crate) struct WorkRecord([AtomicU64; 4]);

impl WorkRecord {
    pub(crate) fn set(&self, work: Work) {
        let opcode = work.opcode.map_or(u64::MAX, |opcode| opcode.0.into());
        let words =
            [work.wr_id, opcode, work.address, u64::from(work.key) << 32 | u64::from(work.length)];
        self.0.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
    }

    pub(crate) fn get(&self) -> Work {
        let [wr_id, opcode, address, rest] = self.0.each_ref().map(|word| word.load(Relaxed));
        let opcode = opcode.try_into().ok().map(Opcode);
        Work { wr_id, opcode, length: rest as u32, address, key: (rest >> 32) as u32 }
    }
}

/// Whose request put a QP in the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorSource {
    /// A request in the QP's send queue.
    Request = 1,
    /// One of the QP's receives.
    Receive,
    /// A request of the peer's.
    Peer,
    /// No request: the failure was injected.
    Injected,
}

#[repr(C, align(128))]
pub(crate) struct QpDebugState {
    pub(crate) send_depth: AtomicU32,
    /// The requests that have not completed.
    pub(crate) waiting: AtomicU32,
    /// The [`Cause`] that holds up the oldest request, `front`, or zero.
    pub(crate) obstacle: AtomicU32,
    /// The count of posted requests at the last reset.
    pub(crate) posted_at_reset: AtomicU32,
    /// Whether a post was refused because the QP was not in RTS, and the QP still is not.
    pub(crate) posted_early: AtomicU32,
    /// An [`ErrorSource`] above the bits of a [`WcError`], or zero. `failed` is the request.
    failure: AtomicU32,
    pub(crate) has_packets: AtomicU32,
    pub(crate) shares_receives: AtomicU32,
    /// The peer's QP number, or zero.
    pub(crate) peer: AtomicU32,
    /// Whether the peer is at this end's own address.
    pub(crate) peer_is_here: AtomicU32,
    /// The QP's `max_dest_rd_atomic` and the code of its `path_mtu`, for a peer's checker.
    pub(crate) read_depth: AtomicU32,
    pub(crate) path_mtu: AtomicU32,
    peer_address: [AtomicU64; 2],
    pub(crate) front: WorkRecord,
    failed: WorkRecord,
    /// If the QP `shares_receives`: a number that tells its SRQ from the process's others, and the depth.
    pub(crate) srq: AtomicU64,
    pub(crate) srq_depth: AtomicU32,
}

impl QpDebugState {
    pub(crate) fn reset(&self, posted: u32) {
        let Self { waiting, obstacle, posted_early, failure, has_packets, peer, .. } = self;
        for word in [waiting, obstacle, posted_early, failure, has_packets, peer] {
            word.store(0, Relaxed);
        }
        self.posted_at_reset.store(posted, Relaxed);
    }

    /// The QP has entered RTS.
    pub(crate) fn recover(&self) {
        self.posted_early.store(0, Relaxed);
        self.failure.store(0, Relaxed);
    }

    pub(crate) fn set_peer_address(&self, gid: [u8; 16]) {
        let bits = u128::from_be_bytes(gid);
        self.peer_address[0].store((bits >> 64) as u64, Relaxed);
        self.peer_address[1].store(bits as u64, Relaxed);
    }

    pub(crate) fn peer_address(&self) -> IpAddr {
        let [high, low] = self.peer_address.each_ref().map(|half| u128::from(half.load(Relaxed)));
        Ipv6Addr::from_bits(high << 64 | low).to_canonical()
    }

    pub(crate) fn obstacle(&self) -> Option<Cause> {
        Some(Cause::from_code(self.obstacle.load(Relaxed))).filter(|cause| *cause != Cause::Unknown)
    }

    /// Keeps the first failure, from which the others follow.
    #[cold]
    pub(crate) fn record_first_error(&self, source: ErrorSource, fault: WcError, work: Work) {
        let bits = (source as u32) << 16 | fault.to_bits();
        if self.failure.compare_exchange(0, bits, Relaxed, Relaxed).is_ok() {
            self.failed.set(work);
        }
    }

    pub(crate) fn failure(&self) -> Option<(ErrorSource, WcError, Work)> {
        let bits = self.failure.load(Relaxed);
        let mut sources =
            [ErrorSource::Request, ErrorSource::Receive, ErrorSource::Peer, ErrorSource::Injected]
                .into_iter();
        let source = sources.find(|source| *source as u32 == bits >> 16)?;
        Some((source, WcError::from_bits(bits), self.failed.get()))
    }
}

/// No peer reads this line, so a poller writes to it as cheaply as to its own memory.
#[repr(C, align(128))]
pub(crate) struct CqDebugState {
    pub(crate) polls: AtomicU32,
    /// The CQEs that wait to be polled.
    pub(crate) entries: AtomicU32,
    pub(crate) capacity: AtomicU32,
    pub(crate) is_overrun: AtomicU32,
    pub(crate) was_armed: AtomicU32,
    /// The descriptor of the CQ's channel, or [`CqDebugState::NO_CHANNEL`].
    pub(crate) channel: AtomicU32,
}

impl CqDebugState {
    pub(crate) const NO_CHANNEL: u32 = u32::MAX;
}
