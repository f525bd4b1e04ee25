//! A process whose memory this one has mapped.

use crate::limits::index_of;
use crate::local::datagram::Post;
use crate::os::{self, Activity, Bell, ProcessId};
use crate::shared::key_table::{KeyTable, Place};
use crate::shared::layout::{Control, CqRecord, Face, port_bit};
use crate::shared::segment::Segment;
use crate::shared::sleep::Urgency;
use crate::spans::Run;
use ferroce_driver::QpNumber;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

/// What a process tells its peers about itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Identity {
    /// Random, because process ids are reused and a process may hold two soft NICs.
    pub(crate) id: u64,
    pub(crate) slot: u16,
    pub(crate) salt: u32,
    /// The address of its guard page.
    pub(crate) guard: u64,
}

pub(crate) struct Peer {
    pub(crate) identity: Identity,
    pub(crate) segment: Arc<Segment>,
    pub(crate) keys: KeyTable,
    /// Wakes its agent.
    pub(crate) bell: Bell,
    pub(crate) is_this: bool,
    pub(crate) process: Option<ProcessId>,
    pub(crate) attached_at: Instant,
    pub(crate) post: Post,
    may_copy: AtomicBool,
    gone: AtomicBool,
}

impl Peer {
    /// `may_copy` needs each process to see the other, so that the owner of the memory can tell
    /// whether a copy is still running.
    pub(super) fn new(
        identity: Identity,
        segment: Arc<Segment>,
        bell: Bell,
        process: Option<ProcessId>,
        may_copy: bool,
    ) -> Self {
        Self {
            keys: KeyTable::new(segment.control.map(|control| &control.keys), identity.salt),
            identity,
            segment,
            bell,
            is_this: false,
            process,
            attached_at: Instant::now(),
            post: Post::default(),
            may_copy: may_copy.into(),
            gone: false.into(),
        }
    }

    pub(super) fn this(identity: Identity, own: Arc<Segment>, bell: Bell, keys: KeyTable) -> Self {
        Self { keys, is_this: true, ..Self::new(identity, own, bell, None, false) }
    }

    #[inline]
    pub(crate) fn control(&self) -> &Control {
        &self.segment.control
    }

    /// Whether the queue pair that a requester at `from` names is this process's. Slots are unique
    /// only among one user's processes, so the number may as well be that of another user's queue pair.
    /// Two users cannot share an address, so a target at the requester's own address is this user's.
    pub(crate) fn is_target(&self, from: IpAddr, to: IpAddr, qp: QpNumber) -> bool {
        let control = self.control();
        let gid = || control.qp(qp).face.gid.each_ref().map(|word| word.load(Relaxed));
        let has_address = || port_bit(to) != 0 || gid() == Face::words_of(to);
        to == from || (control.story.qps.contains(index_of(qp)) && has_address())
    }

    /// Whether it takes requests. A dead process's memory stays mapped, so writes to it would
    /// succeed for ever.
    #[inline]
    pub(crate) fn is_alive(&self) -> bool {
        !os::has_died(&self.control().life) && !self.gone.load(Relaxed)
    }

    /// Whether every thread of it has ended, or has let go of the device.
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

    /// Its bytes, if loads and stores can reach them from here.
    #[inline(always)]
    pub(crate) fn locate(&self, place: Place, length: usize) -> Option<Run> {
        if self.is_this {
            return Some(place.run(length));
        }
        Some(Run::stable(self.segment.locate(place.offset, length)?.as_ptr(), length))
    }

    /// Has its agent look at a completion queue.
    #[inline]
    pub(crate) fn call_agent(&self, cq: u32, urgency: Urgency) {
        let control = self.control();
        control.calls.ring(cq as usize);
        control.alarm.call(urgency, || self.bell.ring());
    }

    /// Sees to it that somebody serves a completion queue that has new messages. `armed_for` is
    /// the least arming that they would satisfy. It must follow a `SeqCst` fence.
    #[inline]
    pub(crate) fn announce(&self, cq: u32, armed_for: u32, urgency: Urgency) {
        let record = self.control().cq(cq);
        let urgency = match record.waiter.wake(os::futex_wake) {
            // The thread may be on its way out, so the agent still checks later.
            true => Urgency::Lazy,
            false if record.armed.load(Relaxed) >= armed_for => Urgency::Now,
            false => urgency,
        };
        self.call_agent(cq, urgency);
    }

    /// Wakes whoever sleeps over requests that have replies now. It must follow a `SeqCst` fence.
    pub(crate) fn announce_replies(&self, cq: u32) {
        let record: &CqRecord = self.control().cq(cq);
        if !record.waiter.wake(os::futex_wake)
            && record.armed.load(Relaxed) | record.covered.load(Relaxed) != 0
        {
            self.call_agent(cq, Urgency::Now);
        }
    }
}
