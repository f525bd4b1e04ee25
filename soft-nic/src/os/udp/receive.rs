//! Reads datagrams from a socket, with what the kernel says of each.

use super::{Control, Marks, UdpSocket};
use libc::{SOL_UDP, c_int};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;

/// The longest datagram that a glance can take.
pub(crate) const GLANCE_BYTES: usize = 320;

impl UdpSocket {
    /// Takes one datagram or, with `many`, as many as `into` holds. Says how many it has taken.
    #[inline]
    pub(crate) fn receive(&self, into: &mut Datagrams, many: bool) -> usize {
        self.discard_leftover();
        let first = into.headers.as_mut_ptr();
        // SAFETY: each header points into its own place, which `into` owns. libc's own wrappers
        // would add a tenth to an empty poll, for cancelling threads.
        unsafe {
            if many {
                return libc::syscall(
                    libc::SYS_recvmmsg,
                    self.fd(),
                    first,
                    Datagrams::COUNT,
                    0,
                    0usize,
                )
                .max(0) as usize;
            }
            let length = libc::syscall(libc::SYS_recvmsg, self.fd(), first, 0);
            (*first).msg_len = length as u32;
            usize::from(length >= 0)
        }
    }

    /// As `receive` for one, and sooner done with a small datagram: the plainer call asks for no
    /// control messages, and the kernel's tidying is left for the next. `is_lone` must tell from
    /// its bytes that it has one segment. One thread at a time may read the socket.
    #[inline]
    pub(crate) fn glance(
        &self,
        into: &mut Datagrams,
        is_lone: impl FnOnce(&[u8]) -> bool,
    ) -> usize {
        if self.reports_marks.load(Relaxed) {
            return self.receive(into, false);
        }
        self.discard_leftover();
        let (first, place) = (&mut into.headers[0], into.places.as_mut_ptr());
        let (header, flags) = (&mut first.msg_hdr, libc::MSG_PEEK | libc::MSG_TRUNC);
        // SAFETY: the place starts with more bytes than that, and the header has its name's length.
        let bytes = unsafe {
            let (name, name_length) = (header.msg_name, &raw mut header.msg_namelen);
            let length = libc::syscall(
                libc::SYS_recvfrom,
                self.fd(),
                place,
                GLANCE_BYTES,
                flags,
                name,
                name_length,
            );
            let Ok(length) = usize::try_from(length) else { return 0 };
            (length <= GLANCE_BYTES).then(|| std::slice::from_raw_parts(place.cast(), length))
        };
        let Some(bytes) = bytes.filter(|bytes| is_lone(bytes)) else {
            return self.receive(into, false);
        };
        (first.msg_len, header.msg_controllen) = (bytes.len() as u32, 0);
        self.has_leftover.store(true, Relaxed);
        1
    }

    #[inline]
    fn discard_leftover(&self) {
        if self.has_leftover.load(Relaxed) {
            self.has_leftover.store(false, Relaxed);
            // SAFETY: it is given no memory.
            unsafe {
                libc::syscall(libc::SYS_recvfrom, self.fd(), 0usize, 0usize, 0, 0usize, 0usize)
            };
        }
    }
}

#[repr(C, align(64))]
struct Place {
    bytes: [u8; 65_536],
    name: libc::sockaddr_in6,
    control: Control,
    data: libc::iovec,
}

/// Room for what one call receives.
pub(crate) struct Datagrams {
    headers: [libc::mmsghdr; Self::COUNT],
    places: Vec<Place>,
}

// SAFETY: its pointers are into memory that it owns.
unsafe impl Send for Datagrams {}

/// One or more packets from one sender.
pub(crate) struct Datagram<'a> {
    pub(crate) from: SocketAddr,
    pub(crate) marks: Marks,
    pub(crate) bytes: &'a mut [u8],
    /// The length of every packet but the last. It is not zero.
    pub(crate) segment: usize,
}

impl Datagrams {
    pub(crate) const COUNT: usize = 16;

    pub(crate) fn new() -> Self {
        // SAFETY: all of these are plain bytes and pointers.
        let mut this = unsafe {
            let places = Box::<[Place]>::new_zeroed_slice(Self::COUNT).assume_init().into_vec();
            Self { headers: mem::zeroed(), places }
        };
        (0..Self::COUNT).for_each(|index| this.prepare(index));
        this
    }

