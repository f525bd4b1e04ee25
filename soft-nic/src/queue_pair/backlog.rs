//! Copies of the requests that could not finish while they were being posted.

use super::datagrams::Route;
use ferroce_driver::{Capacity, LocalKey, SendFlags, SendRequest, Sge};
use std::collections::VecDeque;
use std::sync::Arc;
use std::{ptr, slice};

/// All room is set aside at the start, and costs no memory until it is used.
pub(super) struct Backlog {
    requests: VecDeque<(SendRequest, Option<Arc<Route>>)>,
    /// Only the spare capacity of these two is used: a fixed share for each place.
    sges: Vec<Sge>,
    inline: Vec<u8>,
    capacity: Capacity,
    next_place: usize,
}

impl Backlog {
    pub(super) fn new(capacity: &Capacity) -> Self {
        let mut capacity = *capacity;
        capacity.send_sges = capacity.send_sges.max(1);
        let depth = capacity.send_depth as usize;
        Self {
            requests: VecDeque::with_capacity(depth),
            sges: Vec::with_capacity(depth * capacity.send_sges as usize),
            inline: Vec::with_capacity(depth * capacity.inline_bytes as usize),
            capacity,
            next_place: 0,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.requests.len()
    }

    /// A request whose list and inline data stay in place until it is popped.
    pub(super) fn get(&self, index: usize) -> Option<&SendRequest> {
        self.requests.get(index).map(|(request, _)| request)
    }

    pub(super) fn pop(&mut self) -> Option<SendRequest> {
        self.requests.pop_front().map(|(request, _)| request)
    }

    /// `route` keeps a datagram's address handle alive.
    ///
    /// # Safety
    /// The backlog must hold fewer requests than the queue's depth. The request's list and inline
    /// data must be in place, and within the queue's capacity.
    pub(super) unsafe fn push(&mut self, request: &SendRequest, route: Option<Arc<Route>>) {
        if self.requests.is_empty() || self.next_place == self.capacity.send_depth as usize {
            self.next_place = 0;
        }
        let (place, mut copy) = (self.next_place, *request);
        self.next_place += 1;
        // SAFETY: places are taken and freed in order, so this one is free; and the caller keeps
        // the request within a place's share.
        unsafe {
            let sges = request.sges();
            let list = self.sges.as_mut_ptr().add(place * self.capacity.send_sges as usize);
            if request.flags.contains(SendFlags::INLINE) {
                let data =
                    self.inline.as_mut_ptr().add(place * self.capacity.inline_bytes as usize);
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
        }
        self.requests.push_back((copy, route));
    }
}
