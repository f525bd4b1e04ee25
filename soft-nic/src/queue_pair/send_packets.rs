//! Drives a send queue whose connection goes by packets. Every request waits in the backlog until
//! it is answered, as it may have to be sent again.

use super::checks::{carries_data, find_local};
use super::patience::SHORTEST_REST;
use super::send_queue::SendQueue;
use super::step::Step;
use super::{Qp, quick};
use crate::cache::prefetch_next_packet;
use crate::completion::Driver;
use crate::fault::{Cause, Fault};
use crate::roce::icrc::Icrc;
use crate::roce::packet::{Answer, Header};
use crate::roce::requester::{Requester, Requests, Work};
use crate::roce::tally::Count;
use crate::roce::{Payload, Sink};
use crate::spans::{Local, Run, Spans};
use crate::wire::inbound::Packet;
use crate::wire::lending::{LEAST_RUN_BYTES, Lender};
use crate::wire::outbound::{Batch, Lone};
use crate::wire::port::Route;
use ferroce_driver::{Opcode, QpAttributes, QpState, SendRequest, Transport};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

pub(super) struct Packets {
    pub(super) requester: Requester,
    route: Arc<Route>,
    lender: Lender,
    /// For lone packets.
    icrc: Icrc,
}

/// The backlog, as the requester sees it.
struct Waiting<'a> {
    queue: &'a mut SendQueue,
    qp: &'a Qp,
    /// The request whose memory `spans` has.
    found: Option<usize>,
    spans: Spans,
}

impl<'a> Waiting<'a> {
    /// A key may have been withdrawn since the last turn, so each finds its memory anew.
    #[inline(always)]
    fn new(queue: &'a mut SendQueue, qp: &'a Qp) -> Self {
        Self { queue, qp, found: None, spans: Spans::default() }
    }

    #[inline(always)]
    fn find(&mut self, index: usize) -> Result<&Spans, Fault> {
        if self.found != Some(index) {
            let request = self.queue.backlog.get(index).expect("the requester has it");
            (self.found, self.spans) = (None, Spans::default());
            // SAFETY: the backlog keeps the request's list in place.
            unsafe { find_local(self.qp, request, &mut self.spans) }?;
            self.found = Some(index);
        }
        Ok(&self.spans)
    }
}

impl Requests for Waiting<'_> {
    #[inline(always)]
    fn gather(&mut self, index: usize, offset: u32, into: &mut Payload<'_>) -> Result<(), Fault> {
        let spans = self.find(index)?;
        // SAFETY: the spans stay registered while the send queue's lock is held.
        unsafe { spans.fill(offset as usize, into) }?;
        if into.sum_after.is_none() {
            look_ahead(spans, offset, into.bytes.len(), false);
        }
        Ok(())
    }

    #[inline]
    fn scatter(&mut self, offset: u32, from: &[u8]) -> Result<(), Fault> {
        let spans = self.find(0)?;
        // SAFETY: as in `gather`, and those of a read or an atomic were checked for writing.
        unsafe { spans.scatter(offset as usize, Run::stable(from.as_ptr(), from.len())) }?;
        look_ahead(spans, offset, from.len(), true);
        Ok(())
    }

    #[inline]
    fn end(&mut self, length: u32) {
        self.found = None;
        self.queue.end_front(self.qp, Ok(length));
    }
}

/// A request that is being posted, and is not in the backlog yet.
struct Posting(Run);

impl Requests for Posting {
    #[inline(always)]
    fn gather(&mut self, _: usize, offset: u32, into: &mut Payload<'_>) -> Result<(), Fault> {
        // SAFETY: the run has been checked, and the requester keeps within it.
        unsafe { self.0.gather(offset as usize, into.bytes.as_mut_ptr(), into.bytes.len()) }
    }

    fn scatter(&mut self, _: u32, _: &[u8]) -> Result<(), Fault> {
        unreachable!("no answer is read during a post")
    }

    fn end(&mut self, _: u32) {
        unreachable!("no answer is read during a post")
    }
}

