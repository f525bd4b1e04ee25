//! The table of memory keys, and the check of an access against a key.
//!
//! The owner of the memory writes the table. The owner and its peers check accesses against it, so
//! the check lives beside the table.

use super::key_entry::{KeyEntry, MrEntry, Version};
use super::segment::{Plain, View};
use crate::limits::KEYS;
use crate::sys::RegionId;
use crate::wc_error::Cause;
use ferroce_driver::Access;

/// The right to be named by a local key. Regions have it, and windows do not.
pub(crate) const LOCAL_READ: Access = Access::from_bits_retain(1 << 31);
/// The right to be mapped by a peer's program. A region has it if its pages are freed with it.
pub(crate) const LEASABLE: Access = Access::from_bits_retain(1 << 30);
/// The rights that a receive, a read or an atomic needs of its local key.
pub(crate) const LOCAL_SINK: Access = LOCAL_READ.union(Access::LOCAL_WRITE);

/// The bit that is set in every key, and the bit that is set in the keys of regions with relaxed ordering.
/// The soft NIC keeps the order in such regions all the same, except under the checker.
const KEY_MARK: u32 = 1 << 31;
const RELAXED_KEY: u32 = 1 << 28;

/// Whether a soft NIC's key is for a region with relaxed ordering. So a requester knows that on any path.
pub(crate) fn has_relaxed_ordering(key: u32) -> bool {
    key & (KEY_MARK | RELAXED_KEY) == KEY_MARK | RELAXED_KEY
}

// SAFETY: an entry has only atomics.
unsafe impl Plain for KeyEntry {}

/// Who makes an access: a protection domain, and the serial number of a QP.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scope {
    pub(crate) pd: u32,
    pub(crate) qp: u32,
}

/// Where registered bytes are in the process that owns them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Translation {
    pub(crate) address: u64,
    /// The offset in the owner's memory file, or zero for the program's own memory.
    pub(crate) offset: u64,
    /// The number under which the program's own memory is tracked.
    pub(crate) region: Option<RegionId>,
}

impl Translation {
    #[inline(always)]
    pub(crate) fn skip(self, bytes: u64) -> Self {
        let offset = if self.offset == 0 { 0 } else { self.offset.wrapping_add(bytes) };
        Self { address: self.address.wrapping_add(bytes), offset, ..self }
    }

    /// The entry of a key for the `length` bytes here, which requests address from `iova` on.
    pub(crate) fn entry(self, scope: Scope, access: Access, iova: u64, length: u64) -> MrEntry {
        let (Self { address, offset, region }, Scope { pd, qp }) = (self, scope);
        let region = region.map_or(0, RegionId::get);
        MrEntry { pd, access: access.bits(), qp, iova, length, address, offset, region }
    }
}

/// All the memory behind a key that has passed every check but that of the range.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Grant {
    iova: u64,
    pub(crate) length: u64,
    pub(crate) start: Translation,
    pub(crate) version: Version,
}

impl Grant {
    /// Checks that the `length` bytes at `addr` are in range, and returns their offset in the grant.
    #[inline(always)]
    pub(crate) fn offset_of(&self, addr: u64, length: u64) -> Result<u64, Cause> {
        let within = addr.wrapping_sub(self.iova);
        match self.length.checked_sub(within) {
            Some(rest) if length <= rest => Ok(within),
            _ => Err(Cause::OutOfRange),
        }
    }

    #[inline(always)]
    pub(crate) fn translate(&self, addr: u64, length: u64) -> Result<Translation, Cause> {
        Ok(self.start.skip(self.offset_of(addr, length)?))
    }
}

/// A key is `KEY_MARK`, 2 random bits, `RELAXED_KEY`, 20 bits of salted index, and 8 bits that windows count up.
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
    pub(crate) fn key_for(&self, index: usize, random: u32, access: Access) -> u32 {
        let relaxed = if access.contains(Access::RELAXED_ORDERING) { RELAXED_KEY } else { 0 };
        KEY_MARK
            | relaxed
            | random & 0x6000_00ff
            | (((index ^ self.salt as usize) % KEYS) as u32) << 8
    }

    #[inline(always)]
    pub(crate) fn entry(&self, key: u32) -> &KeyEntry {
        &self.entries[self.index_of(key)]
    }

    /// Checks that `key` gives `scope` the rights `need`.
    #[inline(always)]
    pub(crate) fn authorize(&self, key: u32, scope: Scope, need: Access) -> Result<Grant, Cause> {
        let (MrEntry { pd, access, qp, iova, length, address, offset, region }, version) =
            self.entry(key).read(key).ok_or(Cause::BadKey)?;
        if pd != scope.pd {
            return Err(Cause::OtherDomain);
        }
        if !Access::from_bits_retain(access).contains(need) {
            return Err(Cause::NoRight);
        }
        if !need.contains(LOCAL_READ) && qp != 0 && qp != scope.qp {
            return Err(Cause::OtherQueuePair);
        }
        let start = Translation { address, offset, region: RegionId::new(region) };
        Ok(Grant { iova, length, start, version })
    }

    /// Finds the `length` bytes at `addr`, if `key` gives `scope` the rights `need` to them.
    #[inline(always)]
    pub(crate) fn check(
        &self,
        key: u32,
        scope: Scope,
        need: Access,
        (addr, length): (u64, u64),
    ) -> Result<Translation, Cause> {
        self.authorize(key, scope, need)?.translate(addr, length)
    }
}
