//! Queue pairs. Posts enter here.

#![allow(unsafe_code)]

use super::Device;
use super::imitation::{self, ImitatedQp};
use super::queues::Held;
use crate::core::qp::QpInit;
use crate::core::quota::Charge;
use crate::core::window::BIND_TYPE_1;
use crate::core::wr::{RecvWr, SendWr};
use crate::inject::{VerbsCall, schedule};
use crate::path::shm::lease::Lease;
use crate::path::{Address, Cq, Qp, Srq};
use ferroce_driver::contract::{self, PostError, QpParts};
use ferroce_driver::{
    Access, Binding, Capabilities, Capacity, Counters, Error, Gid, Handle, QpAttributes, QpNumber,
    QpState, ReceiveRequest, RemoteKey, Result, SendFlags, SendRequest,
};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// A queue pair. Beyond the contract, several threads may post sends at the same time.
pub struct QueuePair {
    pub(super) qp: Arc<Qp>,
    imitation: Option<Box<ImitatedQp>>,
    cqs: [Arc<Held<Cq>>; 2],
    _srq: Option<Arc<Held<Srq>>>,
    _charge: Charge,
}

impl QueuePair {
    /// Stops the peer's accesses ahead of a destruction. Fails if one more access may land.
    pub fn stop_peer(&self) -> Result<()> {
        if self.qp.nic.generation.is_inherited() {
            return Ok(());
        }
        self.qp.stop_peer("destroy the queue pair")
    }

    pub(super) fn new(device: &Device, parts: QpParts<'_, Device>) -> Result<Self> {
        const OPERATION: &str = "create a queue pair";
        let QpParts { pd, send_cq, receive_cq, srq, transport, capacity } = parts;
        for cq in [send_cq, receive_cq] {
            device.check_part(OPERATION, "completion queue", &cq.held.device)?;
        }
        if let Some(srq) = srq {
            device.check_part(OPERATION, "shared receive queue", &srq.0.device)?;
        }
        device.require(OPERATION, Capabilities::of(transport))?;
        let _charge =
            device.nic.quotas.qps.charge(OPERATION, "queue pairs", device.attr().max_qp)?;
        let (granted, capacity) = imitation::capacities(&device.shown, capacity, srq.is_some())?;
        let init = QpInit {
            pd: device.domain(OPERATION, pd)?,
            send_cq: send_cq.held.queue.clone(),
            receive_cq: receive_cq.held.queue.clone(),
            srq: srq.map(|srq| srq.0.queue.clone()),
            transport,
            capacity,
        };
        let qp = Qp::new(&device.inner, init)?;
        srq.inspect(|srq| super::published::show_srq(&qp.record, &srq.0.queue));
        device.checker().inspect(|checker| checker.add_qp(&qp));
        let imitated_cqs = send_cq.imitation.clone().zip(receive_cq.imitation.clone());
        let imitation = imitated_cqs.map(|cqs| Box::new(ImitatedQp::new(granted, cqs.into())));
        qp.is_plain.store(device.checker.is_none() && imitation.is_none(), SeqCst);
        qp.is_plain.fetch_and(!device.inner.has_counted_calls.load(SeqCst), SeqCst);
        Ok(Self {
            qp,
            imitation,
            cqs: [send_cq.held.clone(), receive_cq.held.clone()],
            _srq: srq.map(|srq| srq.0.clone()),
            _charge,
        })
    }

    pub(super) fn device(&self) -> &Device {
        &self.cqs[0].device
    }

    /// How many requests the send queue would take now.
    pub fn send_room(&self) -> u32 {
        match self.device().checker() {
            Some(checker) => checker.send_room(&self.qp),
            None => self.qp.send_room(),
        }
    }

    /// Maps the peer's `length` bytes at `addr`, if they are the library's memory on this host and `key`
    /// gives the rights `need`. Under a profile or the checker, and while calls are counted, all accesses must be requests.
    pub fn lease(
        &self,
        key: RemoteKey,
        need: Access,
        (addr, length): (u64, usize),
    ) -> Option<Lease> {
        let may_lease = self.qp.is_plain.load(Relaxed) && !self.qp.nic.generation.is_inherited();
        may_lease.then(|| Lease::take(&self.qp, key.0, need & Access::REMOTE, (addr, length)))?
    }

    /// Takes the queue pair to RESET, even where a profile would refuse that.
    pub fn stop(&self) -> Result<()> {
        self.modify_core(&QpAttributes::to(QpState::Reset))
    }

    // The next three calls are beneath the imitation. They go to the checker, or else to the core.

