//! Says what a call waits for. The same words go into the error of a call whose deadline has passed,
//! and into the status that `ferroce explain` reads.

use super::operations::Operation;
use super::{ConnectionId, Engine, FIRST_WINDOW, Filter, OpId, Recipient, UNBOUNDED_GROUP};
use crate::Error;
use crate::completion::CounterState;
use crate::group::WHOLE_JOB;
use crate::status::{Blocker, EndpointStatus, Wait};
use std::time::{Duration, Instant};

/// The limit on the waits of an endpoint's calls.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    /// Each call may wait for this long.
    PerCall(Duration),
    /// The calls share this deadline. `None` is too far away for an `Instant`.
    Until(Option<Instant>),
}

/// What a call waits for.
#[derive(Clone, Copy)]
pub(crate) enum Awaited<'a> {
    /// The peer's answer to the hello of this connection.
    Connection(ConnectionId),
    /// A credit, or room in a queue, for a request to this rank.
    Room(usize),
    Message(Filter),
    /// This rank's part in the current collective call.
    Collective(usize),
    /// The reason why this rank has gone on from the current collective call to a later one.
    Reason(usize),
    /// The lock of this window at this rank.
    Lock(u32, usize),
    Operation(OpId),
    /// The operations on this window, at one rank or at all.
    Flush(u32, Option<usize>),
    /// The operations of the innermost scope.
    Scope,
    Counter(&'a CounterState),
    /// Any operation that reports to the endpoint's queue.
    Queue,
    /// The operations that complete whatever the peers' programs do.
    Quiescence,
    /// The operations of this rank's other endpoints on a window that is to be freed.
    OtherEndpoints,
}

impl Awaited<'_> {
    /// When the wait first [reminds](Engine::remind) its peer.
    pub(crate) fn first_reminder(self) -> Option<Duration> {
        match self {
            Self::Connection(_) | Self::Reason(_) => Some(Duration::from_millis(10)),
            Self::Collective(_) => Some(Duration::from_millis(100)),
            _ => None,
        }
    }
}

impl Engine {
    /// Repeats the datagram that a long wait depends on.
    pub(crate) fn remind(&self, awaited: Awaited<'_>) {
        match awaited {
            Awaited::Connection(conn) => self.send_hello(conn, true),
            Awaited::Collective(rank) => self.compare_calls(rank),
            Awaited::Reason(rank) => self.ask_why_overtaken(rank),
            _ => {}
        }
    }

    /// The error of a call whose deadline has passed.
    #[cold]
    pub(crate) fn timed_out(&self, awaited: Awaited<'_>) -> Error {
        let (blocker, text) = self.describe(awaited);
        let error = Error::timed_out(text);
        blocker.rank().into_iter().fold(error, Error::with_rank)
    }

    /// Publishes the endpoint's status, if the device shows that to tools.
    pub(crate) fn publish_status(&self, wait: Option<Awaited<'_>>) {
        let Some(note) = &self.note else { return };
        let wait = wait.map(|awaited| {
            let (blocker, text) = self.describe(awaited);
            let held = self.held_locks.iter().take(EndpointStatus::LISTED_LOCKS);
            let held_locks = held.map(|held| (held.window, held.rank)).collect();
            Wait { serial: self.wait_serial, blocker, held_locks, text }
        });
        let (job, rank, size) = (self.job.shared_id, self.job.rank, self.job.size());
        note.set(&EndpointStatus { job, rank, size, endpoint: self.index, wait }.to_string());
    }

    /// What can end the wait, and the words that complete "waits for ...".
    fn describe(&self, awaited: Awaited<'_>) -> (Blocker, String) {
        match awaited {
            Awaited::Connection(conn) => {
                let rank = self.connections[conn].peer.rank;
                (Blocker::Progress(rank), format!("rank {rank} to accept a connection"))
            }
            Awaited::Room(rank) => {
                (Blocker::Progress(rank), format!("rank {rank} to take earlier requests"))
            }
            Awaited::Message(Filter { rank, tag }) => {
                let from = rank.map_or("any rank".to_owned(), |rank| format!("rank {rank}"));
                let tag = tag.map_or("any tag".to_owned(), |tag| format!("tag {tag}"));
                let blocker = rank.map_or(Blocker::AnyProgram, Blocker::Program);
                (blocker, format!("a message from {from} with {tag}"))
            }
            Awaited::Collective(rank) | Awaited::Reason(rank) => {
                let call = self.collectives.current;
                let group = if call.id.group() == WHOLE_JOB { "the job" } else { "a group" };
                let (signature, number) = (call.signature, call.id.number());
                let text = format!("rank {rank} in {signature}, collective {number} of {group}");
                (Blocker::Program(rank), text)
            }
            Awaited::Lock(window, rank) => {
                let text = format!("the lock of window {} at rank {rank}", window - FIRST_WINDOW);
                (Blocker::Lock(window, rank), text)
            }
            Awaited::Operation(op) => self.describe_operation(op),
            Awaited::Flush(window, rank) => self.describe_first(|operation| {
                operation.group == window && rank.is_none_or(|rank| rank == operation.rank)
            }),
            Awaited::Scope => self.describe_first(|operation| {
                operation.scope as usize == self.operations.scopes.len()
            }),
            Awaited::Counter(counter) => self.describe_first(|operation| {
                matches!(&operation.recipient, Recipient::Counter(its) if std::ptr::eq(&**its, counter))
            }),
            Awaited::Queue => {
                self.describe_first(|operation| matches!(operation.recipient, Recipient::Queue(_)))
            }
            Awaited::Quiescence => {
                self.describe_first(|operation| operation.group != UNBOUNDED_GROUP)
            }
            Awaited::OtherEndpoints => {
                let text = "the operations of this rank's other endpoints on the window";
                (Blocker::Progress(self.job.rank), text.to_owned())
            }
        }
    }

    /// Describes a wait for several operations by one of those operations.
    fn describe_first(&self, is_awaited: impl Fn(&Operation) -> bool) -> (Blocker, String) {
        let mut awaited =
            self.operations.unfinished().filter(|op| is_awaited(&self.operations[*op]));
        let Some((blocker, text)) = awaited.next().map(|op| self.describe_operation(op)) else {
            return (Blocker::Nobody, "a completion, with no operation outstanding".to_owned());
        };
        match awaited.count() {
            0 => (blocker, text),
            more => (blocker, format!("{text}, and {more} more")),
        }
    }

    fn describe_operation(&self, op: OpId) -> (Blocker, String) {
        if let Some(filter) = self.tagged.filter_of(op) {
            return self.describe(Awaited::Message(filter));
        }
        let &Operation { rank, name, group, tag, ref outcome, .. } = &self.operations[op];
        match (group, outcome.envelope) {
            (UNBOUNDED_GROUP, Some(envelope)) => {
                let text = format!("the data of rank {rank}'s message with tag {}", envelope.tag);
                (Blocker::Progress(rank), text)
            }
            (UNBOUNDED_GROUP, None) => {
                (Blocker::Program(rank), format!("rank {rank} to receive a message with tag {tag}"))
            }
            _ => (Blocker::Progress(rank), format!("rank {rank} to complete a request to {name}")),
        }
    }
}