    #[inline]
    fn prepare(&mut self, index: usize) {
        let (header, place) =
            (&mut self.headers[index].msg_hdr, self.places.as_mut_ptr().wrapping_add(index));
        // SAFETY: the line above has checked the index.
        unsafe {
            (*place).data = libc::iovec { iov_base: place.cast(), iov_len: 65_536 };
            (header.msg_iov, header.msg_iovlen) = (&raw mut (*place).data, 1);
            header.msg_name = (&raw mut (*place).name).cast();
            header.msg_control = (&raw mut (*place).control).cast();
        }
        header.msg_namelen = size_of::<libc::sockaddr_in6>() as _;
        header.msg_controllen = size_of::<Control>() as _;
    }

    /// Reads one of those that `receive` has counted. Each must be read, once, before the next call.
    #[inline]
    pub(crate) fn take(&mut self, index: usize) -> Datagram<'_> {
        let (header, length) = (&self.headers[index].msg_hdr, self.headers[index].msg_len as usize);
        let (mut marks, mut segment) = (Marks::default(), length);
        // SAFETY: the kernel has written the messages, and a name of the family that it gives.
        let from = unsafe {
            let mut next = libc::CMSG_FIRSTHDR(header);
            while let Some(message) = next.as_ref() {
                let value = libc::CMSG_DATA(next);
                match (message.cmsg_level, message.cmsg_type) {
                    (SOL_UDP, libc::UDP_GRO) => segment = value.cast::<c_int>().read() as usize,
                    (_, libc::IP_TOS | libc::IPV6_TCLASS) => marks.traffic_class = *value,
                    (_, libc::IP_TTL | libc::IPV6_HOPLIMIT) => marks.hop_limit = *value,
                    _ => {}
                }
                next = libc::CMSG_NXTHDR(header, next);
            }
            let name = &*header.msg_name.cast::<libc::sockaddr_in6>();
            // IPv4 has its address where IPv6 has its flow.
            let ip = match c_int::from(name.sin6_family) {
                libc::AF_INET => IpAddr::from(name.sin6_flowinfo.to_ne_bytes()),
                _ => IpAddr::from(name.sin6_addr.s6_addr),
            };
            SocketAddr::new(ip, u16::from_be(name.sin6_port))
        };
        self.prepare(index);
        let place = self.places.as_mut_ptr().wrapping_add(index);
        // SAFETY: the place starts with its bytes, of which the kernel has filled so many.
        let bytes = unsafe { std::slice::from_raw_parts_mut(place.cast(), length) };
        Datagram { from, marks, bytes, segment: segment.max(1) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::{Interface, await_any};
    use std::os::fd::AsFd;
    use std::time::Duration;

    #[test]
    fn a_glance_gives_each_datagram_once_and_with_its_segments() {
        let address = IpAddr::from([127, 0, 0, 1]);
        let (socket, port) = UdpSocket::scout(&Interface::with(address).unwrap()).unwrap();
        socket.set(SOL_UDP, libc::UDP_GRO, 1).unwrap();
        let (to, mut datagrams) = (socket.name(address, port), Datagrams::new());
        let long = GLANCE_BYTES + 1;
        // Its length, that of its segments, and whether it is read with a glance.
        let cases = [
            (20, 20, true),
            (20, 20, true),
            (60, 20, true),
            (24, 24, true),
            (long, long, true),
            (GLANCE_BYTES, GLANCE_BYTES, true),
            (20, 20, false),
        ];
        for (mark, (length, segment, glances)) in (1..).zip(cases) {
            socket.send(&to, Marks::default(), &vec![mark; length], segment).unwrap();
            let has_come = (0..100_000).any(|_| {
                await_any(&[socket.as_fd()], Duration::from_micros(100));
                1 == match glances {
                    true => socket.glance(&mut datagrams, |_| length == segment),
                    false => socket.receive(&mut datagrams, false),
                }
            });
            assert!(has_come);
            let datagram = datagrams.take(0);
            assert_eq!((&*datagram.bytes, datagram.segment), (&vec![mark; length][..], segment));
            assert_eq!(datagram.from, SocketAddr::new(address, port));
        }
        assert_eq!(socket.glance(&mut datagrams, |_| true), 0);
    }
}
