//! The port's state and counters. Opening one of their files gives a memory file with its text now.

use super::tree::root;
use crate::boundary::{Result, guard};
use ferroce_soft_nic::inspect::{self, SharedTotals, Totals};
use ferroce_soft_nic::{DEVICES, Settings, sysfs, without_cancellation, without_fork};
use memmap2::MmapRaw;
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

/// The traffic of the destroyed QPs of all processes that have these stand-ins, by device.
pub(crate) fn port_totals() -> Option<&'static [SharedTotals; DEVICES]> {
    static MAPPING: OnceLock<Option<MmapRaw>> = OnceLock::new();
    let map = || {
        let path = Path::new(OsStr::from_bytes(root()?)).join(sysfs::TOTALS_FILE);
        let mapping =
            MmapRaw::map_raw(&File::options().read(true).write(true).open(path).ok()?).ok();
        mapping.filter(|mapping| mapping.len() == size_of::<[SharedTotals; DEVICES]>())
    };
    let mapping = without_fork(|| MAPPING.get_or_init(map)).as_ref()?;
    // SAFETY: the mapping has the value's size and lasts for ever, and any bytes are a value.
    Some(unsafe { &*mapping.as_ptr().cast() })
}

fn text_of(device: &[u8], name: &[u8]) -> Result<Option<String>> {
    let settings = Settings::from_env()?;
    let index = settings.names().iter().position(|other| other.as_bytes() == device).unwrap_or(0);
    let state = settings.device(index).present()?.port().state;
    let mut totals = Totals::default();
    if name.contains(&b'/') {
        let nics = inspect::processes()?.into_iter().flat_map(inspect::inspect).flatten();
        let living =
            nics.flat_map(|nic| nic.qps).filter(|qp| qp.device == index).map(|qp| qp.totals);
        totals = living.chain(port_totals().map(|ports| ports[index].get())).sum();
    }
    let found =
        sysfs::live_files(state, totals).into_iter().find(|(other, _)| other.as_bytes() == name);
    Ok(found.map(|(_, text)| text))
}

/// If `path` is that of a live file, has `open` open a file with the text of this moment.
pub(super) fn open(path: &[u8], open: impl FnOnce(&CStr) -> isize) -> Option<isize> {
    const PORT: &[u8] = b"/ports/1/";
    path.rsplit(|byte| *byte == b'/').next().filter(|name| sysfs::is_live(name))?;
    let at = path.windows(PORT.len()).rposition(|part| part == PORT)?;
    let (device, name) =
        (path[..at].rsplit(|byte| *byte == b'/').next()?, &path[at + PORT.len()..]);
    let file = guard("reading the port's files", || {
        let Some(text) = text_of(device, name)? else { return Ok(None) };
        let mut file = File::from(memfd_create(c"ferroce-sysfs", MFdFlags::MFD_CLOEXEC)?);
        writeln!(file, "{text}")?;
        // The clone leaves the lowest free descriptor to the program's own `open`.
        Ok(Some(file.try_clone()?))
    });
    let file = file.ok()??;
    let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
    Some(without_cancellation(|| open(&path)))
}
