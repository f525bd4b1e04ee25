//! The checks of this host: for each device, from the kernel's modules up to a transfer between two
//! processes.

use super::CheckReport;
use crate::partner::Partner;
use crate::{Finding, sysfs};
use ferroce::{
    Device, DeviceBuilder, DeviceInfo, DeviceKind, Error, ErrorKind, GidType, Link, LinkLayer,
    Listener, PortInfo, PortState,
};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use std::fs;
use std::process::Command;

/// Less locked memory than this stops most programs.
const MIN_LOCKED_BYTES: u64 = 256 << 20;
/// Linux's long-standing default for `net.core.rmem_max`. A smaller buffer holds few packets.
const DEFAULT_RMEM_MAX: u64 = 212_992;
const SOCKET_BUFFERS: &str = "socket buffers";

/// Checks the device `only`, or all devices. `second` returns the command that starts a
/// [`Partner`].
pub fn check_host(
    settings: &DeviceBuilder,
    only: Option<&str>,
    second: impl Fn() -> Command,
) -> ferroce::Result<CheckReport> {
    let (only, port) = only
        .map(|text| {
            text.split_once([':', '/'])
                .map_or((text, None), |(name, port)| (name, port.trim().parse::<u8>().ok()))
        })
        .unzip();
    let is_wanted = |name: &str| only.is_none_or(|only| only.trim().eq_ignore_ascii_case(name));
    let (mut devices, mut unusable) = (ferroce::devices()?, ferroce::unusable_devices());
    let has_adapters =
        !unusable.is_empty() || devices.iter().any(|device| device.kind != DeviceKind::Soft);
    devices.retain(|device| is_wanted(&device.name));
    devices.iter_mut().for_each(|device| {
        device.ports.retain(|one| port.flatten().is_none_or(|port| port == one.number))
    });
    unusable.retain(|(name, _)| is_wanted(name));

    let mut report = CheckReport::default();
    let adapters: Vec<_> =
        devices.iter().filter(|device| device.kind != DeviceKind::Soft).collect();
    report.software(&adapters, &unusable, only.is_none());
    report.ports(&devices);
    let injected = crate::injection::findings();
    if !injected.is_empty() {
        report.record("injected failures", "found in running processes", injected);
    }
    let chosen = settings.clone().open();
    let failure = chosen.as_ref().err().map(|error| {
        Finding::of_error(
            only.unwrap_or("the settings"),
            error,
            "bad-setting",
            "check the flags and the FERROCE_* variables",
        )
    });
    let choice = |device: &Device| {
        format!("programs get {} port {}", device.info().name, device.port().number)
    };
    report.record(
        "settings",
        chosen.as_ref().map_or("programs get no device".to_owned(), choice),
        failure,
    );
    if let Ok(device) = &chosen {
        report.check_udp_port(device);
    }
    for device in &devices {
        for port in
            device.ports.iter().filter(|port| port.state == PortState::Active && chosen.is_ok())
        {
            let name = if device.ports.len() > 1 {
                format!("{}:{}", device.name, port.number)
            } else {
                device.name.clone()
            };
            match settings.clone().device(format!("{}:{}", device.name, port.number)).open() {
                Ok(device) if device.link().is_some() => {
                    report.soft_nic(settings, device, has_adapters, &second)
                }
                Ok(device) => report.adapter(&name, device, second()),
                // The settings name an address or a fault that applies only to another device.
                Err(error)
                    if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Unsupported) =>
                {
                    _ = report.record(
                        format_args!("transfer on {name}"),
                        "not tried: the settings do not fit this device",
                        None,
                    );
                }
                Err(error) => {
                    _ = report.record_transfer(
                        format_args!("transfer on {name}"),
                        &name,
                        Err(error.into()),
                    )
                }
            }
        }
    }
    Ok(report)
}

