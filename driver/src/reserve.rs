//! Room for a queue's entries, which costs no memory until it is used.
//!
//! Posting must not allocate, so all room is set aside at the start. From the allocator, each such
//! array would make a page resident at once, for its own records. A mapping makes none.

use crate::{Error, Result, page_size};
use memmap2::{MmapOptions, MmapRaw};
use std::alloc::{self, Layout};
use std::io;
use std::ptr::NonNull;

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
    pub fn new(count: usize) -> Result<Self> {
        const { assert!(size_of::<T>() > 0 && align_of::<T>() <= 4096) };
        let layout = Layout::array::<T>(count.max(1)).expect("queues have limits");
        let map = || MmapOptions::new().len(layout.size()).map_anon().map(MmapRaw::from);
        // Less than half a page shares one with other things.
        let mapping = (2 * layout.size() as u64 >= page_size()).then(map).transpose();
        let mapping = mapping.map_err(no_room)?;
        // SAFETY: the size is not zero.
        let start = mapping
            .as_ref()
            .map_or_else(|| unsafe { alloc::alloc_zeroed(layout) }, MmapRaw::as_mut_ptr);
        let start = NonNull::new(start.cast());
        let start = start.ok_or_else(|| no_room(io::Error::from_raw_os_error(libc::ENOMEM)))?;
        Ok(Self { start, layout, mapping })
    }

    /// The first place.
    #[inline(always)]
    pub fn start(&self) -> *mut T {
        self.start.as_ptr()
    }
}

fn no_room(error: io::Error) -> Error {
    Error::system("make room for the queue", "allocating memory", error)
        .with_remedy("use smaller queues, or raise the limit on address space (ulimit -v)")
}

impl<T> Drop for Reserve<T> {
    fn drop(&mut self) {
        if self.mapping.is_none() {
            // SAFETY: `new` has allocated it with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr().cast(), self.layout) };
        }
    }
}
