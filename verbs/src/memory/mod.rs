//! Registered memory, local and remote.

mod buffer;
mod copy;
mod dma_buffer;
mod exposed;
mod frozen;
mod local;
mod mapped;
mod number;
mod packed;
mod pool;
mod range;
mod read_sink;
mod regions;
mod registration;
mod remote;
mod sharing;
mod window;

pub use buffer::Buffer;
pub use dma_buffer::DmaBuffer;
pub use exposed::{ExposedMemory, Exposure};
pub use frozen::FrozenBuffer;
pub(crate) use local::sealed::{Local, PostLimits, SgeList, Sgl};
pub use local::{Memory, Sink, Source};
pub use mapped::MappedMemory;
pub use number::Number;
pub(crate) use packed::PackedMemory;
pub use pool::BufferPool;
pub use range::BufferRange;
pub(crate) use read_sink::{ReadSink, ReadSinks};
pub(crate) use regions::DeferredFree;
pub use registration::RegisterError;
pub use remote::RemoteSlice;
pub use window::MemoryWindow;

use std::ops::{Bound, Range, RangeBounds};

/// `range` as offsets into `length` bytes. Panics as slicing does.
#[track_caller]
#[inline]
fn within(range: impl RangeBounds<usize>, length: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => Some(start),
        Bound::Excluded(&start) => start.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.checked_add(1),
        Bound::Excluded(&end) => Some(end),
        Bound::Unbounded => Some(length),
    };
    match (start, end) {
        (Some(start), Some(end)) if start <= end && end <= length => start..end,
        _ => out_of_range(start, end, length),
    }
}

#[cold]
#[track_caller]
fn out_of_range(start: Option<usize>, end: Option<usize>, length: usize) -> ! {
    let [start, end] = [start, end].map(|bound| bound.unwrap_or(usize::MAX));
    panic!("the range {start}..{end} is not within {length} bytes")
}
