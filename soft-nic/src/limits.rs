//! The soft NIC's limits, the layout of its QP numbers, and the description of the default devices.

use ferroce_driver::{
    Capabilities, Departures, DeviceInfo, DeviceKind, GidEntry, GidType, LinkLayer, Mtu, PortInfo,
    PortState, QpNumber,
};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The name of the first device.
pub const NAME: &str = "soft0";
/// The most devices that a process can have.
pub const DEVICES: usize = 16;

/// A QP number is its process's slot above this many bits of index.
pub(crate) const QP_INDEX_BITS: u32 = 14;
pub(crate) const QUEUE_PAIRS: usize = 1 << QP_INDEX_BITS;
/// The first slot holds the management QPs and the last the multicast QP, so no process has them.
pub(crate) const SLOTS: usize = 1 << (24 - QP_INDEX_BITS);
pub(crate) const COMPLETION_QUEUES: usize = 1 << 14;
/// The most objects of these kinds that one process may have.
pub(crate) const PROTECTION_DOMAINS: u32 = 1 << 16;
/// See [`PROTECTION_DOMAINS`].
pub(crate) const ADDRESS_HANDLES: u32 = 1 << 20;
/// See [`PROTECTION_DOMAINS`].
pub(crate) const SHARED_RECEIVE_QUEUES: u32 = QUEUE_PAIRS as u32;
/// See [`PROTECTION_DOMAINS`]. Each multicast group takes a descriptor.
pub(crate) const MULTICAST_GROUPS: u32 = 512;
/// Regions and windows together.
pub(crate) const KEYS: usize = 1 << 20;
pub(crate) const QUEUE_DEPTH: u32 = 1 << 16;
pub(crate) const SGES: usize = crate::sys::IOVECS;
pub(crate) const INLINE_BYTES: u32 = 1024;
pub(crate) const MESSAGE_BYTES: u32 = 1 << 31;
/// The most RDMA reads and atomics in flight on a QP.
pub(crate) const RD_ATOMIC: usize = 16;
pub(crate) const MTU: Mtu = Mtu::B4096;

/// The addresses that the devices have without being given any. The first device has the first two, and each
/// other device has one. Those are far from 127.0.0.2, which users give to a device themselves.
pub(crate) const LOOPBACKS: [IpAddr; DEVICES + 1] = {
    let (mut all, mut device) = ([IpAddr::V4(Ipv4Addr::LOCALHOST); DEVICES + 1], 1);
    all[1] = IpAddr::V6(Ipv6Addr::LOCALHOST);
    while device < DEVICES {
        all[device + 1] = IpAddr::V4(Ipv4Addr::new(127, 254, 0, device as u8));
        device += 1;
    }
    all
};

/// The index of the device that has `address` without being given it.
pub fn default_owner(address: IpAddr) -> Option<usize> {
    LOOPBACKS.iter().position(|other| *other == address).map(|place| place.saturating_sub(1))
}

/// The name of the device `index`, if the first device is called `first`. A number at the end counts up.
pub fn device_name(first: &str, index: usize) -> String {
    let stem = first.trim_end_matches(|c: char| c.is_ascii_digit());
    match first[stem.len()..].parse::<u32>() {
        _ if index == 0 => first.to_owned(),
        Ok(number) => format!("{stem}{}", number as usize + index),
        Err(_) => format!("{first}{index}"),
    }
}

pub(crate) fn qp_number(slot: u16, index: usize) -> QpNumber {
    QpNumber(u32::from(slot) << QP_INDEX_BITS | index as u32)
}

#[inline]
pub(crate) fn slot_of(number: QpNumber) -> u16 {
    (number.0 >> QP_INDEX_BITS) as u16 % SLOTS as u16
}

#[inline]
pub(crate) fn index_of(number: QpNumber) -> usize {
    number.0 as usize % QUEUE_PAIRS
}

/// Describes the first device, without starting it.
pub fn describe() -> DeviceInfo {
    describe_device(0)
}

pub(crate) fn describe_device(device: usize) -> DeviceInfo {
    let mut port = PortInfo::default();
    port.state = PortState::Active;
    port.link_layer = LinkLayer::Ethernet;
    port.mtu = MTU;
    port.needs_global_route = true;
    port.message_bytes = MESSAGE_BYTES;
    port.pkeys = vec![0xffff];
    let own = LOOPBACKS.into_iter().filter(|address| default_owner(*address) == Some(device));
    for (index, address) in (0..).zip(own) {
        let mut entry = GidEntry::new(index, address, GidType::RoceV2);
        entry.interface = Some("lo".to_owned());
        port.gids.push(entry);
        port.addresses.push(address);
    }

    let mut info = DeviceInfo::default();
    info.name = device_name(NAME, device);
    info.kind = DeviceKind::Soft;
    info.capabilities = Capabilities::all();
    info.departures = Departures::ERROR_CQE_HAS_NO_OPCODE;
    info.ports = vec![port];
    let limits = &mut info.limits;
    limits.queue_pairs = QUEUE_PAIRS as u32;
    limits.queue_depth = QUEUE_DEPTH;
    limits.sges = SGES as u32;
    limits.read_sges = SGES as u32;
    limits.inline_bytes = Some(INLINE_BYTES);
    limits.completion_queues = COMPLETION_QUEUES as u32;
    limits.cq_entries = 1 << 22;
    // All behave alike, but programs that spread their CQs over vectors expect several.
    limits.completion_vectors = 64;
    limits.srq_depth = QUEUE_DEPTH;
    limits.srq_sges = SGES as u32;
    limits.regions = KEYS as u32;
    limits.region_bytes = 1 << 40;
    limits.max_rd_atomic = RD_ATOMIC as u8;
    limits.max_dest_rd_atomic = RD_ATOMIC as u8;
    info
}
