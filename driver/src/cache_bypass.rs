//! Shortcut `CACHE_BYPASS`: a copy into a buffer that another core reads next uses non-temporal stores,
//! wherever those are clearly faster. Between cores that share no cache, `ib_write_bw` at 1 MiB is
//! 2.7 times as fast.
//!
//! A plain store must first take its cache line back from the reader's core. That is quick if the two
//! cores share a cache, and slower than a trip through memory if they do not: on two sockets, or on two
//! core complexes of an AMD processor. The scheduler may move either thread, and a virtual machine cannot
//! see where its cores are. So the writer times both kinds of stores now and then.

use crate::Shortcuts;
use crate::copy::Stores;
use std::mem;
use std::num::NonZeroU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::Instant;

/// In a shorter copy, the fence that ends non-temporal stores costs more than the stores can save.
const LEAST_BYTES: usize = 4096;
/// How much slower plain stores must be to lose a trial. The writer does not see that non-temporal stores
/// also slow a reader that shares the writer's cache.
const MARGIN: f32 = 1.3;
/// The score stays between zero and this. Its upper half chooses non-temporal stores.
const HIGHEST_SCORE: u8 = 3;
/// The copies between two trials, while the score is at one of its ends and while it is not.
const SETTLED_COPIES: u8 = 128;
const UNSETTLED_COPIES: u8 = 4;

/// Chooses the stores for the copies to one reader.
///
/// A *trial* times two copies in a row: one with the present kind of stores, and one with the other kind.
/// Each trial moves a score by one, so a single copy that was interrupted changes nothing.
#[derive(Clone, Debug)]
pub struct CacheBypass {
    is_allowed: bool,
    score: u8,
    until_trial: u8,
    /// Between the two copies of a trial: the first copy's picoseconds for each byte.
    first_cost: Option<NonZeroU32>,
    /// Non-temporal if any copy since the last fence was.
    unfenced: Stores,
}

impl CacheBypass {
    /// Begins with plain stores.
    pub fn new(shortcuts: Shortcuts) -> Self {
        let is_allowed =
            cfg!(target_arch = "x86_64") && shortcuts.contains(Shortcuts::CACHE_BYPASS);
        let (until_trial, unfenced) = (UNSETTLED_COPIES, Stores::Cached);
        Self { is_allowed, score: 1, until_trial, first_cost: None, unfenced }
    }

    /// Calls `copy`, which must copy `length` bytes with the stores that it is given, and fences.
    #[inline(always)]
    pub fn copy<R>(&mut self, length: usize, copy: impl FnOnce(Stores) -> R) -> R {
        let result = self.copy_unfenced(length, copy);
        if length >= LEAST_BYTES {
            self.fence();
        }
        result
    }

    /// As [`Self::copy`], for one of several copies that are published together, after [`Self::fence`].
    /// Between cores that share no cache, `ib_read_bw` at 4 KiB is 1.8 times as fast as with a fence for each.
    #[inline(always)]
    pub fn copy_unfenced<R>(&mut self, length: usize, copy: impl FnOnce(Stores) -> R) -> R {
        match length >= LEAST_BYTES && self.is_allowed {
            true => self.copy_long(length, copy),
            false => copy(Stores::Cached),
        }
    }

    /// Orders the copies so far before this thread's next release store.
    #[inline(always)]
    pub fn fence(&mut self) {
        mem::replace(&mut self.unfenced, Stores::Cached).fence();
    }

    #[inline(never)]
    fn copy_long<R>(&mut self, length: usize, copy: impl FnOnce(Stores) -> R) -> R {
        let (stores, is_timed) = self.next();
        if stores == Stores::NonTemporal {
            self.unfenced = stores;
        }
        let start = is_timed.then(Instant::now);
        let result = copy(stores);
        if let Some(start) = start {
            // The time must include the stores that are still in the store buffer.
            self.fence();
            fence(SeqCst);
            self.record((start.elapsed().as_secs_f32() * 1e12 / length as f32) as u32);
        }
        result
    }

