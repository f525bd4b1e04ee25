//! The `tokio` feature: completions, requests, connections and events to await.
//!
//! No future here owns memory. Posted memory is in the slots of its queue pair, so any future may
//! be dropped at any point.

use crate::connection::{Attempt, Connector};
use crate::transfer::{Engine, Peer};
use crate::{
    Completion, CompletionChannel, CompletionQueue, CompletionQueueBuilder, Completions,
    Connectable, Connection, ConnectionRequest, Device, Event, Listener, Notify, Server,
    ServerEvent,
};
use ferroce_driver::{Error, Result};
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{ToSocketAddrs, lookup_host};

/// A descriptor that is registered with tokio. The descriptor is a duplicate, so that many tasks
/// can wait on one object.
#[derive(Debug)]
pub(crate) struct Readiness(AsyncFd<OwnedFd>);

fn failed(error: io::Error) -> Error {
    Error::system("wait in tokio", "watching a descriptor", error)
}

impl Readiness {
    fn of(source: &impl AsFd) -> Result<Self> {
        let copy = source.as_fd().try_clone_to_owned().map_err(failed)?;
        // SAFETY: the `AsyncFd` owns the descriptor, which is never taken out or swapped.
        let watched = unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) };
        watched.map(Self).map_err(|error| failed(error.into()))
    }

    /// Waits for the descriptor to become readable. tokio is edge-triggered, so the caller must
    /// drain the source after each wait.
    async fn changed(&self) -> Result<()> {
        self.0.readable().await.map(|mut ready| ready.clear_ready()).map_err(failed)
    }

    /// Waits until `look` finds something. `look` must drain the source before it finds nothing.
    async fn until<T>(&self, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        loop {
            match look()? {
                Some(found) => return Ok(found),
                None => self.changed().await?,
            }
        }
    }
}

/// A completion queue to await, with the `tokio` feature. The type dereferences to a
/// [`CompletionQueue`], so queue pairs are built in the usual way.
///
/// The queue's futures are cancel safe: a future that is dropped has taken no completion.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> ferroce::Result<()> {
#[doc = include_str!("doc_setup/device.rs.in")]
/// let mut cq = AsyncCompletionQueue::new(&device, 256)?;
/// let mut qp = pd.queue_pair(&cq).build()?;
/// # let peer_cq = device.completion_queue(256)?;
/// # let mut peer = pd.queue_pair(&peer_cq).build()?;
/// # qp.connect(&peer.address())?;
/// # peer.connect(&qp.address())?;
/// qp.receive(0, pd.buffer(64)?)?;
/// peer.post(Request::send("hello"))?;
///
/// let done = cq.next().await?;
/// done.check()?;
/// assert_eq!(done.data(), b"hello");
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct AsyncCompletionQueue {
    queue: CompletionQueue,
    channel: CompletionChannel,
    readiness: Readiness,
}

impl AsyncCompletionQueue {
    /// Creates a completion queue. The send and receive depths of the queue pairs that use the
    /// completion queue may add up to `entries`.
    ///
    /// # Panics
    /// Outside a runtime that has I/O enabled.
    pub fn new(device: &Device, entries: u32) -> Result<Self> {
        device.completion_queue_builder(entries).build_async()
    }

    /// As [`CompletionQueue::poll`].
    #[inline]
    pub fn poll(&mut self) -> Result<Completions<'_>> {
        self.queue.poll()
    }

    /// As [`CompletionQueue::resize`].
    pub fn resize(&mut self, entries: u32) -> Result<()> {
        self.queue.resize(entries)
    }

    /// Waits for a batch of at least one completion.
    pub async fn wait(&mut self) -> Result<Completions<'_>> {
        // A queue that is never empty must not starve the thread's other tasks.
        tokio::task::coop::consume_budget().await;
        while !self.queue.is_ready()? {
            while self.channel.next(Duration::ZERO)?.is_some() {}
            self.queue.arm(Notify::Any)?;
            // A completion that was added before arming gives no notification, so check again.
            if !self.queue.is_ready()? {
                self.readiness.changed().await?;
            }
        }
        self.queue.poll()
    }

    /// Waits for one completion, which may report a failure.
    pub async fn next(&mut self) -> Result<Completion> {
        loop {
            if let Some(completion) = self.wait().await?.next() {
                return Ok(completion);
            }
        }
    }
}

/// With the `tokio` feature.
impl CompletionQueueBuilder<'_> {
    /// Creates a queue to await. The queue has a channel of its own, in place of any that was set.
    ///
    /// # Panics
    /// Outside a runtime that has I/O enabled.
    pub fn build_async(self) -> Result<AsyncCompletionQueue> {
        let channel = self.device.completion_channel()?;
        let (queue, readiness) = (self.channel(&channel).build()?, Readiness::of(&channel)?);
        Ok(AsyncCompletionQueue { queue, channel, readiness })
    }
}

impl Deref for AsyncCompletionQueue {
    type Target = CompletionQueue;

    fn deref(&self) -> &CompletionQueue {
        &self.queue
    }
}

