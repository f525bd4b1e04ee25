//! What a device says about itself.

use crate::{
    Departures, Error, ErrorKind, Gid, Mtu, Path, QpAttributes, Result, Transport, check_limit,
};
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $($(#[$attribute:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$attribute])* $variant,)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $text,)*
                })
            }
        }
    };
}

named! {
    /// The family that a device belongs to.
    DeviceKind {
        /// Ferroce's soft NIC.
        #[default]
        Soft = "soft NIC",
        /// A physical adapter.
        Adapter = "adapter",
        /// One of the kernel's devices in software: rxe or siw.
        Kernel = "kernel software",
    }
}

named! {
    /// What a port is plugged into.
    LinkLayer {
        /// Ethernet: peers are addressed by GID.
        #[default]
        Ethernet = "Ethernet",
        /// InfiniBand: peers are addressed by LID.
        InfiniBand = "InfiniBand",
        /// Omni-Path: peers are addressed by LID.
        OmniPath = "Omni-Path",
    }
}

named! {
    /// The logical state of a port.
    PortState {
        /// No link.
        #[default]
        Down = "down",
        /// The link is up, and no subnet manager has configured the port.
        Initializing = "initializing",
        /// A subnet manager is about to activate the port.
        Armed = "armed",
        /// The port carries traffic.
        Active = "active",
    }
}

named! {
    /// The protocol that a GID is for.
    GidType {
        /// InfiniBand.
        #[default]
        InfiniBand = "InfiniBand",
        /// RoCE directly over Ethernet.
        RoceV1 = "RoCE v1",
        /// RoCE over UDP.
        RoceV2 = "RoCE v2",
        /// iWARP, which runs over TCP. The GID is the port's MAC address.
        Iwarp = "iWARP",
    }
}

impl GidType {
    #[doc(hidden)]
    pub const ALL: [Self; 4] = [Self::InfiniBand, Self::RoceV1, Self::RoceV2, Self::Iwarp];
}

/// Reads `RoCE v2`, `rocev2`, `roce-v2`, `v2` and their like.
impl FromStr for GidType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut letters = text.to_ascii_lowercase();
        letters.retain(char::is_alphanumeric);
        match letters.as_str() {
            "infiniband" | "ib" => Ok(Self::InfiniBand),
            "rocev1" | "roce1" | "v1" => Ok(Self::RoceV1),
            "rocev2" | "roce2" | "v2" => Ok(Self::RoceV2),
            "iwarp" => Ok(Self::Iwarp),
            _ => {
                let cause = format_args!("{text:?} is none");
                Err(Error::new(ErrorKind::InvalidInput, "choose a GID type", cause)
                    .with_remedy("use roce-v2, roce-v1, infiniband or iwarp"))
            }
        }
    }
}

bitflags::bitflags! {
    /// What a device can do beyond reliable sends, writes and reads.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Capabilities: u64 {
        /// Unreliable connections.
        const UC = 1;
        /// Unreliable datagrams.
        const UD = 1 << 1;
        /// Compare-and-swap and fetch-and-add.
        const ATOMICS = 1 << 2;
        /// Immediate values on sends and writes.
        const IMMEDIATE = 1 << 3;
        /// Shared receive queues.
        const SRQ = 1 << 4;
        /// Type 1 memory windows.
        const WINDOW_TYPE_1 = 1 << 5;
        /// Type 2 memory windows, and their invalidation.
        const WINDOW_TYPE_2 = 1 << 6;
        /// A send that finds no receive is retried.
        const RNR_RETRY = 1 << 7;
        /// The last aligned 8 bytes of a write become visible after the rest.
        const LAST_WORD_LAST = 1 << 8;
        /// Queue pairs can connect by swapping addresses, with no listener.
        const CONNECT_BY_ADDRESS = 1 << 9;
        /// A reliable send or write completes only when the peer has accepted the message, and
        /// reports the peer's NAK. Without this capability, only a later read shows that the
        /// message has arrived.
        const REMOTE_COMPLETION = 1 << 10;
        /// A region's iova may differ from its address.
        const IOVA = 1 << 11;
        /// UD queue pairs can join multicast groups.
        const MULTICAST = 1 << 12;
        /// A send queue can be drained, in the state SQD.
        const DRAIN = 1 << 13;
        /// A completion queue can be resized.
        const RESIZE_CQ = 1 << 14;
        /// A dma-buf can be registered.
        const DMA_BUF = 1 << 15;
        /// A completion queue can record when each completion was added.
        const TIMESTAMPS = 1 << 16;
    }
}

impl Capabilities {
    #[doc(hidden)]
    pub fn of(transport: Transport) -> Self {
        match transport {
            Transport::Rc => Self::empty(),
            Transport::Uc => Self::UC,
            Transport::Ud => Self::UD,
        }
    }
}

