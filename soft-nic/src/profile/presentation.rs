//! The device that programs see, and the device that the core runs as behind it.

use super::{Profile, paths};
use crate::identity;
use crate::limits::device_name;
use ferroce_driver::abi::{IBV_PORT_ACTIVE, IBV_PORT_DOWN, ibv_port_attr_ex};
use ferroce_driver::hardware::PORTABLE_INLINE_BYTES;
use ferroce_driver::{
    Capabilities, Departures, DeviceInfo, DeviceKind, Limits, LinkLayer, PortInfo, PortState,
    Record,
};
use std::time::Duration;

const IB_PORT_PHYS_STATE_DISABLED: u8 = 3;
const IB_PORT_PHYS_STATE_LINK_UP: u8 = 5;

/// The soft NIC as programs see it. Without a profile, `info` and `wire` are the same.
#[derive(Clone)]
pub struct Presentation {
    /// The answers to the queries, with the soft NIC's own GUID, GIDs and LID.
    pub record: Record,
    /// The same as a `DeviceInfo`. Calls are checked against this value.
    pub info: DeviceInfo,
    /// The device that carries the traffic: its GIDs are IP addresses, and its limits are within the
    /// soft NIC's own.
    pub wire: DeviceInfo,
    /// Whether the device imitates an adapter.
    pub has_profile: bool,
    /// As in the settings.
    pub(crate) is_bare: bool,
}

impl Presentation {
    /// The soft NIC as itself.
    pub(crate) fn own(wire: DeviceInfo) -> Self {
        let (mut record, port) = (identity::record(), &wire.ports[0]);
        (record.gids, record.port.attr.lid) = (port.gids.clone(), identity::lid(port.addresses[0]));
        Self::identify(&mut record, port);
        Self { record, info: wire.clone(), wire, has_profile: false, is_bare: true }
    }

    /// The soft NIC as the adapter of `profile`. Without `is_bare`, the adapter is as Ferroce's hardware
    /// driver shows it, with the departures hidden that the driver works around.
    pub(crate) fn of(profile: &Profile, mut wire: DeviceInfo, is_bare: bool) -> Self {
        let (mut record, own_port) = (profile.record.clone(), &mut wire.ports[0]);
        if !is_bare {
            record.departures -= Departures::WORKED_AROUND;
            record.max_inline_data = record.max_inline_data.max(PORTABLE_INLINE_BYTES);
        }
        let mut port = record.port.describe(1, record.provider);
        own_port.mtu = own_port.mtu.min(port.mtu);
        own_port.message_bytes = port.message_bytes;
        record.gids = paths::gid_table(&record.gids, own_port);
        let attr = &mut record.port.attr;
        attr.gid_tbl_len = record
            .gids
            .iter()
            .map(|entry| i32::from(entry.index) + 1)
            .fold(attr.gid_tbl_len, i32::max);
        if port.link_layer != LinkLayer::Ethernet {
            port.lid = identity::lid(own_port.addresses[0]);
            (attr.lid, attr.sm_lid, own_port.lid) = (port.lid, attr.sm_lid.max(1), port.lid);
        }
        Self::identify(&mut record, own_port);
        (port.state, port.mtu, port.addresses) =
            (own_port.state, own_port.mtu, own_port.addresses.clone());
        (port.gids, port.pkeys) = (record.gids.clone(), record.pkeys.clone());

        let mut info = DeviceInfo::default();
        (info.name, info.kind, info.ports) = (record.name.clone(), DeviceKind::Soft, vec![port]);
        info.capabilities = Capabilities::of_device(&record.device, record.departures, false);
        info.limits = Limits::of_device(&record.device.orig_attr, record.num_comp_vectors);
        let own_inline = wire.limits.inline_bytes.unwrap_or(u32::MAX);
        info.limits.inline_bytes = Some(record.max_inline_data.min(own_inline));
        info.departures = record.departures;
        (wire.name, wire.departures) = (info.name.clone(), info.departures);
        wire.limits = within(info.limits, &wire.limits);
        Self { record, info, wire, has_profile: true, is_bare }
    }

    /// Makes this the device `index` among several.
    pub(crate) fn number(&mut self, index: usize) {
        let name = device_name(&self.record.name, index);
        (self.info.name, self.wire.name, self.record.name) = (name.clone(), name.clone(), name);
        self.info.numa_node = identity::numa_node(index);
        self.info.pci_address = Some(identity::pci_address(index));
    }

    /// Fills in what follows from the soft NIC's address and its interface.
    fn identify(record: &mut Record, wire: &PortInfo) {
        let (device, guid) = (&mut record.device, identity::guid(wire).to_be());
        (device.orig_attr.node_guid, device.orig_attr.sys_image_guid) = (guid, guid);
        device.device_cap_flags_ex |= u64::from(device.orig_attr.device_cap_flags);
        record.port.attr.active_mtu = wire.mtu.code().into();
        Self::set_state(&mut record.port, wire.state == PortState::Active);
    }

    /// Has the attributes of a port say whether the port is active.
    pub fn set_state(port: &mut ibv_port_attr_ex, is_active: bool) {
        (port.attr.state, port.attr.phys_state) = match is_active {
            true => (IBV_PORT_ACTIVE, IB_PORT_PHYS_STATE_LINK_UP),
            false => (IBV_PORT_DOWN, IB_PORT_PHYS_STATE_DISABLED),
        };
    }

    /// The port as programs see it.
    pub fn port(&self) -> &PortInfo {
        &self.info.ports[0]
    }

    /// Whether the device has any of these departures.
    pub fn departs(&self, any: Departures) -> bool {
        self.info.departures.intersects(any)
    }

    /// What the device's clock reads at `time`, by `CLOCK_MONOTONIC`.
    pub fn ticks(&self, time: Duration) -> u64 {
        let device = &self.record.device;
        (time.as_nanos() * u128::from(device.hca_core_clock) / 1_000_000) as u64
            & device.completion_timestamp_mask
    }
}

/// Lowers the limits that the soft NIC's structures depend on. A queue of CQEs can have any size.
fn within(mut limits: Limits, own: &Limits) -> Limits {
    /// The most that a known device offers, which is rxe.
    const MOST_SHARED_RECEIVES: u32 = 1 << 20;
    limits.srq_depth = limits.srq_depth.min(MOST_SHARED_RECEIVES);
    limits.queue_depth = limits.queue_depth.min(own.queue_depth);
    limits.sges = limits.sges.min(own.sges);
    limits.srq_sges = limits.srq_sges.min(own.srq_sges);
    limits.max_rd_atomic = limits.max_rd_atomic.min(own.max_rd_atomic);
    limits.max_dest_rd_atomic = limits.max_dest_rd_atomic.min(own.max_dest_rd_atomic);
    limits
}
