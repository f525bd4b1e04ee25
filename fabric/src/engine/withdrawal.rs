//! Takes an operation away from a call that returns before the operation has ended.
//!
//! The device never accesses a slice: a slice's bytes pass through staging slots. So a slice is safe
//! as soon as the operation no longer refers to it, and an operation with no sink drops whatever
//! still arrives.

use super::{Context, Engine, OpId, Recipient};

impl Engine {
    /// Ends a receive that no message has matched, and returns whether `op` was such a receive.
    pub(crate) fn cancel_recv(&mut self, op: OpId) -> bool {
        let was_posted = self.tagged.unpost(op);
        if was_posted {
            self.operations.complete_one(op);
        }
        was_posted
    }

    /// Lets go of a held operation whose slice has been taken back. The requests in flight complete
    /// unseen, and no more are posted. A message of the program that `op` has matched is left for
    /// another receive.
    #[cold]
    pub(crate) fn withdraw(&mut self, op: OpId, context: Context) {
        if self.forget_expected(op, context) {
            self.operations.complete_one(op);
        } else if !self.cancel_recv(op) {
            if context == Context::Program
                && let Some(envelope) = self.operations[op].outcome.envelope
                && let Some((conn, rts)) = self.operations[op].fin_to.take()
            {
                self.requeue(conn, envelope, rts);
            }
            self.stop_transfer(op);
        }
        self.operations.leave_scope(op);
        self.operations.set_recipient(op, Recipient::Nobody);
        self.run_scheduled();
    }

    /// Drops the segments of the operation's transfer that have not been posted.
    fn stop_transfer(&mut self, op: OpId) {
        let was_queued = self.connections.iter_mut().any(|conn| {
            let queued = conn.transfers.iter().position(|transfer| transfer.op == op);
            let stalled = conn.partial_rts.as_mut().and_then(|partial| partial.take_stalled(op));
            queued.and_then(|index| conn.transfers.remove(index)).or(stalled).is_some()
        });
        if was_queued || self.mapped_read.take_if(|read| read.op == op).is_some() {
            self.complete_one(op);
        }
    }
}
