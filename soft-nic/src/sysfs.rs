//! The files that Linux gives every RDMA device under `/sys` and `/dev`, as the soft NIC has them.
//!
//! `ferroce run` writes this tree to a folder, and the C library redirects the paths there.

use crate::identity::{PCI_BUS, node_file, pci_address};
use crate::profile::Presentation;
use crate::shm::debug_state::Totals;
use ferroce_driver::abi::text_of_c;
use ferroce_driver::{GidType, LinkLayer, PortState};
use std::collections::HashSet;
use std::net::Ipv6Addr;

/// The file beside the tree in which processes add up the traffic of their destroyed QPs. It holds
/// a [`SharedTotals`](crate::inspect::SharedTotals) for each device.
pub const TOTALS_FILE: &str = "totals";

/// A file or a symbolic link.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// A file with these bytes.
    File(Vec<u8>),
    /// A link to this path.
    Link(String),
}

/// The counters of InfiniBand's PortCounters for events that cannot happen without a cable.
const SILENT_COUNTERS: [&str; 13] = [
    "symbol_error",
    "link_error_recovery",
    "link_downed",
    "port_rcv_errors",
    "port_rcv_remote_physical_errors",
    "port_rcv_switch_relay_errors",
    "port_xmit_discards",
    "port_xmit_constraint_errors",
    "port_rcv_constraint_errors",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "VL15_dropped",
    "port_xmit_wait",
];

/// The files in the port's folder that change while programs run.
const TRAFFIC_COUNTERS: [&str; 4] =
    ["port_xmit_data", "port_rcv_data", "port_xmit_packets", "port_rcv_packets"];
const STATES: [&str; 2] = ["state", "phys_state"];

/// Whether a file of this name may be one of [`live_files`].
pub fn is_live(file_name: &[u8]) -> bool {
    STATES
        .iter()
        .chain(&TRAFFIC_COUNTERS)
        .chain(&Totals::NAMES)
        .any(|name| name.as_bytes() == file_name)
}

/// The files whose text changes while programs run, by their paths in the port's folder.
pub fn live_files(state: PortState, totals: Totals) -> Vec<(String, String)> {
    let states = if state == PortState::Active {
        ["4: ACTIVE", "5: LinkUp"]
    } else {
        ["1: DOWN", "3: Disabled"]
    };
    // InfiniBand counts data in units of four bytes.
    let traffic =
        [totals.request_bytes / 4, totals.receive_bytes / 4, totals.requests, totals.receives];
    let counter =
        |folder| move |(name, count): (&str, u64)| (format!("{folder}/{name}"), count.to_string());
    let states =
        STATES.into_iter().zip(states).map(|(name, text)| (name.to_owned(), text.to_owned()));
    let standard = TRAFFIC_COUNTERS.into_iter().zip(traffic).map(counter("counters"));
    states
        .chain(standard)
        .chain(Totals::NAMES.into_iter().zip(totals.to_array()).map(counter("hw_counters")))
        .collect()
}

#[derive(Default)]
struct Tree(Vec<(String, Node)>);

impl Tree {
    fn text(&mut self, folder: &str, name: &str, text: impl std::fmt::Display) {
        self.0.push((format!("{folder}/{name}"), Node::File(format!("{text}\n").into())));
    }

    /// Adds a relative link to `target`, which is in the tree.
    fn link(&mut self, folder: &str, name: &str, target: &str) {
        let shared = folder
            .split('/')
            .zip(target.split('/'))
            .take_while(|(one, other)| one == other)
            .count();
        // As in sysfs, the link ends with the target's name even if the target is an ancestor.
        let shared = shared.min(target.split('/').count() - 1);
        let up = std::iter::repeat_n("..", folder.split('/').count() - shared);
        self.link_out(
            folder,
            name,
            up.chain(target.split('/').skip(shared)).collect::<Vec<_>>().join("/"),
        );
    }

    fn link_out(&mut self, folder: &str, name: &str, target: String) {
        self.0.push((format!("{folder}/{name}"), Node::Link(target)));
    }

    /// Adds the folder of a device of `class` below `parent`, and returns its path.
    fn class_device(&mut self, parent: &str, class: &str, name: &str) -> String {
        let (folder, class) = (format!("{parent}/{class}/{name}"), format!("sys/class/{class}"));
        self.link(&class, name, &folder);
        self.link(&folder, "device", parent);
        self.link(&folder, "subsystem", &class);
        folder
    }

