//! Matching tagged messages with receives.
//!
//! A message that fits travels at once. A larger one is offered, and read when it has a receive.
//! Both kinds wait as unexpected messages until then, within the limit that [`flow`](super::flow) sets.

use super::flow::{BY_MATCH, ENTRY_CHARGE};
use super::offer::Offer;
use super::{Engine, Header, LinkId, OpId};
use crate::memory::Local;
use crate::{Envelope, Error, ErrorKind};
use smallvec::SmallVec;
use std::collections::VecDeque;

/// Messages match only receives of the same context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Context {
    Program,
    Collective,
}

impl Context {
    #[inline(always)]
    pub(super) fn of(header: Header) -> Self {
        if header.key == Self::Program as u32 { Self::Program } else { Self::Collective }
    }
}

/// The messages that a receive takes. `None` is any.
#[derive(Clone, Copy)]
pub(crate) struct Filter {
    pub(crate) rank: Option<usize>,
    pub(crate) tag: Option<u64>,
}

#[derive(Clone, Copy)]
struct Wanted {
    op: OpId,
    filter: Filter,
    /// How many receives were posted before it.
    number: u64,
}

/// A call that waits for a message when nothing else is in the mailbox. It needs no operation.
#[derive(Default)]
enum Catcher {
    #[default]
    Away,
    Waiting(Filter, Local),
    Caught(Envelope),
}

impl Filter {
    #[inline]
    fn matches(&self, envelope: &Envelope) -> bool {
        self.takes_from(envelope.from.rank) && self.tag.is_none_or(|tag| tag == envelope.tag)
    }

    #[inline]
    fn takes_from(&self, rank: usize) -> bool {
        self.rank.is_none_or(|wanted| wanted == rank)
    }
}

enum Body {
    Here(SmallVec<[u8; 32]>),
    Offered(Offer),
}

struct Unexpected {
    link: LinkId,
    envelope: Envelope,
    body: Body,
}

// The charge covers an entry in a queue that has just doubled, and the allocator's header.
const _: () = assert!(2 * size_of::<Unexpected>() + 32 <= ENTRY_CHARGE);

#[derive(Default)]
struct Mailbox {
    wanted: VecDeque<Wanted>,
    /// How many receives have gone into `wanted`.
    posted: u64,
    unexpected: VecDeque<Unexpected>,
    /// The links whose senders may have deferred messages.
    deferring: Vec<LinkId>,
}

#[derive(Default)]
pub(super) struct Tagged {
    /// By context.
    mailboxes: [Mailbox; 2],
    /// How many of the failures a receive for any rank has reported.
    reported: usize,
    catcher: Catcher,
}

impl Tagged {
    pub(super) fn deferring(&mut self, context: Context) -> &mut Vec<LinkId> {
        &mut self.mailboxes[context as usize].deferring
    }

    /// The number and the tag of each posted receive that `rank` could match, oldest first.
    pub(super) fn receives_for(
        &self,
        context: Context,
        rank: usize,
    ) -> impl DoubleEndedIterator<Item = (u64, Option<u64>)> + Clone {
        (self.mailboxes[context as usize].wanted.iter())
            .filter(move |wanted| wanted.filter.takes_from(rank))
            .map(|wanted| (wanted.number, wanted.filter.tag))
    }
}

impl Engine {
    /// Whether a message of the program's could go straight to a call that waits for it.
    #[inline(always)]
    fn is_clear(&self) -> bool {
        let Mailbox { wanted, unexpected, deferring, .. } =
            &self.tagged.mailboxes[Context::Program as usize];
        wanted.is_empty() && unexpected.is_empty() && deferring.is_empty() && self.failed.is_empty()
    }

    /// [`Self::stop_catching`] must follow, before the sink's borrow ends.
    #[inline(always)]
    pub(crate) fn start_catching(&mut self, filter: Filter, into: Local) {
        self.tagged.catcher = Catcher::Waiting(filter, into);
    }

    #[inline(always)]
    pub(crate) fn is_catching(&self) -> bool {
        matches!(self.tagged.catcher, Catcher::Waiting(..)) && self.is_clear()
    }

    /// If it has caught nothing, a receive has to be posted after all.
    #[inline(always)]
    pub(crate) fn stop_catching(&mut self) -> Option<Envelope> {
        match std::mem::take(&mut self.tagged.catcher) {
            Catcher::Caught(envelope) => Some(envelope),
            _ => None,
        }
    }

    /// Posts a receive, which is the only part of its operation.
    #[inline]
    pub(crate) fn want(&mut self, context: Context, op: OpId, filter: Filter) {
        let unexpected = &self.tagged.mailboxes[context as usize].unexpected;
        if let Some(index) = unexpected.iter().position(|message| filter.matches(&message.envelope))
        {
            if self.accept(op, unexpected[index].envelope)
                && let Some(Unexpected { link, envelope, body }) =
                    self.tagged.mailboxes[context as usize].unexpected.remove(index)
            {
                self.free_buffer_credit(link, context, envelope.bytes);
                match body {
                    Body::Here(bytes) => self.fill(op, &bytes),
                    Body::Offered(offer) => self.fetch(op, link, offer),
                }
            }
        } else if !self.failed.is_empty()
            && let Some(error) = self.hopeless(context, filter.rank)
        {
            self.operations.fail(op, error);
        } else {
            let mailbox = &mut self.tagged.mailboxes[context as usize];
            mailbox.wanted.push_back(Wanted { op, filter, number: mailbox.posted });
            mailbox.posted += 1;
            for index in 0..mailbox.deferring.len() {
                let link = self.tagged.deferring(context)[index];
                if filter.takes_from(self.links[link].peer.rank) {
                    self.schedule_flow(link);
                }
            }
        }
        // No step need follow this call, and a sender may be waiting for the credit or the query.
        if !self.touched.is_empty() {
            self.attend();
        }
    }

