//! Tag matching: the queues of posted receives and of unexpected messages.
//!
//! A message of up to [`PAYLOAD_BYTES`](super::PAYLOAD_BYTES) is sent eagerly. A larger message is
//! announced by an RTS, and read once a receive has matched. Either kind waits as an unexpected
//! message until then, within the limit that [`flow`](super::flow) sets.

use super::flow::{BY_MATCH, ENTRY_CHARGE};
use super::rendezvous::Rts;
use super::{ConnectionId, Engine, Header, OpId};
use crate::collective_call::CallId;
use crate::{Envelope, Error, ErrorKind};
use smallvec::SmallVec;
use std::collections::VecDeque;

/// Separates the program's messages from those of collectives. A message matches only receives of
/// its own context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Context {
    Program,
    Collective,
}

impl Context {
    #[inline(always)]
    pub(crate) fn of(header: Header) -> Self {
        Self::of_key(header.key)
    }

    #[inline(always)]
    pub(super) fn of_key(key: u32) -> Self {
        if key == Self::Program as u32 { Self::Program } else { Self::Collective }
    }
}

/// Which messages a receive matches. `None` is a wildcard.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Filter {
    pub(crate) rank: Option<usize>,
    pub(crate) tag: Option<u64>,
}

/// What a posted receive does with a message that passes its filter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Takes the message, or fails if the message is too long.
    Receive,
    /// Ends with the envelope, and leaves the message.
    Probe,
    /// Meets any message of the group that the filter's tag names. Takes the message if it has that
    /// very tag and the sink's length, and otherwise ends as a probe does.
    Collective,
}

#[derive(Clone, Copy)]
struct PostedRecv {
    op: OpId,
    filter: Filter,
    mode: Mode,
    /// The receive's position in the order of posting.
    number: u64,
}

impl PostedRecv {
    #[inline(always)]
    fn matches(&self, envelope: &Envelope) -> bool {
        match (self.mode, self.filter.tag) {
            (Mode::Collective, Some(tag)) => {
                self.filter.takes_from(envelope.from.rank)
                    && CallId(tag).group() == CallId(envelope.tag).group()
            }
            _ => self.filter.matches(envelope),
        }
    }
}

impl Filter {
    /// Whether some message would pass both filters.
    pub(super) fn overlaps(&self, other: Self) -> bool {
        self.rank.is_none_or(|rank| other.takes_from(rank))
            && self.tag.zip(other.tag).is_none_or(|(one, other)| one == other)
    }

    #[inline]
    pub(super) fn matches(&self, envelope: &Envelope) -> bool {
        self.takes_from(envelope.from.rank) && self.tag.is_none_or(|tag| tag == envelope.tag)
    }

    #[inline]
    fn takes_from(&self, rank: usize) -> bool {
        self.rank.is_none_or(|posted| posted == rank)
    }
}

enum Body {
    Eager(SmallVec<[u8; 32]>),
    Rendezvous(Rts),
}

struct Unexpected {
    conn: ConnectionId,
    key: u32,
    envelope: Envelope,
    body: Body,
    /// Whether the sender has yet to get buffer credit back for the message.
    is_charged: bool,
}

// `ENTRY_CHARGE` must cover an entry in a queue that has just doubled, and the allocator's header.
const _: () = assert!(2 * size_of::<Unexpected>() + 32 <= ENTRY_CHARGE);

#[derive(Default)]
struct MatchQueues {
    posted: VecDeque<PostedRecv>,
    /// The number of the next receive to enter `posted`.
    next_number: u64,
    /// The filter of the newest receive, if that receive has been withdrawn and no scan has advanced since.
    /// A receive with the same filter takes over the number, and so the scan. Otherwise a program that
    /// retries faster than the sender answers would never get a deferred message.
    withdrawn: Option<Filter>,
    unexpected: VecDeque<Unexpected>,
    /// The connections whose senders may have deferred messages.
    deferring: Vec<ConnectionId>,
}

#[derive(Default)]
pub(super) struct Tagged {
    /// Indexed by context.
    queues: [MatchQueues; 2],
    /// How many of the engine's failed ranks have been reported through a receive from any rank.
    reported: usize,
}

impl Tagged {
    /// Whether the context has no posted receive, unexpected message or deferring sender.
    #[inline(always)]
    pub(super) fn is_empty(&self, context: Context) -> bool {
        let MatchQueues { posted, unexpected, deferring, .. } = &self.queues[context as usize];
        posted.is_empty() && unexpected.is_empty() && deferring.is_empty()
    }

    pub(super) fn deferring(&mut self, context: Context) -> &mut Vec<ConnectionId> {
        &mut self.queues[context as usize].deferring
    }

    /// The number and the tag of each posted receive that `rank` could match, oldest first.
    pub(super) fn receives_for(
        &self,
        context: Context,
        rank: usize,
    ) -> impl DoubleEndedIterator<Item = (u64, Option<u64>)> + Clone {
        (self.queues[context as usize].posted.iter())
            .filter(move |posted| posted.filter.takes_from(rank))
            .map(|posted| {
                (posted.number, posted.filter.tag.filter(|_| posted.mode != Mode::Collective))
            })
    }

