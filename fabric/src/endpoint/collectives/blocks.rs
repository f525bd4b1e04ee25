//! How a buffer is divided into one block for each member.

use std::ops::Range;

/// Blocks of whole elements, whose lengths differ by at most one element.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    /// The bytes of a short block.
    short: usize,
    /// How many blocks, from the first on, have one more element.
    long_blocks: usize,
    element: usize,
}

impl Blocks {
    /// Blocks of `bytes` bytes each.
    #[inline(always)]
    pub(super) fn of(bytes: usize) -> Self {
        Self { short: bytes, long_blocks: 0, element: 0 }
    }

    /// Divides `bytes` bytes of elements of `element` bytes into `count` blocks.
    pub(super) fn dividing(bytes: usize, element: usize, count: usize) -> Self {
        let len = bytes / element;
        Self { short: len / count * element, long_blocks: len % count, element }
    }

    /// The bytes of the blocks at `positions`.
    #[inline(always)]
    pub(super) fn span(self, positions: Range<usize>) -> Range<usize> {
        let start =
            |position: usize| position * self.short + position.min(self.long_blocks) * self.element;
        start(positions.start)..start(positions.end)
    }

    #[inline(always)]
    pub(super) fn at(self, position: usize) -> Range<usize> {
        self.span(position..position + 1)
    }
}