#[inline(always)]
fn work(request: &SendRequest, length: usize) -> Work {
    let ((address, key), length) = (request.remote(), length as u32);
    let (opcode, flags, operands, extra) =
        (request.opcode, request.flags, request.operands(), request.extra());
    Work { opcode, flags, length, address, key: key.0, operands, extra }
}

#[inline(always)]
fn is_polled(qp: &Qp, by: Driver) -> bool {
    by == Driver::Program && qp.send_cq.record.armed.load(Relaxed) == 0
}

#[inline(always)]
fn look_ahead(spans: &Spans, offset: u32, bytes: usize, for_write: bool) {
    let next = offset as usize + bytes;
    if next < spans.len() {
        for run in spans.part(next, bytes.min(spans.len() - next)) {
            prefetch_next_packet((run.start, run.length), bytes, for_write);
        }
    }
}

/// Borrows a batch when the first packet comes: most turns send none.
struct Lazy<'a> {
    qp: &'a Qp,
    route: &'a Arc<Route>,
    lender: &'a mut Lender,
    batch: Option<Box<Batch>>,
}

impl Sink for Lazy<'_> {
    #[inline(always)]
    fn send<E>(
        &mut self,
        header: &Header,
        length: usize,
        fill: impl FnOnce(&mut Payload<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.lender.takes(&self.qp.nic.wire, self.route, header, length) {
            return self.lender.put(self.route, header, fill);
        }
        let batch = self.batch.get_or_insert_with(|| self.qp.nic.wire.lend_batch());
        batch.to(&self.qp.nic.wire, self.route).send(header, length, fill)
    }

    #[inline]
    fn expect_run(&mut self, psn: u32, count: usize, mtu: usize) {
        if count * mtu >= LEAST_RUN_BYTES && self.lender.begin(self.route, psn, mtu) {
            self.batch.iter_mut().for_each(|batch| batch.flush(&self.qp.nic.wire));
        }
    }

    fn count(&mut self, what: Count) {
        self.qp.nic.wire.add(what, 1);
        self.qp.record.sends.retransmitted.add((what == Count::Retransmitted).into());
    }
}

impl Drop for Lazy<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(batch) = self.batch.take() {
            self.qp.nic.wire.return_batch(batch);
        }
        self.lender.end_turn(&self.qp.nic.wire, self.route);
    }
}

/// What stands at the head of the requests that the requester has not been given.
enum Next {
    Nothing,
    /// It is for the send queue itself, once those before it have ended.
    Local(Option<Fault>),
}

impl SendQueue {
    pub(super) fn take_packets(
        &mut self,
        mut requester: Requester,
        route: Arc<Route>,
        attributes: &QpAttributes,
    ) {
        requester.configure(attributes);
        requester.restart(attributes.sq_psn.unwrap_or_default());
        self.patience.refill();
        self.packets = Some(Box::new(Packets {
            requester,
            route,
            lender: Lender::default(),
            icrc: Icrc::default(),
        }));
    }

    /// Lets a lone small send or write leave first, so that its bookkeeping is done while it travels.
    ///
    /// # Safety
    /// As the contract says for `post_send`. The request must have been admitted, and go into the
    /// backlog next.
    #[inline(always)]
    pub(super) unsafe fn send_ahead(&mut self, qp: &Qp, request: &SendRequest) {
        let Some(packets) = self.packets.as_deref_mut() else { return };
        let Packets { requester, route, icrc, .. } = packets;
        let is_plain = matches!(request.opcode, Opcode::SEND | Opcode::WRITE)
            && request.next.is_null()
            && request.sge_count() == 1
            && qp.transport == Transport::Rc;
        if !is_plain || requester.len() != self.backlog.len() {
            return;
        }
        // SAFETY: passed on from the caller.
        let Some(run) = (unsafe { quick::local(qp, request, false) }) else { return };
        let Some(mut sink) = Lone::new(&qp.nic.wire, route, icrc, run.length) else { return };
        requester.set_polled(is_polled(qp, Driver::Program));
        let (work, from) = (work(request, run.length), &mut Posting(run));
        // Each is compiled for its opcode.
        let sent = match work.opcode {
            Opcode::SEND => {
                requester.send_ahead(Work { opcode: Opcode::SEND, ..work }, from, &mut sink)
            }
            _ => requester.send_ahead(Work { opcode: Opcode::WRITE, ..work }, from, &mut sink),
        };
        if let Some(sent) = sent {
            requester.note_sent(Instant::now(), sent);
        }
    }