    /// The filter of `op`, if it is a posted receive of the program.
    pub(super) fn filter_of(&self, op: OpId) -> Option<Filter> {
        let mut posted = self.queues[Context::Program as usize].posted.iter();
        posted.find(|posted| posted.op == op).map(|posted| posted.filter)
    }

    /// Removes `op` from the posted receives, and returns whether it was there.
    pub(super) fn unpost(&mut self, op: OpId) -> bool {
        self.queues.iter_mut().any(|MatchQueues { posted, next_number, withdrawn, .. }| {
            let index = posted.iter().rposition(|posted| posted.op == op);
            let Some(receive) = index.and_then(|index| posted.remove(index)) else { return false };
            *withdrawn = (receive.number + 1 == *next_number).then_some(receive.filter);
            true
        })
    }

    /// A scan has passed messages that a withdrawn receive might have matched.
    pub(super) fn forget_withdrawn(&mut self, context: Context) {
        self.queues[context as usize].withdrawn = None;
    }
}

impl Engine {
    /// Matches a new receive with an unexpected message, or else queues the receive. `op` must have
    /// one outstanding event.
    #[inline]
    pub(crate) fn post_recv(&mut self, context: Context, op: OpId, filter: Filter, mode: Mode) {
        let unexpected = &self.tagged.queues[context as usize].unexpected;
        let receive = PostedRecv { op, filter, mode, number: 0 };
        if let Some(index) =
            unexpected.iter().position(|message| receive.matches(&message.envelope))
        {
            if self.try_match(receive, unexpected[index].envelope, unexpected[index].key)
                && let Some(message) = self.tagged.queues[context as usize].unexpected.remove(index)
            {
                self.free_charge(context, &message);
                match message.body {
                    Body::Eager(bytes) => self.complete_eager(op, &bytes),
                    Body::Rendezvous(rts) => self.start_rendezvous_read(op, message.conn, rts),
                }
            }
        } else if !self.failed.is_empty()
            && let Some(error) = self.failure_for_new_recv(filter.rank)
        {
            self.operations.fail(op, error);
        } else {
            let queues = &mut self.tagged.queues[context as usize];
            queues.next_number -= u64::from(queues.withdrawn.take() == Some(filter));
            queues.posted.push_back(PostedRecv { number: queues.next_number, ..receive });
            queues.next_number += 1;
            for index in 0..queues.deferring.len() {
                let conn = self.tagged.deferring(context)[index];
                if filter.takes_from(self.connections[conn].peer.rank) {
                    self.schedule_flow(conn);
                }
            }
        }
        // No step need follow this call, and a sender may be waiting for the credit or the query.
        if !self.scheduled.is_empty() {
            self.run_scheduled();
        }
    }

    /// The error with which a new receive fails at once, given that some rank has failed.
    #[cold]
    fn failure_for_new_recv(&mut self, from: Option<usize>) -> Option<Error> {
        let rank = match from {
            _ if self.has_ended() => self.job.rank,
            Some(rank) => rank,
            _ if self.failed.len() + 1 >= self.job.size() => self.failed[self.failed.len() - 1],
            _ => {
                let rank = *self.failed.get(self.tagged.reported)?;
                self.tagged.reported += 1;
                rank
            }
        };
        self.check(rank).err()
    }

    /// Removes the receives and messages that the failure of `rank` makes void. The caller has
    /// already failed the receives that name `rank`.
    pub(super) fn fail_receives(&mut self, rank: usize, error: &Error) {
        for queues in &mut self.tagged.queues {
            queues.posted.retain(|posted| {
                if posted.filter.rank.is_none() {
                    self.operations.fail(posted.op, error.clone());
                    self.tagged.reported = self.failed.len();
                }
                posted.filter.rank.is_some_and(|other| other != rank)
            });
            queues.unexpected.retain(|Unexpected { envelope, body, .. }| {
                envelope.from.rank != rank || matches!(body, Body::Eager(_))
            });
            queues.deferring.retain(|conn| self.connections[*conn].peer.rank != rank);
        }
    }

    #[inline(always)]
    pub(super) fn on_eager(&mut self, conn: ConnectionId, header: Header, payload: &[u8]) {
        let envelope =
            Envelope { from: self.connections[conn].peer, tag: header.word, bytes: payload.len() };
        if self.match_blocking_recv(conn, header, envelope, payload) {
            return;
        }
        let body = || Body::Eager(SmallVec::from_slice(payload));
        if let Some(op) = self.match_arrival(conn, header, envelope, body) {
            self.complete_eager(op, payload);
        }
    }

    pub(super) fn on_rts(&mut self, conn: ConnectionId, header: Header, rts: Rts) {
        self.track_fragments(conn, rts);
        let envelope =
            Envelope { from: self.connections[conn].peer, tag: header.word, bytes: rts.len() };
        if let Some(op) = self.match_arrival(conn, header, envelope, || Body::Rendezvous(rts)) {
            self.start_rendezvous_read(op, conn, rts);
        }
    }

