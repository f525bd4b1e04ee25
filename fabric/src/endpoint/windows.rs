//! Making windows, and the calls that order their use: flushes, fences and locks.

use crate::engine::{FIRST_WINDOW, Header, HeldLock, Kind, TargetWindow};
use crate::memory::TargetMemory;
use crate::window::WindowState;
use crate::worker::WorkerGuard;
use crate::{Array, Element, Endpoint, Error, ErrorKind, Op, Result, Window};
use ferroce::{RemoteKey, RemoteSlice};
use std::sync::{Arc, OnceLock};

const CREATE: &str = "create the window";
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
    /// Makes a window in which this rank has `len` zeroed elements. Endpoint 0 of every rank must
    /// make this call, with the same type. The lengths may differ, and may be zero.
    pub fn window<T: Element>(&mut self, len: usize) -> Result<Window<T>> {
        if self.index() != 0 {
            let cause =
                format_args!("this is endpoint {}; endpoint 0 makes windows for all", self.index());
            return Err(Error::invalid(cause).during(CREATE));
        }
        let (mut guard, token) = (self.worker.lock(), Arc::new(()));
        let id = guard.free_windows()?;
        let allocated = Array::<T>::allocate_window(&guard.job, len);
        // The target's entry must exist before any peer can return from this call and use the
        // window.
        let local = allocated.map(|(local, flags)| {
            let part = TargetMemory::new::<T>(local.memory.clone(), flags);
            guard.target.windows[id] = Some(TargetWindow::new(part, Arc::downgrade(&token)));
            local
        });
        let regions = guard.exchange_regions(local.as_ref().ok());
        let local = local.map_err(|error| error.during(CREATE))?;
        let mappable = if guard.job.maps_windows() { guard.job.size() } else { 0 };
        let mapped = (0..mappable).map(|_| OnceLock::new()).collect();
        let state = WindowState {
            id: id as u32,
            regions: regions?,
            mapped,
            token,
            workers: self.workers.clone(),
        };
        Ok(Window { state: Arc::new(state), local })
    }

    /// Waits until this endpoint's operations on the window at `rank` have completed.
    #[inline(always)]
    pub fn flush<T: Element>(&mut self, window: &Window<T>, rank: usize) -> Result<()> {
        if self.mapped.is_flushed(&self.worker, window, rank) {
            Ok(())
        } else {
            self.flush_engine(window, rank)
        }
    }

    #[inline]
    fn flush_engine<T: Element>(&mut self, window: &Window<T>, rank: usize) -> Result<()> {
        let mut guard = self.worker.lock();
        guard.flush(window, rank).map_err(|error| error.during("flush"))?;
        self.mapped.settle(&guard, &window.state, rank);
        Ok(())
    }

    /// Waits until all of this endpoint's operations on the window have completed.
    #[inline]
    pub fn flush_all<T: Element>(&mut self, window: &Window<T>) -> Result<()> {
        let (mut guard, id) = (self.worker.lock(), window.state.id);
        guard.check_job(window.local.job_id, "window").map_err(|error| error.during("flush"))?;
        guard.operations.release_newest();
        guard.wait(|engine| engine.operations.pending_ops(id).pending == 0);
        guard.operations.pending_ops(id).failure.take().map_or(Ok(()), Err)
    }

    /// [`flush_all`](Self::flush_all), and then a [`barrier`](Self::barrier). When the fence
    /// returns, whatever any rank did to the window before the fence is visible everywhere.
    pub fn fence<T: Element>(&mut self, window: &Window<T>) -> Result<()> {
        self.flush_all(window)?;
        self.worker.lock().barrier("pass the fence")
    }

    /// Waits for the lock of the window at `rank`. Requests are served in order, so none starves.
    ///
    /// The lock is held until [`unlock`](Self::unlock) or [`Job::finish`](crate::Job::finish).
    /// Locks exclude only other locks, not operations. If a holder fails, so does every request
    /// that the holder excludes.
    pub fn lock<T: Element>(&mut self, window: &Window<T>, rank: usize, lock: Lock) -> Result<()> {
        self.worker.lock().lock(window, rank, lock).map_err(|error| error.during(LOCK))
    }

    /// [Flushes](Self::flush) the window at `rank`, and releases its lock.
    pub fn unlock<T: Element>(&mut self, window: &Window<T>, rank: usize) -> Result<()> {
        let mut guard = self.worker.lock();
        if !guard.holds(&window.state, rank) {
            return Err(Error::invalid("this endpoint does not hold it").during(UNLOCK));
        }
        let (flushed, released) = (guard.flush(window, rank), guard.unlock(window.state.id, rank));
        flushed.and(released).map_err(|error| error.during(UNLOCK))
    }
}

