//! Pages in which a connection builds its large batches, and which the kernel then sends with no copy.
//!
//! The kernel does not say when it has read them. But an acknowledgement does, so a block is used
//! again once a packet has been answered that had not been sent before the block's last. What the
//! kernel has repeated or reordered may be read later still. Two rules make that harmless:
//!
//! - The pages serve one connection, and are unmapped with it. So the peer sees only its own packets.
//! - A packet's sequence number is written last. Until then it passes for one that has been answered.

use memmap2::{Advice, MmapMut};
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const BLOCK_BYTES: usize = 64 << 10;
/// They hold more than the largest window, and fill one huge page.
const BLOCKS: usize = 32;
/// The connections of a process that get such pages. The kernel copies for the others.
const MOST_LENDERS: usize = 16;

static LENDERS: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Loans {
    pages: MmapMut,
    /// The packet whose answer frees each block.
    newest: [Option<u32>; BLOCKS],
}

fn is_before(one: u32, other: u32) -> bool {
    one.wrapping_sub(other).cast_signed() < 0
}

impl Loans {
    pub(super) fn new() -> Option<Box<Self>> {
        let one_more = |count| (count < MOST_LENDERS).then_some(count + 1);
        LENDERS.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        let pages = MmapMut::map_anon(BLOCKS * BLOCK_BYTES);
        let pages = pages.inspect_err(|_| _ = LENDERS.fetch_sub(1, Relaxed)).ok()?;
        _ = pages.advise(Advice::HugePage);
        Some(Box::new(Self { pages, newest: [None; BLOCKS] }))
    }

    /// Takes the first block that is free, to keep the others out of the cache.
    pub(super) fn take(&mut self, in_flight: &Range<u32>) -> Option<usize> {
        for newest in &mut self.newest {
            newest.take_if(|newest| is_before(*newest, in_flight.start));
        }
        let index = self.newest.iter().position(Option::is_none)?;
        // If its packets are sent again, their answers may be to the earlier copies.
        self.newest[index] = Some(in_flight.end);
        Some(index)
    }

    #[inline]
    pub(super) fn block(&mut self, index: usize) -> &mut [u8] {
        &mut self.pages[index * BLOCK_BYTES..][..BLOCK_BYTES]
    }

    /// Notes that the packet `sequence` is in a block.
    #[inline]
    pub(super) fn note(&mut self, index: usize, sequence: u32) {
        let newest = self.newest[index].get_or_insert(sequence);
        if is_before(*newest, sequence) {
            *newest = sequence;
        }
    }
}

impl Drop for Loans {
    fn drop(&mut self) {
        LENDERS.fetch_sub(1, Relaxed);
    }
}
