//! Completion queues. A thread that polls a CQ also drives the QPs that complete on that CQ.
//!
//! A CQ's lock guards its CQEs and the responders of its QPs. The lock is taken after a send queue's
//! lock, and never together with another CQ's lock.

mod cqe;
mod poll;
mod responders;
mod spinning;

pub(super) use cqe::{Cqe, Origin};
pub(crate) use cqe::{CqeSink, Outcome, unpack_slid};

use super::data_path::{Caller, DataPath, Served};
use super::device::Device;
use super::event_queue::EventQueue;
use super::nic::Nic;
use super::qp::Qp;
use super::receiver::Receiver;
use super::target::Target;
use crate::shm::debug_state::CqDebugState;
use crate::shm::layout::CqRecord;
use crate::shm::receive_ring::ReceiveRing;
use crate::shm::segment::View;
use crate::shm::sleep::Urgency;
use crate::sys::spin_lock::{Guard, SpinLock};
use crate::sys::{self, out_of_resources};
use cqe::CqeQueue;
use ferroce_driver::{Error, ErrorKind, Event, QpNumber, QueueId, Result, Shortcuts, check_limit};
use responders::{Member, Responders};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

pub(crate) struct Cq<P: DataPath> {
    pub(crate) nic: Arc<Nic<P>>,
    pub(crate) id: QueueId,
    pub(crate) index: u32,
    pub(crate) record: View<CqRecord>,
    pub(crate) path: P::Cq,
    pub(crate) device: Arc<Device<P>>,
    channel: Option<Arc<EventQueue<QueueId>>>,
    state: SpinLock<CqState<P>>,
    /// The QPs whose sends complete here and had to wait. This lock is a leaf.
    stalled: SpinLock<VecDeque<Arc<Qp<P>>>>,
    has_stalled: AtomicBool,
    is_overrun_reported: AtomicBool,
    /// How many polls in a row have found nothing.
    empty_polls: AtomicU32,
}

struct CqState<P: DataPath> {
    cqes: CqeQueue,
    responders: Responders<P>,
    /// As [`CqRecord::armed`], which is only a copy for peers.
    armed: u32,
    /// How many CQEs may be polled before the responders need another look.
    credit: usize,
    /// How many QPs complete their sends here.
    senders: usize,
    may_poll_directly: bool,
    has_timestamps: bool,
}

impl<P: DataPath> Cq<P> {
    pub(crate) fn new(
        device: &Arc<Device<P>>,
        entries: u32,
        channel: Option<Arc<EventQueue<QueueId>>>,
    ) -> Result<Arc<Self>> {
        const OPERATION: &str = "create a completion queue";
        let nic = &device.nic;
        nic.cqs.insert(OPERATION, |index| {
            let record = nic.control.map(|control| control.cq(index as u32));
            let CqRecord { armed, is_unpolled, debug, .. } = &*record;
            for word in [armed, is_unpolled, &debug.is_overrun, &debug.was_armed] {
                word.store(0, Relaxed);
            }
            record.stream.decline();
            let descriptor = channel.as_ref().map(|channel| channel.number());
            debug.channel.store(descriptor.unwrap_or(CqDebugState::NO_CHANNEL), Relaxed);
            let state = CqState {
                cqes: CqeQueue::default(),
                responders: Responders::new(nic.key_user_for_cq(index, device.shortcuts)),
                armed: 0,
                credit: 0,
                senders: 0,
                may_poll_directly: device.shortcuts.contains(Shortcuts::DIRECT_POLL),
                has_timestamps: false,
            };
            let cq = Self {
                nic: nic.clone(),
                id: QueueId::fresh(),
                index: index as u32,
                record,
                path: P::Cq::default(),
                device: device.clone(),
                channel,
                state: SpinLock::new(state),
                stalled: SpinLock::default(),
                has_stalled: AtomicBool::new(false),
                is_overrun_reported: AtomicBool::new(false),
                empty_polls: AtomicU32::new(0),
            };
            cq.resize(OPERATION, entries)?;
            nic.control.debug.cqs.insert(index);
            Ok(Arc::new(cq))
        })
    }

