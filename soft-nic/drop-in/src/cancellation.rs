//! Programs end their event threads with `pthread_cancel`, which unwinds the stack from inside a
//! libc call. That must never start under a lock of ours.
//!
//! Most of our functions hold a cancellation back from start to end. Posting and polling cannot
//! spare the time, so the linker sends the few libc calls that they may make through the wrappers
//! here. The one place where it acts is [`await_event`], whose frames own nothing.

use crate::boundary::{Failure, Result, guard};
use crate::object::{Kind, Object, Ptr};
use crate::process::{PerProcess, lock};
use ferroce_soft_nic::{EventQueue, without_cancellation};
use libc::c_int;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;

const PTHREAD_CANCEL_ASYNCHRONOUS: c_int = 1;

unsafe extern "C-unwind" {
    fn pthread_setcanceltype(kind: c_int, old: &mut c_int) -> c_int;
    safe fn pthread_testcancel();
}

/// No call here takes more than six integers or pointers, and both of our targets pass that many in
/// registers. The build script reads the names from this list.
macro_rules! wrap {
    ($($name:literal as $real:ident),*) => {$(
        unsafe extern "C-unwind" {
            #[link_name = concat!("__real_", $name)]
            pub(crate) fn $real(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> isize;
        }

        const _: () = {
            #[unsafe(export_name = concat!("__wrap_", $name))]
            unsafe extern "C" fn wrapper(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> isize {
                // SAFETY: the arguments are the caller's own.
                without_cancellation(|| unsafe { $real(a, b, c, d, e, f) })
            }
        };
    )*};
}

wrap! {
    "accept4" as accept4, "clock_nanosleep" as clock_nanosleep, "close" as close,
    "connect" as connect, "fallocate" as fallocate, "nanosleep" as nanosleep, "poll" as poll,
    "read" as read, "recv" as recv, "recvmsg" as recvmsg, "select" as select, "send" as send,
    "sendmsg" as sendmsg, "write" as write, "writev" as writev
}

/// A descriptor that a program is given blocks, until the program says otherwise.
pub(crate) fn make_blocking(fd: &impl AsFd) -> Result {
    Ok(fcntl(fd, FcntlArg::F_SETFL(OFlag::empty())).map(drop)?)
}

/// What a look for an event has led to.
pub(crate) enum Look {
    Found,
    /// This futex is 1 until another look is worth while.
    Await(*const AtomicU32),
}

impl Look {
    /// For a channel that will never have an event.
    pub(crate) fn never() -> Self {
        static NEVER: AtomicU32 = AtomicU32::new(1);
        Self::Await(&NEVER)
    }

    /// For a queue that has been found empty.
    pub(crate) fn at<T>(queue: &EventQueue<T>) -> Result<Self> {
        match fcntl(queue, FcntlArg::F_GETFL)? & libc::O_NONBLOCK {
            0 => Ok(Self::Await(queue.futex())),
            _ => Err(Failure::quiet(libc::EAGAIN)),
        }
    }
}

/// The body of the C function `call`, which waits for an event and returns 0 or -1. Its callers must
/// be `C-unwind`, and own nothing.
pub(crate) fn await_event(call: &str, mut look: impl FnMut() -> Result<Look>) -> c_int {
    pthread_testcancel();
    loop {
        match guard(call, &mut look) {
            Ok(Look::Found) => return 0,
            Ok(Look::Await(futex)) if sleep(futex) != Errno::EINTR => {}
            _ => return -1,
        }
    }
}

/// The objects that threads have waited on, by address, each with a number of its own.
static AWAITED: PerProcess<Mutex<(HashMap<usize, u64>, u64)>> = PerProcess::new();

/// As [`await_event`]. Programs destroy `object` under their event thread, and count on its
/// sleeping on.
pub(crate) fn await_event_of<T: Kind>(
    call: &str,
    object: Ptr<T>,
    mut look: impl FnMut(&Object<T>) -> Result<Look>,
) -> c_int {
    let mut first = None;
    await_event(call, || {
        let (known, count) = &mut *lock(AWAITED.get());
        *count += 1;
        let first = *first.get_or_insert_with(|| *known.entry(object.address()).or_insert(*count));
        match known.get(&object.address()) == Some(&first) {
            true => look(object.get()?),
            false => Ok(Look::never()),
        }
    })
}

/// Ends the program's hold on an object that a thread may wait on.
pub(crate) fn release_awaited<T: Kind>(object: Ptr<T>) -> Result {
    lock(AWAITED.get()).0.remove(&object.address());
    object.release()
}

/// Like rdma-core's `read`, it ends at a signal exactly if the handler lacks `SA_RESTART`. Unlike a
/// `read`, it takes nothing that a cancellation could lose.
#[inline(never)]
fn sleep(futex: *const AtomicU32) -> Errno {
    let mut kind = 0;
    // SAFETY: the kernel checks the address. This frame can be unwound at any instruction, since
    // it has nothing to clean up.
    unsafe {
        pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &mut kind);
        let result = libc::syscall(libc::SYS_futex, futex, libc::FUTEX_WAIT, 1, 0usize);
        pthread_setcanceltype(kind, &mut 0);
        let errno = if result == 0 { Errno::EAGAIN } else { Errno::last() };
        // A cancellation's signal may still be on its way, and glibc would act on it even while
        // that is held back. Any cancellation point waits for it.
        poll(0, 0, 0, 0, 0, 0);
        errno
    }
}
