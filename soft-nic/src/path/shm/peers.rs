//! Finding other processes, with no daemon and no file.
//!
//! A QP number names a slot, and the slot an abstract socket. Over that socket, two processes swap a hello
//! with their memory file and the eventfd of their progress thread. The connection then stays open only so that
//! each learns of the other's end. If both dial at once, there are two connections to one peer.

use super::datagram;
use super::peer::Peer;
use crate::limits::SLOTS;
use crate::path::Nic;
use crate::shm::layout::VERSION;
use crate::shm::notifier::Notifier;
use crate::shm::segment::Segment;
use crate::shm::this_process::Identity;
use crate::sys::{Descriptors, EventFd, MemoryFile, ProcessId, Socket, SocketSet};
use crate::wc_error::Cause;
use slab::Slab;
use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const LISTENER: u64 = u64::MAX;
/// How long a failed dial is remembered, so that every queue pair that waited sees it fail.
const FAILURE_MEMORY: Duration = Duration::from_millis(200);

pub(crate) enum Reach {
    Attached(Arc<Peer>),
    /// The process exists, and has yet to answer.
    Pending {
        since: Instant,
        process: Option<ProcessId>,
    },
    Absent(Cause),
}

pub(crate) struct Peers {
    listener: Socket,
    sockets: SocketSet,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    attached: HashMap<u16, Arc<Peer>>,
    failed: HashMap<u16, (Instant, Cause)>,
    connections: Slab<PeerSocket>,
    /// Accepting failed for want of descriptors or memory.
    backlog: bool,
    /// The tools that have sent a command in place of a hello.
    commands: Vec<(Socket, Command)>,
}

/// What a tool asks of a process. The `inject` module gives the words their meaning.
pub(crate) type Command = [u64; 4];

struct PeerSocket {
    socket: Socket,
    process: Option<ProcessId>,
    stage: Stage,
}

enum Stage {
    Dialed(u16, Instant),
    Accepted,
    Attached(Arc<Peer>),
}

impl Peers {
    pub(super) fn new(listener: Socket) -> io::Result<Self> {
        let sockets = SocketSet::new()?;
        sockets.add(&listener, LISTENER)?;
        Ok(Self { listener, sockets, state: Mutex::default() })
    }

    /// The process in `slot` if that process is attached, even if it has died since.
    pub(crate) fn get(&self, nic: &Nic, slot: u16) -> Option<Arc<Peer>> {
        if slot == nic.slot {
            return Some(nic.paths.shm.this.clone());
        }
        self.state.lock().unwrap().attached.get(&slot).cloned()
    }

    /// This process, and every process that is attached.
    pub(super) fn all(&self, nic: &Nic) -> Vec<Arc<Peer>> {
        let state = self.state.lock().unwrap();
        state.attached.values().chain([&nic.paths.shm.this]).cloned().collect()
    }

    /// The process in `slot`, which is dialed if need be. It never waits.
    pub(crate) fn reach(&self, nic: &Nic, slot: u16) -> Reach {
        let us = nic.paths.shm.this.identity;
        if slot == us.slot {
            return Reach::Attached(nic.paths.shm.this.clone());
        }
        let mut state = self.state.lock().unwrap();
        if let Some(peer) = state.attached.get(&slot) {
            // Until the peer knows this process, the peer would miss our hazards when it revokes a key.
            let knows_us = peer.control().peers[usize::from(us.slot)].id.load(Acquire) == us.id;
            return match peer.is_alive() {
                true if knows_us => Reach::Attached(peer.clone()),
                true => Reach::Pending { since: peer.attached_at, process: peer.process },
                false => Reach::Absent(Cause::NoProcess),
            };
        }
        for (_, connection) in &state.connections {
            if let Stage::Dialed(dialed, since) = connection.stage
                && dialed == slot
            {
                return Reach::Pending { since, process: connection.process };
            }
        }
        match state.failed.get(&slot) {
            Some(&(when, cause)) if when.elapsed() < FAILURE_MEMORY => Reach::Absent(cause),
            _ => self.dial(nic, &mut state, slot),
        }
    }

    fn dial(&self, nic: &Nic, state: &mut State, slot: u16) -> Reach {
        let since = Instant::now();
        let dialed = Socket::connect(&slot.to_string()).and_then(|socket| {
            let process = socket.peer()?;
            // A peer that has closed the socket already has said why.
            let is_closed = |error: &io::Error| error.kind() == ErrorKind::BrokenPipe;
            send_hello(nic, &socket, process).or_else(|e| is_closed(&e).then_some(()).ok_or(e))?;
            self.watch(state, PeerSocket { socket, process, stage: Stage::Dialed(slot, since) })?;
            Ok(process)
        });
        match dialed.map_err(|error| (error.kind(), error)) {
            Ok(process) => Reach::Pending { since, process },
            Err((ErrorKind::WouldBlock, _)) => Reach::Pending { since, process: None },
            Err((ErrorKind::ConnectionRefused | ErrorKind::PermissionDenied, _)) => {
                Reach::Absent(Cause::NoProcess)
            }
            Err((_, error)) => {
                tracing::warn!(slot, %error, "cannot connect to a peer process");
                Reach::Absent(Cause::of_limit(&error).unwrap_or(Cause::Incompatible))
            }
        }
    }

