//! Regions and windows.

use super::ProtectionDomain;
use super::failures::{failed, failed_to_pin};
use super::library::Owned;
use crate::abi::*;
use crate::contract::DmaBufRange;
use crate::{
    Access, Capabilities, Error, ErrorKind, HUGE_PAGE_BYTES, Handle, LocalKey, PinnedPages,
    RemoteKey, Result, WindowType, check_iova, check_limit, contract, page_size,
};
use memmap2::{Advice, MmapMut, MmapRaw};
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::Arc;

/// Registered memory.
pub struct Region {
    raw: Owned<ibv_mr>,
    /// A second registration, with `REMOTE_WRITE`, for use as the sink of a read. On iWARP a Read
    /// Response arrives as a tagged write, so the sink's key must let peers write. This
    /// registration exists if the key that the program gives to peers must not allow writes.
    sink: Option<Owned<ibv_mr>>,
    /// With a custom iova, the same bytes at their virtual address, for local entries. mlx5 copies
    /// a small message to a receive's address as to a pointer, and rdmavt measures every local
    /// entry from the virtual address.
    alias: Option<Owned<ibv_mr>>,
    memory: NonNull<[u8]>,
    lkey: LocalKey,
    local_start: (u64, LocalKey),
    rkey: RemoteKey,
}

// SAFETY: a `Region` gives no access to the memory by itself.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

/// Whether a region gets more rights than were asked for, where a read needs them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rights {
    /// As the contract says: with `LOCAL_WRITE`, the region can be the sink of a read. On iWARP,
    /// a peer that has been read from can then write to all of the region.
    ForReads,
    /// On iWARP, the region can be the sink of a read only if `access` has `REMOTE_WRITE`.
    Exact,
}

/// Maps zeroed pages, and returns their start too. Huge pages reduce the misses in the adapter's
/// translation cache, so a large range is aligned for them and asks for them.
fn map(length: usize) -> Result<(MmapRaw, *mut u8)> {
    let slack = if length >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { 0 };
    let pages = MmapMut::map_anon(length.max(1).saturating_add(slack));
    let pages =
        MmapRaw::from(pages.map_err(|error| Error::system(Region::REGISTER, "mmap", error))?);
    let offset = if slack > 0 { pages.as_ptr().align_offset(HUGE_PAGE_BYTES) } else { 0 };
    if slack > 0 {
        // This fails on a host with no transparent huge pages.
        _ = pages.advise_range(Advice::HugePage, offset, length);
    }
    let start = pages.as_mut_ptr().wrapping_add(offset);
    Ok((pages, start))
}

