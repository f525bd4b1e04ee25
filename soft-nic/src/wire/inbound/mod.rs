//! Takes each packet that comes to its owner: a queue pair, the connection manager, or another
//! process on the port. What it cannot take is counted by its cause.

mod detours;

use super::outbound::Batch;
use super::port::Port;
use super::tap::{self, Tap};
use super::{Source, endpoint, frame};
use crate::completion::Driver;
use crate::limits::{index_of, slot_of};
use crate::nic::Nic;
use crate::os::{Datagram, Datagrams, GLANCE_BYTES, Marks};
use crate::queue_pair::Qp;
use crate::roce::cm;
use crate::roce::icrc::{Envelope, Icrc};
use crate::roce::opcode::{Code, Traits};
use crate::roce::packet::{self, BTH_BYTES, Header, ICRC_BYTES, MULTICAST_QP};
use crate::roce::tally::Count;
use detours::forward;
use ferroce_driver::{QpNumber, Transport};
use std::iter::Peekable;
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// Beside rings the agent watches the sockets, and a poller reads a silent one only at every so many looks.
const LOOKS_PER_READ: u32 = 256;

/// What the IP and UDP headers say of a packet.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) envelope: Envelope,
    pub(super) marks: Marks,
    /// Its IPv4 ID, if the link shows that.
    pub(super) id: Option<u16>,
}

impl Arrival {
    pub(super) fn new(from: SocketAddr, to: IpAddr, marks: Marks) -> Self {
        Self { envelope: Envelope { from: from.ip(), from_port: from.port(), to }, marks, id: None }
    }
}

/// A packet that is whole, with its IPv4 ID.
pub(crate) struct Packet<'a> {
    pub(crate) header: Header,
    pub(crate) payload: &'a [u8],
    pub(crate) arrival: &'a Arrival,
    pub(super) id: u16,
}

pub(super) struct Reception {
    pub(super) sources: Vec<Source>,
    /// It is taken out while its packets are dealt with.
    datagrams: Option<Box<Datagrams>>,
    icrc: Icrc,
    /// Responders' answers. They leave before the lock is released.
    answers: Batch,
    /// The queue pair of the last packet, and whether it owes answers, and has had responses.
    current: Option<Arc<Qp>>,
    has_had: [bool; 2],
    /// Those with more results than one turn sends.
    busy: Vec<Arc<Qp>>,
    /// What other processes have passed on.
    strays: Vec<(Arc<Port>, Arrival, Vec<u8>)>,
    by: Driver,
    /// How many reads in a row have found small datagrams.
    streak: u32,
    looks: u32,
    /// Whether the last datagram was one small packet.
    was_small: bool,
}

impl Default for Reception {
    fn default() -> Self {
        let (sources, icrc, answers, current, has_had, busy, strays) = Default::default();
        let (datagrams, by) = (Some(Box::new(Datagrams::new())), Driver::Program);
        Self {
            sources,
            datagrams,
            icrc,
            answers,
            current,
            has_had,
            busy,
            strays,
            by,
            streak: 0,
            looks: 0,
            was_small: false,
        }
    }
}

impl Reception {
    /// Reads each source once, and says how many frames and datagrams that gave.
    #[inline]
    pub(super) fn pump(&mut self, nic: &Nic, by: Driver) -> usize {
        let Some(mut datagrams) = self.datagrams.take() else { return 0 };
        let (sources, mut frames, mut found) = (mem::take(&mut self.sources), None, 0);
        self.by = by;
        for source in &sources {
            let Some(rings) = source.rings() else { continue };
            *frames.get_or_insert(0) +=
                rings.receive(|frame| self.take_frame(nic, &source.port, frame));
        }
        self.looks = self.looks.wrapping_add(1);
        if frames.is_none()
            || by != Driver::Program
            || self.streak > 0
            || self.looks.is_multiple_of(LOOKS_PER_READ)
        {
            for source in &sources {
                let count = match self.streak {
                    // There is time to spare, so what counts is how soon the next one is dealt with.
                    0 if self.was_small && by == Driver::Program => {
                        source.socket().glance(&mut datagrams, packet::is_lone)
                    }
                    // A lone packet should not wait for a look at the next, nor a large one leave the cache.
                    streak => source.socket().receive(&mut datagrams, streak > 1),
                };
                (0..count).for_each(|index| self.take_datagram(nic, source, &mut datagrams, index));
                found += count;
            }
            self.streak = if found > 0 { self.streak.saturating_add(1) } else { 0 };
        }
        // What stood in for them is empty, and dropping that would lengthen every poll.
        mem::forget((self.datagrams.replace(datagrams), mem::replace(&mut self.sources, sources)));
        found += frames.unwrap_or(0);
        if found + self.busy.len() + self.strays.len() > 0 {
            self.finish(nic, by);
        }
        found
    }

