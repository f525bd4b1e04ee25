//! What a queue pair does with the requests and datagrams that come to it as packets, and how it
//! sends a datagram as one.

use super::inbound::Packet;
use super::outbound::Batch;
use super::port::Route;
use crate::completion::Entries;
use crate::fault::Fault;
use crate::piece::{Piece, Refusal};
use crate::queue_pair::Qp;
use crate::queue_pair::execute::{self, Datagram};
use crate::queue_pair::receiver::Receiver;
use crate::roce::opcode::Code;
use crate::roce::packet::Header;
use crate::roce::responder::{Responder, Target};
use crate::roce::tally::Count;
use crate::roce::{Payload, Sink};
use crate::spans::{Local, Run, Spans};
use ferroce_driver::{CompletionFlags, Event, GRH_BYTES, Opcode, QpState, SendFlags, SendRequest};
use std::sync::Arc;

/// The receiving end of a connection by packets. It lives with the queue pair's receives.
pub(crate) struct Answerer {
    pub(crate) responder: Responder,
    route: Arc<Route>,
    established: bool,
}

impl Answerer {
    pub(crate) fn new(responder: Responder, route: Arc<Route>) -> Box<Self> {
        Box::new(Self { responder, route, established: false })
    }
}

impl Route {
    /// Refuses a packet that is not from the other end of this route.
    #[inline(always)]
    pub(crate) fn check_source(&self, packet: &Packet<'_>) -> Result<(), Count> {
        let (theirs, ours) = (&packet.arrival.envelope, &self.envelope);
        if (theirs.from, theirs.to) == (ours.to, ours.from) {
            Ok(())
        } else {
            Err(Count::WrongSource)
        }
    }
}

struct Memory<'a> {
    receiver: &'a mut Receiver,
    entries: &'a mut Entries,
}

impl Target for Memory<'_> {
    #[inline(always)]
    fn store(&mut self, piece: &Piece, from: &[u8]) -> Result<(), Refusal> {
        let data = Run::stable(from.as_ptr(), from.len());
        // SAFETY: a send or a write only reads its data, and the responder keeps it within the request.
        unsafe {
            if piece.opcode == Opcode::SEND
                && piece.offset == 0
                && piece.is_last
                && self.receiver.take_whole(self.entries, data, piece.solicited)
            {
                return Ok(());
            }
            execute::carry_out(self.receiver, self.entries, piece, data)
        }
    }

    #[inline]
    fn fetch(&mut self, piece: &Piece, into: &mut Payload<'_>) -> Result<(), Refusal> {
        // SAFETY: the responder keeps the data within the request.
        unsafe {
            if piece.opcode == Opcode::READ {
                return execute::read(self.receiver, piece, into);
            }
            let data = Run::stable(into.bytes.as_mut_ptr(), into.bytes.len());
            execute::carry_out(self.receiver, self.entries, piece, data)
        }
    }

    fn refuse(&mut self, refusal: Refusal, opcode: Option<Opcode>) -> bool {
        let has_failed = execute::refuse(self.receiver, self.entries, refusal, opcode);
        if has_failed {
            self.receiver.qp.fail();
            self.receiver.flush(self.entries);
        }
        has_failed
    }
}

