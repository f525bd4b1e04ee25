//! Shortcut `STREAM`: while requests for the program's own memory follow each other closely, they are
//! bounced through the ring instead of being copied by one system call each. Two copies on two cores
//! then replace one copy by the kernel. `ib_write_bw` is about 25 times as fast at 8 B, and twice as
//! fast at 1 MiB.
//!
//! A stream is only ever an offer of help by the peer:
//!
//! 1. A thread that has done little but copy by system call for a while *invites* the peer. So does a
//!    requester that has many one-sided requests in flight which need the peer's process.
//! 2. The requester goes on with system calls until the peer's `stream_server` accepts.
//! 3. If the peer falls silent, the requester *withdraws* the messages that the peer has not claimed,
//!    and carries them out by system call. See [`Claims`](crate::shm::claims::Claims).
//! 4. A stream that did not pay makes the requester wait before the next invitation, twice as long
//!    each time. So a host that has no core to spare is left alone.

use crate::shm::layout::CqRecord;
use crate::shm::message_ring::Head;
use crate::shm::segment::View;
use crate::sys::{ThreadUsage, are_copies_cheap};
use std::cell::Cell;
use std::time::{Duration, Instant};

/// A thread invites the peer after this much copying, which is about what a wake-up takes.
const COPYING_BEFORE_INVITATION: Duration = Duration::from_micros(30);
/// An invitation lapses after this long.
const LONGEST_INVITATION: Duration = Duration::from_millis(1);
/// A peer that answers nothing for this long has lost its core.
pub(super) const LONGEST_SILENCE: Duration = Duration::from_micros(100);
/// A stream ends after this many messages in a row that were alone in flight.
const LONE_MESSAGES: u32 = 8;
/// A stream has paid if it lasted this long, or if it ended in good order after this many messages. It has
/// not paid if the requester spent a quarter of it waiting for a core, which the peer's server may have taken.
const PAYING_TIME: Duration = Duration::from_millis(2);
const PAYING_MESSAGES: u64 = 64;
/// A message counts once more for each piece of this length, which takes the kernel about as long as a call.
const BYTES_WORTH_A_MESSAGE: u32 = 8 << 10;
const SHORTEST_PAUSE: Duration = Duration::from_micros(250);
const LONGEST_PAUSE: Duration = Duration::from_millis(64);

/// A thread's copies by system call, each of which began soon after the one before.
#[derive(Clone, Copy)]
struct Run {
    copying: Duration,
    /// The run goes on if the next copy begins by then.
    next_by: Instant,
}

