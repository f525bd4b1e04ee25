//! One end of a connection, from its request to its end, like Linux's `ib_cm_id`.

use super::parameters::{ConnParam, Parameters};
use crate::core::address::{check_reach, is_here};
use crate::device::Device;
use crate::inject::VerbsCall;
use crate::injected_event::InjectedEvent;
use crate::path::cm::{Target, listeners};
use crate::roce::PORT;
use crate::roce::cm::PortSpace;
use crate::roce::cm::exchange::{Exchange, Notice, State};
use crate::roce::cm::message::{Body, Reject, SidrReply, named_addresses, reason, status};
use crate::shm::layout::port_bit;
use crate::sys::{PENDING_CONNECTIONS, is_out_of_descriptors, out_of_resources};
use ferroce_driver::contract::{self, CONNECT};
use ferroce_driver::{Error, ErrorKind, GlobalRoute, Mtu, QpAttributes, Result, Transport};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::task::Waker;
use std::time::Instant;

/// A request to make.
#[derive(Clone, Debug)]
pub struct Dial {
    /// This side's address and the listener's, as the program has named them.
    pub named: (SocketAddr, SocketAddr),
    /// The device's address that carries the traffic, and the listener's.
    pub carried: (IpAddr, IpAddr),
    /// The port space of both ports.
    pub space: PortSpace,
    /// RC for a connection, or UD for a look-up.
    pub transport: Transport,
    /// The traffic class of both QPs.
    pub traffic_class: u8,
    /// What the request says.
    pub ours: ConnParam,
}

/// What has happened on a connection.
#[derive(Debug)]
pub enum CmEvent {
    /// The listener has accepted, with [`CmId::theirs`].
    Accepted,
    /// The peer has sent a REJ with this reason or, for UD, a SIDR_REP with this status.
    Rejected {
        /// The reason or the status.
        code: u16,
        /// The message's private data, whole.
        private_data: Vec<u8>,
        /// The same in words.
        error: Error,
    },
    /// The handshake has failed with no message from the peer.
    Failed(Error),
    /// The active side is ready.
    Established,
    /// The peer has disconnected, or its process has ended. [`CmId::disconnect`] answers.
    DisconnectRequested,
    /// The connection is over on both sides.
    Disconnected {
        /// False if the peer has not answered in time.
        is_answered: bool,
    },
}

/// One end of a connection. Dropping it rejects, withdraws or disconnects, according to its state.
///
/// Its waker is woken once for each event, on another thread and under a lock of the soft NIC.
pub struct CmId {
    id: u32,
    parameters: Parameters,
    /// On the active side, what it takes to repeat the request.
    dial: Option<(Dial, Waker)>,
    pub(super) device: Device,
}

impl Dial {
    fn service(&self) -> u32 {
        self.space.service(self.named.1.port())
    }

    /// Chooses between the listener's socket and packets.
    fn target(&self, device: &Device) -> Result<Target> {
        let ((from, to), peer) = (self.carried, self.named.1);
        check_reach(CONNECT, from, to)?;
        let (is_here, takes_packets) =
            (is_here(CONNECT, to)?, || listeners::takes_packets(to, self.service()));
        // This user's wildcard listener on the port may be on a device that lacks `to`.
        let may_be_ours = is_here && (to == from || port_bit(to) != 0 || takes_packets());
        let open_first = match may_be_ours.then(|| listeners::dial(peer.ip(), self.service())) {
            Some(Ok(socket)) if !device.inner.wants_packets() => {
                return Ok(Target::Socket(socket, self.carried));
            }
            Some(Ok(socket)) => Some(socket),
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                let cause = format_args!(
                    "the listener at {peer} has {PENDING_CONNECTIONS} requests waiting, which is the limit"
                );
                return Err(Error::new(ErrorKind::ConnectionRefused, CONNECT, cause)
                    .with_remedy("try again"));
            }
            Some(Err(error)) if is_out_of_descriptors(&error) => {
                return Err(out_of_resources(CONNECT, "opening a socket", error));
            }
            // Another user's soft NIC may have another address of this host.
            Some(Err(_)) if to == from && !takes_packets() => {
                return Err(contract::no_listener(peer));
            }
            _ => None,
        };
        let route = device.inner.route(CONNECT, from, &GlobalRoute::new(to.into(), 0))?;
        Ok(Target::Packets { route, is_here, open_first })
    }

    fn send(&self, device: &Device, parameters: &mut Parameters, waker: &Waker) -> Result<u32> {
        let (target, nic) = (self.target(device)?, &device.nic);
        let request = |id| parameters.request(id, self.service(), &self.ours);
        let id = nic.paths.cm.agent().connect(nic, target, waker.clone(), request);
        id.map_err(|error| out_of_resources(CONNECT, "epoll", error))
    }
}

