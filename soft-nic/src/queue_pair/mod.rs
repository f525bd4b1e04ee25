//! Queue pairs: their states, their work queues and the rules for completing requests.

mod backlog;
mod checks;
pub(crate) mod datagrams;
pub(crate) mod execute;
mod modify;
mod patience;
mod quick;
pub(crate) mod receiver;
mod receives;
mod send_packets;
mod send_queue;
pub(crate) mod shared_receives;
pub(crate) mod step;
pub(crate) mod way;
mod windows;

pub(crate) use windows::BIND_TYPE_1;

use crate::cache;
use crate::completion::{Cq, Driver, EventQueue};
use crate::limits::{index_of, qp_number};
use crate::local::responder::Responder;
use crate::nic::Nic;
use crate::nic::key_users::Listed;
use crate::opening::Opening;
use crate::shared::key_table::{KeyTable, Scope};
use crate::shared::layout::{CqRecord, Face, QpRecord};
use crate::shared::segment::View;
use crate::shared::sleep::Urgency;
use crate::spin_lock::SpinLock;
use ferroce_driver::contract::PostError;
use ferroce_driver::{
    Access, Capacity, Counters, Event, Opcode, QpAttributes, QpNumber, QpState, Result,
    SendRequest, Transport,
};
use receives::{OwnReceives, Receives};
use send_queue::SendQueue;
use shared_receives::Srq;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, fence};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) struct Qp {
    pub(crate) nic: Arc<Nic>,
    pub(crate) opening: Arc<Opening>,
    pub(crate) number: QpNumber,
    pub(crate) transport: Transport,
    pub(crate) capacity: Capacity,
    pub(crate) scope: Scope,
    pub(crate) record: View<QpRecord>,
    pub(crate) send_cq: Arc<Cq>,
    pub(crate) receive_cq: Arc<Cq>,
    pub(crate) events: Arc<EventQueue<Event>>,
    /// Whether it is in `send_cq`'s list of stalled queue pairs.
    pub(crate) listed: AtomicBool,
    /// The peer's cache line that the next request will probably write. Taking it from the peer is
    /// the slowest part of a small request, so that starts before anything is checked.
    pub(crate) next_store: AtomicPtr<u8>,
    /// Whether its send queue has checked a key since one was last revoked.
    uses_keys: Listed,
    /// Whether it is connected by packets.
    has_packets: AtomicBool,
    /// Its responder's place in `receive_cq`.
    member: usize,
    sender: SpinLock<SendQueue>,
    receives: Receives,
    attributes: Mutex<QpAttributes>,
    // The record has copies of these for peers. This process trusts only its own.
    state: AtomicU32,
    access: AtomicU32,
    qkey: AtomicU32,
    dest_qpn: AtomicU32,
}

/// What a queue pair is made from.
pub(crate) struct Parts {
    pub(crate) opening: Arc<Opening>,
    pub(crate) pd: u32,
    pub(crate) send_cq: Arc<Cq>,
    pub(crate) receive_cq: Arc<Cq>,
    pub(crate) srq: Option<Arc<Srq>>,
    pub(crate) events: Arc<EventQueue<Event>>,
    pub(crate) transport: Transport,
    pub(crate) capacity: Capacity,
}

impl Qp {
    pub(crate) fn new(nic: &Arc<Nic>, parts: Parts) -> Result<Arc<Self>> {
        const OPERATION: &str = "create a queue pair";
        let Parts { opening, pd, send_cq, receive_cq, srq, events, transport, mut capacity } =
            parts;
        if srq.is_some() {
            (capacity.receive_depth, capacity.receive_sges) = (0, 0);
        }
        capacity.check(&nic.info.limits)?;
        send_cq.check_usable(OPERATION)?;
        receive_cq.check_usable(OPERATION)?;
        let receives = match srq {
            Some(srq) => Receives::Shared(srq),
            None => Receives::Own(OwnReceives::new(nic, transport, &capacity)?),
        };
        let sender = SpinLock::new(SendQueue::new(&capacity)?);
        let qp = nic.qps.insert(OPERATION, |index| {
            let number = qp_number(nic.this.identity.slot, index);
            Ok(receive_cq.with(|inner| {
                let place = inner.inboxes.responders.vacant_entry();
                let qp = Arc::new(Self {
                    nic: nic.clone(),
                    opening,
                    has_packets: AtomicBool::new(false),
                    number,
                    transport,
                    capacity,
                    scope: Scope { pd, qp: nic.serial() },
                    record: nic.control.map(|control| control.qp(number)),
                    send_cq,
                    receive_cq: receive_cq.clone(),
                    events,
                    listed: AtomicBool::new(false),
                    uses_keys: Listed::default(),
                    next_store: AtomicPtr::default(),
                    member: place.key(),
                    sender,
                    receives,
                    attributes: Mutex::default(),
                    state: AtomicU32::new(QpState::Reset as u32),
                    access: AtomicU32::new(0),
                    qkey: AtomicU32::new(0),
                    dest_qpn: AtomicU32::new(0),
                });
                place.insert(Responder::new(&qp));
                inner.inboxes.receive_slots += capacity.receive_depth as usize;
                qp
            }))
        })?;
        qp.send_cq.add_sender();
        qp.count_datagram_qp(1);
        qp.show_face();
        Ok(qp)
    }

