//! Accumulates, and the operations that are atomic against them.

use super::issue::Borrowed;
use crate::engine::{Header, Kind, Outcome, PAYLOAD_BYTES, Ticket, WINDOW_BYTES};
use crate::station::Turn;
use crate::{Element, Endpoint, Error, Op, Posted, Remote, Result, Sink, Source};

impl Endpoint {
    /// Combines each element of a window with one of `from`.
    ///
    /// Each element changes atomically against this and the other three atomic operations of any
    /// rank. Those of one endpoint take effect at a target in the order of the calls.
    pub fn accumulate<T: Element>(
        &mut self,
        from: impl Source<T>,
        to: Remote<'_, T>,
        op: Op,
    ) -> Result<Posted<'_, ()>> {
        const NAME: &str = "accumulate";
        let started =
            self.station.turn().combine(NAME, Kind::Accumulate, &from.side().0, to, op, None);
        self.posted(NAME, started, drop)
    }

    /// As [`accumulate`](Self::accumulate), and fills `old` with the values that were there.
    pub fn get_accumulate<T: Element>(
        &mut self,
        from: impl Source<T>,
        to: Remote<'_, T>,
        op: Op,
        old: impl Sink<T>,
    ) -> Result<Posted<'_, ()>> {
        const NAME: &str = "get and accumulate";
        let started = self.station.turn().combine(
            NAME,
            Kind::Fetch,
            &from.side().0,
            to,
            op,
            Some(&old.side().0),
        );
        self.posted(NAME, started, drop)
    }

    /// Combines one element with `operand`, and gives the value that was there.
    pub fn fetch_and_op<T: Element>(
        &mut self,
        operand: T,
        at: Remote<'_, T>,
        op: Op,
    ) -> Result<Posted<'_, T>> {
        const NAME: &str = "fetch and combine";
        let started =
            self.station.turn().combine(NAME, Kind::Fetch, &Borrowed::of(&[operand]), at, op, None);
        self.posted(NAME, started, fetched)
    }

    /// Replaces one element with `new` if it has the bits of `expected`, and gives the value that
    /// was there.
    pub fn compare_and_swap<T: Element>(
        &mut self,
        at: Remote<'_, T>,
        expected: T,
        new: T,
    ) -> Result<Posted<'_, T>> {
        let started = self.station.turn().swap(at, [expected, new]);
        self.posted(SWAP, started, fetched)
    }
}

const SWAP: &str = "compare and swap";

fn fetched<T: Element>(outcome: Outcome) -> T {
    T::read_from_bytes(&outcome.data).expect("the target answers with one element")
}

impl Turn<'_> {
    #[inline]
    fn combine<T: Element>(
        &mut self,
        name: &'static str,
        kind: Kind,
        from: &Borrowed<'_>,
        to: Remote<'_, T>,
        how: Op,
        old: Option<&Borrowed<'_>>,
    ) -> Result<Ticket> {
        how.check::<T>()?;
        let (far, length) = (self.resolve(to, from)?, from.len());
        if let Some(old) = old {
            self.admit(old)?;
            if old.len() != length {
                let [operands, room] = [length, old.len()].map(|bytes| bytes / size_of::<T>());
                return Err(Error::invalid(format_args!(
                    "there are {operands} operands, and room for {room} old values"
                )));
            }
        }
        let link = self.reach(far.rank.into())?;
        if old.is_none() && length > WINDOW_BYTES && from.is_one_run() && far.shape.is_solid(length)
        {
            let lanes = self.widen(link, |_| far.rank.into(), length)?;
            self.expect(far.rank, |engine| engine.takes_atomics(link))?;
            let op = self.operations.begin(name, far.window, far.rank);
            self.operations[op].local = from.keep();
            let header = Header::new(Kind::Pull, far.window, far.offset as u64).code(how as u8);
            self.offer(link, header, op, lanes);
            return Ok(Ticket::Newest);
        }
        let op = self.operations.begin(name, far.window, far.rank);
        if let Some(old) = old {
            self.operations[op].local = old.keep();
        }
        let mut sent = 0;
        // If the rank fails, so does the operation.
        while sent < length && self.expect(far.rank, |engine| engine.takes_atomics(link)).is_ok() {
            let (offset, run) = far.shape.locate(sent);
            let bytes = run.min(length - sent).min(PAYLOAD_BYTES);
            let header =
                Header::new(kind, far.window, (far.offset + offset) as u64).code(how as u8);
            self.ask(link, header, (op, sent), bytes, |payload| from.read(sent, payload));
            sent += bytes;
        }
        self.operations.end_part(op);
        match old {
            Some(old) => self.fill(op, old),
            None => self.settle(op),
        }
    }

    fn swap<T: Element>(&mut self, at: Remote<'_, T>, values: [T; 2]) -> Result<Ticket> {
        let far = self.resolve(at, &Borrowed::of(&values[..1]))?;
        let link = self.reach(far.rank.into())?;
        self.expect(far.rank, |engine| engine.takes_atomics(link))?;
        let header = Header::new(Kind::Swap, far.window, far.offset as u64).code(Op::Replace as u8);
        self.request(
            SWAP,
            far.window,
            far.rank.into(),
            header,
            zerocopy::IntoBytes::as_bytes(&values),
        )
        .map(|_| Ticket::Newest)
    }
}