    /// Why a new receive is not to wait.
    #[cold]
    fn hopeless(&mut self, context: Context, from: Option<usize>) -> Option<Error> {
        let rank = match (context, from) {
            _ if self.has_ended() => self.roster.rank,
            // The rank that it waits for may have given up, for want of the one that has failed.
            (Context::Collective, _) => self.failed[0],
            (_, Some(rank)) => rank,
            _ if self.failed.len() + 1 >= self.roster.size() => self.failed[self.failed.len() - 1],
            _ => {
                let rank = *self.failed.get(self.tagged.reported)?;
                self.tagged.reported += 1;
                rank
            }
        };
        self.check(rank).err()
    }

    /// The operations that name `rank` have been failed already.
    pub(super) fn fail_receives(&mut self, rank: usize, error: &Error) {
        for (mailbox, is_collective) in self.tagged.mailboxes.iter_mut().zip([false, true]) {
            mailbox.wanted.retain(|wanted| {
                if is_collective || wanted.filter.rank.is_none() {
                    self.operations.fail(wanted.op, error.clone());
                }
                if wanted.filter.rank.is_none() {
                    self.tagged.reported = self.failed.len();
                }
                !is_collective && wanted.filter.rank.is_some_and(|other| other != rank)
            });
            mailbox.unexpected.retain(|Unexpected { envelope, body, .. }| {
                envelope.from.rank != rank || matches!(body, Body::Here(_))
            });
            mailbox.deferring.retain(|link| self.links[*link].peer.rank != rank);
        }
    }

    #[inline(always)]
    pub(super) fn take_eager(&mut self, link: LinkId, header: Header, payload: &[u8]) {
        let envelope =
            Envelope { from: self.links[link].peer, tag: header.word, bytes: payload.len() };
        if let Catcher::Waiting(filter, into) = &self.tagged.catcher
            && Context::of(header) == Context::Program
            && header.code == 0
            && filter.matches(&envelope)
            && payload.len() <= into.len()
            && self.is_clear()
        {
            into.write(0, payload);
            self.tagged.catcher = Catcher::Caught(envelope);
            return self.free_buffer_credit(link, Context::Program, payload.len());
        }
        let body = || Body::Here(SmallVec::from_slice(payload));
        if let Some(op) = self.match_arrival(link, header, envelope, body) {
            self.fill(op, payload);
        }
    }

    pub(super) fn take_offer(&mut self, link: LinkId, header: Header, offer: Offer) {
        self.note_offer(link, offer);
        let envelope =
            Envelope { from: self.links[link].peer, tag: header.word, bytes: offer.len() };
        if let Some(op) = self.match_arrival(link, header, envelope, || Body::Offered(offer)) {
            self.fetch(op, link, offer);
        }
    }

    /// The receive for a message that has arrived. A message without one is kept as unexpected.
    #[inline(always)]
    fn match_arrival(
        &mut self,
        link: LinkId,
        header: Header,
        envelope: Envelope,
        body: impl FnOnce() -> Body,
    ) -> Option<OpId> {
        let context = Context::of(header);
        if header.code != 0 {
            // The sender of a deferred message waits for the acknowledgement.
            self.acknowledge(link);
            if header.code == BY_MATCH {
                return self.take_expected(link, context, envelope.bytes);
            }
        }
        let op = self.find_receive(context, envelope, u64::MAX);
        if op.is_some() {
            self.free_buffer_credit(link, context, envelope.bytes);
        } else {
            let message = Unexpected { link, envelope, body: body() };
            self.tagged.mailboxes[context as usize].unexpected.push_back(message);
        }
        op
    }

    /// Takes the oldest matching receive out of those whose numbers are below `horizon`.
    #[inline(always)]
    pub(super) fn find_receive(
        &mut self,
        context: Context,
        envelope: Envelope,
        horizon: u64,
    ) -> Option<OpId> {
        loop {
            let wanted = &mut self.tagged.mailboxes[context as usize].wanted;
            let matches =
                |wanted: &Wanted| wanted.filter.matches(&envelope) && wanted.number < horizon;
            let op = match wanted.iter().position(matches)? {
                0 => wanted.pop_front()?.op,
                index => wanted.remove(index)?.op,
            };
            if self.accept(op, envelope) {
                return Some(op);
            }
        }
    }

    /// Gives the message to the receive, or fails that because it is too short.
    #[inline(always)]
    fn accept(&mut self, op: OpId, envelope: Envelope) -> bool {
        let (operation, rank) = (&mut self.operations[op], envelope.from.rank);
        let room = operation.local.len();
        operation.outcome.envelope = Some(envelope);
        if envelope.bytes > room {
            self.operations.fail(op, too_long(envelope, room));
            return false;
        }
        self.operations.bind(op, rank);
        true
    }

    #[inline(always)]
    fn fill(&mut self, op: OpId, bytes: &[u8]) {
        self.operations[op].local.write(0, bytes);
        self.operations.end_part(op);
    }
}

#[cold]
fn too_long(Envelope { from, tag, bytes }: Envelope, room: usize) -> Error {
    let cause = format_args!(
        "the message of rank {} with tag {tag} has {bytes} bytes, and the receive room for {room}; it waits for a longer receive",
        from.rank
    );
    Error::new(ErrorKind::TooLong, cause).blaming(from.rank)
}
