//! The requester's half of a bounced request: cuts the request into chunks, and reads the replies.
//!
//! The reply to a message is the responder's progress past that message. The responder writes down a
//! failure before it moves on, and then discards messages until the requester restarts.

use super::message::{self, Chunk, Flags, Place};
use super::remote_qp::RemoteQp;
use super::stream::LONGEST_SILENCE;
use crate::core::data_path::{Progress, Step, Wait};
use crate::core::wqe::Wqe;
use crate::path::{Outstanding, Qp};
use crate::roce::may_start;
use crate::shm::ring::Cursor;
use crate::shm::sleep::Urgency;
use crate::sys::prefetch::prefetch;
use crate::wc_error::{Cause, WcError};
use ferroce_driver::{SendFlags, Status, Transport};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// The most messages in flight. A ring has at least this many slots.
pub(super) const WINDOW: u32 = 128;
/// The most bytes in one chunk. Each chunk costs both sides a few cache misses.
pub(super) const CHUNK_BYTES: usize = 128 << 10;
/// With this many messages in flight, a requester invites its peer to a stream.
const INVITING_MESSAGES: u32 = 4;
/// How far ahead the slots of a stream are fetched into the cache.
pub(super) const SLOTS_AHEAD: u32 = 8;

const MALFORMED: WcError = WcError::new(Status::BAD_RESPONSE, Cause::Malformed);

/// A message that waits for its reply.
#[derive(Clone, Copy, Default)]
struct Unanswered {
    chunk: Chunk,
    place: Place,
    ends_request: bool,
    /// Whether the reply leaves a result in the chunk.
    fetches: bool,
}

/// What kind of messages are in flight.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Flight {
    /// Requests that need the peer's process.
    #[default]
    Needed,
    /// Requests of a stream, which may be withdrawn.
    Streamed,
    /// The messages of a stream that the peer had claimed when the rest were withdrawn.
    Claimed,
}

pub(super) struct BounceState {
    /// By sequence number.
    messages: [Unanswered; WINDOW as usize],
    /// The sequence number of the oldest message in flight.
    oldest: u32,
    in_flight: u32,
    flight: Flight,
    /// How many bounced messages the ring has had, which wraps.
    sent: u32,
    /// The offset of the next chunk of the newest request, while that request is not all sent.
    next_offset: Option<u32>,
    /// The reads and atomics that are in flight.
    rd_atomic: usize,
}

impl BounceState {
    pub(super) fn new(sent: u32) -> Self {
        let (oldest, in_flight, flight, next_offset, rd_atomic) = Default::default();
        let messages = [Unanswered::default(); _];
        Self { messages, oldest, in_flight, flight, sent, next_offset, rd_atomic }
    }

    /// Whether any request is in flight.
    #[inline(always)]
    pub(super) fn is_busy(&self) -> bool {
        self.in_flight > 0 || self.next_offset.is_some() || self.flight == Flight::Claimed
    }

    /// Whether the requests in flight are those of a stream, and can still be withdrawn.
    #[inline(always)]
    pub(super) fn is_streamed(&self) -> bool {
        self.flight == Flight::Streamed
    }

    #[inline(always)]
    pub(super) fn is_all_sent(&self) -> bool {
        self.next_offset.is_none()
    }

    /// The oldest message in flight, if the responder has passed that message on its way to `answered`.
    #[inline(always)]
    fn oldest_answered(&self, answered: u32) -> Option<Unanswered> {
        let is_answered = self.in_flight > 0 && answered.wrapping_sub(self.oldest) as i32 > 0;
        is_answered.then(|| self.messages[(self.oldest % WINDOW) as usize])
    }
}

impl RemoteQp {
    /// Starts a request, and sends as much of it as fits. The hazard must hold the ring.
    #[inline(always)]
    pub(super) fn bounce(&mut self, qp: &Qp, wqe: Wqe<'_>, max_rd_atomic: u8) -> Step {
        let (opcode, is_fenced) = (wqe.opcode, wqe.flags.contains(SendFlags::FENCE));
        if self.bounce.flight == Flight::Needed
            && self.bounce.in_flight >= INVITING_MESSAGES
            && !opcode.is_send()
            && self.stream.ask()
        {
            self.wake_progress_thread();
        }
        let (is_busy, flight) = (self.bounce.is_busy(), self.flight());
        // The reads of a stream stand for direct reads, which have no limit.
        let max_rd_atomic = if flight == Flight::Streamed { u8::MAX } else { max_rd_atomic };
        if self.bounce.next_offset.is_some()
            || (is_busy && flight != self.bounce.flight)
            || !may_start(opcode, is_fenced, self.bounce.rd_atomic, max_rd_atomic)
        {
            return Step::Wait(Wait::Replies);
        }
        if self.budget.is_spent(qp) {
            return Step::Wait(Wait::NextTurn);
        }
        self.bounce.flight = flight;
        // A send with invalidate withdraws a key without waiting for this requester's hazard.
        self.guard.forget_grant();
        match self.send_chunk(qp, wqe, if is_busy { 0 } else { self.copied as u32 }) {
            Ok(true) => {}
            Ok(false) => return Step::Wait(Wait::Replies),
            Err(error) => return Step::Fail(error),
        }
        self.bounce.rd_atomic += usize::from(opcode.fetches());
        qp.record.sends.relayed.add(1);
        if self.bounce.next_offset.is_some() {
            // An error comes again in `send_rest`, which can wait until the request is the oldest.
            _ = self.send_chunks(qp, wqe);
        }
        Step::InFlight
    }

