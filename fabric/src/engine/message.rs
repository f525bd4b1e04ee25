//! The messages on a primary connection, and the credits that guarantee each message a receive.
//!
//! A message is a request or an answer. Each end may have [`MESSAGE_CREDITS`] unacknowledged
//! requests, and each answer acknowledges at least one request. Twice that many posted receives are
//! therefore always enough, and an answer never waits for a credit.

use super::connection::{Connection, INLINE_BYTES, InFlight, RECEIVE_DEPTH, SEND_DEPTH};
use super::staging::Slot;
use super::{ConnectionId, Engine, OpId};
use crate::{Error, ErrorKind};
use ferroce::raw::{Opcode, ReceiveRequest, Region, SendFlags, SendRequest};
use ferroce::{ProtectionDomain, Result};
use std::collections::VecDeque;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

/// The largest payload of a message.
pub(crate) const PAYLOAD_BYTES: usize = 8192;
const HEADER_BYTES: usize = size_of::<Header>();
pub(super) const MESSAGE_BYTES: usize = HEADER_BYTES + PAYLOAD_BYTES;

pub(super) const MESSAGE_CREDITS: usize = 12;
/// The most payload that can be sent before the peer has to answer.
pub(crate) const CREDIT_WINDOW_BYTES: usize = MESSAGE_CREDITS * PAYLOAD_BYTES;
/// Receives are reposted in batches of this size: the receive queue's depth beyond what the credits
/// need.
const REPOST_BATCH: usize = RECEIVE_DEPTH - 2 * MESSAGE_CREDITS;

/// The type of a message. Each variant says what the header's `key` and `word` hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub(crate) enum Kind {
    /// An answer that only acknowledges.
    Ack,
    /// An answer whose payload is the result of the last request that the answer acknowledges.
    Reply,
    /// As `Reply`, but the payload is the text of an error.
    ErrorReply,
    /// A tagged message with its data. `word` is the tag. `key` is 0 for the program's message,
    /// and the call's signature for a collective's.
    Eager,
    /// As `Eager`, but the payload is an RTS.
    Rts,
    /// Returns `word` bytes of buffer credit. In this kind and the next four, `key` is the context.
    /// [`flow`](super::flow) describes their protocol.
    Credit,
    /// The sender has deferred messages that no scan has seen.
    Deferred,
    /// Asks for the envelopes of deferred messages, from message number `word` on.
    Query,
    /// Lists deferred messages. The next `Query` continues at message number `word`.
    Envelopes,
    /// The payload has the numbers of the listed messages that receives have matched.
    Matched,
    /// The data of the newest RTS may be read up to the address `word`.
    FragmentReady,
    /// The data of the RTS of operation `key` has been read or, if `code` is 1, is discarded.
    Fin,
    /// Combines the payload with window `key`, at byte offset `word`.
    Accumulate,
    /// As `Accumulate`, and the reply has the old values.
    Fetch,
    /// As `Fetch`, but the payload is the expected value and then the new value.
    Swap,
    /// As `Accumulate`, but the payload is an RTS for the operands. The target answers with `Fin`.
    AccumulateRts,
    /// Runs handler `key` on the payload.
    Call,
    /// Asks for the lock of window `key`, for the operation `word`.
    Lock,
    /// Releases the lock of window `key`, or withdraws the request for that lock.
    Unlock,
    /// Grants the lock that operation `key` has asked for.
    Granted,
    /// Refuses the lock that operation `key` has asked for, because the holder, rank `word`, has
    /// failed.
    Denied,
    /// Offers a [mapped ring](super::mapped_ring), with the remote key `key` at the address `word`.
    Ring,
    /// Wakes a receiver that waits for its ring.
    Wake,
}

/// The start of every message. The fields are in host order, which is little-endian on both
/// supported architectures.
#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    /// Depending on the kind: an [`Op`](crate::Op), whether a lock is exclusive, whether a fragment
    /// is the last, or a code of [`flow`](super::flow).
    pub(crate) code: u8,
    /// How many further requests of the peer this message acknowledges.
    acknowledged: u16,
    pub(crate) key: u32,
    pub(crate) word: u64,
}

impl Header {
    #[inline]
    pub(crate) fn new(kind: Kind, key: u32, word: u64) -> Self {
        Self { kind, code: 0, acknowledged: 0, key, word }
    }

    #[inline]
    pub(crate) fn code(self, code: u8) -> Self {
        Self { code, ..self }
    }
}

