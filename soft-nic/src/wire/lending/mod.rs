//! Sends the middle of a long message from pages that the kernel borrows, and so need not copy.
//!
//! That takes more system calls, and on some processors it is slow to write to pages that another
//! core has read. So each connection times both ways, and takes the quicker.

mod ring;
mod trial;

use super::port::Route;
use super::{Wire, outbound, tap};
use crate::os::SEGMENTS;
use crate::roce::Payload;
use crate::roce::packet::Header;
use crate::roce::tally::Count;
use ring::Ring;
use std::io::ErrorKind;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use trial::Trial;

/// A shorter run is not worth its calls.
pub(crate) const LEAST_RUN_BYTES: usize = 96 << 10;

/// One reliable connection's.
#[derive(Default)]
pub(crate) struct Lender {
    ring: Option<Ring>,
    trial: Trial,
    has_failed: bool,
    /// When this turn's first run began, and the packets since.
    turn: Option<(Instant, u32)>,
    /// The packets that wait in the ring: the first one's number, and how many they are.
    run: Option<(u32, u32)>,
}

impl Lender {
    /// Hears that full packets follow, from `psn` on, and says whether it takes them.
    pub(crate) fn begin(&mut self, route: &Route, psn: u32, mtu: usize) -> bool {
        let is_plain = route.port.bypass.get().is_none()
            && route.port.segments.load(Relaxed) == SEGMENTS
            && tap::if_busy(&route.tap).is_none();
        if self.run.is_some() || self.has_failed || !is_plain {
            return false;
        }
        if self.trial.lends() {
            self.ring = self.ring.take().or_else(|| Ring::new(mtu));
            self.run = self.ring.as_ref().map(|_| (psn, 0));
        }
        self.turn.get_or_insert_with(|| (Instant::now(), 0));
        self.run.is_some()
    }

    /// Whether this packet goes on with a run, and so is for `put`. Any other ends the run.
    #[inline(always)]
    pub(crate) fn takes(
        &mut self,
        wire: &Wire,
        route: &Route,
        header: &Header,
        length: usize,
    ) -> bool {
        let Some((_, packets)) = &mut self.turn else { return false };
        *packets += 1;
        let (Some((first, count)), Some(ring)) = (self.run, &self.ring) else { return false };
        let goes_on = header.psn == first.wrapping_add(count) && ring.fits(header, length);
        if !goes_on {
            self.end_run(wire, route);
        }
        goes_on
    }

    #[inline(always)]
    pub(crate) fn put<E>(
        &mut self,
        route: &Route,
        header: &Header,
        fill: impl FnOnce(&mut Payload<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let ((_, count), ring) = self.run.as_mut().zip(self.ring.as_mut()).expect("it takes it");
        let id = *count % ring.packets_per_datagram as u32;
        ring.put(&route.envelope, id as u16, header, fill)?;
        *count += 1;
        Ok(())
    }

    /// Sends the packets that wait. What cannot be lent is copied.
    #[inline(never)]
    fn end_run(&mut self, wire: &Wire, route: &Route) {
        let (Some((first, count)), Some(ring)) = (self.run.take(), &self.ring) else { return };
        let sizes @ (segment, most) = (ring.packet_bytes(), ring.packets_per_datagram);
        let lent =
            route.port.udp.lend(&route.name, route.marks, &mut ring.packets(first, count), sizes);
        let Err((sent, error)) = lent else { return wire.add(Count::Sent, count as usize) };
        tracing::debug!(%error, "cannot lend pages to the kernel");
        wire.add(Count::Sent, sent);
        let [front, back] = ring.packets(first, count);
        for datagram in [&*front, &*back].concat()[sent * segment..].chunks(most * segment) {
            outbound::send(wire, route, datagram, segment, datagram.len() / segment);
        }
        if error.kind() != ErrorKind::WouldBlock {
            (self.has_failed, self.ring) = (true, None);
        }
    }

    /// Call it once all of a turn's packets have left.
    #[inline(always)]
    pub(crate) fn end_turn(&mut self, wire: &Wire, route: &Route) {
        if let Some((start, packets)) = self.turn.take() {
            self.end_run(wire, route);
            self.trial.note(start.elapsed() / packets.max(1));
        }
    }
}
