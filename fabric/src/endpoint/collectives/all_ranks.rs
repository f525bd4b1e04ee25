//! The collectives in which each member hears from every other: barrier, allgather and all-to-all.
//!
//! Small blocks take log n rounds, by Bruck's algorithms. Large blocks take n - 1 rounds, in which
//! each block is sent only once to each member that needs the block.

use super::blocks::Blocks;
use super::{Exchange, LARGE_BLOCK_BYTES, distances, rotated};
use crate::Result;
use crate::memory::SideRef;
use std::ops::Range;

/// Bruck's all-to-all forwards each block up to log n times, so it serves only blocks up to this
/// length, among at least [`BRUCK_MEMBERS`].
const BRUCK_BLOCK_BYTES: usize = 256;
const BRUCK_MEMBERS: usize = 6;
/// A pairwise exchange sends this many blocks before it waits for any. More large blocks than one
/// call may have unfinished would deadlock.
const SENDS_AHEAD: usize = crate::engine::MAX_CACHED_BUFFERS;

impl Exchange<'_, '_> {
    /// A dissemination barrier: each round doubles the number of members that a member has heard from.
    pub(crate) fn barrier(&mut self) -> Result<()> {
        distances(self.size).try_for_each(|distance| {
            self.send(self.after(distance), &[])?;
            self.receive(self.before(distance), &mut [])
        })
    }

    #[inline]
    pub(crate) fn allgather(&mut self, from: &SideRef<'_>, into: &mut [u8]) -> Result<()> {
        let blocks = Blocks::of(from.len());
        if self.size <= 3 {
            (1..self.size).try_for_each(|step| self.send_side(self.before(step), from))?;
            from.read(0, &mut into[blocks.at(self.position)]);
            return self.receive_blocks(into, blocks);
        }
        if from.len() >= LARGE_BLOCK_BYTES {
            from.read(0, &mut into[blocks.at(self.position)]);
            return self.ring_allgather(into, blocks);
        }
        // The blocks collect in the order of the members from this one on, and double in each round.
        from.read(0, &mut into[blocks.at(0)]);
        for distance in distances(self.size) {
            let count = distance.min(self.size - distance);
            self.send(self.before(distance), &into[blocks.span(0..count)])?;
            self.receive(self.after(distance), &mut into[blocks.span(distance..distance + count)])?;
        }
        into.rotate_right(self.position * from.len());
        Ok(())
    }

    /// Each member starts with its own block in `data`, and ends with all blocks.
    pub(super) fn ring_allgather(&mut self, data: &mut [u8], blocks: Blocks) -> Result<()> {
        (1..self.size).try_for_each(|step| {
            self.send(self.after(1), &data[blocks.at(self.before(step - 1))])?;
            self.receive(self.before(1), &mut data[blocks.at(self.before(step))])
        })
    }

    /// `from` and `into` have one block of `block` bytes for each member.
    #[inline]
    pub(super) fn all_to_all(
        &mut self,
        from: &SideRef<'_>,
        into: &mut [u8],
        block: usize,
    ) -> Result<()> {
        let blocks = Blocks::of(block);
        if self.size < BRUCK_MEMBERS || block > BRUCK_BLOCK_BYTES {
            return self.pairwise((from, |to| blocks.at(to)), (into, |from| blocks.at(from)));
        }
        // Block `index` of `held` has `index` members to travel. Each round moves the blocks whose
        // index has one bit set.
        let (size, own) = (self.size, self.position * block);
        let (mut held, mut message) = (rotated(from, own), Vec::new());
        for distance in distances(size) {
            let moved = (0..size).filter(|index| index & distance != 0);
            message.clear();
            moved.clone().for_each(|index| message.extend_from_slice(&held[blocks.at(index)]));
            self.send(self.after(distance), &message)?;
            self.receive(self.before(distance), &mut message)?;
            for (place, index) in moved.enumerate() {
                held[blocks.at(index)].copy_from_slice(&message[blocks.at(place)]);
            }
        }
        for index in 0..size {
            into[blocks.at(self.before(index))].copy_from_slice(&held[blocks.at(index)]);
        }
        Ok(())
    }

    /// In step k, a member sends to the member k places after it, and receives from the member k places
    /// before it. Each side is a buffer, and a function from a position to its block there.
    #[inline(always)]
    pub(super) fn pairwise(
        &mut self,
        (from, sent): (&SideRef<'_>, impl Fn(usize) -> Range<usize>),
        (into, received): (&mut [u8], impl Fn(usize) -> Range<usize>),
    ) -> Result<()> {
        let size = self.size;
        let send = |this: &mut Self, step: usize| {
            let to = this.after(step);
            this.send_side(to, &from.part(sent(to)))
        };
        (1..size.min(1 + SENDS_AHEAD)).try_for_each(|step| send(self, step))?;
        from.read(sent(self.position).start, &mut into[received(self.position)]);
        for step in 1..size {
            let source = self.before(step);
            self.receive(source, &mut into[received(source)])?;
            if step + SENDS_AHEAD < size {
                send(self, step + SENDS_AHEAD)?;
            }
        }
        Ok(())
    }
}
