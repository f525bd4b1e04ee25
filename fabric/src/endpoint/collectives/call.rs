//! One collective call: its messages, and what happens when the members' calls differ.
//!
//! The messages have the call's id as their tag, and its signature as their key. A receive takes the
//! sender's next message within the group, so a message of another call is seen, and is an error.

use crate::collective_call::{AbandonCause, Call, CallId, Signature};
use crate::engine::{
    Abandonment, Awaited, Context, Engine, Filter, Header, Kind, MAX_CACHED_BUFFERS, Mode, OpId,
    PAYLOAD_BYTES, Recipient, UNBOUNDED_GROUP,
};
use crate::group::WHOLE_JOB;
use crate::memory::{Combiner, Side, SideRef};
use crate::worker::WorkerGuard;
use crate::{Address, Envelope, Error, ErrorKind, Group, Result};
use smallvec::SmallVec;

/// The state of one collective call. The algorithms name members by their positions in the group.
pub(crate) struct Exchange<'a, 'w> {
    pub(crate) guard: &'a mut WorkerGuard<'w>,
    members: Members<'a>,
    /// This rank's position.
    pub(super) position: usize,
    pub(super) size: usize,
    call: Call,
    /// The sends that wait for their receivers, oldest first, each with the receiver's rank.
    sends: SmallVec<[(OpId, usize); MAX_CACHED_BUFFERS]>,
}

/// The ranks of a group. `None` stands for all of the job's ranks.
#[derive(Clone, Copy)]
struct Members<'a>(Option<&'a [usize]>);

impl Members<'_> {
    #[inline(always)]
    fn rank(self, position: usize) -> usize {
        self.0.map_or(position, |ranks| ranks[position])
    }

    #[inline(always)]
    fn first_failed(self, engine: &Engine) -> Option<usize> {
        engine.failed.iter().copied().find(|rank| self.0.is_none_or(|ranks| ranks.contains(rank)))
    }

    /// Whether the call cannot succeed any more. A member that is alive may have left the call
    /// because of a failed one, so any failed member ends all waits.
    #[inline(always)]
    fn is_doomed(self, engine: &Engine, call: CallId) -> bool {
        self.first_failed(engine).is_some() || engine.collectives.abandonment(call).is_some()
    }
}

impl<'w> WorkerGuard<'w> {
    /// Runs `work` as the next collective call of `group`, or of the whole job. `work` checks the
    /// arguments too, so that the other members learn of a refusal.
    #[inline(always)]
    pub(crate) fn collective<R>(
        &mut self,
        group: Option<&Group>,
        signature: Signature,
        work: impl FnOnce(&mut Exchange<'_, 'w>) -> Result<R>,
    ) -> Result<R> {
        let (id, position, size) = match group {
            None => (WHOLE_JOB, self.job.rank, self.job.size()),
            Some(group) => {
                let position = self.position_in(group);
                let position = position.map_err(|error| error.during(signature.operation()))?;
                (group.id, position, group.size())
            }
        };
        self.worker.has_followed.store(None);
        let (call, members) =
            (self.collectives.begin(id, signature), Members(group.map(Group::ranks)));
        let mut exchange =
            Exchange { guard: self, members, position, size, call, sends: SmallVec::new() };
        let result = exchange.check_members().and_then(|()| work(&mut exchange));
        let result = result.and_then(|result| exchange.end_sends(0).map(|()| result));
        result.map_err(|error| exchange.fail(error))
    }

    fn position_in(&self, group: &Group) -> Result<usize> {
        self.check_job(group.job_id, "group")?;
        let rank = self.job.rank;
        group.position().ok_or_else(|| {
            Error::invalid(format_args!("rank {rank} is not in the group; only members call"))
        })
    }
}

impl Exchange<'_, '_> {
    #[inline(always)]
    fn address(&self, position: usize) -> Address {
        Address { rank: self.members.rank(position), endpoint: self.guard.index }
    }

    /// Fails if a member has failed, or lacks an endpoint with this one's index.
    #[inline(always)]
    fn check_members(&self) -> Result<()> {
        if self.guard.index > 0 {
            (0..self.size).try_for_each(|position| {
                self.guard.job.endpoint_number(self.address(position)).map(drop)
            })?;
        }
        self.members.first_failed(self.guard).map_or(Ok(()), |rank| self.guard.check(rank))
    }

    /// Fails if a member has failed, or has abandoned the call.
    #[inline(always)]
    fn check(&self) -> Result<()> {
        if self.members.is_doomed(self.guard, self.call.id) { Err(self.doom()) } else { Ok(()) }
    }

    #[cold]
    fn doom(&self) -> Error {
        match self.guard.collectives.abandonment(self.call.id) {
            Some(abandonment) => self.error_of(*abandonment),
            None => self.check_members().expect_err("a member has failed"),
        }
    }