    pub(crate) fn destroy(&self) {
        self.nic.control.debug.cqs.remove(self.index as usize);
        self.quiesce();
        self.nic.cqs.remove(self.index as usize);
        self.stalled.lock().clear();
        self.device.events.remove(|event| *event == Event::CqOverrun(self.id));
        self.channel.iter().for_each(|channel| _ = channel.remove(|id| *id == self.id));
    }

    pub(crate) fn capacity(&self) -> u32 {
        // In a forked child, a thread that is gone may hold the lock.
        let is_ours = !self.nic.generation.is_inherited();
        if is_ours { self.state.lock().cqes.capacity() as u32 } else { 0 }
    }

    pub(crate) fn resize(&self, operation: &'static str, entries: u32) -> Result<()> {
        self.with(|state| {
            self.serve(state, Caller::Control);
            self.check_size(operation, entries, state.cqes.len())?;
            let no_memory =
                |_| out_of_resources(operation, "malloc", nix::errno::Errno::ENOMEM.into());
            state.cqes.resize(entries as usize).map_err(no_memory)?;
            self.record.debug.capacity.store(entries, Relaxed);
            Ok(())
        })
    }

    /// Refuses a capacity that is beyond the device's limit, or too small for the CQEs that wait.
    pub(crate) fn check_size(
        &self,
        operation: &'static str,
        entries: u32,
        waiting: usize,
    ) -> Result<()> {
        check_limit(operation, "entries", entries, self.device.limits().cq_entries)?;
        let least = waiting.max(1);
        if entries as usize >= least {
            return Ok(());
        }
        let cause = format_args!("entries is {entries}, and the queue needs room for {least}");
        Err(Error::new(ErrorKind::InvalidInput, operation, cause))
    }

    /// Lets the CQ grow without bound, for an owner that uses `drain` and keeps the capacity itself.
    pub(crate) fn lift_capacity(&self) {
        self.with(|state| state.cqes.lift_capacity());
    }

    /// Puts the CQ in the state of an overrun, and gives the error of a poll.
    pub(crate) fn overrun(&self) -> Error {
        self.with(|state| state.cqes.overrun());
        self.record.debug.is_overrun.store(1, Relaxed);
        self.record.waiter.wake(sys::futex_wake);
        self.report_overrun(poll::POLL)
    }

    /// Whether the CQ's overrun has been reported.
    pub(crate) fn has_failed(&self) -> bool {
        self.is_overrun_reported.load(Relaxed)
    }

    /// Has the CQ record when each CQE is added. A CQE then never bypasses the queue.
    pub(crate) fn enable_timestamps(&self) {
        self.with(|state| (state.has_timestamps, state.may_poll_directly) = (true, false));
    }

    /// When the CQE that was polled last was added, by `CLOCK_MONOTONIC`.
    pub(crate) fn last_timestamp(&self) -> Option<Duration> {
        self.state.lock().cqes.last_stamp()
    }

    /// Whether the program has asked for a notification, and so may be asleep.
    #[inline]
    pub(crate) fn is_armed(&self) -> bool {
        self.record.armed.load(Relaxed) != 0
    }

    /// Runs `work` under the lock, and then tells those who wait about the CQEs that `work` added.
    #[inline(always)]
    fn with<R>(&self, work: impl FnOnce(&mut CqState<P>) -> R) -> R {
        let mut state = self.state.lock();
        let result = work(&mut state);
        self.unlock(state);
        result
    }

    #[inline(always)]
    fn unlock(&self, mut state: Guard<'_, CqState<P>>) {
        self.record.debug.entries.store(state.cqes.len() as u32, Relaxed);
        let Some(level) = state.cqes.take_notify_level() else { return };
        if state.armed == 0 && !state.cqes.is_overrun && !state.has_timestamps {
            drop(state);
            // A waiter sets its word before it takes the lock to look, so this needs no fence.
            self.record.waiter.wake(sys::futex_wake);
        } else {
            self.notify(state, level);
        }
    }

    #[inline(never)]
    fn notify(&self, mut state: Guard<'_, CqState<P>>, level: u32) {
        let (fires, is_overrun) = (state.armed >= level, state.cqes.is_overrun);
        if state.has_timestamps {
            state.cqes.stamp(sys::monotonic_time());
        }
        if fires {
            state.cqes.mark_notified();
            state.armed = 0;
            self.record.armed.store(0, Relaxed);
        }
        drop(state);
        self.record.waiter.wake(sys::futex_wake);
        if fires && let Some(channel) = &self.channel {
            channel.push(self.id);
        }
        if is_overrun {
            self.record.debug.is_overrun.store(1, Relaxed);
            // The caller may hold locks that the report needs.
            self.nic.notifier.request_progress(self.index, Urgency::Now);
        }
    }

