//! Keys to part of a region, which can be revoked without deregistering it.

use super::ExposedMemory;
use crate::{ProtectionDomain, RemoteSlice, raw};
use ferroce_driver::{Access, Binding, RemoteKey, Result, WindowType};

/// A revocable key to a slice of [`ExposedMemory`] that was made with [`Access::BIND_WINDOWS`].
///
/// [`QueuePair::bind`](crate::QueuePair::bind) binds it. Dropping it revokes it.
#[derive(Debug)]
pub struct MemoryWindow {
    pub(crate) raw: raw::Window,
    pub(crate) pd: ProtectionDomain,
    /// The memory of the last two bindings: if the last fails, the one before it still stands.
    bound: [Option<ExposedMemory>; 2],
}

impl MemoryWindow {
    pub(crate) fn new(pd: &ProtectionDomain, kind: WindowType) -> Result<Self> {
        let raw = raw::Window::new(pd, kind)?;
        Ok(Self { raw, pd: pd.clone(), bound: [None, None] })
    }

    /// The key of its latest binding.
    pub fn rkey(&self) -> RemoteKey {
        self.raw.rkey()
    }

    /// Revokes it for good, as dropping does, but reports a failure.
    ///
    /// # Errors
    /// [`PeerStalled`](crate::ErrorKind::PeerStalled) if one more access may land.
    pub fn close(mut self) -> Result<()> {
        self.raw.deallocate()
    }

    pub(crate) fn binding(memory: &ExposedMemory, access: Access) -> Binding {
        let (region, addr) = (memory.piece.registration.region.handle(), memory.piece.iova());
        Binding { region, addr, length: memory.len() as u64, access }
    }

    /// Notes a binding that was posted, and returns what peers can use.
    pub(crate) fn note(&mut self, memory: ExposedMemory, access: Access) -> RemoteSlice {
        let addr = if access.contains(Access::ZERO_BASED) { 0 } else { memory.piece.iova() };
        let remote = RemoteSlice::new(addr, memory.len(), self.rkey());
        self.bound = [Some(memory), self.bound[0].take()];
        self.pd.orphans().sweep();
        remote
    }
}

impl Drop for MemoryWindow {
    fn drop(&mut self) {
        _ = self.raw.deallocate();
        self.pd.orphans().sweep();
    }
}
