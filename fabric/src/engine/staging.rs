//! Registered slots, through which plain slices and messages travel.

use super::message::MESSAGE_BYTES;
use ferroce::raw::{Region, Sge};
use ferroce::{Access, ProtectionDomain, Result};
use std::slice;

/// Slots are an odd number of cache lines apart, or their first lines would evict each other.
const STRIDE: usize = MESSAGE_BYTES.next_multiple_of(128) - 64;

const _: () = assert!(STRIDE >= MESSAGE_BYTES);

/// Room for one message. The region that it lies in must outlive it.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    /// A region that the library allocates has its own address for its iova.
    sge: Sge,
}

impl Slot {
    pub(super) fn allocate(pd: &ProtectionDomain, count: usize) -> Result<(Region, Vec<Self>)> {
        let region = Region::allocate(pd, count * STRIDE, Access::LOCAL_WRITE, None)?;
        region.memory().cast::<u8>().expose_provenance();
        let slots =
            (0..count).map(|index| Self { sge: region.sge(index * STRIDE, MESSAGE_BYTES as u32) });
        let slots = slots.collect();
        Ok((region, slots))
    }

    #[inline]
    pub(super) fn sge(self, length: usize) -> Sge {
        Sge { length: length as u32, ..self.sge }
    }

    /// Its first `length` bytes.
    ///
    /// # Safety
    /// While they are borrowed, the slot must not be posted, or be borrowed again.
    #[inline]
    pub(super) unsafe fn bytes<'a>(self, length: usize) -> &'a mut [u8] {
        // SAFETY: the slot has that many bytes, and the caller has them to itself.
        unsafe { &mut slice::from_raw_parts_mut(self.sge.addr as *mut u8, MESSAGE_BYTES)[..length] }
    }
}

/// It grows as far as the links' own limits let them take from it.
#[derive(Default)]
pub(super) struct Staging {
    regions: Vec<Region>,
    /// The last to be used is the first to be used again, while it is in the cache.
    free: Vec<Slot>,
}

impl Staging {
    #[inline]
    pub(super) fn take(&mut self, pd: &ProtectionDomain) -> Result<Slot> {
        self.free.pop().map_or_else(|| self.grow(pd), Ok)
    }

    #[cold]
    fn grow(&mut self, pd: &ProtectionDomain) -> Result<Slot> {
        let (region, slots) = Slot::allocate(pd, 32)?;
        self.regions.push(region);
        self.free.extend(&slots[1..]);
        Ok(slots[0])
    }

    #[inline]
    pub(super) fn give_back(&mut self, slot: Slot) {
        self.free.push(slot);
    }
}
