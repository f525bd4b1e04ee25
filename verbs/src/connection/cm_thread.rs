//! The thread that ends a connection when the peer leaves or the queue pair fails, so that a program
//! need only watch its completions. A device starts this thread with its first connection.
//!
//! A queue pair reports its failure in a completion or an event, and both belong to the program. So
//! the library passes on what the program takes, and this thread also queries the queue pairs in turn.

use super::established::Shared;
use super::{Connection, ConnectionEnd};
use crate::poller::{Poller, Ready};
use ferroce_driver::contract::CONNECT;
use ferroce_driver::{Error, QpNumber, Result};
use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{iter, process, thread};

/// How often the thread queries queue pairs, and how many at a time. On an adapter each query is a
/// command to the firmware.
const QUERY_INTERVAL: Duration = Duration::from_millis(250);
const QUERIES: usize = 64;

pub(crate) struct CmThread(Arc<WatchList>);

struct WatchList {
    /// The timer runs while a connection is open, and the waker stops the thread.
    poller: Poller,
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

fn token(fd: BorrowedFd<'_>) -> u64 {
    fd.as_raw_fd() as u64
}

fn upgrade(connection: Option<&Weak<Shared>>) -> Option<Connection> {
    connection?.upgrade().map(Connection)
}

impl CmThread {
    pub(crate) fn start() -> Result<Self> {
        let (poller, connections) = (Poller::new(CONNECT)?, Mutex::default());
        let watched = Arc::new(WatchList { poller, connections, process: process::id() });
        let this = Self(watched.clone());
        let spawned = thread::Builder::new().name("ferroce-cm".into()).spawn(move || watched.run());
        spawned.map(|_| this).map_err(|error| Error::system(CONNECT, "starting a thread", error))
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
        all.by_descriptor.insert(token(fd), weak.clone());
        all.by_queue_pair.insert(qp, weak.clone());
        all.to_query.push_back(weak);
        if all.to_query.len() == 1 {
            self.0.poller.set_timer(QUERY_INTERVAL);
        }
        // A forked child may keep the descriptor in the epoll set after this process has closed it.
        self.0.poller.add_one_shot(fd, token(fd))
    }

    /// Ends the connection of `qp`, if the queue pair has one and has failed. `cause` is asked why.
    pub(crate) fn note_failure(&self, qp: QpNumber, cause: impl FnOnce() -> Option<ConnectionEnd>) {
        let found = upgrade(self.0.connections.lock().unwrap().by_queue_pair.get(&qp));
        found.inspect(|connection| connection.end_if_failed(cause()));
    }
}

impl WatchList {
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
            self.poller.set_timer(QUERY_INTERVAL);
        }
    }

    fn run(&self) {
        for ready in iter::repeat_with(|| self.poller.ready(true)).flatten() {
            match ready {
                Ready::Waker => return,
                Ready::Timer => self.query_some(),
                Ready::Descriptor(fd) => {
                    let found = upgrade(self.connections.lock().unwrap().by_descriptor.get(&fd));
                    if let Some(connection) = found {
                        connection.handle_events();
                        connection.with_descriptor(|fd| self.poller.rearm(fd, token(fd)));
                    }
                }
            }
        }
    }
}

impl Drop for CmThread {
    fn drop(&mut self) {
        if process::id() == self.0.process {
            self.0.poller.waker().wake();
        }
    }
}
