//! Posted receives, in the order of posting.
//!
//! A queue pair keeps two of these: a private one that it copies by, and a shared one in which
//! its peer checks a receive before it sends.

use super::heap::{Block, Heap};
use super::segment::{Plain, Segment, View};
use crate::cache;
use crate::limits::{QUEUE_DEPTH, SGES};
use ferroce_driver::{LocalKey, Sge};
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// A receive's head (its stamp and count, and its `wr_id`), or one of its entries.
#[repr(C)]
pub(crate) struct Cell([AtomicU64; 2]);

// SAFETY: it has only atomics.
unsafe impl Plain for Cell {}

/// How many receives a ring holds, and how many entries each may have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) depth: u32,
    pub(crate) sges: u32,
}

impl Shape {
    /// More than the depth: in a full ring, each post would take away the very cache line that
    /// the peer reads next.
    fn places(self) -> usize {
        (self.depth as usize + 8).next_power_of_two()
    }

    fn cells(self) -> usize {
        self.places() * (self.sges as usize + 1)
    }
}

pub(crate) struct ReceiveRing {
    cells: View<[Cell]>,
    mask: usize,
    stride: usize,
}

/// One posted receive.
#[derive(Clone, Copy)]
pub(crate) struct Posted<'a> {
    head: &'a Cell,
    sges: &'a [Cell],
}

impl ReceiveRing {
    fn new(cells: View<[Cell]>, shape: Shape) -> Self {
        let mask = shape.places() - 1;
        Self { cells, mask, stride: shape.sges as usize + 1 }
    }

    pub(crate) fn private(shape: Shape) -> ferroce_driver::Result<Self> {
        Ok(Self::new(View::boxed(shape.cells())?, shape))
    }

    /// A new ring in this process's heap.
    pub(crate) fn allocate(heap: &Arc<Heap>, shape: Shape) -> io::Result<(Self, Block)> {
        let block = heap.allocate(shape.cells() * size_of::<Cell>())?;
        Ok((Self::at(&heap.segment, block.offset(), shape).expect("the block holds it"), block))
    }

    pub(crate) fn at(segment: &Arc<Segment>, offset: u64, shape: Shape) -> Option<Self> {
        if shape.depth > QUEUE_DEPTH || shape.sges as usize > SGES {
            return None;
        }
        Some(Self::new(segment.view(offset, shape.cells())?, shape))
    }

    #[inline(always)]
    fn place(&self, sequence: u32) -> &[Cell] {
        let start = (sequence as usize & self.mask) * self.stride;
        // SAFETY: both constructors take `Shape::cells` cells: `stride`, which is at least 1, for
        // each value of the mask.
        unsafe {
            std::hint::assert_unchecked(self.stride > 0);
            self.cells.get_unchecked(start..start + self.stride)
        }
    }

    /// Starts fetching a receive from the cache of the process that posted it.
    #[inline(always)]
    pub(crate) fn prefetch(&self, sequence: u32) {
        cache::prefetch(self.place(sequence).as_ptr());
    }

    /// The receive that was here before must be finished.
    #[inline(always)]
    pub(crate) fn publish(&self, sequence: u32, wr_id: u64, sges: &[Sge]) {
        let place = self.place(sequence);
        match (&place[1..], sges) {
            ([cell, ..], [sge]) => cell.set(sge),
            (cells, _) => cells.iter().zip(sges).for_each(|(cell, sge)| cell.set(sge)),
        }
        place[0].0[1].store(wr_id, Relaxed);
        let stamp = (sges.len() as u64) << 32 | u64::from(sequence.wrapping_add(1));
        place[0].0[0].store(stamp, Release);
    }

    /// Publishes a receive of `other`, which has the same shape. Gives its entry, if it has just one.
    #[inline(always)]
    pub(crate) fn publish_copy(&self, other: &Self, sequence: u32) -> Option<Sge> {
        let (from, to) = (other.place(sequence), self.place(sequence));
        let [stamp, wr_id] = from[0].0.each_ref().map(|word| word.load(Relaxed));
        let only = match (&from[1..], &to[1..], stamp >> 32) {
            ([from, ..], [to, ..], 1) => Some(from.sge()).inspect(|sge| to.set(sge)),
            (from, to, count) => {
                to.iter().zip(from).take(count as usize).for_each(|(to, from)| to.set(&from.sge()));
                None
            }
        };
        to[0].0[1].store(wr_id, Relaxed);
        // Release pairs with the acquire in `get`.
        to[0].0[0].store(stamp, Release);
        only
    }

    #[inline(always)]
    pub(crate) fn get(&self, sequence: u32) -> Option<Posted<'_>> {
        let (head, room) = self.place(sequence).split_first()?;
        // Acquire pairs with the release in `publish`.
        let stamp = head.0[0].load(Acquire);
        if stamp as u32 != sequence.wrapping_add(1) {
            return None;
        }
        Some(Posted { head, sges: room.get(..(stamp >> 32) as usize)? })
    }

    /// The `wr_id` and the first entry of a receive, if that is posted and the entry not empty.
    #[inline(always)]
    pub(crate) fn first(&self, sequence: u32) -> Option<(u64, Sge)> {
        let posted = self.get(sequence)?;
        Some((posted.wr_id(), posted.sges.first()?.sge())).filter(|(_, sge)| sge.length != 0)
    }
}

impl Posted<'_> {
    #[inline]
    pub(crate) fn wr_id(self) -> u64 {
        self.head.0[1].load(Relaxed)
    }

    #[inline]
    pub(crate) fn sges(self) -> impl Iterator<Item = Sge> {
        self.sges.iter().map(Cell::sge)
    }
}

impl Cell {
    #[inline(always)]
    fn set(&self, sge: &Sge) {
        self.0[0].store(sge.addr, Relaxed);
        self.0[1].store(u64::from(sge.lkey.0) << 32 | u64::from(sge.length), Relaxed);
    }

    #[inline(always)]
    fn sge(&self) -> Sge {
        let word = self.0[1].load(Relaxed);
        Sge {
            addr: self.0[0].load(Relaxed),
            length: word as u32,
            lkey: LocalKey((word >> 32) as u32),
        }
    }
}
