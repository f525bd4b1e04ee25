//! The settings of one open device, and the device that they describe.

use crate::check::CheckSettings;
use crate::core::event_queue::EventQueue;
use crate::inject::{Plan, schedule};
use crate::injected_event::Condition;
use crate::limits::{NAME, default_owner, describe_device, device_name};
use crate::link::faults::Faults;
use crate::link::xdp;
use crate::path::{DevicePath, Nic, OpenDevice};
use crate::profile::{Presentation, Profile};
use crate::roce::packet::MOST_OVERHEAD;
use crate::sys::Interface;
use ferroce_driver::{
    Departures, DeviceInfo, Error, ErrorKind, Event, Mtu, OPEN, PortState, Result,
};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

/// How to open the soft NIC.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Which of the process's devices this is.
    pub index: usize,
    /// The address that each of the process's devices was given, if the process has several devices.
    pub all_addrs: Vec<Option<IpAddr>>,
    /// The name that the C library gives the first device, in place of the device's own.
    pub c_name: Option<String>,
    /// The failures that are scheduled for the process.
    pub plan: Plan,
    /// An address of this host, at which other hosts can reach the device. Loopback is always there.
    pub addr: Option<IpAddr>,
    /// Whether the traffic goes as packets even within this host. The faults and the capture need that.
    pub packets: bool,
    /// Whether packets to other hosts go through AF_XDP. That needs `addr` and `packets`.
    pub xdp: bool,
    /// What happens to the device's packets.
    pub faults: Faults,
    /// The file that the packets are captured to.
    pub pcap: Option<PathBuf>,
    /// The checker's settings, if the checker is on.
    pub check: Option<CheckSettings>,
    /// The adapter to imitate.
    pub profile: Option<Arc<Profile>>,
    /// Whether programs meet all of that adapter's departures, as they do through libibverbs. Otherwise
    /// the adapter behaves as it does through Ferroce's hardware driver.
    pub is_bare: bool,
}

/// The departures that change which requests complete. The checker keeps its own account of that.
const UNCHECKABLE: Departures = Departures::RESET_KEEPS_RECEIVES
    .union(Departures::LATE_SENDS_STAY)
    .union(Departures::LATE_RECEIVES_STAY)
    .union(Departures::LATE_RECEIVES_NEED_TRANSITION)
    .union(Departures::LATE_FLUSH_IS_SILENT)
    .union(Departures::DELETES_SHARED_CQES)
    .union(Departures::KEEPS_CQES)
    .union(Departures::KEPT_CQES_DANGLE)
    .union(Departures::ARMING_IGNORES_OLD_CQES);

/// Describes the soft NIC at the settings' address, whose GID comes first.
fn describe_with(settings: &Settings) -> Result<DeviceInfo> {
    let mut info = describe_device(settings.index);
    let port = &mut info.ports[0];
    let Some(addr) =
        settings.addr.filter(|addr| !addr.is_unspecified() && !port.addresses.contains(addr))
    else {
        return Ok(info);
    };
    let Some(interface) = Interface::with(addr) else {
        let all: Vec<_> = Interface::all().iter().map(|one| one.address.to_string()).collect();
        return Err(Error::new(
            ErrorKind::NotFound,
            OPEN,
            format_args!("{addr} is not an address of this host"),
        )
        .with_remedy(match all.is_empty() {
            true => "this host has no address; bring an interface up".to_owned(),
            false => format!("the addresses are: {}", all.join(", ")),
        }));
    };
    let bytes = interface
        .mtu()
        .map_err(|error| Error::system(OPEN, "reading the interface's MTU", error))?;
    let overhead = if addr.is_ipv4() { 20 } else { 40 } + 8 + MOST_OVERHEAD;
    let fitting = (1..=if settings.xdp { xdp::LARGEST_MTU } else { port.mtu }.code())
        .rev()
        .filter_map(Mtu::from_code)
        .find(|mtu| mtu.bytes() as usize + overhead <= bytes);
    port.mtu = fitting.unwrap_or(Mtu::B256);
    if !interface.is_up || fitting.is_none() {
        port.state = PortState::Down;
    }
    let mut entry = port.gids[0].clone();
    (entry.gid, entry.interface) = (addr.into(), Some(interface.name));
    port.gids.insert(0, entry);
    port.gids.iter_mut().zip(0..).for_each(|(entry, index)| entry.index = index);
    port.addresses.insert(0, addr);
    Ok(info)
}

impl Settings {
    /// How many devices the process has.
    pub fn count(&self) -> usize {
        self.all_addrs.len().max(1)
    }

    /// The same settings, for the process's device `index`.
    #[must_use]
    pub fn device(&self, index: usize) -> Self {
        Self {
            index,
            addr: self.all_addrs.get(index).copied().unwrap_or(self.addr),
            ..self.clone()
        }
    }

    /// The settings of each of the process's devices.
    pub fn devices(&self) -> impl Iterator<Item = Self> {
        (0..self.count()).map(|index| self.device(index))
    }

    /// The names of the process's devices in the C library.
    pub fn names(&self) -> Vec<String> {
        let of_profile = self.profile.as_ref().map(|profile| &profile.record.name);
        let first = self.c_name.as_ref().or(of_profile).map_or(NAME, String::as_str);
        (0..self.count()).map(|index| device_name(first, index)).collect()
    }

    /// Describes the device as this process has it now, without starting it.
    pub fn present(&self) -> Result<Presentation> {
        self.present_in(schedule::condition_of(self.index))
    }

    pub(super) fn present_in(&self, condition: Condition) -> Result<Presentation> {
        let mut wire = describe_with(self)?;
        if !condition.is_port_active() {
            wire.ports[0].state = PortState::Down;
        }
        let mut shown = match &self.profile {
            Some(profile) => Presentation::of(profile, wire, self.is_bare),
            None => Presentation::own(wire),
        };
        if self.check.is_some() && shown.has_profile {
            shown.wire.departures -= UNCHECKABLE;
        }
        if self.count() > 1 {
            shown.number(self.index);
        }
        Ok(shown)
    }

    pub(super) fn open(
        &self,
        nic: &Arc<Nic>,
        info: DeviceInfo,
        events: Arc<EventQueue<Event>>,
    ) -> Result<OpenDevice> {
        let addr = self.addr.filter(|_| default_owner(info.ports[0].addresses[0]).is_none());
        let mut path = DevicePath::new(nic, self.index, addr);
        if self.xdp {
            path.use_xdp(nic, self.addr)?;
        }
        if self.packets {
            path.use_packets(nic, &self.faults, self.pcap.as_deref())?;
        }
        let condition =
            Condition::default().with_interface(info.ports[0].state == PortState::Active);
        nic.control
            .debug
            .devices
            .iter()
            .zip(self.names())
            .for_each(|(record, name)| record.name.set(&name));
        Ok(OpenDevice {
            nic: nic.clone(),
            info,
            events,
            shortcuts: nic.paths.shortcuts,
            path,
            index: self.index,
            condition: condition.0.into(),
            has_counted_calls: false.into(),
            on_stale_key: Default::default(),
        })
    }
}
