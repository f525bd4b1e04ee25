//! An established connection, and its teardown.

use super::handshake::Connector;
use super::{Connectable, ConnectionEnd};
use crate::backend::{self, Backend, dispatch};
use crate::raw;
use ferroce_driver::contract::{CONNECT, Connection as _, News, QueuePair as _};
use ferroce_driver::{Error, QpAttributes, QpState, Result, await_readable};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The state of a queue pair's connection. Clones share the state, and dropping a `Connection` does
/// not disconnect.
///
/// The connection belongs to the queue pair, and lasts until either side calls
/// [`disconnect`](Self::disconnect), resets or drops its queue pair, or dies, or until either
/// queue pair fails. Then both queue pairs go to the error state, so that posted receives complete as
/// flushed, and [`end`](Self::end) says why.
///
/// The connection's descriptor is readable once the connection has ended.
///
/// ```
#[doc = include_str!("../doc_setup/device.rs.in")]
/// # let cq = device.completion_queue(512)?;
/// # let (mut qp, mut server_qp) = (pd.queue_pair(&cq).build()?, pd.queue_pair(&cq).build()?);
/// let listener = Listener::bind(&device, "localhost:0")?;
/// let addr = listener.local_addr();
/// let server = thread::spawn(move || -> Result<_> {
///     Ok((listener.next(timeout)?.accept(&mut server_qp, b"welcome", timeout)?, server_qp))
/// });
///
/// let connection = Connection::connect(&mut qp, addr, b"hello", timeout)?;
/// assert!(connection.private_data().starts_with(b"welcome"));
/// assert!(connection.end().is_none());
///
/// let (at_server, _server_qp) = server.join().unwrap()?;
/// connection.disconnect();
/// assert!(matches!(connection.end(), Some(ConnectionEnd::Disconnected)));
/// assert!(at_server.wait_closed(timeout));
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone)]
pub struct Connection(pub(super) Arc<Shared>);

pub(super) struct Shared {
    addresses: (SocketAddr, SocketAddr),
    private_data: Vec<u8>,
    closed: EventFd,
    /// On iWARP a queue pair fails when its peer leaves, so the queue pair's state explains nothing.
    fails_with_peer: bool,
    state: Mutex<State>,
}

enum State {
    Open(Box<backend::Connection>, Arc<backend::QueuePair>),
    Ended(ConnectionEnd),
}

fn has_failed(qp: &backend::QueuePair) -> bool {
    dispatch!(qp, qp => qp.query()).is_ok_and(|now| now.state == Some(QpState::Error))
}

