//! Shared receive queues. They are private to their process: a message for one is relayed, and
//! takes its receive on arrival. So no peer can die holding a claim on one.

use super::receives::{POST, publish};
use crate::completion::EventQueue;
use crate::local::datagram;
use crate::nic::Nic;
use crate::shared::receive_ring::{Posted, ReceiveRing, Shape};
use crate::spin_lock::SpinLock;
use ferroce_driver::contract::PostError;
use ferroce_driver::{Event, QueueId, ReceiveRequest, Result, check_limit};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) struct Srq {
    pub(crate) id: QueueId,
    pub(crate) shape: Shape,
    pub(super) pd: u32,
    /// How many of its queue pairs are UD.
    pub(super) datagram_qps: AtomicU32,
    nic: Arc<Nic>,
    events: Arc<EventQueue<Event>>,
    ring: ReceiveRing,
    /// This lock is a leaf.
    counts: SpinLock<Counts>,
}

#[derive(Default)]
struct Counts {
    taken: u32,
    waiting: u32,
    limit: u32,
}

impl Srq {
    pub(crate) fn new(
        nic: &Arc<Nic>,
        pd: u32,
        shape: Shape,
        events: Arc<EventQueue<Event>>,
    ) -> Result<Self> {
        const OPERATION: &str = "create a shared receive queue";
        check_limit(OPERATION, "depth", shape.depth, nic.info.limits.srq_depth)?;
        check_limit(OPERATION, "sges", shape.sges, nic.info.limits.srq_sges)?;
        Ok(Self {
            id: QueueId::fresh(),
            shape,
            pd,
            datagram_qps: AtomicU32::new(0),
            nic: nic.clone(),
            events,
            ring: ReceiveRing::private(shape)?,
            counts: SpinLock::default(),
        })
    }

    pub(crate) fn destroy(&self) {
        self.events.remove(|event| *event == Event::SrqLimitReached(self.id));
    }

    pub(crate) fn limit(&self) -> u32 {
        if self.nic.generation.is_inherited() { 0 } else { self.counts.lock().limit }
    }

    pub(crate) fn set_limit(&self, limit: u32) -> Result<()> {
        const OPERATION: &str = "set the shared receive queue's limit";
        self.nic.check_owner(OPERATION)?;
        check_limit(OPERATION, "limit", limit, self.shape.depth)?;
        self.counts.lock().limit = limit;
        Ok(())
    }

    /// # Safety
    /// The chain and its lists must be in place.
    pub(crate) unsafe fn post(&self, chain: &ReceiveRequest) -> Result<(), PostError> {
        self.nic.check_owner(POST).map_err(|error| PostError { posted: 0, error })?;
        if self.datagram_qps.load(Relaxed) != 0 {
            // A datagram that came before this receive must not find it.
            datagram::sort(&self.nic);
        }
        let mut counts = self.counts.lock();
        let free = (counts.taken.wrapping_add(counts.waiting), self.shape.depth - counts.waiting);
        // SAFETY: passed on from the caller.
        let (count, result) = unsafe { publish(&self.ring, self.shape, free, chain) };
        counts.waiting += count;
        result
    }

    /// Takes the oldest receive, which `copy` must copy out.
    pub(super) fn take(&self, copy: impl FnOnce(Posted<'_>)) {
        let mut counts = self.counts.lock();
        let Some(posted) = self.ring.get(counts.taken) else { return };
        copy(posted);
        counts.taken = counts.taken.wrapping_add(1);
        counts.waiting -= 1;
        if counts.waiting < counts.limit {
            counts.limit = 0;
            drop(counts);
            self.events.push(Event::SrqLimitReached(self.id));
        }
    }
}