    fn bypasses(&self) -> bool {
        self.score > HIGHEST_SCORE / 2
    }

    /// The stores for the next copy, and whether that copy's cost must be recorded.
    fn next(&mut self) -> (Stores, bool) {
        let bypasses = self.bypasses() != self.first_cost.is_some();
        let is_timed = self.until_trial == 0;
        self.until_trial = self.until_trial.saturating_sub(1);
        (if bypasses { Stores::NonTemporal } else { Stores::Cached }, is_timed)
    }

    fn record(&mut self, cost: u32) {
        let Some(first) = self.first_cost.take().map(NonZeroU32::get) else {
            self.first_cost = NonZeroU32::new(cost.max(1));
            return;
        };
        let (cached, non_temporal) = if self.bypasses() { (cost, first) } else { (first, cost) };
        self.score = match cached as f32 > MARGIN * non_temporal as f32 {
            true => (self.score + 1).min(HIGHEST_SCORE),
            false => self.score.saturating_sub(1),
        };
        let is_settled = matches!(self.score, 0 | HIGHEST_SCORE);
        self.until_trial = if is_settled { SETTLED_COPIES } else { UNSETTLED_COPIES };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes `copies` copies at these costs, and returns how many had non-temporal stores.
    fn run(bypass: &mut CacheBypass, copies: usize, (cached, non_temporal): (u32, u32)) -> usize {
        let bypasses = |_: &usize| {
            let (stores, is_timed) = bypass.next();
            if is_timed {
                bypass.record(if stores == Stores::Cached { cached } else { non_temporal });
            }
            stores == Stores::NonTemporal
        };
        (0..copies).filter(bypasses).count()
    }

    const SHARED_CACHE: (u32, u32) = (55, 50);
    const SEPARATE_CACHES: (u32, u32) = (150, 50);

    #[test]
    fn the_stores_follow_the_cores_as_those_move() {
        let mut bypass = CacheBypass::new(Shortcuts::all());
        for _ in 0..2 {
            run(&mut bypass, 150, SEPARATE_CACHES);
            assert!(run(&mut bypass, 1000, SEPARATE_CACHES) >= 990);
            run(&mut bypass, 150, SHARED_CACHE);
            assert!(run(&mut bypass, 1000, SHARED_CACHE) <= 10);
        }
    }

    #[test]
    fn one_trial_that_was_interrupted_changes_nothing() {
        let mut bypass = CacheBypass::new(Shortcuts::all());
        run(&mut bypass, 6, SHARED_CACHE);
        assert_eq!(run(&mut bypass, 130, (50_000, 50)), 1);
        assert_eq!(run(&mut bypass, 100, SHARED_CACHE), 1);
    }

    #[test]
    fn a_non_temporal_copy_awaits_its_fence_even_behind_a_plain_copy() {
        let mut bypass = CacheBypass { is_allowed: true, ..CacheBypass::new(Shortcuts::all()) };
        let mut copy_with = |score| {
            bypass.score = score;
            bypass.copy_unfenced(LEAST_BYTES, |stores| stores)
        };
        assert_eq!([copy_with(HIGHEST_SCORE), copy_with(0)], [Stores::NonTemporal, Stores::Cached]);
        assert_eq!(bypass.unfenced, Stores::NonTemporal);
        bypass.score = HIGHEST_SCORE;
        bypass.copy(LEAST_BYTES, drop);
        assert_eq!(bypass.unfenced, Stores::Cached);
    }

    #[test]
    fn short_copies_and_those_without_the_shortcut_use_plain_stores() {
        for (shortcuts, length) in [(Shortcuts::all(), 4095), (Shortcuts::empty(), 1 << 20)] {
            let mut bypass = CacheBypass::new(shortcuts);
            assert!((0..300).all(|_| bypass.copy(length, |stores| stores == Stores::Cached)));
        }
    }
}
