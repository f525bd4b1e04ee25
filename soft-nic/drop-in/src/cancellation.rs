//! Programs end their event threads with `pthread_cancel`, which unwinds the stack from inside a
//! libc call. That must never start under a lock of ours.
//!
//! The linker sends the library's own use of such calls through the wrappers here, which hold a
//! cancellation back. The one place where it acts is [`await_event`], whose frame owns nothing.

use crate::boundary::{Result, guard};
use libc::c_int;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use std::os::fd::{AsFd, RawFd};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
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
                let mut state = 0;
                // SAFETY: the arguments are the caller's own. Setting the state leaves `errno` alone.
                unsafe {
                    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state);
                    let result = $real(a, b, c, d, e, f);
                    pthread_setcancelstate(state, &mut state);
                    result
                }
            }
        };
    )*};
}

wrap! {
    "accept4" as accept4, "clock_nanosleep" as clock_nanosleep, "close" as close,
    "connect" as connect, "epoll_wait" as epoll_wait, "fallocate" as fallocate,
    "getaddrinfo" as getaddrinfo, "nanosleep" as nanosleep, "poll" as poll, "ppoll" as ppoll,
    "pthread_join" as pthread_join, "read" as read, "recvmsg" as recvmsg, "select" as select,
    "sendmsg" as sendmsg, "write" as write
}

/// A descriptor that a program is given blocks, until the program says otherwise.
pub(crate) fn make_blocking(fd: &impl AsFd) -> Result {
    Ok(fcntl(fd, FcntlArg::F_SETFL(OFlag::empty())).map(drop)?)
}

/// What a look for an event has led to.
pub(crate) enum Look {
    Found,
    /// This event queue's descriptor will be readable when there is one.
    Await(RawFd),
    /// None will ever come.
    Never,
}

/// The body of the C function `call`, which waits for an event and returns 0 or -1.
///
/// It sleeps in `read`, as rdma-core does: a signal then ends the wait exactly if its handler lacks
/// `SA_RESTART`. Its callers must be `C-unwind`, and own nothing.
pub(crate) fn await_event(call: &str, mut look: impl FnMut() -> Result<Look>) -> c_int {
    loop {
        let mut count = 0u64;
        let count = (&raw mut count).expose_provenance();
        // SAFETY: the count has 8 bytes, and a descriptor that is not open gives an error.
        unsafe {
            match guard(call, &mut look) {
                Ok(Look::Found) => return 0,
                Ok(Look::Await(fd)) if libc::fcntl(fd, libc::F_GETFL) & libc::O_NONBLOCK != 0 => {
                    Errno::EAGAIN.set();
                    return -1;
                }
                // The queue silences its descriptor itself, so what was read is put back.
                Ok(Look::Await(fd)) if read(fd as usize, count, 8, 0, 0, 0) == 8 => {
                    libc::write(fd, std::ptr::with_exposed_provenance(count), 8);
                }
                Ok(Look::Never) => _ = poll(0, 0, usize::MAX, 0, 0, 0),
                _ => return -1,
            }
        }
    }
}
