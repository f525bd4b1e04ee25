//! Puts and gets, which the target's processor has no part in.

use super::issue::Borrowed;
use crate::engine::{INLINE_BYTES, LinkId, Ticket, Transfer};
use crate::memory::{Far, Local};
use crate::station::Turn;
use crate::{Element, Endpoint, Posted, Remote, Result, Sink, Source};
use ferroce::raw::Opcode;

const PUT: &str = "put";
const GET: &str = "get";

impl Endpoint {
    /// Copies `from` into a window. It has completed when the elements are there.
    #[inline(always)]
    pub fn put<T: Element>(
        &mut self,
        from: impl Source<T>,
        to: Remote<'_, T>,
    ) -> Result<Posted<'_, ()>> {
        let started = self.station.turn().put(&from.side().0, to);
        self.posted(PUT, started, drop)
    }

    /// Fills `into` from a window.
    #[inline]
    pub fn get<T: Element>(
        &mut self,
        from: Remote<'_, T>,
        into: impl Sink<T>,
    ) -> Result<Posted<'_, ()>> {
        let started = self.station.turn().get(from, &into.side().0);
        self.posted(GET, started, drop)
    }
}

impl Turn<'_> {
    #[inline(always)]
    fn route(&mut self, rank: usize) -> Result<LinkId> {
        self.near[rank].map_or_else(|| self.connect(self.counterpart(rank), 0), Ok)
    }

    #[inline(always)]
    fn put<T: Element>(&mut self, from: &Borrowed<'_>, to: Remote<'_, T>) -> Result<Ticket> {
        let length = from.len();
        if length == 0 || length > INLINE_BYTES || !to.shape.is_solid(length) {
            return self.transfer(Opcode::WRITE, from, self.resolve(to, from)?);
        }
        let far = self.resolve(to, from)?;
        let link = self.route(far.rank)?;
        if !self.has_room(link) {
            self.expect(far.rank, |engine| engine.has_room(link))?;
        }
        self.put_inline(link, from.lend(&mut [0; INLINE_BYTES]), &far)
    }

    #[inline(always)]
    fn get<T: Element>(&mut self, from: Remote<'_, T>, into: &Borrowed<'_>) -> Result<Ticket> {
        self.transfer(Opcode::READ, into, self.resolve(from, into)?)
    }

    #[inline(never)]
    fn transfer(&mut self, opcode: Opcode, local: &Borrowed<'_>, far: Far) -> Result<Ticket> {
        let (Far { window, rank, memory, offset, shape }, length) = (far, local.len());
        let name = if opcode == Opcode::WRITE { PUT } else { GET };
        if length == 0 {
            self.check(rank)?;
            let op = self.operations.begin(name, window, rank);
            self.operations.end_part(op);
            return Ok(Ticket::Newest);
        }
        let link = self.route(rank)?;
        let lanes = self.widen(link, |turn| turn.counterpart(rank), length)?;
        self.expect(rank, |engine| engine.takes_transfers(link))?;
        let op = self.operations.begin(name, window, rank);
        self.operations[op].local = local.keep();
        let (addr, rkey) = (memory.addr() + offset as u64, memory.rkey());
        self.start(link, Transfer { op, opcode, addr, rkey, shape, length, posted: 0, lanes });
        if opcode == Opcode::READ {
            return self.fill(op, local);
        }
        if local.is_slice() {
            self.wait(|engine| !engine.is_posting(link, op));
            self.operations[op].local = Local::EMPTY;
        }
        self.settle(op)
    }
}
