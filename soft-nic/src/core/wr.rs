//! Work requests as the program posts them. These types follow a request's pointers, so that no
//! other code has to.

#![allow(unsafe_code)]

use super::sgl::IoVec;
use crate::shm::debug_state::Work;
use crate::shm::key_table::Translation;
use ferroce_driver::{
    Capacity, Handle, ReceiveRequest, RemoteKey, Result, SendFlags, SendRequest, Sge, Transport,
};
use smallvec::SmallVec;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::sync::Arc;

/// A send request whose SGEs, inline data, address handle and successors stay in place during `'a`.
/// `A` is the type behind an address handle.
pub(crate) struct SendWr<'a, A>(&'a SendRequest, Transport, PhantomData<&'a A>);

impl<A> Clone for SendWr<'_, A> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A> Copy for SendWr<'_, A> {}

impl<A> Deref for SendWr<'_, A> {
    type Target = SendRequest;

    #[inline(always)]
    fn deref(&self) -> &SendRequest {
        self.0
    }
}

/// The handle by which a request names `address`.
pub(crate) fn handle_of<A>(address: &Arc<A>) -> Handle {
    Handle(Arc::as_ptr(address) as u64)
}

impl<'a, A> SendWr<'a, A> {
    /// # Safety
    /// As the contract says for `post_send`. `transport` is that of the request's QP. If the request
    /// is a send on a UD QP, its handle must be
    /// zero or come from [`handle_of`].
    #[inline(always)]
    pub(crate) unsafe fn new(request: &'a SendRequest, transport: Transport) -> Self {
        Self(request, transport, PhantomData)
    }

    #[inline(always)]
    pub(super) fn request(self) -> &'a SendRequest {
        self.0
    }

    /// Runs `work` on this request alone, with `flags` taken off.
    pub(crate) fn alone<R>(self, flags: SendFlags, work: impl FnOnce(SendWr<'_, A>) -> R) -> R {
        let mut request = *self.0;
        (request.next, request.flags) = (std::ptr::null(), request.flags - flags);
        work(SendWr(&request, self.1, PhantomData))
    }

    /// The next request of the chain.
    #[inline(always)]
    pub(crate) fn next(self) -> Option<Self> {
        // SAFETY: the whole chain is in place.
        unsafe { self.0.next.as_ref().map(|next| Self::new(next, self.1)) }
    }

    #[inline(always)]
    pub(crate) fn sges(self) -> &'a [Sge] {
        // SAFETY: the list is in place.
        unsafe { self.0.sges() }
    }

    /// The bytes of one of the request's SGEs, if the request is inline.
    #[inline(always)]
    pub(super) fn inline_data(self, index: usize) -> Option<IoVec<'a>> {
        let sge = &self.sges()[index];
        let at = Translation { address: sge.addr, ..Translation::default() };
        // SAFETY: inline data is in place, and is only read.
        let data = || unsafe { IoVec::new(at, sge.length as usize, false) };
        self.flags.contains(SendFlags::INLINE).then(data)
    }

    /// Refuses a request that is too large for a send queue of this capacity.
    #[inline(always)]
    pub(super) fn check_size(self, operation: &'static str, capacity: &Capacity) -> Result<()> {
        // SAFETY: the list is in place.
        unsafe { capacity.check_request(operation, self.0) }.map(drop)
    }

    /// The address handle of a datagram.
    #[inline]
    pub(super) fn address(self) -> Option<&'a A> {
        let is_datagram = self.1 == Transport::Ud && self.opcode.is_send();
        // SAFETY: a datagram's handle is null, or points to an `A` that is in place.
        is_datagram.then(|| unsafe { (self.destination().0.0 as *const A).as_ref() })?
    }

    /// As `address`, for a request that outlives its post.
    #[inline(always)]
    pub(super) fn share_address(self) -> Option<Arc<A>> {
        self.address()?;
        let address = self.destination().0.0 as *const A;
        // SAFETY: the handle is the pointer of an `Arc` that is still held.
        unsafe {
            Arc::increment_strong_count(address);
            Some(Arc::from_raw(address))
        }
    }

    /// What tools show of the request.
    pub(crate) fn describe(self) -> Work {
        let length = self.sges().iter().fold(0, |sum: u32, sge| sum.saturating_add(sge.length));
        let (address, key) = self.remote();
        Work { wr_id: self.wr_id, opcode: Some(self.opcode), length, address, key: key.0 }
    }
}

/// A copy of an admitted send request, with all that the request points to.
pub(crate) struct SavedWr<A> {
    request: SendRequest,
    /// The SGEs of an inline request point into `_inline`.
    sges: SmallVec<[Sge; 1]>,
    _inline: Vec<u8>,
    _address: Option<Arc<A>>,
    transport: Transport,
}

