//! The state changes that the program asks for.

use super::data_path::{Caller, DataPath, Requester, Responder};
use super::qp::Qp;
use ferroce_driver::{Access, Error, QpAttributes, QpState, Result, Transport, check_transition};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

const OPERATION: &str = "modify the queue pair";

impl<P: DataPath> Qp<P> {
    pub(crate) fn modify(self: &Arc<Self>, changes: &QpAttributes) -> Result<()> {
        self.nic.check_owner(OPERATION)?;
        let mut attributes = self.attributes.lock().unwrap();
        let from = self.state();
        let to = check_transition(self.transport, from, changes)?;
        self.device.info.check_attributes(attributes.port.unwrap_or(1), changes)?;
        if let Some(path) = &changes.path {
            self.device.check_path(OPERATION, path)?;
        }
        if self.transport == Transport::Ud {
            // Datagrams that have arrived meet the state and the Q_Key of that time.
            P::deliver_datagrams(&self.nic);
        }
        match to {
            QpState::Reset => {
                self.stop_peer("reset the queue pair")?;
                self.reset();
                *attributes = QpAttributes::default();
            }
            QpState::Error => {
                self.fail();
                P::acknowledge_all(self);
                self.send_queue.lock().resume(self, Caller::Program);
                self.shut_out_peer();
                self.receive_cq.serve_responders();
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
        let plan = P::prepare(self, OPERATION, to, changes)?;
        attributes.merge(changes);
        self.publish_attributes(attributes);
        if to == QpState::ReadyToSend && self.state() != QpState::Error {
            self.record.debug.recover();
        }
        self.send_queue.lock().configure(self, attributes, changes);
        self.with_responder(|responder, _| responder.configure(changes));
        // If the QP has failed meanwhile, the failure counts as having come after this step.
        if self.change_state(|state| state == from, to) {
            P::connect(self, plan, attributes);
            self.send_queue.lock().resume(self, Caller::Program);
        }
        Ok(())
    }

    fn publish_attributes(&self, attributes: &QpAttributes) {
        let mut access = attributes.access.unwrap_or_default() & Access::REMOTE;
        // The only rule of the responder's read depth. Requests beyond any other depth wait their turn.
        if attributes.max_dest_rd_atomic.unwrap_or(0) == 0 {
            access &= Access::REMOTE_WRITE;
        }
        self.access.store(access.bits(), Relaxed);
        self.qkey.store(attributes.qkey.unwrap_or(0), Relaxed);
        let (context, debug) = (&self.record.context, &self.record.debug);
        context.access.store(access.bits(), Relaxed);
        context.min_rnr_timer.store(attributes.min_rnr_timer.unwrap_or(0).into(), Relaxed);
        if let Some(route) = attributes.path.and_then(|path| path.global) {
            debug.set_peer_address(route.dgid.0);
        }
        debug.read_depth.store(attributes.max_dest_rd_atomic.unwrap_or(0).into(), Relaxed);
        debug.path_mtu.store(attributes.path_mtu.map_or(0, |mtu| mtu.code().into()), Relaxed);
        debug.peer.store(attributes.dest_qpn.map_or(0, |peer| peer.0), Relaxed);
    }

    /// Stops the peer's accesses. If one may still land, the QP fails.
    pub(crate) fn stop_peer(self: &Arc<Self>, operation: &'static str) -> Result<()> {
        if !self.shut_out_peer() {
            self.fail();
            return Err(Error::peer_stalled(operation));
        }
        Ok(())
    }

    /// Stops the peer's accesses. Says whether none can land any more.
    pub(super) fn shut_out_peer(&self) -> bool {
        P::refuse_peer(self);
        P::wait_for_peer(self)
    }

    /// Enters the reset state, discarding requests and their completions.
    pub(super) fn reset(self: &Arc<Self>) {
        self.change_state(|_| true, QpState::Reset);
        P::acknowledge_all(self);
        let mut send_queue = self.send_queue.lock();
        send_queue.clear(self);
        self.with_responder(|responder, target| {
            std::mem::take(responder).reset(target);
            target.discard_receives();
        });
        self.send_cq.purge(self.number);
        self.receive_cq.purge(self.number);
        self.record.sends.reset();
        self.record.receives.reset();
        self.record.debug.reset(self.record.sends.posted.load(Relaxed));
        drop(send_queue);
        P::disconnect(self);
    }

    pub(crate) fn query(self: &Arc<Self>) -> Result<QpAttributes> {
        self.nic.check_owner("query the queue pair")?;
        let mut attributes = *self.attributes.lock().unwrap();
        attributes.state = Some(self.state());
        attributes.sq_psn = attributes.sq_psn.map(|_| self.send_queue.lock().requester.next_psn());
        let expected = self.with_responder(|responder, _| responder.next_psn());
        attributes.rq_psn = expected.flatten().or(attributes.rq_psn);
        Ok(attributes)
    }
}
