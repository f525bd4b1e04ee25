//! The fixed tables at the start of every process's memory file.
//!
//! Peers use them to move data, and they hold enough for a tool to see what a live process is
//! doing. Untouched entries cost no memory. Fields are grouped by who writes them, so that no
//! cache line bounces.

use super::copy_gate::CopyGate;
use super::doorbell::Doorbell;
use super::index_set::IndexSet;
use super::key_table::KeyEntry;
use super::sleep::{Alarm, Waiter};
use super::story::{CqStory, QpStory, Story, Totals};
use super::stretch::Stretch;
use crate::limits::{COMPLETION_QUEUES, KEYS, QUEUE_PAIRS, SLOTS, index_of};
use crate::roce::tally::Count;
use ferroce_driver::{Gid, QpNumber};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// Processes attach only to the same version. Raise it with any change to what they share.
pub(crate) const VERSION: u64 = 5;

const _: () = assert!(QUEUE_PAIRS <= Doorbell::CAPACITY && COMPLETION_QUEUES <= Doorbell::CAPACITY);

/// The addresses that every opening of the device has.
pub(crate) const LOOPBACKS: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// A bit for each of those, and zero for any other.
pub(crate) fn port_bit(address: IpAddr) -> u32 {
    LOOPBACKS.iter().position(|other| *other == address).map_or(0, |index| 1 << index)
}

#[repr(C)]
pub(crate) struct Control {
    pub(crate) story: Story,
    /// The kernel marks it when the agent thread ends.
    pub(crate) life: AtomicU32,
    pub(crate) alarm: Alarm,
    /// The completion queues that the agent should look at.
    pub(crate) calls: Doorbell,
    /// The slots of the processes that have datagrams for this one.
    pub(crate) datagrams: Doorbell,
    /// The [`port_bit`]s of the ports that peers want it to open, and of those that it has.
    pub(crate) ports_wanted: AtomicU32,
    pub(crate) ports_open: AtomicU32,
    /// What it has counted of packets.
    pub(crate) packets: [AtomicU64; Count::NAMES.len()],
    pub(crate) peers: [PeerRecord; SLOTS],
    pub(crate) copy_gate: CopyGate,
    /// The completion queues that have been sent messages, and the queue pairs that a peer has put
    /// its mark on, since a key was last revoked.
    pub(crate) unsettled_cqs: IndexSet,
    pub(crate) visited_qps: IndexSet,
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

/// What this process knows of the one in a slot.
#[repr(C)]
pub(crate) struct PeerRecord {
    /// That process's id. It may touch this process's memory only once it finds it here.
    pub(crate) id: AtomicU64,
    /// The offset of the mailbox that holds our datagrams for it, or zero.
    pub(crate) outbox: AtomicU64,
}

#[repr(C)]
pub(crate) struct QpRecord {
    pub(crate) face: Face,
    pub(crate) visit: Visit,
    pub(crate) sends: QueueRecord,
    pub(crate) receives: QueueRecord,
    pub(crate) stretch: Stretch,
    pub(crate) story: QpStory,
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

/// What a requester needs to know of its target. It changes rarely.
#[repr(C, align(128))]
pub(crate) struct Face {
    /// Zero while the queue pair takes no requests, and a new value for each connection.
    pub(crate) gate: AtomicU32,
    pub(crate) state: AtomicU32,
    pub(crate) transport: AtomicU32,
    pub(crate) pd: AtomicU32,
    pub(crate) serial: AtomicU32,
    pub(crate) dest_qpn: AtomicU32,
    /// The remote operations that it takes.
    pub(crate) access: AtomicU32,
    pub(crate) min_rnr_timer: AtomicU32,
    /// Whether pollers look at the inbox unasked, so that it needs no doorbell.
    pub(crate) watched: AtomicU32,
    pub(crate) send_cq: AtomicU32,
    pub(crate) receive_cq: AtomicU32,
    /// Its number in the doorbell of `receive_cq`.
    pub(crate) member: AtomicU32,
    pub(crate) inbox: AtomicU64,
    /// The offset of its shared ring of receives, or zero if it has a shared receive queue.
    pub(crate) board: AtomicU64,
    pub(crate) inbox_slots: AtomicU32,
    pub(crate) receive_depth: AtomicU32,
    pub(crate) receive_sges: AtomicU32,
    /// Whether it takes packets only, even from this host.
    pub(crate) wants_packets: AtomicU32,
    /// The first GID of its port.
    pub(crate) gid: [AtomicU64; 2],
}

impl Face {
    pub(crate) fn words_of(address: IpAddr) -> [u64; 2] {
        zerocopy::transmute!(Gid::from(address).0)
    }
}

/// What the queue pair is doing in its peer's memory.
#[repr(C, align(128))]
pub(crate) struct Visit {
    /// A [`Mark`].
    pub(crate) mark: AtomicU64,
    /// The remote iovecs of a copy by system call.
    pub(crate) iovecs: [[AtomicU64; 2]; 3],
}

impl Visit {
    /// The address of the first iovec, which is the target's guard page. The target zeroes the word
    /// to cancel the accesses of a requester that is not running: a system call that has not
    /// started then fails, and so do the restartable stores into mapped memory.
    #[inline(always)]
    pub(crate) fn permit(&self) -> &AtomicU64 {
        &self.iovecs[0][0]
    }
}

/// A requester publishes its mark and then checks the key and the gate. The target revokes them
/// and then reads the mark. So one of them sees the other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mark(pub(crate) u64);

impl Mark {
    pub(crate) const NONE: Self = Self(0);
    const ACTIVE: u64 = 1 << 63;

    /// Using `target`'s inbox and, unless it is zero, the memory behind `key`.
    #[inline]
    pub(crate) fn active(target: QpNumber, key: u32) -> Self {
        Self(Self::ACTIVE | Self::waiting(target).0 | u64::from(key))
    }

    /// Only reading replies from `target`'s inbox.
    #[inline]
    pub(crate) fn waiting(target: QpNumber) -> Self {
        Self(u64::from(target.0) << 32)
    }

    #[inline]
    pub(crate) fn is_active(self) -> bool {
        self.0 & Self::ACTIVE != 0
    }

    pub(crate) fn target(self) -> QpNumber {
        QpNumber((self.0 >> 32) as u32 & QpNumber::MAX.0)
    }

    pub(crate) fn key(self) -> u32 {
        self.0 as u32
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
    /// The peer's requests that have broken the queue pair, with no receive to report it.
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
    /// Whether the agent, and no poller, drives the requests that wait here.
    pub(crate) covered: AtomicU32,
    /// The members whose inboxes need a look.
    pub(crate) doorbell: Doorbell,
    pub(crate) story: CqStory,
}

impl CqRecord {
    pub(crate) const ARMED_SOLICITED: u32 = 1;
    pub(crate) const ARMED_ANY: u32 = 2;
}
