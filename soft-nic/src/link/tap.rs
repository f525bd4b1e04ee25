//! The fault injection and the capture of one open device, around whatever link is below.
//!
//! Faults act on packets that leave and on packets that arrive, so one end of a connection is enough.
//! If both ends inject faults, each packet is exposed to them only once. The sender sets a reserved BTH
//! bit, and the receiver leaves such packets alone.

use super::capture::Capture;
use super::context::LinkContext;
use super::faults::{Faults, Injector};
use super::port::Port;
use super::{Burst, IpHeader, Link, RxState};
use crate::packet_counter::PacketCounter;
use crate::roce::icrc::Icrc;
use crate::roce::packet::VARIANT_BYTE;
use ferroce_driver::QpNumber;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

const HAS_MET_FAULTS: u8 = 1;

/// Where a packet that is held back on its way out is going. The packet keeps its tap alive, so that
/// the packet still leaves after its device is closed.
type Outbound<L> = (Tapped<L>, IpHeader, <L as Link>::Destination);
/// The header of a packet that is held back on its way in, and the QP that the packet is for.
pub(crate) type Inbound = (IpHeader, QpNumber);

pub(crate) struct Tap<L: Link = Port> {
    pub(crate) has_faults: bool,
    /// Whether any fault but a partition was asked for.
    marks_packets: bool,
    /// Whether every packet gets through at once.
    is_transparent: AtomicBool,
    outgoing: Mutex<Injector<Outbound<L>>>,
    incoming: Mutex<Injector<Inbound>>,
    pub(crate) capture: Option<Capture>,
}

impl<L: Link> Tap<L> {
    /// A partition is timed from `start`.
    pub(crate) fn new(faults: &Faults, capture: Option<Capture>, start: Instant) -> Self {
        let Faults { partition, seed, .. } = faults.clone();
        let has_faults = *faults != Faults { seed, ..Faults::default() };
        Self {
            has_faults,
            marks_packets: *faults != Faults { partition, seed, ..Faults::default() },
            is_transparent: (!has_faults).into(),
            outgoing: Injector::new(faults.clone(), start).into(),
            incoming: Injector::new(Faults { seed: !seed, ..faults.clone() }, start).into(),
            capture,
        }
    }

    pub(crate) fn set_partitioned(&self, is_cut: bool) {
        self.outgoing.lock().unwrap().is_cut = is_cut;
        self.incoming.lock().unwrap().is_cut = is_cut;
        self.is_transparent.store(!is_cut && !self.has_faults, Relaxed);
    }

    /// Takes the packets that are lost or delayed out of a burst, and captures the rest.
    fn filter(&self, way: &Outbound<L>, burst: &mut Burst<'_>) {
        let ((link, header, ..), mut icrc) = (way, Icrc::default());
        let (bytes, mut injector) =
            (std::mem::take(&mut burst.bytes), self.outgoing.lock().unwrap());
        let (now, mut kept) = (injector.time(|| link.now()), 0);
        for start in (0..bytes.len()).step_by(burst.segment) {
            let (length, id) =
                (burst.segment.min(bytes.len() - start), (kept / burst.segment) as u16);
            if start != kept {
                // The packet moves up in the burst, and so gets another IP identification.
                bytes.copy_within(start..start + length, kept);
                icrc.seal(&header.addresses, id, &mut bytes[kept..][..length]);
            }
            let packet = &mut bytes[kept..][..length];
            packet[VARIANT_BYTE] |= if self.marks_packets { HAS_MET_FAULTS } else { 0 };
            if injector.admit(now, way, packet, |what| link.context().count(what, 1)) {
                self.capture.iter().for_each(|capture| capture.record(true, header, id, packet));
                kept += length;
            }
        }
        burst.bytes = &mut bytes[..kept];
    }

    /// Sends the delayed packets whose time has come.
    pub(crate) fn send_due(&self, context: &LinkContext, clock: impl FnOnce() -> Instant) {
        let mut injector = self.outgoing.lock().unwrap();
        if injector.deadline().is_none() {
            return;
        }
        let (now, mut icrc) = (clock(), Icrc::default());
        while let Some(((link, header, to), mut packet)) = injector.take_due(now) {
            // The packet now leaves alone. A corrupted packet keeps its wrong ICRC.
            if icrc.check(&header.addresses, 0, &mut packet).is_some_and(|id| id != 0) {
                icrc.seal(&header.addresses, 0, &mut packet);
            }
            self.capture.iter().for_each(|capture| capture.record(true, &header, 0, &packet));
            link.send_past_tap(&header, &to, &mut [Burst::of_one(&mut packet)]);
        }
        context.schedule(injector.deadline());
    }