#[inline(always)]
fn with_answerer<R>(
    qp: &Arc<Qp>,
    work: impl FnOnce(&mut Answerer, &mut Memory<'_>) -> R,
) -> Option<R> {
    qp.with_responder(
        #[inline(always)]
        |responder, entries| {
            let (answerer, receiver) = responder.answerer()?;
            if matches!(qp.state(), QpState::Error | QpState::Reset) {
                answerer.responder.stop();
            }
            Some(work(answerer, &mut Memory { receiver, entries }))
        },
    )
}

impl Answerer {
    #[inline(always)]
    fn take(&mut self, qp: &Qp, packet: &Packet<'_>, memory: &mut Memory<'_>, answers: &mut Batch) {
        let (wire, state) = (&qp.nic.wire, qp.state());
        let is_ready = if state == QpState::Init { Err(Count::NotReady) } else { Ok(()) };
        if let Err(cause) = self.route.check_source(packet).and(is_ready) {
            return wire.add(cause, 1);
        }
        if state == QpState::ReadyToReceive && !std::mem::replace(&mut self.established, true) {
            qp.events.push(Event::CommunicationEstablished(qp.number));
        }
        let sink = &mut answers.to(wire, &self.route);
        self.responder.handle((&packet.header, packet.payload), memory, sink);
    }
}

/// Says whether it owes answers now.
#[inline(always)]
pub(super) fn take_request(qp: &Arc<Qp>, packet: &Packet<'_>, answers: &mut Batch) -> bool {
    let owes = with_answerer(
        qp,
        #[inline(always)]
        |answerer, memory| {
            answerer.take(qp, packet, memory, answers);
            answerer.responder.owes_answers()
        },
    );
    owes.unwrap_or_else(|| {
        qp.nic.wire.add(Count::NotReady, 1);
        false
    })
}

/// The same for many, under one hold of the lock.
#[inline]
pub(super) fn take_requests<'a>(
    qp: &Arc<Qp>,
    mut packets: impl Iterator<Item = Packet<'a>>,
    answers: &mut Batch,
) -> bool {
    let owes = with_answerer(qp, |answerer, memory| {
        for packet in &mut packets {
            answerer.take(qp, &packet, memory, answers);
        }
        answerer.responder.owes_answers()
    });
    packets.for_each(|_| qp.nic.wire.add(Count::NotReady, 1));
    owes == Some(true)
}

/// Sends the answers that are due, and says whether more are.
#[inline]
pub(super) fn answer(qp: &Arc<Qp>, answers: &mut Batch) -> bool {
    let has_more = with_answerer(qp, |Answerer { responder, route, .. }, memory| {
        responder.transmit(memory, &mut answers.to(&qp.nic.wire, route));
        responder.owes_answers()
    });
    has_more == Some(true)
}

/// For a queue pair that has just left its working states: returns once no packet is being dealt
/// with, and all that it has carried out has been acknowledged. Call it under no lock.
pub(crate) fn take_leave(qp: &Arc<Qp>) {
    let wire = &qp.nic.wire;
    wire.with_reception(|_| {
        with_answerer(qp, |answerer, _| answerer.responder.acknowledge_all());
        wire.with_batch(|batch| answer(qp, batch));
    });
}

pub(super) fn take_datagram(qp: &Arc<Qp>, packet: &Packet<'_>) -> Result<(), Count> {
    let (Packet { header, payload, arrival, id }, to) = (packet, packet.arrival.envelope.to);
    let opcode = header.code.verb().filter(|_| payload.len() <= qp.opening.mtu().bytes() as usize);
    let opcode = opcode.ok_or(Count::Malformed)?;
    if !to.is_multicast() && !qp.opening.addresses().contains(&to) {
        return Err(Count::NoQueuePair);
    }
    let network = arrival.network_header().encode(8 + header.packet_bytes(payload.len()), *id);
    let (length, extra) =
        ((GRH_BYTES + payload.len()) as u32, Header::swap_extra(header.code, header.extra));
    let mut outcome = execute::outcome(opcode, length, extra, header.solicited);
    (outcome.source, outcome.service_level) = (header.source_qp, execute::packet_kind(to));
    outcome.flags |= CompletionFlags::GRH.bits() as u8;
    let mut data = Spans::default();
    data.push(Run::stable(network.as_ptr(), GRH_BYTES));
    data.push(Run::stable(payload.as_ptr(), payload.len()));
    let datagram = Datagram { qkey: header.qkey, data: &data, outcome };
    // SAFETY: both runs outlive the call.
    let taken = qp.with_responder(|responder, entries| unsafe {
        Some(execute::deliver_datagram(responder.receiver(), entries, &datagram))
    });
    taken.unwrap_or(Err(Count::NoQueuePair))
}

/// # Safety
/// `payload` must be the request's checked local side.
pub(crate) unsafe fn send_datagram(
    qp: &Qp,
    (request, payload): (&SendRequest, &Spans),
    (qkey, psn): (u32, u32),
    sink: &mut impl Sink,
) -> Result<(), Fault> {
    let code = Code::of_request(qp.transport, request.opcode, true, true);
    let header = Header {
        solicited: request.flags.contains(SendFlags::SOLICITED),
        qkey,
        source_qp: qp.number,
        extra: Header::swap_extra(code, request.extra()),
        ..Header::new(code, request.destination().1, psn)
    };
    // SAFETY: passed on from the caller.
    sink.send(&header, payload.len(), |into| unsafe { payload.fill(0, into) })
}