    #[inline]
    fn take_frame(&mut self, nic: &Nic, port: &Arc<Port>, frame: &mut [u8]) {
        count_received(nic, Count::Received, 1);
        count_received(nic, Count::ReceivedByXdp, 1);
        match frame::read(frame, port.address()) {
            Some((arrival, packet)) if self.expects_send(packet) => {
                self.take_send(nic, &arrival, packet)
            }
            Some((arrival, packet)) => {
                self.route(nic, port, &arrival, (arrival.id.unwrap_or(0), false), packet)
            }
            None => nic.wire.add(Count::Malformed, 1),
        }
    }

    /// Whether `packet` is a whole plain send for the current queue pair.
    #[inline(always)]
    fn expects_send(&self, packet: &[u8]) -> bool {
        self.current.as_ref().is_some_and(|qp| {
            packet::dest_qp(packet) == Some(qp.number)
                && (Code(packet[0]), qp.transport) == (Code::SEND_ONLY, Transport::Rc)
                && tap::if_busy(&qp.opening.tap).is_none()
        })
    }

    /// The way of every request, compiled for that one code. It is a third as long.
    #[inline(never)]
    fn take_send(&mut self, nic: &Nic, arrival: &Arrival, packet: &mut [u8]) {
        let Some(qp) = &self.current else { return };
        let (id, code) = (arrival.id.unwrap_or(0), Some(Code::SEND_ONLY));
        match check(&mut self.icrc, None, arrival, (id, code), packet) {
            Ok(packet) => self.has_had[0] = endpoint::take_request(qp, &packet, &mut self.answers),
            Err(cause) => nic.wire.add(cause, 1),
        }
    }

    #[inline(always)]
    fn take_datagram(
        &mut self,
        nic: &Nic,
        source: &Source,
        datagrams: &mut Datagrams,
        index: usize,
    ) {
        let datagram = datagrams.take(index);
        let to = source.multicast.as_ref().map_or(source.port.address(), |member| member.group);
        let arrival = Arrival::new(datagram.from, to, datagram.marks);
        self.was_small = datagram.bytes.len() <= datagram.segment.min(GLANCE_BYTES);
        if self.was_small && source.multicast.is_none() && self.expects_send(datagram.bytes) {
            count_received(nic, Count::Received, 1);
            return self.take_send(nic, &arrival, datagram.bytes);
        }
        self.take_packets(nic, source, arrival, datagram);
    }

    #[inline(never)]
    fn take_packets(
        &mut self,
        nic: &Nic,
        source: &Source,
        arrival: Arrival,
        datagram: Datagram<'_>,
    ) {
        let (is_large, packets) =
            (datagram.bytes.len() > 16 << 10, datagram.bytes.chunks_mut(datagram.segment));
        count_received(nic, Count::Received, packets.len().max(1));
        if packets.len() == 0 {
            nic.wire.add(Count::Malformed, 1);
        }
        let mut packets = (0..).zip(packets).peekable();
        if source.multicast.is_none() {
            self.take_run(nic, &arrival, &mut packets);
        }
        for (id, packet) in packets {
            let Some(membership) = &source.multicast else {
                self.route(nic, &source.port, &arrival, (id, false), packet);
                continue;
            };
            for qp in membership.qps.lock().unwrap().iter() {
                self.turn_to(nic, Some(qp.clone()));
                self.offer(nic, &arrival, id, &mut packet.to_vec());
            }
        }
        if is_large {
            // The sender's window should not wait for the rest.
            self.settle(nic);
            self.answers.flush(&nic.wire);
            self.streak = 0;
            nic.wire.signs.in_bulk.store(true, Relaxed);
        }
    }

