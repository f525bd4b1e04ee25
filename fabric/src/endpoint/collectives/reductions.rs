//! The collectives that combine elements: reduce and allreduce.
//!
//! Small data takes log n rounds, in each of which a member combines all of the data. Large data
//! first goes through a reduce-scatter, so that each member sends and combines the data only about once.

use super::blocks::Blocks;
use super::{Exchange, distances};
use crate::memory::Combiner;
use crate::{Element, Op, Result};
use zerocopy::IntoBytes;

impl Exchange<'_, '_> {
    /// Only the root's `data` changes.
    #[inline]
    pub(super) fn reduce<T: Element>(&mut self, root: usize, data: &mut [T], op: Op) -> Result<()> {
        op.check::<T>()?;
        self.reduce_bytes(root, data.as_mut_bytes(), size_of::<T>(), Combiner::new::<T>(op))
    }

    #[inline]
    pub(crate) fn allreduce<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<()> {
        op.check::<T>()?;
        self.allreduce_bytes(data.as_mut_bytes(), size_of::<T>(), Combiner::new::<T>(op))
    }

    #[inline]
    fn reduce_bytes(
        &mut self,
        root: usize,
        data: &mut [u8],
        element: usize,
        how: Combiner,
    ) -> Result<()> {
        let tree = self.tree(root);
        if self.size > 2 && self.has_large_blocks(data.len()) {
            let blocks = Blocks::dividing(data.len(), element, self.size);
            let own = self.reduce_scatter(data, blocks, how)?;
            if self.position != root {
                return self.send(root, &own);
            }
            data[blocks.at(root)].copy_from_slice(&own);
            return self.receive_blocks(data, blocks);
        }
        let combine_children = |this: &mut Self, partial: &mut [u8]| {
            tree.children().try_for_each(|(child, _)| this.combine(child, partial, how))
        };
        match tree.parent() {
            None => combine_children(self, data),
            Some(parent) if tree.is_leaf() => self.send(parent, data),
            Some(parent) => {
                let partial = &mut data.to_vec();
                combine_children(self, partial)?;
                self.send(parent, partial)
            }
        }
    }

    /// Passes each block once round the ring, and returns this member's block of the result.
    fn reduce_scatter(&mut self, data: &[u8], blocks: Blocks, how: Combiner) -> Result<Vec<u8>> {
        let mut partial = data[blocks.at(self.before(1))].to_vec();
        for step in 2..=self.size {
            self.send(self.after(1), &partial)?;
            data[blocks.at(self.before(step))].clone_into(&mut partial);
            self.combine(self.before(1), &mut partial, how)?;
        }
        Ok(partial)
    }

    /// Small data goes by recursive doubling among the largest power of two of members. Each
    /// remaining member hands its data to one of those members, and gets the result back.
    fn allreduce_bytes(&mut self, data: &mut [u8], element: usize, how: Combiner) -> Result<()> {
        let (position, power_of_two) = (self.position, 1 << self.size.ilog2());
        if self.size > 2 && self.has_large_blocks(data.len()) {
            let blocks = Blocks::dividing(data.len(), element, self.size);
            let own = self.reduce_scatter(data, blocks, how)?;
            data[blocks.at(position)].copy_from_slice(&own);
            return self.ring_allgather(data, blocks);
        }
        if position >= power_of_two {
            self.send(position - power_of_two, data)?;
            return self.receive(position - power_of_two, data);
        }
        let extra = Some(position + power_of_two).filter(|extra| *extra < self.size);
        extra.map_or(Ok(()), |extra| self.combine(extra, data, how))?;
        for partner in distances(power_of_two).map(|distance| position ^ distance) {
            self.send(partner, data)?;
            // Both partners put the lower position's value first, so both get the same bits.
            self.combine(partner, data, how.own_first(position < partner))?;
        }
        extra.map_or(Ok(()), |extra| self.send(extra, data))
    }
}
