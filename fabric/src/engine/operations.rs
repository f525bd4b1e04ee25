//! The operations that have not been reported yet, and those who wait for them.

use super::LinkId;
use crate::completion::Count;
use crate::memory::Local;
use crate::memory::reduction::Reducer;
use crate::{Completion, Envelope, Error, Op, Result};
use ferroce::ExposedMemory;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::mem::{replace, take};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

/// The tally of the messages that complete whatever the peer's program does.
pub(crate) const SENT: u32 = 0;
/// The tally of receives, and of the sends that may wait for one: large or deferred messages.
pub(crate) const UNBOUNDED: u32 = 1;
/// A window's number is that of its tally.
pub(crate) const FIRST_WINDOW: u32 = 2;

/// Copies of large messages that are kept for the next, and the largest of them.
const SPARES: usize = 4;
const SPARE_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OpId(pub(crate) u32);

/// Who is told how an operation ends.
pub(crate) enum Claim {
    /// The program has a handle, and may yet ask.
    Held,
    /// Its tally keeps a failure.
    Nobody,
    /// Its call has returned the failure, or it is not the program's.
    Told,
    Queue(u64),
    Counter(Arc<Count>),
}

/// What an operation has brought back.
#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) error: Option<Error>,
    pub(crate) envelope: Option<Envelope>,
    pub(crate) data: SmallVec<[u8; 8]>,
}

pub(crate) struct Operation {
    /// The requests and answers that it waits for. It has ended when none is left.
    parts: u32,
    tally: u32,
    /// Its scope's depth, or 0.
    scope: u32,
    /// Beyond the job, for a receive that any rank may match.
    pub(super) rank: usize,
    /// Its name in errors.
    name: &'static str,
    claim: Claim,
    pub(crate) local: Local,
    /// Whether `local` is a copy that the library has made.
    pub(crate) has_spare: bool,
    /// The sender to tell when a large message has been read, and its operation.
    pub(super) offer: Option<(LinkId, OpId)>,
    /// For a peer's accumulate: how what is read is combined with `local`, which has no gaps.
    pub(super) reduction: Option<(Reducer, Op)>,
    pub(crate) outcome: Outcome,
}

impl Operation {
    /// Takes bytes that have been read.
    #[inline]
    pub(super) fn deliver(&self, position: usize, bytes: &[u8]) {
        match (&self.local, self.reduction) {
            (Local::Array { memory, offset, .. }, Some((reduce, op))) => {
                reduce(memory, offset + position, op, bytes)
            }
            (local, _) => local.write(position, bytes),
        }
    }
}

/// The operations of one window, or of one kind, that have not ended.
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) pending: u32,
    pub(crate) by_rank: Box<[u32]>,
    /// The first that nobody has been told of.
    pub(crate) failure: Option<Error>,
    token: Option<Arc<()>>,
}

#[derive(Default)]
pub(crate) struct Scope {
    pub(crate) pending: u32,
    pub(crate) failure: Option<Error>,
}

pub(crate) struct Operations {
    slots: Vec<Operation>,
    free: Vec<OpId>,
    /// The newest is held until the next starts, so that dropping its handle costs nothing.
    pub(crate) newest: Option<OpId>,
    tallies: Vec<Tally>,
    pub(crate) scopes: Vec<Scope>,
    pub(crate) queue: VecDeque<Completion>,
    spares: Vec<ExposedMemory>,
    ranks: usize,
}

impl Operations {
    pub(super) fn new(ranks: usize) -> Self {
        let (slots, free, tallies, scopes, queue, spares) = Default::default();
        Self { slots, free, newest: None, tallies, scopes, queue, spares, ranks }
    }

    #[inline]
    pub(crate) fn tally(&mut self, tally: u32) -> &mut Tally {
        if tally as usize >= self.tallies.len() {
            self.add_tallies(tally);
        }
        &mut self.tallies[tally as usize]
    }

    #[cold]
    fn add_tallies(&mut self, last: u32) {
        let new = || Tally { by_rank: vec![0; self.ranks].into(), ..Tally::default() };
        self.tallies.resize_with(last as usize + 1, new);
    }

