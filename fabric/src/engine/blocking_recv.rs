//! Shortcut `FABRIC_BLOCKING_RECV`: a receive into a slice that needs no operation record.
//!
//! Such a call blocks until its message arrives. While the match queues are empty, the first
//! message that passes the call's [`Filter`] must be the match, so an eager message that fits is
//! copied straight into the slice. In every other case the call stops waiting here and posts an
//! ordinary receive. The receives of collectives take the same way.
//!
//! The shortcut saves about 35 ns a message. Without it, an 8-byte ping-pong takes 8 to 12% longer
//! where the latency is 350 ns, and a third longer where the latency is 110 ns.

use super::{ConnectionId, Context, Engine, Filter, Header};
use crate::Envelope;
use crate::memory::StoredSide;

pub(super) struct BlockingRecv {
    state: State,
    sink: StoredSide,
}

enum State {
    Idle,
    /// For a message that passes the filter, and has this `key` in its header.
    Waiting(Filter, u32),
    Matched(Envelope),
}

impl BlockingRecv {
    pub(super) const IDLE: Self = Self { state: State::Idle, sink: StoredSide::EMPTY };
}

impl Engine {
    /// Starts waiting for a message. [`Self::end_blocking_recv`] must follow within the same call.
    #[inline(always)]
    pub(crate) fn start_blocking_recv(&mut self, filter: Filter, key: u32) {
        self.blocking_recv.state = State::Waiting(filter, key);
    }

    /// Where the waiting call stores its slice.
    #[inline(always)]
    pub(crate) fn blocking_recv_sink(&mut self) -> &mut StoredSide {
        &mut self.blocking_recv.sink
    }

    /// Whether the blocking receive has no message yet, and may still take the next to arrive.
    #[inline(always)]
    pub(crate) fn is_blocking_recv_waiting(&self) -> bool {
        let State::Waiting(_, key) = self.blocking_recv.state else { return false };
        self.tagged.is_empty(Context::of_key(key)) && self.failed.is_empty()
    }

    /// The envelope of the message that was received. With `None`, the caller must post a receive.
    #[inline(always)]
    pub(crate) fn end_blocking_recv(&mut self) -> Option<Envelope> {
        match std::mem::replace(&mut self.blocking_recv.state, State::Idle) {
            State::Matched(envelope) => Some(envelope),
            _ => None,
        }
    }

    /// Completes the blocking receive with an eager message if possible, and returns whether it did.
    #[inline(always)]
    pub(super) fn match_blocking_recv(
        &mut self,
        conn: ConnectionId,
        header: Header,
        envelope: Envelope,
        payload: &[u8],
    ) -> bool {
        if self.is_blocking_recv_waiting()
            && let BlockingRecv { state: State::Waiting(filter, key), sink } = &mut self.blocking_recv
            && header.key == *key
            && header.code == 0
            && filter.matches(&envelope)
            // A collective's message must fill its sink.
            && (payload.len() == sink.len() || (payload.len() < sink.len() && *key == 0))
        {
            sink.write(0, payload);
            self.blocking_recv.state = State::Matched(envelope);
            self.free_buffer_credit(conn, Context::of(header), payload.len());
            return true;
        }
        false
    }
}
