//! What can be the local side of a request.

use super::{Buffer, ExposedMemory, FrozenBuffer};
use ferroce_driver::{LocalKey, Result, Sge};
use sealed::{Intake, Local, SgeList};

/// The memory that a request held, of whatever kind.
#[derive(Debug, Default)]
#[non_exhaustive]
pub enum Memory {
    /// None: the request had no data, or had it inline.
    #[default]
    None,
    /// A buffer.
    Buffer(Buffer),
    /// A read-only buffer.
    Frozen(FrozenBuffer),
    /// Memory that peers can reach.
    Exposed(ExposedMemory),
    /// Pieces to gather from or scatter into, in order.
    List(Vec<Memory>),
}

impl Memory {
    /// The buffer, if that is what it is.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        match self {
            Self::Buffer(buffer) => Some(buffer),
            _ => None,
        }
    }
}

/// What a send or a write can take its bytes from: any registered memory, a `Vec<Memory>` to
/// gather from, `()` for no bytes, or a byte slice, array or string to send inline.
pub trait Source: Local {}

/// What a receive, a read or an atomic can put its bytes into: a [`Buffer`], [`ExposedMemory`], a
/// `Vec<Memory>` of those to scatter into, or `()` for no bytes.
#[diagnostic::on_unimplemented(
    message = "the device cannot write into `{Self}`",
    note = "use a `Buffer` or `ExposedMemory`"
)]
pub trait Sink: Source {}

pub(super) mod sealed {
    #![expect(missing_debug_implementations, reason = "they seal public traits")]

    use super::super::registration::Piece;
    use super::Memory;
    use crate::ProtectionDomain;
    use ferroce_driver::{Error, ErrorKind, Result, Sge, check_limit};

    pub trait Local: Sized {
        const INLINE: bool = false;

        fn list(&self, sges: &mut SgeList<'_>);

        fn into_memory(self) -> Memory;

        /// Registers for writing each piece that is registered only for reading.
        #[inline(always)]
        fn prepare_sink(&self) -> Result<()> {
            Ok(())
        }

        /// The one piece that it is, if a request can take that as it is.
        #[inline(always)]
        fn only_entry(&self, _: &Intake, _written: bool) -> Option<Sge> {
            None
        }

        /// Its list and its length in bytes. `written` says that the device will write to it.
        #[inline(always)]
        fn gather<'a>(
            &self,
            mut sges: SgeList<'a>,
            operation: &'static str,
            written: bool,
        ) -> Result<(&'a [Sge], u32)> {
            if let Some(sge) =
                self.only_entry(sges.intake, written).filter(|_| !sges.room.is_empty())
            {
                sges.room[0] = sge;
                return Ok((&sges.room[..1], sge.length));
            }
            if written {
                self.prepare_sink()?;
            }
            sges.written = written;
            self.list(&mut sges);
            sges.finish(operation)
        }
    }

    /// What memory a queue takes. The queue keeps the protection domain alive.
    #[derive(Clone, Copy)]
    pub struct Intake {
        pub(super) pd: usize,
        pub(super) inline_bytes: u32,
    }

    impl Intake {
        pub(crate) const NOTHING: Self = Self { pd: 0, inline_bytes: 0 };

        pub(crate) fn new(pd: &ProtectionDomain, inline_bytes: u32) -> Self {
            Self { pd: pd.identity(), inline_bytes }
        }

        #[inline(always)]
        pub(super) fn takes(&self, piece: &Piece) -> bool {
            piece.registration.pd.identity() == self.pd
        }
    }

    /// A request's scatter/gather list in the making. Flaws are noted, and reported at the end.
    pub struct SgeList<'a> {
        room: &'a mut [Sge],
        pub(super) intake: &'a Intake,
        count: usize,
        length: u64,
        written: bool,
        foreign: bool,
        pub(super) frozen: bool,
    }

    impl<'a> SgeList<'a> {
        #[inline(always)]
        pub(crate) fn new(room: &'a mut [Sge], intake: &'a Intake) -> Self {
            Self {
                room,
                intake,
                count: 0,
                length: 0,
                written: false,
                foreign: false,
                frozen: false,
            }
        }

        #[inline(always)]
        pub(crate) fn inline_bytes(&self) -> u32 {
            self.intake.inline_bytes
        }

        /// Adapters read an entry of no bytes in different ways, so none is made.
        #[inline(always)]
        pub(super) fn push(&mut self, sge: Sge) {
            if sge.length != 0 {
                if let Some(place) = self.room.get_mut(self.count) {
                    *place = sge;
                }
                self.count += 1;
                self.length += u64::from(sge.length);
            }
        }

        #[inline(always)]
        pub(super) fn push_piece(&mut self, piece: &Piece) {
            self.foreign |= !self.intake.takes(piece);
            let as_sink = if self.written { piece.sink_sge() } else { None };
            self.push(as_sink.unwrap_or(piece.sge()));
        }

        #[inline(always)]
        fn finish(self, operation: &'static str) -> Result<(&'a [Sge], u32)> {
            if self.foreign || (self.frozen && self.written) {
                return Err(flaw(operation, self.foreign));
            }
            let field = "the number of pieces (send_sges or receive_sges)";
            check_limit(operation, field, self.count, self.room.len())?;
            check_limit(operation, "the length", self.length, 1 << 31)?;
            Ok((&self.room[..self.count], self.length as u32))
        }
    }

    #[cold]
    fn flaw(operation: &'static str, foreign: bool) -> Error {
        let (cause, remedy) = match foreign {
            true => ("the memory belongs to another protection domain", "make it from the queue's"),
            false => ("the device would write into a FrozenBuffer", "use a Buffer"),
        };
        Error::new(ErrorKind::InvalidInput, operation, cause).with_remedy(remedy)
    }
}

