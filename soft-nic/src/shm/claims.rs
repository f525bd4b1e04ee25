//! Decides for each bounced message whether the responder carries it out, or the requester withdraws it.
//!
//! Both sides count the bounced messages of a ring. One word says how many of those messages are
//! settled, and the side that raises the word gets the messages that the word passes. The word guards
//! no other memory, so its accesses are relaxed.

use super::atomic::AtomicU32;
use super::atomic::Ordering::Relaxed;

#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Claims(AtomicU32);

impl Claims {
    /// For a new requester, while the ring is empty: how many messages the ring has had.
    pub(crate) fn settled(&self) -> u32 {
        self.0.load(Relaxed)
    }

    /// Claims the `count` messages after the `taken` ones. Fails with the number of messages there
    /// that the requester has withdrawn.
    #[inline]
    pub(crate) fn claim(&self, taken: u32, count: u32) -> Result<(), u32> {
        let claimed = self.0.compare_exchange(taken, taken.wrapping_add(count), Relaxed, Relaxed);
        claimed.map(drop).map_err(|settled| settled.wrapping_sub(taken))
    }

    /// Withdraws the last of the `sent` messages, as far as they are not claimed. Returns their number.
    pub(crate) fn withdraw(&self, sent: u32) -> u32 {
        sent.wrapping_sub(self.0.swap(sent, Relaxed))
    }
}
