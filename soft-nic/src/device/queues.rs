//! Completion channels, completion queues and shared receive queues.

#![allow(unsafe_code)]

use super::imitation::ImitatedCq;
use super::{Device, ProtectionDomain};
use crate::check::Checker;
use crate::core::event_queue::EventQueue;
use crate::core::quota::Charge;
use crate::core::wr::RecvWr;
use crate::inject::VerbsCall;
use crate::path::{Cq, Srq};
use crate::shm::receive_ring::Shape;
use crate::sys::out_of_resources;
use ferroce_driver::contract::{self, CqOptions, PostError};
use ferroce_driver::{
    Capabilities, Notify, QueueId, ReceiveRequest, Result, WorkCompletion, check_limit,
};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

/// Where armed completion queues report.
pub struct Channel {
    queue: Arc<EventQueue<QueueId>>,
    device: Device,
}

impl Channel {
    pub(super) fn new(device: &Device) -> Result<Self> {
        const OPERATION: &str = "create a completion channel";
        device.nic.check_owner(OPERATION)?;
        let queue = EventQueue::channel(&device.nic.control)
            .map_err(|e| out_of_resources(OPERATION, "opening a descriptor", e))?;
        Ok(Self { queue: Arc::new(queue), device: device.clone() })
    }

    /// The queue behind the channel's descriptor.
    pub fn events(&self) -> &EventQueue<QueueId> {
        &self.queue
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

impl contract::Channel for Channel {
    fn next(&self, timeout: Duration) -> Result<Option<QueueId>> {
        self.device.nic.check_owner("read the completion channel")?;
        Ok(self.queue.pop(timeout))
    }
}

/// A queue that lasts until the program and every queue pair have let go of it.
pub(super) struct Held<T> {
    pub(super) queue: Arc<T>,
    destroy: fn(&T, Option<&Checker>),
    pub(super) device: Device,
    _charge: Charge,
}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        if !self.device.nic.generation.is_inherited() {
            (self.destroy)(&self.queue, self.device.checker());
        }
    }
}

/// Where requests complete.
pub struct CompletionQueue {
    cq: Arc<Cq>,
    /// Whether polls go straight to the core, with no checker and no profile.
    is_plain: bool,
    pub(super) imitation: Option<Arc<ImitatedCq>>,
    pub(super) held: Arc<Held<Cq>>,
}

impl CompletionQueue {
    pub(super) fn new(
        device: &Device,
        options: CqOptions,
        channel: Option<&Channel>,
    ) -> Result<Self> {
        let owner = channel.map_or(device, |channel| &channel.device);
        device.check_part(CqOptions::CREATE, "channel", owner)?;
        options.check(&device.shown.info)?;
        let _charge = device.nic.quotas.cqs.charge(
            CqOptions::CREATE,
            "completion queues",
            device.attr().max_cq,
        )?;
        let channel = channel.map(|channel| channel.queue.clone());
        let cq = match device.checker() {
            Some(checker) => checker.new_cq(&device.inner, options.entries, channel)?,
            None => Cq::new(&device.inner, options.entries, channel)?,
        };
        let destroy = |cq: &Cq, checker: Option<&Checker>| {
            checker.inspect(|checker| checker.destroy_cq(cq));
            cq.destroy();
        };
        if options.timestamps {
            cq.enable_timestamps();
        }
        let held = Arc::new(Held { queue: cq.clone(), destroy, device: device.clone(), _charge });
        let imitation = device.shown.has_profile.then(Arc::default);
        Ok(Self { cq, is_plain: device.checker.is_none() && imitation.is_none(), imitation, held })
    }

    fn checker(&self) -> Option<&Checker> {
        self.held.device.checker()
    }

    /// Polls through the checker and the imitation, and then waits for up to `timeout`, if that is given.
    #[inline(never)]
    fn take(&self, into: &mut [WorkCompletion], timeout: Option<Duration>) -> Result<usize> {
        let count = match (self.checker(), timeout) {
            (Some(checker), None) => checker.poll(&self.cq, into),
            (Some(checker), Some(timeout)) => checker.wait(&self.cq, into, timeout),
            (None, None) => self.cq.poll(into),
            (None, Some(timeout)) => self.cq.wait(into, timeout),
        }?;
        Ok(self
            .imitation
            .as_ref()
            .map_or(count, |cq| cq.finish_poll(&self.held.device, into, count)))
    }

