//! One direction of a faulty network: the production `Batch` and `Tap`, over the simulated link.

use crate::link::batch::Batch;
use crate::link::faults::Faults;
use crate::link::route::Route;
use crate::link::sim::SimLink;
use crate::link::tap::Tap;
use crate::link::{Link, RxState};
use crate::packet_counter::PacketCounter;
use crate::roce::icrc::Icrc;
use crate::roce::packet::Header;
use crate::roce::{Payload, Sink};
use ferroce_driver::GlobalRoute;
use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) struct Direction {
    route: Arc<Route<SimLink>>,
    tap: Arc<Tap<SimLink>>,
    batch: Batch<SimLink>,
    rx: RxState,
    arrived: VecDeque<Vec<u8>>,
    sent: usize,
}

impl Direction {
    /// `faults` must have a delay.
    pub(super) fn new(faults: Faults, now: Instant) -> Self {
        let ip: IpAddr = match faults.seed.is_multiple_of(2) {
            true => [192, 0, 2, 1].into(),
            false => [0xfd00, 0, 0, 0, 0, 0, 0, 1].into(),
        };
        let (link, tap) = (Arc::new(SimLink::new(now)), Arc::new(Tap::new(&faults, None, now)));
        let route =
            Route::new((link, ip), &GlobalRoute::new(ip.into(), 0), Some(tap.clone()), None);
        let (batch, rx, arrived) = Default::default();
        Self { route, tap, batch, rx, arrived, sent: 0 }
    }

    pub(super) fn now(&self) -> Instant {
        self.route.link.now()
    }

    pub(super) fn advance_to(&self, time: Instant) {
        self.route.link.inner.advance_to(time);
    }

    /// When the next packet arrives, if any is on its way.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.tap.next_departure()
    }

    /// How many packets have been sent, including those that were then lost.
    pub(super) fn sent(&self) -> usize {
        self.sent
    }

    pub(super) fn counted(&self, what: PacketCounter) -> u64 {
        self.route.link.context().counts()[what as usize]
    }

    pub(super) fn flush(&mut self) {
        self.batch.flush();
    }

    /// The next packet that has arrived intact.
    pub(super) fn receive(&mut self) -> Option<Vec<u8>> {
        self.tap.send_due(self.route.link.context(), || self.now());
        self.route.link.receive(&mut self.rx, |ip, burst| {
            for packet in burst.bytes.chunks_mut(burst.segment) {
                let is_intact = Icrc::default().check(&ip.addresses, 0, packet).is_some();
                self.arrived.extend(is_intact.then(|| packet.to_vec()));
            }
        });
        self.arrived.pop_front()
    }
}

impl Drop for Direction {
    fn drop(&mut self) {
        self.tap.clear();
    }
}

impl Sink for Direction {
    fn send<E>(
        &mut self,
        header: &Header,
        length: usize,
        fill: impl FnOnce(&mut Payload<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.sent += 1;
        self.batch.to(&self.route).send(header, length, fill)
    }

    fn count(&mut self, what: PacketCounter) {
        self.batch.to(&self.route).count(what);
    }
}

pub(super) fn any_faults(random: &mut fastrand::Rng) -> Faults {
    let mut chance =
        |most: f64| [0.0, most, most * random.f64(), most * random.f64()][random.usize(..4)];
    let [loss, duplicate, reorder, corrupt] = [0.2, 0.2, 0.2, 0.05].map(&mut chance);
    let delay = Duration::from_micros(1 << random.u32(..14));
    Faults { loss, duplicate, reorder, corrupt, delay, seed: random.u64(..), ..Faults::default() }
}