/// The receives, credits and acknowledgements of a primary connection.
#[derive(Default)]
pub(super) struct MessageState {
    /// The receive slots, which are posted in ring order.
    slots: Vec<Slot>,
    _region: Option<Region>,
    /// The index of the slot in which the next message will arrive.
    next: usize,
    /// How many slots before `next` have been read and not yet reposted.
    consumed: usize,
    /// For each unacknowledged request: the operation that waits for the acknowledgement, if any,
    /// and the position in that operation's sink for the reply.
    unacknowledged: VecDeque<Option<(OpId, usize)>>,
    /// How many requests the peer has acknowledged in all.
    acknowledged: u64,
    /// How many of the peer's requests this end has yet to acknowledge.
    acks_owed: usize,
    /// Whether an operation of the peer waits for one of those acknowledgements.
    is_ack_urgent: bool,
    /// The engine's own requests that wait for a credit, such as `Fin` and `Granted`. There is at
    /// most one for each operation.
    waiting_for_credit: VecDeque<Header>,
    /// Messages for which the send queue had no room, with their lengths.
    backlog: VecDeque<(Slot, usize)>,
}

impl MessageState {
    pub(super) fn new(pd: &ProtectionDomain) -> Result<Self> {
        let (region, slots) = Slot::allocate(pd, RECEIVE_DEPTH)?;
        Ok(Self { slots, _region: Some(region), consumed: RECEIVE_DEPTH, ..Self::default() })
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// The staging slots of the backlog.
    pub(super) fn into_slots(self) -> impl Iterator<Item = Slot> {
        self.backlog.into_iter().map(|(slot, _)| slot)
    }
}

impl Engine {
    /// Whether a call of the program may send a request on the connection now.
    #[inline]
    pub(crate) fn has_credit(&self, conn: ConnectionId) -> bool {
        self.credits(conn) > 0
            && !self.connections[conn].messages.has_backlog()
            && self.has_room(conn)
    }

    /// The number of message credits that are free.
    #[inline]
    pub(super) fn credits(&self, conn: ConnectionId) -> usize {
        let messages = &self.connections[conn].messages;
        MESSAGE_CREDITS
            .saturating_sub(messages.unacknowledged.len() + messages.waiting_for_credit.len())
    }

    /// How many of the connection's requests have been acknowledged, and how many have been sent.
    pub(super) fn request_counts(&self, conn: ConnectionId) -> (u64, u64) {
        let messages = &self.connections[conn].messages;
        (messages.acknowledged, messages.acknowledged + messages.unacknowledged.len() as u64)
    }

    /// Sends a request, and makes `op` wait for the acknowledgement too. `fill` writes the payload.
    /// A reply is stored at `position` in the operation's sink.
    #[inline]
    pub(crate) fn send_request(
        &mut self,
        conn: ConnectionId,
        header: Header,
        (op, position): (OpId, usize),
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        self.operations.add_outstanding(op);
        self.connections[conn].messages.unacknowledged.push_back(Some((op, position)));
        self.send_message(conn, header, None, length, fill);
    }

    /// Sends a request for whose acknowledgement no operation waits.
    pub(crate) fn send_one_way(&mut self, conn: ConnectionId, header: Header, payload: &[u8]) {
        self.send_message(conn, header, None, payload.len(), |bytes| {
            bytes.copy_from_slice(payload)
        });
        self.connections[conn].messages.unacknowledged.push_back(None);
    }

    /// Sends a request whose CQE ends `op`, which must have one outstanding event.
    #[inline(always)]
    pub(crate) fn send_eager(
        &mut self,
        conn: ConnectionId,
        header: Header,
        op: OpId,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        self.send_message(conn, header, Some(op), length, fill);
        self.connections[conn].messages.unacknowledged.push_back(None);
    }

    /// Sends a request of the engine's own, as soon as there is a credit.
    pub(super) fn queue_one_way(&mut self, conn: ConnectionId, header: Header) {
        self.connections[conn].messages.waiting_for_credit.push_back(header);
        self.schedule(conn);
    }

    /// Sends the answer to the request that is being handled.
    #[inline]
    pub(super) fn reply(
        &mut self,
        conn: ConnectionId,
        kind: Kind,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        self.send_message(conn, Header::new(kind, 0, 0), None, length, fill);
    }

