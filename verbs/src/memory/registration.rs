//! Registered memory with its keys, and segments of that memory.

use super::pool::Loan;
use super::regions::Regions;
use crate::by_value_arc::ByValueArc;
use crate::{ProtectionDomain, RemoteSlice, raw};
use ferroce_driver::{Access, Error, LocalKey, Result, Sge};
use std::any::TypeId;
use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;

pub(super) struct Registration {
    lkey: LocalKey,
    /// What to add to a pointer to get the address for an SGE.
    local_shift: u64,
    /// What to add to a pointer to get the address that peers use.
    iova_shift: u64,
    pub(super) pd: ProtectionDomain,
    /// The rights of the main region.
    pub(super) access: Access,
    /// Whether the main region can be the sink of any raw request.
    is_raw_sink: bool,
    /// Whether the bytes are those of a [shared](super::Buffer::share) buffer, which no peer may reach.
    pub(super) is_private: bool,
    backing: Backing,
}

enum Backing {
    Own(Box<Regions>),
    /// A buffer of a pool, which uses the regions of the pool's memory.
    Lent(Loan),
    /// The memory of `original`, through `regions`, which may be in another protection domain. `regions`
    /// must be dropped first.
    View {
        regions: Segment,
        original: Segment,
    },
}

impl Registration {
    pub(super) fn regions(&self) -> &Regions {
        match &self.backing {
            Backing::Own(regions) => regions,
            Backing::Lent(loan) => loan.memory().registration.regions(),
            Backing::View { regions, .. } => regions.registration.regions(),
        }
    }

    /// Keeps a pool from lending the memory again.
    pub(super) fn retire(&self) {
        match &self.backing {
            Backing::Own(_) => {}
            Backing::Lent(loan) => loan.retire(),
            Backing::View { original, .. } => original.registration.retire(),
        }
    }
}

/// A range of a registration's bytes. The type that wraps a segment decides how the bytes may be
/// used.
#[derive(Clone)]
pub(super) struct Segment {
    pub(super) start: NonNull<u8>,
    pub(super) length: usize,
    pub(super) registration: ByValueArc<Registration>,
}

// SAFETY: a segment gives no access by itself.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

/// The rights with which a registration pins the memory only for reading.
pub(super) const READ_ONLY: Access = Access::REMOTE_READ.union(Access::RELAXED_ORDERING);

impl Segment {
    pub(super) fn allocate(
        pd: &ProtectionDomain,
        length: usize,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Self> {
        let access = access | Access::LOCAL_WRITE;
        let region = raw::Region::allocate_exact(pd, length, access, iova)?;
        Ok(Self::whole(Regions::new(pd, region, None), access))
    }

    /// Registers the bytes of `owner`, which may be written. `access` chooses the rights, given the
    /// bytes. With no right but `REMOTE_READ`, an adapter pins the bytes for writing only once they
    /// are a sink, because a pin for writing dirties a mapped file.
    pub(super) fn register<T: Send + 'static>(
        pd: &ProtectionDomain,
        owner: T,
        bytes_of: fn(&mut T) -> &mut [u8],
        access: impl FnOnce(&[u8]) -> Access,
        iova: Option<u64>,
    ) -> Result<Self, RegisterError<T>> {
        let describe = |owner: &mut T| {
            let bytes = bytes_of(owner);
            let access = access(bytes);
            // Leaving out `LOCAL_WRITE` gains nothing on a device that pins nothing. Linux pins for
            // writing anyway if a window may be bound.
            let may_wait = pd.device().pins_memory() && READ_ONLY.contains(access);
            Ok((bytes.into(), if may_wait { access } else { access | Access::LOCAL_WRITE }))
        };
        // SAFETY: the bytes are borrowed mutably from the owner.
        unsafe { Self::register_borrowed(pd, owner, describe, iova) }
    }

