//! The requester of a connection by packets. Every request stays in flight until it is answered,
//! because its packets may have to be sent again.

use super::demux::Packet;
use super::remote::Remote;
use super::rx_polling;
use crate::core::data_path::{Caller, Progress, Requester, Step};
use crate::core::key_user::KeyUser;
use crate::core::send_queue::SendQueue;
use crate::core::sgl::Sgl;
use crate::core::wqe::Wqe;
use crate::injected_event::InjectedEvent;
use crate::link::batch::Batch;
use crate::link::route::Route;
use crate::packet_counter::PacketCounter;
use crate::path::{AnyRequester, Nic, Outstanding, Paths, Qp};
use crate::roce::congestion::{Flow, cost};
use crate::roce::opcode::{Code, Traits};
use crate::roce::packet::{Answer, Header};
use crate::roce::requester::{Requests, RoceRequester, Source, WorkRequest};
use crate::roce::{Payload, Sink};
use crate::shm::sleep::Urgency;
use crate::wc_error::{Cause, WcError};
use ferroce_driver::{Mtu, Psn, QpAttributes, QpNumber, QpState, Transport};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) struct PacketRequester {
    roce: RoceRequester,
    route: Arc<Route>,
    remote: Arc<Remote>,
    /// The QP's timer fires no later than this.
    timer: Option<Instant>,
    /// Whether the thread that has the QP's lock will go on to serve the QPs that wait for the window.
    is_serving_peer: bool,
}

impl PacketRequester {
    pub(in crate::path) fn new(qp: &Qp, attributes: &QpAttributes, route: Arc<Route>) -> Self {
        let (path, mtu) = (&qp.nic.paths.packet, attributes.path_mtu.unwrap_or(Mtu::B4096));
        let remote = path.remotes.get(&route, attributes.dest_qpn.unwrap_or_default());
        let flow = Flow::new(remote.congestion.clone(), qp.number, mtu.bytes());
        let mut roce = RoceRequester::new(qp.transport, qp.capacity.send_depth, flow);
        roce.configure(attributes);
        roce.restart(attributes.sq_psn.unwrap_or_default());
        path.timers.add_qp();
        Self { roce, route, remote, timer: None, is_serving_peer: false }
    }

    /// Tells the loss of the local address from the silence of the peer.
    #[cold]
    fn explain(&self, error: WcError) -> WcError {
        let has_lost_address = error.cause == Cause::NoAnswer && self.route.has_lost_address();
        if has_lost_address { WcError::new(error.status(), Cause::AddressLost) } else { error }
    }
}

fn set_timer(qp: &Qp, (number, at): (QpNumber, Instant), caller: Caller) {
    if qp.nic.paths.packet.timers.set(number, at) && caller != Caller::ProgressThread {
        qp.nic.notifier.request_progress(qp.send_cq.index, Urgency::Lazy);
    }
}

/// Has a timer start the next turn at the window of `remote`, unless that turn waits for a response.
fn schedule_turn(qp: &Qp, remote: &Remote, now: Instant, caller: Caller) {
    let due = remote.congestion.lock().next_due(now);
    due.into_iter().for_each(|due| set_timer(qp, due, caller));
}

impl Requester<Paths> for PacketRequester {
    fn configure(&mut self, attributes: &QpAttributes, changes: &QpAttributes) {
        self.roce.configure(attributes);
        changes.sq_psn.into_iter().for_each(|psn| self.roce.restart(psn));
    }

    fn next_psn(&self) -> Psn {
        self.roce.next_psn()
    }

    #[inline(never)]
    fn start(&mut self, _: &Qp, wqe: Wqe<'_>, _: &KeyUser) -> Step {
        let (request, length) = (wqe.request, wqe.len());
        let ((address, key), operands) = (request.remote(), request.operands());
        let (opcode, flags, key, extra) = (request.opcode, request.flags, key.0, request.extra());
        self.roce.push(WorkRequest { opcode, flags, length, address, key, operands, extra });
        Step::InFlight
    }

