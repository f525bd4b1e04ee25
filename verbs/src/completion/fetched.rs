//! The completions that have been taken from the device, and not yet handed out.

use ferroce_driver::{Result, WorkCompletion};
use std::ptr::NonNull;
use std::slice;

/// The completions that one poll asks the device for.
const BATCH: usize = 32;
/// The first place is kept for the completion of an unsignaled request.
type Places = [WorkCompletion; 1 + BATCH];

/// `places <= front <= end <= places + 1 + BATCH`. Pointers take fewer instructions than indices.
pub(super) struct Fetched {
    places: NonNull<WorkCompletion>,
    front: NonNull<WorkCompletion>,
    end: NonNull<WorkCompletion>,
}

// SAFETY: it owns what its pointers point to.
unsafe impl Send for Fetched {}
// SAFETY: as above.
unsafe impl Sync for Fetched {}

impl Fetched {
    pub(super) fn new() -> Self {
        let places: Box<Places> = Box::new([WorkCompletion::default(); _]);
        let places = NonNull::from(Box::leak(places)).cast();
        Self { places, front: places, end: places }
    }

    /// Has `get` fill it if it is empty. `get` returns how many places it has filled.
    #[inline(always)]
    pub(super) fn refill(
        &mut self,
        get: impl FnOnce(&mut [WorkCompletion]) -> Result<usize>,
    ) -> Result<()> {
        if self.front == self.end {
            // SAFETY: those places are ours, and a device returns no more than it was asked for.
            unsafe {
                let front = self.places.add(1);
                let count = get(slice::from_raw_parts_mut(front.as_ptr(), BATCH))?;
                debug_assert!(count <= BATCH);
                (self.front, self.end) = (front, front.add(count));
            }
        }
        Ok(())
    }

    /// The first one, and the `wr_id` of the last.
    #[inline(always)]
    pub(super) fn ends(&self) -> Option<(&WorkCompletion, u64)> {
        // SAFETY: there is at least one.
        (self.front != self.end)
            .then(|| unsafe { (self.front.as_ref(), self.end.sub(1).as_ref().wr_id) })
    }

    pub(super) fn all(&mut self) -> &mut [WorkCompletion] {
        // SAFETY: the range is within the places.
        unsafe {
            slice::from_raw_parts_mut(
                self.front.as_ptr(),
                self.end.offset_from_unsigned(self.front),
            )
        }
    }

    /// # Safety
    /// It must not be empty.
    #[inline(always)]
    pub(super) unsafe fn pop(&mut self) -> WorkCompletion {
        let front = self.front;
        // SAFETY: passed on from the caller.
        unsafe {
            self.front = front.add(1);
            front.read()
        }
    }

    /// Puts one in front. It must be taken before another is put there.
    pub(super) fn push_front(&mut self, work: WorkCompletion) {
        assert_ne!(self.front, self.places);
        // SAFETY: the line above.
        unsafe {
            self.front = self.front.sub(1);
            self.front.write(work);
        }
    }
}

impl Drop for Fetched {
    fn drop(&mut self) {
        // SAFETY: `new` leaked this box.
        drop(unsafe { Box::from_raw(self.places.cast::<Places>().as_ptr()) });
    }
}
