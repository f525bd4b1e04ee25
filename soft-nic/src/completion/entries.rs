//! The completions that wait to be polled.

use crate::fault::Fault;
use crate::shared::layout::{Control, CqRecord};
use ferroce_driver::{CompletionFlags, Operation, QpNumber, WorkCompletion};
use std::collections::TryReserveError;
use std::sync::atomic::Ordering::Release;

/// The queue that a request was posted to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Send,
    Receive,
    SharedReceive,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) wr_id: u64,
    pub(crate) qp: QpNumber,
    /// Polling this entry frees the slots of its queue's first so many requests, and not sooner.
    pub(crate) retires: u32,
    pub(crate) origin: Origin,
    pub(crate) fault: Fault,
    pub(crate) outcome: Outcome,
}

/// What a successful request did.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) length: u32,
    pub(crate) extra: u32,
    pub(crate) source: QpNumber,
    pub(crate) operation: u8,
    pub(crate) flags: u8,
    pub(crate) service_level: u8,
    pub(crate) solicited: bool,
}

impl Outcome {
    #[inline]
    pub(crate) fn new(operation: Operation, length: u32) -> Self {
        Self { length, operation: operation.0 as u8, ..Self::default() }
    }

    #[inline(always)]
    pub(crate) fn report(&self, into: &mut WorkCompletion, wr_id: u64, qp: QpNumber, fault: Fault) {
        into.wr_id = wr_id;
        into.status = fault.status();
        into.vendor_err = fault.cause as u32;
        into.operation = Operation(self.operation.into());
        into.byte_len = self.length;
        into.extra = self.extra;
        into.qp_num = qp;
        into.src_qp = self.source;
        into.flags = CompletionFlags::from_bits_retain(self.flags.into());
        into.sl = self.service_level;
        (into.pkey_index, into.slid, into.dlid_path_bits) = (0, 0, 0);
    }
}

#[derive(Default)]
pub(crate) struct Entries {
    /// Those from `head` on. It starts again at the front, where the cache is warm, whenever it
    /// is empty; and it has room for twice the capacity, so that it rarely has to be moved there.
    queue: Vec<Entry>,
    head: usize,
    /// The length at which the next entry needs a closer look.
    brim: usize,
    capacity: usize,
    pub(super) overrun: bool,
    /// The armings that new entries would satisfy, as bits.
    news: u32,
}

impl Entries {
    pub(super) fn resize(&mut self, capacity: usize) -> Result<(), TryReserveError> {
        self.queue.try_reserve_exact((2 * capacity).saturating_sub(self.queue.len()))?;
        (self.capacity, self.brim) = (capacity, 0);
        Ok(())
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.queue.len() - self.head
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, entry: Entry) {
        if self.queue.len() < self.brim || self.make_room() {
            // SAFETY: `brim` is within the vector's capacity.
            unsafe { std::hint::assert_unchecked(self.queue.len() < self.queue.capacity()) };
            self.queue.push(entry);
        }
        let urgent = entry.outcome.solicited || entry.fault != Fault::NONE;
        self.news |= if urgent { CqRecord::ARMED_SOLICITED } else { CqRecord::ARMED_ANY };
    }

    #[cold]
    fn make_room(&mut self) -> bool {
        if self.head >= self.capacity {
            self.queue.drain(..std::mem::take(&mut self.head));
        }
        self.brim = self.head + self.capacity;
        if self.len() >= self.capacity {
            self.overrun = true;
            self.news |= CqRecord::ARMED_SOLICITED;
        }
        self.len() < self.capacity
    }

    /// The least arming that the entries added since the last call would satisfy.
    #[inline(always)]
    pub(super) fn take_news(&mut self) -> Option<u32> {
        match std::mem::take(&mut self.news) {
            0 => None,
            news => Some(news & news.wrapping_neg()),
        }
    }

    /// Drops the completions of a queue pair's own queues. Those of a shared receive queue stay:
    /// nothing else would give their buffers back.
    pub(crate) fn purge(&mut self, qp: QpNumber) {
        self.queue.drain(..std::mem::take(&mut self.head));
        self.brim = 0;
        self.queue.retain(|entry| entry.qp != qp || entry.origin == Origin::SharedReceive);
    }

    #[inline(always)]
    pub(super) fn take(&mut self, control: &Control, into: &mut [WorkCompletion]) -> usize {
        let count = into.len().min(self.len());
        if count == 0 {
            return 0;
        }
        for (completion, entry) in into.iter_mut().zip(&self.queue[self.head..]) {
            entry.outcome.report(completion, entry.wr_id, entry.qp, entry.fault);
            // Release pairs with the poster's acquire: the slots are no longer read.
            match entry.origin {
                Origin::Send => control.qp(entry.qp).sends.retired.store(entry.retires, Release),
                Origin::Receive => {
                    control.qp(entry.qp).receives.retired.store(entry.retires, Release);
                }
                Origin::SharedReceive => {}
            }
        }
        self.head += count;
        if self.head == self.queue.len() {
            self.queue.clear();
            (self.head, self.brim) = (0, self.capacity);
        }
        count
    }
}
