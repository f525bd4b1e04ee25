//! Finding and opening a device.

use crate::backend::{self, Backend, dispatch};
use crate::{CompletionChannel, CompletionQueue, ProtectionDomain, raw};
use ferroce_driver::contract::Device as _;
use ferroce_driver::{DeviceInfo, Error, ErrorKind, Event, GidEntry, PortInfo, Result};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

const OPEN: &str = "open a device";

/// The devices that can be opened.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    Ok(vec![ferroce_soft_nic::describe()])
}

/// How the soft NIC carries traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Link {
    /// Shared memory, between processes of one user on one host.
    Local,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Local => "local",
        })
    }
}

impl FromStr for Link {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, cause) = match text.trim().to_ascii_lowercase().as_str() {
            "local" => return Ok(Self::Local),
            "udp" | "xdp" => (ErrorKind::Unsupported, "is not in this version"),
            _ => (ErrorKind::InvalidInput, "is not a link"),
        };
        Err(Error::new(kind, "choose a link", format_args!("{text:?} {cause}"))
            .with_remedy("use local"))
    }
}

/// Chooses a device. What is not set here comes from a `FERROCE_*` variable of the same name, or
/// else has a default.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceBuilder {
    device: Option<String>,
    addr: Option<IpAddr>,
    link: Option<Link>,
}

impl DeviceBuilder {
    /// The device's name, such as `soft0`. A device that is named is never swapped for another.
    pub fn device(mut self, name: impl Into<String>) -> Self {
        self.device = Some(name.into());
        self
    }

    /// The local IP address to use. It must be one of the port's GIDs.
    pub fn addr(mut self, addr: IpAddr) -> Self {
        self.addr = Some(addr);
        self
    }

    /// The soft NIC's link.
    pub fn link(mut self, link: Link) -> Self {
        self.link = Some(link);
        self
    }

    /// Opens the device.
    pub fn open(self) -> Result<Device> {
        let name =
            or_variable(self.device, "FERROCE_DEVICE", |text| Ok::<_, Error>(text.to_owned()))?;
        let addr = or_variable(self.addr, "FERROCE_ADDR", |text| {
            text.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>()
        })?;
        let link = or_variable(self.link, "FERROCE_LINK", Link::from_str)?.unwrap_or(Link::Local);
        if let Some(name) =
            name.filter(|name| !name.trim().eq_ignore_ascii_case(ferroce_soft_nic::NAME))
        {
            let known: Vec<_> = devices()?.into_iter().map(|device| device.name).collect();
            return Err(Error::new(
                ErrorKind::NotFound,
                OPEN,
                format_args!("there is no {name:?}"),
            )
            .with_remedy(format_args!("use one of: {}", known.join(", "))));
        }
        let backend = Backend::Soft(ferroce_soft_nic::Device::open()?);
        let info = dispatch!(&backend, device => device.info());
        let port = info.ports[0].clone();
        let gid = choose_gid(info, &port, addr)?;
        Ok(Device(Arc::new(Opened { backend, port, gid, link: Some(link) })))
    }
}

/// A setting that the program did not give may come from a variable. An empty one counts as unset.
fn or_variable<T, E: fmt::Display>(
    given: Option<T>,
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>> {
    let text = env::var_os(name).unwrap_or_default();
    let text = text.to_string_lossy();
    if given.is_some() || text.trim().is_empty() {
        return Ok(given);
    }
    parse(text.trim()).map(Some).map_err(|error| {
        Error::new(ErrorKind::InvalidInput, OPEN, format_args!("{name} is {text:?}: {error}"))
    })
}

fn choose_gid(info: &DeviceInfo, port: &PortInfo, addr: Option<IpAddr>) -> Result<GidEntry> {
    let wanted = |entry: &&GidEntry| addr.is_none_or(|addr| entry.gid == addr.into());
    port.gids.iter().find(wanted).cloned().ok_or_else(|| {
        let have: Vec<_> = port.gids.iter().map(|entry| entry.gid.to_ip().to_string()).collect();
        let addr = addr.map(|addr| addr.to_string()).unwrap_or_default();
        Error::new(ErrorKind::NotFound, OPEN, format_args!("{} has no address {addr}", info.name))
            .with_remedy(format_args!("use one of: {}", have.join(", ")))
    })
}

/// An open device. Clones share it.
///
/// Its descriptor is readable while an asynchronous [`Event`] waits.
#[derive(Clone)]
pub struct Device(Arc<Opened>);

struct Opened {
    backend: backend::Device,
    port: PortInfo,
    gid: GidEntry,
    link: Option<Link>,
}

impl Device {
    /// Opens the default device, or the one that `FERROCE_DEVICE` names.
    pub fn open() -> Result<Self> {
        Self::builder().open()
    }

    /// Starts choosing a device.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder::default()
    }

    /// Its name, capabilities, limits and ports, as they were when it was opened.
    pub fn info(&self) -> &DeviceInfo {
        dispatch!(self.backend(), device => device.info())
    }

    /// The port that its queue pairs use.
    pub fn port(&self) -> &PortInfo {
        &self.0.port
    }

    /// The GID that its queue pairs use.
    pub fn gid(&self) -> &GidEntry {
        &self.0.gid
    }

    /// The link, if this is the soft NIC.
    pub fn link(&self) -> Option<Link> {
        self.0.link
    }

    /// Creates a protection domain, within which memory and queue pairs can be used together.
    pub fn protection_domain(&self) -> Result<ProtectionDomain> {
        ProtectionDomain::new(self)
    }

    /// Creates a completion queue. Its queue pairs' depths may add up to `entries`.
    pub fn completion_queue(&self, entries: u32) -> Result<CompletionQueue> {
        Ok(CompletionQueue::new(raw::CompletionQueue::new(self, entries, None)?))
    }

    /// Creates a channel, for waiting on many completion queues or in an event loop.
    pub fn completion_channel(&self) -> Result<CompletionChannel> {
        CompletionChannel::new(self)
    }

    /// Takes the oldest asynchronous event, waiting up to `timeout` for one.
    pub fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        dispatch!(self.backend(), device => device.next_event(timeout))
    }

    pub(crate) fn backend(&self) -> &backend::Device {
        &self.0.backend
    }

    /// What turns this device's `vendor_err` codes into words.
    pub(crate) fn explainer(&self) -> fn(u32) -> Option<&'static str> {
        fn of<D: ferroce_driver::contract::Device>(_: &D) -> fn(u32) -> Option<&'static str> {
            D::explain
        }
        dispatch!(self.backend(), device => of(device))
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        dispatch!(self.backend(), device => device.as_fd())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.info().name).finish()
    }
}
