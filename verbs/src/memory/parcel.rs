//! Any [`Memory`], taken apart into plain words for its trip through a slot and a completion.
//!
//! An enum would be copied through the stack at each step, and the mismatched loads and stores of
//! those copies stall the processor. These fields stay in registers.

use super::registration::{Piece, Registration};
use super::{Buffer, ExposedMemory, FrozenBuffer, Memory};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{fmt, slice};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    None,
    Buffer,
    Frozen,
    Exposed,
    List,
}

/// The parts of a piece or, for a list, of a vector.
pub(crate) struct Parcel {
    kind: Kind,
    start: *mut u8,
    length: usize,
    capacity: usize,
    registration: *const Registration,
}

// SAFETY: it owns a `Memory`, which is `Send` and `Sync`.
unsafe impl Send for Parcel {}
// SAFETY: as above.
unsafe impl Sync for Parcel {}

impl Parcel {
    #[inline(always)]
    pub(crate) fn new(memory: Memory) -> Self {
        let of = |kind, capacity, Piece { start, length, registration }| Self {
            kind,
            start: start.as_ptr(),
            length,
            capacity,
            registration: Arc::into_raw(registration),
        };
        let bare = |kind, start, length, capacity| Self {
            kind,
            start,
            length,
            capacity,
            registration: ptr::null(),
        };
        match memory {
            Memory::None => bare(Kind::None, ptr::null_mut(), 0, 0),
            Memory::Buffer(Buffer { piece, capacity }) => of(Kind::Buffer, capacity, piece),
            Memory::Frozen(FrozenBuffer { piece }) => of(Kind::Frozen, 0, piece),
            Memory::Exposed(ExposedMemory { piece }) => of(Kind::Exposed, 0, piece),
            Memory::List(list) => {
                let (start, length, capacity) = list.into_raw_parts();
                bare(Kind::List, start.cast(), length, capacity)
            }
        }
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.kind == Kind::None
    }

    #[inline(always)]
    pub(crate) fn open(self) -> Memory {
        let Self { kind, start, length, capacity, registration } = *ManuallyDrop::new(self);
        // SAFETY: `new` took these parts from a value of that kind, and they are used only once.
        unsafe {
            let piece = || Piece {
                start: NonNull::new_unchecked(start),
                length,
                registration: Arc::from_raw(registration),
            };
            match kind {
                Kind::None => Memory::None,
                Kind::Buffer => Memory::Buffer(Buffer { piece: piece(), capacity }),
                Kind::Frozen => Memory::Frozen(FrozenBuffer { piece: piece() }),
                Kind::Exposed => Memory::Exposed(ExposedMemory { piece: piece() }),
                Kind::List => Memory::List(Vec::from_raw_parts(start.cast(), length, capacity)),
            }
        }
    }

    #[inline(always)]
    pub(crate) fn into_buffer(self) -> Option<Buffer> {
        if self.kind == Kind::Buffer { self.open().into_buffer() } else { None }
    }

    /// Its bytes, if it is a [`Buffer`] that no request holds.
    #[inline(always)]
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: as for the buffer itself.
        (self.kind == Kind::Buffer)
            .then(|| unsafe { slice::from_raw_parts(self.start, self.length) })
    }
}

impl Drop for Parcel {
    #[inline(always)]
    fn drop(&mut self) {
        // By value, so that no parcel needs an address.
        #[inline(never)]
        fn free(
            kind: Kind,
            start: *mut u8,
            length: usize,
            capacity: usize,
            registration: *const Registration,
        ) {
            drop(Parcel { kind, start, length, capacity, registration }.open());
        }
        if !self.is_empty() {
            free(self.kind, self.start, self.length, self.capacity, self.registration);
        }
    }
}

impl fmt::Debug for Parcel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind.fmt(f)
    }
}
