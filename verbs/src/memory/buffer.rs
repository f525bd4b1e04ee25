//! Registered bytes that only this process can reach.

use super::number::{Number, cast, cast_mut};
use super::registration::{RegisterError, Segment};
use super::{BufferRange, ExposedMemory, FrozenBuffer, within};
use crate::ProtectionDomain;
use ferroce_driver::{Access, Result};
#[cfg(feature = "soft-nic")]
use ferroce_soft_nic::may_be_shared;
use std::any::TypeId;
use std::ops::{Deref, DerefMut, RangeBounds};
use std::{fmt, slice};

/// The reader of the process's mappings is part of the soft NIC.
#[cfg(not(feature = "soft-nic"))]
fn may_be_shared(_: &[u8]) -> bool {
    true
}

/// Registered bytes with one owner. A buffer dereferences to a byte slice.
///
/// A request uses the buffer's [length](slice::len), which can be set to anything up to the
/// capacity.
///
/// ```
#[doc = include_str!("../doc_setup/connected.rs.in")]
/// let mut buffer = pd.buffer(4096)?;
/// buffer[..5].copy_from_slice(b"hello");
/// buffer.set_len(5);
///
/// peer.receive(0, pd.buffer(4096)?)?;
/// qp.post(Request::send(buffer))?;
/// assert_eq!(peer_cq.next(timeout)?.data(), b"hello");
///
/// // The completion gives the buffer back, for the next message.
/// let mut buffer = cq.next(timeout)?.into_buffer().unwrap();
/// buffer.set_len(buffer.capacity());
/// assert_eq!(buffer.len(), 4096);
/// # Ok::<(), ferroce::Error>(())
/// ```
pub struct Buffer {
    pub(super) segment: Segment,
    pub(super) capacity: usize,
}

impl Buffer {
    pub(super) fn of(segment: Segment) -> Self {
        Self { capacity: segment.length, segment }
    }

    pub(crate) fn allocate(pd: &ProtectionDomain, length: usize, access: Access) -> Result<Self> {
        Segment::allocate(pd, length, access, None).map(Self::of)
    }

    pub(crate) fn register<T, N>(pd: &ProtectionDomain, owner: T) -> Result<Self, RegisterError<T>>
    where
        T: AsMut<[N]> + Send + 'static,
        N: Number,
    {
        // Putting off the pin for writing costs a second registration. That cost pays only for a
        // shared mapping, because Linux copies the pages of a private mapping for any pin.
        let is_heap =
            [TypeId::of::<Vec<N>>(), TypeId::of::<Box<[N]>>()].contains(&TypeId::of::<T>());
        let access =
            |bytes: &[u8]| match pd.device().pins_memory() && !is_heap && may_be_shared(bytes) {
                true => Access::empty(),
                false => Access::LOCAL_WRITE,
            };
        Segment::register(pd, owner, |owner| cast_mut(owner.as_mut()), access, None).map(Self::of)
    }

    /// The largest length that [`set_len`](Self::set_len) accepts.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Shortens or lengthens the buffer. No byte changes.
    ///
    /// # Panics
    /// If `length` is above the capacity.
    #[inline]
    #[track_caller]
    pub fn set_len(&mut self, length: usize) {
        self.segment.length = within(..length, self.capacity).end;
    }

    /// Cuts the buffer in two. `self` keeps the first `at` bytes, and the rest is returned.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/device.rs.in")]
    /// let mut header = pd.register(*b"headbody")?;
    /// let body = header.split_off(4);
    /// assert_eq!(&header[..], b"head");
    /// assert_eq!(&body[..], b"body");
    ///
    /// header.unsplit(body).unwrap();
    /// assert_eq!(&header[..], b"headbody");
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    ///
    /// # Panics
    /// If `at` is above the length.
    #[must_use = "use `set_len` to shorten a buffer"]
    #[track_caller]
    pub fn split_off(&mut self, at: usize) -> Self {
        let segment = self.segment.part(within(at.., self.len()));
        let rest = Self { segment, capacity: self.capacity - at };
        (self.segment.length, self.capacity) = (at, at);
        rest
    }

    /// Undoes [`split_off`](Self::split_off): appends `rest`, which must start where this buffer's
    /// capacity ends. The length then covers that capacity and the length of `rest`.
    ///
    /// # Errors
    /// Returns `rest` if it is not the next part of the same buffer.
    pub fn unsplit(&mut self, rest: Self) -> Result<(), Self> {
        let (first, next) = (&self.segment, &rest.segment);
        if !std::ptr::eq(&*first.registration, &*next.registration)
            || first.start.as_ptr().wrapping_add(self.capacity) != next.start.as_ptr()
        {
            return Err(rest);
        }
        self.segment.length = self.capacity + rest.len();
        self.capacity += rest.capacity;
        Ok(())
    }

