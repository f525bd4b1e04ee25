//! The responder of the shared-memory path: takes the messages from a connection's ring, and replies.

use super::bounce::{SLOTS_AHEAD, WINDOW};
use super::cooperative_copy;
use super::message::{self, Flags, INLINE_BYTES, Message};
use super::pacing::{LEAST_RECEIVES, Pacing};
use super::revoke::{Presence, RemoteAccessor, end_epoch};
use crate::core::cq::Outcome;
use crate::core::data_path::{Caller, Responder, Served};
use crate::fragment::Nak;
use crate::path::{Paths, Qp, Target};
use crate::shm::heap::Block;
use crate::shm::message_ring::MessageRing;
use crate::shm::ring::{Cursor, DATA_BYTES, Slot};
use crate::shm::sleep::Urgency;
use crate::sys::prefetch::prefetch;
use crate::wc_error::Cause;
use ferroce_driver::{CacheBypass, Opcode, Psn, QpNumber, Shortcuts, Transport};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::Instant;

/// The most messages that are claimed at once.
const BATCH: u32 = 32;
/// A batch ends after this many bytes.
const BATCH_BYTES: u32 = 32 << 10;

const MALFORMED: Nak = Nak::Invalid(Cause::Malformed);

/// A QP that is connected again gets a new responder, with a new ring.
pub(crate) struct ShmResponder {
    ring: MessageRing,
    block: Arc<Block>,
    state: Consumer,
    /// For the results of reads.
    bypass: CacheBypass,
}

#[derive(Default)]
struct Consumer {
    cursor: Cursor,
    /// How many sends of the slot at the cursor have been delivered.
    delivered: u32,
    /// The requester, once it has been looked up.
    requester: Option<RemoteAccessor>,
    /// A bounced message has failed, and those that follow it are not carried out.
    is_discarding: bool,
    /// A message has put the QP in the error state, or the ring is closed. No more are delivered.
    is_stopped: bool,
    recheck_at: Option<Instant>,
    /// How many bounced messages have been taken, which wraps.
    bounced: u32,
    /// How many of the next bounced messages are claimed or, with `are_withdrawn`, are withdrawn.
    settled: u32,
    are_withdrawn: bool,
    /// See `Qp::hold_for_sends`.
    release_at: Option<u32>,
    pacing: Pacing,
}

impl ShmResponder {
    /// Allocates the ring. `psn` is that of the peer's first request.
    pub(in crate::path) fn new(qp: &Qp, psn: Psn) -> io::Result<Self> {
        // A slot for every receive, so that a send never waits for this process to make room, even behind
        // withdrawn messages.
        let slots = (qp.capacity.receive_depth + WINDOW).next_power_of_two();
        let (block, ring) = MessageRing::allocate(&qp.nic.heap, slots)?;
        ring.head.sender.psn.store(psn.0, Relaxed);
        let bypass = CacheBypass::new(qp.device.shortcuts);
        Ok(Self { ring, block: Arc::new(block), state: Consumer::default(), bypass })
    }

    /// Shows the ring to the QP `peer`. The epoch begins afterwards.
    pub(in crate::path) fn publish(&self, target: &Target<'_, '_>, peer: QpNumber) {
        let (qp, context) = (target.qp(), &target.qp().record.context);
        context.ring.store(self.block.offset(), Relaxed);
        context.ring_slots.store(self.ring.slots.len() as u32, Relaxed);
        context.dest_qpn.store(peer.0, Relaxed);
        qp.path.shm.set_dest_qpn(Some(peer));
        self.state.publish_progress(&self.ring, target);
    }

