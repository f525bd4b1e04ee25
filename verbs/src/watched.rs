//! A value whose changes threads and tasks can wait for.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

#[derive(Default)]
pub(crate) struct Watched<T>(Mutex<(T, Vec<Waker>)>);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

thread_local!(static THIS_THREAD: Waker = Arc::new(Unpark(thread::current())).into());

impl<T> Watched<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Mutex::new((value, Vec::new())))
    }

    /// Runs `work` on the value, and wakes nobody.
    pub(crate) fn look<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        work(&mut self.0.lock().unwrap().0)
    }

    /// Runs `work` on the value, and wakes all who wait.
    pub(crate) fn update<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let mut guard = self.0.lock().unwrap();
        let (result, wakers) = (work(&mut guard.0), std::mem::take(&mut guard.1));
        drop(guard);
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    /// What `find` finds in the value. If `find` finds nothing, the next update wakes the task.
    pub(crate) fn poll<R>(
        &self,
        context: &Context<'_>,
        find: impl FnOnce(&mut T) -> Option<R>,
    ) -> Poll<R> {
        let (value, wakers) = &mut *self.0.lock().unwrap();
        let found = find(value);
        if found.is_none() && !wakers.iter().any(|known| known.will_wake(context.waker())) {
            wakers.push(context.waker().clone());
        }
        found.map_or(Poll::Pending, Poll::Ready)
    }

    /// Blocks until `find` finds something in the value, for up to `timeout`.
    pub(crate) fn wait<R>(
        &self,
        timeout: Duration,
        mut find: impl FnMut(&mut T) -> Option<R>,
    ) -> Option<R> {
        let (start, waker) = (Instant::now(), THIS_THREAD.with(Waker::clone));
        loop {
            if let Poll::Ready(found) = self.poll(&Context::from_waker(&waker), &mut find) {
                return Some(found);
            }
            thread::park_timeout(timeout.checked_sub(start.elapsed())?);
        }
    }

    /// As `wait`, for a task, and with no timeout.
    pub(crate) async fn wait_async<R>(&self, mut find: impl FnMut(&mut T) -> Option<R>) -> R {
        std::future::poll_fn(|context| self.poll(context, &mut find)).await
    }
}
