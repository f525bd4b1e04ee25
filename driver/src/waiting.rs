//! Sleeping on a descriptor.

use nix::poll::{PollFd, PollFlags, ppoll};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

/// Longer waits are made of several, so that no duration overflows a `timespec`.
const LONGEST_WAIT: Duration = Duration::from_secs(86_400);

/// Sleeps until `fd` is readable, for up to `timeout`. It may return early.
pub fn sleep_on(fd: BorrowedFd<'_>, timeout: Duration) {
    _ = ppoll(
        &mut [PollFd::new(fd, PollFlags::POLLIN)],
        Some(timeout.min(LONGEST_WAIT).into()),
        None,
    );
}

/// Calls `take` until it gives something or `timeout` is over, and sleeps on `fd` in between.
pub fn await_readable<T, E>(
    fd: BorrowedFd<'_>,
    timeout: Duration,
    mut take: impl FnMut() -> Result<Option<T>, E>,
) -> Result<Option<T>, E> {
    let start = Instant::now();
    loop {
        let (taken, left) = (take()?, timeout.saturating_sub(start.elapsed()));
        if taken.is_some() || left.is_zero() {
            return Ok(taken);
        }
        sleep_on(fd, left);
    }
}
