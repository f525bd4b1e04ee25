//! Long copies on memory that a device or another thread may access at the same time.
//!
//! Rust leaves such a race undefined, and the processor does not: each byte is old or new, and a store
//! changes no other byte. So every access here is in assembly, about which the compiler assumes nothing.

#[cfg(target_arch = "x86_64")]
pub mod x86;

use std::arch::asm;

/// As the C library's `memmove`.
///
/// # Safety
/// `from` must be readable and `to` writable for `length` bytes.
#[inline(always)]
pub unsafe fn memmove(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: passed on from the caller.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if x86::GLIBC_REP_MOVSB_LENGTHS.contains(&length) {
            return x86::memmove(from, to, length);
        }
        call_memmove(from, to, length);
    }
}

/// # Safety
/// As for [`memmove`].
#[inline(always)]
unsafe fn call_memmove(from: *const u8, to: *mut u8, length: usize) {
    let function = libc::memmove as *const ();
    // SAFETY: passed on from the caller, and the call keeps to the C convention.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("call {}", in(reg) function, in("rdi") to, in("rsi") from, in("rdx") length, clobber_abi("C"));
        #[cfg(target_arch = "aarch64")]
        asm!("blr {}", in(reg) function, in("x0") to, in("x1") from, in("x2") length, clobber_abi("C"));
    }
}

/// The kind of stores that a copy makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    /// Plain stores, which leave the bytes in this core's cache.
    Cached,
    /// Stores that go to memory, past every cache. On aarch64 they are plain stores.
    NonTemporal,
}

impl Stores {
    /// Copies `length` bytes.
    ///
    /// # Safety
    /// As for [`memmove`]. The two sides must not overlap. This thread must call [`Self::fence`] before it
    /// hands the bytes to another thread.
    #[inline]
    pub unsafe fn copy(self, from: *const u8, to: *mut u8, length: usize) {
        // SAFETY: passed on from the caller.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::NonTemporal => x86::copy_non_temporal(from, to, length),
                _ => memmove(from, to, length),
            }
        }
    }

    /// Orders this thread's copies before its next release store, which alone orders only plain stores.
    #[inline(always)]
    pub fn fence(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::NonTemporal {
            // SAFETY: a fence accesses no memory.
            unsafe { asm!("sfence", options(nostack, preserves_flags)) }
        }
    }

    /// Copies between two slices of one length, and fences.
    #[inline]
    pub fn copy_slice(self, from: &[u8], to: &mut [u8]) {
        assert_eq!(from.len(), to.len());
        // SAFETY: both slices have that length, and `to` is exclusive until after the fence.
        unsafe { self.copy(from.as_ptr(), to.as_mut_ptr(), to.len()) };
        self.fence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LENGTHS: [usize; 9] = [0, 1, 63, 64, 130, 2047, 2048, 4097, 9000];

    fn pattern() -> Vec<u8> {
        (0..40_000u32).map(|index| (index % 251) as u8).collect()
    }

    #[test]
    fn memmove_is_right_at_every_distance_with_and_without_overlap() {
        let (pattern, from) = (pattern(), 16_000usize);
        let distances = [-12_288, -4096, 0, 4096, 12_288].map(|pages| pages - 2..pages + 66);
        for to in distances.into_iter().flatten().map(|by| from.strict_add_signed(by)) {
            for length in LENGTHS {
                let (mut bytes, mut expected) = (pattern.clone(), pattern.clone());
                expected.copy_within(from..from + length, to);
                let start = bytes.as_mut_ptr();
                // SAFETY: both ranges lie within the vector.
                unsafe { memmove(start.add(from), start.add(to), length) };
                assert!(bytes == expected, "{length} bytes from {from} to {to}");
            }
        }
    }

    #[test]
    fn both_kinds_of_stores_change_the_destination_and_nothing_else() {
        let pattern = pattern();
        for (offset, length) in (0..64).flat_map(|offset| LENGTHS.map(|length| (offset, length))) {
            for stores in [Stores::Cached, Stores::NonTemporal] {
                let (from, mut bytes) = (&pattern[5..][..length], vec![255; length + 128]);
                let mut expected = bytes.clone();
                expected[offset..][..length].copy_from_slice(from);
                stores.copy_slice(from, &mut bytes[offset..][..length]);
                assert!(bytes == expected, "{stores:?}: {length} bytes at {offset}");
            }
        }
    }
}
