//! Keeps the atomics of ranks that have mapped a window atomic against those that the window's own rank
//! applies (rule M5), with no lock that a dead rank could hold.
//!
//! An origin changes each element by compare-and-swap, and shows a flag meanwhile. The target may use plain
//! vector stores only while it shows its own flag and no origin shows one. Neither side waits for the
//! other: the origin sends a message instead, and the target uses compare-and-swap too.
//!
//! The flags follow the window's elements in the same memory, each in a cache line of its own: first the
//! target's, and then one for each endpoint of the job.

use ferroce::{ExposedMemory, MappedMemory};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Release, SeqCst};

const LINE: usize = 64;

/// Where the flags are, behind a window of `bytes` bytes in a job of `endpoints` endpoints.
pub(crate) fn place(bytes: usize, endpoints: usize) -> Range<usize> {
    let start = bytes.checked_next_multiple_of(LINE).unwrap_or(usize::MAX);
    start..start.saturating_add(LINE * (1 + endpoints))
}

/// A flag that is shown until the drop.
pub(crate) struct Shown<'a>(&'a AtomicU64);

impl<'a> Shown<'a> {
    /// Each side shows its flag and then reads the other's, so at least one of the two gives way.
    #[inline(always)]
    fn unless(flag: &'a AtomicU64, is_other_shown: impl FnOnce() -> bool) -> Option<Self> {
        flag.swap(1, SeqCst);
        Some(Self(flag)).filter(|_| !is_other_shown())
    }
}

impl Drop for Shown<'_> {
    /// Release pairs with the other side's load of the flag.
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

/// For the endpoint with the job-wide number `endpoint`. `window` must be mapped for writing, with its flags.
#[inline(always)]
pub(crate) fn show_at_origin(
    window: &MappedMemory,
    bytes: usize,
    endpoint: usize,
) -> Option<Shown<'_>> {
    let Range { start, end } = place(bytes, endpoint + 1);
    assert!(end <= window.len());
    // SAFETY: both words are mapped and aligned, and every process accesses them only as these atomics.
    let flag = |offset| unsafe { AtomicU64::from_ptr(window.as_ptr().add(offset).cast()) };
    Shown::unless(flag(end - LINE), || flag(start).load(SeqCst) != 0)
}

/// The flags of this rank's own part of a window.
pub(crate) struct TargetFlags(pub(crate) ExposedMemory);

impl TargetFlags {
    pub(crate) fn show(&self) -> Option<Shown<'_>> {
        let mut origins = (LINE..self.0.len()).step_by(LINE).map(|offset| self.0.atomic(offset));
        Shown::unless(self.0.atomic(0), || origins.any(|flag| flag.load(SeqCst) != 0))
    }

    /// For the endpoints of a failed rank. A late compare-and-swap of theirs can only be lost.
    pub(crate) fn forget(&self, endpoints: Range<usize>) {
        endpoints.for_each(|endpoint| self.0.atomic(LINE * (1 + endpoint)).store(0, Release));
    }
}
