//! One descriptor that stands for many descriptors, a timer and a waker.

use ferroce_driver::{Error, Result};
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

const WAKER: u64 = u64::MAX;
const TIMER: u64 = u64::MAX - 1;
const ONE_SHOT: EpollFlags = EpollFlags::EPOLLIN.union(EpollFlags::EPOLLONESHOT);

/// The descriptor is readable while [`ready`](Self::ready) has something to report.
#[derive(Debug)]
pub(crate) struct Poller {
    epoll: Epoll,
    timer: TimerFd,
    wakeups: Arc<Wakeups>,
    operation: &'static str,
}

#[derive(Debug)]
struct Wakeups(EventFd);

impl Wake for Wakeups {
    fn wake(self: Arc<Self>) {
        _ = self.0.write(1);
    }
}

/// What has become ready.
pub(crate) enum Ready {
    Descriptor(u64),
    Waker,
    Timer,
}

impl Poller {
    /// `operation` is what cannot be done if the poller fails.
    pub(crate) fn new(operation: &'static str) -> Result<Self> {
        let new = || -> nix::Result<_> {
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
            let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
            let wakeups = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
            // Each write and each expiry is reported once, so neither descriptor is ever read.
            let edge = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
            epoll.add(&wakeups, EpollEvent::new(edge, WAKER))?;
            epoll.add(&timer, EpollEvent::new(edge, TIMER))?;
            Ok(Self { epoll, timer, wakeups: Arc::new(Wakeups(wakeups)), operation })
        };
        new().map_err(|error| Error::system(operation, "creating a descriptor", error))
    }

    pub(crate) fn waker(&self) -> Waker {
        self.wakeups.clone().into()
    }

    /// Starts the timer anew.
    pub(crate) fn set_timer(&self, delay: Duration) {
        // A delay of zero would stop the timer.
        let delay = delay.clamp(Duration::from_nanos(1), Duration::from_secs(3600));
        _ = self.timer.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty());
    }

    /// Reports `token` for as long as `source` is readable.
    pub(crate) fn add(&self, source: impl AsFd, token: u64) -> Result<()> {
        self.control(source, EpollEvent::new(EpollFlags::EPOLLIN, token))
    }

    /// Reports `token` once each time that `source` gets something to read. Such a source need not be
    /// removed, even if a forked child keeps the descriptor open.
    pub(crate) fn add_edge_triggered(&self, source: impl AsFd, token: u64) -> Result<()> {
        self.control(source, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, token))
    }

    /// Reports `token` once, when `source` is readable, and again only after [`rearm`](Self::rearm). Such
    /// a source need not be removed either.
    pub(crate) fn add_one_shot(&self, source: impl AsFd, token: u64) -> Result<()> {
        self.control(source, EpollEvent::new(ONE_SHOT, token))
    }

    pub(crate) fn rearm(&self, source: impl AsFd, token: u64) {
        _ = self.epoll.modify(source, &mut EpollEvent::new(ONE_SHOT, token));
    }

    fn control(&self, source: impl AsFd, event: EpollEvent) -> Result<()> {
        self.epoll
            .add(source, event)
            .map_err(|error| Error::system(self.operation, "epoll_ctl", error))
    }

    pub(crate) fn remove(&self, source: impl AsFd) {
        _ = self.epoll.delete(source);
    }

    /// Some of what is ready. With `may_sleep`, waits for something to be ready, or for a signal.
    pub(crate) fn ready(&self, may_sleep: bool) -> impl Iterator<Item = Ready> + use<> {
        let mut events = [EpollEvent::empty(); 32];
        let timeout = if may_sleep { PollTimeout::NONE } else { PollTimeout::ZERO };
        // Only a signal makes the call fail.
        let count = self.epoll.wait(&mut events, timeout).unwrap_or(0);
        events.into_iter().take(count).map(|event| match event.data() {
            WAKER => Ready::Waker,
            TIMER => Ready::Timer,
            token => Ready::Descriptor(token),
        })
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}
