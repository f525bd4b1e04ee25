//! Address handles, and which way each datagram goes.

use super::Qp;
use super::step::{Step, Wait};
use crate::fault::{Cause, Fault};
use crate::limits::slot_of;
use crate::local::datagram::{self, is_hopeless};
use crate::nic::Nic;
use crate::nic::peer::Peer;
use crate::nic::peers::Reach;
use crate::opening::{Opening, is_here};
use crate::shared::layout::port_bit;
use crate::shared::sleep::Urgency;
use crate::spans::{Local, Spans};
use crate::wire::outbound::Batch;
use crate::wire::{endpoint, port};
use ferroce_driver::{Handle, NetworkHeader, Path, Psn, Result, SendRequest, Status};
use std::net::IpAddr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

const CREATE: &str = "create an address handle";
/// A Q_Key with this bit stands for the sender's own.
const OWN_QKEY: u32 = 1 << 31;

/// What an address handle knows.
pub(crate) struct Route {
    pd: u32,
    pub(crate) header: NetworkHeader,
    is_here: bool,
    /// On this host, it is made when a target first wants packets.
    wire: OnceLock<Arc<port::Route>>,
}

impl Route {
    pub(crate) fn new(nic: &Nic, opening: &Opening, pd: u32, path: &Path) -> Result<Self> {
        let (from, route) = opening.check_path(CREATE, path)?;
        let (is_here, wire) = (is_here(CREATE, route.dgid.to_ip())?, OnceLock::new());
        if !is_here || opening.wants_packets() || port_bit(from) == 0 {
            _ = wire.set(opening.route(nic, CREATE, from, &route)?);
        }
        let header = NetworkHeader { source: from.into(), route };
        Ok(Self { pd, header, is_here, wire })
    }

    pub(crate) fn handle(self: &Arc<Self>) -> Handle {
        Handle(Arc::as_ptr(self) as u64)
    }

    /// # Safety
    /// `handle` must be that of a live route.
    pub(super) unsafe fn share(handle: Handle) -> Arc<Self> {
        // SAFETY: the handle is the pointer of an `Arc` that is still held.
        unsafe {
            Arc::increment_strong_count(handle.0 as *const Self);
            Arc::from_raw(handle.0 as *const Self)
        }
    }
}

/// The sending side of a UD queue pair.
#[derive(Default)]
pub(super) struct Sender {
    pub(super) psn: u32,
    /// Where the last datagram on this host went.
    last_peer: Option<Arc<Peer>>,
    /// The packets that have not left yet.
    batch: Option<Box<Batch>>,
    /// When it asked for a port that is not open yet.
    asked_at: Option<Instant>,
}

/// Whether `process` has its port on `address` open. If not, its agent is asked to.
fn has_port(process: &Peer, address: IpAddr) -> bool {
    let (control, bit) = (process.control(), port_bit(address));
    let is_open = control.ports_open.load(Acquire) & bit == bit;
    if !is_open {
        control.ports_wanted.fetch_or(bit, Release);
        control.alarm.call(Urgency::Now, || process.bell.ring());
    }
    is_open
}

impl Sender {
    pub(super) fn next_psn(&self) -> Psn {
        Psn(self.psn & Psn::MAX.0)
    }

    /// # Safety
    /// `payload` must be the request's checked local side, and its address handle alive.
    pub(super) unsafe fn send(&mut self, qp: &Qp, request: &SendRequest, payload: &Spans) -> Step {
        // SAFETY: passed on from the caller.
        let step = unsafe { self.try_to_send(qp, request, payload) };
        let step = step.unwrap_or_else(|| {
            qp.record.sends.dropped.add(1);
            Step::Done(payload.len() as u32)
        });
        self.psn = self.psn.wrapping_add(matches!(step, Step::Done(_)).into());
        step
    }

    /// Gives `None` for a datagram that has nowhere to go.
    unsafe fn try_to_send(
        &mut self,
        qp: &Qp,
        request: &SendRequest,
        payload: &Spans,
    ) -> Option<Step> {
        let (handle, target, qkey) = request.destination();
        // SAFETY: passed on from the caller.
        let route = unsafe { &*(handle.0 as *const Route) };
        if route.pd != qp.scope.pd {
            return Some(Step::Fail(Fault::new(Status::LOCAL_OPERATION, Cause::ForeignAddress)));
        }
        if payload.len() > qp.opening.mtu().bytes() as usize {
            return Some(Step::Fail(Fault::new(Status::LOCAL_LENGTH, Cause::AboveMtu)));
        }
        let (nic, slot, qkey) =
            (&qp.nic, slot_of(target), if qkey & OWN_QKEY == 0 { qkey } else { qp.qkey() });
        let (from, to) = (route.header.source.to_ip(), route.header.route.dgid.to_ip());
        self.last_peer.take_if(|peer| peer.identity.slot != slot || !peer.is_alive());
        let wants_packets = qp.opening.wants_packets();
        // A process has its port open on an address that it was given, and elsewhere when asked.
        if route.is_here && self.last_peer.is_none() && (!wants_packets || port_bit(to) != 0) {
            match nic.peers.reach(nic, slot) {
                Reach::Attached(peer) => self.last_peer = Some(peer),
                Reach::Pending { since, process } if !is_hopeless(since, process) => {
                    return Some(Step::Wait(Wait::Busy));
                }
                _ if wants_packets || from != to => {}
                Reach::Absent(cause @ (Cause::NoDescriptors | Cause::NoAddressSpace)) => {
                    return Some(Step::Fail(Fault::new(Status::LOCAL_OPERATION, cause)));
                }
                _ => return None,
            }
        }
        let peer = self
            .last_peer
            .as_deref()
            .filter(|peer| route.is_here && peer.is_target(from, to, target));
        if let Some(peer) = peer
            && !wants_packets
            && peer.control().qp(target).face.wants_packets.load(Relaxed) == 0
        {
            // SAFETY: passed on from the caller.
            return unsafe { datagram::send(qp, peer, route, (request, payload), qkey) };
        }
        if !(has_port(&nic.this, from) & peer.is_none_or(|peer| has_port(peer, to))) {
            let since = *self.asked_at.get_or_insert_with(Instant::now);
            return (!is_hopeless(since, peer.and_then(|peer| peer.process)))
                .then_some(Step::Wait(Wait::Busy));
        }
        self.asked_at = None;
        if route.wire.get().is_none() {
            _ = route.wire.set(port::Route::new(
                nic.wire.open_port(from)?,
                &route.header.route,
                None,
            ));
        }
        let batch = self.batch.get_or_insert_with(|| nic.wire.lend_batch());
        let sink = &mut batch.to(&nic.wire, route.wire.get()?);
        // SAFETY: passed on from the caller.
        let sent =
            unsafe { endpoint::send_datagram(qp, (request, payload), (qkey, self.psn), sink) };
        Some(sent.map_or_else(Step::Fail, |()| Step::Done(payload.len() as u32)))
    }

    /// Ends a batch.
    #[inline]
    pub(super) fn leave(&mut self, nic: &Nic) {
        if let Some(batch) = self.batch.take() {
            nic.wire.return_batch(batch);
        }
    }
}
