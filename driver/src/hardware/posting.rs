//! Calls the provider's post functions, and explains their failures. Providers return only two or
//! three different `errno`s, so the cause is worked out from the request.

use super::failures::failed;
use super::library::io_result;
use crate::abi::Post;
use crate::contract::PostError;
use crate::{
    Capabilities, Capacity, DeviceInfo, Error, ErrorKind, Opcode, ReceiveRequest, Result,
    SendFlags, SendRequest, Sge, Transport, check_limit,
};
use std::{iter, ptr};

pub(super) const SEND: &str = "post to the send queue";
pub(super) const RECEIVE: &str = "post a receive";

/// A failed post: the provider's return code and its `bad_wr`.
pub(super) struct BadWr<R> {
    pub(super) code: i32,
    /// Null if the provider has queued every request, and then failed to start them.
    pub(super) request: *const R,
}

/// # Safety
/// `post` must be the call for `queue`, and the chain must be valid as the contract says.
#[inline(always)]
pub(super) unsafe fn call<Q, R>(
    post: Post<Q, R>,
    queue: *mut Q,
    first: &R,
) -> Result<(), BadWr<R>> {
    let mut request = ptr::null();
    // SAFETY: passed on from the caller.
    match unsafe { post(queue, first, &mut request) } {
        0 => Ok(()),
        code => Err(BadWr { code, request }),
    }
}

/// A work request with a `next` pointer.
pub(super) trait Chained: Sized {
    fn next(&self) -> *const Self;

    /// # Safety
    /// The chain must be valid.
    unsafe fn chain(&self) -> impl Iterator<Item = &Self> + Clone {
        // SAFETY: passed on from the caller.
        iter::successors(Some(self), |request| unsafe { request.next().as_ref() })
    }
}

impl Chained for SendRequest {
    fn next(&self) -> *const Self {
        self.next
    }
}

impl Chained for ReceiveRequest {
    fn next(&self) -> *const Self {
        self.next
    }
}

impl<R: Chained> BadWr<R> {
    /// Turns the failure into a `PostError`. `check` validates the refused request, and `full`
    /// makes the error for a full queue.
    ///
    /// # Safety
    /// `first` must be the chain that was refused.
    pub(super) unsafe fn explain(
        &self,
        operation: &'static str,
        first: &R,
        check: impl FnOnce(&R) -> Result<()>,
        full: impl FnOnce() -> Error,
    ) -> PostError {
        let error = io_result(self.code).expect_err("a refusal is not zero");
        // SAFETY: passed on from the caller.
        let (posted, request) = unsafe {
            let before = first.chain().take_while(|request| !ptr::eq(*request, self.request));
            (before.count(), self.request.as_ref())
        };
        let error = match request.map(check) {
            Some(Err(invalid)) => invalid,
            Some(Ok(())) if error.raw_os_error() == Some(libc::ENOMEM) => full(),
            _ => failed(operation, "the provider refused it", error),
        };
        PostError { posted, error }
    }
}

impl BadWr<ReceiveRequest> {
    /// Some providers refuse a receive with no SGE. This function posts such a receive again with
    /// an empty SGE, followed by the rest of the chain. Any other failure is explained.
    ///
    /// # Safety
    /// As for [`call`], with the arguments of the call that was refused.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn retry_receives<Q>(
        mut self,
        post: Post<Q, ReceiveRequest>,
        queue: *mut Q,
        first: &ReceiveRequest,
        depth: u32,
        sges: u32,
    ) -> Result<(), PostError> {
        let empty = [Sge::default()];
        // cxgb4 refuses a list for a full SRQ without setting `bad_wr`.
        if self.request.is_null() && self.code.saturating_abs() == libc::ENOMEM {
            self.request = first;
        }
        // SAFETY: passed on from the caller.
        unsafe {
            while let Some(request) = self.request.as_ref().filter(|r| r.sge_count() == 0) {
                let mut padded = ReceiveRequest::new(request.wr_id, &empty);
                padded.next = request.next;
                let Err(again) = call(post, queue, &padded) else { return Ok(()) };
                self.code = again.code;
                if ptr::eq(again.request, &padded) {
                    break;
                }
                self.request = again.request;
            }
            let check = |request: &ReceiveRequest| {
                check_limit(RECEIVE, "the number of SGEs", request.sge_count(), sges)
            };
            Err(self.explain(RECEIVE, first, check, || Error::queue_full(RECEIVE, "depth", depth)))
        }
    }
}

/// Checks that the device, the transport and the queue pair's capacity allow `request`.
///
/// # Safety
/// The request's list must be valid.
pub(super) unsafe fn check_request(
    info: &DeviceInfo,
    transport: Transport,
    capacity: &Capacity,
    request: &SendRequest,
) -> Result<()> {
    let invalid = |cause| Err(Error::new(ErrorKind::InvalidInput, SEND, cause));
    let opcode = request.opcode;
    let needs = match opcode {
        Opcode::SEND | Opcode::WRITE | Opcode::READ => Capabilities::empty(),
        Opcode::SEND_WITH_IMMEDIATE | Opcode::WRITE_WITH_IMMEDIATE => Capabilities::IMMEDIATE,
        Opcode::COMPARE_AND_SWAP | Opcode::FETCH_AND_ADD => Capabilities::ATOMICS,
        Opcode::BIND_WINDOW | Opcode::LOCAL_INVALIDATE | Opcode::SEND_WITH_INVALIDATE => {
            Capabilities::WINDOW_TYPE_2
        }
        Opcode(code) => return invalid(format!("opcode is {code}, which is not a known opcode")),
    };
    info.require(SEND, needs)?;
    if transport != Transport::Rc
        && (opcode.fetches() || transport == Transport::Ud && !opcode.is_send())
    {
        return invalid(format!("{transport} cannot do a {:?}", opcode.operation()));
    }
    // SAFETY: passed on from the caller.
    let length = unsafe { capacity.check_request(SEND, request) }?;
    if opcode == Opcode::READ {
        check_limit(
            SEND,
            "the number of SGEs (read_sges)",
            request.sge_count(),
            info.limits.read_sges,
        )?;
    }
    let (address, _) = request.remote();
    if opcode.is_atomic() && (length != 8 || address % 8 != 0) {
        return invalid(format!("an atomic needs 8 aligned bytes, not {length} at {address:#x}"));
    }
    Ok(())
}

pub(super) fn is_inline(request: &SendRequest) -> bool {
    request.flags.contains(SendFlags::INLINE)
}
