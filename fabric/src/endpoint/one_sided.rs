//! Puts and gets: copies in a mapped window, or else RDMA writes and reads. The target's program takes no part.
//!
//! Shortcut `FABRIC_INLINE_PUT`: a contiguous put of up to [`INLINE_BYTES`] is posted at once as
//! one inline write, with no transfer and no staging slot. Without the shortcut, an 8-byte put and
//! flush takes 17 to 25% longer.

use crate::completion::Ended;
use crate::engine::{Awaited, Direction, INLINE_BYTES, Transfer};
use crate::memory::{RemoteRange, SideRef};
use crate::worker::WorkerGuard;
use crate::{Element, Endpoint, Posted, Remote, Result, Sink, Source};
use ferroce::Shortcuts;

const PUT: &str = "put";
const GET: &str = "get";

impl Endpoint {
    /// Copies `from` into a window. The put has completed when the elements are at the target.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/two_ranks.rs.in")]
    /// let window = endpoint.window::<u32>(4)?;
    /// endpoint.put(&[7, 8], window.at(peer, 1))?.wait()?;
    /// endpoint.barrier()?; // The peer's put has completed too.
    /// assert_eq!(window.local().to_vec(), [0, 7, 8, 0]);
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline(always)]
    pub fn put<T: Element>(
        &mut self,
        from: impl Source<T>,
        to: Remote<'_, T>,
    ) -> Result<Posted<'_, ()>> {
        let mut from = from.side().0;
        if self.mapped.put(&self.worker, &from, to) {
            return self.done(Ended::Done, drop);
        }
        let started = self.mapped.lock(&self.worker, to.rank).put(&mut from, to);
        self.posted(PUT, started, drop)
    }

    /// Fills `into` from a window.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/two_ranks.rs.in")]
    /// let window = endpoint.window::<u32>(3)?;
    /// window.local().write(0, &[1, 2, 3]);
    /// endpoint.barrier()?; // The peer has written its elements too.
    ///
    /// let mut values = [0; 2];
    /// endpoint.get(window.at(peer, 1), &mut values)?.wait()?;
    /// assert_eq!(values, [2, 3]);
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline(always)]
    pub fn get<T: Element>(
        &mut self,
        from: Remote<'_, T>,
        into: impl Sink<T>,
    ) -> Result<Posted<'_, ()>> {
        let mut into = into.side().0;
        if self.mapped.get(&self.worker, from, &mut into) {
            return self.done(Ended::Done, drop);
        }
        let started = self.mapped.lock(&self.worker, from.rank).get(from, &mut into);
        self.posted(GET, started, drop)
    }
}

impl WorkerGuard<'_> {
    #[inline]
    fn put<T: Element>(&mut self, from: &mut SideRef<'_>, to: Remote<'_, T>) -> Result<()> {
        let (target, length) = (self.resolve_and_map(to, from)?, from.len());
        let is_inline = self.job.shortcuts.contains(Shortcuts::FABRIC_INLINE_PUT)
            && (1..=INLINE_BYTES).contains(&length)
            && target.shape.is_contiguous(length);
        if !is_inline {
            return self.transfer(Direction::Write, from, target);
        }
        let conn = self.connection_to(self.rma_peer(target.rank))?;
        self.wait_on_rank(target.rank, |engine| engine.has_room(conn))?;
        let op = self.operations.begin(PUT, target.window, target.rank);
        self.put_inline(conn, from.as_bytes(&mut [0; INLINE_BYTES]), &target, op);
        self.finish_post(conn, op)
    }

    #[inline]
    fn get<T: Element>(&mut self, from: Remote<'_, T>, into: &mut SideRef<'_>) -> Result<()> {
        let target = self.resolve_and_map(from, into)?;
        self.transfer(Direction::Read, into, target)
    }

    #[inline(never)]
    fn transfer(
        &mut self,
        direction: Direction,
        local: &mut SideRef<'_>,
        target: RemoteRange,
    ) -> Result<()> {
        let (RemoteRange { window, rank, memory, offset, shape }, length) = (target, local.len());
        let name = if direction == Direction::Write { PUT } else { GET };
        if length == 0 {
            self.check(rank)?;
            let op = self.operations.begin(name, window, rank);
            self.operations.complete_one(op);
            return Ok(());
        }
        let conn = self.connection_to(self.rma_peer(rank))?;
        let lanes = self.connect_lanes(conn, |guard| guard.rma_peer(rank), length)?;
        self.wait_on_rank(rank, |engine| engine.can_queue_transfer(conn))?;
        let op = self.operations.begin(name, window, rank);
        let (addr, rkey) = (memory.addr() + offset as u64, memory.rkey());
        let transfer = Transfer { op, direction, addr, rkey, shape, length, posted: 0, lanes };
        let waited = if direction == Direction::Read {
            self.fill_sink(op, local, |guard| {
                guard.start_transfer(conn, transfer);
                Ok(())
            })
        } else {
            let is_slice = local.is_slice();
            self.lend(
                local,
                |engine| &mut engine.operations[op].local,
                |guard| {
                    guard.start_transfer(conn, transfer);
                    // A slice has been copied to staging slots once its last segment is posted.
                    guard.wait(Awaited::Operation(op), |engine| {
                        !(is_slice && engine.is_posting(conn, op))
                    })
                },
            )
        };
        self.check_started(op, waited)
    }
}
