//! The memory regions (MRs) over one piece of memory, and the owner of the memory.
//!
//! The memory is freed or handed back only after every region over it has been deregistered.

use super::registration::Segment;
use crate::{ProtectionDomain, raw};
use ferroce_driver::{Access, LocalKey, Result};
use std::any::{Any, TypeId};
use std::fmt;
use std::mem::{ManuallyDrop, take};
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::{Mutex, OnceLock};

/// The object that owns the memory. It is a pointer and not a `Box`, because the object's bytes are
/// borrowed for as long as they are registered.
pub(super) type Owner = (TypeId, NonNull<dyn Any + Send>);

pub(super) struct Regions {
    pd: ProtectionDomain,
    pub(super) main: ManuallyDrop<raw::Region>,
    /// If `main` lacks `LOCAL_WRITE`, a second region over the same bytes that has that right.
    /// This region is registered when the memory is first used as a sink.
    sink: OnceLock<raw::Region>,
    /// The region for raw sinks, where `main` cannot be one. This region is separate from `sink`,
    /// because on iWARP peers can write through the key of `raw_sink`.
    raw_sink: OnceLock<raw::Region>,
    /// The whole memory in other protection domains.
    elsewhere: Mutex<Vec<Segment>>,
    /// The descriptor of a dma-buf, and the memory's offset in the dma-buf.
    dma_buf: Option<(OwnedFd, u64)>,
    owner: Option<Owner>,
}

// SAFETY: the owner is `Send`, and is reached only through `&mut self`.
unsafe impl Send for Regions {}
// SAFETY: as above.
unsafe impl Sync for Regions {}

impl Regions {
    pub(super) fn new(pd: &ProtectionDomain, main: raw::Region, owner: Option<Owner>) -> Self {
        let (sink, raw_sink, elsewhere, dma_buf) = Default::default();
        let (pd, main) = (pd.clone(), ManuallyDrop::new(main));
        Self { pd, main, sink, raw_sink, elsewhere, dma_buf, owner }
    }

    pub(super) fn of_dma_buf(
        pd: &ProtectionDomain,
        dma_buf: OwnedFd,
        (offset, length): (u64, usize),
        access: Access,
        iova: Option<u64>,
    ) -> Result<Self> {
        let main = raw::Region::register_dma_buf(pd, &dma_buf, (offset, length), access, iova)?;
        let mut this = Self::new(pd, main, None);
        this.dma_buf = Some((dma_buf, offset));
        Ok(this)
    }

    pub(super) fn pd(&self) -> &ProtectionDomain {
        &self.pd
    }

    /// The lkey of a region that the device may write to, for memory that `main` only reads.
    pub(super) fn sink_lkey(&self) -> Result<LocalKey> {
        // SAFETY: `sink` is deregistered before `main`, whose bytes stay mapped until then.
        lkey_of(&self.sink, || unsafe {
            raw::Region::register_exact(&self.pd, self.main.memory(), Access::LOCAL_WRITE, None)
        })
    }

    /// The lkey of a region that can be the sink of any raw request.
    pub(super) fn raw_sink_lkey(&self) -> Result<LocalKey> {
        // SAFETY: `raw_sink` is deregistered before `main`, whose bytes stay mapped until then.
        lkey_of(&self.raw_sink, || unsafe {
            raw::Region::register(&self.pd, self.main.memory(), Access::LOCAL_WRITE, None)
        })
    }

    /// The whole memory in `pd`, where the first call registers it with `access`. The segment does
    /// not keep the memory alive, and must be dropped before `self`.
    pub(super) fn in_domain(&self, pd: &ProtectionDomain, access: Access) -> Result<Segment> {
        let mut all = self.elsewhere.lock().unwrap();
        if let Some(known) = all.iter().find(|segment| segment.registration.pd.is(pd)) {
            return Ok(known.clone());
        }
        let memory = self.main.memory();
        let regions = match &self.dma_buf {
            Some((fd, offset)) => {
                Self::of_dma_buf(pd, duplicate(fd)?, (*offset, memory.len()), access, None)?
            }
            None => {
                // SAFETY: the new region is deregistered before `main`, whose bytes stay mapped until then.
                let region = unsafe { raw::Region::register_exact(pd, memory, access, None)? };
                Self::new(pd, region, None)
            }
        };
        Ok(all.push_mut(Segment::whole(regions, access)).clone())
    }

