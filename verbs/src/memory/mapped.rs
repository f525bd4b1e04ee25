//! A peer's memory, mapped into this process.

use super::{ExposedMemory, RemoteSlice, copy, within};
use crate::backend;
use ferroce_driver::Access;
#[cfg(feature = "soft-nic")]
use ferroce_soft_nic::Lease;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

/// Memory of a peer on this host, which this process reaches by loads and stores, with no request.
/// It comes from [`raw::QueuePair::map`](crate::raw::QueuePair::map).
///
/// Copies behave as those of [`ExposedMemory`] do. They are not ordered against the queue pair's
/// requests, and they cannot fail: once the peer has freed the memory or died, a copy reaches pages that
/// nobody else uses. So ask [`is_valid`](Self::is_valid) before a write, and after a read.
pub struct MappedMemory {
    lease: Lease,
    is_writable: bool,
}

impl MappedMemory {
    #[cfg(feature = "soft-nic")]
    pub(crate) fn new(
        qp: &backend::QueuePair,
        remote: RemoteSlice,
        access: Access,
    ) -> Option<Self> {
        let (need, range) = (access | Access::REMOTE_READ, (remote.addr(), remote.len()));
        let lease = backend::soft_part(qp).ok()?.lease(remote.rkey(), need, range)?;
        Some(Self { lease, is_writable: access.contains(Access::REMOTE_WRITE) })
    }

    #[cfg(not(feature = "soft-nic"))]
    pub(crate) fn new(_: &backend::QueuePair, _: RemoteSlice, _: Access) -> Option<Self> {
        None
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.lease.memory().len()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether a request would still reach the memory: the peer lives and has not deregistered the
    /// memory, and the queue pairs at both ends still work.
    #[inline]
    pub fn is_valid(&self) -> bool {
        self.lease.is_valid()
    }

    /// Copies out the bytes from `offset` on, to fill `into`.
    ///
    /// # Panics
    /// If the bytes are out of bounds.
    #[inline]
    #[track_caller]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: the range is mapped. Only exposed memory can be mapped, and that is never lent mutably.
        unsafe { copy::read(self.pointer(offset, into.len()), into) };
        // Pairs with the fence of a write.
        fence(Acquire);
    }

    /// Copies `from` in, at `offset`.
    ///
    /// # Panics
    /// If the bytes are out of bounds, or were not mapped with `REMOTE_WRITE`.
    #[inline]
    #[track_caller]
    pub fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: the range is mapped, and its owner lets peers write to it at any time.
        unsafe { copy::write(from, self.begin_write(offset, from.len())) };
    }

    /// As [`read`](Self::read), to fill the bytes `range` of exposed memory.
    #[inline]
    #[track_caller]
    pub fn read_to_exposed(&self, offset: usize, into: &ExposedMemory, range: Range<usize>) {
        let (from, to) =
            (self.pointer(offset, range.len()), into.pointer(range.start, range.len()));
        // SAFETY: both ranges are in bounds, and safe code has references to either only as atomics.
        unsafe { copy::between(from, to, range.len()) };
        fence(Acquire);
    }

    /// As [`write`](Self::write), from the bytes `range` of exposed memory.
    #[inline]
    #[track_caller]
    pub fn write_from_exposed(&self, offset: usize, from: &ExposedMemory, range: Range<usize>) {
        let from = from.pointer(range.start, range.len());
        // SAFETY: as in `read_to_exposed`.
        unsafe { copy::between(from, self.begin_write(offset, range.len()), range.len()) };
    }

    /// A pointer to the first byte. The rules of [`ExposedMemory::as_ptr`] hold, and a write needs the
    /// memory to be mapped with `REMOTE_WRITE`.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.lease.memory().cast().as_ptr()
    }

    #[inline]
    #[track_caller]
    fn begin_write(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(self.is_writable, "the memory was not mapped with REMOTE_WRITE");
        // Pairs with the fence of a read: a flag that is written after its data is seen after the data.
        fence(Release);
        self.pointer(offset, length)
    }

    #[inline]
    #[track_caller]
    fn pointer(&self, offset: usize, length: usize) -> *mut u8 {
        self.as_ptr().wrapping_add(within(offset..offset.saturating_add(length), self.len()).start)
    }
}

impl fmt::Debug for MappedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MappedMemory({} bytes)", self.len())
    }
}

/// Only the soft NIC maps a peer's memory.
#[cfg(not(feature = "soft-nic"))]
enum Lease {}

#[cfg(not(feature = "soft-nic"))]
impl Lease {
    fn memory(&self) -> std::ptr::NonNull<[u8]> {
        match *self {}
    }

    fn is_valid(&self) -> bool {
        match *self {}
    }
}
