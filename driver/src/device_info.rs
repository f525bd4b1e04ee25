//! What a device says about itself.

use crate::{Error, ErrorKind, Gid, Mtu, Path, QpAttributes, Result, check_limit};
use std::fmt;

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
    }
}

named! {
    /// The logical state of a port.
    PortState {
        /// No link.
        #[default]
        Down = "down",
        /// The link is up, and no subnet manager has configured it.
        Initializing = "initializing",
        /// A subnet manager is about to activate it.
        Armed = "armed",
        /// It carries traffic.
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
    /// Bytes sent inline, if the device tells.
    pub inline_bytes: Option<u32>,
    /// Completion queues.
    pub completion_queues: u32,
    /// Entries in one completion queue.
    pub cq_entries: u32,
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
    /// Its place in the table.
    pub index: u8,
    /// The address.
    pub gid: Gid,
    /// The protocol that it is for.
    pub gid_type: GidType,
    /// The network interface that it belongs to.
    pub interface: Option<String>,
}

/// One port of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// Its number, counted from 1.
    pub number: u8,
    /// Its state.
    pub state: PortState,
    /// What it is plugged into.
    pub link_layer: LinkLayer,
    /// The largest packet that it carries now.
    pub mtu: Mtu,
    /// Its LID; zero on Ethernet.
    pub lid: u16,
    /// The longest message.
    pub message_bytes: u32,
    /// Its partition keys, by index.
    pub pkeys: Vec<u16>,
    /// The entries of its GID table that are in use.
    pub gids: Vec<GidEntry>,
}

impl Default for PortInfo {
    fn default() -> Self {
        Self {
            number: 1,
            state: PortState::default(),
            link_layer: LinkLayer::default(),
            mtu: Mtu::B256,
            lid: 0,
            message_bytes: 0,
            pkeys: Vec::new(),
            gids: Vec::new(),
        }
    }
}

/// A device, its limits and its ports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name to open it by, such as `soft0`.
    pub name: String,
    /// Its family.
    pub kind: DeviceKind,
    /// What it can do.
    pub capabilities: Capabilities,
    /// The most that it allows.
    pub limits: Limits,
    /// Its ports.
    pub ports: Vec<PortInfo>,
}

/// Checks that every device makes in the same way.
#[doc(hidden)]
impl DeviceInfo {
    pub fn port(&self, operation: &'static str, number: u8) -> Result<&PortInfo> {
        self.ports.iter().find(|port| port.number == number).ok_or_else(|| {
            let cause = format_args!("{} has no port {number}", self.name);
            Error::new(ErrorKind::NotFound, operation, cause)
                .with_remedy(format_args!("use a port from 1 to {}", self.ports.len()))
        })
    }

    /// Checks a path, and returns the local GID that it starts from, if it is routed by GID.
    pub fn check_path(&self, operation: &'static str, path: &Path) -> Result<Option<&GidEntry>> {
        let port = self.port(operation, path.port)?;
        check_limit(operation, "service_level", path.service_level, 15)?;
        let Some(route) = path.global else { return Ok(None) };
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
            return Err(Error::new(ErrorKind::InvalidInput, operation, cause)
                .with_remedy("give both ends IPv4 addresses, or both IPv6"));
        }
        Ok(Some(source))
    }

    /// Checks a change to a queue pair, which is on `port` unless the change moves it.
    pub fn check_attributes(&self, port: u8, changes: &QpAttributes) -> Result<()> {
        const OPERATION: &str = "modify the queue pair";
        let port = self.port(OPERATION, changes.port.unwrap_or(port))?;
        if let Some(path) = &changes.path {
            self.check_path(OPERATION, path)?;
        }
        if let Some(mtu) = changes.path_mtu {
            check_limit(OPERATION, "path_mtu", mtu, port.mtu)?;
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
