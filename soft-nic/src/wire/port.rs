//! UDP port 4791 on one address, and the way from it to a peer.

use super::bypass::{Bypass, KnownHop};
use super::group::{Group, Sockets};
use super::tap::Tap;
use crate::nic::out_of_resources;
use crate::opening::is_here;
use crate::os::{HOP_LIMIT, Interface, Marks, SEGMENTS, SocketSet, UdpSocket};
use crate::roce::PORT;
use crate::roce::icrc::Envelope;
use ferroce_driver::{Error, ErrorKind, GlobalRoute, Mtu, Result};
use nix::sys::socket::SockaddrStorage;
use std::io;
use std::net::IpAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) struct Port {
    pub(super) interface: Interface,
    // It is closed before the group learns of our leaving.
    pub(super) udp: UdpSocket,
    pub(super) set: SocketSet,
    pub(super) group: Mutex<Group>,
    pub(super) bypass: OnceLock<Bypass>,
    buffer_bytes: usize,
    /// The most packets in one datagram. It is 1 if the interface cannot cut them apart.
    pub(super) segments: AtomicUsize,
}

/// The interface that has `address`.
pub(super) fn interface(operation: &'static str, address: IpAddr) -> Result<Interface> {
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

pub(super) fn cannot_bind(operation: &'static str, address: IpAddr, error: io::Error) -> Error {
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
        .with_remedy("bring its interface up, and wait until `ip addr` does not call it tentative"),
        _ => out_of_resources(operation, "opening a UDP socket", error),
    }
}

impl Port {
    pub(super) fn open(operation: &'static str, address: IpAddr, slot: u16) -> Result<Self> {
        let interface = interface(operation, address)?;
        let open = || {
            // The others must find this process as soon as it takes packets.
            let set = SocketSet::new()?;
            let group = Group::new(address, slot, &set)?.into();
            let udp = UdpSocket::shared(&interface, PORT)?;
            let buffer_bytes = udp.buffer_bytes()?;
            Ok(Self {
                interface,
                udp,
                set,
                group,
                bypass: OnceLock::new(),
                buffer_bytes,
                segments: SEGMENTS.into(),
            })
        };
        open().map_err(|error| cannot_bind(operation, address, error))
    }

    pub(crate) fn address(&self) -> IpAddr {
        self.interface.address
    }

    pub(super) fn sockets(&self) -> Sockets<'_> {
        Sockets { udp: &self.udp, set: &self.set }
    }

    /// Has it learn the traffic class and the hop limit of what comes, for datagrams and captures.
    pub(crate) fn report_marks(&self) {
        _ = self.udp.report_marks();
    }

    /// The packets that fit a socket like this one, which is all that is known of the peer's.
    pub(crate) fn window(&self, mtu: Mtu) -> u32 {
        // A lone packet is charged the power of two above it, and the kernel's own records.
        (self.buffer_bytes / (2 * mtu.bytes() as usize + 512)) as u32
    }
}

/// All that a packet needs to leave.
pub(crate) struct Route {
    pub(crate) port: Arc<Port>,
    pub(crate) envelope: Envelope,
    pub(super) name: SockaddrStorage,
    pub(super) marks: Marks,
    pub(super) tap: Option<Arc<Tap>>,
    pub(super) hop: KnownHop,
}

impl Route {
    pub(crate) fn new(port: Arc<Port>, to: &GlobalRoute, tap: Option<Arc<Tap>>) -> Arc<Self> {
        let envelope = Envelope { from: port.address(), from_port: PORT, to: to.dgid.to_ip() };
        // Programs that are written for one subnet leave the hop limit at 0.
        let hop_limit = if to.hop_limit == 0 { HOP_LIMIT } else { to.hop_limit };
        let marks = Marks { traffic_class: to.traffic_class, hop_limit };
        Arc::new(Self {
            name: port.udp.name(envelope.to, PORT),
            port,
            envelope,
            marks,
            tap,
            hop: KnownHop::default(),
        })
    }

    /// Refuses it if the host has lost its source address.
    pub(crate) fn check_address(&self, operation: &'static str) -> Result<()> {
        // An address that cannot be used yet has no route, and is in the list.
        let from = self.envelope.from;
        if is_here(operation, from)? { Ok(()) } else { interface(operation, from).map(drop) }
    }

    #[cold]
    pub(crate) fn has_lost_address(&self) -> bool {
        self.check_address("send").is_err_and(|error| error.kind() == ErrorKind::AddressGone)
    }

    /// Refuses it if its port cannot take it.
    pub(crate) fn check(&self, operation: &'static str) -> Result<()> {
        self.check_address(operation)?;
        self.port.bypass.get().map_or(Ok(()), |bypass| bypass.check(operation, self))
    }
}
