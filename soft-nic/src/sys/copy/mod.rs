//! Loads and stores on registered memory.
//!
//! A program's threads may use that memory during a copy, as they may during an adapter's DMA. Rust
//! leaves such a race undefined, and the processor does not. So every access here is in assembly,
//! where the compiler assumes nothing about it.

#[cfg_attr(target_arch = "x86_64", path = "x86.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;
mod restartable;

pub(crate) use arch::load;
use ferroce_driver::copy::{Stores, memmove};
pub(crate) use restartable::Restartable;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// An RDMA atomic operation.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Atomic {
    FetchAdd(u64),
    CompareSwap { compare: u64, swap: u64 },
}

/// A way to store to memory. Each method gives `None` if the stores have been cancelled.
///
/// Every method needs `from` to be readable and `to` writable.
pub(crate) trait Storer: Copy {
    unsafe fn copy(self, from: *const u8, to: *mut u8, length: usize) -> Option<()>;

    /// Stores the low `BYTES` bytes of `value` at once, and after every earlier store. `BYTES` is 1,
    /// 4 or 8, and `to` is aligned to it.
    unsafe fn store<const BYTES: usize>(self, to: *mut u8, value: u64) -> Option<()>;

    /// Returns the old value of the word, which must be aligned.
    unsafe fn atomic(self, to: *mut u64, operation: Atomic) -> Option<u64>;
}

/// Stores that nothing cancels.
#[derive(Clone, Copy)]
pub(crate) struct Unconditional;

impl Storer for Unconditional {
    #[inline(always)]
    unsafe fn copy(self, from: *const u8, to: *mut u8, length: usize) -> Option<()> {
        // SAFETY: passed on from the caller.
        unsafe { copy(from, to, length) };
        Some(())
    }

    #[inline(always)]
    unsafe fn store<const BYTES: usize>(self, to: *mut u8, value: u64) -> Option<()> {
        // SAFETY: passed on from the caller.
        unsafe { arch::store_release::<BYTES>(to, value) };
        Some(())
    }

    #[inline(always)]
    unsafe fn atomic(self, to: *mut u64, operation: Atomic) -> Option<u64> {
        // SAFETY: passed on from the caller.
        let word = unsafe { AtomicU64::from_ptr(to) };
        Some(match operation {
            Atomic::FetchAdd(add) => word.fetch_add(add, SeqCst),
            Atomic::CompareSwap { compare, swap } => {
                word.compare_exchange(compare, swap, SeqCst, SeqCst).unwrap_or_else(|old| old)
            }
        })
    }
}

/// Unconditional stores, of which a copy makes this kind.
impl Storer for Stores {
    /// The two sides must not overlap. The `CacheBypass` that chose the stores makes their fence.
    #[inline(always)]
    unsafe fn copy(self, from: *const u8, to: *mut u8, length: usize) -> Option<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            match self {
                Self::Cached => copy(from, to, length),
                Self::NonTemporal => Self::copy(self, from, to, length),
            }
        }
        Some(())
    }

    #[inline(always)]
    unsafe fn store<const BYTES: usize>(self, to: *mut u8, value: u64) -> Option<()> {
        // SAFETY: passed on from the caller.
        unsafe { Unconditional.store::<BYTES>(to, value) }
    }

    #[inline(always)]
    unsafe fn atomic(self, to: *mut u64, operation: Atomic) -> Option<u64> {
        // SAFETY: passed on from the caller.
        unsafe { Unconditional.atomic(to, operation) }
    }
}

/// The stores of `S`, or unconditional stores.
impl<S: Storer> Storer for Option<S> {
    #[inline(always)]
    unsafe fn copy(self, from: *const u8, to: *mut u8, length: usize) -> Option<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            match self {
                Some(by) => by.copy(from, to, length),
                None => Unconditional.copy(from, to, length),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<const BYTES: usize>(self, to: *mut u8, value: u64) -> Option<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            match self {
                Some(by) => by.store::<BYTES>(to, value),
                None => Unconditional.store::<BYTES>(to, value),
            }
        }
    }

    #[inline(always)]
    unsafe fn atomic(self, to: *mut u64, operation: Atomic) -> Option<u64> {
        // SAFETY: passed on from the caller.
        unsafe {
            match self {
                Some(by) => by.atomic(to, operation),
                None => Unconditional.atomic(to, operation),
            }
        }
    }
}

/// `memmove`, without a call for the sizes of flags, counters and headers.
///
/// # Safety
/// `from` must be readable and `to` writable for `length` bytes.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    /// Copies between `BYTES` and twice as many bytes.
    #[inline(always)]
    unsafe fn by_ends<const BYTES: usize>(from: *const u8, to: *mut u8, length: usize) {
        let back = length - BYTES;
        // SAFETY: both words lie within `length`, and are read before either is written.
        unsafe {
            let [first, last] = [load::<BYTES>(from), load::<BYTES>(from.add(back))];
            arch::store::<BYTES>(to, first);
            arch::store::<BYTES>(to.add(back), last);
        }
    }
    // SAFETY: passed on from the caller.
    unsafe {
        match length {
            8..=16 => by_ends::<8>(from, to, length),
            17.. => memmove(from, to, length),
            4..8 => by_ends::<4>(from, to, length),
            2..4 => by_ends::<2>(from, to, length),
            1 => arch::store::<1>(to, load::<1>(from)),
            0 => {}
        }
    }
}
