//! Memory regions.

#![allow(unsafe_code)]

use super::running::Running;
use super::{Device, ProtectionDomain};
use crate::check::Checker;
use crate::core::key_user::RegionEntry;
use crate::core::quota::Charge;
use crate::inject::VerbsCall;
use crate::path::shm::revoke;
use crate::shm::heap::Block;
use crate::shm::key_table::{LEASABLE, Scope, Translation};
use crate::sys::{self, CopiedOnFork, TrackedRegion, Tracker, Usage, out_of_resources};
use crate::wc_error::Cause;
use ferroce_driver::contract::DmaBufRange;
use ferroce_driver::{
    Access, Error, ErrorKind, Handle, LocalKey, PinnedPages, RemoteKey, Result, check_limit,
    contract,
};
use memmap2::{MmapOptions, MmapRaw};
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::Arc;

const REGISTER: &str = "register memory";
const ALLOCATE: &str = "allocate registered memory";

/// Registered memory.
pub struct Region {
    memory: NonNull<[u8]>,
    iova: u64,
    key: u32,
    /// `None` once the region is deregistered.
    pages: Option<(Pages, Charge, Option<PinnedPages>)>,
    checker: Option<Arc<Checker>>,
    nic: Arc<Running>,
}

/// Zeroed pages of the library's own, which peers on this host map and so reach with one copy. They
/// last until the buffer, its clones and the regions in it are gone.
#[derive(Clone)]
pub struct Buffer {
    memory: NonNull<[u8]>,
    /// Is dropped before `block`.
    _fork: Arc<CopiedOnFork>,
    block: Arc<Block>,
    nic: Arc<Running>,
}

// SAFETY: the buffer only records the pointer.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Allocates `length` bytes, which start on a page boundary.
    pub fn new(device: &Device, length: usize) -> Result<Self> {
        device.nic.check_owner(ALLOCATE)?;
        check_length(ALLOCATE, length, device)?;
        let block = (device.nic.heap.allocate(length))
            .map_err(|error| out_of_resources(ALLOCATE, "growing shared memory", error))?;
        let memory = NonNull::slice_from_raw_parts(block.start(), length);
        // SAFETY: the block keeps the memory mapped, and is dropped later.
        let _fork = unsafe { CopiedOnFork::new(memory) }.into();
        Ok(Self { memory, _fork, block: block.into(), nic: device.nic.clone() })
    }

    /// The buffer's bytes.
    pub fn memory(&self) -> NonNull<[u8]> {
        self.memory
    }

    /// Where `part` starts in the buffer, if the buffer holds all of `part`.
    pub fn offset_of(&self, part: NonNull<[u8]>) -> Option<usize> {
        let offset = part.addr().get().checked_sub(self.memory.addr().get())?;
        (part.len() <= self.memory.len().checked_sub(offset)?).then_some(offset)
    }
}

enum Pages {
    /// The region is all or part of this buffer. With `LEASABLE`, nothing else holds the buffer.
    Library(Buffer, Access),
    Program(TrackedRegion),
    /// The mapping outlasts the tracking.
    DmaBuf(TrackedRegion, #[expect(dead_code, reason = "it keeps the pages mapped")] MmapRaw),
}

impl Pages {
    /// The key table's entry for `memory`, which these pages hold.
    fn entry(&self, memory: NonNull<[u8]>, pd: u32, access: Access, iova: u64) -> RegionEntry {
        let (offset, region, access) = match self {
            Self::Library(buffer, more) => {
                let within = buffer.offset_of(memory).expect("the region is in its buffer");
                (buffer.block.offset() + within as u64, None, access | *more)
            }
            Self::Program(tracked) | Self::DmaBuf(tracked, _) => (0, Some(tracked.id()), access),
        };
        let start = Translation { address: memory.addr().get() as u64, offset, region };
        // SAFETY: a region drops its pages only after `revoke` has succeeded.
        unsafe {
            RegionEntry::new(start.entry(Scope { pd, qp: 0 }, access, iova, memory.len() as u64))
        }
    }
}

// SAFETY: the region only records the pointer.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    pub(super) fn allocate(
        device: &Device,
        pd: &ProtectionDomain,
        length: usize,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Self> {
        let buffer = Buffer::new(device, length)?;
        Self::of_library(device, pd, (&buffer, buffer.memory), (access, iova), LEASABLE)
    }

    /// Registers `memory`, which is all or part of `buffer`.
    pub fn in_buffer(
        device: &Device,
        pd: &ProtectionDomain,
        part: (&Buffer, NonNull<[u8]>),
        access: Access,
        iova: Option<u64>,
    ) -> Result<Self> {
        Self::of_library(device, pd, part, (access, iova), Access::empty())
    }

