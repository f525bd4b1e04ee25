//! Bounce buffers: registered copies of large messages that are sent from a slice.
//!
//! With a copy, `send` need not wait for the receiver, which may be in a `send` of its own.
//!
//! Shortcut `FABRIC_BOUNCE_CACHE`: the pool keeps a few buffers, so that a send need not allocate
//! and register memory. Without the cache, a ping-pong of 128 KiB slices takes 35 times as long.

use ferroce::{Access, ExposedMemory, ProtectionDomain, Result, Shortcuts};

pub(crate) const MAX_CACHED_BUFFERS: usize = 4;
/// A larger buffer is freed when its send completes.
pub(crate) const MAX_CACHED_BYTES: usize = 16 << 20;

pub(crate) struct BouncePool {
    /// The most recently used buffer comes first.
    cached: Vec<ExposedMemory>,
    max_cached_bytes: usize,
}

impl BouncePool {
    pub(super) fn new(shortcuts: Shortcuts) -> Self {
        let caches = shortcuts.contains(Shortcuts::FABRIC_BOUNCE_CACHE);
        Self { cached: Vec::new(), max_cached_bytes: if caches { MAX_CACHED_BYTES } else { 0 } }
    }

    /// A buffer of at least `bytes` bytes that peers may read.
    pub(crate) fn take(&mut self, pd: &ProtectionDomain, bytes: usize) -> Result<ExposedMemory> {
        if let Some(index) = self.cached.iter().position(|buffer| buffer.len() >= bytes) {
            return Ok(self.cached.remove(index));
        }
        let size = if bytes <= self.max_cached_bytes { bytes.next_power_of_two() } else { bytes };
        pd.expose(Access::REMOTE_READ).allocate(size)
    }

    pub(super) fn give_back(&mut self, buffer: ExposedMemory) {
        if buffer.len() <= self.max_cached_bytes {
            self.cached.truncate(MAX_CACHED_BUFFERS - 1);
            self.cached.insert(0, buffer);
        }
    }
}
