//! The record of each operation, from its start until its outcome has been reported.
//!
//! A record counts the operation's *outstanding events*: the CQEs, acknowledgements and messages
//! that the operation waits for. Each operation also belongs to a *group*, which flushes and
//! `finish` wait for: the operation's window, or one of two groups for messages. A record is *held*
//! while a handle or a running call may still ask for its outcome.

use super::ConnectionId;
use super::bounce::BouncePool;
use super::rendezvous::Rts;
use crate::completion::{CounterState, Outcome};
use crate::memory::{StoredSide, TargetMemory};
use crate::{Completion, Error, Op, Result};
use std::collections::VecDeque;
use std::mem::{replace, take};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

/// The group of the messages that complete whatever the peer's program does.
pub(crate) const SEND_GROUP: u32 = 0;
/// The group of receives, and of the sends that may wait for a receive: large or deferred messages.
pub(crate) const UNBOUNDED_GROUP: u32 = 1;
/// The lowest window number. A window's number is also the number of its group.
pub(crate) const FIRST_WINDOW: u32 = 2;

/// An index into the records. It is reused once the outcome has been reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OpId(pub(crate) u32);

/// Who is told how an operation ends.
pub(crate) enum Recipient {
    /// The record is held, and keeps the outcome until the holder asks.
    Handle,
    /// The operation's group keeps a failure, for the next flush or for `finish`.
    Group,
    /// Nobody: the call has returned the failure already, or the operation serves a peer.
    Nobody,
    /// The endpoint's completion queue, with this tag.
    Queue(u64),
    Counter(Arc<CounterState>),
}

pub(crate) struct Operation {
    /// The number of outstanding events. The operation has ended when none is left.
    outstanding: u32,
    pub(super) group: u32,
    /// The depth of the operation's scope, or 0 outside any scope.
    pub(super) scope: u32,
    /// The peer. It is `usize::MAX` for a receive from any rank, until that receive is matched.
    pub(super) rank: usize,
    /// The operation's name in errors.
    pub(crate) name: &'static str,
    /// For a send that may wait for its receive: the message's tag.
    pub(super) tag: u64,
    /// For such a send: whether the receiver has discarded the message, whose collective call is abandoned.
    pub(crate) is_discarded: bool,
    /// For a receive: the `key` of the message's header, once that header has arrived.
    pub(crate) key: u32,
    pub(super) recipient: Recipient,
    pub(crate) local: StoredSide,
    /// Whether `local` is a bounce buffer, which returns to the pool when the operation ends.
    pub(crate) has_bounce_buffer: bool,
    /// For a rendezvous read: the connection and the RTS that the `Fin` answers.
    pub(super) fin_to: Option<(ConnectionId, Rts)>,
    /// For a peer's accumulate: the window, the offset and the way in which the bytes read are combined.
    pub(super) reduction: Option<(Arc<TargetMemory>, usize, Op)>,
    pub(crate) outcome: Outcome,
}

impl Operation {
    /// Stores bytes that have been read at `position` of the local side, or reduces them into a window.
    #[inline]
    pub(super) fn deliver(&mut self, position: usize, bytes: &[u8]) {
        match &self.reduction {
            Some((window, offset, op)) => {
                window.apply(offset + position, *op, bytes.into(), &[], &mut [])
            }
            // The call has taken its slice back.
            None if self.local.len() == 0 => {}
            None => self.local.write(position, bytes),
        }
    }
}

/// The counts of a group's operations that have not ended.
#[derive(Default)]
pub(crate) struct PendingOps {
    pub(crate) pending: u32,
    pub(crate) by_rank: Box<[u32]>,
    /// The group's first failure that has not been reported.
    pub(crate) failure: Option<Error>,
    /// The token of a dropped window, which is held until `pending` is zero.
    token: Option<Arc<()>>,
}

