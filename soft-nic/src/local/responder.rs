//! The receiving end of a connection: serves the inbox, replies, and winds down after an error.
//! It lives under the lock of the completion queue that its receives complete on.

use super::help;
use super::message::{self, Flags, INLINE_BYTES, Message, PLAIN};
use super::relay::{RELAYED_BYTES, WINDOW};
use super::visitors::{Presence, Visitor};
use crate::cache;
use crate::completion::{Driver, Entries, Outcome};
use crate::fault::{Cause, Fault};
use crate::os::RegionId;
use crate::piece::Refusal;
use crate::queue_pair::Qp;
use crate::queue_pair::execute::{self, refuse};
use crate::queue_pair::receiver::Receiver;
use crate::shared::heap::Block;
use crate::shared::key_table::Writable;
use crate::shared::mailbox::Mailbox;
use crate::shared::ring::{Cursor, DATA_BYTES};
use crate::spans::{Local, Run};
use crate::wire::endpoint::Answerer;
use ferroce_driver::{Event, Opcode, Operation, Psn, QpState, Transport, WorkCompletion};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

/// How often a failed queue pair looks whether its peer has left.
const RECHECK: Duration = Duration::from_millis(1);

/// Enough for the requester to copy a chunk. Waking a sleeper takes longer than the whole ring.
const LINGER: Duration = Duration::from_micros(30);

/// What is left after a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Served {
    All,
    /// Something that only time will settle.
    Later,
    More,
}

impl Served {
    pub(crate) fn rest(self) -> Option<Duration> {
        match self {
            Self::All => None,
            Self::Later => Some(RECHECK),
            Self::More => Some(Duration::ZERO),
        }
    }
}

pub(crate) struct Responder {
    receiver: Receiver,
    inbox: Option<Inbox>,
    /// It takes the inbox's place in a connection by packets.
    answerer: Option<Box<Answerer>>,
    /// The region that `skim` filled last.
    region: Writable,
    /// The next receive, if it has been looked up for a lone message. Else its length is zero.
    ready: Ready,
}

#[derive(Default)]
struct Ready {
    wr_id: u64,
    address: u64,
    region: Option<RegionId>,
    /// How much of a slot's payload it takes.
    length: u32,
}

impl Ready {
    #[inline(always)]
    fn next(receiver: &Receiver, region: &Writable) -> Self {
        let ready = receiver.peek().and_then(|(wr_id, sge)| {
            let length = sge.length.min(INLINE_BYTES as u32);
            let Run { start, region, .. } = region.find(&sge)?;
            Some(Self { wr_id, address: start as u64, region, length })
        });
        ready.unwrap_or_default()
    }
}

/// One connection's inbox. A queue pair that is connected again gets a new one.
pub(crate) struct Inbox {
    mailbox: Mailbox,
    block: Block,
    cursor: Cursor,
    /// How many messages of the slot there have been delivered.
    index: u32,
    /// The requester, once it has been looked up.
    visitor: Option<Visitor>,
    /// A relayed message failed, and those that followed it are not carried out.
    discarding: bool,
    /// A message put the queue pair in the error state, so no more are delivered.
    broken: bool,
    established: bool,
    recheck_at: Option<Instant>,
}

impl Inbox {
    pub(crate) fn new(qp: &Qp, psn: Psn) -> io::Result<Self> {
        // A slot for every receive, so that a send never waits for the target to make room.
        let slots = qp.capacity.receive_depth.max(WINDOW).next_power_of_two();
        let (block, mailbox) = Mailbox::allocate(&qp.nic.heap, slots)?;
        mailbox.head.sender.psn.store(psn.0, Relaxed);
        qp.record.face.inbox.store(block.offset(), Relaxed);
        qp.record.face.inbox_slots.store(slots, Relaxed);
        Ok(Self {
            mailbox,
            block,
            cursor: Cursor::default(),
            index: 0,
            visitor: None,
            discarding: false,
            broken: false,
            established: false,
            recheck_at: None,
        })
    }

    #[inline]
    fn publish_progress(&self, receiver: &Receiver) {
        let replies = &self.mailbox.head.replies;
        replies.receives.store(receiver.ended(), Relaxed);
        replies.progress.set(self.cursor);
    }

