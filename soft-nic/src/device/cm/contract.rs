//! The device contract's listener and connection. Each adds a descriptor, which is readable while
//! something waits.

use super::id::{CmEvent, CmId, Dial};
use super::listener::CmListener;
use super::parameters::ConnParam;
use super::ports::{Bind, BoundPort};
use crate::core::event_queue::EventQueue;
use crate::device::Device;
use crate::roce::cm::PortSpace;
use crate::roce::cm::message::reason;
use crate::sys::out_of_resources;
use ferroce_driver::contract::{self, CONNECT, Call, LISTEN, News, Offer};
use ferroce_driver::{QpAttributes, Result, Transport};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

/// Counts the wake-ups that have yet to be acted on.
struct Wakeups(EventQueue<()>);

impl Wakeups {
    fn new(operation: &'static str) -> Result<Arc<Self>> {
        let queue = EventQueue::new()
            .map_err(|error| out_of_resources(operation, "opening a descriptor", error))?;
        Ok(Arc::new(Self(queue)))
    }

    fn take(&self) -> bool {
        self.0.pop(Duration::ZERO).is_some()
    }
}

impl Wake for Wakeups {
    fn wake(self: Arc<Self>) {
        self.0.push(());
    }
}

/// Binds `address`. An IPv6 wildcard takes IPv4 too.
fn bind(
    device: &Device,
    operation: &'static str,
    address: SocketAddr,
    transport: Transport,
) -> Result<BoundPort> {
    device.nic.check_owner(operation)?;
    let (space, afonly) = (PortSpace::of(transport), address.is_ipv4());
    BoundPort::new(device, Bind { address, space, afonly, reuseaddr: false }).map_err(|error| {
        match error.kind() {
            ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable => contract::address_in_use(address),
            _ => out_of_resources(operation, "reserving a port", error),
        }
    })
}

/// Waits for connection requests.
pub struct Listener {
    listener: CmListener,
    port: BoundPort,
    wakeups: Arc<Wakeups>,
    device: Device,
}

impl Listener {
    pub(in crate::device) fn new(
        device: &Device,
        address: SocketAddr,
        transport: Transport,
    ) -> Result<Self> {
        let (mut port, wakeups) =
            (bind(device, LISTEN, address, transport)?, Wakeups::new(LISTEN)?);
        port.start_listening().map_err(|_| contract::address_in_use(address))?;
        let listener = CmListener::new(device, &port, address.ip(), wakeups.clone().into())?;
        Ok(Self { listener, port, wakeups, device: device.clone() })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeups.0.as_fd()
    }
}

impl contract::Listener for Listener {
    type Connection = Connection;

    fn local_addr(&self) -> SocketAddr {
        self.port.bind.address
    }

    fn take(&self) -> Result<Option<(Connection, Offer)>> {
        self.device.nic.check_owner(LISTEN)?;
        while self.wakeups.take() {
            let wakeups = Wakeups::new(LISTEN).inspect_err(|_| {
                let request = self.listener.take(Waker::noop()).ok().flatten();
                request.map(|id| id.reject(reason::NO_RESOURCES, &[]));
            })?;
            if let Some(id) = self.listener.take(&wakeups.clone().into())? {
                let offer = id.theirs().offer.clone();
                return Ok(Some((
                    Connection { id, wakeups, is_established: false, client_port: None },
                    offer,
                )));
            }
        }
        self.device.check_alive(LISTEN).map(|()| None)
    }
}

/// One end of a connection.
pub struct Connection {
    id: CmId,
    wakeups: Arc<Wakeups>,
    is_established: bool,
    client_port: Option<BoundPort>,
}

impl Connection {
    pub(in crate::device) fn dial(device: &Device, call: &Call, offer: &Offer) -> Result<Self> {
        let Call { from, to, transport, .. } = *call;
        let (port, wakeups) =
            (bind(device, CONNECT, (from, 0).into(), transport)?, Wakeups::new(CONNECT)?);
        let dial = Dial {
            named: (port.bind.address, to),
            carried: (from, to.ip()),
            space: port.bind.space,
            transport,
            traffic_class: call.traffic_class.unwrap_or(0),
            ours: ConnParam { offer: offer.clone(), ..ConnParam::default() },
        };
        let id = CmId::connect(device, dial, wakeups.clone().into())?;
        Ok(Self { id, wakeups, is_established: false, client_port: Some(port) })
    }

    /// Fails unless the peer was still waiting for the message that `is_sent` is about.
    fn sent(&self, is_sent: bool) -> Result<()> {
        if is_sent { Ok(()) } else { Err(contract::abandoned(self.id.carried_addresses().1)) }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeups.0.as_fd()
    }
}

impl contract::Connection for Connection {
    fn addresses(&self) -> (SocketAddr, SocketAddr) {
        self.id.carried_addresses()
    }

    fn carrier(&self) -> (String, u8) {
        (self.id.device.shown.info.name.clone(), 1)
    }

    fn news(&mut self) -> Result<Option<News>> {
        self.id.check_owner()?;
        let event = self.wakeups.take().then(|| self.id.next_event()).transpose()?;
        let Some(event) = event.flatten() else { return Ok(None) };
        Ok(Some(match event {
            CmEvent::Accepted => News::Accepted(self.id.theirs().offer.private_data.clone()),
            CmEvent::Established => {
                self.is_established = true;
                News::Established
            }
            // A client withdraws its request by rejecting it.
            CmEvent::Rejected { .. } if !self.is_established && self.client_port.is_none() => {
                return self.sent(false).map(|()| None);
            }
            CmEvent::Rejected { error, .. } | CmEvent::Failed(error) if !self.is_established => {
                return Err(error);
            }
            _ => {
                self.id.disconnect()?;
                News::Disconnected
            }
        }))
    }

    fn steps(&self) -> Result<Vec<QpAttributes>> {
        Ok(self.id.steps())
    }

    fn accept(&mut self, offer: &Offer) -> Result<()> {
        let is_sent =
            self.id.accept(&ConnParam { offer: offer.clone(), ..ConnParam::default() })?;
        self.sent(is_sent)
    }

    fn reject(&mut self, private_data: &[u8]) -> Result<()> {
        self.id.reject(reason::CONSUMER, private_data).map(drop)
    }

    fn confirm(&mut self) -> Result<()> {
        self.is_established = self.id.confirm()?;
        self.sent(self.is_established)
    }
}
