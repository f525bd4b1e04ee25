//! A pipe that hands pages to a socket without copying them. No call blocks.

use super::socket::Socket;
use nix::fcntl::{OFlag, SpliceFFlags, splice, vmsplice};
use nix::unistd::pipe2;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, IntoRawFd};

/// It holds 16 pages. After an error it may not be empty, and is of no more use.
pub(super) struct Pipe {
    outlet: Socket,
    inlet: Socket,
}

fn all_of(length: usize, moved: nix::Result<usize>) -> io::Result<()> {
    if moved? == length { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

impl Pipe {
    pub(super) fn new() -> io::Result<Self> {
        let (outlet, inlet) = pipe2(OFlag::O_CLOEXEC)?;
        let [outlet, inlet] = [outlet, inlet].map(|end| Socket::own(end.into_raw_fd()));
        Ok(Self { outlet, inlet })
    }

    pub(super) fn put(&self, bytes: &[u8]) -> io::Result<()> {
        let put = vmsplice(&self.inlet, &[IoSlice::new(bytes)], SpliceFFlags::SPLICE_F_NONBLOCK);
        all_of(bytes.len(), put)
    }

    pub(super) fn pour(&self, into: impl AsFd, length: usize) -> io::Result<()> {
        all_of(
            length,
            splice(&self.outlet, None, into, None, length, SpliceFFlags::SPLICE_F_NONBLOCK),
        )
    }
}
