//! Finds the adapters. libibverbs silently omits the adapters that it cannot use, so its list is
//! compared with the kernel's list in sysfs.

use super::context::Context;
use super::library::Verbs;
use super::{Device, trials};
use crate::abi::{ibv_device, text_of_c};
use crate::{Capabilities, DeviceInfo, Error, ErrorKind, LinkLayer, OPEN, Result};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{fs, io, slice};

const KERNEL_DEVICES: &str = "/sys/class/infiniband";
const KERNEL_NODES: &str = "/sys/class/infiniband_verbs";

/// An adapter that can be opened.
pub struct Adapter(Context);

impl Adapter {
    /// The adapter's description. Its calls are not tried until [`open`](Self::open).
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// Fails unless the port `number` can have RC queue pairs.
    pub fn try_out(&self, number: u8) -> Result<()> {
        trials::reach_init(&self.0, number)
    }

    /// Gives an address to the ports that have none because they have no IPoIB interface.
    pub fn assume_ipoib_address(&mut self, address: IpAddr) {
        let ports =
            self.0.info.ports.iter_mut().filter(|port| port.link_layer != LinkLayer::Ethernet);
        ports
            .filter(|port| port.addresses.is_empty())
            .for_each(|port| port.addresses.push(address));
    }

    /// Finds out which calls the adapter lacks, and returns the open device.
    pub fn open(mut self) -> Device {
        let departures = self.0.info.departures | trials::missing_calls(&self.0);
        self.0.info.capabilities =
            Capabilities::of_device(&self.0.table, departures, self.0.is_iwarp);
        self.0.info.departures = departures;
        Device::new(self.0)
    }
}

/// The adapters of this host, by name.
#[derive(Debug, Default)]
pub struct Survey {
    /// The adapters that can be opened.
    pub adapters: Vec<Adapter>,
    /// The other adapters, each with the reason.
    pub unusable: Vec<(String, Error)>,
    /// The names of all adapters, including those that the survey was not asked about.
    pub names: Vec<String>,
}

/// Whether libibverbs is the soft NIC's C library, as under `ferroce run`.
pub fn is_drop_in() -> bool {
    Verbs::get(OPEN).is_ok_and(Verbs::is_drop_in)
}

/// Examines all adapters, or only the `named` adapter.
pub fn survey(named: Option<&str>) -> Survey {
    let wanted = |name: &str| named.is_none_or(|named| named.eq_ignore_ascii_case(name));
    let mut survey = Survey::default();
    if let Ok(verbs) = Verbs::get(OPEN) {
        each_listed(verbs, |device| {
            let name = text_of_c(&device.name);
            if wanted(&name) {
                // SAFETY: the device is from the list, which is not yet freed.
                match unsafe { Context::open(verbs, device) } {
                    Ok(context) => survey.adapters.push(Adapter(context)),
                    Err(error) => survey.unusable.push((name.clone(), error)),
                }
            }
            survey.names.push(name);
        });
    }
    for name in entries(KERNEL_DEVICES) {
        if !survey.names.contains(&name) {
            survey.unusable.extend(wanted(&name).then(|| (name.clone(), why_unlisted(&name))));
            survey.names.push(name);
        }
    }
    // So that mlx5_2 comes before mlx5_10.
    let order = |name: &String| (name.len(), name.clone());
    survey.adapters.sort_by_key(|adapter| order(&adapter.info().name));
    survey.unusable.sort_by_key(|(name, _)| order(name));
    survey.names.sort_by_key(order);
    survey
}

fn each_listed(verbs: &Verbs, mut visit: impl FnMut(&ibv_device)) {
    let mut count = 0;
    // SAFETY: the list has `count` devices until it is freed.
    unsafe {
        let list = (verbs.ibv_get_device_list)(&mut count);
        // The list is null if the kernel has no RDMA at all.
        if !list.is_null() {
            slice::from_raw_parts(list, count as usize).iter().for_each(|device| visit(&**device));
            (verbs.ibv_free_device_list)(list);
        }
    }
}

fn entries(folder: &str) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}

pub(super) fn sysfs_file(name: &str, file: &str) -> PathBuf {
    Path::new(KERNEL_DEVICES).join(name).join(file)
}

/// The kernel module behind a physical adapter.
pub(super) fn kernel_driver(name: &str) -> Option<String> {
    let link = fs::read_link(sysfs_file(name, "device/driver")).ok()?;
    Some(link.file_name()?.to_string_lossy().into_owned())
}

fn device_file(node: &str) -> PathBuf {
    Path::new("/dev/infiniband").join(node)
}

fn why_unlisted(name: &str) -> Error {
    if let Err(error) = Verbs::get(OPEN) {
        return error;
    }
    let serves_it = |node: &String| {
        let owner = fs::read_to_string(Path::new(KERNEL_NODES).join(node).join("ibdev"));
        owner.is_ok_and(|owner| owner.trim() == name)
    };
    let Some(node) = entries(KERNEL_NODES).find(serves_it) else {
        let cause = format_args!("the kernel does not offer {name} to programs");
        return Error::new(ErrorKind::NotFound, OPEN, cause)
            .with_remedy("run `modprobe ib_uverbs`");
    };
    match fs::File::options().read(true).write(true).open(device_file(&node)) {
        Err(error) => cannot_open(OPEN, name, &node, error),
        Ok(_) => {
            let driver = kernel_driver(name).map(|driver| format!(" (driver {driver})"));
            let cause =
                format!("libibverbs has no provider for {name}{}", driver.unwrap_or_default());
            Error::new(ErrorKind::MissingProvider, OPEN, cause).with_remedy(
                "install ibverbs-providers or the vendor's own, and check /etc/libibverbs.d",
            )
        }
    }
}

/// The error for a failure to open `what`, which needs the file `node` in `/dev/infiniband`.
pub(super) fn cannot_open(
    operation: &'static str,
    what: &str,
    node: &str,
    error: io::Error,
) -> Error {
    let file = device_file(node);
    // rdma-core has the same `errno` for several causes. Opening the file directly tells the causes
    // apart.
    let error = fs::File::options().read(true).write(true).open(&file).err().unwrap_or(error);
    let (kind, remedy) = match error.kind() {
        io::ErrorKind::PermissionDenied => (
            ErrorKind::PermissionDenied,
            "let this user read and write the device file; in a container, pass the file with --device",
        ),
        io::ErrorKind::NotFound if node == "rdma_cm" => (
            ErrorKind::NotFound,
            "run `modprobe rdma_ucm`; in a container, add --device /dev/infiniband",
        ),
        io::ErrorKind::NotFound => {
            (ErrorKind::NotFound, "in a container, add --device /dev/infiniband")
        }
        _ => return super::failures::failed(operation, &format!("opening {what}"), error),
    };
    Error::new(kind, operation, format_args!("{what} needs {}: {error}", file.display()))
        .with_os_error(&error)
        .with_remedy(remedy)
}
