//! Registered elements, which operations use in place.

use super::atomic_flags::{self, TargetFlags};
use super::{Element, Shape};
use crate::job_info::JobInfo;
use crate::{Error, Result};
use ferroce::{Access, ExposedMemory};
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;
use std::{fmt, slice};
use zerocopy::IntoBytes;

/// Where a window that may be mapped starts in its page. A large `Vec` starts 16 bytes into a page, and a
/// copy whose destination lies that little above its source takes a fifth longer.
const WINDOW_OFFSET: usize = 2048;

/// Registered elements, from [`Job::array`](crate::Job::array) or
/// [`Window::local`](crate::Window::local). Clones refer to the same elements.
///
/// An operation may change the elements at any moment, so they are copied in and out and never
/// borrowed. A copy that races with a write sees, in each byte, the old value or the new.
///
/// ```
#[doc = include_str!("../doc_setup/two_ranks.rs.in")]
/// let (window, array) = (endpoint.window::<u32>(2)?, job.array::<u32>(4)?);
/// array.write(0, &[1, 2]);
/// // Each operation uses the array in place, until the operation has completed.
/// endpoint.put(array.part(..2), window.at(peer, 0))?.wait()?;
/// endpoint.get(window.at(peer, 0), array.part(2..))?.wait()?;
/// assert_eq!(array.to_vec(), [1, 2, 1, 2]);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct Array<T> {
    pub(crate) memory: ExposedMemory,
    /// The [`JobInfo::id`] of the array's job.
    pub(crate) job_id: u64,
    element: PhantomData<T>,
}

const WINDOW_ACCESS: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// The program's own elements, as the bytes that are registered.
struct Owner<M, T>(M, PhantomData<T>);

impl<M: AsMut<[T]>, T: Element> AsMut<[u8]> for Owner<M, T> {
    fn as_mut(&mut self) -> &mut [u8] {
        self.0.as_mut().as_mut_bytes()
    }
}

impl<T: Element> Array<T> {
    pub(crate) fn allocate(job: &JobInfo, len: usize, access: Access) -> Result<Self> {
        let bytes = Self::bytes_for(len)?;
        Ok(Self::new(job, job.pd.expose(access).allocate(bytes.max(1))?.slice(..bytes)))
    }

    /// This rank's part of a window, with its flags if other ranks may map the window.
    pub(crate) fn allocate_window(
        job: &JobInfo,
        len: usize,
    ) -> Result<(Self, Option<TargetFlags>)> {
        let access = WINDOW_ACCESS;
        if !job.maps_windows() {
            return Ok((Self::allocate(job, len, access)?, None));
        }
        let bytes = Self::bytes_for(len)?;
        let flags = atomic_flags::place(bytes, job.endpoints());
        let memory = job.pd.expose(access).allocate(flags.end.saturating_add(WINDOW_OFFSET))?;
        let memory = memory.slice(WINDOW_OFFSET..);
        Ok((Self::new(job, memory.slice(..bytes)), Some(TargetFlags(memory.slice(flags)))))
    }

    /// This rank's part of a window, in the program's own memory.
    pub(crate) fn register_window(
        job: &JobInfo,
        memory: impl AsMut<[T]> + Send + 'static,
    ) -> Result<Self> {
        let registered = job.pd.expose(WINDOW_ACCESS).register(Owner(memory, PhantomData));
        Ok(Self::new(job, registered.map_err(ferroce::Error::from)?))
    }

    /// The memory that [`Self::register_window`] was given.
    pub(crate) fn into_owner<M: 'static>(self) -> Result<M> {
        self.memory.into_owner().map(|Owner::<M, T>(memory, _)| memory).map_err(|_| {
            let name = std::any::type_name::<M>();
            Error::invalid(format_args!(
                "the window was not made over a {name}, or a clone of its `local()` or an unfinished operation still uses the memory"
            ))
        })
    }

    fn bytes_for(len: usize) -> Result<usize> {
        let too_many = || Error::invalid(format_args!("{len} elements fit no memory"));
        len.checked_mul(size_of::<T>()).ok_or_else(too_many)
    }

    fn new(job: &JobInfo, memory: ExposedMemory) -> Self {
        Self { memory, job_id: job.id, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.memory.len() / size_of::<T>()
    }

    /// Whether the array has no elements.
    pub fn is_empty(&self) -> bool {
        self.memory.is_empty()
    }

    /// Copies out the elements from `index` on, to fill `into`.
    ///
    /// # Panics
    /// If the elements are out of bounds.
    #[track_caller]
    pub fn read(&self, index: usize, into: &mut [T]) {
        self.memory
            .read(self.part(index..index.saturating_add(into.len())).offset, into.as_mut_bytes());
        // Data that is read after a flag must be no older than the flag.
        fence(Acquire);
    }

    /// Copies `from` in, at `index`.
    ///
    /// # Panics
    /// If the elements are out of bounds.
    #[track_caller]
    pub fn write(&self, index: usize, from: &[T]) {
        self.memory
            .write(self.part(index..index.saturating_add(from.len())).offset, from.as_bytes());
        // Pairs with the fence in `read`: a reader that sees any byte of a later put also sees this
        // write.
        fence(Release);
    }

    /// A copy of one element.
    ///
    /// # Panics
    /// If `index` is out of bounds.
    #[inline]
    #[track_caller]
    pub fn get(&self, index: usize) -> T {
        let mut value = T::default();
        self.read(index, slice::from_mut(&mut value));
        value
    }

    /// A copy of all the elements.
    pub fn to_vec(&self) -> Vec<T> {
        let mut values = vec![T::default(); self.len()];
        self.read(0, &mut values);
        values
    }

    /// A range of the elements, as the local side of an operation.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[inline]
    #[track_caller]
    pub fn part(&self, range: impl RangeBounds<usize>) -> Part<'_, T> {
        let len = self.len();
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => len,
        };
        assert!(
            start <= end && end <= len,
            "the range {start}..{end} is not within {len} elements"
        );
        let [offset, extent] = [start, end - start].map(|count| count * size_of::<T>());
        Part { array: self, offset, extent, length: extent, shape: Shape::CONTIGUOUS }
    }

    /// A pointer to the first element, for computing in place. Reading through the pointer is sound
    /// only while nothing else writes those elements, and writing only while nothing else accesses
    /// them.
    pub fn as_ptr(&self) -> *mut T {
        self.memory.as_ptr().cast()
    }
}

impl<T: Element> fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array([{}; {}])", std::any::type_name::<T>(), self.len())
    }
}

/// Some elements of an [`Array`].
#[derive(Clone, Copy, Debug)]
pub struct Part<'a, T: Element> {
    pub(super) array: &'a Array<T>,
    // All in bytes. `extent` includes the gaps between strided blocks, and `length` does not.
    pub(super) offset: usize,
    extent: usize,
    pub(super) length: usize,
    pub(super) shape: Shape,
}

impl<T: Element> Part<'_, T> {
    /// Takes only the first `block` elements of every `stride` in the range. If `stride` is the
    /// length of a matrix's rows, the part is `block` columns of the matrix.
    ///
    /// # Panics
    /// If `block` is zero or above `stride`.
    #[must_use]
    #[track_caller]
    pub fn strided(self, block: usize, stride: usize) -> Self {
        let shape = Shape::new::<T>(block, stride);
        Self { shape, length: shape.length(self.extent), ..self }
    }
}
