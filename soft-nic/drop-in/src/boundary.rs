//! How a failure reaches C: `errno` is set, a line on standard error gives the reason, and the
//! function returns null, the error number or -1, as its man page says.

use crate::report;
use ferroce_driver::{Error, ErrorKind};
use ferroce_soft_nic::without_cancellation;
use libc::c_int;
use nix::errno::Errno;
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, ptr, slice};

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

/// An output parameter, which may be null or uninitialized.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub(crate) struct Failure {
    pub(crate) errno: c_int,
    /// The reason to print. It is absent if the error is a routine answer, such as `EAGAIN`.
    why: Option<String>,
}

impl Failure {
    #[cold]
    pub(crate) fn new(errno: c_int, why: impl Display) -> Self {
        Self { errno, why: Some(why.to_string()) }
    }

    pub(crate) const fn quiet(errno: c_int) -> Self {
        Self { errno, why: None }
    }

    /// Prints nothing if the error is `routine`.
    pub(crate) fn quiet_if_errno(self, routine: c_int) -> Self {
        if self.errno == routine { Self::quiet(routine) } else { self }
    }

    #[cold]
    pub(crate) fn report(self, call: &str) -> c_int {
        if let Some(why) = self.why {
            report::warn(format_args!("{call}: {why}"));
        }
        Errno::set_raw(self.errno);
        self.errno
    }
}

pub(crate) fn invalid(why: impl Display) -> Failure {
    Failure::new(libc::EINVAL, why)
}

pub(crate) fn unsupported(what: impl Display) -> Failure {
    Failure::new(libc::EOPNOTSUPP, format_args!("the soft NIC does not offer {what}"))
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let errno = error.raw_os_error().unwrap_or(match error.kind() {
            ErrorKind::QueueFull => libc::ENOMEM,
            ErrorKind::Unsupported => libc::EOPNOTSUPP,
            ErrorKind::Busy | ErrorKind::PeerStalled => libc::EBUSY,
            ErrorKind::Overrun => libc::EOVERFLOW,
            ErrorKind::AddressInUse => libc::EADDRINUSE,
            ErrorKind::AddressGone => libc::EADDRNOTAVAIL,
            ErrorKind::Unreachable => libc::ENETUNREACH,
            ErrorKind::ConnectionAborted => libc::ECONNRESET,
            ErrorKind::System => libc::EIO,
            _ => libc::EINVAL,
        });
        Self::new(errno, error.explanation())
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        let remedy = ferroce_soft_nic::limit_to_raise(&error).map(|remedy| format!("; {remedy}"));
        let why = format_args!("{error}{}", remedy.unwrap_or_default());
        Self::new(error.raw_os_error().unwrap_or(libc::EIO), why)
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}

/// Runs the body of the C function `call`, with thread cancellation disabled. A failure or a panic
/// sets `errno`, and is returned as that number.
pub(crate) fn guard<T>(
    call: &str,
    body: impl FnOnce() -> Result<T>,
) -> std::result::Result<T, c_int> {
    without_cancellation(|| hot_guard(call, body))
}

/// Like `guard`, but leaves cancellation enabled, to save time in posting and polling. The wrappers
/// in `cancellation` protect those paths instead.
#[inline(always)]
pub(crate) fn hot_guard<T>(
    call: &str,
    body: impl FnOnce() -> Result<T>,
) -> std::result::Result<T, c_int> {
    let panicked = |_| Err(Failure::new(libc::EIO, "Ferroce has a bug; the lines above say where"));
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked).map_err(|why| why.report(call))
}

/// Runs a C function that returns null on failure.
#[inline(always)]
pub(crate) fn pointer<T>(call: &str, body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    guard(call, body).unwrap_or(ptr::null_mut())
}

/// Runs a C function that returns the error number on failure.
#[inline(always)]
pub(crate) fn code(call: &str, body: impl FnOnce() -> Result) -> c_int {
    guard(call, body).err().unwrap_or(0)
}

/// Like `code`, for posting and polling: see `hot_guard`.
#[inline(always)]
pub(crate) fn hot_code(call: &str, body: impl FnOnce() -> Result) -> c_int {
    hot_guard(call, body).err().unwrap_or(0)
}

/// Runs a C function that returns -1 on failure.
#[inline(always)]
pub(crate) fn status(call: &str, body: impl FnOnce() -> Result) -> c_int {
    guard(call, body).map_or(-1, |()| 0)
}

/// Fails with `EINVAL` if the argument called `name` is null.
#[inline(always)]
pub(crate) fn non_null<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| invalid(format_args!("{name} is NULL")))
}

/// Copies `value` to the program's structure, which has `size` bytes in the program's version of
/// the header. A shorter structure gets a prefix, and a longer one is padded with zeroes.
///
/// # Safety
/// `to` must be null, or writable for `size` bytes.
pub(crate) unsafe fn fill_sized<T>(to: *mut T, size: usize, value: &T) -> Result {
    non_null((!to.is_null()).then_some(()), "the structure to fill in")?;
    // SAFETY: `to` is not null, so the caller guarantees `size` writable bytes.
    unsafe {
        to.cast::<u8>().write_bytes(0, size);
        to.cast::<u8>().copy_from(ptr::from_ref(value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

/// # Safety
/// Unless it is null, `first` must point to `count` values that live for `'a`.
pub(crate) unsafe fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller guarantees `count` values at a pointer that is not null.
    if first.is_null() { &[] } else { unsafe { slice::from_raw_parts(first, count) } }
}

/// Allocates a null-terminated list, to be released with `free`.
pub(crate) fn list_of<T>(items: &[*mut T], count: Out<'_, c_int>) -> Result<*mut *mut T> {
    // SAFETY: the call takes two sizes.
    let list = unsafe { libc::calloc(items.len() + 1, size_of::<*mut T>()) }.cast::<*mut T>();
    (!list.is_null()).then_some(()).ok_or(Errno::ENOMEM)?;
    // SAFETY: the fresh allocation has room for the items.
    unsafe { list.copy_from_nonoverlapping(items.as_ptr(), items.len()) };
    count.map(|count| count.write(items.len() as c_int));
    Ok(list)
}
