//! A server whose clients share one receive queue.

mod builder;
mod client;

pub use builder::ServerBuilder;
pub use client::Client;

use crate::connection::Handshake;
use crate::poller::{Poller, Ready};
use crate::{
    Buffer, BufferPool, Completion, CompletionChannel, CompletionQueue, ConnectionEnd,
    ConnectionRequest, Listener, ProtectionDomain, SharedReceiveQueue,
};
use ferroce_driver::{
    Error, ErrorKind, Notify, QpNumber, Result, Status, await_readable, check_limit,
};
use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

const CREATE: &str = "create the server";

/// The poller's tokens. Any other token is the QP number of a client.
const LISTENER: u64 = 1 << 32;
const CHANNEL: u64 = 2 << 32;

/// While completions keep coming, the server looks at its descriptors once in this many batches.
const BATCHES_PER_LOOK: u32 = 16;

/// Accepts clients, and receives their messages through one shared receive queue (SRQ).
///
/// The server owns the listener, the queue pairs and the receive buffers. Each message arrives in a
/// [`Buffer`], which goes back to the SRQ when it is dropped or has been sent. While the program holds
/// all buffers, clients wait. The server works only within [`poll`](Self::poll), [`next`](Self::next)
/// and `next_async`, and its descriptor is readable when `poll` has work.
///
/// ```
/// # use ferroce::{Connection, Device, Request, Server, ServerEvent};
/// # use std::time::Duration;
/// # fn main() -> ferroce::Result<()> {
/// # let device = Device::builder().device("soft0").open()?;
/// # let (pd, timeout) = (device.protection_domain()?, Duration::from_secs(10));
/// let mut server = Server::builder(&pd).bind("localhost:0")?;
/// # let addr = server.local_addr();
/// # let client = std::thread::spawn(move || -> ferroce::Result<()> {
/// #     let mut cq = device.completion_queue(256)?;
/// #     let mut qp = pd.queue_pair(&cq).build()?;
/// #     qp.receive(0, pd.buffer(64)?)?;
/// #     Connection::connect(&mut qp, addr, &[], timeout)?;
/// #     qp.post(Request::send("ping"))?;
/// #     (0..2).try_for_each(|_| cq.next(timeout)?.check())
/// # });
/// loop {
///     match server.next(timeout)? {
///         // These calls fail only for one client, which may have left.
///         ServerEvent::Request(request) => _ = server.accept(request, &[]),
///         ServerEvent::Message(client, echo) => _ = client.send(echo),
///         ServerEvent::Closed(client, why) => break println!("{}: {why}", client.addr()),
///         _ => {}
///     }
/// }
/// # client.join().unwrap()
/// # }
/// ```
pub struct Server {
    /// Each client from its acceptance until its `Closed` event is queued.
    clients: HashMap<QpNumber, Client>,
    handshakes: HashMap<QpNumber, (Handshake, Instant)>,
    events: VecDeque<ServerEvent>,
    listener: Option<Listener>,
    addr: SocketAddr,
    srq: SharedReceiveQueue,
    pool: BufferPool,
    cq: CompletionQueue,
    channel: CompletionChannel,
    is_armed: bool,
    batches: u32,
    /// When the server last looked for stuck clients.
    last_check: Instant,
    poller: Arc<Poller>,
    waker: Waker,
    settings: ServerBuilder,
    #[cfg(feature = "tokio")]
    pub(crate) readiness: Option<Arc<crate::asynchronous::Readiness>>,
}

/// What has happened at a [`Server`].
#[derive(Debug)]
#[non_exhaustive]
pub enum ServerEvent {
    /// A peer asks to connect. Pass the request to [`Server::accept`], or reject it.
    Request(ConnectionRequest),
    /// A client has sent a message. The buffer has the message's length.
    Message(Client, Buffer),
    /// A [request](Client::post) of the server has completed, or a client has sent or written with an
    /// immediate value, which the completion holds.
    Completion(Client, Completion),
    /// The connection has ended, or its handshake has failed. This is each client's last event.
    Closed(Client, ConnectionEnd),
}

impl Server {
    /// Starts making a server whose memory and queue pairs belong to `pd`.
    pub fn builder(pd: &ProtectionDomain) -> ServerBuilder {
        ServerBuilder::new(pd)
    }

