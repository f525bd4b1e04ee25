//! Requests that the device refused when no caller could be told, as their batch was being dropped.
//! They wait here until the completion queue hands them out as failures.

use super::Slot;
use ferroce_driver::{QpNumber, Status};
use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

pub(crate) struct Refusal {
    /// The name of the ring that the slot was in.
    pub(crate) ring: u32,
    pub(crate) qp: QpNumber,
    pub(crate) status: Status,
    pub(crate) slot: Slot,
}

#[derive(Default)]
pub(crate) struct Refusals {
    queue: Mutex<VecDeque<Refusal>>,
    /// Whether `queue` has any, so that a poll needs no lock.
    any: AtomicBool,
}

impl Refusals {
    /// The `wr_id` that stands for all of them in a batch of completions. No ledger has its name.
    pub(crate) const WR_ID: u64 = super::roster::LAST_INDEX as u64;

    #[inline(always)]
    pub(crate) fn any(&self) -> bool {
        // Pairs with the store in `change`.
        self.any.load(Acquire)
    }

    pub(crate) fn extend(&self, refusals: impl Iterator<Item = Refusal>) {
        self.change(|queue| queue.extend(refusals));
    }

    pub(crate) fn pop(&self) -> Option<Refusal> {
        self.change(VecDeque::pop_front)
    }

    /// Takes back the slots that came from `ring`.
    pub(crate) fn take_back(&self, ring: u32) -> impl Iterator<Item = Slot> + use<> {
        let own: VecDeque<_> = self.change(|queue| {
            let (own, others) = queue.drain(..).partition(|refusal| refusal.ring == ring);
            *queue = others;
            own
        });
        own.into_iter().map(|refusal| refusal.slot)
    }

    fn change<T>(&self, change: impl FnOnce(&mut VecDeque<Refusal>) -> T) -> T {
        let mut queue = self.queue.lock().unwrap();
        let result = change(&mut queue);
        // Pairs with the load in `any`.
        self.any.store(!queue.is_empty(), Release);
        result
    }
}
