//! Registered bytes that peers can reach.

use super::registration::{Piece, RegisterError};
use super::{RemoteSlice, within};
use crate::ProtectionDomain;
use ferroce_driver::{Access, Result, Sge};
use std::ops::RangeBounds;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, fence};
use std::{fmt, slice};

/// Makes [`ExposedMemory`].
#[derive(Debug)]
#[must_use]
pub struct Exposure<'a> {
    pd: &'a ProtectionDomain,
    access: Access,
    iova: Option<u64>,
}

impl<'a> Exposure<'a> {
    pub(crate) fn new(pd: &'a ProtectionDomain, access: Access) -> Self {
        Self { pd, access: access | Access::LOCAL_WRITE, iova: None }
    }

    /// Sets the address by which peers name the first byte, which is otherwise its own. It must be
    /// as far into a page as that byte is; allocated memory starts a page.
    pub fn iova(mut self, iova: u64) -> Self {
        self.iova = Some(iova);
        self
    }

    /// Allocates zeroed memory, of the kind that the device reaches fastest.
    pub fn allocate(self, length: usize) -> Result<ExposedMemory> {
        Piece::allocate(self.pd, length, self.access, self.iova)
            .map(|piece| ExposedMemory { piece })
    }

    /// Registers memory that the program already has, without copying it.
    pub fn register<T>(self, owner: T) -> Result<ExposedMemory, RegisterError<T>>
    where
        T: AsMut<[u8]> + Send + 'static,
    {
        Piece::register(self.pd, owner, self.access, self.iova).map(|piece| ExposedMemory { piece })
    }
}

/// Memory that peers may read or change at any moment. Clones and slices share it, and peers lose
/// their access when the last is dropped.
///
/// It never lends out plain bytes. Copy in and out, or use [atomics](Self::atomic). A copy that
/// races with a write, whichever side makes which, sees some mix of old and new bytes. One
/// [`write`](Self::write) is visible no later than the next.
#[derive(Clone)]
pub struct ExposedMemory {
    pub(super) piece: Piece,
}

impl ExposedMemory {
    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.piece.length
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A part of it.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[inline]
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        Self { piece: self.piece.part(within(range, self.len())) }
    }

    /// What to tell a peer. The key is good for the whole region, even if this is a slice: to
    /// confine a peer, bind a [`MemoryWindow`](crate::MemoryWindow).
    pub fn remote(&self) -> RemoteSlice {
        RemoteSlice::new(self.piece.iova(), self.len(), self.piece.registration.region.rkey())
    }

    /// Its name as the local side of a [raw](crate::raw) request. The length stops at `u32::MAX`.
    #[inline]
    pub fn sge(&self) -> Sge {
        self.piece.sge()
    }

    /// Copies out the bytes from `offset` on, to fill `into`.
    ///
    /// # Panics
    /// If they are out of bounds.
    #[track_caller]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let (head, words, tail) = self.cells(offset, into.len());
        // SAFETY: both have that many bytes, and only `into` is lent.
        if unsafe { copy_fast(self.as_ptr().add(offset), into.as_mut_ptr(), into.len()) } {
            return fence(Acquire);
        }
        let (into_head, rest) = into.split_at_mut(head.len());
        let (into_words, into_tail) = rest.as_chunks_mut();
        for (to, from) in into_words.iter_mut().zip(words) {
            *to = from.load(Relaxed).to_ne_bytes();
        }
        for (to, from) in into_head.iter_mut().zip(head).chain(into_tail.iter_mut().zip(tail)) {
            *to = from.load(Relaxed);
        }
        // Pairs with the fence in `write`, and the device's store of a write's last word.
        fence(Acquire);
    }

    /// Copies `from` in, at `offset`.
    ///
    /// # Panics
    /// If that is out of bounds.
    #[track_caller]
    pub fn write(&self, offset: usize, from: &[u8]) {
        let (head, words, tail) = self.cells(offset, from.len());
        // Pairs with the fence in `read`: a flag that is written after its data is seen after it.
        fence(Release);
        // SAFETY: both have that many bytes, and ours are atomics.
        if unsafe { copy_fast(from.as_ptr(), self.as_ptr().add(offset), from.len()) } {
            return;
        }
        let (from_head, rest) = from.split_at(head.len());
        let (from_words, from_tail) = rest.as_chunks();
        for (to, from) in words.iter().zip(from_words) {
            to.store(u64::from_ne_bytes(*from), Relaxed);
        }
        for (to, from) in head.iter().zip(from_head).chain(tail.iter().zip(from_tail)) {
            to.store(*from, Relaxed);
        }
    }

    /// A copy of all of it.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        self.read(0, &mut bytes);
        bytes
    }

    /// The 8 bytes at `offset`. An adapter's atomics need not be atomic against the CPU's.
    ///
    /// # Panics
    /// If they are out of bounds, or not aligned to 8.
    #[inline]
    #[track_caller]
    pub fn atomic(&self, offset: usize) -> &AtomicU64 {
        match self.cells(offset, 8) {
            (_, [word], _) => word,
            _ => panic!("the bytes at offset {offset} are not aligned to 8"),
        }
    }

    /// The bytes before the first aligned word, the words, and the bytes after them.
    #[inline]
    #[track_caller]
    fn cells(&self, offset: usize, length: usize) -> (&[AtomicU8], &[AtomicU64], &[AtomicU8]) {
        let range = within(offset..offset.saturating_add(length), self.len());
        // SAFETY: the range is ours, safe code reaches it only through atomics, and any 8 aligned
        // bytes are an atomic word.
        unsafe {
            let start = self.piece.start.add(range.start).cast::<AtomicU8>();
            slice::from_raw_parts(start.as_ptr(), length).align_to()
        }
    }

    pub(crate) fn belongs_to(&self, pd: &ProtectionDomain) -> bool {
        self.piece.registration.pd.is(pd)
    }

    /// Its first byte. Using the pointer is sound only while no peer or request writes the bytes
    /// that are read, and none touches the bytes that are written.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.piece.start.as_ptr()
    }

    /// A view with no copy.
    ///
    /// # Safety
    /// No peer, request or thread may write these bytes while the view lives.
    pub unsafe fn as_slice(&self) -> &[u8] {
        // SAFETY: the caller rules out writes.
        unsafe { slice::from_raw_parts(self.as_ptr(), self.len()) }
    }

    /// Ends peers' access to what [`Exposure::register`] was given, and returns it.
    ///
    /// # Errors
    /// Returns the memory if its owner is not a `T`; if clones, slices, requests or windows still
    /// hold it; or if a suspended peer could still write to it.
    pub fn into_owner<T: 'static>(mut self) -> Result<T, Self> {
        self.piece.take_owner().ok_or(self)
    }
}

/// Copies if it has a faster way than word by word, and says whether it has. Unlike `memcpy`, the
/// instruction acts as a relaxed atomic access to each byte.
///
/// # Safety
/// Both sides must have `length` bytes.
#[inline]
unsafe fn copy_fast(from: *const u8, to: *mut u8, length: usize) -> bool {
    #[cfg(target_arch = "x86_64")]
    if length >= 512 {
        // SAFETY: passed on from the caller.
        unsafe {
            std::arch::asm!("rep movsb", inout("rsi") from => _, inout("rdi") to => _,
                inout("rcx") length => _, options(nostack, preserves_flags));
        }
        return true;
    }
    _ = (from, to, length);
    false
}

impl fmt::Debug for ExposedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ExposedMemory({} bytes)", self.len())
    }
}
