//! Which path each datagram takes: address handles, multicast groups, and the requester of a UD QP.

use super::packet::datagram::DatagramBatch;
use super::shm::datagram::{self as shm, has_waited_too_long};
use super::shm::peer::Peer;
use super::shm::peers::Reach;
use super::{Address, OpenDevice, Outstanding, Paths, Qp};
use crate::core::address::is_here;
use crate::core::data_path::{Caller, Progress, Requester, Step, Wait};
use crate::core::key_user::KeyUser;
use crate::core::wqe::Wqe;
use crate::limits::slot_of;
use crate::link::route::Route;
use crate::shm::layout::port_bit;
use crate::shm::sleep::Urgency;
use crate::wc_error::{Cause, WcError};
use ferroce_driver::{
    Error, ErrorKind, Gid, NetworkHeader, Path, Psn, QpAttributes, Result, Status,
};
use std::net::IpAddr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

pub(crate) struct AddressPath {
    /// Whether the destination is on this host.
    is_here: bool,
    /// For a destination on this host, the route is made when a QP there first wants packets.
    route: OnceLock<Arc<Route>>,
}

pub(crate) fn new_address(device: &OpenDevice, pd: u32, path: &Path) -> Result<Address> {
    const CREATE: &str = "create an address handle";
    let (from, to) = device.check_path(CREATE, path)?;
    let (is_here, route) = (is_here(CREATE, to.dgid.to_ip())?, OnceLock::new());
    if !is_here || device.wants_packets() || port_bit(from) == 0 {
        _ = route.set(device.route(CREATE, from, &to)?);
    }
    let header = NetworkHeader { source: from.into(), route: to };
    Ok(Address { pd, header, path: AddressPath { is_here, route } })
}

/// Opens the ports at which a UD QP's datagrams may come as packets.
pub(super) fn open_ports(qp: &Qp, operation: &'static str) -> Result<()> {
    for (address, is_optional) in qp.device.listening_addresses() {
        match qp.nic.paths.packet.port(&qp.nic, operation, address) {
            Ok(port) => port.report_hop_limits(),
            Err(error) if !is_optional => return Err(error),
            Err(_) => {}
        }
    }
    Ok(())
}

impl Qp {
    /// Multicast always goes as packets.
    pub(crate) fn set_multicast(self: &Arc<Self>, group: Gid, is_member: bool) -> Result<()> {
        let operation = ferroce_driver::check_multicast(self.transport, group, is_member)?;
        self.nic.check_owner(operation)?;
        let (path, group) = (&self.nic.paths.packet, group.to_ip());
        if !is_member {
            let was_member = path.leave_groups(self, Some(group));
            return if was_member { Ok(()) } else { Err(Error::not_a_member(operation, group)) };
        }
        let is_alike = |address: &&IpAddr| address.is_ipv4() == group.is_ipv4();
        let address = self.device.addresses().iter().find(is_alike).ok_or_else(|| {
            let cause = format_args!(
                "{} has no address of the IP version of {group}",
                self.device.info.name
            );
            Error::new(ErrorKind::AddressMismatch, operation, cause)
        })?;
        path.join_group(operation, self, path.port(&self.nic, operation, *address)?, group)
    }
}

#[derive(Default)]
pub(crate) struct DatagramRequester {
    psn: u32,
    /// The process that the last datagram on this host went to.
    last_peer: Option<Arc<Peer>>,
    packets: DatagramBatch,
    /// Since when a datagram has waited for a port to open.
    awaits_port_since: Option<Instant>,
}

/// Whether `process` has its port on `address` open. If not, its progress thread is asked to open it.
fn has_port(process: &Peer, address: IpAddr) -> bool {
    let (control, bit) = (process.control(), port_bit(address));
    let is_open = control.ports_open.load(Acquire) & bit == bit;
    if !is_open {
        control.ports_wanted.fetch_or(bit, Release);
        process.notifier.wake_progress_thread(Urgency::Now);
    }
    is_open
}

impl DatagramRequester {
    pub(super) fn send(&mut self, qp: &Qp, wqe: Wqe<'_>, to: (&Address, u32)) -> Step {
        let step = self.try_to_send(qp, wqe, to).unwrap_or_else(|| {
            qp.record.sends.dropped.add(1);
            Step::Done
        });
        self.psn = self.psn.wrapping_add((step == Step::Done).into());
        step
    }

    /// Gives `None` for a datagram that has nowhere to go.
    fn try_to_send(
        &mut self,
        qp: &Qp,
        wqe: Wqe<'_>,
        (address, qkey): (&Address, u32),
    ) -> Option<Step> {
        let (nic, target, AddressPath { is_here, route }) =
            (&qp.nic, wqe.request.destination().1, &address.path);
        let (from, to) = (address.header.source.to_ip(), address.header.route.dgid.to_ip());
        let (slot, wants_packets) = (slot_of(target), qp.device.wants_packets());
        self.last_peer.take_if(|peer| peer.identity.slot != slot || !peer.is_alive());
        // A process has its port open on an address that it was given, and elsewhere only when asked.
        if *is_here && self.last_peer.is_none() && (!wants_packets || port_bit(to) != 0) {
            match nic.paths.shm.peers.reach(nic, slot) {
                Reach::Attached(peer) => self.last_peer = Some(peer),
                Reach::Pending { since, process } if !has_waited_too_long(since, process) => {
                    return Some(Step::Wait(Wait::Busy));
                }
                _ if wants_packets || from != to => {}
                Reach::Absent(cause @ (Cause::NoDescriptors | Cause::NoAddressSpace)) => {
                    return Some(Step::Fail(WcError::new(Status::LOCAL_OPERATION, cause)));
                }
                _ => return None,
            }
        }
        let peer =
            self.last_peer.as_deref().filter(|peer| *is_here && peer.has_qp(from, to, target));
        if let Some(peer) = peer.filter(|peer| !wants_packets && !peer.wants_packets(target)) {
            return shm::send(qp, peer, wqe, (&address.header, qkey));
        }
        if !(has_port(&nic.paths.shm.this, from) & peer.is_none_or(|peer| has_port(peer, to))) {
            let since = *self.awaits_port_since.get_or_insert_with(Instant::now);
            let process = peer.and_then(|peer| peer.process);
            return (!has_waited_too_long(since, process)).then_some(Step::Wait(Wait::Busy));
        }
        self.awaits_port_since = None;
        if route.get().is_none() {
            let port = nic.paths.packet.open_port(from)?;
            _ = route.set(qp.device.route_by(port, &address.header.route));
        }
        let sent = self.packets.push(qp, route.get()?, wqe, (qkey, self.psn));
        Some(sent.map_or_else(Step::Fail, |()| Step::Done))
    }
}

/// A datagram is never in flight, and starts through `send`.
impl Requester<Paths> for DatagramRequester {
    fn configure(&mut self, _: &QpAttributes, changes: &QpAttributes) {
        self.psn = changes.sq_psn.map_or(self.psn, |psn| psn.0);
    }

    fn next_psn(&self) -> Psn {
        Psn(self.psn & Psn::MAX.0)
    }

    fn start(&mut self, _: &Qp, _: Wqe<'_>, _: &KeyUser) -> Step {
        Step::Fail(WcError::new(Status::LOCAL_OPERATION, Cause::WrongTransport))
    }

    fn progress(&mut self, _: &Qp, _: &mut Outstanding, _: bool, _: Caller) -> Progress {
        Progress::Advanced
    }

    #[inline]
    fn end_batch(&mut self, qp: &Qp) {
        self.packets.flush(qp);
    }

    fn abort(&mut self, _: &Qp) {}
}
