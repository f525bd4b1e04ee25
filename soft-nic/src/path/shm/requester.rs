//! The requester of the shared-memory path. It tries each request directly, and bounces the request
//! if that cannot be done.
//!
//! Shortcut `POST_PREFETCH`: taking a cache line from the peer is the slowest part of a small request.
//! So a post starts to take the line that the last request wrote, or the next slot, before it checks
//! anything. An 8 B send's latency gains 13%.
//!
//! Shortcut `RNR_WATCH`: a send that has found no receive starts again as soon as the peer has one,
//! and does not wait for the end of the RNR timer. `ib_send_bw` at 8 B is 7 times as fast.

use super::direct::Obstacle;
use super::message::INLINE_BYTES;
use super::parts::SHORT_BYTES;
use super::peers::Reach;
use super::remote_qp::RemoteQp;
use super::stream::LONGEST_SILENCE;
use crate::core::data_path::{Caller, Progress, Requester, Step, Wait};
use crate::core::key_user::KeyUser;
use crate::core::wqe::Wqe;
use crate::injected_event::InjectedEvent;
use crate::limits::slot_of;
use crate::path::{Chain, Outstanding, Paths, Qp};
use crate::roce::packets;
use crate::sys::Activity;
use crate::sys::prefetch::prefetch_for_write;
use crate::wc_error::Cause;
use ferroce_driver::{Opcode, Psn, QpAttributes, QpNumber, Shortcuts, Transport};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A peer whose program polls replies well within this time. After it, the peer's progress thread is woken.
const REPLY_TIME: Duration = Duration::from_micros(10);

#[inline(always)]
pub(in crate::path) fn before_post(qp: &Qp) {
    let line = qp.path.shm.next_store.load(Relaxed);
    // A prefetch of the null pointer would walk the page tables each time.
    if !line.is_null() && qp.device.shortcuts.contains(Shortcuts::POST_PREFETCH) {
        prefetch_for_write(line);
    }
    if qp.device.shortcuts.contains(Shortcuts::EARLY_HAZARD) {
        qp.record.hazard.begin_post();
    }
}

#[derive(Default)]
pub(crate) struct ShmRequester {
    remote: Option<RemoteQp>,
    dest_qpn: QpNumber,
    /// No packets are sent, but their numbers are counted, so that a wrong PSN fails as on a wire.
    psn: PsnCounter,
    max_rd_atomic: u8,
    /// Whether the peer's progress thread has been woken for the requests in flight.
    has_woken_peer: bool,
}

#[derive(Default)]
struct PsnCounter {
    next: u32,
    mtu_bits: u32,
}

impl PsnCounter {
    #[inline(always)]
    fn count(&mut self, length: u32) {
        self.next = self.next.wrapping_add(packets(length, self.mtu_bits));
    }
}

#[inline(always)]
fn try_directly<const SHORT: bool>(
    qp: &Qp,
    remote: &mut RemoteQp,
    psn: &mut PsnCounter,
    chain: &mut Chain<'_, '_>,
    opcode: Opcode,
) -> bool {
    chain.try_next(
        opcode,
        #[inline(always)]
        |wqe, keys| {
            // An atomic cannot start again if storing its result fails, as it can in the program's memory.
            let can_repeat = !opcode.is_atomic() || !wqe.sgl.has_program_memory();
            let is_done = can_repeat && remote.direct::<SHORT>(qp, wqe, keys).is_ok();
            is_done.then(|| psn.count(wqe.len())).is_some()
        },
    )
}

#[inline(always)]
fn join_stream(qp: &Qp, remote: &mut RemoteQp, chain: &mut Chain<'_, '_>, opcode: Opcode) -> bool {
    chain.start_next(
        opcode,
        #[inline(always)]
        |wqe, _| remote.bounce(qp, wqe, u8::MAX) == Step::InFlight,
    )
}

/// Carries out the writes that have the key of the write before them.
#[inline(always)]
fn write_more(remote: &RemoteQp, psn: &mut PsnCounter, chain: &mut Chain<'_, '_>) {
    let Some(region) = remote.writable_region() else { return };
    while chain.opcode() == Some(Opcode::WRITE)
        && chain.try_next(
            Opcode::WRITE,
            #[inline(always)]
            |wqe, _| region.write(wqe).map(|()| psn.count(wqe.len())).is_some(),
        )
    {}
}

