//! Copies of the requests that could not finish while they were being posted.

use super::datagrams::Route;
use ferroce_driver::{Capacity, LocalKey, Reserve, SendFlags, SendRequest, Sge};
use std::sync::Arc;
use std::{ptr, slice};

/// All room is set aside at the start, and costs no memory until it is used.
pub(super) struct Backlog {
    /// A ring of `send_depth` places, of which `length` from `first` on are filled.
    requests: Reserve<(SendRequest, Option<Arc<Route>>)>,
    first: usize,
    length: usize,
    /// A fixed share for each place.
    sges: Reserve<Sge>,
    inline: Reserve<u8>,
    capacity: Capacity,
}

impl Drop for Backlog {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

impl Backlog {
    pub(super) fn new(capacity: &Capacity) -> ferroce_driver::Result<Self> {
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

    /// A request whose list and inline data stay in place until it is popped.
    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<&SendRequest> {
        // SAFETY: that place is filled.
        (index < self.length).then(|| unsafe { &(*self.requests.start().add(self.place(index))).0 })
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<SendRequest> {
        self.length = self.length.checked_sub(1)?;
        // SAFETY: the place is filled, and no longer counts as such.
        let (request, _) = unsafe { self.requests.start().add(self.first).read() };
        // It starts again at the front, where the cache is warm.
        self.first = if self.length == 0 { 0 } else { self.place(1) };
        Some(request)
    }

    /// `route` keeps a datagram's address handle alive.
    ///
    /// # Safety
    /// The backlog must hold fewer requests than the queue's depth. The request's list and inline
    /// data must be in place, and within the queue's capacity.
    pub(super) unsafe fn push(&mut self, request: &SendRequest, route: Option<Arc<Route>>) {
        let (place, mut copy) = (self.place(self.length), *request);
        // SAFETY: places are taken and freed in order, so this one is free; and the caller keeps
        // the request within a place's share.
        unsafe {
            let sges = request.sges();
            let list = self.sges.start().add(place * self.capacity.send_sges as usize);
            if request.flags.contains(SendFlags::INLINE) {
                let data = self.inline.start().add(place * self.capacity.inline_bytes as usize);
                let mut length = 0;
                for sge in sges.iter().filter(|sge| sge.length != 0) {
                    let to = data.add(length as usize);
                    ptr::copy_nonoverlapping(sge.addr as *const u8, to, sge.length as usize);
                    length += sge.length;
                }
                list.write(Sge { addr: data as u64, length, lkey: LocalKey(0) });
                copy.set_sges(slice::from_raw_parts(list, 1));
            } else {
                ptr::copy_nonoverlapping(sges.as_ptr(), list, sges.len());
                copy.set_sges(slice::from_raw_parts(list, sges.len()));
            }
            self.requests.start().add(place).write((copy, route));
        }
        self.length += 1;
    }
}
