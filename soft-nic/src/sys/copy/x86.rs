//! The instructions behind `copy`, on x86-64. Every function needs its pointers to be valid for the
//! bytes that it names.

use super::{Atomic, Restartable};
use ferroce_driver::copy::x86::{Instructions, best_instructions};
use std::arch::asm;
use std::arch::x86_64::{_mm_sfence, _mm256_zeroupper};

/// The signature that must precede an rseq abort handler. glibc registers every thread with this
/// value.
pub(super) const RSEQ_SIG: u32 = 0x5305_3053;

/// From this length on, aligning the stores pays.
const LONG_BYTES: usize = 2048;
/// From this length on, a copy would only push other data out of the cache.
const NON_TEMPORAL_BYTES: usize = 16 << 20;

pub(super) fn thread_pointer() -> *mut u8 {
    let pointer;
    // SAFETY: the ABI puts the thread pointer in the first word of the thread's control block.
    unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags)) };
    pointer
}

/// Loads 1, 2, 4 or 8 bytes.
#[inline(always)]
pub(crate) unsafe fn load<const BYTES: usize>(from: *const u8) -> u64 {
    let value;
    macro_rules! by {
        ($line:literal) => {
            asm!($line, out(reg) value, in(reg) from, options(nostack, readonly, preserves_flags))
        };
    }
    // SAFETY: passed on from the caller.
    unsafe {
        match BYTES {
            1 => by!("movzx {:e}, byte ptr [{}]"),
            2 => by!("movzx {:e}, word ptr [{}]"),
            4 => by!("mov {:e}, [{}]"),
            _ => by!("mov {}, [{}]"),
        }
    }
    value
}

#[inline(always)]
pub(super) unsafe fn store<const BYTES: usize>(to: *mut u8, value: u64) {
    macro_rules! by {
        ($line:literal) => {
            asm!($line, in(reg) to, in(reg) value, options(nostack, preserves_flags))
        };
    }
    // SAFETY: passed on from the caller.
    unsafe {
        match BYTES {
            1 => by!("mov [{}], {:l}"),
            2 => by!("mov [{}], {:x}"),
            4 => by!("mov [{}], {:e}"),
            _ => by!("mov [{}], {}"),
        }
    }
}

// On x86, every store has release ordering.
pub(super) use store as store_release;

/// Runs the lines as an rseq critical section while the permit is not zero, and gives `None` if
/// they did not finish. The section may restart before any line, so only the last line may have an
/// effect that cannot be repeated.
macro_rules! critical_section {
    ($by:expr, [$($line:expr),+], $($operands:tt)*) => {{
        let permit: u64;
        asm!(
            // A `struct rseq_cs`: the version and flags, the start, the length and the abort handler.
            ".pushsection .data.rel.ro, \"aw\"",
            ".balign 32",
            "8: .quad 0, 3f, 4f - 3f, 7f",
            ".popsection",
            "2: lea {permit}, [rip + 8b]",
            "mov [{rseq_cs}], {permit}",
            "3: mov {permit}, [{permit_at}]",
            "test {permit}, {permit}",
            "jz 4f",
            $($line,)+
            "4: mov qword ptr [{rseq_cs}], 0",
            ".pushsection .text.unlikely, \"ax\"",
            ".long {signature}",
            "7: jmp 2b",
            ".popsection",
            permit = out(reg) permit,
            rseq_cs = in(reg) $by.rseq_cs.as_ptr(),
            permit_at = in(reg) $by.permit.as_ptr(),
            signature = const RSEQ_SIG,
            $($operands)*
            options(nostack),
        );
        (permit != 0).then_some(())
    }};
}

#[inline(always)]
pub(super) unsafe fn store_restartably<const BYTES: usize>(
    by: Restartable,
    to: *mut u8,
    value: u64,
) -> Option<()> {
    macro_rules! by {
        ($line:literal) => {
            critical_section!(by, [$line], to = in(reg) to, value = in(reg) value,)
        };
    }
    // SAFETY: passed on from the caller.
    unsafe {
        match BYTES {
            1 => by!("mov [{to}], {value:l}"),
            4 => by!("mov [{to}], {value:e}"),
            _ => by!("mov [{to}], {value}"),
        }
    }
}

#[inline(always)]
pub(super) unsafe fn atomic_restartably(
    by: Restartable,
    to: *mut u64,
    operation: Atomic,
) -> Option<u64> {
    let old;
    // SAFETY: passed on from the caller.
    unsafe {
        match operation {
            Atomic::FetchAdd(add) => critical_section!(
                by, ["lock xadd [{to}], {add}"], to = in(reg) to, add = inout(reg) add => old,
            ),
            Atomic::CompareSwap { compare, swap } => critical_section!(
                by, ["lock cmpxchg [{to}], {swap}"],
                to = in(reg) to, swap = in(reg) swap, inout("rax") compare => old,
            ),
        }
    }
    .map(|()| old)
}

