//! Which instructions copy best on this x86-64 processor, and the copies that the C library does not make
//! well. Every copy here asks of its caller what [`super::memmove`] asks.

use super::call_memmove;
use std::arch::asm;
use std::arch::x86_64::__cpuid;
use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

/// From this length on, `rep movsb` beats a loop on Intel's processors.
const INTEL_REP_MOVSB_BYTES: usize = 2048;
/// From this length on, `rep movsb` beats a loop by a fifth on AMD's Zen 5.
const ZEN_5_REP_MOVSB_BYTES: usize = 32 << 10;
const ZEN_5_FAMILY: u32 = 0x1a;
/// The lengths that glibc 2.36 may copy with `rep movsb` on AMD's processors.
pub(super) const GLIBC_REP_MOVSB_LENGTHS: Range<usize> = 2048..1 << 20;

/// The instructions of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instructions {
    /// A loop over 16-byte vectors. The processor has no AVX.
    Sse,
    /// A loop over 32-byte vectors.
    Avx,
    /// `rep movsb`. The processor has AVX too.
    RepMovsb,
}

#[derive(Clone, Copy)]
enum Processor {
    WithoutAvx = 1,
    /// On AMD's Zen 3, `rep movsb` often halves the speed of a copy to or from another core's cache. It is
    /// 16 times slower if the destination lies 1 to 31 bytes above the source within a page, as a large
    /// block from `malloc` lies above page-aligned memory (glibc's bug 30994).
    SlowRepMovsb,
    Intel,
    Zen5,
}

#[cold]
fn detect() -> Processor {
    let (vendor, version) = (__cpuid(0).ebx.to_le_bytes(), __cpuid(1).eax);
    let family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
    match is_x86_feature_detected!("avx") {
        true if vendor == *b"Genu" && is_x86_feature_detected!("ermsb") => Processor::Intel,
        true if vendor == *b"Auth" && family >= ZEN_5_FAMILY => Processor::Zen5,
        true => Processor::SlowRepMovsb,
        false => Processor::WithoutAvx,
    }
}

/// The fastest instructions for a copy of `length` bytes that the caches can hold.
#[inline(always)]
pub fn best_instructions(length: usize) -> Instructions {
    // Caches the processor, because `cpuid` traps in a virtual machine. Zero means unknown. A
    // `OnceLock` could be inherited locked across a fork.
    static KNOWN: AtomicU8 = AtomicU8::new(0);
    let mut known = KNOWN.load(Relaxed);
    if known == 0 {
        known = detect() as u8;
        KNOWN.store(known, Relaxed);
    }
    let is = |processor: Processor| known == processor as u8;
    match () {
        _ if is(Processor::WithoutAvx) => Instructions::Sse,
        _ if is(Processor::Intel) && length >= INTEL_REP_MOVSB_BYTES => Instructions::RepMovsb,
        _ if is(Processor::Zen5) && length >= ZEN_5_REP_MOVSB_BYTES => Instructions::RepMovsb,
        _ => Instructions::Avx,
    }
}

/// Keeps the C library from using `rep movsb` where a loop is faster.
#[inline(never)]
pub(super) unsafe fn memmove(from: *const u8, to: *mut u8, length: usize) {
    let may_run_upward = to.addr().wrapping_sub(from.addr()) >= length;
    // SAFETY: passed on from the caller, and the conditions of `copy_by_avx` are checked.
    unsafe {
        match best_instructions(length) {
            Instructions::Avx if may_run_upward => copy_by_avx(from, to, length),
            _ => call_memmove(from, to, length),
        }
    }
}

/// The destination must not begin within the source.
#[target_feature(enable = "avx")]
unsafe fn copy_by_avx(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: passed on from the caller. `by_lines` gives whole lines with an aligned destination.
    unsafe {
        by_lines(from, to, length, |from, to| {
            asm!(
                "vmovdqu {a}, [{from}]",
                "vmovdqu {b}, [{from} + 32]",
                "vmovdqa [{to}], {a}",
                "vmovdqa [{to} + 32], {b}",
                from = in(reg) from, to = in(reg) to, a = out(ymm_reg) _, b = out(ymm_reg) _,
                options(nostack, preserves_flags),
            );
        });
    }
}

/// The two sides must not overlap.
#[inline(never)]
pub(super) unsafe fn copy_non_temporal(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: as in `copy_by_avx`.
    unsafe {
        by_lines(from, to, length, |from, to| {
            for at in [0, 16, 32, 48] {
                asm!(
                    "movdqu {a}, [{from}]",
                    "movntdq [{to}], {a}",
                    from = in(reg) from.add(at), to = in(reg) to.add(at), a = out(xmm_reg) _,
                    options(nostack, preserves_flags),
                );
            }
        });
    }
}

/// Copies upward. `line` copies each cache line that lies wholly within the destination.
#[inline(always)]
unsafe fn by_lines(from: *const u8, to: *mut u8, length: usize, line: impl Fn(*const u8, *mut u8)) {
    let head = (to.addr().wrapping_neg() % 64).min(length);
    let end = length - (length - head) % 64;
    // SAFETY: passed on from the caller. Every part lies within `length`.
    unsafe {
        call_memmove(from, to, head);
        for at in (head..end).step_by(64) {
            line(from.add(at), to.add(at));
        }
        call_memmove(from.add(end), to.add(end), length - end);
    }
}
