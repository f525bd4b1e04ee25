//! Posted receives, in the order of posting.
//!
//! A queue pair keeps two of these: a private one that it copies by, and a shared one in which
//! its peer checks a receive before it sends.

use super::heap::{Block, Heap};
use super::segment::{Plain, Segment, View};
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
    fn cells(self) -> usize {
        (self.depth as usize).next_power_of_two() * (self.sges as usize + 1)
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
        let mask = (shape.depth as usize).next_power_of_two() - 1;
        Self { cells, mask, stride: shape.sges as usize + 1 }
    }

    pub(crate) fn private(shape: Shape) -> Self {
        Self::new(View::boxed(shape.cells()), shape)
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

    #[inline]
    fn place(&self, sequence: u32) -> &[Cell] {
        &self.cells[(sequence as usize & self.mask) * self.stride..][..self.stride]
    }

    /// The receive that was here before must be finished.
    #[inline]
    pub(crate) fn publish(&self, sequence: u32, wr_id: u64, sges: &[Sge]) {
        let place = self.place(sequence);
        for (cell, sge) in place[1..].iter().zip(sges) {
            cell.0[0].store(sge.addr, Relaxed);
            cell.0[1].store(u64::from(sge.lkey.0) << 32 | u64::from(sge.length), Relaxed);
        }
        place[0].0[1].store(wr_id, Relaxed);
        let stamp = (sges.len() as u64) << 32 | u64::from(sequence.wrapping_add(1));
        place[0].0[0].store(stamp, Release);
    }

    #[inline]
    pub(crate) fn get(&self, sequence: u32) -> Option<Posted<'_>> {
        let (head, room) = self.place(sequence).split_first()?;
        // Acquire pairs with the release in `publish`.
        let stamp = head.0[0].load(Acquire);
        if stamp as u32 != sequence.wrapping_add(1) {
            return None;
        }
        Some(Posted { head, sges: room.get(..(stamp >> 32) as usize)? })
    }
}

impl Posted<'_> {
    #[inline]
    pub(crate) fn wr_id(self) -> u64 {
        self.head.0[1].load(Relaxed)
    }

    #[inline]
    pub(crate) fn sges(self) -> impl Iterator<Item = Sge> {
        self.sges.iter().map(|cell| {
            let word = cell.0[1].load(Relaxed);
            let lkey = LocalKey((word >> 32) as u32);
            Sge { addr: cell.0[0].load(Relaxed), length: word as u32, lkey }
        })
    }
}
