//! The sender's half: buffer credit, and the queue of deferred messages.

use super::{
    BUFFER_CREDIT, BY_CREDIT, BY_MATCH, ListedEnvelope, MAX_LISTED, QUEUE_ENDS, QUEUE_GOES_ON,
    QUEUE_IS_EMPTY, charge,
};
use crate::engine::message::MESSAGE_CREDITS;
use crate::engine::{ConnectionId, Context, Engine, Header, Kind, OpId};
use smallvec::SmallVec;
use std::collections::{BTreeMap, VecDeque};
use zerocopy::IntoBytes;

/// Deferred messages use only this many message credits, which leaves some for other operations.
const MAX_DEFERRED_IN_FLIGHT: usize = MESSAGE_CREDITS * 2 / 3;

/// What a deferred message will carry.
pub(crate) enum Unsent {
    Eager(SmallVec<[u8; 32]>),
    /// An RTS for the operation's local side, with the number of lanes.
    Rts(usize),
}

struct Deferred {
    op: OpId,
    key: u32,
    tag: u64,
    bytes: usize,
    unsent: Unsent,
}

struct Query {
    /// The number of the first message to consider.
    start: u64,
    limit: usize,
    /// The wanted tags, sorted. An empty list stands for every tag.
    tags: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Outbound {
    /// The credit that the receiver has not returned.
    charged: usize,
    /// The deferred messages, by number.
    deferred: BTreeMap<u64, Deferred>,
    next_number: u64,
    /// The messages that the receiver has matched, in the order in which it expects them.
    matched: VecDeque<Deferred>,
    /// For each deferred message in flight: the connection's count of sent requests just after the
    /// message. The message has arrived once that many requests are acknowledged.
    in_flight: VecDeque<u64>,
    /// Whether messages have been deferred since a scan last reached the end of the queue.
    has_unseen: bool,
    /// Whether a `Deferred` has told the receiver of those messages.
    is_announced: bool,
    query: Option<Query>,
    /// Whether an `Envelopes` waits for its `Matched`.
    is_listed: bool,
}

impl Outbound {
    #[inline(always)]
    fn has_credit_for(&self, bytes: usize) -> bool {
        self.charged + charge(bytes) <= BUFFER_CREDIT
    }

    fn has_credit_for_oldest(&self) -> bool {
        self.deferred.first_key_value().is_some_and(|(_, oldest)| self.has_credit_for(oldest.bytes))
    }

    /// Whether a deferred message waits only for a message credit.
    pub(super) fn can_send(&self) -> bool {
        !self.matched.is_empty() || (!self.is_listed && self.has_credit_for_oldest())
    }

    /// The next message to send, with its header's code. [`Self::can_send`] must hold.
    fn pop(&mut self) -> (Deferred, u8) {
        if let Some(message) = self.matched.pop_front() {
            return (message, BY_MATCH);
        }
        let (_, oldest) = self.deferred.pop_first().expect("the oldest message has credit");
        self.charged += charge(oldest.bytes);
        (oldest, BY_CREDIT)
    }

    pub(super) fn on_credit(&mut self, bytes: usize) -> Option<()> {
        self.charged = self.charged.checked_sub(bytes)?;
        Some(())
    }

    pub(super) fn on_query(&mut self, start: u64, words: &[u64]) -> Option<()> {
        let (&limit, tags) = words.split_first()?;
        let limit = (limit as usize).clamp(1, MAX_LISTED);
        self.query = Some(Query { start, limit, tags: tags.to_vec() });
        Some(())
    }

    pub(super) fn on_matched(&mut self, numbers: &[u64]) -> Option<()> {
        self.is_listed = false;
        for number in numbers {
            self.matched.push_back(self.deferred.remove(number)?);
        }
        Some(())
    }