async fn finish(mut attempt: Attempt<'_>) -> Result<Connection> {
    let Attempt { handshake, qp } = &mut attempt;
    let readiness = Readiness::of(handshake)?;
    loop {
        match (handshake.advance(qp)?, handshake.pause()) {
            (Some(connection), _) => return Ok(connection),
            (_, Some(pause)) => tokio::time::sleep(pause).await,
            (_, None) => readiness.changed().await?,
        }
    }
}

/// With the `tokio` feature.
impl Listener {
    /// Waits for a request. The future is cancel safe.
    pub async fn next_async(&self) -> Result<ConnectionRequest> {
        Readiness::of(self)?.until(|| self.poll()).await
    }
}

/// With the `tokio` feature.
impl Device {
    /// Waits for an asynchronous event. The future is cancel safe.
    pub async fn next_event_async(&self) -> Result<Event> {
        Readiness::of(self)?.until(|| self.next_event(Duration::ZERO)).await
    }
}

/// With the `tokio` feature.
impl Server {
    /// Waits for an event. The future is cancel safe. Every call must be in the same runtime.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> ferroce::Result<()> {
    #[doc = include_str!("doc_setup/device.rs.in")]
    /// let mut server = Server::builder(&pd).bind("localhost:0")?;
    /// # let (addr, mut cq) = (server.local_addr(), AsyncCompletionQueue::new(&device, 256)?);
    /// # let mut qp = pd.queue_pair(&cq).build()?;
    /// # let client = tokio::spawn(async move {
    /// #     Connection::connect_async(&mut qp, addr, &[]).await?;
    /// #     qp.post(Request::send("hello"))?;
    /// #     Ok::<_, Error>((qp, cq))
    /// # });
    /// let message = loop {
    ///     match server.next_async().await? {
    ///         ServerEvent::Request(request) => _ = server.accept(request, &[]),
    ///         ServerEvent::Message(_client, message) => break message,
    ///         _ => {}
    ///     }
    /// };
    /// assert_eq!(&message[..], b"hello");
    /// # client.await.unwrap()?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn next_async(&mut self) -> Result<ServerEvent> {
        // A server that is never idle must not starve the thread's other tasks.
        tokio::task::coop::consume_budget().await;
        let readiness = match &self.readiness {
            Some(known) => known.clone(),
            None => self.readiness.insert(Readiness::of(self)?.into()).clone(),
        };
        readiness.until(|| self.poll()).await
    }
}

/// With the `tokio` feature.
impl ConnectionRequest {
    /// As [`accept`](Self::accept). Dropping the future gives up, as a timeout does. The runtime
    /// must have I/O and time enabled.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> ferroce::Result<()> {
    #[doc = include_str!("doc_setup/listening.rs.in")]
    /// let request = listener.next_async().await?;
    /// let connection = request.accept_async(&mut qp, b"welcome").await?;
    /// # let client_qp = client.join().unwrap()?;
    ///
    /// drop(client_qp);
    /// connection.closed().await?;
    /// assert!(connection.is_closed());
    /// # Ok(())
    /// # }
    /// ```
    pub async fn accept_async(
        self,
        qp: &mut impl Connectable,
        private_data: &[u8],
    ) -> Result<Connection> {
        let qp = qp.raw().0;
        finish(Attempt { handshake: self.start(qp, private_data)?, qp }).await
    }
}

/// With the `tokio` feature.
impl Connection {
    /// As [`connect`](Self::connect). Dropping the future gives up, as a timeout does.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> ferroce::Result<()> {
    #[doc = include_str!("doc_setup/device.rs.in")]
    /// # let cq = device.completion_queue(512)?;
    /// # let (mut qp, mut server_qp) = (pd.queue_pair(&cq).build()?, pd.queue_pair(&cq).build()?);
    /// let listener = Listener::bind(&device, "localhost:0")?;
    /// let (connection, _at_server) = tokio::try_join!(
    ///     Connection::connect_async(&mut qp, listener.local_addr(), b"hello"),
    ///     async { listener.next_async().await?.accept_async(&mut server_qp, b"welcome").await },
    /// )?;
    /// assert!(connection.private_data().starts_with(b"welcome"));
    /// # Ok(())
    /// # }
    /// ```
    pub async fn connect_async(
        qp: &mut impl Connectable,
        addr: impl ToSocketAddrs,
        private_data: &[u8],
    ) -> Result<Self> {
        let qp = qp.raw().0;
        let addresses = lookup_host(addr).await;
        let mut connector = Connector::new(qp, addresses, private_data)?;
        loop {
            match finish(connector.attempt(qp)?).await {
                Err(error) => connector.record_failure(error)?,
                connected => return connected,
            }
        }
    }

    /// Waits for the connection to [end](Self::end). The future is cancel safe.
    pub async fn closed(&self) -> Result<()> {
        Readiness::of(self)?.until(|| Ok(self.is_closed().then_some(()))).await
    }
}

/// With the `tokio` feature.
impl Engine {
    /// As [`connect`](Self::connect). Dropping the future gives the connection up.
    pub async fn connect_async(&self, addr: impl ToSocketAddrs, timeout: Duration) -> Result<Peer> {
        let (engine, found) = (self.clone(), lookup_host(addr).await.map(Vec::from_iter));
        let connecting = tokio::task::spawn_blocking(move || engine.connect_to(found, timeout));
        connecting.await.map_err(|error| failed(error.into()))?
    }
}
