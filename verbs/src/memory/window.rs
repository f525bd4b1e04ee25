//! Keys to part of a region, which can be revoked without deregistering it.

use super::ExposedMemory;
use crate::{ProtectionDomain, RemoteSlice, raw};
use ferroce_driver::{Access, Binding, RemoteKey, Result, WindowType};

/// A revocable key to a slice of [`ExposedMemory`] that was made with [`Access::BIND_WINDOWS`].
///
/// [`QueuePair::bind`](crate::QueuePair::bind) binds the window. Dropping the window revokes its
/// key.
///
/// ```
#[doc = include_str!("../doc_setup/connected.rs.in")]
/// let memory = pd.expose(Access::BIND_WINDOWS).allocate(4096)?;
/// let mut window = pd.memory_window(WindowType::Type2)?;
///
/// // Let the peer write to 5 bytes of the memory.
/// let granted = qp.bind(0, &mut window, &memory.slice(64..69), Access::REMOTE_WRITE)?;
/// cq.next(timeout)?.check()?;
/// peer.post(Request::write("hello", granted))?;
/// peer_cq.next(timeout)?.check()?;
///
/// // Revoke the key. The peer's next write fails.
/// qp.post(Request::invalidate(window.rkey()))?;
/// cq.next(timeout)?.check()?;
/// peer.post(Request::write("again", granted))?;
/// assert_eq!(peer_cq.next(timeout)?.status(), Status::REMOTE_ACCESS);
/// assert_eq!(memory.slice(64..69).to_vec(), b"hello");
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Debug)]
pub struct MemoryWindow {
    pub(crate) raw: raw::Window,
    pub(crate) pd: ProtectionDomain,
    /// The memory of the last two bindings. If the last binding fails, the binding before it stays
    /// in force.
    bound: [Option<ExposedMemory>; 2],
}

impl MemoryWindow {
    pub(crate) fn new(pd: &ProtectionDomain, kind: WindowType) -> Result<Self> {
        let raw = raw::Window::new(pd, kind)?;
        Ok(Self { raw, pd: pd.clone(), bound: [None, None] })
    }

    /// The key of the window's latest binding.
    pub fn rkey(&self) -> RemoteKey {
        self.raw.rkey()
    }

    /// Revokes the window for good, as dropping does, but reports a failure.
    ///
    /// # Errors
    /// [`PeerStalled`](crate::ErrorKind::PeerStalled) if one more access may land.
    pub fn close(mut self) -> Result<()> {
        self.raw.deallocate()
    }

    pub(crate) fn binding(memory: &ExposedMemory, access: Access) -> Binding {
        let (region, addr) =
            (memory.segment.registration.regions().main.handle(), memory.segment.iova());
        Binding { region, addr, length: memory.len() as u64, access }
    }

    /// Keeps the memory of a posted binding alive, and returns the slice that peers can use.
    pub(crate) fn record_binding(&mut self, memory: ExposedMemory, access: Access) -> RemoteSlice {
        let addr = if access.contains(Access::ZERO_BASED) { 0 } else { memory.segment.iova() };
        let remote = RemoteSlice::new(addr, memory.len(), self.rkey());
        self.bound = [Some(memory), self.bound[0].take()];
        self.pd.deferred_free().retry();
        remote
    }
}

impl Drop for MemoryWindow {
    fn drop(&mut self) {
        _ = self.raw.deallocate();
        self.pd.deferred_free().retry();
    }
}