    /// Gives the requester the requests that are for it.
    #[inline]
    fn feed(&self, qp: &Qp, requester: &mut Requester) -> Next {
        while let Some(request) = self.backlog.get(requester.len()) {
            if !carries_data(qp.transport, request.opcode) {
                return Next::Local(None);
            }
            let mut spans = Spans::default();
            // SAFETY: the backlog keeps the request's list in place.
            if let Err(fault) = unsafe { find_local(qp, request, &mut spans) } {
                return Next::Local(Some(fault));
            }
            requester.push(work(request, spans.len()));
        }
        Next::Nothing
    }

    /// Takes the backlog as far as it goes. If it is stalled, says how long it can rest.
    pub(super) fn resume_packets(
        &mut self,
        qp: &Arc<Qp>,
        packets: &mut Packets,
        by: Driver,
    ) -> Option<Duration> {
        let (Packets { requester, route, lender, .. }, now) = (packets, Instant::now());
        let mut sink = Lazy { qp, route, lender, batch: None };
        requester.set_polled(is_polled(qp, by));
        loop {
            let state = qp.state();
            if state == QpState::Reset {
                // A reset waits for this lock, and discards the requests. None can fail any more.
                return None;
            }
            if matches!(state, QpState::Error | QpState::SendQueueError) {
                requester.restart(requester.next_psn());
                self.flush(qp);
            }
            let next = if state == QpState::ReadyToSend {
                self.feed(qp, requester)
            } else {
                Next::Nothing
            };
            let hurry = state != QpState::ReadyToSend || matches!(next, Next::Local(_));
            let sent = requester.transmit(now, hurry, &mut Waiting::new(self, qp), &mut sink);
            let step = match (sent, next, requester.len()) {
                (Err(fault), ..) if fault.cause == Cause::NoAnswer && route.has_lost_address() => {
                    Step::Fail(Fault::new(fault.status(), Cause::AddressLost))
                }
                (Err(fault), ..) => Step::Fail(fault),
                (_, _, 1..) if by == Driver::Program => return Some(Duration::ZERO),
                (_, _, 1..) => {
                    // UC may have more to send at once.
                    let rest = requester.deadline()?.saturating_duration_since(now);
                    return Some(if rest.is_zero() { rest } else { rest.max(SHORTEST_REST) });
                }
                (_, Next::Nothing, _) => return None,
                _ if self.patience.holds_back() => return Some(self.patience.rest()),
                (_, Next::Local(Some(fault)), _) => Step::Fail(fault),
                _ => {
                    let request = *self.backlog.get(0).expect("it is next");
                    self.start_without_data(qp, &request)
                }
            };
            if !self.follow_front(qp, step, by) {
                return Some(self.patience.rest());
            }
        }
    }

    #[inline]
    fn take_response(
        &mut self,
        qp: &Arc<Qp>,
        packets: &mut Packets,
        packet: &Packet<'_>,
    ) -> Result<(), Count> {
        let Packets { requester, route, lender, .. } = packets;
        route.check_source(packet)?;
        if !matches!(qp.state(), QpState::ReadyToSend | QpState::SendQueueDrained) {
            return Err(Count::NotReady);
        }
        if let Answer::NoReceive(_) = packet.header.syndrome.answer() {
            qp.record.sends.rnr_waits.add(1);
        }
        let (mut sink, response) =
            (Lazy { qp, route, lender, batch: None }, (&packet.header, packet.payload));
        if let Err(fault) =
            requester.handle(Instant::now(), response, &mut Waiting::new(self, qp), &mut sink)
        {
            self.fail_front(qp, fault);
        }
        Ok(())
    }
}

