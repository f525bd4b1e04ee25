//! What every call does before and after it starts an operation.

use crate::engine::{Claim, Engine, LinkId, OpId, Ticket};
use crate::memory::{Far, Side};
use crate::station::Turn;
use crate::{Address, Element, Error, Remote, Result};
use ferroce::ExposedMemory;
use std::time::Duration;

const FIRST_HELLO: Duration = Duration::from_millis(10);
const LAST_HELLO: Duration = Duration::from_millis(500);

pub(super) type Borrowed<'a> = Side<&'a ExposedMemory>;

impl Turn<'_> {
    /// The link of lane 0 to `peer`.
    #[inline(always)]
    pub(super) fn reach(&mut self, peer: Address) -> Result<LinkId> {
        self.ready[self.roster.number(peer)?].map_or_else(|| self.connect(peer, 0), Ok)
    }

    /// The endpoint of `rank` that this one's puts and gets go to.
    pub(super) fn counterpart(&self, rank: usize) -> Address {
        Address { rank, endpoint: self.index % self.roster.members[rank].endpoints }
    }

    /// Connects the lanes that a transfer of `length` bytes can use, and says how many.
    #[inline]
    pub(super) fn widen(
        &mut self,
        link: LinkId,
        peer: impl Fn(&Self) -> Address,
        length: usize,
    ) -> Result<usize> {
        let lanes = self.lanes_for(length);
        for lane in self.stripes(link)..lanes {
            self.connect(peer(self), lane)?;
        }
        Ok(lanes)
    }

    #[cold]
    pub(super) fn connect(&mut self, peer: Address, lane: usize) -> Result<LinkId> {
        let (link, mut pause) = (self.link(peer, lane)?, FIRST_HELLO);
        while !self.is_ready(link) {
            self.greet(link, true);
            self.wait_for(pause, |engine| {
                engine.is_ready(link) || engine.check(peer.rank).is_err()
            });
            self.check(peer.rank)?;
            pause = LAST_HELLO.min(2 * pause);
        }
        Ok(link)
    }

    /// Waits for something that depends on `rank`.
    #[inline(always)]
    pub(super) fn expect(&mut self, rank: usize, is_so: impl Fn(&Engine) -> bool) -> Result<()> {
        if !is_so(self) {
            self.wait_for(Duration::MAX, |engine| is_so(engine) || engine.check(rank).is_err());
        }
        self.check(rank)
    }

    /// Keys mean nothing in another job's protection domain.
    #[inline(always)]
    pub(super) fn admit(&self, side: &Borrowed<'_>) -> Result<()> {
        match side {
            Side::Array { job, .. } => self.admit_job(*job, "array"),
            Side::Slice(_) => Ok(()),
        }
    }

    #[inline(always)]
    pub(super) fn admit_job(&self, job: u64, what: &str) -> Result<()> {
        if job == self.roster.job { Ok(()) } else { Err(foreign(what)) }
    }

    #[inline(always)]
    pub(super) fn resolve<T: Element>(
        &self,
        remote: Remote<'_, T>,
        side: &Borrowed<'_>,
    ) -> Result<Far> {
        self.admit(side)?;
        self.admit_job(remote.window.local.job, "window")?;
        remote.resolve(side.len())
    }

    /// The call returns the failure of its operation, if that has failed already.
    #[inline(always)]
    pub(super) fn settle(&mut self, op: OpId) -> Result<Ticket> {
        let Some(error) = &self.operations[op].outcome.error else { return Ok(Ticket::Newest) };
        let error = error.clone();
        self.operations.newest = None;
        self.operations.claim(op, Claim::Told);
        Err(error)
    }

    /// The same, once the operation has filled its sink, if that is the caller's slice.
    #[inline(always)]
    pub(super) fn fill(&mut self, op: OpId, sink: &Borrowed<'_>) -> Result<Ticket> {
        if sink.is_slice() {
            self.wait(|engine| engine.operations.has_ended(op));
        }
        self.settle(op)
    }
}

#[cold]
fn foreign(what: &str) -> Error {
    Error::invalid(format_args!("the {what} is another job's"))
}
