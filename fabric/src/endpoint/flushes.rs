//! Waiting for the operations on a window: flushes and fences.

use crate::collective_call::{Collective, Signature};
use crate::engine::Awaited;
use crate::worker::WorkerGuard;
use crate::{Element, Endpoint, Result, Window};

const FLUSH: &str = "flush";

impl Endpoint {
    /// Waits until this endpoint's operations on the window at `rank` have completed.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/two_ranks.rs.in")]
    /// let (window, mut value) = (endpoint.window::<u32>(1)?, [0]);
    /// endpoint.put(&[7], window.at(peer, 0))?;
    /// endpoint.flush(&window, peer)?; // Without the flush, the get could overtake the put.
    /// endpoint.get(window.at(peer, 0), &mut value)?.wait()?;
    /// assert_eq!(value, [7]);
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline(always)]
    pub fn flush<T: Element>(&mut self, window: &Window<T>, rank: usize) -> Result<()> {
        if self.mapped.is_flushed(&self.worker, window, rank) {
            Ok(())
        } else {
            self.flush_engine(window, rank).map_err(|error| error.during(FLUSH))
        }
    }

    #[inline]
    fn flush_engine<T: Element>(&mut self, window: &Window<T>, rank: usize) -> Result<()> {
        let mut guard = self.worker.lock();
        guard.check_job(window.local.job_id, "window")?;
        guard.flush(window.state.id, rank)?;
        self.mapped.settle(&guard, &window.state, rank);
        Ok(())
    }

    /// Waits until all of this endpoint's operations on the window have completed.
    #[inline]
    pub fn flush_all<T: Element>(&mut self, window: &Window<T>) -> Result<()> {
        let mut guard = self.worker.lock();
        guard.flush_all(window).map_err(|error| error.during(FLUSH))?;
        guard.take_window_failure(window)
    }

    /// [`flush_all`](Self::flush_all), and then a [`barrier`](Self::barrier). When the fence
    /// returns, whatever any rank did to the window before the fence is visible everywhere.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/two_ranks.rs.in")]
    /// let window = endpoint.window::<u32>(2)?;
    /// for target in 0..job.size() {
    ///     endpoint.put(&[10 + rank as u32], window.at(target, rank))?;
    /// }
    /// endpoint.fence(&window)?;
    /// assert_eq!(window.local().to_vec(), [10, 11]);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn fence<T: Element>(&mut self, window: &Window<T>) -> Result<()> {
        let mut guard = self.worker.lock();
        let passed = guard.collective(None, Signature::of(Collective::Fence), |call| {
            call.guard.flush_all(window)?;
            call.barrier()
        });
        guard.take_window_failure(window).and(passed)
    }
}

impl WorkerGuard<'_> {
    #[inline(always)]
    pub(super) fn flush(&mut self, window: u32, rank: usize) -> Result<()> {
        self.operations.release_newest();
        self.wait(Awaited::Flush(window, Some(rank)), |engine| {
            engine.operations.is_flushed(window, rank)
        })?;
        // An operation on a window fails only when its target rank does, so this error reports
        // those failures too.
        self.check(rank).inspect_err(|_| {
            let failure = &mut self.operations.pending_ops(window).failure;
            failure.take_if(|error| error.rank() == Some(rank));
        })
    }

    /// Only waits. The operations' failure stays with the window.
    #[inline]
    pub(super) fn flush_all<T: Element>(&mut self, window: &Window<T>) -> Result<()> {
        let id = window.state.id;
        self.check_job(window.local.job_id, "window")?;
        self.operations.release_newest();
        self.wait(Awaited::Flush(id, None), |engine| engine.operations.pending_ops(id).pending == 0)
    }

    /// Reports the first failure among the operations on the window.
    #[inline]
    fn take_window_failure<T: Element>(&mut self, window: &Window<T>) -> Result<()> {
        if window.local.job_id != self.job.id {
            return Ok(());
        }
        self.operations.pending_ops(window.state.id).failure.take().map_or(Ok(()), Err)
    }
}
