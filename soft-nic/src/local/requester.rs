//! The sending end of the local path: picks the way for each request.

use super::direct::{Obstacle, Target};
use super::link::Link;
use crate::completion::Driver;
use crate::fault::Fault;
use crate::limits::slot_of;
use crate::nic::peers::Reach;
use crate::os::Activity;
use crate::queue_pair::Qp;
use crate::queue_pair::step::{Step, Wait};
use crate::spans::{Local, Run, Spans};
use ferroce_driver::{Psn, QpAttributes, QpNumber, RemoteKey, SendRequest, Transport};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A target whose program polls replies well within this. After it, its agent is woken.
const REPLY_TIME: Duration = Duration::from_micros(10);

#[derive(Default)]
pub(crate) struct Requester {
    link: Option<Link>,
    dest_qpn: QpNumber,
    /// No packets are sent, but their numbers are counted: a wrong PSN fails as it would on a wire.
    psn: u32,
    mtu_bits: u32,
    max_fetches: u8,
    /// Whether the target's agent has been woken for what is in flight.
    nudged: bool,
}

/// A link with nothing in flight, for requests that go directly or not at all. Each method gives
/// the length of its request if that was carried out.
///
/// All of them need `run` to be the request's checked local side.
pub(crate) struct Lane<'a> {
    link: &'a mut Link,
    psn: &'a mut u32,
    mtu_bits: u32,
}

macro_rules! lane_methods {
    ($($name:ident $(<$flag:ident>)?),*) => {$(
        #[inline(always)]
        pub(crate) unsafe fn $name$(<const $flag: bool>)?(&mut self, qp: &Qp, request: &SendRequest, run: Run) -> Option<u32> {
            // SAFETY: passed on from the caller.
            unsafe { self.link.$name$(::<$flag>)?(qp, request, &run) }.ok()?;
            *self.psn = self.psn.wrapping_add(packets(run.length as u32, self.mtu_bits));
            Some(run.length as u32)
        }
    )*};
}

impl Lane<'_> {
    lane_methods!(write, send_small<ALONE>, fetch);

    /// Right after a write with `key`, checks once for the writes that follow with the same.
    #[inline(always)]
    pub(crate) fn target(&mut self, key: RemoteKey) -> Option<Target> {
        self.link.whole_target(key)
    }

    /// The lane must have done only this since it gave `target`, which is for the request's key.
    #[inline(always)]
    pub(crate) unsafe fn write_to(
        &mut self,
        target: &Target,
        request: &SendRequest,
        run: Run,
    ) -> Option<u32> {
        // A write that fails here is tried again alone, which finds out why.
        // SAFETY: the mark that the key was checked under still stands.
        unsafe { run.write_to(target.find(request.remote().0, run.length)?, target.by) }.ok()?;
        *self.psn = self.psn.wrapping_add(packets(run.length as u32, self.mtu_bits));
        Some(run.length as u32)
    }
}

#[inline(always)]
fn packets(length: u32, mtu_bits: u32) -> u32 {
    (length.saturating_sub(1) >> mtu_bits) + 1
}