/// The most that a device allows, for one process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Queue pairs.
    pub queue_pairs: u32,
    /// Requests in one send or receive queue.
    pub queue_depth: u32,
    /// Scatter/gather entries in one request.
    pub sges: u32,
    /// Scatter/gather entries in one RDMA read.
    pub read_sges: u32,
    /// Bytes sent inline, if the device reports a limit.
    pub inline_bytes: Option<u32>,
    /// Completion queues.
    pub completion_queues: u32,
    /// Entries in one completion queue.
    pub cq_entries: u32,
    /// Completion vectors: the interrupts over which completion queues can be spread.
    pub completion_vectors: u32,
    /// Receives in one shared receive queue.
    pub srq_depth: u32,
    /// Scatter/gather entries in one receive of a shared receive queue.
    pub srq_sges: u32,
    /// Memory regions.
    pub regions: u32,
    /// Bytes in one memory region.
    pub region_bytes: u64,
    /// Reads and atomics that one queue pair has in flight.
    pub max_rd_atomic: u8,
    /// Reads and atomics that one queue pair lets its peer have in flight.
    pub max_dest_rd_atomic: u8,
}

/// An entry of a port's GID table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// The entry's index in the table.
    pub index: u8,
    /// The address.
    pub gid: Gid,
    /// The protocol that the GID is for.
    pub gid_type: GidType,
    /// The network interface that the GID belongs to.
    pub interface: Option<String>,
}

impl GidEntry {
    #[doc(hidden)]
    pub fn new(index: u8, address: IpAddr, gid_type: GidType) -> Self {
        Self { index, gid: address.into(), gid_type, interface: None }
    }
}

/// One port of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// The port's number, counted from 1.
    pub number: u8,
    /// The port's state.
    pub state: PortState,
    /// What the port is plugged into.
    pub link_layer: LinkLayer,
    /// The largest packet that the port carries now.
    pub mtu: Mtu,
    /// The port's LID. The field is zero on Ethernet, and where an Omni-Path LID needs more than 16
    /// bits.
    pub lid: u16,
    /// The link speed. Zero means no link, or a speed that this version does not know.
    pub bits_per_second: u64,
    /// Whether every path from the port needs a [global route](Path::global), as on Ethernet.
    pub needs_global_route: bool,
    /// The longest message.
    pub message_bytes: u32,
    /// The P_Key table.
    pub pkeys: Vec<u16>,
    /// The entries of its GID table that are in use.
    pub gids: Vec<GidEntry>,
    /// The IP addresses at which the port can listen and connect.
    pub addresses: Vec<IpAddr>,
}

impl PortInfo {
    /// Refuses a port of `device` that carries no traffic.
    #[doc(hidden)]
    pub fn check_active(&self, operation: &'static str, device: &str) -> Result<()> {
        let (kind, remedy) = match (self.state, self.link_layer) {
            (PortState::Active, _) => return Ok(()),
            (_, LinkLayer::Ethernet) => {
                (ErrorKind::PortDown, "check the cable, and bring its interface up with `ip link`")
            }
            (PortState::Down, _) => (ErrorKind::PortDown, "check the cable and the switch's port"),
            (_, LinkLayer::OmniPath) => {
                (ErrorKind::NoSubnetManager, "start a fabric manager (opafm) on the fabric")
            }
            _ => (ErrorKind::NoSubnetManager, "start a subnet manager (opensm) on the fabric"),
        };
        let cause = format_args!("port {} of {device} is {}, not active", self.number, self.state);
        Err(Error::new(kind, operation, cause).with_remedy(remedy))
    }
}

impl PortInfo {
    /// Refuses an `mtu` above the port's. On Ethernet the port's MTU follows from the interface's
    /// MTU.
    #[doc(hidden)]
    pub fn check_mtu(&self, operation: &'static str, field: &str, mtu: Mtu) -> Result<()> {
        let interface = self.gids.iter().find_map(|entry| entry.interface.as_ref());
        check_limit(operation, field, mtu, self.mtu).map_err(|error| match interface {
            Some(name) if self.link_layer == LinkLayer::Ethernet && mtu <= Mtu::B4096 => {
                let (most, needed) = (self.mtu, mtu.bytes() + 104);
                error.with_remedy(format_args!(
                    "use at most {most}, or raise the MTU of the interface {name} to {needed}"
                ))
            }
            _ => error,
        })
    }
}

impl Default for PortInfo {
    fn default() -> Self {
        Self {
            number: 1,
            state: PortState::default(),
            link_layer: LinkLayer::default(),
            mtu: Mtu::B256,
            lid: 0,
            bits_per_second: 0,
            needs_global_route: false,
            message_bytes: 0,
            pkeys: Vec::new(),
            gids: Vec::new(),
            addresses: Vec::new(),
        }
    }
}

