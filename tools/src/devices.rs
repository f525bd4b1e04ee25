//! `ferroce devices`.

use anyhow::Result;
use ferroce::{Device, DeviceInfo, GidEntry, LinkLayer, PortInfo};
use serde_json::{Value, json};
use std::io::{self, Write};

pub(crate) fn run(json: bool) -> Result<()> {
    let mut out = io::stdout().lock();
    // A variable that names a device which is not there must not hide those that are.
    let chosen = Device::open();
    for device in ferroce::devices()? {
        let chosen = chosen.as_ref().ok().filter(|chosen| chosen.info().name == device.name);
        match json {
            true => writeln!(out, "{}", device_json(&device, chosen))?,
            false => print(&mut out, &device)?,
        }
    }
    for (name, error) in ferroce::unusable_devices() {
        match json {
            true => writeln!(
                out,
                "{}",
                json!({ "name": name, "error": error.to_string(), "ports": [] })
            )?,
            false => writeln!(out, "{}: {error}", name.escape_debug())?,
        }
    }
    match chosen {
        Ok(_) if json => {}
        Ok(device) => {
            let (name, port, gid) = (&device.info().name, device.port().number, device.gid().index);
            let place = format!("{} port {port}, GID {gid}", name.escape_debug());
            writeln!(out, "\nPrograms get {place}, as {}", device.reason())?;
        }
        Err(error) => eprintln!("ferroce: programs {error}"),
    }
    Ok(())
}

fn capabilities(device: &DeviceInfo) -> Vec<String> {
    device.capabilities.iter_names().map(|(name, _)| name.to_ascii_lowercase()).collect()
}

fn print(out: &mut impl Write, device: &DeviceInfo) -> io::Result<()> {
    writeln!(out, "{}: {}", device.name.escape_debug(), device.kind)?;
    writeln!(out, "  can do: {}", capabilities(device).join(" "))?;
    for port in &device.ports {
        let PortInfo { number, state, link_layer, mtu, lid, .. } = port;
        let lid = if *lid == 0 { String::new() } else { format!(", LID {lid}") };
        let gigabits = port.bits_per_second as f64 / 1e9;
        let speed = if gigabits == 0.0 { String::new() } else { format!(" {gigabits} Gb/s") };
        writeln!(out, "  port {number}: {state}, {link_layer}{speed}, MTU {mtu}{lid}")?;
        if *link_layer != LinkLayer::Ethernet {
            let keys: Vec<_> = port.pkeys.iter().map(|key| format!("{key:#06x}")).collect();
            writeln!(out, "    P_Keys: {}", keys.join(" "))?;
        }
        for address in
            port.addresses.iter().filter(|ip| port.gids.iter().all(|e| e.gid.to_ip() != **ip))
        {
            writeln!(out, "    address: {address}")?;
        }
        for GidEntry { index, gid, gid_type, interface, .. } in &port.gids {
            let on = interface.as_ref().map(|name| format!(" on {}", name.escape_debug()));
            let on = on.unwrap_or_default();
            writeln!(out, "    GID {index}: {} ({gid_type}{on})", gid.to_ip())?;
        }
    }
    Ok(())
}

fn device_json(device: &DeviceInfo, chosen: Option<&Device>) -> Value {
    let choice = |device: &Device| {
        json!({
            "port": device.port().number,
            "gid_index": device.gid().index,
            "pkey": device.pkey(),
            "addr": device.addr(),
            "reason": device.reason(),
        })
    };
    let limits = &device.limits;
    json!({
        "name": device.name,
        "kind": device.kind.to_string(),
        "chosen": chosen.map(choice),
        "capabilities": capabilities(device),
        "limits": {
            "queue_pairs": limits.queue_pairs,
            "queue_depth": limits.queue_depth,
            "sges": limits.sges,
            "inline_bytes": limits.inline_bytes,
            "cq_entries": limits.cq_entries,
            "regions": limits.regions,
            "region_bytes": limits.region_bytes,
            "read_depth": limits.max_rd_atomic,
        },
        "ports": device.ports.iter().map(port_json).collect::<Value>(),
    })
}

fn port_json(port: &PortInfo) -> Value {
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
    })
}
