//! Messages on a link, and the credits that let each find a receive.
//!
//! A message is a request or an answer. Each end may have [`CREDITS`] requests that have not been
//! acknowledged, and each answer acknowledges at least one. So twice that many receives are always
//! enough, and an answer never waits for a credit.

use super::link::{Flight, INLINE_BYTES, Link, Piece, RECEIVE_DEPTH, SEND_DEPTH, inline};
use super::staging::Slot;
use super::{Engine, LinkId, OpId, SENT, Ticket};
use crate::{Error, ErrorKind};
use ferroce::raw::{Opcode, ReceiveRequest, Region, SendFlags, SendRequest};
use ferroce::{ProtectionDomain, Result};
use std::collections::VecDeque;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

/// The most that one message carries.
pub(crate) const PAYLOAD_BYTES: usize = 8192;
const HEADER_BYTES: usize = size_of::<Header>();
pub(super) const MESSAGE_BYTES: usize = HEADER_BYTES + PAYLOAD_BYTES;

pub(super) const CREDITS: usize = 12;
/// What can be sent before the peer has to answer.
pub(crate) const WINDOW_BYTES: usize = CREDITS * PAYLOAD_BYTES;
/// So many receives can be used before any has to be posted again.
const SLACK: usize = RECEIVE_DEPTH - 2 * CREDITS;

/// What a message is, and what its header's `key` and `word` mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub(crate) enum Kind {
    /// An answer that only acknowledges.
    Ack,
    /// An answer with the result of the last request that it acknowledges.
    Reply,
    /// The same, with the text of an error.
    Refusal,
    /// A tagged message: its context and its tag.
    Eager,
    /// The same, but the payload says where to read it.
    Offer,
    /// A context, and the bytes of buffer credit that return. [`flow`](super::flow) explains this
    /// kind and the next four.
    Credit,
    /// A context.
    Deferred,
    /// A context, and the number of the first message to look at.
    Query,
    /// A context, and the number at which the next query goes on.
    Envelopes,
    /// A context.
    Matched,
    /// The newest offer may be read up to the address `word`.
    Filled,
    /// The offer of operation `key` has been read.
    Taken,
    /// A window, and a byte offset in it.
    Accumulate,
    /// The same, for which the old values are the result.
    Fetch,
    /// The same, with the expected value and the new one.
    Swap,
    /// As `Accumulate`, but the payload says where to read the operands. `Taken` follows.
    Pull,
    /// A handler.
    Call,
    /// A window, and the operation that asks.
    Lock,
    /// A window.
    Unlock,
    /// The lock that operation `key` has asked for.
    Granted,
    /// The same, and the failed rank that holds it.
    Denied,
}

/// With 32 bytes of payload it is one cache line of the soft NIC's. Both targets are little-endian.
#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    /// An [`Op`](crate::Op), whether a lock is exclusive, whether an instalment is the last, or
    /// one of the codes of [`flow`](super::flow).
    pub(crate) code: u8,
    /// How many more of the peer's requests have been handled.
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

    /// Its bytes, put together in registers. A copy of fields that have just been stored would stall.
    #[inline(always)]
    fn words(self) -> [u64; 2] {
        let small =
            self.kind as u64 | u64::from(self.code) << 8 | u64::from(self.acknowledged) << 16;
        [small | u64::from(self.key) << 32, self.word]
    }
}

#[derive(Default)]
pub(super) struct Conversation {
    /// The receives, which are posted in turn.
    slots: Vec<Slot>,
    _region: Option<Region>,
    next: usize,
    /// How many before `next` have not been posted again.
    spent: usize,
    /// For each request that has not been acknowledged: the operation that waits for that, and
    /// where in its sink a result goes.
    awaited: VecDeque<Option<(OpId, usize)>>,
    /// How many requests have left `awaited`.
    acknowledged: u64,
    /// The peer's requests that have not been acknowledged, and whether it waits for that.
    owed: usize,
    is_urgent: bool,
    /// The engine's own requests that have no credit yet: one at most for each of the peer's
    /// operations.
    held: VecDeque<Header>,
    /// Messages for which the send queue had no room, with their lengths.
    backlog: VecDeque<(Slot, usize)>,
}

impl Conversation {
    pub(super) fn new(pd: &ProtectionDomain) -> Result<Self> {
        let (region, slots) = Slot::allocate(pd, RECEIVE_DEPTH)?;
        Ok(Self { slots, _region: Some(region), spent: RECEIVE_DEPTH, ..Self::default() })
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// The staging slots that it holds.
    pub(super) fn into_slots(self) -> impl Iterator<Item = Slot> {
        self.backlog.into_iter().map(|(slot, _)| slot)
    }
}

#[inline(always)]
fn flight(is_lone: bool, slot: Option<Slot>) -> Flight {
    if is_lone {
        Flight::Lone(SENT, slot)
    } else {
        Flight::Piece(Piece { slot, ..Piece::default() })
    }
}

impl Engine {
    /// Whether a call of the program may send a request on it.
    #[inline]
    pub(crate) fn has_credit(&self, link: LinkId) -> bool {
        self.credits(link) > 0 && !self.links[link].talk.has_backlog() && self.has_room(link)
    }

