//! The completions that wait to be polled.

use crate::fault::Fault;
use crate::shared::layout::{Control, CqRecord};
use ferroce_driver::{CompletionFlags, Operation, QpNumber, WorkCompletion};
use std::collections::{TryReserveError, VecDeque};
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
}

#[derive(Default)]
pub(crate) struct Entries {
    queue: VecDeque<Entry>,
    capacity: usize,
    pub(super) overrun: bool,
    /// The least arming that the entries added under this hold of the lock would satisfy.
    pub(super) news: Option<u32>,
}

impl Entries {
    pub(super) fn resize(&mut self, capacity: usize) -> Result<(), TryReserveError> {
        self.queue.try_reserve_exact(capacity - self.queue.len())?;
        self.capacity = capacity;
        Ok(())
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.queue.len()
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline]
    pub(crate) fn push(&mut self, entry: Entry) {
        if self.queue.len() < self.capacity {
            self.queue.push_back(entry);
        } else {
            self.overrun = true;
        }
        if entry.outcome.solicited || entry.fault != Fault::NONE || self.overrun {
            self.news = Some(CqRecord::ARMED_SOLICITED);
        } else {
            self.news.get_or_insert(CqRecord::ARMED_ANY);
        }
    }

    /// Drops the completions of a queue pair's own queues. Those of a shared receive queue stay:
    /// nothing else would give their buffers back.
    pub(crate) fn purge(&mut self, qp: QpNumber) {
        self.queue.retain(|entry| entry.qp != qp || entry.origin == Origin::SharedReceive);
    }

    #[inline]
    pub(super) fn take(&mut self, control: &Control, into: &mut [WorkCompletion]) -> usize {
        let count = into.len().min(self.queue.len());
        for completion in &mut into[..count] {
            let Some(entry) = self.queue.pop_front() else { break };
            completion.wr_id = entry.wr_id;
            completion.status = entry.fault.status();
            completion.vendor_err = entry.fault.cause as u32;
            completion.operation = Operation(entry.outcome.operation.into());
            completion.byte_len = entry.outcome.length;
            completion.extra = entry.outcome.extra;
            completion.qp_num = entry.qp;
            completion.src_qp = entry.outcome.source;
            completion.flags = CompletionFlags::from_bits_retain(entry.outcome.flags.into());
            completion.sl = entry.outcome.service_level;
            (completion.pkey_index, completion.slid, completion.dlid_path_bits) = (0, 0, 0);
            // Release pairs with the poster's acquire: the slots are no longer read.
            match entry.origin {
                Origin::Send => control.qp(entry.qp).sends.retired.store(entry.retires, Release),
                Origin::Receive => {
                    control.qp(entry.qp).receives.retired.store(entry.retires, Release);
                }
                Origin::SharedReceive => {}
            }
        }
        if self.queue.is_empty() {
            // Starts again at the front, where the cache is warm.
            self.queue.clear();
        }
        count
    }
}
