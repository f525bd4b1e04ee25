//! Connections, through librdmacm.

use super::blocking_connect::BlockingConnect;
use super::cm_id::{CmEvent, CmId};
use super::context::Context;
use super::failures::{failed, unreachable, why_unreachable};
use super::library::io_result;
use crate::abi::*;
use crate::contract::{self, CONNECT, Call, LISTEN, News, Offer};
use crate::{Departures, Error, ErrorKind, QpAttributes, QpState, Result};
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// How long the kernel may take to find the peer's address, and then the route to the peer.
const RESOLVE_MILLISECONDS: i32 = 10_000;

/// The statuses in a SIDR reply, which is the answer of a UD listener.
const IB_SIDR_UNSUPPORTED: i32 = 1;
const IB_SIDR_REJECT: i32 = 2;

pub(super) fn removed(operation: &'static str) -> Error {
    Error::new(ErrorKind::NotFound, operation, "the device has been removed")
}

enum Stage {
    /// The offer is sent once the route is known. The route must use this port.
    Resolving(Offer, u8),
    /// The thread of [`BlockingConnect`] is sending the request.
    Connecting,
    RequestSent,
    Requested,
    Rejected,
    /// Both sides have the peer's connection parameters.
    Connected,
    /// A SIDR reply has been sent (`None`) or received (`Some`, with the destination).
    Answered(Option<QpAttributes>),
}

fn request(id: &CmId, offer: &Offer) -> io::Result<()> {
    // SAFETY: the identifier is alive, and the offer outlives the call.
    io_result(unsafe { (id.cm.rdma_connect)(id.get(), &parameters(offer)) })
}

/// One end of a connection.
pub struct Connection {
    id: Arc<CmId>,
    /// On the active side, for a provider with `CONNECT_BLOCKS`.
    tcp: Option<Arc<BlockingConnect>>,
    context: Arc<Context>,
    peer: SocketAddr,
    stage: Stage,
}

fn parameters(offer: &Offer) -> rdma_conn_param {
    rdma_conn_param {
        private_data: offer.private_data.as_ptr().cast(),
        private_data_len: offer.private_data.len().min(u8::MAX.into()) as u8,
        responder_resources: offer.max_dest_rd_atomic,
        initiator_depth: offer.max_rd_atomic,
        flow_control: 1,
        retry_count: offer.retry_count,
        rnr_retry_count: offer.rnr_retry,
        srq: offer.srq.into(),
        qp_num: offer.number.0,
    }
}

impl Connection {
    /// Takes over the identifier of a request that a listener has received.
    pub(super) fn requested(context: &Arc<Context>, mut id: CmId) -> Result<Self> {
        let (migrated, peer) = (id.migrate(LISTEN), id.addresses().1);
        // After a failure, dropping the connection rejects the request.
        let this = Self {
            id: id.into(),
            tcp: None,
            context: context.clone(),
            peer,
            stage: Stage::Requested,
        };
        migrated.map(|()| this)
    }

    pub(super) fn dial(context: &Arc<Context>, call: &Call, offer: &Offer) -> Result<Self> {
        let (device, stage) = (&context.info.name, Stage::Resolving(offer.clone(), call.port));
        let id = CmId::new(CONNECT, call.transport)?;
        let blocks = context.departs(Departures::CONNECT_BLOCKS);
        let tcp = blocks.then(|| BlockingConnect::new(id.as_fd())).transpose();
        let tcp = tcp.map_err(|error| failed(CONNECT, "epoll_create", error))?;
        let this = Self { id: id.into(), tcp, context: context.clone(), peer: call.to, stage };
        if let Some(class) = call.traffic_class {
            this.id
                .set_option(RDMA_OPTION_ID_TOS, class)
                .map_err(|e| this.failed("rdma_set_option", e))?;
        }
        let [from, to] = [SocketAddr::new(call.from, 0), call.to].map(SockaddrStorage::from);
        let resolve = this.id.cm.rdma_resolve_addr;
        // SAFETY: the identifier is alive.
        let code =
            unsafe { resolve(this.id.get(), from.as_ptr(), to.as_ptr(), RESOLVE_MILLISECONDS) };
        io_result(code).map_err(|error| match error.raw_os_error() {
            Some(libc::EADDRNOTAVAIL | libc::ENODEV) => {
                let cause = format_args!("{device} has lost the address {}", call.from);
                Error::new(ErrorKind::AddressGone, CONNECT, cause)
                    .with_remedy("give the interface its address again, or open the device anew")
            }
            _ => this.failed("rdma_resolve_addr", error),
        })?;
        Ok(this)
    }

