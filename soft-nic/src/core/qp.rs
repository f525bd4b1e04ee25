//! A queue pair: its parts, its state, and the entries to its queues.

use super::address::Address;
use super::backlog::Backlog;
use super::cq::Cq;
use super::data_path::{Caller, DataPath};
use super::device::Device;
use super::nic::Nic;
use super::outstanding::Outstanding;
use super::receive_queue::{OwnReceives, ReceiveQueue};
use super::retry::SHORTEST_SLEEP;
use super::send_order::SendTurns;
use super::send_queue::SendQueue;
use super::srq::Srq;
use super::target::Target;
use super::wqe::POST;
use super::wr::{SavedReceive, SendWr};
use crate::limits::{index_of, qp_number};
use crate::shm::key_table::Scope;
use crate::shm::layout::{CqRecord, QpContext, QpRecord};
use crate::shm::receive_ring::Shape;
use crate::shm::segment::View;
use crate::shm::sleep::Urgency;
use crate::sys::spin_lock::SpinLock;
use ferroce_driver::contract::PostError;
use ferroce_driver::{
    Access, Capacity, Counters, QpAttributes, QpNumber, QpState, Result, Transport,
};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, fence};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) struct Qp<P: DataPath> {
    pub(crate) nic: Arc<Nic<P>>,
    pub(crate) device: Arc<Device<P>>,
    pub(crate) number: QpNumber,
    pub(crate) transport: Transport,
    pub(crate) capacity: Capacity,
    /// The port's `max_msg_sz`.
    pub(super) message_bytes: u32,
    pub(crate) scope: Scope,
    pub(crate) record: View<QpRecord>,
    pub(crate) send_cq: Arc<Cq<P>>,
    pub(crate) receive_cq: Arc<Cq<P>>,
    pub(crate) path: P::Qp,
    /// Whether posts may come straight here: no checker, profile or injected failure has to see them.
    pub(crate) is_plain: AtomicBool,
    /// The lock that each `modify_qp` holds throughout.
    pub(crate) attributes: Mutex<QpAttributes>,
    pub(crate) send_queue: SpinLock<SendQueue<P>>,
    pub(super) send_turns: SendTurns,
    pub(super) receive_queue: ReceiveQueue<P>,
    /// The receives that a device with departures has neither flushed nor discarded.
    pub(crate) kept_receives: Mutex<Vec<SavedReceive>>,
    /// Whether the QP is in `send_cq`'s list of stalled QPs.
    pub(super) is_stalled: AtomicBool,
    /// The place of the QP's responder in `receive_cq`.
    pub(super) member: usize,
    // The record has copies of these for peers. This process trusts only its own.
    state: AtomicU32,
    pub(super) access: AtomicU32,
    pub(super) qkey: AtomicU32,
}

/// What a QP is made from.
pub(crate) struct QpInit<P: DataPath> {
    pub(crate) pd: u32,
    pub(crate) send_cq: Arc<Cq<P>>,
    pub(crate) receive_cq: Arc<Cq<P>>,
    pub(crate) srq: Option<Arc<Srq<P>>>,
    pub(crate) transport: Transport,
    pub(crate) capacity: Capacity,
}