    /// Serves messages, up to a ring's worth. With `by` absent, it stops at a relayed one.
    #[inline]
    fn drain(
        &mut self,
        receiver: &mut Receiver,
        entries: &mut Entries,
        by: Option<Driver>,
    ) -> Served {
        let (start, mut replied, mut in_bulk) = (self.cursor, false, false);
        let served = loop {
            let Some((header, slot)) = self.cursor.peek(&self.mailbox.slots) else {
                if std::mem::take(&mut in_bulk) && self.linger(&receiver.qp) {
                    continue;
                }
                break Served::All;
            };
            let relayed = header & Flags::RELAYED.bits() != 0;
            if self.broken || (relayed && by.is_none()) {
                break Served::All;
            }
            if self.cursor.slot.wrapping_sub(start.slot) as usize == self.mailbox.slots.len()
                || (relayed && self.cursor.data.wrapping_sub(start.data) >= 8 * DATA_BYTES)
            {
                break Served::More;
            }
            if header == Flags::OFFER.bits() {
                self.visitor = self.visitor.take().or_else(|| Visitor::of(&receiver.qp));
                if let (Some(visitor), Some(Driver::Program)) = (&self.visitor, by) {
                    help::fetch(receiver, visitor, slot);
                }
                self.cursor = self.cursor.ahead(1);
                // The requester offers more only to a target that keeps up.
                self.publish_progress(receiver);
                if by == Some(Driver::Program) && !entries.is_empty() {
                    break Served::More;
                }
                continue;
            }
            let Some(message) = Message::read(&self.mailbox, header, slot, self.index) else {
                let malformed = Refusal::Invalid(Cause::Malformed);
                self.broken = refuse(receiver, entries, malformed, None);
                (self.cursor, self.index) = (self.cursor.ahead(1), 0);
                continue;
            };
            let (sequence, opcode) = (self.cursor.slot, message.opcode);
            self.index += 1;
            if self.index >= message::count(header) {
                self.index = 0;
                self.cursor.advance(message.data_range());
            }
            if !relayed {
                if let Err(refusal) = deliver(receiver, entries, &message) {
                    self.broken = refuse(receiver, entries, refusal, Some(opcode));
                }
                continue;
            }

            // The copy hides the wait for the next slot.
            cache::prefetch(self.cursor.slot(&self.mailbox.slots));
            let replies = &self.mailbox.head.replies;
            let reliable = receiver.qp.transport == Transport::Rc;
            if message.flags.contains(Flags::RESTART) || (!reliable && message.chunk.offset == 0) {
                self.discarding = false;
                replies.failure.store(0, Relaxed);
            }
            let (piece, data) = message.piece();
            if !self.discarding
                // SAFETY: a message's data lies within its request and within the inbox.
                && let Err(refusal) = unsafe { execute::carry_out(receiver, entries, &piece, data) }
            {
                self.discarding = true;
                self.broken = refuse(receiver, entries, refusal, Some(opcode));
                if reliable {
                    let failure = u64::from(sequence) << 32 | u64::from(refusal.reply().to_bits());
                    replies.failure.store(failure, Relaxed);
                } else if self.broken {
                    // The requester is told of no failure, and would go on to write directly.
                    receiver.qp.close_gate();
                }
            }
            replies.polled.store((by == Some(Driver::Program)).into(), Relaxed);
            self.publish_progress(receiver);
            replied = true;
            in_bulk = by != Some(Driver::Program) && message.chunk.length as usize == RELAYED_BYTES;
        };
        if self.cursor != start || self.broken {
            self.publish_progress(receiver);
            // The agent may have been called because the requester waits for room.
            if replied || by == Some(Driver::Agent) {
                self.announce_replies(&receiver.qp);
            }
            if self.broken {
                // Only now, or the requester could find the gate closed and no reply.
                receiver.qp.fail();
            }
        }
        served
    }

    /// Waits a moment for the next chunk of a large transfer, and says whether it came.
    #[cold]
    fn linger(&mut self, qp: &Qp) -> bool {
        self.announce_replies(qp);
        let start = Instant::now();
        while self.cursor.peek(&self.mailbox.slots).is_none() {
            if start.elapsed() > LINGER {
                return false;
            }
            std::hint::spin_loop();
        }
        true
    }

    fn announce_replies(&mut self, qp: &Qp) {
        if self.visitor.is_none() {
            self.visitor = Visitor::of(qp);
        }
        if let Some(Visitor { peer, qp, .. }) = &self.visitor {
            // Pairs with the fence of a requester that lies down.
            fence(SeqCst);
            peer.announce_replies(peer.control().qp(*qp).face.send_cq.load(Relaxed));
        }
    }
}

