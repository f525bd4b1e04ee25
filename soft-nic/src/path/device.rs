//! What the paths keep for one open device.

use super::{Nic, OpenDevice};
use crate::limits::{LOOPBACKS, default_owner};
use crate::link::Link;
use crate::link::capture::Capture;
use crate::link::context::{COUNTERS, LinkContext};
use crate::link::faults::Faults;
use crate::link::port::Port;
use crate::link::route::Route;
use crate::link::tap::Tap;
use crate::packet_counter::PacketCounter;
use ferroce_driver::{GlobalRoute, Result};
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

pub(crate) struct DevicePath {
    pub(crate) context: Arc<LinkContext>,
    /// What the device's ports had counted when the device was opened.
    earlier_counts: [u64; COUNTERS],
    /// The address that the device was given, beside the loopback addresses.
    pub(crate) addr: Option<IpAddr>,
    /// The device has a tap exactly if it wants packets even within this host.
    pub(crate) tap: Option<Arc<Tap>>,
    /// On the `xdp` link, whether the interface's driver needs no copy.
    pub(crate) is_zero_copy: Option<bool>,
}

/// What the UDP ports on a device's addresses have counted of the packets that belong to no device.
fn port_counts(nic: &Nic, index: usize, addr: Option<IpAddr>) -> [u64; COUNTERS] {
    let loopbacks = LOOPBACKS
        .into_iter()
        .filter(|address| addr.is_none() && default_owner(*address) == Some(index));
    let mut sums = [0u64; COUNTERS];
    for port in loopbacks.chain(addr).filter_map(|address| nic.paths.packet.open_port(address)) {
        sums.iter_mut().zip(port.context().counts()).for_each(|(sum, count)| *sum += count);
    }
    (sums[PacketCounter::Sent as usize], sums[PacketCounter::Received as usize]) = (0, 0);
    sums
}

impl DevicePath {
    pub(crate) fn new(nic: &Nic, index: usize, addr: Option<IpAddr>) -> Self {
        let (context, earlier_counts) =
            (nic.paths.packet.context.child(Some(index)), port_counts(nic, index, addr));
        Self { context, earlier_counts, addr, tap: None, is_zero_copy: None }
    }

    /// Has the port on `addr` use AF_XDP.
    pub(crate) fn use_xdp(&mut self, nic: &Nic, addr: Option<IpAddr>) -> Result<()> {
        self.is_zero_copy = Some(nic.paths.packet.use_xdp(nic, addr)?);
        Ok(())
    }

    /// Has all of the device's traffic go as packets, through these faults and into this capture file.
    pub(crate) fn use_packets(
        &mut self,
        nic: &Nic,
        faults: &Faults,
        pcap: Option<&Path>,
    ) -> Result<()> {
        let tap = Arc::new(Tap::new(faults, pcap.map(Capture::open).transpose()?, Instant::now()));
        nic.paths.packet.add_tap(self.tap.insert(tap));
        Ok(())
    }
}

impl OpenDevice {
    #[inline]
    pub(crate) fn wants_packets(&self) -> bool {
        self.path.tap.is_some()
    }

    /// The packet counters of this open device, by name.
    pub(crate) fn counts(&self) -> Vec<(&'static str, u64)> {
        let (own, ports) =
            (self.path.context.counts(), port_counts(&self.nic, self.index, self.path.addr));
        let count = |index: usize| own[index] + ports[index] - self.path.earlier_counts[index];
        PacketCounter::NAMES.iter().enumerate().map(|(index, name)| (*name, count(index))).collect()
    }

    pub(super) fn route_by(&self, port: Arc<Port>, to: &GlobalRoute) -> Arc<Route> {
        let from = port.address();
        Route::new((port, from), to, self.path.tap.clone(), Some(self.path.context.clone()))
    }

    /// The route from `from`, whose port is opened if need be. Call it under no lock of a queue.
    pub(crate) fn route(
        &self,
        operation: &'static str,
        from: IpAddr,
        to: &GlobalRoute,
    ) -> Result<Arc<Route>> {
        let port = self.nic.paths.packet.port(&self.nic, operation, from)?;
        if self.path.tap.as_ref().is_some_and(|tap| tap.capture.is_some()) {
            port.report_hop_limits();
        }
        let route = self.route_by(port, to);
        route.check(operation).map(|()| route)
    }

    /// The addresses at which packets may come unannounced. Each comes with whether the device can do
    /// without that address, since a host may lack IPv6.
    pub(crate) fn listening_addresses(&self) -> impl Iterator<Item = (IpAddr, bool)> {
        let all = self.addresses().iter().enumerate().map(|(index, address)| (*address, index > 0));
        all.filter(|(address, _)| self.wants_packets() || self.path.addr == Some(*address))
    }
}
