//! The locks of the process's state.

pub(crate) use ferroce_soft_nic::PerProcess;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic has failed its own call, and need not fail all later ones.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