    /// Adds the CQEs of a send queue.
    #[inline(always)]
    pub(super) fn push(&self, cqes: impl ExactSizeIterator<Item = Cqe>) {
        self.with(
            #[inline(always)]
            |state| state.cqes.extend(cqes),
        );
    }

    pub(super) fn purge(&self, qp: QpNumber) {
        self.with(|state| state.cqes.purge(qp, self.device.info.departures));
    }

    /// Adds the responder of the QP that `make` builds, given the responder's place in this CQ.
    pub(super) fn add_responder(
        &self,
        ring: ReceiveRing,
        make: impl FnOnce(usize) -> Qp<P>,
    ) -> Arc<Qp<P>> {
        self.with(|CqState { responders, .. }| {
            let place = responders.members.vacant_entry();
            let qp = Arc::new(make(place.key()));
            let (receiver, responder) = (Receiver::new(&qp, ring), P::Responder::default());
            place.insert(Member { receiver, responder });
            responders.receive_slots += qp.capacity.receive_depth as usize;
            qp
        })
    }

    pub(super) fn remove_responder(&self, qp: &Qp<P>) {
        self.with(|state| state.responders.remove(qp));
    }

    #[inline(always)]
    pub(super) fn with_responder<R>(
        &self,
        qp: &Qp<P>,
        work: impl FnOnce(&mut P::Responder, &mut Target<'_, '_, P>) -> R,
    ) -> Option<R> {
        self.with(
            #[inline(always)]
            |CqState { cqes, responders: Responders { members, keys, .. }, .. }| {
                let Member { receiver, responder } = members.get_mut(qp.member)?;
                let cqes = &mut CqeSink::new(cqes, &mut []);
                std::ptr::eq(&*receiver.qp, qp)
                    .then(|| work(responder, &mut Target { receiver, keys, cqes }))
            },
        )
    }

    /// Serves every responder that has work, and says what is left.
    #[inline(always)]
    fn serve(&self, state: &mut CqState<P>, caller: Caller) -> Served {
        let is_idle = !state.responders.has_watched() && !self.record.doorbell.is_ringing();
        if is_idle { Served::All } else { self.serve_busy(state, caller) }
    }

    #[inline(never)]
    fn serve_busy(&self, state: &mut CqState<P>, caller: Caller) -> Served {
        let (doorbell, cqes) = (&self.record.doorbell, &mut CqeSink::new(&mut state.cqes, &mut []));
        let left = match doorbell.is_ringing() {
            true => state.responders.serve_rung(doorbell, cqes, caller),
            false => Served::All,
        };
        left.max(state.responders.serve_watched(doorbell, cqes, caller))
    }

    /// Delivers the messages that have arrived, whose senders count them as delivered already.
    pub(crate) fn serve_responders(&self) {
        self.with(|state| self.serve(state, Caller::Control));
    }

    /// Returns once the responders are done with the keys that they have checked.
    pub(super) fn quiesce(&self) {
        self.with(|state| state.responders.keys.quiesce());
    }

    pub(super) fn check_usable(&self, operation: &'static str) -> Result<()> {
        let is_overrun = self.state.lock().cqes.is_overrun;
        if is_overrun { Err(self.report_overrun(operation)) } else { Ok(()) }
    }

    #[cold]
    fn report_overrun(&self, operation: &'static str) -> Error {
        if !self.is_overrun_reported.swap(true, Relaxed) {
            self.device.events.push(Event::CqOverrun(self.id));
            for qp in self.nic.qps.all() {
                if [&qp.send_cq, &qp.receive_cq].iter().any(|cq| cq.id == self.id) && qp.fail() {
                    qp.device.events.push(Event::QpFatal(qp.number));
                }
            }
        }
        let cause = format_args!(
            "the completion queue overflowed its {} entries",
            self.record.debug.capacity.load(Relaxed)
        );
        Error::new(ErrorKind::Overrun, operation, cause).with_remedy(
            "give the queue an entry for every request of its queue pairs, unsignaled ones too",
        )
    }
}
