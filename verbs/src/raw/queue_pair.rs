//! Queue pairs, and the steps that connect them.

use super::{CompletionQueue, SharedReceiveQueue, Window, chain};
use crate::backend::{self, create, dispatch};
use crate::{
    Connection, ConnectionEnd, Device, MappedMemory, ProtectionDomain, QpAddress, QueuePairBuilder,
    RemoteSlice,
};
use ferroce_driver::contract::{
    DATAGRAM_QKEY, Device as _, PostError, QpParts, QueuePair as _, Window as _,
};
use ferroce_driver::timers::UNLIMITED_RNR_RETRIES;
use ferroce_driver::{
    Access, Binding, Capabilities, Capacity, Counters, Error, ErrorKind, Gid, Mtu, Opcode, Path,
    Psn, QpAttributes, QpNumber, QpState, ReceiveRequest, RemoteKey, Result, SendFlags,
    SendRequest, Transport, WindowType, check_limit,
};
use std::fmt;
use std::sync::Arc;

const CREATE: &str = "create a queue pair";
const CONNECT: &str = "connect the queue pair";

type Builder<'a> = QueuePairBuilder<'a, CompletionQueue, SharedReceiveQueue>;

/// The builder's settings, which `init` and `connect` apply.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) transport: Transport,
    pub(crate) access: Access,
    pub(crate) mtu: Option<Mtu>,
    pub(crate) read_depth: Option<u8>,
    pub(crate) timeout: u8,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry: u8,
    pub(crate) min_rnr_timer: u8,
    pub(crate) qkey: u32,
    pub(crate) service_level: Option<u8>,
    pub(crate) traffic_class: Option<u8>,
}

impl Settings {
    pub(crate) fn new(device: &Device) -> Self {
        let (service_level, traffic_class) = device.classes();
        Self {
            transport: Transport::Rc,
            access: Access::REMOTE,
            mtu: None,
            read_depth: None,
            timeout: 16,
            retry_count: 7,
            rnr_retry: UNLIMITED_RNR_RETRIES,
            min_rnr_timer: 1,
            qkey: DATAGRAM_QKEY,
            service_level,
            traffic_class,
        }
    }

    /// Gives `path` the service level and the traffic class, where those are set.
    pub(crate) fn classify(&self, mut path: Path) -> Path {
        path.service_level = self.service_level.unwrap_or(path.service_level);
        if let Some((route, class)) = path.global.as_mut().zip(self.traffic_class) {
            route.traffic_class = class;
        }
        path
    }
}

/// A queue pair (QP). Dropping a queue pair discards its requests.
pub struct QueuePair {
    /// An open connection also holds the queue pair, to move the queue pair to ERR when the peer
    /// leaves.
    pub(crate) backend: Arc<backend::QueuePair>,
    pub(crate) connection: Option<Connection>,
    /// On iWARP, the target of a first message that had not arrived when `accept` returned. The
    /// target must stay registered, or the late message would end the connection.
    pub(crate) first_message: Option<crate::connection::FirstMessage>,
    pub(crate) settings: Settings,
    pub(crate) pd: ProtectionDomain,
    address: QpAddress,
}

