//! The device list, which holds only the soft NIC's devices.

use crate::boundary::{Out, Result, guard, invalid, list_of, pointer};
use ferroce_driver::abi::*;
use ferroce_soft_nic::{Settings, has_failed, without_fork};
use libc::{c_char, c_int, c_void};
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;
use std::{fs, ptr};

/// An `ibv_device` with zeroes after it. libmlx5 reads past the end of the public structure to see
/// whether the device is its own.
#[repr(C)]
struct Padded(ibv_device, [usize; 32]);

static DEVICES: LazyLock<Vec<Padded>> = LazyLock::new(|| {
    // A wrong setting is reported when the device is opened.
    let names = settings().unwrap_or_default().names();
    let describe = |(index, name): (usize, &String)| ibv_device {
        node_type: IBV_NODE_CA,
        transport_type: IBV_TRANSPORT_IB,
        name: c_text(name),
        dev_name: c_text(&format!("uverbs{index}")),
        dev_path: c_text(&format!("/sys/class/infiniband_verbs/uverbs{index}")),
        ibdev_path: c_text(&format!("/sys/class/infiniband/{name}")),
        ..Default::default()
    };
    names.iter().enumerate().map(|device| Padded(describe(device), [0; 32])).collect()
});

fn devices() -> &'static [Padded] {
    without_fork(|| DEVICES.as_slice())
}

pub(super) fn at(index: usize) -> *mut ibv_device {
    ptr::from_ref(&devices()[index]).cast_mut().cast()
}

/// The indices of the devices that have not failed for good.
pub(crate) fn living() -> impl Iterator<Item = usize> {
    (0..devices().len()).filter(|index| !has_failed(*index))
}

/// The settings that the environment asks for.
pub(crate) fn settings() -> Result<Settings> {
    Ok(Settings { is_bare: true, ..Settings::from_env()? })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Out<'_, c_int>) -> *mut *mut ibv_device {
    pointer("ibv_get_device_list", || list_of(&Vec::from_iter(living().map(at)), count))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_device_list(list: *mut c_void) {
    // SAFETY: `list_of` allocated the list with `calloc`.
    unsafe { libc::free(list) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: Option<&ibv_device>) -> *const c_char {
    device.map_or(ptr::null(), |device| device.name.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(device: *mut ibv_device) -> u64 {
    let guid =
        || Ok(settings()?.device(index_of(device)?).present()?.record.device.orig_attr.node_guid);
    guard("ibv_get_device_guid", guid).unwrap_or(0)
}

/// The index names a device to the kernel's RDMA netlink, which does not know the soft NIC. The
/// man page gives -1 for a kernel that has no indexes, and UCX then does not ask netlink.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_: *mut ibv_device) -> c_int {
    -1
}

pub(super) fn index_of(device: *mut ibv_device) -> Result<usize> {
    (0..devices().len())
        .find(|index| at(*index) == device)
        .ok_or_else(|| invalid("the device is not from ibv_get_device_list"))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

/// Reads a file's text without its final newline, and returns the length, or -1.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_read_sysfs_file(
    folder: *const c_char,
    file: *const c_char,
    into: *mut u8,
    size: usize,
) -> c_int {
    // SAFETY: both names are C strings.
    let [folder, file] =
        [folder, file].map(|name| OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()));
    let Ok(content) = fs::read(Path::new(folder).join(file)) else { return -1 };
    let content = content.strip_suffix(b"\n").unwrap_or(&content);
    if content.len() >= size {
        return -1;
    }
    // SAFETY: `size` was checked to have room for the text and the NUL.
    unsafe {
        into.copy_from(content.as_ptr(), content.len());
        into.add(content.len()).write(0);
    }
    content.len() as c_int
}

// Memory is not pinned, so a fork needs no preparation.

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> c_int {
    IBV_FORK_UNNEEDED
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dontfork_range(_: *mut c_void, _: usize) -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dofork_range(_: *mut c_void, _: usize) -> c_int {
    0
}
