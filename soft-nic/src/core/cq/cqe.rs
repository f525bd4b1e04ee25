//! Completion queue entries, the queue in which they wait, and the sink that responders put them in.

use crate::shm::layout::{Control, CqRecord, QpRecord};
use crate::wc_error::WcError;
use ferroce_driver::{CompletionFlags, Departures, Opcode, Operation, QpNumber, WorkCompletion};
use std::collections::{TryReserveError, VecDeque};
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

/// The queue that a request was posted to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::core) enum Origin {
    Send,
    Receive,
    SharedReceive,
    /// A queue that has been reset or destroyed since.
    Gone,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::core) struct Cqe {
    pub(in crate::core) wr_id: u64,
    pub(in crate::core) qp: QpNumber,
    /// The count of its queue's requests whose slots are free once this CQE is polled, and not sooner.
    pub(in crate::core) retires: u32,
    pub(in crate::core) origin: Origin,
    pub(in crate::core) error: WcError,
    pub(in crate::core) outcome: Outcome,
}

/// What a successful request did.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) length: u32,
    /// The immediate, or the invalidated key.
    pub(in crate::core) extra: u32,
    pub(in crate::core) source: QpNumber,
    pub(in crate::core) operation: u8,
    pub(in crate::core) flags: u8,
    pub(in crate::core) service_level: u8,
    pub(in crate::core) solicited: bool,
}

impl Outcome {
    /// What a receive reports of a message.
    #[inline(always)]
    pub(crate) fn of_message(opcode: Opcode, length: u32, extra: u32, solicited: bool) -> Self {
        let (operation, flags) = match opcode {
            Opcode::WRITE_WITH_IMMEDIATE => (Operation::RECEIVE_WRITE, CompletionFlags::IMMEDIATE),
            Opcode::SEND_WITH_IMMEDIATE => (Operation::RECEIVE, CompletionFlags::IMMEDIATE),
            Opcode::SEND_WITH_INVALIDATE => (Operation::RECEIVE, CompletionFlags::INVALIDATED),
            _ => (Operation::RECEIVE, CompletionFlags::empty()),
        };
        let extra = if flags.is_empty() { 0 } else { extra };
        let (operation, flags) = (operation.0 as u8, flags.bits() as u8);
        Self { length, extra, operation, flags, solicited, ..Self::default() }
    }
}

impl Outcome {
    /// Adds the LID of a datagram's sender. So that a CQE stays small, the LID takes the place of the
    /// service level and the spare byte of the QP number, until [`unpack_slid`] puts the LID right.
    pub(in crate::core) fn with_slid(self, slid: u16) -> Self {
        let [high, service_level] = slid.to_be_bytes();
        Self { source: QpNumber(self.source.0 | u32::from(high) << 24), service_level, ..self }
    }
}

/// Finishes a completion of a device that has LIDs.
pub(crate) fn unpack_slid(done: &mut WorkCompletion) {
    done.slid = u16::from_be_bytes([(done.src_qp.0 >> 24) as u8, std::mem::take(&mut done.sl)]);
    done.src_qp.0 &= QpNumber::MAX.0;
}

impl Cqe {
    /// An error notifies as a solicited completion does.
    #[inline(always)]
    fn notify_level(&self) -> u32 {
        CqRecord::notify_level(self.outcome.solicited || self.error != WcError::NONE)
    }

    /// Hands the CQE to the program. `record` is that of the CQE's QP.
    #[inline(always)]
    fn report(&self, record: &QpRecord, into: &mut WorkCompletion) {
        let Self { wr_id, qp, retires, origin, error, outcome } = *self;
        into.wr_id = wr_id;
        into.status = error.status();
        into.vendor_err = error.cause as u32;
        into.operation = Operation(outcome.operation.into());
        into.byte_len = outcome.length;
        into.extra = outcome.extra;
        into.qp_num = qp;
        into.src_qp = outcome.source;
        into.flags = CompletionFlags::from_bits_retain(outcome.flags.into());
        into.sl = outcome.service_level;
        (into.pkey_index, into.slid, into.dlid_path_bits) = (0, 0, 0);
        // Release pairs with the poster's acquire: the slots are no longer read.
        match origin {
            Origin::Send => record.sends.retired.store(retires, Release),
            Origin::Receive => record.receives.retired.store(retires, Release),
            Origin::SharedReceive | Origin::Gone => {}
        }
    }
}

