//! A server's end of the connection to one client.

use crate::{Connection, ConnectionEnd, Memory, QueuePair, Refused, Request};
use ferroce_driver::{Error, ErrorKind, QpNumber, Result, SendFlags};
use std::collections::VecDeque;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// The tag of the requests whose completions the server keeps to itself.
pub(super) const SEND_TAG: u64 = u64::MAX;

/// A client of a [`Server`](crate::Server). Clones can be used on any thread or task. Two `Client`s
/// are equal if they stand for the same connection.
///
/// This server reads the memory that a client names in its private data, and then answers:
///
/// ```
#[doc = include_str!("../doc_setup/device.rs.in")]
/// let mut server = Server::builder(&pd).bind("localhost:0")?;
/// # let (addr, mut cq) = (server.local_addr(), device.completion_queue(256)?);
/// # let mut qp = pd.queue_pair(&cq).build()?;
/// # qp.receive(0, pd.buffer(64)?)?;
/// # let memory = pd.expose(Access::REMOTE_READ).register(*b"an upload")?;
/// # let uploader = thread::spawn(move || -> Result<()> {
/// #     Connection::connect(&mut qp, addr, &memory.remote().to_bytes(), timeout)?;
/// #     assert_eq!(cq.next(timeout)?.data(), b"stored");
/// #     Ok(())
/// # });
/// loop {
///     match server.next(timeout)? {
///         ServerEvent::Request(request) => {
///             let upload = RemoteSlice::from_bytes(*request.private_data().first_chunk().unwrap());
///             let client = server.accept(request, &[])?;
///             // The client chose the length, so the server sets a limit.
///             client.post(Request::read(pd.buffer(upload.len().min(4096))?, upload))?;
///         }
///         ServerEvent::Completion(client, read) => {
///             assert_eq!(read.data(), b"an upload");
///             client.send(pd.register(*b"stored")?)?;
///         }
///         ServerEvent::Closed(..) => break,
///         _ => {}
///     }
/// }
/// # uploader.join().unwrap()?;
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    number: QpNumber,
    addr: SocketAddr,
    state: Mutex<State>,
}

pub(super) struct State {
    /// `None` once the server has closed the client.
    pub(super) qp: Option<QueuePair>,
    /// `None` during the handshake.
    pub(super) connection: Option<Connection>,
    /// Whether the program has disconnected during the handshake.
    is_unwanted: bool,
    /// The requests that wait for the end of the handshake, or for room in the send queue.
    waiting: VecDeque<Request<Memory>>,
    /// Since when the server has seen requests pending, and none completing.
    stuck_since: Option<Instant>,
}

impl State {
    pub(super) fn establish(&mut self, connection: Connection) {
        if self.is_unwanted {
            connection.disconnect();
        }
        self.connection = Some(connection);
        self.post_waiting();
    }

    pub(super) fn on_completion(&mut self) {
        self.stuck_since = None;
        self.post_waiting();
    }

    /// No caller can be given the error of a request that has waited, so a refusal ends the connection.
    fn post_waiting(&mut self) {
        let Self { qp: Some(qp), connection: Some(connection), waiting, .. } = self else { return };
        let count = waiting.len().min(qp.send_room() as usize);
        let mut batch = qp.batch();
        let pushed = waiting.drain(..count).try_for_each(|request| batch.push(request));
        if let Err(refused) = pushed.and(batch.post()) {
            connection.end_with(ConnectionEnd::Failed(refused.into()));
        }
    }
}

impl Client {
    pub(super) fn new(qp: QueuePair, addr: SocketAddr) -> Self {
        let number = qp.number();
        let state = State {
            qp: Some(qp),
            connection: None,
            is_unwanted: false,
            waiting: VecDeque::new(),
            stuck_since: None,
        };
        Self(Arc::new(Shared { number, addr, state: Mutex::new(state) }))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap()
    }

    /// Destroys the queue pair, and drops the requests that have not completed.
    pub(super) fn close(&self) {
        let mut state = self.state();
        let taken = (state.qp.take(), std::mem::take(&mut state.waiting));
        drop(state);
        drop(taken);
    }

    /// Ends the connection if the calls of this method have seen requests pending for `timeout`, and none
    /// completing.
    pub(super) fn end_if_stuck(&self, timeout: Duration) {
        let (pending, mut state) = (self.pending(), self.state());
        state.stuck_since = (pending > 0).then(|| state.stuck_since.unwrap_or_else(Instant::now));
        if let Some((since, connection)) = state.stuck_since.zip(state.connection.as_ref())
            && since.elapsed() >= timeout
        {
            let cause =
                format_args!("the client has taken none of {pending} requests for {timeout:?}");
            let error = Error::new(ErrorKind::TimedOut, "", cause)
                .with_remedy("check that it posts receives");
            connection.end_with(ConnectionEnd::Failed(error));
        }
    }

    /// The client's address.
    pub fn addr(&self) -> SocketAddr {
        self.0.addr
    }

    /// The number of the server's queue pair for this client, as events and tools show it.
    pub fn queue_pair(&self) -> QpNumber {
        self.0.number
    }

    /// Sends `message`, and drops the memory when the send has completed. A send that fails
    /// [closes](crate::ServerEvent::Closed) the client.
    pub fn send(&self, message: impl Into<Memory>) -> Result<(), Refused> {
        self.post(Request::send(message.into()).tag(SEND_TAG))
    }

    /// Posts any request, such as a read of the client's memory. The request comes back as
    /// [`ServerEvent::Completion`](crate::ServerEvent::Completion), unless its tag is `u64::MAX` or
    /// the client is closed first.
    ///
    /// Requests and sends go out in order. They wait in the server during the handshake, and while
    /// the send queue is full.
    ///
    /// # Errors
    /// [`InvalidState`](ErrorKind::InvalidState) if the client has been closed.
    pub fn post(&self, request: Request<impl Into<Memory>>) -> Result<(), Refused> {
        let Request { memory, destination, mut fields } = request;
        // Each completion lets a waiting request go out.
        fields.flags.insert(SendFlags::SIGNALED);
        let request = Request { memory: memory.into(), destination, fields };
        let State { qp, connection, waiting, .. } = &mut *self.state();
        match qp {
            Some(qp) if connection.is_some() && waiting.is_empty() && qp.send_room() > 0 => {
                qp.post(request)
            }
            Some(_) => {
                waiting.push_back(request);
                Ok(())
            }
            None => {
                let cause = format_args!("the connection to {} has ended", self.0.addr);
                let error = Error::new(ErrorKind::InvalidState, "post the request", cause);
                Err(Refused::single(error, fields.tag, request.memory))
            }
        }
    }

    /// How many of the client's requests and sends wait or are in flight.
    pub fn pending(&self) -> usize {
        let State { qp, waiting, .. } = &*self.state();
        qp.as_ref()
            .map_or(0, |qp| (qp.capacity().send_depth - qp.send_room()) as usize + waiting.len())
    }

    /// Ends the connection. [Pending](Self::pending) requests and sends may not arrive.
    pub fn disconnect(&self) {
        let mut state = self.state();
        state.is_unwanted = true;
        state.connection.iter().for_each(Connection::disconnect);
    }
}

impl PartialEq for Client {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Client {}

impl Hash for Client {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Client({})", self.0.addr)
    }
}