    fn new(settings: ServerBuilder, addr: impl ToSocketAddrs) -> Result<Self> {
        let ServerBuilder { ref pd, buffers, message_bytes, max_clients, send_depth, .. } =
            settings;
        if [buffers, max_clients, send_depth].contains(&0) {
            let cause = "buffers, max_clients and send_depth must be at least 1";
            return Err(Error::new(ErrorKind::InvalidInput, CREATE, cause));
        }
        let entries = u64::from(max_clients) * u64::from(send_depth) + u64::from(buffers);
        let most = pd.device().info().limits.cq_entries.into();
        check_limit(CREATE, "max_clients × send_depth + buffers", entries, most)?;
        let (poller, channel) = (Poller::new(CREATE)?, pd.device().completion_channel()?);
        let listener = Listener::bind(pd.device(), addr)?;
        poller.add(&listener, LISTENER).and_then(|()| poller.add(&channel, CHANNEL))?;
        let mut this = Self {
            clients: HashMap::new(),
            handshakes: HashMap::new(),
            events: VecDeque::new(),
            addr: listener.local_addr(),
            listener: Some(listener),
            srq: pd.shared_receive_queue(buffers, 1)?,
            pool: pd.buffer_pool(buffers as usize, message_bytes)?,
            cq: channel.completion_queue(entries as u32)?,
            channel,
            is_armed: false,
            batches: 0,
            last_check: Instant::now(),
            waker: poller.waker(),
            poller: Arc::new(poller),
            settings,
            #[cfg(feature = "tokio")]
            readiness: None,
        };
        this.post_receives(None)?;
        Ok(this)
    }

    /// The listening address.
    pub fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    /// The clients that have been accepted and are not closed.
    pub fn clients(&self) -> impl ExactSizeIterator<Item = &Client> {
        self.clients.values()
    }

    /// How many buffers hold a message or a reply that the program is not done with.
    pub fn buffers_in_use(&self) -> usize {
        (self.srq.room() as usize).saturating_sub(self.pool.available())
    }

    /// Frees the port. The present clients stay.
    pub fn stop_listening(&mut self) {
        self.listener.take().inspect(|listener| self.poller.remove(listener));
    }

    /// Accepts a request, without waiting for the peer. `private_data` is up to 196 bytes for the
    /// peer. The client can be used at once.
    ///
    /// # Errors
    /// [`LimitExceeded`](ErrorKind::LimitExceeded) at [`max_clients`](ServerBuilder::max_clients). After
    /// any error the request is rejected, and the server goes on working.
    pub fn accept(&mut self, request: ConnectionRequest, private_data: &[u8]) -> Result<Client> {
        let ServerBuilder { ref pd, max_clients, send_depth, queue_pair, .. } = self.settings;
        let (count, most) = (self.clients.len() + 1, max_clients as usize);
        check_limit("accept the connection", "the number of clients (max_clients)", count, most)?;
        let builder = queue_pair(pd.queue_pair(&self.cq)).receive_cq(&self.cq);
        let mut qp = builder.shared_receive_queue(&self.srq).send_depth(send_depth).build()?;
        let (addr, number) = (request.peer_addr(), qp.number());
        let handshake = request.start(&mut qp.raw, private_data)?;
        self.poller.add_edge_triggered(&handshake, number.0.into())?;
        self.handshakes.insert(number, (handshake, Instant::now()));
        self.poller.set_timer(Duration::ZERO);
        Ok(self.clients.entry(number).insert_entry(Client::new(qp, addr)).get().clone())
    }