/// The state of one open [`Endpoint::scope`](crate::Endpoint::scope).
#[derive(Default)]
pub(crate) struct Scope {
    pub(crate) pending: u32,
    pub(crate) failure: Option<Error>,
}

pub(crate) struct Operations {
    records: Vec<Operation>,
    free: Vec<OpId>,
    /// The operation that the program started last. Its record is held until the next operation
    /// starts, so that dropping a [`Posted`](crate::Posted) needs no lock.
    pub(crate) newest: Option<OpId>,
    groups: Vec<PendingOps>,
    pub(crate) scopes: Vec<Scope>,
    pub(crate) queue: VecDeque<Completion>,
    pub(crate) bounce_buffers: BouncePool,
    ranks: usize,
}

impl Operations {
    pub(super) fn new(ranks: usize, bounce_buffers: BouncePool) -> Self {
        let (records, free, groups, scopes, queue) = Default::default();
        Self { records, free, newest: None, groups, scopes, queue, bounce_buffers, ranks }
    }

    #[inline]
    pub(crate) fn pending_ops(&mut self, group: u32) -> &mut PendingOps {
        if group as usize >= self.groups.len() {
            self.add_groups(group);
        }
        &mut self.groups[group as usize]
    }

    #[cold]
    fn add_groups(&mut self, last: u32) {
        let new = || PendingOps { by_rank: vec![0; self.ranks].into(), ..PendingOps::default() };
        self.groups.resize_with(last as usize + 1, new);
    }

    #[inline(always)]
    fn add_pending(&mut self, group: u32, rank: usize) {
        let group = self.pending_ops(group);
        group.pending += 1;
        group.by_rank.get_mut(rank).into_iter().for_each(|count| *count += 1);
    }

    #[inline(always)]
    fn remove_pending(&mut self, group: u32, rank: usize) {
        let group = &mut self.groups[group as usize];
        group.pending -= 1;
        group.by_rank.get_mut(rank).into_iter().for_each(|count| *count -= 1);
        if group.token.is_some() && group.pending == 0 {
            group.token = None;
        }
    }

    /// Starts an operation of the program, with one outstanding event. It becomes the newest.
    #[inline(always)]
    pub(crate) fn begin(&mut self, name: &'static str, group: u32, rank: usize) -> OpId {
        self.release_newest();
        self.scopes.last_mut().into_iter().for_each(|scope| scope.pending += 1);
        let op = self.open(name, group, rank, self.scopes.len() as u32);
        self.newest = Some(op);
        op
    }

    /// As [`Self::begin`], for a send that may wait for its receive.
    pub(crate) fn begin_unbounded_send(
        &mut self,
        name: &'static str,
        rank: usize,
        tag: u64,
    ) -> OpId {
        let op = self.begin(name, UNBOUNDED_GROUP, rank);
        self[op].tag = tag;
        op
    }

    /// Makes a record for an operation that has succeeded without one. The record becomes the newest.
    pub(crate) fn record_ended(&mut self, outcome: Outcome) {
        let op = self.begin("", SEND_GROUP, usize::MAX);
        self[op].outcome = outcome;
        self.complete_one(op);
    }

    /// Starts an operation that serves a peer, and is never reported to the program.
    pub(super) fn begin_for(&mut self, rank: usize) -> OpId {
        let op = self.open("", UNBOUNDED_GROUP, rank, 0);
        self[op].recipient = Recipient::Nobody;
        op
    }

    /// Starts an operation with one outstanding event. The caller holds the record.
    #[inline(always)]
    pub(crate) fn open(&mut self, name: &'static str, group: u32, rank: usize, scope: u32) -> OpId {
        self.add_pending(group, rank);
        let op = self.free.pop().unwrap_or_else(|| self.add_record());
        let record = &mut self[op];
        (record.name, record.outstanding, record.group, record.scope, record.rank) =
            (name, 1, group, scope, rank);
        op
    }

