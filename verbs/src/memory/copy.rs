//! Copies to and from memory that a device or another thread may access at the same time.
//!
//! Rust leaves a race undefined if one access is not atomic, or if the two are atomics of different
//! sizes. A copy of any range needs byte accesses at its ends, while the program may use the same
//! word as an `AtomicU64`. These copies therefore access the shared side only in inline assembly,
//! about which the compiler assumes nothing, and for which x86-64 and aarch64 define the outcome:
//! each byte is old or new, and a store changes no other byte. The accesses are relaxed.

use ferroce_driver::copy::memmove;
use std::arch::asm;

/// From this length on, `memmove` is faster than a loop over words.
const LONG: usize = 512;

/// Fills `into` from the shared bytes at `from`.
///
/// # Safety
/// `from` must point to `into.len()` readable bytes, none of which are in `into`.
#[inline]
pub(super) unsafe fn read(from: *const u8, into: &mut [u8]) {
    // SAFETY: passed on from the caller.
    unsafe { copy(from, into.as_mut_ptr(), into.len(), from) }
}

/// Copies `from` to the shared bytes at `to`.
///
/// # Safety
/// `to` must point to `from.len()` writable bytes. Only references to atomics may cover those
/// bytes.
#[inline]
pub(super) unsafe fn write(from: &[u8], to: *mut u8) {
    // SAFETY: passed on from the caller.
    unsafe { copy(from.as_ptr(), to, from.len(), to) }
}

/// Copies between two shared ranges. Where they overlap, each byte ends as one of the source's bytes.
///
/// # Safety
/// As for `write`, and `from` must point to `length` readable bytes.
#[inline]
pub(super) unsafe fn between(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: passed on from the caller.
    unsafe { copy(from, to, length, to) }
}

/// `shared` is `from` or `to`. A short copy accesses each aligned word of the shared side with one
/// instruction.
///
/// # Safety
/// Both sides must have `length` bytes.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, length: usize, shared: *const u8) {
    if length == 8 {
        // SAFETY: passed on from the caller.
        return unsafe { copy_word(from, to) };
    }
    if length >= LONG {
        // SAFETY: passed on from the caller.
        return unsafe { memmove(from, to, length) };
    }
    let head = (shared.addr().wrapping_neg() % 8).min(length);
    let words = (length - head) / 8;
    // SAFETY: every offset is below `length`, by 8 or more for a word.
    unsafe {
        (0..head).for_each(|at| copy_byte(from.add(at), to.add(at)));
        (0..words).map(|word| head + 8 * word).for_each(|at| copy_word(from.add(at), to.add(at)));
        (head + 8 * words..length).for_each(|at| copy_byte(from.add(at), to.add(at)));
    }
}

/// # Safety
/// Both sides must have a byte.
#[inline(always)]
unsafe fn copy_byte(from: *const u8, to: *mut u8) {
    // SAFETY: passed on from the caller.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("movzx {0:e}, byte ptr [{1}]", "mov byte ptr [{2}], {0:l}",
            out(reg) _, in(reg) from, in(reg) to, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("ldrb {0:w}, [{1}]", "strb {0:w}, [{2}]",
            out(reg) _, in(reg) from, in(reg) to, options(nostack, preserves_flags));
    }
}

/// # Safety
/// Both sides must have 8 bytes, which need not be aligned.
#[inline(always)]
unsafe fn copy_word(from: *const u8, to: *mut u8) {
    // SAFETY: passed on from the caller.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {0}, qword ptr [{1}]", "mov qword ptr [{2}], {0}",
            out(reg) _, in(reg) from, in(reg) to, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("ldr {0:x}, [{1}]", "str {0:x}, [{2}]",
            out(reg) _, in(reg) from, in(reg) to, options(nostack, preserves_flags));
    }
}