impl Region {
    pub(super) const REGISTER: &str = "register memory";
    /// The rights that the sink of a read needs on iWARP.
    pub const READ_SINK: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE);

    /// As the contract's [`allocate`](contract::Device::allocate), with a choice of `rights`.
    pub fn allocate(
        pd: &ProtectionDomain,
        length: usize,
        access: Access,
        rights: Rights,
        iova: Option<u64>,
    ) -> Result<Self> {
        check_limit(Self::REGISTER, "length", length as u64, pd.context.info.limits.region_bytes)?;
        let (pages, start) = map(length)?;
        let start = NonNull::new(start).expect("a mapping is not at zero");
        let memory = NonNull::slice_from_raw_parts(start, length);
        // SAFETY: the registration holds the pages.
        unsafe { Self::new(pd, memory, Some(pages), access, rights, iova) }
    }

    /// As the contract's [`register`](contract::Device::register), with a choice of `rights`.
    ///
    /// # Safety
    /// As the contract says.
    pub unsafe fn register(
        pd: &ProtectionDomain,
        memory: NonNull<[u8]>,
        access: Access,
        rights: Rights,
        iova: Option<u64>,
    ) -> Result<Self> {
        // SAFETY: passed on from the caller.
        unsafe { Self::new(pd, memory, None, access, rights, iova) }
    }

    /// # Safety
    /// The memory must stay mapped while it is registered, which holds if the memory lies in
    /// `pages`.
    unsafe fn new(
        pd: &ProtectionDomain,
        memory: NonNull<[u8]>,
        mut pages: Option<MmapRaw>,
        mut access: Access,
        rights: Rights,
        iova: Option<u64>,
    ) -> Result<Self> {
        let (context, mut start, length) = (&pd.context, memory.cast().as_ptr(), memory.len());
        access.check_for_region()?;
        check_limit(Self::REGISTER, "length", length as u64, context.info.limits.region_bytes)?;
        let mut iova = iova.unwrap_or(start as u64);
        check_iova(start as u64, length as u64, iova, page_size())?;
        if iova != start as u64 {
            context.info.require(Self::REGISTER, Capabilities::IOVA)?;
        }
        if length == 0 {
            // The kernel refuses an empty region, so the keys cover a byte that nothing uses.
            start = pages.insert(map(1)?.0).as_mut_ptr();
            iova = start as u64;
        }
        let (verbs, pages) = (context.verbs, Arc::new(pages));
        let register = |access: Access, iova: u64| {
            // SAFETY: passed on from the caller.
            let raw = unsafe {
                let (start, length) = (start.cast::<libc::c_void>(), length.max(1));
                let pinned = PinnedPages::count(start as u64, length as u64);
                let raw = (verbs.ibv_reg_mr_iova2)(pd.get(), start, length, iova, access.bits());
                Owned::new(raw, verbs.ibv_dereg_mr, (pd.clone(), pages.clone(), pinned))
            };
            raw.map_err(|error| match error.raw_os_error() {
                Some(libc::EFAULT) => Error::cannot_pin(Self::REGISTER, start as u64, length),
                _ => failed_to_pin(Self::REGISTER, "ibv_reg_mr", Some(length), error),
            })
        };
        let (mut sink, asked) = (None, access);
        if context.is_iwarp && rights == Rights::ForReads && access.contains(Access::LOCAL_WRITE) {
            if !access.intersects(Access::REMOTE) {
                access |= Access::REMOTE_WRITE;
            } else if !access.contains(Access::REMOTE_WRITE) {
                sink = Some(register(Self::READ_SINK, iova)?);
            }
        }
        let raw = register(access, iova)?;
        let is_sink = context.is_iwarp && (sink.is_some() || access.contains(Self::READ_SINK));
        let local_access = if is_sink { Self::READ_SINK } else { access & Access::LOCAL_WRITE };
        let alias = (iova != start as u64).then(|| register(local_access, start as u64));
        let alias = alias.transpose()?;

        // SAFETY: each region has just been made.
        let keys = |region: &Owned<ibv_mr>| unsafe { ((*region.get()).lkey, (*region.get()).rkey) };
        let lkey = LocalKey(keys(sink.as_ref().unwrap_or(&raw)).0);
        let local_lkey = alias.as_ref().map_or(lkey, |alias| LocalKey(keys(alias).0));
        // If `REMOTE_WRITE` was added only for reads, the program must not get a key to give out.
        let rkey = RemoteKey(if access == asked { keys(&raw).1 } else { 0 });
        let local_start = (memory.addr().get() as u64, local_lkey);
        Ok(Self { raw, sink, alias, memory, lkey, local_start, rkey })
    }

    pub(super) fn of_dma_buf(
        pd: &ProtectionDomain,
        range: DmaBufRange<'_>,
        access: Access,
    ) -> Result<Self> {
        const OPERATION: &str = DmaBufRange::REGISTER;
        let (context, DmaBufRange { fd, offset, length, iova }) = (&pd.context, range);
        range.check(&context.info, access)?;
        let register = context.op(OPERATION, context.verbs.reg_dmabuf_mr())?;
        // SAFETY: the domain is alive, and so is the new region.
        unsafe {
            let raw = register(pd.get(), offset, length, iova, fd.as_raw_fd(), access.bits());
            let raw = Owned::new(raw, context.verbs.ibv_dereg_mr, pd.clone()).map_err(|error| {
                match error.raw_os_error() {
                    Some(libc::EINVAL) => Error::new(ErrorKind::InvalidInput, OPERATION, "the kernel has refused the descriptor")
                        .with_remedy("an adapter takes only a real dma-buf, from a driver that lets the adapter reach the memory"),
                    _ => failed(OPERATION, "ibv_reg_dmabuf_mr", error),
                }
            })?;
            let (lkey, rkey) = (LocalKey((*raw.get()).lkey), RemoteKey((*raw.get()).rkey));
            let memory = NonNull::slice_from_raw_parts(NonNull::dangling(), length);
            Ok(Self { raw, sink: None, alias: None, memory, lkey, local_start: (iova, lkey), rkey })
        }
    }

    /// The address and the key by which a local SGE names the first byte. Except in a dma-buf, the
    /// address is the virtual address, whatever the iova.
    pub fn local_start(&self) -> (u64, LocalKey) {
        self.local_start
    }
}