    #[cold]
    fn add_record(&mut self) -> OpId {
        self.records.push(Operation {
            outstanding: 0,
            group: 0,
            scope: 0,
            rank: 0,
            name: "",
            tag: 0,
            is_discarded: false,
            key: 0,
            recipient: Recipient::Handle,
            local: StoredSide::EMPTY,
            has_bounce_buffer: false,
            fin_to: None,
            reduction: None,
            outcome: Outcome::default(),
        });
        OpId(self.records.len() as u32 - 1)
    }

    /// Stops holding the newest operation, whose handle the program has dropped.
    #[inline(always)]
    pub(crate) fn release_newest(&mut self) {
        if let Some(op) = self.newest.take() {
            self.set_recipient(op, Recipient::Group);
        }
    }

    /// Hands a held operation to `recipient`, who is told at once if the operation has ended.
    #[inline(always)]
    pub(crate) fn set_recipient(&mut self, op: OpId, recipient: Recipient) {
        if self.has_ended(op) { self.report(op, recipient) } else { self[op].recipient = recipient }
    }

    #[inline]
    pub(crate) fn has_ended(&self, op: OpId) -> bool {
        self[op].outstanding == 0
    }

    #[inline]
    pub(crate) fn add_outstanding(&mut self, op: OpId) {
        self[op].outstanding += 1;
    }

    #[inline]
    pub(super) fn has_one_outstanding(&self, op: OpId) -> bool {
        self[op].outstanding == 1
    }

    /// Counts one of the operation's events, and ends the operation after the last.
    #[inline(always)]
    pub(crate) fn complete_one(&mut self, op: OpId) {
        match self[op].outstanding {
            0 => {}
            1 => self.end(op),
            _ => self[op].outstanding -= 1,
        }
    }

    #[inline(always)]
    fn end(&mut self, op: OpId) {
        self.remove_pending(self[op].group, self[op].rank);
        let record = &mut self.records[op.0 as usize];
        (record.outstanding, record.reduction) = (0, None);
        if let Some(scope) = self.scopes.get_mut((record.scope as usize).wrapping_sub(1)) {
            scope.pending -= 1;
            scope.failure = scope.failure.take().or_else(|| record.outcome.error.clone());
        }
        if let StoredSide::Array { memory, .. } = replace(&mut record.local, StoredSide::EMPTY)
            && take(&mut record.has_bounce_buffer)
        {
            self.bounce_buffers.give_back(memory);
        }
        if !matches!(record.recipient, Recipient::Handle) {
            let recipient = replace(&mut record.recipient, Recipient::Handle);
            self.report(op, recipient);
        }
    }

    /// Gives the outcome of an ended operation to `recipient`, and frees the record.
    #[inline(always)]
    fn report(&mut self, op: OpId, recipient: Recipient) {
        let Operation { group, outcome, .. } = &mut self.records[op.0 as usize];
        match (recipient, outcome.error.take()) {
            (Recipient::Handle | Recipient::Nobody, _) | (Recipient::Group, None) => {}
            (Recipient::Group, Some(error)) => {
                _ = self.groups[*group as usize].failure.get_or_insert(error)
            }
            (Recipient::Queue(tag), error) => self
                .queue
                .push_back(Completion { tag, outcome: Outcome { error, ..take(outcome) } }),
            (Recipient::Counter(count), error) => count.add(error),
        }
        (outcome.envelope, outcome.data) = Default::default();
        self.free.push(op);
    }

    /// Frees the record of a held operation that has ended, and returns the outcome.
    #[inline(always)]
    pub(crate) fn take_result(&mut self, op: OpId) -> Result<Outcome> {
        self.free.push(op);
        let mut outcome = take(&mut self[op].outcome);
        outcome.error.take().map_or(Ok(outcome), Err)
    }

    pub(super) fn unfinished(&self) -> impl Iterator<Item = OpId> {
        (0..self.records.len() as u32).map(OpId).filter(|op| !self.has_ended(*op))
    }

