//! Keeps a forked child from acting as its parent.

use std::os::fd::RawFd;
use std::sync::Once;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// A bit for each descriptor that a child must close: while it held them, the parent's peers
/// would not learn of the parent's death.
static SOCKETS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static SOCKET_WORDS: AtomicU32 = AtomicU32::new(0);

/// Tells the process that made an object from the children that inherit a copy of it.
#[derive(Clone, Copy, Debug)]
pub struct Generation(u32);

impl Generation {
    /// This process.
    pub fn current() -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler uses only atomics and `close`, which are safe after a fork.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(FORKS.load(Relaxed))
    }

    /// Whether it is that of a process which this one was forked from.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

pub(super) fn close_in_children(fd: RawFd, close: bool) {
    let (index, bit) = (fd as u32 / 64, 1 << (fd % 64));
    let Some(word) = SOCKETS.get(index as usize) else { return };
    SOCKET_WORDS.fetch_max(index + 1, Relaxed);
    match close {
        true => word.fetch_or(bit, Relaxed),
        false => word.fetch_and(!bit, Relaxed),
    };
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    for (index, word) in (0..SOCKET_WORDS.load(Relaxed) as RawFd).zip(&SOCKETS) {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: the `Socket` that owns it is now inherited, and will not use or close it.
            unsafe { libc::close(index * 64 + bit) };
        }
    }
}

/// State that a forked child must not share, since threads that it lacks may hold its locks. Each
/// process gets a default value at its first use, and never frees it.
#[derive(Debug, Default)]
pub struct PerProcess<T>(AtomicPtr<(Generation, T)>);

impl<T: Default + Sync> PerProcess<T> {
    /// One that no process has used.
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// This process's value.
    pub fn get(&self) -> &T {
        loop {
            // Acquire pairs with the exchange below.
            let current = self.0.load(Acquire);
            // SAFETY: a value that has been published is never freed.
            match unsafe { current.as_ref() } {
                Some((generation, value)) if !generation.is_inherited() => return value,
                _ => {}
            }
            let fresh = Box::into_raw(Box::new((Generation::current(), T::default())));
            if self.0.compare_exchange(current, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
