//! The connection manager between processes of one host.
//!
//! A port is an abstract socket, whatever the address, and a connection is a connection to it. So
//! ports are freed, and peers told, when a process ends in any way.

use super::Device;
use crate::limits::MTU;
use crate::nic::out_of_resources;
use crate::os::{self, Socket, SocketSet};
use ferroce_driver::contract::{self, CONNECT, Call, LISTEN, News, Offer};
use ferroce_driver::{
    Error, ErrorKind, Gid, GlobalRoute, Path, Psn, QpAttributes, QpNumber, QpState, Result,
};
use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// Linux's own range of ports to hand out.
const EPHEMERAL: RangeInclusive<u16> = 32_768..=60_999;
/// Callers that have not yet sent their request. Beyond it, the oldest is dropped.
const SILENT_CALLERS: usize = 256;

/// The kinds of message. Another version of the format would use other numbers.
const REQUEST: u8 = 1;
const ACCEPT: u8 = 2;
const REJECT: u8 = 3;
const CONFIRM: u8 = 4;
/// The listener on that port has another address.
const NOT_HERE: u8 = 5;

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Message {
    number: u32,
    psn: u32,
    from: [u8; 16],
    to: [u8; 16],
    from_port: u16,
    kind: u8,
    max_rd_atomic: u8,
    max_dest_rd_atomic: u8,
    retry_count: u8,
    rnr_retry: u8,
    srq: u8,
    private_data: [u8; contract::ACCEPT_BYTES],
}

impl Message {
    fn new(kind: u8, private_data: &[u8]) -> Self {
        let mut this = Self { kind, ..Self::new_zeroed() };
        this.private_data.iter_mut().zip(private_data).for_each(|(to, from)| *to = *from);
        this
    }

    fn with_offer(kind: u8, offer: &Offer, psn: Psn) -> Self {
        let Offer {
            number, max_rd_atomic, max_dest_rd_atomic, retry_count, rnr_retry, srq, ..
        } = *offer;
        let (number, psn, srq) = (number.0, psn.0, srq.into());
        let rest = Self::new(kind, &offer.private_data);
        Self { number, psn, max_rd_atomic, max_dest_rd_atomic, retry_count, rnr_retry, srq, ..rest }
    }

    fn offer(&self, data_bytes: usize) -> Offer {
        let Self { max_rd_atomic, max_dest_rd_atomic, retry_count, rnr_retry, .. } = *self;
        let (number, srq) = (QpNumber(self.number), self.srq != 0);
        let private_data = self.private_data[..data_bytes].to_vec();
        Offer {
            number,
            max_rd_atomic,
            max_dest_rd_atomic,
            retry_count,
            rnr_retry,
            srq,
            private_data,
        }
    }

    /// `Err` is the end of the socket, or anything that is not a message.
    fn receive(socket: &Socket) -> Result<Option<Self>, ()> {
        let mut message = Self::new_zeroed();
        match socket.receive(message.as_mut_bytes()) {
            Ok((length, _)) if length == size_of::<Self>() => Ok(Some(message)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            _ => Err(()),
        }
    }
}

fn port_name(port: u16) -> String {
    format!("port/{port}")
}

/// Takes `port` or, for 0, any that is free.
fn take_port(port: u16) -> io::Result<(Socket, u16)> {
    let count = EPHEMERAL.len();
    let free = EPHEMERAL.cycle().skip(os::random()? as usize % count).take(count);
    let mut tries: Box<dyn Iterator<Item = u16>> =
        if port == 0 { Box::new(free) } else { Box::new(port..=port) };
    let taken = tries.find_map(|port| match Socket::bind(&port_name(port)) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => None,
        result => Some(result.map(|socket| (socket, port))),
    });
    taken.unwrap_or(Err(io::ErrorKind::AddrInUse.into()))
}

/// Waits for requests.
pub struct Listener {
    socket: Socket,
    callers: Mutex<VecDeque<Socket>>,
    /// All of the above.
    sockets: SocketSet,
    address: SocketAddr,
    device: Device,
}

