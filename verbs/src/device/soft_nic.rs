//! The soft NIC's part in the choice of a device. `no_soft_nic.rs` takes this file's place in a build
//! without the soft NIC.

use super::DeviceBuilder;
use super::choice::listed;
use crate::backend::{self, Backend};
use ferroce_driver::hardware::{self, Survey};
use ferroce_driver::{DeviceInfo, Error, ErrorKind, Link, OPEN, Result, fill};
use ferroce_soft_nic as soft;
use std::env;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

/// With the `soft-nic` feature.
impl DeviceBuilder {
    /// How many devices the soft NIC has, up to 16: `soft0`, `soft1` and so on. More than one implies the soft
    /// NIC. [`device`](Self::device) or [`addr`](Self::addr) chooses among the devices.
    pub fn devices(mut self, count: usize) -> Self {
        self.soft.devices = Some(count);
        self
    }

    /// The addresses of the soft NIC's devices, one for each device.
    pub fn addrs(mut self, addrs: impl IntoIterator<Item = IpAddr>) -> Self {
        self.soft.addrs = Some(addrs.into_iter().map(|addr| addr.to_canonical()).collect());
        self
    }

    #[doc(hidden)]
    pub fn c_name(mut self, name: Option<String>) -> Self {
        self.soft.c_name = name;
        self
    }

    /// The soft NIC's link. Setting a link implies the soft NIC, unless a device is named.
    pub fn link(mut self, link: Link) -> Self {
        self.link = Some(link);
        self
    }

    /// Has the soft NIC imitate an adapter, which implies the soft NIC. `profile` is `mlx5-roce`,
    /// `mlx5-ib`, `hfi1`, `irdma`, `bnxt_re`, `qedr`, or the path of a [saved](crate::Device::to_profile)
    /// profile.
    ///
    /// ```
    /// # fn main() -> ferroce::Result<()> {
    /// let device = ferroce::Device::builder().profile("irdma").open()?;
    /// assert!(!device.info().capabilities.contains(ferroce::Capabilities::ATOMICS));
    /// # Ok(())
    /// # }
    /// ```
    pub fn profile(mut self, profile: impl Into<PathBuf>) -> Self {
        self.soft.profile = Some(profile.into());
        self
    }

    /// Takes what the program has not set from the environment.
    pub(super) fn fill_soft_settings_and_addr(&mut self) -> Result<()> {
        let soft::Config { check, profile, devices, .. } = &self.soft;
        self.has_own_soft_settings = self.soft.link(self.link).is_some()
            || check.is_some()
            || profile.is_some()
            || devices.is_some();
        if self.addr.is_none() {
            self.soft.fill_addrs()?;
        }
        fill(&mut self.link, "FERROCE_LINK", Link::from_str)?;
        self.soft.fill()?;
        self.link = self.soft.link(self.link);
        // A list of one address is for the first of the soft NIC's devices, or for an adapter.
        if let (Some(&[addr]), None | Some(1)) = (self.soft.addrs.as_deref(), self.soft.devices) {
            self.addr.get_or_insert(addr);
        }
        Ok(())
    }
}

/// The soft NIC's devices, as a program's list of devices has them.
pub(super) fn descriptions() -> Vec<DeviceInfo> {
    // A bad setting is reported by the call that opens a device.
    let own = || own_descriptions().unwrap_or_else(|| vec![soft::describe()]);
    if is_under_profile() { Vec::new() } else { own() }
}

/// The soft NIC's working devices, as the environment alone has them.
fn own_descriptions() -> Option<Vec<DeviceInfo>> {
    let settings = soft::Settings::from_env().ok()?;
    let working = settings.devices().filter(|device| !soft::has_failed(device.index));
    working.map(|device| Some(device.present().ok()?.info)).collect()
}

/// Whether the process runs under `ferroce run --profile`. libibverbs is then the soft NIC's C library,
/// and the hardware driver meets that library as it would meet the adapter.
fn is_under_profile() -> bool {
    env::var_os("FERROCE_PROFILE").is_some_and(|name| !name.is_empty())
        && soft::without_fork(hardware::is_drop_in)
}

pub(super) fn survey(name: Option<&str>) -> Survey {
    // A forked child must not inherit the locks that libibverbs takes while it loads and lists.
    let (mut survey, is_drop_in) =
        soft::without_fork(|| (hardware::survey(name), hardware::is_drop_in()));
    // With no profile, the C library's device is only a slower way to the soft NIC.
    if is_drop_in && name.is_none() && !is_under_profile() {
        return Survey::default();
    }
    if let Some(own) = is_drop_in.then(soft::Settings::from_env).and_then(Result::ok) {
        for adapter in &mut survey.adapters {
            let index = soft::find_device(&adapter.info().name, &own.names()).unwrap_or(0);
            own.device(index)
                .present()
                .into_iter()
                .for_each(|shown| adapter.assume_ipoib_address(shown.port().addresses[0]));
        }
    }
    survey
}

/// The index of the soft NIC's device that has `name`, if its first device is called `first`.
fn index_of(name: &str, first: &str, for_soft: &soft::Settings) -> Option<usize> {
    (0..for_soft.count()).find(|index| soft::device_name(first, *index).eq_ignore_ascii_case(name))
}

/// The same for the name of the imitated adapter.
fn imitated_index(name: &str, for_soft: &soft::Settings) -> Option<usize> {
    index_of(name, &for_soft.profile.as_ref()?.record.name, for_soft)
}

