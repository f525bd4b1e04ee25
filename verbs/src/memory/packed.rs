//! A [`Memory`] packed into four plain words, for its way through a slot and a completion.
//!
//! The `Memory` enum would be copied through the stack at each step, and the mismatched loads and
//! stores of those copies stall the processor. Plain words stay in registers.
//!
//! With the enum, an 8-byte message on the soft NIC takes 11 to 15% longer when posted alone, and
//! 24 to 37% longer in batches of 32. A post and its poll take about 60 more instructions on an
//! adapter.

use super::registration::{Registration, Segment};
use super::{Buffer, BufferRange, DmaBuffer, ExposedMemory, FrozenBuffer, Memory};
use crate::by_value_arc::ByValueArc;
use ferroce_driver::Error;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::{fmt, slice};

/// The kinds of memory. The kind is stored in the low bits of `head`, which the alignment of a
/// `Registration` leaves free.
const BUFFER: usize = 0;
const FROZEN: usize = 1;
const EXPOSED: usize = 2;
const LIST: usize = 3;
const NONE: usize = 4;
/// A boxed `PackedMemory`, with the error for which the device refused its request. The error is
/// stored here, because a second field with a destructor would move every completion from registers
/// to the stack.
const REFUSED: usize = 5;
const DMA: usize = 6;
/// A range of a buffer. `capacity` is the address of the boxed buffer.
const RANGE: usize = 7;
const KIND: usize = 7;
const _: () = assert!(align_of::<Registration>() > KIND);

/// The fields of a segment or, for a list, the raw parts of a vector.
pub(crate) struct PackedMemory {
    start: *mut u8,
    length: usize,
    capacity: usize,
    /// The registration, if there is one, plus the kind.
    head: *mut Registration,
}

// SAFETY: a `PackedMemory` owns a `Memory` and perhaps an `Error`, which are `Send` and `Sync`.
unsafe impl Send for PackedMemory {}
// SAFETY: as above.
unsafe impl Sync for PackedMemory {}

/// # Safety
/// The parts must come from a segment that `PackedMemory::new` has taken apart, and be used only once.
#[inline(always)]
unsafe fn segment(start: *mut u8, length: usize, registration: *mut Registration) -> Segment {
    // SAFETY: passed on from the caller.
    unsafe {
        let registration = ByValueArc::from_raw(NonNull::new_unchecked(registration));
        Segment { start: NonNull::new_unchecked(start), length, registration }
    }
}

impl PackedMemory {
    #[inline(always)]
    pub(crate) fn new(memory: Memory) -> Self {
        let of = |kind, capacity, Segment { start, length, registration }| Self {
            start: start.as_ptr(),
            length,
            capacity,
            head: registration.into_raw().as_ptr().wrapping_byte_add(kind),
        };
        let bare = |kind, (start, length, capacity): (*mut Memory, usize, usize)| Self {
            start: start.cast(),
            length,
            capacity,
            head: ptr::without_provenance_mut(kind),
        };
        match memory {
            Memory::None => bare(NONE, (ptr::null_mut(), 0, 0)),
            Memory::Buffer(Buffer { segment, capacity }) => of(BUFFER, capacity, segment),
            Memory::Frozen(FrozenBuffer { segment }) => of(FROZEN, 0, segment),
            Memory::Exposed(ExposedMemory { segment }) => of(EXPOSED, 0, segment),
            Memory::Dma(DmaBuffer { segment }) => of(DMA, 0, segment),
            Memory::Range(BufferRange { segment, whole }) => {
                of(RANGE, Box::into_raw(whole).expose_provenance(), segment)
            }
            Memory::List(list) => bare(LIST, list.into_raw_parts()),
        }
    }

    /// The same memory, with the reason why the device refused its request.
    pub(crate) fn with_refusal(self, error: Error) -> Self {
        let start = Box::into_raw(Box::new((self, error))).cast();
        Self { start, length: 0, capacity: 0, head: ptr::without_provenance_mut(REFUSED) }
    }

