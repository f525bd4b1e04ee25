//! `RLIMIT_MEMLOCK`, against which Linux counts the pages of every registration.

use crate::{Error, ErrorKind, page_size};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use std::fs;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

const CAP_IPC_LOCK: u32 = 14;

static REGISTERED_BYTES: AtomicU64 = AtomicU64::new(0);

/// The pages of one registration, which count toward the limit until this value is dropped.
#[derive(Debug)]
pub struct PinnedPages {
    bytes: u64,
}

impl PinnedPages {
    /// Counts the pages that hold the `length` bytes at `address`.
    pub fn count(address: u64, length: u64) -> Self {
        let bytes = length.saturating_add(address % page_size()).div_ceil(page_size());
        let bytes = bytes.saturating_mul(page_size());
        REGISTERED_BYTES.fetch_add(bytes, Relaxed);
        Self { bytes }
    }

    /// The error, if these pages take the process past its limit. `what` says what is pinned.
    pub fn refusal(&self, operation: &'static str, what: impl std::fmt::Display) -> Option<Error> {
        let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK)
            .ok()
            .filter(|(limit, _)| *limit != RLIM_INFINITY)?;
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let field = |name: &str, radix| {
            let value = status.lines().find_map(|line| line.strip_prefix(name))?;
            u64::from_str_radix(value.split_whitespace().next()?, radix).ok()
        };
        // `CAP_IPC_LOCK` counts only in the initial user namespace, where all ids map to themselves.
        let is_exempt = field("CapEff:", 16).is_some_and(|bits| bits >> CAP_IPC_LOCK & 1 == 1)
            && fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"));
        // The kernel's count also has the queues, and what other libraries have pinned.
        let others = REGISTERED_BYTES.load(Relaxed).wrapping_sub(self.bytes);
        let taken = others.max(field("VmPin:", 10).unwrap_or(0) << 10);
        if is_exempt || taken.saturating_add(self.bytes) <= limit {
            return None;
        }
        let cause = format_args!(
            "{what}, and {taken} bytes of the locked-memory limit of {limit} are taken"
        );
        // Linux tells a process that may lock nothing so.
        let errno = if limit == 0 { libc::EPERM } else { libc::ENOMEM };
        Some(Error::new(ErrorKind::LockedMemoryLimit, operation, cause).with_errno(errno).with_remedy(
            "raise the limit: `ulimit -l unlimited`, LimitMEMLOCK= in systemd, or --ulimit memlock=-1 in Docker",
        ))
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        REGISTERED_BYTES.fetch_sub(self.bytes, Relaxed);
    }
}
