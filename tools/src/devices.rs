//! `ferroce devices`.

use crate::{screen, units};
use anyhow::Result;
use clap::Args;
use console::style;
use ferroce::{Device, DeviceInfo, DeviceKind, GidEntry, LinkLayer, PortInfo};
use ferroce_diagnostics::sysfs::{self, Identity};
use ferroce_diagnostics::{Finding, doctor, injection, traffic};
use ferroce_soft_nic::default_owner;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitCode;

const EXAMPLES: &str = "\
Examples:
  ferroce devices                list every device, and say which one programs get
  ferroce devices --counters     also list the counters that are zero
  ferroce devices --json | jq '.ports[].counters'

The exit status is 1 if an adapter cannot be used, or programs would get no device.";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Options {
    /// Also list the counters that are zero
    #[arg(long)]
    counters: bool,
    /// Print one JSON object for each device
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let (out, mut findings) = (&mut screen::report(), Vec::new());
    // List the devices even if a variable names a missing device. The error is reported last.
    let chosen = Device::open();
    let devices = ferroce::devices()?;
    for device in &devices {
        let (chosen, found) = (
            chosen.as_ref().ok().filter(|chosen| chosen.info().name == device.name),
            doctor::diagnose_device(device, &devices),
        );
        match options.json {
            true => screen::json(out, &device_json(device, chosen, &found)?)?,
            false => print(out, device, options.counters)?,
        }
        findings.extend(found);
    }
    for (name, error) in ferroce::unusable_devices() {
        let finding = Finding::of_unusable(&name, &error);
        if options.json {
            screen::json(
                out,
                &json!({ "name": name, "error": error.to_string(), "ports": [], "findings": [finding] }),
            )?;
        }
        findings.push(finding);
    }
    if !options.json {
        if let Ok(device) = &chosen {
            let (name, port, gid) = (&device.info().name, device.port().number, device.gid().index);
            screen::paragraph(
                out,
                "",
                2,
                &format!("Programs get {name} port {port}, GID {gid}, as {}", device.reason()),
            )?;
        }
        findings.extend(injection::findings());
        if !findings.is_empty() {
            screen::findings(out, &findings, "")?;
        }
    }
    chosen.map(|_| screen::verdict(&findings)).map_err(|error| anyhow::anyhow!("programs {error}"))
}

fn counters(device: &DeviceInfo, port: &PortInfo) -> io::Result<BTreeMap<String, u64>> {
    match device.kind {
        DeviceKind::Soft => traffic::soft_counters(
            port.addresses.iter().find_map(|address| default_owner(*address)).unwrap_or(0),
        ),
        _ => Ok(sysfs::counters(&device.name, port.number)),
    }
}

fn capabilities(device: &DeviceInfo) -> Vec<String> {
    device.capabilities.iter_names().map(|(name, _)| name.to_ascii_lowercase()).collect()
}

fn print(out: &mut impl Write, device: &DeviceInfo, shows_zeros: bool) -> io::Result<()> {
    let Identity { node_guid, firmware } = sysfs::identity(&device.name);
    let facts = [
        ("GUID", node_guid),
        ("firmware", firmware),
        ("PCI", device.pci_address.clone()),
        ("NUMA node", device.numa_node.map(|node| node.to_string())),
    ];
    let facts: String =
        facts.into_iter().filter_map(|(name, fact)| Some(format!(", {name} {}", fact?))).collect();
    screen::paragraph(
        out,
        &format!("{}: ", style(screen::plain(&device.name)).bold()),
        4,
        &format!("{}{facts}", device.kind),
    )?;
    print_abilities(out, device)?;
    for port in &device.ports {
        print_port(out, port)?;
        let all = counters(device, port)?;
        let shown = all.iter().filter(|(_, count)| shows_zeros || **count > 0);
        let shown: Vec<_> = shown.map(|(name, count)| format!("{name}={count}")).collect();
        let zeros = Some(all.len() - shown.len())
            .filter(|zeros| *zeros > 0)
            .map(|zeros| format!("({zeros} at zero)"));
        if !all.is_empty() {
            screen::paragraph(
                out,
                "    counters: ",
                14,
                &shown.into_iter().chain(zeros).collect::<Vec<_>>().join(" "),
            )?;
        }
    }
    writeln!(out)
}

