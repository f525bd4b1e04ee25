//! What each key allows. The owner writes the table; it and its peers check accesses against it.

use super::segment::{Plain, View};
use crate::fault::{Cause, Fault};
use crate::limits::KEYS;
use crate::os::RegionId;
use crate::spans::Run;
use ferroce_driver::{Access, LocalKey, Sge, Status};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

/// The right that regions have and windows lack: to be named by a local key.
pub(crate) const LOCAL_READ: Access = Access::from_bits_retain(1 << 31);

#[repr(C, align(64))]
pub(crate) struct KeyEntry {
    /// Zero, which is no key, while the rest is changed.
    key: AtomicU32,
    pd: AtomicU32,
    access: AtomicU32,
    qp: AtomicU32,
    iova: AtomicU64,
    length: AtomicU64,
    address: AtomicU64,
    offset: AtomicU64,
    region: AtomicU32,
}

// SAFETY: it has only atomics.
unsafe impl Plain for KeyEntry {}

/// What a key allows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Permit {
    pub(crate) pd: u32,
    pub(crate) access: Access,
    /// The serial number of the only queue pair that may use it, or zero for any.
    pub(crate) qp: u32,
    pub(crate) iova: u64,
    pub(crate) length: u64,
    pub(crate) place: Place,
}

/// Where bytes are in the process that owns them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub(crate) address: u64,
    /// Their offset in its memory file, or zero for the caller's own memory.
    pub(crate) offset: u64,
    /// The number under which the caller's own memory is tracked.
    pub(crate) region: Option<RegionId>,
}

impl Place {
    /// The first `length` bytes, for the process that owns them.
    #[inline(always)]
    pub(crate) fn run(&self, length: usize) -> Run {
        Run { start: self.address as *mut u8, length, region: self.region }
    }
}

/// A region that receives may fill. The default has no bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Writable {
    key: LocalKey,
    iova: u64,
    length: u64,
    address: u64,
    region: Option<RegionId>,
}

impl Writable {
    /// The bytes of `sge`, which must not be empty, if they are in this region.
    #[inline(always)]
    pub(crate) fn find(&self, sge: &Sge) -> Option<Run> {
        let within = sge.addr.wrapping_sub(self.iova);
        let start = self.address.wrapping_add(within) as *mut u8;
        (sge.lkey == self.key && self.length.checked_sub(within)? >= sge.length.into())
            .then_some(Run { start, length: sge.length as usize, region: self.region })
    }
}

/// Who asks: a protection domain, and the serial number of a queue pair.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scope {
    pub(crate) pd: u32,
    pub(crate) qp: u32,
}

/// A key is 4 random bits, 20 bits of salted index, and 8 bits that windows count up.
#[derive(Clone)]
pub(crate) struct KeyTable {
    entries: View<[KeyEntry; KEYS]>,
    salt: u32,
}

impl KeyTable {
    pub(crate) fn new(entries: View<[KeyEntry; KEYS]>, salt: u32) -> Self {
        Self { entries, salt }
    }

    #[inline]
    pub(crate) fn index_of(&self, key: u32) -> usize {
        (key >> 8 ^ self.salt) as usize % KEYS
    }

    /// A key for `index`. Its top bit is set, so that no binding of a window makes it zero.
    pub(crate) fn key_for(&self, index: usize, random: u32) -> u32 {
        1 << 31 | random & 0x7000_00ff | (((index ^ self.salt as usize) % KEYS) as u32) << 8
    }

    pub(crate) fn publish(&self, key: u32, permit: &Permit) {
        let entry = &self.entries[self.index_of(key)];
        // Pairs with the fence in `check`: who sees a new field sees that the old key is gone.
        fence(Release);
        entry.pd.store(permit.pd, Relaxed);
        entry.access.store(permit.access.bits(), Relaxed);
        entry.qp.store(permit.qp, Relaxed);
        entry.iova.store(permit.iova, Relaxed);
        entry.length.store(permit.length, Relaxed);
        entry.address.store(permit.place.address, Relaxed);
        entry.offset.store(permit.place.offset, Relaxed);
        entry.region.store(permit.place.region.map_or(0, RegionId::get), Relaxed);
        entry.key.store(key, Release);
    }

    /// SeqCst: a peer that marks its visit after this will not find the key.
    pub(crate) fn withdraw(&self, key: u32) {
        self.entries[self.index_of(key)].key.store(0, SeqCst);
    }

