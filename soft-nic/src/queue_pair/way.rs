//! Which data path a connection takes: packets if the peer is on another host or either end asks
//! for them, and else the local one.

use super::Qp;
use crate::completion::Driver;
use crate::limits::slot_of;
use crate::nic::Nic;
use crate::nic::peers::Reach;
use crate::opening::is_here;
use crate::roce::requester::Requester;
use crate::roce::responder::Responder;
use crate::spin_lock::Backoff;
use crate::wire::endpoint::Answerer;
use crate::wire::port::Route;
use ferroce_driver::{
    Error, ErrorKind, Gid, Mtu, QpAttributes, QpNumber, QpState, Result, Transport,
};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// How long connecting waits for a new peer process to answer. Requests wait for a slower one.
const ATTACH_PATIENCE: Duration = Duration::from_millis(250);
/// How often the agent then looks whether it has.
const RECONSIDER: Duration = Duration::from_millis(20);

pub(super) enum Way {
    Local,
    /// The peer's process is on this host, and has yet to say what it wants.
    Undecided,
    Packets(Arc<Route>),
}

impl Qp {
    /// The way for a step to RTR. It maps the peer's process, so that is done when a request comes.
    pub(super) fn choose_way(
        &self,
        operation: &'static str,
        changes: &QpAttributes,
        patient: bool,
    ) -> Result<Way> {
        let (Some(path), Some(peer)) = (&changes.path, changes.dest_qpn) else {
            return Ok(Way::Local);
        };
        let (from, route) = self.opening.check_path(operation, path)?;
        let to = route.dgid.to_ip();
        if to.is_multicast() {
            let cause = format_args!("dgid is {to}, a multicast group, which only UD can send to");
            return Err(Error::new(ErrorKind::InvalidInput, operation, cause));
        }
        if !self.opening.wants_packets() && is_here(operation, to)? {
            match self.attach(peer, if patient { ATTACH_PATIENCE } else { Duration::ZERO }) {
                Reach::Attached(process)
                    if process.control().qp(peer).face.wants_packets.load(Relaxed) != 0
                        || !process.is_target(from, to, peer) => {}
                // Another user's soft NIC may have another address of this host.
                Reach::Absent(_) if to != from => {}
                Reach::Pending { .. } => return Ok(Way::Undecided),
                _ => return Ok(Way::Local),
            }
        }
        self.opening.route(&self.nic, operation, from, &route).map(Way::Packets)
    }

    fn attach(&self, peer: QpNumber, patience: Duration) -> Reach {
        let (mut backoff, start) = (Backoff::default(), Instant::now());
        loop {
            match self.nic.peers.reach(&self.nic, slot_of(peer)) {
                Reach::Pending { since, .. } if since.min(start).elapsed() < patience => {
                    backoff.pause()
                }
                reach => return reach,
            }
        }
    }

    /// Sets up both halves of a connection by packets. No request may have gone the local way.
    pub(super) fn take_packets(self: &Arc<Self>, route: Arc<Route>, attributes: &QpAttributes) {
        self.close_gate();
        let story = &self.record.story;
        story.peer_is_here.store((route.envelope.from == route.envelope.to).into(), Relaxed);
        story.has_packets.store(1, Relaxed);
        let window = route.port.window(attributes.path_mtu.unwrap_or(Mtu::B4096));
        let requester =
            Requester::new(self.transport, self.capacity.send_depth, window, Instant::now());
        self.sender.lock().take_packets(requester, route.clone(), attributes);
        let answerer = Answerer::new(Responder::new(self.transport, attributes), route);
        self.with_responder(|responder, _| responder.take_packets(answerer));
        self.has_packets.store(true, SeqCst);
        [&self.send_cq, &self.receive_cq].iter().for_each(|cq| cq.has_packets.store(true, Relaxed));
    }

    /// Opens the ports at which a UD queue pair's datagrams may come as packets.
    pub(super) fn open_doors(&self, operation: &'static str) -> Result<()> {
        for (address, is_optional) in self.opening.doors() {
            match self.nic.wire.port(&self.nic, operation, address) {
                Ok(port) => port.report_marks(),
                Err(error) if !is_optional => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    pub(crate) fn set_multicast(self: &Arc<Self>, group: Gid, is_member: bool) -> Result<()> {
        let operation = ferroce_driver::check_multicast(self.transport, group, is_member)?;
        self.nic.check_owner(operation)?;
        let (wire, group) = (&self.nic.wire, group.to_ip());
        if !is_member {
            return wire
                .leave(self, Some(group))
                .then_some(())
                .ok_or_else(|| Error::not_a_member(operation, group));
        }
        let is_alike = |address: &&IpAddr| address.is_ipv4() == group.is_ipv4();
        let address =
            self.opening.addresses().iter().find(is_alike).expect("loopback has both versions");
        wire.join(operation, self, wire.port(&self.nic, operation, *address)?, group)
    }
}

/// The agent's look at the connections whose peers had not answered. Says when to look again.
pub(crate) fn reconsider(nic: &Nic) -> Duration {
    let undecided = std::mem::take(&mut *nic.undecided.lock().unwrap());
    let is_undecided = |qp: &Arc<Qp>| {
        let Ok(attributes) = qp.attributes.try_lock() else { return true };
        if qp.transport == Transport::Ud
            || qp.has_packets.load(SeqCst)
            || qp.state() == QpState::Reset
        {
            return false;
        }
        match qp.choose_way("connect the queue pair", &attributes, false) {
            Ok(Way::Undecided) => return true,
            Ok(Way::Local) => {}
            Ok(Way::Packets(route)) => {
                qp.take_packets(route, &attributes);
                qp.resume(Driver::Program);
            }
            Err(error) => tracing::warn!(%error),
        }
        false
    };
    let left: Vec<_> = undecided
        .into_iter()
        .filter(|qp| qp.upgrade().is_some_and(|qp| is_undecided(&qp)))
        .collect();
    let mut undecided = nic.undecided.lock().unwrap();
    undecided.extend(left);
    if undecided.is_empty() { Duration::MAX } else { RECONSIDER }
}
