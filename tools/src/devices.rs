//! `ferroce devices`.

use anyhow::Result;
use ferroce::{DeviceInfo, GidEntry, PortInfo};
use serde_json::{Value, json};
use std::io::{self, Write};

pub(crate) fn run(json: bool) -> Result<()> {
    let mut out = io::stdout().lock();
    for device in ferroce::devices()? {
        match json {
            true => writeln!(out, "{}", device_json(&device))?,
            false => print(&mut out, &device)?,
        }
    }
    Ok(())
}

fn capabilities(device: &DeviceInfo) -> Vec<String> {
    device.capabilities.iter_names().map(|(name, _)| name.to_ascii_lowercase()).collect()
}

fn print(out: &mut impl Write, device: &DeviceInfo) -> io::Result<()> {
    writeln!(out, "{}: {}", device.name, device.kind)?;
    writeln!(out, "  can do: {}", capabilities(device).join(" "))?;
    for port in &device.ports {
        let PortInfo { number, state, link_layer, mtu, lid, .. } = port;
        let lid = if *lid == 0 { String::new() } else { format!(", LID {lid}") };
        writeln!(out, "  port {number}: {state}, {link_layer}, MTU {mtu}{lid}")?;
        for GidEntry { index, gid, gid_type, interface, .. } in &port.gids {
            let on = interface.as_ref().map(|name| format!(" on {}", name.escape_debug()));
            let on = on.unwrap_or_default();
            writeln!(out, "    GID {index}: {} ({gid_type}{on})", gid.to_ip())?;
        }
    }
    Ok(())
}

fn device_json(device: &DeviceInfo) -> Value {
    let limits = &device.limits;
    json!({
        "name": device.name,
        "kind": device.kind.to_string(),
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
        "gids": port.gids.iter().map(gid_json).collect::<Value>(),
    })
}