    fn watch(&self, state: &mut State, connection: PeerSocket) -> io::Result<()> {
        let entry = state.connections.vacant_entry();
        self.sockets.add(&connection.socket, entry.key() as u64)?;
        entry.insert(connection);
        Ok(())
    }

    /// Tells `peer` where its datagrams are, unless another process has its slot by now.
    pub(crate) fn publish_datagram_ring(&self, nic: &Nic, peer: &Peer, offset: u64) {
        let _state = self.state.lock().unwrap();
        let record = &nic.control.peers[usize::from(peer.identity.slot)];
        if record.id.load(Relaxed) == peer.identity.id {
            record.datagram_ring.store(offset, Release);
        }
    }

    /// The progress thread's sleep, after which the thread serves the sockets. See [`SocketSet::wait`].
    pub(crate) fn wait(&self, nic: &Nic, others: [Descriptors<'_>; 2], timeout: Duration) -> bool {
        self.sockets.wait(&nic.notifier.eventfd, others, timeout, |token| {
            // A peer that is about to be forgotten may have left datagrams.
            datagram::deliver_all(nic);
            let mut state = self.state.lock().unwrap();
            match token {
                LISTENER => self.accept(nic, &mut state),
                _ => state.read(nic, token as usize),
            }
            drop(state);
            nic.paths.shm.free_unused();
        })
    }

    /// The commands that have come, each with the socket for its answer.
    pub(crate) fn take_commands(&self) -> Vec<(Socket, Command)> {
        std::mem::take(&mut self.state.lock().unwrap().commands)
    }

    /// Tries again for the peers that could not be accepted, and says when to try next.
    pub(crate) fn retry_accept(&self, nic: &Nic) -> Duration {
        let mut state = self.state.lock().unwrap();
        if state.backlog {
            self.accept(nic, &mut state);
        }
        if state.backlog { Duration::from_millis(100) } else { Duration::MAX }
    }

    fn accept(&self, nic: &Nic, state: &mut State) {
        // Bounded, so that a stream of strangers cannot keep the thread from its other work.
        for _ in 0..SLOTS {
            match self
                .listener
                .accept_or_refuse(&nic.paths.shm.spare_descriptor, &refusal(Cause::NoDescriptors))
            {
                // Another user's connection is closed unread.
                Ok(socket) => {
                    if let Ok(process) = socket.peer() {
                        _ = self
                            .watch(state, PeerSocket { socket, process, stage: Stage::Accepted });
                    }
                }
                Err(error) => return state.backlog = error.kind() != ErrorKind::WouldBlock,
            }
        }
        state.backlog = true;
    }
}

impl State {
    fn read(&mut self, nic: &Nic, token: usize) {
        while let Some(connection) = self.connections.get(token) {
            let mut bytes = [0; 8 * HELLO_WORDS];
            let outcome = match connection.socket.receive(&mut bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Ok((0, _)) => Err(ErrorKind::ConnectionReset.into()),
                Ok((_, files)) => self.greet(nic, token, bytes, files),
                Err(error) => Err(error),
            };
            if let Err(error) = outcome {
                self.close(nic, token, &error);
            }
        }
    }

