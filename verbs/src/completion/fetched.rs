//! The completions that have been taken from the device, and not yet handed out.

use ferroce_driver::{Result, WorkCompletion};
use std::ptr::NonNull;
use std::slice;

/// The completions that one poll asks the device for.
const BATCH: usize = 32;
/// The first place is kept for the completion of an unsignaled request.
type Places = [WorkCompletion; 1 + BATCH];

/// `start - 1 <= front <= end <= start + BATCH`. Pointers take fewer instructions than indices.
pub(super) struct Fetched {
    /// The second place.
    start: NonNull<WorkCompletion>,
    left: Run,
}

/// The completions that are left, as they were when this copy was made. A copy stays in registers
/// across the atomics of a claim.
#[derive(Clone, Copy)]
pub(super) struct Run {
    front: NonNull<WorkCompletion>,
    end: NonNull<WorkCompletion>,
}

// SAFETY: it owns what its pointers point to.
unsafe impl Send for Fetched {}
// SAFETY: as above.
unsafe impl Sync for Fetched {}
// SAFETY: following its pointers takes an unsafe call.
unsafe impl Send for Run {}
// SAFETY: as above.
unsafe impl Sync for Run {}

impl Run {
    #[inline(always)]
    pub(super) fn is_empty(self) -> bool {
        self.front == self.end
    }

    /// # Safety
    /// It must be current, and not empty.
    #[inline(always)]
    pub(super) unsafe fn first_id(self) -> u64 {
        // SAFETY: passed on from the caller.
        unsafe { self.front.as_ref().wr_id }
    }

    /// # Safety
    /// As for `first_id`.
    #[inline(always)]
    pub(super) unsafe fn last_id(self) -> u64 {
        // SAFETY: passed on from the caller.
        unsafe { self.end.sub(1).as_ref().wr_id }
    }
}

impl Fetched {
    pub(super) fn new() -> Self {
        let places: Box<Places> = Box::new([WorkCompletion::default(); _]);
        // SAFETY: there are more places than one.
        let start = unsafe { NonNull::from(Box::leak(places)).cast().add(1) };
        Self { start, left: Run { front: start, end: start } }
    }

    #[inline(always)]
    pub(super) fn left(&self) -> Run {
        self.left
    }

    /// Replaces what is left with what `get` gives. `get` returns how many places it has filled.
    #[inline(always)]
    pub(super) fn refill(
        &mut self,
        get: impl FnOnce(&mut [WorkCompletion]) -> Result<usize>,
    ) -> Result<Run> {
        let front = self.start;
        // SAFETY: those places are ours, and a device returns no more than it was asked for.
        unsafe {
            let count = get(slice::from_raw_parts_mut(front.as_ptr(), BATCH))?;
            debug_assert!(count <= BATCH);
            self.left = Run { front, end: front.add(count) };
        }
        Ok(self.left)
    }

    pub(super) fn all(&mut self) -> &mut [WorkCompletion] {
        let Run { front, end } = self.left;
        // SAFETY: the range is within the places.
        unsafe { slice::from_raw_parts_mut(front.as_ptr(), end.offset_from_unsigned(front)) }
    }

    /// Takes the first one, and keeps `left` current.
    ///
    /// # Safety
    /// `left` must be current, and not empty.
    #[inline(always)]
    pub(super) unsafe fn pop(&mut self, left: &mut Run) -> WorkCompletion {
        let first = left.front;
        // SAFETY: passed on from the caller.
        unsafe {
            left.front = first.add(1);
            self.left.front = left.front;
            first.read()
        }
    }

    /// Puts one in front. It must be taken before another is put there.
    pub(super) fn push_front(&mut self, work: WorkCompletion) {
        assert!(self.left.front >= self.start);
        // SAFETY: the line above.
        unsafe {
            self.left.front = self.left.front.sub(1);
            self.left.front.write(work);
        }
    }
}

impl Drop for Fetched {
    fn drop(&mut self) {
        // SAFETY: `new` leaked this box.
        drop(unsafe { Box::from_raw(self.start.sub(1).cast::<Places>().as_ptr()) });
    }
}
