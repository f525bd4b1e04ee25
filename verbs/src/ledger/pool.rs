//! The slots of a shared receive queue, whose receives end in any order and on any queue.

use super::{SPECIAL, Slot, join};
use crossbeam_queue::ArrayQueue;
use std::sync::Mutex;

pub(crate) struct Pool {
    pub(crate) name: u32,
    /// The device orders the one who fills a slot and the one who empties it, so these locks are
    /// never contended.
    slots: Box<[Mutex<Option<Slot>>]>,
    free: ArrayQueue<u32>,
}

impl Pool {
    /// The bit that tells a pool's name from a ring's.
    pub(crate) const NAMES: u32 = 1 << 31;

    pub(crate) fn new(depth: u32) -> Self {
        static NEXT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
        let number = NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        let name = Self::NAMES | (number % SPECIAL as u32);
        let free = ArrayQueue::new(depth.max(1) as usize);
        (0..depth).for_each(|slot| _ = free.push(slot));
        Self { name, slots: (0..depth).map(|_| Mutex::new(None)).collect(), free }
    }

    pub(crate) fn depth(&self) -> u32 {
        self.slots.len() as u32
    }

    pub(crate) fn room(&self) -> u32 {
        self.free.len() as u32
    }

    /// Fills a slot and returns its `wr_id`, or gives `slot` back if there is no room.
    pub(crate) fn put(&self, slot: Slot) -> Result<u64, Slot> {
        let Some(number) = self.free.pop() else { return Err(slot) };
        *self.slots[number as usize].lock().unwrap() = Some(slot);
        Ok(join(self.name, number))
    }

    pub(crate) fn take(&self, number: u32) -> Option<Slot> {
        let slot = self.slots.get(number as usize)?.lock().unwrap().take()?;
        _ = self.free.push(number);
        Some(slot)
    }
}
