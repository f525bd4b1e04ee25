//! Windows, and the remote addresses within them.

use crate::engine::Command;
use crate::memory::{Array, Element, RemoteRange, Shape};
use crate::worker::Worker;
use crate::{Error, Result};
use ferroce::{MappedMemory, RemoteSlice};
use std::fmt;
use std::sync::{Arc, OnceLock};

/// An array on every rank, which all ranks can access.
/// [`Endpoint::window`](crate::Endpoint::window) makes a window, and any endpoint of the job may
/// use it. Clones refer to the same window.
///
/// [`Endpoint::free_window`](crate::Endpoint::free_window) frees a window at once. Dropping a window
/// instead does not wait. Once every rank has dropped the window and its operations have
/// ended, the memory is freed when the next window is made or freed, or else with the job.
///
/// ```
#[doc = include_str!("doc_setup/two_ranks.rs.in")]
/// let window = endpoint.window::<u32>(4 + rank)?; // The ranks' lengths may differ.
/// assert_eq!(window.len_at(peer), Some(4 + peer));
///
/// endpoint.put(&[7, 8], window.at(peer, 0).strided(1, 2))?;
/// endpoint.fence(&window)?;
/// assert_eq!(window.local().to_vec()[..4], [7, 0, 8, 0]);
/// endpoint.free_window(window)?;
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct Window<T> {
    pub(crate) state: Arc<WindowState>,
    pub(crate) local: Array<T>,
}

/// What a rank knows of a window.
pub(crate) struct WindowState {
    /// The window's number, which is the same on every rank.
    pub(crate) id: u32,
    /// Each rank's memory, indexed by rank.
    pub(crate) regions: Box<[RemoteSlice]>,
    /// Each rank's memory with its flags, if the first operation there could map it. Empty if this rank
    /// maps no windows.
    pub(crate) mapped: Box<[OnceLock<Option<MappedMemory>>]>,
    /// Clones of the token exist while this rank may still access the window: here, in held locks,
    /// and in engines that have unfinished operations. The window is freed when no rank has a
    /// clone.
    pub(crate) token: Arc<()>,
    /// Each lock that this rank holds on the window has a clone.
    pub(crate) lock_token: Arc<()>,
    pub(crate) workers: Arc<[Arc<Worker>]>,
}

impl WindowState {
    #[inline(always)]
    pub(crate) fn mapped_at(&self, rank: usize) -> Option<&MappedMemory> {
        self.mapped.get(rank)?.get()?.as_ref()
    }
}

impl Drop for WindowState {
    fn drop(&mut self) {
        for worker in self.workers.iter() {
            worker.submit(Command::WindowDropped(self.id, self.token.clone()));
        }
    }
}

impl<T: Element> Window<T> {
    /// This rank's elements.
    pub fn local(&self) -> &Array<T> {
        &self.local
    }

    /// How many elements `rank` has, if there is such a rank.
    pub fn len_at(&self, rank: usize) -> Option<usize> {
        self.state.regions.get(rank).map(|region| region.len() / size_of::<T>())
    }

    /// The elements of `rank` from `index` on. The operation's local side sets their number.
    #[inline]
    pub fn at(&self, rank: usize, index: usize) -> Remote<'_, T> {
        Remote { window: self, rank, index, shape: Shape::CONTIGUOUS }
    }
}

impl<T: Element> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Window").field(&self.local).finish()
    }
}

/// A position in a [`Window`] on one rank: the remote side of an operation.
#[derive(Clone, Copy, Debug)]
pub struct Remote<'a, T: Element> {
    pub(crate) window: &'a Window<T>,
    pub(crate) rank: usize,
    index: usize,
    pub(crate) shape: Shape,
}

impl<T: Element> Remote<'_, T> {
    /// Takes only the first `block` elements of every `stride`, as [`Part::strided`](crate::Part::strided) does.
    ///
    /// # Panics
    /// If `block` is zero or above `stride`.
    #[must_use]
    #[track_caller]
    pub fn strided(self, block: usize, stride: usize) -> Self {
        Self { shape: Shape::new::<T>(block, stride), ..self }
    }

    /// The position in bytes, if `length` bytes fit the window there.
    #[inline(always)]
    pub(crate) fn offset_for(self, length: usize) -> Option<usize> {
        let offset = self.index.checked_mul(size_of::<T>())?;
        let end = offset.checked_add(self.shape.extent(length))?;
        (end <= self.window.state.regions.get(self.rank)?.len()).then_some(offset)
    }

    /// As `offset_for`, with all that the engine needs.
    #[inline(always)]
    pub(crate) fn resolve(self, length: usize) -> Result<RemoteRange> {
        let (Self { rank, shape, .. }, state) = (self, &*self.window.state);
        match self.offset_for(length) {
            Some(offset) => Ok(RemoteRange {
                window: state.id,
                rank,
                memory: state.regions[rank],
                offset,
                shape,
            }),
            None => Err(self.window.out_of_bounds(rank, self.index, shape.extent(length))),
        }
    }
}

impl<T: Element> Window<T> {
    #[cold]
    fn out_of_bounds(&self, rank: usize, index: usize, extent: usize) -> Error {
        let end = index.saturating_add(extent / size_of::<T>());
        match self.len_at(rank) {
            Some(len) => Error::invalid(format_args!(
                "the operation needs elements {index}..{end}, and rank {rank} has {len} in the window"
            )),
            None => Error::no_rank(rank, self.state.regions.len()),
        }
    }
}
