//! A pool of buffers that come back by themselves.

use super::Buffer;
use super::registration::Segment;
use crate::ProtectionDomain;
use crate::watched::Watched;
use ferroce_driver::{Access, Error, ErrorKind, Result};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

/// Buffers of one size, cut from one registration. Clones share the pool.
///
/// A buffer returns to the pool when it is dropped, wherever that happens: in the program, or with a
/// [`Completion`](crate::Completion), a [`Refused`](crate::Refused) post or a queue pair. A buffer
/// that was split or frozen returns with its last part. A buffer is lent at its full length, with the
/// bytes that its last user left in it.
///
/// ```
/// # fn main() -> ferroce::Result<()> {
/// # let pd = ferroce::Device::builder().device("soft0").open()?.protection_domain()?;
/// let pool = pd.buffer_pool(2, 4096)?;
/// let (first, second) = (pool.try_take(), pool.try_take());
/// assert!(first.is_some() && second.is_some() && pool.try_take().is_none());
/// drop(first);
/// assert_eq!(pool.available(), 1);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct BufferPool(Arc<Pool>);

struct Pool {
    memory: Segment,
    count: usize,
    size: usize,
    /// The indexes of the buffers that are not lent. The last is the likeliest to be in the cache.
    free: Watched<Vec<usize>>,
}

/// Returns one buffer to its pool on drop.
pub(super) struct Loan {
    pool: Arc<Pool>,
    index: usize,
    is_retired: AtomicBool,
}

impl Loan {
    pub(super) fn memory(&self) -> &Segment {
        &self.pool.memory
    }

    pub(super) fn retire(&self) {
        // The release of the last reference to the loan orders this store before the drop.
        self.is_retired.store(true, Relaxed);
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !*self.is_retired.get_mut() {
            self.pool.free.update(|free| free.push(self.index));
        }
    }
}

impl BufferPool {
    pub(crate) fn new(pd: &ProtectionDomain, count: usize, size: usize) -> Result<Self> {
        let length = count.checked_mul(size).ok_or_else(|| {
            let cause = format_args!("{count} buffers of {size} bytes exceed the address space");
            Error::new(ErrorKind::LimitExceeded, "create a pool", cause)
        })?;
        let memory = Segment::allocate(pd, length, Access::empty(), None)?;
        let free = Watched::new((0..count).rev().collect());
        Ok(Self(Arc::new(Pool { memory, count, size, free })))
    }

    /// How many buffers are in the pool now.
    pub fn available(&self) -> usize {
        self.0.free.look(|free| free.len())
    }

    /// Takes a buffer, if the pool has one.
    pub fn try_take(&self) -> Option<Buffer> {
        self.0.free.look(Vec::pop).map(|index| self.lend(index))
    }

    /// Takes a buffer, waiting up to `timeout` for one to return.
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut) if no buffer returns.
    pub fn take(&self, timeout: Duration) -> Result<Buffer> {
        self.0.free.wait(timeout, Vec::pop).map(|index| self.lend(index)).ok_or_else(|| {
            let cause = format_args!("all {} stayed in use for {timeout:?}", self.0.count);
            Error::new(ErrorKind::TimedOut, "take a buffer from the pool", cause)
                .with_remedy("poll the completions that hold the buffers, or make a larger pool")
        })
    }

    /// Takes a buffer, waiting for one to return. The future is cancel safe, and runs on any executor.
    pub async fn take_async(&self) -> Buffer {
        std::future::poll_fn(|context| self.poll_take(context)).await
    }

    pub(crate) fn poll_take(&self, context: &Context<'_>) -> Poll<Buffer> {
        self.0.free.poll(context, Vec::pop).map(|index| self.lend(index))
    }

    fn lend(&self, index: usize) -> Buffer {
        let Pool { memory, size, .. } = &*self.0;
        let loan = Loan { pool: self.0.clone(), index, is_retired: false.into() };
        Buffer::of(memory.lend(index * size..(index + 1) * size, loan))
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Pool { count, size, .. } = *self.0;
        write!(f, "BufferPool({} of {count} buffers of {size} bytes)", self.available())
    }
}
