//! The lock of each window at its target. Requests are served in the order of their arrival.

use super::{Engine, Header, Kind, LinkId, OpId};
use crate::{Error, ErrorKind};
use std::collections::VecDeque;

#[derive(Default)]
pub(super) struct Locked {
    /// One that fails stays here: it may have left its work half done.
    holders: Vec<LinkId>,
    is_exclusive: bool,
    /// Each with its operation, and whether it wants the lock for itself.
    waiters: VecDeque<(LinkId, u32, bool)>,
}

impl Engine {
    #[inline(never)]
    pub(super) fn serve_lock(&mut self, link: LinkId, header: Header) {
        let Some(Some(window)) = self.target.windows.get_mut(header.key as usize) else {
            return self.garbled(link);
        };
        if header.kind == Kind::Lock {
            window.lock.waiters.push_back((link, header.word as u32, header.code != 0));
        } else {
            window.lock.holders.retain(|holder| *holder != link);
            self.acknowledge(link);
        }
        self.review_lock(header.key as usize);
    }

    /// A rank has failed.
    pub(super) fn review_locks(&mut self) {
        (0..self.target.windows.len()).for_each(|window| self.review_lock(window));
    }

    fn review_lock(&mut self, window: usize) {
        while let Some(Locked { holders, is_exclusive, waiters }) =
            self.target.windows[window].as_mut().map(|window| &mut window.lock)
            && let Some(&(link, op, exclusive)) = waiters.front()
        {
            let has_failed = |link: LinkId| self.links[link].qp.is_none();
            let answer = if has_failed(link) {
                None
            } else if holders.is_empty() || !(exclusive || *is_exclusive) {
                holders.push(link);
                *is_exclusive = exclusive;
                Some(Header::new(Kind::Granted, op, 0))
            } else if let Some(&holder) = holders.iter().find(|holder| has_failed(**holder)) {
                Some(Header::new(Kind::Denied, op, self.links[holder].peer.rank as u64))
            } else {
                return;
            };
            waiters.pop_front();
            answer.into_iter().for_each(|answer| self.notify(link, answer));
        }
    }

    #[cold]
    pub(super) fn take_denial(&mut self, op: OpId, holder: usize) {
        let cause = format_args!("rank {holder} has failed while it held the lock");
        self.operations.spoil(op, Error::new(ErrorKind::RankFailed, cause).blaming(holder));
        self.operations.end_part(op);
    }
}
