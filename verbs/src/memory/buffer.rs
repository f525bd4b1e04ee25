//! Registered bytes that only this process can reach.

use super::registration::{Piece, RegisterError};
use super::within;
use crate::ProtectionDomain;
use ferroce_driver::{Access, Result};
use ferroce_soft_nic::may_be_shared;
use std::any::TypeId;
use std::ops::{Deref, DerefMut, RangeBounds};
use std::{fmt, slice};

/// Registered bytes with one owner. It dereferences to a byte slice.
///
/// A request uses its [length](slice::len), which can be set to anything up to its capacity.
pub struct Buffer {
    pub(super) piece: Piece,
    pub(super) capacity: usize,
}

impl Buffer {
    fn of(piece: Piece) -> Self {
        Self { capacity: piece.length, piece }
    }

    pub(crate) fn allocate(pd: &ProtectionDomain, length: usize) -> Result<Self> {
        Piece::allocate(pd, length, Access::LOCAL_WRITE, None).map(Self::of)
    }

    pub(crate) fn register<T>(pd: &ProtectionDomain, owner: T) -> Result<Self, RegisterError<T>>
    where
        T: AsMut<[u8]> + Send + 'static,
    {
        // Pinning on first use takes a second registration. That pays only for a shared mapping:
        // Linux copies the pages of a private mapping for any pin.
        let is_heap =
            [TypeId::of::<Vec<u8>>(), TypeId::of::<Box<[u8]>>()].contains(&TypeId::of::<T>());
        let is_adapter = pd.device().link().is_none();
        let access = |bytes: &[u8]| match is_adapter && !is_heap && may_be_shared(bytes) {
            true => Access::empty(),
            false => Access::LOCAL_WRITE,
        };
        Piece::register(pd, owner, access, None).map(Self::of)
    }

    /// The most that its length can be.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Shortens or lengthens it. No byte changes.
    ///
    /// # Panics
    /// If `length` is above the capacity.
    #[inline]
    #[track_caller]
    pub fn set_len(&mut self, length: usize) {
        self.piece.length = within(..length, self.capacity).end;
    }

    /// Cuts it in two. It keeps the first `at` bytes, and returns the rest.
    ///
    /// # Panics
    /// If `at` is above the length.
    #[must_use = "use `set_len` to shorten a buffer"]
    #[track_caller]
    pub fn split_off(&mut self, at: usize) -> Self {
        let piece = self.piece.part(within(at.., self.len()));
        let rest = Self { piece, capacity: self.capacity - at };
        (self.piece.length, self.capacity) = (at, at);
        rest
    }

    /// Cuts it into buffers of `size` bytes. The last may be shorter.
    ///
    /// # Panics
    /// If `size` is zero.
    #[track_caller]
    pub fn into_chunks(self, size: usize) -> impl ExactSizeIterator<Item = Self> + Send {
        assert!(size > 0, "a chunk cannot be empty");
        let whole = self.piece;
        let starts = (0..whole.length).step_by(size);
        starts.map(move |at| Self::of(whole.part(at..at + size.min(whole.length - at))))
    }

    /// Makes it read-only, so that many requests can send it at once.
    pub fn freeze(self) -> FrozenBuffer {
        FrozenBuffer { piece: self.piece }
    }

    /// Deregisters what [`ProtectionDomain::register`] was given, and returns it.
    ///
    /// # Errors
    /// Returns the buffer if its owner is not a `T`, or other parts of it still exist.
    pub fn into_owner<T: 'static>(mut self) -> Result<T, Self> {
        self.piece.take_owner().ok_or(self)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are this buffer's alone, no request holds it, and no key lets a peer
        // reach them.
        unsafe { slice::from_raw_parts(self.piece.start.as_ptr(), self.piece.length) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.piece.start.as_ptr(), self.piece.length) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.len(), self.capacity)
    }
}

/// Registered bytes that can no longer change. Clones and slices share them.
#[derive(Clone)]
pub struct FrozenBuffer {
    pub(super) piece: Piece,
}

impl FrozenBuffer {
    /// A part of it.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[inline]
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        Self { piece: self.piece.part(within(range, self.len())) }
    }
}

impl Deref for FrozenBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: nothing writes to frozen bytes: requests that would are refused.
        unsafe { slice::from_raw_parts(self.piece.start.as_ptr(), self.piece.length) }
    }
}

impl fmt::Debug for FrozenBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FrozenBuffer({} bytes)", self.len())
    }
}
