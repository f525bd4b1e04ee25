//! A region with the memory behind it, and pieces of that.

use crate::share::Share;
use crate::{ProtectionDomain, raw};
use ferroce_driver::{Access, Error, LocalKey, Result, Sge};
use std::any::{Any, TypeId};
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Mutex;

pub(super) struct Registration {
    lkey: LocalKey,
    /// What to add to a pointer to get the address of a local entry.
    local_shift: u64,
    /// What to add to a pointer to get the address that peers use.
    iova_shift: u64,
    pub(super) pd: ProtectionDomain,
    pub(super) region: ManuallyDrop<raw::Region>,
    /// What the caller's memory belongs to. It is a pointer, not a box, because its bytes are
    /// borrowed for as long as they are registered.
    owner: Option<(TypeId, NonNull<dyn Any + Send>)>,
}

// SAFETY: the owner is `Send`, and is reached only through `&mut self`.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.region.deregister().is_ok() {
            drop(self.take_owner());
            // SAFETY: it is not used again.
            return unsafe { ManuallyDrop::drop(&mut self.region) };
        }
        // SAFETY: as above.
        let region = ManuallyDrop::new(unsafe { ManuallyDrop::take(&mut self.region) });
        self.pd.orphans().push(Self { pd: self.pd.clone(), region, ..*self });
    }
}

/// Registrations that the program has dropped, and the device still holds: a window whose later
/// bindings all failed stays bound to an earlier one. Those that are never freed leak.
#[derive(Default)]
pub(crate) struct Orphans(Mutex<Vec<Registration>>);

impl Orphans {
    fn push(&self, registration: Registration) {
        self.0.lock().unwrap().push(registration);
    }

    /// Frees those that can be freed now. The others come back.
    pub(crate) fn sweep(&self) {
        let all = std::mem::take(&mut *self.0.lock().unwrap());
        drop(all);
    }
}

impl fmt::Debug for Orphans {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Orphans")
    }
}

impl Registration {
    fn take_owner(&mut self) -> Option<Box<dyn Any + Send>> {
        self.owner?;
        self.region.deregister().ok()?;
        // SAFETY: the pointer came from a box, and nothing borrows its bytes any more.
        self.owner.take().map(|(_, owner)| unsafe { Box::from_raw(owner.as_ptr()) })
    }
}

/// Some bytes of a registration. What may be done with them is up to the type around it.
#[derive(Clone)]
pub(super) struct Piece {
    pub(super) start: NonNull<u8>,
    pub(super) length: usize,
    pub(super) registration: Share<Registration>,
}

// SAFETY: a piece gives no access by itself.
unsafe impl Send for Piece {}
// SAFETY: as above.
unsafe impl Sync for Piece {}

impl Piece {
    pub(super) fn allocate(
        pd: &ProtectionDomain,
        length: usize,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Self> {
        Ok(Self::whole(pd, raw::Region::allocate(pd, length, access, iova)?, None))
    }

    pub(super) fn register<T: AsMut<[u8]> + Send + 'static>(
        pd: &ProtectionDomain,
        owner: T,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Self, RegisterError<T>> {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        // SAFETY: the owner is neither touched nor moved until the region is deregistered, so its
        // bytes stay borrowed and mapped.
        unsafe {
            match raw::Region::register_owned(pd, owner.as_mut().as_mut().into(), access, iova) {
                Ok(region) => Ok(Self::whole(pd, region, Some((TypeId::of::<T>(), owner)))),
                Err(error) => Err(RegisterError { error, owner: *Box::from_raw(owner.as_ptr()) }),
            }
        }
    }

    fn whole(
        pd: &ProtectionDomain,
        region: raw::Region,
        owner: Option<(TypeId, NonNull<dyn Any + Send>)>,
    ) -> Self {
        let (memory, Sge { addr, lkey, .. }) = (region.memory(), region.sge(0, 0));
        let [local_shift, iova_shift] =
            [addr, region.iova()].map(|start| start.wrapping_sub(memory.addr().get() as u64));
        let (pd, region) = (pd.clone(), ManuallyDrop::new(region));
        let registration =
            Share::new(Registration { lkey, local_shift, iova_shift, pd, region, owner });
        Self { start: memory.cast(), length: memory.len(), registration }
    }

    /// Deregisters the memory and returns its owner, if this is the last piece and that a `T`.
    pub(super) fn take_owner<T: 'static>(&mut self) -> Option<T> {
        let registration = self.registration.get_mut()?;
        if registration.owner?.0 != TypeId::of::<T>() {
            return None;
        }
        registration.take_owner()?.downcast().ok().map(|owner| *owner)
    }

    /// `range` must lie within the registration, counted from this piece's start.
    #[inline]
    pub(super) fn part(&self, range: Range<usize>) -> Self {
        // SAFETY: every caller has checked the range against bytes that it holds.
        let start = unsafe { self.start.add(range.start) };
        Self { start, length: range.len(), registration: self.registration.clone() }
    }

    /// The address by which peers and windows name its first byte.
    #[inline]
    pub(super) fn iova(&self) -> u64 {
        (self.start.addr().get() as u64).wrapping_add(self.registration.iova_shift)
    }

    /// Its length saturates, at a value that is too long for any message.
    #[inline]
    pub(super) fn sge(&self) -> Sge {
        let length = self.length.min(u32::MAX as usize) as u32;
        let addr = (self.start.addr().get() as u64).wrapping_add(self.registration.local_shift);
        Sge { addr, length, lkey: self.registration.lkey }
    }
}

/// Memory that could not be registered, and why. `?` turns it into its [`Error`].
pub struct RegisterError<T> {
    error: Error,
    owner: T,
}

impl<T> RegisterError<T> {
    /// Why it failed.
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
