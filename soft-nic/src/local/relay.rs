//! The requester's half of relaying: cuts requests into chunks, and reads the replies.
//!
//! The reply to a message is the responder's progress past it. After a failure, which it writes
//! down first, the responder discards messages until the requester restarts.

use super::link::Link;
use super::message::{self, Chunk, Flags, INLINE_BYTES};
use crate::cache;
use crate::fault::{Cause, Fault};
use crate::queue_pair::Qp;
use crate::queue_pair::step::{Step, Wait};
use crate::shared::ring::Cursor;
use crate::shared::sleep::Urgency;
use crate::spans::{Local, Run, Spans};
use ferroce_driver::{SendFlags, SendRequest, Status};
use std::sync::atomic::Ordering::Relaxed;

/// Messages in flight at most. An inbox has at least this many slots.
pub(super) const WINDOW: u32 = 64;

/// The most in one chunk. Each costs both sides a few cache misses.
pub(super) const RELAYED_BYTES: usize = 128 << 10;

pub(super) struct Relay {
    /// The messages in flight, by sequence number, each with whether it ends its request.
    chunks: [(Chunk, bool); WINDOW as usize],
    in_flight: u32,
    /// How much is sent of a request that did not fit the inbox at once.
    sent: Option<u32>,
    /// Reads and atomics that have started and not ended.
    fetches: u8,
}

impl Default for Relay {
    fn default() -> Self {
        let unused = (Chunk { position: 0, length: 0, offset: 0 }, false);
        Self { chunks: [unused; WINDOW as usize], in_flight: 0, sent: None, fetches: 0 }
    }
}

impl Relay {
    #[inline]
    pub(super) fn is_working(&self) -> bool {
        self.in_flight > 0 || self.sent.is_some()
    }

    pub(super) fn is_mid_request(&self) -> bool {
        self.sent.is_some()
    }

    /// The oldest message in flight, given where the next will go.
    fn oldest(&self, next: Cursor) -> Option<(u32, Chunk, bool)> {
        let sequence = next.slot.wrapping_sub(self.in_flight);
        let (chunk, last) = self.chunks[(sequence % WINDOW) as usize];
        (self.in_flight > 0).then_some((sequence, chunk, last))
    }
}

impl Link {
    /// Sends as much of a request as fits. The visit must be marked.
    ///
    /// # Safety
    /// `spans` must be the request's checked local side.
    pub(super) unsafe fn relay(
        &mut self,
        qp: &Qp,
        request: &SendRequest,
        spans: &Spans,
        max_fetches: u8,
    ) -> Step {
        let (length, fetches) = (spans.len(), request.opcode.fetches());
        if self.relay.sent.is_none()
            && ((fetches && self.relay.fetches >= max_fetches)
                || (request.flags.contains(SendFlags::FENCE) && self.relay.fetches > 0))
        {
            return Step::Wait(Wait::Replies);
        }
        self.ahead.count = 0;
        let inline = request.opcode.is_send() && length <= INLINE_BYTES;
        loop {
            let offset = self.relay.sent.unwrap_or(0);
            let here =
                if inline { 0 } else { (length - offset as usize).min(RELAYED_BYTES) as u32 };
            let Some((position, data)) = self.reserve_relayed(here) else {
                return Step::Wait(Wait::Replies);
            };
            let chunk = Chunk { position, length: here, offset };
            let slot = self.producer.next().slot(&self.inbox.slots);
            // The copy hides the wait for this line.
            cache::prefetch(&self.inbox.head.replies);
            let mut flags = Flags::RELAYED;
            flags.set(Flags::RESTART, !self.relay.is_working());
            flags.set(Flags::INLINE, inline);
            // SAFETY: the slot and that part of the data area are free, and large enough.
            let gathered = unsafe {
                if inline {
                    spans.gather(0, message::inline_payload(slot), length)
                } else {
                    message::describe_chunk(slot, request, chunk);
                    spans.gather(offset as usize, data, if fetches { 0 } else { here as usize })
                }
            };
            if let Err(fault) = gathered {
                return Step::Fail(fault);
            }
            let last = inline || (offset + here) as usize == length;
            let sequence = self.producer.next().slot;
            let header = message::describe(slot, request, length, flags);
            self.producer.publish(&self.inbox.slots, header, (!inline).then_some((position, here)));

            let relay = &mut self.relay;
            let whole = if inline { Chunk { length: length as u32, ..chunk } } else { chunk };
            relay.chunks[(sequence % WINDOW) as usize] = (whole, last);
            relay.in_flight += 1;
            relay.sent = (!last).then_some(offset + here);
            if offset == 0 {
                relay.fetches += u8::from(fetches);
                qp.record.sends.relayed.add(1);
            }
            // Where the program polls, waking its agent would only get in its way.
            if self.inbox.head.replies.polled.load(Relaxed) == 0 {
                self.urgency = Urgency::Now;
            }
            self.add_news(true);
            if last {
                return Step::InFlight;
            }
            self.announce();
        }
    }

