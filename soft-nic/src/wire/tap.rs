//! The faults and the capture of one opening of the device. They wrap whatever link is under it.
//!
//! Faults act on what leaves and on what comes, so one end is enough. A packet that has met them
//! has a reserved bit set, and does not meet another end's too.

use super::capture::Capture;
use super::inbound::Arrival;
use super::port::Route;
use super::{Wire, outbound};
use crate::roce::faults::{Faults, Injector};
use crate::roce::packet::VARIANT_BYTE;
use ferroce_driver::QpNumber;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

const HAS_MET_FAULTS: u8 = 1;

/// A packet on its way in, and the queue pair that it is for.
pub(super) type Inbound = (Arrival, QpNumber);

pub(crate) struct Tap {
    /// Whether anything but a partition was asked for.
    marks_packets: bool,
    /// Whether it lets every packet through at once, and so need not be asked.
    is_calm: AtomicBool,
    pub(super) has_faults: bool,
    outgoing: Mutex<Injector<Arc<Route>>>,
    incoming: Mutex<Injector<Inbound>>,
    pub(super) capture: Option<Capture>,
}

/// The tap, if there is one that wants to hear of each packet.
#[inline(always)]
pub(super) fn if_busy(tap: &Option<Arc<Tap>>) -> Option<&Tap> {
    tap.as_deref().filter(|tap| !tap.is_calm.load(Relaxed) || tap.captures())
}

impl Tap {
    pub(crate) fn new(faults: &Faults, capture: Option<Capture>) -> Self {
        let (now, Faults { partition, seed, .. }) = (Instant::now(), faults.clone());
        let has_faults = *faults != Faults { seed, ..Faults::default() };
        Self {
            is_calm: (!has_faults).into(),
            has_faults,
            marks_packets: *faults != Faults { partition, seed, ..Faults::default() },
            outgoing: Injector::new(faults.clone(), now).into(),
            incoming: Injector::new(Faults { seed: !seed, ..faults.clone() }, now).into(),
            capture,
        }
    }

    pub(crate) fn captures(&self) -> bool {
        self.capture.is_some()
    }

    pub(crate) fn set_partitioned(&self, is_cut: bool) {
        self.outgoing.lock().unwrap().is_cut = is_cut;
        self.incoming.lock().unwrap().is_cut = is_cut;
        self.is_calm.store(!is_cut && !self.has_faults, Relaxed);
    }

    /// Says whether `packet` leaves now.
    pub(super) fn lets_out(&self, wire: &Wire, route: &Arc<Route>, packet: &mut [u8]) -> bool {
        packet[VARIANT_BYTE] |= if self.marks_packets { HAS_MET_FAULTS } else { 0 };
        let mut injector = self.outgoing.lock().unwrap();
        let now = injector.time(Instant::now);
        injector.admit(now, route, packet, |what| wire.add(what, 1))
    }

    /// Says whether `packet`, which has a base header, comes in now.
    pub(super) fn lets_in(&self, wire: &Wire, to: &Inbound, packet: &mut [u8]) -> bool {
        let mut injector = self.incoming.lock().unwrap();
        let now = injector.time(Instant::now);
        if packet[VARIANT_BYTE] & HAS_MET_FAULTS != 0 && !injector.is_partitioned(now) {
            return true;
        }
        let passes = injector.admit(now, to, packet, |what| wire.add(what, 1));
        wire.schedule(injector.deadline());
        passes
    }

    /// Sends the packets whose time has come.
    #[inline]
    pub(super) fn send_due(&self, wire: &Wire) {
        if !self.has_faults {
            return;
        }
        let mut injector = self.outgoing.lock().unwrap();
        if injector.deadline().is_some() {
            let now = Instant::now();
            while let Some((route, mut packet)) = injector.take_due(now) {
                outbound::send_late(wire, &route, &mut packet);
            }
            wire.schedule(injector.deadline());
        }
    }

    /// The next packet whose time to come in has come.
    pub(super) fn take_due(&self, wire: &Wire, now: Instant) -> Option<(Inbound, Vec<u8>)> {
        let mut injector = self.incoming.lock().unwrap();
        let due = injector.take_due(now);
        wire.schedule(injector.deadline().filter(|_| due.is_none()));
        due
    }

    /// Whether packets wait to leave.
    pub(super) fn holds_packets(&self) -> bool {
        self.outgoing.lock().unwrap().deadline().is_some()
    }

    /// Drops those, which hold their routes, and so this tap.
    pub(super) fn clear(&self) {
        *self.outgoing.lock().unwrap() = Injector::new(Faults::default(), Instant::now());
    }
}