    fn show_face(&self) {
        let face = &self.record.face;
        face.transport.store(self.transport as u32, Relaxed);
        face.pd.store(self.scope.pd, Relaxed);
        face.serial.store(self.scope.qp, Relaxed);
        face.send_cq.store(self.send_cq.index, Relaxed);
        face.receive_cq.store(self.receive_cq.index, Relaxed);
        face.member.store(self.member as u32, Relaxed);
        face.wants_packets.store(self.opening.wants_packets().into(), Relaxed);
        let gid = Face::words_of(self.opening.addresses()[0]);
        face.gid.iter().zip(gid).for_each(|(word, value)| word.store(value, Relaxed));
        face.watched.store(0, Relaxed);
        face.board.store(self.receives.board_offset(), Relaxed);
        face.receive_depth.store(self.capacity.receive_depth, Relaxed);
        face.receive_sges.store(self.capacity.receive_sges, Relaxed);
        self.record.sends.clear();
        self.record.receives.clear();
        self.record.stretch.clear();
        face.state.store(QpState::Reset as u32, Relaxed);
        let story = &self.record.story;
        story.reset(0);
        story.send_depth.store(self.capacity.send_depth, Relaxed);
        story.shares_receives.store(matches!(self.receives, Receives::Shared(_)).into(), Relaxed);
        self.nic.control.story.qps.insert(index_of(self.number));
    }

    fn count_datagram_qp(&self, change: i32) {
        if self.transport == Transport::Ud {
            self.receive_cq.datagram_qps.fetch_add(change as u32, Relaxed);
            if let Receives::Shared(srq) = &self.receives {
                srq.datagram_qps.fetch_add(change as u32, Relaxed);
            }
        }
    }

    pub(crate) fn destroy(self: &Arc<Self>) {
        self.nic.control.story.qps.remove(index_of(self.number));
        self.nic.control.story.add_departed(self.record.totals());
        // A peer that cannot be waited for has its copy cancelled.
        self.shut_out_peer();
        self.clear();
        self.wait_for_sender();
        if self.transport == Transport::Ud {
            self.nic.wire.leave(self, None);
        }
        self.receive_cq
            .with(|inner| inner.inboxes.remove(self.member, self.capacity.receive_depth));
        self.send_cq.remove_sender(self);
        self.count_datagram_qp(-1);
        self.events.remove(|event| event.queue_pair() == Some(self.number));
        self.nic.qps.remove(index_of(self.number));
        self.nic.wire.forget(self);
    }

    #[inline]
    pub(crate) fn state(&self) -> QpState {
        QpState::from_code(self.state.load(Acquire))
    }

    #[inline(always)]
    pub(crate) fn is_ready_to_send(&self) -> bool {
        self.state.load(Acquire) == QpState::ReadyToSend as u32
    }

    /// Moves to `to` if `from` allows the state that it is in. Says whether it did.
    pub(crate) fn change_state(&self, from: impl Fn(QpState) -> bool, to: QpState) -> bool {
        let next = |now| from(QpState::from_code(now)).then_some(to as u32);
        let changed = self.state.fetch_update(SeqCst, SeqCst, next).is_ok();
        self.record.face.state.store(self.state.load(SeqCst), Relaxed);
        changed
    }

    /// The remote operations that it takes.
    #[inline]
    pub(crate) fn access(&self) -> Access {
        Access::from_bits_retain(self.access.load(Relaxed))
    }

    #[inline]
    pub(crate) fn qkey(&self) -> u32 {
        self.qkey.load(Relaxed)
    }

    /// Its peer, while it has one.
    pub(crate) fn dest_qpn(&self) -> Option<QpNumber> {
        self.dest_qpn.load(SeqCst).checked_sub(1).map(QpNumber)
    }

    /// SeqCst: a peer that marks its visit after this will find the gate closed.
    pub(crate) fn close_gate(&self) {
        self.record.face.gate.store(0, SeqCst);
    }

    /// Enters the error state, and says whether that is news. It leaves the flushing to the next
    /// thread that drives each queue, so it can be called under any lock.
    pub(crate) fn fail(self: &Arc<Self>) -> bool {
        let working = |state| !matches!(state, QpState::Reset | QpState::Error);
        let news = self.change_state(working, QpState::Error);
        self.close_gate();
        self.send_cq.stall(self, Driver::Program);
        self.nic.this.announce(self.send_cq.index, CqRecord::ARMED_SOLICITED, Urgency::Lazy);
        self.call_responder();
        news
    }

