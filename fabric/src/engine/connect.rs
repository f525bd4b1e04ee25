//! Making links on first use, and taking them down.
//!
//! The end that needs a link repeats its hello until the other says that it is connected. Both may
//! start at once: a link is named by its two endpoints and its lane, so there is only ever one.

use super::flow::Flow;
use super::link::{ENTRIES, INLINE_BYTES, Link, RECEIVE_DEPTH, SEND_DEPTH};
use super::message::Conversation;
use super::{Engine, LinkId};
use crate::control::Hello;
use crate::station::Bell;
use crate::{Address, Error, Result};
use ferroce::DeviceKind;
use ferroce::raw::QueuePair;
use std::collections::VecDeque;

impl Engine {
    /// Finds or makes the link, which need not be ready. That of lane 0 must be there before others.
    pub(crate) fn link(&mut self, peer: Address, lane: usize) -> Result<LinkId> {
        let number = self.roster.number(peer)?;
        self.check(peer.rank)?;
        if let Some(&link) = self.directory.get(&(number, lane)) {
            return Ok(link);
        }
        let first = if lane == 0 { None } else { Some(self.link(peer, 0)?) };
        let id = LinkId(self.links.len() as u32);
        let needed = (id.0 + 1) * ENTRIES + Bell::DEPTH;
        if needed > self.cq.capacity() {
            let most = self.roster.pd.device().info().limits.cq_entries;
            self.cq.resize((2 * needed).min(most).max(needed))?;
        }
        let mut qp = QueuePair::builder(&self.roster.pd, &self.cq)
            .send_depth(SEND_DEPTH as u32)
            .receive_depth(if lane == 0 { RECEIVE_DEPTH as u32 } else { 1 })
            .inline_bytes(INLINE_BYTES as u32)
            // Credits see to it that every message finds a receive.
            .rnr_retry(0)
            .timeout(self.ack_timeout())
            .build()?;
        qp.init()?;
        let talk =
            if lane == 0 { Conversation::new(&self.roster.pd)? } else { Conversation::default() };
        self.links.push(Link {
            qp: Some(qp),
            flights: VecDeque::with_capacity(SEND_DEPTH),
            landed: 0,
            bytes: 0,
            load: 0,
            peer,
            lane,
            is_connected: false,
            is_ready: false,
            is_touched: false,
            first: first.unwrap_or(id),
            stripes: Vec::new(),
            transfers: VecDeque::new(),
            pulled: None,
            unfilled: None,
            talk,
            flow: Flow::default(),
        });
        self.directory.insert((number, lane), id);
        self.replenish(id);
        Ok(id)
    }

    /// An adapter answers whatever its host does, and needs a short timeout to recover from loss.
    /// The soft NIC does not, and is as slow as its process: its 8 tries get the job's patience.
    fn ack_timeout(&self) -> u8 {
        match self.roster.pd.device().info().kind {
            DeviceKind::Soft => {
                (self.roster.patience.as_nanos() / 8 / 4096).ilog2().min(30) as u8 + 1
            }
            _ => 16,
        }
    }

    pub(crate) fn is_ready(&self, link: LinkId) -> bool {
        self.links[link].is_ready
    }

    #[inline]
    pub(crate) fn stripes(&self, link: LinkId) -> usize {
        self.links[link].stripes.len()
    }

    pub(crate) fn greet(&self, link: LinkId, wants_answer: bool) {
        let Link { qp: Some(qp), peer, lane, is_connected, .. } = &self.links[link] else { return };
        let hello = Hello {
            from_endpoint: self.index as u8,
            to_endpoint: peer.endpoint as u8,
            lane: *lane as u8,
            is_connected: *is_connected,
            wants_answer,
            address: qp.address(),
        };
        self.control.greet(peer.rank, hello);
    }

    pub(super) fn greeted(&mut self, rank: usize, hello: Hello) {
        let peer = Address { rank, endpoint: hello.from_endpoint.into() };
        if self.check(rank).and(self.roster.number(peer)).is_ok()
            && let Err(error) = self.answer(peer, hello)
        {
            self.break_down(error);
        }
    }

    fn answer(&mut self, peer: Address, hello: Hello) -> Result<()> {
        let id = self.link(peer, hello.lane.into())?;
        let link = &mut self.links[id];
        if let (Some(qp), false) = (&mut link.qp, link.is_connected) {
            qp.connect(&hello.address)?;
            link.is_connected = true;
        }
        // An endpoint's link to itself is one queue pair.
        if hello.is_connected || peer == (Address { rank: self.roster.rank, endpoint: self.index })
        {
            self.note_ready(id);
        }
        if hello.wants_answer {
            self.greet(id, false);
        }
        Ok(())
    }

    /// The peer's end is connected: it has said so, or has used it.
    #[cold]
    pub(super) fn note_ready(&mut self, id: LinkId) {
        let Link { peer, first, .. } = self.links[id];
        let Ok(number) = self.roster.number(peer) else { return };
        self.links[id].is_ready = true;
        if id == first {
            self.ready[number] = Some(id);
            if peer.endpoint == self.index % self.roster.members[peer.rank].endpoints {
                self.near[peer.rank] = Some(id);
            }
        }
        while let Some(&next) = self.directory.get(&(number, self.stripes(first)))
            && self.is_ready(next)
        {
            self.links[first].stripes.push(next);
        }
    }

    /// The peer has offered a message over so many lanes, so it has connected them.
    pub(super) fn note_stripes(&mut self, first: LinkId, count: usize) {
        let Ok(number) = self.roster.number(self.links[first].peer) else { return };
        for lane in self.stripes(first)..count {
            if let Some(&link) = self.directory.get(&(number, lane)) {
                self.note_ready(link);
            }
        }
    }

    /// Afterwards nothing of these links refers to an operation, or touches memory.
    pub(super) fn disconnect(&mut self, rank: usize, error: &Error) {
        let member = &self.roster.members[rank];
        self.ready[member.first_endpoint..][..member.endpoints].fill(None);
        self.near[rank] = None;
        for id in (0..self.links.len() as u32).map(LinkId) {
            let link = &mut self.links[id];
            if link.peer.rank == rank {
                // Otherwise the device, or a peer that is stopped, may still write to the slots.
                let reset = ferroce::QpAttributes::to(ferroce::QpState::Reset);
                let is_done = link.qp.take().is_none_or(|mut qp| qp.modify(&reset).is_ok());
                link.transfers.clear();
                (link.unfilled, link.flow) = (None, Flow::default());
                let slots = std::mem::take(&mut link.talk).into_slots();
                slots.filter(|_| is_done).for_each(|slot| self.staging.give_back(slot));
                self.ground(id, error);
            }
        }
    }
}