    #[inline(always)]
    pub(super) fn count(&mut self, tally: u32, rank: usize) {
        let tally = self.tally(tally);
        tally.pending += 1;
        tally.by_rank.get_mut(rank).into_iter().for_each(|count| *count += 1);
    }

    #[inline(always)]
    pub(super) fn uncount(&mut self, tally: u32, rank: usize) {
        let tally = &mut self.tallies[tally as usize];
        tally.pending -= 1;
        tally.by_rank.get_mut(rank).into_iter().for_each(|count| *count -= 1);
        if tally.token.is_some() && tally.pending == 0 {
            tally.token = None;
        }
    }

    /// Starts one, with one part.
    #[inline(always)]
    pub(crate) fn begin(&mut self, name: &'static str, tally: u32, rank: usize) -> OpId {
        self.let_go();
        self.scopes.last_mut().into_iter().for_each(|scope| scope.pending += 1);
        let op = self.open(name, tally, rank, self.scopes.len() as u32);
        self.newest = Some(op);
        op
    }

    /// Starts one on behalf of a peer, of which the program hears nothing.
    pub(super) fn begin_for(&mut self, rank: usize) -> OpId {
        let op = self.open("", UNBOUNDED, rank, 0);
        self[op].claim = Claim::Told;
        op
    }

    #[inline(always)]
    fn open(&mut self, name: &'static str, tally: u32, rank: usize, scope: u32) -> OpId {
        self.count(tally, rank);
        let op = self.free.pop().unwrap_or_else(|| self.add_slot());
        let slot = &mut self[op];
        (slot.name, slot.parts, slot.tally, slot.scope, slot.rank) = (name, 1, tally, scope, rank);
        slot.reduction = None;
        op
    }

    #[cold]
    fn add_slot(&mut self) -> OpId {
        self.slots.push(Operation {
            parts: 0,
            tally: 0,
            scope: 0,
            rank: 0,
            name: "",
            claim: Claim::Held,
            local: Local::EMPTY,
            has_spare: false,
            offer: None,
            reduction: None,
            outcome: Outcome::default(),
        });
        OpId(self.slots.len() as u32 - 1)
    }

    /// The program can no longer ask for the newest.
    #[inline(always)]
    pub(crate) fn let_go(&mut self) {
        if let Some(op) = self.newest.take() {
            self.claim(op, Claim::Nobody);
        }
    }

    /// Says who is to be told of one that is held.
    #[inline(always)]
    pub(crate) fn claim(&mut self, op: OpId, claim: Claim) {
        if self.has_ended(op) { self.report(op, claim) } else { self[op].claim = claim }
    }

    #[inline]
    pub(crate) fn has_ended(&self, op: OpId) -> bool {
        self[op].parts == 0
    }

    #[inline]
    pub(crate) fn add_part(&mut self, op: OpId) {
        self[op].parts += 1;
    }

    #[inline]
    pub(super) fn is_last_part(&self, op: OpId) -> bool {
        self[op].parts == 1
    }

    #[inline(always)]
    pub(crate) fn end_part(&mut self, op: OpId) {
        match self[op].parts {
            0 => {}
            1 => self.end(op),
            _ => self[op].parts -= 1,
        }
    }

    #[inline(always)]
    fn end(&mut self, op: OpId) {
        self.uncount(self[op].tally, self[op].rank);
        let slot = &mut self.slots[op.0 as usize];
        slot.parts = 0;
        if let Some(scope) = self.scopes.get_mut((slot.scope as usize).wrapping_sub(1)) {
            scope.pending -= 1;
            scope.failure = scope.failure.take().or_else(|| slot.outcome.error.clone());
        }
        if let Local::Array { memory, .. } = replace(&mut slot.local, Local::EMPTY)
            && take(&mut slot.has_spare)
            && memory.len() <= SPARE_BYTES
        {
            self.spares.truncate(SPARES - 1);
            self.spares.insert(0, memory);
        }
        if !matches!(slot.claim, Claim::Held) {
            let claim = replace(&mut slot.claim, Claim::Held);
            self.report(op, claim);
        }
    }

