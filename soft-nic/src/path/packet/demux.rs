//! Takes each packet that arrives to its QP. A packet that is dropped is counted by its cause.

use super::{datagram, requester, responder};
use crate::core::data_path::Caller;
use crate::link::batch::Batch;
use crate::link::port::Port;
use crate::link::tap::Tap;
use crate::link::{Burst, IpHeader, Link};
use crate::packet_counter::PacketCounter;
use crate::path::{Nic, Qp};
use crate::roce::icrc::Icrc;
use crate::roce::opcode::{Code, Traits};
use crate::roce::packet::{self, BTH_BYTES, Header, ICRC_BYTES, MULTICAST_QP};
use ferroce_driver::{QpNumber, Transport};
use std::iter::Peekable;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// A burst above this size is acknowledged at once, and tells of a bulk transfer.
const LARGE_BURST: usize = 16 << 10;

/// A packet that has passed the checks which do not depend on its QP.
pub(super) struct Packet<'a> {
    pub(super) header: Header,
    pub(super) payload: &'a [u8],
    pub(super) ip: &'a IpHeader,
    /// The IPv4 identification.
    pub(super) id: u16,
}

/// A packet that is not checked yet, with its likely IPv4 identification.
pub(super) type RawPacket<'a> = (u16, &'a mut [u8]);

pub(super) struct Demux {
    pub(super) icrc: Icrc,
    /// The responders' answers. They leave before the receive lock is released.
    pub(super) answers: Batch,
    /// The QP of the last packet.
    current: Option<Arc<Qp>>,
    /// Whether the current QP's responder has answers to send, and its requester has had responses.
    owes_answers: bool,
    has_responses: bool,
    /// The QPs that have more read responses than one turn sends.
    busy: Vec<Arc<Qp>>,
    /// The packets that other processes on a port have forwarded.
    pub(super) forwarded: Vec<(Arc<Port>, IpHeader, Vec<u8>)>,
    pub(super) caller: Caller,
    pub(super) had_large_burst: bool,
}

impl Default for Demux {
    fn default() -> Self {
        let (icrc, answers, current, busy, forwarded) = Default::default();
        let (owes_answers, has_responses, had_large_burst) = Default::default();
        let caller = Caller::Program;
        Self {
            icrc,
            answers,
            current,
            owes_answers,
            has_responses,
            busy,
            forwarded,
            caller,
            had_large_burst,
        }
    }
}

/// What a packet is to a connected QP.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Request,
    Response,
    Other,
}

#[inline(always)]
fn kind_of(code: Code, transport: Transport) -> Kind {
    match code.traits() {
        traits if code.transport() != Some(transport) || traits.contains(Traits::DETH) => {
            Kind::Other
        }
        traits if traits.intersects(Traits::RESPONSE) => Kind::Response,
        _ => Kind::Request,
    }
}

#[inline(always)]
fn dest_qp(packet: &[u8]) -> Option<QpNumber> {
    packet::dest_qp(packet).filter(|_| packet.len() >= BTH_BYTES + ICRC_BYTES)
}

impl Demux {
    /// Takes a burst from a port's link. `finish` must follow.
    #[inline]
    pub(super) fn take(&mut self, nic: &Nic, port: &Arc<Port>, ip: &IpHeader, burst: Burst<'_>) {
        let length = burst.bytes.len();
        if length == 0 {
            return port.context().count(PacketCounter::Malformed, 1);
        }
        let ids = ip.id.unwrap_or(0)..=u16::MAX;
        self.dispatch(nic, (port, true), ip, ids.zip(burst.bytes.chunks_mut(burst.segment)));
        if length > LARGE_BURST {
            // The sender's window should not wait for the bursts behind this one.
            self.serve_current(nic);
            self.answers.flush();
            self.had_large_burst = true;
            nic.paths.packet.hints.is_in_bulk.store(true, Relaxed);
        }
    }

