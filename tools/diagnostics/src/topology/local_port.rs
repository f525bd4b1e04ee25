//! Chooses and opens the port to walk from, and explains a failure to do either.

use super::umad::{LocalPort, OpenPort, Umad};
use anyhow::{Context, Result, anyhow, bail};
use std::path::Path;
use std::{fs, io};

const DEVICES: &str = "/sys/class/infiniband";
const MAD_NODES: &str = "/sys/class/infiniband_mad";
const IB_PORT_PHYS_STATE_DISABLED: u32 = 3;
const IB_PORT_PHYS_STATE_LINK_UP: u32 = 5;
const IB_PORT_SM_DISABLED: u32 = 1 << 10;

/// Returns the port's name, and the open port.
pub(super) fn open(wanted: Option<&str>) -> Result<(String, OpenPort)> {
    let umad = Umad::load()?;
    let ports = umad.ports();
    let port = choose(&ports, wanted.filter(|wanted| !wanted.is_empty()))?;
    let (smi, gsi) = smi_and_gsi(&ports, port)?;
    let open = umad.open(smi, gsi).map_err(|(port, error)| explain_open_failure(port, &error))?;
    Ok((name(smi), open))
}

fn name(port: &LocalPort) -> String {
    format!("{}:{}", port.device, port.number)
}

fn technology(port: &LocalPort) -> &str {
    // Omni-Path calls its link layer InfiniBand, and has management packets of its own.
    let driver = fs::read_link(Path::new(DEVICES).join(&port.device).join("device/driver"));
    match port.link_layer.as_str() {
        _ if port.device.starts_with("hfi1") || driver.is_ok_and(|d| d.ends_with("hfi1")) => {
            "Omni-Path"
        }
        "IB" => "InfiniBand",
        other => other,
    }
}

fn choose<'a>(ports: &'a [LocalPort], wanted: Option<&str>) -> Result<&'a LocalPort> {
    let list = |ports: &[&LocalPort]| {
        let each = ports.iter().map(|port| format!("{} ({})", name(port), technology(port)));
        each.collect::<Vec<_>>().join(", ")
    };
    let mut ports: Vec<_> = ports.iter().collect();
    if ports.is_empty() {
        bail!(
            "this host has no InfiniBand adapter; if one is fitted, load its driver (such as \
             mlx5_ib). RoCE, iWARP and the soft NIC have no subnet to walk"
        );
    }
    if let Some(wanted) = wanted {
        let all = list(&ports);
        ports.retain(|port| port.device == wanted || name(port) == wanted);
        if ports.is_empty() {
            bail!("there is no InfiniBand port {wanted}; set -d or FERROCE_DEVICE to one of {all}");
        }
    }
    let port = best(ports.iter().copied()).with_context(|| {
        format!(
            "no InfiniBand port among {}; walk from a host that has one. Ethernet (RoCE) has no \
             subnet to walk, and Omni-Path has opareport",
            list(&ports)
        )
    })?;
    require_link(port)
}

fn allows_manager(port: &LocalPort) -> bool {
    port.capabilities & IB_PORT_SM_DISABLED == 0
}

/// The first of the InfiniBand ports that are fittest to walk from.
fn best<'a>(ports: impl DoubleEndedIterator<Item = &'a LocalPort>) -> Option<&'a LocalPort> {
    // `max_by_key` takes the last of equals, so reverse the list. Prefer ports that allow a subnet
    // manager, since the others can seldom send directed routes.
    ports.rev().filter(|port| technology(port) == "InfiniBand").max_by_key(|port| {
        (port.physical_state == IB_PORT_PHYS_STATE_LINK_UP, allows_manager(port), port.state)
    })
}