    #[cold]
    pub(super) fn reply_error(&mut self, conn: ConnectionId, cause: &str) {
        let cause = &cause[..cause.floor_char_boundary(PAYLOAD_BYTES)];
        self.reply(conn, Kind::ErrorReply, cause.len(), |bytes| {
            bytes.copy_from_slice(cause.as_bytes())
        });
    }

    /// Makes sure that the request being handled is acknowledged by the end of this step.
    #[inline]
    pub(super) fn acknowledge(&mut self, conn: ConnectionId) {
        self.connections[conn].messages.is_ack_urgent = true;
        self.schedule(conn);
    }

    /// Composes a message in a staging slot, with all the acknowledgements that are owed, and posts
    /// or queues the message. `op` waits for the CQE.
    #[inline(always)]
    fn send_message(
        &mut self,
        conn: ConnectionId,
        mut header: Header,
        op: Option<OpId>,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let Connection { messages, in_flight, .. } = &mut self.connections[conn];
        (header.acknowledged, messages.acks_owed, messages.is_ack_urgent) =
            (messages.acks_owed as u16, 0, false);
        let (length, has_room) =
            (HEADER_BYTES + length, in_flight.len() < SEND_DEPTH && !messages.has_backlog());
        let slot = match self.staging.take(&self.job.pd) {
            Ok(slot) => slot,
            Err(error) => return self.on_fatal_error(error.into()),
        };
        // SAFETY: the slot was free.
        let (front, payload) = unsafe { slot.bytes(length) }.split_at_mut(HEADER_BYTES);
        front.copy_from_slice(header.as_bytes());
        fill(payload);
        if has_room {
            self.send_slot(conn, slot, length, op);
        } else {
            debug_assert!(op.is_none(), "the program's calls wait for room in the send queue");
            self.connections[conn].messages.backlog.push_back((slot, length));
        }
    }

    #[inline]
    fn send_slot(&mut self, conn: ConnectionId, slot: Slot, length: usize, op: Option<OpId>) {
        let sges = [slot.sge(length)];
        let mut request = SendRequest::new(0, Opcode::SEND, &sges);
        request.flags.set(SendFlags::INLINE, length <= INLINE_BYTES);
        // SAFETY: the `InFlight` entry holds the slot.
        unsafe {
            self.post(conn, &mut request, InFlight { op, slot: Some(slot), ..InFlight::default() })
        };
    }

    /// Sends the messages that have waited for room or for a credit, and any acknowledgement that
    /// is due.
    pub(super) fn send_pending(&mut self, conn: ConnectionId) {
        if self.connections[conn].qp.is_none() {
            return;
        }
        while self.connections[conn].in_flight.len() < SEND_DEPTH
            && let Some((slot, length)) = self.connections[conn].messages.backlog.pop_front()
        {
            self.send_slot(conn, slot, length, None);
        }
        while self.connections[conn].messages.unacknowledged.len() < MESSAGE_CREDITS
            && let Some(header) = self.connections[conn].messages.waiting_for_credit.pop_front()
        {
            self.send_one_way(conn, header, &[]);
        }
        if self.connections[conn].flow.is_due {
            self.send_flow(conn);
        }
        let messages = &self.connections[conn].messages;
        if messages.is_ack_urgent || messages.acks_owed >= MESSAGE_CREDITS / 2 {
            self.reply(conn, Kind::Ack, 0, |_| {});
        }
    }

    /// Reposts the receive slots that have been read.
    #[inline(never)]
    pub(super) fn repost_receives(&mut self, conn: ConnectionId) {
        let Connection { qp: Some(qp), messages, .. } = &mut self.connections[conn] else { return };
        while messages.consumed > 0 {
            let (first, count) = (
                messages.next + RECEIVE_DEPTH - messages.consumed,
                messages.consumed.min(REPOST_BATCH),
            );
            let sges: [_; REPOST_BATCH] = std::array::from_fn(|index| {
                [messages.slots[(first + index) % RECEIVE_DEPTH].sge(MESSAGE_BYTES)]
            });
            let mut requests =
                sges.each_ref().map(|sge| ReceiveRequest::new(u64::from(conn.0) << 1 | 1, sge));
            // SAFETY: these slots have been read, and the connection drops its queue pair before
            // its slots.
            if let Err(refusal) = unsafe { qp.post_receive(&mut requests[..count]) } {
                return self.on_fatal_error(refusal.error.into());
            }
            messages.consumed -= count;
        }
    }