impl Connection {
    /// Connects `qp`, an RC queue pair that is not yet connected, to the [`Listener`] at `addr`.
    /// `private_data` is up to 56 bytes for the listening program.
    ///
    /// Post receives first if the peer sends at once. `localhost` works on every device. After a
    /// failure, reset the queue pair before trying again.
    ///
    /// [`Listener`]: crate::Listener
    pub fn connect(
        qp: &mut impl Connectable,
        addr: impl ToSocketAddrs,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<Self> {
        let (qp, start) = (qp.raw().0, Instant::now());
        let mut connector = Connector::new(qp, addr.to_socket_addrs(), private_data)?;
        loop {
            match connector.attempt(qp)?.finish(start, timeout) {
                Err(error) => connector.record_failure(error)?,
                connected => return connected,
            }
        }
    }

    pub(super) fn establish(
        qp: &mut raw::QueuePair,
        cm: backend::Connection,
        private_data: Vec<u8>,
    ) -> Result<Self> {
        let closed = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(|error| Error::system(CONNECT, "eventfd", error))?;
        let addresses = dispatch!(&cm, cm => cm.addresses());
        let (state, fails_with_peer) =
            (Mutex::new(State::Open(Box::new(cm), qp.backend.clone())), qp.device().is_iwarp());
        let this =
            Self(Arc::new(Shared { addresses, private_data, closed, fails_with_peer, state }));
        let cm_thread = qp.device().cm_thread()?;
        this.with_descriptor(|fd| cm_thread.watch(fd, qp.number(), &this)).transpose()?;
        qp.connection = Some(this.clone());
        Ok(this)
    }

    /// Calls `work` on the connection manager's descriptor, unless the connection is over.
    pub(super) fn with_descriptor<T>(&self, work: impl FnOnce(BorrowedFd<'_>) -> T) -> Option<T> {
        let State::Open(cm, _) = &*self.0.state.lock().unwrap() else { return None };
        Some(work(dispatch!(&**cm, cm => cm.as_fd())))
    }

    /// Reads the connection manager's events, and disconnects if the peer has left.
    pub(super) fn handle_events(&self) {
        let mut state = self.0.state.lock().unwrap();
        let State::Open(cm, qp) = &mut *state else { return };
        let end = loop {
            match dispatch!(&mut **cm, cm => cm.news()) {
                Ok(None) => return,
                Ok(Some(News::Disconnected)) if !self.0.fails_with_peer && has_failed(qp) => {
                    break ConnectionEnd::unexplained();
                }
                Ok(Some(News::Disconnected)) => break ConnectionEnd::PeerLeft,
                Ok(Some(_)) => {}
                Err(error) => break ConnectionEnd::Failed(error),
            }
        };
        self.tear_down(&mut state, end);
    }

    /// Ends the connection if its queue pair is in the error state. `cause` is what has reported a
    /// failure of a queue pair with this number, which an earlier queue pair may have had too.
    pub(super) fn end_if_failed(&self, cause: Option<ConnectionEnd>) {
        if cause.is_none() && self.0.fails_with_peer {
            self.handle_events();
        }
        let mut state = self.0.state.lock().unwrap();
        match (&mut *state, cause) {
            (State::Open(_, qp), cause) if has_failed(qp) => {
                self.tear_down(&mut state, cause.unwrap_or_else(ConnectionEnd::unexplained));
            }
            (State::Ended(end), Some(cause)) if end.yields_to_a_cause() => *end = cause,
            _ => {}
        }
    }

    /// Ends the connection for this reason, unless it has ended.
    pub(crate) fn end_with(&self, end: ConnectionEnd) {
        let mut state = self.0.state.lock().unwrap();
        if let State::Open(..) = *state {
            self.tear_down(&mut state, end);
        }
    }

    /// The lock is held throughout, so a thread that finds the connection closed also finds that the
    /// connection no longer holds the queue pair.
    fn tear_down(&self, state: &mut State, end: ConnectionEnd) {
        if let State::Open(cm, qp) = std::mem::replace(state, State::Ended(end)) {
            // The order differs. The soft NIC enters ERR first, which acknowledges what has
            // arrived, and then disconnects. An adapter disconnects first, because iWARP must close
            // its socket.
            let cm = Some(cm).filter(|cm| !matches!(**cm, Backend::Hardware(_)));
            _ = dispatch!(&*qp, qp => qp.modify(&QpAttributes::to(QpState::Error)));
            drop(cm);
            _ = self.0.closed.write(1);
        }
    }

    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.addresses.0
    }

    /// The other end's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.addresses.1
    }

    /// What the peer sent with its request or its acceptance, padded with zeros to 56 or 196 bytes.
    pub fn private_data(&self) -> &[u8] {
        &self.0.private_data
    }

    /// Whether the connection has ended.
    pub fn is_closed(&self) -> bool {
        matches!(*self.0.state.lock().unwrap(), State::Ended(_))
    }

    /// Why the connection has ended, if it has.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/listening.rs.in")]
    /// let connection = listener.next(timeout)?.accept(&mut qp, &[], timeout)?;
    /// # let client_qp = client.join().unwrap()?;
    /// drop(client_qp);
    ///
    /// assert!(connection.wait_closed(timeout));
    /// assert!(matches!(connection.end(), Some(ConnectionEnd::PeerLeft)));
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    pub fn end(&self) -> Option<ConnectionEnd> {
        let State::Ended(end) = &*self.0.state.lock().unwrap() else { return None };
        Some(end.clone())
    }

    /// Waits up to `timeout` for the connection to end, and returns whether the connection has
    /// ended.
    pub fn wait_closed(&self, timeout: Duration) -> bool {
        let look = || Ok::<_, ()>(self.is_closed().then_some(()));
        await_readable(self.as_fd(), timeout, look) == Ok(Some(()))
    }

    /// Ends the connection, and tells the peer. Requests that have not completed are flushed, so
    /// wait for the last request's completion first.
    pub fn disconnect(&self) {
        self.end_with(ConnectionEnd::Disconnected);
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.closed.as_fd()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({} to {})", self.local_addr(), self.peer_addr())
    }
}