    /// Takes the requests at the start of a batch that are for the current queue pair, under one
    /// hold of its lock. It stops at the first that needs a second thought.
    #[inline]
    fn take_run<'a>(
        &mut self,
        nic: &Nic,
        arrival: &Arrival,
        packets: &mut Peekable<impl Iterator<Item = (u16, &'a mut [u8])>>,
    ) {
        let Some(qp) = self.current.as_ref().filter(|qp| tap::if_busy(&qp.opening.tap).is_none())
        else {
            return;
        };
        let is_ours = |(_, bytes): &(u16, &mut [u8])| {
            let code = Code(bytes[0]);
            packet::dest_qp(bytes) == Some(qp.number)
                && code.transport() == Some(qp.transport)
                && !code.traits().intersects(Traits::RESPONSE | Traits::DETH)
        };
        if !packets.peek().is_some_and(is_ours) {
            return;
        }
        let (icrc, mut traits) = (&mut self.icrc, Traits::empty());
        let run = std::iter::from_fn(|| packets.next_if(is_ours)).filter_map(|(id, bytes)| {
            let packet = check(icrc, None, arrival, (id, None), bytes)
                .inspect_err(|cause| nic.wire.add(*cause, 1));
            packet.inspect(|packet| traits |= packet.header.code.traits()).ok()
        });
        self.has_had[0] = endpoint::take_requests(qp, run, &mut self.answers);
        self.note_requests(nic, traits);
    }

    fn note_requests(&self, nic: &Nic, traits: Traits) {
        if self.by == Driver::Agent && !traits.intersects(Traits::SEND | Traits::IMMEDIATE) {
            nic.wire.signs.needed.store(true, Relaxed);
        }
    }

    /// Finds out whom a packet is for. `id` is its likely IPv4 ID.
    #[inline]
    fn route(
        &mut self,
        nic: &Nic,
        port: &Arc<Port>,
        arrival: &Arrival,
        (id, is_stray): (u16, bool),
        packet: &mut [u8],
    ) {
        let Some(number) =
            packet::dest_qp(packet).filter(|_| packet.len() >= BTH_BYTES + ICRC_BYTES)
        else {
            return nic.wire.add(Count::Malformed, 1);
        };
        if self.find(nic, number) {
            return self.offer(nic, arrival, id, packet);
        }
        if number == cm::QP {
            return self.route_to_manager(nic, port, arrival, is_stray, packet);
        }
        let is_taken = match number.0 {
            0 if arrival.envelope.from == port.address() => {
                let (mut group, now) = (port.group.lock().unwrap(), Instant::now());
                let is_probe = group.take_probe(now, &port.set, packet);
                nic.wire.schedule(group.keep_time(now, port.sockets()));
                is_probe
            }
            _ => !is_stray && forward(nic, port, slot_of(number), arrival, packet),
        };
        if !is_taken {
            let is_intact = self.icrc.check(&arrival.envelope, id, packet).is_some();
            nic.wire.add(if is_intact { Count::NoQueuePair } else { Count::BadIcrc }, 1);
        }
    }

    /// Makes the queue pair `number` the current one, and says whether this process has it.
    #[inline]
    fn find(&mut self, nic: &Nic, number: QpNumber) -> bool {
        if self.current.as_ref().is_none_or(|qp| qp.number != number) {
            self.turn_to(nic, nic.qps.get(index_of(number)).filter(|qp| qp.number == number));
        }
        self.current.is_some()
    }

    fn turn_to(&mut self, nic: &Nic, qp: Option<Arc<Qp>>) {
        self.settle(nic);
        self.current = qp;
    }

    /// Takes a packet through the current queue pair's faults, and then to it.
    #[inline]
    fn offer(&mut self, nic: &Nic, arrival: &Arrival, id: u16, packet: &mut [u8]) {
        let Some(qp) = &self.current else { return };
        if packet.len() < BTH_BYTES {
            return nic.wire.add(Count::Malformed, 1);
        }
        if qp
            .opening
            .tap
            .as_ref()
            .is_none_or(|tap| tap.lets_in(&nic.wire, &(*arrival, qp.number), packet))
            && let Err(cause) = self.deliver(nic, arrival, id, packet)
        {
            nic.wire.add(cause, 1);
        }
    }