    /// Whether receives in `pd` may still use `key`, as they once could. A region keeps its bytes
    /// for as long as its key, but not its rights.
    #[inline(always)]
    pub(crate) fn still_receives(&self, key: u32, pd: u32) -> bool {
        let entry = &self.entries[self.index_of(key)];
        let lacking = !entry.access.load(Relaxed) & Access::LOCAL_WRITE.bits();
        (entry.key.load(Relaxed) ^ key) | (entry.pd.load(Relaxed) ^ pd) | lacking == 0
    }

    /// Finds the `length` bytes at `addr`, if `key` gives `scope` the rights `need` to them.
    #[inline(always)]
    pub(crate) fn check(
        &self,
        key: u32,
        scope: Scope,
        need: Access,
        addr: u64,
        length: u64,
    ) -> Result<Place, Cause> {
        let entry = &self.entries[self.index_of(key)];
        if entry.key.load(SeqCst) != key || key == 0 {
            return Err(Cause::BadKey);
        }
        if entry.pd.load(Relaxed) != scope.pd {
            return Err(Cause::OtherDomain);
        }
        if !Access::from_bits_retain(entry.access.load(Relaxed)).contains(need) {
            return Err(Cause::NoRight);
        }
        if !need.contains(LOCAL_READ) && ![0, scope.qp].contains(&entry.qp.load(Relaxed)) {
            return Err(Cause::OtherQueuePair);
        }
        let (within, size) =
            (addr.wrapping_sub(entry.iova.load(Relaxed)), entry.length.load(Relaxed));
        if within > size || length > size - within {
            return Err(Cause::OutOfRange);
        }
        let (address, offset) = (entry.address.load(Relaxed), entry.offset.load(Relaxed));
        let region = RegionId::new(entry.region.load(Relaxed));
        // The fields belong to this key only if it is still there after them.
        fence(Acquire);
        if entry.key.load(Relaxed) != key {
            return Err(Cause::BadKey);
        }
        let offset = if offset == 0 { 0 } else { offset.wrapping_add(within) };
        Ok(Place { address: address.wrapping_add(within), offset, region })
    }

    /// Checks a scatter/gather entry, for writing or only for reading.
    #[inline(always)]
    pub(crate) fn check_local(&self, pd: u32, sge: &Sge, write: bool) -> Result<Place, Cause> {
        let need = if write { LOCAL_READ | Access::LOCAL_WRITE } else { LOCAL_READ };
        self.check(sge.lkey.0, Scope { pd, qp: 0 }, need, sge.addr, sge.length.into())
    }

    /// All that `key` lets a receive in `pd` fill.
    #[inline(always)]
    pub(crate) fn writable(&self, pd: u32, key: LocalKey) -> Option<Writable> {
        let need = LOCAL_READ | Access::LOCAL_WRITE;
        let (iova, length, place) = self.whole(key.0, Scope { pd, qp: 0 }, need)?;
        Some(Writable { key, iova, length, address: place.address, region: place.region })
    }

    /// The addresses that `key` gives `scope` the rights `need` to, and where they are.
    #[inline(always)]
    pub(crate) fn whole(&self, key: u32, scope: Scope, need: Access) -> Option<(u64, u64, Place)> {
        let entry = &self.entries[self.index_of(key)];
        let (iova, length) = (entry.iova.load(Relaxed), entry.length.load(Relaxed));
        Some((iova, length, self.check(key, scope, need, iova, length).ok()?))
    }

    /// Checks that a receive can take `length` bytes, and calls `each` with every entry that gets
    /// some, its place, and how many it gets.
    #[inline(always)]
    pub(crate) fn check_receive(
        &self,
        pd: u32,
        sges: impl IntoIterator<Item = Sge>,
        mut length: usize,
        mut each: impl FnMut(Sge, Place, usize),
    ) -> Result<(), Fault> {
        if length == 0 {
            return Ok(());
        }
        for sge in sges.into_iter().filter(|sge| sge.length != 0) {
            let place = self
                .check_local(pd, &sge, true)
                .map_err(|cause| Fault::new(Status::LOCAL_PROTECTION, cause))?;
            let taken = length.min(sge.length as usize);
            each(sge, place, taken);
            length -= taken;
            if length == 0 {
                return Ok(());
            }
        }
        Err(Fault::new(Status::LOCAL_LENGTH, Cause::ReceiveTooSmall))
    }
}
