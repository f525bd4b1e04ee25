//! The library's own threads.
//!
//! They are plain POSIX threads. A `std::thread` takes a lock in the standard library as it starts,
//! so a forked child that inherited that lock held could never start its progress thread.

use super::program_memory::FAULT_SIGNALS;
use libc::{c_int, c_void};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::time::{ClockId, clock_gettime};
use std::ffi::CString;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use std::{io, ptr};

/// Rust's default stack size. The C library's default is four times as large, and `mlockall` would
/// lock the whole stack.
const STACK_BYTES: usize = 2 << 20;

/// A thread that blocks every signal except `SIGSEGV` and `SIGBUS`. Only `join` frees its stack.
#[derive(Debug)]
pub struct Thread(usize);

struct Start {
    name: CString,
    work: Box<dyn FnOnce() + Send>,
}

impl Thread {
    /// The name has at most 15 bytes.
    pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let is_fault = |signal: &Signal| FAULT_SIGNALS.contains(&(*signal as c_int));
        let (name, mut others) = (CString::new(name)?, SigSet::all());
        Signal::iterator().filter(is_fault).for_each(|fault| others.remove(fault));
        let before = others.thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let start = Box::into_raw(Box::new(Start { name, work: Box::new(work) }));
        let (mut attributes, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: the attributes are initialised before they are used. The box passes to the new
        // thread, or stays ours if `pthread_create` fails.
        unsafe {
            let attributes = attributes.as_mut_ptr();
            libc::pthread_attr_init(attributes);
            libc::pthread_attr_setstacksize(attributes, STACK_BYTES);
            let error = libc::pthread_create(thread.as_mut_ptr(), attributes, run, start.cast());
            libc::pthread_attr_destroy(attributes);
            _ = before.thread_set_mask();
            if error != 0 {
                drop(Box::from_raw(start));
                return Err(io::Error::from_raw_os_error(error));
            }
            Ok(Self(thread.assume_init() as usize))
        }
    }

    /// Waits for the thread to end. The thread must not be one that was inherited through `fork`.
    pub fn join(self) {
        // SAFETY: the thread has been neither joined nor detached.
        unsafe { libc::pthread_join(self.0 as _, ptr::null_mut()) };
    }
}

extern "C" fn run(start: *mut c_void) -> *mut c_void {
    // SAFETY: `spawn` has given this thread the box.
    let Start { name, work } = *unsafe { Box::from_raw(start.cast::<Start>()) };
    _ = nix::sys::prctl::set_name(&name);
    // A panic has printed its message, and ends only this thread.
    _ = catch_unwind(AssertUnwindSafe(work));
    ptr::null_mut()
}

/// Defers any `pthread_cancel` of the calling thread until `work` is done. Cancellation would
/// unwind through our code from inside a C library call. `work` must not unwind. `errno` is
/// preserved.
#[inline(always)]
pub fn without_cancellation<T>(work: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
    }
    let mut state = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state);
    let result = work();
    pthread_setcancelstate(state, &mut 0);
    result
}

/// How much of a processor the calling thread has had so far.
#[derive(Clone, Copy)]
pub(crate) struct ThreadUsage {
    /// Tells whose usage this is.
    thread: libc::pthread_t,
    running: Duration,
    sleeps: libc::c_long,
}

impl ThreadUsage {
    pub(crate) fn now() -> Self {
        // SAFETY: `rusage` is plain numbers, and neither call can fail.
        let (usage, thread) = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
            (usage, libc::pthread_self())
        };
        let running =
            clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from);
        Self { thread, running, sleeps: usage.ru_nvcsw }
    }

    /// How much of the `elapsed` time since this usage the thread has waited for a processor. Gives zero if
    /// that cannot be told, because the thread has slept or is another thread.
    pub(crate) fn waited_since(self, elapsed: Duration) -> Duration {
        let now = Self::now();
        match (now.thread, now.sleeps) == (self.thread, self.sleeps) {
            true => elapsed.saturating_sub(now.running.saturating_sub(self.running)),
            false => Duration::ZERO,
        }
    }
}