/// Finds what is wrong with a device's ports.
///
/// A port that is down is probably unused, and so is only advice, if this device or any adapter in
/// `among` has an active port. Other adapters count because each port of a card is often a device
/// of its own.
pub fn diagnose_device(device: &DeviceInfo, among: &[DeviceInfo]) -> Vec<Finding> {
    let adapters = among.iter().filter(|other| other.kind == DeviceKind::Adapter).chain([device]);
    let has_active =
        adapters.flat_map(|one| &one.ports).any(|port| port.state == PortState::Active);
    let judge = |port: &PortInfo| {
        let subject = format!("{} port {}", device.name, port.number);
        if let Err(error) = port.check_active("", &device.name) {
            let finding = Finding::of_error(&device.name, &error, "port-down", "");
            return Some(Finding {
                subject,
                ..if has_active && port.state == PortState::Down {
                    finding.into_advice()
                } else {
                    finding
                }
            });
        }
        let interface =
            port.gids.iter().find_map(|entry| entry.interface.as_deref()).unwrap_or("INTERFACE");
        if port.link_layer == LinkLayer::Ethernet && port.addresses.is_empty() {
            let remedy = format_args!(
                "give the port's interface an IP address: `ip addr add ADDRESS/PREFIX dev {interface}`"
            );
            return Some(Finding::fault(
                "no-address",
                subject,
                "the port has no GID with an IP address that other hosts can reach",
                remedy,
            ));
        }
        (!port.gids.is_empty() && port.gids.iter().all(|entry| entry.gid_type == GidType::RoceV1)).then(|| {
            let cause = "its GIDs are all for RoCE v1, which no router forwards and no RoCE v2 peer answers";
            Finding::fault("no-roce-v2", subject, cause, "turn RoCE v2 on in the adapter's driver, if the adapter supports RoCE v2").into_advice()
        })
    };
    device.ports.iter().filter_map(judge).collect()
}

impl CheckReport {
    fn software(
        &mut self,
        adapters: &[&DeviceInfo],
        unusable: &[(String, Error)],
        scans_bus: bool,
    ) {
        let mut findings: Vec<_> =
            unusable.iter().map(|(name, error)| Finding::of_unusable(name, error)).collect();
        findings.extend(sysfs::driverless().into_iter().filter(|_| scans_bus).map(
            |(address, module)| {
                let remedy = format_args!(
                    "run `modprobe {module}`; if the module is loaded already, look at `dmesg`"
                );
                Finding::fault(
                    "module-missing",
                    format_args!("the adapter at PCI {address}"),
                    "the kernel has created no RDMA device for this adapter",
                    remedy,
                )
            },
        ));
        if adapters.is_empty() && findings.is_empty() {
            self.record("adapters", "none; soft0 needs no library, module or permission", None);
            return;
        }
        let names: Vec<_> = adapters.iter().map(|adapter| &*adapter.name).collect();
        for (check, codes) in [
            ("modules", &["module-missing"][..]),
            ("library", &["library-missing"]),
            ("providers", &["provider-missing"]),
            ("permissions", &["permission-denied", "device-file-missing"]),
        ] {
            let found: Vec<_> =
                findings.extract_if(.., |finding| codes.contains(&finding.code)).collect();
            let subjects: Vec<_> = found.iter().map(|finding| &*finding.subject).collect();
            match (&subjects[..], &names[..]) {
                ([], []) => {}
                ([], _) => {
                    _ = self.record(check, format_args!("present for {}", names.join(", ")), None)
                }
                _ => _ = self.record(check, format!("missing for {}", subjects.join(", ")), found),
            }
        }
        if !findings.is_empty() {
            self.record("adapters", "some adapters cannot be used", findings);
        }
    }

    fn ports(&mut self, devices: &[DeviceInfo]) {
        for device in devices.iter().filter(|device| device.kind != DeviceKind::Soft) {
            let describe = |port: &PortInfo| match (port.state, port.link_layer) {
                (PortState::Active, LinkLayer::Ethernet) => {
                    format!("{} is active, with {} GIDs", port.number, port.gids.len())
                }
                (PortState::Active, _) => format!(
                    "{} is active, with LID {} from a subnet manager",
                    port.number, port.lid
                ),
                (state, _) => format!("{} is {state}", port.number),
            };
            let ports: Vec<_> = device.ports.iter().map(describe).collect();
            self.record(
                format_args!("ports of {}", device.name),
                ports.join("; "),
                diagnose_device(device, devices),
            );
        }
    }

