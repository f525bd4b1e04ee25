//! Whether a process serves the streams of requests that come to one of its CQs.
//!
//! A requester publishes a message, fences, and reads the flag. The server declines, fences, and serves
//! once more. So the server finds the message, or the requester finds that the server has left.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

const DECLINED: u32 = 0;
const INVITED: u32 = 1;
const SERVED: u32 = 2;

#[repr(C)]
pub(crate) struct StreamFlag(AtomicU32);

impl StreamFlag {
    /// The server's progress thread must be woken next, unless the CQ is served already.
    pub(crate) fn invite(&self) {
        _ = self.0.compare_exchange(DECLINED, INVITED, Relaxed, Relaxed);
        // Pairs with the fence by which the progress thread takes its requests.
        fence(SeqCst);
    }

    pub(crate) fn accept(&self) {
        self.0.store(SERVED, Relaxed);
    }

    pub(crate) fn decline(&self) {
        self.0.store(DECLINED, Relaxed);
        fence(SeqCst);
    }

    pub(crate) fn is_invited(&self) -> bool {
        self.0.load(Relaxed) == INVITED
    }

    #[inline(always)]
    pub(crate) fn is_served(&self) -> bool {
        self.0.load(Relaxed) == SERVED
    }

    pub(crate) fn is_declined(&self) -> bool {
        self.0.load(Relaxed) == DECLINED
    }
}