/// A message that the requester has checked: its payload, if any, lands, and its receive ends.
#[inline]
fn deliver(
    receiver: &mut Receiver,
    entries: &mut Entries,
    message: &Message<'_>,
) -> Result<(), Refusal> {
    if !receiver.claim() {
        return Err(Refusal::Invalid(Cause::Malformed));
    }
    if !message.flags.contains(Flags::PLACED) {
        let (piece, data) = message.piece();
        // SAFETY: a message's data lies within its request and within the inbox.
        unsafe { execute::fill(receiver, &piece, data)? };
    } else if message.opcode != Opcode::WRITE_WITH_IMMEDIATE && message.length > receiver.room() {
        return Err(Refusal::Invalid(Cause::Malformed));
    }
    receiver.end(entries, Ok(message.outcome()));
    Ok(())
}

impl Responder {
    pub(crate) fn new(qp: &Arc<Qp>) -> Self {
        Self {
            receiver: Receiver::new(qp),
            inbox: None,
            answerer: None,
            region: Writable::default(),
            ready: Ready::default(),
        }
    }

    pub(crate) fn serves(&self, qp: &Arc<Qp>) -> bool {
        Arc::ptr_eq(&self.receiver.qp, qp)
    }

    pub(crate) fn open(&mut self, inbox: Inbox) {
        inbox.publish_progress(&self.receiver);
        self.inbox = Some(inbox);
    }

    pub(crate) fn take_packets(&mut self, answerer: Box<Answerer>) {
        self.answerer = Some(answerer);
    }

    #[inline]
    pub(crate) fn answerer(&mut self) -> Option<(&mut Answerer, &mut Receiver)> {
        Some((self.answerer.as_mut()?, &mut self.receiver))
    }

    pub(crate) fn receiver(&mut self) -> &mut Receiver {
        &mut self.receiver
    }

    pub(crate) fn next_psn(&self) -> Option<Psn> {
        let of_inbox =
            self.inbox.as_ref().map(|inbox| Psn(inbox.mailbox.head.sender.psn.load(Relaxed)));
        self.answerer.as_ref().map(|answerer| answerer.responder.next_psn()).or(of_inbox)
    }

    #[inline]
    pub(crate) fn has_message(&self) -> bool {
        self.inbox.as_ref().is_some_and(|inbox| inbox.cursor.peek(&inbox.mailbox.slots).is_some())
    }

    pub(crate) fn set_watched(&self, watched: bool) {
        self.receiver.qp.record.face.watched.store(watched.into(), Relaxed);
        // Pairs with the requester's fence: it sees this, or the next look sees its message.
        fence(SeqCst);
    }

    /// Delivers small or placed messages, and puts their completions straight into `into`, for as
    /// long as that takes no second thought. Returns how many, or `None` if it has to be served.
    #[inline(always)]
    pub(crate) fn skim(&mut self, into: &mut [WorkCompletion]) -> Option<usize> {
        let Some(inbox) = &mut self.inbox else { return Some(0) };
        let (cursor, slots) = (inbox.cursor, &*inbox.mailbox.slots);
        let found = cursor.peek(slots);
        if self.ready.length == 0
            && found
                .is_none_or(|(header, _)| header == PLAIN && cursor.ahead(1).peek(slots).is_none())
        {
            self.ready = Ready::next(&self.receiver, &self.region);
        }
        let Some((header, slot)) = found else { return Some(0) };
        let (length, qp) = (slot.pair(0).0, &*self.receiver.qp);
        let fits = length.wrapping_sub(1) < std::mem::take(&mut self.ready.length);
        let ([completion, ..], true) =
            (&mut *into, fits && header == PLAIN && qp.is_ready_to_send())
        else {
            return self.skim_many(into);
        };
        let from = Run::stable(message::inline_payload(slot), length as usize);
        let to = Run { start: self.ready.address as *mut u8, region: self.ready.region, ..from };
        // SAFETY: as in `skim_many`.
        unsafe { to.scatter(0, from) }.ok()?;
        let outcome = Outcome::new(Operation::RECEIVE, length);
        outcome.report(completion, self.ready.wr_id, qp.number, Fault::NONE);
        inbox.cursor = inbox.cursor.ahead(1);
        self.receiver.end_polled(1, length.into());
        inbox.publish_progress(&self.receiver);
        Some(1)
    }

