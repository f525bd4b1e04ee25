//! Regions and windows.

use crate::ProtectionDomain;
use crate::backend::{self, Backend, create, dispatch};
use ferroce_driver::contract::{Device as _, DmaBufRange, Region as _, Window as _};
use ferroce_driver::hardware::{self, Rights};
use ferroce_driver::{Access, Handle, LocalKey, RemoteKey, Result, Sge, WindowType};
use std::os::fd::AsFd;
use std::ptr::NonNull;

/// Registered memory. Dropping a region deregisters the memory.
///
/// In both constructors, `iova` is the address by which peers and windows name the first byte. The
/// default is the byte's virtual address, and a custom iova must have the same offset within a
/// page. An adapter registers a region with a custom iova twice, so that the SGEs of
/// [`sge`](Self::sge) have virtual addresses.
///
/// iWARP needs the sink of a read to be remotely writable. A peer that has been read from can
/// therefore write to all of a raw region with `LOCAL_WRITE` that the read went into.
#[derive(Debug)]
pub struct Region {
    backend: backend::Region,
    iova: u64,
}

impl Region {
    /// Registers `length` new, zeroed bytes, of the kind that the device reaches fastest. The bytes
    /// are freed on deregistration.
    pub fn allocate(
        pd: &ProtectionDomain,
        length: usize,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Self> {
        let backend = create!(pd.device().backend(), |device, own| {
            device.allocate(own(pd.backend())?, length, access, iova)?
        });
        Ok(Self::new(backend, iova))
    }

    /// Registers the caller's memory.
    ///
    /// # Safety
    /// The memory must stay mapped until [`deregister`](Self::deregister) succeeds, and until then
    /// peers may use the memory at any time as `access` allows. The soft NIC does not pin the
    /// memory, and fails a request for pages that are gone. Where the system forbids a userfaultfd,
    /// the soft NIC cannot see glibc's `free` unmap the pages.
    pub unsafe fn register(
        pd: &ProtectionDomain,
        memory: NonNull<[u8]>,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Self> {
        #[cfg(feature = "soft-nic")]
        if pd.device().link().is_some() {
            ferroce_soft_nic::expect_unmapping();
        }
        let backend = create!(pd.device().backend(), |device, own| {
            // SAFETY: passed on from the caller.
            unsafe { device.register(own(pd.backend())?, memory, access, iova)? }
        });
        Ok(Self::new(backend, iova))
    }

    /// Registers `length` bytes of a dma-buf, from `offset` on. The region keeps the dma-buf alive. SGEs and
    /// peers name the first byte by `iova`, which is `offset` by default.
    ///
    /// The region's [`memory`](Self::memory) has the right length, and must not be dereferenced.
    pub fn register_dma_buf(
        pd: &ProtectionDomain,
        dma_buf: impl AsFd,
        (offset, length): (u64, usize),
        access: Access,
        iova: Option<u64>,
    ) -> Result<Self> {
        let range =
            DmaBufRange { fd: dma_buf.as_fd(), offset, length, iova: iova.unwrap_or(offset) };
        let backend = create!(pd.device().backend(), |device, own| device.register_dma_buf(
            own(pd.backend())?,
            range,
            access
        )?);
        Ok(Self::new(backend, Some(range.iova)))
    }

    /// As `allocate`, but no key lets peers write unless `access` does, even on iWARP.
    pub(crate) fn allocate_exact(
        pd: &ProtectionDomain,
        length: usize,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Self> {
        match pd.backend() {
            #[cfg(feature = "soft-nic")]
            Backend::Soft(_) => Self::allocate(pd, length, access, iova),
            Backend::Hardware(pd) => {
                let region = hardware::Region::allocate(pd, length, access, Rights::Exact, iova)?;
                Ok(Self::new(Backend::Hardware(region), iova))
            }
        }
    }

    /// As `allocate_exact`, for the program's memory.
    ///
    /// # Safety
    /// As for `register`, for memory that the library keeps mapped.
    pub(crate) unsafe fn register_exact(
        pd: &ProtectionDomain,
        memory: NonNull<[u8]>,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Self> {
        // SAFETY: passed on from the caller.
        let backend = unsafe {
            match pd.backend() {
                #[cfg(feature = "soft-nic")]
                Backend::Soft(own) => Backend::Soft(
                    backend::soft_part(pd.device().backend())?
                        .register(own, memory, access, iova)?,
                ),
                Backend::Hardware(own) => Backend::Hardware(hardware::Region::register(
                    own,
                    memory,
                    access,
                    Rights::Exact,
                    iova,
                )?),
            }
        };
        Ok(Self::new(backend, iova))
    }

    fn new(backend: backend::Region, iova: Option<u64>) -> Self {
        let address = dispatch!(&backend, region => region.memory()).addr().get() as u64;
        Self { backend, iova: iova.unwrap_or(address) }
    }

    /// The bytes.
    pub fn memory(&self) -> NonNull<[u8]> {
        dispatch!(&self.backend, region => region.memory())
    }

    /// The address of the first byte under [`rkey`](Self::rkey) and [`lkey`](Self::lkey).
    pub fn iova(&self) -> u64 {
        self.iova
    }

    /// The local key that goes with [`iova`](Self::iova), as `ibv_reg_mr_iova` gives it. With a
    /// custom iova, take SGEs from [`sge`](Self::sge): mlx5 uses a receive's address as a pointer,
    /// and Omni-Path takes every local address for a virtual address.
    pub fn lkey(&self) -> LocalKey {
        dispatch!(&self.backend, region => region.lkey())
    }

    /// The key for peers.
    pub fn rkey(&self) -> RemoteKey {
        dispatch!(&self.backend, region => region.rkey())
    }

    /// An SGE for `length` bytes from `offset` on, which suits every device whatever the iova. The
    /// device checks the range when the SGE is used.
    pub fn sge(&self, offset: usize, length: u32) -> Sge {
        let (start, lkey) = match &self.backend {
            #[cfg(feature = "soft-nic")]
            Backend::Soft(region) => (self.iova, region.lkey()),
            Backend::Hardware(region) => region.local_start(),
        };
        Sge { addr: start.wrapping_add(offset as u64), length, lkey }
    }

    /// The region's handle for a [`Binding`](super::Binding).
    pub fn handle(&self) -> Handle {
        dispatch!(&self.backend, region => region.handle())
    }

    /// Revokes the region's keys, as dropping does, but reports a failure. After `Ok`, no access
    /// lands.
    ///
    /// # Errors
    /// [`Busy`](crate::ErrorKind::Busy) while a window is bound to the region, and
    /// [`PeerStalled`](crate::ErrorKind::PeerStalled) if one more access may land.
    pub fn deregister(&mut self) -> Result<()> {
        dispatch!(&mut self.backend, region => region.deregister())
    }
}

/// A memory window. Dropping a window revokes its key.
#[derive(Debug)]
pub struct Window {
    pub(super) backend: backend::Window,
    pub(super) kind: WindowType,
    pub(super) rkey: RemoteKey,
}

impl Window {
    /// Creates an unbound window.
    pub fn new(pd: &ProtectionDomain, kind: WindowType) -> Result<Self> {
        let backend = create!(pd.device().backend(), |device, own| device
            .window(own(pd.backend())?, kind)?);
        Ok(Self { rkey: dispatch!(&backend, window => window.initial_rkey()), backend, kind })
    }

    /// The key of the window's latest binding. Each binding changes the [low
    /// byte](RemoteKey::next).
    pub fn rkey(&self) -> RemoteKey {
        self.rkey
    }

    /// Revokes the window for good, as dropping does, but reports a failure. After `Ok`, no access
    /// lands.
    pub fn deallocate(&mut self) -> Result<()> {
        dispatch!(&mut self.backend, window => window.deallocate())
    }
}
