//! The two sides of an operation. The local side is a plain slice or part of an array, and the
//! remote side is a range of a window.

use super::reduction::Operands;
use super::{Array, Combiner, Element, Part, Shape};
use ferroce::{ExposedMemory, MappedMemory, RemoteSlice};
use sealed::Sealed;
use std::borrow::Borrow;
use std::ops::Range;
use std::ptr;
use zerocopy::IntoBytes;

/// What an operation reads.
///
/// A Rust slice, vector or array has been copied when the call returns. An [`Array`] or a [`Part`]
/// is read in place, at any time until the operation completes.
pub trait Source<T>: Sealed<T> {}

/// What an operation fills.
///
/// With a Rust slice, vector or array, the call waits until the sink is filled. With an [`Array`]
/// or a [`Part`], the call does not wait.
pub trait Sink<T>: Sealed<T> {}

mod sealed {
    pub trait Sealed<T> {
        fn side<'a>(self) -> super::Opaque<'a>
        where
            Self: 'a;
    }

    #[expect(missing_debug_implementations, reason = "it cannot be named")]
    pub struct Opaque<'a>(pub(crate) super::SideRef<'a>);
}
use sealed::Opaque;

/// The local side as a call has borrowed it from the program.
pub(crate) type SideRef<'a> = Side<'a, &'a ExposedMemory>;
/// The local side as the engine stores it. An array is kept alive by its own handle. A slice is
/// stored only while the call that has borrowed the slice is running.
pub(crate) type StoredSide = Side<'static, ExposedMemory>;

/// The local memory of an operation. `M` is a reference to an array's memory, or a handle to it.
pub(crate) enum Side<'a, M> {
    /// The caller's own bytes, as a source.
    Slice(&'a [u8]),
    /// The caller's own bytes, as a sink.
    SliceMut(&'a mut [u8]),
    /// The caller's own elements, as a sink that combines what is written with what is there.
    Combined(&'a mut [u8], Combiner),
    /// `length` bytes of registered memory, which lie from `offset` on as `shape` says.
    Array { memory: M, job_id: u64, offset: usize, length: usize, shape: Shape },
}

impl StoredSide {
    pub(crate) const EMPTY: Self = Self::Slice(&[]);
}

impl<'a> SideRef<'a> {
    #[inline(always)]
    pub(crate) fn of<T: Element>(values: &'a [T]) -> Self {
        Self::Slice(values.as_bytes())
    }

    #[inline(always)]
    pub(crate) fn of_mut<T: Element>(values: &'a mut [T]) -> Self {
        Self::SliceMut(values.as_mut_bytes())
    }

    /// All the bytes of a source: the slice itself, or a copy of the array's bytes in `scratch`.
    #[inline(always)]
    pub(crate) fn as_bytes<'b>(&'b self, scratch: &'b mut [u8]) -> &'b [u8] {
        if let Self::Slice(bytes) = self {
            return bytes;
        }
        self.read(0, &mut scratch[..self.len()]);
        &scratch[..self.len()]
    }

    /// The bytes `range` of a source that has no gaps.
    #[inline(always)]
    pub(crate) fn part(&self, range: Range<usize>) -> SideRef<'_> {
        match *self {
            Self::Array { memory, job_id, offset, length, shape } => {
                assert!(range.end <= length && shape.is_contiguous(length));
                let (offset, length) = (offset + range.start, range.len());
                Side::Array { memory, job_id, offset, length, shape }
            }
            Self::Slice(bytes) => Side::Slice(&bytes[range]),
            _ => unreachable!("only a source is divided"),
        }
    }

    /// A copy of all the bytes of a source.
    pub(crate) fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        self.read(0, &mut bytes);
        bytes
    }

    /// All the bytes of a source, if they have no gaps.
    #[inline(always)]
    pub(crate) fn operands(&self) -> Option<Operands<'_>> {
        match *self {
            Self::Slice(bytes) => Some(bytes.into()),
            Self::Array { memory, offset, length, shape, .. } if shape.is_contiguous(length) => {
                Some(Operands::of_exposed(memory).part(offset..offset + length))
            }
            _ => None,
        }
    }

    /// Copies the bytes `range` of a source to `offset` in a mapped window.
    #[inline(always)]
    pub(crate) fn copy_to_mapped(&self, range: Range<usize>, to: &MappedMemory, offset: usize) {
        match *self {
            Self::Slice(bytes) => to.write(offset, &bytes[range]),
            Self::SliceMut(_) | Self::Combined(..) => unreachable!("only a source is copied from"),
            Self::Array { memory, offset: start, shape, .. } => {
                for (at, run) in shape.runs(range.start, range.len()) {
                    to.write_from_exposed(
                        offset + run.start,
                        memory,
                        start + at..start + at + run.len(),
                    );
                }
            }
        }
    }

    /// Fills the bytes `range` of a sink from `offset` in a mapped window.
    #[inline(always)]
    pub(crate) fn copy_from_mapped(
        &mut self,
        range: Range<usize>,
        from: &MappedMemory,
        offset: usize,
    ) {
        match *self {
            Self::Slice(_) => unreachable!("only a sink is written to"),
            Self::Combined(..) => unreachable!("a get combines nothing"),
            Self::SliceMut(ref mut bytes) => from.read(offset, &mut bytes[range]),
            Self::Array { memory, offset: start, shape, .. } => {
                for (at, run) in shape.runs(range.start, range.len()) {
                    from.read_to_exposed(
                        offset + run.start,
                        memory,
                        start + at..start + at + run.len(),
                    );
                }
            }
        }
    }

    /// A handle to the side if it is an array with no gaps, which a peer can read at one address.
    #[inline]
    pub(crate) fn contiguous_array(&self) -> Option<StoredSide> {
        let Self::Array { memory, job_id, offset, length, shape } = *self else { return None };
        (shape.is_contiguous(length)).then(|| Side::Array {
            memory: memory.clone(),
            job_id,
            offset,
            length,
            shape,
        })
    }

    /// The side in the form that the engine stores.
    ///
    /// # Safety
    /// If the side is a slice, the result must be dropped before `self` is used again, and before
    /// the borrow of the slice ends.
    #[inline(always)]
    pub(crate) unsafe fn erase_lifetime(&mut self) -> StoredSide {
        match *self {
            // SAFETY: the caller drops the result while the slice is still borrowed.
            Self::Slice(bytes) => Side::Slice(unsafe { &*ptr::from_ref(bytes) }),
            // SAFETY: as above, and the caller does not use `self` meanwhile.
            Self::SliceMut(ref mut bytes) => Side::SliceMut(unsafe { &mut *ptr::from_mut(*bytes) }),
            Self::Combined(ref mut bytes, how) => {
                // SAFETY: as above.
                Side::Combined(unsafe { &mut *ptr::from_mut(*bytes) }, how)
            }
            Self::Array { memory, job_id, offset, length, shape } => {
                Side::Array { memory: memory.clone(), job_id, offset, length, shape }
            }
        }
    }
}

