//! The send requests that have not completed, and the one place where a send request completes.

use super::address::Address;
use super::backlog::Backlog;
use super::cq::{Cqe, Origin, Outcome};
use super::data_path::DataPath;
use super::key_user::KeyUser;
use super::qp::Qp;
use super::retry::RetryState;
use super::sgl::IoVecs;
use super::window::BIND_TYPE_1;
use super::wqe::Wqe;
use crate::wc_error::WcError;
use arrayvec::ArrayVec;
use ferroce_driver::{Opcode, Operation, SendFlags};

/// The most CQEs that go to the CQ under one hold of its lock.
const CQE_BATCH: usize = 32;

/// The operation that a CQE reports for each opcode. A `match` would jump.
const OPERATIONS: [u8; 32] = {
    let (mut table, mut code) = ([0; 32], 0);
    while code < 32 {
        table[code] = Opcode(code as u32).operation().0 as u8;
        code += 1;
    }
    table[BIND_TYPE_1.0 as usize] = Operation::BIND_WINDOW.0 as u8;
    table
};

/// The part of a CQE that differs between the requests of one send queue.
struct SendCqe {
    wr_id: u64,
    retires: u32,
    length: u32,
    operation: u8,
    error: WcError,
}

pub(crate) struct Outstanding<P: DataPath> {
    pub(super) backlog: Backlog<Address<P>>,
    /// How many requests at the front of the backlog the path has taken.
    pub(super) in_flight: usize,
    /// The count of completed requests, which wraps.
    pub(super) completed: u32,
    pub(super) keys: KeyUser,
    pub(crate) retry: RetryState,
    /// The CQEs that have yet to go to the CQ.
    cqes: ArrayVec<SendCqe, CQE_BATCH>,
}

impl<P: DataPath> Outstanding<P> {
    pub(super) fn new(backlog: Backlog<Address<P>>, keys: KeyUser) -> Self {
        let (retry, cqes) = Default::default();
        Self { backlog, in_flight: 0, completed: 0, keys, retry, cqes }
    }

    #[inline]
    pub(crate) fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Runs `work` on a request in flight. The oldest has the index 0. The request's keys are checked
    /// anew, because its memory may have been deregistered since the lock was last held.
    #[inline(always)]
    pub(crate) fn with_wqe<R>(
        &self,
        qp: &Qp<P>,
        index: usize,
        work: impl FnOnce(Wqe<'_>) -> Result<R, WcError>,
    ) -> Result<R, WcError> {
        let wr = self.backlog.get(index).expect("the request is in flight");
        work(qp.check_wqe(wr, &self.keys, &mut IoVecs::new())?)
    }

    /// Completes the oldest request in flight, which has moved `length` bytes.
    #[inline(always)]
    pub(crate) fn complete_oldest(&mut self, qp: &Qp<P>, length: u32) {
        self.in_flight -= 1;
        // The peer has answered the request, so its CQE need not wait for the end of the batch.
        if self.is_full() {
            self.publish_cqes(qp);
        }
        self.complete_front(qp, Ok(length));
    }

    /// Completes the first request of the backlog, which is not in flight.
    #[inline(always)]
    pub(super) fn complete_front(&mut self, qp: &Qp<P>, result: Result<u32, WcError>) {
        if let Some(request) = self.backlog.pop() {
            self.complete(qp, request, result);
        }
        self.retry.reset();
    }

    /// Completes the oldest request that has not completed. There must be room for its CQE.
    #[inline(always)]
    pub(super) fn complete(
        &mut self,
        qp: &Qp<P>,
        (wr_id, opcode, flags): (u64, Opcode, SendFlags),
        result: Result<u32, WcError>,
    ) {
        self.completed = self.completed.wrapping_add(1);
        let record = &qp.record.sends;
        let operation = || OPERATIONS[opcode.0 as usize % OPERATIONS.len()];
        let (error, operation, length) = match result {
            Ok(length) => {
                record.succeeded.add(1);
                record.bytes.add(length.into());
                if !flags.contains(SendFlags::SIGNALED) {
                    return;
                }
                (WcError::NONE, operation(), length)
            }
            Err(error) => {
                record.errors.add((error != WcError::FLUSHED).into());
                (error, qp.device.failed_operation(operation()), 0)
            }
        };
        let retires = self.completed;
        self.cqes.push(SendCqe { wr_id, retires, length, operation, error });
    }

    #[inline(always)]
    pub(super) fn room_for_cqes(&self) -> u32 {
        self.cqes.remaining_capacity() as u32
    }

    /// Whether `publish_cqes` must come before the next completion.
    #[inline(always)]
    pub(super) fn is_full(&self) -> bool {
        self.cqes.is_full()
    }

    #[inline(always)]
    pub(super) fn publish_cqes(&mut self, qp: &Qp<P>) {
        if !self.cqes.is_empty() {
            let (number, origin) = (qp.number, Origin::Send);
            qp.send_cq.push(self.cqes.iter().map(
                move |&SendCqe { wr_id, retires, length, operation, error }| {
                    let outcome = Outcome { operation, length, ..Outcome::default() };
                    Cqe { wr_id, qp: number, retires, origin, error, outcome }
                },
            ));
            self.cqes.clear();
        }
    }
}
