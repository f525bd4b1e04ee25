//! What the soft NIC says about itself in `ibv_query_device`, `ibv_query_port` and sysfs, when it has
//! no profile.

use crate::limits::{
    self, ADDRESS_HANDLES, LOOPBACKS, MULTICAST_GROUPS, PROTECTION_DOMAINS, SHARED_RECEIVE_QUEUES,
};
use ferroce_driver::abi::*;
use ferroce_driver::hardware::PORTABLE_INLINE_BYTES;
use ferroce_driver::{Gid, PortInfo, Provider, Record};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;

/// The vendor ID, which is also the start of the GUID. It is locally administered: no vendor has it.
pub(crate) const VENDOR: u32 = 0x02_fe0c;
/// The bits of an address that its LID holds.
pub(crate) const LID_MASK: u16 = 0x3fff;
/// The start of the addresses in the soft NIC's own PCI domain.
pub const PCI_BUS: &str = "fe0c:00";
const NODES: &str = "/sys/devices/system/node";

/// The soft NIC has no wire, and reports four lanes of EDR: 100 Gb/s.
const IB_WIDTH_4X: u8 = 2;
const IB_SPEED_EDR: u8 = 32;
/// The device's clock is `CLOCK_MONOTONIC`, which counts nanoseconds.
const CLOCK_KHZ: u64 = 1_000_000;

/// The node GUID, which is derived from the first GID.
pub(crate) fn guid(port: &PortInfo) -> u64 {
    let mut hasher = DefaultHasher::new();
    port.gids[0].gid.hash(&mut hasher);
    u64::from(VENDOR) << 40 | hasher.finish() >> 24
}

/// The LID of the port at `address`. The LID is derived from the address, so that another host's LID
/// is not mistaken for ours.
pub fn lid(address: IpAddr) -> u16 {
    match (LOOPBACKS.iter().position(|other| *other == address), Gid::from(address).0) {
        (Some(place), _) => place as u16 + 1,
        (None, [.., high, low]) => (LID_MASK + 1) | u16::from_be_bytes([high, low]) & LID_MASK,
    }
}

/// The loopback address of the device on this host that has `lid`.
pub fn loopback_of(lid: u16) -> Option<IpAddr> {
    LOOPBACKS.get(usize::from(lid).checked_sub(1)?).copied()
}

/// The PCI address of the device `index`.
pub(crate) fn pci_address(index: usize) -> String {
    format!("{PCI_BUS}:{index:02x}.0")
}

/// The NUMA node of the device `index`. The devices take the host's nodes in turn.
pub(crate) fn numa_node(index: usize) -> Option<u32> {
    let number =
        |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok();
    let mut nodes: Vec<u32> = fs::read_dir(NODES).ok()?.flatten().filter_map(number).collect();
    // A node of memory alone has no PCI slots.
    nodes.retain(|node| node_file(*node, "cpulist").is_some_and(|cpus| !cpus.is_empty()));
    nodes.sort_unstable();
    nodes.into_iter().cycle().nth(index)
}

pub(crate) fn node_file(node: u32, name: &str) -> Option<String> {
    Some(fs::read_to_string(format!("{NODES}/node{node}/{name}")).ok()?.trim().to_owned())
}

/// The soft NIC's answers, with no GUID, LID or state yet.
pub(crate) fn record() -> Record {
    let info = limits::describe();
    let (limits, port, count) = (info.limits, &info.ports[0], |limit: u32| limit as i32);
    let orig_attr = ibv_device_attr {
        fw_ver: c_text(env!("CARGO_PKG_VERSION")),
        max_mr_size: limits.region_bytes,
        page_size_cap: !(ferroce_driver::page_size() - 1) & u64::from(u32::MAX),
        vendor_id: VENDOR,
        vendor_part_id: 1,
        hw_ver: 1,
        max_qp: count(limits.queue_pairs),
        max_qp_wr: count(limits.queue_depth),
        device_cap_flags: IBV_DEVICE_CURR_QP_STATE_MOD
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN
            | IBV_DEVICE_MEM_MGT_EXTENSIONS
            | IBV_DEVICE_MEM_WINDOW
            | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
        max_sge: count(limits.sges),
        max_sge_rd: count(limits.read_sges),
        max_cq: count(limits.completion_queues),
        max_cqe: count(limits.cq_entries),
        max_mr: count(limits.regions),
        max_mw: count(limits.regions),
        max_pd: count(PROTECTION_DOMAINS),
        max_ah: count(ADDRESS_HANDLES),
        max_qp_rd_atom: limits.max_dest_rd_atomic.into(),
        max_qp_init_rd_atom: limits.max_rd_atomic.into(),
        max_res_rd_atom: count(limits.queue_pairs * u32::from(limits.max_dest_rd_atomic)),
        atomic_cap: IBV_ATOMIC_HCA,
        max_mcast_grp: count(MULTICAST_GROUPS),
        max_mcast_qp_attach: count(limits.queue_pairs),
        max_total_mcast_qp_attach: count(MULTICAST_GROUPS * limits.queue_pairs),
        max_srq: count(SHARED_RECEIVE_QUEUES),
        max_srq_wr: count(limits.srq_depth),
        max_srq_sge: count(limits.srq_sges),
        max_pkeys: port.pkeys.len() as u16,
        local_ca_ack_delay: 15,
        phys_port_cnt: 1,
        ..Default::default()
    };
    let attr = ibv_port_attr {
        max_mtu: port.mtu.code().into(),
        active_mtu: port.mtu.code().into(),
        // As on an adapter, the table ends with empty entries.
        gid_tbl_len: 8,
        port_cap_flags: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
        max_msg_sz: port.message_bytes,
        pkey_tbl_len: port.pkeys.len() as u16,
        max_vl_num: 1,
        active_width: IB_WIDTH_4X,
        active_speed: IB_SPEED_EDR,
        link_layer: IBV_LINK_LAYER_ETHERNET,
        flags: IBV_QPF_GRH_REQUIRED,
        ..Default::default()
    };
    Record {
        name: info.name.clone(),
        provider: Provider::named("ferroce").expect("the table has the soft NIC"),
        departures: info.departures,
        device: ibv_device_attr_ex {
            orig_attr,
            completion_timestamp_mask: u64::MAX,
            hca_core_clock: CLOCK_KHZ,
            phys_port_cnt_ex: 1,
            ..Default::default()
        },
        num_comp_vectors: limits.completion_vectors,
        board_id: "Ferroce".to_owned(),
        max_inline_data: limits.inline_bytes.unwrap_or(0),
        // Adapters allow this much in any WQE, and programs use it without asking for it.
        default_inline_data: PORTABLE_INLINE_BYTES,
        port: ibv_port_attr_ex { attr, active_speed_ex: 0 },
        gids: port.gids.clone(),
        pkeys: port.pkeys.clone(),
    }
}