thread_local! {
    /// A thread has one run for all its QPs, since it may post to them in turn.
    static RUN: Cell<Option<Run>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
enum Phase {
    Off { until: Option<Instant> },
    Invited { at: Instant },
    On { since: Instant, usage: ThreadUsage },
}

/// How to go on with bytes that need a system call.
pub(super) enum Advice {
    SystemCall(KernelCopy),
    /// Make a short system call, since the peer may soon accept. With `true`, wake the peer first.
    AwaitPeer(KernelCopy, bool),
    Bounce,
}

/// A copy by system call that has begun.
pub(super) struct KernelCopy {
    start: Instant,
    copying_before: Duration,
}

impl KernelCopy {
    fn begin() -> Self {
        let start = Instant::now();
        let run = RUN.get().filter(|run| start <= run.next_by);
        Self { start, copying_before: run.map_or(Duration::ZERO, |run| run.copying) }
    }

    /// In a ping-pong, the gap between two copies is at least as long as a copy.
    pub(super) fn end(self) {
        let end = Instant::now();
        let took = end - self.start;
        RUN.set(Some(Run { copying: self.copying_before + took, next_by: end + took / 2 }));
    }
}

pub(super) struct Stream {
    /// The peer's receive CQ, which is what the peer serves.
    cq: View<CqRecord>,
    ring: View<Head>,
    /// The slot that follows the last withdrawn message, until the peer has passed that message. A peer that
    /// is stopped still seems to serve, and more streams would fill its ring.
    withdrawn_until: Option<u32>,
    is_allowed: bool,
    phase: Phase,
    messages: u64,
    lone_messages: u32,
    pause: Duration,
}

impl Stream {
    pub(super) fn new(cq: View<CqRecord>, ring: View<Head>, is_allowed: bool) -> Self {
        let phase = Phase::Off { until: None };
        let (withdrawn_until, messages, lone_messages, pause) = Default::default();
        Self { cq, ring, withdrawn_until, is_allowed, phase, messages, lone_messages, pause }
    }

    #[inline(always)]
    pub(super) fn is_on(&self) -> bool {
        matches!(self.phase, Phase::On { .. })
    }

    #[inline(always)]
    pub(super) fn is_served(&self) -> bool {
        self.cq.stream.is_served()
    }

    /// Whether the stream is on, and the peer's server has left.
    #[inline(always)]
    pub(super) fn is_abandoned(&self) -> bool {
        self.is_on() && !self.is_served()
    }

    /// Whether the next request should join the stream. If not, the stream ends.
    #[inline(always)]
    pub(super) fn goes_on(&mut self) -> bool {
        if self.is_abandoned() {
            self.end(true);
        }
        self.is_on()
    }

    /// For bytes that need a system call.
    pub(super) fn advise(&mut self) -> Advice {
        if self.goes_on() {
            return Advice::Bounce;
        }
        let copy = KernelCopy::begin();
        let must_wake = copy.copying_before >= COPYING_BEFORE_INVITATION && self.invite(copy.start);
        self.take_answer(copy.start);
        match self.phase {
            Phase::Off { .. } => Advice::SystemCall(copy),
            Phase::Invited { .. } => Advice::AwaitPeer(copy, must_wake),
            Phase::On { .. } => Advice::Bounce,
        }
    }

    /// For a run of requests that are bounced in any case. Says whether to wake the peer.
    #[cold]
    pub(super) fn ask(&mut self) -> bool {
        let now = Instant::now();
        let must_wake = self.invite(now);
        self.take_answer(now);
        must_wake
    }

    fn invite(&mut self, now: Instant) -> bool {
        let is_due =
            matches!(self.phase, Phase::Off { until } if until.is_none_or(|until| now >= until));
        let is_passed = |slot: &mut u32| {
            self.ring.replies.progress.get().slot.wrapping_sub(*slot).cast_signed() >= 0
        };
        self.withdrawn_until.take_if(is_passed);
        let invites =
            is_due && self.is_allowed && self.withdrawn_until.is_none() && are_copies_cheap();
        if invites {
            self.cq.stream.invite();
            self.phase = Phase::Invited { at: now };
        }
        invites
    }

    /// Gives the peer its whole time to answer, after the requester has been slow to wake the peer.
    pub(super) fn renew_invitation(&mut self) {
        self.phase = Phase::Invited { at: Instant::now() };
    }

    fn take_answer(&mut self, now: Instant) {
        let Phase::Invited { at } = self.phase else { return };
        if self.is_served() {
            (self.phase, self.messages, self.lone_messages) =
                (Phase::On { since: now, usage: ThreadUsage::now() }, 0, 0);
        } else if self.cq.stream.is_declined() || now - at > LONGEST_INVITATION {
            self.give_up();
        }
    }

    /// Counts a message of the stream. `is_lone` says that it is a whole request, and alone in flight.
    #[inline(always)]
    pub(super) fn count(&mut self, length: u32, is_lone: bool) {
        self.messages += u64::from(1 + length / BYTES_WORTH_A_MESSAGE);
        self.lone_messages = if is_lone { self.lone_messages + 1 } else { 0 };
    }

    /// Ends a stream whose program waits for each request. Call it while nothing is in flight.
    #[inline(always)]
    pub(super) fn end_if_lone(&mut self) {
        if self.is_on() && self.lone_messages >= LONE_MESSAGES {
            self.give_up();
        }
    }

    /// `next_slot` is where the requester's next message will go.
    pub(super) fn end_for_withdrawal(&mut self, next_slot: u32) {
        self.withdrawn_until = Some(next_slot);
        if self.goes_on() {
            self.give_up();
        }
    }

    /// Ends a stream or an invitation that has come to nothing.
    pub(super) fn give_up(&mut self) {
        if !matches!(self.phase, Phase::Off { .. }) {
            self.end(false);
        }
    }

    #[cold]
    fn end(&mut self, is_in_order: bool) {
        let now = Instant::now();
        let has_paid = match self.phase {
            Phase::On { since, usage } => {
                let lasted = now - since;
                self.messages >= PAYING_MESSAGES
                    && (is_in_order || lasted >= PAYING_TIME)
                    && usage.waited_since(lasted) < lasted / 4
            }
            _ => false,
        };
        self.pause = match has_paid {
            true => Duration::ZERO,
            false => (2 * self.pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
        };
        self.phase = Phase::Off { until: Some(now + self.pause) };
    }
}
