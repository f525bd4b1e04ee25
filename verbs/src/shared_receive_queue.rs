//! Shared receive queues.

use crate::inflight::{self, Slot, SrqSlots, WrInfo};
use crate::memory::{Local, PostLimits, SgeList, Sgl};
use crate::{Memory, ProtectionDomain, Refused, Sink, raw};
use arrayvec::ArrayVec;
use ferroce_driver::contract::PostError;
use ferroce_driver::{Error, QueueId, ReceiveRequest, Result, Sge};
use std::fmt;
use std::sync::Arc;

const POST: &str = "post a receive";
const BATCH: usize = inflight::POST_BATCH as usize;

/// A shared receive queue (SRQ), whose receives any of its queue pairs can use. Each receive
/// completes on the completion queue of the queue pair that used the receive.
///
/// ```
#[doc = include_str!("doc_setup/device.rs.in")]
/// # let (mut cq, peer_cq) = (device.completion_queue(512)?, device.completion_queue(512)?);
/// let mut srq = pd.shared_receive_queue(16, 1)?;
/// srq.receive_all((0..).zip(pd.buffer(16 * 1024)?.into_chunks(1024)))?;
///
/// // Two queue pairs take their receives from the SRQ.
/// for message in ["from one peer", "from another peer"] {
///     let mut qp = pd.queue_pair(&cq).shared_receive_queue(&srq).build()?;
/// #   let mut peer = pd.queue_pair(&peer_cq).build()?;
/// #   qp.connect(&peer.address())?;
/// #   peer.connect(&qp.address())?;
///     peer.post(Request::send(message))?;
///
///     let done = cq.next(timeout)?;
///     assert_eq!((done.queue_pair(), done.data()), (qp.number(), message.as_bytes()));
///     srq.receive(done.tag(), done.into_memory())?;
/// }
/// # Ok::<(), ferroce::Error>(())
/// ```
pub struct SharedReceiveQueue {
    pub(crate) raw: raw::SharedReceiveQueue,
    /// The SRQ and each of its queue pairs drop this field after their hold on the device's SRQ, so
    /// the posted memory outlives the device's use of it.
    pub(crate) srq_slots: Arc<SrqSlots>,
    limits: PostLimits,
    /// An equal share for each receive of a batch.
    sges: Box<[Sge]>,
}

impl SharedReceiveQueue {
    pub(crate) fn new(pd: &ProtectionDomain, depth: u32, sges: u32) -> Result<Self> {
        let raw = raw::SharedReceiveQueue::new(pd, depth, sges)?;
        let sges = vec![Sge::default(); BATCH * sges as usize].into();
        Ok(Self {
            raw,
            srq_slots: Arc::new(SrqSlots::new(depth)),
            limits: PostLimits::new(pd, 0),
            sges,
        })
    }

    /// The SRQ's id in events.
    pub fn id(&self) -> QueueId {
        self.raw.id()
    }

    /// How many more receives the SRQ has room for.
    pub fn room(&self) -> u32 {
        self.srq_slots.room()
    }

    /// Asks for one [`SrqLimitReached`](crate::Event::SrqLimitReached) event, when a message leaves
    /// fewer than `limit` receives. Zero disarms the limit.
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        self.raw.set_limit(limit)
    }

    /// Posts `into` as a receive. The completion returns `tag` and `into`.
    pub fn receive(&mut self, tag: u64, into: impl Sink) -> Result<(), Refused> {
        self.receive_all([(tag, into)])
    }

    /// Posts a receive for each tag and sink, with one call to the device for every 32.
    ///
    /// ```
    /// # fn main() -> ferroce::Result<()> {
    /// # let pd = ferroce::Device::builder().device("soft0").open()?.protection_domain()?;
    /// let mut srq = pd.shared_receive_queue(64, 1)?;
    /// srq.receive_all((0..).zip(pd.buffer(64 * 1024)?.into_chunks(1024)))?;
    /// assert_eq!(srq.room(), 0);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    /// The receives before the first that is refused stay posted. The error has that receive and all
    /// that follow it, so `receives` must end.
    pub fn receive_all(
        &mut self,
        receives: impl IntoIterator<Item = (u64, impl Sink)>,
    ) -> Result<(), Refused> {
        let mut receives = receives.into_iter().map(|(tag, into)| (tag, into.into_memory()));
        loop {
            let mut batch = ArrayVec::<_, BATCH>::new();
            let staged = receives.by_ref().take(BATCH).try_for_each(|(tag, memory)| {
                self.stage(batch.len(), tag, memory).map(|request| batch.push(request))
            });
            let refused = match (self.post(&mut batch), staged) {
                (Ok(()), Ok(())) if batch.is_full() => continue,
                (Ok(()), Ok(())) => return Ok(()),
                (Err(first), Err(later)) => first.and_all(later.into_requests()),
                (Err(refused), _) | (_, Err(refused)) => refused,
            };
            return Err(refused.and_all(receives));
        }
    }

    /// Puts a receive into a slot, and makes the WR for `place` in the batch.
    fn stage(&mut self, place: usize, tag: u64, memory: Memory) -> Result<ReceiveRequest, Refused> {
        let each = self.sges.len() / BATCH;
        let room = SgeList::new(&mut self.sges[place * each..][..each], &self.limits, POST);
        let sges = memory.gather_receive(room).and_then(|Sgl { sges, lacks_sink_keys, .. }| {
            if lacks_sink_keys {
                memory.use_sink_keys(&mut sges.iter_mut())?;
            }
            Ok(sges)
        });
        let sges = match sges {
            Ok(sges) => sges,
            Err(error) => return Err(Refused::single(error, tag, memory)),
        };
        let wr_id =
            self.srq_slots.put(Slot::new(memory, tag, WrInfo::receive(false))).map_err(|slot| {
                let error = Error::queue_full(POST, "depth", self.srq_slots.depth());
                Refused::single(error, tag, slot.memory.unpack())
            })?;
        Ok(ReceiveRequest::new(wr_id, sges))
    }

    fn post(&mut self, staged: &mut [ReceiveRequest]) -> Result<(), Refused> {
        // SAFETY: each slot holds its memory until the receive completes or the queue is gone.
        unsafe { self.raw.post(staged) }.map_err(|PostError { posted, error }| {
            let take =
                |request: &ReceiveRequest| self.srq_slots.take(inflight::split(request.wr_id).1);
            let slots = staged[posted..].iter().filter_map(take);
            Refused::new(error, slots.map(|slot| (slot.tag, slot.memory.unpack())).collect())
        })
    }
}

impl fmt::Debug for SharedReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue").field("id", &self.id()).finish_non_exhaustive()
    }
}