    #[inline(always)]
    fn flight(&self) -> Flight {
        if self.stream.is_on() { Flight::Streamed } else { Flight::Needed }
    }

    #[inline(never)]
    fn send_chunks(&mut self, qp: &Qp, wqe: Wqe<'_>) -> Result<(), WcError> {
        while let Some(offset) = self.bounce.next_offset {
            self.announce();
            if self.budget.is_spent(qp) || !self.send_chunk(qp, wqe, offset)? {
                break;
            }
        }
        Ok(())
    }

    /// Goes on with the newest request, if that is not all sent.
    #[inline(always)]
    pub(super) fn send_rest(&mut self, qp: &Qp, outstanding: &Outstanding) -> Result<(), WcError> {
        if self.bounce.next_offset.is_none() || !self.guard.enter(&self.peer, 0) {
            return Ok(());
        }
        let newest = outstanding.in_flight() - 1;
        let sent = outstanding.with_wqe(qp, newest, |wqe| self.send_chunks(qp, wqe));
        // A request must not fail before the requests in front of it have completed.
        if newest == 0 { sent } else { Ok(()) }
    }

    /// Says whether the ring had room.
    #[inline(always)]
    fn send_chunk(&mut self, qp: &Qp, wqe: Wqe<'_>, offset: u32) -> Result<bool, WcError> {
        let (place, rest) = (Place::of(wqe), wqe.sgl.len() - offset as usize);
        let length = rest.min(CHUNK_BYTES) as u32;
        let Some(position) = self.reserve_chunk(if place == Place::Data { length } else { 0 })
        else {
            return Ok(false);
        };
        let (chunk, slot, fetches) = (
            Chunk { position, length, offset },
            self.producer.next().slot(&self.ring.slots),
            wqe.opcode.fetches(),
        );
        let is_streamed = self.bounce.is_streamed();
        match is_streamed {
            true => self.prefetch_slots(),
            // The copy hides the wait for this cache line.
            false => prefetch(&self.ring.head.replies),
        }
        let mut flags = Flags::BOUNCED | place.flags();
        flags.set(Flags::RESTART, !self.bounce.is_busy());
        message::describe(slot, wqe);
        message::describe_chunk(slot, wqe, chunk);
        if !fetches {
            let data = place.bytes(&self.ring, slot, chunk).ok_or(MALFORMED)?;
            self.bypass.copy(
                data.len(),
                #[inline(always)]
                move |stores| wqe.sgl.gather(offset as usize, data, stores),
            )?;
        }
        let (sequence, ends_request) = (self.producer.next().slot, length as usize == rest);
        let header = message::header(wqe, flags);
        self.producer.publish(&self.ring.slots, header, place.extent(chunk));

        let state = &mut self.bounce;
        self.stream.count(length, !state.is_busy() && ends_request);
        state.messages[(sequence % WINDOW) as usize] =
            Unanswered { chunk, place, ends_request, fetches };
        state.oldest = sequence.wrapping_sub(state.in_flight);
        (state.in_flight, state.sent) = (state.in_flight + 1, state.sent.wrapping_add(1));
        state.next_offset = (!ends_request).then_some(offset + length);
        self.budget.spend(qp, length as usize);
        // Where the peer's program polls, waking its progress thread would only get in the way.
        if !is_streamed && self.ring.head.replies.polled.load(Relaxed) == 0 {
            self.urgency = Urgency::Now;
        }
        // A server that spins on the ring needs no announcement. If the server has just left, it looks
        // once more, and the requester withdraws a message that even that look has missed.
        let is_watched = self.guard.context.watched.load(Relaxed) != 0;
        if !(is_streamed && is_watched && self.stream.is_served() && message::is_one_sided(header))
        {
            self.note_message(true);
        }
        Ok(true)
    }