    /// Takes messages, up to a ring's worth. With no `caller`, it stops at a bounced message
    /// that is not withdrawn.
    #[inline(never)]
    fn drain(&mut self, target: &mut Target<'_, '_>, caller: Option<Caller>) -> Served {
        let (Self { ring, state, bypass, .. }, mut served) = (self, Served::All);
        let (slots, start, mut has_replied) = (&*ring.slots, state.cursor, false);
        let mut is_last_batch = false;
        while !state.is_stopped
            && let Some((header, slot)) = state.cursor.peek(slots)
        {
            if state.cursor.slot.wrapping_sub(start.slot) as usize == slots.len() {
                served = Served::More;
                break;
            }
            if caller.is_some_and(|caller| caller != Caller::Control)
                && !message::is_one_sided(header)
                && let Some(later) = target.qp().hold_for_sends(&mut state.release_at)
            {
                served = later;
                break;
            }
            if header & (Flags::BOUNCED | Flags::OFFER).bits() == 0 {
                if let Err(nak) = state.deliver(ring, target, header, slot) {
                    state.refuse_direct(target, nak, header);
                }
                if caller.is_some() && target.cqes.is_poll_satisfied() {
                    break;
                }
                prefetch(state.cursor.ahead(1).slot(slots));
            } else if header == Flags::OFFER.bits() {
                if state.take_offer(ring, target, slot, caller) {
                    served = Served::More;
                    break;
                }
            } else {
                if state.cursor.data.wrapping_sub(start.data) >= 8 * DATA_BYTES {
                    served = Served::More;
                    break;
                }
                if state.settled == 0 {
                    is_last_batch = state.claim(ring, if caller.is_some() { BATCH } else { 0 });
                }
                if caller.is_none() && !state.are_withdrawn {
                    break;
                }
                state.take_bounced(ring, target, (header, slot), bypass);
                has_replied = true;
                // Rule S41: a send's reply must be there before this process's program can answer.
                if state.settled == 0 || !message::is_one_sided(header) {
                    bypass.fence();
                    state.publish_progress(ring, target);
                }
                // To look further would only chase the requester, one cache miss for each message.
                if state.settled == 0 && is_last_batch && caller != Some(Caller::Control) {
                    break;
                }
            }
        }
        if has_replied {
            bypass.fence();
            ring.head.replies.polled.store((caller == Some(Caller::Program)).into(), Relaxed);
            target.qp().receive_cq.path.streams.count_batch();
        }
        state.publish_progress(ring, target);
        state.release_at.take_if(|_| state.cursor != start);
        // The progress thread may have been woken because the requester waits for room.
        if has_replied || state.is_stopped || caller == Some(Caller::ProgressThread) {
            state.end_turn(target.qp(), state.cursor != start);
        }
        served
    }

    /// Only a poll that is sure to look at the ring again may leave messages there.
    #[inline(never)]
    fn serve_paced(&mut self, target: &mut Target<'_, '_>, caller: Caller) -> Served {
        let Self { ring, state, .. } = self;
        let is_watched = target.qp().record.context.watched.load(Relaxed) != 0;
        let allowance = match caller {
            Caller::Program if is_watched => state.pacing.allowance(ring, state.cursor),
            Caller::ProgressThread | Caller::Control if state.pacing.is_polled() => {
                note_unannounced_messages(target.qp());
                return self.drain(target, Some(caller)).max(Served::Later);
            }
            _ => None,
        };
        let Some(allowance) = allowance else {
            state.pacing.end(ring, state.cursor);
            note_unannounced_messages(target.qp());
            return self.drain(target, Some(caller)).max(Served::Later);
        };
        if allowance == 0 {
            return Served::All;
        }
        let (slots, end) = (&*ring.slots, state.cursor.ahead(allowance).slot);
        (1..allowance.min(SLOTS_AHEAD))
            .for_each(|ahead| prefetch(state.cursor.ahead(ahead).slot(slots)));
        while state.cursor.slot != end && !target.cqes.is_poll_satisfied() {
            if end.wrapping_sub(state.cursor.slot) > SLOTS_AHEAD {
                prefetch(state.cursor.ahead(SLOTS_AHEAD).slot(slots));
            }
            if !state.deliver_plain(ring, target) {
                return self.drain(target, Some(caller));
            }
        }
        state.publish_progress(ring, target);
        Served::All
    }

    /// Delivers the sends that have completed at their sender, and gives up the ring.
    #[cold]
    fn close(&mut self, target: &mut Target<'_, '_>) {
        self.drain(target, None);
        self.state.is_stopped = true;
    }
}

/// Does for a paced ring what its requester's announcements would have done.
fn note_unannounced_messages(qp: &Qp) {
    qp.nic.control.cqs_with_messages.insert(qp.receive_cq.index as usize);
    qp.nic.notifier.request_progress(qp.receive_cq.index, Urgency::Lazy);
}

impl Consumer {
    #[inline(always)]
    fn publish_progress(&self, ring: &MessageRing, target: &Target<'_, '_>) {
        let replies = &ring.head.replies;
        replies.receives.store(target.next_receive(), Relaxed);
        replies.progress.set(self.cursor);
    }

    #[cold]
    fn try_pacing(&mut self, ring: &MessageRing, target: &Target<'_, '_>) {
        let qp = target.qp();
        // One thread may both post and poll a loopback connection, and would wait for itself.
        let is_possible = qp.device.shortcuts.contains(Shortcuts::PACING)
            && target.has_receives(LEAST_RECEIVES)
            && qp.record.context.watched.load(Relaxed) != 0
            && !(qp.receive_cq.is_armed() || qp.receive_cq.record.waiter.is_waiting())
            && self.requester(qp).is_some_and(|requester| !requester.peer.is_this);
        self.pacing.try_if(is_possible, ring, self.cursor);
        note_unannounced_messages(qp);
    }