/// Returns the ports that have the SMI (QP0) and the GSI (QP1) of the `chosen` port.
///
/// A multi-plane port is two devices. The adapter's own device has only the GSI, and sets
/// IsSMDisabled. The other device has only the SMI, with a port for each plane. As in libibumad's
/// `umad_get_smi_gsi_pairs`, which older versions lack, two devices are a pair if the first port
/// GUID of each is the same.
fn smi_and_gsi<'a>(
    ports: &'a [LocalPort],
    chosen: &'a LocalPort,
) -> Result<(&'a LocalPort, &'a LocalPort)> {
    let first_guid = |device: &str| {
        ports.iter().find(|port| port.device == device && port.guid != 0).map(|port| port.guid)
    };
    let guid = first_guid(&chosen.device);
    let partners = ports.iter().filter(|port| {
        port.device != chosen.device
            && allows_manager(port) != allows_manager(chosen)
            && guid.is_some()
            && first_guid(&port.device) == guid
    });
    Ok(match best(partners) {
        None => (chosen, chosen),
        Some(gsi) if allows_manager(chosen) => (chosen, gsi),
        Some(smi) => (require_link(smi)?, chosen),
    })
}

fn require_link(port: &LocalPort) -> Result<&LocalPort> {
    match port.physical_state {
        // Port 0 is a switch's own, and has no cable.
        _ if port.number == 0 => Ok(port),
        IB_PORT_PHYS_STATE_LINK_UP => Ok(port),
        IB_PORT_PHYS_STATE_DISABLED => {
            bail!("{} is disabled; enable it with ibportstate", name(port))
        }
        _ => bail!("{} is down; check its cable, and the port at the other end", name(port)),
    }
}

/// Explains why a port did not open. libibumad returns the same error for several causes, which the
/// device files distinguish.
fn explain_open_failure(port: &LocalPort, error: &io::Error) -> anyhow::Error {
    let name = name(port);
    let serves_it = |node: &fs::DirEntry| {
        let says = |file, text: &str| {
            fs::read_to_string(node.path().join(file)).is_ok_and(|said| said.trim() == text)
        };
        node.file_name().to_string_lossy().starts_with("umad")
            && says("ibdev", &port.device)
            && says("port", &port.number.to_string())
    };
    let Some(node) = fs::read_dir(MAD_NODES).into_iter().flatten().flatten().find(serves_it) else {
        return anyhow!("the kernel offers no management access to {name}; run `modprobe ib_umad`");
    };
    let file = Path::new("/dev/infiniband").join(node.file_name());
    let Err(error) = fs::File::options().read(true).write(true).open(&file) else {
        return anyhow!("{name} refuses management packets: {error}; {}", refusal_remedy(port));
    };
    let remedy = match error.kind() {
        io::ErrorKind::PermissionDenied => {
            "run this as root, or let this user read and write the device file"
        }
        _ => "in a container, add --device /dev/infiniband",
    };
    anyhow!("{name} needs {}: {error}; {remedy}", file.display())
}

