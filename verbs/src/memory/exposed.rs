//! Registered bytes that peers can reach.

use super::number::{Number, cast_mut};
use super::regions::{Regions, duplicate};
use super::registration::{RegisterError, Segment};
use super::{DmaBuffer, FrozenBuffer, RemoteSlice, copy, within};
use crate::ProtectionDomain;
use ferroce_driver::{Access, Result, Sge};
use std::ops::RangeBounds;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::{fmt, slice};

/// Makes memory that peers can reach: [`ExposedMemory`], a [`FrozenBuffer`] or a [`DmaBuffer`].
///
/// ```
#[doc = include_str!("../doc_setup/device.rs.in")]
/// // New memory, which peers may read and write.
/// let inbox = pd.expose(Access::REMOTE_READ | Access::REMOTE_WRITE).allocate(4096)?;
/// assert!(inbox.remote_access().contains(Access::REMOTE_WRITE));
///
/// // The program's own memory, which peers may only read.
/// let table = pd.expose(Access::REMOTE_READ).register(vec![7u8; 100])?;
/// assert_eq!(table.remote_access(), Access::REMOTE_READ);
///
/// // Memory that peers address from 0.
/// let slots = pd.expose(Access::REMOTE_WRITE).iova(0).allocate(4096)?;
/// assert_eq!(slots.remote().addr(), 0);
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Exposure<'a> {
    pd: &'a ProtectionDomain,
    access: Access,
    iova: Option<u64>,
}

impl<'a> Exposure<'a> {
    pub(crate) fn new(pd: &'a ProtectionDomain, access: Access) -> Self {
        Self { pd, access, iova: None }
    }

    /// Sets the address by which peers name the first byte. The default is the byte's virtual
    /// address. Both addresses must have the same offset within a page; allocated memory starts at
    /// a page boundary.
    ///
    /// An adapter then registers the memory twice, because local SGEs need the virtual address.
    pub fn iova(mut self, iova: u64) -> Self {
        self.iova = Some(iova);
        self
    }

    /// Allocates zeroed memory, of the kind that the device reaches fastest.
    pub fn allocate(self, length: usize) -> Result<ExposedMemory> {
        Segment::allocate(self.pd, length, self.access, self.iova)
            .map(|segment| ExposedMemory { segment })
    }

    /// Registers memory that the program already has, without copying it.
    ///
    /// With no right but `REMOTE_READ`, an adapter pins the memory only for reading, so a mapped
    /// file stays clean. The first request that has the memory as its sink registers the memory for
    /// writing.
    pub fn register<T>(self, owner: T) -> Result<ExposedMemory, RegisterError<T>>
    where
        T: AsMut<[u8]> + Send + 'static,
    {
        self.register_numbers(owner)
    }

    /// As [`register`](Self::register), for plain numbers, such as a `Vec<f32>`.
    pub fn register_numbers<T, N>(self, owner: T) -> Result<ExposedMemory, RegisterError<T>>
    where
        T: AsMut<[N]> + Send + 'static,
        N: Number,
    {
        Segment::register(
            self.pd,
            owner,
            |owner| cast_mut(owner.as_mut()),
            |_| self.access,
            self.iova,
        )
        .map(|segment| ExposedMemory { segment })
    }

    /// As [`ProtectionDomain::register_read_only`], for peers to [read](FrozenBuffer::remote).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the access would let anything write.
    pub fn register_read_only<T, N>(self, owner: T) -> Result<FrozenBuffer, RegisterError<T>>
    where
        T: AsRef<[N]> + Send + 'static,
        N: Number,
    {
        FrozenBuffer::register(self.pd, owner, self.access, self.iova)
    }

    /// Registers `length` bytes of a dma-buf, from `offset` on. A GPU's runtime exports its memory as a
    /// dma-buf. The default [`iova`](Self::iova) is `offset`.
    pub fn register_dma_buf(
        self,
        dma_buf: impl AsFd,
        offset: u64,
        length: usize,
    ) -> Result<DmaBuffer> {
        let access = self.access | Access::LOCAL_WRITE;
        let regions =
            Regions::of_dma_buf(self.pd, duplicate(dma_buf)?, (offset, length), access, self.iova)?;
        Ok(DmaBuffer { segment: Segment::whole(regions, access) })
    }
}

/// Memory that peers may read or change at any moment. Clones and slices share the memory, and
/// peers lose their access when the last clone or slice is dropped.
///
/// This type never lends out plain bytes. Copy in and out, or use [atomics](Self::atomic). A read
/// that races with a write sees some mix of old and new bytes, whether the program or a peer is the
/// reader. Calls of [`write`](Self::write) become visible in the order in which they were made.
///
/// ```
#[doc = include_str!("../doc_setup/connected.rs.in")]
/// let memory = pd.expose(Access::REMOTE_WRITE).allocate(4096)?;
/// memory.write(0, b"hello, ");
///
/// peer.post(Request::write("world", memory.remote().slice(7..)))?;
/// peer_cq.next(timeout)?.check()?;
///
/// let mut text = [0; 12];
/// memory.read(0, &mut text);
/// assert_eq!(&text, b"hello, world");
/// # Ok::<(), ferroce::Error>(())
/// ```
///
/// A key is valid in only one protection domain. [`in_domain`](Self::in_domain) registers the same
/// bytes with another protection domain, such as that of a second device:
///
/// ```
#[doc = include_str!("../doc_setup/device.rs.in")]
/// let memory = pd.expose(Access::REMOTE_READ).allocate(5)?;
/// let other_pd = device.protection_domain()?;
/// let in_other_pd = memory.in_domain(&other_pd)?;
///
/// memory.write(0, b"hello");
/// assert_eq!(in_other_pd.to_vec(), b"hello");
/// assert_ne!(in_other_pd.remote().rkey(), memory.remote().rkey());
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone)]
pub struct ExposedMemory {
    pub(super) segment: Segment,
}