    /// Takes the slot at the cursor, if it has plain sends and nothing stands in their way. If not,
    /// `drain` finds out why.
    #[inline(always)]
    fn deliver_plain(&mut self, ring: &MessageRing, target: &mut Target<'_, '_>) -> bool {
        self.cursor.peek(&ring.slots).is_some_and(
            #[inline(always)]
            |(header, slot)| {
                message::is_plain(header)
                    && !self.is_stopped
                    && self.release_at.is_none()
                    && target.qp().hold_for_sends(&mut None).is_none()
                    && self.deliver(ring, target, header, slot).is_ok()
            },
        )
    }

    /// Takes the messages of a slot, which the requester has checked against their receives.
    #[inline(always)]
    fn deliver(
        &mut self,
        ring: &MessageRing,
        target: &mut Target<'_, '_>,
        header: u32,
        slot: &Slot,
    ) -> Result<(), Nak> {
        let (length, extra) = slot.pair(0);
        if message::is_plain(header) {
            let (count, size) = (header / message::ONE_MORE + 1, length as usize);
            if count as usize * size > INLINE_BYTES || self.delivered >= count {
                return Err(MALFORMED);
            }
            let outcome = Some(Outcome::of_message(Opcode::SEND, length, 0, false));
            loop {
                let payload =
                    message::inline_payload(slot).slice(self.delivered as usize * size, size);
                target.receive((0, payload), length, outcome)?;
                self.delivered += 1;
                if self.delivered >= count {
                    break;
                }
                if target.cqes.is_poll_satisfied() {
                    return Ok(());
                }
            }
            (self.cursor, self.delivered) = (self.cursor.ahead(1), 0);
            return Ok(());
        }
        self.deliver_other(ring, target, (header, slot), message::outcome(header, length, extra))
    }

    #[inline(never)]
    fn deliver_other(
        &mut self,
        ring: &MessageRing,
        target: &mut Target<'_, '_>,
        (header, slot): (u32, &Slot),
        outcome: Outcome,
    ) -> Result<(), Nak> {
        let mut extent = None;
        if header & Flags::PLACED.bits() != 0 {
            let is_write = Opcode(header & 0xff) == Opcode::WRITE_WITH_IMMEDIATE;
            target.receive_in_place(if is_write { 0 } else { outcome.length }, outcome)?;
        } else {
            let message = Message::read(ring, header, slot).ok_or(MALFORMED)?;
            target.receive(
                (message.fragment.offset, message.data),
                message.fragment.length,
                Some(outcome),
            )?;
            extent = message.extent;
        }
        self.cursor.advance(extent);
        Ok(())
    }

    /// Acts on a direct message that could not be delivered. Its sender has seen it succeed already.
    #[cold]
    fn refuse_direct(&mut self, target: &mut Target<'_, '_>, nak: Nak, header: u32) {
        // The requester has seen the receive in the shared receive queue.
        let nak = if nak == Nak::NoReceive { MALFORMED } else { nak };
        self.is_stopped = target.refuse(nak, Some(Opcode(header & 0xff)));
        (self.cursor, self.delivered) = (self.cursor.ahead(1), 0);
    }

    /// Says whether a poll should return to its program now.
    #[inline(never)]
    fn take_offer(
        &mut self,
        ring: &MessageRing,
        target: &Target<'_, '_>,
        slot: &Slot,
        caller: Option<Caller>,
    ) -> bool {
        let is_poll = caller == Some(Caller::Program);
        if let Some(requester) = self.requester(target.qp()).filter(|_| is_poll) {
            cooperative_copy::fetch(target, &requester.peer, slot);
        }
        self.cursor = self.cursor.ahead(1);
        // The requester offers more only to a peer that keeps up.
        self.publish_progress(ring, target);
        is_poll && target.cqes.has_cqes()
    }

    /// Claims the bounced messages at the cursor, up to `most`, or finds that they are withdrawn. Says
    /// whether the claimed messages are short, and are the last in the ring.
    fn claim(&mut self, ring: &MessageRing, most: u32) -> bool {
        let (mut count, mut bytes, mut is_last) = (0, 0u32, false);
        while count < most && bytes < BATCH_BYTES {
            match self.cursor.ahead(count).peek(&ring.slots) {
                Some((header, slot)) if header & Flags::BOUNCED.bits() != 0 => {
                    (count, bytes) = (count + 1, bytes.saturating_add(slot.pair(0).0));
                }
                next => {
                    is_last = next.is_none();
                    break;
                }
            }
        }
        let claimed = ring.head.claims.claim(self.bounced, count);
        (self.settled, self.are_withdrawn) = (claimed.err().unwrap_or(count), claimed.is_err());
        is_last && claimed.is_ok()
    }