    /// Waits for an event.
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut) if nothing happens within `timeout`.
    pub fn next(&mut self, timeout: Duration) -> Result<ServerEvent> {
        let poller = self.poller.clone();
        await_readable(poller.as_fd(), timeout, || self.poll())?.ok_or_else(|| {
            let cause = format_args!("nothing happened at {} within {timeout:?}", self.addr);
            Error::new(ErrorKind::TimedOut, "get an event of the server", cause)
        })
    }

    /// The next event, if there is one. An error is the server's own, such as a failed device: the
    /// failure of a client is a [`Closed`](ServerEvent::Closed) event.
    pub fn poll(&mut self) -> Result<Option<ServerEvent>> {
        while self.events.is_empty() {
            self.post_receives(None)?;
            let has_completions = self.take_completions()?;
            self.batches = self.batches.wrapping_add(1);
            if has_completions && !self.batches.is_multiple_of(BATCHES_PER_LOOK) {
                continue;
            }
            if self.look_at_descriptors()? || has_completions {
                continue;
            }
            // A completion or a buffer that came before this point wakes nobody, so look once more.
            if !self.is_armed {
                self.cq.arm(Notify::Any)?;
                self.is_armed = true;
            } else if let Poll::Ready(buffer) =
                self.pool.poll_take(&Context::from_waker(&self.waker))
            {
                self.post_receives(Some(buffer))?;
            } else {
                break;
            }
        }
        Ok(self.events.pop_front())
    }

    fn post_receives(&mut self, first: Option<Buffer>) -> Result<()> {
        let buffers = first.into_iter().chain(std::iter::from_fn(|| self.pool.try_take()));
        Ok(self.srq.receive_all(buffers.map(|buffer| (0, buffer)))?)
    }

    /// Takes one batch, and says whether the batch had a completion.
    fn take_completions(&mut self) -> Result<bool> {
        if !self.cq.is_ready()? {
            return Ok(false);
        }
        for done in self.cq.poll()? {
            let Some(client) = self.clients.get(&done.queue_pair()) else { continue };
            if !done.operation().is_receive() {
                client.state().on_completion();
                if done.tag() != client::SEND_TAG {
                    self.events.push_back(ServerEvent::Completion(client.clone(), done));
                }
            } else if done.immediate().is_some() {
                self.events.push_back(ServerEvent::Completion(client.clone(), done));
            } else if done.status() == Status::SUCCESS {
                let length = done.bytes();
                let mut message = done.into_buffer().expect("the SRQ holds only buffers");
                message.set_len(length);
                self.events.push_back(ServerEvent::Message(client.clone(), message));
            }
        }
        Ok(true)
    }

    /// Says whether any descriptor was ready.
    fn look_at_descriptors(&mut self) -> Result<bool> {
        let (mut has_any, mut result) = (false, Ok(()));
        // A descriptor may be reported only once, so an error does not end the loop.
        for ready in self.poller.ready(false) {
            has_any = true;
            result = result.and(match ready {
                Ready::Descriptor(LISTENER) => self.take_request(),
                Ready::Descriptor(CHANNEL) => {
                    self.is_armed = false;
                    self.channel.next(Duration::ZERO).map(drop)
                }
                Ready::Descriptor(number) => self.follow(QpNumber(number as u32)),
                Ready::Timer => self.on_timer(),
                Ready::Waker => Ok(()),
            });
        }
        result.map(|()| has_any)
    }

    fn take_request(&mut self) -> Result<()> {
        let Some(request) = self.listener.as_ref().map_or(Ok(None), Listener::poll)? else {
            return Ok(());
        };
        // `poll` has handed out every earlier request, and takes one request at a time.
        match self.clients.len() < self.settings.max_clients as usize {
            true => self.events.push_back(ServerEvent::Request(request)),
            // The peer may have given up already.
            false => _ = request.reject(b"busy"),
        }
        Ok(())
    }

    /// Advances all handshakes, looks for stuck clients, and sets the timer while there is a client.
    fn on_timer(&mut self) -> Result<()> {
        let (numbers, timeout) =
            (Vec::from_iter(self.handshakes.keys().copied()), self.settings.client_timeout);
        let result = numbers.into_iter().try_for_each(|number| self.follow(number));
        let interval = (timeout / 4).max(Duration::from_millis(1));
        if self.last_check.elapsed() >= interval {
            self.last_check = Instant::now();
            self.clients.values().for_each(|client| client.end_if_stuck(timeout));
        }
        let pauses = self.handshakes.values().filter_map(|(handshake, _)| handshake.pause());
        if !self.clients.is_empty() {
            self.poller.set_timer(
                pauses.fold(interval.saturating_sub(self.last_check.elapsed()), Duration::min),
            );
        }
        result
    }

    /// Advances a client's handshake, and closes the client if its connection has ended.
    fn follow(&mut self, number: QpNumber) -> Result<()> {
        let Some(client) = self.clients.get(&number).cloned() else { return Ok(()) };
        let failure = self.advance_handshake(&client).err().map(ConnectionEnd::Failed);
        let end = || client.state().connection.as_ref()?.end();
        let Some(first_reason) = failure.or_else(end) else { return Ok(()) };
        self.handshakes.remove(&number);
        // The client's last messages go before the event. None may stay in the CQ, where a later client
        // with the same QP number would get it.
        while self.take_completions()? {}
        client.close();
        while self.take_completions()? {}
        self.clients.remove(&number);
        // A failed completion among those may have explained the end.
        let reason = end().unwrap_or(first_reason);
        self.events.push_back(ServerEvent::Closed(client, reason));
        Ok(())
    }

    fn advance_handshake(&mut self, client: &Client) -> Result<()> {
        let (number, timeout, mut state) =
            (client.queue_pair(), self.settings.client_timeout, client.state());
        let Some(((handshake, since), qp)) =
            self.handshakes.get_mut(&number).zip(state.qp.as_mut())
        else {
            return Ok(());
        };
        match handshake.advance(&mut qp.raw)? {
            None if since.elapsed() >= timeout => Err(handshake.timed_out(timeout)),
            None => Ok(()),
            Some(connection) => {
                self.handshakes.remove(&number);
                self.poller.add_edge_triggered(&connection, number.0.into())?;
                state.establish(connection);
                Ok(())
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.handshakes.clear();
        self.clients.values().for_each(Client::close);
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Server({}, {} clients)", self.addr, self.clients.len())
    }
}
