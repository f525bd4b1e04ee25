//! Posting many requests with one call to the device.

use super::QueuePair;
use super::encode::{POST, address, fill};
use super::sinks::{prepare_receive_sink, prepare_send_sink};
use crate::inflight::{self, Slot};
use crate::memory::{SgeList, Sgl};
use crate::{Refused, Request, Sink, Source, raw};
use ferroce_driver::{Error, Opcode, ReceiveRequest, RemoteKey, Result, SendFlags, SendRequest};
use std::marker::PhantomData;

const RECEIVE: &str = "post a receive";

/// Requests that go to the device together, which is several times faster than single posts.
///
/// The requests are posted by [`post`](Self::post), on drop, and whenever 32 have gathered. Inline
/// data stays borrowed until its request is posted.
///
/// A drop cannot return an error. If the device refuses a request then, the queue pair enters the
/// error state. The request completes with [`LOCAL_OPERATION`](crate::Status::LOCAL_OPERATION), its
/// memory and the cause, and the later requests complete as flushed.
#[derive(Debug)]
#[must_use = "call `post`, to learn of a refusal at once"]
pub struct SendBatch<'a, 'data> {
    qp: &'a mut QueuePair,
    staged: u32,
    /// Invariant, so that the borrow of inline data cannot be shortened.
    inline: PhantomData<fn(&'data ()) -> &'data ()>,
}

impl<'a, 'data> SendBatch<'a, 'data> {
    #[inline(always)]
    pub(super) fn new(qp: &'a mut QueuePair) -> Self {
        Self { qp, staged: 0, inline: PhantomData }
    }

    /// How many more requests the send queue has room for.
    #[inline]
    pub fn room(&self) -> u32 {
        self.qp.send_room() - self.staged
    }

    /// Adds a request. If the request is refused, the earlier requests stay in the batch.
    #[inline(always)]
    pub fn push<M: Source + 'data>(&mut self, request: Request<M>) -> Result<(), Refused> {
        let Request { memory, destination, fields } = request;
        let tag = fields.tag;
        if self.qp.sends.is_batch_full(self.staged)
            && let Err(refused) = self.flush_full()
        {
            return Err(refused.and(tag, memory.into_memory()));
        }
        let qp = &mut *self.qp;
        let Some((request, sges, slots)) = qp.sends.next_request(self.staged) else {
            let error = Error::queue_full(POST, "send_depth", qp.sends.slots.writer.depth());
            return Err(Refused::single(error, tag, memory.into_memory()));
        };
        let checked = address(
            request,
            &fields,
            destination.as_ref(),
            qp.receive_info.is_datagram(),
            &qp.limits.pd,
        )
        .and_then(
            #[inline(always)]
            |()| fill(request, &memory, SgeList::new(&mut *sges, &qp.limits, POST), &fields),
        );
        let Sgl { length, lacks_sink_keys, .. } = match checked {
            Ok(sgl) => sgl,
            Err(error) => return Err(Refused::single(error, tag, memory.into_memory())),
        };

        let (flags, slot, wr_id_flag) =
            qp.signaling.slot(memory.into_memory(), M::INLINE, &fields, length);
        request.flags = flags;
        // SAFETY: `next_request` found the slot free.
        request.wr_id =
            unsafe { slots.writer.stage(self.staged, slot) } | wr_id_flag | qp.wr_id_flags;
        if let Some(destination) = destination {
            let index = inflight::split(request.wr_id).1 as usize & (qp.destinations.len() - 1);
            qp.destinations[index] = Some(destination);
        }
        if lacks_sink_keys | (fields.opcode == Opcode::READ && qp.read_sinks.is_some()) {
            std::hint::cold_path();
            // SAFETY: the request has just been staged.
            unsafe { prepare_send_sink(qp, self.staged)? };
        }
        self.staged += 1;
        Ok(())
    }

    /// Posts the batch.
    #[inline(always)]
    pub fn post(self) -> Result<(), Refused> {
        std::mem::ManuallyDrop::new(self).flush()
    }

    /// Posts a full batch. This function keeps a second copy of `flush` out of every `push`.
    #[inline(never)]
    fn flush_full(&mut self) -> Result<(), Refused> {
        self.flush()
    }

    #[inline(always)]
    fn flush(&mut self) -> Result<(), Refused> {
        let (qp, staged) = (&mut *self.qp, std::mem::take(&mut self.staged));
        // SAFETY: each request was staged with a slot that holds its memory, and its inline data
        // is borrowed for `'data`.
        let posted = unsafe {
            qp.sends.post(
                staged,
                #[inline(always)]
                |list| qp.raw.post_send(list),
            )
        };
        if posted.is_err() {
            qp.signaling.signal_next();
        }
        posted
    }

