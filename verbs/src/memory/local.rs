//! The kinds of memory that a request can use locally, and the building of their SGLs.

use super::registration::Segment;
use super::{Buffer, BufferRange, DmaBuffer, ExposedMemory, FrozenBuffer};
use ferroce_driver::{LocalKey, Result, Sge};
use sealed::{Local, SgeList};
use std::slice;

/// Local memory of any kind, as a request takes it and a completion returns it.
///
/// A `Vec<Memory>` is a scatter/gather list. This send gathers a header and a body into one message:
///
/// ```
#[doc = include_str!("../doc_setup/device.rs.in")]
/// # let (mut cq, mut peer_cq) = (device.completion_queue(256)?, device.completion_queue(256)?);
/// let mut qp = pd.queue_pair(&cq).send_sges(2).build()?;
/// # let mut peer = pd.queue_pair(&peer_cq).build()?;
/// # qp.connect(&peer.address())?;
/// # peer.connect(&qp.address())?;
/// peer.receive(0, pd.buffer(64)?)?;
///
/// let (header, body) = (pd.register(*b"head+")?, pd.register(*b"body")?.freeze());
/// qp.post(Request::send(vec![Memory::from(header), Memory::from(body)]))?;
/// assert_eq!(peer_cq.next(timeout)?.data(), b"head+body");
///
/// let Memory::List(pieces) = cq.next(timeout)?.into_memory() else { unreachable!() };
/// assert!(matches!(pieces[..], [Memory::Buffer(_), Memory::Frozen(_)]));
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Debug, Default)]
#[non_exhaustive]
pub enum Memory {
    /// None: the request had no data, or had inline data.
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
    /// A range of a dma-buf.
    Dma(DmaBuffer),
    /// A buffer of which the request used a range.
    Range(BufferRange),
}

impl Memory {
    /// The buffer, if the memory is one [`Buffer`] or a range of one.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        match self {
            Self::Buffer(buffer) => Some(buffer),
            Self::Range(range) => Some(range.into_buffer()),
            _ => None,
        }
    }

    /// The segment that a request uses, unless the memory is a list or is empty.
    pub(super) fn segment(&self) -> Option<&Segment> {
        match self {
            Self::Buffer(Buffer { segment, .. })
            | Self::Range(BufferRange { segment, .. })
            | Self::Frozen(FrozenBuffer { segment })
            | Self::Exposed(ExposedMemory { segment })
            | Self::Dma(DmaBuffer { segment }) => Some(segment).filter(|one| one.length > 0),
            Self::None | Self::List(_) => None,
        }
    }

    /// Drops memory that a stalled peer may still write to. No pool lends the memory again.
    pub(crate) fn retire(self) {
        match self {
            Self::List(list) => list.into_iter().for_each(Self::retire),
            _ => _ = self.segment().inspect(|segment| segment.registration.retire()),
        }
    }

    /// Makes the memory usable as a sink. Each segment that is registered only for reading is also
    /// registered for writing, and its SGE gets the new lkey. `sges` is the memory's SGL.
    pub(crate) fn use_sink_keys(&self, sges: &mut slice::IterMut<'_, Sge>) -> Result<()> {
        if let Some(segment) = self.segment() {
            sges.next().expect("each segment has an SGE").lkey = segment.sink_lkey()?;
        }
        let Self::List(list) = self else { return Ok(()) };
        list.iter().try_for_each(|memory| memory.use_sink_keys(sges))
    }
}

/// What a send or a write can take its bytes from: any registered memory, a `Vec<Memory>` to
/// gather from, `()` for no bytes, or a byte slice, array or string to send inline.
pub trait Source: Local {}

/// What a receive, a read or an atomic can put its bytes into: a [`Buffer`] or a range of one,
/// [`ExposedMemory`], a [`DmaBuffer`], a `Vec<Memory>` of those to scatter into, or `()` for no bytes.
#[diagnostic::on_unimplemented(
    message = "the device cannot write into `{Self}`",
    note = "use a `Buffer` or `ExposedMemory`"
)]
pub trait Sink: Source {}

pub(super) mod sealed {
    #![expect(missing_debug_implementations, reason = "they seal public traits")]