impl<P: DataPath> Qp<P> {
    pub(crate) fn new(device: &Arc<Device<P>>, init: QpInit<P>) -> Result<Arc<Self>> {
        const OPERATION: &str = "create a queue pair";
        let QpInit { pd, send_cq, receive_cq, srq, transport, mut capacity } = init;
        if srq.is_some() {
            (capacity.receive_depth, capacity.receive_sges) = (0, 0);
        }
        capacity.check(device.limits())?;
        send_cq.check_usable(OPERATION)?;
        receive_cq.check_usable(OPERATION)?;
        let shape = Shape { depth: capacity.receive_depth, sges: capacity.receive_sges };
        let (nic, backlog) = (&device.nic, Backlog::new(transport, &capacity)?);
        let path = P::new_qp(nic, transport, srq.is_none().then_some(shape))?;
        let receive_queue = match srq {
            Some(srq) => ReceiveQueue::Shared(srq),
            None => ReceiveQueue::Own(OwnReceives::new(shape)?),
        };
        let ring = receive_queue.ring_for_receiver()?;
        let qp = nic.qps.insert(OPERATION, |index| {
            let number = qp_number(nic.slot, index);
            let outstanding =
                Outstanding::new(backlog, nic.key_user_for_qp(index, device.shortcuts));
            Ok(receive_cq.add_responder(ring, |member| Self {
                nic: nic.clone(),
                device: device.clone(),
                number,
                transport,
                capacity,
                message_bytes: device.message_bytes(),
                scope: Scope { pd, qp: nic.serial() },
                record: nic.control.map(|control| control.qp(number)),
                send_cq,
                receive_cq: receive_cq.clone(),
                path,
                is_plain: AtomicBool::new(false),
                attributes: Mutex::default(),
                send_queue: SpinLock::new(SendQueue::new(transport, outstanding)),
                send_turns: SendTurns::default(),
                receive_queue,
                kept_receives: Mutex::default(),
                is_stalled: AtomicBool::new(false),
                member,
                state: AtomicU32::new(QpState::Reset as u32),
                access: AtomicU32::new(0),
                qkey: AtomicU32::new(0),
            }))
        })?;
        qp.send_cq.add_sender();
        qp.count_in_srq(1);
        P::register(&qp);
        qp.publish_record();
        Ok(qp)
    }

    /// Shows a new QP to peers and tools.
    fn publish_record(&self) {
        let QpRecord { context, sends, receives, debug, .. } = &*self.record;
        context.transport.store(self.transport as u32, Relaxed);
        context.pd.store(self.scope.pd, Relaxed);
        context.serial.store(self.scope.qp, Relaxed);
        context.send_cq.store(self.send_cq.index, Relaxed);
        context.receive_cq.store(self.receive_cq.index, Relaxed);
        context.member.store(self.member as u32, Relaxed);
        context.device.store(self.device.index as u32, Relaxed);
        let gid = QpContext::words_of(self.device.addresses()[0]);
        context.gid.iter().zip(gid).for_each(|(word, value)| word.store(value, Relaxed));
        context.watched.store(0, Relaxed);
        context.is_srq_empty.store(0, Relaxed);
        context.receive_depth.store(self.capacity.receive_depth, Relaxed);
        context.receive_sges.store(self.capacity.receive_sges, Relaxed);
        sends.clear();
        receives.clear();
        context.state.store(QpState::Reset as u32, Relaxed);
        debug.reset(0);
        debug.send_depth.store(self.capacity.send_depth, Relaxed);
        debug.shares_receives.store(self.receive_queue.srq().is_some().into(), Relaxed);
        self.nic.control.debug.qps.insert(index_of(self.number));
    }

    pub(crate) fn srq(&self) -> Option<&Srq<P>> {
        self.receive_queue.srq()
    }

    fn count_in_srq(&self, change: i32) {
        if let (Transport::Ud, Some(srq)) = (self.transport, self.receive_queue.srq()) {
            srq.datagram_qps.fetch_add(change as u32, Relaxed);
        }
    }

    pub(crate) fn destroy(self: &Arc<Self>) {
        self.nic.control.debug.qps.remove(index_of(self.number));
        self.nic.control.debug.destroyed.add(self.record.totals());
        // A peer that cannot be waited for has its copy cancelled.
        self.shut_out_peer();
        self.reset();
        self.quiesce_send_queue();
        self.receive_cq.remove_responder(self);
        self.send_cq.remove_sender(self);
        self.count_in_srq(-1);
        self.nic.qps.remove(index_of(self.number));
        P::forget(self);
        self.device.events.remove(|event| event.queue_pair() == Some(self.number));
    }

    #[inline]
    pub(crate) fn state(&self) -> QpState {
        QpState::from_code(self.state.load(Acquire))
    }

    #[inline(always)]
    pub(crate) fn is_ready_to_send(&self) -> bool {
        self.state.load(Acquire) == QpState::ReadyToSend as u32
    }

    /// Moves to the state `to` if `from` accepts the present state. Says whether the QP has moved.
    pub(crate) fn change_state(&self, from: impl Fn(QpState) -> bool, to: QpState) -> bool {
        let next = |now| from(QpState::from_code(now)).then_some(to as u32);
        let changed = self.state.fetch_update(SeqCst, SeqCst, next).is_ok();
        self.record.context.state.store(self.state.load(SeqCst), Relaxed);
        changed
    }

