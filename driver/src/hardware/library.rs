//! Loads rdma-core's libraries, and owns the objects that the libraries create.

use crate::abi::*;
use crate::{Departures, Error, ErrorKind, Result};
use libc::{c_int, c_uint, c_void, sockaddr};
use libloading::Library;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock};
use std::{error, io};

macro_rules! library {
    ($name:ident, $file:literal, $packages:literal,
        $($function:ident($($argument:ty),*) $(-> $result:ty)?;)*
    ) => {
        pub(super) struct $name {
            $(pub(super) $function: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _loaded: Library,
        }

        impl $name {
            /// Loads the library on first use. The library is never unloaded.
            pub(super) fn get(operation: &'static str) -> Result<&'static Self> {
                static LOADED: OnceLock<Result<$name, String>> = OnceLock::new();
                // SAFETY: the library of this name has these functions, with these signatures.
                let load = || unsafe {
                    let library = Library::new($file)?;
                    Ok(Self {
                        $($function: *library.get(stringify!($function))?,)*
                        _loaded: library,
                    })
                };
                LOADED.get_or_init(|| load().map_err(loader_message)).as_ref().map_err(|cause| {
                    Error::new(ErrorKind::MissingLibrary, operation, cause).with_remedy(concat!(
                        "install rdma-core 32 or later (", $packages, ")"
                    ))
                })
            }
        }
    };
}

impl Verbs {
    /// Whether the loaded library is Ferroce's drop-in, as under `ferroce run`.
    pub(super) fn is_drop_in(&self) -> bool {
        // SAFETY: the symbol is not used.
        unsafe { self._loaded.get::<*const u8>("ferroce_drop_in") }.is_ok()
    }

    /// The departures that the drop-in imitates, which an edited profile can add to.
    ///
    /// # Safety
    /// `context` must be open.
    pub(super) unsafe fn imitated_departures(&self, context: *mut ibv_context) -> Departures {
        // SAFETY: the function has this signature.
        unsafe {
            let ask = self
                ._loaded
                .get::<unsafe extern "C" fn(*mut ibv_context) -> u64>("ferroce_departures");
            Departures::from_bits_truncate(ask.map_or(0, |ask| ask(context)))
        }
    }

    /// `ibv_reg_dmabuf_mr`, which rdma-core has since version 34.
    pub(super) fn reg_dmabuf_mr(&self) -> Option<RegDmabufMr> {
        // SAFETY: the function has this signature.
        unsafe { self._loaded.get("ibv_reg_dmabuf_mr") }.ok().map(|function| *function)
    }
}

type RegDmabufMr = unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, u32) -> *mut ibv_mr;

fn loader_message(error: libloading::Error) -> String {
    error::Error::source(&error).unwrap_or(&error).to_string()
}

library! {
    Verbs, "libibverbs.so.1", "Debian: libibverbs1 and ibverbs-providers; Fedora: libibverbs",
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    ibv_destroy_ah(*mut ibv_ah) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, c_uint);
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, c_int) -> c_int;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
    ibv_attach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    ibv_detach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
}

library! {
    Cm, "librdmacm.so.1", "Debian: librdmacm1; Fedora: librdmacm",
    rdma_create_event_channel() -> *mut rdma_event_channel;
    rdma_destroy_event_channel(*mut rdma_event_channel);
    rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, u32) -> c_int;
    rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
    rdma_set_option(*mut rdma_cm_id, c_int, c_int, *const c_void, usize) -> c_int;
    rdma_bind_addr(*mut rdma_cm_id, *const sockaddr) -> c_int;
    rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    rdma_resolve_addr(*mut rdma_cm_id, *const sockaddr, *const sockaddr, c_int) -> c_int;
    rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
    rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
    rdma_connect(*mut rdma_cm_id, *const rdma_conn_param) -> c_int;
    rdma_accept(*mut rdma_cm_id, *const rdma_conn_param) -> c_int;
    rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
    rdma_establish(*mut rdma_cm_id) -> c_int;
    rdma_disconnect(*mut rdma_cm_id) -> c_int;
    rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
}

/// Converts a return code. Depending on the provider, a failed call returns an `errno`, a negated
/// `errno`, or -1 with `errno` set.
pub(super) fn io_result(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// Makes the call that reads events from `fd` return at once when no event waits.
pub(super) fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    Ok(fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop)?)
}

/// An rdma-core object, which keeps its parents alive. If the object cannot be destroyed, the
/// object and its parents leak.
pub(super) struct Owned<T> {
    pointer: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    parents: Option<Arc<dyn Send + Sync>>,
}

// SAFETY: rdma-core's calls may be made from any thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes ownership of the pointer that a call has just returned, which is null after a failure.
    ///
    /// # Safety
    /// `destroy` must be the call that destroys the object.
    pub(super) unsafe fn new(
        pointer: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        parents: impl Send + Sync + 'static,
    ) -> io::Result<Self> {
        NonNull::new(pointer).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { pointer, destroy, parents: Some(Arc::new(parents)) })
    }

    /// The pointer, which is null once the object is destroyed.
    #[inline(always)]
    pub(super) fn get(&self) -> *mut T {
        self.pointer
    }

    /// Moves the object out, and leaves a null pointer.
    pub(super) fn take(&mut self) -> Self {
        let pointer = std::mem::take(&mut self.pointer);
        Self { pointer, destroy: self.destroy, parents: self.parents.take() }
    }

    pub(super) fn destroy(&mut self) -> io::Result<()> {
        if !self.pointer.is_null() {
            // SAFETY: the object is alive, and `&mut` keeps other users out.
            io_result(unsafe { (self.destroy)(self.pointer) })?;
            (self.pointer, self.parents) = (ptr::null_mut(), None);
        }
        Ok(())
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if let Err(error) = self.destroy() {
            tracing::warn!(%error, object = std::any::type_name::<T>(), "cannot destroy the object, so it leaks");
            std::mem::forget(self.parents.take());
        }
    }
}
