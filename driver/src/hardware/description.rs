//! Turns an adapter's device, port and GID attributes into a `DeviceInfo`.

use super::context::Context;
use super::discovery::{kernel_driver, sysfs_file};
use crate::abi::*;
use crate::{
    Capabilities, DeviceInfo, DeviceKind, Error, ErrorKind, Gid, GidEntry, GidType, Limits, OPEN,
    PortInfo, Provider, Record, Result,
};
use nix::net::if_::if_indextoname;
use std::net::IpAddr;
use std::sync::Arc;
use std::{fs, io};

/// Fills in the context's `info`, `table` and `provider`.
pub(super) fn describe(context: &mut Context, device: &ibv_device) -> Result<()> {
    let name = text_of_c(&device.name);
    if ![IBV_TRANSPORT_IB, IBV_TRANSPORT_IWARP].contains(&device.transport_type) {
        let cause = format_args!("{name} has no reliable connections, as EFA and usNIC have none");
        return Err(Error::new(ErrorKind::Unsupported, OPEN, cause));
    }
    let failed = |call, error| Error::system(OPEN, &format!("{call} on {name}"), error);
    let table = context.query_device().map_err(|error| failed("ibv_query_device", error))?;
    let provider = Provider::of(kernel_driver(&name).as_deref(), table.orig_attr.vendor_id);
    (context.table, context.provider) = (table, provider);

    let ports = (1..=table.orig_attr.phys_port_cnt).map(|number| port(context, number));
    // SAFETY: the context is open.
    let imitated = unsafe { context.verbs.imitated_departures(context.get()) };
    let departures = provider.departures() | imitated;
    let is_software = provider != Provider::UNKNOWN && provider.pci_drivers.is_empty();
    let read = |file| fs::read_to_string(sysfs_file(&name, file)).unwrap_or_default();
    let uevent = read("device/uevent");
    context.info = DeviceInfo {
        kind: if is_software { DeviceKind::Kernel } else { DeviceKind::Adapter },
        capabilities: Capabilities::of_device(&table, departures, context.is_iwarp),
        // SAFETY: the context is open.
        limits: Limits::of_device(&table.orig_attr, unsafe { (*context.get()).num_comp_vectors }
            as u32),
        ports: ports.collect::<Result<_, _>>().map_err(|error| failed("ibv_query_port", error))?,
        // A host with a single NUMA node reports -1.
        numa_node: read("device/numa_node").trim().parse().ok(),
        pci_address: uevent
            .lines()
            .find_map(|line| line.strip_prefix("PCI_SLOT_NAME="))
            .map(Into::into),
        departures,
        name,
    };
    Ok(())
}

pub(super) fn record(context: &Arc<Context>, number: u8) -> Result<Record> {
    const OPERATION: &str = "record the device";
    let (info, (default_inline_data, max_inline_data)) =
        (&context.info, super::trials::inline_data(context)?);
    let PortInfo { gids, pkeys, .. } = info.port(OPERATION, number)?.clone();
    let board_id = fs::read_to_string(sysfs_file(&info.name, "board_id")).unwrap_or_default();
    Ok(Record {
        name: info.name.clone(),
        provider: context.provider,
        departures: info.departures,
        device: context.table,
        num_comp_vectors: info.limits.completion_vectors,
        board_id: board_id.trim().to_owned(),
        max_inline_data,
        default_inline_data,
        port: context
            .query_port(number)
            .map_err(|e| Error::system(OPERATION, "ibv_query_port", e))?,
        gids,
        pkeys,
    })
}

impl Context {
    /// An entry of the GID table as it is now, unless the entry is unused.
    pub(super) fn live_gid(&self, port: u8, index: u8) -> Option<GidEntry> {
        let (mut entry, size) = (ibv_gid_entry::default(), size_of::<ibv_gid_entry>());
        let query = self.verbs._ibv_query_gid_ex;
        // SAFETY: the context is open, and the entry has that size.
        let code = unsafe { query(self.get(), port.into(), index.into(), &mut entry, 0, size) };
        // InfiniBand's unused entries have the subnet's prefix, and no GUID.
        let is_used = entry.gid.raw[8..] != [0; 8]
            || (entry.gid.raw != [0; 16] && (self.is_iwarp || entry.ndev_ifindex != 0));
        (code == 0 && is_used).then_some(())?;
        let gid_type = match entry.gid_type {
            _ if self.is_iwarp => GidType::Iwarp,
            IBV_GID_TYPE_ROCE_V2 => GidType::RoceV2,
            IBV_GID_TYPE_ROCE_V1 => GidType::RoceV1,
            // rdma-core has reported RoCE v1 under InfiniBand's type too.
            _ if self.query_port(port).ok()?.attr.link_layer == IBV_LINK_LAYER_ETHERNET => {
                GidType::RoceV1
            }
            _ => GidType::InfiniBand,
        };
        let interface = if_indextoname(entry.ndev_ifindex).ok();
        let interface = interface.map(|name| name.to_string_lossy().into_owned());
        let interface = interface.filter(|name| !name.is_empty());
        Some(GidEntry { index, gid: Gid(entry.gid.raw), gid_type, interface })
    }
}

pub(super) fn port(context: &Context, number: u8) -> io::Result<PortInfo> {
    let table = context.query_port(number)?;
    let pkey = |index: u16| {
        let mut key = 0;
        // SAFETY: the context is open.
        unsafe { (context.verbs.ibv_query_pkey)(context.get(), number, index.into(), &mut key) };
        u16::from_be(key)
    };
    // A path names its GID in one byte.
    let indices = (0..=u8::MAX).take(table.attr.gid_tbl_len.max(0) as usize);
    let gids: Vec<_> = indices.filter_map(|index| context.live_gid(number, index)).collect();
    let mut pkeys: Vec<_> = (0..table.attr.pkey_tbl_len).map(pkey).collect();
    pkeys.truncate(pkeys.iter().rposition(|key| key & 0x7fff != 0).map_or(0, |last| last + 1));
    Ok(PortInfo {
        addresses: addresses(&gids),
        pkeys,
        gids,
        ..table.describe(number, context.provider)
    })
}

/// The IP addresses by which the connection manager reaches a port with these GIDs.
fn addresses(gids: &[GidEntry]) -> Vec<IpAddr> {
    let mut all = Vec::new();
    for entry in gids {
        let gid = hex::encode(entry.gid.0);
        match entry.gid_type {
            // The link address of IP over InfiniBand ends with the port's GUID.
            GidType::InfiniBand => all.extend(of_interfaces(|link| link.ends_with(&gid[16..]))),
            // An iWARP GID starts with the MAC address.
            GidType::Iwarp => all.extend(of_interfaces(|link| link == &gid[..12])),
            _ => all.push(entry.gid.to_ip()),
        }
    }
    // A link-local address means nothing without its interface.
    all.retain(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    let mut seen = std::collections::HashSet::new();
    all.retain(|ip| seen.insert(*ip));
    all.sort_by_key(IpAddr::is_ipv6);
    all
}

/// The addresses of the interfaces whose link address, in hexadecimal digits, is `wanted`.
fn of_interfaces(wanted: impl Fn(&str) -> bool) -> Vec<IpAddr> {
    let address = |entry: nix::ifaddrs::InterfaceAddress| {
        let ip = super::cm_id::socket_address(&entry.address?)?.ip();
        // A label such as `ib0:1` is not an interface of its own.
        let name = entry.interface_name.split(':').next()?;
        let link = fs::read_to_string(format!("/sys/class/net/{name}/address")).ok()?;
        wanted(&link.trim().replace(':', "")).then_some(ip)
    };
    nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(address).collect()
}
