//! Loads and stores of one vector, in assembly.

use std::arch::asm;
use std::mem::transmute;
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::uint8x16_t as Register;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m128i as Register, __m256i};

pub(super) trait Vector: FromBytes + IntoBytes + Immutable + Sized {
    /// # Safety
    /// The vector's bytes at `base + offset` must be readable, and the processor must have such vectors.
    unsafe fn load(base: *const u8, offset: usize) -> Self;

    /// # Safety
    /// As for `load`. The bytes must be writable, and no plain reference may cover them.
    unsafe fn store(self, base: *mut u8, offset: usize);
}

/// The vectors that every processor has.
pub(super) type Narrow = [u8; 16];

impl Vector for Narrow {
    #[inline(always)]
    unsafe fn load(base: *const u8, offset: usize) -> Self {
        let value: Register;
        // SAFETY: passed on from the caller, and any bytes are a vector.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("movdqu {}, [{} + {}]", out(xmm_reg) value, in(reg) base, in(reg) offset, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("ldr {:q}, [{}, {}]", out(vreg) value, in(reg) base, in(reg) offset, options(nostack, readonly, preserves_flags));
            transmute(value)
        }
    }

    #[inline(always)]
    unsafe fn store(self, base: *mut u8, offset: usize) {
        // SAFETY: passed on from the caller, and any bytes are a valid register.
        unsafe {
            let value: Register = transmute(self);
            #[cfg(target_arch = "x86_64")]
            asm!("movdqu [{} + {}], {}", in(reg) base, in(reg) offset, in(xmm_reg) value, options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("str {:q}, [{}, {}]", in(vreg) value, in(reg) base, in(reg) offset, options(nostack, preserves_flags));
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) type Avx2 = [u8; 32];

#[cfg(target_arch = "x86_64")]
impl Vector for Avx2 {
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn load(base: *const u8, offset: usize) -> Self {
        let value: __m256i;
        // SAFETY: passed on from the caller, and any bytes are a vector.
        unsafe {
            asm!("vmovdqu {}, [{} + {}]", out(ymm_reg) value, in(reg) base, in(reg) offset, options(nostack, readonly, preserves_flags));
            transmute(value)
        }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn store(self, base: *mut u8, offset: usize) {
        // SAFETY: passed on from the caller, and any bytes are a valid register.
        unsafe {
            let value: __m256i = transmute(self);
            asm!("vmovdqu [{} + {}], {}", in(reg) base, in(reg) offset, in(ymm_reg) value, options(nostack, preserves_flags));
        }
    }
}