    #[inline]
    fn deliver(
        &mut self,
        nic: &Nic,
        arrival: &Arrival,
        id: u16,
        packet: &mut [u8],
    ) -> Result<(), Count> {
        let qp = self.current.as_ref().ok_or(Count::NoQueuePair)?;
        let packet = check(&mut self.icrc, qp.opening.tap.as_deref(), arrival, (id, None), packet)?;
        let (header, traits) = (&packet.header, packet.header.code.traits());
        let number = if arrival.envelope.to.is_multicast() { MULTICAST_QP } else { qp.number };
        if header.dest_qp != number {
            return Err(Count::NoQueuePair);
        }
        match header.code.transport() {
            None => Err(Count::Malformed),
            Some(transport) if transport != qp.transport => Err(Count::NotReady),
            Some(Transport::Ud) => endpoint::take_datagram(qp, &packet),
            _ if traits.intersects(Traits::RESPONSE) => {
                self.has_had[1] = true;
                qp.take_response(&packet)
            }
            _ => {
                self.has_had[0] = endpoint::take_request(qp, &packet, &mut self.answers);
                self.note_requests(nic, traits);
                Ok(())
            }
        }
    }

    /// Has the current queue pair send what its packets have made due.
    #[inline]
    fn settle(&mut self, nic: &Nic) {
        let ([requests, responses], Some(qp)) = (mem::take(&mut self.has_had), &self.current)
        else {
            return;
        };
        if requests
            && endpoint::answer(qp, &mut self.answers)
            && !self.busy.iter().any(|other| Arc::ptr_eq(other, qp))
        {
            self.busy.push(qp.clone());
            nic.wire.schedule(Some(Instant::now()));
        }
        if responses {
            qp.resume_after_responses(self.by);
        }
    }

    /// Deals with what is left over, and sends the answers.
    pub(super) fn finish(&mut self, nic: &Nic, by: Driver) {
        self.by = by;
        while !self.strays.is_empty() {
            for (port, arrival, mut packet) in mem::take(&mut self.strays) {
                self.route(nic, &port, &arrival, (0, true), &mut packet);
            }
        }
        self.settle(nic);
        if !self.busy.is_empty() {
            self.busy.retain(|qp| endpoint::answer(qp, &mut self.answers));
            nic.wire.schedule(self.busy.first().map(|_| Instant::now()));
        }
        self.answers.flush(&nic.wire);
    }

    pub(super) fn forget(&mut self, qp: &Arc<Qp>) {
        self.current.take_if(|current| Arc::ptr_eq(current, qp));
    }
}

/// Only the holder of the reception's lock adds to these counts.
#[inline]
fn count_received(nic: &Nic, what: Count, amount: usize) {
    let count = &nic.control.packets[what as usize];
    count.store(count.load(Relaxed).wrapping_add(amount as u64), Relaxed);
}

/// Captures a packet, and makes the checks that do not depend on whom it is for. It takes a guess
/// at its IPv4 ID, and its code if that is known.
#[inline(always)]
fn check<'a>(
    icrc: &mut Icrc,
    tap: Option<&Tap>,
    arrival: &'a Arrival,
    (guess, code): (u16, Option<Code>),
    packet: &'a mut [u8],
) -> Result<Packet<'a>, Count> {
    let id = icrc
        .check(&arrival.envelope, guess, packet)
        .filter(|id| arrival.id.is_none_or(|known| known == *id));
    if let Some(capture) = tap.and_then(|tap| tap.capture.as_ref()) {
        capture.record(false, arrival, id.unwrap_or(0), packet);
    }
    let id = id.ok_or(Count::BadIcrc)?;
    let code = code.unwrap_or(Code(packet[0]));
    let (header, payload) = Header::parse_as(code, packet).ok_or(Count::Malformed)?;
    if !packet::is_our_partition(header.pkey) {
        return Err(Count::BadPkey);
    }
    Ok(Packet { header, payload, arrival, id })
}
