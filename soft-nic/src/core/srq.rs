//! Shared receive queues. An SRQ is private to its process: a message takes its receive only when it
//! arrives, so no peer can die while it holds a claim on a receive.

use super::data_path::DataPath;
use super::device::Device;
use super::receive_queue::{POST, publish};
use super::wr::RecvWr;
use crate::shm::layout::QpRecord;
use crate::shm::receive_ring::{ReceiveRing, RecvWqe, Shape};
use crate::shm::segment::View;
use crate::sys::spin_lock::SpinLock;
use ferroce_driver::contract::PostError;
use ferroce_driver::{Event, QueueId, Result, check_limit};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) struct Srq<P: DataPath> {
    pub(crate) id: QueueId,
    pub(crate) shape: Shape,
    pub(crate) pd: u32,
    /// How many of the SRQ's QPs are UD.
    pub(super) datagram_qps: AtomicU32,
    device: Arc<Device<P>>,
    ring: ReceiveRing,
    /// This lock is a leaf.
    counts: SpinLock<Counts>,
}

#[derive(Default)]
struct Counts {
    taken: u32,
    waiting: u32,
    limit: u32,
    /// The QPs that have found the SRQ empty. Their peers watch for the next post.
    starved: Vec<View<QpRecord>>,
}

impl<P: DataPath> Srq<P> {
    pub(crate) fn new(device: &Arc<Device<P>>, pd: u32, shape: Shape) -> Result<Self> {
        const OPERATION: &str = "create a shared receive queue";
        check_limit(OPERATION, "depth", shape.depth, device.limits().srq_depth)?;
        Ok(Self {
            id: QueueId::fresh(),
            shape,
            pd,
            datagram_qps: AtomicU32::new(0),
            device: device.clone(),
            ring: ReceiveRing::private(shape)?,
            counts: SpinLock::default(),
        })
    }

    pub(crate) fn destroy(&self) {
        self.device.events.remove(|event| *event == Event::SrqLimitReached(self.id));
    }

    pub(crate) fn limit(&self) -> u32 {
        if self.device.nic.generation.is_inherited() { 0 } else { self.counts.lock().limit }
    }

    pub(crate) fn set_limit(&self, limit: u32) -> Result<()> {
        const OPERATION: &str = "set the shared receive queue's limit";
        self.device.nic.check_owner(OPERATION)?;
        check_limit(OPERATION, "limit", limit, self.shape.depth)?;
        self.counts.lock().limit = limit;
        Ok(())
    }

    pub(crate) fn post(&self, chain: RecvWr<'_>) -> Result<(), PostError> {
        self.device.nic.check_owner(POST).map_err(|error| PostError { posted: 0, error })?;
        if self.datagram_qps.load(Relaxed) != 0 {
            // A datagram that came before this receive must not find it.
            P::deliver_datagrams(&self.device.nic);
        }
        let mut counts = self.counts.lock();
        let free = (counts.taken.wrapping_add(counts.waiting), self.shape.depth - counts.waiting);
        let (count, result) = publish(&self.ring, self.shape, free, chain);
        counts.waiting += count;
        while let Some(record) = counts.starved.pop() {
            record.context.is_srq_empty.store(0, Relaxed);
        }
        result
    }

    /// Takes the oldest receive for the QP of `record`. `copy` must copy the receive out.
    pub(super) fn take(&self, record: &View<QpRecord>, copy: impl FnOnce(RecvWqe<'_>)) {
        let mut counts = self.counts.lock();
        let Some(wqe) = self.ring.get(counts.taken) else {
            if record.context.is_srq_empty.swap(1, Relaxed) == 0 {
                counts.starved.push(record.clone());
            }
            return;
        };
        copy(wqe);
        counts.taken = counts.taken.wrapping_add(1);
        counts.waiting -= 1;
        if counts.waiting < counts.limit {
            counts.limit = 0;
            drop(counts);
            self.device.events.push(Event::SrqLimitReached(self.id));
        }
    }
}