impl Listener {
    pub(super) fn new(device: &Device, mut address: SocketAddr) -> Result<Self> {
        device.nic.check_owner(LISTEN)?;
        let asked = address;
        let mut open = || -> io::Result<_> {
            let ((socket, port), sockets) = (take_port(address.port())?, SocketSet::new()?);
            socket.start_listening()?;
            sockets.watch(&socket)?;
            address.set_port(port);
            Ok(Self { socket, callers: Mutex::default(), sockets, address, device: device.clone() })
        };
        open().map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => contract::address_in_use(asked),
            _ => out_of_resources(LISTEN, "opening a socket", error),
        })
    }

    fn serves(&self, ip: IpAddr) -> bool {
        let ours = self.address.ip();
        ours == ip || (ours.is_unspecified() && (ours.is_ipv6() || ip.is_ipv4()))
    }

    /// What a caller's first message makes of it. Dropping the socket turns it away.
    fn admit(&self, socket: Socket, request: Message) -> Result<Option<(Connection, Offer)>> {
        let [from, to] = [request.from, request.to].map(|gid| Gid(gid).to_ip());
        if request.kind != REQUEST || !self.serves(to) {
            _ = socket.send(Message::new(NOT_HERE, &[]).as_bytes(), &[]);
            return Ok(None);
        }
        let addresses = ((to, self.address.port()).into(), (from, request.from_port).into());
        let mut connection = Connection::new(&self.device, socket, addresses)?;
        let offer = request.offer(contract::REQUEST_BYTES);
        (connection.theirs, connection.unanswered) = (request, true);
        Ok(Some((connection, offer)))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sockets.as_fd()
    }
}

impl contract::Listener for Listener {
    type Connection = Connection;

    fn local_addr(&self) -> SocketAddr {
        self.address
    }

    fn take(&self) -> Result<Option<(Connection, Offer)>> {
        self.device.nic.check_owner(LISTEN)?;
        let mut callers = self.callers.lock().unwrap();
        let mut unheard = callers.len();
        loop {
            let is_new = unheard == 0;
            unheard = unheard.saturating_sub(1);
            let socket = match (!is_new)
                .then(|| callers.pop_front())
                .flatten()
                .map_or_else(|| self.socket.accept(), Ok)
            {
                Ok(socket) if socket.peer().is_ok() => socket,
                Ok(_) => continue,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(out_of_resources(LISTEN, "accept", error)),
            };
            match Message::receive(&socket) {
                Ok(None) if !is_new || self.sockets.watch(&socket).is_ok() => {
                    callers.push_back(socket);
                    if callers.len() > SILENT_CALLERS {
                        callers.pop_front();
                    }
                }
                Ok(Some(request)) => {
                    self.sockets.forget(&socket);
                    if let Some(admitted) = self.admit(socket, request)? {
                        return Ok(Some(admitted));
                    }
                }
                _ => {}
            }
        }
    }
}

/// One end of a connection.
pub struct Connection {
    socket: Socket,
    addresses: (SocketAddr, SocketAddr),
    psn: Psn,
    /// The peer's request or acceptance.
    theirs: Message,
    unanswered: bool,
    device: Device,
}

impl Connection {
    fn new(device: &Device, socket: Socket, addresses: (SocketAddr, SocketAddr)) -> Result<Self> {
        let random = os::random().map_err(|error| Error::system(CONNECT, "getrandom", error))?;
        let (psn, theirs) = (Psn(random as u32 & Psn::MAX.0), Message::new_zeroed());
        Ok(Self { socket, addresses, psn, theirs, unanswered: false, device: device.clone() })
    }

