//! A way round what some providers lack. The others never come here.
//!
//! - Omni-Path has no inline data, so that is copied to registered memory.
//! - siw looks opcodes up without a bound, and returns success for a list that it has cut short.
//!   For a read with no entry it would use that of an earlier request. It completes a send or a
//!   write ahead of earlier reads unless that is fenced, and fails a read that is fenced.

use super::posting::{Chained, SEND, check_request, is_inline};
use super::{ProtectionDomain, Region, Rights};
use crate::abi::{Post, ibv_qp};
use crate::contract::{PostError, Region as _};
use crate::hardware::posting::Refusal;
use crate::{
    Access, Capacity, DeviceInfo, Error, Opcode, Result, SendFlags, SendRequest, Sge, Transport,
};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The requests in one call to the provider, for which each call may be a system call.
const BATCH: usize = 32;

/// A ring of places for inline data.
pub(super) struct Staging {
    region: Region,
    bytes_each: usize,
    /// One for each request that the queue holds, and for each of a batch that it may refuse.
    places: usize,
    /// Only the thread that posts uses it.
    next: AtomicUsize,
}

impl Staging {
    pub(super) fn new(pd: &ProtectionDomain, capacity: &Capacity) -> Result<Self> {
        let (places, bytes_each) =
            (capacity.send_depth as usize + BATCH, capacity.inline_bytes as usize);
        let region =
            Region::allocate(pd, places * bytes_each, Access::empty(), Rights::Exact, None)?;
        Ok(Self { region, bytes_each, places, next: AtomicUsize::new(0) })
    }

    /// Copies the data of `request` to the place that is `ahead` of the next.
    ///
    /// # Safety
    /// The data must be in place, and no longer than a place.
    unsafe fn copy(&self, request: &SendRequest, ahead: usize) -> Sge {
        let place = (self.next.load(Relaxed) + ahead) % self.places;
        // SAFETY: passed on from the caller. The request that last used the place has ended.
        unsafe {
            let start = self.region.memory().cast::<u8>().as_ptr().add(place * self.bytes_each);
            let mut length = 0;
            for sge in request.sges().iter().filter(|sge| sge.length != 0) {
                start.add(length as usize).copy_from(sge.addr as *const u8, sge.length as usize);
                length += sge.length;
            }
            Sge { addr: start as u64, length, lkey: self.region.lkey() }
        }
    }

    fn advance(&self, count: usize) {
        self.next.store((self.next.load(Relaxed) + count) % self.places, Relaxed);
    }
}

/// What a vetted post needs to know of its queue pair.
pub(super) struct Vetting<'a> {
    pub(super) post: Post<ibv_qp, SendRequest>,
    pub(super) qp: *mut ibv_qp,
    pub(super) info: &'a DeviceInfo,
    pub(super) transport: Transport,
    pub(super) capacity: &'a Capacity,
    pub(super) staging: Option<&'a Staging>,
    pub(super) is_siw: bool,
}

impl Vetting<'_> {
    /// Posts checked copies of the requests.
    ///
    /// # Safety
    /// As for the contract's `post_send`.
    pub(super) unsafe fn post(&self, first: &SendRequest) -> Result<(), PostError> {
        let mut copies = [const { MaybeUninit::<(SendRequest, [Sge; 1])>::uninit() }; BATCH];
        // SAFETY: passed on from the caller.
        let (mut rest, mut before) = (unsafe { first.chain() }.peekable(), 0);
        while rest.peek().is_some() {
            let (mut count, mut flaw) = (0, Ok(()));
            let places = copies.as_mut_ptr().cast::<(SendRequest, [Sge; 1])>();
            // SAFETY: passed on from the caller. The first `count` copies are written and chained.
            unsafe {
                for request in rest.by_ref().take(BATCH) {
                    flaw = self.check(request);
                    if flaw.is_err() {
                        break;
                    }
                    let copy = places.add(count);
                    copy.write((*request, [Sge::default()]));
                    (*copy).0.next = ptr::null();
                    if let Some(staging) = self.staging.filter(|_| is_inline(request)) {
                        (*copy).1 = [staging.copy(request, count)];
                        let entries = usize::from((*copy).1[0].length != 0);
                        (*copy).0.set_sges(&(&(*copy).1)[..entries]).flags -= SendFlags::INLINE;
                    }
                    if request.opcode == Opcode::READ && request.sge_count() == 0 {
                        (*copy).0.set_sges(&(*copy).1);
                    }
                    if self.is_siw {
                        (*copy).0.flags.set(SendFlags::FENCE, request.opcode != Opcode::READ);
                    }
                    if count > 0 {
                        (*copy.sub(1)).0.next = &raw const (*copy).0;
                    }
                    count += 1;
                }
                let result = if count > 0 { self.hand_over(&(*places).0) } else { Ok(()) };
                let posted = result.as_ref().map_or_else(|refusal| refusal.posted, |()| count);
                self.staging.inspect(|staging| staging.advance(posted));
                before += posted;
                let result = result.map_err(Error::from).and(flaw);
                result.map_err(|error| PostError { posted: before, error })?;
            }
        }
        Ok(())
    }

    unsafe fn check(&self, request: &SendRequest) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { check_request(self.info, self.transport, self.capacity, request) }
    }

    unsafe fn hand_over(&self, first: &SendRequest) -> Result<(), PostError> {
        let mut request = ptr::null();
        // SAFETY: passed on from the caller.
        unsafe {
            let code = match (self.post)(self.qp, first, &mut request) {
                0 if request.is_null() => return Ok(()),
                // The requests have been checked, so it was room that was lacking.
                0 => libc::ENOMEM,
                code => code,
            };
            Err(self.explain(&Refusal { code, request }, first))
        }
    }

    /// # Safety
    /// `first` must be the chain that was refused.
    pub(super) unsafe fn explain(
        &self,
        refusal: &Refusal<SendRequest>,
        first: &SendRequest,
    ) -> PostError {
        let full = || Error::queue_full(SEND, "send_depth", self.capacity.send_depth);
        // SAFETY: passed on from the caller.
        unsafe { refusal.explain(SEND, first, |request| self.check(request), full) }
    }
}
