//! Listeners, and the requests that listeners receive.

use super::handshake::{ACCEPT, Attempt, Handshake};
use super::{Connectable, Connection, endpoints};
use crate::backend::{self, Backend, create, dispatch};
use crate::{Device, QpAddress, raw};
use ferroce_driver::contract::{
    CONNECT, Connection as _, DATAGRAM_QKEY, Device as _, LISTEN, Listener as _, Offer,
    REJECT_BYTES, REQUEST_BYTES, accept_bytes,
};
use ferroce_driver::{
    Capabilities, Error, ErrorKind, Result, Transport, await_readable, check_limit,
};
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

/// Waits for requests to connect. The listener's descriptor is readable when a request may have
/// arrived.
///
/// ```
#[doc = include_str!("../doc_setup/device.rs.in")]
/// # let (mut cq, client_cq) = (device.completion_queue(256)?, device.completion_queue(256)?);
/// # let mut client_qp = pd.queue_pair(&client_cq).build()?;
/// let listener = Listener::bind(&device, "localhost:0")?;
/// let addr = listener.local_addr();
/// let client = thread::spawn(move || -> Result<QueuePair> {
///     Connection::connect(&mut client_qp, addr, &[], timeout)?;
///     client_qp.post(Request::send("hello"))?;
///     // Dropping the queue pair would end the connection.
///     Ok(client_qp)
/// });
///
/// // The client sends at once, so post a receive before accepting.
/// let mut qp = pd.queue_pair(&cq).build()?;
/// qp.receive(0, pd.buffer(64)?)?;
/// listener.next(timeout)?.accept(&mut qp, &[], timeout)?;
/// assert_eq!(cq.next(timeout)?.data(), b"hello");
/// # client.join().unwrap()?;
/// # Ok::<(), ferroce::Error>(())
/// ```
pub struct Listener {
    backend: backend::Listener,
    /// Whether the program asked for a loopback address. The listener may be bound to the device's
    /// own address instead, so it must drop requests from other hosts.
    this_host_only: bool,
    transport: Transport,
}

impl Listener {
    /// Listens at `addr`: one of the device's addresses, `0.0.0.0`, `::` or `localhost`, and a
    /// port. Port 0 takes any free port. Except on iWARP, the ports are not TCP's.
    pub fn bind(device: &Device, addr: impl ToSocketAddrs) -> Result<Self> {
        Self::new(device, addr, Transport::Rc)
    }

    /// Listens for peers that ask [where to send datagrams](crate::Destination::resolve). These
    /// ports are separate from the ports of [`bind`](Self::bind), as UDP ports are from TCP ports.
    pub fn bind_datagrams(device: &Device, addr: impl ToSocketAddrs) -> Result<Self> {
        device.info().require(LISTEN, Capabilities::UD)?;
        Self::new(device, addr, Transport::Ud)
    }

    fn new(device: &Device, addr: impl ToSocketAddrs, transport: Transport) -> Result<Self> {
        let all = endpoints::sorted(LISTEN, device, addr.to_socket_addrs())?;
        let is_own = |address: &&SocketAddr| device.port().addresses.contains(&address.ip());
        let mut address = *all.iter().find(is_own).unwrap_or(&all[0]);
        let this_host_only = address.ip().is_loopback();
        if this_host_only && !is_own(&&address) {
            address.set_ip(endpoints::this_host(LISTEN, device, address.ip())?);
        }
        endpoints::check_own(LISTEN, device, address.ip())?;
        let backend = create!(device.backend(), |device| device.listen(address, transport)?);
        Ok(Self { backend, this_host_only, transport })
    }

    /// The listening address.
    pub fn local_addr(&self) -> SocketAddr {
        dispatch!(&self.backend, listener => listener.local_addr())
    }

    /// Takes the oldest request, if there is one, without waiting.
    pub fn poll(&self) -> Result<Option<ConnectionRequest>> {
        loop {
            let taken = match &self.backend {
                #[cfg(feature = "soft-nic")]
                Backend::Soft(soft) => soft.take()?.map(|(cm, o)| (Backend::Soft(cm), o)),
                Backend::Hardware(hard) => hard.take()?.map(|(cm, o)| (Backend::Hardware(cm), o)),
            };
            let Some((cm, mut offer)) = taken else { return Ok(None) };
            offer.private_data.resize(offer.private_data.len().max(REQUEST_BYTES), 0);
            let request = ConnectionRequest { cm: Box::new(cm), offer, transport: self.transport };
            let (ours, theirs) = (request.local_addr().ip(), request.peer_addr().ip());
            if !self.this_host_only || theirs == ours || theirs.is_loopback() {
                return Ok(Some(request));
            }
        }
    }