/// Whether the settings ask for the soft NIC itself. Refuses settings that the device `name` cannot follow.
fn wants_soft(
    settings: &DeviceBuilder,
    name: Option<&str>,
    for_soft: &soft::Settings,
) -> Result<bool> {
    let is_through_c = !settings.has_own_soft_settings && is_under_profile();
    let has_plan = for_soft.plan != soft::Plan::default();
    let Some(name) = name else {
        return Ok(!is_through_c
            && (settings.link.is_some()
                || for_soft.check.is_some()
                || for_soft.profile.is_some()
                || has_plan
                || for_soft.count() > 1));
    };
    let is_own = index_of(name, soft::NAME, for_soft).is_some();
    if is_own || is_through_c || imitated_index(name, for_soft).is_some() {
        return Ok(!is_through_c || is_own);
    }
    if let Some(index) = (1..soft::DEVICES)
        .find(|index| soft::device_name(soft::NAME, *index).eq_ignore_ascii_case(name))
    {
        let remedy = format_args!(
            "use one of: {}; or set FERROCE_DEVICES to {}",
            listed(for_soft.names()),
            index + 1
        );
        return Err(Error::new(ErrorKind::NotFound, OPEN, format_args!("there is no {name:?}"))
            .with_remedy(remedy));
    }
    // Under `ferroce run --name`, the device of that name is the C library's soft NIC, which has these settings too.
    let is_renamed =
        for_soft.c_name.as_ref().is_some_and(|first| index_of(name, first, for_soft).is_some());
    let others = [
        ("check", for_soft.check.is_some() && !is_renamed),
        ("an injected failure", has_plan && !is_renamed),
        ("profile", for_soft.profile.is_some()),
    ];
    let Some(setting) =
        settings.soft.first().or(others.iter().find(|(_, is_set)| *is_set).map(|(name, _)| *name))
    else {
        return Ok(false);
    };
    let cause = format_args!("{setting} is for {}, and the device is {name}", soft::NAME);
    Err(Error::new(ErrorKind::Unsupported, OPEN, cause).with_remedy("leave one of them out"))
}

/// The soft NIC's devices that fit the settings.
pub(super) struct Candidates {
    for_soft: soft::Settings,
    only_soft: bool,
    has_chances: bool,
    devices: Vec<soft::Settings>,
    infos: Vec<DeviceInfo>,
    /// Why the soft NIC cannot have the address that was asked for. An adapter may have the address.
    address_error: Option<Error>,
}

impl Candidates {
    pub(super) fn new(settings: &DeviceBuilder, name: Option<&str>) -> Result<Self> {
        let for_soft = settings.soft.settings(settings.addr, settings.link)?;
        let only_soft = wants_soft(settings, name, &for_soft)?;
        let named = name.and_then(|name| {
            index_of(name, soft::NAME, &for_soft).or(imitated_index(name, &for_soft))
        });
        let devices: Vec<_> = match named {
            Some(index) if only_soft => {
                let device = for_soft.device(index);
                vec![soft::Settings { addr: settings.addr.or(device.addr), ..device }]
            }
            _ => for_soft.devices().filter(|_| name.is_none()).collect(),
        };
        let (infos, address_error) =
            match devices.iter().map(|device| Ok(device.present()?.info)).collect() {
                Ok(all) => (all, None),
                Err(error) if for_soft.count() == 1 => (vec![soft::describe()], Some(error)),
                Err(error) => return Err(error),
            };
        let has_chances = settings.soft.has_chances();
        Ok(Self { for_soft, only_soft, has_chances, devices, infos, address_error })
    }

    /// Which setting rules the adapters out, if any does.
    pub(super) fn why_asked_for(&self) -> Option<&'static str> {
        let for_soft = &self.for_soft;
        self.only_soft.then(|| match () {
            _ if for_soft.profile.is_some() => "a profile was asked for",
            _ if for_soft.check.is_some() => "the checker was asked for",
            _ if for_soft.count() > 1 => "several devices of the soft NIC were asked for",
            _ if for_soft.plan != soft::Plan::default() => "an injected failure was asked for",
            _ => "a link of the soft NIC was asked for",
        })
    }

    pub(super) fn names(&self) -> impl Iterator<Item = String> {
        (0..self.for_soft.count()).map(|index| soft::device_name(soft::NAME, index))
    }

    pub(super) fn infos(&self) -> &[DeviceInfo] {
        &self.infos
    }

    pub(super) fn take_address_error(&mut self) -> Option<Error> {
        self.address_error.take()
    }

    /// Opens the candidate `index`, and adds to `reason` what a log should say of the device.
    pub(super) fn open(self, index: usize, reason: &mut Vec<String>) -> Result<backend::Device> {
        let (device, for_soft) = (soft::Device::open(&self.devices[index])?, &self.for_soft);
        let mode = device
            .is_zero_copy()
            .map(|is_zero_copy| if is_zero_copy { "zero-copy" } else { "copy" });
        reason.extend(mode.map(|mode| format!("AF_XDP is in {mode} mode")));
        reason.extend(
            self.has_chances.then(|| format!("The seed of its faults is {}", for_soft.faults.seed)),
        );
        reason.extend(
            for_soft.check.iter().map(|check| format!("The seed of its checker is {}", check.seed)),
        );
        Ok(Backend::Soft(device))
    }
}
