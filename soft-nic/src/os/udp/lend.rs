//! Sends datagrams whose pages go to the kernel through a pipe, with no copy.

use super::{Marks, UdpSocket};
use crate::os::socket::Socket;
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice, vmsplice};
use nix::sys::socket::SockaddrStorage;
use nix::unistd::pipe2;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::IntoRawFd;

/// It holds a few datagrams. More would be a little quicker, but a user's pipes share one budget.
const PIPE_BYTES: i32 = 512 << 10;
const AT_ONCE: SpliceFFlags = SpliceFFlags::SPLICE_F_NONBLOCK;

pub(super) struct Pipe {
    outlet: Socket,
    inlet: Socket,
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (outlet, inlet) = pipe2(OFlag::O_CLOEXEC)?;
        let [outlet, inlet] = [outlet, inlet].map(|end| Socket::own(end.into_raw_fd()));
        fcntl(&inlet, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES))?;
        Ok(Self { outlet, inlet })
    }
}

impl UdpSocket {
    /// Sends `parts` as packets of `segment` bytes, `most` to a datagram. The kernel reads their
    /// pages when it needs them, which may be long after this call, and keeps them if they are
    /// unmapped. An error comes with the count of packets that have left.
    pub(crate) fn lend(
        &self,
        to: &SockaddrStorage,
        marks: Marks,
        mut parts: &mut [IoSlice<'_>],
        (segment, most): (usize, usize),
    ) -> Result<(), (usize, io::Error)> {
        let total: usize = parts.iter().map(|part| part.len()).sum();
        let (mut spare, mut given, mut sent) = (self.pipe.lock().unwrap(), 0, 0);
        let mut lend = || {
            // After an error it may not be empty, so it is not put back.
            let pipe = spare.take().map_or_else(Pipe::new, Ok)?;
            while sent < total {
                let length = (total - sent).min(segment * most);
                while given < sent + length {
                    let more = vmsplice(&pipe.inlet, parts, AT_ONCE)?;
                    IoSlice::advance_slices(&mut parts, more);
                    given += more;
                }
                self.pour(&pipe, (to, marks), length, segment)?;
                sent += length;
            }
            *spare = Some(pipe);
            Ok(())
        };
        lend().map_err(|error| (sent / segment, error))
    }

    /// A splice can name no address, but it can end a datagram that has one.
    fn pour(
        &self,
        pipe: &Pipe,
        (to, marks): (&SockaddrStorage, Marks),
        length: usize,
        segment: usize,
    ) -> io::Result<()> {
        let _alone = self.cork.write();
        self.begin_datagram(to, marks, length, segment)?;
        let poured = splice(&pipe.outlet, None, self, None, length, AT_ONCE);
        if poured != Ok(length) {
            _ = self.set(libc::SOL_UDP, libc::UDP_CORK, 0);
        }
        if poured? == length { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
    }
}
