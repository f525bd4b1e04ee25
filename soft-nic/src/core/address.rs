//! Address handles, and the checks of a path to a peer.

use super::data_path::DataPath;
use super::device::Device;
use crate::limits::{NAME, default_owner, device_name};
use crate::sys::{Routing, out_of_resources};
use crate::wc_error::Cause;
use ferroce_driver::{Error, ErrorKind, GlobalRoute, NetworkHeader, Path, Result};
use std::net::IpAddr;

/// What an address handle holds.
pub(crate) struct Address<P: DataPath> {
    pub(crate) pd: u32,
    pub(crate) header: NetworkHeader,
    pub(crate) path: P::Address,
}

impl<P: DataPath> Device<P> {
    /// Checks a path, and returns its source address and its route.
    pub(crate) fn check_path(
        &self,
        operation: &'static str,
        path: &Path,
    ) -> Result<(IpAddr, GlobalRoute)> {
        let source = self.info.check_path(operation, path)?.map(|entry| entry.gid.to_ip());
        let (from, route) = source.zip(path.global).expect("the port needs a global route");
        let to = route.dgid.to_ip();
        if to.is_unspecified() {
            let error =
                Error::new(ErrorKind::InvalidInput, operation, format_args!("dgid is {to}"));
            return Err(error.with_remedy("set dgid to the peer's GID"));
        }
        check_reach(operation, from, to).map(|()| (from, route))
    }
}

/// Whether `address` is this host's own. The call fails only at a resource limit of the process.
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

/// Refuses a path from loopback to another host. The soft NIC stays on loopback unless it is given
/// an address.
pub fn check_reach(operation: &'static str, from: IpAddr, to: IpAddr) -> Result<()> {
    if !from.is_loopback() || to.is_multicast() || is_here(operation, to)? {
        return Ok(());
    }
    let cause = format_args!(
        "{} is at {from}, which reaches only this host and not {to}",
        device_name(NAME, default_owner(from).unwrap_or(0))
    );
    Err(Error::new(ErrorKind::Unreachable, operation, cause)
        .with_remedy("set FERROCE_ADDR to this host's address on the peer's network"))
}
