//! The instructions behind `copy`, on aarch64. Every function needs its pointers to be valid for the
//! bytes that it names.

use super::{Atomic, Restartable};
use std::arch::asm;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

/// The signature that must precede an rseq abort handler. glibc registers every thread with this
/// value.
pub(super) const RSEQ_SIG: u32 = 0xd428_bc00;

pub(super) fn thread_pointer() -> *mut u8 {
    let pointer;
    // SAFETY: any thread may read this register.
    unsafe {
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, preserves_flags))
    };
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
            1 => by!("ldrb {:w}, [{}]"),
            2 => by!("ldrh {:w}, [{}]"),
            4 => by!("ldr {:w}, [{}]"),
            _ => by!("ldr {}, [{}]"),
        }
    }
    value
}

macro_rules! store_by {
    ($line:literal, $value:expr, $to:expr) => {
        asm!($line, in(reg) $value, in(reg) $to, options(nostack, preserves_flags))
    };
}

#[inline(always)]
pub(super) unsafe fn store<const BYTES: usize>(to: *mut u8, value: u64) {
    // SAFETY: passed on from the caller.
    unsafe {
        match BYTES {
            1 => store_by!("strb {:w}, [{}]", value, to),
            2 => store_by!("strh {:w}, [{}]", value, to),
            4 => store_by!("str {:w}, [{}]", value, to),
            _ => store_by!("str {}, [{}]", value, to),
        }
    }
}

#[inline(always)]
pub(super) unsafe fn store_release<const BYTES: usize>(to: *mut u8, value: u64) {
    // SAFETY: passed on from the caller.
    unsafe {
        match BYTES {
            1 => store_by!("stlrb {:w}, [{}]", value, to),
            4 => store_by!("stlr {:w}, [{}]", value, to),
            _ => store_by!("stlr {}, [{}]", value, to),
        }
    }
}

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
            "2: adrp {permit}, 8b",
            "add {permit}, {permit}, :lo12:8b",
            "str {permit}, [{rseq_cs}]",
            "3: ldr {permit}, [{permit_at}]",
            "cbz {permit}, 4f",
            $($line,)+
            "4: str xzr, [{rseq_cs}]",
            ".pushsection .text.unlikely, \"ax\"",
            ".balign 4",
            ".inst {signature}",
            "7: b 2b",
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
            1 => by!("stlrb {value:w}, [{to}]"),
            4 => by!("stlr {value:w}, [{to}]"),
            _ => by!("stlr {value}, [{to}]"),
        }
    }
}

#[inline(always)]
pub(super) unsafe fn atomic_restartably(
    by: Restartable,
    to: *mut u64,
    operation: Atomic,
) -> Option<u64> {
    loop {
        // The exclusive store must end the critical section, so the retry loop is outside the
        // section.
        let (old, has_failed): (u64, u32);
        // SAFETY: passed on from the caller.
        unsafe {
            match operation {
                Atomic::FetchAdd(add) => critical_section!(
                    by,
                    ["ldaxr {old}, [{to}]", "add {new}, {old}, {add}", "stlxr {failed:w}, {new}, [{to}]"],
                    to = in(reg) to, add = in(reg) add,
                    old = out(reg) old, new = out(reg) _, failed = out(reg) has_failed,
                ),
                Atomic::CompareSwap { compare, swap } => critical_section!(
                    by,
                    [
                        "ldaxr {old}, [{to}]",
                        "cmp {old}, {compare}",
                        "csel {new}, {swap}, {old}, eq",
                        "stlxr {failed:w}, {new}, [{to}]"
                    ],
                    to = in(reg) to, compare = in(reg) compare, swap = in(reg) swap,
                    old = out(reg) old, new = out(reg) _, failed = out(reg) has_failed,
                ),
            }
        }?;
        if has_failed == 0 {
            // Orders the operation before the loads of later requests.
            fence(SeqCst);
            return Some(old);
        }
    }
}

/// `length` is at least `STEP`, which is 1, 8, 16 or 64.
#[inline(always)]
pub(super) unsafe fn copy_steps<const STEP: usize>(
    by: Restartable,
    from: *const u8,
    to: *mut u8,
    length: usize,
) -> Option<()> {
    // The lines copy the bytes at the offset `{index}`. A restart resumes at that offset. The last
    // step may overlap the previous step.
    macro_rules! copy_loop {
        ([$($line:literal),+], $($operands:tt)*) => {
            critical_section!(
                by,
                [
                    "5:",
                    $($line,)+
                    "add {next}, {index}, {step}",
                    "cmp {next}, {last}",
                    "csel {next}, {last}, {next}, hi",
                    "cmp {index}, {last}",
                    "mov {index}, {next}",
                    "b.ne 5b"
                ],
                from = in(reg) from,
                to = in(reg) to,
                last = in(reg) length - STEP,
                index = inout(reg) 0usize => _,
                next = out(reg) _,
                step = const STEP,
                $($operands)*
            )
        };
    }
    // SAFETY: passed on from the caller.
    unsafe {
        match STEP {
            1 => copy_loop!(
                ["ldrb {x:w}, [{from}, {index}]", "strb {x:w}, [{to}, {index}]"], x = out(reg) _,
            ),
            8 => copy_loop!(
                ["ldr {x}, [{from}, {index}]", "str {x}, [{to}, {index}]"], x = out(reg) _,
            ),
            16 => copy_loop!(
                ["ldr {x:q}, [{from}, {index}]", "str {x:q}, [{to}, {index}]"], x = out(vreg) _,
            ),
            _ => copy_loop!(
                [
                    "add {at}, {from}, {index}",
                    "ldp {a:q}, {b:q}, [{at}]",
                    "ldp {c:q}, {d:q}, [{at}, 32]",
                    "add {at}, {to}, {index}",
                    "stp {a:q}, {b:q}, [{at}]",
                    "stp {c:q}, {d:q}, [{at}, 32]"
                ],
                at = out(reg) _, a = out(vreg) _, b = out(vreg) _, c = out(vreg) _, d = out(vreg) _,
            ),
        }
    }
}

/// Copies at least 128 bytes.
#[inline(never)]
pub(super) unsafe fn copy_long(
    by: Restartable,
    from: *const u8,
    to: *mut u8,
    length: usize,
) -> Option<()> {
    // SAFETY: passed on from the caller.
    unsafe { copy_steps::<64>(by, from, to, length) }
}