    /// The remote operations that the QP allows.
    #[inline]
    pub(super) fn access(&self) -> Access {
        Access::from_bits_retain(self.access.load(Relaxed))
    }

    #[inline]
    pub(super) fn qkey(&self) -> u32 {
        self.qkey.load(Relaxed)
    }

    /// Enters the error state, and says whether the QP was working until now. The next thread that
    /// drives each queue does the flushing, so this may be called under any lock.
    pub(crate) fn fail(self: &Arc<Self>) -> bool {
        let is_working = |state| !matches!(state, QpState::Reset | QpState::Error);
        let was_working = self.change_state(is_working, QpState::Error);
        P::refuse_peer(self);
        self.send_cq.stall(self, Caller::Program);
        self.announce(&self.send_cq);
        self.call_responder();
        was_working
    }

    /// Acts on a change of the device's condition.
    pub(crate) fn follow_condition(&self) {
        self.send_queue.lock().follow_condition(self);
        P::follow_condition(self);
    }

    /// Has the responder look at the QP's state, as it would look at a message.
    #[inline(never)]
    pub(super) fn call_responder(&self) {
        fence(SeqCst);
        self.receive_cq.record.doorbell.ring(self.member);
        self.announce(&self.receive_cq);
    }

    fn announce(&self, cq: &Cq<P>) {
        self.nic.notifier.announce_messages(cq.index, CqRecord::ARMED_SOLICITED, Urgency::Lazy);
    }

    /// Runs `work` on the QP's responder, under the lock of the receive CQ. Gives `None` if the QP
    /// has been destroyed.
    #[inline(always)]
    pub(crate) fn with_responder<R>(
        &self,
        work: impl FnOnce(&mut P::Responder, &mut Target<'_, '_, P>) -> R,
    ) -> Option<R> {
        self.receive_cq.with_responder(self, work)
    }

    #[inline(never)]
    pub(crate) fn post_send(
        self: &Arc<Self>,
        first: SendWr<'_, Address<P>>,
    ) -> Result<(), PostError> {
        self.nic.check_owner(POST).map_err(|error| PostError { posted: 0, error })?;
        P::before_post(self);
        let mut send_queue = self.send_queue.lock_with_fence();
        self.send_turn(
            #[inline(always)]
            || send_queue.post(self, first),
        )
    }

    pub(crate) fn send_room(&self) -> u32 {
        // In a forked child, a thread that is gone may hold the lock.
        if self.nic.generation.is_inherited() { 0 } else { self.send_queue.lock().room(self) }
    }

    /// Drives the send queue. If the queue is still stalled, says how soon to come back.
    pub(crate) fn resume(self: &Arc<Self>, caller: Caller) -> Option<Duration> {
        match self.send_queue.try_lock_behind_waiters() {
            Some(mut send_queue) => self.send_turn(|| send_queue.resume(self, caller)),
            None => {
                self.send_cq.stall(self, caller);
                Some(SHORTEST_SLEEP)
            }
        }
    }

    /// Whether a thread is in a turn of the send queue at this moment.
    pub(super) fn is_being_driven(&self) -> bool {
        self.send_queue.is_locked()
    }

    /// Returns once the send queue is done with the keys that it has checked.
    pub(super) fn quiesce_send_queue(&self) {
        self.send_queue.lock().outstanding.keys.quiesce();
    }

    pub(crate) fn counters(&self) -> Counters {
        let QpRecord { sends, receives, .. } = &*self.record;
        let mut counters = Counters::default();
        counters.requests = sends.succeeded.get();
        counters.request_bytes = sends.bytes.get();
        counters.receives = receives.succeeded.get();
        counters.receive_bytes = receives.bytes.get();
        counters.errors = sends.errors.get().wrapping_add(receives.errors.get());
        counters.dropped = sends.dropped.get().wrapping_add(receives.dropped.get());
        counters.rnr_waits = sends.rnr_waits.get();
        counters.kernel_copies =
            sends.kernel_copies.get().wrapping_add(receives.kernel_copies.get());
        counters.relayed = sends.relayed.get();
        counters
    }
}
