//! Memory that the program allocated itself, and may unmap, protect or truncate at any moment.
//!
//! An adapter pins registered pages. The soft NIC cannot, so it does two other things:
//!
//! - A page that is gone or protected faults. `faults` turns a fault in one of our copies into an
//!   error, with the help of `handlers` and `signal_mask`.
//! - A page that has been replaced does not fault. `unmap_hooks` and `userfaultfd` learn of each
//!   unmapping, and `regions` records a hole in every region that had the page. No copy enters a
//!   hole.

mod copy_lock;
mod faults;
mod handlers;
mod regions;
mod signal_mask;
mod unmap_hooks;
mod userfaultfd;

pub(crate) use copy_lock::CopyGuard;
pub(crate) use faults::{are_copies_cheap, catch_faults};
pub(super) use handlers::FAULT_SIGNALS;
pub(crate) use regions::{PeerCopies, RegionId, TrackedRegion};
pub use regions::{before_unmapping, is_registered, unmapping_by};
pub(crate) use userfaultfd::THREAD_NAME as UNMAP_THREAD;

use super::populate;
use super::vma::{self, Vma};
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

/// Relaxed: the thread that sets the flag is the one that registers next.
static EXPECTS_UNMAPPING: AtomicBool = AtomicBool::new(false);

/// Declares that the program registers memory which the library does not own. The safe API keeps
/// its memory mapped, so a program that uses only the safe API needs neither the userfaultfd nor
/// its thread.
pub fn expect_unmapping() {
    EXPECTS_UNMAPPING.store(true, Relaxed);
}

/// What a region's access flags require of its pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Usage {
    Read,
    /// The pages must be writable, and are not made dirty until something is written.
    MostlyRead,
    Write,
    /// The pages are a mapping of a dma-buf. Most drivers map those by frame number, and the kernel
    /// then refuses to fault them in.
    DmaBuf,
}

/// Tracks the program's memory for one soft NIC.
pub(crate) struct Tracker {
    peers: Arc<dyn PeerCopies>,
    userfaultfd: OnceLock<userfaultfd::Handle>,
}

impl Tracker {
    pub(crate) fn new(peers: Arc<dyn PeerCopies>) -> Self {
        Self { peers, userfaultfd: OnceLock::new() }
    }

    /// Checks `memory` as `check` does, and tracks the memory until the result is dropped.
    pub(crate) fn track(&self, memory: NonNull<[u8]>, usage: Usage) -> io::Result<TrackedRegion> {
        let vmas = Self::check(memory, usage)?;
        let is_anonymous = are_anonymous(vmas.as_deref());
        let may_be_unmapped = EXPECTS_UNMAPPING.load(Relaxed);
        // A file mapping can fault in any program, because another process may truncate the file.
        faults::prepare(may_be_unmapped || !is_anonymous);
        if may_be_unmapped && usage != Usage::DmaBuf {
            let handle = self.userfaultfd.get_or_init(userfaultfd::Handle::new);
            // Whole VMAs are registered, because registering a part would split the VMA. That would
            // break the program's `mremap`, and use up its `vm.max_map_count`.
            vmas.iter().flatten().try_for_each(|vma| handle.watch(vma.addresses.clone()))?;
        }
        // Pending unmap events concern earlier mappings at these addresses, and must not hit the
        // new region.
        userfaultfd::await_events();
        Ok(TrackedRegion::new(addresses(memory), is_anonymous, &self.peers))
    }

    /// Fails unless all of `memory` allows `usage`. Faults the pages in, as pinning would, but
    /// never dirties or copies a page of a file. Returns the VMAs, if `/proc` is available.
    fn check(memory: NonNull<[u8]>, usage: Usage) -> io::Result<Option<Vec<Vma>>> {
        let vmas = unless_unavailable(vma::overlapping(addresses(memory)))?;
        if usage == Usage::DmaBuf {
            return Ok(vmas);
        }
        if usage != Usage::Read && vmas.iter().flatten().any(|vma| !vma.is_writable) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        populate(memory, usage == Usage::Write && are_anonymous(vmas.as_deref())).map(|()| vmas)
    }

    /// As `check`, for a tracked region whose access flags change.
    pub(crate) fn check_again(memory: NonNull<[u8]>, usage: Usage) -> io::Result<()> {
        Self::check(memory, usage).map(drop)
    }
}

/// Tolerates a system that lacks `/proc` or forbids userfaultfd. Running out of descriptors stays
/// an error, so that a passing shortage does not silently disable the protection.
fn unless_unavailable<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if super::is_out_of_descriptors(&error) => Err(error),
        result => Ok(result.ok()),
    }
}

fn are_anonymous(vmas: Option<&[Vma]>) -> bool {
    vmas.is_some_and(|vmas| vmas.iter().all(Vma::is_anonymous))
}

impl Drop for Tracker {
    fn drop(&mut self) {
        regions::forget_peers(&self.peers);
    }
}

fn addresses(memory: NonNull<[u8]>) -> std::ops::Range<usize> {
    memory.addr().get()..memory.addr().get().saturating_add(memory.len())
}
