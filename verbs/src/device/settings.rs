//! What a program, or its user, asks of a device.

use super::Device;
use super::faults::{Wishes, parse_chance, parse_period, parse_time};
use ferroce_driver::{Error, ErrorKind, GidType, OPEN, Result, check_limit, parse_number};
use std::net::IpAddr;
use std::str::FromStr;
use std::{env, fmt};

/// How the soft NIC carries traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Link {
    /// Shared memory to this user's processes on this host, and RoCE v2 over UDP to others.
    Local,
    /// RoCE v2 over UDP, also within this host.
    Udp,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Local => "local",
            Self::Udp => "udp",
        })
    }
}

impl FromStr for Link {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, cause) = match text.trim().to_ascii_lowercase().as_str() {
            "local" => return Ok(Self::Local),
            "udp" => return Ok(Self::Udp),
            "xdp" => (ErrorKind::Unsupported, "is not in this version"),
            _ => (ErrorKind::InvalidInput, "is not a link"),
        };
        Err(Error::new(kind, "choose a link", format_args!("{text:?} {cause}"))
            .with_remedy("use local or udp"))
    }
}

/// Chooses a device. What is not set here comes from a `FERROCE_*` variable of the same name, or
/// else has a default.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceBuilder {
    pub(super) device: Option<String>,
    pub(super) addr: Option<IpAddr>,
    pub(super) link: Option<Link>,
    pub(super) gid_type: Option<GidType>,
    pub(super) pkey: Option<u16>,
    pub(super) service_level: Option<u8>,
    pub(super) traffic_class: Option<u8>,
    pub(super) faults: Wishes,
}

impl DeviceBuilder {
    /// The device's name, such as `soft0` or `mlx5_0`, and perhaps a port, as in `mlx4_0:2`. A
    /// device that is named is never swapped for another.
    pub fn device(mut self, name: impl Into<String>) -> Self {
        self.device = Some(name.into());
        self
    }

    /// The local IP address, which picks the port and the GID that have it. `0.0.0.0` picks any of
    /// IPv4, and `::` any of IPv6. The soft NIC can have any address of this host, and reaches other
    /// hosts only if it is given one.
    pub fn addr(mut self, addr: IpAddr) -> Self {
        self.addr = Some(addr);
        self
    }

    /// The soft NIC's link. It implies the soft NIC, unless a device is named.
    pub fn link(mut self, link: Link) -> Self {
        self.link = Some(link);
        self
    }

    /// The type of GID. By default RoCE v2 goes before v1.
    pub fn gid_type(mut self, gid_type: GidType) -> Self {
        self.gid_type = Some(gid_type);
        self
    }

    /// The partition, by its key and not by an index. The membership bit does not matter. By
    /// default it is the first of which the port is a full member.
    pub fn pkey(mut self, pkey: u16) -> Self {
        self.pkey = Some(pkey);
        self
    }

    /// The service level of its queue pairs and destinations, 0 to 15.
    pub fn service_level(mut self, service_level: u8) -> Self {
        self.service_level = Some(service_level);
        self
    }

    /// Their traffic class. On RoCE v2 it is four times the DSCP, plus the ECN bits.
    pub fn traffic_class(mut self, traffic_class: u8) -> Self {
        self.traffic_class = Some(traffic_class);
        self
    }

    /// Opens the device.
    pub fn open(mut self) -> Result<Device> {
        fill(&mut self.device, "FERROCE_DEVICE", String::from_str)?;
        fill(&mut self.addr, "FERROCE_ADDR", |text| text.trim_matches(['[', ']']).parse())?;
        fill(&mut self.link, "FERROCE_LINK", Link::from_str)?;
        fill(&mut self.gid_type, "FERROCE_GID_TYPE", GidType::from_str)?;
        fill(&mut self.pkey, "FERROCE_PKEY", parse_number)?;
        fill(&mut self.service_level, "FERROCE_SERVICE_LEVEL", parse_number)?;
        fill(&mut self.traffic_class, "FERROCE_TRAFFIC_CLASS", parse_number)?;
        let faults = &mut self.faults;
        fill(&mut faults.loss, "FERROCE_LOSS", parse_chance)?;
        fill(&mut faults.duplicate, "FERROCE_DUPLICATE", parse_chance)?;
        fill(&mut faults.reorder, "FERROCE_REORDER", parse_chance)?;
        fill(&mut faults.corrupt, "FERROCE_CORRUPT", parse_chance)?;
        fill(&mut faults.delay, "FERROCE_DELAY", parse_time)?;
        fill(&mut faults.partition, "FERROCE_PARTITION", parse_period)?;
        fill(&mut faults.seed, "FERROCE_SEED", parse_number)?;
        let pcap = || env::var_os("FERROCE_PCAP").filter(|path| !path.is_empty()).map(Into::into);
        faults.pcap = faults.pcap.take().or_else(pcap);
        self.link = faults.first().map(|_| Link::Udp).or(self.link);
        check_limit(OPEN, "service_level", self.service_level.unwrap_or(0), 15)?;
        self.addr = self.addr.map(|addr| addr.to_canonical());
        Device::new(self)
    }

    /// The name and the port that were asked for.
    pub(super) fn name(&self) -> Result<Option<(&str, Option<u8>)>> {
        let Some(text) = self.device.as_deref().map(str::trim).filter(|text| !text.is_empty())
        else {
            return Ok(None);
        };
        // The `rdma` command writes a port after a slash, and UCX and NCCL after a colon.
        let Some((name, port)) = text.split_once([':', '/']) else { return Ok(Some((text, None))) };
        let port = port.trim().parse().map_err(|_| {
            Error::new(ErrorKind::InvalidInput, OPEN, format_args!("{text:?} has no port number"))
                .with_remedy("name one device, as in mlx5_0 or mlx5_0:1")
        })?;
        Ok(Some((name.trim(), Some(port))))
    }
}

/// A setting that the program did not give may come from a variable. An empty one counts as unset.
fn fill<T, E: fmt::Display>(
    setting: &mut Option<T>,
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<()> {
    let text = env::var_os(name).unwrap_or_default();
    let text = text.to_string_lossy();
    if setting.is_none() && !text.trim().is_empty() {
        *setting = Some(parse(text.trim()).map_err(|error| {
            Error::new(ErrorKind::InvalidInput, OPEN, format_args!("{name} is {text:?}: {error}"))
        })?);
    }
    Ok(())
}
