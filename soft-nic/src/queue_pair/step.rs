//! What a data path tells the send queue about a request.

use crate::fault::{Cause, Fault};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// It has succeeded, and moved so many bytes.
    Done(u32),
    /// It is on its way, and a reply will end it.
    InFlight,
    /// Try again later. No request behind it may start.
    Wait(Wait),
    Fail(Fault),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// For the peer to answer what is in flight, or to make room. It is alive, so there is no
    /// deadline: a real adapter would answer for a process that is stopped.
    Replies,
    /// For something that ends by itself, and wakes nobody.
    Busy,
    /// For a receive. The peer's `min_rnr_timer` says how long.
    Receive(u8),
    /// For the peer to appear, within the retry budget.
    Peer(Cause),
}
