//! Posting many requests with one call to the device.

use super::QueuePair;
use crate::ledger::{Facts, SPECIAL, Slot};
use crate::memory::{Parcel, SgeList};
use crate::request::Details;
use crate::{Destination, Memory, ProtectionDomain, Refused, Request, Sink, Source};
use ferroce_driver::{
    Error, ErrorKind, Opcode, ReceiveRequest, RemoteKey, Result, SendFlags, SendRequest,
    check_limit,
};
use std::marker::PhantomData;

pub(super) const POST: &str = "post the request";
const RECEIVE: &str = "post a receive";

#[cold]
fn refuse(error: Error, tag: u64, memory: Memory) -> Refused {
    Refused::new(error, vec![(tag, memory)])
}

/// Requests that go to the device together, which is several times faster than one by one.
///
/// They are posted by [`post`](Self::post), on drop, and whenever 32 have gathered. Inline data
/// stays borrowed until then.
#[derive(Debug)]
#[must_use = "call `post`, so as not to miss an error"]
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

    /// How many more requests it takes.
    #[inline]
    pub fn room(&self) -> u32 {
        self.qp.send_room() - self.staged
    }

    /// Adds a request. If that is refused, those before it stand.
    #[inline(always)]
    pub fn push<M: Source + 'data>(&mut self, request: Request<M>) -> Result<(), Refused> {
        let Request { memory, destination, details } = request;
        let tag = details.tag;
        if self.qp.sends.is_due(self.staged)
            && let Err(refused) = self.flush_due()
        {
            return Err(refused.and(tag, memory.into_memory()));
        }
        let qp = &mut *self.qp;
        let Some((request, sges, slots)) = qp.sends.place(self.staged) else {
            let error = Error::queue_full(POST, "send_depth", qp.sends.slots.writer.depth());
            return Err(refuse(error, tag, memory.into_memory()));
        };
        let mut list = SgeList::new(sges, &qp.pd);
        memory.list(&mut list);
        let checked = fill::<M>(
            request,
            list,
            &details,
            destination.as_ref(),
            (qp.datagrams, qp.inline_bytes),
        );
        let length = match checked {
            Ok(length) => length,
            Err(error) => return Err(refuse(error, tag, memory.into_memory())),
        };

        let (mut flags, memory) = (details.flags, Parcel::new(memory.into_memory()));
        let signaled = flags.contains(SendFlags::SIGNALED);
        flags.set(SendFlags::INLINE, M::INLINE);
        if signaled || qp.unsignaled + 1 >= slots.writer.depth() / 2 {
            flags.insert(SendFlags::SIGNALED);
            qp.unsignaled = 0;
        } else {
            qp.unsignaled += 1;
        }
        request.flags = flags;
        let operation = details.opcode.operation().0 as u8;
        let silent = !signaled && memory.is_empty();
        let special = if silent || destination.is_some() { SPECIAL } else { 0 };
        let facts = Facts { length, operation, datagram: false, silent, unused: 0 };
        let slot = Slot { memory, destination, tag, facts };
        // SAFETY: `place` found the slot free.
        request.wr_id = unsafe { slots.writer.stage(self.staged, slot) } | special;
        self.staged += 1;
        Ok(())
    }

    /// Posts what was added.
    #[inline(always)]
    pub fn post(self) -> Result<(), Refused> {
        std::mem::ManuallyDrop::new(self).flush()
    }

    #[inline(always)]
    fn flush_due(&mut self) -> Result<(), Refused> {
        // Not a method, so that the batch needs no address.
        #[inline(never)]
        fn call(qp: &mut QueuePair, staged: u32) -> Result<(), Refused> {
            SendBatch { qp, staged, inline: PhantomData }.post()
        }
        call(self.qp, std::mem::take(&mut self.staged))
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
            qp.signal_next();
        }
        posted
    }

    /// The staged request, for a caller that posts it in another way.
    ///
    /// # Safety
    /// `post` must tell truly whether it posted it.
    pub(super) unsafe fn post_by(
        mut self,
        post: impl FnOnce(&mut crate::raw::QueuePair, &SendRequest) -> Result<()>,
    ) -> Result<(), Refused> {
        let (qp, staged) = (&mut *self.qp, std::mem::take(&mut self.staged));
        let refusal = |error| ferroce_driver::contract::PostError { posted: 0, error };
        // SAFETY: as in `flush`.
        unsafe { qp.sends.post(staged, |one| post(&mut qp.raw, &one[0]).map_err(refusal)) }
            .inspect_err(|_| qp.signal_next())
    }
}

impl Drop for SendBatch<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.staged > 0 {
            _ = self.flush_due();
        }
    }
}

/// Fills in all but the flags and the `wr_id`, and returns the request's length.
#[inline(always)]
fn fill<M: Source>(
    request: &mut SendRequest,
    list: SgeList<'_>,
    details: &Details,
    destination: Option<&Destination>,
    (datagrams, inline_bytes): (bool, u32),
) -> Result<u32> {
    address(request, details, destination, datagrams, list.pd)?;
    let (sges, length) = list.finish(POST, details.opcode.fetches())?;
    request.set_sges(sges);
    if M::INLINE {
        check_limit(POST, "the inline data (inline_bytes)", length, inline_bytes)?;
    }
    describe(request, details, length)
}