    fn deregister(&mut self) -> Result<()> {
        let elsewhere = self.elsewhere.get_mut().unwrap();
        while let Some(last) = elsewhere.last_mut() {
            last.only_regions().expect("its other segments have kept `self` alive").deregister()?;
            elsewhere.pop();
        }
        for cell in [&mut self.sink, &mut self.raw_sink] {
            cell.get_mut().map_or(Ok(()), raw::Region::deregister)?;
            cell.take();
        }
        self.main.deregister()
    }

    /// Deregisters the memory and returns its owner, if the owner is a `T`.
    pub(super) fn take_owner<T: 'static>(&mut self) -> Option<T> {
        self.owner.filter(|(kind, _)| *kind == TypeId::of::<T>())?;
        self.deregister().ok()?;
        // SAFETY: the memory is deregistered.
        unsafe { self.unbox_owner() }?.downcast().ok().map(|owner| *owner)
    }

    /// # Safety
    /// The memory must be deregistered.
    unsafe fn unbox_owner(&mut self) -> Option<Box<dyn Any + Send>> {
        // SAFETY: the pointer came from a box, and nothing borrows its bytes any more.
        self.owner.take().map(|(_, owner)| unsafe { Box::from_raw(owner.as_ptr()) })
    }
}

/// A descriptor of the same dma-buf that a registration can keep.
pub(super) fn duplicate(dma_buf: impl std::os::fd::AsFd) -> Result<OwnedFd> {
    let failed = |error| crate::Error::system("register the dma-buf", "dup", error);
    dma_buf.as_fd().try_clone_to_owned().map_err(failed)
}

/// The lkey of the region in `cell`, which `register` makes if the cell is empty.
fn lkey_of(
    cell: &OnceLock<raw::Region>,
    register: impl FnOnce() -> Result<raw::Region>,
) -> Result<LocalKey> {
    match cell.get() {
        Some(region) => Ok(region.lkey()),
        // If another thread is faster, this thread's region is dropped unused.
        None => register().map(|region| cell.get_or_init(|| region).lkey()),
    }
}

impl Drop for Regions {
    fn drop(&mut self) {
        let is_deregistered = self.deregister().is_ok();
        // SAFETY: `main` is not used again.
        let main = unsafe { ManuallyDrop::take(&mut self.main) };
        if is_deregistered {
            // SAFETY: the memory is deregistered.
            return drop(unsafe { self.unbox_owner() });
        }
        // The domain whose region is left is the one that will try again.
        let left = self.elsewhere.get_mut().unwrap().last();
        let domain = left.map_or(&self.pd, |there| &there.registration.pd).clone();
        let mut later = Self::new(&self.pd, main, self.owner);
        (later.sink, later.raw_sink, later.elsewhere) =
            (take(&mut self.sink), take(&mut self.raw_sink), take(&mut self.elsewhere));
        domain.deferred_free().0.lock().unwrap().push(later);
    }
}

/// Memory that the program has dropped, but that could not be deregistered yet. For example, a
/// window whose later bindings all failed stays bound to an earlier region. Memory that can never be
/// deregistered leaks.
#[derive(Default)]
pub(crate) struct DeferredFree(Mutex<Vec<Regions>>);

impl DeferredFree {
    /// Tries again to free each piece of memory. A piece that fails again returns to the list.
    pub(crate) fn retry(&self) {
        let all = take(&mut *self.0.lock().unwrap());
        drop(all);
    }
}

impl fmt::Debug for DeferredFree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DeferredFree")
    }
}
