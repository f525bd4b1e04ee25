//! The peer's QP, as the requester that is connected to it holds it.

use super::access_guard::AccessGuard;
use super::bounce::{BounceState, SLOTS_AHEAD};
use super::direct_send::OpenSlot;
use super::parts::Budget;
use super::peer::Peer;
use super::peers::Reach;
use super::shared_rq::PeerReceives;
use super::stream::Stream;
use crate::core::data_path::Wait;
use crate::limits::slot_of;
use crate::path::Qp;
use crate::shm::key_table::Scope;
use crate::shm::layout::CqRecord;
use crate::shm::message_ring::MessageRing;
use crate::shm::ring::{Producer, Slot};
use crate::shm::segment::ArenaCache;
use crate::shm::sleep::Urgency;
use crate::sys::prefetch::prefetch_for_write;
use crate::wc_error::Cause;
use ferroce_driver::{CacheBypass, Psn, QpNumber, QpState, Shortcuts, Transport};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{compiler_fence, fence};

/// The empty range that any other range encloses.
#[expect(clippy::reversed_empty_ranges)]
pub(super) const NO_ADDRESSES: Range<u64> = u64::MAX..0;
/// The notify level while no message waits to be announced. Any true level is lower.
const NO_MESSAGES: u32 = u32::MAX;

pub(super) struct RemoteQp {
    pub(super) guard: AccessGuard,
    pub(super) peer: Arc<Peer>,
    /// Whether the peer is this very process.
    pub(super) is_loopback: bool,
    pub(super) arena: ArenaCache,
    /// Whether the peer's memory has been written since the last fence.
    pub(super) has_written: bool,
    /// The protection domain and the serial number of the peer's QP.
    pub(super) scope: Scope,
    pub(super) ring: MessageRing,
    pub(super) is_ring_populated: bool,
    pub(super) producer: Producer,
    /// For the payloads that go into the ring's data area.
    pub(super) bypass: CacheBypass,
    pub(super) open_slot: OpenSlot,
    pub(super) receives: PeerReceives,
    /// Encloses the peer's addresses of the receives whose payloads may still be in the ring.
    pub(super) undelivered: Range<u64>,
    /// How many bytes of the oldest request have been copied, by either side.
    pub(super) copied: usize,
    pub(super) budget: Budget,
    pub(super) stream: Stream,
    pub(super) bounce: BounceState,
    pub(super) shortcuts: Shortcuts,
    /// The lowest notify level of the messages that have not been announced.
    notify_level: u32,
    pub(super) urgency: Urgency,
    /// The peer's receive CQ, and the number of the peer's QP in the doorbell of that CQ.
    cq: u32,
    member: u32,
}

impl RemoteQp {
    /// Finds the QP `target`, if that QP is ready and is connected back to `qp`.
    #[cold]
    pub(super) fn open(qp: &Qp, target: QpNumber, psn: Psn) -> Result<Self, Wait> {
        let peer = match qp.nic.paths.shm.peers.reach(&qp.nic, slot_of(target)) {
            Reach::Attached(peer) => peer,
            Reach::Pending { .. } => return Err(Wait::Busy),
            Reach::Absent(cause) => return Err(Wait::Peer(cause)),
        };
        let context = peer.segment.control.map(|control| &control.qp(target).context);
        let (slot, shortcuts) = (qp.record.map(|record| &record.hazard), qp.device.shortcuts);
        let (epoch, caches_keys) =
            (context.open_epoch().unwrap_or(0), shortcuts.contains(Shortcuts::KEY_CACHE));
        let mut guard = AccessGuard::new((target, context.clone()), slot, epoch, caches_keys);
        if epoch == 0 || !guard.enter(&peer, 0) {
            return Err(Wait::Peer(guard.why_closed(&peer)));
        }
        if context.transport.load(Relaxed) != qp.transport as u32
            || context.dest_qpn.load(Relaxed) != qp.number.0
        {
            return Err(Wait::Peer(Cause::PeerElsewhere));
        }

        let unusable = |offset| Wait::Peer(peer.segment.why_unusable(offset));
        let (offset, slots) = (context.ring.load(Relaxed), context.ring_slots.load(Relaxed));
        let ring = MessageRing::at(&peer.segment, offset, slots).ok_or_else(|| unusable(offset))?;
        let mut receives = PeerReceives::new(&peer, target).map_err(unusable)?;
        let (head, cq) = (&*ring.head, context.receive_cq.load(Relaxed));
        let start = head.replies.progress.get();
        if start.peek(&ring.slots).is_some() {
            // An earlier `RemoteQp` has left messages, and they decide where this one starts.
            peer.notifier.request_progress(cq, Urgency::Now);
            return Err(Wait::Busy);
        }
        if qp.transport == Transport::Rc && head.sender.psn.load(Relaxed) != psn.0 {
            return Err(Wait::Peer(Cause::WrongPsn));
        }
        let is_first_request = head.sender.has_started.swap(1, Relaxed) == 0;
        guard.slot.permit().store(peer.identity.guard, Relaxed);
        receives.restart_at(head.replies.receives.load(Relaxed));
        let this = Self {
            scope: Scope { pd: context.pd.load(Relaxed), qp: context.serial.load(Relaxed) },
            producer: Producer::at(start),
            bypass: CacheBypass::new(shortcuts),
            open_slot: OpenSlot::default(),
            undelivered: NO_ADDRESSES,
            copied: 0,
            budget: Budget::default(),
            stream: Stream::new(
                peer.segment.control.map(|control| control.cq(cq)),
                ring.head.clone(),
                shortcuts.contains(Shortcuts::STREAM),
            ),
            bounce: BounceState::new(head.claims.settled()),
            notify_level: NO_MESSAGES,
            urgency: Urgency::Lazy,
            member: context.member.load(Relaxed),
            is_loopback: peer.is_this,
            arena: ArenaCache::default(),
            has_written: false,
            is_ring_populated: false,
            guard,
            peer,
            ring,
            receives,
            shortcuts,
            cq,
        };
        if is_first_request && context.state.load(Relaxed) == QpState::ReadyToReceive as u32 {
            // The peer owes its program a `CommunicationEstablished` event.
            fence(SeqCst);
            this.ring_doorbell();
            this.wake_progress_thread();
        }
        Ok(this)
    }

