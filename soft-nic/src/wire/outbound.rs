//! Gathers packets for one host into datagrams, and sends those with one system call.

use super::port::Route;
use super::{Wire, tap};
use crate::limits::slot_of;
use crate::os::{DATAGRAM_BYTES, DATAGRAMS_PER_CALL};
use crate::roce::icrc::Icrc;
use crate::roce::packet::{BTH_BYTES, Header, ICRC_BYTES, MOST_OVERHEAD};
use crate::roce::tally::Count;
use crate::roce::{Payload, Sink};
use crate::summed_copy;
use arrayvec::ArrayVec;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// The longest payload that [`Lone`] takes.
const LONGEST_LONE: usize = 256;

/// Room for half of the largest window, which is what one acknowledgement lets go.
const BATCH_BYTES: usize = 9 * DATAGRAM_BYTES;

/// Packets of one length for one process: the kernel does not part them between sockets.
#[derive(Clone, Copy, Default)]
struct Datagram {
    start: usize,
    end: usize,
    packets: usize,
    /// The length of the first packet. A shorter one is the last.
    segment: usize,
    slot: u16,
}

impl Datagram {
    #[inline(always)]
    fn has_room(&self, bytes: usize, slot: u16, most_packets: usize) -> bool {
        let used = self.end - self.start;
        self.slot == slot
            && bytes <= self.segment
            && used == self.packets * self.segment
            && used + bytes <= DATAGRAM_BYTES
            && self.packets < most_packets
    }
}

pub(crate) struct Batch {
    bytes: Box<[u8]>,
    closed: ArrayVec<Datagram, DATAGRAMS_PER_CALL>,
    open: Datagram,
    route: Option<Arc<Route>>,
    icrc: Icrc,
}

impl Default for Batch {
    fn default() -> Self {
        let (closed, open, route, icrc) = Default::default();
        Self { bytes: vec![0; BATCH_BYTES].into(), closed, open, route, icrc }
    }
}

impl Batch {
    /// Where a state machine puts its packets for `route`.
    #[inline]
    pub(crate) fn to<'a>(&'a mut self, wire: &'a Wire, route: &'a Arc<Route>) -> Outlet<'a> {
        Outlet { batch: self, wire, route }
    }

    /// Ends the open datagram, and begins one for `route`.
    #[inline]
    fn begin(&mut self, wire: &Wire, route: &Arc<Route>, slot: u16) {
        let is_full =
            self.closed.remaining_capacity() == 1 || self.open.end + DATAGRAM_BYTES > BATCH_BYTES;
        // Rings gain nothing by waiting.
        if is_full || !self.is_for(route) || route.port.bypass.get().is_some() {
            self.flush(wire);
            self.route = Some(route.clone());
        } else if self.open.packets > 0 {
            self.closed.push(self.open);
        }
        let end = self.open.end;
        self.open = Datagram { start: end, end, slot, ..Datagram::default() };
    }

    #[inline(always)]
    fn is_for(&self, route: &Arc<Route>) -> bool {
        self.route.as_ref().is_some_and(|old| Arc::ptr_eq(old, route))
    }

    #[inline]
    pub(crate) fn flush(&mut self, wire: &Wire) {
        let Some(route) = self.route.take() else { return };
        let last = std::mem::take(&mut self.open);
        if self.closed.is_empty() {
            send(wire, &route, &self.bytes[..last.end], last.segment, last.packets);
        } else {
            self.closed.extend(Some(last).filter(|last| last.packets > 0));
            send_many(wire, &route, &self.bytes, &self.closed);
            self.closed.clear();
        }
        if let Some(tap) = &route.tap {
            tap.send_due(wire);
        }
    }
}

#[inline]
pub(super) fn send(wire: &Wire, route: &Route, bytes: &[u8], segment: usize, packets: usize) {
    if packets == 0 {
        return;
    }
    let bypass = route.port.bypass.get();
    if let Some(sent) = bypass.and_then(|bypass| bypass.send(route, bytes, segment, packets)) {
        wire.add(Count::Sent, sent);
        wire.add(Count::SentByXdp, sent);
        if sent < packets {
            wire.add(Count::NotSent, packets - sent);
        }
        return;
    }
    match route.port.udp.send(&route.name, route.marks, bytes, segment) {
        Ok(()) => wire.add(Count::Sent, packets),
        Err(error) => note_failure(wire, route, &error, packets),
    }
}