    /// Drops the packets that wait to leave.
    pub(crate) fn clear(&self) {
        *self.outgoing.lock().unwrap() = Injector::new(Faults::default(), Instant::now());
    }

    /// When the next delayed packet is due to leave, if any waits.
    pub(crate) fn next_departure(&self) -> Option<Instant> {
        self.outgoing.lock().unwrap().deadline()
    }

    /// Says whether `packet`, which has a BTH, comes in now. A port serves every device that its
    /// process has open, so this is asked only once the packet's QP is known.
    #[inline]
    pub(crate) fn admit(&self, context: &LinkContext, to: &Inbound, packet: &mut [u8]) -> bool {
        if self.is_transparent.load(Relaxed) {
            return true;
        }
        let mut injector = self.incoming.lock().unwrap();
        let now = injector.time(Instant::now);
        if packet[VARIANT_BYTE] & HAS_MET_FAULTS != 0 && !injector.is_partitioned(now) {
            return true;
        }
        let passes = injector.admit(now, to, packet, |what| context.count(what, 1));
        context.schedule(injector.deadline());
        passes
    }

    /// The next delayed packet whose time to come in has come.
    pub(crate) fn take_due(
        &self,
        context: &LinkContext,
        now: Instant,
    ) -> Option<(Inbound, Vec<u8>)> {
        let mut injector = self.incoming.lock().unwrap();
        let due = injector.take_due(now);
        context.schedule(injector.deadline().filter(|_| due.is_none()));
        due
    }
}

/// A link with a device's tap around it.
pub(crate) struct Tapped<L: Link> {
    pub(crate) inner: Arc<L>,
    pub(crate) tap: Option<Arc<Tap<L>>>,
    /// The context of the device. An answer that belongs to no device has none.
    pub(crate) device: Option<Arc<LinkContext>>,
}

impl<L: Link> Clone for Tapped<L> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), tap: self.tap.clone(), device: self.device.clone() }
    }
}

impl<L: Link> Tapped<L> {
    #[inline]
    fn send_past_tap(&self, header: &IpHeader, to: &L::Destination, bursts: &mut [Burst<'_>]) {
        if let Some(device) = &self.device {
            let packets = bursts.iter().map(Burst::packets).sum();
            if device.is_cut_off.load(Relaxed) {
                return device.count(PacketCounter::InjectedOutage, packets);
            }
            device.count_departures(packets);
        }
        self.inner.send(header, to, bursts);
    }
}

impl<L: Link> Link for Tapped<L> {
    type Destination = L::Destination;

    #[inline]
    fn context(&self) -> &LinkContext {
        self.device.as_deref().unwrap_or_else(|| self.inner.context())
    }

    fn destination(&self, to: IpAddr) -> L::Destination {
        self.inner.destination(to)
    }

    #[inline]
    fn batch_limits(&self) -> (usize, usize) {
        self.inner.batch_limits()
    }

    #[inline]
    fn send(&self, header: &IpHeader, to: &L::Destination, bursts: &mut [Burst<'_>]) {
        let is_active =
            |tap: &&Arc<Tap<L>>| !tap.is_transparent.load(Relaxed) || tap.capture.is_some();
        let Some(tap) = self.tap.as_ref().filter(is_active) else {
            return self.send_past_tap(header, to, bursts);
        };
        let (way, mut kept) = ((self.clone(), *header, to.clone()), 0);
        for index in 0..bursts.len() {
            tap.filter(&way, &mut bursts[index]);
            if !bursts[index].bytes.is_empty() {
                bursts.swap(kept, index);
                kept += 1;
            }
        }
        self.send_past_tap(header, to, &mut bursts[..kept]);
        tap.send_due(self.context(), || self.now());
    }

    /// Faults meet these packets later, in [`Tap::admit`].
    fn receive(&self, state: &mut RxState, each: impl FnMut(&IpHeader, Burst<'_>)) -> usize {
        self.inner.receive(state, each)
    }

    fn now(&self) -> Instant {
        self.inner.now()
    }
}
