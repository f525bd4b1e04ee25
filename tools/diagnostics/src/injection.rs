//! Injects events into running processes, and reports what has been injected.

use crate::Finding;
use crate::explain::{all_nics, is_descendant};
use anyhow::{Context, Result, bail};
use ferroce::{InjectedEvent, QpNumber};
use ferroce_soft_nic::find_device;
use ferroce_soft_nic::inspect::{Device, Nic};
use std::collections::BTreeSet;
use std::io;

/// Injects `event` into this user's processes, or into `pid` and its descendants. Gives a line for each process.
pub fn inject(
    event: InjectedEvent,
    device: Option<&str>,
    pid: Option<u32>,
    qp: Option<QpNumber>,
) -> Result<Vec<String>> {
    let mut nics = all_nics()?;
    nics.retain(|nic| {
        nic.takes_injections()
            && pid.is_none_or(|pid| nic.pid == pid || is_descendant(nic.pid, pid))
    });
    if nics.is_empty() {
        let whom = pid.map_or("no process".to_owned(), |pid| {
            format!("neither process {pid} nor a descendant")
        });
        bail!(
            "{whom} has the soft NIC open as this user in this network namespace; `ferroce top` lists the processes"
        );
    }
    let names = |nic: &Nic| Vec::from_iter(nic.devices.iter().map(|device| device.name.clone()));
    let known = Vec::from_iter(nics.iter().flat_map(names).collect::<BTreeSet<_>>());
    let device = match (device, &known[..]) {
        (Some(device), _) => device,
        (None, [only]) => only,
        _ => bail!("name a device with -d: {}", known.join(", ")),
    };
    let targets = Vec::from_iter(
        nics.iter().filter_map(|nic| Some((nic, find_device(device, &names(nic)).ok()?))),
    );
    if targets.is_empty() {
        bail!("there is no device {device:?}; use one of: {}", known.join(", "));
    }
    let mut lines = Vec::new();
    for (nic, index) in targets {
        let (pid, name) = (nic.pid, &nic.name);
        if qp.is_some_and(|qp| nic.qp(qp).is_none_or(|qp| qp.device != index)) {
            continue;
        }
        match nic.inject(index, event, qp) {
            Err(error) if has_gone(&error) => continue,
            result => {
                result.with_context(|| format!("cannot inject into process {pid} ({name})"))?
            }
        }
        let when = if nic.is_stopped { ", once the stopped process continues" } else { "" };
        lines.push(format!(
            "{event} on {} in process {pid} ({name}){when}",
            nic.devices[index].name
        ));
    }
    match (lines.is_empty(), qp) {
        (true, Some(qp)) => {
            bail!("{device} has no queue pair {qp}; `ferroce top` shows the QP numbers")
        }
        (true, None) => bail!("the processes have closed the soft NIC meanwhile"),
        _ => Ok(lines),
    }
}

fn has_gone(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound};
    matches!(error.kind(), BrokenPipe | ConnectionRefused | ConnectionReset | NotFound)
}

/// What has been injected into a device and has not been undone.
pub(crate) fn describe(device: &Device) -> Option<String> {
    let calls =
        (device.failed_calls > 0).then(|| format!("failed calls ({})", device.failed_calls));
    device
        .injected
        .iter()
        .map(InjectedEvent::to_string)
        .chain(calls)
        .reduce(|all, next| format!("{all}, {next}"))
}

/// A finding for each of the process's devices that has an injected failure.
pub(crate) fn findings_of(nic: &Nic) -> impl Iterator<Item = Finding> {
    nic.devices.iter().filter_map(|device| {
        let (pid, name) = (nic.pid, &device.name);
        let undo = [(InjectedEvent::PortDown, InjectedEvent::PortUp), (InjectedEvent::Stall, InjectedEvent::Resume)];
        let remedy = undo.iter().find(|(event, _)| device.injected.contains(event)).map_or(
            "nothing, if a test has asked for this; otherwise look at FERROCE_INJECT and FERROCE_FAIL".to_owned(),
            |(_, undo)| format!("`ferroce inject {undo} -d {name} --pid {pid}` undoes this"),
        );
        let cause = format!("failures have been injected: {}", describe(device)?);
        Some(Finding::fault("injected", format_args!("{name} in process {pid} ({})", nic.name), cause, remedy))
    })
}

/// The injected failures of all running processes, as advice: a new process is not affected.
pub fn findings() -> Vec<Finding> {
    all_nics().unwrap_or_default().iter().flat_map(findings_of).map(Finding::into_advice).collect()
}