impl ExposedMemory {
    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.segment.length
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A part of the memory.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[inline]
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        Self { segment: self.segment.part(within(range, self.len())) }
    }

    /// The address, length and key that a peer needs to reach this memory. The key is good for the
    /// whole region, even if this is a slice: to confine a peer, bind a
    /// [`MemoryWindow`](crate::MemoryWindow).
    pub fn remote(&self) -> RemoteSlice {
        self.segment.remote()
    }

    /// The SGE for this memory as the source or the sink of a [raw](crate::raw) request. The length
    /// saturates at `u32::MAX`.
    ///
    /// The first call registers the memory as a raw sink, unless the memory can already serve as
    /// one. If the registration fails, the SGE serves only as a source.
    #[inline]
    pub fn sge(&self) -> Sge {
        self.segment.raw_sge().unwrap_or_else(|_| self.source_sge())
    }

    /// The SGE for this memory as the source of a [raw](crate::raw) request. Unlike
    /// [`sge`](Self::sge), this never pins the memory for writing.
    #[inline]
    pub fn source_sge(&self) -> Sge {
        self.segment.sge()
    }

    /// Copies out the bytes from `offset` on, to fill `into`.
    ///
    /// # Panics
    /// If the bytes are out of bounds.
    #[track_caller]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: the range lies in this memory, and exposed memory is never lent mutably, as
        // `into` is.
        unsafe { copy::read(self.pointer(offset, into.len()), into) };
        // Pairs with the fence in `write`, and the device's store of a write's last word.
        fence(Acquire);
    }

    /// Copies `from` in, at `offset`.
    ///
    /// # Panics
    /// If the bytes are out of bounds.
    #[track_caller]
    pub fn write(&self, offset: usize, from: &[u8]) {
        let to = self.pointer(offset, from.len());
        // Pairs with the fence in `read`: a flag that is written after its data becomes visible
        // after the data.
        fence(Release);
        // SAFETY: the range lies in this memory, and safe code has references to the range only as
        // atomics.
        unsafe { copy::write(from, to) };
    }

    /// A copy of all the bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        self.read(0, &mut bytes);
        bytes
    }

    /// The 8 bytes at `offset`, as an atomic. An adapter's atomic operations need not be atomic with
    /// respect to the CPU's atomic operations.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/connected.rs.in")]
    /// use std::sync::atomic::Ordering::Release;
    ///
    /// // Publish a version number for peers to read.
    /// let memory = pd.expose(Access::REMOTE_READ).allocate(4096)?;
    /// memory.atomic(8).store(42, Release);
    ///
    /// peer.post(Request::read(pd.buffer(8)?, memory.remote().slice(8..16)))?;
    /// assert_eq!(peer_cq.next(timeout)?.data(), 42u64.to_ne_bytes());
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    ///
    /// # Panics
    /// If the bytes are out of bounds, or not aligned to 8.
    #[inline]
    #[track_caller]
    pub fn atomic(&self, offset: usize) -> &AtomicU64 {
        let word = self.pointer(offset, 8).cast::<u64>();
        assert!(word.is_aligned(), "the bytes at offset {offset} are not aligned to 8");
        // SAFETY: the word lies in this memory and is aligned. Safe code reaches the word only as
        // this atomic, or through the assembly of `copy`.
        unsafe { AtomicU64::from_ptr(word) }
    }

    /// A pointer to the `length` bytes at `offset`. Panics if the bytes are out of bounds.
    #[inline]
    #[track_caller]
    pub(super) fn pointer(&self, offset: usize, length: usize) -> *mut u8 {
        self.as_ptr().wrapping_add(within(offset..offset.saturating_add(length), self.len()).start)
    }

    pub(crate) fn belongs_to(&self, pd: &ProtectionDomain) -> bool {
        self.segment.registration.pd.is(pd)
    }

    /// A pointer to the first byte. Using the pointer is sound only while no peer or request writes
    /// the bytes that are read, and no peer or request touches the bytes that are written.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.segment.start.as_ptr()
    }

    /// A view with no copy.
    ///
    /// # Safety
    /// No peer, request or thread may write these bytes while the view lives.
    pub unsafe fn as_slice(&self) -> &[u8] {
        // SAFETY: the caller rules out writes.
        unsafe { slice::from_raw_parts(self.as_ptr(), self.len()) }
    }

    /// Ends peers' access, and returns the object that [`Exposure::register`] was given.
    ///
    /// # Errors
    /// Returns the memory if its owner is not a `T`; if clones, slices, requests or windows still
    /// hold the memory; or if a suspended peer could still write to the memory.
    pub fn into_owner<T: 'static>(mut self) -> Result<T, Self> {
        self.segment.take_owner().ok_or(self)
    }
}

impl fmt::Debug for ExposedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ExposedMemory({} bytes)", self.len())
    }
}
