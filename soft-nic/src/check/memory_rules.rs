//! The rules about memory that changes while a request has it, and the filling of sinks.

use super::FindingKind::*;
use super::request::{Call, EVERYWHERE, Queue, Request, RequestId, Segment, Send};
use super::shadow::Shadows;
use super::spans::{SCRATCH_USES, Span};
use super::state::{MOST_ASKED, State, count_delivery};
use crate::limits::MESSAGE_BYTES;
use crate::wc_error::WcError;
use ferroce_driver::{QpState, Sge};
use smallvec::SmallVec;
use std::sync::Arc;

/// The most earlier requests that one request is compared with.
pub(super) const MOST_COMPARED: usize = 32;

impl State {
    /// Adds a request, takes the checksum of its memory, and gives a sink its shadow.
    pub(super) fn watch(
        &mut self,
        (posted, queue, send): (Call, Queue, Option<Send>),
        (pd, shadows): (u32, &Arc<Shadows>),
        sges: &[Sge],
    ) -> RequestId {
        let is_sink = send.as_ref().is_none_or(|send| send.wr.opcode.fetches());
        let locate = |sge: &Sge| {
            self.memory.locate(pd, *sge, is_sink).map(|range| Segment { sge: *sge, range })
        };
        let length: u64 = sges.iter().map(|sge| u64::from(sge.length)).sum();
        let segments =
            sges.iter().filter(|sge| sge.length > 0 && length <= MESSAGE_BYTES.into()).map(locate);
        let mut segments =
            segments.collect::<Result<SmallVec<[Segment; 1]>, _>>().unwrap_or_default();
        let is_scratch = matches!(&segments[..], [only] if self.spans.is_scratch(&only.range));
        let checksum = self.memory.checksum(
            pd,
            segments.iter().filter(|_| !is_scratch).map(|segment: &Segment| segment.sge),
        );
        if checksum.is_err() {
            let message = format_args!(
                "{posted} has a local key whose memory has been unmapped or protected since the registration"
            );
            self.reporter.report(StaleKey, &[&posted], message);
            segments.clear();
        }
        let id = self.requests.vacant_key();
        segments.iter().for_each(|segment| self.spans.insert(&segment.range, id, is_sink));
        let shadow =
            (is_sink && !segments.is_empty()).then(|| shadows.take(length as u32)).flatten();
        let at_post = checksum
            .ok()
            .filter(|_| !is_scratch)
            .map(|checksum| (checksum, self.stores(&segments)));
        let (completion, is_solicited, lost_by, readers, rival) = Default::default();
        self.requests.insert(Request {
            posted,
            queue,
            pd,
            segments,
            is_sink,
            at_post,
            shadow,
            completion,
            is_solicited,
            lost_by,
            readers,
            rival,
            send,
        });
        self.note_repeated_write(id);
        id
    }

    /// A program that has the same bytes on their way to the same place several times cannot care for them.
    fn note_repeated_write(&mut self, id: RequestId) {
        let request = &self.requests[id];
        let ([only], Some(send)) = (&request.segments[..], &request.send) else { return };
        let is_same = |other: &&RequestId| {
            let other = &self.requests[**other];
            other.send().wr.opcode.is_write()
                && (other.queue, other.at_post, other.send().wr.remote())
                    == (request.queue, request.at_post, send.wr.remote())
        };
        if self
            .spans
            .get(&only.range)
            .sources
            .iter()
            .rev()
            .take(SCRATCH_USES)
            .filter(is_same)
            .count()
            == SCRATCH_USES
        {
            self.spans.mark_scratch(&only.range);
        }
    }

    fn stores(&self, segments: &[Segment]) -> u32 {
        segments
            .iter()
            .fold(0, |sum, segment| sum.wrapping_add(self.spans.get(&segment.range).stores))
    }

    /// Whether the program has changed a request's memory. Fails if the memory is gone.
    fn has_changed(&mut self, id: RequestId) -> Result<bool, WcError> {
        let request = &self.requests[id];
        let is_unwatched = |span: &Span| span.is_scratch || (request.is_sink && span.is_shared);
        let is_shared =
            request.segments.iter().map(|segment| self.spans.get(&segment.range)).any(is_unwatched);
        match request
            .at_post
            .filter(|(_, stores)| !is_shared && *stores == self.stores(&request.segments))
        {
            Some((checksum, _)) => {
                Ok(self.memory.checksum(request.pd, request.sges())? != checksum)
            }
            None => Ok(false),
        }
    }