    /// Makes a request use only the bytes `range`. The completion's [`data`](crate::Completion::data)
    /// lies in the range, and its [`into_buffer`](crate::Completion::into_buffer) gives the whole
    /// buffer back. This call makes one small allocation.
    ///
    /// ```
    /// # fn main() -> ferroce::Result<()> {
    /// # let device = ferroce::Device::builder().device("soft0").open()?;
    /// # let (pd, mut cq) = (device.protection_domain()?, device.completion_queue(256)?);
    /// # let mut qp = pd.queue_pair(&cq).build()?;
    /// # qp.connect(&qp.address())?;
    /// let target = pd.expose(ferroce::Access::REMOTE_WRITE).allocate(4)?;
    /// let buffer = pd.register(*b"head+body")?;
    /// qp.post(ferroce::Request::write(buffer.range(5..), target.remote()))?;
    /// let buffer = cq.next(std::time::Duration::from_secs(5))?.into_buffer().unwrap();
    /// assert_eq!((&target.to_vec()[..], &buffer[..]), (&b"body"[..], &b"head+body"[..]));
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[track_caller]
    pub fn range(self, range: impl RangeBounds<usize>) -> BufferRange {
        BufferRange { segment: self.segment.part(within(range, self.len())), whole: Box::new(self) }
    }

    /// The bytes as numbers.
    ///
    /// # Panics
    /// If the bytes are not a whole number of aligned `N`s.
    #[track_caller]
    pub fn numbers<N: Number>(&self) -> &[N] {
        cast::<u8, N>(self)
    }

    /// As [`numbers`](Self::numbers), but mutable.
    #[track_caller]
    pub fn numbers_mut<N: Number>(&mut self) -> &mut [N] {
        cast_mut::<u8, N>(self)
    }

    /// A second handle on the bytes, which can be cloned and sliced, so that many requests can use one
    /// buffer at once. Peers cannot reach the memory through the handle, and a read fills the memory
    /// as it fills a buffer: by the time that its completion is polled.
    ///
    /// # Safety
    /// The buffer must not be used, except to drop it, until the handle and all of its parts have been
    /// dropped.
    pub unsafe fn share(&self) -> ExposedMemory {
        ExposedMemory { segment: self.segment.privately() }
    }

    /// Cuts the buffer into buffers of `size` bytes. The last buffer may be shorter.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/device.rs.in")]
    /// // Three buffers from one registration.
    /// let chunks: Vec<Buffer> = pd.buffer(2500)?.into_chunks(1024).collect();
    /// assert_eq!(Vec::from_iter(chunks.iter().map(|chunk| chunk.len())), [1024, 1024, 452]);
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    ///
    /// # Panics
    /// If `size` is zero.
    #[track_caller]
    pub fn into_chunks(self, size: usize) -> impl ExactSizeIterator<Item = Self> + Send {
        assert!(size > 0, "a chunk cannot be empty");
        let whole = self.segment;
        let starts = (0..whole.length).step_by(size);
        starts.map(move |at| Self::of(whole.part(at..at + size.min(whole.length - at))))
    }

    /// Makes the buffer read-only, so that many requests can send the bytes at once.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/device.rs.in")]
    /// let frozen = pd.register(*b"shared")?.freeze();
    /// let clone = frozen.clone();
    /// assert_eq!(clone.as_ptr(), frozen.as_ptr());
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    pub fn freeze(self) -> FrozenBuffer {
        FrozenBuffer { segment: self.segment }
    }

    /// Deregisters the memory, and returns the object that [`ProtectionDomain::register`] was
    /// given.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/connected.rs.in")]
    /// peer.receive(0, pd.register(vec![0u8; 5])?)?;
    /// qp.post(Request::send("hello"))?;
    ///
    /// let buffer = peer_cq.next(timeout)?.into_buffer().unwrap();
    /// assert_eq!(buffer.into_owner::<Vec<u8>>().unwrap(), b"hello");
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    ///
    /// # Errors
    /// Returns the buffer if its owner is not a `T`, or other parts of the memory still exist.
    pub fn into_owner<T: 'static>(mut self) -> Result<T, Self> {
        self.segment.take_owner().ok_or(self)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are this buffer's alone, no request holds the buffer, and no key lets a
        // peer reach the bytes.
        unsafe { slice::from_raw_parts(self.segment.start.as_ptr(), self.segment.length) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.segment.start.as_ptr(), self.segment.length) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.len(), self.capacity)
    }
}
