//! A set of indices into a table of queue pairs, completion queues or notes.

use super::doorbell::bits;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

#[repr(C, align(128))]
pub(crate) struct IndexSet([AtomicU64; Self::CAPACITY / 64]);

impl Default for IndexSet {
    fn default() -> Self {
        Self([const { AtomicU64::new(0) }; _])
    }
}

impl IndexSet {
    pub(crate) const CAPACITY: usize = 1 << 14;

    #[inline(always)]
    fn bit(&self, index: usize) -> (&AtomicU64, u64) {
        (&self.0[index % Self::CAPACITY / 64], 1 << (index % 64))
    }

    #[inline(always)]
    pub(crate) fn contains(&self, index: usize) -> bool {
        let (word, bit) = self.bit(index);
        word.load(SeqCst) & bit != 0
    }

    /// An index that is there already costs one load.
    #[inline(always)]
    pub(crate) fn insert(&self, index: usize) {
        if !self.contains(index) {
            let (word, bit) = self.bit(index);
            word.fetch_or(bit, SeqCst);
        }
    }

    /// Inserts the lowest index below `limit` that is not in the set, and returns that index.
    pub(crate) fn claim(&self, limit: usize) -> Option<usize> {
        (0..limit).find(|index| {
            let (word, bit) = self.bit(*index);
            !self.contains(*index) && word.fetch_or(bit, SeqCst) & bit == 0
        })
    }

    pub(crate) fn remove(&self, index: usize) {
        let (word, bit) = self.bit(index);
        word.fetch_and(!bit, SeqCst);
    }

    /// Its loads are relaxed, as a read-only mapping needs.
    pub(crate) fn indices(&self) -> impl Iterator<Item = usize> {
        let words = self.0.iter().map(|word| word.load(Relaxed)).enumerate();
        words.flat_map(|(place, word)| bits(word).map(move |bit| 64 * place + bit))
    }
}
