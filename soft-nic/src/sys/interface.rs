//! This host's network interfaces.

use super::socket::Socket;
use ferroce_driver::LocalAddress;
use nix::errno::Errno;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{self, AddressFamily, MsgFlags, NetlinkAddr, SockType};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::{io, mem};

const ETHTOOL_GRINGPARAM: u32 = 0x10;
const ETHTOOL_GCHANNELS: u32 = 0x3c;

/// The interface that has an address of this host.
#[derive(Clone, Debug)]
pub(crate) struct Interface {
    pub(crate) address: IpAddr,
    pub(crate) name: String,
    /// Whether the interface is up, and has a carrier.
    pub(crate) is_up: bool,
}

/// An interface's index and its MAC address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ethernet {
    pub(crate) index: u32,
    pub(crate) mac: [u8; 6],
}

impl Interface {
    pub(crate) fn all() -> Vec<Self> {
        Self::list().unwrap_or_default()
    }

    pub(crate) fn list() -> io::Result<Vec<Self>> {
        let convert = |LocalAddress { address, name, is_up, .. }| Self { address, name, is_up };
        Ok(LocalAddress::list()?.into_iter().map(convert).collect())
    }

    pub(crate) fn with(address: IpAddr) -> Option<Self> {
        Self::find(Self::all(), address)
    }

    pub(crate) fn find(all: Vec<Self>, address: IpAddr) -> Option<Self> {
        // All of 127.0.0.0/8 belongs to the loopback interface, which lists only 127.0.0.1.
        let is_v4_loopback = address.is_ipv4() && address.is_loopback();
        let listed = if is_v4_loopback { Ipv4Addr::LOCALHOST.into() } else { address };
        Some(Self { address, ..all.into_iter().find(|one| one.address == listed)? })
    }

    /// `None` if the interface is not Ethernet.
    pub(crate) fn ethernet(&self) -> Option<Ethernet> {
        let mut ours = getifaddrs().ok()?.filter(|entry| entry.interface_name == self.name);
        let link = ours.find_map(|entry| entry.address?.as_link_addr().copied())?;
        let mac = link.addr().filter(|_| link.hatype() == libc::ARPHRD_ETHER)?;
        Some(Ethernet { index: link.ifindex() as u32, mac })
    }

    /// # Safety
    /// `data` must point to what the ioctl `code` takes in `ifru_data`, if it takes anything.
    unsafe fn ioctl(&self, code: libc::c_ulong, data: *mut u32) -> io::Result<libc::ifreq> {
        let socket = Socket::of(AddressFamily::Inet, SockType::Datagram)?;
        // SAFETY: `ifreq` is plain bytes, and the caller vouches for the data.
        unsafe {
            let mut request: libc::ifreq = mem::zeroed();
            let name = request.ifr_name.iter_mut().zip(self.name.bytes().take(libc::IFNAMSIZ - 1));
            name.for_each(|(to, from)| *to = from as _);
            request.ifr_ifru.ifru_data = data.cast();
            Errno::result(libc::ioctl(socket.as_fd().as_raw_fd(), code as _, &mut request))?;
            Ok(request)
        }
    }

    /// The interface's index. `if_nametoindex` is not used because it reports `EMFILE` as `ENOENT`.
    pub(super) fn index(&self) -> io::Result<u32> {
        // SAFETY: the call takes no data, and fills in the member that is read.
        unsafe {
            Ok(self.ioctl(libc::SIOCGIFINDEX, std::ptr::null_mut())?.ifr_ifru.ifru_ifindex as u32)
        }
    }

    pub(crate) fn mtu(&self) -> io::Result<usize> {
        // SAFETY: the call takes no data, and fills in the member that is read.
        unsafe {
            Ok(self.ioctl(libc::SIOCGIFMTU, std::ptr::null_mut())?.ifr_ifru.ifru_mtu as usize)
        }
    }

    /// The number of receive queues, or 1 if the driver does not report it.
    pub(super) fn receive_queues(&self) -> u32 {
        let mut channels = [ETHTOOL_GCHANNELS, 0, 0, 0, 0, 0, 0, 0, 0];
        // SAFETY: `struct ethtool_channels` is nine 32-bit words.
        _ = unsafe { self.ioctl(libc::SIOCETHTOOL, channels.as_mut_ptr()) };
        let [.., receive_only, _, _, combined] = channels;
        (receive_only + combined).max(1)
    }

    /// The descriptors in each of the driver's receive rings, or 0 if the driver does not report them.
    pub(super) fn receive_descriptors(&self) -> u32 {
        let mut rings = [ETHTOOL_GRINGPARAM, 0, 0, 0, 0, 0, 0, 0, 0];
        // SAFETY: `struct ethtool_ringparam` is nine 32-bit words.
        _ = unsafe { self.ioctl(libc::SIOCETHTOOL, rings.as_mut_ptr()) };
        let [.., rx_pending, _, _, _] = rings;
        rx_pending
    }
}

/// A netlink socket that is readable after an interface or an address has changed.
pub(crate) struct InterfaceChanges(Socket);

impl InterfaceChanges {
    pub(crate) fn open() -> io::Result<Self> {
        let socket = Socket::of(AddressFamily::Netlink, SockType::Raw)?;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        socket::bind(socket.as_fd().as_raw_fd(), &NetlinkAddr::new(0, groups as u32))?;
        Ok(Self(socket))
    }

    /// Discards some of the notices that wait, and says whether there were any. `ENOBUFS` stands for
    /// notices that the kernel has dropped.
    pub(crate) fn take(&self) -> bool {
        let read = |_: &u32| {
            let result = socket::recv(self.0.as_fd().as_raw_fd(), &mut [0], MsgFlags::empty());
            matches!(result, Ok(_) | Err(Errno::ENOBUFS))
        };
        (0..1024).take_while(read).count() > 0
    }
}

impl AsFd for InterfaceChanges {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
