//! How other threads hand commands to an engine.

use super::Command;
use crate::{Error, ErrorKind, Result, sleep};
use ferroce::CompletionChannel;
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// Wakes the thread that drives an engine. A thread that polls reads a flag at each step, and a thread
/// that sleeps watches an eventfd beside the completion channel.
pub(crate) struct Waker {
    /// Whether a wake-up has been asked for and not yet handled.
    is_pending: AtomicBool,
    /// Only a sleeper reads the eventfd, so a step of another thread cannot take its wake-up away.
    eventfd: EventFd,
    commands: Mutex<VecDeque<Command>>,
    has_failures: AtomicBool,
}

impl Waker {
    pub(super) fn new() -> Result<Self> {
        let eventfd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let eventfd = eventfd
            .map_err(|error| Error::new(ErrorKind::Device, format_args!("eventfd: {error}")))?;
        Ok(Self {
            is_pending: false.into(),
            eventfd,
            commands: Mutex::default(),
            has_failures: false.into(),
        })
    }

    /// Queues a command. The caller must then run the commands itself, or call [`Self::wake`].
    pub(crate) fn push(&self, command: Command) {
        self.commands.lock().unwrap().push_back(command);
    }

    /// Whether the engine knows of a failed rank, or has shut down. Any thread may ask, with no lock.
    #[inline(always)]
    pub(crate) fn has_failures(&self) -> bool {
        self.has_failures.load(Relaxed)
    }

    pub(super) fn note_failure(&self) {
        self.has_failures.store(true, Relaxed);
    }

    pub(crate) fn wake(&self) {
        if !self.is_pending.swap(true, SeqCst) {
            _ = self.eventfd.write(1);
        }
    }

    /// Whether there is a wake-up. If so, the caller must read the commands.
    #[inline(always)]
    pub(super) fn take(&self) -> bool {
        self.is_pending.load(Relaxed) && self.is_pending.swap(false, SeqCst)
    }

    pub(super) fn next_command(&self) -> Option<Command> {
        self.commands.lock().unwrap().pop_front()
    }

    /// Sleeps until a notification or a wake-up, for up to `timeout`. The sleep may end early.
    pub(crate) fn sleep(&self, channel: &CompletionChannel, timeout: Duration) -> Result<()> {
        let [has_notification, is_woken] =
            sleep::until_readable([channel.as_fd(), self.eventfd.as_fd()], timeout);
        if is_woken {
            _ = self.eventfd.read();
        }
        if has_notification {
            channel.next(Duration::ZERO)?;
        }
        Ok(())
    }
}
