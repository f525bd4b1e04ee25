//! All that is behind one endpoint: a completion queue, the links that complete on it, and the
//! state of its operations. Nothing here waits. Whoever holds the engine calls [`Engine::step`].

mod connect;
mod flow;
mod link;
mod locks;
mod message;
mod offer;
mod operations;
mod staging;
mod tagged;
mod target;
mod transfer;

pub(crate) use flow::Unsent;
pub(crate) use link::{INLINE_BYTES, LinkId, Ticket};
pub(crate) use message::{Header, Kind, PAYLOAD_BYTES, WINDOW_BYTES};
pub(crate) use operations::{Claim, FIRST_WINDOW, OpId, Outcome, SENT, UNBOUNDED};
pub(crate) use tagged::{Context, Filter};
pub(crate) use target::Hosted;
pub(crate) use transfer::Transfer;

use crate::control::{Control, Hello, Roster, Why};
use crate::memory::Share;
use crate::station::Bell;
use crate::{Error, ErrorKind};
use ferroce::raw::{CompletionQueue, WorkCompletion};
use ferroce::{Notify, Status};
use link::Link;
use std::collections::HashMap;
use std::sync::Arc;

/// The `wr_id` of the bell. Any other is a link's number, shifted left, and whether it is a receive.
pub(crate) const BELL: u64 = u64::MAX;

/// What other threads tell an engine.
pub(crate) enum Mail {
    Hello(usize, Hello),
    Failed(usize, Why),
    /// The token is to be held until the window's operations have ended.
    WindowDropped(u32, Arc<()>),
    RequestDropped(OpId),
    End(Error),
}

pub(crate) struct Engine {
    /// Its endpoint's.
    pub(crate) index: usize,
    pub(crate) lanes: usize,
    pub(crate) roster: Arc<Roster>,
    control: Arc<Control>,
    bell: Arc<Bell>,
    links: Vec<Link>,
    /// By the number of the peer's endpoint, and the lane.
    directory: HashMap<(usize, usize), LinkId>,
    /// The links of lane 0 that are ready, by the number of the peer's endpoint.
    pub(crate) ready: Box<[Option<LinkId>]>,
    /// Those of them that puts and gets take, by rank.
    pub(crate) near: Box<[Option<LinkId>]>,
    /// The links that need a look at the end of this step.
    touched: Vec<LinkId>,
    pub(crate) operations: operations::Operations,
    staging: staging::Staging,
    tagged: tagged::Tagged,
    pub(crate) target: target::Target,
    /// The locks that this endpoint holds, by window and rank.
    pub(crate) held_locks: Vec<(Arc<Share>, usize)>,
    /// How many collective calls it has started.
    pub(crate) collectives: usize,
    /// Failures that have yet to take effect.
    doomed: Vec<(usize, Error)>,
    /// By rank.
    failures: Box<[Option<Error>]>,
    /// The ranks that have failed, in the order of the news.
    failed: Vec<usize>,
    /// Why nothing works any more.
    end: Option<Error>,
    batch: [WorkCompletion; 32],
    cq: CompletionQueue,
}

impl Engine {
    /// The entries that its queue starts with. It grows with the links.
    pub(crate) const ENTRIES: u32 = 16 * link::ENTRIES;

    pub(crate) fn new(
        index: usize,
        lanes: usize,
        control: &Arc<Control>,
        cq: CompletionQueue,
        bell: Arc<Bell>,
    ) -> Self {
        let roster = control.roster.clone();
        let endpoints = roster.members.iter().map(|member| member.endpoints).sum();
        Self {
            index,
            lanes,
            control: control.clone(),
            bell,
            links: Vec::new(),
            directory: HashMap::new(),
            ready: vec![None; endpoints].into(),
            near: vec![None; roster.size()].into(),
            touched: Vec::new(),
            operations: operations::Operations::new(roster.size()),
            staging: staging::Staging::default(),
            tagged: tagged::Tagged::default(),
            target: target::Target::default(),
            held_locks: Vec::new(),
            collectives: 0,
            doomed: Vec::new(),
            failures: vec![None; roster.size()].into(),
            failed: Vec::new(),
            end: None,
            batch: [WorkCompletion::default(); 32],
            cq,
            roster,
        }
    }

    /// Does what can be done now, and says whether there was anything.
    #[inline]
    pub(crate) fn step(&mut self) -> bool {
        let found = self.poll() > 0;
        if !self.touched.is_empty() {
            self.attend();
        }
        if self.doomed.is_empty() {
            return found;
        }
        self.bury();
        true
    }

    #[inline(always)]
    fn poll(&mut self) -> usize {
        let count = self.cq.poll(&mut self.batch).unwrap_or_else(|error| {
            self.break_down(error.into());
            0
        });
        for index in 0..count {
            let WorkCompletion { wr_id, status, byte_len, .. } = self.batch[index];
            let link = LinkId((wr_id >> 1) as u32);
            match (status, wr_id & 1) {
                (Status::SUCCESS, 0) => self.landed(link),
                (Status::SUCCESS, _) => self.received(link, byte_len as usize),
                _ if wr_id == BELL => self.answer_bell(),
                _ => self.broke(link, self.batch[index]),
            }
        }
        count
    }

