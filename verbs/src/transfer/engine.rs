//! The program's handle on a set of devices and the thread that drives them.

use super::memory::View;
use super::rail::{Local, Rail};
use super::session::{Role, Session};
use super::wire::{Join, RAILS, RailId};
use super::worker::{Context, Inbox, Input, Worker};
use super::{Exposed, Peer, PeerListener, Region, Regions};
use crate::connection::resolved;
use crate::{Device, Error, ErrorKind, ProtectionDomain, RemoteSlice, Result};
use ferroce_driver::check_limit;
use std::collections::HashSet;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, io, process};

pub(super) const START: &str = "start the transfer engine";
const CONNECT: &str = "connect";

/// Connects to other engines, and carries out transfers on a thread of its own. Clones share the
/// engine. When the last clone, [`Peer`] and [`PeerListener`] have been dropped, the thread tells the
/// peers and ends.
///
/// With two devices on each side, a connection has two rails:
///
/// ```
/// # use ferroce::transfer::{Block, Engine};
/// # use ferroce::{Access, Device};
/// # let timeout = std::time::Duration::from_secs(30);
/// let open = |name| Device::builder().devices(2).device(name).open();
/// let devices = [open("soft0")?, open("soft1")?];
///
/// let server = Engine::new(&devices)?;
/// let store = server.pd().expose(Access::REMOTE_WRITE).allocate(4 << 20)?;
/// let listener = server.listen("localhost:0", &server.describe(&[("store", &store)])?)?;
///
/// let engine = Engine::new(&devices)?;
/// let peer = engine.connect(listener.local_addr(), timeout)?;
/// let (regions, buffer) = (peer.regions(), engine.pd().register(vec![7u8; 4 << 20])?);
/// let block = Block::new(0..buffer.len(), regions.index_of("store")?, 0);
/// let buffer = peer.write(buffer, &regions, [block]).timeout(timeout).wait()?;
///
/// assert!(store.to_vec() == buffer[..]);
/// assert_eq!(peer.rails().len(), 2);
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone)]
pub struct Engine(Arc<Running>);

struct Running {
    context: Arc<Context>,
    thread: Option<JoinHandle<()>>,
    /// A forked child has the handle, and not the thread.
    process: u32,
}

/// Makes an [`Engine`].
#[derive(Clone, Debug)]
#[must_use]
pub struct EngineBuilder {
    pub(super) rail_timeout: Duration,
    pub(super) reconnect_timeout: Duration,
}

impl EngineBuilder {
    /// How long a rail may complete nothing, before its blocks move to the other rails. An idle rail is
    /// tested this often. The default is 2 s, and the range 10 ms to an hour. A rail whose packets get no
    /// answer fails sooner, after about 0.5 s.
    pub fn rail_timeout(mut self, timeout: Duration) -> Self {
        self.rail_timeout = timeout.clamp(Duration::from_millis(10), Duration::from_secs(3600));
        self
    }

    /// How long a connection may have no rail, before the connection is lost. The default is 10 s.
    pub fn reconnect_timeout(mut self, timeout: Duration) -> Self {
        self.reconnect_timeout = timeout;
        self
    }

    /// Starts an engine on 1 to 16 devices.
    ///
    /// A connection has as many rails as the side with more devices has devices. The rails pair the two
    /// sides' devices in this order, so list the devices in the same order on each host.
    pub fn build<'a>(self, devices: impl IntoIterator<Item = &'a Device>) -> Result<Engine> {
        let devices = Vec::from_iter(devices);
        check_limit(START, "the number of devices", devices.len(), RAILS)?;
        if devices.is_empty() {
            return Err(Error::new(ErrorKind::InvalidInput, START, "no device was given"));
        }
        let id = random()? as u64;
        let locals = (0..).zip(devices).map(|(index, device)| Local::new(device, id, index));
        let (context, worker) = Worker::new(locals.collect::<Result<_>>()?, self)?;
        let thread = thread::Builder::new().name("ferroce-xfer".into()).spawn(|| worker.run());
        let thread = thread.map_err(|error| Error::system(START, "starting a thread", error))?;
        Ok(Engine(Arc::new(Running { context, thread: Some(thread), process: process::id() })))
    }
}

fn random() -> Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::new(ErrorKind::System, "pick an id", error))?;
    Ok(u128::from_ne_bytes(bytes))
}

