//! The settings that choose a device, from the program or from the environment.

use super::{Device, Near};
use ferroce_driver::{
    Error, ErrorKind, GidType, Link, OPEN, Result, check_limit, fill, parse_number,
};
use std::net::IpAddr;
use std::str::FromStr;

/// Chooses a device. A setting that the program leaves out comes from the `FERROCE_*` environment
/// variable of the same name, or else has a default.
///
/// ```
/// use ferroce::{Device, GidType};
/// use std::net::{IpAddr, Ipv4Addr};
///
/// let addr = IpAddr::from(Ipv4Addr::LOCALHOST);
/// let device = Device::builder().device("soft0").addr(addr).gid_type(GidType::RoceV2).open()?;
/// assert_eq!(device.gid().gid.to_ip(), addr);
/// # Ok::<(), ferroce::Error>(())
/// ```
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
    pub(super) near: Option<Near>,
    #[cfg(feature = "soft-nic")]
    pub(super) soft: ferroce_soft_nic::Config,
    /// Whether the program itself, and not the environment, has set something that only the soft NIC has.
    #[cfg(feature = "soft-nic")]
    pub(super) has_own_soft_settings: bool,
}

impl DeviceBuilder {
    /// The device's name, such as `soft0` or `mlx5_0`, and perhaps a port, as in `mlx4_0:2`. A
    /// device that is named is never swapped for another.
    pub fn device(mut self, name: impl Into<String>) -> Self {
        self.device = Some(name.into());
        self
    }

    /// The local IP address, which picks the port and the GID that have the address. `0.0.0.0`
    /// picks any of IPv4, and `::` any of IPv6. The soft NIC can have any address of this host, and
    /// reaches other hosts only if it is given an address. [`parse_address`](crate::parse_address) finds
    /// the address on an interface or in a subnet.
    pub fn addr(mut self, addr: IpAddr) -> Self {
        self.addr = Some(addr);
        self
    }

    /// Prefers the adapter that is nearest to a NUMA node or to a PCI device, even to a faster adapter.
    /// A host with no adapter still gives the soft NIC.
    pub fn near(mut self, place: Near) -> Self {
        self.near = Some(place);
        self
    }

    /// The type of GID. By default RoCE v2 goes before v1.
    pub fn gid_type(mut self, gid_type: GidType) -> Self {
        self.gid_type = Some(gid_type);
        self
    }

    /// The partition, by its key and not by an index. The membership bit does not matter. The
    /// default is the first partition of which the port is a full member.
    pub fn pkey(mut self, pkey: u16) -> Self {
        self.pkey = Some(pkey);
        self
    }

    /// The service level of the device's queue pairs and destinations, 0 to 15.
    pub fn service_level(mut self, service_level: u8) -> Self {
        self.service_level = Some(service_level);
        self
    }

    /// The traffic class of the device's queue pairs and destinations. On RoCE v2 the class is four
    /// times the DSCP, plus the ECN bits.
    pub fn traffic_class(mut self, traffic_class: u8) -> Self {
        self.traffic_class = Some(traffic_class);
        self
    }

    /// Opens the device.
    pub fn open(mut self) -> Result<Device> {
        fill(&mut self.near, "FERROCE_NEAR", Near::from_str)?;
        fill(&mut self.device, "FERROCE_DEVICE", String::from_str)?;
        fill(&mut self.gid_type, "FERROCE_GID_TYPE", GidType::from_str)?;
        fill(&mut self.pkey, "FERROCE_PKEY", parse_number)?;
        fill(&mut self.service_level, "FERROCE_SERVICE_LEVEL", parse_number)?;
        fill(&mut self.traffic_class, "FERROCE_TRAFFIC_CLASS", parse_number)?;
        self.fill_soft_settings_and_addr()?;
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
