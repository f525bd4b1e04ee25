//! The collectives that move data from or to a root: broadcast, gather and scatter.
//!
//! Small data follows a binomial tree, in log n rounds. Large blocks of a gather or a scatter go
//! straight between the root and each member, since the root's link is then the limit, and a tree
//! would only copy the blocks again.

use super::blocks::Blocks;
use super::{Exchange, LARGE_BLOCK_BYTES, distances, rotated};
use crate::Result;
use crate::memory::{Side, SideRef};
use std::ops::Range;

/// A member's node in the binomial tree of a root. Nodes are numbered from the root on, and each
/// subtree is a range of nodes.
#[derive(Clone, Copy)]
pub(super) struct Tree {
    root: usize,
    size: usize,
    node: usize,
}

impl Tree {
    #[inline(always)]
    fn position(self, node: usize) -> usize {
        let position = self.root + node;
        if position < self.size { position } else { position - self.size }
    }

    /// The number of nodes in this node's subtree.
    #[inline(always)]
    fn len(self) -> usize {
        let most = if self.node == 0 { self.size } else { 1 << self.node.trailing_zeros() };
        most.min(self.size - self.node)
    }

    /// The parent's position in the group.
    #[inline(always)]
    pub(super) fn parent(self) -> Option<usize> {
        (self.node > 0).then(|| self.position(self.node & (self.node - 1)))
    }

    #[inline(always)]
    pub(super) fn is_leaf(self) -> bool {
        self.len() == 1
    }

    /// Each child's position in the group, and its subtree as a part of this node's subtree. The
    /// nearest child comes first.
    #[inline(always)]
    pub(super) fn children(self) -> impl DoubleEndedIterator<Item = (usize, Range<usize>)> {
        let len = self.len();
        distances(len).map(move |step| (self.position(self.node + step), step..len.min(2 * step)))
    }
}

impl Exchange<'_, '_> {
    #[inline(always)]
    pub(super) fn tree(&self, root: usize) -> Tree {
        let node = if self.position < root { self.size } else { 0 } + self.position - root;
        Tree { root, size: self.size, node }
    }

    /// Whether a gather or a scatter has no use for a tree.
    #[inline(always)]
    fn is_direct(&self, block: usize) -> bool {
        self.size <= 3 || block >= LARGE_BLOCK_BYTES
    }

    /// Large data is scattered and then passed round a ring, so that no member sends more than twice
    /// the data.
    pub(super) fn broadcast(&mut self, root: usize, data: &mut [u8]) -> Result<()> {
        if self.size > 4 && self.has_large_blocks(data.len()) {
            let blocks = Blocks::dividing(data.len(), 1, self.size);
            match self.position == root {
                true => self.send_blocks(&Side::Slice(data), blocks)?,
                false => self.receive(root, &mut data[blocks.at(self.position)])?,
            }
            return self.ring_allgather(data, blocks);
        }
        let tree = self.tree(root);
        tree.parent().map_or(Ok(()), |parent| self.receive(parent, data))?;
        tree.children().rev().try_for_each(|(child, _)| self.send(child, data))
    }

    /// Sends each other member its block.
    #[inline(always)]
    fn send_blocks(&mut self, from: &SideRef<'_>, blocks: Blocks) -> Result<()> {
        (1..self.size).try_for_each(|step| {
            let to = self.after(step);
            self.send_side(to, &from.part(blocks.at(to)))
        })
    }

    /// Receives each other member's block.
    #[inline(always)]
    pub(super) fn receive_blocks(&mut self, into: &mut [u8], blocks: Blocks) -> Result<()> {
        (1..self.size).try_for_each(|step| {
            let from = self.after(step);
            self.receive(from, &mut into[blocks.at(from)])
        })
    }

    /// Only the root uses `into`.
    #[inline]
    pub(super) fn gather(
        &mut self,
        root: usize,
        from: &SideRef<'_>,
        into: &mut [u8],
    ) -> Result<()> {
        let (tree, blocks, block) = (self.tree(root), Blocks::of(from.len()), from.len());
        match tree.parent() {
            None if self.is_direct(block) => {
                from.read(0, &mut into[blocks.at(root)]);
                self.receive_blocks(into, blocks)
            }
            Some(_) if self.is_direct(block) => self.send_side(root, from),
            None => {
                self.gather_subtree(tree, from, into)?;
                into.rotate_right(root * block);
                Ok(())
            }
            Some(parent) if tree.is_leaf() => self.send_side(parent, from),
            Some(parent) => {
                let subtree = &mut vec![0; tree.len() * block];
                self.gather_subtree(tree, from, subtree)?;
                self.send(parent, subtree)
            }
        }
    }

    /// Fills `subtree` with the blocks of this node's subtree, in the order of the nodes.
    fn gather_subtree(&mut self, tree: Tree, own: &SideRef<'_>, subtree: &mut [u8]) -> Result<()> {
        own.read(0, &mut subtree[..own.len()]);
        tree.children().try_for_each(|(child, nodes)| {
            self.receive(child, &mut subtree[Blocks::of(own.len()).span(nodes)])
        })
    }

    /// Only the root uses `from`.
    #[inline]
    pub(super) fn scatter(
        &mut self,
        root: usize,
        from: &SideRef<'_>,
        into: &mut [u8],
    ) -> Result<()> {
        let (tree, blocks, block) = (self.tree(root), Blocks::of(into.len()), into.len());
        let subtree = match tree.parent() {
            None if self.is_direct(block) => {
                self.send_blocks(from, blocks)?;
                from.read(root * block, into);
                return Ok(());
            }
            Some(_) if self.is_direct(block) => return self.receive(root, into),
            None => rotated(from, root * block),
            Some(parent) if tree.is_leaf() => return self.receive(parent, into),
            Some(parent) => {
                let mut subtree = vec![0; tree.len() * block];
                self.receive(parent, &mut subtree)?;
                subtree
            }
        };
        into.copy_from_slice(&subtree[..block]);
        let mut children = tree.children().rev();
        children.try_for_each(|(child, nodes)| self.send(child, &subtree[blocks.span(nodes)]))
    }
}