impl ShmRequester {
    /// `obstacle` is what kept the request from going directly, if that was tried.
    #[inline(never)]
    fn start_slowly(
        &mut self,
        qp: &Qp,
        wqe: Wqe<'_>,
        keys: &KeyUser,
        obstacle: Option<Obstacle>,
    ) -> Step {
        let Some(remote) = &mut self.remote else {
            return match RemoteQp::open(qp, self.dest_qpn, self.next_psn()) {
                Ok(remote) => {
                    self.remote = Some(remote);
                    self.start(qp, wqe, keys)
                }
                Err(wait) => self.wait_or_drop(qp, wait, wqe.len()),
            };
        };
        let bounces = match obstacle {
            Some(Obstacle::NoReceive) => {
                let wait = remote.rnr_wait();
                return self.wait_or_drop(qp, wait, wqe.len());
            }
            Some(Obstacle::Budget) => return Step::Wait(Wait::NextTurn),
            Some(Obstacle::Failed(error)) => return Step::Fail(error),
            Some(obstacle) => obstacle == Obstacle::Bounce,
            None => remote.stream.goes_on() || remote.will_bounce(wqe),
        };
        if bounces && remote.guard.enter(&remote.peer, 0) {
            let step = remote.bounce(qp, wqe, self.max_rd_atomic);
            self.has_woken_peer &= step != Step::InFlight;
            if step == Step::Wait(Wait::Replies) && !remote.bounce.is_busy() {
                // The ring is full of direct messages, and the peer's program may not be polling.
                remote.announce();
                remote.wake_progress_thread();
                if remote.stream.is_on() {
                    remote.stream.give_up();
                    return self.start(qp, wqe, keys);
                }
            }
            return step;
        }
        if remote.bounce.is_busy() {
            return Step::Wait(Wait::Replies);
        }
        // The next try opens the peer's QP anew, and finds out what has become of it.
        self.abort(qp);
        Step::Wait(Wait::Busy)
    }

    /// An unreliable connection does not wait for a peer or a receive. It does report a resource limit,
    /// which would lose every message.
    fn wait_or_drop(&mut self, qp: &Qp, wait: Wait, length: u32) -> Step {
        let is_lost = match wait {
            Wait::Peer(cause) => !cause.is_limit(),
            wait => matches!(wait, Wait::Rnr(_)),
        };
        if qp.transport != Transport::Uc || !is_lost {
            return Step::Wait(wait);
        }
        qp.record.sends.dropped.add(1);
        self.remote.iter_mut().for_each(|remote| remote.copied = 0);
        self.psn.count(length);
        Step::Done
    }

    /// Makes sure that the peer replies, after a wait of `waited` so far.
    fn hasten_replies(&mut self, waited: Duration, caller: Caller) {
        let (Some(remote), is_late) = (&mut self.remote, waited > REPLY_TIME) else { return };
        remote.announce();
        let is_due = is_late || caller == Caller::ProgressThread;
        if is_due && !std::mem::replace(&mut self.has_woken_peer, true) {
            remote.wake_progress_thread();
        }
        if is_late && caller == Caller::Program {
            // The peer's progress thread may be waiting for this very core.
            std::thread::yield_now();
        }
    }
}

impl Requester<Paths> for ShmRequester {
    fn configure(&mut self, attributes: &QpAttributes, changes: &QpAttributes) {
        self.dest_qpn = attributes.dest_qpn.unwrap_or_default();
        self.psn.next = changes.sq_psn.map_or(self.psn.next, |psn| psn.0);
        self.psn.mtu_bits = attributes.path_mtu.map_or(0, |mtu| mtu.bytes().ilog2());
        self.max_rd_atomic = attributes.max_rd_atomic.unwrap_or(0);
    }

    #[inline]
    fn next_psn(&self) -> Psn {
        Psn(self.psn.next & Psn::MAX.0)
    }

    #[inline(never)]
    fn start(&mut self, qp: &Qp, wqe: Wqe<'_>, keys: &KeyUser) -> Step {
        let obstacle = match &mut self.remote {
            Some(remote) if !remote.bounce.is_busy() => match remote.direct::<false>(qp, wqe, keys)
            {
                Ok(()) => {
                    self.psn.count(wqe.len());
                    return Step::Done;
                }
                Err(obstacle) => Some(obstacle),
            },
            _ => None,
        };
        self.start_slowly(qp, wqe, keys, obstacle)
    }

    #[inline(always)]
    fn post_at_once(&mut self, qp: &Qp, chain: &mut Chain<'_, '_>) {
        let Self { remote: Some(remote), psn, .. } = self else { return };
        while let Some(opcode) = chain.opcode() {
            // Each call but the last is compiled for its opcode.
            let is_done = match opcode {
                _ if chain.length() > SHORT_BYTES => false,
                Opcode::SEND if chain.length() <= INLINE_BYTES => {
                    try_directly::<true>(qp, remote, psn, chain, Opcode::SEND)
                }
                Opcode::WRITE => try_directly::<true>(qp, remote, psn, chain, Opcode::WRITE),
                Opcode::READ => try_directly::<true>(qp, remote, psn, chain, Opcode::READ),
                Opcode::FETCH_AND_ADD => {
                    try_directly::<true>(qp, remote, psn, chain, Opcode::FETCH_AND_ADD)
                }
                _ => try_directly::<false>(qp, remote, psn, chain, opcode),
            };
            if !is_done {
                break;
            }
            if opcode == Opcode::WRITE && chain.opcode() == Some(Opcode::WRITE) {
                write_more(remote, psn, chain);
            }
        }
    }

