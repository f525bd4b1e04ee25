//! Sends and receives Ethernet frames through AF_XDP, bypassing the kernel's network stack.

mod program;
mod ring;
mod socket;

use super::socket::Socket;
use super::{Ethernet, Interface};
use crate::sys::out_of_resources;
use ferroce_driver::{Error, ErrorKind, OPEN, Result};
use program::Program;
use socket::XdpSocket;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

/// How long to retry on `EBUSY`. The kernel releases an interface's XDP hook and queues a moment
/// after their last user has exited.
const ATTACH_TIMEOUT: Duration = Duration::from_millis(300);
const BIND_TIMEOUT: Duration = Duration::from_secs(3);

/// The AF_XDP sockets that carry RoCE v2 for one address on one interface.
pub struct Rings {
    _attachment: Socket,
    /// A socket for each receive queue. The first socket also sends.
    sockets: Vec<XdpSocket>,
    pub(crate) ethernet: Ethernet,
}

impl fmt::Debug for Rings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rings").field("ethernet", &self.ethernet).finish_non_exhaustive()
    }
}

fn retry_while_busy<T>(
    timeout: Duration,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(error)
                if error.raw_os_error() == Some(libc::EBUSY) && start.elapsed() < timeout =>
            {
                thread::sleep(Duration::from_millis(2));
            }
            result => return result,
        }
    }
}

/// Explains why setting up `part` of `interface` has failed.
fn setup_error(whole: &Interface, part: &str, error: io::Error) -> Error {
    let interface = &whole.name;
    let (kind, cause, remedy) = match error.raw_os_error().unwrap_or(0) {
        libc::EPERM | libc::EACCES => (
            ErrorKind::PermissionDenied,
            "the xdp link needs CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF, outside any user namespace"
                .to_owned(),
            "run as root or grant those capabilities; the udp link needs no privilege",
        ),
        libc::EBUSY | libc::EEXIST => (
            ErrorKind::AddressInUse,
            format!(
                "{part} of {interface} is in use, and the xdp link needs the interface for one address of one process"
            ),
            "`ip link` shows the program that is attached; end its process, or use the udp link",
        ),
        libc::ENOBUFS => (
            ErrorKind::LockedMemoryLimit,
            format!(
                "the xdp link cannot lock {} MiB of memory for {part} of {interface}",
                socket::umem_bytes(whole.receive_descriptors()).div_ceil(1 << 20)
            ),
            "raise the limit (ulimit -l), or give the interface fewer queues (ethtool -L) or smaller rings (ethtool -G)",
        ),
        libc::EAFNOSUPPORT | libc::EINVAL | libc::ENOSYS | libc::EOPNOTSUPP | libc::ERANGE => (
            ErrorKind::Unsupported,
            format!("the kernel refuses {part} of {interface}: {error}"),
            "the xdp link needs Linux 5.18 with AF_XDP, and some drivers an MTU below 3000; the udp link needs neither",
        ),
        _ => return out_of_resources(OPEN, &format!("setting up {part} of {interface}"), error),
    };
    Error::new(kind, OPEN, cause).with_remedy(remedy)
}

impl Rings {
    /// Takes over the RoCE v2 frames for `address`, which must be an address of this host.
    pub fn open(address: Option<IpAddr>) -> Result<Self> {
        let remedy = "set FERROCE_ADDR, or --addr, to this host's address on an Ethernet interface";
        let Some(interface) = address.and_then(Interface::with) else {
            return Err(Error::new(ErrorKind::InvalidInput, OPEN, "the xdp link needs an address")
                .with_remedy(remedy));
        };
        let (Interface { address, name, .. }, queues) = (&interface, interface.receive_queues());
        let Some(ethernet) = interface.ethernet() else {
            let cause = format_args!(
                "{address} is on {name}, which is not Ethernet, as the xdp link needs"
            );
            return Err(Error::new(ErrorKind::Unsupported, OPEN, cause).with_remedy(remedy));
        };
        let hook_error = |error| setup_error(&interface, "the XDP hook", error);
        let program = Program::load(*address, queues).map_err(hook_error)?;
        let attachment = retry_while_busy(ATTACH_TIMEOUT, || program.attach(ethernet.index))
            .map_err(hook_error)?;
        let open = |queue| {
            let mut socket = XdpSocket::new(interface.receive_descriptors())?;
            retry_while_busy(BIND_TIMEOUT, || socket.bind(ethernet.index, queue))?;
            program.steer(queue, socket.as_fd()).map(|()| socket)
        };
        let sockets = (0..queues).map(|queue| {
            open(queue).map_err(|error| setup_error(&interface, &format!("queue {queue}"), error))
        });
        Ok(Self { sockets: sockets.collect::<Result<_>>()?, _attachment: attachment, ethernet })
    }

    /// Whether the driver uses our frames directly. Otherwise the kernel copies each frame.
    pub fn is_zero_copy(&self) -> bool {
        self.sockets[0].is_zero_copy
    }

    /// Passes a batch of received frames to `take`, and returns their number. Makes no system call,
    /// unless a zero-copy driver asks for a wakeup.
    #[inline]
    pub fn receive(&self, mut take: impl FnMut(&mut [u8])) -> usize {
        self.sockets.iter().map(|socket| socket.receive(&mut take)).sum()
    }

    /// Sends `count` frames, and returns how many the kernel has taken. `fill` gets each frame's
    /// index and its 4 KiB buffer, and returns the frame's length.
    #[inline]
    pub fn send(&self, count: usize, fill: impl FnMut(usize, &mut [u8]) -> usize) -> usize {
        self.sockets[0].send(count, fill)
    }

    /// The sockets' descriptors. Each is readable while its RX ring has frames.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sockets.iter().map(AsFd::as_fd)
    }
}