impl CmId {
    /// Sends a request.
    pub fn connect(device: &Device, dial: Dial, waker: Waker) -> Result<Self> {
        device.nic.check_owner(CONNECT)?;
        if let Some(event) = device
            .inner
            .condition()
            .events()
            .find(|event| matches!(event, InjectedEvent::PortDown | InjectedEvent::Stall))
        {
            let cause = format_args!(
                "{} reaches nothing, after an injected {event}",
                device.shown.info.name
            );
            return Err(Error::new(ErrorKind::Unreachable, CONNECT, cause));
        }
        let ((ours, theirs), (from, to)) = (dial.named, dial.carried);
        let carried = ((from, ours.port()).into(), (to, theirs.port()).into());
        let mut parameters = Parameters::new(&device.inner, [carried, dial.named], dial.transport)?;
        parameters.traffic_class = dial.traffic_class;
        let id = dial.send(device, &mut parameters, &waker)?;
        Ok(Self { id, parameters, dial: Some((dial, waker)), device: device.clone() })
    }

    /// Takes over an incoming request, unless its sender has withdrawn the request.
    pub(super) fn adopt(device: &Device, id: u32, waker: &Waker) -> Result<Option<Self>> {
        let Some((body, (ours, theirs))) = device.nic.paths.cm.agent().adopt(id, waker) else {
            return Ok(None);
        };
        let (service, header) = body.call().expect("an exchange starts with a request");
        let (port, (peer, named)) = (service as u16, named_addresses(header, (theirs, ours)));
        let addresses =
            [((ours, port).into(), (theirs, peer.port()).into()), ((named, port).into(), peer)];
        let transport =
            if matches!(body, Body::Request(_)) { Transport::Rc } else { Transport::Ud };
        let mut parameters = Parameters::new(&device.inner, addresses, transport)
            .inspect_err(|_| device.nic.paths.cm.agent().abandon(&device.nic, id))?;
        parameters.learn(&body);
        Ok(Some(Self { id, parameters, dial: None, device: device.clone() }))
    }

    /// This side's address and the peer's, as the client's program has named them.
    pub fn named_addresses(&self) -> (SocketAddr, SocketAddr) {
        self.parameters.named
    }

    /// The index of the connection's device.
    pub fn device_index(&self) -> usize {
        self.device.index()
    }

    pub(super) fn carried_addresses(&self) -> (SocketAddr, SocketAddr) {
        self.parameters.carried
    }

    /// RC for a connection, or UD for a look-up.
    pub fn transport(&self) -> Transport {
        self.parameters.transport
    }

    /// The traffic class that the request has asked for.
    pub fn traffic_class(&self) -> u8 {
        self.parameters.traffic_class
    }

    /// The peer's request or acceptance, once that has arrived.
    pub fn theirs(&self) -> &ConnParam {
        &self.parameters.theirs
    }

    /// Whether this side serves reads and atomics.
    pub fn has_responder_resources(&self) -> bool {
        self.parameters.read_depths.1 != 0
    }

    /// Whether the handshake is under way or the connection is established.
    pub fn is_open(&self) -> bool {
        let is_over = |state| {
            matches!(state, State::DisconnectSent | State::DisconnectReceived | State::Closed)
        };
        self.change(|exchange, _| !is_over(exchange.state)).unwrap_or(false)
    }

    /// Whether the connection is established.
    pub fn is_established(&self) -> bool {
        self.change(|exchange, _| exchange.state == State::Established).unwrap_or(false)
    }

    /// The changes that take a QP from INIT to RTS. For UD, the one step says where to send.
    pub fn steps(&self) -> Vec<QpAttributes> {
        self.parameters.steps(&self.device.shown)
    }

    pub(super) fn check_owner(&self) -> Result<()> {
        self.device.nic.check_owner(CONNECT)
    }

    fn change<R>(&self, change: impl FnOnce(&mut Exchange, Instant) -> R) -> Result<R> {
        let nic = &self.device.nic;
        nic.check_owner(CONNECT)?;
        Ok(nic.paths.cm.agent().change(nic, self.id, change).expect("an owned exchange stays"))
    }

    /// Sends a REP or a SIDR_REP. Returns whether a request was waiting for one.
    pub fn accept(&mut self, ours: &ConnParam) -> Result<bool> {
        self.device.admit(VerbsCall::Accept)?;
        let reply = self.parameters.reply(ours);
        let is_sent = self.change(|exchange, now| exchange.accept(now, reply))?;
        if is_sent {
            self.parameters.read_depths = (ours.offer.max_rd_atomic, ours.offer.max_dest_rd_atomic);
        }
        Ok(is_sent)
    }

