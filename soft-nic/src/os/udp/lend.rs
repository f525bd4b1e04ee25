//! Sends datagrams whose pages go to the kernel through a pipe, with no copy.

use super::{Marks, UdpSocket};
use crate::os::socket::Socket;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice, vmsplice};
use nix::sys::socket::SockaddrStorage;
use nix::sys::utsname::uname;
use nix::unistd::pipe2;
use std::convert::Infallible;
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
    fn new(is_for_ipv4: bool) -> io::Result<Self> {
        if !is_for_ipv4 && !splices_whole_datagrams(&uname()?.release().to_string_lossy()) {
            return Err(ErrorKind::Unsupported.into());
        }
        let (outlet, inlet) = pipe2(OFlag::O_CLOEXEC)?;
        let [Ok(outlet), Ok(inlet)] =
            [outlet, inlet].map(|end| Socket::own(|| Ok::<_, Infallible>(end.into_raw_fd())));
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
            let pipe = spare.take().map_or_else(|| Pipe::new(self.is_ipv4), Ok)?;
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
        let mut rest = length;
        while rest > 0 {
            // A signal can stop it anywhere, and a packet must not leave cut short.
            match splice(&pipe.outlet, None, self, None, rest, AT_ONCE) {
                Ok(poured @ 1..) => rest -= poured,
                Err(Errno::EINTR) => {}
                other => {
                    _ = self.set(libc::SOL_UDP, libc::UDP_CORK, 0);
                    return Err(other.err().unwrap_or(Errno::EPIPE).into());
                }
            }
        }
        Ok(())
    }
}

/// Before Linux 6.5, a splice ends an IPv6 datagram at its first page.
fn splices_whole_datagrams(release: &str) -> bool {
    release.split(['.', '-']).take(2).map_while(|number| number.parse::<u32>().ok()).ge([6, 5])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_compared_by_their_numbers() {
        assert!(
            ["6.5.0", "6.12.9+deb13", "7.0-rc1", "10.1"].into_iter().all(splices_whole_datagrams)
        );
        assert!(!["6.4.16", "5.15.0-91-generic", "6", ""].into_iter().any(splices_whole_datagrams));
    }
}