/// The key and the addresses that a one-sided request reaches at its peer.
pub(crate) struct RemoteRange(RemoteKey, Range<u64>);

impl RemoteRange {
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.0 == other.0 && self.1.start.max(other.1.start) < self.1.end.min(other.1.end)
    }
}

impl<A> Deref for SavedWr<A> {
    type Target = SendRequest;

    /// The pointers in the result are stale.
    fn deref(&self) -> &SendRequest {
        &self.request
    }
}

impl<A> SavedWr<A> {
    pub(crate) fn new(wr: SendWr<'_, A>) -> Self {
        let (mut sges, mut inline) = (SmallVec::from_slice(wr.sges()), Vec::new());
        if wr.flags.contains(SendFlags::INLINE) {
            for sge in sges.drain(..).filter(|sge: &Sge| sge.length > 0) {
                // SAFETY: inline data is in place.
                inline.extend_from_slice(unsafe {
                    std::slice::from_raw_parts(sge.addr as *const u8, sge.length as usize)
                });
            }
            let whole =
                Sge { addr: inline.as_ptr() as u64, length: inline.len() as u32, ..Sge::default() };
            sges.extend((!inline.is_empty()).then_some(whole));
        }
        Self { request: *wr, sges, _inline: inline, _address: wr.share_address(), transport: wr.1 }
    }

    pub(crate) fn length(&self) -> u32 {
        self.sges.iter().fold(0, |sum: u32, sge| sum.saturating_add(sge.length))
    }

    pub(crate) fn is_signaled(&self) -> bool {
        self.flags.contains(SendFlags::SIGNALED)
    }

    pub(crate) fn remote_bytes(&self) -> RemoteRange {
        let (address, key) = self.remote();
        RemoteRange(key, address..address.saturating_add(self.length().into()))
    }

    /// Runs `work` on the request, as a signaled one with this `wr_id`. A read or an atomic goes to `sink` if
    /// that is given. A write has only its `bytes` if those are given.
    pub(crate) fn with_part<R>(
        &self,
        wr_id: u64,
        sink: Option<Sge>,
        bytes: Option<Range<u32>>,
        work: impl FnOnce(SendWr<'_, A>) -> R,
    ) -> R {
        let (mut request, mut sges) = (self.request, self.sges.clone());
        (request.wr_id, request.next) = (wr_id, std::ptr::null());
        request.flags |= SendFlags::SIGNALED;
        // Admission has refused a read or an atomic that is inline, so the core checks the sink's key.
        if let Some(sink) = sink.filter(|_| self.opcode.fetches()) {
            sges = [sink].into();
        }
        if let Some(bytes) = bytes.filter(|_| self.opcode.is_write()) {
            let (mut offset, (address, key)) = (0, self.remote());
            for sge in &mut sges {
                let [start, end] =
                    [bytes.start, bytes.end].map(|at| at.saturating_sub(offset).min(sge.length));
                offset = offset.saturating_add(sge.length);
                (sge.addr, sge.length) =
                    (sge.addr.wrapping_add(start.into()), end.saturating_sub(start));
            }
            request.set_remote(address.wrapping_add(bytes.start.into()), key);
        }
        request.set_sges(&sges);
        // The SGEs, the inline data and the address handle outlast the call.
        work(SendWr(&request, self.transport, PhantomData))
    }
}

/// The `wr_id` and the SGEs of a receive.
pub(crate) type SavedReceive = (u64, Vec<Sge>);

/// A receive request whose SGEs and successors stay in place during `'a`.
#[derive(Clone, Copy)]
pub(crate) struct RecvWr<'a>(&'a ReceiveRequest);

impl<'a> RecvWr<'a> {
    /// # Safety
    /// As the contract says for `post_receive`.
    #[inline(always)]
    pub(crate) unsafe fn new(request: &'a ReceiveRequest) -> Self {
        Self(request)
    }

    /// Runs `work` on a single receive.
    pub(crate) fn with<R>(wr_id: u64, sges: &[Sge], work: impl FnOnce(RecvWr<'_>) -> R) -> R {
        work(RecvWr(&ReceiveRequest::new(wr_id, sges)))
    }

    #[inline(always)]
    pub(crate) fn wr_id(self) -> u64 {
        self.0.wr_id
    }

    #[inline(always)]
    pub(crate) fn next(self) -> Option<Self> {
        // SAFETY: the whole chain is in place.
        unsafe { self.0.next.as_ref() }.map(Self)
    }

    #[inline(always)]
    pub(crate) fn sge_count(self) -> u32 {
        self.0.sge_count()
    }

    #[inline(always)]
    pub(crate) fn sges(self) -> &'a [Sge] {
        // SAFETY: the list is in place.
        unsafe { self.0.sges() }
    }
}
