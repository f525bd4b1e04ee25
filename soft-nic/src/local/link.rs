//! A requester's hold on the queue pair that it is connected to.

use super::relay::Relay;
use crate::fault::Cause;
use crate::limits::{index_of, slot_of};
use crate::nic::peer::Peer;
use crate::nic::peers::Reach;
use crate::queue_pair::Qp;
use crate::queue_pair::step::Wait;
use crate::shared::key_table::Scope;
use crate::shared::layout::{CqRecord, Face, Mark, Visit};
use crate::shared::mailbox::Mailbox;
use crate::shared::receive_ring::{ReceiveRing, Shape};
use crate::shared::ring::Producer;
use crate::shared::segment::View;
use crate::shared::sleep::Urgency;
use crate::shared::stretch::{Alike, Stretch};
use ferroce_driver::{Psn, QpNumber, QpState, Transport};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

/// The empty range that any other encloses.
#[expect(clippy::reversed_empty_ranges)]
pub(super) const NOTHING: Range<u64> = u64::MAX..0;

pub(super) struct Link {
    pub(super) door: Door,
    pub(super) peer: Arc<Peer>,
    /// The target's protection domain and serial number.
    pub(super) scope: Scope,
    pub(super) inbox: Mailbox,
    pub(super) producer: Producer,
    /// The target's receives, unless they are shared.
    pub(super) board: Option<ReceiveRing>,
    /// The sequence number of the receive that the next send takes.
    pub(super) next_receive: u32,
    pub(super) stretch: View<Stretch>,
    /// The receives from that one on whose first entries are checked, by the target's pointers.
    pub(super) ahead: Alike,
    /// How many sends are in the next slot, which is not published yet.
    pub(super) packed: u32,
    /// Covers the target's addresses of the payloads that may still be in the inbox.
    pub(super) unlanded: Range<u64>,
    pub(super) relay: Relay,
    /// The least arming that the messages not yet announced would satisfy.
    pub(super) news: Option<u32>,
    pub(super) urgency: Urgency,
    cq: u32,
    member: u32,
}

/// Our mark and the target's gate. Dropping it clears the mark.
pub(super) struct Door {
    pub(super) face: View<Face>,
    pub(super) visit: View<Visit>,
    target: QpNumber,
    gate: u32,
    mark: Mark,
}

impl Door {
    /// Marks a visit to the inbox and, unless it is zero, to `key`. Says whether the target is
    /// still the one that we linked to. A batch pays once for each key.
    #[inline(always)]
    pub(super) fn enter(&mut self, peer: &Peer, key: u32) -> bool {
        let mark = Mark::active(self.target, key);
        if self.mark == mark || (key == 0 && self.mark.is_active()) {
            return true;
        }
        self.visit.mark.swap(mark.0, SeqCst);
        peer.control().visited_qps.insert(index_of(self.target));
        let open = self.is_open(peer);
        if open {
            self.mark = mark;
        } else {
            // With no mark before this one, the inbox may be another's by now.
            self.leave(self.is_marked());
        }
        open
    }

    /// Whether the inbox is kept from reuse.
    #[inline]
    pub(super) fn is_marked(&self) -> bool {
        self.mark != Mark::NONE
    }

    #[inline]
    pub(super) fn is_open(&self, peer: &Peer) -> bool {
        self.face.gate.load(SeqCst) == self.gate && peer.is_alive()
    }

    /// Ends the visit. `waiting` keeps the inbox from being reused, for the replies in it.
    #[inline]
    pub(super) fn leave(&mut self, waiting: bool) {
        self.mark = if waiting { Mark::waiting(self.target) } else { Mark::NONE };
        // Release pairs with the target's load: who sees us gone sees all that we wrote.
        self.visit.mark.store(self.mark.0, Release);
    }

    /// Why the target takes no requests.
    pub(super) fn why_closed(&self, peer: &Peer) -> Cause {
        match QpState::from_code(self.face.state.load(Relaxed)) {
            _ if !peer.is_alive() => Cause::NoProcess,
            QpState::Init => Cause::PeerNotReady,
            QpState::Error => Cause::PeerFailed,
            _ => Cause::NoQueuePair,
        }
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.leave(false);
    }
}

