//! The rules about requests in flight that use the same memory: `overlap` and `missing-fence`.
//!
//! Where it can, a rule looks at the bytes too, and keeps quiet if every order would give the same bytes.

use super::FindingKind::*;
use super::memory_rules::MOST_COMPARED;
use super::request::{EVERYWHERE, Queue, Request, RequestId, Segment, Send};
use super::spans::intersection;
use super::state::State;
use crate::core::wr::SendWr;
use crate::path::Address;
use crate::wc_error::Cause;
use ferroce_driver::{RemoteKey, SendFlags, Status};
use smallvec::SmallVec;
use std::ops::Range;

/// Programs have reads and atomics whose results they do not want share one word.
const DUMMY_BYTES: u64 = 8;

impl State {
    /// Whether filling a sink would change bytes `within` that range.
    fn would_change(&mut self, id: RequestId, within: Range<u64>) -> bool {
        let request = &self.requests[id];
        let mut checksum = |sge| self.memory.checksum(request.pd, [sge]).ok();
        request.arrivals(within).any(|(sink, shadow)| {
            checksum(sink.sge).is_some_and(|now| Some(now) != checksum(shadow))
        })
    }

    /// Comes at the post of a send request: does the request need what an earlier request has yet to bring?
    pub(super) fn check_dependence(&mut self, id: RequestId, wr: SendWr<'_, Address>) {
        let (request, is_inline) = (&self.requests[id], wr.flags.contains(SendFlags::INLINE));
        let (posted, queue, fences) =
            (request.posted.clone(), request.queue, request.send().fences);
        let ranges: SmallVec<[Range<u64>; 1]> = match is_inline {
            true => {
                wr.sges().iter().map(|sge| sge.addr..sge.addr + u64::from(sge.length)).collect()
            }
            false => request
                .segments
                .iter()
                .filter(|_| !request.is_sink)
                .map(|segment| segment.range.clone())
                .collect(),
        };
        let mut earlier = Vec::new();
        for range in &ranges {
            self.spans.overlapping(range, |_, span| {
                let sinks = span.sinks.iter().take(if span.is_scratch { 1 } else { MOST_COMPARED });
                earlier.extend(sinks.map(|sink| (*sink, span.is_scratch, range.clone())));
            });
        }
        for (sink_id, is_scratch, range) in earlier {
            let sink = &mut self.requests[sink_id];
            let is_fenced = sink.queue == queue && sink.send().fences < fences && !is_inline;
            let is_on_its_way =
                sink.shadow.is_some() && (sink.is_fetch() || sink.completion.is_some());
            if is_on_its_way
                && !is_fenced
                && (!is_scratch || sink.queue == queue)
                && sink.readers.len() < MOST_COMPARED
            {
                sink.readers.push((posted.clone(), range));
                self.check_readers(sink_id);
            }
        }
        let (Queue::Send(number), true) = (queue, wr.opcode.is_write()) else { return };
        let (sends, written) =
            (&self.qps[&number].sends, self.requests[id].send().wr.remote_bytes());
        let unfinished = sends
            .posted
            .range(sends.finished..)
            .rev()
            .take(MOST_COMPARED)
            .map(|id| &self.requests[*id]);
        let mut unfenced = unfinished.take_while(|earlier| earlier.send().fences == fences);
        if let Some(atomic) = unfenced.find(|earlier| {
            earlier.send().wr.opcode.is_atomic()
                && earlier.send().wr.remote_bytes().overlaps(&written)
        }) {
            let message = format_args!(
                "{posted} has no fence, and changes the remote word of {}, which is still in flight",
                atomic.posted
            );
            self.reporter.report(MissingFence, &[&posted, &atomic.posted], message);
        }
    }

    /// Whether a send request's source lies in the buffer of a posted receive.
    pub(super) fn sends_from_receive(&mut self, id: RequestId) -> bool {
        let (request, mut found) = (&self.requests[id], false);
        for segment in request.segments.iter().filter(|_| !request.is_sink) {
            self.spans.overlapping(&segment.range, |_, span| {
                let mut sinks = span.sinks.iter().take(MOST_COMPARED);
                found |= !span.is_scratch && sinks.any(|sink| self.requests[*sink].send.is_none());
            });
        }
        found
    }

    /// Once a sink's bytes have arrived: would a later request have sent the bytes from before?
    fn check_readers(&mut self, id: RequestId) {
        if self.requests[id].completion.is_none() {
            return;
        }
        for (reader, range) in std::mem::take(&mut self.requests[id].readers) {
            if self.would_change(id, range) {
                let sink = &self.requests[id];
                let kind = if sink.is_fetch() && sink.posted.qp == reader.qp {
                    MissingFence
                } else {
                    Overlap
                };
                let message = format_args!(
                    "{reader} sends bytes that {} has yet to deliver, so it may send the old bytes",
                    sink.posted
                );
                self.reporter.report(kind, &[&reader, &sink.posted], message);
            }
        }
    }

