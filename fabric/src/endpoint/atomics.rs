//! The atomics: accumulates, and the operations that are atomic against them. A short atomic on a
//! mapped window is applied at once. Any other is sent as messages, which the target's processor applies.
//!
//! Shortcut `FABRIC_RENDEZVOUS_ACCUMULATE`: if the operands are more than the message credits cover,
//! the target reads them instead, from their array or from a bounce buffer. Without the shortcut, an accumulate of
//! 128 KiB takes at least 3 times as long from an array, and one of 1 MiB twice as long from a slice.

use crate::completion::{Ended, Outcome};
use crate::engine::{CREDIT_WINDOW_BYTES, Header, Kind, MAX_CACHED_BYTES, PAYLOAD_BYTES};
use crate::memory::SideRef;
use crate::worker::WorkerGuard;
use crate::{Element, Endpoint, Error, Op, Posted, Remote, Result, Sink, Source};
use ferroce::Shortcuts;
use zerocopy::IntoBytes;

impl Endpoint {
    /// Combines each element of a window with one of `from`.
    ///
    /// Each element changes atomically against the accumulates and the other three atomics of any
    /// rank. The atomics of one endpoint take effect at a target in the order of the calls.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/two_ranks.rs.in")]
    /// let window = endpoint.window::<f64>(2)?;
    /// endpoint.accumulate(&[0.5, 2.0], window.at(0, 0), Op::Sum)?; // Both ranks add at rank 0.
    /// endpoint.fence(&window)?;
    /// if rank == 0 {
    ///     assert_eq!(window.local().to_vec(), [1.0, 4.0]);
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline(always)]
    pub fn accumulate<T: Element>(
        &mut self,
        from: impl Source<T>,
        to: Remote<'_, T>,
        op: Op,
    ) -> Result<Posted<'_, ()>> {
        const NAME: &str = "accumulate";
        let from = from.side().0;
        if self.mapped.atomic(&self.worker, (&from, to, op), &[], &mut []) {
            return self.done(Ended::Done, drop);
        }
        let started = self.mapped.lock(&self.worker, to.rank).start_accumulate(
            NAME,
            Kind::Accumulate,
            &from,
            to,
            op,
            None,
        );
        self.posted(NAME, started, drop)
    }

    /// As [`accumulate`](Self::accumulate), and fills `old` with the previous values.
    pub fn get_accumulate<T: Element>(
        &mut self,
        from: impl Source<T>,
        to: Remote<'_, T>,
        op: Op,
        old: impl Sink<T>,
    ) -> Result<Posted<'_, ()>> {
        const NAME: &str = "get and accumulate";
        let (from, mut old) = (from.side().0, old.side().0);
        if let SideRef::SliceMut(old) = &mut old
            && old.len() == from.len()
            && self.mapped.atomic(&self.worker, (&from, to, op), &[], old)
        {
            return self.done(Ended::Done, drop);
        }
        let started = self.mapped.lock(&self.worker, to.rank).start_accumulate(
            NAME,
            Kind::Fetch,
            &from,
            to,
            op,
            Some(&mut old),
        );
        self.posted(NAME, started, drop)
    }

    /// Combines one element with `operand`. The result is the element's previous value.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/two_ranks.rs.in")]
    /// let window = endpoint.window::<u64>(1)?;
    /// let next_task = window.at(peer, 0);
    /// assert_eq!(endpoint.fetch_and_op(1, next_task, Op::Sum)?.wait()?, 0);
    /// assert_eq!(endpoint.fetch_and_op(1, next_task, Op::Sum)?.wait()?, 1);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn fetch_and_op<T: Element>(
        &mut self,
        operand: T,
        at: Remote<'_, T>,
        op: Op,
    ) -> Result<Posted<'_, T>> {
        const NAME: &str = "fetch and combine";
        if let Some(ended) = self.fetch_mapped(operand, at, op, &[]) {
            return self.done(ended, fetched);
        }
        let started = self.mapped.lock(&self.worker, at.rank).start_accumulate(
            NAME,
            Kind::Fetch,
            &SideRef::of(&[operand]),
            at,
            op,
            None,
        );
        self.posted(NAME, started, fetched)
    }

    /// Replaces one element with `new` if the element has the bits of `expected`. The result is the
    /// element's previous value.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/two_ranks.rs.in")]
    /// let window = endpoint.window::<u64>(1)?;
    /// let owner = window.at(peer, 0);
    /// assert_eq!(endpoint.compare_and_swap(owner, 0, 7)?.wait()?, 0);
    /// // The element is no longer 0, so the second swap changes nothing.
    /// assert_eq!(endpoint.compare_and_swap(owner, 0, 8)?.wait()?, 7);
    /// assert_eq!(endpoint.fetch_and_op(0, owner, Op::Keep)?.wait()?, 7);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn compare_and_swap<T: Element>(
        &mut self,
        at: Remote<'_, T>,
        expected: T,
        new: T,
    ) -> Result<Posted<'_, T>> {
        if let Some(ended) = self.fetch_mapped(new, at, Op::Replace, expected.as_bytes()) {
            return self.done(ended, fetched);
        }
        let started = self.mapped.lock(&self.worker, at.rank).start_swap(at, [expected, new]);
        self.posted(SWAP, started, fetched)
    }

    #[inline(always)]
    fn fetch_mapped<T: Element>(
        &mut self,
        operand: T,
        at: Remote<'_, T>,
        op: Op,
        expected: &[u8],
    ) -> Option<Ended> {
        let (operands, mut old, size) = ([operand], [0; 8], size_of::<T>());
        let is_done = self.mapped.atomic(
            &self.worker,
            (&SideRef::of(&operands), at, op),
            expected,
            &mut old[..size],
        );
        is_done.then_some(Ended::Fetched(old, size))
    }
}