    fn failed(&self, call: &str, error: io::Error) -> Error {
        match (why_unreachable(&error), error.raw_os_error()) {
            (Some(why), _) => unreachable(CONNECT, self.peer.ip(), why),
            (_, Some(libc::ECONNREFUSED)) => contract::no_listener(self.peer),
            // The kernel has ended a handshake that the other side has left.
            (_, Some(libc::EINVAL | libc::ECONNRESET | libc::EPIPE | libc::ENOTCONN))
                if !matches!(self.stage, Stage::Resolving(..)) =>
            {
                contract::abandoned(self.peer)
            }
            _ => failed(CONNECT, call, error),
        }
    }

    fn is_iwarp(&self) -> bool {
        self.id.carrier().is_some_and(|(.., is_iwarp)| is_iwarp)
    }

    /// Takes the next step after the event `kind`: resolves the route once the address is resolved,
    /// and sends the request once the route is resolved.
    fn resolve(&mut self, kind: u32) -> Result<()> {
        let Stage::Resolving(offer, port) = &self.stage else { return Ok(()) };
        let (cm, id, device) = (self.id.cm, self.id.get(), &self.context.info.name);
        if kind == RDMA_CM_EVENT_ROUTE_RESOLVED {
            let (sent, stage) = match &self.tcp {
                Some(tcp) => {
                    let (id, number, offer) = (self.id.clone(), offer.number, offer.clone());
                    (
                        tcp.start(&self.context, number, move || request(&id, &offer)),
                        Stage::Connecting,
                    )
                }
                None => (request(&self.id, offer), Stage::RequestSent),
            };
            self.stage = stage;
            return sent.map_err(|error| self.failed("rdma_connect", error));
        }
        let (actual, actual_port) = contract::Connection::carrier(self);
        if (&actual, actual_port) != (device, *port) {
            let cause = format_args!(
                "the kernel reaches {} by {actual}:{actual_port}, and the queue pair is on {device}:{port}",
                self.peer.ip()
            );
            return Err(Error::new(ErrorKind::Unreachable, CONNECT, cause)
                .with_remedy(format_args!("open {actual}:{actual_port}")));
        }
        // SAFETY: the identifier is alive.
        io_result(unsafe { (cm.rdma_resolve_route)(id, RESOLVE_MILLISECONDS) })
            .map_err(|error| self.failed("rdma_resolve_route", error))
    }

    /// The error for `RDMA_CM_EVENT_REJECTED`. The event's status is the peer's reject reason on
    /// InfiniBand, and a negative `errno` on iWARP.
    fn rejection(&self, CmEvent { status, offer, .. }: &CmEvent) -> Error {
        match *status {
            _ if matches!(self.stage, Stage::Connected) => contract::abandoned(self.peer),
            // A program's rejection differs from a refused TCP connection only by its private data.
            // siw says `ECONNREFUSED` for a closed port, and cxgb4 and irdma say `ECONNRESET`.
            ..0 if offer.private_data.is_empty() => contract::no_listener(self.peer),
            ..0 => contract::rejected(self.peer, &offer.private_data),
            reason => contract::refused(self.peer, reason as u16, &offer.private_data),
        }
    }

    fn attributes(&self, state: QpState) -> Result<QpAttributes> {
        let (mut attr, mut mask) =
            (ibv_qp_attr { qp_state: state as u32, ..Default::default() }, 0);
        // SAFETY: the identifier is alive.
        io_result(unsafe { (self.id.cm.rdma_init_qp_attr)(self.id.get(), &mut attr, &mut mask) })
            .map_err(|error| self.failed("rdma_init_qp_attr", error))?;
        Ok(self.at_opening(QpAttributes::from_c(&attr, mask).state(state)))
    }

    /// The next event, once the request has been sent.
    fn event(&mut self) -> Result<Option<CmEvent>> {
        if let (Stage::Connecting, Some(tcp)) = (&self.stage, &self.tcp) {
            let Some(sent) = tcp.take() else { return Ok(None) };
            self.stage = Stage::RequestSent;
            sent.map_err(|error| self.failed("rdma_connect", error))?;
        }
        self.id.event().map_err(|error| failed(CONNECT, "rdma_get_cm_event", error))
    }

    fn at_opening(&self, step: QpAttributes) -> QpAttributes {
        QpAttributes { path: step.path.map(|path| self.context.path_at_opening(path)), ..step }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.tcp.as_ref().map_or(self.id.as_fd(), |tcp| tcp.as_fd())
    }
}

impl contract::Connection for Connection {
    fn addresses(&self) -> (SocketAddr, SocketAddr) {
        (self.id.addresses().0, self.peer)
    }

    fn carrier(&self) -> (String, u8) {
        self.id.carrier().map(|(name, port, _)| (name, port)).unwrap_or_default()
    }