impl<M: Borrow<ExposedMemory>> Side<'_, M> {
    /// The length in bytes.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Slice(bytes) => bytes.len(),
            Self::SliceMut(bytes) | Self::Combined(bytes, _) => bytes.len(),
            Self::Array { length, .. } => *length,
        }
    }

    #[inline]
    pub(crate) fn is_slice(&self) -> bool {
        !matches!(self, Self::Array { .. })
    }

    /// Fills `into` with the side's bytes from `position` on.
    #[inline(always)]
    pub(crate) fn read(&self, position: usize, into: &mut [u8]) {
        match self {
            Self::Slice(bytes) => into.copy_from_slice(&bytes[position..][..into.len()]),
            Self::SliceMut(bytes) | Self::Combined(bytes, _) => {
                into.copy_from_slice(&bytes[position..][..into.len()])
            }
            Self::Array { memory, offset, shape, .. } => {
                for (at, run) in shape.runs(position, into.len()) {
                    memory.borrow().read(offset + at, &mut into[run]);
                }
            }
        }
    }

    /// Copies `from` into the side, at `position`. The side must have come from a [`Sink`].
    #[inline(always)]
    pub(crate) fn write(&mut self, position: usize, from: &[u8]) {
        assert!(position + from.len() <= self.len());
        match self {
            Self::Slice(_) => unreachable!("only a sink is written to"),
            Self::SliceMut(bytes) => bytes[position..][..from.len()].copy_from_slice(from),
            Self::Combined(bytes, how) => how.apply(&mut bytes[position..][..from.len()], from),
            Self::Array { memory, offset, shape, .. } => {
                for (at, run) in shape.runs(position, from.len()) {
                    (*memory).borrow().write(*offset + at, &from[run]);
                }
            }
        }
    }
}

/// The remote side of an operation, which has been checked to lie within its window.
#[derive(Clone, Copy)]
pub(crate) struct RemoteRange {
    pub(crate) window: u32,
    pub(crate) rank: usize,
    /// The whole of the window's memory at `rank`.
    pub(crate) memory: RemoteSlice,
    pub(crate) offset: usize,
    pub(crate) shape: Shape,
}

macro_rules! slices {
    ($role:ident for $type:ty $(, $size:ident)?: $of:ident) => {
        impl<T: Element $(, const $size: usize)?> $role<T> for $type {}

        impl<T: Element $(, const $size: usize)?> Sealed<T> for $type {
            #[inline(always)]
            fn side<'a>(self) -> Opaque<'a> where Self: 'a {
                Opaque(Side::$of::<T>(self))
            }
        }
    };
}

slices!(Source for &[T]: of);
slices!(Source for &Vec<T>: of);
slices!(Source for &[T; N], N: of);
slices!(Sink for &mut [T]: of_mut);
slices!(Sink for &mut Vec<T>: of_mut);
slices!(Sink for &mut [T; N], N: of_mut);

impl<T: Element> Source<T> for Part<'_, T> {}
impl<T: Element> Sink<T> for Part<'_, T> {}
impl<T: Element> Source<T> for &Array<T> {}
impl<T: Element> Sink<T> for &Array<T> {}

impl<T: Element> Sealed<T> for Part<'_, T> {
    #[inline(always)]
    fn side<'a>(self) -> Opaque<'a>
    where
        Self: 'a,
    {
        let Self { array, offset, length, shape, .. } = self;
        Opaque(Side::Array { memory: &array.memory, job_id: array.job_id, offset, length, shape })
    }
}

impl<T: Element> Sealed<T> for &Array<T> {
    #[inline(always)]
    fn side<'a>(self) -> Opaque<'a>
    where
        Self: 'a,
    {
        self.part(..).side()
    }
}