const SWAP: &str = "compare and swap";

fn fetched<T: Element>(outcome: Outcome) -> T {
    T::read_from_bytes(&outcome.data).expect("the target answers with one element")
}

impl WorkerGuard<'_> {
    #[inline]
    fn start_accumulate<T: Element>(
        &mut self,
        name: &'static str,
        kind: Kind,
        from: &SideRef<'_>,
        to: Remote<'_, T>,
        reduce_op: Op,
        old: Option<&mut SideRef<'_>>,
    ) -> Result<()> {
        reduce_op.check::<T>()?;
        let (target, length) = (self.resolve_and_map(to, from)?, from.len());
        if let Some(old) = &old {
            self.check_side(old)?;
            if old.len() != length {
                let [operands, room] = [length, old.len()].map(|bytes| bytes / size_of::<T>());
                return Err(Error::invalid(format_args!(
                    "there are {operands} operands, and room for {room} old values"
                )));
            }
        }
        let conn = self.connection_to(target.rank.into())?;
        if self.job.shortcuts.contains(Shortcuts::FABRIC_RENDEZVOUS_ACCUMULATE)
            && old.is_none()
            && length > CREDIT_WINDOW_BYTES
            && target.shape.is_contiguous(length)
            && let array = from.contiguous_array()
            && (array.is_some() || length <= MAX_CACHED_BYTES)
        {
            let lanes = self.connect_lanes(conn, |_| target.rank.into(), length)?;
            self.wait_on_rank(target.rank, |engine| engine.can_send_atomic(conn))?;
            let is_in_place = array.is_some();
            let local = array.map_or_else(|| self.bounce_buffer(length), Ok)?;
            let op = self.operations.begin(name, target.window, target.rank);
            (self.operations[op].local, self.operations[op].has_bounce_buffer) =
                (local, !is_in_place);
            let header = Header::new(Kind::AccumulateRts, target.window, target.offset as u64)
                .code(reduce_op as u8);
            match is_in_place {
                true => self.send_rts(conn, header, op, lanes),
                false => self.copy_and_send_rts(conn, header, op, lanes, from),
            }
            return Ok(());
        }
        let op = self.operations.begin(name, target.window, target.rank);
        let send = |guard: &mut Self| {
            let mut sent = 0;
            while sent < length {
                let waited = guard.wait_on_rank(target.rank, |engine| engine.can_send_atomic(conn));
                waited.inspect_err(|_| guard.operations.complete_one(op))?;
                let (offset, run) = target.shape.locate(sent);
                let bytes = run.min(length - sent).min(PAYLOAD_BYTES);
                let header = Header::new(kind, target.window, (target.offset + offset) as u64)
                    .code(reduce_op as u8);
                guard.send_request(conn, header, (op, sent), bytes, |payload| {
                    from.read(sent, payload)
                });
                sent += bytes;
            }
            guard.operations.complete_one(op);
            Ok(())
        };
        let waited = match old {
            Some(old) => self.fill_sink(op, old, send),
            None => send(self),
        };
        self.check_started(op, waited)
    }

    fn start_swap<T: Element>(&mut self, at: Remote<'_, T>, values: [T; 2]) -> Result<()> {
        let target = self.resolve_and_map(at, &SideRef::of(&values[..1]))?;
        let conn = self.connection_to(target.rank.into())?;
        self.wait_on_rank(target.rank, |engine| engine.can_send_atomic(conn))?;
        let header =
            Header::new(Kind::Swap, target.window, target.offset as u64).code(Op::Replace as u8);
        self.start_request(SWAP, target.window, target.rank.into(), header, values.as_bytes())
            .map(drop)
    }
}
