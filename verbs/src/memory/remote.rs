//! A peer's memory.

use super::within;
use ferroce_driver::RemoteKey;
use std::ops::RangeBounds;

/// A range of a peer's memory, with its rkey. Only the peer can tell whether the range and the key
/// are valid.
///
/// ```
#[doc = include_str!("../doc_setup/connected.rs.in")]
/// // The memory's owner sends the slice to the peer.
/// let memory = pd.expose(Access::REMOTE_WRITE).allocate(8)?;
/// peer.receive(0, pd.buffer(RemoteSlice::BYTES)?)?;
/// qp.post(Request::send(&memory.remote().to_bytes()))?;
///
/// // The peer writes to the second half.
/// let remote = RemoteSlice::from_bytes(peer_cq.next(timeout)?.data().try_into().unwrap());
/// peer.post(Request::write("half", remote.slice(4..)))?;
/// peer_cq.next(timeout)?.check()?;
/// assert_eq!(memory.to_vec(), b"\0\0\0\0half");
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteSlice {
    addr: u64,
    length: usize,
    rkey: RemoteKey,
}

impl RemoteSlice {
    /// An empty slice. A request that moves no bytes needs no key.
    pub const EMPTY: Self = Self::new(0, 0, RemoteKey(0));

    /// The `length` bytes at the peer's address `addr`.
    #[inline]
    pub const fn new(addr: u64, length: usize, rkey: RemoteKey) -> Self {
        Self { addr, length, rkey }
    }

    /// The address of the first byte.
    #[inline]
    pub const fn addr(&self) -> u64 {
        self.addr
    }

    /// The length in bytes.
    #[inline]
    pub const fn len(&self) -> usize {
        self.length
    }

    /// Whether the length is zero.
    pub const fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// The remote key (rkey).
    #[inline]
    pub const fn rkey(&self) -> RemoteKey {
        self.rkey
    }

    /// A part of the slice.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[inline]
    #[must_use]
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let range = within(range, self.length);
        Self::new(self.addr.wrapping_add(range.start as u64), range.len(), self.rkey())
    }

    /// The length of a slice's encoding.
    pub const BYTES: usize = 20;

    /// The address, the length and the key, each big-endian.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&self.addr.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.length.to_be_bytes());
        bytes[16..].copy_from_slice(&self.rkey().0.to_be_bytes());
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let ([addr, length], key) =
            (std::array::from_fn(|i| bytes.as_chunks().0[i]), bytes.as_chunks().0[4]);
        Self::new(
            u64::from_be_bytes(addr),
            usize::from_be_bytes(length),
            RemoteKey(u32::from_be_bytes(key)),
        )
    }
}
