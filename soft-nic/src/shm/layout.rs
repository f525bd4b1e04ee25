//! The fixed tables at the start of every process's memory file.
//!
//! Peers use the tables to move data, and tools read them to see what a live process is doing.
//! Untouched entries cost no memory. Fields are grouped by their writer, so that no cache line bounces.

use super::copy_gate::CopyGate;
use super::debug_state::{CqDebugState, DebugState, QpDebugState, Totals};
use super::doorbell::Doorbell;
use super::hazard::HazardSlot;
use super::index_set::IndexSet;
use super::key_entry::KeyEntry;
use super::lease_table::LeaseTable;
use super::recv_run::SharedRecvRun;
use super::sleep::{Alarm, Waiter};
use super::stream_flag::StreamFlag;
use crate::limits::{COMPLETION_QUEUES, KEYS, LOOPBACKS, QUEUE_PAIRS, SLOTS, index_of};
use crate::packet_counter::PacketCounter;
use ferroce_driver::{Gid, QpNumber};
use std::net::IpAddr;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// Processes attach only to the same version. Raise the version with any change to what they share.
pub(crate) const VERSION: u64 = 10;

const _: () = assert!(QUEUE_PAIRS <= Doorbell::CAPACITY && COMPLETION_QUEUES <= Doorbell::CAPACITY);

/// The bit of one of the [`LOOPBACKS`], or zero for any other address.
pub(crate) fn port_bit(address: IpAddr) -> u32 {
    LOOPBACKS.iter().position(|other| *other == address).map_or(0, |index| 1 << index)
}

#[repr(C)]
pub(crate) struct Control {
    pub(crate) debug: DebugState,
    /// A robust futex, which the kernel marks when the progress thread ends.
    pub(crate) life: AtomicU32,
    pub(crate) alarm: Alarm,
    /// The CQs that the progress thread should look at.
    pub(crate) progress_requests: Doorbell,
    /// The slots of the processes that have datagrams for this process.
    pub(crate) datagrams: Doorbell,
    /// The [`port_bit`]s of the UDP ports that peers want this process to open, and of the open ports.
    pub(crate) ports_wanted: AtomicU32,
    pub(crate) ports_open: AtomicU32,
    pub(crate) packet_counters: [AtomicU64; PacketCounter::NAMES.len()],
    pub(crate) peers: [PeerRecord; SLOTS],
    pub(crate) copy_gate: CopyGate,
    pub(crate) leases: LeaseTable,
    /// The CQs that peers have sent messages to since a key was last revoked.
    pub(crate) cqs_with_messages: IndexSet,
    /// The QPs that a peer's hazard has named since a key was last revoked.
    pub(crate) accessed_qps: IndexSet,
    qps: [QpRecord; QUEUE_PAIRS],
    cqs: [CqRecord; COMPLETION_QUEUES],
    /// The largest page, so that the keys share none with the rest.
    _gap: [AtomicU64; (64 << 10) / 8],
    pub(crate) keys: [KeyEntry; KEYS],
}

impl Control {
    #[inline]
    pub(crate) fn qp(&self, number: QpNumber) -> &QpRecord {
        &self.qps[index_of(number)]
    }

    #[inline]
    pub(crate) fn cq(&self, index: u32) -> &CqRecord {
        &self.cqs[index as usize % COMPLETION_QUEUES]
    }
}

/// What this process knows of the process in a slot.
#[repr(C)]
pub(crate) struct PeerRecord {
    /// The peer's id. The peer may touch this process's memory only once it finds its id here.
    pub(crate) id: AtomicU64,
    /// The offset of the ring that holds this process's datagrams for the peer, or zero.
    pub(crate) datagram_ring: AtomicU64,
}

#[repr(C)]
pub(crate) struct QpRecord {
    pub(crate) context: QpContext,
    pub(crate) hazard: HazardSlot,
    pub(crate) sends: QueueRecord,
    pub(crate) receives: QueueRecord,
    pub(crate) recv_run: SharedRecvRun,
    pub(crate) debug: QpDebugState,
}

impl QpRecord {
    pub(crate) fn totals(&self) -> Totals {
        let Self { sends, receives, .. } = self;
        Totals {
            requests: sends.succeeded.get(),
            request_bytes: sends.bytes.get(),
            receives: receives.succeeded.get(),
            receive_bytes: receives.bytes.get(),
            retransmitted: sends.retransmitted.get(),
            errors: [&sends.errors, &receives.errors, &receives.refused]
                .into_iter()
                .fold(0, |sum, count| sum.wrapping_add(count.get())),
        }
    }
}

