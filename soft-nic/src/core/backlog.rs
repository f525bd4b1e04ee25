//! Copies of the send requests that did not complete during their post.

#![allow(unsafe_code)]

use super::wr::SendWr;
use crate::sys::copy::copy as copy_bytes;
use ferroce_driver::{Capacity, LocalKey, Opcode, Reserve, SendFlags, SendRequest, Sge, Transport};
use std::sync::Arc;
use std::{ptr, slice};

/// All room is reserved at the start, and costs no memory until it is used. `A` is the type behind
/// an address handle.
pub(super) struct Backlog<A> {
    /// A ring of `send_depth` places, of which `length` from `first` on are filled.
    requests: Reserve<(SendRequest, Option<Arc<A>>)>,
    first: usize,
    length: usize,
    /// A fixed share for each place.
    sges: Reserve<Sge>,
    inline: Reserve<u8>,
    capacity: Capacity,
    transport: Transport,
}

impl<A> Drop for Backlog<A> {
    fn drop(&mut self) {
        self.clear();
    }
}

impl<A> Backlog<A> {
    pub(super) fn new(transport: Transport, capacity: &Capacity) -> ferroce_driver::Result<Self> {
        let mut capacity = *capacity;
        capacity.send_sges = capacity.send_sges.max(1);
        let depth = capacity.send_depth as usize;
        Ok(Self {
            requests: Reserve::new(depth)?,
            first: 0,
            length: 0,
            sges: Reserve::new(depth * capacity.send_sges as usize)?,
            inline: Reserve::new(depth * capacity.inline_bytes as usize)?,
            capacity,
            transport,
        })
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.length
    }

    #[inline]
    fn place(&self, index: usize) -> usize {
        let place = self.first + index;
        place.checked_sub(self.capacity.send_depth as usize).unwrap_or(place)
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<SendWr<'_, A>> {
        // SAFETY: the place is filled, and keeps what its request points to until `pop`.
        (index < self.length).then(|| unsafe {
            SendWr::new(&(*self.requests.start().add(self.place(index))).0, self.transport)
        })
    }

    /// Takes the oldest request out, and gives its `wr_id`, opcode and flags.
    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<(u64, Opcode, SendFlags)> {
        self.length = self.length.checked_sub(1)?;
        // SAFETY: the place was filled, and no longer counts as filled.
        let (request, address) = unsafe { &mut *self.requests.start().add(self.first) };
        *address = None;
        // An empty ring starts again at the front, where the cache is warm.
        self.first = if self.length == 0 { 0 } else { self.place(1) };
        Some((request.wr_id, request.opcode, request.flags))
    }

    pub(super) fn clear(&mut self) {
        while self.pop().is_some() {}
    }

    /// The request must have been admitted: there is room for it, and it is within the capacity.
    #[inline(always)]
    pub(super) fn push(&mut self, wr: SendWr<'_, A>) {
        let (place, sges) = (self.place(self.length), wr.sges());
        let Capacity { send_depth, send_sges, inline_bytes, .. } = self.capacity;
        let is_inline = wr.flags.contains(SendFlags::INLINE);
        let bytes = || sges.iter().map(|sge| u64::from(sge.length)).sum::<u64>();
        assert!(self.length < send_depth as usize && sges.len() <= send_sges as usize);
        assert!(!is_inline || bytes() <= inline_bytes.into());
        // SAFETY: places are taken and freed in order, so this place is free. The assertions keep
        // the request within the place's share.
        unsafe {
            let filled = self.requests.start().add(place);
            filled.write((*wr, wr.share_address()));
            let copy = &mut (*filled).0;
            copy.next = ptr::null_mut();
            let list = self.sges.start().add(place * send_sges as usize);
            if is_inline {
                let data = self.inline.start().add(place * inline_bytes as usize);
                let mut length = 0;
                for sge in sges.iter().filter(|sge| sge.length != 0) {
                    let to = data.add(length as usize);
                    copy_bytes(sge.addr as *const u8, to, sge.length as usize);
                    length += sge.length;
                }
                list.write(Sge { addr: data as u64, length, lkey: LocalKey(0) });
                copy.set_sges(slice::from_raw_parts(list, 1));
            } else {
                match sges {
                    [sge] => list.write(*sge),
                    _ => ptr::copy_nonoverlapping(sges.as_ptr(), list, sges.len()),
                }
                copy.set_sges(slice::from_raw_parts(list, sges.len()));
            }
        }
        self.length += 1;
    }
}
