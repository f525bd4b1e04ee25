//! Which queues may be using a key, so that revoking a key need not visit every queue.
//!
//! A queue is listed before it checks a key, under the lock that it holds until its copy is done.
//! Revoking withdraws the key, and then takes the lock of each listed queue and takes the queue off
//! the list. So a revocation costs as much as the traffic since the last one, and idle queues nothing.

use crate::shared::index_set::IndexSet;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
pub(crate) struct KeyUsers {
    pub(crate) send_queues: IndexSet,
    /// The completion queues whose responders have checked a key.
    pub(crate) responders: IndexSet,
    /// Peers add to two more sets, in shared memory and with no lock. A thread that takes an index out
    /// of one holds the matching lock until it has acted on the index.
    pub(crate) settling: Mutex<()>,
    pub(crate) finding_visitors: Mutex<()>,
}

/// Whether a queue is in its set. Both methods need the queue's lock.
#[derive(Default)]
pub(crate) struct Listed(AtomicBool);

impl Listed {
    #[inline(always)]
    pub(crate) fn insert(&self, set: &IndexSet, index: usize) {
        if !self.0.load(Relaxed) {
            std::hint::cold_path();
            self.0.store(true, Relaxed);
            set.insert(index);
        }
    }

    /// A destroyed queue is not listed, so it leaves the next owner of its index alone.
    pub(crate) fn remove(&self, set: &IndexSet, index: usize) {
        if self.0.swap(false, Relaxed) {
            set.remove(index);
        }
    }
}