/// The attributes of a QP that its peer's requester needs. They change rarely.
#[repr(C, align(128))]
pub(crate) struct QpContext {
    /// Zero while the QP takes no requests through shared memory, and a new value for each connection.
    /// [`QpContext::SUSPENDED`] is added while the QP's device is cut off.
    pub(crate) epoch: AtomicU32,
    pub(crate) state: AtomicU32,
    pub(crate) transport: AtomicU32,
    pub(crate) pd: AtomicU32,
    pub(crate) serial: AtomicU32,
    pub(crate) dest_qpn: AtomicU32,
    /// The remote operations that the QP allows.
    pub(crate) access: AtomicU32,
    pub(crate) min_rnr_timer: AtomicU32,
    /// Whether every poll looks at the message ring, so that a sender need not ring the doorbell.
    pub(crate) watched: AtomicU32,
    pub(crate) send_cq: AtomicU32,
    pub(crate) receive_cq: AtomicU32,
    /// The QP's number in the doorbell of `receive_cq`.
    pub(crate) member: AtomicU32,
    /// The offset of the message ring.
    pub(crate) ring: AtomicU64,
    /// The offset of the receive queue's shared copy, or zero if the QP has an SRQ.
    pub(crate) shared_rq: AtomicU64,
    pub(crate) ring_slots: AtomicU32,
    pub(crate) receive_depth: AtomicU32,
    pub(crate) receive_sges: AtomicU32,
    /// Whether the QP takes only packets, even from this host.
    pub(crate) wants_packets: AtomicU32,
    /// Whether the QP has found its SRQ empty, and no receive has been posted there since.
    pub(crate) is_srq_empty: AtomicU32,
    /// The index of the QP's device.
    pub(crate) device: AtomicU32,
    /// The first GID of the QP's port.
    pub(crate) gid: [AtomicU64; 2],
}

impl QpContext {
    pub(crate) const SUSPENDED: u32 = 1 << 31;

    /// The epoch, if the QP takes requests. Acquire pairs with the store that began the epoch, after the
    /// rest of the context.
    pub(crate) fn open_epoch(&self) -> Option<u32> {
        Some(self.epoch.load(Acquire)).filter(|epoch| (1..Self::SUSPENDED).contains(epoch))
    }

    pub(crate) fn words_of(address: IpAddr) -> [u64; 2] {
        zerocopy::transmute!(Gid::from(address).0)
    }
}

/// The traffic of a send or a receive queue.
#[repr(C, align(128))]
pub(crate) struct QueueRecord {
    pub(crate) posted: AtomicU32,
    /// Requests whose slots are free again, because a completion was polled.
    pub(crate) retired: AtomicU32,
    pub(crate) succeeded: Counter,
    pub(crate) bytes: Counter,
    pub(crate) errors: Counter,
    pub(crate) dropped: Counter,
    pub(crate) rnr_waits: Counter,
    pub(crate) kernel_copies: Counter,
    pub(crate) relayed: Counter,
    pub(crate) retransmitted: Counter,
    /// The peer's requests that put the QP in the error state, with no receive to report the error.
    pub(crate) refused: Counter,
    /// `succeeded` and `dropped` at the last reset.
    pub(crate) at_reset: [AtomicU64; 2],
}

impl QueueRecord {
    pub(crate) fn clear(&self) {
        let Self { posted, retired, succeeded, bytes, errors, dropped, rnr_waits, .. } = self;
        [posted, retired].into_iter().for_each(|count| count.store(0, Relaxed));
        [
            succeeded,
            bytes,
            errors,
            dropped,
            rnr_waits,
            &self.kernel_copies,
            &self.relayed,
            &self.retransmitted,
            &self.refused,
        ]
        .into_iter()
        .for_each(|counter| counter.0.store(0, Relaxed));
        self.reset();
    }

    /// Frees every slot. The counts go on.
    pub(crate) fn reset(&self) {
        self.retired.store(self.posted.load(Relaxed), Relaxed);
        self.at_reset[0].store(self.succeeded.get(), Relaxed);
        self.at_reset[1].store(self.dropped.get(), Relaxed);
    }
}

/// A count that one thread at a time raises.
#[repr(C)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[repr(C)]
pub(crate) struct CqRecord {
    pub(crate) waiter: Waiter,
    /// [`CqRecord::ARMED_SOLICITED`], [`CqRecord::ARMED_ANY`] or zero.
    pub(crate) armed: AtomicU32,
    /// Whether no thread polls, so that the progress thread drives the requests that wait.
    pub(crate) is_unpolled: AtomicU32,
    pub(crate) stream: StreamFlag,
    /// The members whose responders have work.
    pub(crate) doorbell: Doorbell,
    pub(crate) debug: CqDebugState,
}

impl CqRecord {
    pub(crate) const ARMED_SOLICITED: u32 = 1;
    pub(crate) const ARMED_ANY: u32 = 2;

    /// The lowest level of arming at which a completion notifies.
    #[inline(always)]
    pub(crate) fn notify_level(is_solicited: bool) -> u32 {
        if is_solicited { Self::ARMED_SOLICITED } else { Self::ARMED_ANY }
    }
}
