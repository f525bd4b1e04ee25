//! The data path between queue pairs on one host. There are no packets.
//!
//! A request is carried out in one of two ways. *Directly*: the requester checks the key in its
//! target's table and copies, as a DMA engine would, and the target's process takes no part. Or
//! it is *relayed*: it travels through the target's inbox, and a poller or the agent there carries
//! it out and replies. The direct way handles only requests that succeed. Whatever it cannot do,
//! or finds wrong, is relayed, so the rules for errors exist once, in the responder.

pub(crate) mod datagram;
mod direct;
mod execute;
mod link;
mod message;
mod relay;
pub(crate) mod requester;
pub(crate) mod responder;
pub(crate) mod visitors;

use ferroce_driver::{DeviceInfo, Error, ErrorKind, Gid, Path, Result};

/// Checks that `path` leads to this host, and returns the GID that it starts from.
pub(crate) fn check_route(
    info: &DeviceInfo,
    operation: &'static str,
    path: &Path,
) -> Result<Option<Gid>> {
    let source = info.check_path(operation, path)?;
    if let Some(destination) = path.global.map(|route| route.dgid.to_ip())
        && !destination.is_loopback()
    {
        let cause = format_args!("dgid is {destination}, and {} reaches only this host", info.name);
        return Err(Error::new(ErrorKind::Unreachable, operation, cause)
            .with_remedy("use the same kind of device on both ends; see `ferroce devices`"));
    }
    Ok(source.map(|entry| entry.gid))
}
