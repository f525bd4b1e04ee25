//! Room for a queue's entries, which costs no memory until it is used.
//!
//! Posting must not allocate, so all room is set aside at the start. From the allocator, each such
//! array would make a page resident at once, for its own records. A mapping makes none.

use memmap2::{MmapOptions, MmapRaw};
use std::alloc::{self, Layout};
use std::ptr::NonNull;

/// Less than this shares a page with other things.
const LEAST_MAPPED: usize = 2048;

/// Zeroed places for values of `T`, which it never drops.
#[derive(Debug)]
pub struct Reserve<T> {
    start: NonNull<T>,
    layout: Layout,
    mapping: Option<MmapRaw>,
}

// SAFETY: it owns its places, and hands out only raw pointers to them.
unsafe impl<T: Send> Send for Reserve<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Reserve<T> {}

impl<T> Reserve<T> {
    /// Room for `count` values, or for one if that is zero.
    pub fn new(count: usize) -> Self {
        const { assert!(size_of::<T>() > 0 && align_of::<T>() <= LEAST_MAPPED) };
        let layout = Layout::array::<T>(count.max(1)).expect("queues have limits");
        let map = || MmapOptions::new().len(layout.size()).map_anon().map(MmapRaw::from);
        let mapping = (layout.size() >= LEAST_MAPPED).then(map).transpose();
        let mapping = mapping.unwrap_or_else(|_| alloc::handle_alloc_error(layout));
        // SAFETY: the size is not zero.
        let start = mapping
            .as_ref()
            .map_or_else(|| unsafe { alloc::alloc_zeroed(layout) }, MmapRaw::as_mut_ptr);
        let start = NonNull::new(start.cast()).unwrap_or_else(|| alloc::handle_alloc_error(layout));
        Self { start, layout, mapping }
    }

    /// The first place.
    #[inline(always)]
    pub fn start(&self) -> *mut T {
        self.start.as_ptr()
    }
}

impl<T> Drop for Reserve<T> {
    fn drop(&mut self) {
        if self.mapping.is_none() {
            // SAFETY: `new` has allocated it with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr().cast(), self.layout) };
        }
    }
}
