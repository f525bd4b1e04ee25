//! The objects behind C's pointers. Each is the header's structure, followed by our own part.

use crate::boundary::{Failure, Result, given};
use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

/// Our part of an object.
pub(crate) trait Kind: Sized {
    /// The header's part, which the program reads and may write.
    type Face;
    const NAME: &str;
    /// Where in the face the program's pointer points.
    const OFFSET: usize = 0;
}

#[repr(C)]
pub(crate) struct Object<T: Kind> {
    face: UnsafeCell<T::Face>,
    inner: T,
}

// SAFETY: verbs objects may be used from any thread. Our part has locks where it changes, and the
// face is reached only through raw pointers, under the rules of the man pages.
unsafe impl<T: Kind> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T: Kind> Sync for Object<T> {}

/// An object that another was made from, and which cannot be destroyed before that one.
pub(crate) type Held<T> = Arc<Object<T>>;

impl<T: Kind> Object<T> {
    /// Makes an object, and gives the program its hold on it.
    pub(crate) fn publish<C>(face: T::Face, inner: T) -> *mut C {
        let object = Arc::into_raw(Arc::new(Self { face: face.into(), inner }));
        object.cast_mut().wrapping_byte_add(T::OFFSET).cast()
    }

    #[inline(always)]
    pub(crate) fn face(&self) -> *mut T::Face {
        self.face.get()
    }

    /// The pointer that the program has.
    pub(crate) fn as_c<C>(&self) -> *mut C {
        self.face().wrapping_byte_add(T::OFFSET).cast()
    }
}

impl<T: Kind> Deref for Object<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.inner
    }
}

/// Reads a field of an object's face, or writes it.
macro_rules! face {
    ($object:expr, $($field:ident).+ $(= $value:expr)?) => {{
        let (face, _value) = ($object.face(), ($($value)?));
        // SAFETY: the object is alive, and the program orders its own accesses to the field.
        unsafe { $crate::object::face!(@ (*face).$($field).+ $(, _value, $value)?) }
    }};
    (@ $place:expr) => { $place };
    (@ $place:expr, $value:ident, $_:expr) => { $place = $value };
}
pub(crate) use face;

/// A program's pointer: null, or one that it has been given and has not destroyed.
#[repr(transparent)]
pub(crate) struct Ptr<T: Kind>(*const Object<T>);

impl<T: Kind> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Kind> Copy for Ptr<T> {}

impl<T: Kind> Ptr<T> {
    /// # Safety
    /// It must be such a pointer, for as long as the result is used.
    #[inline(always)]
    pub(crate) unsafe fn new<C>(pointer: *mut C) -> Self {
        Self(pointer.cast())
    }

    #[inline(always)]
    pub(crate) fn optional(&self) -> Option<&Object<T>> {
        // SAFETY: the program still has its hold.
        (!self.0.is_null()).then(|| unsafe { &*self.0.byte_sub(T::OFFSET) })
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> Result<&Object<T>> {
        given(self.optional(), T::NAME)
    }

    pub(crate) fn address(&self) -> usize {
        self.0.addr()
    }

    fn programs_hold(&self) -> Result<ManuallyDrop<Held<T>>> {
        self.get()?;
        // SAFETY: `publish` made the pointer from an `Arc`, which is only borrowed here.
        Ok(ManuallyDrop::new(unsafe { Arc::from_raw(self.0.byte_sub(T::OFFSET)) }))
    }

    pub(crate) fn hold(&self) -> Result<Held<T>> {
        Ok(Arc::clone(&*self.programs_hold()?))
    }

    pub(crate) fn hold_optional(&self) -> Option<Held<T>> {
        self.optional().and_then(|_| self.hold().ok())
    }

    /// Refuses an object that others were made from. `users` says what they may be.
    pub(crate) fn check_unused(&self, users: &str) -> Result {
        match Arc::strong_count(&*self.programs_hold()?) {
            1 => Ok(()),
            _ => Err(Failure::new(
                libc::EBUSY,
                format_args!("{} is still in use; destroy its {users} first", T::NAME),
            )),
        }
    }

    /// Ends the program's hold. It must not use the pointer again.
    pub(crate) fn release(self) -> Result {
        self.programs_hold().map(ManuallyDrop::into_inner).map(drop)
    }
}

/// A lock that one call may take and a later one release, as the extended interfaces need.
pub(crate) struct Turn<T> {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    value: UnsafeCell<T>,
}

impl<T> Turn<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { mutex: libc::PTHREAD_MUTEX_INITIALIZER.into(), value: value.into() }
    }

    pub(crate) fn begin(&self) {
        // SAFETY: it is in an object, which does not move.
        unsafe { libc::pthread_mutex_lock(self.mutex.get()) };
    }

    /// # Safety
    /// This thread must have begun a turn, and have no other reference to the value.
    #[expect(clippy::mut_from_ref, reason = "the turn makes it exclusive")]
    #[inline(always)]
    pub(crate) unsafe fn value(&self) -> &mut T {
        // SAFETY: passed on from the caller.
        unsafe { &mut *self.value.get() }
    }

    /// # Safety
    /// This thread must have begun a turn.
    pub(crate) unsafe fn end(&self) {
        // SAFETY: passed on from the caller.
        unsafe { libc::pthread_mutex_unlock(self.mutex.get()) };
    }
}
