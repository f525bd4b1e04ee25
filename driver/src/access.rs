//! Access flags, and the rules for registering memory.

use crate::{Error, ErrorKind, Result};

bitflags::bitflags! {
    /// What a memory region, a memory window or a queue pair allows. Local reads are always
    /// allowed.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    #[repr(transparent)]
    pub struct Access: u32 {
        /// `IBV_ACCESS_LOCAL_WRITE`: receives, reads and atomics may put their results here.
        const LOCAL_WRITE = 1;
        /// `IBV_ACCESS_REMOTE_WRITE`: peers may write.
        const REMOTE_WRITE = 1 << 1;
        /// `IBV_ACCESS_REMOTE_READ`: peers may read.
        const REMOTE_READ = 1 << 2;
        /// `IBV_ACCESS_REMOTE_ATOMIC`: peers may compare-and-swap and fetch-and-add.
        const REMOTE_ATOMIC = 1 << 3;
        /// `IBV_ACCESS_MW_BIND`: memory windows may be bound to the region.
        const BIND_WINDOWS = 1 << 4;
        /// `IBV_ACCESS_ZERO_BASED`: peers address a type 2 window by offset from its start.
        const ZERO_BASED = 1 << 5;
        /// `IBV_ACCESS_RELAXED_ORDERING`: the bytes of writes may land in any order, which is faster
        /// on some hosts. Only a completion then shows that the bytes have landed. A device that
        /// cannot relax the order ignores this flag.
        const RELAXED_ORDERING = 1 << 20;
    }
}

impl Access {
    /// Remote reads, writes and atomics.
    pub const REMOTE: Self = Self::REMOTE_READ.union(Self::REMOTE_WRITE).union(Self::REMOTE_ATOMIC);

    /// Whether peers could change memory with these rights.
    pub(crate) fn lets_peers_write(self) -> bool {
        self.intersects(Self::REMOTE_WRITE | Self::REMOTE_ATOMIC)
    }

    /// The rights that a region must have before a window on the region can grant `self`.
    #[doc(hidden)]
    pub fn needed_to_bind(self) -> Self {
        match self.lets_peers_write() {
            true => Self::BIND_WINDOWS | Self::LOCAL_WRITE,
            false => Self::BIND_WINDOWS,
        }
    }

    /// Refuses rights that no region can have.
    #[doc(hidden)]
    pub fn check_for_region(self) -> Result<()> {
        let refuse = |cause| Error::new(ErrorKind::InvalidInput, "register memory", cause);
        if self.lets_peers_write() && !self.contains(Self::LOCAL_WRITE) {
            return Err(refuse("access has REMOTE_WRITE or REMOTE_ATOMIC without LOCAL_WRITE")
                .with_remedy("add LOCAL_WRITE"));
        }
        if self.contains(Self::ZERO_BASED) {
            return Err(refuse("access has ZERO_BASED, which is for type 2 windows")
                .with_remedy("give the region an iova of 0 instead"));
        }
        Ok(())
    }
}

/// The size of a transparent huge page, on a host with 4 KiB pages.
pub const HUGE_PAGE_BYTES: usize = 2 << 20;

/// The size of this machine's pages.
pub fn page_size() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// Refuses an iova that an adapter's page tables could not give to the bytes at `address`.
pub fn check_iova(address: u64, length: u64, iova: u64, page_size: u64) -> Result<()> {
    let refuse = |cause| Err(Error::new(ErrorKind::InvalidInput, "register memory", cause));
    if iova.checked_add(length).is_none() {
        return refuse(format!(
            "{length} bytes from iova {iova:#x} pass the end of the address space"
        ));
    }
    if iova % page_size != address % page_size {
        return refuse(format!(
            "iova {iova:#x} must have the same page offset as the memory ({:#x})",
            address % page_size
        ));
    }
    Ok(())
}

/// The two kinds of memory window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WindowType {
    /// Serves every queue pair of its protection domain. A new binding replaces the old binding.
    Type1,
    /// Serves only the queue pair that bound the window, until that queue pair or its peer
    /// invalidates the key.
    Type2,
}

impl WindowType {
    /// What a device needs in order to have such windows.
    pub fn capability(self) -> crate::Capabilities {
        match self {
            Self::Type1 => crate::Capabilities::WINDOW_TYPE_1,
            Self::Type2 => crate::Capabilities::WINDOW_TYPE_2,
        }
    }
}
