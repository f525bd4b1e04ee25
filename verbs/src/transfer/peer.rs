//! The program's handle on a connection to another engine.

use super::jobs::Work;
use super::worker::{Command, Input};
use super::{Block, BlockSink, BlockSource, Engine, Regions, TransferBuilder, block};
use crate::watched::Watched;
use crate::{Access, Error, ErrorKind, Result};
use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

/// How many notifications may wait for the program. Then the peer's further notifications wait there.
pub(super) const BACKLOG: usize = 1024;

const RECEIVE: &str = "get a notification";

/// A connection to another [`Engine`]. Either side can start transfers. Clones share the connection, so
/// that many threads or tasks can have transfers in flight. Transfers in flight have no order among
/// each other.
///
/// The connection is closed when its last handle and its last [`Transfer`](super::Transfer) are dropped.
///
/// ```
#[doc = include_str!("../doc_setup/engines.rs.in")]
/// let regions = peer.regions();
/// let blocks = [Block::new(0..5, regions.index_of("store")?, 4096)];
///
/// // Store a block at the peer, and fetch the block again.
/// let stored = engine.pd().register(*b"hello")?;
/// peer.write(stored, &regions, blocks.clone()).timeout(timeout).wait()?;
/// let fetched = peer.read(engine.pd().buffer(5)?, &regions, blocks).timeout(timeout).wait()?;
/// assert_eq!(&fetched[..], b"hello");
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone)]
pub struct Peer(Arc<Handle>);

struct Handle {
    engine: Engine,
    shared: Arc<Shared>,
}

/// What the engine's thread and the program both see of a connection.
pub(super) struct Shared {
    pub(super) id: u64,
    pub(super) addr: SocketAddr,
    /// The peer's engine.
    pub(super) engine: u64,
    pub(super) state: Watched<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) regions: Option<Regions>,
    pub(super) notifications: VecDeque<Vec<u8>>,
    pub(super) rails: Vec<RailStatus>,
    /// `Ok` if either side has closed the connection.
    pub(super) end: Option<Result<()>>,
}

/// The state of one rail of a connection: a queue pair between a local device and one of the peer's.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RailStatus {
    /// The local device's name. The name is empty until the rail has first been connected.
    pub device: String,
    /// Whether the rail is connected.
    pub is_up: bool,
    /// The bytes that this side's transfers have moved over the rail.
    pub bytes: u64,
    /// How often the rail has failed.
    pub failures: u64,
    /// Why the rail has last failed, or could not be connected.
    pub last_error: Option<Error>,
}

impl Peer {
    pub(super) fn new(engine: &Engine, shared: Arc<Shared>) -> Self {
        Self(Arc::new(Handle { engine: engine.clone(), shared }))
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.0.engine
    }

    pub(super) fn command(&self, command: Command) {
        self.0.command(command);
    }

    /// The peer's address on the rail that started the connection.
    pub fn addr(&self) -> SocketAddr {
        self.0.shared.addr
    }

    /// The newest regions that the peer has sent. A listener sends its regions before
    /// [`connect`](Engine::connect) returns.
    pub fn regions(&self) -> Regions {
        self.0.shared.state.look(|state| state.regions.clone()).unwrap_or_default()
    }

    /// Sends `regions` to the peer. The regions arrive before the notification of any later transfer.
    pub fn send_regions(&self, regions: &Regions) {
        self.command(Command::SendRegions(regions.clone()));
    }

    /// The state of each rail.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/engines.rs.in")]
    /// let regions = peer.regions();
    /// let block = Block::new(0..4096, regions.index_of("store")?, 0);
    /// peer.write(engine.pd().buffer(4096)?, &regions, [block]).timeout(timeout).wait()?;
    ///
    /// let rail = &peer.rails()[0];
    /// assert_eq!((rail.device.as_str(), rail.is_up, rail.bytes), ("soft0", true, 4096));
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    pub fn rails(&self) -> Vec<RailStatus> {
        self.0.shared.state.look(|state| state.rails.clone())
    }

    /// Prepares to write `blocks` of `from` to the peer's `regions`. When the transfer succeeds, the
    /// blocks are in the peer's memory.
    ///
    /// After a write has failed or was dropped, its blocks may still land at the peer, but never after
    /// the blocks of a later transfer on this connection.
    pub fn write<M: BlockSource>(
        &self,
        from: M,
        regions: &Regions,
        blocks: impl IntoIterator<Item = Block>,
    ) -> TransferBuilder<M> {
        self.prepare("write the blocks", Access::REMOTE_WRITE, from, regions, blocks)
    }