    #[inline(always)]
    fn post_behind(&mut self, qp: &Qp, chain: &mut Chain<'_, '_>) {
        let is_open = |remote: &&mut RemoteQp| remote.guard.is_open(&remote.peer);
        let Some(remote) = self.remote.as_mut().filter(is_open) else { return };
        // The hazard of the requests in flight holds the ring.
        while chain.length() <= SHORT_BYTES
            && remote.stream.goes_on()
            && match chain.opcode() {
                Some(Opcode::WRITE) => join_stream(qp, remote, chain, Opcode::WRITE),
                Some(Opcode::READ) => join_stream(qp, remote, chain, Opcode::READ),
                _ => false,
            }
        {}
    }

    fn progress(
        &mut self,
        qp: &Qp,
        outstanding: &mut Outstanding,
        is_awaited: bool,
        caller: Caller,
    ) -> Progress {
        let remote = self.remote.as_mut().expect("a request is in flight");
        let condition = qp.device.condition();
        let is_held = condition.is_cut_off() && !remote.bounce.is_all_sent();
        if !is_held && let Err(error) = remote.send_rest(qp, outstanding) {
            return Progress::Failed(error);
        }
        let mut has_advanced = false;
        let stop = loop {
            let length = match remote.read_replies(qp, outstanding) {
                Ok(length) => length,
                Err(stop) => break stop,
            };
            self.psn.count(length);
            outstanding.complete_oldest(qp, length);
            has_advanced = true;
            // The room that a long request frees is used at once.
            if outstanding.in_flight() == 0 || length as usize > SHORT_BYTES {
                return Progress::Advanced;
            }
        };
        let stop = match stop {
            Progress::Stalled(Wait::Replies) if is_held => {
                let is_stalled = condition.has(InjectedEvent::Stall);
                Progress::Stalled(if is_stalled {
                    Wait::Device
                } else {
                    Wait::Peer(Cause::PortDown)
                })
            }
            stop => stop,
        };
        match stop {
            Progress::Stalled(_) if has_advanced && is_awaited => Progress::Advanced,
            progress @ Progress::Discarded(_) => {
                self.abort(qp);
                progress
            }
            Progress::Stalled(Wait::Peer(_)) if qp.transport == Transport::Uc => {
                self.abort(qp);
                Progress::Discarded(Wait::Busy)
            }
            Progress::Stalled(Wait::Replies) if remote.budget.is_spent(qp) => {
                Progress::Stalled(Wait::NextTurn)
            }
            progress @ Progress::Stalled(Wait::Replies) if remote.bounce.is_streamed() => {
                let is_needed = is_awaited || !remote.bounce.is_all_sent();
                let has_lost_peer = match is_needed {
                    true => !remote.await_reply(),
                    false => outstanding.retry.stalled_for() > LONGEST_SILENCE,
                };
                if has_lost_peer {
                    remote.withdraw();
                }
                if is_needed || has_lost_peer { Progress::Advanced } else { progress }
            }
            progress @ Progress::Stalled(Wait::Replies) => {
                self.hasten_replies(outstanding.retry.stalled_for(), caller);
                progress
            }
            progress => progress,
        }
    }

    #[inline(always)]
    fn end_batch(&mut self, qp: &Qp) {
        let psn = self.next_psn();
        if let Some(remote) = &mut self.remote {
            // Only a requester whose hazard holds the ring may write to the ring.
            if remote.guard.holds_ring() {
                remote.close_slot(qp);
                remote.ring.head.sender.psn.store(psn.0, Relaxed);
                remote.ring.head.sender.slot.store(remote.producer.next().slot, Relaxed);
                remote.guard.leave(remote.bounce.is_busy());
            } else {
                remote.guard.slot.end_post();
            }
            remote.announce();
        }
    }

    #[inline(always)]
    fn advances_alone(&self) -> bool {
        let bounce = self.remote.as_ref().map(|remote| &remote.bounce);
        bounce.is_some_and(|bounce| bounce.is_streamed() && bounce.is_all_sent())
    }

    fn is_midway(&self) -> bool {
        self.remote.as_ref().is_some_and(|remote| remote.copied > 0)
    }

    fn sees_receive(&mut self, qp: &Qp) -> bool {
        if !qp.device.shortcuts.contains(Shortcuts::RNR_WATCH) {
            return false;
        }
        if self.remote.is_none() {
            self.remote = RemoteQp::open(qp, self.dest_qpn, self.next_psn()).ok();
        }
        self.remote.as_ref().is_some_and(RemoteQp::has_receive)
    }

    fn has_replies(&self) -> bool {
        self.remote.as_ref().is_some_and(RemoteQp::has_replies)
    }

    #[cold]
    fn abort(&mut self, qp: &Qp) {
        if let Some(remote) = self.remote.as_mut().filter(|remote| remote.bounce.is_streamed())
            && remote.guard.holds_ring()
        {
            remote.withdraw();
        }
        self.end_batch(qp);
        self.remote = None;
    }

    #[cold]
    fn peer_should_answer(&self, qp: &Qp) -> bool {
        match qp.nic.paths.shm.peers.reach(&qp.nic, slot_of(self.dest_qpn)) {
            Reach::Attached(peer) => peer.activity() != Activity::Stopped,
            Reach::Pending { process, .. } => {
                process.is_none_or(|process| process.activity() != Activity::Stopped)
            }
            Reach::Absent(_) => false,
        }
    }
}