    /// The position of the rank `root`.
    #[inline(always)]
    pub(super) fn position_of(&self, root: usize) -> Result<usize> {
        self.guard.job.address_of(root)?;
        let position =
            self.members.0.map_or(Some(root), |ranks| ranks.iter().position(|rank| *rank == root));
        position.ok_or_else(|| {
            Error::invalid(format_args!("the root, rank {root}, is not in the group"))
        })
    }

    /// Starts a send. `data` has been copied when this returns.
    #[inline(always)]
    pub(super) fn send(&mut self, to: usize, data: &[u8]) -> Result<()> {
        self.send_side(to, &Side::Slice(data))
    }

    /// As [`Self::send`], but the receiver reads a large array in place.
    #[inline]
    pub(super) fn send_side(&mut self, to: usize, data: &SideRef<'_>) -> Result<()> {
        self.check()?;
        let (to, Call { id, signature }) = (self.address(to), self.call);
        let header = Header::new(Kind::Eager, signature.0, id.0);
        if let Side::Slice(bytes) = data
            && self.guard.try_send_unrecorded(to, header, bytes)?
        {
            return Ok(());
        }
        // More sends would each need a new bounce buffer.
        self.end_sends(MAX_CACHED_BUFFERS - 1)?;
        self.guard.send(signature.operation(), to, header, data)?;
        let op = self.guard.operations.newest.take().expect("the send has a record");
        self.guard.operations[op].is_discarded = false;
        self.sends.push((op, to.rank));
        Ok(())
    }

    /// Waits until no more than `left` sends are unfinished.
    #[inline(always)]
    fn end_sends(&mut self, left: usize) -> Result<()> {
        while self.sends.len() > left {
            let (op, rank) = self.sends[0];
            self.wait(op, rank)?;
            self.sends.remove(0);
            let is_discarded = self.guard.operations[op].is_discarded;
            self.guard.operations.take_result(op)?;
            if is_discarded {
                return Err(self.await_doom(Awaited::Collective(rank)));
            }
        }
        Ok(())
    }

    /// Waits until the operation with `rank` has ended.
    #[inline(always)]
    fn wait(&mut self, op: OpId, rank: usize) -> Result<()> {
        let (members, id) = (self.members, self.call.id);
        self.guard.wait(Awaited::Collective(rank), |engine| {
            engine.operations.has_ended(op) || members.is_doomed(engine, id)
        })?;
        if self.guard.operations.has_ended(op) { Ok(()) } else { self.check() }
    }

    /// Waits for a message of exactly the length of `into`.
    #[inline]
    pub(super) fn receive(&mut self, from: usize, into: &mut [u8]) -> Result<()> {
        self.receive_into(from, &mut Side::SliceMut(into))
    }

    /// As [`Self::receive`], but combines the message with `own`.
    #[inline]
    pub(super) fn combine(&mut self, from: usize, own: &mut [u8], how: Combiner) -> Result<()> {
        self.receive_into(from, &mut Side::Combined(own, how))
    }

    #[inline]
    fn receive_into(&mut self, from: usize, into: &mut SideRef<'_>) -> Result<()> {
        let (rank, members, Call { id, signature }) =
            (self.members.rank(from), self.members, self.call);
        let (filter, is_large) =
            (Filter { rank: Some(rank), tag: Some(id.0) }, into.len() > PAYLOAD_BYTES);
        let is_futile = |engine: &Engine| is_large || members.is_doomed(engine, id);
        let (wanted, awaited) = ((filter, signature.0), Awaited::Collective(rank));
        let peer = self.address(from);
        self.guard.watch_ring(Some(peer));
        let received = match self.guard.try_blocking_recv(wanted, into, awaited, is_futile) {
            Ok(None) => self.post_receive(rank, filter, into),
            other => other.map(drop),
        };
        self.guard.watch_ring(None);
        received
    }

    #[inline(never)]
    fn post_receive(&mut self, rank: usize, filter: Filter, into: &mut SideRef<'_>) -> Result<()> {
        self.check()?;
        let (length, members, Call { id, signature }) = (into.len(), self.members, self.call);
        let op = self.guard.operations.open(signature.operation(), UNBOUNDED_GROUP, rank, 0);
        let waited = self.guard.lend(
            into,
            |engine| &mut engine.operations[op].local,
            |guard| {
                guard.post_recv(Context::Collective, op, filter, Mode::Collective);
                guard.wait(Awaited::Collective(rank), |engine| {
                    engine.operations.has_ended(op) || members.is_doomed(engine, id)
                })
            },
        );
        if !self.guard.operations.has_ended(op) {
            self.guard.withdraw(op, Context::Collective);
            return waited.and_then(|()| self.check());
        }
        let theirs = Signature(self.guard.operations[op].key);
        let envelope = self.guard.operations.take_result(op)?.envelope;
        let envelope = envelope.expect("the receive has been matched");
        if (envelope.tag, envelope.bytes, theirs) == (id.0, length, signature) {
            return Ok(());
        }
        Err(self.on_difference(envelope, theirs, length))
    }