    /// Whether no operation on the window at `rank` has yet to end.
    #[inline(always)]
    pub(crate) fn is_flushed(&mut self, window: u32, rank: usize) -> bool {
        self.pending_ops(window).by_rank.get(rank).is_none_or(|count| *count == 0)
    }

    /// Lets an operation continue outside its scope.
    pub(super) fn leave_scope(&mut self, op: OpId) {
        let depth = take(&mut self[op].scope) as usize;
        if !self.has_ended(op)
            && let Some(scope) = self.scopes.get_mut(depth.wrapping_sub(1))
        {
            scope.pending -= 1;
        }
    }

    /// Records `error` as the outcome. The operation still waits for its outstanding events.
    #[cold]
    pub(super) fn set_error(&mut self, op: OpId, error: Error) {
        self[op].outcome.error = Some(error.during(self[op].name));
    }

    /// Ends the operation now, with `error`. No work request or queue may still refer to the
    /// operation.
    #[cold]
    pub(crate) fn fail(&mut self, op: OpId, error: Error) {
        if !self.has_ended(op) {
            self[op].fin_to = None;
            self.set_error(op, error);
            self.end(op);
        }
    }

    pub(super) fn fail_all(&mut self, rank: usize, error: &Error) {
        for op in (0..self.records.len() as u32).map(OpId) {
            if self[op].rank == rank {
                self.fail(op, error.clone());
            }
        }
    }

    /// Records that a message from `rank` has matched the receive, which may have been for any
    /// rank.
    pub(super) fn bind(&mut self, op: OpId, rank: usize) {
        if replace(&mut self[op].rank, rank) != rank {
            self.pending_ops(self[op].group).by_rank[rank] += 1;
        }
    }

    /// Closes the innermost scope, and returns its first failure. The scope's unfinished operations
    /// continue outside any scope.
    pub(crate) fn close_scope(&mut self) -> Result<()> {
        let depth = self.scopes.len() as u32;
        let Scope { pending, failure } = self.scopes.pop().unwrap_or_default();
        if pending > 0 {
            self.records
                .iter_mut()
                .filter(|record| record.scope == depth)
                .for_each(|record| record.scope = 0);
        }
        failure.map_or(Ok(()), Err)
    }

    /// Holds the token until the window's operations have ended, so that the window's number is not
    /// reused before then.
    pub(super) fn on_window_dropped(&mut self, window: u32, token: Arc<()>) {
        let group = self.pending_ops(window);
        group.token = (group.pending > 0).then_some(token);
    }

    /// Whether an operation on any window at `rank` has yet to end.
    pub(crate) fn has_window_operations(&self, rank: usize) -> bool {
        self.groups.iter().skip(FIRST_WINDOW as usize).any(|group| group.by_rank[rank] > 0)
    }

    /// Whether only operations that wait for a peer's program are left.
    pub(crate) fn is_quiescent(&self) -> bool {
        (0..).zip(&self.groups).all(|(index, group)| index == UNBOUNDED_GROUP || group.pending == 0)
    }

    /// Removes a failure from the groups, because a scope has reported that failure.
    pub(crate) fn forget(&mut self, failure: &Error) {
        self.groups.iter_mut().for_each(|group| _ = group.failure.take_if(|kept| kept.is(failure)));
    }

    /// Takes a failure that has not been reported, from any group.
    pub(crate) fn take_failure(&mut self) -> Option<Error> {
        self.groups.iter_mut().find_map(|group| group.failure.take())
    }
}

impl Index<OpId> for Operations {
    type Output = Operation;

    #[inline(always)]
    fn index(&self, op: OpId) -> &Operation {
        &self.records[op.0 as usize]
    }
}

impl IndexMut<OpId> for Operations {
    #[inline(always)]
    fn index_mut(&mut self, op: OpId) -> &mut Operation {
        &mut self.records[op.0 as usize]
    }
}