impl contract::Region for Region {
    fn memory(&self) -> NonNull<[u8]> {
        self.memory
    }

    fn lkey(&self) -> LocalKey {
        self.lkey
    }

    fn rkey(&self) -> RemoteKey {
        self.rkey
    }

    fn handle(&self) -> Handle {
        Handle(self.raw.get() as u64)
    }

    fn deregister(&mut self) -> Result<()> {
        const OPERATION: &str = "deregister the memory";
        // Only `raw` can have a window, so after `Busy` every key still works.
        let all = [Some(&mut self.raw), self.sink.as_mut(), self.alias.as_mut()];
        let result = all.into_iter().flatten().try_for_each(Owned::destroy);
        result.map_err(|error| match error.raw_os_error() {
            Some(libc::EBUSY | libc::EINVAL) => {
                Error::new(ErrorKind::Busy, OPERATION, "a window is bound to it")
                    .with_remedy("unbind or drop the window first")
            }
            _ => failed(OPERATION, "ibv_dereg_mr", error),
        })
    }
}

/// A memory window.
pub struct Window {
    raw: Owned<ibv_mw>,
    rkey: RemoteKey,
}

impl Window {
    pub(super) const CREATE: &str = "create a memory window";

    pub(super) fn new(pd: &ProtectionDomain, kind: WindowType) -> Result<Self> {
        let context = &pd.context;
        let code = if kind == WindowType::Type1 { IBV_MW_TYPE_1 } else { IBV_MW_TYPE_2 };
        context.info.require(Self::CREATE, kind.capability())?;
        let create = context.op(Self::CREATE, context.ops.alloc_mw)?;
        let destroy = context.op(Self::CREATE, context.ops.dealloc_mw)?;
        // SAFETY: the domain is alive, and so is the new window.
        unsafe {
            let raw = Owned::new(create(pd.get(), code), destroy, pd.clone())
                .map_err(|error| failed(Self::CREATE, "ibv_alloc_mw", error))?;
            Ok(Self { rkey: RemoteKey((*raw.get()).rkey), raw })
        }
    }
}

impl contract::Window for Window {
    fn initial_rkey(&self) -> RemoteKey {
        self.rkey
    }

    /// The provider reads `ibv_mw::rkey` to identify the window in the next binding.
    fn note_rkey(&mut self, rkey: RemoteKey) {
        // SAFETY: the window is alive unless null, and `&mut` keeps other binders out.
        if let Some(window) = unsafe { self.raw.get().as_mut() } {
            window.rkey = rkey.0;
        }
    }

    fn handle(&self) -> Handle {
        Handle(self.raw.get() as u64)
    }

    fn deallocate(&mut self) -> Result<()> {
        self.raw.destroy().map_err(|error| failed("close the window", "ibv_dealloc_mw", error))
    }
}
