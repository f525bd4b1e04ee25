//! State changes that the program asks for.

use super::Qp;
use super::way::Way;
use crate::completion::Driver;
use crate::local::datagram;
use crate::local::responder::Inbox;
use crate::local::visitors::{self, Visitor};
use crate::nic::out_of_resources;
use crate::shared::sleep::Urgency;
use crate::wire::endpoint;
use ferroce_driver::{Access, QpAttributes, QpState, Result, Transport, check_transition};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

const OPERATION: &str = "modify the queue pair";

impl Qp {
    pub(crate) fn modify(self: &Arc<Self>, changes: &QpAttributes) -> Result<()> {
        self.nic.check_owner(OPERATION)?;
        let mut attributes = self.attributes.lock().unwrap();
        let from = self.state();
        let to = check_transition(self.transport, from, changes)?;
        self.opening.info.check_attributes(attributes.port.unwrap_or(1), changes)?;
        if let Some(path) = &changes.path {
            self.opening.check_path(OPERATION, path)?;
        }
        if self.transport == Transport::Ud {
            // Datagrams that have arrived meet the state and the Q_Key of that time.
            datagram::sort(&self.nic);
        }
        match to {
            QpState::Reset => {
                if !self.shut_out_peer() {
                    self.fail();
                    return Err(visitors::stalled("reset the queue pair"));
                }
                self.clear();
                *attributes = QpAttributes::default();
            }
            QpState::Error => {
                self.fail();
                self.take_leave();
                self.sender.lock().resume(self, Driver::Program);
                self.shut_out_peer();
                self.receive_cq.settle();
            }
            _ => self.advance(from, to, &mut attributes, changes)?,
        }
        Ok(())
    }

    /// A step between two working states.
    fn advance(
        self: &Arc<Self>,
        from: QpState,
        to: QpState,
        attributes: &mut QpAttributes,
        changes: &QpAttributes,
    ) -> Result<()> {
        self.send_cq.check_usable(OPERATION)?;
        self.receive_cq.check_usable(OPERATION)?;
        if self.transport == Transport::Ud && to == QpState::ReadyToReceive {
            self.open_doors(OPERATION)?;
        }
        let way = self.choose_way(OPERATION, changes, true)?;
        let local_peer = changes.dest_qpn.filter(|_| !matches!(way, Way::Packets(_)));
        if let (Some(peer), Some(psn)) = (local_peer, changes.rq_psn) {
            let inbox = Inbox::new(self, psn)
                .map_err(|error| out_of_resources(OPERATION, "allocating shared memory", error))?;
            self.dest_qpn.store(peer.0 + 1, SeqCst);
            self.record.face.dest_qpn.store(peer.0, Relaxed);
            self.with_responder(|responder, _| responder.open(inbox));
        }
        attributes.merge(changes);
        self.show(attributes);
        if to == QpState::ReadyToSend && self.state() != QpState::Error {
            self.record.story.recover();
        }
        self.sender.lock().configure(attributes, changes);
        match way {
            Way::Packets(route) => self.take_packets(route, attributes),
            Way::Undecided => {
                self.nic.undecided.lock().unwrap().push(Arc::downgrade(self));
                self.nic.this.call_agent(self.send_cq.index, Urgency::Now);
            }
            Way::Local if self.has_packets.load(SeqCst) => self.with_responder(|responder, _| {
                responder
                    .answerer()
                    .into_iter()
                    .for_each(|(one, _)| one.responder.configure(changes));
            }),
            Way::Local => {}
        }

        // If it has failed meanwhile, that counts as having happened after this step.
        if self.change_state(|state| state == from, to) {
            if local_peer.is_some() {
                self.record.face.gate.store(self.nic.serial(), SeqCst);
                if self.state() == QpState::Error {
                    self.close_gate();
                }
            }
            self.sender.lock().resume(self, Driver::Program);
        }
        Ok(())
    }

    fn show(&self, attributes: &QpAttributes) {
        let mut access = attributes.access.unwrap_or_default() & Access::REMOTE;
        if attributes.max_dest_rd_atomic.unwrap_or(0) == 0 {
            access &= Access::REMOTE_WRITE;
        }
        self.access.store(access.bits(), Relaxed);
        self.qkey.store(attributes.qkey.unwrap_or(0), Relaxed);
        let face = &self.record.face;
        face.access.store(access.bits(), Relaxed);
        face.min_rnr_timer.store(attributes.min_rnr_timer.unwrap_or(0).into(), Relaxed);
        if let Some(route) = attributes.path.and_then(|path| path.global) {
            self.record.story.set_peer_address(route.dgid.0);
        }
        self.record.story.peer.store(attributes.dest_qpn.map_or(0, |peer| peer.0), Relaxed);
    }

    fn take_leave(self: &Arc<Self>) {
        if self.has_packets.load(SeqCst) {
            endpoint::take_leave(self);
        }
    }

    /// Closes the gate and waits for the peer to leave. Says whether no access of its can land.
    pub(super) fn shut_out_peer(&self) -> bool {
        self.close_gate();
        Visitor::of(self).is_none_or(|visitor| visitor.wait_until_gone(None))
    }

    /// Enters the reset state, discarding requests and their completions.
    pub(super) fn clear(self: &Arc<Self>) {
        self.change_state(|_| true, QpState::Reset);
        self.take_leave();
        self.has_packets.store(false, SeqCst);
        let mut sender = self.sender.lock();
        sender.clear();
        self.with_responder(|responder, entries| responder.clear(entries));
        for cq in [&self.send_cq, &self.receive_cq] {
            cq.with(|inner| inner.entries.purge(self.number));
        }
        self.record.sends.reset();
        self.record.receives.reset();
        self.record.story.reset(self.record.sends.posted.load(Relaxed));
        drop(sender);
        self.dest_qpn.store(0, SeqCst);
        self.nic.retired.sweep();
    }

    pub(crate) fn query(self: &Arc<Self>) -> Result<QpAttributes> {
        self.nic.check_owner("query the queue pair")?;
        let mut attributes = *self.attributes.lock().unwrap();
        attributes.state = Some(self.state());
        attributes.sq_psn = attributes.sq_psn.map(|_| self.sender.lock().next_psn(self.transport));
        attributes.rq_psn =
            self.with_responder(|responder, _| responder.next_psn()).or(attributes.rq_psn);
        Ok(attributes)
    }
}
