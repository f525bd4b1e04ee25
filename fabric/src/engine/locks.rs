//! Window locks. The target's endpoint 0 grants each window's lock in the order of the requests.

use super::{ConnectionId, Engine, Header, Kind, OpId};
use crate::{Error, ErrorKind};
use std::collections::VecDeque;
use std::sync::Arc;

/// A lock that this endpoint holds on the window at `rank`.
pub(crate) struct HeldLock {
    pub(crate) window: u32,
    pub(crate) rank: usize,
    /// The window's token, which keeps the window's number from being reused.
    pub(crate) token: Arc<()>,
    /// Tells `free_window` that the lock is held.
    pub(crate) _lock_token: Arc<()>,
}

/// A lock that is to be released once this endpoint's operations on the window at `rank` have completed.
pub(super) struct Release {
    window: u32,
    rank: usize,
    _token: Arc<()>,
}

/// The lock of one window at its target.
#[derive(Default)]
pub(super) struct LockState {
    /// A holder that fails is never removed, because it may have left the window half changed.
    holders: Vec<ConnectionId>,
    is_exclusive: bool,
    /// Each waiter's connection, its operation, and whether it wants the lock exclusively.
    waiters: VecDeque<(ConnectionId, u32, bool)>,
}

impl Engine {
    /// Sends an `Unlock` for which no call waits. The message also withdraws a request for the lock.
    pub(crate) fn send_unlock(&mut self, window: u32, rank: usize) {
        if let Some(conn) = self.ready[self.job.ranks[rank].first_endpoint] {
            self.queue_one_way(conn, Header::new(Kind::Unlock, window, 0));
            self.run_scheduled();
        }
    }

    /// Releases a lock as soon as the operations under the lock have completed.
    pub(crate) fn release_after_flush(&mut self, window: u32, rank: usize, _token: Arc<()>) {
        self.releases.push(Release { window, rank, _token });
        self.release_flushed_locks();
    }

    pub(crate) fn is_releasing(&self, window: u32, rank: usize) -> bool {
        self.releases.iter().any(|release| (release.window, release.rank) == (window, rank))
    }

    #[cold]
    pub(super) fn release_flushed_locks(&mut self) {
        for release in std::mem::take(&mut self.releases) {
            match self.operations.is_flushed(release.window, release.rank) {
                true => self.send_unlock(release.window, release.rank),
                false => self.releases.push(release),
            }
        }
    }

    /// Handles a `Lock` or an `Unlock` message.
    #[inline(never)]
    pub(super) fn on_lock_request(&mut self, conn: ConnectionId, header: Header) {
        let Some(Some(window)) = self.target.windows.get_mut(header.key as usize) else {
            // The window may be freed before an `Unlock` for which no call waits has arrived.
            return if header.kind == Kind::Lock {
                self.on_protocol_error(conn)
            };
        };
        if header.kind == Kind::Lock {
            window.lock.waiters.push_back((conn, header.word as u32, header.code != 0));
        } else {
            window.lock.holders.retain(|holder| *holder != conn);
            let waiters = &mut window.lock.waiters;
            let withdrawn = waiters.iter().position(|(waiter, ..)| *waiter == conn);
            // The answer only ends the operation of a call that has returned.
            if let Some((_, op, _)) = withdrawn.and_then(|index| waiters.remove(index)) {
                self.queue_one_way(conn, Header::new(Kind::Granted, op, 0));
            }
            self.acknowledge(conn);
        }
        self.grant_lock(header.key as usize);
    }

    /// Reconsiders every waiter after a rank has failed.
    pub(super) fn grant_all_locks(&mut self) {
        (0..self.target.windows.len()).for_each(|window| self.grant_lock(window));
    }

    /// Answers waiters in order, until one has to wait for a holder that is alive.
    fn grant_lock(&mut self, window: usize) {
        while let Some(LockState { holders, is_exclusive, waiters }) =
            self.target.windows[window].as_mut().map(|window| &mut window.lock)
            && let Some(&(conn, op, exclusive)) = waiters.front()
        {
            let has_failed = |conn: ConnectionId| self.connections[conn].qp.is_none();
            let answer = if has_failed(conn) {
                None
            } else if holders.is_empty() || !(exclusive || *is_exclusive) {
                holders.push(conn);
                *is_exclusive = exclusive;
                Some(Header::new(Kind::Granted, op, 0))
            } else if let Some(&holder) = holders.iter().find(|holder| has_failed(**holder)) {
                Some(Header::new(Kind::Denied, op, self.connections[holder].peer.rank as u64))
            } else {
                return;
            };
            waiters.pop_front();
            answer.into_iter().for_each(|answer| self.queue_one_way(conn, answer));
        }
    }

    #[cold]
    pub(super) fn on_lock_denied(&mut self, op: OpId, holder: usize) {
        let cause = format_args!("rank {holder} has failed while it held the lock");
        self.operations.set_error(op, Error::new(ErrorKind::RankFailed, cause).with_rank(holder));
        self.operations.complete_one(op);
    }
}