    /// Prepares to read `blocks` of the peer's `regions` into `into`.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/engines.rs.in")]
    /// store.write(0, b"world");
    /// store.write(8192, b"hello");
    ///
    /// // Gather two scattered blocks into one buffer.
    /// let regions = peer.regions();
    /// let region = regions.index_of("store")?;
    /// let blocks = [Block::new(0..5, region, 8192), Block::new(5..10, region, 0)];
    /// let buffer = peer.read(engine.pd().buffer(10)?, &regions, blocks).timeout(timeout).wait()?;
    /// assert_eq!(&buffer[..], b"helloworld");
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    pub fn read<M: BlockSink>(
        &self,
        into: M,
        regions: &Regions,
        blocks: impl IntoIterator<Item = Block>,
    ) -> TransferBuilder<M> {
        self.prepare("read the blocks", Access::REMOTE_READ, into, regions, blocks)
    }

    /// Prepares a transfer that has only a [notification](TransferBuilder::notify).
    pub fn notify(&self, notification: impl Into<Vec<u8>>) -> TransferBuilder<()> {
        TransferBuilder::new(self, (), "notify the peer", Ok(Work::default())).notify(notification)
    }

    fn prepare<M: BlockSource>(
        &self,
        operation: &'static str,
        right: Access,
        memory: M,
        regions: &Regions,
        blocks: impl IntoIterator<Item = Block>,
    ) -> TransferBuilder<M> {
        // SAFETY: the transfer holds the memory until the view and its parts have been dropped.
        let view = unsafe { memory.view() };
        let work = block::pieces(blocks, view.len(), regions, right).and_then(|pieces| {
            if !pieces.is_empty() && regions.engine != self.0.shared.engine {
                let cause = format_args!("the regions are not those of {}", self.addr());
                return Err(Error::new(ErrorKind::InvalidInput, operation, cause)
                    .with_remedy("if the peer has restarted, get its regions again"));
            }
            let (views, is_write) =
                (self.engine().on_each_device(&view)?, right == Access::REMOTE_WRITE);
            Ok(Work { is_write, views, regions: regions.clone(), pieces })
        });
        TransferBuilder::new(self, memory, operation, work)
    }

    /// Takes the oldest notification, waiting up to `timeout` for one. Gives `None` once the connection
    /// has been closed and every notification has been taken.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/engines.rs.in")]
    /// // The server's end of the connection.
    /// let client = listener.accept(timeout)?;
    ///
    /// peer.notify("done").timeout(timeout).wait()?;
    /// peer.close();
    ///
    /// assert_eq!(client.next_notification(timeout)?, Some(b"done".to_vec()));
    /// assert_eq!(client.next_notification(timeout)?, None);
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut) if no notification comes, and
    /// [`ConnectionAborted`](ErrorKind::ConnectionAborted) once the connection has been lost.
    pub fn next_notification(&self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.0.shared.state.wait(timeout, |state| self.take_notification(state)).unwrap_or_else(
            || {
                let cause = format_args!("none came from {} within {timeout:?}", self.addr());
                Err(Error::new(ErrorKind::TimedOut, RECEIVE, cause))
            },
        )
    }

    /// As [`next_notification`](Self::next_notification). The future is cancel safe.
    pub async fn next_notification_async(&self) -> Result<Option<Vec<u8>>> {
        self.0.shared.state.wait_async(|state| self.take_notification(state)).await
    }

    fn take_notification(&self, state: &mut State) -> Option<Result<Option<Vec<u8>>>> {
        // The peer may be waiting for room.
        if state.notifications.len() > BACKLOG / 2 {
            self.command(Command::SendHeader);
        }
        match state.notifications.pop_front() {
            Some(notification) => Some(Ok(Some(notification))),
            None => Some(state.end.clone()?.map(|()| None).map_err(|error| error.during(RECEIVE))),
        }
    }

    /// Closes the connection for all handles. The transfers in flight fail.
    pub fn close(&self) {
        self.command(Command::Close);
    }
}

impl Handle {
    fn command(&self, command: Command) {
        self.engine.inbox().send(Input::Command(self.shared.clone(), command));
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.command(Command::Close);
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({})", self.addr())
    }
}
