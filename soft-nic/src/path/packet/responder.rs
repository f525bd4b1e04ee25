//! The responder of a connection by packets. The demultiplexer pushes requests to it.

use super::demux::Packet;
use super::remote::Remote;
use crate::core::data_path::Responder;
use crate::fragment::{Fragment, Nak};
use crate::link::Link;
use crate::link::batch::Batch;
use crate::link::route::Route;
use crate::packet_counter::PacketCounter;
use crate::path::{AnyResponder, Paths, Qp, Target};
use crate::roce::Payload;
use crate::roce::congestion::{CnpSender, Throttle, cost};
use crate::roce::responder::{Memory, RESULT_BURST, RoceResponder};
use ferroce_driver::copy::Stores;
use ferroce_driver::{Opcode, Psn, QpAttributes, QpState};
use std::sync::Arc;
use std::time::Instant;

pub(crate) struct PacketResponder {
    roce: RoceResponder,
    route: Arc<Route>,
    remote: Arc<Remote>,
    cnps: CnpSender,
    throttle: Throttle,
}

impl PacketResponder {
    pub(in crate::path) fn new(qp: &Qp, attributes: &QpAttributes, route: Arc<Route>) -> Self {
        let path = &qp.nic.paths.packet;
        let roce = RoceResponder::new(qp.transport, attributes, path.reorder_budget.clone());
        let remote = path.remotes.get(&route, roce.dest_qp());
        Self { roce, route, remote, cnps: CnpSender::default(), throttle: Throttle::default() }
    }
}

impl Responder<Paths> for PacketResponder {
    fn configure(&mut self, changes: &QpAttributes) {
        self.roce.configure(changes);
    }

    fn next_psn(&self) -> Option<Psn> {
        Some(self.roce.next_psn())
    }
}

impl Packet<'_> {
    /// Refuses a packet that is not from the other end of `route`.
    #[inline(always)]
    pub(super) fn check_source(&self, route: &Route) -> Result<(), PacketCounter> {
        let is_peer = (self.ip.addresses.from, self.ip.addresses.to) == (route.to(), route.from());
        if is_peer { Ok(()) } else { Err(PacketCounter::WrongSource) }
    }
}

impl Memory for Target<'_, '_> {
    #[inline(always)]
    fn store(&mut self, fragment: &Fragment, from: &[u8]) -> Result<(), Nak> {
        self.execute(fragment, from.into(), Stores::Cached)
    }

    #[inline]
    fn fetch(&mut self, fragment: &Fragment, into: &mut Payload<'_>) -> Result<(), Nak> {
        match fragment.opcode {
            Opcode::READ => self.read(fragment, into),
            _ => self.execute(fragment, (&mut *into.bytes).into(), Stores::Cached),
        }
    }

    fn refuse(&mut self, nak: Nak, opcode: Option<Opcode>) -> bool {
        let has_failed = Target::refuse(self, nak, opcode);
        if has_failed {
            self.qp().fail();
            self.flush_receives();
        }
        has_failed
    }
}

#[inline(always)]
fn with_responder<R>(
    qp: &Qp,
    work: impl FnOnce(&mut PacketResponder, &mut Target<'_, '_>) -> R,
) -> Option<R> {
    qp.with_responder(
        #[inline(always)]
        |responder, target| {
            let AnyResponder::Packet(responder) = responder else { return None };
            if matches!(qp.state(), QpState::Error | QpState::Reset) {
                responder.roce.stop();
            }
            Some(work(responder, target))
        },
    )?
}

/// Carries out request packets. Says whether the responder has answers to send now.
#[inline(always)]
pub(super) fn take_requests<'a>(
    qp: &Qp,
    mut packets: impl Iterator<Item = Packet<'a>>,
    answers: &mut Batch,
) -> bool {
    let owes_answers = with_responder(
        qp,
        #[inline(always)]
        |PacketResponder { roce, route, remote, cnps, .. }, target| {
            let share =
                |cost| route.port().shares.lock().on_arrival(&mut remote.requests.lock(), cost);
            let mut costs = None;
            for packet in &mut packets {
                if let Err(cause) = packet.check_source(route) {
                    route.link.context().count(cause, 1);
                    continue;
                }
                // The packets of a burst have one IP header.
                if costs.is_none() {
                    target.note_first_request();
                    if packet.ip.is_from_soft_nic() && packet.header.migrated {
                        roce.offer(share(0));
                    }
                    if packet.ip.fields.is_congestion_experienced() {
                        cnps.send(Instant::now(), roce.dest_qp(), &mut answers.to(route));
                    }
                }
                *costs.get_or_insert(0) += u64::from(cost(packet.payload.len() as u32));
                roce.handle((&packet.header, packet.payload), target, &mut answers.to(route));
            }
            costs.map(share);
            // Rule S41: the program that is about to be woken must not answer ahead of the ACK.
            if qp.receive_cq.is_armed() && target.cqes.has_cqes() && !roce.has_results() {
                roce.transmit(RESULT_BURST, target, &mut answers.to(route));
                answers.flush();
            }
            roce.owes_answers()
        },
    );
    owes_answers.unwrap_or_else(|| {
        qp.device.path.context.count(PacketCounter::NotReady, packets.count());
        false
    })
}

/// Takes a CNP, which may be about the results that the responder sends.
pub(super) fn take_cnp(qp: &Qp, packet: &Packet<'_>) {
    with_responder(qp, |PacketResponder { roce, route, throttle, .. }, _| {
        // A soft NIC slows its reads down itself.
        if packet.check_source(route).is_ok() && !roce.has_extension() {
            throttle.on_cnp(Instant::now());
            roce.is_eager = false;
        }
    });
}

/// Sends the answers that are due. If some are left, says when to send those.
#[inline]
pub(super) fn answer(qp: &Qp, answers: &mut Batch) -> Option<Instant> {
    with_responder(qp, |PacketResponder { roce, route, throttle, .. }, target| {
        let burst = roce.has_results().then(|| throttle.take_burst(Instant::now)).flatten();
        roce.transmit(burst.unwrap_or(RESULT_BURST), target, &mut answers.to(route));
        roce.is_eager = throttle.next_burst().is_none();
        roce.owes_answers().then(|| throttle.next_burst().unwrap_or_else(Instant::now))
    })?
}

/// For a QP that has just left its working states. Returns once no packet is being handled, and all
/// that the QP has carried out is acknowledged. Call it under no lock.
pub(in crate::path) fn acknowledge_all(qp: &Qp) {
    let path = &qp.nic.paths.packet;
    path.with_rx(|_| {
        with_responder(qp, |responder, _| responder.roce.acknowledge_all());
        path.with_batch(|batch| answer(qp, batch));
    });
}