/// The CQEs that wait to be polled.
#[derive(Default)]
pub(super) struct CqeQueue {
    /// The CQEs from `head` on. An empty queue starts again at the front, where the cache is warm.
    /// The vector has room for twice the capacity, so that CQEs rarely have to be moved to the front.
    cqes: Vec<Cqe>,
    head: usize,
    /// While the vector is shorter than this, the next CQE surely fits.
    limit: usize,
    capacity: usize,
    pub(super) is_overrun: bool,
    /// The notify levels of the CQEs that were added since `take_notify_level`, as bits.
    notify_levels: u32,
    /// The position of the vector's first CQE. Positions count all the CQEs that the queue has held.
    passed: u64,
    /// The CQEs before this position had been added when the CQ last notified.
    notified: u64,
    /// For a CQ that has timestamps. Each time is that of the CQEs before its position, back to the
    /// previous entry's position.
    stamps: VecDeque<(u64, Duration)>,
}

impl CqeQueue {
    pub(super) fn resize(&mut self, capacity: usize) -> Result<(), TryReserveError> {
        self.cqes.try_reserve_exact((2 * capacity).saturating_sub(self.cqes.len()))?;
        (self.capacity, self.limit) = (capacity, 0);
        Ok(())
    }

    pub(super) fn lift_capacity(&mut self) {
        (self.capacity, self.limit) = (usize::MAX / 2, 0);
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.cqes.len() - self.head
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline(always)]
    pub(super) fn push(&mut self, cqe: Cqe) {
        if self.cqes.len() < self.limit || self.make_room_or_overrun() {
            self.cqes.push(cqe);
        }
        self.notify_levels |= cqe.notify_level();
    }

    #[inline(always)]
    pub(super) fn extend(&mut self, cqes: impl ExactSizeIterator<Item = Cqe>) {
        if self.cqes.len() + cqes.len() > self.limit && !self.make_room_for(cqes.len()) {
            return self.push_each(cqes);
        }
        let mut levels = 0;
        #[expect(clippy::manual_inspect, reason = "`Vec::extend` trusts the length of a `Map`")]
        self.cqes.extend(cqes.map(|cqe| {
            levels |= cqe.notify_level();
            cqe
        }));
        self.notify_levels |= levels;
    }

    #[cold]
    fn push_each(&mut self, cqes: impl Iterator<Item = Cqe>) {
        cqes.for_each(|cqe| self.push(cqe));
    }

    fn drop_polled(&mut self) {
        self.passed += self.head as u64;
        self.cqes.drain(..std::mem::take(&mut self.head));
    }

    /// The position of the next CQE to be added.
    fn end(&self) -> u64 {
        self.passed + self.cqes.len() as u64
    }

    /// Records that the CQ notifies now, for all the CQEs that it holds.
    pub(super) fn mark_notified(&mut self) {
        self.notified = self.end();
    }

    /// Has the waiting CQEs that came after the last notification count as newly added.
    pub(super) fn renew_unnotified(&mut self) {
        let first = self.head.max(self.notified.saturating_sub(self.passed) as usize);
        self.notify_levels |=
            self.cqes[first..].iter().fold(0, |levels, cqe| levels | cqe.notify_level());
    }

    /// Gives the time `now` to the CQEs that have no time yet.
    pub(super) fn stamp(&mut self, now: Duration) {
        let polled = self.passed + self.head as u64;
        while self.stamps.pop_front_if(|(end, _)| *end < polled).is_some() {}
        if self.stamps.back().is_none_or(|(end, _)| *end < self.end()) {
            self.stamps.push_back((self.end(), now));
        }
    }

    /// The time of the CQE that was polled last.
    pub(super) fn last_stamp(&self) -> Option<Duration> {
        let polled = self.passed + self.head as u64;
        self.stamps.iter().find(|(end, _)| *end >= polled).map(|(_, time)| *time)
    }

    /// Moves `limit` past the room that polls have freed, and says whether `count` more CQEs fit.
    #[cold]
    fn make_room_for(&mut self, count: usize) -> bool {
        if self.head >= self.capacity {
            self.drop_polled();
        }
        self.limit = self.head + self.capacity;
        self.len() + count <= self.capacity
    }