fn refusal_remedy(port: &LocalPort) -> String {
    let physical = "if the device is a virtual function, walk from the physical function";
    if allows_manager(port) {
        return physical.to_owned();
    }
    format!(
        "{physical}; if it is a multi-plane port, give it an SMI device with `rdma dev add smi0 \
         type SMI parent {}`",
        port.device
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_of_the_best_infiniband_ports_is_chosen_and_others_are_refused_with_the_cause() {
        let ports = [
            ("hfi1_0", 1, "InfiniBand", 4, IB_PORT_PHYS_STATE_LINK_UP),
            ("roce", 1, "Ethernet", 4, IB_PORT_PHYS_STATE_LINK_UP),
            ("a", 1, "InfiniBand", 1, 2),
            ("a", 2, "InfiniBand", 2, IB_PORT_PHYS_STATE_LINK_UP),
            ("b", 1, "InfiniBand", 4, IB_PORT_PHYS_STATE_LINK_UP),
            ("c", 1, "IB", 4, IB_PORT_PHYS_STATE_LINK_UP),
            ("c", 2, "IB", 1, IB_PORT_PHYS_STATE_DISABLED),
        ]
        .map(|(device, number, link_layer, state, physical_state)| LocalPort {
            device: device.into(),
            number,
            guid: 0,
            link_layer: link_layer.into(),
            state,
            physical_state,
            capabilities: 0,
            pkeys: Vec::new(),
        });
        for (ports, wanted, expected) in [
            (&ports[..], None, "b:1"),
            (&ports, Some("a"), "a:2"),
            (&ports, Some("c:1"), "c:1"),
            (&ports, Some("a:1"), "a:1 is down"),
            (&ports, Some("c:2"), "c:2 is disabled"),
            (&ports, Some("a:3"), "there is no InfiniBand port a:3"),
            (&ports[..2], None, "no InfiniBand port among hfi1_0:1 (Omni-Path), roce:1 (Ethernet)"),
            (&[], None, "this host has no InfiniBand adapter"),
        ] {
            let said = choose(ports, wanted).map_or_else(|error| error.to_string(), name);
            assert_eq!(said.split(';').next(), Some(expected));
        }
    }

    const GSI_ONLY: u32 = IB_PORT_SM_DISABLED;

    /// Each row is a device, a port's number, its GUID, its capabilities, and whether it is up.
    fn table(rows: &[(&str, i32, u64, u32, bool)]) -> Vec<LocalPort> {
        let port = |&(device, number, guid, capabilities, is_up): &(&str, _, _, _, _)| LocalPort {
            device: device.into(),
            number,
            guid,
            link_layer: "InfiniBand".into(),
            state: if is_up { 4 } else { 1 },
            physical_state: if is_up { IB_PORT_PHYS_STATE_LINK_UP } else { 2 },
            capabilities,
            pkeys: Vec::new(),
        };
        rows.iter().map(port).collect()
    }

    fn pair(ports: &[LocalPort], wanted: Option<&str>) -> String {
        match choose(ports, wanted).and_then(|port| smi_and_gsi(ports, port)) {
            Ok((smi, gsi)) => format!("{} {}", name(smi), name(gsi)),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn either_device_of_a_multi_plane_port_leads_to_both() {
        let ports = table(&[
            ("mlx5_0", 1, 0xa, GSI_ONLY, true),
            ("mlx5_1", 1, 0xb, GSI_ONLY, true),
            ("mlx5_2", 1, 0xc, GSI_ONLY, true),
            ("smi0", 1, 0xb, 0, false),
            ("smi0", 2, 0xb, 0, true),
            ("smi0", 3, 0, 0, true),
            ("smi1", 1, 0xa, 0, true),
            ("smi1", 2, 0xa, 0, true),
            ("smi2", 1, 0xc, 0, false),
        ]);
        for (wanted, expected) in [
            (None, "smi0:2 mlx5_1:1"),
            (Some("mlx5_0"), "smi1:1 mlx5_0:1"),
            (Some("mlx5_1:1"), "smi0:2 mlx5_1:1"),
            (Some("smi1"), "smi1:1 mlx5_0:1"),
            (Some("smi1:2"), "smi1:2 mlx5_0:1"),
            (Some("smi0:3"), "smi0:3 mlx5_1:1"),
            (Some("smi0:1"), "smi0:1 is down"),
            (Some("mlx5_2"), "smi2:1 is down"),
        ] {
            assert_eq!(pair(&ports, wanted).split(';').next(), Some(expected));
        }
    }

    #[test]
    fn any_other_port_has_both_interfaces_itself() {
        let mut ports = table(&[
            ("dual", 1, 0xa, 0, true),
            ("dual", 2, 0xb, GSI_ONLY, true),
            ("twin", 1, 0xa, 0, true),
            ("virtual", 1, 0xc, GSI_ONLY, true),
            ("no_guid", 1, 0, 0, true),
            ("virtual_no_guid", 1, 0, GSI_ONLY, true),
            ("roce", 1, 0xc, 0, true),
        ]);
        ports[6].link_layer = "Ethernet".into();
        for wanted in ["dual:1", "virtual:1", "no_guid:1", "virtual_no_guid:1"] {
            assert_eq!(pair(&ports, Some(wanted)), format!("{wanted} {wanted}"));
        }
    }

    #[test]
    fn a_port_that_may_lack_its_smi_device_is_told_how_to_add_it() {
        let ports = table(&[("mlx5_0", 1, 0xa, GSI_ONLY, true), ("mlx5_1", 1, 0xb, 0, true)]);
        assert!(refusal_remedy(&ports[0]).ends_with("type SMI parent mlx5_0`"));
        assert!(!refusal_remedy(&ports[1]).contains("SMI"));
    }
}