/// A device, its limits and its ports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name by which to open the device, such as `soft0`.
    pub name: String,
    /// The device's family.
    pub kind: DeviceKind,
    /// What the device can do.
    pub capabilities: Capabilities,
    /// The device's limits.
    pub limits: Limits,
    /// The device's ports.
    pub ports: Vec<PortInfo>,
    /// The NUMA node that the device is attached to, if the host has several.
    pub numa_node: Option<u32>,
    /// The device's PCI address, such as `0000:3b:00.0`. A device in software has none.
    pub pci_address: Option<String>,
    #[doc(hidden)]
    pub departures: Departures,
}

/// Checks that every device makes in the same way.
#[doc(hidden)]
impl DeviceInfo {
    pub fn require(&self, operation: &'static str, needed: Capabilities) -> Result<()> {
        let Some((name, _)) = (needed - self.capabilities).iter_names().next() else {
            return Ok(());
        };
        let cause = format_args!("{} lacks {name}", self.name);
        Err(Error::new(ErrorKind::Unsupported, operation, cause)
            .with_remedy("check the device's capabilities before you use this feature"))
    }

    pub fn port(&self, operation: &'static str, number: u8) -> Result<&PortInfo> {
        self.ports.iter().find(|port| port.number == number).ok_or_else(|| {
            let cause = format_args!("{} has no port {number}", self.name);
            Error::new(ErrorKind::NotFound, operation, cause)
                .with_remedy(format_args!("use a port from 1 to {}", self.ports.len()))
        })
    }

    /// Checks a path, and returns the local GID that the path starts from, if the path is routed by
    /// GID.
    pub fn check_path(&self, operation: &'static str, path: &Path) -> Result<Option<&GidEntry>> {
        let port = self.port(operation, path.port)?;
        check_limit(operation, "service_level", path.service_level, 15)?;
        let Some(route) = path.global else {
            if !port.needs_global_route {
                return Ok(None);
            }
            let cause = format_args!("the path lacks global (a GRH), which {} needs", self.name);
            return Err(Error::new(ErrorKind::MissingAttribute, operation, cause)
                .with_remedy("give the path a global route to the peer's GID"));
        };
        check_limit(operation, "flow_label", route.flow_label, 0xf_ffff)?;
        let Some(source) = port.gids.iter().find(|entry| entry.index == route.sgid_index) else {
            let live: Vec<_> = port.gids.iter().map(|entry| entry.index).collect();
            let cause = format_args!(
                "sgid_index is {}, where port {} of {} has no GID",
                route.sgid_index, port.number, self.name
            );
            return Err(Error::new(ErrorKind::NotFound, operation, cause)
                .with_remedy(format_args!("use one of {live:?}")));
        };
        let (from, to) = (source.gid.to_ip(), route.dgid.to_ip());
        if source.gid_type == GidType::RoceV2 && from.is_ipv4() != to.is_ipv4() {
            let cause = format_args!("the local GID {from} and dgid {to} differ in IP version");
            return Err(Error::new(ErrorKind::AddressMismatch, operation, cause)
                .with_remedy("set FERROCE_ADDR on both ends: 0.0.0.0 for IPv4, or :: for IPv6"));
        }
        Ok(Some(source))
    }

    /// Checks a change to a queue pair, which is on `port` unless the change names another port.
    pub fn check_attributes(&self, port: u8, changes: &QpAttributes) -> Result<()> {
        const OPERATION: &str = "modify the queue pair";
        let port = self.port(OPERATION, changes.port.unwrap_or(port))?;
        if let Some(path) = &changes.path {
            self.check_path(OPERATION, path)?;
        }
        // Omni-Path's ports report at most 4096, and its paths carry more.
        let is_larger = |mtu: &Mtu| port.link_layer == LinkLayer::OmniPath && *mtu > Mtu::B4096;
        if let Some(mtu) = changes.path_mtu.filter(|mtu| !is_larger(mtu)) {
            port.check_mtu(OPERATION, "path_mtu", mtu)?;
        }
        let limits = &self.limits;
        [
            ("pkey_index", changes.pkey_index, port.pkeys.len().saturating_sub(1) as u16),
            ("max_rd_atomic", changes.max_rd_atomic.map(u16::from), limits.max_rd_atomic.into()),
            (
                "max_dest_rd_atomic",
                changes.max_dest_rd_atomic.map(u16::from),
                limits.max_dest_rd_atomic.into(),
            ),
        ]
        .into_iter()
        .try_for_each(|(field, value, max)| check_limit(OPERATION, field, value.unwrap_or(0), max))
    }
}
