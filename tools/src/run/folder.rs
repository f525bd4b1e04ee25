//! The folder to which the library is unpacked. Anyone who could write there could run code as the
//! user, so the folder and its ancestors are checked.

use anyhow::{Context, Result, bail, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;
use std::fs::{self, DirBuilder};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, io};

pub(super) const LIBRARY: &str = "libibverbs.so.1";
const BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libibverbs.so.1"));

const OTHERS_WRITE: u32 = 0o022;
const STICKY: u32 = 0o1000;

/// Returns the first usable folder among the user's cache, runtime and temporary folders.
pub(super) fn find() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let own =
        [cache, variable("XDG_RUNTIME_DIR")].into_iter().flatten().map(|path| path.join("ferroce"));
    let mut failures = Vec::new();
    for folder in own.chain([env::temp_dir().join(format!("ferroce-{}", geteuid()))]) {
        match prepare(&folder) {
            Ok(folder) => return Ok(folder),
            Err(error) => failures.push(format!("{folder:?}: {error}")),
        }
    }
    bail!(
        "there is no folder to unpack the library to ({}); set XDG_CACHE_HOME to a folder of your own",
        failures.join("; ")
    )
}

fn prepare(folder: &Path) -> Result<PathBuf> {
    let user = geteuid().as_raw();
    // Under sudo, HOME may belong to another user. Do not leave that user a cache owned by root.
    let nearest = folder.ancestors().find_map(|above| above.metadata().ok()).context("no root")?;
    ensure!([0, user].contains(&nearest.uid()), "it is another user's");
    make_folder(folder)?;
    let folder = folder.canonicalize()?;
    let is_special = |byte: &u8| b" :;$".contains(byte);
    ensure!(
        !folder.as_os_str().as_bytes().iter().any(is_special),
        "LD_PRELOAD cannot hold its name"
    );
    ensure!(!statvfs(&folder)?.flags().contains(FsFlags::ST_NOEXEC), "it is mounted noexec");
    let own = folder.metadata()?;
    ensure!(own.uid() == user && own.mode() & OTHERS_WRITE == 0, "another user can write to it");
    // In a user namespace, root's folders appear to belong to `nobody`, so trust the owner of `/`.
    let root = Path::new("/").metadata()?.uid();
    for above in folder.ancestors().skip(1) {
        let status = above.metadata()?;
        let is_open = status.mode() & OTHERS_WRITE != 0 && status.mode() & STICKY == 0;
        ensure!(
            [0, root, user].contains(&status.uid()) && !is_open,
            "another user can write to {above:?}"
        );
    }
    Ok(folder)
}

pub(super) fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(path)
}

pub(super) fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = fs::File::options().write(true).create_new(true).mode(0o644).open(path)?;
    io::Write::write_all(&mut file, bytes)
}

/// Creates the folder `name` with `fill`, unless the folder exists and `is_whole`. The folder
/// appears atomically, so many ranks may start together.
pub(super) fn unpack(
    parent: &Path,
    name: &str,
    is_whole: impl Fn(&Path) -> bool,
    fill: impl FnOnce(&Path) -> io::Result<()>,
) -> Result<PathBuf> {
    let folder = parent.join(name);
    let make = || {
        let lock = fs::File::open(parent)?;
        // Some network file systems lack this lock. A race there is rare and harmless.
        _ = lock.lock();
        if !is_whole(&folder) {
            let fresh = tempfile::Builder::new()
                .permissions(PermissionsExt::from_mode(0o755))
                .tempdir_in(parent)?;
            fill(fresh.path())?;
            // The folder may exist in part, if a cleaner of temporary files has removed some of it.
            _ = fs::remove_dir_all(&folder);
            fs::rename(fresh.path(), &folder)
                .or_else(|error| is_whole(&folder).then_some(()).ok_or(error))?;
        }
        io::Result::Ok(())
    };
    make().with_context(|| format!("cannot unpack {folder:?}"))?;
    Ok(folder)
}

/// Unpacks the library under each name by which programs load it, and returns its folder.
pub(super) fn library(parent: &Path) -> Result<PathBuf> {
    const ALIASES: [&str; 3] = ["libibverbs.so", "librdmacm.so.1", "librdmacm.so"];
    let name = format!("lib-{}-{:08x}", env!("CARGO_PKG_VERSION"), crc32fast::hash(BYTES));
    let is_whole = |folder: &Path| {
        fs::read(folder.join(LIBRARY)).is_ok_and(|bytes| bytes == BYTES)
            && ALIASES.iter().all(|alias| folder.join(alias).exists())
    };
    unpack(parent, &name, is_whole, |folder| {
        write(&folder.join(LIBRARY), BYTES)?;
        ALIASES.iter().try_for_each(|alias| symlink(LIBRARY, folder.join(alias)))
    })
}
