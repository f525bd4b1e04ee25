//! Finds out whether memory is still mapped, with no system call.
//!
//! The caller's memory is not pinned, so a program can unmap it while it is registered. One
//! instruction reads it on trial, and a signal handler turns a fault of that instruction alone into
//! an answer. Every other signal goes to the handler that was there before.

use libc::{c_int, c_void, siginfo_t};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};
use std::arch::naked_asm;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Once, OnceLock};

pub(super) const SIGNALS: [Signal; 2] = [Signal::SIGSEGV, Signal::SIGBUS];
const SMALLEST_PAGE: usize = 4096;

static EARLIER: [OnceLock<SigAction>; 2] = [const { OnceLock::new() }; 2];
/// Relaxed: a thread that uses a region has been given its key since.
static IS_WARY: AtomicBool = AtomicBool::new(false);

/// From now on, memory is probed before it is used. Memory that the safe API owns cannot be
/// unmapped, so a program with no other pays nothing and gets no handler.
pub fn expect_unmapping() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let flags = SaFlags::SA_ONSTACK | SaFlags::SA_NODEFER | SaFlags::SA_RESTART;
        let ours = SigAction::new(SigHandler::SigAction(on_fault), flags, SigSet::empty());
        for (signal, earlier) in SIGNALS.into_iter().zip(&EARLIER) {
            // SAFETY: the handler does only what is safe in one.
            _ = unsafe { sigaction(signal, &ours) }.map(|action| earlier.get_or_init(|| action));
        }
        IS_WARY.store(true, Relaxed);
    });
}

#[inline(always)]
pub(crate) fn is_wary() -> bool {
    IS_WARY.load(Relaxed)
}

/// Whether a page of these bytes has been unmapped.
#[inline(always)]
pub(crate) fn has_hole(start: *const u8, length: usize) -> bool {
    is_wary() && !touch_all(start, length)
}

#[inline(never)]
fn touch_all(start: *const u8, length: usize) -> bool {
    let mut offset = 0;
    while offset < length {
        let byte = start.wrapping_add(offset);
        if !touch(byte) {
            return false;
        }
        offset += SMALLEST_PAGE - byte.addr() % SMALLEST_PAGE;
    }
    true
}

// SAFETY: it keeps to the C convention, and only loads a byte. If that faults, `missed` returns in
// its place.
#[unsafe(naked)]
extern "C" fn touch(byte: *const u8) -> bool {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("cmp byte ptr [rdi], 0", "mov eax, 1", "ret");
    #[cfg(target_arch = "aarch64")]
    naked_asm!("ldrb w0, [x0]", "mov w0, #1", "ret");
}

extern "C" fn missed() -> bool {
    false
}

extern "C" fn on_fault(number: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both, for this handler alone.
    let (machine, is_sent) =
        unsafe { (&mut (*context.cast::<libc::ucontext_t>()).uc_mcontext, (*info).si_code <= 0) };
    #[cfg(target_arch = "x86_64")]
    let next = &mut machine.gregs[libc::REG_RIP as usize];
    #[cfg(target_arch = "aarch64")]
    let next = &mut machine.pc;
    if !is_sent && *next as usize == touch as *const () as usize {
        return *next = missed as *const () as _;
    }
    let index = usize::from(number == libc::SIGBUS);
    // Until it has been noted, the instruction faults again.
    let Some(earlier) = EARLIER[index].get() else { return };
    match earlier.handler() {
        _ if earlier.flags().contains(SaFlags::SA_RESETHAND) => {}
        SigHandler::SigAction(handler) => return handler(number, info, context),
        SigHandler::Handler(handler) => return handler(number),
        SigHandler::SigIgn if is_sent => return,
        _ => {}
    }
    // SAFETY: it is the program's own choice, which the signal meets when it comes again.
    _ = unsafe { sigaction(SIGNALS[index], earlier) };
    if is_sent {
        _ = raise(SIGNALS[index]);
    }
}