/// A loop whose lines copy the `$step` bytes at the offset `{index}`. A restart resumes at that
/// offset. The last step may overlap the previous step.
macro_rules! copy_loop {
    ($by:expr, ($from:expr, $to:expr, $length:expr), $step:literal, [$($line:expr),+], $($operands:tt)*) => {
        critical_section!(
            $by,
            [
                "5:",
                $($line,)+
                concat!("lea {next}, [{index} + ", $step, "]"),
                "cmp {next}, {last}",
                "cmova {next}, {last}",
                "cmp {index}, {last}",
                "mov {index}, {next}",
                "jne 5b"
            ],
            from = in(reg) $from,
            to = in(reg) $to,
            last = in(reg) $length - $step,
            index = inout(reg) 0usize => _,
            next = out(reg) _,
            $($operands)*
        )
    };
}

/// `length` is at least `STEP`, which is 1, 8 or 16.
#[inline(always)]
pub(super) unsafe fn copy_steps<const STEP: usize>(
    by: Restartable,
    from: *const u8,
    to: *mut u8,
    length: usize,
) -> Option<()> {
    // SAFETY: passed on from the caller.
    unsafe {
        match STEP {
            1 => copy_loop!(
                by, (from, to, length), 1,
                ["mov {x:l}, [{from} + {index}]", "mov [{to} + {index}], {x:l}"], x = out(reg) _,
            ),
            8 => copy_loop!(
                by, (from, to, length), 8,
                ["mov {x}, [{from} + {index}]", "mov [{to} + {index}], {x}"], x = out(reg) _,
            ),
            _ => copy_loop!(
                by, (from, to, length), 16,
                ["movups {x}, [{from} + {index}]", "movups [{to} + {index}], {x}"],
                x = out(xmm_reg) _,
            ),
        }
    }
}

/// Copies at least 128 bytes.
#[inline(always)]
pub(super) unsafe fn copy_long(
    by: Restartable,
    from: *const u8,
    to: *mut u8,
    length: usize,
) -> Option<()> {
    // SAFETY: passed on from the caller, and the processor has what each function needs.
    unsafe {
        match best_instructions(length) {
            Instructions::Sse => copy_steps::<16>(by, from, to, length),
            Instructions::RepMovsb if length < NON_TEMPORAL_BYTES => {
                copy_by_rep_movsb(by, from, to, length)
            }
            _ => copy_by_avx(by, from, to, length),
        }
    }
}

/// `rep movsb` keeps its progress in its registers, so a restart resumes the copy.
#[inline(never)]
unsafe fn copy_by_rep_movsb(
    by: Restartable,
    from: *const u8,
    to: *mut u8,
    length: usize,
) -> Option<()> {
    // The instruction is fastest from the start of a cache line.
    let lead = to.addr().wrapping_neg() % 64;
    // SAFETY: passed on from the caller.
    unsafe {
        if lead != 0 {
            copy_steps::<16>(by, from, to, 64)?;
        }
        critical_section!(
            by, ["rep movsb"],
            inout("rdi") to.add(lead) => _, inout("rsi") from.add(lead) => _,
            inout("rcx") length - lead => _,
        )
    }
}

#[target_feature(enable = "avx")]
pub(super) unsafe fn copy_by_avx(
    by: Restartable,
    from: *const u8,
    to: *mut u8,
    length: usize,
) -> Option<()> {
    macro_rules! blocks {
        ($store:literal, $offset:expr, $length:expr) => {
            copy_loop!(
                by, (from.add($offset), to.add($offset), $length), 128,
                [
                    "vmovdqu {a}, [{from} + {index}]",
                    "vmovdqu {b}, [{from} + {index} + 32]",
                    "vmovdqu {c}, [{from} + {index} + 64]",
                    "vmovdqu {d}, [{from} + {index} + 96]",
                    concat!($store, " [{to} + {index}], {a}"),
                    concat!($store, " [{to} + {index} + 32], {b}"),
                    concat!($store, " [{to} + {index} + 64], {c}"),
                    concat!($store, " [{to} + {index} + 96], {d}")
                ],
                a = out(ymm_reg) _, b = out(ymm_reg) _, c = out(ymm_reg) _, d = out(ymm_reg) _,
            )
        };
    }
    // SAFETY: passed on from the caller. Every part lies within `length`.
    let copy = || unsafe {
        if length < LONG_BYTES {
            return blocks!("vmovdqu", 0, length);
        }
        let lead = to.addr().wrapping_neg() % 64;
        blocks!("vmovdqu", 0, 128usize)?;
        if length < NON_TEMPORAL_BYTES {
            return blocks!("vmovdqu", lead, length - lead);
        }
        let copied = blocks!("vmovntdq", lead, (length - lead) / 128 * 128);
        _mm_sfence();
        copied?;
        blocks!("vmovdqu", length - 128, 128usize)
    };
    let copied = copy();
    _mm256_zeroupper();
    copied
}
