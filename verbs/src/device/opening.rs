//! Lists the devices, opens the one that the settings choose, and says why that one was chosen.

use super::DeviceBuilder;
use super::choice::{Choice, choose, is_unnumbered, listed};
use super::soft_nic::{self, Candidates, survey};
use crate::backend::{self, Backend};
use ferroce_driver::contract::Device as _;
use ferroce_driver::hardware::{Adapter, Survey};
use ferroce_driver::{DeviceInfo, Error, ErrorKind, OPEN, Result, is_on};
use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Lists this host's usable adapters, and then the soft NIC's devices. A device is listed even if
/// none of its ports is active.
///
/// The soft NIC has one device, `soft0`, unless `FERROCE_DEVICES` asks for more. `soft0` has the
/// address that `FERROCE_ADDR` gives, and its port has the state of that address's interface. Under
/// `FERROCE_PROFILE`, the soft NIC has the name and the description of the imitated adapter.
///
/// ```
/// let devices = ferroce::devices()?;
/// for info in &devices {
///     println!("{} has {} ports", info.name, info.ports.len());
/// }
/// assert!(devices.iter().any(|info| info.name == "soft0"));
/// # Ok::<(), ferroce::Error>(())
/// ```
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let adapters = survey(None).adapters.into_iter().map(|adapter| adapter.open().info().clone());
    Ok(adapters.chain(soft_nic::descriptions()).collect())
}

/// The adapters that the kernel has and this process cannot use, by name, each with the reason.
pub fn unusable_devices() -> Vec<(String, Error)> {
    survey(None).unusable
}

pub(super) fn open(settings: &DeviceBuilder) -> Result<(backend::Device, Choice, String)> {
    let (name, port) = settings.name()?.unzip();
    let mut soft = Candidates::new(settings, name)?;
    let only_soft = soft.why_asked_for().is_some();
    // The soft NIC alone needs no library loaded, and no adapter opened.
    let Survey { mut adapters, mut unusable, names } =
        if only_soft { Survey::default() } else { survey(name) };
    if let (Some(name), true) = (name, adapters.is_empty() && !only_soft) {
        return Err(unusable.pop().map(|(_, error)| error).unwrap_or_else(|| {
            let known = listed(names.iter().cloned().chain(soft.names()));
            Error::new(ErrorKind::NotFound, OPEN, format_args!("there is no {name:?}"))
                .with_remedy(format_args!("use one of: {known}"))
        }));
    }
    let choice = loop {
        let candidates: Vec<_> = adapters.iter().map(Adapter::info).chain(soft.infos()).collect();
        if candidates.is_empty() {
            let causes =
                unusable.iter().map(|(name, error)| format!(". {name}: {}", error.explanation()));
            let cause = format_args!(
                "this host has no adapter that can be used{}",
                causes.collect::<String>()
            );
            return Err(Error::new(ErrorKind::NotFound, OPEN, cause).with_remedy(
                "build the program with the soft-nic feature, or start it with `ferroce run`",
            ));
        }
        let choice = choose(&candidates, port.flatten(), settings);
        let choice = choice.map_err(|error| {
            soft.take_address_error().filter(|_| adapters.is_empty()).unwrap_or(error)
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
            format!("Passed over: port {} of {} has no IP address; give its interface an address, or name the device", port.number, info.name)
        }));
    }
    let is_adapter = choice.device < adapters.len();
    let mut reason = vec![match settings.addr {
        _ if name.is_some() => "it was named".to_owned(),
        _ if let Some(why) = soft.why_asked_for() => why.to_owned(),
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
        soft.open(choice.device - adapters.len(), &mut reason)?
    };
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
