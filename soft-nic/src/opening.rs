//! What one opening of the device has asked for.

use crate::fault::Cause;
use crate::limits::describe;
use crate::nic::{Nic, out_of_resources};
use crate::os::{Interface, Routing};
use crate::roce::faults::Faults;
use crate::roce::packet::MOST_OVERHEAD;
use crate::wire::bypass;
use crate::wire::capture::Capture;
use crate::wire::port::Route;
use crate::wire::tap::Tap;
use ferroce_driver::{DeviceInfo, Error, ErrorKind, GlobalRoute, Mtu, OPEN, Path, Result};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

/// How to open the soft NIC.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// An address of this host, at which other hosts can reach it. Loopback is always there.
    pub addr: Option<IpAddr>,
    /// Whether its traffic goes as packets even within this host. The faults and the capture need that.
    pub packets: bool,
    /// Whether those to other hosts go through AF_XDP. That needs `addr` and `packets`.
    pub xdp: bool,
    /// What happens to its packets.
    pub faults: Faults,
    /// The file that they are captured to.
    pub pcap: Option<PathBuf>,
}

pub(crate) struct Opening {
    pub(crate) info: DeviceInfo,
    /// The address that it was given.
    pub(crate) addr: Option<IpAddr>,
    /// It has one exactly if it wants packets.
    pub(crate) tap: Option<Arc<Tap>>,
    /// On the `xdp` link, whether the driver needs no copy.
    pub(crate) is_zero_copy: Option<bool>,
}

/// Describes the soft NIC as it is with `settings`. The GID of their address comes first.
pub fn describe_with(settings: &Settings) -> Result<DeviceInfo> {
    let mut info = describe();
    let port = &mut info.ports[0];
    let Some(addr) =
        settings.addr.filter(|addr| !addr.is_unspecified() && !port.addresses.contains(addr))
    else {
        return Ok(info);
    };
    let Some(interface) = Interface::with(addr) else {
        let all: Vec<_> = Interface::all().iter().map(|one| one.address.to_string()).collect();
        return Err(Error::new(
            ErrorKind::NotFound,
            OPEN,
            format_args!("{addr} is not an address of this host"),
        )
        .with_remedy(match all.is_empty() {
            true => "it has none; bring an interface up".to_owned(),
            false => format!("the addresses are: {}", all.join(", ")),
        }));
    };
    let bytes = interface
        .mtu()
        .map_err(|error| Error::system(OPEN, "reading the interface's MTU", error))?;
    let overhead = if addr.is_ipv4() { 20 } else { 40 } + 8 + MOST_OVERHEAD;
    let fitting = (1..=if settings.xdp { bypass::MOST_MTU } else { port.mtu }.code())
        .rev()
        .filter_map(Mtu::from_code)
        .find(|mtu| mtu.bytes() as usize + overhead <= bytes);
    port.mtu = fitting.unwrap_or(Mtu::B256);
    if !interface.is_up || fitting.is_none() {
        port.state = ferroce_driver::PortState::Down;
    }
    let mut entry = port.gids[0].clone();
    (entry.gid, entry.interface) = (addr.into(), Some(interface.name));
    port.gids.insert(0, entry);
    port.gids.iter_mut().zip(0..).for_each(|(entry, index)| entry.index = index);
    port.addresses.insert(0, addr);
    Ok(info)
}

/// Whether `address` is this host's own. It fails only at a limit of the process's.
pub fn is_here(operation: &'static str, address: IpAddr) -> Result<bool> {
    if address.is_loopback() || address.is_multicast() || address.is_unspecified() {
        return Ok(address.is_loopback());
    }
    match Routing::open() {
        Ok(mut routing) => Ok(routing.is_local(address)),
        Err(error) if Cause::of_limit(&error).is_none() => Ok(false),
        Err(error) => Err(out_of_resources(operation, "looking up a route", error)),
    }
}

impl Opening {
    pub(crate) fn new(nic: &Nic, settings: &Settings) -> Result<Self> {
        let info = describe_with(settings)?;
        let is_zero_copy = settings.xdp.then(|| nic.wire.bypass(nic, settings.addr)).transpose()?;
        let capture = settings.pcap.as_deref().map(Capture::open).transpose()?;
        let tap = settings.packets.then(|| Arc::new(Tap::new(&settings.faults, capture)));
        tap.iter().for_each(|tap| nic.wire.add_tap(tap));
        let addr =
            settings.addr.filter(|_| info.ports[0].gids.len() > nic.info.ports[0].gids.len());
        Ok(Self { info, addr, tap, is_zero_copy })
    }

    #[inline]
    pub(crate) fn wants_packets(&self) -> bool {
        self.tap.is_some()
    }

    #[inline]
    pub(crate) fn mtu(&self) -> Mtu {
        self.info.ports[0].mtu
    }

    #[inline]
    pub(crate) fn addresses(&self) -> &[IpAddr] {
        &self.info.ports[0].addresses
    }

    /// Checks a path, and returns the address that it starts from, with its route.
    pub(crate) fn check_path(
        &self,
        operation: &'static str,
        path: &Path,
    ) -> Result<(IpAddr, GlobalRoute)> {
        let source = self.info.check_path(operation, path)?.map(|entry| entry.gid.to_ip());
        let (from, route) = source.zip(path.global).expect("the port needs a global route");
        let to = route.dgid.to_ip();
        if to.is_unspecified() {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                operation,
                format_args!("dgid is {to}"),
            )
            .with_remedy("give it the peer's GID"));
        }
        check_reach(operation, from, to).map(|()| (from, route))
    }

    /// The way from `from`, whose port is opened if need be. Call it under no lock of a queue's.
    pub(crate) fn route(
        &self,
        nic: &Nic,
        operation: &'static str,
        from: IpAddr,
        to: &GlobalRoute,
    ) -> Result<Arc<Route>> {
        let port = nic.wire.port(nic, operation, from)?;
        if self.tap.as_ref().is_some_and(|tap| tap.captures()) {
            port.report_marks();
        }
        let route = Route::new(port, to, self.tap.clone());
        route.check(operation).map(|()| route)
    }

    /// The addresses at which packets may come unannounced, and whether it can do without each:
    /// a host may lack IPv6.
    pub(crate) fn doors(&self) -> impl Iterator<Item = (IpAddr, bool)> {
        let all = self.addresses().iter().enumerate().map(|(index, address)| (*address, index > 0));
        all.filter(|(address, _)| self.wants_packets() || self.addr == Some(*address))
    }
}

/// The soft NIC stays on loopback unless it is given an address.
pub fn check_reach(operation: &'static str, from: IpAddr, to: IpAddr) -> Result<()> {
    if !from.is_loopback() || to.is_multicast() || is_here(operation, to)? {
        return Ok(());
    }
    let cause =
        format_args!("{} is at {from}, which reaches only this host and not {to}", crate::NAME);
    Err(Error::new(ErrorKind::Unreachable, operation, cause)
        .with_remedy("set FERROCE_ADDR to this host's address on the peer's network"))
}