    /// Waits for a request.
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut) if no request comes within `timeout`.
    pub fn next(&self, timeout: Duration) -> Result<ConnectionRequest> {
        await_readable(self.as_fd(), timeout, || self.poll())?.ok_or_else(|| {
            let cause = format_args!("none came to {} within {timeout:?}", self.local_addr());
            Error::new(ErrorKind::TimedOut, "get a request to connect", cause)
        })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        dispatch!(&self.backend, listener => listener.as_fd())
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.local_addr())
    }
}

/// A peer's request to connect. Dropping a request rejects it.
///
/// ```
#[doc = include_str!("../doc_setup/listening.rs.in")]
/// let request = listener.next(timeout)?;
/// assert!(request.private_data().starts_with(b"version 1"));
///
/// let connection = request.accept(&mut qp, b"welcome", timeout)?;
/// assert!(!connection.is_closed());
/// # client.join().unwrap()?;
/// # Ok::<(), ferroce::Error>(())
/// ```
#[must_use = "accept or reject it"]
pub struct ConnectionRequest {
    cm: Box<backend::Connection>,
    offer: Offer,
    transport: Transport,
}

impl ConnectionRequest {
    /// The address to which the peer is connecting.
    pub fn local_addr(&self) -> SocketAddr {
        dispatch!(&*self.cm, cm => cm.addresses().0)
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        dispatch!(&*self.cm, cm => cm.addresses().1)
    }

    /// The peer's private data, padded with zeros to 56 bytes.
    pub fn private_data(&self) -> &[u8] {
        &self.offer.private_data[..REQUEST_BYTES]
    }

    /// Connects `qp`, an RC queue pair that is not yet connected, to the peer, and waits up to
    /// `timeout` for the peer to be ready. `private_data` is up to 196 bytes for the peer.
    ///
    /// Post receives first if the peer sends at once. After a failure, reset the queue pair before
    /// using the queue pair again.
    pub fn accept(
        self,
        qp: &mut impl Connectable,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<Connection> {
        let qp = qp.raw().0;
        Attempt { handshake: self.start(qp, private_data)?, qp }.finish(Instant::now(), timeout)
    }

    pub(crate) fn start(self, qp: &mut raw::QueuePair, private_data: &[u8]) -> Result<Handshake> {
        self.check(Transport::Rc, "call `answer`")
            .and_then(|()| Handshake::accept(qp, *self.cm, self.offer, private_data))
            .map_err(|error| error.during(ACCEPT))
    }

    fn check(&self, transport: Transport, remedy: &str) -> Result<()> {
        let cause = format_args!("the request is for {}, not {transport}", self.transport);
        let refusal = || Error::new(ErrorKind::InvalidInput, CONNECT, cause).with_remedy(remedy);
        (self.transport == transport).then_some(()).ok_or_else(refusal)
    }

    /// For a [datagram listener](Listener::bind_datagrams): tells the peer to send to the UD queue
    /// pair at `address`, which must have the default Q_Key. `private_data` is up to 136 bytes.
    pub fn answer(mut self, address: &QpAddress, private_data: &[u8]) -> Result<()> {
        self.check(Transport::Ud, "call `accept`")?;
        check_limit(
            CONNECT,
            "the length of private_data",
            private_data.len(),
            accept_bytes(Transport::Ud),
        )?;
        if (address.transport, address.qkey) != (Transport::Ud, DATAGRAM_QKEY) {
            let cause = format_args!(
                "the queue pair is {} with the Q_Key {:#x}",
                address.transport, address.qkey
            );
            return Err(Error::new(ErrorKind::InvalidInput, CONNECT, cause)
                .with_remedy(format_args!("build it as UD with {DATAGRAM_QKEY:#x}, the default")));
        }
        let offer = Offer {
            number: address.number,
            private_data: private_data.to_vec(),
            ..Offer::default()
        };
        dispatch!(&mut *self.cm, cm => cm.accept(&offer))
    }

    /// Rejects the request. `private_data` is up to 148 bytes, or 136 for datagrams, which the peer
    /// finds in [its error](Error::rejection).
    ///
    /// ```
    #[doc = include_str!("../doc_setup/device.rs.in")]
    /// # let cq = device.completion_queue(256)?;
    /// # let mut qp = pd.queue_pair(&cq).build()?;
    /// let listener = Listener::bind(&device, "localhost:0")?;
    /// let addr = listener.local_addr();
    /// let client = thread::spawn(move || Connection::connect(&mut qp, addr, &[], timeout));
    ///
    /// listener.next(timeout)?.reject(b"try later")?;
    ///
    /// let error = client.join().unwrap().unwrap_err();
    /// assert!(error.rejection().unwrap().starts_with(b"try later"));
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    pub fn reject(mut self, private_data: &[u8]) -> Result<()> {
        let room = REJECT_BYTES.min(accept_bytes(self.transport));
        check_limit(CONNECT, "the length of private_data", private_data.len(), room)?;
        dispatch!(&mut *self.cm, cm => cm.reject(private_data))
    }
}

impl fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectionRequest({})", self.peer_addr())
    }
}
