//! Making and freeing windows. Both are collective calls of endpoint 0.

use super::collectives::Exchange;
use crate::collective_call::{Collective, Signature};
use crate::engine::{Awaited, FIRST_WINDOW, TargetWindow};
use crate::job_info::JobInfo;
use crate::memory::atomic_flags::TargetFlags;
use crate::memory::{SideRef, TargetMemory};
use crate::window::WindowState;
use crate::worker::{Worker, WorkerGuard};
use crate::{Array, Element, Endpoint, Error, ErrorKind, Op, Result, Window};
use ferroce::{RemoteKey, RemoteSlice};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};
use zerocopy::IntoBytes;

/// How often `free_window` looks whether the rank's other endpoints are done with the window.
const POLL_INTERVAL: Duration = Duration::from_micros(200);

impl Endpoint {
    /// Makes a window in which this rank has `len` zeroed elements. Endpoint 0 of every rank must
    /// make this call or [`window_over`](Self::window_over), with the same type. The lengths may
    /// differ, and may be zero.
    pub fn window<T: Element>(&mut self, len: usize) -> Result<Window<T>> {
        self.create_window(|job| Array::allocate_window(job, len))
    }

    /// As [`window`](Self::window), but this rank's elements are those of `memory`, with no copy.
    /// [`reclaim_window`](Self::reclaim_window) gives `memory` back. If the call fails, `memory` is dropped.
    ///
    /// Ranks on this host cannot map such elements, so small operations there are slower than on
    /// elements that `window` has allocated.
    ///
    /// ```
    /// use ferroce_fabric::{Job, Op, Result};
    ///
    /// Job::builder().run(2, |job| -> Result<()> {
    ///     let mut endpoint = job.endpoint(0)?;
    ///     let window = endpoint.window_over(vec![1.0, 2.0])?;
    ///     endpoint.accumulate(&[0.5], window.at(1 - job.rank(), 1), Op::Sum)?;
    ///     let values: Vec<f64> = endpoint.reclaim_window(window)?;
    ///     assert_eq!(values, [1.0, 2.5]);
    ///     Ok(())
    /// }).unwrap();
    /// ```
    pub fn window_over<T: Element>(
        &mut self,
        memory: impl AsMut<[T]> + Send + 'static,
    ) -> Result<Window<T>> {
        self.create_window(|job| Ok((Array::register_window(job, memory)?, None)))
    }

    /// Completes all ranks' operations on the window, and frees the window. Endpoint 0 of every rank
    /// must make this call or [`reclaim_window`](Self::reclaim_window). A clone of
    /// [`Window::local`] keeps this rank's elements.
    ///
    /// # Errors
    /// Fails on all ranks if some rank still has a clone of the window, or holds one of its locks.
    /// A window that could not be freed counts as dropped.
    pub fn free_window<T: Element>(&mut self, window: Window<T>) -> Result<()> {
        self.close_window(window).map(drop)
    }

