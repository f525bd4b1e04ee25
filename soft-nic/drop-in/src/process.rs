//! State that a forked child must not share: its locks may be held by threads that the child lacks,
//! and its descriptors are the parent's.

use ferroce_soft_nic::Generation;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Each process gets a default value at its first use, and never frees it.
pub(crate) struct PerProcess<T>(AtomicPtr<(Generation, T)>);

impl<T: Default + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub(crate) fn get(&self) -> &T {
        loop {
            // Acquire pairs with the exchange below.
            let current = self.0.load(Acquire);
            // SAFETY: a value that has been published is never freed.
            match unsafe { current.as_ref() } {
                Some((generation, value)) if !generation.is_inherited() => return value,
                _ => {}
            }
            let fresh = Box::into_raw(Box::new((Generation::current(), T::default())));
            if self.0.compare_exchange(current, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

/// A panic has failed its own call, and need not fail all later ones.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