macro_rules! registered {
    ($type:ty, $variant:ident, frozen: $frozen:literal) => {
        impl Source for $type {}

        impl Local for $type {
            #[inline(always)]
            fn list(&self, sges: &mut SgeList<'_>) {
                sges.frozen |= $frozen;
                sges.push_piece(&self.piece);
            }

            #[inline(always)]
            fn only_entry(&self, intake: &Intake, written: bool) -> Option<Sge> {
                let piece = &self.piece;
                if (1..1 << 31).contains(&piece.length)
                    && intake.takes(piece)
                    && !($frozen && written)
                {
                    return if written { piece.sink_sge() } else { Some(piece.sge()) };
                }
                std::hint::cold_path();
                None
            }

            #[inline(always)]
            fn prepare_sink(&self) -> Result<()> {
                if $frozen { Ok(()) } else { self.piece.prepare_sink() }
            }

            #[inline(always)]
            fn into_memory(self) -> Memory {
                Memory::$variant(self)
            }
        }

        impl From<$type> for Memory {
            fn from(memory: $type) -> Self {
                memory.into_memory()
            }
        }
    };
}

registered!(Buffer, Buffer, frozen: false);
registered!(FrozenBuffer, Frozen, frozen: true);
registered!(ExposedMemory, Exposed, frozen: false);
impl Sink for Buffer {}
impl Sink for ExposedMemory {}

impl Source for () {}
impl Sink for () {}

impl Local for () {
    #[inline(always)]
    fn list(&self, _: &mut SgeList<'_>) {}

    #[inline(always)]
    fn into_memory(self) -> Memory {
        Memory::None
    }
}

impl Source for Vec<Memory> {}
impl Sink for Vec<Memory> {}

impl Local for Vec<Memory> {
    #[inline(always)]
    fn list(&self, sges: &mut SgeList<'_>) {
        // The list goes in and out by value, so that only this case gives it an address.
        #[inline(never)]
        fn each<'a>(pieces: &[Memory], mut sges: SgeList<'a>) -> SgeList<'a> {
            pieces.iter().for_each(|memory| memory.list(&mut sges));
            sges
        }
        let empty = SgeList::new(&mut [], sges.intake);
        *sges = each(self, std::mem::replace(sges, empty));
    }

    fn prepare_sink(&self) -> Result<()> {
        self.iter().try_for_each(Memory::prepare_sink)
    }

    fn into_memory(self) -> Memory {
        Memory::List(self)
    }
}

impl Source for Memory {}
impl Sink for Memory {}

impl Local for Memory {
    #[inline(always)]
    fn list(&self, sges: &mut SgeList<'_>) {
        match self {
            Self::None => {}
            Self::Buffer(memory) => memory.list(sges),
            Self::Frozen(memory) => memory.list(sges),
            Self::Exposed(memory) => memory.list(sges),
            Self::List(memory) => memory.list(sges),
        }
    }

    #[inline(always)]
    fn only_entry(&self, intake: &Intake, written: bool) -> Option<Sge> {
        match self {
            Self::Buffer(memory) => memory.only_entry(intake, written),
            Self::Frozen(memory) => memory.only_entry(intake, written),
            Self::Exposed(memory) => memory.only_entry(intake, written),
            Self::None | Self::List(_) => None,
        }
    }

    #[inline(always)]
    fn prepare_sink(&self) -> Result<()> {
        match self {
            Self::Buffer(memory) => memory.prepare_sink(),
            Self::Exposed(memory) => memory.prepare_sink(),
            Self::List(memory) => memory.prepare_sink(),
            Self::None | Self::Frozen(_) => Ok(()),
        }
    }

    #[inline(always)]
    fn into_memory(self) -> Memory {
        self
    }
}

macro_rules! inline {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<$($generics)*> Source for &$type {}

        impl<$($generics)*> Local for &$type {
            const INLINE: bool = true;

            #[inline(always)]
            fn list(&self, sges: &mut SgeList<'_>) {
                let length = self.len().min(u32::MAX as usize) as u32;
                sges.push(Sge { addr: self.as_ptr() as u64, length, lkey: LocalKey(0) });
            }

            #[inline(always)]
            fn only_entry(&self, intake: &Intake, _: bool) -> Option<Sge> {
                let (addr, length) = (self.as_ptr() as u64, self.len());
                let sge = Sge { addr, length: length as u32, lkey: LocalKey(0) };
                (1..=intake.inline_bytes as usize).contains(&length).then_some(sge)
            }

            #[inline(always)]
            fn into_memory(self) -> Memory {
                Memory::None
            }
        }
    )*};
}

inline!([] [u8], [] str, [const N: usize] [u8; N]);
