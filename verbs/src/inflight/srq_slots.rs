//! The slots of a shared receive queue (SRQ), whose receives complete in any order and on any CQ.

use super::Slot;
use super::wr_id::{SLOW_PATH, SRQ, join};
use crossbeam_queue::ArrayQueue;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

pub(crate) struct SrqSlots {
    pub(crate) id: u32,
    /// The device orders the thread that fills a slot before the thread that empties the slot, so
    /// these locks are never contended.
    slots: Box<[Mutex<Option<Slot>>]>,
    free: ArrayQueue<u32>,
    /// Whether a queue pair was dropped while its peer was stalled, perhaps in a copy to a receive.
    has_stalled_peer: AtomicBool,
}

impl SrqSlots {
    pub(crate) fn new(depth: u32) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let number = NEXT.fetch_add(1, Relaxed);
        let id = SRQ | (number % SLOW_PATH as u32);
        let free = ArrayQueue::new(depth.max(1) as usize);
        (0..depth).for_each(|slot| _ = free.push(slot));
        let slots = (0..depth).map(|_| Mutex::new(None)).collect();
        Self { id, slots, free, has_stalled_peer: false.into() }
    }

    pub(crate) fn note_stalled_peer(&self) {
        // The release of the last reference to the slots orders this store before the drop.
        self.has_stalled_peer.store(true, Relaxed);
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
        Ok(join(self.id, number))
    }

    pub(crate) fn take(&self, number: u32) -> Option<Slot> {
        let slot = self.slots.get(number as usize)?.lock().unwrap().take()?;
        _ = self.free.push(number);
        Some(slot)
    }
}

impl Drop for SrqSlots {
    fn drop(&mut self) {
        if *self.has_stalled_peer.get_mut() {
            let posted = (0..self.depth()).filter_map(|number| self.take(number));
            posted.for_each(|slot| slot.memory.unpack().retire());
        }
    }
}