    #[inline(never)]
    fn skim_many(&mut self, into: &mut [WorkCompletion]) -> Option<usize> {
        let (receiver, inbox) = (&mut self.receiver, self.inbox.as_mut()?);
        let slots = &*inbox.mailbox.slots;
        let (mut header, mut slot) = inbox.cursor.peek(slots)?;
        let (qp, first) = (&*receiver.qp, receiver.ended());
        let ring = receiver.own_ring().filter(|_| qp.is_ready_to_send())?;
        let (mut count, mut bytes) = (0, 0);
        let (mut cursor, mut index) = (inbox.cursor, inbox.index);
        for completion in into {
            let Some((payload, outcome)) = message::read_whole(header, slot, index) else { break };
            let Some((wr_id, sge)) = ring.first(first.wrapping_add(count)) else { break };
            let to = match self.region.find(&sge) {
                Some(to) => to,
                None => {
                    let table = qp.receive_cq.keys_for_responding();
                    self.region = table.writable(qp.scope.pd, sge.lkey).unwrap_or_default();
                    let Some(to) = self.region.find(&sge) else { break };
                    to
                }
            };
            let is_write =
                payload.length == 0 && outcome.operation == Operation::RECEIVE_WRITE.0 as u8;
            // SAFETY: the payload is within the slot. The region was checked under the completion
            // queue's lock, and a deregistration since would have made us forget it.
            let land = || unsafe { to.scatter(0, payload) };
            if (outcome.length > sge.length && !is_write) || land().is_err() {
                break;
            }
            outcome.report(completion, wr_id, qp.number, Fault::NONE);
            (count, bytes, index) = (count + 1, bytes + u64::from(outcome.length), index + 1);
            if index >= message::count(header) {
                (cursor, index) = (cursor.ahead(1), 0);
                let Some(next) = cursor.peek(slots) else { break };
                (header, slot) = next;
                cache::prefetch(cursor.ahead(1).slot(slots));
            }
        }
        if count == 0 {
            return None;
        }
        (inbox.cursor, inbox.index) = (cursor, index);
        receiver.end_polled(count, bytes);
        inbox.publish_progress(receiver);
        Some(count as usize)
    }

    /// Forgets what `skim` has checked.
    pub(crate) fn forget(&mut self) {
        (self.region, self.ready) = Default::default();
    }

    #[inline(never)]
    pub(crate) fn serve(&mut self, entries: &mut Entries, by: Driver) -> Served {
        self.ready.length = 0;
        let qp = &self.receiver.qp;
        let (state, Some(inbox)) = (qp.state(), &mut self.inbox) else {
            return self.wind_down(entries);
        };
        match state {
            QpState::Error | QpState::Reset => return self.wind_down(entries),
            QpState::ReadyToReceive
                if !inbox.established && inbox.mailbox.head.sender.greeted.load(Relaxed) != 0 =>
            {
                inbox.established = true;
                qp.events.push(Event::CommunicationEstablished(qp.number));
            }
            _ => {}
        }
        let served = inbox.drain(&mut self.receiver, entries, Some(by));
        if inbox.broken { self.wind_down(entries) } else { served }
    }

    /// In the error state, flushes the receives as soon as the peer can no longer fill them.
    #[cold]
    fn wind_down(&mut self, entries: &mut Entries) -> Served {
        let qp = &self.receiver.qp;
        if qp.state() != QpState::Error {
            return Served::All;
        }
        if let Some(inbox) = &mut self.inbox {
            qp.close_gate();
            if let Some(visitor) = Visitor::of(qp).filter(|visitor| visitor.is_inside(None)) {
                let now = Instant::now();
                // A peer that runs is out again before it is worth asking the kernel about it.
                let due = inbox.recheck_at.get_or_insert(now + RECHECK);
                if now < *due {
                    return Served::Later;
                }
                *due = now + RECHECK;
                if visitor.presence(None) != Presence::Gone {
                    return Served::Later;
                }
            }
            self.close(entries);
        }
        self.receiver.flush(entries);
        Served::All
    }

    /// Delivers the sends that have completed at their sender, and gives up the inbox.
    fn close(&mut self, entries: &mut Entries) {
        let Some(mut inbox) = self.inbox.take() else { return };
        inbox.drain(&mut self.receiver, entries, None);
        let qp = &self.receiver.qp;
        if let Some(visitor) = Visitor::of(qp) {
            qp.nic.retired.keep(visitor, None, Arc::new(inbox.block));
        }
    }

    /// For the reset state.
    pub(crate) fn clear(&mut self, entries: &mut Entries) {
        self.forget();
        self.answerer = None;
        self.close(entries);
        self.receiver.clear(entries);
    }
}