    /// Sends a REJ with this reason. Returns whether a handshake was under way.
    pub fn reject(&self, reason: u16, private_data: &[u8]) -> Result<bool> {
        self.change(|exchange, now| exchange.reject(now, reason, private_data))
    }

    /// Sends the RTU. Returns whether an acceptance was waiting for it.
    pub fn confirm(&self) -> Result<bool> {
        self.change(|exchange, _| exchange.confirm())
    }

    /// Stops waiting for the RTU. Returns whether this side was waiting for it.
    pub fn assume_established(&self) -> Result<bool> {
        self.change(|exchange, _| exchange.assume_established())
    }

    /// Sends a DREQ, or answers the peer's DREQ. In any other state nothing happens.
    pub fn disconnect(&self) -> Result<()> {
        self.change(Exchange::disconnect)
    }

    /// The oldest event that has not been taken.
    pub fn next_event(&mut self) -> Result<Option<CmEvent>> {
        self.check_owner()?;
        self.device.check_alive(CONNECT)?;
        let notice = self.device.nic.paths.cm.agent().next_notice(self.id);
        let (ours, peer) = self.parameters.carried;
        let unreachable = |cause: String| {
            let route =
                self.device.inner.route(CONNECT, ours.ip(), &GlobalRoute::new(peer.ip().into(), 0));
            let remedy = format!(
                "check that the peer's port is up, that `ping` reaches the peer, and that no firewall drops UDP port {PORT}"
            );
            let gone = route.and_then(|route| route.check_address(CONNECT)).err();
            gone.unwrap_or_else(|| {
                Error::new(ErrorKind::Unreachable, CONNECT, cause).with_remedy(remedy)
            })
        };
        Ok(Some(match notice {
            None => return Ok(None),
            Some(Notice::Answered(answer)) => return self.take_answer(answer),
            Some(Notice::Established) => CmEvent::Established,
            Some(Notice::DisconnectRequested) => CmEvent::DisconnectRequested,
            Some(Notice::Disconnected { is_answered }) => CmEvent::Disconnected { is_answered },
            Some(Notice::PeerGone) => CmEvent::Failed(contract::abandoned(peer)),
            Some(Notice::IcmpError(libc::ECONNREFUSED)) => {
                let remedy = format_args!(
                    "start the listener first; a soft NIC needs FERROCE_ADDR={}",
                    peer.ip()
                );
                CmEvent::Failed(contract::no_listener(peer).with_remedy(remedy))
            }
            Some(Notice::IcmpError(code)) => CmEvent::Failed(unreachable(format!(
                "{}: {}",
                peer.ip(),
                io::Error::from_raw_os_error(code)
            ))),
            Some(Notice::NoAnswer) => {
                CmEvent::Failed(unreachable(format!("{} does not answer RDMA requests", peer.ip())))
            }
        }))
    }

    fn take_answer(&mut self, answer: Body) -> Result<Option<CmEvent>> {
        let peer = self.parameters.named.1;
        let (code, private_data, error) = match answer {
            Body::Reject(Reject { reason: reason::WRONG_MTU, detail, .. })
                if let Some((dial, waker)) = &self.dial
                    && let Some(smaller) = Mtu::from_code(detail[0] >> 4)
                    && smaller < self.parameters.mtu =>
            {
                tracing::debug!(%peer, %smaller, "the peer has a smaller MTU");
                self.parameters.mtu = smaller;
                let id = dial.send(&self.device, &mut self.parameters, waker)?;
                let nic = &self.device.nic;
                nic.paths.cm.agent().abandon(nic, std::mem::replace(&mut self.id, id));
                return Ok(None);
            }
            Body::Reject(Reject { reason, private_data, .. }) => {
                (reason, private_data.to_vec(), contract::refused(peer, reason, &private_data))
            }
            Body::SidrReply(SidrReply {
                status: code @ status::REJECTED, private_data, ..
            }) => (code.into(), private_data.to_vec(), contract::rejected(peer, &private_data)),
            Body::SidrReply(SidrReply { status: code, private_data, .. })
                if code != status::FOUND =>
            {
                (code.into(), private_data.to_vec(), contract::no_listener(peer))
            }
            acceptance => {
                self.parameters.learn(&acceptance);
                return Ok(Some(CmEvent::Accepted));
            }
        };
        Ok(Some(CmEvent::Rejected { code, private_data, error }))
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        let nic = &self.device.nic;
        if !nic.generation.is_inherited() {
            nic.paths.cm.agent().abandon(nic, self.id);
        }
    }
}