impl Engine {
    /// Starts an engine on these devices, with the [builder](Self::builder)'s defaults.
    pub fn new<'a>(devices: impl IntoIterator<Item = &'a Device>) -> Result<Self> {
        Self::builder().build(devices)
    }

    /// Starts making an engine.
    pub fn builder() -> EngineBuilder {
        EngineBuilder {
            rail_timeout: Duration::from_secs(2),
            reconnect_timeout: Duration::from_secs(10),
        }
    }

    /// The protection domain of the first device, from which to make memory. The engine registers such
    /// memory with its other devices on first use. Memory of any other protection domain is registered with
    /// all of the engine's devices.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.0.context.locals[0].pd
    }

    /// The engine's devices.
    pub fn devices(&self) -> impl ExactSizeIterator<Item = &Device> {
        self.0.context.locals.iter().map(|local| local.pd.device())
    }

    /// Describes named pieces of exposed memory for peers. The description does not keep the memory
    /// alive: once the program drops a piece, a transfer that uses the piece fails.
    pub fn describe(&self, memory: &[(&str, &dyn Exposed)]) -> Result<Regions> {
        const DESCRIBE: &str = "describe the regions";
        let mut names = HashSet::new();
        let describe = |&(name, memory): &(&str, &dyn Exposed)| {
            check_limit(DESCRIBE, "the length of a name", name.len(), u16::MAX.into())?;
            // SAFETY: a `Buffer` is not `Exposed`.
            let view = unsafe { memory.view() };
            let (access, refuse) = (view.remote_access(), |fault| {
                Error::new(ErrorKind::InvalidInput, DESCRIBE, format_args!("{name:?} {fault}"))
            });
            if !names.insert(name.to_owned()) {
                return Err(refuse("is the name of two regions"));
            }
            if access.is_empty() {
                return Err(
                    refuse("gives peers no right").with_remedy("make it with `pd.expose(access)`")
                );
            }
            let views = self.on_each_device(&view)?;
            let remote = |view: &Option<View>| view.as_ref()?.remote();
            let slices =
                views.iter().map(|view| remote(view).unwrap_or(RemoteSlice::EMPTY)).collect();
            Ok(Region { name: name.into(), access, slices })
        };
        let list = memory.iter().map(describe).collect::<Result<_>>()?;
        Ok(Regions { engine: self.0.context.locals[0].end.engine, list })
    }

    /// The memory in each device's protection domain, or `None` for a device that has failed for good.
    pub(super) fn on_each_device(&self, view: &View) -> Result<Vec<Option<View>>> {
        let on = |local: &Local| match view.in_domain(&local.pd) {
            Err(_) if local.pd.device().port_state().is_err() => Ok(None),
            registered => registered.map(Some),
        };
        self.0.context.locals.iter().map(on).collect()
    }

    /// Listens at `addr`, as a [`Listener`](crate::Listener::bind) does, and sends `regions` to each peer
    /// that connects. With `0.0.0.0` a peer can start its connection at any device.
    pub fn listen(&self, addr: impl ToSocketAddrs, regions: &Regions) -> Result<PeerListener> {
        PeerListener::bind(self, addr, regions)
    }

    /// Connects to the engine that listens at `addr`, and gets its [regions](Peer::regions). The call
    /// tries the local devices in turn, and returns with the first rail. The other rails follow.
    pub fn connect(&self, addr: impl ToSocketAddrs, timeout: Duration) -> Result<Peer> {
        self.connect_to(addr.to_socket_addrs(), timeout)
    }

    pub(crate) fn connect_to(
        &self,
        found: io::Result<impl IntoIterator<Item = SocketAddr>>,
        timeout: Duration,
    ) -> Result<Peer> {
        let (start, all, locals) =
            (Instant::now(), resolved(CONNECT, found)?, &self.0.context.locals);
        let left = || timeout.saturating_sub(start.elapsed());
        let dial = |index: usize| -> Result<_> {
            let join = Join { end: locals[index].end, connection: random()?, rail: RailId::FIRST };
            let share = left() / (locals.len() - index) as u32;
            Ok((Rail::dial(&locals[index], &all, join, share)?, join.connection))
        };
        // The first device is the likeliest, so its error is the most useful.
        let (rail, connection) = dial(0)
            .or_else(|first| (1..locals.len()).find_map(|index| dial(index).ok()).ok_or(first))?;
        let role = Role::dialer(&rail);
        let session =
            Session::new(&self.0.context, connection, role, rail.peer_addr(), rail.theirs.engine);
        let (shared, peer) = (session.shared.clone(), Peer::new(self, session.shared.clone()));
        self.inbox().send(Input::Connected(Box::new((session, rail))));
        let greeted = shared.state.wait(left(), |state| match state.regions {
            Some(_) => Some(Ok(())),
            None => Some(state.end.clone()?.and(Err(Session::closed()))),
        });
        greeted
            .unwrap_or_else(|| {
                let cause =
                    format_args!("{} did not send its regions within {timeout:?}", shared.addr);
                Err(Error::new(ErrorKind::TimedOut, CONNECT, cause))
            })
            .map_err(|error| error.during(CONNECT))?;
        Ok(peer)
    }

    pub(super) fn inbox(&self) -> &Inbox {
        &self.0.context.inbox
    }

    pub(super) fn next_id(&self) -> u64 {
        self.0.context.next_id()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let thread = self.thread.take().expect("only the drop takes the thread");
        if process::id() != self.process {
            return std::mem::forget(thread);
        }
        self.context.inbox.send(Input::Stop);
        // The thread itself drops the last handle if it has the last waker of a task.
        if thread.thread().id() != thread::current().id() {
            _ = thread.join();
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&Vec::from_iter(self.devices())).finish()
    }
}