    #[inline(always)]
    fn reserve_chunk(&mut self, length: u32) -> Option<u32> {
        if self.bounce.in_flight == WINDOW {
            return None;
        }
        self.producer.reserve(&self.ring.slots, length, || {
            let progress = self.ring.head.replies.progress.get();
            // A chunk that the responder is done with may hold a result that has not been read yet.
            match self.bounce.oldest_answered(progress.slot) {
                Some(message) => Cursor { slot: self.bounce.oldest, data: message.chunk.position },
                None => progress,
            }
        })
    }

    /// Whether the responder has answered the oldest message in flight.
    pub(super) fn has_replies(&self) -> bool {
        self.bounce.oldest_answered(self.ring.head.replies.progress.get().slot).is_some()
    }

    /// Spins for the next reply of a stream, and says whether one came. A post waits like this for room
    /// in the ring, so that it leaves no request for later that a system call would have carried out.
    pub(super) fn await_reply(&mut self) -> bool {
        self.announce();
        let start = Instant::now();
        while !self.has_replies() {
            if self.stream.is_abandoned() || start.elapsed() > LONGEST_SILENCE {
                return false;
            }
            std::hint::spin_loop();
        }
        true
    }

    /// Ends a stream, and takes back the messages that the responder has not claimed.
    #[cold]
    pub(super) fn withdraw(&mut self) {
        self.stream.end_for_withdrawal(self.producer.next().slot);
        // The responder must pass the withdrawn messages before there can be another stream.
        self.note_message(true);
        let state = &mut self.bounce;
        state.in_flight -= self.ring.head.claims.withdraw(state.sent).min(state.in_flight);
        (state.flight, state.next_offset) = (Flight::Claimed, None);
    }

    /// Reads the replies to the oldest request. Gives the request's length once it has succeeded.
    #[inline(always)]
    pub(super) fn read_replies(
        &mut self,
        qp: &Qp,
        outstanding: &mut Outstanding,
    ) -> Result<u32, Progress> {
        // In this order, so that the replies of a peer that has since closed are not missed.
        let is_open = self.guard.is_open(&self.peer);
        let replies = &self.ring.head.replies;
        let (answered, failure) = (replies.progress.get(), replies.failure.load(Relaxed));
        let mut has_advanced = false;
        while let Some(message) = self.bounce.oldest_answered(answered.slot) {
            let at = Cursor { slot: self.bounce.oldest, ..answered };
            if failure as u32 != 0 && (failure >> 32) as u32 == at.slot {
                return Err(self.refusal(WcError::from_bits(failure as u32)));
            }
            let Unanswered { chunk, place, ends_request, fetches } = message;
            if fetches {
                if answered.slot.wrapping_sub(at.slot) > SLOTS_AHEAD {
                    prefetch(at.ahead(SLOTS_AHEAD).slot(&self.ring.slots));
                }
                let result = place.bytes(&self.ring, at.slot(&self.ring.slots), chunk);
                let result = result.ok_or(Progress::Failed(MALFORMED))?;
                let scatter = |wqe: Wqe<'_>| wqe.sgl.scatter(chunk.offset as usize, result);
                outstanding.with_wqe(qp, 0, scatter).map_err(Progress::Failed)?;
            }
            let (state, end) = (&mut self.bounce, chunk.offset + chunk.length);
            (state.oldest, state.in_flight) = (state.oldest.wrapping_add(1), state.in_flight - 1);
            if ends_request {
                (state.rd_atomic, self.copied) = (state.rd_atomic - usize::from(fetches), 0);
                // The number is current if nothing is in flight any more, and only then is it used.
                self.receives.restart_at(replies.receives.load(Relaxed));
                if outstanding.in_flight() == 1 {
                    state.flight = Flight::Needed;
                    self.stream.end_if_lone();
                }
                return Ok(end);
            }
            outstanding.retry.reset();
            has_advanced = true;
            // On UC, the peer answers for a chunk that it has discarded, too.
            if qp.transport == Transport::Rc {
                self.copied = end as usize;
            }
            if fetches && self.bounce.next_offset.is_some() {
                // The freed room is used at once, or the two sides would take turns at copying.
                break;
            }
        }
        Err(match () {
            _ if has_advanced => Progress::Advanced,
            _ if self.bounce.flight == Flight::Claimed && self.bounce.in_flight == 0 => {
                (self.bounce.flight, self.bounce.rd_atomic) = (Flight::Needed, 0);
                Progress::Withdrawn
            }
            _ if is_open => Progress::Stalled(Wait::Replies),
            _ => Progress::Stalled(Wait::Peer(self.guard.why_closed(&self.peer))),
        })
    }

    #[cold]
    fn refusal(&self, error: WcError) -> Progress {
        match error.status() {
            Status::RNR_RETRY_EXCEEDED => Progress::Discarded(self.rnr_wait()),
            Status::SUCCESS => Progress::Failed(MALFORMED),
            _ => Progress::Failed(error),
        }
    }
}
