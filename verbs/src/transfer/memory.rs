//! The kinds of local memory that a transfer can use.

use crate::{Buffer, DmaBuffer, ExposedMemory, FrozenBuffer};

pub(super) use sealed::View;

/// What [`Peer::write`](super::Peer::write) can take its blocks from: a [`Buffer`], a
/// [`FrozenBuffer`], [`ExposedMemory`] or a [`DmaBuffer`].
pub trait BlockSource: sealed::Sealed {}

/// What [`Peer::read`](super::Peer::read) can put its blocks into: any [`BlockSource`] but a
/// [`FrozenBuffer`].
pub trait BlockSink: BlockSource {}

/// What [`Engine::describe`](super::Engine::describe) can name for peers: memory that was made by
/// [`ProtectionDomain::expose`](crate::ProtectionDomain::expose).
pub trait Exposed: BlockSource {}

mod sealed {
    #![expect(missing_debug_implementations, reason = "they seal public traits")]

    use crate::{
        Access, DmaBuffer, ExposedMemory, FrozenBuffer, Memory, ProtectionDomain, RemoteSlice,
        Result,
    };
    use std::ops::Range;

    pub trait Sealed {
        /// # Safety
        /// A `Buffer` must not be used, except to drop it, until the view and all that is made from the
        /// view have been dropped.
        unsafe fn view(&self) -> View;
    }

    /// A handle on local memory, from which many requests can take their parts.
    pub enum View {
        Frozen(FrozenBuffer),
        Exposed(ExposedMemory),
        Dma(DmaBuffer),
    }

    macro_rules! any_kind {
        ($view:expr, $memory:ident => $body:expr) => {
            match $view {
                View::Frozen($memory) => $body,
                View::Exposed($memory) => $body,
                View::Dma($memory) => $body,
            }
        };
    }

    impl View {
        pub(crate) fn len(&self) -> usize {
            any_kind!(self, memory => memory.len())
        }

        pub(crate) fn slice(&self, range: Range<usize>) -> Memory {
            any_kind!(self, memory => memory.slice(range).into())
        }

        pub(crate) fn remote_access(&self) -> Access {
            any_kind!(self, memory => memory.remote_access())
        }

        pub(crate) fn remote(&self) -> Option<RemoteSlice> {
            match self {
                Self::Frozen(memory) => memory.remote(),
                Self::Exposed(memory) => Some(memory.remote()),
                Self::Dma(memory) => Some(memory.remote()),
            }
        }

        pub(crate) fn in_domain(&self, pd: &ProtectionDomain) -> Result<Self> {
            match self {
                Self::Frozen(memory) => memory.in_domain(pd).map(Self::Frozen),
                Self::Exposed(memory) => memory.in_domain(pd).map(Self::Exposed),
                Self::Dma(memory) => memory.in_domain(pd).map(Self::Dma),
            }
        }
    }
}

impl sealed::Sealed for Buffer {
    unsafe fn view(&self) -> View {
        // SAFETY: passed on from the caller.
        View::Exposed(unsafe { self.share() })
    }
}

macro_rules! shared {
    ($($type:ty: $kind:ident),*) => {$(
        impl BlockSource for $type {}
        impl Exposed for $type {}

        impl sealed::Sealed for $type {
            unsafe fn view(&self) -> View {
                View::$kind(self.clone())
            }
        }
    )*};
}

shared!(FrozenBuffer: Frozen, ExposedMemory: Exposed, DmaBuffer: Dma);
impl BlockSource for Buffer {}
impl BlockSink for Buffer {}
impl BlockSink for ExposedMemory {}
impl BlockSink for DmaBuffer {}