    /// The header and the payload of the `Envelopes` that answers `query`.
    fn list(&mut self, context: Context, query: Query) -> (Header, Vec<ListedEnvelope>) {
        let is_wanted = |tag| query.tags.is_empty() || query.tags.binary_search(tag).is_ok();
        let listed: Vec<_> = (self.deferred.range(query.start..))
            .filter(|(_, message)| is_wanted(&message.tag))
            .map(|(&number, &Deferred { tag, bytes, .. })| ListedEnvelope {
                number,
                tag,
                bytes: bytes as u64,
            })
            .take(query.limit)
            .collect();
        let (code, next) = match listed.get(query.limit - 1) {
            Some(last) => (QUEUE_GOES_ON, last.number + 1),
            None if self.deferred.is_empty() => (QUEUE_IS_EMPTY, self.next_number),
            None => (QUEUE_ENDS, self.next_number),
        };
        if code != QUEUE_GOES_ON {
            (self.has_unseen, self.is_announced) = (false, false);
        }
        self.is_listed = !listed.is_empty();
        (Header::new(Kind::Envelopes, context as u32, next).code(code), listed)
    }
}

impl Engine {
    /// Takes the buffer credit for a new message. Returns false if the message must be deferred.
    #[inline(always)]
    pub(crate) fn take_buffer_credit(
        &mut self,
        conn: ConnectionId,
        context: Context,
        bytes: usize,
    ) -> bool {
        let outbound = &mut self.connections[conn].flow.outbound[context as usize];
        let is_granted = outbound.deferred.is_empty() && outbound.has_credit_for(bytes);
        if is_granted {
            outbound.charged += charge(bytes);
        }
        is_granted
    }

    /// Whether deferred messages have buffer credit, and will leave whatever the peer's program does.
    pub(crate) fn is_draining(&self, conn: ConnectionId, context: Context) -> bool {
        self.connections[conn].flow.outbound[context as usize].has_credit_for_oldest()
    }

    /// Queues a deferred message. `op` must have one outstanding event.
    pub(crate) fn defer(&mut self, conn: ConnectionId, header: Header, op: OpId, unsent: Unsent) {
        let (context, Header { key, word: tag, .. }) = (Context::of(header), header);
        let bytes = match &unsent {
            Unsent::Eager(payload) => payload.len(),
            Unsent::Rts(_) => self.operations[op].local.len(),
        };
        let outbound = &mut self.connections[conn].flow.outbound[context as usize];
        outbound.deferred.insert(outbound.next_number, Deferred { op, key, tag, bytes, unsent });
        (outbound.next_number, outbound.has_unseen) = (outbound.next_number + 1, true);
        self.schedule_flow(conn);
        self.run_scheduled();
    }

    /// Sends one of the sender's messages if any is due, and returns whether one was sent. The
    /// connection must have a message credit.
    pub(super) fn send_as_sender(&mut self, conn: ConnectionId, context: Context) -> bool {
        let outbound = &mut self.connections[conn].flow.outbound[context as usize];
        if outbound.can_send() {
            // A query is answered later, because these may be the messages that the receiver is
            // looking for.
            return self.send_deferred(conn, context);
        }
        if let Some(query) = outbound.query.take() {
            let (header, listed) = outbound.list(context, query);
            self.send_one_way(conn, header, listed.as_bytes());
        } else if outbound.has_unseen && !outbound.is_announced {
            outbound.is_announced = true;
            self.send_one_way(conn, Header::new(Kind::Deferred, context as u32, 0), &[]);
        } else {
            return false;
        }
        true
    }

    fn send_deferred(&mut self, conn: ConnectionId, context: Context) -> bool {
        let (acknowledged, sent) = self.request_counts(conn);
        let outbound = &mut self.connections[conn].flow.outbound[context as usize];
        outbound.in_flight.retain(|count| *count > acknowledged);
        if outbound.in_flight.len() == MAX_DEFERRED_IN_FLIGHT {
            return false;
        }
        outbound.in_flight.push_back(sent + 1);
        let (Deferred { op, key, tag, bytes, unsent }, code) = outbound.pop();
        let header = |kind| Header::new(kind, key, tag).code(code);
        match unsent {
            Unsent::Eager(payload) => {
                let fill = |into: &mut [u8]| into.copy_from_slice(&payload);
                self.send_request(conn, header(Kind::Eager), (op, 0), bytes, fill);
                self.operations.complete_one(op);
            }
            Unsent::Rts(lanes) => self.send_rts(conn, header(Kind::Rts), op, lanes),
        }
        true
    }
}
