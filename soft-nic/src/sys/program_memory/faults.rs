//! Turns a fault in a copy into an error.
//!
//! `catch_faults` saves its registers and calls the copy. If the copy faults, the signal handler
//! restores those registers, so that the call appears to have returned.

use super::{handlers, signal_mask};
use libc::ucontext_t;
use std::arch::asm;
use std::cell::Cell;
use std::mem::offset_of;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Every page size is a multiple of this.
const SMALLEST_PAGE: usize = 4096;

/// Whether copies must catch faults even where that costs system calls for each copy. Relaxed
/// suffices: a thread that uses a region has received the region's key after this flag was set.
static MUST_CATCH_FAULTS: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The innermost call of `catch_faults` in this thread, or null.
    static CURRENT: Cell<*mut Recovery> = const { Cell::new(ptr::null_mut()) };
}

/// What the signal handler needs in order to abandon a copy.
#[repr(C)]
struct Recovery {
    /// The stack pointer, the address to resume at, and the two callee-saved registers that an
    /// `asm!` block may not declare as clobbered.
    registers: [usize; 4],
    /// The copy touches `length` bytes from each of these addresses. A fault elsewhere comes from
    /// one of the program's signal handlers, which has interrupted the copy.
    starts: [usize; 2],
    length: usize,
}

/// Sets up fault catching. Must be called before a region gets its key. `is_needed` says that the
/// region can fault even in a program with no `unsafe`.
pub(super) fn prepare(is_needed: bool) {
    MUST_CATCH_FAULTS.fetch_or(is_needed, Relaxed);
    handlers::install_if_interposed();
}

/// Whether a copy on the program's memory needs no system call.
pub(crate) fn are_copies_cheap() -> bool {
    handlers::are_interposed() || !MUST_CATCH_FAULTS.load(Relaxed)
}

/// Runs `copy`, which touches `length` bytes from each of `starts`. Returns `None` if the copy
/// faults.
///
/// # Safety
/// `copy` may be abandoned at any instruction, so it must take no lock and own nothing.
#[inline(always)]
pub(crate) unsafe fn catch_faults<T: Copy>(
    starts: [*const u8; 2],
    length: usize,
    copy: impl FnOnce() -> Option<T> + Copy,
) -> Option<T> {
    let mut result = None;
    let mut recovery =
        Recovery { registers: [0; 4], starts: [starts[0].addr(), starts[1].addr()], length };
    let mut work = || result = copy();
    // SAFETY: passed on from the caller.
    unsafe {
        if handlers::are_interposed() {
            signal_mask::unblock_faults();
            call(&mut recovery, &mut work);
        } else {
            call_with_own_handlers(&mut recovery, &mut work);
        }
    }
    result
}

/// Where the program's calls bypass `interpose`, its signal handlers and its signal mask are
/// unknown. Our handlers are then installed around each copy, at the price of about eight system
/// calls.
#[cold]
#[inline(never)]
unsafe fn call_with_own_handlers(recovery: &mut Recovery, mut work: &mut dyn FnMut()) {
    if !MUST_CATCH_FAULTS.load(Relaxed) {
        return work();
    }
    let _installed = handlers::TemporaryHandlers::install();
    signal_mask::unblock_faults();
    // SAFETY: passed on from the caller.
    unsafe { call(recovery, &mut work) };
    signal_mask::restore();
}

#[inline(always)]
unsafe fn call<F: FnMut()>(recovery: *mut Recovery, work: &mut F) {
    extern "C" fn run<F: FnMut()>(work: &mut F) {
        work();
    }
    let (function, work) = (run::<F> as *const (), ptr::from_mut(work));
    const { assert!(offset_of!(Recovery, registers) == 0) };
    CURRENT.with(|current| {
        let outer = current.replace(recovery);
        // SAFETY: the call keeps to the C convention. After a fault, `recover` restores every
        // register that the block does not declare as clobbered.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!(
                "lea rax, [rip + 2f]",
                "mov [rsi], rsp", "mov [rsi + 8], rax", "mov [rsi + 16], rbx", "mov [rsi + 24], rbp",
                "call rdx",
                "2:",
                in("rdi") work, in("rsi") recovery, in("rdx") function,
                out("r12") _, out("r13") _, out("r14") _, out("r15") _, clobber_abi("C"),
            );
            #[cfg(target_arch = "aarch64")]
            asm!(
                "mov x3, sp", "adr x4, 2f",
                "stp x3, x4, [x1]", "stp x19, x29, [x1, 16]",
                "blr x2",
                "2:",
                in("x0") work, in("x1") recovery, in("x2") function,
                out("x20") _, out("x21") _, out("x22") _, out("x23") _, out("x24") _,
                out("x25") _, out("x26") _, out("x27") _, out("x28") _, clobber_abi("C"),
            );
        }
        current.set(outer);
    });
}

/// Called by the signal handler. Returns whether the fault at `address` comes from a copy. If so,
/// the thread abandons the copy when the handler returns.
pub(super) fn recover(address: usize, context: &mut ucontext_t) -> bool {
    // SAFETY: the pointer is set only while `call` is on this thread's stack.
    let Some(recovery) = (unsafe { CURRENT.get().as_ref() }) else { return false };
    // `memmove` may round its loads down, within a page.
    let page = address / SMALLEST_PAGE;
    let is_touched = |start: usize| {
        (start / SMALLEST_PAGE..(start + recovery.length).div_ceil(SMALLEST_PAGE)).contains(&page)
    };
    if !recovery.starts.into_iter().any(is_touched) {
        return false;
    }
    let machine = &mut context.uc_mcontext;
    #[cfg(target_arch = "x86_64")]
    for (register, value) in [libc::REG_RSP, libc::REG_RIP, libc::REG_RBX, libc::REG_RBP]
        .into_iter()
        .zip(recovery.registers)
    {
        machine.gregs[register as usize] = value as _;
    }
    #[cfg(target_arch = "aarch64")]
    {
        [machine.sp, machine.pc, machine.regs[19], machine.regs[29]] =
            recovery.registers.map(|value| value as _);
    }
    true
}
