//! An `Arc` for the hot path.
//!
//! Dropping an `Arc` takes its address, which forces whatever holds it onto the stack, even where
//! only a panic would drop it. This one is dropped by value, so its holder can stay in registers.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

/// What `Arc::into_raw` gave.
pub(crate) struct Share<T>(NonNull<T>);

// SAFETY: as for `Arc`.
unsafe impl<T: Send + Sync> Send for Share<T> {}
// SAFETY: as for `Arc`.
unsafe impl<T: Send + Sync> Sync for Share<T> {}

impl<T> Share<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(NonNull::new(Arc::into_raw(Arc::new(value)).cast_mut()).expect("an Arc is not null"))
    }

    #[inline(always)]
    pub(crate) fn into_raw(self) -> NonNull<T> {
        ManuallyDrop::new(self).0
    }

    /// # Safety
    /// `pointer` must come from `into_raw`, and be used only once.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(pointer: NonNull<T>) -> Self {
        Self(pointer)
    }

    /// The value, if this is its only share.
    pub(crate) fn get_mut(&mut self) -> Option<&mut T> {
        // SAFETY: the pointer is an `Arc`'s, and `get_mut` has proved that there is no other.
        unsafe {
            Arc::get_mut(&mut ManuallyDrop::new(Arc::from_raw(self.0.as_ptr())))?;
            Some(self.0.as_mut())
        }
    }
}

impl<T> Deref for Share<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this share keeps the value alive.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Clone for Share<T> {
    #[inline]
    fn clone(&self) -> Self {
        // SAFETY: the pointer is a live `Arc`'s.
        unsafe { Arc::increment_strong_count(self.0.as_ptr()) };
        Self(self.0)
    }
}

impl<T> Drop for Share<T> {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        unsafe fn release<T>(pointer: NonNull<T>) {
            // SAFETY: passed on from the caller.
            unsafe { Arc::decrement_strong_count(pointer.as_ptr()) }
        }
        // SAFETY: this share is not used again.
        unsafe { release(self.0) }
    }
}

impl<T: fmt::Debug> fmt::Debug for Share<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}
