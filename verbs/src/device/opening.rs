//! Lists the devices, opens the one that the settings choose, and says why that one was chosen.

use super::DeviceBuilder;
use super::choice::{Choice, choose, is_unnumbered, listed};
use crate::backend::{self, Backend};
use ferroce_driver::contract::Device as _;
use ferroce_driver::hardware::{self, Adapter, Survey};
use ferroce_driver::{DeviceInfo, Error, ErrorKind, OPEN, Result, is_on};
use ferroce_soft_nic as soft;
use std::env;
use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// The devices that can be used once a port is active: this host's adapters, and then `soft0`,
/// with as many more as `FERROCE_DEVICES` asks for. `soft0` has the address that `FERROCE_ADDR` gives, and the state of that address's interface.
/// Under `FERROCE_PROFILE`, the soft NIC has the name and the description of that adapter.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    // A bad setting is reported by the call that opens a device.
    let soft = own_descriptions().unwrap_or_else(|| vec![soft::describe()]);
    let adapters = survey(None).adapters.into_iter().map(|adapter| adapter.open().info().clone());
    Ok(adapters.chain(soft.into_iter().filter(|_| !is_under_profile())).collect())
}

/// The adapters that the kernel has and this process cannot use, by name, each with the reason.
pub fn unusable_devices() -> Vec<(String, Error)> {
    survey(None).unusable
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

fn survey(name: Option<&str>) -> Survey {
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

pub(super) fn open(settings: &DeviceBuilder) -> Result<(backend::Device, Choice, String)> {
    let (name, port) = settings.name()?.unzip();
    let for_soft = settings.soft.settings(settings.addr, settings.link)?;
    let only_soft = wants_soft(settings, name, &for_soft)?;
    // The soft NIC alone needs no library loaded, and no adapter opened.
    let Survey { mut adapters, mut unusable, names } =
        if only_soft { Survey::default() } else { survey(name) };
    let named = name
        .and_then(|name| index_of(name, soft::NAME, &for_soft).or(imitated_index(name, &for_soft)));
    let mut soft_devices: Vec<_> = match named {
        Some(index) if only_soft => {
            let device = for_soft.device(index);
            vec![soft::Settings { addr: settings.addr.or(device.addr), ..device }]
        }
        _ => for_soft.devices().filter(|_| name.is_none()).collect(),
    };
    let (soft_info, mut foreign_addr) =
        match soft_devices.iter().map(|device| Ok(device.present()?.info)).collect() {
            Ok(all) => (all, None),
            Err(error) if for_soft.count() == 1 => (vec![soft::describe()], Some(error)),
            Err(error) => return Err(error),
        };
    if let (Some(name), true) = (name, adapters.is_empty() && !only_soft) {
        return Err(unusable.pop().map(|(_, error)| error).unwrap_or_else(|| {
            let known =
                listed(names.iter().cloned().chain(
                    (0..for_soft.count()).map(|index| soft::device_name(soft::NAME, index)),
                ));
            Error::new(ErrorKind::NotFound, OPEN, format_args!("there is no {name:?}"))
                .with_remedy(format_args!("use one of: {known}"))
        }));
    }
    let choice = loop {
        let candidates: Vec<_> = adapters.iter().map(Adapter::info).chain(&soft_info).collect();
        let choice = choose(&candidates, port.flatten(), settings);
        let choice = choice.map_err(|error| {
            foreign_addr.take().filter(|_| adapters.is_empty()).unwrap_or(error)
        })?;
        match adapters
            .get(choice.device)
            .filter(|_| name.is_none())
            .map(|adapter| adapter.try_out(choice.port.number))
        {
            Some(Err(error)) => {
                unusable.push((adapters.remove(choice.device).info().name.clone(), error))
            }
            _ => break choice,
        }
    };

    let mut others: Vec<_> =
        unusable.iter().map(|(name, error)| format!("{name}: {}", error.explanation())).collect();
    others.extend(
        choice.unfit_ports.iter().map(|error| format!("Passed over: {}", error.explanation())),
    );
    for info in adapters.iter().map(Adapter::info).filter(|_| !is_unnumbered(&choice.port)) {
        let ports = info
            .ports
            .iter()
            .filter(|port| is_unnumbered(port) && port.check_active(OPEN, "").is_ok());
        others.extend(ports.map(|port| {
            format!("Passed over: port {} of {} has no IP address; give its interface one, or name the device", port.number, info.name)
        }));
    }
    let is_adapter = choice.device < adapters.len();
    let mut reason = vec![match settings.addr {
        _ if name.is_some() => "it was named".to_owned(),
        _ if for_soft.profile.is_some() => "a profile was asked for".to_owned(),
        _ if for_soft.check.is_some() => "the checker was asked for".to_owned(),
        _ if for_soft.count() > 1 => "several devices of the soft NIC were asked for".to_owned(),
        _ if for_soft.plan != soft::Plan::default() => {
            "an injected failure was asked for".to_owned()
        }
        _ if only_soft => "a link of the soft NIC was asked for".to_owned(),
        Some(addr) if !addr.is_unspecified() => format!("it has the address {addr}"),
        _ if is_adapter && let Some(near) = &settings.near => {
            format!("it has the best active port near {near}")
        }
        _ if is_adapter => "it has the best active port".to_owned(),
        _ if names.is_empty() => "this host has no RDMA adapter".to_owned(),
        _ => {
            warn_of_fallback(&others);
            "no adapter can be used".to_owned()
        }
    }];
    let backend = if is_adapter {
        Backend::Hardware(adapters.swap_remove(choice.device).open())
    } else {
        let device = soft::Device::open(&soft_devices.swap_remove(choice.device - adapters.len()))?;
        let mode = device
            .is_zero_copy()
            .map(|is_zero_copy| if is_zero_copy { "zero-copy" } else { "copy" });
        reason.extend(mode.map(|mode| format!("AF_XDP is in {mode} mode")));
        Backend::Soft(device)
    };
    reason.extend(
        settings
            .soft
            .has_chances()
            .then(|| format!("The seed of its faults is {}", for_soft.faults.seed)),
    );
    reason.extend(
        for_soft.check.iter().map(|check| format!("The seed of its checker is {}", check.seed)),
    );
    Ok((backend, choice, [reason, others].concat().join(". ")))
}

/// Says, once in a process, that the default choice has passed over the host's adapters. The program
/// would otherwise just be slow, or fail to reach other hosts.
fn warn_of_fallback(causes: &[String]) {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if !is_on("FERROCE_QUIET") && !IS_DONE.swap(true, Relaxed) {
        let causes = causes.join(". ").replace(char::is_control, " ");
        _ = writeln!(
            io::stderr(),
            "ferroce: using the soft NIC, as no adapter can be used. {causes}"
        );
    }
}
