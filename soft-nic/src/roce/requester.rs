//! The sending half of a connection: cuts requests into packets.
//!
//! Packets are numbered with 64 bits here, of which the wire has the low 24. A read takes a number
//! for each packet of its answer.

use super::opcode::Code;
use super::pace::{RoundTrip, Thrift, Window};
use super::packet::Header;
use super::recovery::Recovery;
use super::tally::Count;
use super::{Payload, Sink, packets};
use crate::fault::Fault;
use ferroce_driver::timers::ack_timeout;
use ferroce_driver::{Opcode, Psn, QpAttributes, QpNumber, SendFlags, Transport};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A long read is asked for in parts of so many packets, so that its answer keeps to the window.
pub(super) const READ_PACKETS: u64 = 30;
/// The most packets in one turn. Only UC, which has no window, comes near it.
const TURN: u32 = 1024;
/// A peer in software may lose its processor for this long, so no timeout is shorter.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(32);

/// A request whose local side has been checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    pub(crate) opcode: Opcode,
    pub(crate) flags: SendFlags,
    pub(crate) length: u32,
    pub(crate) address: u64,
    pub(crate) key: u32,
    pub(crate) operands: [u64; 2],
    pub(crate) extra: u32,
}

/// The requests behind a requester. The first is the oldest that has not ended.
pub(crate) trait Requests {
    /// Reads a request's memory.
    fn gather(&mut self, index: usize, offset: u32, into: &mut Payload<'_>) -> Result<(), Fault>;
    /// Writes to the first one's.
    fn scatter(&mut self, offset: u32, from: &[u8]) -> Result<(), Fault>;
    /// The first one has succeeded.
    fn end(&mut self, length: u32);
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) work: Work,
    pub(super) first: u64,
    pub(super) end: u64,
}

/// A packet that has left, and that the requester has yet to note.
pub(crate) struct Sent {
    after: u64,
    asks: bool,
}

#[derive(Default)]
pub(super) struct Settings {
    dest_qp: QpNumber,
    pub(super) mtu_bits: u32,
    max_fetches: usize,
    pub(super) timeout: Option<Duration>,
    pub(super) retry_count: u8,
    pub(super) rnr_retry: u8,
}

/// `answered <= next <= sent <= taken`.
pub(crate) struct Requester {
    transport: Transport,
    pub(super) settings: Settings,
    pub(super) entries: VecDeque<Entry>,
    /// The first packet that is not answered.
    pub(super) answered: u64,
    /// The packet to send next, and the index of its entry.
    pub(super) next: u64,
    pub(super) cursor: usize,
    /// The first packet that has never been sent.
    pub(super) sent: u64,
    /// The first packet that no entry has.
    taken: u64,
    /// An answer is due for the packets before this.
    pub(super) asked: u64,
    /// The end of each read and atomic in flight.
    pub(super) fetches: VecDeque<u64>,
    pub(super) window: Window,
    pub(super) round_trip: RoundTrip,
    thrift: Thrift,
    depth: usize,
    pub(super) recovery: Recovery,
    /// When a packet last went out, or an answer made progress.
    pub(super) last_news: Instant,
}

impl Requester {
    /// `depth` is the most requests, and `window` the most packets, that it will have unanswered.
    pub(crate) fn new(transport: Transport, depth: u32, window: u32, now: Instant) -> Self {
        Self {
            transport,
            settings: Settings::default(),
            entries: VecDeque::with_capacity(depth as usize),
            answered: 0,
            next: 0,
            cursor: 0,
            sent: 0,
            taken: 0,
            asked: 0,
            fetches: VecDeque::with_capacity(16),
            window: Window::new(window),
            round_trip: RoundTrip::default(),
            thrift: Thrift::default(),
            depth: depth as usize,
            recovery: Recovery::default(),
            last_news: now,
        }
    }

