//! Finds the adapters. libibverbs leaves out those that it cannot use, and does not say why, so
//! its list is held against the kernel's.

use super::context::Context;
use super::library::Verbs;
use super::{Device, description};
use crate::abi::ibv_device;
use crate::{DeviceInfo, Error, ErrorKind, OPEN};
use std::ffi::{CStr, c_char};
use std::path::{Path, PathBuf};
use std::{fs, io, ptr, slice};

const KERNEL_DEVICES: &str = "/sys/class/infiniband";
const KERNEL_NODES: &str = "/sys/class/infiniband_verbs";

/// An adapter that can be opened.
pub struct Adapter(Context);

impl Adapter {
    /// Its description, but for the capabilities that only a trial shows.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// Finishes opening it.
    pub fn open(mut self) -> Device {
        self.0.info.capabilities -= description::refused_transports(&self.0);
        Device::new(self.0)
    }
}

/// The adapters of this host, by name.
#[derive(Debug, Default)]
pub struct Survey {
    /// Those that can be opened.
    pub adapters: Vec<Adapter>,
    /// The others, each with the reason.
    pub unusable: Vec<(String, Error)>,
    /// The names of them all, also of those that were not wanted.
    pub names: Vec<String>,
}

/// Looks at all adapters, or at the one that is `named`.
pub fn survey(named: Option<&str>) -> Survey {
    let wanted = |name: &str| named.is_none_or(|named| named.eq_ignore_ascii_case(name));
    let mut survey = Survey::default();
    if let Ok(verbs) = Verbs::get(OPEN) {
        // Its device is the soft NIC again, and is of use only to a program that insists on its name.
        if verbs.is_drop_in() && named.is_none() {
            return survey;
        }
        each_listed(verbs, |device| {
            let name = text(&device.name);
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
        // It is null if the kernel has no RDMA at all.
        if !list.is_null() {
            slice::from_raw_parts(list, count as usize).iter().for_each(|device| visit(&**device));
            (verbs.ibv_free_device_list)(list);
        }
    }
}

pub(super) fn text<const N: usize>(characters: &[c_char; N]) -> String {
    // SAFETY: a `c_char` is a byte.
    let bytes: &[u8; N] = unsafe { &*ptr::from_ref(characters).cast() };
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

fn entries(folder: &str) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}

/// The kernel module behind a physical adapter.
pub(super) fn kernel_driver(name: &str) -> Option<String> {
    let link = fs::read_link(Path::new(KERNEL_DEVICES).join(name).join("device/driver")).ok()?;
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

/// `what` needs the file `node` in `/dev/infiniband`.
pub(super) fn cannot_open(
    operation: &'static str,
    what: &str,
    node: &str,
    error: io::Error,
) -> Error {
    let file = device_file(node);
    // rdma-core has the same number for several causes, and opening the file tells them apart.
    let error = fs::File::options().read(true).write(true).open(&file).err().unwrap_or(error);
    let (kind, remedy) = match error.kind() {
        io::ErrorKind::PermissionDenied => (
            ErrorKind::PermissionDenied,
            "let this user read and write it; in a container, pass it with --device",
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
