//! Matching tagged messages with receives.
//!
//! A message that fits travels at once. A larger one is offered, and read when it has a receive.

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
        self.rank.is_none_or(|rank| rank == envelope.from.rank)
            && self.tag.is_none_or(|tag| tag == envelope.tag)
    }
}

enum Body {
    Here(SmallVec<[u8; 32]>),
    Offered(LinkId, Offer),
}

#[derive(Default)]
struct Mailbox {
    wanted: VecDeque<Wanted>,
    unexpected: VecDeque<(Envelope, Body)>,
}

#[derive(Default)]
pub(super) struct Tagged {
    /// By context.
    mailboxes: [Mailbox; 2],
    /// How many of the failures a receive for any rank has reported.
    reported: usize,
    catcher: Catcher,
}

impl Engine {
    /// Whether a message of the program's could go straight to a call that waits for it.
    #[inline(always)]
    fn is_clear(&self) -> bool {
        let Mailbox { wanted, unexpected } = &self.tagged.mailboxes[Context::Program as usize];
        wanted.is_empty() && unexpected.is_empty() && self.failed.is_empty()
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
        let (wanted, unexpected) =
            (Wanted { op, filter }, &mut self.tagged.mailboxes[context as usize].unexpected);
        if let Some(index) =
            unexpected.iter().position(|(envelope, _)| wanted.filter.matches(envelope))
        {
            let envelope = unexpected[index].0;
            if self.accept(op, envelope) {
                match self.tagged.mailboxes[context as usize].unexpected.remove(index) {
                    Some((_, Body::Here(bytes))) => self.fill(op, &bytes),
                    Some((_, Body::Offered(link, offer))) => self.fetch(op, link, offer),
                    None => {}
                }
            }
        } else if !self.failed.is_empty()
            && let Some(error) = self.hopeless(context, wanted.filter.rank)
        {
            self.operations.fail(op, error);
        } else {
            self.tagged.mailboxes[context as usize].wanted.push_back(wanted);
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
            mailbox.unexpected.retain(|(envelope, body)| {
                envelope.from.rank != rank || matches!(body, Body::Here(_))
            });
        }
    }

    #[inline(always)]
    pub(super) fn take_eager(&mut self, link: LinkId, header: Header, payload: &[u8]) {
        let envelope =
            Envelope { from: self.links[link].peer, tag: header.word, bytes: payload.len() };
        let context = header.key as usize % 2;
        if let Catcher::Waiting(filter, into) = &self.tagged.catcher
            && context == Context::Program as usize
            && filter.matches(&envelope)
            && payload.len() <= into.len()
            && self.is_clear()
        {
            into.write(0, payload);
            self.tagged.catcher = Catcher::Caught(envelope);
            return;
        }
        match self.find_receive(context, envelope) {
            Some(op) => self.fill(op, payload),
            None => self.tagged.mailboxes[context]
                .unexpected
                .push_back((envelope, Body::Here(SmallVec::from_slice(payload)))),
        }
    }

    pub(super) fn take_offer(&mut self, link: LinkId, header: Header, offer: Offer) {
        self.note_offer(link, offer);
        let envelope =
            Envelope { from: self.links[link].peer, tag: header.word, bytes: offer.len() };
        let context = header.key as usize % 2;
        match self.find_receive(context, envelope) {
            Some(op) => self.fetch(op, link, offer),
            None => self.tagged.mailboxes[context]
                .unexpected
                .push_back((envelope, Body::Offered(link, offer))),
        }
    }

    #[inline(always)]
    fn find_receive(&mut self, context: usize, envelope: Envelope) -> Option<OpId> {
        loop {
            let wanted = &mut self.tagged.mailboxes[context].wanted;
            let op = match wanted.iter().position(|wanted| wanted.filter.matches(&envelope))? {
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