    pub(super) fn dial(device: &Device, call: &Call, offer: &Offer) -> Result<Self> {
        device.nic.check_owner(CONNECT)?;
        if !call.to.ip().is_loopback() {
            let cause =
                format_args!("{} reaches only this host, not {}", crate::NAME, call.to.ip());
            return Err(Error::new(ErrorKind::Unreachable, CONNECT, cause)
                .with_remedy("connect to localhost, or use an adapter; see `ferroce devices`"));
        }
        let (socket, port) =
            take_port(0).map_err(|e| out_of_resources(CONNECT, "taking a port", e))?;
        let dialled = socket.dial(&port_name(call.to.port())).and_then(|()| socket.peer());
        dialled.map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => {
                let cause =
                    format_args!("the listener at {} has too many requests waiting", call.to);
                Error::new(ErrorKind::ConnectionRefused, CONNECT, cause).with_remedy("try again")
            }
            _ => contract::no_listener(call.to),
        })?;
        let this = Self::new(device, socket, ((call.from, port).into(), call.to))?;
        let [from, to] = [call.from, call.to.ip()].map(|ip| Gid::from(ip).0);
        let request = Message::with_offer(REQUEST, offer, this.psn);
        this.send(&Message { from, to, from_port: port, ..request }).map(|()| this)
    }

    fn send(&self, message: &Message) -> Result<()> {
        self.device.nic.check_owner(CONNECT)?;
        self.socket.send(message.as_bytes(), &[]).map_err(|_| contract::abandoned(self.addresses.1))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl contract::Connection for Connection {
    fn addresses(&self) -> (SocketAddr, SocketAddr) {
        self.addresses
    }

    fn carrier(&self) -> (String, u8) {
        (crate::NAME.to_owned(), 1)
    }

    fn news(&mut self) -> Result<Option<News>> {
        self.device.nic.check_owner(CONNECT)?;
        let Ok(message) = Message::receive(&self.socket) else {
            return Ok(Some(News::Disconnected));
        };
        let Some(message) = message else { return Ok(None) };
        let peer = self.addresses.1;
        Ok(Some(match message.kind {
            ACCEPT => {
                self.theirs = message;
                News::Accepted(self.theirs.private_data.to_vec())
            }
            CONFIRM => News::Established,
            REJECT => {
                return Err(contract::rejected(
                    peer,
                    &message.private_data[..contract::REJECT_BYTES],
                ));
            }
            NOT_HERE => return Err(contract::no_listener(peer)),
            _ => News::Disconnected,
        }))
    }

    fn steps(&self) -> Result<Vec<QpAttributes>> {
        let (theirs, (ours, peer)) = (&self.theirs, self.addresses);
        let (port, limits) = (&self.device.nic.info.ports[0], &self.device.nic.info.limits);
        let source = port.gids.iter().find(|entry| entry.gid.to_ip().is_ipv4() == ours.is_ipv4());
        let mut path = Path::new(port.number);
        path.global = source.map(|source| GlobalRoute::new(peer.ip().into(), source.index));
        let receive = QpAttributes::to(QpState::ReadyToReceive)
            .path(path)
            .path_mtu(MTU)
            .dest_qpn(QpNumber(theirs.number))
            .rq_psn(Psn(theirs.psn))
            .max_dest_rd_atomic(theirs.max_rd_atomic.min(limits.max_dest_rd_atomic))
            .min_rnr_timer(0);
        let send = QpAttributes::to(QpState::ReadyToSend)
            .sq_psn(self.psn)
            .max_rd_atomic(theirs.max_dest_rd_atomic.min(limits.max_rd_atomic))
            .timeout(16)
            .retry_count(theirs.retry_count)
            .rnr_retry(theirs.rnr_retry);
        Ok(vec![receive, send])
    }

    fn accept(&mut self, offer: &Offer) -> Result<()> {
        self.unanswered = false;
        self.send(&Message::with_offer(ACCEPT, offer, self.psn))
    }

    fn reject(&mut self, private_data: &[u8]) -> Result<()> {
        self.unanswered = false;
        self.send(&Message::new(REJECT, private_data))
    }

    fn confirm(&mut self) -> Result<()> {
        self.send(&Message::new(CONFIRM, &[]))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.unanswered {
            _ = contract::Connection::reject(self, &[]);
        }
    }
}