    fn adapter(&mut self, name: &str, device: Device, second: Command) {
        let limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(RLIM_INFINITY, |(limit, _)| limit);
        // `CAP_IPC_LOCK` lifts the limit, so test the limit by registering more than it allows.
        let is_limited = limit < MIN_LOCKED_BYTES
            && device
                .protection_domain()
                .and_then(|pd| pd.buffer(limit as usize + 1))
                .is_err_and(|error| error.kind() == ErrorKind::LockedMemoryLimit);
        let finding = is_limited.then(|| {
            let remedy = "lift the limit: `ulimit -l unlimited`, memlock in /etc/security/limits.conf, LimitMEMLOCK=infinity in systemd, or --ulimit memlock=-1 in Docker";
            Finding::fault("locked-memory", name, format_args!("a process may register only {} KiB of locked memory", limit >> 10), remedy)
        });
        let detail = if is_limited {
            format!("{} KiB", limit >> 10)
        } else {
            format!("at least {} MiB", MIN_LOCKED_BYTES >> 20)
        };
        if !self.record(format_args!("locked memory, {name}"), detail, finding) && limit < 4 << 20 {
            return;
        }
        if let Some(addr) = device.addr() {
            let failure = Listener::bind(&device, (addr, 0))
                .err()
                .map(|error| Finding::of_unusable(name, &error));
            let detail = if failure.is_none() {
                format!("can listen at {addr}")
            } else {
                "cannot listen".to_owned()
            };
            self.record(format_args!("connections, {name}"), detail, failure);
        }
        let outcome =
            Partner::start(device, second).and_then(|mut partner| partner.connect()?.transfer());
        self.record_transfer(format_args!("transfer on {name}"), name, outcome);
    }

    /// Checks the soft NIC. On a host with an adapter, UDP is tried only if the settings ask for
    /// it: the packet path is not needed there, and rxe would hold the UDP port.
    fn soft_nic(
        &mut self,
        settings: &DeviceBuilder,
        device: Device,
        has_adapters: bool,
        second: &impl Fn() -> Command,
    ) {
        let name = &device.info().name.clone();
        if device.link() == Some(Link::Xdp) {
            self.record(
                format_args!("transfer on {name}"),
                "not tried: the xdp link has opened, and needs another host",
                None,
            );
            return;
        }
        let mut may_copy = None;
        let mut trial = |device: Device| {
            let mut partner = Partner::start(device, second())?;
            may_copy = partner.info.may_copy;
            partner.connect()?.transfer()
        };
        let has_packets = device.link() == Some(Link::Udp);
        if !has_packets {
            self.record_transfer(format_args!("transfer on {name}"), name, trial(device));
        }
        if has_packets || !has_adapters {
            let device = settings.clone().device(name).link(Link::Udp).open().map_err(Into::into);
            // Open the UDP port here first, so that this process reports a failure, not the peer.
            let outcome = device.and_then(|device| {
                crate::partner::echo::ProbeQp::new(&device, 1, 8)
                    .map_err(Into::into)
                    .and_then(|_| trial(device))
            });
            self.record_transfer(format_args!("transfer on {name} by UDP"), name, outcome);
        }
        // The remaining checks are the same for all of the soft NIC's devices.
        if self.checks.iter().any(|check| check.name == SOCKET_BUFFERS) {
            return;
        }
        if let Some(may_copy) = may_copy {
            let finding = (!may_copy).then(|| {
                let cause = "process_vm_writev is forbidden, so memory that a program has registered itself is copied twice, by both processes";
                let remedy = "let the library allocate the memory; or set kernel.yama.ptrace_scope=0, and in a container add --cap-add SYS_PTRACE";
                Finding::fault("copy-forbidden", "soft0", cause, remedy).into_advice()
            });
            self.record(
                "cross-process copy",
                if may_copy { "allowed" } else { "forbidden" },
                finding,
            );
        }
        let limit = fs::read_to_string("/proc/sys/net/core/rmem_max")
            .ok()
            .and_then(|text| text.trim().parse::<u64>().ok());
        if let Some(limit) = limit {
            let finding = (limit < DEFAULT_RMEM_MAX).then(|| {
                let cause = format_args!("net.core.rmem_max is only {limit}, so few packets can be in flight, and bursts are lost");
                Finding::fault("small-socket-buffers", "soft0", cause, "run `sysctl -w net.core.rmem_max=4194304`").into_advice()
            });
            self.record(SOCKET_BUFFERS, format_args!("up to {} KiB", limit >> 10), finding);
        }
    }
}
