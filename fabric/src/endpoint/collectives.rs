//! Calls that the endpoints with one index make together, on every rank and in one order.
//!
//! They are made of tagged messages. The tag is a digest of the call and its number, so that ranks that disagree
//! get an error and not each other's data.

use super::issue::Borrowed;
use crate::engine::{Claim, Context, Filter, OpId};
use crate::station::Turn;
use crate::{Address, Element, Endpoint, Error, ErrorKind, Op, Result};

impl Endpoint {
    /// Returns when every rank has called it. It completes no operation: [`fence`](Self::fence) does.
    pub fn barrier(&mut self) -> Result<()> {
        self.station.turn().barrier("pass the barrier")
    }

    /// Fills `data` on every rank with that of `root`.
    pub fn broadcast<T: Element>(&mut self, root: usize, data: &mut [T]) -> Result<()> {
        let (mut turn, terms) = (self.station.turn(), [root, data.len(), T::CODE.into()]);
        turn.collective("broadcast", &terms, |round| round.broadcast(root, data))
    }

    /// Combines the `data` of all ranks, element by element. Every rank gets the same bits.
    pub fn allreduce<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<()> {
        self.station.turn().allreduce("reduce", 0, data, op)
    }
}

impl<'s> Turn<'s> {
    pub(crate) fn barrier(&mut self, name: &'static str) -> Result<()> {
        self.collective(name, &[], |round| round.barrier())
    }

    /// The ranks must agree on `term` too.
    pub(super) fn allreduce<T: Element>(
        &mut self,
        name: &'static str,
        term: usize,
        data: &mut [T],
        op: Op,
    ) -> Result<()> {
        self.collective(name, &[term, op as usize, data.len(), T::CODE.into()], |round| {
            op.check::<T>()?;
            round.allreduce(data, op)
        })
    }

    fn collective(
        &mut self,
        name: &'static str,
        terms: &[usize],
        work: impl FnOnce(&mut Round<'_, 's>) -> Result<()>,
    ) -> Result<()> {
        let mut digest = crc32fast::Hasher::new();
        self.collectives += 1;
        digest.update(&self.collectives.to_le_bytes());
        digest.update(name.as_bytes());
        digest.update(zerocopy::IntoBytes::as_bytes(terms));
        let (rank, size, tag) = (self.roster.rank, self.roster.size(), digest.finalize().into());
        let mut round = Round { turn: self, name, rank, size, tag, sends: Vec::new() };
        let result = round.check().and_then(|()| work(&mut round)).and_then(|()| round.end_sends());
        round.sends.iter().for_each(|op| round.turn.operations.claim(*op, Claim::Told));
        result.map_err(|error| error.during(name))
    }
}

/// One collective call.
struct Round<'t, 's> {
    turn: &'t mut Turn<'s>,
    name: &'static str,
    rank: usize,
    size: usize,
    tag: u64,
    sends: Vec<OpId>,
}

impl Round<'_, '_> {
    fn address(&self, rank: usize) -> Address {
        Address { rank, endpoint: self.turn.index }
    }

    fn check(&self) -> Result<()> {
        if self.turn.index > 0 {
            (0..self.size)
                .try_for_each(|rank| self.turn.roster.number(self.address(rank)).map(drop))?;
        }
        self.turn.check_all()
    }

    fn send<T: Element>(&mut self, to: usize, data: &[T]) -> Result<()> {
        let ticket = self.turn.send(
            self.name,
            Context::Collective,
            self.address(to),
            self.tag,
            &Borrowed::of(data),
        )?;
        self.sends.extend(self.turn.redeem(ticket));
        Ok(())
    }

    fn receive<T: Element>(&mut self, from: usize, data: &mut [T]) -> Result<()> {
        let op = self.turn.receive(
            self.name,
            Context::Collective,
            Filter { rank: Some(from), tag: None },
            &Borrowed::of_mut(data),
        )?;
        self.turn.operations.newest = None;
        self.turn.wait(|engine| engine.operations.has_ended(op));
        let envelope = self.turn.operations[op].outcome.envelope;
        match (self.turn.conclude(op), envelope) {
            (Ok(_), Some(envelope)) if envelope.tag == self.tag => Ok(()),
            // It is taken, so that its sender does not wait.
            (Err(error), Some(envelope)) if error.kind() == ErrorKind::TooLong => {
                self.receive(from, &mut vec![0u8; envelope.bytes])
            }
            (Err(error), _) => Err(error),
            _ => {
                let cause = format_args!(
                    "rank {from} is in another collective call, or has given this one other arguments"
                );
                Err(Error::new(ErrorKind::Mismatch, cause).blaming(from))
            }
        }
    }

    /// A large message waits for its receiver, which gives up if any rank fails.
    fn end_sends(&mut self) -> Result<()> {
        while let Some(&op) = self.sends.last() {
            self.turn.wait(|engine| engine.operations.has_ended(op) || engine.check_all().is_err());
            if !self.turn.operations.has_ended(op) {
                return self.turn.check_all();
            }
            self.sends.pop();
            self.turn.conclude(op)?;
        }
        Ok(())
    }

    /// The powers of two below `limit`.
    fn distances(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
        (0..limit.next_power_of_two().ilog2()).map(|bit| 1 << bit)
    }

    /// By dissemination: after each round, a rank has heard of twice as many.
    fn barrier(&mut self) -> Result<()> {
        Self::distances(self.size).try_for_each(|distance| {
            self.send::<u8>((self.rank + distance) % self.size, &[])?;
            self.receive::<u8>((self.rank + self.size - distance) % self.size, &mut [])
        })
    }

    /// Down a binomial tree.
    fn broadcast<T: Element>(&mut self, root: usize, data: &mut [T]) -> Result<()> {
        self.turn.roster.member(root)?;
        let size = self.size;
        let place = (self.rank + size - root) % size;
        let reach = if place == 0 { size } else { 1 << place.trailing_zeros() };
        if place != 0 {
            self.receive((place - reach + root) % size, data)?;
        }
        let mut children =
            Self::distances(reach).rev().map(|step| place + step).filter(|child| *child < size);
        children.try_for_each(|child| self.send((child + root) % size, data))
    }

    /// By recursive doubling among a power of two. Each rank beyond has one of those stand in for it.
    fn allreduce<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<()> {
        let (rank, core) = (self.rank, 1 << self.size.ilog2());
        if rank >= core {
            self.send(rank - core, data)?;
            return self.receive(rank - core, data);
        }
        let mut theirs = vec![T::default(); data.len()];
        let mut merge = |round: &mut Self, from: usize, data: &mut [T]| {
            round.receive(from, &mut theirs)?;
            for (ours, &theirs) in data.iter_mut().zip(&theirs) {
                // Both sides put the lower rank first, or zeros and NaNs could differ.
                *ours =
                    if rank < from { ours.combine(op, theirs) } else { theirs.combine(op, *ours) };
            }
            Ok::<_, Error>(())
        };
        let guest = Some(rank + core).filter(|guest| *guest < self.size);
        guest.map_or(Ok(()), |guest| merge(self, guest, data))?;
        for distance in Self::distances(core) {
            self.send(rank ^ distance, data)?;
            merge(self, rank ^ distance, data)?;
        }
        guest.map_or(Ok(()), |guest| self.send(guest, data))
    }
}