impl QueuePair {
    /// Starts making a queue pair whose requests complete on `cq`.
    pub fn builder<'a>(
        pd: &'a ProtectionDomain,
        cq: &'a CompletionQueue,
    ) -> QueuePairBuilder<'a, CompletionQueue, SharedReceiveQueue> {
        QueuePairBuilder::new(pd, cq)
    }

    pub(crate) fn new(parts: &Builder<'_>) -> Result<Self> {
        let (device, settings) = (parts.pd.device(), parts.settings);
        let (port, limits) = (device.port(), &device.info().limits);
        let most_reads = limits.max_rd_atomic.min(limits.max_dest_rd_atomic);
        let (mtu, read_depth) =
            (settings.mtu.unwrap_or(port.mtu), settings.read_depth.unwrap_or(most_reads));
        // These settings are checked now, so that they cannot make `connect` fail half-way.
        port.check_mtu(CREATE, "mtu", mtu)?;
        check_limit(CREATE, "read_depth", read_depth, most_reads)?;
        check_limit(CREATE, "timeout", settings.timeout, 31)?;
        check_limit(CREATE, "retry_count", settings.retry_count, 7)?;
        check_limit(CREATE, "rnr_retry", settings.rnr_retry, 7)?;
        check_limit(CREATE, "min_rnr_timer", settings.min_rnr_timer, 31)?;
        check_limit(CREATE, "service_level", settings.service_level.unwrap_or(0), 15)?;

        let backend = create!(device.backend(), |device, own| device.queue_pair(QpParts {
            pd: own(parts.pd.backend())?,
            send_cq: own(&parts.send_cq.backend)?,
            receive_cq: own(&parts.receive_cq.backend)?,
            srq: parts.srq.map(|srq| own(&srq.0)).transpose()?,
            transport: settings.transport,
            capacity: parts.capacity,
        })?);
        let address = QpAddress {
            transport: settings.transport,
            mtu,
            read_depth,
            number: dispatch!(&backend, qp => qp.number()),
            psn: random_psn()?,
            qkey: settings.qkey,
            lid: port.lid,
            gid: device.gid().gid,
            gid_type: device.gid().gid_type,
            pkey: device.pkey(),
        };
        Ok(Self {
            backend: Arc::new(backend),
            connection: None,
            first_message: None,
            settings,
            pd: parts.pd.clone(),
            address,
        })
    }

    pub(crate) fn device(&self) -> &Device {
        self.pd.device()
    }

    /// The QP number. On some adapters, a change to the reset state changes the number.
    pub fn number(&self) -> QpNumber {
        self.address.number
    }

    /// The transport service.
    pub fn transport(&self) -> Transport {
        self.address.transport
    }

    /// What the peer needs to connect to this queue pair. A change to the reset state changes the
    /// address.
    pub fn address(&self) -> QpAddress {
        self.address
    }

    /// The queue pair's capacity, which may be more than was asked for.
    pub fn capacity(&self) -> Capacity {
        dispatch!(&*self.backend, qp => qp.capacity())
    }

    /// Takes the queue pair from RESET to a state that accepts receives: INIT or, for UD, RTS.
    pub fn init(&mut self) -> Result<()> {
        let init = QpAttributes::to(QpState::Init).port(self.device().port().number);
        let init = init.pkey_index(self.device().pkey_index());
        if self.transport() != Transport::Ud {
            return self.modify(&init.access(self.settings.access));
        }
        self.modify(&init.qkey(self.address.qkey))?;
        self.modify(&QpAttributes::to(QpState::ReadyToReceive))?;
        self.modify(&QpAttributes::to(QpState::ReadyToSend).sq_psn(self.address.psn))
    }

    /// Takes the queue pair from RESET to INIT. Fails in any state beyond INIT.
    pub(crate) fn prepare(&mut self, operation: &'static str) -> Result<()> {
        match self.state()? {
            QpState::Reset => self.init(),
            QpState::Init => Ok(()),
            state => {
                let cause = format_args!("the queue pair is in {state}, not INIT");
                Err(Error::new(ErrorKind::InvalidState, operation, cause)
                    .with_remedy("reset it first"))
            }
        }
    }

    /// Takes the queue pair from RESET or INIT to RTS, connected to the queue pair at `peer`.
    pub fn connect(&mut self, peer: &QpAddress) -> Result<()> {
        let (ours, settings) = (self.address, self.settings);
        let refuse = |kind, cause: &dyn fmt::Display, remedy| {
            Err(Error::new(kind, CONNECT, cause).with_remedy(remedy))
        };
        if ours.transport == Transport::Ud {
            let remedy = "send to a destination instead";
            return refuse(ErrorKind::InvalidInput, &"UD has no connections", remedy);
        }
        if peer.transport != ours.transport {
            let cause =
                format_args!("it is {}, and the peer's is {}", ours.transport, peer.transport);
            return refuse(ErrorKind::InvalidInput, &cause, "build both with the same transport");
        }
        if !self.device().info().capabilities.contains(Capabilities::CONNECT_BY_ADDRESS) {
            return Err(Error::needs_manager(CONNECT, &self.device().info().name));
        }
        peer.check_reachable(CONNECT, self.device())?;
        self.prepare(CONNECT)?;
        let mut receive = QpAttributes::to(QpState::ReadyToReceive)
            .path(settings.classify(peer.path_from(self.device())))
            .path_mtu(ours.mtu.min(peer.mtu))
            .dest_qpn(peer.number)
            .rq_psn(peer.psn);
        let mut send = QpAttributes::to(QpState::ReadyToSend).sq_psn(ours.psn);
        if ours.transport == Transport::Rc {
            receive =
                receive.max_dest_rd_atomic(ours.read_depth).min_rnr_timer(settings.min_rnr_timer);
            send = send
                .max_rd_atomic(ours.read_depth.min(peer.read_depth))
                .timeout(settings.timeout)
                .retry_count(settings.retry_count)
                .rnr_retry(settings.rnr_retry);
        }
        self.modify(&receive)?;
        self.modify(&send)
    }

    /// Makes one state transition, or changes attributes. After an error, nothing has changed.
    /// After a change to the reset state, none of the queue pair's requests touches memory or
    /// completes. There is one exception, on mlx5, mlx4 and qedr: if a queue pair with an SRQ has
    /// one CQ for both queues, the CQEs of its flushed sends stay, because they look like those of
    /// shared receives.
    pub fn modify(&mut self, changes: &QpAttributes) -> Result<()> {
        if *changes == QpAttributes::to(QpState::Reset) {
            return self.reset();
        }
        dispatch!(&*self.backend, qp => qp.modify(changes))?;
        if let (Some(QpState::Error), Some(connection)) = (changes.state, &self.connection) {
            let cause = "the program has moved the queue pair to the error state";
            connection.end_with(ConnectionEnd::failure(cause));
        }
        self.address.psn = changes.sq_psn.unwrap_or(self.address.psn);
        self.address.qkey = changes.qkey.unwrap_or(self.address.qkey);
        Ok(())
    }

    fn disconnected(&mut self) -> &mut backend::QueuePair {
        self.connection.take().inspect(Connection::disconnect);
        Arc::get_mut(&mut self.backend).expect("only an open connection shares it")
    }

    fn reset(&mut self) -> Result<()> {
        // A new random PSN keeps stray packets of the old connection out of the next connection.
        let (psn, backend) = (random_psn()?, self.disconnected());
        dispatch!(&mut *backend, qp => qp.reset())?;
        (self.address.number, self.address.psn) = (dispatch!(backend, qp => qp.number()), psn);
        Ok(())
    }

    /// Ends every request, as a reset does. Afterwards the queue pair may only be closed again, or dropped.
    pub(crate) fn close(&mut self) -> Result<()> {
        dispatch!(self.disconnected(), qp => qp.close())
    }

    /// The queue pair's state and attributes.
    pub fn query(&self) -> Result<QpAttributes> {
        dispatch!(&*self.backend, qp => qp.query())
    }

    /// The queue pair's state.
    pub fn state(&self) -> Result<QpState> {
        Ok(self.query()?.state.unwrap_or(QpState::Error))
    }

    /// The queue pair's counters, if the device counts by queue pair, as the soft NIC does.
    pub fn counters(&self) -> Option<Counters> {
        dispatch!(&*self.backend, qp => qp.counters())
    }

    /// Maps the peer's memory into this process, for reading and, if `access` has `REMOTE_WRITE`, for writing.
    ///
    /// This works only between soft NICs on the `local` link, with no profile and no checker, and only for
    /// memory that the peer's library has allocated. The queue pairs must be connected, and the key must
    /// allow the access. Otherwise the result is `None`, and the program should post requests.
    pub fn map(&self, remote: RemoteSlice, access: Access) -> Option<MappedMemory> {
        MappedMemory::new(&self.backend, remote, access)
    }

    /// Attaches a UD queue pair to a multicast group. On RoCE, `group` is an IP address and `lid`
    /// is 0; on InfiniBand both come from the subnet manager.
    pub fn join_multicast(&mut self, group: impl Into<Gid>, lid: u16) -> Result<()> {
        dispatch!(&*self.backend, qp => qp.set_multicast(group.into(), lid, true))
    }

    /// Undoes [`join_multicast`](Self::join_multicast), as dropping the queue pair does.
    pub fn leave_multicast(&mut self, group: impl Into<Gid>, lid: u16) -> Result<()> {
        dispatch!(&*self.backend, qp => qp.set_multicast(group.into(), lid, false))
    }

    /// Posts requests, in order.
    ///
    /// # Safety
    /// The requests' SGLs and inline data must stay valid during the call. The memory and the
    /// handles that a request names must be live, and belong to the device until the request ends.
    /// A request ends with its own completion, with the completion of a later request, or with a
    /// reset.
    #[inline(always)]
    pub unsafe fn post_send(&mut self, requests: &mut [SendRequest]) -> Result<(), PostError> {
        let first = chain!(requests);
        // SAFETY: passed on from the caller, and `&mut` keeps other posters out.
        unsafe { dispatch!(&*self.backend, qp => qp.post_send(first)) }
    }

    /// Posts receives, in order.
    ///
    /// # Safety
    /// The receives' SGLs must stay valid during the call. The memory that a receive names belongs
    /// to the device until the receive ends.
    #[inline(always)]
    pub unsafe fn post_receive(
        &mut self,
        requests: &mut [ReceiveRequest],
    ) -> Result<(), PostError> {
        let first = chain!(requests);
        // SAFETY: passed on from the caller, and `&mut` keeps other posters out.
        unsafe { dispatch!(&*self.backend, qp => qp.post_receive(first)) }
    }

    /// Posts the binding of a window, and returns the key that the window will have.
    ///
    /// # Safety
    /// The window and the region must be live objects of this device, and peers may use the
    /// memory as the binding allows.
    pub unsafe fn bind_window(
        &mut self,
        wr_id: u64,
        flags: SendFlags,
        window: &mut Window,
        binding: &Binding,
    ) -> Result<RemoteKey> {
        let handle = dispatch!(&window.backend, window => window.handle());
        // SAFETY: passed on from the caller, and `&mut` keeps other posters and binders out.
        window.rkey = unsafe {
            if window.kind == WindowType::Type1 {
                dispatch!(&*self.backend, qp => qp.bind_window(wr_id, flags, handle, binding))?
            } else {
                let (mut request, rkey) =
                    (SendRequest::new(wr_id, Opcode::BIND_WINDOW, &[]), window.rkey.next());
                request.set_binding(handle, rkey, *binding).flags = flags;
                self.post_send(&mut [request])?;
                dispatch!(&mut window.backend, window => window.note_rkey(rkey));
                rkey
            }
        };
        Ok(window.rkey)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.connection.take().inspect(Connection::disconnect);
    }
}

fn random_psn() -> Result<Psn> {
    let random =
        getrandom::u32().map_err(|error| Error::new(ErrorKind::System, "pick a PSN", error))?;
    Ok(Psn(random & Psn::MAX.0))
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QueuePair({} {})", self.transport(), self.number())
    }
}
