//! Which path a connection takes: packets if the peer is on another host or either end asks for them,
//! and otherwise shared memory.

use super::packet::requester::PacketRequester;
use super::packet::responder::PacketResponder;
use super::shm::peers::Reach;
use super::shm::responder::ShmResponder;
use super::shm::revoke::{begin_epoch, end_epoch};
use super::{AnyRequester, AnyResponder, Nic, Qp};
use crate::core::address::is_here;
use crate::core::data_path::{Caller, Responder};
use crate::limits::slot_of;
use crate::link::route::Route;
use crate::shm::sleep::Urgency;
use crate::sys::spin_lock::Backoff;
use crate::sys::{IpFields, out_of_resources};
use ferroce_driver::{
    Error, ErrorKind, Mtu, Path, QpAttributes, QpNumber, QpState, Result, Transport,
};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// How long connecting waits for a new peer process to answer. Requests wait for a slower peer.
const ATTACH_TIMEOUT: Duration = Duration::from_millis(250);
/// How often the progress thread then looks whether the peer has answered.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

enum PathKind {
    Shm,
    /// The peer's process is on this host, and has yet to say what it wants.
    Undecided,
    Packet(Arc<Route>),
}

/// How a QP will be connected by its step to RTR.
#[expect(clippy::large_enum_variant, reason = "a plan lives on the stack for one call")]
pub(crate) enum Plan {
    /// The step does not connect the QP.
    None,
    Shm {
        peer: QpNumber,
        responder: ShmResponder,
        is_decided: bool,
    },
    Packet(Arc<Route>),
}

pub(super) fn prepare(qp: &Qp, operation: &'static str, changes: &QpAttributes) -> Result<Plan> {
    let (Some(path), Some(peer)) = (&changes.path, changes.dest_qpn) else { return Ok(Plan::None) };
    let is_decided = match choose(qp, operation, (path, peer), ATTACH_TIMEOUT)? {
        PathKind::Packet(route) => return Ok(Plan::Packet(route)),
        kind => matches!(kind, PathKind::Shm),
    };
    let responder = ShmResponder::new(qp, changes.rq_psn.unwrap_or_default())
        .map_err(|error| out_of_resources(operation, "allocating shared memory", error))?;
    Ok(Plan::Shm { peer, responder, is_decided })
}

/// This also maps the peer's memory, so that the first request does not have to.
fn choose(
    qp: &Qp,
    operation: &'static str,
    (path, peer): (&Path, QpNumber),
    timeout: Duration,
) -> Result<PathKind> {
    let (from, mut route) = qp.device.check_path(operation, path)?;
    let to = route.dgid.to_ip();
    if to.is_multicast() {
        let cause = format_args!("dgid is {to}, a multicast group, which only UD can send to");
        return Err(Error::new(ErrorKind::InvalidInput, operation, cause));
    }
    if !qp.device.wants_packets() && is_here(operation, to)? {
        match attach(&qp.nic, peer, timeout) {
            Reach::Attached(process)
                if process.wants_packets(peer) || !process.has_qp(from, to, peer) => {}
            // Another user's soft NIC may have another address of this host.
            Reach::Absent(_) if to != from => {}
            Reach::Pending { .. } => return Ok(PathKind::Undecided),
            _ => return Ok(PathKind::Shm),
        }
    }
    if qp.transport == Transport::Rc {
        // Only RC slows down for a mark.
        route.traffic_class = IpFields::ecn_capable(route.traffic_class);
    }
    qp.device.route(operation, from, &route).map(PathKind::Packet)
}

/// The `max_dest_rd_atomic` and the `path_mtu` of a peer on this host that is connected to `qp`.
pub(crate) fn peer_attributes(qp: &Qp, peer: QpNumber) -> Option<(u8, Mtu)> {
    let Reach::Attached(process) = attach(&qp.nic, peer, Duration::ZERO) else { return None };
    let theirs = Some(&process.control().qp(peer).debug)
        .filter(|theirs| theirs.peer.load(Relaxed) == qp.number.0)?;
    Some((
        theirs.read_depth.load(Relaxed) as u8,
        Mtu::from_code(theirs.path_mtu.load(Relaxed) as u8)?,
    ))
}

fn attach(nic: &Nic, peer: QpNumber, timeout: Duration) -> Reach {
    let (mut backoff, start) = (Backoff::default(), Instant::now());
    loop {
        match nic.paths.shm.peers.reach(nic, slot_of(peer)) {
            Reach::Pending { since, .. } if since.min(start).elapsed() < timeout => backoff.pause(),
            reach => return reach,
        }
    }
}

pub(super) fn connect(qp: &Arc<Qp>, plan: Plan, attributes: &QpAttributes) {
    match plan {
        Plan::None => {}
        Plan::Packet(route) => use_packets(qp, route, attributes),
        Plan::Shm { peer, responder, is_decided } => {
            qp.with_responder(|place, target| {
                responder.publish(target, peer);
                *place = AnyResponder::Shm(responder);
            });
            begin_epoch(qp);
            if !is_decided {
                qp.nic.paths.undecided.lock().unwrap().push(Arc::downgrade(qp));
                qp.nic.notifier.request_progress(qp.send_cq.index, Urgency::Now);
            }
        }
    }
}

/// Sets up both halves of a connection by packets. No request may have gone through shared memory.
fn use_packets(qp: &Qp, route: Arc<Route>, attributes: &QpAttributes) {
    end_epoch(qp);
    qp.record.debug.peer_is_here.store((route.from() == route.to()).into(), Relaxed);
    qp.record.debug.has_packets.store(1, Relaxed);
    let requester = Box::new(PacketRequester::new(qp, attributes, route.clone()));
    let mut send_queue = qp.send_queue.lock();
    send_queue.requester = AnyRequester::Packet(requester);
    send_queue.outstanding.retry.reset();
    drop(send_queue);
    let responder = AnyResponder::Packet(Box::new(PacketResponder::new(qp, attributes, route)));
    qp.with_responder(|place, target| std::mem::replace(place, responder).reset(target));
    qp.path.has_packets.store(true, SeqCst);
    [&qp.send_cq, &qp.receive_cq].iter().for_each(|cq| cq.path.has_packets.store(true, Relaxed));
}

/// The progress thread's look at the connections whose peers had not answered. Says when to look again.
pub(crate) fn retry_undecided(nic: &Nic) -> Duration {
    let mut left = std::mem::take(&mut *nic.paths.undecided.lock().unwrap());
    left.retain(|qp| qp.upgrade().is_some_and(|qp| !try_to_decide(&qp)));
    let mut undecided = nic.paths.undecided.lock().unwrap();
    undecided.extend(left);
    if undecided.is_empty() { Duration::MAX } else { RETRY_INTERVAL }
}

/// Says whether the QP needs no further look.
fn try_to_decide(qp: &Arc<Qp>) -> bool {
    let Ok(attributes) = qp.attributes.try_lock() else { return false };
    let is_waiting = !qp.path.has_packets.load(SeqCst) && qp.state() != QpState::Reset;
    let Some(peer) = attributes.path.as_ref().zip(attributes.dest_qpn).filter(|_| is_waiting)
    else {
        return true;
    };
    match choose(qp, "connect the queue pair", peer, Duration::ZERO) {
        Ok(PathKind::Undecided) => return false,
        Ok(PathKind::Shm) => {}
        Ok(PathKind::Packet(route)) => {
            use_packets(qp, route, &attributes);
            qp.resume(Caller::Program);
        }
        Err(error) => tracing::warn!(%error),
    }
    true
}