    /// Registers the bytes that `describe` finds in `owner`, with the rights that `describe` gives.
    ///
    /// # Safety
    /// The bytes must be borrowed from the owner, and borrowed mutably if anything is to write them.
    pub(super) unsafe fn register_borrowed<T: Send + 'static>(
        pd: &ProtectionDomain,
        owner: T,
        describe: impl FnOnce(&mut T) -> Result<(NonNull<[u8]>, Access)>,
        iova: Option<u64>,
    ) -> Result<Self, RegisterError<T>> {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        // SAFETY: the owner is neither touched nor moved until the region is deregistered, so its
        // bytes stay borrowed and mapped.
        unsafe {
            let registered = describe(owner.as_mut()).and_then(|(bytes, access)| {
                let region = raw::Region::register_exact(pd, bytes, access, iova)?;
                Ok(Self::whole(Regions::new(pd, region, Some((TypeId::of::<T>(), owner))), access))
            });
            registered
                .map_err(|error| RegisterError { error, owner: *Box::from_raw(owner.as_ptr()) })
        }
    }

    /// Registers only this segment's bytes, with `access`. The new segment keeps the bytes alive.
    pub(super) fn register_again(&self, access: Access) -> Result<Self> {
        let describe = |this: &mut Self| Ok((this.bytes(), access));
        // SAFETY: the owner is a clone of this segment, which keeps the bytes mapped.
        Ok(unsafe { Self::register_borrowed(&self.registration.pd, self.clone(), describe, None) }?)
    }

    pub(super) fn whole(regions: Regions, access: Access) -> Self {
        let (pd, region) = (regions.pd(), &regions.main);
        let (memory, Sge { addr, lkey, .. }) = (region.memory(), region.sge(0, 0));
        let shift = |start: u64| start.wrapping_sub(memory.addr().get() as u64);
        let needed =
            if pd.device().is_iwarp() { Access::REMOTE_WRITE } else { Access::LOCAL_WRITE };
        let registration = ByValueArc::new(Registration {
            lkey,
            local_shift: shift(addr),
            iova_shift: shift(region.iova()),
            pd: pd.clone(),
            access,
            is_raw_sink: access.contains(needed),
            is_private: false,
            backing: Backing::Own(Box::new(regions)),
        });
        Self { start: memory.cast(), length: memory.len(), registration }
    }

    /// The bytes `range` of this segment, in a registration of their own that holds `backing`.
    fn part_backed_by(&self, range: Range<usize>, backing: Backing, is_private: bool) -> Self {
        let Registration { lkey, local_shift, iova_shift, ref pd, access, is_raw_sink, .. } =
            *self.registration;
        let pd = pd.clone();
        let registration = Registration {
            lkey,
            local_shift,
            iova_shift,
            pd,
            access,
            is_raw_sink,
            is_private,
            backing,
        };
        Self { registration: ByValueArc::new(registration), ..self.part(range) }
    }

    /// The bytes `range` of a pool's memory. Dropping the last part of the result ends `loan`.
    pub(super) fn lend(&self, range: Range<usize>, loan: Loan) -> Self {
        self.part_backed_by(range, Backing::Lent(loan), false)
    }

    /// The same bytes, marked as private.
    pub(super) fn privately(&self) -> Self {
        let backing = Backing::View { regions: self.clone(), original: self.clone() };
        self.part_backed_by(0..self.length, backing, true)
    }

    /// The same bytes, with the same rights, in `pd`.
    pub(super) fn in_domain(&self, pd: &ProtectionDomain) -> Result<Self> {
        if self.registration.pd.is(pd) {
            return Ok(self.clone());
        }
        let regions = self.registration.regions();
        let there = regions.in_domain(pd, self.registration.access)?;
        let offset = self.start.addr().get() - regions.main.memory().addr().get();
        let backing = Backing::View { regions: there.clone(), original: self.clone() };
        Ok(there.part_backed_by(
            offset..offset + self.length,
            backing,
            self.registration.is_private,
        ))
    }

    /// The regions, if they are this segment's alone.
    pub(super) fn only_regions(&mut self) -> Option<&mut Regions> {
        match &mut self.registration.get_mut()?.backing {
            Backing::Own(regions) => Some(regions),
            _ => None,
        }
    }

    /// Deregisters the memory and returns its owner, if this is the only segment and the owner is a
    /// `T`.
    pub(super) fn take_owner<T: 'static>(&mut self) -> Option<T> {
        self.only_regions()?.take_owner()
    }

    fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.length)
    }

    /// A part of the registration. `range` counts from this segment's start, and must lie within
    /// the registration.
    #[inline]
    pub(super) fn part(&self, range: Range<usize>) -> Self {
        // SAFETY: every caller has checked the range against bytes that it holds, so the address does not
        // wrap. The pointer of a dma-buf's segment is in no allocation, which rules out `add`.
        let start =
            unsafe { NonNull::new_unchecked(self.start.as_ptr().wrapping_add(range.start)) };
        Self { start, length: range.len(), registration: self.registration.clone() }
    }

    /// The address by which peers and windows name the segment's first byte.
    #[inline]
    pub(super) fn iova(&self) -> u64 {
        (self.start.addr().get() as u64).wrapping_add(self.registration.iova_shift)
    }

    pub(super) fn remote(&self) -> RemoteSlice {
        RemoteSlice::new(self.iova(), self.length, self.registration.regions().main.rkey())
    }

    /// The segment's SGE as a source. The length saturates, at a value that is too long for any
    /// message.
    #[inline]
    pub(super) fn sge(&self) -> Sge {
        let length = self.length.min(u32::MAX as usize) as u32;
        let addr = (self.start.addr().get() as u64).wrapping_add(self.registration.local_shift);
        Sge { addr, length, lkey: self.registration.lkey }
    }

    /// Whether the segment's own lkey lets the device write.
    #[inline(always)]
    pub(super) fn is_writable(&self) -> bool {
        self.registration.access.contains(Access::LOCAL_WRITE)
    }

    /// The segment's lkey as a sink. Memory that lacks `LOCAL_WRITE` is first registered for
    /// writing.
    pub(super) fn sink_lkey(&self) -> Result<LocalKey> {
        match self.is_writable() {
            true => Ok(self.registration.lkey),
            false => self.registration.regions().sink_lkey(),
        }
    }

    /// The segment's SGE as the source or the sink of any raw request.
    #[inline]
    pub(super) fn raw_sge(&self) -> Result<Sge> {
        if self.registration.is_raw_sink {
            return Ok(self.sge());
        }
        std::hint::cold_path();
        Ok(Sge { lkey: self.registration.regions().raw_sink_lkey()?, ..self.sge() })
    }
}

/// Memory that could not be registered, and why. `?` converts this error into an [`Error`].
pub struct RegisterError<T> {
    error: Error,
    owner: T,
}

impl<T> RegisterError<T> {
    /// Why the registration failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The memory, unchanged.
    pub fn into_owner(self) -> T {
        self.owner
    }
}

impl<T> From<RegisterError<T>> for Error {
    fn from(failure: RegisterError<T>) -> Self {
        failure.error
    }
}

impl<T> fmt::Display for RegisterError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> fmt::Debug for RegisterError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> std::error::Error for RegisterError<T> {}
