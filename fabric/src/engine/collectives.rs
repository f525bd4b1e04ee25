//! The engine's record of collective calls: the latest call in each group, and the calls that some
//! member has abandoned.
//!
//! A rank whose call fails tells all members, through the control plane. Each member then fails the
//! same call, now or on entering the call, and discards the call's messages. So no member waits for
//! ever, and the group's next call starts afresh.

use super::Engine;
use crate::collective_call::{AbandonCause, Call, CallId, Signature};
use crate::control::{Notice, NoticeKind};
use crate::group::WHOLE_JOB;
use std::collections::HashMap;

/// An abandoned call is forgotten this many calls later, before the numbers of calls wrap around.
const REMEMBERED_CALLS: i64 = 1 << (CallId::NUMBER_BITS - 2);

/// Which rank has abandoned a call, and why.
#[derive(Clone, Copy)]
pub(crate) struct Abandonment {
    pub(crate) rank: usize,
    /// The signature of that rank's call.
    pub(crate) signature: Signature,
    pub(crate) cause: AbandonCause,
}

#[derive(Default)]
pub(crate) struct Collectives {
    /// The call that the endpoint is in, or else its latest call.
    pub(crate) current: Call,
    /// The latest call of the whole job, which is not in `latest` to save the look-up.
    latest_of_job: Call,
    /// The latest call of each other group, by the group's id.
    latest: HashMap<u64, Call>,
    abandoned: HashMap<CallId, Abandonment>,
}

impl Collectives {
    /// Numbers a new call of a group, and makes that call the current one.
    #[inline(always)]
    pub(crate) fn begin(&mut self, group: u64, signature: Signature) -> Call {
        let latest = match group {
            WHOLE_JOB => &mut self.latest_of_job,
            _ => (self.latest.entry(group))
                .or_insert(Call { id: CallId::before_first(group), signature }),
        };
        *latest = Call { id: latest.id.plus(1), signature };
        self.current = *latest;
        if !self.abandoned.is_empty() {
            self.abandoned.remove(&self.current.id.plus(-REMEMBERED_CALLS));
        }
        self.current
    }

    #[inline(always)]
    pub(crate) fn abandonment(&self, call: CallId) -> Option<&Abandonment> {
        if self.abandoned.is_empty() { None } else { self.abandoned.get(&call) }
    }

    /// The signature of this endpoint's call `id`, if that is the latest call of its group.
    fn signature_of(&self, id: CallId) -> Option<Signature> {
        let latest = self.latest.get(&id.group()).unwrap_or(&self.latest_of_job);
        (latest.id == id).then_some(latest.signature)
    }
}

impl Engine {
    /// Records that a call is abandoned, unless that is known, and discards the call's messages.
    pub(crate) fn abandon(&mut self, call: CallId, abandonment: Abandonment) {
        self.collectives.abandoned.entry(call).or_insert(abandonment);
        self.discard_unexpected(call);
    }

    /// Abandons a call of this endpoint, and tells the other members.
    pub(crate) fn abandon_and_tell(
        &mut self,
        call: Call,
        cause: AbandonCause,
        members: impl Iterator<Item = usize>,
    ) {
        let own = self.job.rank;
        self.abandon(call.id, Abandonment { rank: own, signature: call.signature, cause });
        for rank in members.filter(|rank| *rank != own) {
            self.notify(rank, call, NoticeKind::Abandoned(cause));
        }
    }

    /// Asks `rank` whether its call differs from the current one. Ranks whose calls differ may all
    /// be waiting, so that no message of theirs would show the difference.
    pub(super) fn compare_calls(&self, rank: usize) {
        self.notify(rank, self.collectives.current, NoticeKind::Waiting);
    }

    /// Asks `rank` why it has gone on to a later call. If that rank has abandoned the current call, the
    /// notice is on its way. Otherwise the rank answers that the calls differ.
    pub(super) fn ask_why_overtaken(&self, rank: usize) {
        self.notify(rank, self.collectives.current, NoticeKind::Overtaken);
    }

    fn notify(&self, rank: usize, call: Call, kind: NoticeKind) {
        self.control.send_notice(rank, Notice { endpoint: self.index as u8, call, kind });
    }

    pub(super) fn on_notice(&mut self, rank: usize, Notice { call, kind, .. }: Notice) {
        let own = self.collectives.signature_of(call.id).filter(|own| *own != call.signature);
        match (kind, own) {
            (NoticeKind::Abandoned(cause), _) => {
                self.abandon(call.id, Abandonment { rank, signature: call.signature, cause })
            }
            (NoticeKind::Waiting, Some(signature)) => {
                self.notify(rank, Call { signature, ..call }, NoticeKind::Differs)
            }
            // Only another rank's abandonment is sure to have been told to all members.
            (NoticeKind::Overtaken, _) => match self.collectives.abandonment(call.id) {
                Some(known) if known.rank != self.job.rank => {}
                Some(&Abandonment { signature, cause, .. }) => {
                    self.notify(rank, Call { signature, ..call }, NoticeKind::Abandoned(cause))
                }
                None => {
                    self.notify(rank, Call { signature: Signature(0), ..call }, NoticeKind::Differs)
                }
            },
            // The call that waits finds the record, and tells the other members.
            (NoticeKind::Differs, Some(signature)) => {
                let cause = AbandonCause::Differs(rank, call.signature);
                self.abandon(call.id, Abandonment { rank: self.job.rank, signature, cause })
            }
            (_, None) => {}
        }
    }
}