    fn of_library(
        device: &Device,
        pd: &ProtectionDomain,
        (buffer, memory): (&Buffer, NonNull<[u8]>),
        (access, iova): (Access, Option<u64>),
        leasable: Access,
    ) -> Result<Self> {
        let pd = device.domain(ALLOCATE, pd)?;
        if buffer.offset_of(memory).is_none() || !Arc::ptr_eq(&buffer.nic, &device.nic) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                REGISTER,
                "the range is not within the buffer",
            ));
        }
        let pinned = pin(device, memory, access)?;
        Self::new(device, pd, (memory, pinned), (access, iova), || {
            sys::populate(memory, true)
                .map_err(|error| out_of_resources(REGISTER, "faulting pages in", error))?;
            Ok(Pages::Library(buffer.clone(), leasable))
        })
    }

    pub(super) fn register(
        device: &Device,
        pd: &ProtectionDomain,
        memory: NonNull<[u8]>,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Self> {
        let pd = device.domain(REGISTER, pd)?;
        check_length(REGISTER, memory.len(), device)?;
        let pinned = pin(device, memory, access)?;
        Self::new(device, pd, (memory, pinned), (access, iova), || {
            let tracked = device.nic.program_memory.track(memory, usage(access));
            tracked.map(Pages::Program).map_err(|error| inaccessible(memory, access, error))
        })
    }

    /// Takes any descriptor that can be mapped.
    pub(super) fn of_dma_buf(
        device: &Device,
        pd: &ProtectionDomain,
        range: DmaBufRange<'_>,
        access: Access,
    ) -> Result<Self> {
        const OPERATION: &str = DmaBufRange::REGISTER;
        let pd = device.domain(OPERATION, pd)?;
        range.check(&device.shown.info, access)?;
        check_limit(
            OPERATION,
            "the length",
            range.length as u64,
            device.inner.limits().region_bytes,
        )?;
        let (mut options, fd) = (MmapOptions::new(), range.fd.as_raw_fd());
        options.offset(range.offset).len(range.length);
        let mapping = if usage(access) == Usage::Read {
            options.map_raw_read_only(fd)
        } else {
            options.map_raw(fd)
        };
        let mapping = mapping.map_err(|error| {
            Error::new(ErrorKind::InvalidInput, OPERATION, format_args!("the descriptor cannot be mapped: {error}"))
                .with_remedy("the soft NIC needs a dma-buf that the processor can map, or a memfd, open for writing too")
        })?;
        let memory = NonNull::slice_from_raw_parts(
            NonNull::new(mapping.as_mut_ptr()).expect("a mapping is not at zero"),
            range.length,
        );
        Self::new(device, pd, (memory, None), (access, Some(range.iova)), || {
            let tracked = device.nic.program_memory.track(memory, Usage::DmaBuf);
            Ok(Pages::DmaBuf(
                tracked.map_err(|error| inaccessible(memory, access, error))?,
                mapping,
            ))
        })
    }

    /// Checks what is asked for, and only then has `pages` fault the memory in.
    fn new(
        device: &Device,
        pd: u32,
        (memory, pinned): (NonNull<[u8]>, Option<PinnedPages>),
        (access, iova): (Access, Option<u64>),
        pages: impl FnOnce() -> Result<Pages>,
    ) -> Result<Self> {
        let (address, length) = (memory.addr().get() as u64, memory.len() as u64);
        let (nic, iova) = (device.nic.clone(), iova.unwrap_or(address));
        device.admit(VerbsCall::RegMr)?;
        access.check_for_region()?;
        ferroce_driver::check_iova(address, length, iova, sys::page_size() as u64)?;
        let charge = nic.quotas.regions.charge(REGISTER, "regions", device.attr().max_mr)?;
        let pages = pages()?;
        let entry = pages.entry(memory, pd, access, iova);
        let (key, checker) = (nic.keys.add_region(entry)?, device.checker.clone());
        checker.iter().for_each(|checker| checker.add_region());
        Ok(Self { memory, iova, key, pages: Some((pages, charge, pinned)), checker, nic })
    }

    /// Gives the region other rights, or another protection domain, under the same key.
    pub fn change(&mut self, device: &Device, pd: &ProtectionDomain, access: Access) -> Result<()> {
        self.nic.check_owner(REGISTER)?;
        let (pages, ..) =
            self.pages.as_ref().expect("its key is another's once it is deregistered");
        let (pd, memory) = (device.domain(REGISTER, pd)?, self.memory);
        access.check_for_region()?;
        if let Pages::DmaBuf(..) = pages {
            return Err(Error::new(
                ErrorKind::Unsupported,
                REGISTER,
                "the registration of a dma-buf cannot change",
            ));
        }
        if let Pages::Program(_) = pages {
            check_pinnable(device, memory, access)?;
            Tracker::check_again(memory, usage(access))
                .map_err(|error| inaccessible(memory, access, error))?;
        }
        self.revoke(true)?;
        self.nic.keys.publish_region(self.key, pages.entry(memory, pd, access, self.iova));
        Ok(())
    }

    /// Withdraws the key, and returns once no access through it can land. `stays` says that the region
    /// will be published again.
    fn revoke(&self, stays: bool) -> Result<()> {
        let block = if let Some((Pages::Library(buffer, _), ..)) = &self.pages {
            Some(&buffer.block)
        } else {
            None
        };
        let revoke = || revoke::revoke_region(&self.nic, self.key, block);
        let start = self.memory.addr().get() as u64;
        match &self.checker {
            Some(checker) => checker.revoke_region(
                self.key,
                (start..start + self.memory.len() as u64, stays),
                revoke,
            ),
            None => revoke(),
        }
    }
}