    pub(crate) fn configure(&mut self, attributes: &QpAttributes) {
        self.settings = Settings {
            dest_qp: attributes.dest_qpn.unwrap_or_default(),
            mtu_bits: attributes.path_mtu.map_or(8, |mtu| mtu.bytes().ilog2()),
            // Adapters read 0 as 1.
            max_fetches: attributes.max_rd_atomic.unwrap_or(0).max(1).into(),
            timeout: attributes.timeout.and_then(ack_timeout).map(|t| t.max(SHORTEST_TIMEOUT)),
            retry_count: attributes.retry_count.unwrap_or(0),
            rnr_retry: attributes.rnr_retry.unwrap_or(0),
        };
    }

    /// Forgets its requests, and goes on from `psn`.
    pub(crate) fn restart(&mut self, psn: Psn) {
        self.entries.clear();
        self.fetches.clear();
        self.round_trip.spoil();
        (self.cursor, self.recovery) = (0, Recovery::default());
        [self.answered, self.next, self.sent, self.taken, self.asked] = [psn.0.into(); 5];
    }

    /// The number that the next request's first packet gets.
    pub(crate) fn next_psn(&self) -> Psn {
        Psn(self.taken as u32 & Psn::MAX.0)
    }

    /// The requests that it has been given, and has not ended.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(crate) fn push(&mut self, work: Work) {
        let first = self.taken;
        self.taken += u64::from(packets(work.length, self.settings.mtu_bits));
        self.entries.push_back(Entry { work, first, end: self.taken });
    }

    /// Says whether the program polls, and so `transmit` is called often.
    #[inline]
    pub(crate) fn set_polled(&mut self, is_polled: bool) {
        self.thrift.is_polled = is_polled;
    }

    /// Acts on its timers, and sends what it may. With `hurry`, it asks at once for the answers
    /// that it would otherwise let gather. An error is the first request's, and ends the connection.
    #[inline]
    pub(crate) fn transmit(
        &mut self,
        now: Instant,
        hurry: bool,
        requests: &mut impl Requests,
        sink: &mut impl Sink,
    ) -> Result<(), Fault> {
        if self.recovery.held_until.is_some_and(|until| now < until) {
            return Ok(());
        }
        // A new packet does the work of a probe.
        let has_news = self.next == self.sent && self.may_send();
        if self.recovery.timeout_at.is_some_and(|at| now >= at) {
            self.time_out(sink)?;
        } else if !has_news && self.answered < self.next && now >= self.probe_at() {
            self.probe(now, requests, sink);
        }
        for _ in 0..TURN {
            if !self.may_send() {
                break;
            }
            match self.send_next(now, requests, sink) {
                Ok(()) => {}
                Err(fault) if self.cursor == 0 => return Err(fault),
                // It must not end before the requests in front of it.
                Err(_) => break,
            }
        }
        let has_stopped = self.owed_at().is_some_and(|at| now >= at);
        if has_stopped && self.thrift.is_polled {
            self.thrift.stalled();
        }
        if (hurry || has_stopped || self.next < self.taken)
            && self.asked.max(self.answered) < self.next
        {
            self.ask_again(now, requests, sink);
        }
        Ok(())
    }

    /// When to ask for the answers that it has spared itself.
    #[inline]
    pub(super) fn owed_at(&self) -> Option<Instant> {
        let wait = || if self.thrift.is_polled { self.round_trip.mean() } else { Duration::ZERO };
        (self.thrift.is_owing && self.asked.max(self.answered) < self.next)
            .then(|| self.last_news + wait())
    }

    #[inline]
    fn limit(&self) -> u64 {
        if self.recovery.held_until.is_some() { 1 } else { self.window.packets().into() }
    }

    #[inline]
    fn may_send(&self) -> bool {
        self.entries
            .get(self.cursor)
            .is_some_and(|entry| self.admits(&entry.work, self.next == entry.first))
    }

    /// Whether the window and the reads in flight leave room for a packet of `work`.
    #[inline(always)]
    fn admits(&self, work: &Work, is_first: bool) -> bool {
        let in_flight = self.next - self.answered;
        let is_fenced = work.flags.contains(SendFlags::FENCE) && is_first;
        let most_fetches = match work.opcode.fetches() {
            _ if is_fenced => 1,
            true => self.settings.max_fetches,
            false => usize::MAX,
        };
        in_flight < self.limit() && self.fetches.len() < most_fetches
    }

    #[inline]
    fn send_next(
        &mut self,
        now: Instant,
        requests: &mut impl Requests,
        sink: &mut impl Sink,
    ) -> Result<(), Fault> {
        let entry @ Entry { end, work: Work { length, .. }, .. } = self.entries[self.cursor];
        if end - self.next > 2 {
            self.send_middle(&entry, requests, sink);
        }
        let asks = self.asks(&entry, self.taken, self.entries.len());
        let after = self.send(&entry, self.cursor, self.next, asks, requests, sink)?;
        if self.next < self.sent {
            sink.count(Count::Retransmitted);
        }
        self.note_sent(now, Sent { after, asks });
        if self.transport != Transport::Rc {
            self.answered = self.next;
            if self.next == end {
                self.end_first(length, requests);
            }
        }
        Ok(())
    }

    /// Sends the packets from the middle of a message that are new and ask for nothing, and so differ
    /// only in their numbers and payloads. It leaves the one after them, and any fault, to its caller.
    #[inline(never)]
    fn send_middle(&mut self, entry: &Entry, requests: &mut impl Requests, sink: &mut impl Sink) {
        let (Entry { work, first, end }, bits) = (*entry, self.settings.mtu_bits);
        let is_new = self.transport == Transport::Rc && self.next == self.sent;
        if !is_new || work.opcode.fetches() || self.next == first {
            return;
        }
        // The packets at which `asks` would say yes.
        let unasked_end = self.asked.max(self.answered) + self.limit().div_ceil(2);
        let stop = end.min(unasked_end).min(self.answered + self.limit()) - 1;
        let code = Code::of_request(Transport::Rc, work.opcode, false, false);
        sink.expect_run(self.next as u32, stop.saturating_sub(self.next) as usize, 1 << bits);
        while self.next < stop {
            let header = Header::new(code, self.settings.dest_qp, self.next as u32);
            let offset = ((self.next - first) << bits) as u32;
            let sent =
                sink.send(&header, 1 << bits, |into| requests.gather(self.cursor, offset, into));
            if sent.is_err() {
                break;
            }
            self.next += 1;
        }
        self.sent = self.next;
    }

    /// As `push` for a send or a write, but first sends it if it is one RC packet and its turn has
    /// come. It needs no clock. `note_sent` must follow, and `transmit` in any case.
    #[inline(always)]
    pub(crate) fn send_ahead(
        &mut self,
        work: Work,
        requests: &mut impl Requests,
        sink: &mut impl Sink,
    ) -> Option<Sent> {
        let is_next = self.next == self.taken && self.next == self.sent;
        let is_free = self.transport == Transport::Rc && self.recovery.held_until.is_none();
        let mut sent = None;
        if is_next
            && is_free
            && packets(work.length, self.settings.mtu_bits) == 1
            && self.admits(&work, true)
        {
            let entry = Entry { work, first: self.next, end: self.next + 1 };
            let asks = self.asks(&entry, entry.end, self.entries.len() + 1);
            let after = self.send(&entry, self.cursor, self.next, asks, requests, sink);
            sent = after.ok().map(|after| Sent { after, asks });
        }
        self.push(work);
        sent
    }

    /// Whether the next packet asks for an answer. It is `entry`'s, and with that there are `count`
    /// requests, which end before the packet `taken`.
    #[inline(always)]
    fn asks(&mut self, Entry { end, work, .. }: &Entry, taken: u64, count: usize) -> bool {
        let sequence = self.next;
        let unasked = sequence + 1 - self.asked.max(self.answered);
        let is_signaled = sequence + 1 == *end && work.flags.contains(SendFlags::SIGNALED);
        let goes_on = sequence == self.sent && sequence + 1 == taken && self.answered < sequence;
        let is_spared =
            self.thrift.spares(goes_on) && unasked < Thrift::SPACING && count < self.depth / 2;
        self.thrift.is_owing |= is_signaled && is_spared;
        self.transport == Transport::Rc
            && (work.opcode.fetches()
                || (is_signaled && !is_spared)
                || unasked >= self.limit().div_ceil(2)
                || sequence + 1 - self.answered >= self.limit())
    }

    #[inline(always)]
    pub(crate) fn note_sent(&mut self, now: Instant, Sent { after, asks }: Sent) {
        let (sequence, Entry { end, work, .. }) = (self.next, &self.entries[self.cursor]);
        if work.opcode.fetches() {
            self.fetches.push_back(after);
        }
        self.cursor += usize::from(after == *end);
        (self.next, self.last_news) = (after, now);
        if asks {
            self.note_asking(now);
        }
        if asks && sequence >= self.sent {
            self.round_trip.sent(sequence, now);
        }
        self.sent = self.sent.max(after);
    }

    #[inline]
    pub(super) fn end_first(&mut self, length: u32, requests: &mut impl Requests) {
        self.entries.pop_front();
        self.cursor = self.cursor.saturating_sub(1);
        requests.end(length);
    }

    #[inline]
    pub(super) fn note_asking(&mut self, now: Instant) {
        (self.asked, self.thrift.is_owing) = (self.next, false);
        if self.recovery.timeout_at.is_none() {
            self.start_timeout(now);
        }
    }

    #[inline]
    pub(super) fn start_timeout(&mut self, now: Instant) {
        self.recovery.timeout_at = self.settings.timeout.map(|timeout| now + timeout);
    }

    /// Sends the packet `sequence` of an entry, and returns the number of the one after it.
    #[inline(always)]
    pub(super) fn send(
        &self,
        Entry { work, first, end }: &Entry,
        index: usize,
        sequence: u64,
        asks: bool,
        requests: &mut impl Requests,
        sink: &mut impl Sink,
    ) -> Result<u64, Fault> {
        let bits = self.settings.mtu_bits;
        // A read that is asked for again must lie within the part that was asked for before.
        let after = match work.opcode {
            Opcode::READ => {
                (first + (sequence - first + 1).next_multiple_of(READ_PACKETS)).min(*end)
            }
            _ => sequence + 1,
        };
        let offset = ((sequence - first) << bits) as u32;
        let bytes = (work.length - offset).min(((after - sequence) << bits) as u32);
        let code = Code::of_request(self.transport, work.opcode, sequence == *first, after == *end);
        let [operand, swap] = work.operands;
        let takes_receive = work.opcode.is_send() || work.opcode == Opcode::WRITE_WITH_IMMEDIATE;
        let (swap_or_add, compare) =
            if work.opcode == Opcode::COMPARE_AND_SWAP { (swap, operand) } else { (operand, 0) };
        let header = Header {
            solicited: after == *end && takes_receive && work.flags.contains(SendFlags::SOLICITED),
            ack_request: asks,
            address: work.address.wrapping_add(offset.into()),
            // No key is checked for no bytes, and rxe repeats an empty read only if its key is 0.
            key: if work.length == 0 { 0 } else { work.key },
            length: if work.opcode == Opcode::READ { bytes } else { work.length },
            swap_or_add,
            compare,
            extra: Header::swap_extra(code, work.extra),
            ..Header::new(code, self.settings.dest_qp, sequence as u32)
        };
        match work.opcode.fetches() {
            true => sink.send_bare(&header),
            false => {
                sink.send(&header, bytes as usize, |into| requests.gather(index, offset, into))?
            }
        }
        Ok(after)
    }
}