    fn news(&mut self) -> Result<Option<News>> {
        while let Some(event) = self.event()? {
            let error = io::Error::from_raw_os_error(event.status.saturating_abs());
            return Ok(Some(match event.kind {
                RDMA_CM_EVENT_ADDR_RESOLVED | RDMA_CM_EVENT_ROUTE_RESOLVED => {
                    self.resolve(event.kind)?;
                    continue;
                }
                // iWARP reports ESTABLISHED with no CONNECT_RESPONSE before it.
                RDMA_CM_EVENT_CONNECT_RESPONSE | RDMA_CM_EVENT_ESTABLISHED
                    if matches!(self.stage, Stage::RequestSent) =>
                {
                    self.stage =
                        event.target.map_or(Stage::Connected, |to| Stage::Answered(Some(to)));
                    News::Accepted(event.offer.private_data)
                }
                RDMA_CM_EVENT_ESTABLISHED => News::Established,
                RDMA_CM_EVENT_DISCONNECTED => News::Disconnected,
                RDMA_CM_EVENT_REJECTED => return Err(self.rejection(&event)),
                RDMA_CM_EVENT_DEVICE_REMOVAL => return Err(removed(CONNECT)),
                RDMA_CM_EVENT_ADDR_ERROR => {
                    let why = why_unreachable(&error).unwrap_or("is not reached through this port");
                    return Err(unreachable(CONNECT, self.peer.ip(), why));
                }
                RDMA_CM_EVENT_ROUTE_ERROR => {
                    let cause = format_args!("there is no path to {}: {error}", self.peer.ip());
                    return Err(Error::new(ErrorKind::Unreachable, CONNECT, cause).with_remedy(
                        "check the subnet manager, and that both ends share a partition",
                    ));
                }
                RDMA_CM_EVENT_UNREACHABLE if event.status == IB_SIDR_UNSUPPORTED => {
                    return Err(contract::no_listener(self.peer));
                }
                RDMA_CM_EVENT_UNREACHABLE if event.status == IB_SIDR_REJECT => {
                    return Err(contract::rejected(self.peer, &event.offer.private_data));
                }
                RDMA_CM_EVENT_UNREACHABLE => {
                    let cause = format_args!("{} does not answer RDMA requests", self.peer.ip());
                    return Err(Error::new(ErrorKind::Unreachable, CONNECT, cause).with_remedy(
                        "check that the peer has a device of the same kind at that address",
                    ));
                }
                RDMA_CM_EVENT_CONNECT_ERROR => return Err(self.failed("the handshake", error)),
                _ => continue,
            }));
        }
        Ok(None)
    }

    fn steps(&self) -> Result<Vec<QpAttributes>> {
        if let Stage::Answered(target) = self.stage {
            return Ok(target.into_iter().map(|step| self.at_opening(step)).collect());
        }
        if self.is_iwarp() {
            // The iWARP driver takes the queue pair to RTS by itself, and has already done so on
            // the active side.
            let before = matches!(self.stage, Stage::Requested).then_some(QpState::ReadyToReceive);
            return Ok(before
                .into_iter()
                .chain([QpState::ReadyToSend])
                .map(QpAttributes::to)
                .collect());
        }
        let states = [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend];
        states.into_iter().map(|state| self.attributes(state)).collect()
    }

    fn accept(&mut self, offer: &Offer) -> Result<()> {
        // SAFETY: the identifier is alive, and the offer outlives the call.
        io_result(unsafe { (self.id.cm.rdma_accept)(self.id.get(), &parameters(offer)) })
            .map_err(|error| self.failed("rdma_accept", error))?;
        self.stage =
            if self.id.is_for_datagrams() { Stage::Answered(None) } else { Stage::Connected };
        Ok(())
    }

    fn reject(&mut self, private_data: &[u8]) -> Result<()> {
        self.stage = Stage::Rejected;
        // Without private data, an iWARP peer could not tell a rejection from a closed port.
        let data = if private_data.is_empty() { &[0] } else { private_data };
        let length = data.len().min(contract::REJECT_BYTES) as u8;
        // SAFETY: the identifier is alive.
        io_result(unsafe { (self.id.cm.rdma_reject)(self.id.get(), data.as_ptr().cast(), length) })
            .map_err(|error| self.failed("rdma_reject", error))
    }

    fn confirm(&mut self) -> Result<()> {
        if self.is_iwarp() {
            return Ok(());
        }
        // SAFETY: the identifier is alive.
        io_result(unsafe { (self.id.cm.rdma_establish)(self.id.get()) })
            .map_err(|error| self.failed("rdma_establish", error))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        match self.stage {
            Stage::Requested => _ = contract::Connection::reject(self, &[]),
            // SAFETY: the identifier is alive.
            Stage::Connected => _ = unsafe { (self.id.cm.rdma_disconnect)(self.id.get()) },
            _ => {}
        }
    }
}