/// Fills in the operation, and returns `length` if the remote side has room for it.
#[inline(always)]
fn describe(request: &mut SendRequest, details: &Details, length: u32) -> Result<u32> {
    let Details { opcode, remote, operands: [operand, swap], extra, .. } = *details;
    request.opcode = opcode;
    match opcode {
        Opcode::SEND_WITH_IMMEDIATE | Opcode::WRITE_WITH_IMMEDIATE => {
            _ = request.set_immediate(extra)
        }
        Opcode::SEND_WITH_INVALIDATE | Opcode::LOCAL_INVALIDATE => {
            request.set_invalidate(RemoteKey(extra));
        }
        _ => {}
    }
    if opcode.is_atomic() {
        request.set_atomic(remote.addr(), remote.rkey(), operand, swap);
        if length != 8 {
            return Err(not_a_word(length));
        }
    } else if opcode.is_write() || opcode == Opcode::READ {
        request.set_remote(remote.addr(), remote.rkey());
    } else {
        return Ok(length);
    }
    if length as usize > remote.len() {
        return Err(too_long(length, remote.len()));
    }
    Ok(length)
}

#[inline(always)]
fn address(
    request: &mut SendRequest,
    details: &Details,
    destination: Option<&Destination>,
    datagrams: bool,
    pd: &ProtectionDomain,
) -> Result<()> {
    let is_datagram = matches!(details.opcode, Opcode::SEND | Opcode::SEND_WITH_IMMEDIATE);
    let mistake = match (details.mistake, destination, datagrams) {
        (Some(mistake), ..) => mistake,
        (_, None, false) => return Ok(()),
        (_, Some(_), false) => "it has a destination, which only a UD queue pair takes",
        _ if !is_datagram => "a UD queue pair can only send",
        (_, None, _) => "a datagram needs a destination, set with `to`",
        (_, Some(destination), _) if destination.address(request, pd) => return Ok(()),
        _ => "the destination belongs to another protection domain",
    };
    Err(invalid(mistake))
}

#[cold]
#[inline(never)]
fn not_a_word(length: u32) -> Error {
    invalid(format_args!("an atomic's result is 8 bytes, and its buffer {length}"))
}

#[cold]
#[inline(never)]
fn too_long(length: u32, remote: usize) -> Error {
    invalid(format_args!("it moves {length} bytes, and the remote slice has {remote}"))
}

#[cold]
pub(super) fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, POST, cause)
}

/// Receives that go to the device together: by [`post`](Self::post), on drop, and whenever 32
/// have gathered.
#[derive(Debug)]
#[must_use = "call `post`, so as not to miss an error"]
pub struct ReceiveBatch<'a> {
    qp: &'a mut QueuePair,
    staged: u32,
}

impl<'a> ReceiveBatch<'a> {
    #[inline(always)]
    pub(super) fn new(qp: &'a mut QueuePair) -> Self {
        Self { qp, staged: 0 }
    }

    /// How many more receives it takes.
    #[inline]
    pub fn room(&self) -> u32 {
        self.qp.receive_room() - self.staged
    }

    /// Adds a receive. If that is refused, those before it stand.
    #[inline(always)]
    pub fn push(&mut self, tag: u64, into: impl Sink) -> Result<(), Refused> {
        if self.qp.receives.is_due(self.staged)
            && let Err(refused) = self.flush_due()
        {
            return Err(refused.and(tag, into.into_memory()));
        }
        let qp = &mut *self.qp;
        let Some((request, sges, slots)) = qp.receives.place(self.staged) else {
            return Err(refuse(no_receive_room(qp), tag, into.into_memory()));
        };
        let mut list = SgeList::new(sges, &qp.pd);
        into.list(&mut list);
        let sges = match list.finish(RECEIVE, true) {
            Ok((sges, _)) => sges,
            Err(error) => return Err(refuse(error, tag, into.into_memory())),
        };
        let slot = Slot::receive(tag, Parcel::new(into.into_memory()), qp.datagrams);
        // SAFETY: `place` found the slot free.
        let wr_id = unsafe { slots.writer.stage(self.staged, slot) };
        *request = ReceiveRequest::new(wr_id, sges);
        self.staged += 1;
        Ok(())
    }

    /// Posts what was added.
    #[inline(always)]
    pub fn post(self) -> Result<(), Refused> {
        std::mem::ManuallyDrop::new(self).flush()
    }

    #[inline(always)]
    fn flush_due(&mut self) -> Result<(), Refused> {
        #[inline(never)]
        fn call(qp: &mut QueuePair, staged: u32) -> Result<(), Refused> {
            ReceiveBatch { qp, staged }.post()
        }
        call(self.qp, std::mem::take(&mut self.staged))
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
            _ = self.flush_due();
        }
    }
}

#[cold]
fn no_receive_room(qp: &QueuePair) -> Error {
    match qp.pool {
        Some(_) => Error::takes_no_receives(RECEIVE, true),
        None => Error::queue_full(RECEIVE, "receive_depth", qp.receives.slots.writer.depth()),
    }
}