    /// The slot of the next message.
    #[inline(always)]
    pub(super) fn slot(&self) -> &Slot {
        self.producer.next().slot(&self.ring.slots)
    }

    /// Starts to take the slots of later messages from the responder's cache. The nearer slot is taken a
    /// second time, because the responder's processor reads ahead too.
    #[inline(always)]
    pub(super) fn prefetch_slots(&self) {
        if self.producer.is_free(&self.ring.slots, SLOTS_AHEAD) {
            for ahead in [2, SLOTS_AHEAD] {
                prefetch_for_write(self.producer.next().ahead(ahead).slot(&self.ring.slots));
            }
        }
    }

    /// Says whether the next slot is free.
    #[inline(always)]
    pub(super) fn reserve_slot(&mut self) -> bool {
        self.producer.reserve_slot(&self.ring.slots, || self.ring.head.replies.progress.get())
    }

    /// Notes a published message for `announce`.
    #[inline(always)]
    pub(super) fn note_message(&mut self, is_solicited: bool) {
        self.notify_level = self.notify_level.min(CqRecord::notify_level(is_solicited));
    }

    /// Makes sure that some thread of the peer will serve the messages that have been published.
    #[inline(always)]
    pub(super) fn announce(&mut self) {
        if self.notify_level == NO_MESSAGES {
            return;
        }
        let level = std::mem::replace(&mut self.notify_level, NO_MESSAGES);
        if self.is_paced() && self.urgency == Urgency::Lazy && !self.stream.is_on() {
            return;
        }
        // Pairs with the fence of a peer that stops watching, arms its CQ, or goes to sleep.
        fence(SeqCst);
        if self.guard.context.watched.load(Relaxed) == 0 {
            self.ring_doorbell();
        }
        self.peer.control().cqs_with_messages.insert(self.cq as usize);
        let urgency = std::mem::replace(&mut self.urgency, Urgency::Lazy);
        let urgency = if self.stream.is_abandoned() { Urgency::Now } else { urgency };
        self.peer.notifier.announce_messages(self.cq, level, urgency);
    }

    /// Whether the responder paces its looks at the ring. It then needs no announcement of the messages
    /// that were published before this call.
    #[inline(always)]
    pub(super) fn is_paced(&self) -> bool {
        compiler_fence(SeqCst);
        self.ring.head.hints.is_paced.load(Relaxed) != 0
    }

    fn ring_doorbell(&self) {
        self.peer.control().cq(self.cq).doorbell.ring(self.member as usize);
    }

    pub(super) fn wake_progress_thread(&self) {
        self.peer.notifier.request_progress(self.cq, Urgency::Now);
    }

    /// Whether the next message would find a receive.
    pub(super) fn has_receive(&self) -> bool {
        match self.receives.is_srq() {
            true => self.guard.context.is_srq_empty.load(Relaxed) == 0,
            false => self.receives.next().is_some(),
        }
    }

    /// The wait of a request that has found no receive.
    pub(super) fn rnr_wait(&self) -> Wait {
        Wait::Rnr(self.guard.context.min_rnr_timer.load(Relaxed) as u8)
    }
}
