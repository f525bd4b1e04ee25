//! The listeners of this process, how other processes find them, and the requests that wait at each.

use super::sockets::{Frame, SocketId};
use crate::link::context::LinkContext;
use crate::link::port::Port;
use crate::link::tap::Tap;
use crate::roce::cm::message::{Body, Reject, about, padded, reason};
use crate::sys::Socket;
use ferroce_driver::Mtu;
use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Waker;

/// The address that a program has bound, which may be a wildcard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scope {
    pub(crate) ip: IpAddr,
    /// Whether a wildcard stands only for the addresses of its own family.
    pub(crate) afonly: bool,
}

impl Scope {
    pub(crate) fn covers(self, ip: IpAddr) -> bool {
        let is_of_family = !self.afonly || self.ip.is_ipv4() == ip.is_ipv4();
        self.ip == ip || (self.ip.is_unspecified() && is_of_family)
    }

    fn socket_name(self, service: u32) -> String {
        match self.ip.is_unspecified() && !self.afonly {
            true => format!("port/{service:x}/any"),
            false => format!("port/{service:x}/{}", self.ip),
        }
    }
}

/// What waits at a listener.
#[expect(clippy::large_enum_variant, reason = "the large variant is rare")]
pub(crate) enum Incoming {
    /// A connection request, by the communication ID of its exchange.
    Request(u32),
    /// A client of this host wants the UDP port on this address opened. `Agent::port_is_open` takes
    /// the other two values.
    OpenPort(IpAddr, SocketId, Frame),
    /// A client's socket could not be accepted.
    Failure(io::Error),
}

pub(crate) struct Listening {
    pub(crate) service: u32,
    pub(crate) scope: Scope,
    /// The device's addresses that carry the traffic of `scope`.
    pub(crate) addresses: Vec<IpAddr>,
    pub(crate) mtu: Mtu,
    /// A listener that has a tap takes only packets.
    pub(crate) tap: Option<Arc<Tap>>,
    /// The context of the listener's device.
    pub(crate) device: Arc<LinkContext>,
    pub(crate) waker: Waker,
}

pub(super) struct Listener {
    pub(super) settings: Listening,
    /// Where the clients of this host connect.
    pub(super) socket: Option<Socket>,
    pub(super) queue: VecDeque<Incoming>,
    /// The announcements of the addresses at which the listener takes packets.
    announcements: Vec<Arc<Announcement>>,
}

impl Listener {
    pub(super) fn push(&mut self, incoming: Incoming) {
        self.queue.push_back(incoming);
        self.settings.waker.wake_by_ref();
    }

    fn announcement(&self, address: IpAddr, service: u32) -> Option<&Arc<Announcement>> {
        let is_it =
            |one: &&Arc<Announcement>| one.port.address() == address && one.service == service;
        self.announcements.iter().find(is_it)
    }

    /// The REJ for a request that the listener's device cannot serve.
    pub(super) fn rejection(&self, body: &Body) -> Option<Reject> {
        let Body::Request(request) = body else { return None };
        let reject =
            Reject { remote_id: request.local_id, about: about::REQUEST, ..Reject::default() };
        if request.transport != 0 {
            return Some(Reject { reason: reason::WRONG_TRANSPORT, ..reject });
        }
        let mtu = self.settings.mtu.code();
        let (detail, fits) = (padded(&[mtu << 4]), (1..=mtu).contains(&request.mtu));
        (!fits).then_some(Reject { reason: reason::WRONG_MTU, detail, detail_bytes: 1, ..reject })
    }
}

/// Tells the other processes on a UDP port that this process takes the packets of a service.
struct Announcement {
    port: Arc<Port>,
    service: u32,
    socket: Option<Socket>,
}

impl Announcement {
    fn socket_name(address: IpAddr, service: u32) -> String {
        format!("packets/{address}/{service:x}")
    }

    fn new(port: Arc<Port>, service: u32) -> io::Result<Self> {
        let socket = Some(Socket::listen(&Self::socket_name(port.address(), service))?);
        port.group.lock().unwrap().set_service(port.sockets(), service, true);
        Ok(Self { port, service, socket })
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        self.socket = None;
        self.port.group.lock().unwrap().set_service(self.port.sockets(), self.service, false);
    }
}

/// Whether some process of this user takes packets for `service` at `address`, even a stopped process.
pub(crate) fn takes_packets(address: IpAddr, service: u32) -> bool {
    !Socket::connect(&Announcement::socket_name(address, service))
        .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

/// Connects to the socket of this user's listener for `service` at the address `named`.
pub(crate) fn dial(named: IpAddr, service: u32) -> io::Result<Socket> {
    let any = if named.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) };
    let socket = Socket::open()?;
    let mut tries = [(named, true), (any, true), (any, false)]
        .into_iter()
        .map(|(ip, afonly)| socket.dial(&Scope { ip, afonly }.socket_name(service)));
    let is_absent = |error: &io::Error| error.kind() == ErrorKind::ConnectionRefused;
    let found = tries.find(|result| !result.as_ref().is_err_and(is_absent));
    found.unwrap_or(Err(ErrorKind::ConnectionRefused.into()))?;
    socket.peer().map(|_| socket)
}

/// The listeners, each under the epoll token of its socket.
#[derive(Default)]
pub(super) struct Listeners(pub(super) HashMap<SocketId, Listener>);

impl Listeners {
    pub(super) fn add(&mut self, id: SocketId, settings: Listening) -> io::Result<&Listener> {
        let name = settings.scope.socket_name(settings.service);
        // A program that listens on all devices has a listener on each, and the first has the socket.
        let is_alike = |other: &Listener| {
            (other.settings.service, other.settings.scope) == (settings.service, settings.scope)
        };
        let socket = (settings.tap.is_none() && !self.0.values().any(is_alike))
            .then(|| Socket::listen(&name))
            .transpose()?;
        let listener =
            Listener { settings, socket, queue: VecDeque::new(), announcements: Vec::new() };
        Ok(self.0.entry(id).or_insert(listener))
    }

    /// Has the listener take packets on `port` too.
    pub(super) fn announce(&mut self, id: SocketId, port: Arc<Port>) -> io::Result<()> {
        let (address, service) = (port.address(), self.0[&id].settings.service);
        if self.0[&id].announcement(address, service).is_none() {
            let shared =
                self.0.values().find_map(|other| other.announcement(address, service)).cloned();
            let shared =
                shared.map_or_else(|| Announcement::new(port, service).map(Arc::new), Ok)?;
            self.0.get_mut(&id).expect("the listener exists").announcements.push(shared);
        }
        Ok(())
    }

    /// A listener that takes the packets of `service` at `address`.
    pub(super) fn announcer(&self, address: IpAddr, service: u64) -> Option<&Listener> {
        let service = service.try_into().ok()?;
        self.0.values().find(|listener| listener.announcement(address, service).is_some())
    }

    /// The listener for a request that has come to `address`, and that names the address `named`.
    pub(super) fn find(
        &mut self,
        service: u64,
        address: IpAddr,
        named: IpAddr,
    ) -> Option<&mut Listener> {
        self.0.values_mut().find(|Listener { settings, .. }| {
            u64::from(settings.service) == service
                && settings.scope.covers(named)
                && settings.addresses.contains(&address)
        })
    }
}
