//! A ring with one producer and one consumer: slots of one cache line, and a data area for what
//! does not fit a slot.
//!
//! A slot carries its own sequence number, so a small message reaches the consumer in one cache
//! miss. Producers read the consumer's progress only when they run out of room.

use super::atomic::AtomicU64;
use super::atomic::Ordering::{Acquire, Relaxed, Release};

/// The size of the data area.
pub(crate) const DATA_BYTES: u32 = 512 << 10;

#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Slot {
    /// The sequence number plus one, under 32 bits of header.
    stamp: AtomicU64,
    pub(crate) words: [AtomicU64; 7],
}

/// A place in the ring. Both counts run on for ever, and wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cursor {
    pub(crate) slot: u32,
    pub(crate) data: u32,
}

impl Cursor {
    /// The number of slots must be a power of two.
    #[inline(always)]
    pub(crate) fn slot(self, slots: &[Slot]) -> &Slot {
        &slots[self.slot as usize & slots.len().checked_sub(1).expect("a ring has slots")]
    }

    /// The place `count` slots on.
    #[inline]
    pub(crate) fn ahead(self, count: u32) -> Self {
        Self { slot: self.slot.wrapping_add(count), ..self }
    }

    /// The header and the slot of the message here, if it is published.
    #[inline(always)]
    pub(crate) fn peek(self, slots: &[Slot]) -> Option<(u32, &Slot)> {
        let slot = self.slot(slots);
        // Acquire pairs with the release in `Producer::publish`.
        let stamp = slot.stamp.load(Acquire);
        (stamp as u32 == self.slot.wrapping_add(1)).then_some(((stamp >> 32) as u32, slot))
    }

    /// Steps over a message, and over its `(position, length)` in the data area if it has one.
    #[inline]
    pub(crate) fn advance(&mut self, data: Option<(u32, u32)>) {
        self.slot = self.slot.wrapping_add(1);
        if let Some((position, length)) = data {
            self.data = position.wrapping_add(whole_lines(length));
        }
    }
}

#[inline]
fn whole_lines(length: u32) -> u32 {
    length.wrapping_add(63) & !63
}

/// How far the consumer has come.
#[derive(Default)]
#[repr(C)]
pub(crate) struct ConsumerPosition(AtomicU64);

impl ConsumerPosition {
    /// Release: the consumer is done with all before `cursor`. It pairs with `get`.
    #[inline]
    pub(crate) fn set(&self, cursor: Cursor) {
        self.0.store(u64::from(cursor.data) << 32 | u64::from(cursor.slot), Release);
    }

    #[inline]
    pub(crate) fn get(&self) -> Cursor {
        let word = self.0.load(Acquire);
        Cursor { slot: word as u32, data: (word >> 32) as u32 }
    }
}

/// The producer's own state.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Producer {
    next: Cursor,
    /// Everything before this may be reused.
    free: Cursor,
}

impl Producer {
    /// A producer for a ring that is empty at `cursor`.
    pub(crate) fn at(cursor: Cursor) -> Self {
        Self { next: cursor, free: cursor }
    }

    #[inline]
    pub(crate) fn next(&self) -> Cursor {
        self.next
    }

    /// As `reserve`, for a message with nothing in the data area.
    #[inline(always)]
    pub(crate) fn reserve_slot(&mut self, slots: &[Slot], free: impl FnOnce() -> Cursor) -> bool {
        let fits = |free: Cursor| (self.next.slot.wrapping_sub(free.slot) as usize) < slots.len();
        fits(self.free) || {
            self.free = free();
            fits(self.free)
        }
    }

    /// Whether the consumer is known to be done with the slot that lies `ahead` of the next.
    #[inline(always)]
    pub(crate) fn is_free(&self, slots: &[Slot], ahead: u32) -> bool {
        (self.next.ahead(ahead).slot.wrapping_sub(self.free.slot) as usize) < slots.len()
    }

    /// Finds room for a message with `length` bytes in the data area, and returns their position.
    /// If there seems to be none, it asks `free` what may be reused by now.
    #[inline(always)]
    pub(crate) fn reserve(
        &mut self,
        slots: &[Slot],
        length: u32,
        free: impl FnOnce() -> Cursor,
    ) -> Option<u32> {
        // Data never wraps within a message.
        let left = DATA_BYTES - self.next.data % DATA_BYTES;
        let position = self.next.data.wrapping_add(if length > left { left } else { 0 });
        let end = position.wrapping_add(whole_lines(length));
        let fits = |free: Cursor| {
            (self.next.slot.wrapping_sub(free.slot) as usize) < slots.len()
                && end.wrapping_sub(free.data) <= DATA_BYTES
        };
        if !fits(self.free) {
            self.free = free();
        }
        fits(self.free).then_some(position)
    }

    /// Publishes the next slot, whose words and data the caller has filled.
    #[inline(always)]
    pub(crate) fn publish(&mut self, slots: &[Slot], header: u32, data: Option<(u32, u32)>) {
        let slot = self.next.slot(slots);
        self.next.advance(data);
        slot.stamp.store(u64::from(header) << 32 | u64::from(self.next.slot), Release);
    }
}

impl Slot {
    /// Reads a word as two halves, the low one first.
    #[inline]
    pub(crate) fn pair(&self, word: usize) -> (u32, u32) {
        let word = self.words[word].load(Relaxed);
        (word as u32, (word >> 32) as u32)
    }

    #[inline]
    pub(crate) fn set_pair(&self, word: usize, low: u32, high: u32) {
        self.words[word].store(u64::from(high) << 32 | u64::from(low), Relaxed);
    }
}