    /// Comes before a read is repeated.
    pub(super) fn note_first_result(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        let checksum =
            self.memory.checksum(request.pd, request.shadow.as_ref().map(|shadow| shadow.sge));
        request.send_mut().first_result = checksum.ok();
    }

    /// Comes when the core has completed a request.
    pub(super) fn check_finished(&mut self, id: RequestId) {
        let request = &self.requests[id];
        let (done, posted) =
            (request.completion.expect("the request has finished"), &request.posted);
        if let Some(Send {
            first_result: Some(first), passed_by: Some((passer, changes_it)), ..
        }) = &request.send
        {
            let second =
                self.memory.checksum(request.pd, request.shadow.as_ref().map(|shadow| shadow.sge));
            let effect = match done.status {
                Status::SUCCESS if *changes_it && second != Ok(*first) => {
                    Some("has changed the bytes that the read returns")
                }
                Status::REMOTE_ACCESS => Some("has caused the read's remote key to be revoked"),
                _ => None,
            };
            if let Some(effect) = effect {
                let message = format_args!(
                    "{passer} has no fence, so it has overtaken {posted}, and {effect}"
                );
                self.reporter.report(MissingFence, &[passer, posted], message);
            }
        }
        if done.status == Status::REMOTE_ACCESS && done.vendor_err == Cause::Unmapped as u32 {
            let message = format_args!(
                "{posted} has a remote key whose memory has been unmapped or protected since the registration"
            );
            self.reporter.report(StaleKey, &[posted], message);
        }
        if request.arrived() > 0 {
            self.check_polled_receive(id);
            self.check_readers(id);
            self.check_overlaps(id);
        }
    }

    /// Compares the bytes that have just arrived for a sink with the other requests that use its memory.
    fn check_overlaps(&mut self, id: RequestId) {
        let request = &self.requests[id];
        let is_scratch =
            request.segments.iter().any(|segment| self.spans.get(&segment.range).is_scratch);
        let is_aliased =
            request.segments.iter().any(|segment| self.spans.get(&segment.range).sinks.len() > 1);
        let mut others = Vec::new();
        for (Segment { range, .. }, _) in request.arrivals(EVERYWHERE).filter(|_| !is_scratch) {
            self.spans.overlapping(&range, |theirs, span| {
                let users = span
                    .sinks
                    .iter()
                    .chain(&span.sources)
                    .filter(|other| **other != id && !span.is_scratch);
                others.extend(users.take(MOST_COMPARED).map(|other| {
                    (*other, intersection(&range, &theirs), theirs.start == range.start)
                }));
            });
        }
        let mut rival = self.requests[id]
            .rival
            .take()
            .filter(|_| !is_scratch && self.would_change(id, EVERYWHERE));
        for (other, common, starts_alike) in others {
            if self.is_conflict(id, other, common, starts_alike) {
                rival = Some(self.requests[other].posted.clone());
            }
        }
        if let Some(other) = rival {
            let one = &self.requests[id].posted;
            let message = format_args!(
                "{one} fills memory that {other} uses at the same time, so the result depends on their timing"
            );
            self.reporter.report(Overlap, &[one, &other], message);
        }
        // Filling a buffer that is posted twice any later would keep the first message for the program.
        if is_aliased {
            self.land(id);
        }
    }

    fn is_conflict(
        &mut self,
        id: RequestId,
        other_id: RequestId,
        common: Range<u64>,
        starts_alike: bool,
    ) -> bool {
        let (sink, other) = (&self.requests[id], &self.requests[other_id]);
        if !other.is_sink {
            return other.queue != sink.queue
                && !other.send().is_started
                && self.would_change(id, common);
        }
        let is_dummy = starts_alike && common.end - common.start <= DUMMY_BYTES;
        let is_spent = other.is_fetch() && other.shadow.is_none();
        if is_spent || self.is_stopped(other) || is_dummy {
            return false;
        }
        match (&sink.send, &other.send) {
            (Some(one), Some(two)) if other.queue == sink.queue && one.fences != two.fences => {
                false
            }
            // Two reads put the same remote bytes in the same place.
            (Some(_), Some(_))
                if other.queue == sink.queue && displacement(sink) == displacement(other) =>
            {
                false
            }
            _ if !starts_alike => true,
            // One queue fills its sinks in order.
            _ if other.queue == sink.queue => false,
            // The second of the two to arrive shows whether their bytes differ.
            (Some(_), Some(_)) => {
                self.requests[other_id].rival = Some(sink.posted.clone());
                false
            }
            (None, None) => {
                other.completion.is_some_and(|done| done.status == Status::SUCCESS) && {
                    self.land(other_id);
                    self.would_change(id, common)
                }
            }
            _ => true,
        }
    }
}

/// How far a read moves its first bytes, and through which key.
fn displacement(read: &Request) -> (Option<u64>, RemoteKey) {
    let (address, key) = read.send().wr.remote();
    (read.segments.first().map(|first| first.range.start.wrapping_sub(address)), key)
}
