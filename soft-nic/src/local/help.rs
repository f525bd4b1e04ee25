//! Has both processes copy a large send into the program's own memory, which is twice as fast as one
//! copy by system call.
//!
//! The requester offers the second half in a message, and copies the first. A target that polls
//! claims the offer, and fetches that half. If none has by the time that the first half is done, the
//! requester takes the offer back. An offer ends no receive: only the message after it does, once all
//! has landed. So whatever goes wrong, the send can start again behind it.

use super::direct::Obstacle;
use super::link::Link;
use super::message::Flags;
use super::visitors::Visitor;
use crate::os::{CopyError, Direction, RegionId};
use crate::queue_pair::Qp;
use crate::queue_pair::receiver::Receiver;
use crate::shared::key_table::Place;
use crate::shared::ring::Slot;
use crate::spans::Spans;
use crate::spin_lock::Backoff;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

/// Below this, the second system call costs more than it saves.
const LEAST_BYTES: usize = 64 << 10;
/// A larger send is shared in parts of this size, so that no poll takes long.
const PART_BYTES: usize = 2 << 20;
/// A target that takes longer than this over its half has lost its processor.
const PATIENCE: Duration = Duration::from_millis(2);

// Word 0 of the slot has the offset and the length, word 1 the address, and this word the state.
const STATE: usize = 2;
/// The source's region, or zero for the library's memory.
const REGION: usize = 3;
const OFFERED: u64 = 1;
const CLAIMED: u64 = 2;
const FETCHED: u64 = 3;
const NOT_FETCHED: u64 = 4;

impl Link {
    /// Copies `part` of a send to `place`, which is the target's own memory.
    ///
    /// # Safety
    /// As for `kernel_copy`.
    pub(super) unsafe fn copy_with_help(
        &mut self,
        qp: &Qp,
        from: &Spans,
        part: Range<usize>,
        place: Place,
    ) -> Result<(), Obstacle> {
        let copy = |link: &mut Self, range: Range<usize>| {
            let address = place.address.wrapping_add((range.start - part.start) as u64);
            // SAFETY: passed on from the caller.
            unsafe {
                link.kernel_copy(qp, Direction::ToPeer, from, range, Place { address, ..place })
            }
        };
        for start in part.clone().step_by(PART_BYTES) {
            let end = part.end.min(start + PART_BYTES);
            // The target starts later.
            let middle = end - (end - start).saturating_sub(LEAST_BYTES / 8) / 2 / 64 * 64;
            let offered = self.producer.next();
            if end - start < LEAST_BYTES || !self.offer(from, middle..end) {
                copy(self, start..end)?;
                continue;
            }
            copy(self, start..middle)?;
            if !is_fetched(&offered.slot(&self.inbox.slots).words[STATE])? {
                copy(self, middle..end)?;
            }
        }
        Ok(())
    }

    /// Offers `half`, if that is one run and the target has been keeping up with its messages.
    fn offer(&mut self, from: &Spans, half: Range<usize>) -> bool {
        let (next, mut runs) = (self.producer.next(), from.part(half.start, half.len()));
        let whole = runs.next().filter(|run| run.length == half.len());
        let unserved = next.slot.wrapping_sub(self.inbox.head.replies.progress.get().slot);
        let may_help = unserved <= 2 && self.door.face.watched.load(Relaxed) != 0;
        let Some(run) = whole.filter(|_| may_help && self.reserve_slot()) else {
            return false;
        };
        let slot = next.slot(&self.inbox.slots);
        slot.set_pair(0, half.start as u32, half.len() as u32);
        slot.words[1].store(run.start as u64, Relaxed);
        slot.words[REGION].store(run.region.map_or(0, RegionId::get).into(), Relaxed);
        slot.words[STATE].store(OFFERED, Relaxed);
        self.producer.publish_in(slot, Flags::OFFER.bits(), None);
        true
    }
}

/// Takes an offer back, or waits for the target that has claimed it.
fn is_fetched(state: &AtomicU64) -> Result<bool, Obstacle> {
    let (mut backoff, mut since) = (Backoff::default(), None);
    // Acquire pairs with the release in `fetch`: the source has been read.
    let mut now =
        state.compare_exchange(OFFERED, NOT_FETCHED, Acquire, Acquire).unwrap_or_else(|now| now);
    while now == CLAIMED {
        if since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return Err(Obstacle::Relay);
        }
        backoff.pause();
        now = state.load(Acquire);
    }
    Ok(now == FETCHED)
}

/// The target's part. It puts the bytes where its own record of the next receive says.
#[inline(never)]
pub(super) fn fetch(receiver: &mut Receiver, Visitor { peer, .. }: &Visitor, slot: &Slot) {
    let state = &slot.words[STATE];
    let Some(process) = peer.copy_target() else { return };
    if state.compare_exchange(OFFERED, CLAIMED, Relaxed, Relaxed).is_err() {
        return;
    }
    let ((offset, length), mut into) = (slot.pair(0), Spans::default());
    let remote = [[peer.identity.guard, 1], [slot.words[1].load(Relaxed), length.into()], [0, 0]];
    let (offset, length) = (offset as usize, length as usize);
    let region = RegionId::new(slot.words[REGION].load(Relaxed) as u32);
    let mut copy = || {
        receiver.claim().then_some(())?;
        receiver.find(offset + length, &mut into).ok()?;
        let remote = remote.map(|iovec| iovec.map(AtomicU64::new));
        // SAFETY: those bytes are in a posted receive, whose keys have just been checked.
        unsafe {
            let _guard = into.guard(offset, length)?;
            let _pass =
                peer.control().copy_gate.enter(receiver.qp.nic.this.identity.slot, region)?;
            Some(process.copy(Direction::FromPeer, &into, offset, length, &remote))
        }
    };
    let copied = copy();
    if copied == Some(Err(CopyError::Forbidden)) {
        peer.forbid_copies();
    }
    let is_fetched = copied == Some(Ok(()));
    receiver.qp.record.receives.kernel_copies.add(is_fetched.into());
    state.store(if is_fetched { FETCHED } else { NOT_FETCHED }, Release);
}