impl Requester {
    /// The backlog must be empty.
    #[inline(always)]
    pub(crate) fn lane(&mut self) -> Option<Lane<'_>> {
        Some(Lane { link: self.link.as_mut()?, psn: &mut self.psn, mtu_bits: self.mtu_bits })
    }

    /// Does now what the next small send would have to do first.
    #[inline(always)]
    pub(crate) fn look_ahead(&mut self) {
        if let Some(link) = &mut self.link {
            link.look_ahead();
        }
    }

    pub(crate) fn configure(&mut self, changes: &QpAttributes) {
        self.dest_qpn = changes.dest_qpn.unwrap_or(self.dest_qpn);
        self.psn = changes.sq_psn.map_or(self.psn, |psn| psn.0);
        self.mtu_bits = changes.path_mtu.map_or(self.mtu_bits, |mtu| mtu.bytes().ilog2());
        // Adapters read 0 as 1.
        self.max_fetches = changes.max_rd_atomic.unwrap_or(self.max_fetches).max(1);
    }

    #[inline]
    pub(crate) fn next_psn(&self) -> Psn {
        Psn(self.psn & Psn::MAX.0)
    }

    /// Whether a request has started and not ended.
    #[inline]
    pub(crate) fn is_working(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.relay.is_working())
    }

    /// Whether a request has been sent only in part.
    pub(crate) fn is_mid_request(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.relay.is_mid_request())
    }

    /// Starts a request, or goes on with the one that was sent in part.
    ///
    /// # Safety
    /// `spans` must be the request's checked local side.
    #[inline(always)]
    pub(crate) unsafe fn start(&mut self, qp: &Qp, request: &SendRequest, spans: &Spans) -> Step {
        // SAFETY: passed on from the caller.
        unsafe {
            let obstacle = match &mut self.link {
                Some(link) if !link.relay.is_working() => match link.direct(qp, request, spans) {
                    Ok(()) => return self.done(spans.len() as u32),
                    Err(obstacle) => Some(obstacle),
                },
                _ => None,
            };
            self.start_slowly(qp, request, spans, obstacle)
        }
    }

    /// `obstacle` is what kept the request from going directly, if that was tried.
    #[inline(never)]
    unsafe fn start_slowly(
        &mut self,
        qp: &Qp,
        request: &SendRequest,
        spans: &Spans,
        obstacle: Option<Obstacle>,
    ) -> Step {
        let length = spans.len() as u32;
        let Some(link) = &mut self.link else {
            return match Link::open(qp, self.dest_qpn, self.next_psn()) {
                Ok(link) => {
                    self.link = Some(link);
                    // SAFETY: passed on from the caller.
                    unsafe { self.start(qp, request, spans) }
                }
                Err(wait) => self.wait_or_drop(qp, wait, length),
            };
        };
        let relayed = match obstacle {
            Some(Obstacle::NoReceive) => {
                let wait = link.wait_for_receive();
                return self.wait_or_drop(qp, wait, length);
            }
            Some(Obstacle::Failed(fault)) => return Step::Fail(fault),
            Some(obstacle) => obstacle == Obstacle::Relay,
            None => link.relay.is_mid_request() || link.will_be_relayed(request, spans.len()),
        };
        if relayed && link.door.enter(&link.peer, 0) {
            self.nudged = false;
            // SAFETY: passed on from the caller.
            return unsafe { link.relay(qp, request, spans, self.max_fetches) };
        }
        if link.relay.is_working() {
            return Step::Wait(Wait::Replies);
        }
        // The next try links anew, and finds out what became of the target.
        self.disconnect();
        Step::Wait(Wait::Busy)
    }

    #[inline(always)]
    fn done(&mut self, length: u32) -> Step {
        self.psn = self.psn.wrapping_add(packets(length, self.mtu_bits));
        Step::Done(length)
    }

    /// An unreliable connection does not wait for a peer or a receive. It does report a limit,
    /// which would lose every message.
    fn wait_or_drop(&mut self, qp: &Qp, wait: Wait, length: u32) -> Step {
        let is_lost = match wait {
            Wait::Peer(cause) => !cause.is_limit(),
            wait => matches!(wait, Wait::Receive(_)),
        };
        if qp.transport == Transport::Uc && is_lost {
            qp.record.sends.dropped.add(1);
            return self.done(length);
        }
        Step::Wait(wait)
    }

    /// Reads the replies to `front`, the oldest request in flight. After a failure, or a wait for
    /// anything but the peer, nothing is in flight any more.
    pub(crate) fn read_replies(
        &mut self,
        qp: &Qp,
        front: &SendRequest,
        find: impl Fn(&mut Spans) -> Result<(), Fault>,
        progress: impl FnMut(),
    ) -> Step {
        let Some(link) = &mut self.link else { return Step::InFlight };
        match link.read_replies(front, find, progress) {
            Step::Done(length) => self.done(length),
            step @ Step::Wait(Wait::Receive(_)) => {
                self.disconnect();
                step
            }
            Step::Wait(Wait::Peer(_)) if qp.transport == Transport::Uc => {
                self.disconnect();
                Step::Wait(Wait::Busy)
            }
            step => step,
        }
    }

    /// Called while replies are awaited, as they have been for `waited`.
    pub(crate) fn nudge(&mut self, waited: Duration, by: Driver) {
        let Some(link) = &mut self.link else { return };
        let late = waited > REPLY_TIME;
        link.announce();
        if (late || by == Driver::Agent) && !std::mem::replace(&mut self.nudged, true) {
            link.call_agent();
        }
        if late && by == Driver::Program {
            // That agent may be waiting for this very core.
            std::thread::yield_now();
        }
    }

    /// Whether the target's process is there, and is not stopped.
    #[cold]
    pub(crate) fn could_be_answered(&self, qp: &Qp) -> bool {
        match qp.nic.peers.reach(&qp.nic, slot_of(self.dest_qpn)) {
            Reach::Attached(peer) => peer.activity() != Activity::Stopped,
            Reach::Pending { process, .. } => {
                process.is_none_or(|process| process.activity() != Activity::Stopped)
            }
            Reach::Absent(_) => false,
        }
    }

    /// Ends a batch: clears the mark, and announces the messages.
    #[inline(always)]
    pub(crate) fn leave(&mut self) {
        let psn = self.next_psn();
        if let Some(link) = &mut self.link {
            // Only a marked requester may write to the inbox.
            if link.door.is_marked() {
                link.close_pack();
                link.inbox.head.sender.psn.store(psn.0, Relaxed);
                link.door.leave(link.relay.is_working());
            }
            link.announce();
        }
    }

    pub(crate) fn disconnect(&mut self) {
        self.leave();
        self.link = None;
    }
}