    fn greet(
        &mut self,
        nic: &Nic,
        token: usize,
        bytes: [u8; 8 * HELLO_WORDS],
        files: Vec<OwnedFd>,
    ) -> io::Result<()> {
        let word = |index: usize| u64::from_ne_bytes(bytes.as_chunks().0[index]);
        let [version, id, slot, salt, guard, sees_us] = std::array::from_fn(word);
        if version != VERSION {
            let cause = format!(
                "the peer's shared-memory layout is version {version}, and this process's is {VERSION}; run one version of Ferroce in both"
            );
            return Err(io::Error::other(cause));
        }
        let connection = &mut self.connections[token];
        if let (REFUSED, Stage::Dialed(dialed, _)) = (id, &connection.stage) {
            self.failed.insert(*dialed, (Instant::now(), Cause::from_code(slot as u32)));
            self.connections.remove(token);
            return Ok(());
        }
        if let (COMMAND, Stage::Accepted) = (id, &connection.stage) {
            self.commands
                .push((self.connections.remove(token).socket, [slot, salt, guard, sees_us]));
            return Ok(());
        }
        let expected = match connection.stage {
            Stage::Dialed(dialed, _) => u64::from(dialed) == slot,
            Stage::Accepted => slot < SLOTS as u64 && slot != u64::from(nic.slot),
            Stage::Attached(_) => false,
        };
        let (true, Ok([memory, eventfd])) = (expected, <[OwnedFd; 2]>::try_from(files)) else {
            return Err(io::Error::other("the peer's first message is malformed"));
        };
        let identity = Identity { id, slot: slot as u16, salt: salt as u32, guard };
        let peer = match self.attached.get(&identity.slot) {
            Some(known) if known.identity.id == id => known.clone(),
            // A process that has changed its user meets the slots of both users.
            Some(known) if known.is_alive() => {
                return Err(io::Error::other("another peer has the same slot"));
            }
            _ => {
                let segment = Arc::new(Segment::adopt(MemoryFile::adopt(memory)?)?);
                let (control, eventfd) = (segment.control.clone(), EventFd::adopt(eventfd));
                let (notifier, process) =
                    (Arc::new(Notifier { control, eventfd }), connection.process);
                let peer = Arc::new(Peer::new(identity, segment, notifier, process, sees_us != 0));
                self.attached.insert(identity.slot, peer.clone());
                self.failed.remove(&identity.slot);
                let record = &nic.control.peers[slot as usize];
                record.datagram_ring.store(0, Relaxed);
                nic.control.copy_gate.forget(identity.slot);
                record.id.store(id, SeqCst);
                peer
            }
        };
        match std::mem::replace(&mut connection.stage, Stage::Attached(peer)) {
            Stage::Accepted => send_hello(nic, &connection.socket, connection.process),
            _ => Ok(()),
        }
    }

    fn close(&mut self, nic: &Nic, token: usize, error: &io::Error) {
        if !matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) {
            tracing::warn!(%error, "cannot attach a peer");
        }
        let closed = self.connections.remove(token);
        match (closed.stage, Cause::of_limit(error)) {
            (Stage::Accepted, Some(limit)) => _ = closed.socket.send(&refusal(limit), &[]),
            (Stage::Accepted, None) => {}
            (Stage::Dialed(slot, _), limit) => {
                let still_there = || Socket::connect(&slot.to_string()).is_ok();
                let other = || if still_there() { Cause::Incompatible } else { Cause::NoProcess };
                self.failed.insert(slot, (Instant::now(), limit.unwrap_or_else(other)));
            }
            (Stage::Attached(peer), _) => {
                let is_it = |other: &Arc<Peer>| Arc::ptr_eq(other, &peer);
                let mut stages = self.connections.iter().map(|(_, connection)| &connection.stage);
                if stages.any(|stage| matches!(stage, Stage::Attached(other) if is_it(other))) {
                    return;
                }
                peer.set_gone();
                let slot = peer.identity.slot;
                if self.attached.get(&slot).is_some_and(is_it) {
                    self.attached.remove(&slot);
                    nic.control.copy_gate.forget(slot);
                    nic.control.peers[usize::from(slot)].id.store(0, SeqCst);
                }
            }
        }
    }
}

const HELLO_WORDS: usize = 6;
/// The id in a hello that turns the dialer away. The slot's place then holds a [`Cause`].
const REFUSED: u64 = 0;

/// The id in a hello that holds a [`Command`]. The id of a process is odd.
const COMMAND: u64 = 2;

/// Sends a command to this user's process in `slot`. The answer comes on the socket.
pub(crate) fn send_command(slot: u16, [a, b, c, d]: Command) -> io::Result<Socket> {
    let socket = Socket::connect(&slot.to_string())?;
    socket.peer()?;
    socket.send([VERSION, COMMAND, a, b, c, d].map(u64::to_ne_bytes).as_flattened(), &[])?;
    Ok(socket)
}

fn refusal(limit: Cause) -> [u8; 8 * HELLO_WORDS] {
    zerocopy::transmute!([VERSION, REFUSED, limit.for_peer() as u64, 0, 0, 0])
}

fn send_hello(nic: &Nic, socket: &Socket, process: Option<ProcessId>) -> io::Result<()> {
    let Identity { id, slot, salt, guard } = nic.paths.shm.this.identity;
    let words: [u64; HELLO_WORDS] =
        [VERSION, id, slot.into(), salt.into(), guard, process.is_some().into()];
    let files = [nic.paths.shm.this.segment.file.as_fd(), nic.notifier.eventfd.as_fd()];
    socket.send(words.map(u64::to_ne_bytes).as_flattened(), &files)
}
