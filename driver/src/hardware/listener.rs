//! Listeners, through librdmacm.

use super::cm_id::CmId;
use super::connection::{Connection, removed};
use super::context::Context;
use super::failures::failed;
use super::library::io_result;
use crate::abi::*;
use crate::contract::{self, LISTEN, Offer};
use crate::{Error, ErrorKind, Result, Transport};
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

const BACKLOG: i32 = 1024;

/// A listening `rdma_cm_id`.
pub struct Listener {
    id: CmId,
    context: Arc<Context>,
    /// A listener at `::` accepts IPv4 too. iWARP needs a second identifier for IPv4.
    _for_ipv4: Option<CmId>,
    /// Keeps other threads from reading a new request's events before the request has migrated to
    /// its own channel.
    reading: Mutex<()>,
}

fn listen(id: CmId, address: SocketAddr) -> Result<CmId> {
    let storage = SockaddrStorage::from(address);
    let start = || {
        // As for `TcpListener`: on iWARP the port is TCP's, and stays in TIME_WAIT after a restart.
        id.set_option(RDMA_OPTION_ID_REUSEADDR, i32::from(address.port() != 0))?;
        id.set_option(RDMA_OPTION_ID_AFONLY, 1)?;
        // SAFETY: the identifier is alive.
        unsafe {
            io_result((id.cm.rdma_bind_addr)(id.get(), storage.as_ptr()))?;
            io_result((id.cm.rdma_listen)(id.get(), BACKLOG))
        }
    };
    start().map_err(|error| match error.raw_os_error() {
        Some(libc::EADDRINUSE) => contract::address_in_use(address),
        Some(libc::EACCES) => {
            let cause = format_args!("port {} is for privileged programs", address.port());
            Error::new(ErrorKind::PermissionDenied, LISTEN, cause)
                .with_remedy("use a port from 1024 up")
        }
        _ => failed(LISTEN, &format!("rdma_listen on {address}"), error),
    })?;
    Ok(id)
}

impl Listener {
    pub(super) fn new(
        context: &Arc<Context>,
        address: SocketAddr,
        transport: Transport,
    ) -> Result<Self> {
        let id = listen(CmId::new(LISTEN, transport)?, address)?;
        let any_ipv4 = (Ipv4Addr::UNSPECIFIED, id.addresses().0.port()).into();
        let is_dual = address.is_ipv6() && address.ip().is_unspecified();
        let _for_ipv4 = is_dual.then(|| listen(id.sibling(LISTEN)?, any_ipv4)).transpose()?;
        Ok(Self { id, context: context.clone(), _for_ipv4, reading: Mutex::new(()) })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

impl contract::Listener for Listener {
    type Connection = Connection;

    fn local_addr(&self) -> SocketAddr {
        self.id.addresses().0
    }

    fn take(&self) -> Result<Option<(Connection, Offer)>> {
        let _reading = self.reading.lock().unwrap();
        while let Some(event) =
            self.id.event().map_err(|e| failed(LISTEN, "rdma_get_cm_event", e))?
        {
            if event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL {
                return Err(removed(LISTEN));
            }
            if event.kind == RDMA_CM_EVENT_ADDR_CHANGE {
                let cause = format_args!(
                    "{} has moved to another link, as at the failover of a bond",
                    self.local_addr().ip()
                );
                return Err(Error::new(ErrorKind::AddressGone, LISTEN, cause)
                    .with_remedy("open the device anew, and listen again"));
            }
            if let Some(id) = event.request {
                return Ok(Some((Connection::requested(&self.context, id)?, event.offer)));
            }
        }
        Ok(None)
    }
}