    /// As the contract's `resize`, while other threads may poll.
    pub fn set_capacity(&self, entries: u32) -> Result<()> {
        const OPERATION: &str = "resize the completion queue";
        self.cq.nic.check_owner(OPERATION)?;
        self.held.device.require(OPERATION, Capabilities::RESIZE_CQ)?;
        match self.checker() {
            Some(checker) => checker.resize(&self.cq, OPERATION, entries),
            None => self.cq.resize(OPERATION, entries),
        }
    }
}

impl contract::CompletionQueue for CompletionQueue {
    fn id(&self) -> QueueId {
        self.cq.id
    }

    fn capacity(&self) -> u32 {
        match self.checker() {
            Some(checker) => checker.capacity(&self.cq),
            None => self.cq.capacity(),
        }
    }

    fn resize(&mut self, entries: u32) -> Result<()> {
        self.set_capacity(entries)
    }

    #[inline]
    fn poll(&self, into: &mut [WorkCompletion]) -> Result<usize> {
        if self.is_plain { self.cq.poll(into) } else { self.take(into, None) }
    }

    fn timestamp(&self) -> Option<Duration> {
        match self.checker() {
            Some(checker) => checker.last_timestamp(&self.cq),
            None => self.cq.last_timestamp(),
        }
    }

    fn wait(&mut self, into: &mut [WorkCompletion], timeout: Duration) -> Result<usize> {
        self.take(into, Some(timeout))
    }

    fn arm(&self, notify: Notify) -> Result<()> {
        match self.checker() {
            Some(checker) => checker.arm(&self.cq, notify),
            None => self.cq.arm(notify),
        }
    }
}

/// Receives for many queue pairs.
pub struct SharedReceiveQueue(pub(super) Arc<Held<Srq>>);

impl SharedReceiveQueue {
    pub(super) fn new(
        device: &Device,
        pd: &ProtectionDomain,
        depth: u32,
        sges: u32,
    ) -> Result<Self> {
        const OPERATION: &str = "create a shared receive queue";
        let pd = device.domain(OPERATION, pd)?;
        device.require(OPERATION, Capabilities::SRQ)?;
        check_limit(OPERATION, "sges", sges, device.shown.info.limits.srq_sges)?;
        let _charge = device.nic.quotas.srqs.charge(
            OPERATION,
            "shared receive queues",
            device.attr().max_srq,
        )?;
        let shape = Shape { depth, sges: sges.min(device.inner.limits().srq_sges) };
        let queue = Arc::new(Srq::new(&device.inner, pd, shape)?);
        device.checker().inspect(|checker| checker.add_srq(&queue));
        let destroy = |srq: &Srq, checker: Option<&Checker>| {
            checker.inspect(|checker| checker.destroy_srq(srq));
            srq.destroy();
        };
        Ok(Self(Arc::new(Held { queue, destroy, device: device.clone(), _charge })))
    }

    /// The limit, which is zero once it has been reached.
    pub fn limit(&self) -> u32 {
        self.0.queue.limit()
    }
}

impl contract::SharedReceiveQueue for SharedReceiveQueue {
    fn id(&self) -> QueueId {
        self.0.queue.id
    }

    fn depth(&self) -> u32 {
        self.0.queue.shape.depth
    }

    fn set_limit(&self, limit: u32) -> Result<()> {
        self.0.queue.set_limit(limit)
    }

    unsafe fn post(&self, first: &ReceiveRequest) -> Result<(), PostError> {
        // SAFETY: passed on from the caller.
        let first = unsafe { RecvWr::new(first) };
        self.0.device.admit_post(VerbsCall::PostSrqRecv)?;
        match self.0.device.checker() {
            Some(checker) => checker.post_shared_receive(&self.0.queue, first),
            None => self.0.queue.post(first),
        }
    }
}