    fn progress(
        &mut self,
        qp: &Qp,
        outstanding: &mut Outstanding,
        is_awaited: bool,
        caller: Caller,
    ) -> Progress {
        let (now, was_waiting) = (Instant::now(), self.roce.is_waiting());
        let requests = &mut InFlight { outstanding, qp };
        if let Err(error) =
            self.roce.transmit(now, is_awaited, requests, &mut LazyBatch::new(qp, &self.route))
        {
            return Progress::Failed(error);
        }
        if outstanding.in_flight() == 0 {
            return Progress::Advanced;
        }
        if qp.transport != Transport::Rc {
            // UC has more to send at once.
            return Progress::Timer(Duration::ZERO);
        }
        if let Some(at) =
            self.roce.deadline().filter(|at| self.timer.is_none_or(|timer| *at < timer))
        {
            self.timer = Some(at);
            set_timer(qp, (qp.number, at), caller);
        }
        if !was_waiting && self.roce.is_waiting() && !self.is_serving_peer {
            schedule_turn(qp, &self.remote, now, caller);
        }
        if caller == Caller::Program && qp.send_cq.is_armed() {
            rx_polling::expect_sleep(&qp.nic);
        }
        Progress::Parked
    }

    #[inline]
    fn end_batch(&mut self, _: &Qp) {}

    fn abort(&mut self, qp: &Qp) {
        self.roce.restart(self.roce.next_psn());
        schedule_turn(qp, &self.remote, Instant::now(), Caller::Program);
    }
}

/// Runs `work` on the requester of a QP that may send. An error fails the QP's oldest request.
#[inline(always)]
fn with_requester(
    qp: &Arc<Qp>,
    send_queue: &mut SendQueue<Paths>,
    work: impl FnOnce(&mut PacketRequester, &mut InFlight<'_>) -> Result<(), WcError>,
) {
    if let SendQueue { requester: AnyRequester::Packet(requester), outstanding, .. } = send_queue
        && matches!(qp.state(), QpState::ReadyToSend | QpState::SendQueueDrained)
        && let Err(error) = work(requester, &mut InFlight { outstanding, qp })
    {
        let error = requester.explain(error);
        send_queue.fail_oldest(qp, error);
    }
}

/// Takes ACKs, NAKs, CNPs, and the responses to reads and atomics. [`resume`] must follow.
#[inline(always)]
pub(super) fn take_responses<'a>(qp: &Arc<Qp>, mut packets: impl Iterator<Item = Packet<'a>>) {
    let context = &qp.device.path.context;
    with_requester(
        qp,
        &mut qp.send_queue.lock(),
        #[inline(always)]
        |PacketRequester { roce, route, remote, .. }, requests| {
            let (now, sink) = (Instant::now(), &mut LazyBatch::new(qp, route));
            let (mut results, mut is_marked) = (0, false);
            for packet in &mut packets {
                let Packet { header, payload, ip, .. } = &packet;
                if let Err(cause) = packet.check_source(route) {
                    context.count(cause, 1);
                    continue;
                }
                if header.code == Code::CNP {
                    roce.note_congestion();
                    continue;
                }
                if let Answer::NoReceive(_) = header.syndrome.answer() {
                    qp.record.sends.rnr_waits.add(1);
                }
                if header.code.traits().contains(Traits::READ_RESPONSE) {
                    results += u64::from(cost(payload.len() as u32));
                    is_marked |= ip.fields.is_congestion_experienced();
                }
                roce.note_peer(header, ip.is_from_soft_nic());
                roce.handle(now, (header, payload), requests, sink)?;
            }
            if results > 0 {
                roce.note_read_credit(
                    route.port().shares.lock().on_arrival(&mut remote.results.lock(), results),
                );
            }
            if is_marked {
                roce.note_marked_result(now, sink);
            }
            roce.end_responses(now, sink);
            Ok(())
        },
    );
    context.count(PacketCounter::NotReady, packets.count());
}

/// Runs `work` on the requester of `qp`, and has the QP send what is due. Gives the QP's peer, if QPs
/// wait for that peer's window.
#[inline]
fn resume_one(
    qp: &Arc<Qp>,
    caller: Caller,
    work: impl FnOnce(&mut PacketRequester, &mut InFlight<'_>) -> Result<(), WcError>,
) -> Option<Arc<Remote>> {
    let send_queue = &mut *qp.send_queue.lock();
    with_requester(qp, send_queue, |requester, requests| {
        requester.is_serving_peer = true;
        work(requester, requests)
    });
    send_queue.resume(qp, caller);
    let AnyRequester::Packet(requester) = &mut send_queue.requester else { return None };
    requester.is_serving_peer = false;
    requester.remote.congestion.lock().has_waiters().then(|| requester.remote.clone())
}

/// Gives the waiting QPs their turns at the window of `remote`, which is the peer of `qp`.
fn serve_peer(qp: &Qp, remote: &Remote, caller: Caller) {
    loop {
        let now = Instant::now();
        let Some(number) = remote.congestion.lock().next_turn(now) else {
            return schedule_turn(qp, remote, now, caller);
        };
        let call = |requester: &mut PacketRequester, _: &mut InFlight<'_>| {
            requester.roce.call();
            Ok(())
        };
        qp.nic.find_qp(number).and_then(|qp| resume_one(&qp, caller, call));
    }
}

