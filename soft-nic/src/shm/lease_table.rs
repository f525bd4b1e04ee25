//! The regions of other processes that this process has mapped for its program.
//!
//! Nothing can cancel the program's own loads and stores. So an owner that frees such a region keeps the
//! pages from being reused for as long as a living process has a lease on them. The holder writes its
//! lease and then checks the key, and the owner withdraws the key and then reads the leases.

use crate::limits::KEYS;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// The most leases that one process can hold.
pub(crate) const LEASES: usize = 1 << 16;

/// A key, under the slot of the process that owns the key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct LeasedKey(u64);

impl LeasedKey {
    pub(crate) fn new(owner: u16, key: u32) -> Self {
        Self(u64::from(owner) << 32 | u64::from(key))
    }
}

#[repr(C, align(128))]
pub(crate) struct LeaseTable {
    /// No place from this one on has ever been used.
    used: AtomicU32,
    leases: [AtomicU64; LEASES],
    /// A bit for each index of this process's own keys, which a peer sets when it takes a lease. So an
    /// owner reads its peers' tables only for such a key.
    leased_keys: [AtomicU64; KEYS / 64],
}

impl LeaseTable {
    pub(crate) fn take(&self, place: usize, key: LeasedKey) {
        self.used.fetch_max(place as u32 + 1, SeqCst);
        self.leases[place].store(key.0, SeqCst);
    }

    /// Release pairs with `has`: the holder's accesses are over.
    pub(crate) fn give_up(&self, place: usize) {
        self.leases[place].store(0, Release);
    }

    pub(crate) fn has(&self, key: LeasedKey) -> bool {
        let mut used = self.leases.iter().take(self.used.load(SeqCst) as usize);
        used.any(|lease| lease.load(SeqCst) == key.0)
    }

    pub(crate) fn mark_leased(&self, index: usize) {
        self.leased_keys[index / 64].fetch_or(1 << (index % 64), SeqCst);
    }

    /// Clears the mark of a withdrawn key, and says whether the key had one.
    pub(crate) fn take_mark(&self, index: usize) -> bool {
        let (word, bit) = (&self.leased_keys[index / 64], 1 << (index % 64));
        word.load(SeqCst) & bit != 0 && word.fetch_and(!bit, SeqCst) & bit != 0
    }
}
