//! Translates between the GIDs and LIDs of an imitated adapter, and the IP addresses that carry the
//! traffic.
//!
//! A RoCE GID of an IP address is that address. A link-local GID and an InfiniBand GID end with a
//! port GUID, which here holds an IP address. A LID holds the low 14 bits of an address.

use super::Presentation;
use crate::identity::{self, VENDOR};
use crate::limits::default_owner;
use ferroce_driver::{
    Error, ErrorKind, Gid, GidEntry, GidType, GlobalRoute, LinkLayer, Path, PortInfo, Result,
};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The first multicast LID.
const MULTICAST_LID: u16 = 0xc000;

/// The first half of a port GUID. The second half is an IPv4 address, or 1 for `::1`.
const fn guid_start(ip_version: u8) -> [u8; 4] {
    (VENDOR << 8 | ip_version as u32).to_be_bytes()
}

/// The GID under the prefix of `like` that stands for `address`. An IPv6 address stands for itself.
fn encode(like: Gid, address: IpAddr) -> Gid {
    let guid = match address {
        IpAddr::V4(ip) => [guid_start(4), ip.octets()],
        IpAddr::V6(Ipv6Addr::LOCALHOST) => [guid_start(6), [0, 0, 0, 1]],
        IpAddr::V6(_) => return address.into(),
    };
    let mut gid = like;
    gid.0[8..].copy_from_slice(guid.as_flattened());
    gid
}

fn decode(gid: Gid) -> IpAddr {
    match gid.0.as_chunks::<4>().0 {
        [.., start, ip] if *start == guid_start(4) => Ipv4Addr::from(*ip).into(),
        [.., start, _] if *start == guid_start(6) => Ipv6Addr::LOCALHOST.into(),
        _ => gid.to_ip(),
    }
}

/// Whether the entry's GID ends with a port GUID, and so is not an IP address that packets can have.
fn has_guid(entry: &GidEntry) -> bool {
    entry.gid_type == GidType::InfiniBand || Ipv6Addr::from(entry.gid.0).is_unicast_link_local()
}

/// The wire's first address of the IP version of `like`, or else its first address.
fn first_alike(wire: &PortInfo, like: IpAddr) -> &GidEntry {
    let found = wire.gids.iter().find(|entry| entry.gid.to_ip().is_ipv4() == like.is_ipv4());
    found.unwrap_or(&wire.gids[0])
}

/// A table with the indices and the types of `recorded`, and with the soft NIC's own addresses.
pub(super) fn gid_table(recorded: &[GidEntry], wire: &PortInfo) -> Vec<GidEntry> {
    let own = |entry: &GidEntry| {
        let source = match entry.gid_type {
            GidType::InfiniBand => &wire.gids[0],
            _ if has_guid(entry) => first_alike(wire, Ipv4Addr::LOCALHOST.into()),
            _ => first_alike(wire, entry.gid.to_ip()),
        };
        let gid = if has_guid(entry) { encode(entry.gid, source.gid.to_ip()) } else { source.gid };
        let mut own = GidEntry::new(entry.index, gid.to_ip(), entry.gid_type);
        own.interface = source.interface.clone().filter(|_| entry.gid_type != GidType::InfiniBand);
        own
    };
    let has_version = |entry: &&GidEntry| {
        has_guid(entry)
            || wire.addresses.iter().any(|ip| ip.is_ipv4() == entry.gid.to_ip().is_ipv4())
    };
    let (mut table, first): (Vec<_>, _) =
        (recorded.iter().filter(has_version).map(own).collect(), &wire.gids[0]);
    // Linux adds entries for each address that an Ethernet interface gets.
    if !table.iter().any(|entry| entry.gid == first.gid) {
        for kind in [GidType::RoceV1, GidType::RoceV2] {
            let free = (0..=u8::MAX).find(|index| table.iter().all(|entry| entry.index != *index));
            if let Some(index) =
                free.filter(|_| recorded.iter().any(|entry| entry.gid_type == kind))
            {
                let mut entry = first.clone();
                (entry.index, entry.gid_type) = (index, kind);
                table.push(entry);
            }
        }
        table.sort_by_key(|entry| entry.index);
    }
    table
}