/// One that cannot be sent does not keep the others back.
#[inline(never)]
fn send_many(wire: &Wire, route: &Route, bytes: &[u8], mut datagrams: &[Datagram]) {
    while let [first, rest @ ..] = datagrams {
        let parts = datagrams.iter().map(|each| (&bytes[each.start..each.end], each.segment));
        match route.port.udp.send_many(&route.name, route.marks, parts) {
            Ok(count) => {
                wire.add(Count::Sent, datagrams[..count].iter().map(|each| each.packets).sum());
                datagrams = &datagrams[count..];
            }
            Err(error) => {
                note_failure(wire, route, &error, first.packets);
                datagrams = rest;
            }
        }
    }
}

#[cold]
fn note_failure(wire: &Wire, route: &Route, error: &io::Error, packets: usize) {
    tracing::debug!(%error, to = %route.envelope.to, "cannot send");
    wire.add(Count::NotSent, packets);
    if packets > 1 && error.raw_os_error() == Some(libc::EIO) {
        route.port.segments.store(1, Relaxed);
    }
}

/// Sends a packet that was held back, and so has lost its place in a batch.
pub(super) fn send_late(wire: &Wire, route: &Route, packet: &mut [u8]) {
    let mut icrc = Icrc::default();
    if icrc.check(&route.envelope, 0, packet).is_some_and(|id| id != 0) {
        icrc.seal(&route.envelope, 0, packet);
    }
    record(route, 0, packet);
    send(wire, route, packet, packet.len(), 1);
}

fn record(route: &Route, id: u16, packet: &[u8]) {
    let Some(capture) = route.tap.as_ref().and_then(|tap| tap.capture.as_ref()) else { return };
    capture.record(true, &route.departure(), id, packet);
}

pub(crate) struct Outlet<'a> {
    batch: &'a mut Batch,
    wire: &'a Wire,
    route: &'a Arc<Route>,
}

impl Sink for Outlet<'_> {
    #[inline(always)]
    fn send<E>(
        &mut self,
        header: &Header,
        length: usize,
        fill: impl FnOnce(&mut Payload<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (Self { batch, wire, route }, slot) = (self, slot_of(header.dest_qp));
        let bytes = header.packet_bytes(length);
        let most_packets = route.port.segments.load(Relaxed);
        if !(batch.is_for(route) && batch.open.has_room(bytes, slot, most_packets)) {
            batch.begin(wire, route, slot);
        }
        if batch.open.packets == 0 {
            batch.open.segment = bytes;
        }
        let (packet, id) = (&mut batch.bytes[batch.open.end..][..bytes], batch.open.packets as u16);
        let mut payload = Payload::from(header.encode(length, packet));
        if summed_copy::takes(length) {
            let (front, rest) = packet.split_at_mut(bytes - ICRC_BYTES - length);
            let sum_before = Some(match front.len() {
                BTH_BYTES => batch.icrc.lead(&route.envelope, id, bytes, header.base(length)),
                _ => batch.icrc.sum(&route.envelope, id, bytes, front).into(),
            });
            payload = Payload { sum_before, ..Payload::from(&mut rest[..length]) };
        }
        fill(&mut payload)?;
        match payload.sum_after {
            Some(sum) => Icrc::seal_with(sum, packet),
            None => batch.icrc.seal(&route.envelope, id, packet),
        }
        if let Some(tap) = tap::if_busy(&route.tap) {
            if !tap.lets_out(wire, route, packet) {
                return Ok(());
            }
            record(route, id, packet);
        }
        (batch.open.end, batch.open.packets) = (batch.open.end + bytes, batch.open.packets + 1);
        Ok(())
    }

    #[inline]
    fn count(&mut self, what: Count) {
        self.wire.add(what, 1);
    }
}

/// Sends a small packet at once, with no batch.
pub(crate) struct Lone<'a> {
    wire: &'a Wire,
    route: &'a Route,
    icrc: &'a mut Icrc,
}

impl<'a> Lone<'a> {
    /// For a payload of `length` bytes, unless that is too long or a tap wants to see it.
    #[inline(always)]
    pub(crate) fn new(
        wire: &'a Wire,
        route: &'a Route,
        icrc: &'a mut Icrc,
        length: usize,
    ) -> Option<Self> {
        let is_tapped = tap::if_busy(&route.tap).is_some();
        (length <= LONGEST_LONE && !is_tapped).then_some(Self { wire, route, icrc })
    }
}

impl Sink for Lone<'_> {
    #[inline(always)]
    fn send<E>(
        &mut self,
        header: &Header,
        length: usize,
        fill: impl FnOnce(&mut Payload<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut room = [0; LONGEST_LONE + MOST_OVERHEAD];
        let packet = &mut room[..header.packet_bytes(length)];
        fill(&mut header.encode(length, packet).into())?;
        self.icrc.seal(&self.route.envelope, 0, packet);
        send(self.wire, self.route, packet, packet.len(), 1);
        Ok(())
    }

    #[inline]
    fn count(&mut self, what: Count) {
        self.wire.add(what, 1);
    }
}