impl WorkerGuard<'_> {
    /// Frees the windows that no rank can access any more, and returns an unused window number.
    fn free_windows(&mut self) -> Result<usize> {
        self.run_commands();
        let is_done = |window: &Option<TargetWindow>| {
            window.as_ref().is_none_or(|window| window.token.strong_count() == 0)
        };
        let mut done: Vec<u8> =
            self.target.windows.iter().map(|window| is_done(window).into()).collect();
        self.allreduce(CREATE, 0, &mut done, Op::And)?;
        let windows = &mut self.target.windows;
        windows
            .iter_mut()
            .zip(&done)
            .filter(|(_, done)| **done == 1)
            .for_each(|(window, _)| *window = None);
        let id = (FIRST_WINDOW as usize..).find(|id| done.get(*id).is_none_or(|done| *done == 1));
        let id = id.expect("the range has no end");
        windows.resize_with(windows.len().max(id + 1), || None);
        Ok(id)
    }

    /// Gathers the address and key of every rank's memory. A rank whose allocation failed still
    /// takes part, so that the other ranks do not hang.
    fn exchange_regions<T: Element>(
        &mut self,
        local: Option<&Array<T>>,
    ) -> Result<Box<[RemoteSlice]>> {
        let mut regions = vec![[0; 4]; self.job.size()];
        if let Some(region) = local.map(|local| local.memory.remote()) {
            regions[self.job.rank] =
                [1, region.addr(), region.len() as u64, region.rkey().0.into()];
        }
        self.allreduce(CREATE, T::CODE.into(), regions.as_flattened_mut(), Op::Or)?;
        let region = |(rank, [has_memory, addr, length, rkey]): (usize, [u64; 4])| match has_memory
        {
            0 => Err(Error::new(
                ErrorKind::Device,
                format_args!("rank {rank} has no memory for its part"),
            )
            .with_rank(rank)
            .during(CREATE)),
            _ => Ok(RemoteSlice::new(addr, length as usize, RemoteKey(rkey as u32))),
        };
        regions.into_iter().enumerate().map(region).collect()
    }

    #[inline(always)]
    fn flush<T: Element>(&mut self, window: &Window<T>, rank: usize) -> Result<()> {
        self.check_job(window.local.job_id, "window")?;
        let id = window.state.id;
        self.operations.release_newest();
        self.wait(|engine| {
            engine.operations.pending_ops(id).by_rank.get(rank).is_none_or(|count| *count == 0)
        });
        // An operation on a window fails only when its target rank does, so this error reports
        // those failures too.
        self.check(rank).inspect_err(|_| {
            _ = self.operations.pending_ops(id).failure.take_if(|error| error.rank() == Some(rank))
        })
    }

    fn holds(&self, window: &WindowState, rank: usize) -> bool {
        self.held_locks
            .iter()
            .any(|held| Arc::ptr_eq(&held.token, &window.token) && held.rank == rank)
    }

    fn lock<T: Element>(&mut self, window: &Window<T>, rank: usize, lock: Lock) -> Result<()> {
        self.check_job(window.local.job_id, "window")?;
        let id = window.state.id;
        if self.holds(&window.state, rank) {
            return Err(Error::invalid("this endpoint holds it already"));
        }
        let conn = self.connection_to(rank.into())?;
        self.wait_on_rank(rank, |engine| engine.has_credit(conn))?;
        let op = self.operations.begin(LOCK, id, rank);
        self.operations.newest = None;
        let header =
            Header::new(Kind::Lock, id, op.0.into()).code((lock == Lock::Exclusive).into());
        self.send_one_way(conn, header, &[]);
        self.wait_and_take(op)?;
        self.held_locks.push(HeldLock { window: id, rank, token: window.state.token.clone() });
        Ok(())
    }

    pub(crate) fn unlock(&mut self, window: u32, rank: usize) -> Result<()> {
        self.held_locks.retain(|held| (held.window, held.rank) != (window, rank));
        let op = self.start_request(
            UNLOCK,
            window,
            rank.into(),
            Header::new(Kind::Unlock, window, 0),
            &[],
        )?;
        self.operations.newest = None;
        self.wait_and_take(op).map(drop)
    }
}