impl Qp {
    /// `resume_after_responses` must follow a batch of these.
    #[inline]
    pub(crate) fn take_response(self: &Arc<Self>, packet: &Packet<'_>) -> Result<(), Count> {
        let mut sender = self.sender.lock();
        let mut packets = sender.packets.take().ok_or(Count::NotReady)?;
        let taken = sender.take_response(self, &mut packets, packet);
        sender.packets = Some(packets);
        taken
    }

    pub(crate) fn resume_after_responses(self: &Arc<Self>, by: Driver) {
        self.sender.lock().resume(self, by);
    }
}

#[cfg(test)]
mod tests {
    use crate::completion::{Cq, Driver, EventQueue};
    use crate::nic::Running;
    use crate::opening::{Opening, Settings};
    use crate::queue_pair::{Parts, Qp};
    use ferroce_driver::*;
    use std::net::IpAddr;
    use std::sync::Arc;
    use std::time::Duration;

    /// A queue pair with a send that nobody answers.
    fn unanswered(nic: &Running, timeout: u8) -> Arc<Qp> {
        let addr = IpAddr::from([127, fastrand::u8(1..), fastrand::u8(..), 1]);
        let settings = Settings { addr: Some(addr), packets: true, ..Settings::default() };
        let (opening, events) =
            (Opening::new(nic, &settings).unwrap().into(), Arc::new(EventQueue::new().unwrap()));
        let cq = Cq::new(nic, 8, events.clone(), None).unwrap();
        let (mut capacity, mut path, transport) =
            (Capacity::default(), Path::new(1), Transport::Rc);
        (capacity.send_depth, path.global) = (1, Some(GlobalRoute::new(addr.into(), 0)));
        let parts = Parts {
            opening,
            pd: 1,
            send_cq: cq.clone(),
            receive_cq: cq,
            srq: None,
            events,
            transport,
            capacity,
        };
        let qp = Qp::new(nic, parts).unwrap();
        let init = QpAttributes::to(QpState::Init).port(1).pkey_index(0).access(Access::empty());
        let receive = QpAttributes::to(QpState::ReadyToReceive)
            .path(path)
            .path_mtu(Mtu::B1024)
            .dest_qpn(QpNumber(2));
        let receive = receive.rq_psn(Psn(0)).max_dest_rd_atomic(1).min_rnr_timer(1);
        let send = QpAttributes::to(QpState::ReadyToSend).sq_psn(Psn(0)).max_rd_atomic(1);
        for step in [init, receive, send.timeout(timeout).retry_count(0).rnr_retry(0)] {
            qp.modify(&step).unwrap();
        }
        let mut request = SendRequest::new(0, Opcode::SEND, &[]);
        request.flags = SendFlags::SIGNALED;
        // SAFETY: the request points to nothing.
        assert!(unsafe { qp.post_send(&request) }.is_ok());
        qp
    }

    #[test]
    fn one_poll_tells_the_agent_that_it_need_not_keep_time() {
        let (nic, tick) = (Running::get().unwrap(), Duration::from_secs(1000));
        let qp = unanswered(&nic, 0);
        qp.send_cq.cover(tick);
        // The real agent may come between the two.
        let rests = (0..32).any(|_| {
            assert_eq!(qp.send_cq.poll(&mut []).unwrap(), 0);
            qp.send_cq.cover(tick) == Some(tick)
        });
        assert!(rests);
        qp.destroy();
    }

    #[test]
    fn a_timeout_in_the_middle_of_a_reset_does_not_keep_the_lock() {
        let nic = Running::get().unwrap();
        let qp = unanswered(&nic, 10);
        qp.change_state(|_| true, QpState::Reset);
        std::thread::sleep(Duration::from_millis(50));
        assert_eq!(qp.sender.lock().resume(&qp, Driver::Program), None);
        qp.destroy();
    }
}