    use super::super::registration::Segment;
    use super::Memory;
    use crate::ProtectionDomain;
    use ferroce_driver::{Departures, Error, ErrorKind, LocalKey, Result, Sge, check_limit};

    pub trait Local: Sized {
        const INLINE: bool = false;

        /// Appends an SGE for each segment of the memory.
        fn list(&self, sges: &mut SgeList<'_>) -> Result<()>;

        fn into_memory(self) -> Memory;

        /// Builds and checks the memory's SGL. `written` says that the device will write to the
        /// memory.
        #[inline(always)]
        fn gather<'a>(&self, mut sges: SgeList<'a>, written: bool) -> Result<Sgl<'a>> {
            sges.written = written;
            self.list(&mut sges)?;
            sges.finish()
        }

        /// Builds and checks the SGL of a receive, which may have more room than any message needs.
        #[inline(always)]
        fn gather_receive<'a>(&self, mut sges: SgeList<'a>) -> Result<Sgl<'a>> {
            sges.is_receive = true;
            self.gather(sges, true)
        }
    }

    /// What a queue accepts in a post: memory of this protection domain, and messages of these sizes.
    pub(crate) struct PostLimits {
        pub(crate) pd: ProtectionDomain,
        pub(crate) inline_bytes: u32,
        message_bytes: u64,
        /// Whether a poll may copy a message to the address in a receive's SGE.
        poll_copies: bool,
    }

    impl PostLimits {
        pub(crate) fn new(pd: &ProtectionDomain, inline_bytes: u32) -> Self {
            // mlx5 reads this variable whenever it creates a queue pair.
            let is_off =
                || std::env::var_os("MLX5_SCATTER_TO_CQE").is_some_and(|value| value == "0");
            let poll_copies =
                pd.device().departs(Departures::POLL_COPIES_SMALL_RECEIVES) && !is_off();
            Self {
                pd: pd.clone(),
                inline_bytes,
                message_bytes: pd.device().port().message_bytes.into(),
                poll_copies,
            }
        }
    }

    /// A request's checked scatter/gather list (SGL).
    pub struct Sgl<'a> {
        pub(crate) sges: &'a mut [Sge],
        /// The length in bytes.
        pub(crate) length: u32,
        /// Whether [`Memory::use_sink_keys`] must be called before the request is posted.
        pub(crate) lacks_sink_keys: bool,
    }

    /// An SGL under construction. The limits on the count and the length are checked at the end.
    pub struct SgeList<'a> {
        room: &'a mut [Sge],
        limits: &'a PostLimits,
        count: usize,
        length: u64,
        written: bool,
        is_receive: bool,
        /// Whether the device is to write to a segment whose own lkey does not allow that.
        lacks_sink_keys: bool,
        operation: &'static str,
    }

    impl<'a> SgeList<'a> {
        #[inline(always)]
        pub(crate) fn new(
            room: &'a mut [Sge],
            limits: &'a PostLimits,
            operation: &'static str,
        ) -> Self {
            Self {
                room,
                limits,
                count: 0,
                length: 0,
                written: false,
                is_receive: false,
                lacks_sink_keys: false,
                operation,
            }
        }

        #[inline(always)]
        pub(crate) fn inline_bytes(&self) -> u32 {
            self.limits.inline_bytes
        }

        /// Appends an SGE. An empty SGE is left out, because adapters disagree on what a length of
        /// 0 means.
        #[inline(always)]
        pub(super) fn push(&mut self, addr: u64, length: usize, lkey: LocalKey) {
            if length == 0 {
                return std::hint::cold_path();
            }
            // `finish` refuses the list if this cast truncates, or if the SGE has no room.
            if let Some(sge) = self.room.get_mut(self.count) {
                *sge = Sge { addr, length: length as u32, lkey };
            }
            self.count += 1;
            self.length = self.length.saturating_add(length as u64);
        }

        #[inline(always)]
        pub(super) fn push_segment(&mut self, segment: &Segment, is_frozen: bool) -> Result<()> {
            let is_foreign = !segment.registration.pd.is(&self.limits.pd);
            if is_foreign || (is_frozen && self.written) {
                return Err(invalid_memory(self.operation, is_foreign));
            }
            let Sge { addr, lkey, .. } = segment.sge();
            self.push(addr, segment.length, lkey);
            self.lacks_sink_keys |= self.written && !segment.is_writable();
            Ok(())
        }

        /// As `push_segment`, for a segment whose address is no pointer.
        #[inline(always)]
        pub(super) fn push_dma_segment(&mut self, segment: &Segment) -> Result<()> {
            if self.is_receive && self.limits.poll_copies {
                return Err(receive_needs_pointer(self.operation));
            }
            self.push_segment(segment, false)
        }

        #[inline(always)]
        fn finish(self) -> Result<Sgl<'a>> {
            let operation = self.operation;
            let field = "the number of pieces (send_sges or receive_sges)";
            check_limit(operation, field, self.count, self.room.len())?;
            let most = if self.is_receive { 1 << 31 } else { self.limits.message_bytes };
            check_limit(operation, "the length", self.length, most)?;
            let Self { room, count, length, lacks_sink_keys, .. } = self;
            Ok(Sgl { sges: &mut room[..count], length: length as u32, lacks_sink_keys })
        }
    }

    #[cold]
    fn receive_needs_pointer(operation: &'static str) -> Error {
        let cause =
            "mlx5 copies a small message with the processor, which cannot reach a DmaBuffer";
        Error::new(ErrorKind::Unsupported, operation, cause)
            .with_remedy("start the program with MLX5_SCATTER_TO_CQE=0, or have the peer write")
    }

    #[cold]
    fn invalid_memory(operation: &'static str, foreign: bool) -> Error {
        let (cause, remedy) = match foreign {
            true => (
                "the memory belongs to another protection domain",
                "make the memory from the queue's protection domain",
            ),
            false => ("the device would write into a FrozenBuffer", "use a Buffer"),
        };
        Error::new(ErrorKind::InvalidInput, operation, cause).with_remedy(remedy)
    }
}

