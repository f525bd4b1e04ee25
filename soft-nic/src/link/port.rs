//! UDP port 4791 on one address: its links, and the choice between them.

use super::context::LinkContext;
use super::route::Route;
use super::udp::UdpLink;
use super::udp::group::{Group, Sockets};
use super::xdp::{XdpDestination, XdpLink};
use super::{Burst, IpHeader, Link, RxState};
use crate::core::address::is_here;
use crate::roce::PORT;
use crate::roce::congestion::SocketShares;
use crate::sys::spin_lock::SpinLock;
use crate::sys::{Interface, SocketSet, UdpSocket, out_of_resources};
use ferroce_driver::{Error, ErrorKind, Result};
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) struct Port {
    pub(crate) interface: Interface,
    // The socket is closed before the group learns that this process has left.
    pub(crate) xdp: OnceLock<XdpLink>,
    pub(crate) udp: Arc<UdpLink>,
    /// It is readable while the group has something to do.
    pub(crate) group_sockets: SocketSet,
    pub(crate) group: Mutex<Group>,
    pub(crate) shares: SpinLock<SocketShares>,
}

/// The interface that has `address`.
fn interface(operation: &'static str, address: IpAddr) -> Result<Interface> {
    Interface::with(address).ok_or_else(|| {
        if let Err(error) = Interface::list() {
            return out_of_resources(operation, "listing the interfaces", error);
        }
        Error::new(
            ErrorKind::AddressGone,
            operation,
            format_args!("this host has lost the address {address}"),
        )
        .with_remedy("give the interface its address again, or open the device anew")
    })
}

pub(crate) fn cannot_bind(operation: &'static str, address: IpAddr, error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::AddrInUse => {
            let cause = format_args!(
                "UDP port {PORT} on {address} is in use by another user, another program, or the kernel's rxe"
            );
            Error::new(ErrorKind::AddressInUse, operation, cause).with_remedy(format_args!(
                "find it with `ss -ulpn sport = {PORT}`, or set FERROCE_ADDR to another address"
            ))
        }
        io::ErrorKind::AddrNotAvailable => Error::new(
            ErrorKind::AddressGone,
            operation,
            format_args!("{address} cannot be used yet"),
        )
        .with_remedy("bring its interface up, and wait until `ip addr` does not show the address as tentative"),
        _ => out_of_resources(operation, "opening a UDP socket", error),
    }
}

impl Port {
    /// `slot` is this process's.
    pub(crate) fn open(
        context: &Arc<LinkContext>,
        operation: &'static str,
        address: IpAddr,
        slot: u16,
    ) -> Result<Self> {
        let interface = interface(operation, address)?;
        let open = || {
            // The group's other members must find this process as soon as it takes packets.
            let group_sockets = SocketSet::new()?;
            let group = Group::new(address, slot, &group_sockets)?.into();
            let socket = UdpSocket::shared(&interface, PORT)?;
            let shares = SpinLock::new(SocketShares::new(socket.buffer_bytes()?));
            let (udp, xdp) = (Arc::new(UdpLink::new(context, socket, address)), OnceLock::new());
            Ok(Self { interface, xdp, udp, group_sockets, group, shares })
        };
        open().map_err(|error| cannot_bind(operation, address, error))
    }

    #[inline]
    pub(crate) fn address(&self) -> IpAddr {
        self.interface.address
    }

    pub(crate) fn sockets(&self) -> Sockets<'_> {
        Sockets { udp: &self.udp.socket, set: &self.group_sockets }
    }

    /// Has the port learn the hop limit of each packet, for GRHs and captures.
    pub(crate) fn report_hop_limits(&self) {
        _ = self.udp.socket.report_hop_limits();
    }
}

impl Link for Port {
    type Destination = XdpDestination;

    #[inline]
    fn context(&self) -> &LinkContext {
        self.udp.context()
    }

    /// The port may get its rings later, so every destination suits both links.
    fn destination(&self, to: IpAddr) -> XdpDestination {
        self.udp.destination(to).into()
    }

    #[inline]
    fn batch_limits(&self) -> (usize, usize) {
        self.xdp.get().map_or_else(|| self.udp.batch_limits(), XdpLink::batch_limits)
    }

    #[inline]
    fn send(&self, header: &IpHeader, to: &XdpDestination, bursts: &mut [Burst<'_>]) {
        match self.xdp.get() {
            Some(xdp) => xdp.send(header, to, bursts),
            None => self.udp.send(header, &to.udp, bursts),
        }
    }

    #[inline]
    fn receive(&self, state: &mut RxState, each: impl FnMut(&IpHeader, Burst<'_>)) -> usize {
        match self.xdp.get() {
            Some(xdp) => xdp.receive(state, each),
            None => self.udp.receive(state, each),
        }
    }
}

impl Route<Port> {
    pub(crate) fn port(&self) -> &Port {
        &self.link.inner
    }

    /// Refuses the route if the host has lost the route's source address.
    pub(crate) fn check_address(&self, operation: &'static str) -> Result<()> {
        // A tentative address has no local route yet, but its interface lists it.
        let from = self.from();
        if is_here(operation, from)? { Ok(()) } else { interface(operation, from).map(drop) }
    }

    #[cold]
    pub(crate) fn has_lost_address(&self) -> bool {
        self.check_address("send").is_err_and(|error| error.kind() == ErrorKind::AddressGone)
    }

    /// Refuses the route if its port cannot send by it.
    pub(crate) fn check(&self, operation: &'static str) -> Result<()> {
        self.check_address(operation)?;
        let (port, way) = (self.port(), (&self.header, &self.destination));
        port.xdp.get().map_or(Ok(()), |xdp| xdp.check(operation, way, &port.interface.name))
    }
}
