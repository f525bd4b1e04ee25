//! The `xdp` link: a port's packets to other hosts go as frames through AF_XDP rings.
//!
//! The port's socket keeps what only the kernel can do: this host, multicast, and the first packets
//! to a neighbour, which it holds while it asks for that one's address.

use super::frame;
use super::inbound::Arrival;
use super::port::Route;
use crate::nic::out_of_resources;
use crate::os::xdp::Rings;
use crate::os::{self, NextHop, Routing};
use crate::roce::packet::MOST_OVERHEAD;
use crate::spin_lock::SpinLock;
use ferroce_driver::{Error, ErrorKind, Mtu, OPEN, Result};
use std::io;
use std::net::IpAddr;
use std::sync::Mutex;

/// The largest whose packets fit a frame.
pub(crate) const MOST_MTU: Mtu = Mtu::B2048;

pub(super) struct Bypass {
    pub(super) rings: Rings,
    routing: Mutex<Routing>,
}

/// A route's next hop, and the second in which it was looked up. It holds until that ends.
pub(super) type KnownHop = SpinLock<Option<(NextHop, i64)>>;

impl Bypass {
    pub(super) fn open(address: Option<IpAddr>) -> Result<Self> {
        let routing = Routing::open()
            .map_err(|error| out_of_resources(OPEN, "opening a netlink socket", error))?;
        Ok(Self { rings: Rings::open(address)?, routing: routing.into() })
    }

    #[inline]
    fn next_hop(&self, route: &Route) -> io::Result<NextHop> {
        let (now, known) = (os::this_second(), *route.hop.lock());
        known
            .filter(|(_, then)| now == *then)
            .map_or_else(|| self.look_up(route, now), |(hop, _)| Ok(hop))
    }

    #[cold]
    fn look_up(&self, route: &Route, now: i64) -> io::Result<NextHop> {
        let (from, to) = (route.envelope.from, route.envelope.to);
        let hop = self.routing.lock().unwrap().next_hop(self.rings.ethernet.index, from, to)?;
        *route.hop.lock() = (hop != NextHop::Unresolved).then_some((hop, now));
        Ok(hop)
    }

    /// Refuses a route that these rings cannot take.
    pub(super) fn check(&self, operation: &'static str, route: &Route) -> Result<()> {
        let Ok(NextHop::OtherInterface(other)) = self.next_hop(route) else { return Ok(()) };
        let other = nix::net::if_::if_indextoname(other).unwrap_or_default();
        let (to, ours) = (route.envelope.to, &route.port.interface.name);
        let cause = format_args!(
            "the route to {to} leaves by {}, and the xdp link is on {ours}",
            other.to_string_lossy()
        );
        Err(Error::new(ErrorKind::Unreachable, operation, cause)
            .with_remedy("set FERROCE_ADDR to this host's address on that interface"))
    }

    /// Sends `bytes` as packets of `segment` bytes, and says how many have left. `None` leaves them
    /// to the socket.
    #[inline]
    pub(super) fn send(
        &self,
        route: &Route,
        bytes: &[u8],
        segment: usize,
        packets: usize,
    ) -> Option<usize> {
        let macs = match self.next_hop(route) {
            // Another opening in this process may have a larger MTU.
            Ok(NextHop::Neighbour(mac)) if segment <= MOST_MTU.bytes() as usize + MOST_OVERHEAD => {
                [self.rings.ethernet.mac, mac]
            }
            Ok(NextHop::NotRemote | NextHop::Unresolved) => return None,
            _ => return Some(0),
        };
        let (way, mut parts) = (route.departure(), bytes.chunks(segment));
        Some(self.rings.send(packets, |id, into| {
            frame::write(into, macs, &way, id as u16, parts.next().unwrap_or_default())
        }))
    }
}

impl Route {
    /// What its packets' IP and UDP headers say.
    #[inline]
    pub(super) fn departure(&self) -> Arrival {
        Arrival { envelope: self.envelope, marks: self.marks, id: None }
    }
}
