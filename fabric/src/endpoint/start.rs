//! The steps that all calls share when they start an operation: checking arguments, connecting,
//! waiting for room, and lending the caller's slice to the engine.

use crate::engine::{Awaited, ConnectionId, Context, Engine, OpId, Recipient};
use crate::memory::{RemoteRange, Side, SideRef, StoredSide};
use crate::worker::WorkerGuard;
use crate::{Address, Element, Error, Remote, Result};

impl WorkerGuard<'_> {
    /// The primary connection to `peer`, which is made now if it does not exist.
    #[inline(always)]
    pub(super) fn connection_to(&mut self, peer: Address) -> Result<ConnectionId> {
        self.ready[self.job.endpoint_number(peer)?].map_or_else(|| self.connect(peer, 0), Ok)
    }

    /// The endpoint of `rank` that this endpoint's puts and gets go to.
    #[inline]
    pub(super) fn rma_peer(&self, rank: usize) -> Address {
        Address { rank, endpoint: self.index % self.job.ranks[rank].endpoints }
    }

    /// Connects the lanes that a transfer of `length` bytes can use, and returns their number.
    #[inline]
    pub(super) fn connect_lanes(
        &mut self,
        conn: ConnectionId,
        peer: impl Fn(&Self) -> Address,
        length: usize,
    ) -> Result<usize> {
        let lanes = self.lanes_for(length);
        for lane in self.ready_lane_count(conn)..lanes {
            self.connect(peer(self), lane)?;
        }
        Ok(lanes)
    }

    /// Sends a hello, which the wait repeats until the connection is ready or the peer has failed.
    #[cold]
    pub(super) fn connect(&mut self, peer: Address, lane: usize) -> Result<ConnectionId> {
        let conn = self.get_or_create_connection(peer, lane)?;
        if !self.is_ready(conn) {
            self.send_hello(conn, true);
        }
        self.wait(Awaited::Connection(conn), |engine| {
            engine.is_ready(conn) || engine.check(peer.rank).is_err()
        })?;
        self.check(peer.rank).map(|()| conn)
    }

    /// Waits until `has_room` holds. Fails if `rank` fails first.
    #[inline(always)]
    pub(super) fn wait_on_rank(
        &mut self,
        rank: usize,
        has_room: impl Fn(&Engine) -> bool,
    ) -> Result<()> {
        self.wait(Awaited::Room(rank), |engine| has_room(engine) || engine.check(rank).is_err())?;
        self.check(rank)
    }

    /// Refuses an array of another job, whose keys are not valid in this job's protection domain.
    #[inline(always)]
    pub(super) fn check_side(&self, side: &SideRef<'_>) -> Result<()> {
        match side {
            Side::Array { job_id, .. } => self.check_job(*job_id, "array"),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    pub(super) fn check_job(&self, job_id: u64, what: &str) -> Result<()> {
        if job_id == self.job.id { Ok(()) } else { Err(wrong_job(what)) }
    }

    /// Checks both sides of an operation on a window, and returns the remote range. If the rank is
    /// connected, this also maps the window there for later operations.
    #[inline(always)]
    pub(super) fn resolve_and_map<T: Element>(
        &self,
        remote: Remote<'_, T>,
        side: &SideRef<'_>,
    ) -> Result<RemoteRange> {
        self.check_side(side)?;
        self.check_job(remote.window.local.job_id, "window")?;
        remote
            .resolve(side.len())
            .inspect(|range| self.map_window(&remote.window.state, range.rank))
    }

    /// Fails the call if one of its waits has failed, or if its operation has already failed. The
    /// operation must no longer refer to the call's slice.
    #[inline(always)]
    pub(super) fn check_started(&mut self, op: OpId, waited: Result<()>) -> Result<()> {
        if waited.is_err() {
            self.operations.newest = None;
            self.withdraw(op, Context::Program);
            return waited;
        }
        self.operations[op]
            .outcome
            .error
            .clone()
            .map_or(Ok(()), |error| Err(self.disown(op, error)))
    }

    /// Ends a call that has posted one small work request. Fails if the device has refused the post.
    #[inline(always)]
    pub(super) fn finish_post(&mut self, conn: ConnectionId, op: OpId) -> Result<()> {
        self.check_running().map_err(|error| self.disown(op, error))?;
        self.poll_early(conn);
        Ok(())
    }

    /// The call returns `error`, so nobody else is to be told how the newest operation ends.
    #[cold]
    fn disown(&mut self, op: OpId, error: Error) -> Error {
        self.operations.newest = None;
        self.operations.set_recipient(op, Recipient::Nobody);
        error
    }

    /// Stores `side` in the engine, at `place`, and runs `work`. An array stays there afterwards.
    /// A slice is removed when `work` returns or unwinds, so no thread can reach the slice later.
    #[inline(always)]
    pub(super) fn lend<R>(
        &mut self,
        side: &mut SideRef<'_>,
        place: impl Fn(&mut Engine) -> &mut StoredSide,
        work: impl FnOnce(&mut Self) -> R,
    ) -> R {
        struct Loan<'g, 'w, P: Fn(&mut Engine) -> &mut StoredSide>(&'g mut WorkerGuard<'w>, P);

        impl<P: Fn(&mut Engine) -> &mut StoredSide> Drop for Loan<'_, '_, P> {
            #[inline(always)]
            fn drop(&mut self) {
                let stored = (self.1)(self.0);
                if stored.is_slice() {
                    *stored = StoredSide::EMPTY;
                }
            }
        }

        let loan = Loan(self, place);
        // SAFETY: `side` is borrowed until this function returns, and by then `loan` has dropped a
        // slice. The engine uses a stored slice in place, and never moves one elsewhere.
        *(loan.1)(loan.0) = unsafe { side.erase_lifetime() };
        work(loan.0)
    }

    /// Gives the operation its sink and calls `start`. If the sink is a slice, waits until the
    /// operation has ended. The result is for [`Self::check_started`].
    #[inline(always)]
    pub(super) fn fill_sink(
        &mut self,
        op: OpId,
        sink: &mut SideRef<'_>,
        start: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let is_slice = sink.is_slice();
        self.lend(
            sink,
            |engine| &mut engine.operations[op].local,
            |guard| {
                start(guard)?;
                guard.wait(Awaited::Operation(op), |engine| {
                    !is_slice || engine.operations.has_ended(op)
                })
            },
        )
    }
}

#[cold]
fn wrong_job(what: &str) -> Error {
    Error::invalid(format_args!("the {what} is another job's"))
}