    #[inline(always)]
    pub(crate) fn refusal(&self) -> Option<&Error> {
        // SAFETY: `with_refusal` has boxed this pair, and `self` owns the box.
        (self.kind() == REFUSED).then(|| unsafe { &(*self.start.cast::<(Self, Error)>()).1 })
    }

    #[inline(always)]
    fn without_refusal(self) -> Self {
        if self.kind() != REFUSED {
            return self;
        }
        // SAFETY: as in `refusal`, and `self` is not used again.
        unsafe { Box::from_raw(ManuallyDrop::new(self).start.cast::<(Self, Error)>()) }.0
    }

    #[inline(always)]
    fn kind(&self) -> usize {
        self.head.addr() & KIND
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.head.addr() == NONE
    }

    #[inline(always)]
    pub(crate) fn unpack(self) -> Memory {
        let this = self.without_refusal();
        let kind = this.kind();
        let Self { start, length, capacity, head } = *ManuallyDrop::new(this);
        // SAFETY: `new` took these parts from a value of that kind, and the parts are used only
        // once.
        unsafe {
            let segment = |kind| segment(start, length, head.byte_sub(kind));
            match kind {
                BUFFER => Memory::Buffer(Buffer { segment: segment(BUFFER), capacity }),
                FROZEN => Memory::Frozen(FrozenBuffer { segment: segment(FROZEN) }),
                EXPOSED => Memory::Exposed(ExposedMemory { segment: segment(EXPOSED) }),
                DMA => Memory::Dma(DmaBuffer { segment: segment(DMA) }),
                RANGE => Memory::Range(BufferRange {
                    segment: segment(RANGE),
                    whole: Box::from_raw(ptr::with_exposed_provenance_mut(capacity)),
                }),
                LIST => Memory::List(Vec::from_raw_parts(start.cast(), length, capacity)),
                _ => Memory::None,
            }
        }
    }

    #[inline(always)]
    pub(crate) fn into_buffer(self) -> Option<Buffer> {
        // As in the drop, the fields are passed by value.
        #[cold]
        #[inline(never)]
        fn unwrap(
            start: *mut u8,
            length: usize,
            capacity: usize,
            head: *mut Registration,
        ) -> PackedMemory {
            let buffer = PackedMemory { start, length, capacity, head }.unpack().into_buffer();
            PackedMemory::new(buffer.map_or(Memory::None, Memory::Buffer))
        }
        let Self { mut start, mut length, mut capacity, mut head } = *ManuallyDrop::new(self);
        if head.addr() & KIND != BUFFER {
            Self { start, length, capacity, head } =
                *ManuallyDrop::new(unwrap(start, length, capacity, head));
            if head.addr() & KIND != BUFFER {
                return None;
            }
        }
        // SAFETY: `new` took these parts from a buffer, and the parts are used only once.
        Some(Buffer { segment: unsafe { segment(start, length, head) }, capacity })
    }

    /// The bytes, if the memory is a [`Buffer`] or a range of one. No request may be in flight with the buffer.
    #[inline(always)]
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: as for the buffer itself.
        matches!(self.kind(), BUFFER | RANGE)
            .then(|| unsafe { slice::from_raw_parts(self.start, self.length) })
    }
}

impl Drop for PackedMemory {
    #[inline(always)]
    fn drop(&mut self) {
        // The fields are passed by value, so that dropping does not force a `PackedMemory` onto the
        // stack.
        #[inline(never)]
        fn free(start: *mut u8, length: usize, capacity: usize, head: *mut Registration) {
            drop(PackedMemory { start, length, capacity, head }.unpack());
        }
        if !self.is_empty() {
            free(self.start, self.length, self.capacity, self.head);
        }
    }
}

impl fmt::Debug for PackedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = ["Buffer", "Frozen", "Exposed", "List", "None", "Refused", "Dma", "Range"];
        f.write_str(kinds[self.kind()])
    }
}
