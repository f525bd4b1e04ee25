//! Taking and releasing the locks of windows.

use crate::engine::{Awaited, Header, HeldLock, Kind, Recipient};
use crate::window::WindowState;
use crate::worker::WorkerGuard;
use crate::{Element, Endpoint, Error, Result, Window};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

const LOCK: &str = "take the lock";
const UNLOCK: &str = "release the lock";

/// How a lock is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Lock {
    /// Together with any other shared holders.
    Shared,
    /// By one holder alone.
    Exclusive,
}

impl Endpoint {
    /// Waits for the lock of the window at `rank`. Requests are served in order, so none starves. A
    /// request that times out is withdrawn.
    ///
    /// The lock is held until [`unlock`](Self::unlock) or [`Job::finish`](crate::Job::finish).
    /// Locks exclude only other locks, not operations. If a holder fails, so does every request
    /// that the holder excludes.
    pub fn lock<T: Element>(&mut self, window: &Window<T>, rank: usize, lock: Lock) -> Result<()> {
        self.worker.lock().lock(window, rank, lock).map_err(|error| error.during(LOCK))
    }

    /// [Flushes](Self::flush) the window at `rank`, and releases its lock. If the call times out, the
    /// lock is released as soon as the operations have completed.
    pub fn unlock<T: Element>(&mut self, window: &Window<T>, rank: usize) -> Result<()> {
        let mut guard = self.worker.lock();
        let index = guard.find_lock(&window.state, rank);
        let index = index.ok_or_else(|| Error::invalid("this endpoint does not hold the lock"));
        index.and_then(|index| guard.unlock(index)).map_err(|error| error.during(UNLOCK))
    }

    /// As [`lock`](Self::lock), with a guard that releases the lock when the guard is dropped. The
    /// guard stands in for the endpoint meanwhile.
    ///
    /// ```
    /// use ferroce_fabric::{Job, Lock, Result};
    ///
    /// Job::builder().run(3, |job| -> Result<()> {
    ///     let mut endpoint = job.endpoint(0)?;
    ///     let (window, mut count) = (endpoint.window::<u64>(1)?, [0]);
    ///     let mut locked = endpoint.lock_guard(&window, 0, Lock::Exclusive)?;
    ///     locked.get(window.at(0, 0), &mut count)?;
    ///     locked.put(&[count[0] + 1], window.at(0, 0))?;
    ///     locked.release()?;
    ///     endpoint.barrier()?;
    ///     assert!(job.rank() > 0 || window.local().get(0) == 3);
    ///     Ok(())
    /// }).unwrap();
    /// ```
    pub fn lock_guard<'a, T: Element>(
        &'a mut self,
        window: &'a Window<T>,
        rank: usize,
        lock: Lock,
    ) -> Result<LockGuard<'a, T>> {
        self.lock(window, rank, lock)?;
        Ok(LockGuard { endpoint: self, window, rank })
    }
}

/// A held lock, from [`Endpoint::lock_guard`]. The guard dereferences to its endpoint.
///
/// Dropping the guard [unlocks](Endpoint::unlock), and leaves a failure to the window's next
/// [`flush_all`](Endpoint::flush_all) or to [`Job::finish`](crate::Job::finish).
#[derive(Debug)]
#[must_use = "dropping the guard releases the lock"]
pub struct LockGuard<'a, T: Element> {
    endpoint: &'a mut Endpoint,
    window: &'a Window<T>,
    rank: usize,
}

impl<T: Element> LockGuard<'_, T> {
    /// [Unlocks](Endpoint::unlock), and returns the result.
    pub fn release(self) -> Result<()> {
        self.endpoint.unlock(self.window, self.rank)
    }
}

impl<T: Element> Deref for LockGuard<'_, T> {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        self.endpoint
    }
}

impl<T: Element> DerefMut for LockGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut Endpoint {
        self.endpoint
    }
}

impl<T: Element> Drop for LockGuard<'_, T> {
    fn drop(&mut self) {
        if self.endpoint.worker.engine.is_poisoned() {
            return;
        }
        let (mut guard, window) = (self.endpoint.worker.lock(), &self.window.state);
        if let Some(index) = guard.find_lock(window, self.rank)
            && let Err(error) = guard.unlock(index)
        {
            guard.operations.pending_ops(window.id).failure.get_or_insert(error.during(UNLOCK));
        }
    }
}

impl WorkerGuard<'_> {
    /// The lock's index in `held_locks`.
    fn find_lock(&self, window: &WindowState, rank: usize) -> Option<usize> {
        (self.held_locks.iter())
            .position(|held| Arc::ptr_eq(&held.token, &window.token) && held.rank == rank)
    }

    fn lock<T: Element>(&mut self, window: &Window<T>, rank: usize, lock: Lock) -> Result<()> {
        self.check_job(window.local.job_id, "window")?;
        let id = window.state.id;
        if self.find_lock(&window.state, rank).is_some() {
            return Err(Error::invalid("this endpoint already holds the lock"));
        }
        let conn = self.connection_to(rank.into())?;
        self.wait(Awaited::Flush(id, Some(rank)), |engine| !engine.is_releasing(id, rank))?;
        self.wait_on_rank(rank, |engine| engine.has_credit(conn))?;
        let op = self.operations.begin(LOCK, id, rank);
        self.operations.newest = None;
        let header =
            Header::new(Kind::Lock, id, op.0.into()).code((lock == Lock::Exclusive).into());
        self.send_one_way(conn, header, &[]);
        if let Err(error) =
            self.wait(Awaited::Lock(id, rank), |engine| engine.operations.has_ended(op))
        {
            self.operations.set_recipient(op, Recipient::Nobody);
            self.send_unlock(id, rank);
            return Err(error);
        }
        self.operations.take_result(op)?;
        let WindowState { token, lock_token, .. } = &*window.state;
        let (token, _lock_token) = (token.clone(), lock_token.clone());
        self.held_locks.push(HeldLock { window: id, rank, token, _lock_token });
        Ok(())
    }

    /// Flushes, and releases the lock at `index` of `held_locks`.
    pub(crate) fn unlock(&mut self, index: usize) -> Result<()> {
        let HeldLock { window, rank, token, .. } = self.held_locks.swap_remove(index);
        let header = Header::new(Kind::Unlock, window, 0);
        let started = self
            .flush(window, rank)
            .and_then(|()| self.start_request(UNLOCK, window, rank.into(), header, &[]));
        let op = started.inspect_err(|_| self.release_after_flush(window, rank, token))?;
        self.operations.newest = None;
        let waited = self.wait(Awaited::Operation(op), |engine| engine.operations.has_ended(op));
        waited.inspect_err(|_| self.operations.set_recipient(op, Recipient::Nobody))?;
        self.operations.take_result(op).map(drop)
    }
}