impl Link {
    /// Links `qp` to `target`, if that is ready and connected back to it.
    #[cold]
    pub(super) fn open(qp: &Qp, target: QpNumber, psn: Psn) -> Result<Self, Wait> {
        let peer = match qp.nic.peers.reach(&qp.nic, slot_of(target)) {
            Reach::Attached(peer) => peer,
            Reach::Pending { .. } => return Err(Wait::Busy),
            Reach::Absent(cause) => return Err(Wait::Peer(cause)),
        };
        let face = peer.segment.control.map(|control| &control.qp(target).face);
        let visit = qp.record.map(|record| &record.visit);
        // Acquire pairs with the store that opened the gate, after the rest of the face.
        let gate = face.gate.load(Acquire);
        let mut door = Door { face: face.clone(), visit, target, gate, mark: Mark::NONE };
        if gate == 0 || !door.enter(&peer, 0) {
            return Err(Wait::Peer(door.why_closed(&peer)));
        }
        if face.transport.load(Relaxed) != qp.transport as u32
            || face.dest_qpn.load(Relaxed) != qp.number.0
        {
            return Err(Wait::Peer(Cause::PeerElsewhere));
        }

        let unusable = |offset| Wait::Peer(peer.segment.why_unusable(offset));
        let (offset, slots) = (face.inbox.load(Relaxed), face.inbox_slots.load(Relaxed));
        let inbox = Mailbox::at(&peer.segment, offset, slots).ok_or_else(|| unusable(offset))?;
        let shape = Shape {
            depth: face.receive_depth.load(Relaxed),
            sges: face.receive_sges.load(Relaxed),
        };
        let board = match face.board.load(Relaxed) {
            0 => None,
            offset => Some(
                ReceiveRing::at(&peer.segment, offset, shape).ok_or_else(|| unusable(offset))?,
            ),
        };
        let cq = face.receive_cq.load(Relaxed);
        let (head, start) = (&*inbox.head, inbox.head.replies.progress.get());
        if start.peek(&inbox.slots).is_some() {
            // An earlier link left messages, and they decide where this one starts.
            peer.call_agent(cq, Urgency::Now);
            return Err(Wait::Busy);
        }
        if qp.transport == Transport::Rc && head.sender.psn.load(Relaxed) != psn.0 {
            return Err(Wait::Peer(Cause::WrongPsn));
        }
        let first_request = head.sender.greeted.swap(1, Relaxed) == 0;
        door.visit.permit().store(peer.identity.guard, Relaxed);
        let link = Self {
            scope: Scope { pd: face.pd.load(Relaxed), qp: face.serial.load(Relaxed) },
            producer: Producer::at(start),
            next_receive: head.replies.receives.load(Relaxed),
            member: face.member.load(Relaxed),
            stretch: peer.segment.control.map(|control| &control.qp(target).stretch),
            ahead: Alike::default(),
            packed: 0,
            unlanded: NOTHING,
            relay: Relay::default(),
            news: None,
            urgency: Urgency::Lazy,
            door,
            peer,
            inbox,
            board,
            cq,
        };
        if first_request && face.state.load(Relaxed) == QpState::ReadyToReceive as u32 {
            // It owes its program an event.
            fence(SeqCst);
            link.ring_doorbell();
            link.call_agent();
        }
        Ok(link)
    }

    /// Notes a published message for `announce`.
    #[inline]
    pub(super) fn add_news(&mut self, solicited: bool) {
        let armed_for = if solicited { CqRecord::ARMED_SOLICITED } else { CqRecord::ARMED_ANY };
        self.news = Some(armed_for.min(self.news.unwrap_or(armed_for)));
    }

    /// Sees to it that somebody will serve the messages that were published.
    #[inline(always)]
    pub(super) fn announce(&mut self) {
        let Some(armed_for) = self.news.take() else { return };
        // Pairs with the fence of a target that stops watching, arms its queue, or lies down.
        fence(SeqCst);
        if self.door.face.watched.load(Relaxed) == 0 {
            self.ring_doorbell();
        }
        self.peer.control().unsettled_cqs.insert(self.cq as usize);
        self.peer.announce(self.cq, armed_for, std::mem::replace(&mut self.urgency, Urgency::Lazy));
    }

    fn ring_doorbell(&self) {
        self.peer.control().cq(self.cq).doorbell.ring(self.member as usize);
    }

    pub(super) fn call_agent(&self) {
        self.peer.call_agent(self.cq, Urgency::Now);
    }
}
