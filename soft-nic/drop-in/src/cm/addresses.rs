//! Socket addresses in C, and how the addresses that a program names map to the soft NIC's.
//!
//! A soft NIC that was given no address stands for its whole host: every address of the host works,
//! and loopback carries the traffic. A program can therefore connect to its host's name.

use crate::boundary::{Failure, Result, invalid, non_null, unsupported};
use ferroce_driver::contract::CONNECT;
use ferroce_driver::{GidEntry, PortInfo};
use ferroce_soft_nic::{check_reach, default_owner, is_here};
use libc::{c_int, sockaddr, sockaddr_storage};
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

/// A `struct sockaddr *` from the program. It may be of any family, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Address(*const sockaddr);

impl Address {
    pub(super) const NONE: Self = Self(std::ptr::null());

    /// # Safety
    /// `pointer` must be null or point to a socket address, for as long as the result is used.
    pub(super) unsafe fn new(pointer: *const sockaddr) -> Self {
        Self(pointer)
    }

    /// Returns `None` for a null pointer and for `AF_UNSPEC`.
    pub(super) fn optional(self) -> Result<Option<SocketAddr>> {
        // SAFETY: the structure is as long as its family implies. The reads allow any alignment.
        unsafe {
            match (!self.0.is_null()).then(|| c_int::from(self.0.cast::<u16>().read_unaligned())) {
                None | Some(libc::AF_UNSPEC) => Ok(None),
                Some(libc::AF_INET) => {
                    let address = self.0.cast::<libc::sockaddr_in>().read_unaligned();
                    Ok(Some(
                        (address.sin_addr.s_addr.to_ne_bytes(), u16::from_be(address.sin_port))
                            .into(),
                    ))
                }
                Some(libc::AF_INET6) => {
                    let address = self.0.cast::<libc::sockaddr_in6>().read_unaligned();
                    let (ip, port) =
                        (address.sin6_addr.s6_addr.into(), u16::from_be(address.sin6_port));
                    Ok(Some(
                        SocketAddrV6::new(ip, port, address.sin6_flowinfo, address.sin6_scope_id)
                            .into(),
                    ))
                }
                Some(libc::AF_IB) => Err(unsupported("AF_IB addresses")),
                Some(family) => Err(invalid(format_args!("the address family is {family}"))),
            }
        }
    }

    pub(super) fn get(self) -> Result<SocketAddr> {
        non_null(self.optional()?, "the address")
    }
}

/// Converts an address to a `sockaddr_storage` and its length.
pub(super) fn to_c(address: SocketAddr) -> (sockaddr_storage, u32) {
    let length = if address.is_ipv4() {
        size_of::<libc::sockaddr_in>()
    } else {
        size_of::<libc::sockaddr_in6>()
    };
    let address = SockaddrStorage::from(address);
    // SAFETY: the storage is plain bytes, and has room for any address.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        (&raw mut storage).cast::<u8>().copy_from(address.as_ptr().cast(), length);
        (storage, length as u32)
    }
}

fn loopback(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

/// The address that really carries the traffic of `named`. This is loopback if `named` belongs to
/// this host and the soft NIC was given no address, and otherwise `named` itself.
pub(super) fn wire_address(port: &PortInfo, named: IpAddr) -> IpAddr {
    let (named, is_given) = (named.to_canonical(), default_owner(port.addresses[0]).is_none());
    // This also covers 127.0.1.1, to which Debian resolves the host's name.
    if !is_given && default_owner(named).is_none() && is_here(CONNECT, named).unwrap_or(false) {
        loopback(named)
    } else {
        named
    }
}

/// Finds the entry of the GID table for an address that the program binds to.
pub(super) fn own(port: &PortInfo, named: IpAddr) -> Result<&GidEntry> {
    let wire_address = wire_address(port, named);
    if let Some(entry) = port.gids.iter().find(|entry| entry.gid.to_ip() == wire_address) {
        return Ok(entry);
    }
    Err(match is_here(CONNECT, wire_address)? {
        true => Failure::new(
            libc::ENODEV,
            format_args!("the device is at {}, not at {named}; see --addr", port.addresses[0]),
        ),
        false => Failure::new(
            libc::EADDRNOTAVAIL,
            format_args!("{named} is not an address of this host"),
        ),
    })
}

/// Chooses the source address for a connection to `to`, in the form that the program will see.
pub(super) fn source_for(port: &PortInfo, to: IpAddr) -> IpAddr {
    match port.addresses.iter().find(|own| own.is_ipv4() == to.to_canonical().is_ipv4()) {
        Some(own)
            if own.to_canonical() != wire_address(port, to) && !port.addresses.contains(&to) =>
        {
            *own
        }
        _ => to,
    }
}

/// Checks that `to` can be reached from `from`, and returns the source's entry in the GID table.
pub(super) fn check_route(port: &PortInfo, from: IpAddr, to: IpAddr) -> Result<&GidEntry> {
    let (entry, to) = (own(port, from)?, wire_address(port, to));
    if entry.gid.to_ip().is_ipv4() != to.is_ipv4() {
        return Err(invalid(format_args!("{from} and {to} differ in IP version")));
    }
    Ok(check_reach(CONNECT, entry.gid.to_ip(), to).map(|()| entry)?)
}

/// The source address of the host's route to `to`. Fails at once, as Linux does, if the host has no route.
/// Connecting a UDP socket sends nothing.
pub(super) fn route_source(to: SocketAddr) -> Result<Option<IpAddr>> {
    let connect = || {
        UdpSocket::bind(wildcard(to))
            .and_then(|socket| socket.connect(to).and_then(|()| socket.local_addr()))
    };
    match (!to.ip().is_loopback() && !to.ip().is_multicast()).then(connect) {
        Some(Err(error)) if error.kind() == ErrorKind::NetworkUnreachable => Err(Failure::new(
            libc::ENETUNREACH,
            format_args!("this host has no route to {}", to.ip()),
        )),
        source => Ok(source.and_then(|source| Some(source.ok()?.ip()))),
    }
}

/// Replaces a destination of `0.0.0.0` or `::`, which means this host, with loopback.
pub(super) fn concrete(address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        (loopback(address.ip()), address.port()).into()
    } else {
        address
    }
}

/// The wildcard of the same family, with port 0 and the same scope.
pub(super) fn wildcard(like: SocketAddr) -> SocketAddr {
    match like {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(like) => {
            SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, 0, 0, like.scope_id()).into()
        }
    }
}

/// Refuses a link-local address that does not name its interface.
pub(super) fn check_scope(address: SocketAddr) -> Result {
    match address {
        SocketAddr::V6(address)
            if address.ip().is_unicast_link_local() && address.scope_id() == 0 =>
        {
            Err(invalid(format_args!("{} is link-local; set sin6_scope_id", address.ip())))
        }
        _ => Ok(()),
    }
}

/// Whether a binding of `ip` leaves the other IP version alone, where the program has not said.
pub(super) fn is_afonly_by_default(ip: IpAddr) -> bool {
    ip.is_ipv4()
        || std::fs::read("/proc/sys/net/ipv6/bindv6only").is_ok_and(|text| text.starts_with(b"1"))
}