impl Presentation {
    fn has_lids(&self) -> bool {
        self.port().link_layer != LinkLayer::Ethernet
    }

    /// The address of the port that has `lid`. Other hosts must share all but the low 14 bits of this
    /// host's address.
    fn address_of(&self, lid: u16) -> Option<IpAddr> {
        let own = &self.wire.ports[0].addresses;
        let mut neighbour = Gid::from(own[0]);
        let low = u16::from_be_bytes([neighbour.0[14], neighbour.0[15]]) & !identity::LID_MASK
            | lid & identity::LID_MASK;
        neighbour.0[14..].copy_from_slice(&low.to_be_bytes());
        let neighbour = Some(neighbour.to_ip()).filter(|_| default_owner(own[0]).is_none());
        own.iter()
            .copied()
            .chain(identity::loopback_of(lid))
            .chain(neighbour)
            .find(|address| identity::lid(*address) == lid)
    }

    /// Checks a program's path, and gives the path that its traffic takes.
    pub fn wire_path(&self, operation: &'static str, path: &Path) -> Result<Path> {
        if !self.has_profile {
            return Ok(*path);
        }
        let (source, wire) = (self.info.check_path(operation, path)?, &self.wire.ports[0]);
        let by_gid = path.global.map(|route| decode(route.dgid));
        let needs_lid = self.has_lids() && !by_gid.is_some_and(|to| to.is_multicast());
        let to =
            by_gid.or_else(|| self.address_of(path.dlid)).filter(|_| !needs_lid || path.dlid != 0);
        let to = to.ok_or_else(|| {
            let cause = format_args!(
                "dlid is {}, and {} reaches no port with that LID",
                path.dlid, self.info.name
            );
            Error::new(ErrorKind::InvalidInput, operation, cause)
                .with_remedy("set dlid to the peer's LID; between hosts, set FERROCE_ADDR on both")
        })?;
        let exact = source.filter(|entry| !has_guid(entry)).map_or(to.into(), |entry| entry.gid);
        let from =
            wire.gids.iter().find(|entry| entry.gid == exact).unwrap_or(first_alike(wire, to));
        let mut route = path.global.unwrap_or(GlobalRoute::new(to.into(), 0));
        (route.dgid, route.sgid_index) = (to.into(), from.index);
        let mut path = *path;
        path.global = Some(route);
        Ok(path)
    }

    /// The reverse of `wire_path`, for a path that the connection manager or a datagram's header gives.
    pub fn shown_path(&self, mut path: Path) -> Path {
        let Some(mut route) = path.global.filter(|_| self.has_profile) else { return path };
        let (from, to) = (
            self.wire.ports[0].gids[usize::from(route.sgid_index)].gid.to_ip(),
            route.dgid.to_ip(),
        );
        let source = self.entry_for(from);
        route.sgid_index = source.index;
        if has_guid(source) && !to.is_multicast() {
            route.dgid = encode(source.gid, to);
        }
        if self.has_lids() {
            path.dlid = if to.is_multicast() { MULTICAST_LID } else { identity::lid(to) };
        }
        let is_lid_enough =
            !self.port().needs_global_route && self.address_of(path.dlid) == Some(to);
        path.global = Some(route).filter(|_| !is_lid_enough);
        path
    }

    /// The GID and the LID by which programs know the port at `address`. The LID is zero on Ethernet.
    pub fn shown_address(&self, address: IpAddr) -> (Gid, u16) {
        let like = self.entry_for(first_alike(&self.wire.ports[0], address).gid.to_ip());
        let gid = if self.has_profile && has_guid(like) {
            encode(like.gid, address)
        } else {
            address.into()
        };
        (gid, if self.has_lids() { identity::lid(address) } else { 0 })
    }

    /// The entry of the GID table by which traffic from `from` leaves.
    fn entry_for(&self, from: IpAddr) -> &GidEntry {
        let rank = |entry: &&GidEntry| {
            let (ip, is_v1) = (entry.gid.to_ip(), entry.gid_type == GidType::RoceV1);
            (ip != from, !has_guid(entry), ip.is_ipv4() != from.is_ipv4(), is_v1)
        };
        self.port().gids.iter().min_by_key(rank).expect("a port has a GID")
    }
}
