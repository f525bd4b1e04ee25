//! The Unix sockets that carry CM messages between the processes of one host.
//!
//! A client finds a listener by its abstract socket. All of the client's connections to that process
//! then share one socket, which the client closes when the last of them ends. The kernel closes the
//! socket however a process ends, so the peer always learns of the end.

use crate::roce::cm::message::{self, Message};
use crate::sys::{ProcessId, Socket, SocketSet};
use ferroce_driver::Gid;
use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

/// Names a socket, and is its epoll token. No value is used twice.
pub(crate) type SocketId = u64;

/// Another version of the format would use other numbers.
#[derive(Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(super) enum Kind {
    Message = 16,
    /// The client would send this request as a packet, and asks the listener to open its UDP port.
    OpenPort,
    /// The answer to `OpenPort`, with the same request.
    PortOpen,
    /// The answer to a request whose listener's device is cut off, with the same request.
    Unreachable = 20,
}

/// What a listener sends before it closes a socket for which it has no descriptor.
pub(super) const REFUSAL: [u8; 1] = [19];

#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Frame {
    pub(super) kind: Kind,
    from: [u8; 16],
    to: [u8; 16],
    message: [u8; message::BYTES],
}

impl Frame {
    pub(super) fn new(kind: Kind, (from, to): (IpAddr, IpAddr), message: &Message) -> Self {
        Self { kind, from: Gid::from(from).0, to: Gid::from(to).0, message: message.encode() }
    }

    /// The receiver's address and the sender's.
    pub(super) fn addresses(&self) -> (IpAddr, IpAddr) {
        (Gid(self.to).to_ip(), Gid(self.from).to_ip())
    }

    pub(super) fn message(&self) -> Option<Message> {
        Message::parse(&self.message)
    }
}

#[expect(clippy::large_enum_variant, reason = "one value exists at a time")]
pub(super) enum Received {
    Frame(Frame),
    Nothing,
    /// The peer has closed the socket. `is_refused` says that it had no descriptor for the socket.
    End {
        is_refused: bool,
    },
}

struct PeerSocket {
    socket: Socket,
    /// The frames for which the socket has had no room.
    backlog: VecDeque<Frame>,
    /// On the client's side, the exchanges that use the socket.
    users: Option<usize>,
    process: Option<ProcessId>,
}

#[derive(Default)]
pub(super) struct Sockets {
    all: HashMap<SocketId, PeerSocket>,
    /// The sockets that this process has dialed, by the process at the other end.
    dialed: HashMap<ProcessId, SocketId>,
    last_id: SocketId,
}

impl Sockets {
    pub(super) fn fresh_id(&mut self) -> SocketId {
        self.last_id += 1;
        self.last_id
    }

    fn add(
        &mut self,
        set: &SocketSet,
        socket: Socket,
        users: Option<usize>,
    ) -> io::Result<SocketId> {
        let (id, process) = (self.fresh_id(), socket.peer()?);
        set.add_duplex(&socket, id)?;
        self.all.insert(id, PeerSocket { socket, backlog: VecDeque::new(), users, process });
        Ok(id)
    }

    /// Keeps a socket that a listener has accepted, unless the client is another user.
    pub(super) fn add_accepted(&mut self, set: &SocketSet, socket: Socket) {
        _ = self.add(set, socket, None);
    }

    /// Returns the socket to the process that `dialed` has reached, and counts one more user of it.
    /// `dialed` is closed if there is such a socket already.
    pub(super) fn share(&mut self, set: &SocketSet, dialed: Socket) -> io::Result<SocketId> {
        let process = dialed.peer()?;
        let known = process.and_then(|process| self.dialed.get(&process)).copied();
        // A process may have closed its device and opened it again since.
        if let Some(id) = known.filter(|id| !self.all[id].socket.is_hung_up()) {
            self.all
                .get_mut(&id)
                .into_iter()
                .flat_map(|peer| &mut peer.users)
                .for_each(|users| *users += 1);
            return Ok(id);
        }
        let id = self.add(set, dialed, Some(1))?;
        self.dialed.extend(process.map(|process| (process, id)));
        Ok(id)
    }

    /// Counts one user less.
    pub(super) fn release(&mut self, id: SocketId) {
        self.all
            .get_mut(&id)
            .into_iter()
            .flat_map(|peer| &mut peer.users)
            .for_each(|users| *users -= 1);
        self.flush(id);
    }

    /// If the peer has closed the socket, the frame is dropped, and `receive` reports the end.
    pub(super) fn send(&mut self, id: SocketId, frame: Frame) {
        self.all.get_mut(&id).into_iter().for_each(|peer| peer.backlog.push_back(frame));
        self.flush(id);
    }

    /// Sends what the socket has room for, and closes a socket that has served its purpose.
    pub(super) fn flush(&mut self, id: SocketId) {
        let Some(PeerSocket { socket, backlog, users, .. }) = self.all.get_mut(&id) else { return };
        let is_full = |error: io::Error| error.kind() == ErrorKind::WouldBlock;
        while backlog
            .pop_front_if(|frame| !socket.send(frame.as_bytes(), &[]).is_err_and(is_full))
            .is_some()
        {}
        if backlog.is_empty() && *users == Some(0) {
            self.close(id);
        }
    }

    /// Whether a frame has yet to leave.
    pub(super) fn has_backlog(&self) -> bool {
        self.all.values().any(|peer| !peer.backlog.is_empty())
    }

    /// Closes the socket at its end, and at anything that is not a frame.
    pub(super) fn receive(&mut self, id: SocketId) -> Received {
        let Some(peer) = self.all.get(&id) else { return Received::Nothing };
        let mut bytes = [0; size_of::<Frame>()];
        let bytes = match peer.socket.receive(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Received::Nothing,
            received => &bytes[..received.map_or(0, |(length, _)| length)],
        };
        Frame::try_read_from_bytes(bytes).map(Received::Frame).unwrap_or_else(|_| {
            self.close(id);
            Received::End { is_refused: bytes == REFUSAL }
        })
    }

    fn close(&mut self, id: SocketId) {
        let process = self.all.remove(&id).and_then(|peer| peer.process);
        if let Some(process) = process.filter(|process| self.dialed.get(process) == Some(&id)) {
            self.dialed.remove(&process);
        }
    }
}