    /// Has the responder look at its state, as it would at a message.
    #[inline(never)]
    fn call_responder(&self) {
        fence(SeqCst);
        self.receive_cq.record.doorbell.ring(self.member);
        self.nic.this.announce(self.receive_cq.index, CqRecord::ARMED_SOLICITED, Urgency::Lazy);
    }

    /// Runs `work` on its responder, under the lock of its receive queue's completion queue.
    #[inline(always)]
    pub(crate) fn with_responder<R: Default>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Responder, &mut crate::completion::Entries) -> R,
    ) -> R {
        self.receive_cq.with(
            #[inline(always)]
            |inner| match inner.inboxes.responders.get_mut(self.member) {
                Some(responder) if responder.serves(self) => work(responder, &mut inner.entries),
                _ => R::default(),
            },
        )
    }

    /// # Safety
    /// As the contract says for `post_send`.
    #[inline]
    pub(crate) unsafe fn post_send(self: &Arc<Self>, first: &SendRequest) -> Result<(), PostError> {
        let next_store = self.next_store.load(Relaxed);
        // A hint at nothing would walk the page tables each time.
        if !next_store.is_null() {
            cache::prefetch_for_write(next_store);
        }
        // SAFETY: passed on from the caller.
        unsafe {
            match (first.next.is_null(), first.opcode) {
                (true, Opcode::WRITE) => self.post_as::<{ quick::ONE_WRITE }>(first),
                (true, Opcode::SEND) => self.post_as::<{ quick::ONE_SEND }>(first),
                _ => self.post_as::<{ quick::ANY }>(first),
            }
        }
    }

    #[inline(never)]
    unsafe fn post_as<const CHAIN: u8>(
        self: &Arc<Self>,
        first: &SendRequest,
    ) -> Result<(), PostError> {
        self.nic.check_owner(checks::POST).map_err(|error| PostError { posted: 0, error })?;
        // SAFETY: passed on from the caller.
        unsafe { self.sender.lock().post::<CHAIN>(self, first) }
    }

    pub(crate) fn send_room(&self) -> u32 {
        // In a child of a fork, a thread that is gone may hold the lock.
        if self.nic.generation.is_inherited() { 0 } else { self.sender.lock().room(self) }
    }

    /// Drives the send queue. If it is still stalled, says how long it can rest.
    pub(crate) fn resume(self: &Arc<Self>, by: Driver) -> Option<Duration> {
        match self.sender.try_lock() {
            Some(mut sender) => sender.resume(self, by),
            None => {
                self.send_cq.stall(self, by);
                Some(patience::SHORTEST_REST)
            }
        }
    }

    /// The keys, for the send queue under its lock. What a key allows holds until that is released.
    #[inline(always)]
    fn keys_for_sending(&self) -> &KeyTable {
        self.uses_keys.insert(&self.nic.key_users.send_queues, index_of(self.number));
        &self.nic.keys.table
    }

    /// Returns once the requests that are being carried out now have had their turn.
    pub(crate) fn wait_for_sender(&self) {
        let _sender = self.sender.lock();
        self.uses_keys.remove(&self.nic.key_users.send_queues, index_of(self.number));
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

#[cfg(test)]
mod tests {
    use crate::{Device, Settings};
    use ferroce_driver::contract::{Device as _, QpParts, QueuePair as _, Region as _};
    use ferroce_driver::*;
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    #[test]
    fn deregistering_takes_no_lock_of_a_queue_that_has_gone_idle() {
        let device = Device::open(&Settings::default()).unwrap();
        let (pd, cq) =
            (device.protection_domain().unwrap(), device.completion_queue(8, None).unwrap());
        let (mut capacity, transport) = (Capacity::default(), Transport::Rc);
        (capacity.send_depth, capacity.send_sges) = (1, 1);
        let parts =
            QpParts { pd: &pd, send_cq: &cq, receive_cq: &cq, srq: None, transport, capacity };
        let qp = device.queue_pair(parts).unwrap();
        let register = || device.allocate(&pd, 8, Access::empty(), None).unwrap();
        let nic = crate::nic::Running::get().unwrap();
        let inner = nic.qps.get(crate::limits::index_of(qp.number())).unwrap();
        // The queues use a key once, and one revocation passes them.
        _ = (inner.keys_for_sending(), inner.receive_cq.keys_for_responding());
        drop(register());

        let (done, has_deregistered) = mpsc::channel();
        let result = thread::scope(|scope| {
            let _sender = inner.sender.lock();
            inner.receive_cq.with(|_| {
                scope.spawn(|| done.send(register().deregister()));
                has_deregistered.recv_timeout(Duration::from_secs(60))
            })
        });
        result.expect("it has waited for a lock").unwrap();
    }
}