    /// Posts the one staged request through `post`. Binding a window needs this, because a binding
    /// is not always an `ibv_post_send`.
    ///
    /// # Safety
    /// `post` must return `Ok` if it has posted the request, and must not have posted the request
    /// after any error but `System`.
    pub(super) unsafe fn post_by(
        mut self,
        post: impl FnOnce(&mut raw::QueuePair, &SendRequest) -> Result<()>,
    ) -> Result<(), Refused> {
        let (qp, staged) = (&mut *self.qp, std::mem::take(&mut self.staged));
        // A provider that fails in a system call may already have queued the request, so the
        // request keeps its slot.
        let refusal = |error: ferroce_driver::Error| ferroce_driver::contract::PostError {
            posted: (error.kind() == ferroce_driver::ErrorKind::System).into(),
            error,
        };
        // SAFETY: as in `flush`.
        unsafe { qp.sends.post(staged, |one| post(&mut qp.raw, &one[0]).map_err(refusal)) }
            .inspect_err(|_| qp.signaling.signal_next())
    }
}

impl Drop for SendBatch<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.staged > 0 {
            let is_datagram = self.qp.receive_info.is_datagram();
            let QueuePair { sends, raw, .. } = self.qp;
            let make_empty = |request: &mut SendRequest, wr_id| {
                request.wr_id = wr_id;
                request.set_sges(&[]).flags = SendFlags::SIGNALED;
                // UD can only send. Elsewhere an empty write is used, which needs no key and
                // consumes no receive.
                if !is_datagram {
                    request.set_remote(0, RemoteKey(0)).opcode = Opcode::WRITE;
                }
            };
            // SAFETY: as in `flush`.
            unsafe { sends.post_dropped(raw, self.staged, raw::QueuePair::post_send, make_empty) };
        }
    }
}

/// Receives that go to the device together: by [`post`](Self::post), on drop, and whenever 32
/// have gathered. A receive that is refused on drop fails as in a [`SendBatch`].
#[derive(Debug)]
#[must_use = "call `post`, to learn of a refusal at once"]
pub struct ReceiveBatch<'a> {
    qp: &'a mut QueuePair,
    staged: u32,
}

impl<'a> ReceiveBatch<'a> {
    #[inline(always)]
    pub(super) fn new(qp: &'a mut QueuePair) -> Self {
        Self { qp, staged: 0 }
    }

    /// How many more receives the receive queue has room for.
    #[inline]
    pub fn room(&self) -> u32 {
        self.qp.receive_room() - self.staged
    }

    /// Adds a receive. If the receive is refused, the earlier receives stay in the batch.
    #[inline(always)]
    pub fn push(&mut self, tag: u64, into: impl Sink) -> Result<(), Refused> {
        if self.qp.receives.is_batch_full(self.staged)
            && let Err(refused) = self.flush_full()
        {
            return Err(refused.and(tag, into.into_memory()));
        }
        let qp = &mut *self.qp;
        let Some((request, sges, slots)) = qp.receives.next_request(self.staged) else {
            return Err(Refused::single(no_receive_room(qp), tag, into.into_memory()));
        };
        let Sgl { sges, lacks_sink_keys, .. } =
            match into.gather_receive(SgeList::new(sges, &qp.limits, RECEIVE)) {
                Ok(sgl) => sgl,
                Err(error) => return Err(Refused::single(error, tag, into.into_memory())),
            };
        let slot = Slot::new(into.into_memory(), tag, qp.receive_info);
        // SAFETY: `next_request` found the slot free.
        let wr_id = unsafe { slots.writer.stage(self.staged, slot) };
        *request = ReceiveRequest::new(wr_id | qp.wr_id_flags, sges);
        if lacks_sink_keys {
            // SAFETY: the receive has just been staged.
            unsafe { prepare_receive_sink(qp, self.staged)? };
        }
        self.staged += 1;
        Ok(())
    }

    /// Posts the batch.
    #[inline(always)]
    pub fn post(self) -> Result<(), Refused> {
        std::mem::ManuallyDrop::new(self).flush()
    }

    /// Posts a full batch. This function keeps a second copy of `flush` out of every `push`.
    #[inline(never)]
    fn flush_full(&mut self) -> Result<(), Refused> {
        self.flush()
    }

    #[inline(always)]
    fn flush(&mut self) -> Result<(), Refused> {
        let (qp, staged) = (&mut *self.qp, std::mem::take(&mut self.staged));
        // SAFETY: each receive was staged with a slot that holds its memory.
        unsafe {
            qp.receives.post(
                staged,
                #[inline(always)]
                |requests| qp.raw.post_receive(requests),
            )
        }
    }
}

impl Drop for ReceiveBatch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.staged > 0 {
            let QueuePair { receives, raw, .. } = self.qp;
            let (post, make_empty) = (raw::QueuePair::post_receive, |request: &mut _, wr_id| {
                *request = ReceiveRequest::new(wr_id, &[]);
            });
            // SAFETY: as in `flush`.
            unsafe { receives.post_dropped(raw, self.staged, post, make_empty) };
        }
    }
}

#[cold]
fn no_receive_room(qp: &QueuePair) -> Error {
    match qp.srq_slots {
        Some(_) => Error::takes_no_receives(RECEIVE, true),
        None => Error::queue_full(RECEIVE, "receive_depth", qp.receives.slots.writer.depth()),
    }
}
