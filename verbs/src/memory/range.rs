//! A buffer of which a request uses only a part.

use super::Buffer;
use super::registration::Segment;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::slice;

/// A [`Buffer`] of which a request uses only [a range](Buffer::range). A `BufferRange` dereferences
/// to the bytes of the range.
pub struct BufferRange {
    pub(super) segment: Segment,
    pub(super) whole: Box<Buffer>,
}

impl BufferRange {
    /// The whole buffer.
    pub fn into_buffer(self) -> Buffer {
        *self.whole
    }
}

impl Deref for BufferRange {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes lie in `whole`, which is not used while the range exists.
        unsafe { slice::from_raw_parts(self.segment.start.as_ptr(), self.segment.length) }
    }
}

impl DerefMut for BufferRange {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.segment.start.as_ptr(), self.segment.length) }
    }
}

impl fmt::Debug for BufferRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BufferRange({} bytes of {:?})", self.len(), self.whole)
    }
}