    /// Adds the PCI function. A device that is on no NUMA node is as near to every core as to any other.
    fn pci_function(&mut self, index: usize, shown: &Presentation, cpus: usize) -> String {
        let (record, node) = (&shown.record, shown.info.numa_node);
        let is_ethernet = shown.port().link_layer == LinkLayer::Ethernet;
        let (provider, attr, address) =
            (record.provider, &record.device.orig_attr, pci_address(index));
        let of_node = |file| node_file(node?, file);
        let all_cpus = if cpus == 1 { "0".to_owned() } else { format!("0-{}", cpus - 1) };
        let (vendor, part, revision) =
            (provider.pci_vendor, attr.vendor_part_id as u16, attr.hw_ver as u8);
        let driver = provider.pci_drivers.first().unwrap_or(&provider.name);
        // The PCI class of an Ethernet or an InfiniBand controller.
        let class: u16 = if is_ethernet { 0x0200 } else { 0x0207 };
        let folder = format!("sys/devices/pci{PCI_BUS}/{address}");
        let words = (0..cpus.div_ceil(32))
            .rev()
            .map(|word| format!("{:08x}", u32::MAX >> 32usize.saturating_sub(cpus - 32 * word)));
        for (name, text) in [
            ("vendor", format!("{vendor:#06x}")),
            ("device", format!("{part:#06x}")),
            ("subsystem_vendor", format!("{vendor:#06x}")),
            ("subsystem_device", format!("{part:#06x}")),
            ("revision", format!("{revision:#04x}")),
            ("class", format!("{class:#06x}00")),
            ("irq", "0".to_owned()),
            ("enable", "1".to_owned()),
            ("resource", ["0x0000000000000000"; 3].join(" ")),
            ("numa_node", node.map_or(-1, i64::from).to_string()),
            ("local_cpulist", of_node("cpulist").unwrap_or(all_cpus)),
            ("local_cpus", of_node("cpumap").unwrap_or(words.collect::<Vec<_>>().join(","))),
            ("current_link_speed", "16.0 GT/s PCIe".to_owned()),
            ("max_link_speed", "16.0 GT/s PCIe".to_owned()),
            ("current_link_width", "16".to_owned()),
            ("max_link_width", "16".to_owned()),
            (
                "modalias",
                format!(
                    "pci:v{vendor:08X}d{part:08X}sv{vendor:08X}sd{part:08X}bc02sc{:02X}i00",
                    class as u8
                ),
            ),
            (
                "uevent",
                format!(
                    "DRIVER={driver}\nPCI_CLASS={class:X}00\nPCI_ID={vendor:04X}:{part:04X}\nPCI_SLOT_NAME={address}"
                ),
            ),
        ] {
            self.text(&folder, name, text);
        }
        // The standard header of the configuration space.
        let mut config =
            [vendor, part, 0, 0, revision.into(), class].map(u16::to_le_bytes).concat();
        config.resize(64, 0);
        self.0.push((format!("{folder}/config"), Node::File(config)));
        self.link("sys/bus/pci/devices", &address, &folder);
        self.link(&format!("sys/bus/pci/drivers/{driver}"), &address, &folder);
        self.link(&folder, "driver", &format!("sys/bus/pci/drivers/{driver}"));
        self.link_out(&folder, "subsystem", "/sys/bus/pci".to_owned());
        folder
    }

