//! This host's IP addresses, and the setting that names one: the address itself, an interface or a subnet.

use ipnet::IpNet;
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use std::io;
use std::net::{IpAddr, Ipv4Addr};

/// An address of this host.
#[derive(Clone, Debug)]
pub struct LocalAddress {
    /// The address.
    pub address: IpAddr,
    /// The name of the address's interface.
    pub name: String,
    /// The name, or an alias for the address such as `eth0:1`.
    label: String,
    /// Whether the interface is up, and has a carrier.
    pub is_up: bool,
}

impl LocalAddress {
    /// All of this host's addresses.
    pub fn list() -> io::Result<Vec<Self>> {
        let convert = |entry: InterfaceAddress| {
            let address = entry.address?;
            let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
            Some(Self {
                address: v4.or(address.as_sockaddr_in6().map(|address| address.ip().into()))?,
                name: entry.interface_name.split(':').next()?.to_owned(),
                label: entry.interface_name,
                // `IFF_RUNNING` may come up to a second after the carrier.
                is_up: entry
                    .flags
                    .intersects(InterfaceFlags::IFF_LOWER_UP | InterfaceFlags::IFF_RUNNING),
            })
        };
        Ok(getifaddrs()?.filter_map(convert).collect())
    }
}

/// Reads an IP address, with or without brackets, or `localhost`. The name of an interface, such as
/// `eth0`, or a subnet, such as `192.0.2.0/24`, gives this host's address there. IPv4 goes before IPv6,
/// and a link-local address comes last.
pub fn parse_address(text: &str) -> Result<IpAddr, &'static str> {
    choose(text, || LocalAddress::list().unwrap_or_default())
}

/// Reads a list of such addresses, with commas between them: one for each device.
pub fn parse_addresses(text: &str) -> Result<Vec<IpAddr>, &'static str> {
    let items = text.split([',', ';']).flat_map(str::split_whitespace);
    let all = items.map(parse_address).collect::<Result<Vec<_>, _>>()?;
    match all.iter().enumerate().any(|(index, address)| all[..index].contains(address)) {
        true => Err("two devices cannot have the same address"),
        false => Ok(all),
    }
}

fn choose(text: &str, list: impl FnOnce() -> Vec<LocalAddress>) -> Result<IpAddr, &'static str> {
    let text = text.trim().replace(['[', ']'], "");
    if text.eq_ignore_ascii_case("localhost") {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    if let Ok(address) = text.parse::<IpAddr>() {
        return Ok(address.to_canonical());
    }
    let (subnet, mut all) = (text.parse::<IpNet>().ok(), list());
    // `ip address` prints an address with the prefix length of its subnet.
    if let Some(own) =
        all.iter().find(|one| subnet.is_some_and(|subnet| subnet.addr() == one.address))
    {
        return Ok(own.address);
    }
    all.retain(|one| subnet.map_or(one.label == text, |subnet| subnet.contains(&one.address)));
    if all.iter().any(|one| one.is_up) {
        all.retain(|one| one.is_up);
    }
    let rank = |one: &&LocalAddress| match one.address {
        IpAddr::V4(ip) => (ip.is_link_local(), false),
        IpAddr::V6(ip) => (ip.is_unicast_link_local(), true),
    };
    match (all.iter().min_by_key(rank), subnet) {
        (Some(best), _) if all.iter().all(|one| one.name == best.name) => Ok(best.address),
        (Some(_), _) => Err(
            "several of this host's interfaces are in that subnet; name one, or a smaller subnet",
        ),
        (None, Some(_)) => {
            Err("this host has no address in that subnet; `ip -brief address` lists its addresses")
        }
        (None, None) => Err(
            "this host has no interface of that name with an address; write an interface such as eth0, \
             an address such as 192.0.2.1, or a subnet such as 192.0.2.0/24; `ip -brief address` lists them",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(text: &str) -> Result<String, &'static str> {
        let all = [
            ("eth0", "fe80::1", true),
            ("eth0", "fd00::1", true),
            ("eth0", "10.1.0.7", true),
            ("eth0:1", "10.1.0.8", true),
            ("eth1", "10.2.0.7", true),
            ("eth2", "10.2.0.9", false),
            ("ib0.8001", "fe80::2", true),
            ("ib0.8001", "fd01::2", true),
        ];
        let interface = |(label, address, is_up): (&str, &str, bool)| {
            let name = label.split(':').next().unwrap().to_owned();
            LocalAddress { address: address.parse().unwrap(), name, label: label.to_owned(), is_up }
        };
        choose(text, || all.map(interface).into()).map(|address| address.to_string())
    }

    #[test]
    fn an_interface_or_a_subnet_gives_this_hosts_address_there() {
        for (text, address) in [
            (" eth0\r\n", "10.1.0.7"),
            ("eth0:1", "10.1.0.8"),
            ("eth2", "10.2.0.9"),
            ("ib0.8001", "fd01::2"),
            ("10.1.0.0/16", "10.1.0.7"),
            ("10.1.0.8/24", "10.1.0.8"),
            ("10.1.0.200/24", "10.1.0.7"),
            ("10.2.0.0/24", "10.2.0.7"),
            ("[fd00::]/64", "fd00::1"),
            ("[fd02::5]", "fd02::5"),
        ] {
            assert_eq!(chosen(text).as_deref(), Ok(address), "{text}");
        }
    }

    #[test]
    fn what_gives_no_address_or_several_is_refused_with_the_cause() {
        for (text, cause) in [
            ("10.0.0.0/8", "several"),
            ("10.3.0.0/16", "no address in that subnet"),
            ("eth9", "no interface"),
            ("10.1.0.7:4791", "an address such as"),
            ("10.1.0.0/33", "a subnet such as"),
        ] {
            assert!(chosen(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