    /// Handles the message in the connection's oldest receive slot.
    #[inline(always)]
    pub(super) fn on_receive_completion(&mut self, id: ConnectionId, length: usize) {
        let Connection { messages, is_ready, .. } = &mut self.connections[id];
        let Some(&slot) = messages.slots.get(messages.next) else { return };
        // SAFETY: the receive has completed, and only a `consumed` slot is posted again.
        let bytes: &[u8] = unsafe { slot.bytes(length) };
        if !*is_ready {
            self.mark_ready(id);
        }
        match Header::try_read_from_prefix(bytes) {
            Ok((header, payload)) => self.on_message(id, header, payload),
            Err(_) => self.on_protocol_error(id),
        }
        let Connection { messages, flow, .. } = &mut self.connections[id];
        (messages.next, messages.consumed) =
            ((messages.next + 1) % RECEIVE_DEPTH, messages.consumed + 1);
        if messages.acks_owed >= MESSAGE_CREDITS / 2
            || !messages.waiting_for_credit.is_empty()
            || flow.is_due
        {
            self.schedule(id);
        }
        if self.connections[id].messages.consumed == REPOST_BATCH {
            self.repost_receives(id);
        }
    }

    #[inline(always)]
    fn on_message(&mut self, conn: ConnectionId, header: Header, payload: &[u8]) {
        self.connections[conn].messages.acknowledged += u64::from(header.acknowledged);
        for left in (0..header.acknowledged).rev() {
            if let Some(Some((op, position))) =
                self.connections[conn].messages.unacknowledged.pop_front()
            {
                if left == 0 && matches!(header.kind, Kind::Reply | Kind::ErrorReply) {
                    self.on_reply(op, position, header.kind, payload);
                }
                self.operations.complete_one(op);
            }
        }
        if matches!(header.kind, Kind::Ack | Kind::Reply | Kind::ErrorReply) {
            return;
        }
        self.read_ring_before_request(conn);
        self.connections[conn].messages.acks_owed += 1;
        match header.kind {
            Kind::Eager => self.on_eager(conn, header, payload),
            Kind::Rts | Kind::AccumulateRts => match FromBytes::read_from_bytes(payload) {
                Ok(rts) if header.kind == Kind::AccumulateRts => {
                    self.on_accumulate_rts(conn, header, rts)
                }
                Ok(rts) => self.on_rts(conn, header, rts),
                Err(_) => self.on_protocol_error(conn),
            },
            Kind::Credit | Kind::Deferred | Kind::Query | Kind::Envelopes | Kind::Matched => {
                self.on_flow_message(conn, header, payload)
            }
            Kind::FragmentReady => self.on_fragment_ready(conn, header),
            Kind::Accumulate | Kind::Fetch | Kind::Swap => self.on_atomic(conn, header, payload),
            Kind::Ring => self.on_ring(conn, header),
            Kind::Wake => {}
            Kind::Call => self.run_handler(conn, header.key, payload),
            Kind::Lock | Kind::Unlock => self.on_lock_request(conn, header),
            Kind::Denied => self.on_lock_denied(OpId(header.key), header.word as usize),
            Kind::Ack | Kind::Reply | Kind::ErrorReply => unreachable!("answers are handled above"),
            Kind::Fin | Kind::Granted => {
                self.connections[conn].rendezvous_accumulate.take_if(|op| op.0 == header.key);
                self.operations[OpId(header.key)].is_discarded = header.code != 0;
                self.operations.complete_one(OpId(header.key));
            }
        }
    }

    fn on_reply(&mut self, op: OpId, position: usize, kind: Kind, payload: &[u8]) {
        let operation = &mut self.operations[op];
        if kind == Kind::ErrorReply {
            let (rank, cause) = (operation.rank, String::from_utf8_lossy(payload));
            let error = Error::new(ErrorKind::Handler, format_args!("on rank {rank}, {cause}"));
            self.operations.set_error(op, error.with_rank(rank));
        } else if operation.local.len() > 0 {
            operation.local.write(position, payload);
        } else {
            operation.outcome.data.extend_from_slice(payload);
        }
    }

    #[cold]
    pub(super) fn on_protocol_error(&mut self, conn: ConnectionId) {
        let cause = format_args!(
            "rank {} has sent a message that makes no sense",
            self.connections[conn].peer.rank
        );
        self.on_fatal_error(Error::new(ErrorKind::Device, cause));
    }
}