    fn reserve_relayed(&mut self, length: u32) -> Option<(u32, *mut u8)> {
        if self.relay.in_flight == WINDOW {
            return None;
        }
        let oldest = self.relay.oldest(self.producer.next());
        let position = self.producer.reserve(&self.inbox.slots, length, || {
            let progress = self.inbox.head.replies.progress.get();
            // What the responder is done with may hold the data of a read, until we have read it.
            match oldest {
                Some((slot, chunk, _)) if progress.slot.wrapping_sub(slot) as i32 > 0 => {
                    Cursor { slot, data: chunk.position }
                }
                _ => progress,
            }
        })?;
        Some((position, self.inbox.data(position, length)?))
    }

    /// Reads the replies to `front`, the oldest request. `find` gives its local side, and
    /// `progress` is called for each chunk but the last that succeeded; then there may be more.
    pub(super) fn read_replies(
        &mut self,
        front: &SendRequest,
        find: impl Fn(&mut Spans) -> Result<(), Fault>,
        mut progress: impl FnMut(),
    ) -> Step {
        // In this order, so that the replies of a target that has since closed are not missed.
        let open = self.door.is_open(&self.peer);
        let replies = &self.inbox.head.replies;
        let answered = replies.progress.get().slot;
        let failure = replies.failure.load(Relaxed);
        while let Some((sequence, chunk, last)) = self.relay.oldest(self.producer.next())
            && answered.wrapping_sub(sequence) as i32 > 0
        {
            if failure as u32 != 0 && (failure >> 32) as u32 == sequence {
                let fault = Fault::from_bits(failure as u32);
                return match fault.status() {
                    Status::RNR_RETRY_EXCEEDED => Step::Wait(self.wait_for_receive()),
                    Status::SUCCESS => Step::Fail(MALFORMED),
                    _ => Step::Fail(fault),
                };
            }
            if front.opcode.fetches() {
                let Some(from) = self.inbox.data(chunk.position, chunk.length) else {
                    return Step::Fail(MALFORMED);
                };
                let (mut spans, from) =
                    (Spans::default(), Run::stable(from, chunk.length as usize));
                // SAFETY: the chunk is a part of this very request, whose keys `find` checks.
                let scatter = |spans: &Spans| unsafe { spans.scatter(chunk.offset as usize, from) };
                if let Err(fault) = find(&mut spans).and_then(|()| scatter(&spans)) {
                    return Step::Fail(fault);
                }
            }
            self.relay.in_flight -= 1;
            if last {
                self.relay.fetches -= u8::from(front.opcode.fetches());
                // Current if nothing is in flight any more, and only then is it used.
                self.next_receive = replies.receives.load(Relaxed);
                return Step::Done(chunk.offset + chunk.length);
            }
            progress();
            if front.opcode.fetches() && self.relay.is_mid_request() {
                // The room is used at once, or the two sides would take turns at copying.
                return Step::InFlight;
            }
        }
        if open { Step::InFlight } else { Step::Wait(Wait::Peer(self.door.why_closed(&self.peer))) }
    }

    pub(super) fn wait_for_receive(&self) -> Wait {
        Wait::Receive(self.door.face.min_rnr_timer.load(Relaxed) as u8)
    }
}

const MALFORMED: Fault = Fault::new(Status::BAD_RESPONSE, Cause::Malformed);