    #[inline(always)]
    fn report(&mut self, op: OpId, claim: Claim) {
        let Outcome { error, envelope, data } = &self[op].outcome;
        let is_plain = error.is_none() && envelope.is_none() && data.is_empty();
        if matches!(claim, Claim::Nobody) && is_plain {
            self.free.push(op);
        } else {
            self.report_fully(op, claim);
        }
    }

    #[inline(never)]
    fn report_fully(&mut self, op: OpId, claim: Claim) {
        let (tally, outcome) = (self[op].tally, self.take(op));
        match claim {
            Claim::Held | Claim::Told => {}
            Claim::Nobody => {
                let failure = &mut self.tally(tally).failure;
                *failure = failure.take().or(outcome.error);
            }
            Claim::Queue(tag) => self.queue.push_back(Completion { tag, outcome }),
            Claim::Counter(count) => count.add(outcome.error),
        }
    }

    /// Frees one that is held and has ended.
    #[inline]
    pub(crate) fn take(&mut self, op: OpId) -> Outcome {
        self.free.push(op);
        take(&mut self[op].outcome)
    }

    /// Has it end with `error`.
    #[cold]
    pub(super) fn spoil(&mut self, op: OpId, error: Error) {
        self[op].outcome.error = Some(error.during(self[op].name));
    }

    /// Ends it now. Nothing may be left that refers to it.
    #[cold]
    pub(crate) fn fail(&mut self, op: OpId, error: Error) {
        if !self.has_ended(op) {
            self[op].offer = None;
            self.spoil(op, error);
            self.end(op);
        }
    }

    pub(super) fn fail_all(&mut self, rank: usize, error: &Error) {
        for op in (0..self.slots.len() as u32).map(OpId) {
            if self[op].rank == rank {
                self.fail(op, error.clone());
            }
        }
    }

    /// A receive for any rank has been matched by this one.
    pub(super) fn bind(&mut self, op: OpId, rank: usize) {
        if replace(&mut self[op].rank, rank) != rank {
            self.tally(self[op].tally).by_rank[rank] += 1;
        }
    }

    /// Closes the innermost scope. What it has left goes on outside any.
    pub(crate) fn close_scope(&mut self) -> Result<()> {
        let depth = self.scopes.len() as u32;
        let Scope { pending, failure } = self.scopes.pop().unwrap_or_default();
        if pending > 0 {
            self.slots
                .iter_mut()
                .filter(|slot| slot.scope == depth)
                .for_each(|slot| slot.scope = 0);
        }
        failure.map_or(Ok(()), Err)
    }

    /// The window's number may go to another once `token` has been dropped.
    pub(super) fn retire(&mut self, window: u32, token: Arc<()>) {
        let tally = self.tally(window);
        tally.token = (tally.pending > 0).then_some(token);
    }

    /// Whether only operations that wait for a peer's program are left.
    pub(crate) fn is_quiet(&self) -> bool {
        (0..).zip(&self.tallies).all(|(index, tally)| index == UNBOUNDED || tally.pending == 0)
    }

    /// The program has been told of `failure` by a scope.
    pub(crate) fn forget(&mut self, failure: &Error) {
        self.tallies
            .iter_mut()
            .for_each(|tally| _ = tally.failure.take_if(|kept| kept.is(failure)));
    }

    /// A failure that nobody has been told of.
    pub(crate) fn take_failure(&mut self) -> Option<Error> {
        self.tallies.iter_mut().find_map(|tally| tally.failure.take())
    }

    /// Memory of at least that size, and the size to allocate if there is none.
    pub(crate) fn take_spare(&mut self, bytes: usize) -> Result<ExposedMemory, usize> {
        let found = self.spares.iter().position(|spare| spare.len() >= bytes);
        let size = if bytes <= SPARE_BYTES { bytes.next_power_of_two() } else { bytes };
        found.map(|index| self.spares.remove(index)).ok_or(size)
    }
}

impl Index<OpId> for Operations {
    type Output = Operation;

    #[inline(always)]
    fn index(&self, op: OpId) -> &Operation {
        &self.slots[op.0 as usize]
    }
}

impl IndexMut<OpId> for Operations {
    #[inline(always)]
    fn index_mut(&mut self, op: OpId) -> &mut Operation {
        &mut self.slots[op.0 as usize]
    }
}
