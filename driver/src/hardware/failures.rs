//! Turns the kernel's few `errno`s into errors that name the likely cause and a remedy.

use crate::{Error, ErrorKind, Path, PinnedPages};
use std::io;

/// An estimate of the memory that a queue pins. Providers do not report the amount.
const QUEUE_BYTES: u64 = 4 << 20;
/// How often a call that resolves the next hop is made before its timeout counts. The kernel waits
/// for one second, which is just too short for ARP's first repeat.
const NEIGHBOUR_TRIES: u32 = 3;

/// The error for a failed `call` when no more specific cause is known.
pub(super) fn failed(operation: &'static str, call: &str, error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT) => {
            let cause = format_args!("the device does not support it ({call})");
            Error::new(ErrorKind::Unsupported, operation, cause).with_os_error(&error)
        }
        Some(libc::EMFILE) => {
            Error::system(operation, call, error).with_remedy("raise `ulimit -n`")
        }
        Some(libc::EIO) => Error::system(operation, call, error)
            .with_remedy("the device has failed or was removed; see `dmesg`"),
        _ => Error::system(operation, call, error),
    }
}

/// The error for a failed call that pins memory: `length` bytes, or else a queue.
pub(super) fn failed_to_pin(
    operation: &'static str,
    call: &str,
    length: Option<usize>,
    error: io::Error,
) -> Error {
    let needed = length.map_or(QUEUE_BYTES, |length| length as u64 + crate::page_size());
    let what = length.map_or("the queue must be pinned".to_owned(), |n| format!("length is {n}"));
    let is_suspect =
        matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN));
    match is_suspect.then(|| PinnedPages::count(0, needed).refusal(operation, what)).flatten() {
        Some(refusal) => refusal.with_os_error(&error),
        None => failed(operation, call, error),
    }
}

/// Makes a call that takes a path. On RoCE the kernel resolves the next hop during such a call, and
/// one lost ARP packet makes the call time out.
pub(super) fn with_neighbour_retries<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    (1..NEIGHBOUR_TRIES).fold(call(), |result, _| match result {
        Err(error) if error.raw_os_error() == Some(libc::ETIMEDOUT) => call(),
        settled => settled,
    })
}

/// The error for a failed call that takes a path.
pub(super) fn failed_on_path(
    operation: &'static str,
    call: &str,
    path: Option<&Path>,
    error: io::Error,
) -> Error {
    match path.and_then(|path| path.global).zip(why_unreachable(&error)) {
        Some((route, why)) => unreachable(operation, route.dgid.to_ip(), why).with_os_error(&error),
        None => failed(operation, call, error),
    }
}

pub(super) fn why_unreachable(error: &io::Error) -> Option<&'static str> {
    match error.raw_os_error()? {
        libc::ETIMEDOUT | libc::EHOSTUNREACH => Some("does not answer"),
        libc::ENETUNREACH | libc::ENXIO => Some("has no route from this port"),
        _ => None,
    }
}

pub(super) fn unreachable(operation: &'static str, peer: std::net::IpAddr, why: &str) -> Error {
    Error::new(ErrorKind::Unreachable, operation, format_args!("{peer} {why}"))
        .with_remedy("check that `ping` reaches the peer through the device's own interface")
}
