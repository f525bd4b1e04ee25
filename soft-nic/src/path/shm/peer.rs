//! A process whose memory this one has mapped.

use super::datagram::DatagramRings;
use crate::limits::{default_owner, index_of};
use crate::shm::key_table::KeyTable;
use crate::shm::layout::{Control, QpContext};
use crate::shm::notifier::Notifier;
use crate::shm::segment::Segment;
use crate::shm::this_process::{Identity, ThisProcess};
use crate::sys::{self, Activity, ProcessId};
use ferroce_driver::QpNumber;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

pub(crate) struct Peer {
    pub(in crate::path) identity: Identity,
    pub(super) segment: Arc<Segment>,
    pub(super) keys: KeyTable,
    pub(in crate::path) notifier: Arc<Notifier>,
    /// Whether the peer is this very process.
    pub(super) is_this: bool,
    pub(in crate::path) process: Option<ProcessId>,
    pub(super) attached_at: Instant,
    pub(super) datagrams: DatagramRings,
    may_copy: AtomicBool,
    gone: AtomicBool,
}

impl Peer {
    /// `may_copy` allows copies by system call. That needs each process to see the other's PID, so that
    /// the owner of the memory can tell whether a copy is still running.
    pub(super) fn new(
        identity: Identity,
        segment: Arc<Segment>,
        notifier: Arc<Notifier>,
        process: Option<ProcessId>,
        may_copy: bool,
    ) -> Self {
        Self {
            keys: KeyTable::new(segment.control.map(|control| &control.keys), identity.salt),
            identity,
            segment,
            notifier,
            is_this: false,
            process,
            attached_at: Instant::now(),
            datagrams: DatagramRings::default(),
            may_copy: may_copy.into(),
            gone: false.into(),
        }
    }

    pub(super) fn this(ThisProcess { identity, segment, notifier }: &ThisProcess) -> Self {
        Self {
            is_this: true,
            ..Self::new(*identity, segment.clone(), notifier.clone(), None, false)
        }
    }

    #[inline]
    pub(in crate::path) fn control(&self) -> &Control {
        &self.segment.control
    }

    /// Whether the QP that a requester at `from` names belongs to this peer. Slots are unique only among
    /// one user's processes, so the number may as well be that of another user's QP. Two users cannot
    /// share an address, so a QP at the requester's own address is this user's.
    pub(in crate::path) fn has_qp(&self, from: IpAddr, to: IpAddr, qp: QpNumber) -> bool {
        let control = self.control();
        let gid = || control.qp(qp).context.gid.each_ref().map(|word| word.load(Relaxed));
        let device = || control.qp(qp).context.device.load(Relaxed) as usize;
        let has_address =
            || default_owner(to) == Some(device()) || gid() == QpContext::words_of(to);
        to == from || (control.debug.qps.contains(index_of(qp)) && has_address())
    }

    pub(in crate::path) fn wants_packets(&self, qp: QpNumber) -> bool {
        self.control().qp(qp).context.wants_packets.load(Relaxed) != 0
    }

    /// Whether the peer takes requests. A dead process's memory stays mapped, so writes to that memory would
    /// succeed for ever.
    #[inline]
    pub(crate) fn is_alive(&self) -> bool {
        !sys::has_died(&self.control().life) && !self.gone.load(Relaxed)
    }

    /// Whether every thread of the peer has ended, or the peer has closed the device.
    pub(crate) fn is_gone(&self) -> bool {
        self.gone.load(Acquire)
    }

    pub(super) fn set_gone(&self) {
        self.gone.store(true, Release);
    }

    pub(crate) fn activity(&self) -> Activity {
        match self.process {
            _ if self.is_this => Activity::Running,
            Some(process) => process.activity(),
            None => Activity::Unknown,
        }
    }

    /// The process to name in a copy by system call, unless that is known not to work.
    #[inline]
    pub(crate) fn copy_target(&self) -> Option<ProcessId> {
        self.process.filter(|_| self.may_copy.load(Relaxed))
    }

    pub(crate) fn forbid_copies(&self) {
        if self.may_copy.swap(false, Relaxed) {
            tracing::info!(
                slot = self.identity.slot,
                "process_vm_writev is forbidden; the peer will copy through a shared ring"
            );
        }
    }
}
