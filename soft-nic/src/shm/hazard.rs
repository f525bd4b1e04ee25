//! Hazards: how a requester tells its peer which of the peer's memory it is using.
//!
//! The scheme is that of hazard pointers. A requester publishes its hazard, and then checks the key
//! and the connection's epoch. The responder's process withdraws the key or ends the epoch, and then
//! reads the hazard. So at least one of the two sees the other.
//!
//! Shortcut `EARLY_HAZARD`: publishing a hazard takes a fence, and so does taking the send queue's lock.
//! So a post raises a flag before it takes the lock. While the flag is up, the hazard that was published
//! last counts as published again. The rate of single 8 B writes gains 11%.

use super::atomic::Ordering::{Relaxed, Release, SeqCst};
use super::atomic::{AtomicU32, AtomicU64};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Hazard(u64);

impl Hazard {
    pub(crate) const NONE: Self = Self(0);
    const ACTIVE: u64 = 1 << 63;

    /// The requester uses the message ring of the QP numbered `target` and, unless `key` is zero,
    /// the memory behind `key`.
    #[inline]
    pub(crate) fn active(target: u32, key: u32) -> Self {
        Self(Self::ACTIVE | Self::waiting(target).0 | u64::from(key))
    }

    /// The requester only reads replies from the message ring of the QP numbered `target`.
    #[inline]
    pub(crate) fn waiting(target: u32) -> Self {
        Self(u64::from(target) << 32)
    }

    #[inline]
    pub(crate) fn is_active(self) -> bool {
        self.0 & Self::ACTIVE != 0
    }

    pub(crate) fn target(self) -> u32 {
        ((self.0 & !Self::ACTIVE) >> 32) as u32
    }

    pub(crate) fn key(self) -> u32 {
        self.0 as u32
    }
}

/// What one QP is doing in its peer's memory.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct HazardSlot {
    hazard: AtomicU64,
    /// The hazard that was published last.
    last: AtomicU64,
    /// Any thread that posts raises this flag. Only the holder of the send queue's lock lowers it.
    is_posting: AtomicU32,
    /// The remote iovecs of a `process_vm_writev` or `process_vm_readv`.
    pub(crate) iovecs: [[AtomicU64; 2]; 3],
}

impl HazardSlot {
    /// Comes before the requester's checks. SeqCst pairs with `get`.
    #[inline(always)]
    pub(crate) fn publish(&self, hazard: Hazard) {
        self.hazard.swap(hazard.0, SeqCst);
        // Release pairs with `get`, as in `retreat`.
        self.last.store(hazard.0, Release);
    }

    /// Publishes the last hazard again, as soon as a `SeqCst` fence has followed.
    #[inline(always)]
    pub(crate) fn begin_post(&self) {
        self.is_posting.store(1, Relaxed);
    }

    /// Whether the last hazard counts as published. The requester's checks may follow.
    #[inline(always)]
    pub(crate) fn is_posting(&self) -> bool {
        self.is_posting.load(SeqCst) != 0
    }

    /// Ends the effect of `begin_post`. Release pairs with `get`.
    #[inline(always)]
    pub(crate) fn end_post(&self) {
        self.is_posting.store(0, Release);
    }

    /// For the end of a connection.
    pub(crate) fn forget_last(&self) {
        self.last.store(Hazard::NONE.0, Release);
    }

    /// Ends an access, leaving `hazard`, which is not active. Release pairs with `get`: a process
    /// that sees the requester gone sees all that the requester wrote.
    #[inline(always)]
    pub(crate) fn retreat(&self, hazard: Hazard) {
        self.hazard.store(hazard.0, Release);
        self.end_post();
    }

    /// Comes after the owner has withdrawn a key or ended an epoch.
    pub(crate) fn get(&self) -> Hazard {
        // In this order, because `retreat` leaves its hazard before it lowers the flag.
        let (is_posting, hazard) = (self.is_posting(), Hazard(self.hazard.load(SeqCst)));
        let last = Hazard(self.last.load(SeqCst));
        if is_posting && !hazard.is_active() && last.is_active() { last } else { hazard }
    }

    /// The address in the first iovec, which is that of the peer's guard page. The peer zeroes the
    /// word to cancel the accesses of a requester that is not running. A system call that has not
    /// started then fails, and so do the restartable stores into mapped memory.
    #[inline(always)]
    pub(crate) fn permit(&self) -> &AtomicU64 {
        &self.iovecs[0][0]
    }
}
