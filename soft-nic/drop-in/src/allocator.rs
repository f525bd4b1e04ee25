//! `free` and `realloc`, for the pages that glibc's allocator unmaps without calling `munmap`.
//!
//! The soft NIC must learn of that before the addresses are mapped again, or an old key would reach
//! the new memory. Other allocators call `munmap` or `madvise`, which the soft NIC watches itself.
//! A block that stays mapped keeps its keys, as it does on an adapter.

use ferroce_driver::page_size;
use ferroce_soft_nic::{Next, before_unmapping, is_registered, on_load, unmapping_by};
use libc::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

static FREE: Next = Next::new("free\0");
static REALLOC: Next = Next::new("realloc\0");
static MALLOC_TRIM: Next = Next::new("malloc_trim\0");

// `dlsym` frees the program's last `dlerror`, which calls `realloc` while it uses that error.
on_load! {
    _ = [&FREE, &REALLOC, &MALLOC_TRIM].map(Next::resolve);
}

/// Relaxed: a thread that frees a registered block has been told of the registration.
static IS_WATCHING: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    /// glibc's record of the end of the main heap.
    static __curbrk: *mut c_void;
}

/// Call it before the program's memory is registered.
pub(crate) fn watch() {
    let library_of = |function: *const c_void| {
        let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: zeroes are a value of the structure, which the call fills in.
        unsafe { (libc::dladdr(function, info.as_mut_ptr()), info.assume_init().dli_fbase).1 }
    };
    if !IS_WATCHING.load(Relaxed) {
        let is_glibcs = library_of(FREE.resolve()) == library_of(libc::gnu_get_libc_version as _);
        IS_WATCHING.store(is_glibcs, Relaxed);
    }
}

/// The mapping that holds `block` alone, if it has one. glibc puts two words before a block: how far
/// into the mapping they are, and the size from there on with the flag `IS_MMAPPED`.
///
/// # Safety
/// `block` must be null, or come from glibc's allocator.
unsafe fn own_mapping(block: *mut c_void) -> Option<Range<usize>> {
    const IS_MMAPPED: usize = 2;
    // SAFETY: passed on from the caller.
    let (header, size) = unsafe {
        let header = ptr::NonNull::new(block)?.cast::<usize>().sub(2);
        (header, Some(header.add(1).read()).filter(|size| size & IS_MMAPPED != 0)?)
    };
    // SAFETY: as above.
    let (lead, at) = (unsafe { header.read() }, header.addr().get());
    Some(at - lead..(at + (size & !7)).next_multiple_of(page_size() as usize))
}

/// Runs a call that may give the top of the main heap back to the system.
#[inline]
fn tracking_brk(call: impl FnOnce() -> isize) -> isize {
    // SAFETY: the variable is an aligned word, which other threads only overwrite.
    let (end, mut result) = (|| unsafe { (&raw const __curbrk).read_volatile() }.addr(), 0);
    unmapping_by(|| {
        let before = end();
        result = call();
        // The page that holds the end stays.
        Some(end()..before).filter(|lost| !lost.is_empty()).map_or(0..0, |lost| {
            let page = page_size() as usize;
            lost.start.next_multiple_of(page)..lost.end.next_multiple_of(page)
        })
    });
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(block: *mut c_void) {
    // SAFETY: the block is the program's to free.
    let call = || unsafe { FREE.call([block as usize, 0, 0, 0, 0, 0]) };
    if !IS_WATCHING.load(Relaxed) {
        // `dlsym` frees its last error. That block is leaked if `free` itself is being looked up.
        static IS_RESOLVING: AtomicBool = AtomicBool::new(false);
        if FREE.is_resolved() || !IS_RESOLVING.swap(true, Relaxed) {
            call();
        }
        return;
    }
    // SAFETY: the next `free` is glibc's.
    unsafe { own_mapping(block) }.into_iter().for_each(before_unmapping);
    tracking_brk(call);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: the block is the program's, and is glibc's while we watch.
    unsafe {
        let call = || REALLOC.call([block as usize, size, 0, 0, 0, 0]);
        if !IS_WATCHING.load(Relaxed) {
            return call() as _;
        }
        if !own_mapping(block).is_some_and(is_registered) {
            return tracking_brk(call) as _;
        }
        // glibc would call `mremap`, and say only afterwards whether the pages have gone.
        let moved = if size == 0 { ptr::null_mut() } else { libc::malloc(size) };
        if !moved.is_null() {
            moved.copy_from_nonoverlapping(block, size.min(libc::malloc_usable_size(block)));
        }
        if size == 0 || !moved.is_null() {
            free(block);
        }
        moved
    }
}

#[unsafe(no_mangle)]
extern "C" fn malloc_trim(pad: usize) -> c_int {
    // SAFETY: the call takes only a size.
    tracking_brk(|| unsafe { MALLOC_TRIM.call([pad, 0, 0, 0, 0, 0]) }) as c_int
}