    #[inline]
    pub(super) fn credits(&self, link: LinkId) -> usize {
        let talk = &self.links[link].talk;
        CREDITS.saturating_sub(talk.awaited.len() + talk.held.len())
    }

    /// How many of the link's requests have been acknowledged, and how many have been sent.
    pub(super) fn request_counts(&self, link: LinkId) -> (u64, u64) {
        let talk = &self.links[link].talk;
        (talk.acknowledged, talk.acknowledged + talk.awaited.len() as u64)
    }

    /// Sends a request that is a new part of `op`, until the peer has handled it. A result goes to
    /// `position` in the operation's sink.
    #[inline]
    pub(crate) fn ask(
        &mut self,
        link: LinkId,
        header: Header,
        (op, position): (OpId, usize),
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        self.operations.add_part(op);
        self.links[link].talk.awaited.push_back(Some((op, position)));
        self.send(link, header, false, length, fill);
    }

    /// Sends a request that is not waited for.
    pub(crate) fn tell(&mut self, link: LinkId, header: Header, payload: &[u8]) {
        self.links[link].talk.awaited.push_back(None);
        self.send(link, header, false, payload.len(), |bytes| bytes.copy_from_slice(payload));
    }

    /// Starts an operation that ends when this request has arrived.
    #[inline(always)]
    pub(crate) fn send_eager(
        &mut self,
        link: LinkId,
        header: Header,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> crate::Result<Ticket> {
        self.send(link, header, true, length, fill);
        self.links[link].talk.awaited.push_back(None);
        // Now, while the message is on its way, this delays nobody.
        if self.links[link].talk.spent >= SLACK / 2 {
            self.replenish(link);
        }
        self.ticket(link, SENT)
    }

    /// Sends a request of the engine's own, as soon as there is a credit.
    pub(super) fn notify(&mut self, link: LinkId, header: Header) {
        self.links[link].talk.held.push_back(header);
        self.touch(link);
    }

    /// Answers the request that is being handled.
    #[inline]
    pub(super) fn reply(
        &mut self,
        link: LinkId,
        kind: Kind,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        self.send(link, Header::new(kind, 0, 0), false, length, fill);
    }

    #[cold]
    pub(super) fn refuse(&mut self, link: LinkId, cause: &str) {
        let cause = &cause[..cause.floor_char_boundary(PAYLOAD_BYTES)];
        self.reply(link, Kind::Refusal, cause.len(), |bytes| {
            bytes.copy_from_slice(cause.as_bytes())
        });
    }

    /// Has the request that is being handled acknowledged by the end of this step.
    #[inline]
    pub(super) fn acknowledge(&mut self, link: LinkId) {
        self.links[link].talk.is_urgent = true;
        self.touch(link);
    }

    #[inline(always)]
    fn send(
        &mut self,
        link: LinkId,
        mut header: Header,
        is_lone: bool,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let Link { talk, flights, .. } = &mut self.links[link];
        (header.acknowledged, talk.owed, talk.is_urgent) = (talk.owed as u16, 0, false);
        let (length, has_room) =
            (HEADER_BYTES + length, flights.len() < SEND_DEPTH && !talk.has_backlog());
        let compose = |bytes: &mut [u8]| {
            let (front, payload) = bytes.split_at_mut(HEADER_BYTES);
            front.copy_from_slice(header.words().as_bytes());
            fill(payload);
        };
        if length <= INLINE_BYTES && has_room {
            let bytes = &mut [0; INLINE_BYTES][..length];
            compose(bytes);
            let sges = [inline(bytes)];
            let mut request = SendRequest::new(0, Opcode::SEND, &sges);
            request.flags |= SendFlags::INLINE;
            // SAFETY: the bytes are copied during the post.
            return unsafe { self.post(link, &mut request, flight(is_lone, None)) };
        }
        match self.staging.take(&self.roster.pd) {
            Ok(slot) => {
                // SAFETY: the slot was free.
                compose(unsafe { slot.bytes(length) });
                match has_room {
                    true => self.send_slot(link, slot, length, is_lone),
                    // The program's calls wait for room, so no operation gets here.
                    false => self.links[link].talk.backlog.push_back((slot, length)),
                }
            }
            Err(error) => self.break_down(error.into()),
        }
    }

    #[inline(never)]
    fn send_slot(&mut self, link: LinkId, slot: Slot, length: usize, is_lone: bool) {
        let sges = [slot.sge(length)];
        // SAFETY: the flight keeps the slot.
        unsafe {
            self.post(
                link,
                &mut SendRequest::new(0, Opcode::SEND, &sges),
                flight(is_lone, Some(slot)),
            )
        };
    }

    /// Sends what had to wait, and the acknowledgements that are due.
    pub(super) fn catch_up(&mut self, link: LinkId) {
        if self.links[link].qp.is_none() {
            return;
        }
        while self.links[link].flights.len() < SEND_DEPTH
            && let Some((slot, length)) = self.links[link].talk.backlog.pop_front()
        {
            self.send_slot(link, slot, length, false);
        }
        while self.links[link].talk.awaited.len() < CREDITS
            && let Some(header) = self.links[link].talk.held.pop_front()
        {
            self.tell(link, header, &[]);
        }
        if self.links[link].flow.is_due {
            self.send_flow(link);
        }
        let talk = &self.links[link].talk;
        if talk.is_urgent || talk.owed >= CREDITS / 2 {
            self.reply(link, Kind::Ack, 0, |_| {});
            if self.links[link].talk.spent >= SLACK / 2 {
                self.replenish(link);
            }
        }
    }

    /// Posts the receives that have been used.
    #[inline(never)]
    pub(super) fn replenish(&mut self, link: LinkId) {
        let Link { qp: Some(qp), talk, .. } = &mut self.links[link] else { return };
        while talk.spent > 0 {
            let (first, count) = (talk.next + RECEIVE_DEPTH - talk.spent, talk.spent.min(SLACK));
            let sges: [_; SLACK] = std::array::from_fn(|index| {
                [talk.slots[(first + index) % RECEIVE_DEPTH].sge(MESSAGE_BYTES)]
            });
            let mut requests =
                sges.each_ref().map(|sge| ReceiveRequest::new(u64::from(link.0) << 1 | 1, sge));
            // SAFETY: these slots have been read, and the link drops its queue pair before them.
            if let Err(refusal) = unsafe { qp.post_receive(&mut requests[..count]) } {
                return self.break_down(refusal.error.into());
            }
            talk.spent -= count;
        }
    }

    /// The link's oldest receive has a message.
    #[inline(always)]
    pub(super) fn received(&mut self, id: LinkId, length: usize) {
        let Link { talk, is_ready, .. } = &mut self.links[id];
        let Some(&slot) = talk.slots.get(talk.next) else { return };
        // SAFETY: the receive has completed, and does not count as spent until this is over.
        let bytes: &[u8] = unsafe { slot.bytes(length) };
        if !*is_ready {
            self.note_ready(id);
        }
        match Header::try_read_from_prefix(bytes) {
            Ok((header, payload)) => self.handle(id, header, payload),
            Err(_) => self.garbled(id),
        }
        let Link { talk, flow, .. } = &mut self.links[id];
        (talk.next, talk.spent) = ((talk.next + 1) % RECEIVE_DEPTH, talk.spent + 1);
        if talk.owed >= CREDITS / 2 || !talk.held.is_empty() || flow.is_due {
            self.touch(id);
        }
        if self.links[id].talk.spent == SLACK {
            self.replenish(id);
        }
    }

    #[inline(always)]
    fn handle(&mut self, link: LinkId, header: Header, payload: &[u8]) {
        self.links[link].talk.acknowledged += u64::from(header.acknowledged);
        for left in (0..header.acknowledged).rev() {
            if let Some(Some((op, position))) = self.links[link].talk.awaited.pop_front() {
                if left == 0 && matches!(header.kind, Kind::Reply | Kind::Refusal) {
                    self.take_result(op, position, header.kind, payload);
                }
                self.operations.end_part(op);
            }
        }
        if matches!(header.kind, Kind::Ack | Kind::Reply | Kind::Refusal) {
            return;
        }
        self.links[link].talk.owed += 1;
        match header.kind {
            Kind::Eager => self.take_eager(link, header, payload),
            Kind::Offer | Kind::Pull => match FromBytes::read_from_bytes(payload) {
                Ok(offer) if header.kind == Kind::Pull => self.pull(link, header, offer),
                Ok(offer) => self.take_offer(link, header, offer),
                Err(_) => self.garbled(link),
            },
            Kind::Credit | Kind::Deferred | Kind::Query | Kind::Envelopes | Kind::Matched => {
                self.take_flow(link, header, payload)
            }
            Kind::Filled => self.take_instalment(link, header),
            Kind::Accumulate | Kind::Fetch | Kind::Swap => self.apply(link, header, payload),
            Kind::Call => self.run_handler(link, header.key, payload),
            Kind::Lock | Kind::Unlock => self.serve_lock(link, header),
            Kind::Denied => self.take_denial(OpId(header.key), header.word as usize),
            _ => {
                self.links[link].pulled.take_if(|op| op.0 == header.key);
                self.operations.end_part(OpId(header.key));
            }
        }
    }

    fn take_result(&mut self, op: OpId, position: usize, kind: Kind, payload: &[u8]) {
        let operation = &mut self.operations[op];
        if kind == Kind::Refusal {
            let (rank, cause) = (operation.rank, String::from_utf8_lossy(payload));
            let error = Error::new(ErrorKind::Handler, format_args!("on rank {rank}, {cause}"));
            self.operations.spoil(op, error.blaming(rank));
        } else if operation.local.len() > 0 {
            operation.local.write(position, payload);
        } else {
            operation.outcome.data.extend_from_slice(payload);
        }
    }

    #[cold]
    pub(super) fn garbled(&mut self, link: LinkId) {
        let cause = format_args!(
            "rank {} has sent a message that makes no sense",
            self.links[link].peer.rank
        );
        self.break_down(Error::new(ErrorKind::Device, cause));
    }
}