    /// Gives one member of a multicast group its own copy of a burst. `finish` must follow.
    pub(super) fn take_multicast(
        &mut self,
        nic: &Nic,
        qp: &Arc<Qp>,
        ip: &IpHeader,
        burst: &Burst<'_>,
    ) {
        self.turn_to(nic, Some(qp.clone()));
        for (id, packet) in (0..).zip(burst.bytes.chunks(burst.segment)) {
            match dest_qp(packet) {
                Some(_) => self.deliver_one(nic, ip, (id, &mut packet.to_vec()), true),
                None => qp.device.path.context.count(PacketCounter::Malformed, 1),
            }
        }
    }

    /// Finds out whom each packet is for. A packet that was forwarded to this process is never
    /// forwarded again.
    #[inline(always)]
    fn dispatch<'a>(
        &mut self,
        nic: &Nic,
        (port, may_forward): (&Arc<Port>, bool),
        ip: &IpHeader,
        packets: impl Iterator<Item = RawPacket<'a>>,
    ) {
        let mut packets = packets.peekable();
        while let Some((_, bytes)) = packets.peek() {
            let number = dest_qp(bytes);
            if number.is_some_and(|number| self.select(nic, number)) {
                self.deliver(nic, ip, &mut packets, true);
            } else if let Some(packet) = packets.next() {
                self.take_for_no_qp(nic, (port, may_forward), ip, number, packet);
            }
        }
    }

    /// Makes the QP `number` the current QP, and says whether this process has that QP.
    #[inline]
    pub(super) fn select(&mut self, nic: &Nic, number: QpNumber) -> bool {
        if self.current.as_ref().is_none_or(|qp| qp.number != number) {
            self.turn_to(nic, nic.find_qp(number));
        }
        self.current.is_some()
    }

    fn turn_to(&mut self, nic: &Nic, qp: Option<Arc<Qp>>) {
        self.serve_current(nic);
        self.current = qp;
    }

    #[inline(never)]
    pub(super) fn deliver_one(
        &mut self,
        nic: &Nic,
        ip: &IpHeader,
        packet: RawPacket<'_>,
        meets_faults: bool,
    ) {
        self.deliver(nic, ip, &mut std::iter::once(packet).peekable(), meets_faults);
    }

    /// Gives the current QP the first of `packets`, which has a BTH. The QP's requests or
    /// responses that follow that packet are handled under the same hold of the QP's lock.
    #[inline(always)]
    fn deliver<'a>(
        &mut self,
        nic: &Nic,
        ip: &IpHeader,
        packets: &mut Peekable<impl Iterator<Item = RawPacket<'a>>>,
        meets_faults: bool,
    ) {
        let Self { current, icrc, answers, owes_answers, has_responses, caller, .. } = self;
        let (qp, path) = (current.as_ref().expect("a QP is selected"), &nic.paths.packet);
        let (context, tap) = (&*qp.device.path.context, qp.device.path.tap.as_deref());
        let number = if ip.addresses.to.is_multicast() { MULTICAST_QP } else { qp.number };
        let mut accept = |(id, bytes): RawPacket<'a>| {
            let admit = |tap: &Tap| tap.admit(context, &(*ip, qp.number), bytes);
            if meets_faults && !(context.takes_packet() && tap.is_none_or(admit)) {
                return None;
            }
            let packet = check(icrc, tap, ip, (id, bytes)).and_then(|packet| {
                match packet.header.code.transport() {
                    _ if packet.header.dest_qp != number => Err(PacketCounter::NoQueuePair),
                    None if packet.header.code == Code::CNP => Ok(packet),
                    None => Err(PacketCounter::Malformed),
                    Some(transport) if transport != qp.transport => Err(PacketCounter::NotReady),
                    _ => Ok(packet),
                }
            });
            packet.inspect_err(|cause| context.count(*cause, 1)).ok()
        };
        let is_next = |kind| {
            move |(_, bytes): &RawPacket<'_>| {
                dest_qp(bytes) == Some(number) && kind_of(Code(bytes[0]), qp.transport) == kind
            }
        };
        if packets.peek().is_some_and(is_next(Kind::Request)) {
            // Rule S41: these requests may be the answer to a send that has just been acknowledged.
            if mem::take(has_responses) {
                requester::resume(qp, *caller);
            }
            let mut traits = Traits::empty();
            let requests = std::iter::from_fn(|| packets.next_if(is_next(Kind::Request)))
                .filter_map(&mut accept)
                .filter(|packet| kind_of(packet.header.code, qp.transport) == Kind::Request)
                .inspect(|packet| traits |= packet.header.code.traits());
            *owes_answers = responder::take_requests(qp, requests, answers);
            // No poller may be waiting for a one-sided request, so the progress thread must watch.
            if *caller == Caller::ProgressThread
                && !traits.intersects(Traits::SEND | Traits::IMMEDIATE)
            {
                path.hints.is_thread_needed.store(true, Relaxed);
            }
        } else if packets.peek().is_some_and(is_next(Kind::Response)) {
            let responses = std::iter::from_fn(|| packets.next_if(is_next(Kind::Response)))
                .filter_map(&mut accept)
                .filter(|packet| kind_of(packet.header.code, qp.transport) == Kind::Response);
            requester::take_responses(qp, responses);
            *has_responses = true;
        } else if let Some(packet) = packets.next().and_then(accept) {
            let taken = match qp.transport {
                _ if packet.header.code == Code::CNP => {
                    context.count(PacketCounter::CnpsReceived, 1);
                    if qp.transport == Transport::Rc {
                        responder::take_cnp(qp, &packet);
                        requester::take_responses(qp, std::iter::once(packet));
                        *has_responses = true;
                    }
                    Ok(())
                }
                Transport::Ud => datagram::take(qp, &packet),
                _ => Err(PacketCounter::Malformed),
            };
            taken.unwrap_or_else(|cause| context.count(cause, 1));
        }
    }

    /// Has the current QP send what its packets have made due.
    #[inline]
    fn serve_current(&mut self, nic: &Nic) {
        let Some(qp) = &self.current else { return };
        if mem::take(&mut self.owes_answers)
            && let Some(at) = responder::answer(qp, &mut self.answers)
            && !self.busy.iter().any(|other| Arc::ptr_eq(other, qp))
        {
            self.busy.push(qp.clone());
            nic.paths.packet.context.schedule(Some(at));
        }
        if mem::take(&mut self.has_responses) {
            requester::resume(qp, self.caller);
        }
    }

    #[inline]
    pub(super) fn has_leftovers(&self) -> bool {
        self.busy.len() + self.forwarded.len() > 0
    }

    /// Handles what is left over, and sends the answers.
    pub(super) fn finish(&mut self, nic: &Nic) {
        while !self.forwarded.is_empty() {
            self.take_forwarded(nic);
        }
        self.serve_current(nic);
        self.busy.retain(|qp| {
            let next = responder::answer(qp, &mut self.answers);
            nic.paths.packet.context.schedule(next);
            next.is_some()
        });
        self.answers.flush();
    }

    #[cold]
    fn take_forwarded(&mut self, nic: &Nic) {
        for (port, ip, mut packet) in mem::take(&mut self.forwarded) {
            self.dispatch(nic, (&port, false), &ip, std::iter::once((0, &mut packet[..])));
        }
    }

    pub(super) fn forget(&mut self, qp: &Arc<Qp>) {
        self.current.take_if(|current| Arc::ptr_eq(current, qp));
    }
}

/// Captures a packet, and makes the checks that do not depend on the packet's QP.
#[inline(always)]
pub(super) fn check<'a, 'b: 'a>(
    icrc: &mut Icrc,
    tap: Option<&Tap>,
    ip: &'a IpHeader,
    (likely_id, bytes): RawPacket<'b>,
) -> Result<Packet<'a>, PacketCounter> {
    let id = icrc.check(&ip.addresses, likely_id, bytes);
    let id = id.filter(|id| ip.id.is_none_or(|known| known == *id));
    if let Some(capture) = tap.and_then(|tap| tap.capture.as_ref()) {
        capture.record(false, ip, id.unwrap_or(0), bytes);
    }
    let id = id.ok_or(PacketCounter::BadIcrc)?;
    if !ip.is_from_soft_nic() {
        packet::clear_extension(bytes);
    }
    let (header, payload) = Header::parse(bytes).ok_or(PacketCounter::Malformed)?;
    if !packet::is_our_partition(header.pkey) {
        return Err(PacketCounter::BadPkey);
    }
    Ok(Packet { header, payload, ip, id })
}