    fn port(&mut self, folder: &str, shown: &Presentation) {
        let (table, port) = (&shown.record.port, shown.port());
        let (lanes, speed, megabits) = table.rate().unwrap_or((1, "SDR", 2500));
        let link_layer =
            if port.link_layer == LinkLayer::Ethernet { "Ethernet" } else { "InfiniBand" };
        for (name, text) in [
            ("link_layer", link_layer.to_owned()),
            ("rate", format!("{} Gb/sec ({lanes}X {speed})", (lanes * megabits) as f64 / 1000.0)),
            ("cap_mask", format!("{:#010x}", table.attr.port_cap_flags)),
            ("lid", format!("{:#x}", table.attr.lid)),
            ("lid_mask_count", "0".to_owned()),
            ("sm_lid", format!("{:#x}", table.attr.sm_lid)),
            ("sm_sl", table.attr.sm_sl.to_string()),
        ] {
            self.text(folder, name, text);
        }
        for index in 0..table.attr.pkey_tbl_len.into() {
            self.text(
                folder,
                &format!("pkeys/{index}"),
                format_args!("{:#06x}", port.pkeys.get(index).unwrap_or(&0)),
            );
        }
        for index in 0..table.attr.gid_tbl_len {
            let entry = port.gids.iter().find(|entry| i32::from(entry.index) == index);
            let groups = Ipv6Addr::from(entry.map_or([0; 16], |entry| entry.gid.0)).segments();
            self.text(
                folder,
                &format!("gids/{index}"),
                groups.map(|group| format!("{group:04x}")).join(":"),
            );
            // Linux has these two files for an empty entry too, and fails every read of them.
            if let Some(entry) = entry {
                let kind = if entry.gid_type == GidType::RoceV2 { "RoCE v2" } else { "IB/RoCE v1" };
                self.text(folder, &format!("gid_attrs/types/{index}"), kind);
                entry
                    .interface
                    .iter()
                    .for_each(|name| self.text(folder, &format!("gid_attrs/ndevs/{index}"), name));
            }
        }
        SILENT_COUNTERS.iter().for_each(|name| self.text(folder, &format!("counters/{name}"), 0));
        for (name, text) in live_files(port.state, Totals::default()) {
            self.text(folder, &name, text);
        }
    }
}

/// The tree of the devices, each with its name, on a host with `cpus` processors. The paths are relative to `/`.
pub fn tree(devices: &[(String, Presentation)], cpus: usize) -> Vec<(String, Node)> {
    let (mut tree, mut paths) = (Tree::default(), HashSet::new());
    for (index, (name, shown)) in devices.iter().enumerate() {
        add_device(&mut tree, (index, name), shown, cpus);
    }
    // An interface that several devices share links to the first device.
    tree.0.retain(|(path, _)| paths.insert(path.clone()));
    tree.0
}

fn add_device(tree: &mut Tree, (index, name): (usize, &str), shown: &Presentation, cpus: usize) {
    let (record, attr) = (&shown.record, &shown.record.device.orig_attr);
    let (pci, uverbs_name) = (tree.pci_function(index, shown, cpus), format!("uverbs{index}"));
    let device = tree.class_device(&pci, "infiniband", name);
    let guid = [48, 32, 16, 0]
        .map(|shift| format!("{:04x}", (u64::from_be(attr.node_guid) >> shift) as u16))
        .join(":");
    if !record.board_id.is_empty() {
        tree.text(&device, "board_id", &record.board_id);
    }
    for (file, text) in [
        ("node_type", "1: CA"),
        ("node_desc", "Ferroce soft NIC"),
        ("node_guid", &guid),
        ("sys_image_guid", &guid),
        ("fw_ver", &text_of_c(&attr.fw_ver)),
        ("hca_type", "Ferroce"),
        ("hw_rev", &format!("{:#x}", attr.hw_ver)),
        ("uevent", &format!("NAME={name}")),
    ] {
        tree.text(&device, file, text);
    }
    tree.port(&format!("{device}/ports/1"), shown);

    // Programs check only that the device files are character devices, so those link to `/dev/null`.
    let uverbs = tree.class_device(&pci, "infiniband_verbs", &uverbs_name);
    for (file, text) in [
        ("ibdev", name),
        ("abi_version", "1"),
        ("dev", "1:3"),
        ("uevent", &format!("DEVNAME=infiniband/{uverbs_name}")),
    ] {
        tree.text(&uverbs, file, text);
    }
    tree.text("sys/class/infiniband_verbs", "abi_version", 6);
    tree.text("sys/class/misc/rdma_cm", "abi_version", 4);
    [&uverbs_name, "rdma_cm"]
        .into_iter()
        .for_each(|file| tree.link_out("dev/infiniband", file, "/dev/null".to_owned()));

    let interface = shown.wire.ports[0].gids[0].interface.as_deref().unwrap_or("lo");
    tree.link_out(&format!("{pci}/net"), interface, format!("/sys/class/net/{interface}"));
    for class in ["infiniband", "infiniband_verbs"] {
        tree.link(&format!("sys/class/net/{interface}/device"), class, &format!("{pci}/{class}"));
    }
}
