//! Turns the addresses that a program gives into addresses that a device can use.

use crate::Device;
use ferroce_driver::contract::{CONNECT, Call};
use ferroce_driver::{Error, ErrorKind, Gid, Result, Transport};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// The addresses that were found for a host name. The list is never empty.
pub(crate) fn resolved(
    operation: &'static str,
    found: io::Result<impl IntoIterator<Item = SocketAddr>>,
) -> Result<Vec<SocketAddr>> {
    let invalid = |cause: &dyn std::fmt::Display| {
        Error::new(ErrorKind::InvalidInput, operation, cause).with_remedy(
            "give a host and a port, as in node7:7471, 10.0.0.7:7471 or [fd00::7]:7471",
        )
    };
    let mut all = Vec::from_iter(found.map_err(|error| invalid(&error))?);
    all.iter_mut().for_each(|address| address.set_ip(address.ip().to_canonical()));
    if all.is_empty() { Err(invalid(&"the name has no address")) } else { Ok(all) }
}

/// The same addresses, with the device's own IP version first.
pub(super) fn sorted(
    operation: &'static str,
    device: &Device,
    found: io::Result<impl Iterator<Item = SocketAddr>>,
) -> Result<Vec<SocketAddr>> {
    let mut all = resolved(operation, found)?;
    all.sort_by_key(|address| device.addr().map(|own| own.is_ipv4()) != Some(address.is_ipv4()));
    Ok(all)
}

/// The address by which this host reaches the device. An adapter has no loopback address, so the
/// adapter's own address stands in.
pub(super) fn this_host(operation: &'static str, device: &Device, like: IpAddr) -> Result<IpAddr> {
    let port = device.port();
    let loopback =
        port.addresses.iter().find(|ip| is_localhost(**ip) && ip.is_ipv4() == like.is_ipv4());
    loopback.copied().or(device.addr()).ok_or_else(|| no_address(operation, device))
}

fn no_address(operation: &'static str, device: &Device) -> Error {
    let cause =
        format_args!("port {} of {} has no IP address", device.port().number, device.info().name);
    Error::new(ErrorKind::NotFound, operation, cause).with_remedy(
        "give its interface an address (IPoIB on InfiniBand), or exchange QpAddresses instead",
    )
}

/// Refuses to listen where no request for `device` can arrive.
pub(super) fn check_own(operation: &'static str, device: &Device, ip: IpAddr) -> Result<()> {
    let own = &device.port().addresses;
    if own.is_empty() {
        return Err(no_address(operation, device));
    }
    if ip.is_unspecified() || own.contains(&ip) {
        return Ok(());
    }
    let cause = format_args!("{ip} is not an address of {}", device.info().name);
    Err(Error::new(ErrorKind::NotFound, operation, cause)
        .with_remedy(format_args!("use 0.0.0.0, :: or one of {own:?}")))
}

/// Chooses the source and destination addresses for a connection to `to`.
pub(super) fn call(
    device: &Device,
    mut to: SocketAddr,
    transport: Transport,
    traffic_class: Option<u8>,
) -> Result<Call> {
    // To the soft NIC, an address such as 127.0.0.2 is a host of its own.
    let is_own_host = to.ip().is_loopback() && (device.link().is_none() || is_localhost(to.ip()));
    if is_own_host || to.ip().is_unspecified() {
        to.set_ip(this_host(CONNECT, device, to.ip())?);
    }
    let own = device.addr().ok_or_else(|| no_address(CONNECT, device))?;
    let is_fixed = device.is_addr_fixed() && !is_localhost(to.ip());
    let any = if is_fixed { &[own][..] } else { &device.port().addresses };
    let bits = |ip: IpAddr| u128::from_be_bytes(Gid::from(ip).0);
    let alike = any.iter().filter(|ip| ip.is_ipv4() == to.is_ipv4());
    // The local address that shares the most leading bits with the peer's is on the peer's subnet,
    // if any local address is.
    let from = *alike.min_by_key(|ip| bits(**ip) ^ bits(to.ip())).ok_or_else(|| {
        let name = &device.info().name;
        let cause =
            format_args!("{name}'s address {own} and the peer's {} differ in IP version", to.ip());
        Error::new(ErrorKind::AddressMismatch, CONNECT, cause).with_remedy(
            "connect to the peer's address of the same version, or change FERROCE_ADDR",
        )
    })?;
    Ok(Call { port: device.port().number, from, to, transport, traffic_class })
}

pub(super) fn is_localhost(ip: IpAddr) -> bool {
    ip == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST
}

/// Whether a listener's other addresses are worth trying after `error`.
pub(super) fn should_try_next_address(error: &Error) -> bool {
    use ErrorKind::{AddressMismatch, ConnectionRefused, Unreachable};
    matches!(error.kind(), AddressMismatch | ConnectionRefused | Unreachable)
}