    pub(super) fn modify_core(&self, changes: &QpAttributes) -> Result<()> {
        match self.device().checker() {
            Some(checker) => checker.modify_qp(&self.qp, changes),
            None => self.qp.modify(changes),
        }
    }

    pub(super) fn send_to_core(&self, first: SendWr<'_, Address>) -> Result<(), PostError> {
        match self.device().checker() {
            Some(checker) => checker.post_send(&self.qp, first),
            None => self.qp.post_send(first),
        }
    }

    pub(super) fn receive_in_core(&self, first: RecvWr<'_>) -> Result<(), PostError> {
        match self.device().checker() {
            Some(checker) => checker.post_receive(&self.qp, first),
            None => self.qp.post_receive(first),
        }
    }

    #[inline(never)]
    fn post_send_indirectly(&self, first: SendWr<'_, Address>) -> Result<(), PostError> {
        self.device().admit_post(VerbsCall::PostSend)?;
        // A request may be freed as soon as it is posted.
        let length = (self.qp.device.has_counted_calls.load(Relaxed))
            .then(|| std::iter::successors(Some(first), |wr| wr.next()).count());
        let result = match &self.imitation {
            Some(imitation) => imitation.post_send(self, first),
            None => self.send_to_core(first),
        };
        if let Some(length) = length {
            let posted = result.as_ref().map_or_else(|refusal| refusal.posted, |()| length);
            schedule::count_requests(&self.qp, posted as u64);
        }
        result
    }

    #[inline(never)]
    fn post_receive_indirectly(&self, first: RecvWr<'_>) -> Result<(), PostError> {
        self.device().admit_post(VerbsCall::PostRecv)?;
        match &self.imitation {
            Some(imitation) => imitation.post_receive(self, first),
            None => self.receive_in_core(first),
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.qp.nic.generation.is_inherited() {
            return;
        }
        self.imitation.iter().for_each(|imitation| imitation.drop_cqes(self));
        match self.device().checker() {
            Some(checker) => checker.destroy_qp(&self.qp),
            None => self.qp.destroy(),
        }
    }
}

impl contract::QueuePair for QueuePair {
    fn number(&self) -> QpNumber {
        self.qp.number
    }

    fn capacity(&self) -> Capacity {
        self.imitation.as_ref().map_or(self.qp.capacity, |imitation| imitation.granted)
    }

    fn modify(&self, changes: &QpAttributes) -> Result<()> {
        // A program must always be able to stop its queue pair.
        if !matches!(changes.state, Some(QpState::Reset | QpState::Error)) {
            self.device().admit(VerbsCall::ModifyQp)?;
        }
        match &self.imitation {
            Some(imitation) => imitation.modify(self, changes),
            None => self.modify_core(changes),
        }
    }

    fn query(&self) -> Result<QpAttributes> {
        let mut attributes = self.qp.query()?;
        self.imitation.iter().for_each(|imitation| imitation.restore(&mut attributes));
        Ok(attributes)
    }

    fn set_multicast(&self, group: Gid, _: u16, is_member: bool) -> Result<()> {
        self.device().require("join the multicast group", Capabilities::MULTICAST)?;
        self.qp.set_multicast(group, is_member)
    }

    fn counters(&self) -> Option<Counters> {
        Some(self.qp.counters())
    }

    #[inline]
    unsafe fn post_send(&self, first: &SendRequest) -> Result<(), PostError> {
        // SAFETY: passed on from the caller.
        let first = unsafe { SendWr::new(first, self.qp.transport) };
        if self.qp.is_plain.load(Relaxed) {
            self.qp.post_send(first)
        } else {
            self.post_send_indirectly(first)
        }
    }

    #[inline]
    unsafe fn post_receive(&self, first: &ReceiveRequest) -> Result<(), PostError> {
        // SAFETY: passed on from the caller.
        let first = unsafe { RecvWr::new(first) };
        if self.qp.is_plain.load(Relaxed) {
            self.qp.post_receive(first)
        } else {
            self.post_receive_indirectly(first)
        }
    }

    unsafe fn bind_window(
        &self,
        wr_id: u64,
        flags: SendFlags,
        window: Handle,
        binding: &Binding,
    ) -> Result<RemoteKey> {
        self.qp.nic.check_owner("bind the window")?;
        let key = self.qp.nic.keys.reserve_next_key(window).ok_or_else(Error::not_type_1)?;
        let mut request = SendRequest::new(wr_id, BIND_TYPE_1, &[]);
        request.set_binding(window, key, *binding).flags = flags;
        // SAFETY: the request points to nothing.
        unsafe { self.post_send(&request) }.map(|()| key).map_err(|refused| refused.error)
    }
}
