//! The responders that complete on one completion queue, and how a poll finds those with work.
//!
//! A few busy ones are watched: every poll looks at their next slot, so a message costs one cache
//! miss. The others ring the doorbell, so that idle queue pairs cost nothing.

use super::{Driver, Entries};
use crate::local::responder::{Responder, Served};
use crate::shared::doorbell::Doorbell;
use arrayvec::ArrayVec;
use ferroce_driver::WorkCompletion;
use slab::Slab;

const WATCHED: usize = 8;
/// A watched responder that had no message in this many looks is watched no longer.
const SWEEP: u32 = 1 << 14;

#[derive(Default)]
pub(crate) struct Inboxes {
    pub(crate) responders: Slab<Responder>,
    /// Each with whether it had a message since the last sweep.
    watched: ArrayVec<(usize, bool), WATCHED>,
    looks: u32,
    /// The depths of their own receive queues, added up.
    pub(crate) receive_slots: usize,
}

impl Inboxes {
    /// Takes what the first watched responder with messages can deliver straight into `into`. Gives
    /// `None` if they need to be served instead.
    #[inline(always)]
    pub(super) fn skim(&mut self, into: &mut [WorkCompletion]) -> Option<usize> {
        if self.looks % SWEEP == SWEEP - 1 {
            return None;
        }
        self.looks += 1;
        for index in 0..self.watched.len() {
            let (member, busy) = &mut self.watched[index];
            // SAFETY: `remove` takes a responder off the watch.
            let count = unsafe { self.responders.get_unchecked_mut(*member) }.skim(into)?;
            if count > 0 {
                *busy = true;
                // The others come first next time.
                if index + 1 < self.watched.len() {
                    self.watched[index..].rotate_left(1);
                }
                return Some(count);
            }
        }
        Some(0)
    }

    /// A key was withdrawn, so no check that was made before holds.
    pub(crate) fn forget(&mut self) {
        self.watched.iter().for_each(|&(member, _)| self.responders[member].forget());
    }

    /// Serves every responder that has work, and says what is left.
    #[inline(always)]
    pub(super) fn serve(&mut self, bell: &Doorbell, entries: &mut Entries, by: Driver) -> Served {
        let mut left = Served::All;
        if bell.is_ringing() {
            left = self.answer(bell, entries, by);
        }
        for (member, busy) in &mut self.watched {
            let responder = &mut self.responders[*member];
            if responder.has_message() {
                *busy = true;
                left = left.max(responder.serve(entries, by));
            }
        }
        self.looks = self.looks.wrapping_add(1);
        if self.looks.is_multiple_of(SWEEP) {
            left = left.max(self.sweep(bell));
        }
        left
    }

    #[inline(never)]
    fn answer(&mut self, bell: &Doorbell, entries: &mut Entries, by: Driver) -> Served {
        let mut left = Served::All;
        bell.take(|member| {
            let Some(responder) = self.responders.get_mut(member) else { return };
            if !self.watched.is_full()
                && responder.has_message()
                && !self.watched.iter().any(|&(watched, _)| watched == member)
            {
                self.watched.push((member, true));
                responder.set_watched(true);
            }
            let served = responder.serve(entries, by);
            if served != Served::All {
                bell.ring(member);
            }
            left = left.max(served);
        });
        left
    }

    #[cold]
    fn sweep(&mut self, bell: &Doorbell) -> Served {
        let mut left = Served::All;
        self.watched.retain(|(member, busy)| {
            let (keep, responder) = (std::mem::take(busy), &mut self.responders[*member]);
            if !keep {
                responder.forget();
                responder.set_watched(false);
                // A sender that still saw it watched did not ring.
                if responder.has_message() {
                    bell.ring(*member);
                    left = Served::More;
                }
            }
            keep
        });
        left
    }

    pub(crate) fn remove(&mut self, member: usize, receive_depth: u32) {
        self.receive_slots -= receive_depth as usize;
        self.watched.retain(|(watched, _)| *watched != member);
        self.responders.remove(member);
    }
}
