//! Rule S41: a send completes before the peer's answer to it is received.
//!
//! An adapter acknowledges a request before the program behind it can answer, and programs count on
//! that order. On the shared-memory path, the peer sees a request before the request's CQE exists.
//! So the send queue counts its turns, and the QP's responder holds a message back until the turn that
//! may have caused the message is over.

use super::data_path::{DataPath, Requester, Served};
use super::qp::Qp;
use crate::sys::spin_lock::wait_while;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, fence};
use std::time::Duration;

/// How long a datagram waits for a thread that has lost its core in the middle of a post.
const LONGEST_WAIT: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct SendTurns {
    /// Odd during a post or a resumption. Only the holder of the send queue's lock changes it.
    count: AtomicU32,
    /// Whether requests are in flight whose CQEs go to the receive CQ.
    pub(super) shares_cq_in_flight: AtomicBool,
    /// Whether the responder waits for the end of a turn.
    is_awaited: AtomicBool,
}

impl<P: DataPath> Qp<P> {
    /// Runs one turn of the send queue, whose lock the caller holds.
    #[inline(always)]
    pub(super) fn send_turn<R>(&self, turn: impl FnOnce() -> R) -> R {
        let SendTurns { count, is_awaited, .. } = &self.send_turns;
        let before = count.load(Relaxed);
        count.store(before.wrapping_add(1), Relaxed);
        // Pairs, by way of the peer, with the acquire by which the responder has seen the answer.
        fence(Release);
        let result = turn();
        // Pairs with the loads below: the turn's CQEs are in their CQ.
        count.store(count.load(Relaxed).wrapping_add(1), Release);
        // If this misses the responder's store, the responder looks again after `Served::RECHECK`.
        if is_awaited.load(Relaxed) {
            is_awaited.store(false, Relaxed);
            self.call_responder();
        }
        result
    }

    /// Takes the present turn out of the count, because the turn has not looked for replies.
    #[inline(always)]
    pub(super) fn discount_send_turn(&self) {
        self.send_turns.count.store(self.send_turn_number().wrapping_sub(2), Relaxed);
    }

    /// A number that differs from one counted turn to the next.
    #[inline(always)]
    pub(crate) fn send_turn_number(&self) -> u32 {
        self.send_turns.count.load(Relaxed)
    }

    /// For a responder that has seen a message: says when to come back, if the message must wait.
    /// `release_at` is the responder's own, and is `None` at first and after each turn that delivers.
    #[inline(always)]
    pub(crate) fn hold_for_sends(&self, release_at: &mut Option<u32>) -> Option<Served> {
        let count = self.send_turns.count.load(Acquire);
        let is_quiet =
            count.is_multiple_of(2) && !self.send_turns.shares_cq_in_flight.load(Relaxed);
        if is_quiet { None } else { self.hold_for_busy_sends(count, release_at) }
    }

    /// A sender that never pauses must not starve the responder, so the count to wait for is fixed
    /// when the wait begins.
    #[inline(never)]
    fn hold_for_busy_sends(&self, count: u32, release_at: &mut Option<u32>) -> Option<Served> {
        let is_in_turn = !count.is_multiple_of(2);
        let has_replies = self.send_turns.shares_cq_in_flight.load(Relaxed)
            && self.send_queue.try_lock().is_none_or(|queue| queue.requester.has_replies());
        // Only a turn that has yet to begin is sure to read the replies.
        let needed = count.wrapping_add(u32::from(is_in_turn) + 2 * u32::from(has_replies));
        if needed == count
            || release_at.get_or_insert(needed).wrapping_sub(count).cast_signed() <= 0
        {
            return None;
        }
        self.send_turns.is_awaited.store(is_in_turn, Relaxed);
        Some(if is_in_turn { Served::Later } else { Served::More })
    }

    /// For the delivery of a datagram, which holds no CQ's lock and so can wait.
    pub(crate) fn await_send_turn(self: &Arc<Self>) {
        let count = self.send_turns.count.load(Acquire);
        if !count.is_multiple_of(2) {
            wait_while(LONGEST_WAIT, || self.send_turns.count.load(Acquire) == count);
        }
    }
}