    /// Abandons the call because of a message that does not fit. `theirs` is zero if the message is
    /// still at its sender.
    #[cold]
    fn on_difference(&mut self, envelope: Envelope, theirs: Signature, length: usize) -> Error {
        let (Envelope { from: Address { rank, .. }, bytes, .. }, id) =
            (envelope, CallId(envelope.tag));
        let (own_rank, Call { id: own_id, signature }) = (self.guard.job.rank, self.call);
        if own_id.is_before(id) {
            return self.await_doom(Awaited::Reason(rank));
        }
        let known = if id == own_id && theirs != signature { theirs } else { Signature(0) };
        let cause = AbandonCause::Differs(rank, known);
        let abandonment = Abandonment { rank: own_rank, signature, cause };
        self.guard.abandon(own_id, abandonment);
        let detail = if id != own_id {
            // Other members may still be in that call.
            self.abandon_and_tell(Call { id, signature: Signature(0) }, cause);
            format!(
                "in collective {}, rank {rank} sent a message that this rank did not expect",
                id.number()
            )
        } else if known == Signature(0) {
            format!("rank {rank} has sent {bytes} bytes, and this rank expects {length}")
        } else {
            return self.error_of(abandonment);
        };
        mismatch(rank, &detail)
    }

    /// For a call that cannot succeed: waits for the notice that has the reason, since messages can
    /// overtake notices.
    #[cold]
    fn await_doom(&mut self, awaited: Awaited<'_>) -> Error {
        let (members, id) = (self.members, self.call.id);
        let waited = self.guard.wait(awaited, |engine| members.is_doomed(engine, id));
        waited.err().unwrap_or_else(|| self.doom())
    }

    /// The error of a call that is abandoned.
    fn error_of(&self, Abandonment { rank, signature, cause }: Abandonment) -> Error {
        let (own_rank, own) = (self.guard.job.rank, self.call.signature);
        let (kind, why) = match cause {
            AbandonCause::Differs(other, theirs) => {
                let calls = [(rank, signature), (other, theirs)];
                let mut differing = calls.into_iter().filter(|(rank, _)| *rank != own_rank);
                let blamed = if other == own_rank { rank } else { other };
                return match differing.find(|(_, call)| *call != own && call.0 != 0) {
                    Some((rank, call)) if call.reads_like(own) => mismatch(
                        rank,
                        &format!(
                            "rank {rank} has called {call} with another root, length or window"
                        ),
                    ),
                    Some((rank, call)) => mismatch(
                        rank,
                        &format!("rank {rank} has called {call}, and this rank {own}"),
                    ),
                    None => mismatch(
                        blamed,
                        &format!("the messages of rank {other} do not fit the call of rank {rank}"),
                    ),
                };
            }
            AbandonCause::InvalidInput => (ErrorKind::Mismatch, "its arguments were refused"),
            AbandonCause::TimedOut => (ErrorKind::TimedOut, "its deadline has passed"),
            AbandonCause::Failed => (ErrorKind::Device, "its call has failed"),
        };
        let cause = format_args!("rank {rank} has abandoned {signature}, as {why}; see its error");
        Error::new(kind, cause).with_rank(rank).following()
    }

    fn abandon_and_tell(&mut self, call: Call, cause: AbandonCause) {
        let Self { members, size, .. } = *self;
        self.guard.abandon_and_tell(call, cause, (0..size).map(|position| members.rank(position)));
    }

    /// Ends a call that has failed. Unless the other members learn of the cause anyway, tells them.
    #[cold]
    fn fail(&mut self, error: Error) -> Error {
        let call = self.call;
        for (op, _) in self.sends.drain(..) {
            self.guard.operations.set_recipient(op, Recipient::Nobody);
        }
        let cause = match (self.guard.collectives.abandonment(call.id), error.kind()) {
            (Some(known), _) => Some(known.cause).filter(|_| known.rank == self.guard.job.rank),
            (None, ErrorKind::RankFailed | ErrorKind::Ended) => None,
            (None, ErrorKind::InvalidInput) => Some(AbandonCause::InvalidInput),
            (None, ErrorKind::TimedOut) => Some(AbandonCause::TimedOut),
            (None, _) => Some(AbandonCause::Failed),
        };
        if let Some(cause) = cause {
            self.abandon_and_tell(call, cause);
        }
        self.guard.worker.note_collective_error(&error);
        error.during(call.signature.operation())
    }
}

fn mismatch(rank: usize, detail: &str) -> Error {
    let cause = format_args!(
        "rank {rank} is in another collective call, or has given this one other arguments: {detail}; all members must make the same calls in the same order"
    );
    Error::new(ErrorKind::Mismatch, cause).with_rank(rank)
}