pub(crate) fn print_abilities(out: &mut impl Write, device: &DeviceInfo) -> io::Result<()> {
    screen::paragraph(out, "  can do: ", 10, &capabilities(device).join(" "))?;
    let limits = &device.limits;
    let size = if limits.region_bytes == u64::MAX {
        "any size".to_owned()
    } else {
        units::bytes(limits.region_bytes)
    };
    let limits = format!(
        "{} QPs with {} requests of {} SGEs and {} reads in flight, {}{} CQs of {} entries, {} regions of {size}",
        limits.queue_pairs,
        limits.queue_depth,
        limits.sges,
        limits.max_rd_atomic,
        limits.inline_bytes.map(|bytes| format!("{bytes} bytes inline, ")).unwrap_or_default(),
        limits.completion_queues,
        limits.cq_entries,
        limits.regions,
    );
    screen::paragraph(out, "  limits: ", 10, &limits)
}

pub(crate) fn print_port(out: &mut impl Write, port: &PortInfo) -> io::Result<()> {
    let PortInfo { number, state, link_layer, mtu, lid, .. } = port;
    let lid = if *lid == 0 { String::new() } else { format!(", LID {lid}") };
    let gigabits = port.bits_per_second as f64 / 1e9;
    let speed = if gigabits == 0.0 { String::new() } else { format!(" {gigabits} Gb/s") };
    let state = if *state == ferroce::PortState::Active {
        style(state).green()
    } else {
        style(state).red()
    };
    writeln!(out, "  port {number}: {state}, {link_layer}{speed}, MTU {mtu}{lid}")?;
    if *link_layer != LinkLayer::Ethernet {
        let keys: Vec<_> = port.pkeys.iter().map(|key| format!("{key:#06x}")).collect();
        screen::paragraph(out, "    P_Keys: ", 12, &keys.join(" "))?;
    }
    for address in
        port.addresses.iter().filter(|ip| port.gids.iter().all(|e| e.gid.to_ip() != **ip))
    {
        writeln!(out, "    address: {address}")?;
    }
    for GidEntry { index, gid, gid_type, interface, .. } in &port.gids {
        let on = interface.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
        screen::paragraph(
            out,
            "    ",
            8,
            &format!("GID {index}: {} ({gid_type}{on})", gid.to_ip()),
        )?;
    }
    Ok(())
}

fn device_json(
    device: &DeviceInfo,
    chosen: Option<&Device>,
    findings: &[Finding],
) -> io::Result<Value> {
    let choice = |device: &Device| {
        json!({
            "port": device.port().number,
            "gid_index": device.gid().index,
            "pkey": device.pkey(),
            "addr": device.addr(),
            "reason": device.reason(),
        })
    };
    let (limits, identity) = (&device.limits, sysfs::identity(&device.name));
    let port = |port| Ok(port_json(port, counters(device, port)?));
    Ok(json!({
        "name": device.name,
        "kind": device.kind.to_string(),
        "node_guid": identity.node_guid,
        "firmware": identity.firmware,
        "numa_node": device.numa_node,
        "pci_address": device.pci_address,
        "chosen": chosen.map(choice),
        "capabilities": capabilities(device),
        "limits": {
            "queue_pairs": limits.queue_pairs,
            "queue_depth": limits.queue_depth,
            "sges": limits.sges,
            "inline_bytes": limits.inline_bytes,
            "completion_queues": limits.completion_queues,
            "cq_entries": limits.cq_entries,
            "completion_vectors": limits.completion_vectors,
            "regions": limits.regions,
            "region_bytes": limits.region_bytes,
            "read_depth": limits.max_rd_atomic,
        },
        "ports": device.ports.iter().map(port).collect::<io::Result<Value>>()?,
        "findings": findings,
    }))
}

fn port_json(port: &PortInfo, counters: BTreeMap<String, u64>) -> Value {
    let gid_json = |entry: &GidEntry| {
        json!({
            "index": entry.index,
            "gid": entry.gid.to_string(),
            "type": entry.gid_type.to_string(),
            "interface": entry.interface,
        })
    };
    json!({
        "number": port.number,
        "state": port.state.to_string(),
        "link_layer": port.link_layer.to_string(),
        "mtu": port.mtu.bytes(),
        "lid": port.lid,
        "bits_per_second": port.bits_per_second,
        "pkeys": port.pkeys,
        "addresses": port.addresses,
        "gids": port.gids.iter().map(gid_json).collect::<Value>(),
        "counters": counters,
    })
}