/// Has `qp` and the other QPs to its peer send what a batch of responses has made room for.
#[inline]
pub(super) fn resume(qp: &Arc<Qp>, caller: Caller) {
    resume_one(qp, caller, |_, _| Ok(())).inspect(|remote| serve_peer(qp, remote, caller));
}

/// Runs the timers that are due.
#[inline(never)]
pub(super) fn run_timers(nic: &Nic, now: Instant, caller: Caller) {
    while let Some(number) = nic.paths.packet.timers.take_due(now) {
        let Some(qp) = nic.find_qp(number) else { continue };
        let remote =
            resume_one(&qp, caller, |PacketRequester { roce, route, timer, .. }, requests| {
                *timer = None;
                roce.run_timers(now, requests, &mut LazyBatch::new(&qp, route))?;
                if roce.is_unanswered() && !qp.device.condition().is_cut_off() {
                    requests.outstanding.retry.set_obstacle(Cause::NoAnswer);
                }
                Ok(())
            });
        remote.inspect(|remote| serve_peer(&qp, remote, caller));
    }
}

impl Source for Sgl<'_> {
    #[inline(always)]
    fn fill(&self, offset: u32, into: &mut Payload<'_>) -> Result<(), WcError> {
        Sgl::fill(*self, offset as usize, into)
    }
}

/// The send queue, as the state machine sees it.
struct InFlight<'a> {
    outstanding: &'a mut Outstanding,
    qp: &'a Qp,
}

impl Requests for InFlight<'_> {
    type Source<'a> = Sgl<'a>;

    #[inline(always)]
    fn gather(
        &mut self,
        index: usize,
        read: impl FnOnce(Sgl<'_>) -> Result<(), WcError>,
    ) -> Result<(), WcError> {
        self.outstanding.with_wqe(self.qp, index, |wqe| read(wqe.sgl))
    }

    #[inline]
    fn scatter(&mut self, offset: u32, from: &[u8]) -> Result<(), WcError> {
        self.outstanding.with_wqe(self.qp, 0, |wqe| wqe.sgl.scatter(offset as usize, from.into()))
    }

    #[inline]
    fn complete(&mut self, length: u32) {
        self.outstanding.complete_oldest(self.qp, length);
    }

    #[inline]
    fn on_progress(&mut self) {
        self.outstanding.retry.reset();
    }

    fn on_timeout(&mut self) -> Result<(), WcError> {
        match self.qp.device.condition() {
            condition if condition.has(InjectedEvent::Stall) => {
                self.outstanding.retry.set_obstacle(Cause::Stalled);
                Ok(())
            }
            condition if condition.is_cut_off() => {
                self.outstanding.retry.on_timeout(Cause::PortDown)
            }
            _ => self.outstanding.retry.on_timeout(Cause::NoAnswer),
        }
    }

    fn on_rnr_nak(&mut self, min_rnr_timer: u8) -> Result<Duration, WcError> {
        self.outstanding.retry.on_rnr_nak(min_rnr_timer)
    }
}

/// Takes a batch only when the first packet comes, because most turns send none.
struct LazyBatch<'a> {
    qp: &'a Qp,
    route: &'a Arc<Route>,
    batch: Option<Box<Batch>>,
}

impl<'a> LazyBatch<'a> {
    #[inline]
    fn new(qp: &'a Qp, route: &'a Arc<Route>) -> Self {
        Self { qp, route, batch: None }
    }
}

impl Sink for LazyBatch<'_> {
    #[inline(always)]
    fn send<E>(
        &mut self,
        header: &Header,
        length: usize,
        fill: impl FnOnce(&mut Payload<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let batch = self.batch.get_or_insert_with(|| self.qp.nic.paths.packet.take_batch());
        batch.to(self.route).send(header, length, fill)
    }

    fn count(&mut self, what: PacketCounter) {
        self.qp.device.path.context.count(what, 1);
        self.qp.record.sends.retransmitted.add((what == PacketCounter::Retransmitted).into());
    }
}

impl Drop for LazyBatch<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(batch) = self.batch.take() {
            self.qp.nic.paths.packet.return_batch(batch);
        }
    }
}
