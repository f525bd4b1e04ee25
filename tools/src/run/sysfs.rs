//! Writes the stand-ins for a device's files in `/sys` and `/dev`. The library redirects those paths here.

use super::folder::{make_folder, write};
use anyhow::Result;
use ferroce_soft_nic::inspect::SharedTotals;
use ferroce_soft_nic::sysfs::{Node, TOTALS_FILE, tree};
use ferroce_soft_nic::{DEVICES, Settings};
use nix::unistd::{SysconfVar, sysconf};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

pub(super) fn unpack(parent: &Path, settings: &Settings) -> Result<PathBuf> {
    let cpus = sysconf(SysconfVar::_NPROCESSORS_CONF)?.unwrap_or(1);
    let shown = settings.devices().map(|device| device.present()).collect::<Result<Vec<_>, _>>()?;
    let mut nodes = tree(&Vec::from_iter(settings.names().into_iter().zip(shown)), cpus as usize);
    nodes.push((TOTALS_FILE.to_owned(), Node::File(vec![0; size_of::<[SharedTotals; DEVICES]>()])));
    let name = format!("sys-{:08x}", crc32fast::hash(format!("{nodes:?}").as_bytes()));
    let is_whole = |folder: &Path| {
        nodes.iter().all(|(path, _)| fs::symlink_metadata(folder.join(path)).is_ok())
    };
    super::folder::unpack(parent, &name, is_whole, |folder| {
        nodes.iter().try_for_each(|(path, node)| {
            let path = folder.join(path);
            make_folder(path.parent().unwrap_or(folder))?;
            match node {
                Node::File(bytes) => write(&path, bytes),
                Node::Link(target) => symlink(target, path),
            }
        })
    })
}