    fn attend(&mut self) {
        while let Some(link) = self.touched.pop() {
            self.links[link].is_touched = false;
            self.catch_up(link);
            self.pump(link);
        }
    }

    #[inline]
    fn touch(&mut self, link: LinkId) {
        if !std::mem::replace(&mut self.links[link].is_touched, true) {
            self.touched.push(link);
        }
    }

    /// Has the next completion notify the channel. A step must follow.
    pub(crate) fn arm(&mut self) {
        if let Err(error) = self.cq.arm(Notify::Any) {
            self.break_down(error.into());
        }
    }

    #[cold]
    fn answer_bell(&mut self) {
        self.bell.answer();
        self.read_mail();
    }

    /// Takes the mail, and runs no handler. Says whether a step must follow.
    pub(crate) fn read_mail(&mut self) -> bool {
        while let Some(mail) = self.bell.next_mail() {
            match mail {
                Mail::Hello(rank, hello) => self.greeted(rank, hello),
                Mail::Failed(rank, why) if rank != self.roster.rank => {
                    self.doomed.push((rank, why.error(rank)))
                }
                Mail::Failed(rank, why) => {
                    let cause = format_args!("the job has given this rank up: {}", why.error(rank));
                    self.doom_all(Error::new(ErrorKind::RankFailed, cause).blaming(rank));
                }
                Mail::WindowDropped(window, token) => self.operations.retire(window, token),
                Mail::RequestDropped(op) => self.operations.claim(op, Claim::Nobody),
                Mail::End(error) => self.doom_all(error),
            }
        }
        !self.doomed.is_empty()
    }

    /// Why `rank` cannot be reached any more.
    #[inline]
    pub(crate) fn check(&self, rank: usize) -> crate::Result<()> {
        match self.failures.get(rank) {
            Some(None) => Ok(()),
            Some(Some(error)) => Err(error.clone()),
            None => Err(Error::no_rank(rank, self.roster.size())),
        }
    }

    /// The first failure of any rank.
    pub(crate) fn check_all(&self) -> crate::Result<()> {
        self.failed.first().map_or(Ok(()), |rank| self.check(*rank))
    }

    /// Whether it has failed all its operations, and takes no more.
    pub(crate) fn has_ended(&self) -> bool {
        self.end.is_some() && self.doomed.is_empty()
    }

    #[cold]
    fn broke(&mut self, link: LinkId, completion: WorkCompletion) {
        let rank = self.links[link].peer.rank;
        if self.links[link].qp.is_some() && self.doomed.iter().all(|(other, _)| *other != rank) {
            let detail = self.cq.explain(&completion).map(|detail| format!("; {detail}"));
            let (broke, status) = (Why::Disconnected.error(rank), completion.status);
            let cause = format!("{broke}: {status}{}", detail.unwrap_or_default());
            self.doomed.push((rank, Error::new(ErrorKind::RankFailed, cause).blaming(rank)));
            self.control.accuse(rank, Why::Disconnected);
        }
    }

    /// The device has refused something that no caller waits for, so peers could wait for ever.
    #[cold]
    pub(crate) fn break_down(&mut self, error: Error) {
        if self.end.is_none() {
            self.control.accuse(self.roster.rank, Why::Broken);
            self.doom_all(error);
        }
    }

    fn doom_all(&mut self, error: Error) {
        if self.end.is_none() {
            self.doomed.extend((0..self.roster.size()).map(|rank| (rank, error.clone())));
            self.end = Some(error);
        }
    }

    /// Fails all that involves the doomed ranks.
    #[cold]
    fn bury(&mut self) {
        // What they sent before they died still counts.
        for _ in 0..self.cq.capacity().div_ceil(self.batch.len() as u32) {
            if self.poll() == 0 {
                break;
            }
        }
        for (rank, error) in std::mem::take(&mut self.doomed) {
            if self.failures[rank].is_none() {
                self.failures[rank] = Some(error.clone());
                self.failed.push(rank);
                self.disconnect(rank, &error);
                self.operations.fail_all(rank, &error);
                self.fail_receives(rank, &error);
                self.review_locks();
            }
        }
        if self.end.is_some() {
            // These may own a window, which owns this engine.
            self.held_locks.clear();
            self.target = target::Target::default();
        }
        self.attend();
    }

    pub(crate) fn connections(&self) -> usize {
        self.links.iter().filter(|link| link.qp.is_some()).count()
    }

    pub(crate) fn bytes_by_lane(&self) -> Vec<u64> {
        let of =
            |lane| self.links.iter().filter(|link| link.lane == lane).map(|link| link.bytes).sum();
        (0..self.lanes).map(of).collect()
    }
}