    /// Checks a bounced message and carries it out, unless it is withdrawn. The reply is the next progress,
    /// which must follow a fence of `bypass`.
    #[inline(never)]
    fn take_bounced(
        &mut self,
        ring: &MessageRing,
        target: &mut Target<'_, '_>,
        (header, slot): (u32, &Slot),
        bypass: &mut CacheBypass,
    ) {
        (self.bounced, self.settled) = (self.bounced.wrapping_add(1), self.settled - 1);
        let Some(Message { fragment, data, extent }) = Message::read(ring, header, slot) else {
            self.are_withdrawn &= self.settled > 0;
            return self.refuse_direct(target, MALFORMED, header);
        };
        let (sequence, replies) = (self.cursor.slot, &ring.head.replies);
        self.cursor.advance(extent);
        if self.are_withdrawn {
            self.are_withdrawn = self.settled > 0;
            return;
        }
        let is_reliable = target.qp().transport == Transport::Rc;
        if header & Flags::RESTART.bits() != 0 || (!is_reliable && fragment.offset == 0) {
            self.is_discarding = false;
            replies.failure.store(0, Relaxed);
        }
        let result_bytes = if fragment.opcode == Opcode::READ { data.len() } else { 0 };
        if !self.is_discarding
            && let Err(nak) =
                bypass.copy_unfenced(result_bytes, |stores| target.execute(&fragment, data, stores))
        {
            self.is_discarding = true;
            self.is_stopped = target.refuse(nak, Some(fragment.opcode));
            if is_reliable {
                replies
                    .failure
                    .store(u64::from(sequence) << 32 | u64::from(nak.reply().to_bits()), Relaxed);
            } else if self.is_stopped {
                // The requester is told of no failure, and would go on to write directly.
                end_epoch(target.qp());
            }
        }
    }

    #[inline(never)]
    fn end_turn(&mut self, qp: &Arc<Qp>, has_moved: bool) {
        if has_moved {
            self.announce_replies(qp);
        }
        if self.is_stopped && has_moved {
            // Only now, or the requester could find the epoch ended and no reply.
            qp.fail();
        }
    }

    fn requester(&mut self, qp: &Qp) -> Option<&RemoteAccessor> {
        if self.requester.is_none() {
            self.requester = RemoteAccessor::of(qp);
        }
        self.requester.as_ref()
    }

    fn announce_replies(&mut self, qp: &Qp) {
        if let Some(RemoteAccessor { peer, qp, .. }) = self.requester(qp) {
            // Pairs with the fence of a requester that goes to sleep.
            fence(SeqCst);
            peer.notifier.announce_replies(peer.control().qp(*qp).context.send_cq.load(Relaxed));
        }
    }
}

impl Responder<Paths> for ShmResponder {
    fn next_psn(&self) -> Option<Psn> {
        Some(Psn(self.ring.head.sender.psn.load(Relaxed)))
    }

    #[inline(always)]
    fn has_message(&self) -> bool {
        let Self { ring, state, .. } = self;
        (state.pacing.is_on() || state.cursor.peek(&ring.slots).is_some()) && !state.is_stopped
    }

    #[inline(always)]
    fn serve(&mut self, target: &mut Target<'_, '_>, caller: Caller) -> Served {
        if target.awaits_first_request() && self.ring.head.sender.has_started.load(Relaxed) != 0 {
            target.note_first_request();
        }
        let Self { ring, state, .. } = self;
        if state.pacing.is_on() {
            return self.serve_paced(target, caller);
        }
        if state.pacing.is_trial_due(state.cursor, target.qp().send_turn_number())
            && caller == Caller::Program
        {
            state.try_pacing(ring, target);
        }
        // The one message of a ping-pong is taken without the set-up that the loop in `drain` needs.
        if caller == Caller::Program
            && state.deliver_plain(ring, target)
            && (target.cqes.is_poll_satisfied() || state.cursor.peek(&ring.slots).is_none())
        {
            state.publish_progress(ring, target);
            return Served::All;
        }
        self.drain(target, Some(caller))
    }

    fn stop(&mut self, target: &mut Target<'_, '_>) -> Served {
        end_epoch(target.qp());
        if let Some(peer) = RemoteAccessor::of(target.qp()).filter(|peer| peer.is_active(None)) {
            let now = Instant::now();
            // A peer that runs is done before it is worth asking the kernel about that peer.
            let due = self.state.recheck_at.get_or_insert(now + Served::RECHECK);
            if now < *due {
                return Served::Later;
            }
            *due = now + Served::RECHECK;
            if peer.presence(None) != Presence::Gone {
                return Served::Later;
            }
        }
        self.close(target);
        Served::All
    }

    fn reset(mut self, target: &mut Target<'_, '_>) {
        self.close(target);
        if let Some(peer) = RemoteAccessor::of(target.qp()) {
            target.qp().nic.paths.shm.revocation.defer_free(peer, None, self.block);
        }
    }
}