/// An adapter pins every page of a region, and the soft NIC faults every page in. More than the host
/// has would end in a kill.
fn check_length(operation: &'static str, length: usize, device: &Device) -> Result<()> {
    check_limit(operation, "the length", length as u64, device.inner.limits().region_bytes)?;
    let installed = sys::installed_memory();
    if length as u64 <= installed {
        return Ok(());
    }
    let cause =
        format_args!("the length is {length}, and this host has {installed} bytes of memory");
    Err(Error::new(ErrorKind::LimitExceeded, operation, cause)
        .with_remedy("register only the part that is in use"))
}

/// Under a profile, applies Linux's rules for pinning, and counts the pages against `ulimit -l`.
fn pin(device: &Device, memory: NonNull<[u8]>, access: Access) -> Result<Option<PinnedPages>> {
    if !device.shown.has_profile {
        return Ok(None);
    }
    let pinned = PinnedPages::count(memory.addr().get() as u64, memory.len() as u64);
    match pinned.refusal(REGISTER, format_args!("it pins {} bytes", memory.len())) {
        Some(error) => Err(error),
        None => check_pinnable(device, memory, access).map(|()| Some(pinned)),
    }
}

fn check_pinnable(device: &Device, memory: NonNull<[u8]>, access: Access) -> Result<()> {
    let (start, length) = (memory.addr().get(), memory.len());
    match device.shown.has_profile
        && usage(access) != Usage::Read
        && sys::has_shared_file(start..start.saturating_add(length))
    {
        true => Err(Error::cannot_pin(REGISTER, start as u64, length)),
        false => Ok(()),
    }
}

/// The safe API lets all exposed memory be a local sink, so memory that it exposes for reading has
/// `LOCAL_WRITE` too. As on Linux, the right to bind windows needs writable pages.
fn usage(access: Access) -> Usage {
    match (access.intersects(Access::LOCAL_WRITE | Access::BIND_WINDOWS), access & Access::REMOTE) {
        (false, _) => Usage::Read,
        (true, Access::REMOTE_READ) => Usage::MostlyRead,
        (true, _) => Usage::Write,
    }
}

fn inaccessible(memory: NonNull<[u8]>, access: Access, error: io::Error) -> Error {
    if Cause::of_limit(&error) == Some(Cause::NoDescriptors) {
        return out_of_resources(REGISTER, "looking up the mapping", error);
    }
    let need = match () {
        _ if access.contains(Access::LOCAL_WRITE) => "writable, as LOCAL_WRITE needs",
        _ if access.contains(Access::BIND_WINDOWS) => {
            "writable, as the right to bind windows needs"
        }
        _ => "readable",
    };
    let (length, address) = (memory.len(), memory.addr());
    let cause = format_args!("the {length} bytes at {address:#x} are not all {need}");
    Error::new(ErrorKind::InvalidInput, REGISTER, cause)
}

impl contract::Region for Region {
    fn memory(&self) -> NonNull<[u8]> {
        self.memory
    }

    fn lkey(&self) -> LocalKey {
        LocalKey(self.key)
    }

    fn rkey(&self) -> RemoteKey {
        RemoteKey(self.key)
    }

    fn handle(&self) -> Handle {
        Handle(self.key.into())
    }

    fn deregister(&mut self) -> Result<()> {
        let nic = &self.nic;
        if self.pages.is_none() || nic.generation.is_inherited() {
            return Ok(());
        }
        self.revoke(false)?;
        nic.keys.remove(self.key);
        nic.paths.shm.free_unused();
        self.pages = None;
        self.memory = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);
        Ok(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if contract::Region::deregister(self).is_err() {
            std::mem::forget(self.pages.take());
        }
    }
}
