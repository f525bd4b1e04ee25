//! Making connections on first use, and closing them when a rank fails.
//!
//! The end that needs a connection repeats its [`Hello`] until the other end answers that it is
//! connected. Both ends may start at once: two endpoints and a lane identify a connection, so no
//! duplicate can arise.

use super::connection::{CQES_PER_CONNECTION, Connection, INLINE_BYTES, RECEIVE_DEPTH, SEND_DEPTH};
use super::flow::Flow;
use super::mapped_ring::Rings;
use super::message::MessageState;
use super::{ConnectionId, Engine};
use crate::control::Hello;
use crate::{Address, Result};
use ferroce::raw::QueuePair;
use ferroce::{CacheBypass, DeviceKind};
use std::collections::VecDeque;

impl Engine {
    /// Finds or creates the connection to `peer` on `lane`, and its primary. Neither need be ready.
    pub(crate) fn get_or_create_connection(
        &mut self,
        peer: Address,
        lane: usize,
    ) -> Result<ConnectionId> {
        let number = self.job.endpoint_number(peer)?;
        self.check(peer.rank)?;
        if let Some(&conn) = self.directory.get(&(number, lane)) {
            return Ok(conn);
        }
        let primary = if lane == 0 { None } else { Some(self.get_or_create_connection(peer, 0)?) };
        let id = ConnectionId(self.connections.len() as u32);
        let needed = (id.0 + 1) * CQES_PER_CONNECTION;
        if needed > self.cq.capacity() {
            let limit = self.job.pd.device().info().limits.cq_entries;
            self.cq.resize((2 * needed).min(limit).max(needed))?;
        }
        let mut qp = QueuePair::builder(&self.job.pd, &self.cq)
            .send_depth(SEND_DEPTH as u32)
            .receive_depth(if lane == 0 { RECEIVE_DEPTH as u32 } else { 1 })
            .inline_bytes(INLINE_BYTES as u32)
            // Message credits guarantee that every send finds a receive.
            .rnr_retry(0)
            .timeout(self.ack_timeout())
            .build()?;
        qp.init()?;
        let messages =
            if lane == 0 { MessageState::new(&self.job.pd)? } else { MessageState::default() };
        self.connections.push(Connection {
            qp: Some(qp),
            in_flight: VecDeque::with_capacity(SEND_DEPTH),
            bytes: 0,
            load: 0,
            peer,
            lane,
            is_connected: false,
            is_ready: false,
            is_scheduled: false,
            primary: primary.unwrap_or(id),
            ready_lanes: Vec::new(),
            transfers: VecDeque::new(),
            rendezvous_accumulate: None,
            partial_rts: None,
            bypass: CacheBypass::new(self.job.shortcuts),
            messages,
            flow: Flow::default(),
            rings: Rings::default(),
        });
        self.directory.insert((number, lane), id);
        self.repost_receives(id);
        Ok(id)
    }

    /// The queue pair's local ACK timeout, as the exponent in 4.096 µs × 2^n.
    ///
    /// An adapter acknowledges even if its host is stalled, so a short timeout is safe and recovers
    /// quickly from loss. The soft NIC acknowledges only while its process runs, so its 8 tries
    /// together must last as long as the job's failure timeout.
    fn ack_timeout(&self) -> u8 {
        match self.job.pd.device().info().kind {
            DeviceKind::Soft => {
                (self.job.failure_timeout.as_nanos() / 8 / 4096).ilog2().min(30) as u8 + 1
            }
            _ => 16,
        }
    }

    pub(crate) fn is_ready(&self, conn: ConnectionId) -> bool {
        self.connections[conn].is_ready
    }

    #[inline]
    pub(crate) fn ready_lane_count(&self, conn: ConnectionId) -> usize {
        self.connections[conn].ready_lanes.len()
    }

    /// Tells the peer this end's queue pair address, through the control plane.
    pub(crate) fn send_hello(&self, conn: ConnectionId, wants_answer: bool) {
        let Connection { qp: Some(qp), peer, lane, is_connected, .. } = &self.connections[conn]
        else {
            return;
        };
        let hello = Hello {
            from_endpoint: self.index as u8,
            to_endpoint: peer.endpoint as u8,
            lane: *lane as u8,
            is_connected: *is_connected,
            wants_answer,
            address: qp.address(),
        };
        self.control.send_hello(peer.rank, hello);
    }

    pub(super) fn on_hello(&mut self, rank: usize, hello: Hello) {
        let peer = Address { rank, endpoint: hello.from_endpoint.into() };
        if self.check(rank).and(self.job.endpoint_number(peer)).is_ok()
            && let Err(error) = self.accept_hello(peer, hello)
        {
            self.on_fatal_error(error);
        }
    }

    fn accept_hello(&mut self, peer: Address, hello: Hello) -> Result<()> {
        let id = self.get_or_create_connection(peer, hello.lane.into())?;
        let conn = &mut self.connections[id];
        if let (Some(qp), false) = (&mut conn.qp, conn.is_connected) {
            qp.connect(&hello.address)?;
            conn.is_connected = true;
        }
        // An endpoint's connection to itself is a single queue pair.
        if hello.is_connected || peer == (Address { rank: self.job.rank, endpoint: self.index }) {
            self.mark_ready(id);
        }
        if hello.wants_answer {
            self.send_hello(id, false);
        }
        Ok(())
    }

    /// Records that the peer's end is connected: the peer has said so, or has sent a message.
    #[cold]
    pub(super) fn mark_ready(&mut self, id: ConnectionId) {
        let Connection { peer, primary, .. } = self.connections[id];
        let Ok(number) = self.job.endpoint_number(peer) else { return };
        self.connections[id].is_ready = true;
        if id == primary {
            self.ready[number] = Some(id);
        }
        while let Some(&next) = self.directory.get(&(number, self.ready_lane_count(primary)))
            && self.is_ready(next)
        {
            self.connections[primary].ready_lanes.push(next);
        }
    }

    /// An RTS that names `count` lanes proves that the peer has connected those lanes.
    pub(super) fn mark_lanes_ready(&mut self, primary: ConnectionId, count: usize) {
        let Ok(number) = self.job.endpoint_number(self.connections[primary].peer) else { return };
        for lane in self.ready_lane_count(primary)..count {
            if let Some(&conn) = self.directory.get(&(number, lane)) {
                self.mark_ready(conn);
            }
        }
    }

    /// Closes every connection to `rank`. Afterwards none refers to an operation or accesses
    /// memory.
    pub(super) fn disconnect(&mut self, rank: usize) {
        let peer = &self.job.ranks[rank];
        self.ready[peer.first_endpoint..][..peer.endpoints].fill(None);
        for id in (0..self.connections.len() as u32).map(ConnectionId) {
            let conn = &mut self.connections[id];
            if conn.peer.rank == rank {
                // Unless the reset succeeds, the device or a stopped peer may still write to the
                // slots.
                let reset = ferroce::QpAttributes::to(ferroce::QpState::Reset);
                let is_done = conn.qp.take().is_none_or(|mut qp| qp.modify(&reset).is_ok());
                conn.transfers.clear();
                (conn.partial_rts, conn.flow, conn.rings) = Default::default();
                let slots = std::mem::take(&mut conn.messages).into_slots();
                slots.filter(|_| is_done).for_each(|slot| self.staging.give_back(slot));
                self.abort_all(id);
            }
        }
    }
}