    /// Finds the receive for a message that has arrived, or else queues the message as unexpected.
    #[inline(always)]
    fn match_arrival(
        &mut self,
        conn: ConnectionId,
        header: Header,
        envelope: Envelope,
        body: impl FnOnce() -> Body,
    ) -> Option<OpId> {
        let (context, key, is_charged) = (Context::of(header), header.key, header.code != BY_MATCH);
        if header.code != 0 {
            // The sender of a deferred message waits for the acknowledgement.
            self.acknowledge(conn);
            if !is_charged && let Some(op) = self.take_expected(conn, context, envelope.bytes) {
                self.operations[op].key = key;
                return Some(op);
            }
        }
        let op = self.find_receive(context, envelope, key, u64::MAX);
        if op.is_none() {
            let message = Unexpected { conn, key, envelope, body: body(), is_charged };
            match self.is_abandoned(context, envelope) {
                true => self.discard(message),
                false => self.tagged.queues[context as usize].unexpected.push_back(message),
            }
        } else if is_charged {
            self.free_buffer_credit(conn, context, envelope.bytes);
        }
        op
    }

    #[inline(always)]
    fn free_charge(&mut self, context: Context, message: &Unexpected) {
        if message.is_charged {
            self.free_buffer_credit(message.conn, context, message.envelope.bytes);
        }
    }

    /// Puts back a large message of the program, whose receive has been withdrawn.
    pub(super) fn requeue(&mut self, conn: ConnectionId, envelope: Envelope, rts: Rts) {
        let (key, body) = (Context::Program as u32, Body::Rendezvous(rts));
        let unexpected = &mut self.tagged.queues[Context::Program as usize].unexpected;
        unexpected.push_front(Unexpected { conn, key, envelope, body, is_charged: false });
    }

    /// Whether the message belongs to a collective call that is abandoned.
    #[inline(always)]
    fn is_abandoned(&self, context: Context, envelope: Envelope) -> bool {
        context == Context::Collective
            && self.collectives.abandonment(CallId(envelope.tag)).is_some()
    }

    /// Discards the messages of a collective call that is abandoned.
    pub(super) fn discard_unexpected(&mut self, call: CallId) {
        let unexpected = &mut self.tagged.queues[Context::Collective as usize].unexpected;
        let discarded: VecDeque<_>;
        (discarded, *unexpected) =
            unexpected.drain(..).partition(|message| message.envelope.tag == call.0);
        discarded.into_iter().for_each(|message| self.discard(message));
        self.run_scheduled();
    }

    #[cold]
    fn discard(&mut self, message: Unexpected) {
        self.free_charge(Context::Collective, &message);
        if let Body::Rendezvous(rts) = message.body {
            self.discard_rts(message.conn, rts);
        }
    }

    /// Removes and returns the oldest matching receive whose number is below `recv_limit`. A
    /// matching receive that does not take the message ends, and the search goes on. `key` is that of
    /// the message's header, if the header has arrived.
    #[inline(always)]
    pub(super) fn find_receive(
        &mut self,
        context: Context,
        envelope: Envelope,
        key: u32,
        recv_limit: u64,
    ) -> Option<OpId> {
        while !self.is_abandoned(context, envelope) {
            let posted = &mut self.tagged.queues[context as usize].posted;
            let matches =
                |posted: &PostedRecv| posted.matches(&envelope) && posted.number < recv_limit;
            let receive = posted.remove(posted.iter().position(matches)?)?;
            if self.try_match(receive, envelope, key) {
                return Some(receive.op);
            }
        }
        None
    }

    /// Assigns the message to the receive and returns true, or else ends the receive, as its
    /// [`Mode`] says.
    #[inline(always)]
    fn try_match(&mut self, receive: PostedRecv, envelope: Envelope, key: u32) -> bool {
        let (PostedRecv { op, filter, mode, .. }, Envelope { from, tag, bytes }) =
            (receive, envelope);
        let operation = &mut self.operations[op];
        let room = operation.local.len();
        (operation.outcome.envelope, operation.key) = (Some(envelope), key);
        let is_taken = match mode {
            Mode::Receive => bytes <= room,
            Mode::Probe => false,
            Mode::Collective => bytes == room && filter.tag == Some(tag),
        };
        match (is_taken, mode) {
            (true, _) => self.operations.bind(op, from.rank),
            (false, Mode::Receive) => self.operations.fail(op, too_long(envelope, room)),
            (false, _) => self.operations.complete_one(op),
        }
        is_taken
    }

    #[inline(always)]
    fn complete_eager(&mut self, op: OpId, bytes: &[u8]) {
        self.operations[op].local.write(0, bytes);
        self.operations.complete_one(op);
    }
}

#[cold]
fn too_long(Envelope { from, tag, bytes }: Envelope, room: usize) -> Error {
    let cause = format_args!(
        "the message of rank {} with tag {tag} has {bytes} bytes, and the receive room for {room}; it waits for a longer receive",
        from.rank
    );
    Error::new(ErrorKind::TooLong, cause).with_rank(from.rank)
}