macro_rules! registered {
    ($type:ty, $variant:ident, $push:ident($($is_frozen:literal)?)) => {
        impl Source for $type {}

        impl Local for $type {
            #[inline(always)]
            fn list(&self, sges: &mut SgeList<'_>) -> Result<()> {
                sges.$push(&self.segment $(, $is_frozen)?)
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

registered!(Buffer, Buffer, push_segment(false));
registered!(BufferRange, Range, push_segment(false));
registered!(FrozenBuffer, Frozen, push_segment(true));
registered!(ExposedMemory, Exposed, push_segment(false));
registered!(DmaBuffer, Dma, push_dma_segment());
impl Sink for Buffer {}
impl Sink for BufferRange {}
impl Sink for DmaBuffer {}
impl Sink for ExposedMemory {}

impl Source for () {}
impl Sink for () {}

impl Local for () {
    #[inline(always)]
    fn list(&self, _: &mut SgeList<'_>) -> Result<()> {
        Ok(())
    }

    #[inline(always)]
    fn into_memory(self) -> Memory {
        Memory::None
    }
}

impl Source for Vec<Memory> {}
impl Sink for Vec<Memory> {}

impl Local for Vec<Memory> {
    fn list(&self, sges: &mut SgeList<'_>) -> Result<()> {
        self.iter().try_for_each(|memory| memory.list(sges))
    }

    fn into_memory(self) -> Memory {
        Memory::List(self)
    }
}

impl Source for Memory {}
impl Sink for Memory {}

impl Local for Memory {
    #[inline(always)]
    fn list(&self, sges: &mut SgeList<'_>) -> Result<()> {
        match self {
            Self::None => Ok(()),
            Self::Buffer(memory) => memory.list(sges),
            Self::Frozen(memory) => memory.list(sges),
            Self::Exposed(memory) => memory.list(sges),
            Self::List(memory) => memory.list(sges),
            Self::Dma(memory) => memory.list(sges),
            Self::Range(memory) => memory.list(sges),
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
            fn list(&self, sges: &mut SgeList<'_>) -> Result<()> {
                sges.push(self.as_ptr() as u64, self.len(), LocalKey(0));
                Ok(())
            }

            #[inline(always)]
            fn into_memory(self) -> Memory {
                Memory::None
            }
        }
    )*};
}

inline!([] [u8], [] str, [const N: usize] [u8; N]);
