//! Waiting for other engines to connect.

use super::peer::Shared;
use super::worker::Input;
use super::{Engine, Peer, Regions};
use crate::connection::resolved;
use crate::watched::Watched;
use crate::{Device, Error, ErrorKind, Listener, Result};
use std::collections::VecDeque;
use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

/// Takes the connections of other engines. Dropping a listener refuses new peers. The port stays taken
/// until the listener's peers have been closed, because a failed rail is connected again through that port.
pub struct PeerListener {
    engine: Engine,
    addr: SocketAddr,
    waiting: Arc<Waiting>,
}

/// The peers that have connected, and that the program has not accepted. `None` once the program has
/// dropped the listener.
type Waiting = Watched<Option<VecDeque<Arc<Shared>>>>;

fn take_oldest(waiting: &mut Option<VecDeque<Arc<Shared>>>) -> Option<Arc<Shared>> {
    waiting.as_mut()?.pop_front()
}

/// What the engine's thread has of a listener.
pub(super) struct Listening {
    /// A listener on each device, and whether a new connection may start there.
    pub(super) listeners: Vec<(Listener, bool)>,
    pub(super) regions: Regions,
    pub(super) waiting: Arc<Waiting>,
}

impl Listening {
    /// How many peers wait, if the program still has the listener.
    pub(super) fn backlog(&self) -> Option<usize> {
        self.waiting.look(|waiting| waiting.as_ref().map(VecDeque::len))
    }
}

/// Listens at `all` on the device that has that address. Any other device listens at its own address.
fn bind_each(
    devices: &[&Device],
    all: &[SocketAddr],
) -> Result<(Vec<(Listener, bool)>, SocketAddr)> {
    let (is_any, port) = (all[0].ip().is_unspecified(), all[0].port());
    let has_address = |device: &&Device| all.iter().any(|addr| device.addr() == Some(addr.ip()));
    let first = devices.iter().position(has_address).unwrap_or(0);
    let bind = |(index, device): (usize, &&Device)| {
        let own = device.addr().unwrap_or(IpAddr::from([0; 4]));
        match (is_any && devices.len() > 1, index == first) {
            (true, _) => Listener::bind(device, (own, port)).map(|listener| (listener, true)),
            (false, true) => Listener::bind(device, all).map(|listener| (listener, true)),
            (false, false) => Listener::bind(device, (own, 0)).map(|listener| (listener, false)),
        }
    };
    let listeners: Vec<_> = devices.iter().enumerate().map(bind).collect::<Result<_>>()?;
    let addr = listeners[first].0.local_addr();
    Ok((listeners, addr))
}

impl PeerListener {
    pub(super) fn bind(
        engine: &Engine,
        addr: impl ToSocketAddrs,
        regions: &Regions,
    ) -> Result<Self> {
        let devices = Vec::from_iter(engine.devices());
        let (listeners, addr) = bind_each(&devices, &resolved("listen", addr.to_socket_addrs())?)?;
        let (id, waiting) = (engine.next_id(), Arc::new(Waiting::new(Some(VecDeque::new()))));
        listeners.iter().try_for_each(|(listener, _)| engine.inbox().watch(listener, id))?;
        let listening = Listening { listeners, regions: regions.clone(), waiting: waiting.clone() };
        engine.inbox().send(Input::Listen(id, listening));
        Ok(Self { engine: engine.clone(), addr, waiting })
    }

    /// The address to connect to.
    pub fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    /// Takes the oldest new peer, waiting up to `timeout` for one. A peer can use the listener's regions
    /// before it has been accepted. While 1024 peers wait, further peers are refused.
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut) if no peer connects.
    pub fn accept(&self, timeout: Duration) -> Result<Peer> {
        let shared = self.waiting.wait(timeout, take_oldest).ok_or_else(|| {
            let cause = format_args!("none connected to {} within {timeout:?}", self.addr);
            Error::new(ErrorKind::TimedOut, "accept a peer", cause)
        })?;
        Ok(Peer::new(&self.engine, shared))
    }

    /// As [`accept`](Self::accept). The future is cancel safe.
    pub async fn accept_async(&self) -> Peer {
        Peer::new(&self.engine, self.waiting.wait_async(take_oldest).await)
    }
}

impl Drop for PeerListener {
    fn drop(&mut self) {
        let unaccepted = self.waiting.look(Option::take).unwrap_or_default();
        self.engine.inbox().send(Input::StopListening(unaccepted));
    }
}

impl fmt::Debug for PeerListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeerListener({})", self.addr)
    }
}
