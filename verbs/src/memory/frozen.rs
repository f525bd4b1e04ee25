//! Registered bytes that nothing can change.

use super::number::{Number, cast};
use super::registration::{READ_ONLY, RegisterError, Segment};
use super::{RemoteSlice, within};
use crate::ProtectionDomain;
use ferroce_driver::{Access, Error, ErrorKind, Result};
use std::ops::{Deref, RangeBounds};
use std::{fmt, slice};

/// Registered bytes that can no longer change. Clones and slices share the bytes.
///
/// A frozen buffer comes from [`Buffer::freeze`](crate::Buffer::freeze), or from memory that the
/// program [can only read](ProtectionDomain::register_read_only).
///
/// ```
#[doc = include_str!("../doc_setup/connected.rs.in")]
/// let text = pd.register(*b"hello, world")?.freeze();
/// peer.receive(0, pd.buffer(64)?)?;
/// peer.receive(1, pd.buffer(64)?)?;
///
/// // Two sends use the bytes at once, and the program can still read the bytes.
/// qp.post(Request::send(text.clone()))?;
/// qp.post(Request::send(text.slice(7..)))?;
/// assert_eq!(peer_cq.next(timeout)?.data(), &text[..]);
/// assert_eq!(peer_cq.next(timeout)?.data(), b"world");
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone)]
pub struct FrozenBuffer {
    pub(super) segment: Segment,
}

impl FrozenBuffer {
    pub(super) fn register<T: AsRef<[N]> + Send + 'static, N: Number>(
        pd: &ProtectionDomain,
        owner: T,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Self, RegisterError<T>> {
        let describe = |owner: &mut T| match access - READ_ONLY {
            others if others.is_empty() => Ok((cast::<N, u8>((*owner).as_ref()).into(), access)),
            others => {
                let cause = format_args!("the memory is read-only, and {others:?} was asked for");
                Err(Error::new(ErrorKind::InvalidInput, "register the memory", cause)
                    .with_remedy("expose it with Access::REMOTE_READ alone"))
            }
        };
        // SAFETY: the bytes are borrowed from the owner. No key allows a write, and a request that
        // would write to a frozen buffer is refused.
        unsafe { Segment::register_borrowed(pd, owner, describe, iova) }
            .map(|segment| Self { segment })
    }

    /// A part of the buffer.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[inline]
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        Self { segment: self.segment.part(within(range, self.len())) }
    }

    /// The bytes as numbers.
    ///
    /// # Panics
    /// If the bytes are not a whole number of aligned `N`s.
    #[track_caller]
    pub fn numbers<N: Number>(&self) -> &[N] {
        cast::<u8, N>(self)
    }

    /// What a peer needs to read the bytes, if they were [exposed](crate::Exposure::register_read_only).
    pub fn remote(&self) -> Option<RemoteSlice> {
        let is_exposed = self.segment.registration.access.contains(Access::REMOTE_READ);
        is_exposed.then(|| self.segment.remote())
    }

    /// Deregisters the memory, and returns the object that was registered.
    ///
    /// # Errors
    /// Returns the buffer if its owner is not a `T`, or other parts of the memory still exist.
    pub fn into_owner<T: 'static>(mut self) -> Result<T, Self> {
        self.segment.take_owner().ok_or(self)
    }
}

impl Deref for FrozenBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: nothing writes to frozen bytes: requests that would are refused.
        unsafe { slice::from_raw_parts(self.segment.start.as_ptr(), self.segment.length) }
    }
}

impl fmt::Debug for FrozenBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FrozenBuffer({} bytes)", self.len())
    }
}