    /// As [`free_window`](Self::free_window), and returns the memory that this rank has given to
    /// [`window_over`](Self::window_over).
    ///
    /// [`window_over`](Self::window_over) has an example.
    ///
    /// # Errors
    /// Also fails if the memory is not an `M`, or if a clone of [`Window::local`] or an unfinished
    /// operation still uses the memory. The memory is then dropped with its last user.
    pub fn reclaim_window<T: Element, M: 'static>(&mut self, window: Window<T>) -> Result<M> {
        self.close_window(window)?.into_owner().map_err(|error| error.during("reclaim the memory"))
    }

    fn check_first(&self, signature: Signature) -> Result<()> {
        let index = self.index();
        let cause = format_args!(
            "this is endpoint {index}; endpoint 0 makes windows for all, and frees them"
        );
        if index == 0 { Ok(()) } else { Err(Error::invalid(cause).during(signature.operation())) }
    }

    fn create_window<T: Element>(
        &mut self,
        allocate: impl FnOnce(&JobInfo) -> Result<(Array<T>, Option<TargetFlags>)>,
    ) -> Result<Window<T>> {
        let (signature, token) =
            (Signature::of(Collective::CreateWindow).elements::<T>(), Arc::new(()));
        self.check_first(signature)?;
        let job = &self.worker.job;
        let (id, local, regions) = self.worker.lock().collective(None, signature, |call| {
            let users = call.free_unused_windows()?;
            let is_free = |id: &usize| users.get(*id).is_none_or(Option::is_none);
            let id = (FIRST_WINDOW as usize..).find(is_free).expect("the range has no end");
            // The target's entry must exist before any peer can return from this call and use the
            // window.
            let windows = &mut call.guard.target.windows;
            windows.resize_with(windows.len().max(id + 1), || None);
            let local = allocate(job).map(|(local, flags)| {
                let part = TargetMemory::new::<T>(local.memory.clone(), flags);
                windows[id] = Some(TargetWindow::new(part, Arc::downgrade(&token)));
                local
            });
            let own = local.as_ref().ok().map(|local| local.memory.remote());
            Ok((id as u32, local, call.exchange_regions(own)?))
        })?;
        let fail = |error: Error| {
            self.worker.note_collective_error(&error);
            error.during(signature.operation())
        };
        let local = local.map_err(fail)?;
        let region = |(rank, region): (usize, Option<RemoteSlice>)| {
            let cause = format_args!("rank {rank} has no memory for its part");
            region.ok_or_else(|| {
                fail(Error::new(ErrorKind::Device, cause).with_rank(rank).following())
            })
        };
        let regions = regions.into_iter().enumerate().map(region).collect::<Result<_>>()?;
        let mappable = if job.maps_windows() { job.size() } else { 0 };
        let mapped = (0..mappable).map(|_| OnceLock::new()).collect();
        let (lock_token, workers) = (Arc::new(()), self.workers.clone());
        let state = WindowState { id, regions, mapped, token, lock_token, workers };
        Ok(Window { state: Arc::new(state), local })
    }

    /// Frees the window on all ranks, and returns this rank's elements.
    fn close_window<T: Element>(&mut self, window: Window<T>) -> Result<Array<T>> {
        let id = window.state.id;
        let signature = Signature::of(Collective::FreeWindow).arguments(id as usize, 0);
        self.check_first(signature)?;
        let (local, user) = self.worker.lock().collective(None, signature, |call| {
            call.guard.flush_all(&window)?;
            let Window { state, local } = window;
            let token = Arc::downgrade(&state.token);
            if Arc::into_inner(state).is_some_and(|state| Arc::strong_count(&state.lock_token) == 1)
            {
                call.guard.await_other_endpoints(&self.workers, &token)?;
            }
            Ok((local, call.free_unused_windows()?.get(id as usize).copied().flatten()))
        })?;
        let Some(rank) = user else { return Ok(local) };
        let cause = format_args!(
            "rank {rank} still has a clone of the window, or holds one of its locks; drop or release that first"
        );
        Err(Error::invalid(cause).with_rank(rank).during(signature.operation()))
    }
}

impl WorkerGuard<'_> {
    /// Waits until no engine of this rank holds the token of a window that has been dropped.
    fn await_other_endpoints(&mut self, workers: &[Arc<Worker>], token: &Weak<()>) -> Result<()> {
        loop {
            self.step();
            // With manual progress, no other thread need be driving those endpoints.
            workers[1..].iter().for_each(|worker| worker.step_if_free());
            if token.strong_count() == 0 {
                return Ok(());
            }
            let now = Instant::now();
            if self.deadline(now).is_some_and(|deadline| deadline <= now) {
                return Err(self.timed_out(Awaited::OtherEndpoints));
            }
            self.wait_for(POLL_INTERVAL, Awaited::OtherEndpoints, |_| token.strong_count() == 0);
        }
    }
}

impl Exchange<'_, '_> {
    /// Frees the windows that no rank can access any more. Returns, for each window number, a rank
    /// that can still access that window.
    fn free_unused_windows(&mut self) -> Result<Vec<Option<usize>>> {
        self.guard.step();
        // The ranks' tables differ in length if a call has failed on only some ranks.
        let mut len = [self.guard.target.windows.len() as u32];
        self.allreduce(&mut len, Op::Max)?;
        let (own, mut users) = (self.guard.job.rank as u32, vec![u32::MAX; len[0] as usize]);
        for (user, window) in users.iter_mut().zip(&self.guard.target.windows) {
            if window.as_ref().is_some_and(|window| window.token.strong_count() > 0) {
                *user = own;
            }
        }
        self.allreduce(&mut users, Op::Min)?;
        let windows = self.guard.target.windows.iter_mut().zip(&users);
        windows.filter(|(_, user)| **user == u32::MAX).for_each(|(window, _)| *window = None);
        Ok(users.into_iter().map(|user| (user != u32::MAX).then_some(user as usize)).collect())
    }

    /// Gathers the address and key of every rank's memory. A rank whose allocation failed still
    /// takes part, so that the other ranks can name that rank.
    fn exchange_regions(&mut self, own: Option<RemoteSlice>) -> Result<Vec<Option<RemoteSlice>>> {
        let own = own.map_or([0; 4], |own| [1, own.addr(), own.len() as u64, own.rkey().0.into()]);
        let mut regions = vec![[0; 4]; self.guard.job.size()];
        self.allgather(&SideRef::of(&own), regions.as_mut_bytes())?;
        let region = |[has_memory, addr, length, rkey]: [u64; 4]| {
            (has_memory == 1)
                .then(|| RemoteSlice::new(addr, length as usize, RemoteKey(rkey as u32)))
        };
        Ok(regions.into_iter().map(region).collect())
    }
}