    #[cold]
    fn make_room_or_overrun(&mut self) -> bool {
        let fits = self.make_room_for(1);
        if !fits {
            self.overrun();
        }
        fits
    }

    /// An overrun notifies an armed CQ, as a failed completion does.
    pub(super) fn overrun(&mut self) {
        self.is_overrun = true;
        self.notify_levels |= CqRecord::ARMED_SOLICITED;
    }

    /// The lowest level of arming at which the CQEs added since the last call notify, if any were added.
    #[inline(always)]
    pub(super) fn take_notify_level(&mut self) -> Option<u32> {
        match std::mem::take(&mut self.notify_levels) {
            0 => None,
            levels => Some(levels & levels.wrapping_neg()),
        }
    }

    /// Drops the CQEs of a QP's own queues. The CQEs of an SRQ stay, because nothing else would give
    /// their buffers back. A device with `departures` drops more, or less.
    pub(super) fn purge(&mut self, qp: QpNumber, departures: Departures) {
        if departures.contains(Departures::KEEPS_CQES) {
            return self
                .cqes
                .iter_mut()
                .filter(|cqe| cqe.qp == qp)
                .for_each(|cqe| cqe.origin = Origin::Gone);
        }
        self.drop_polled();
        self.limit = 0;
        let keeps_shared = !departures.contains(Departures::DELETES_SHARED_CQES);
        let stays =
            |cqe: &Cqe| cqe.qp != qp || (cqe.origin == Origin::SharedReceive && keeps_shared);
        let Self { cqes, passed, notified, stamps, .. } = self;
        let kept_before = |position: u64| {
            let earlier = &cqes[..position.saturating_sub(*passed) as usize];
            position - earlier.iter().filter(|cqe| !stays(cqe)).count() as u64
        };
        stamps
            .iter_mut()
            .map(|(end, _)| end)
            .chain([notified])
            .for_each(|position| *position = kept_before(*position));
        cqes.retain(stays);
    }

    pub(super) fn drain(&mut self, control: &Control, into: &mut Vec<(WorkCompletion, bool)>) {
        while let Some(is_solicited) = self.cqes.get(self.head).map(|cqe| cqe.outcome.solicited) {
            let mut one = [WorkCompletion::default()];
            self.take(control, &mut one);
            into.push((one[0], is_solicited));
        }
    }

    #[inline(always)]
    pub(super) fn take(&mut self, control: &Control, into: &mut [WorkCompletion]) -> usize {
        let count = into.len().min(self.len());
        for (completion, cqe) in into.iter_mut().zip(&self.cqes[self.head..]) {
            cqe.report(control.qp(cqe.qp), completion);
        }
        self.head += count;
        if self.head == self.cqes.len() {
            self.passed += self.head as u64;
            self.cqes.clear();
            (self.head, self.limit) = (0, self.capacity);
        }
        count
    }
}

/// Where responders put their CQEs: into the array of a poll while that has room, and then into the
/// CQ's queue.
pub(crate) struct CqeSink<'a> {
    queue: &'a mut CqeQueue,
    /// The array is empty unless the queue was.
    polled: &'a mut [WorkCompletion],
    pub(super) count: usize,
}

impl<'a> CqeSink<'a> {
    #[inline(always)]
    pub(super) fn new(queue: &'a mut CqeQueue, polled: &'a mut [WorkCompletion]) -> Self {
        Self { queue, polled, count: 0 }
    }

    #[inline(always)]
    pub(in crate::core) fn push(&mut self, record: &QpRecord, cqe: Cqe) {
        match self.polled.get_mut(self.count) {
            Some(completion) => {
                cqe.report(record, completion);
                self.count += 1;
            }
            None => self.queue.push(cqe),
        }
    }

    /// Whether a poll has all that it asked for. The responder may then leave its further messages
    /// for the next poll, which is sure to look at that responder again.
    #[inline(always)]
    pub(crate) fn is_poll_satisfied(&self) -> bool {
        self.count != 0 && self.count == self.polled.len()
    }

    /// Whether a poll would have anything to return.
    pub(crate) fn has_cqes(&self) -> bool {
        self.count + self.queue.len() != 0
    }
}
