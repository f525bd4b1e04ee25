//! The thread that ends a connection when the peer leaves or the queue pair fails, so that a program
//! need only watch its completions. A device starts this thread with its first connection.
//!
//! A queue pair reports its failure in a completion or an event, and both belong to the program. So
//! the library passes on what the program takes, and this thread also queries the queue pairs in turn.

use super::established::Shared;
use super::{Connection, ConnectionEnd};
use ferroce_driver::contract::CONNECT;
use ferroce_driver::{Error, QpNumber, Result};
use nix::errno::Errno;
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{io, process, thread};

const STOP: u64 = u64::MAX;
const QUERY: u64 = u64::MAX - 1;

/// How often the thread queries queue pairs, and how many at a time. On an adapter each query is a
/// command to the firmware.
const QUERY_INTERVAL: Duration = Duration::from_millis(250);
const QUERIES: usize = 64;

pub(crate) struct CmThread(Arc<WatchList>);

struct WatchList {
    epoll: Epoll,
    stop: EventFd,
    /// Runs while a connection is open.
    timer: TimerFd,
    connections: Mutex<Connections>,
    /// The process that started the thread. A forked child shares the descriptors, and must not
    /// stop its parent's thread.
    process: u32,
}

#[derive(Default)]
struct Connections {
    /// An entry stays until the descriptor's number is used again.
    by_descriptor: HashMap<u64, Weak<Shared>>,
    by_queue_pair: HashMap<QpNumber, Weak<Shared>>,
    /// The open connections, in the order of their next queries.
    to_query: VecDeque<Weak<Shared>>,
}

/// The events to wait for. They are one-shot, because a forked child may keep a descriptor in the
/// epoll set after this process has closed the descriptor.
fn interest(fd: BorrowedFd<'_>) -> EpollEvent {
    EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, fd.as_raw_fd() as u64)
}

fn upgrade(connection: Option<&Weak<Shared>>) -> Option<Connection> {
    connection?.upgrade().map(Connection)
}

impl CmThread {
    pub(crate) fn start() -> Result<Self> {
        let start = || -> io::Result<_> {
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            let stop = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?;
            let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
            epoll.add(&stop, EpollEvent::new(EpollFlags::EPOLLIN, STOP))?;
            epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, QUERY))?;
            let (connections, process) = (Mutex::default(), process::id());
            let watched = Arc::new(WatchList { epoll, stop, timer, connections, process });
            let this = Self(watched.clone());
            thread::Builder::new().name("ferroce-cm".into()).spawn(move || watched.run())?;
            Ok(this)
        };
        start().map_err(|error| Error::system(CONNECT, "starting a thread", error))
    }

    pub(super) fn watch(
        &self,
        fd: BorrowedFd<'_>,
        qp: QpNumber,
        connection: &Connection,
    ) -> Result<()> {
        let (mut all, weak) = (self.0.connections.lock().unwrap(), Arc::downgrade(&connection.0));
        if all.by_queue_pair.len() == all.by_queue_pair.capacity() {
            all.by_queue_pair.retain(|_, connection| connection.strong_count() > 0);
        }
        all.by_descriptor.insert(interest(fd).data(), weak.clone());
        all.by_queue_pair.insert(qp, weak.clone());
        all.to_query.push_back(weak);
        if all.to_query.len() == 1 {
            self.0.start_timer();
        }
        self.0
            .epoll
            .add(fd, interest(fd))
            .map_err(|error| Error::system(CONNECT, "epoll_ctl", error))
    }

    /// Ends the connection of `qp`, if the queue pair has one and has failed. `cause` is asked why.
    pub(crate) fn note_failure(&self, qp: QpNumber, cause: impl FnOnce() -> Option<ConnectionEnd>) {
        let found = upgrade(self.0.connections.lock().unwrap().by_queue_pair.get(&qp));
        found.inspect(|connection| connection.end_if_failed(cause()));
    }
}

impl WatchList {
    fn start_timer(&self) {
        _ = self.timer.set(Expiration::OneShot(QUERY_INTERVAL.into()), TimerSetTimeFlags::empty());
    }

    fn query_some(&self) {
        let count = self.connections.lock().unwrap().to_query.len().min(QUERIES);
        for _ in 0..count {
            // The list's lock is taken under a connection's lock, so it is not held during the query.
            let next = upgrade(self.connections.lock().unwrap().to_query.front());
            let open = next.inspect(|one| one.end_if_failed(None)).filter(|one| !one.is_closed());
            let to_query = &mut self.connections.lock().unwrap().to_query;
            let queried = to_query.pop_front();
            to_query.extend(queried.filter(|_| open.is_some()));
        }
        if !self.connections.lock().unwrap().to_query.is_empty() {
            self.start_timer();
        }
    }

    fn run(&self) {
        let mut event = [EpollEvent::empty()];
        loop {
            match self.epoll.wait(&mut event, PollTimeout::NONE).map(|n| (n, event[0].data())) {
                Ok((0, _)) | Err(Errno::EINTR) => {}
                Ok((_, STOP)) | Err(_) => return,
                Ok((_, QUERY)) => self.query_some(),
                Ok((_, fd)) => {
                    let found = upgrade(self.connections.lock().unwrap().by_descriptor.get(&fd));
                    if let Some(connection) = found {
                        connection.handle_events();
                        connection.with_descriptor(|fd| self.epoll.modify(fd, &mut interest(fd)));
                    }
                }
            }
        }
    }
}

impl Drop for CmThread {
    fn drop(&mut self) {
        if process::id() == self.0.process {
            _ = self.0.stop.write(1);
        }
    }
}
