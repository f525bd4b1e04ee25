//! This rank's part of a window, as the rank applies its peers' atomics to it.

use super::atomic_flags::TargetFlags;
use super::reduction::{Operands, reduce, update_atomically};
use super::{Element, Op};
use ferroce::ExposedMemory;

pub(crate) struct TargetMemory {
    memory: ExposedMemory,
    element_bytes: usize,
    /// `None` if no other rank can map the window.
    pub(crate) flags: Option<TargetFlags>,
    reduce: fn(&ExposedMemory, usize, Op, Operands<'_>),
    update_atomically: unsafe fn(*mut u8, Op, Operands<'_>, &[u8], &mut [u8]),
}

impl TargetMemory {
    pub(crate) fn new<T: Element>(memory: ExposedMemory, flags: Option<TargetFlags>) -> Self {
        Self {
            memory,
            element_bytes: size_of::<T>(),
            flags,
            reduce: reduce::<T>,
            update_atomically: update_atomically::<T>,
        }
    }

    /// Whether the `length` bytes at `offset` are whole elements of the window.
    #[inline]
    pub(crate) fn has(&self, offset: usize, length: usize) -> bool {
        offset.saturating_add(length) <= self.memory.len()
            && (offset | length) & (self.element_bytes - 1) == 0
    }

    /// Combines the elements from byte `offset` on with `operands`. Unless it is empty, `old` gets the
    /// previous values. Unless `expected` is empty, there is one element, which changes only if it has
    /// those bytes. Panics unless the window `has` the elements.
    pub(crate) fn apply(
        &self,
        offset: usize,
        op: Op,
        operands: Operands<'_>,
        expected: &[u8],
        old: &mut [u8],
    ) {
        assert!(self.has(offset, operands.len()));
        let shown = self.flags.as_ref().map(TargetFlags::show);
        if let Some(None) = shown {
            let start = self.memory.as_ptr().wrapping_add(offset);
            // SAFETY: the elements are in bounds, and are those of the window's type.
            return unsafe { (self.update_atomically)(start, op, operands, expected, old) };
        }
        self.memory.read(offset, old);
        if expected.is_empty() || old == expected {
            (self.reduce)(&self.memory, offset, op, operands);
        }
    }
}