    /// Whether a peer may have told the program that a send request has been carried out.
    pub(super) fn may_know(&self, id: RequestId) -> bool {
        let (send, qp) = (self.requests[id].send(), self.requests[id].posted.qp);
        let now = || self.heard(qp.and_then(|number| self.qps[&number].attributes.peer));
        send.is_started && (send.heard.is_none() || send.heard != now())
    }

    pub(super) fn is_stopped(&self, request: &Request) -> bool {
        request
            .posted
            .qp
            .and_then(|number| self.qps.get(&number))
            .is_some_and(|checked| checked.qp.state() == QpState::Error)
    }

    /// Comes before a request starts, and before it is retired.
    pub(super) fn check_source(&mut self, id: RequestId) {
        let request = &self.requests[id];
        if request.is_sink
            || request.segments.is_empty()
            || self.is_stopped(request)
            || self.may_know(id)
        {
            return;
        }
        let (changed, request) = (self.has_changed(id), &mut self.requests[id]);
        let (posted, unsignaled) = (
            &request.posted,
            if request.send().wr.is_signaled() { "" } else { ", which is unsignaled," },
        );
        let (kind, what) = match changed {
            Ok(true) => (SourceChanged, "has changed"),
            Err(WcError::UNMAPPED) => (FreedInFlight, "has been unmapped"),
            _ => return,
        };
        let message = format_args!(
            "the source of {posted}{unsignaled} {what} before the program could know that the device had read it"
        );
        self.reporter.report(kind, &[posted], message);
        request.at_post = None;
    }

    /// Comes before the program can hear from a peer, which would excuse the changes that it has made so far.
    /// Unless `all`, only the sources of the requests that were never held are checked, and only once.
    pub(super) fn check_recent_sources(&mut self, all: bool) {
        let mut recent = Vec::new();
        for checked in self.qps.values().take(MOST_ASKED) {
            let started = checked.sends.started().rev().take(MOST_COMPARED);
            let is_wanted = |id: &RequestId| {
                if all { !self.may_know(*id) } else { self.requests[*id].send().awaits_check }
            };
            recent.extend(started.take_while(is_wanted));
        }
        for id in recent {
            self.requests[id].send_mut().awaits_check = false;
            self.check_source(id);
        }
    }

    /// Copies the bytes that have arrived for a sink to the program's memory.
    pub(super) fn land(&mut self, id: RequestId) {
        if self.requests[id].arrived() > 0 {
            let (changed, request) = (self.has_changed(id), &self.requests[id]);
            let posted = &request.posted;
            if changed == Ok(true) && request.lost_by.is_none() {
                let message = format_args!(
                    "the buffer of {posted} has changed while the device could still write to it"
                );
                self.reporter.report(SinkChanged, &[posted], message);
            }
            let copied = request.arrivals(EVERYWHERE).try_for_each(|(sink, shadow)| {
                self.spans
                    .overlapping(&sink.range, |_, span| span.stores = span.stores.wrapping_add(1));
                self.memory.copy(request.pd, shadow, sink.sge)
            });
            // A program that spins on the result of a read learns that all before the read are done.
            request.is_fetch().then(count_delivery);
            if let Err(error) = copied {
                self.fail_landing(id, error);
            }
        }
        let request = &mut self.requests[id];
        if request.completion.is_some() {
            request.shadow = None;
        }
    }

    fn fail_landing(&mut self, id: RequestId, error: WcError) {
        let request = &mut self.requests[id];
        if error == WcError::UNMAPPED && request.lost_by.is_none() {
            let message = format_args!(
                "the buffer of {} has been unmapped while the device could still write to it",
                request.posted
            );
            self.reporter.report(FreedInFlight, &[&request.posted], message);
        }
        if let Some(done) = &mut request.completion {
            (done.status, done.vendor_err) = (error.status(), error.cause as u32);
        }
        request
            .posted
            .qp
            .and_then(|number| self.qps.get(&number))
            .inspect(|checked| _ = checked.qp.fail());
    }
}
