//! The two ways to move a checked request, and the choice between them.
//!
//! `shm` and `packet` each implement the core's `Requester` and `Responder`, and do not know each
//! other. This module gives the core its [`DataPath`]. `choice` picks the path of a connection, `datagram`
//! picks the path of each datagram, and `dispatch` forwards the core's calls to the chosen path.
//! `cm` is the connection manager, whose messages take either a Unix socket or packets.

mod choice;
pub(crate) mod cm;
mod datagram;
mod device;
mod dispatch;
pub(crate) mod packet;
pub(crate) mod shm;

pub(crate) use choice::{peer_attributes, retry_undecided};
pub(crate) use datagram::new_address;
pub(crate) use device::DevicePath;
use dispatch::{AnyRequester, AnyResponder};

use crate::core;
use crate::core::data_path::{Caller, DataPath, Step};
use crate::core::keys::Withdrawn;
use crate::core::wqe::Wqe;
use crate::link::context::LinkContext;
use crate::shm::receive_ring::{ReceiveRing, Shape};
use crate::shm::this_process::ThisProcess;
use crate::sys::Socket;
use choice::Plan;
use cm::ConnectionManager;
use datagram::{AddressPath, DatagramRequester};
use ferroce_driver::{QpAttributes, QpState, Result, Shortcuts, Transport};
use packet::PacketPath;
use shm::shared_rq::SharedRq;
use shm::stream_server::StreamCounts;
use shm::{ShmPath, ShmQp};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

// The core's types, for these paths.
pub(crate) type Nic = core::nic::Nic<Paths>;
pub(crate) type OpenDevice = core::device::Device<Paths>;
pub(crate) type Qp = core::qp::Qp<Paths>;
pub(crate) type Cq = core::cq::Cq<Paths>;
pub(crate) type Srq = core::srq::Srq<Paths>;
pub(crate) type Address = core::address::Address<Paths>;
type Chain<'a, 'b> = core::fast_path::Chain<'a, 'b, Paths>;
type Outstanding = core::outstanding::Outstanding<Paths>;
type Target<'a, 'b> = core::target::Target<'a, 'b, Paths>;

/// The packet path resumes its RC QPs itself, and each of its polls takes a system call. So a poll
/// resumes other stalled QPs only once in this many polls.
const POLLS_PER_RESUME: u32 = 64;

/// How long closing the last device waits for disconnections and delayed packets to leave.
const LINGER: Duration = Duration::from_millis(250);

pub(crate) struct Paths {
    pub(crate) shm: ShmPath,
    pub(crate) packet: PacketPath,
    pub(crate) cm: ConnectionManager,
    pub(crate) shortcuts: Shortcuts,
    /// The QPs that have yet to learn whether their peers want packets.
    undecided: Mutex<Vec<Weak<Qp>>>,
}

impl Paths {
    /// Peers attach at `listener`.
    pub(crate) fn new(process: &ThisProcess, listener: Socket) -> Result<Self> {
        let shortcuts = Shortcuts::from_env()?;
        let links = LinkContext::new(process.notifier.clone(), shortcuts);
        let packet = PacketPath::new(links, process.identity.slot);
        Ok(Self {
            shm: ShmPath::new(process, listener)?,
            packet,
            cm: ConnectionManager::new(process.identity.slot),
            shortcuts,
            undecided: Mutex::default(),
        })
    }

    /// Gives disconnections and delayed packets a moment. The progress thread must still be running.
    pub(crate) fn linger(&self) {
        let (start, has_more) = (Instant::now(), || {
            self.cm.agent().is_disconnecting() || self.packet.has_delayed_packets()
        });
        while has_more() && start.elapsed() < LINGER {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// Closes the sockets, and lets go of all that points back to the NIC.
    pub(crate) fn close(&self) {
        self.cm.close();
        self.packet.close();
    }
}

pub(crate) struct QpPath {
    shm: ShmQp,
    /// Whether the QP is connected by packets.
    has_packets: AtomicBool,
}

#[derive(Default)]
pub(crate) struct CqPath {
    /// How many of the QPs that receive here are UD.
    datagram_qps: AtomicU32,
    /// Whether one of the CQ's QPs has been connected by packets.
    has_packets: AtomicBool,
    streams: StreamCounts,
}

impl DataPath for Paths {
    type Device = DevicePath;
    type Qp = QpPath;
    type Cq = CqPath;
    type Address = AddressPath;
    type Plan = Plan;
    type Requester = AnyRequester;
    type Responder = AnyResponder;

    fn new_qp(nic: &Nic, transport: Transport, receives: Option<Shape>) -> Result<QpPath> {
        let shape = receives.filter(|_| transport != Transport::Ud);
        let shared_rq = shape.map(|shape| SharedRq::new(nic, shape)).transpose()?;
        Ok(QpPath { shm: ShmQp::new(shared_rq), has_packets: false.into() })
    }

    fn register(qp: &Qp) {
        let (record, shared_rq) = (&qp.record, qp.path.shm.shared_rq.as_ref());
        record.context.wants_packets.store(qp.device.wants_packets().into(), Relaxed);
        record.context.shared_rq.store(shared_rq.map_or(0, SharedRq::offset), Relaxed);
        record.recv_run.clear();
        qp.receive_cq.path.datagram_qps.fetch_add((qp.transport == Transport::Ud).into(), Relaxed);
    }

    fn new_requester(transport: Transport) -> AnyRequester {
        match transport {
            Transport::Ud => AnyRequester::Datagram(DatagramRequester::default()),
            // The requester moves to packets when the QP is connected, if that is the choice.
            _ => AnyRequester::Shm(Default::default()),
        }
    }

    fn prepare(
        qp: &Qp,
        operation: &'static str,
        to: QpState,
        changes: &QpAttributes,
    ) -> Result<Plan> {
        if qp.transport == Transport::Ud && to == QpState::ReadyToReceive {
            datagram::open_ports(qp, operation)?;
        }
        choice::prepare(qp, operation, changes)
    }

    fn connect(qp: &Arc<Qp>, plan: Plan, attributes: &QpAttributes) {
        choice::connect(qp, plan, attributes);
    }

    fn refuse_peer(qp: &Qp) {
        shm::revoke::end_epoch(qp);
    }

    fn follow_condition(qp: &Qp) {
        shm::revoke::suspend_epoch_if_cut_off(qp);
    }

    fn wait_for_peer(qp: &Qp) -> bool {
        shm::revoke::RemoteAccessor::of(qp).is_none_or(|peer| peer.wait_until_gone(None))
    }

    fn acknowledge_all(qp: &Arc<Qp>) {
        if qp.path.has_packets.load(SeqCst) {
            packet::responder::acknowledge_all(qp);
        }
    }

    fn disconnect(qp: &Qp) {
        qp.path.has_packets.store(false, SeqCst);
        qp.path.shm.set_dest_qpn(None);
        qp.nic.paths.shm.free_unused();
    }

    fn forget(qp: &Arc<Qp>) {
        qp.receive_cq.path.datagram_qps.fetch_sub((qp.transport == Transport::Ud).into(), Relaxed);
        qp.nic.paths.packet.forget(qp);
    }

    #[inline(always)]
    fn before_post(qp: &Qp) {
        shm::requester::before_post(qp);
    }

    #[inline(always)]
    fn publish_receives(qp: &Qp, ring: &ReceiveRing, first: u32, count: u32) {
        if let Some(shared_rq) = &qp.path.shm.shared_rq {
            shared_rq.publish(qp, ring, first, count);
        }
    }

    #[inline(never)]
    fn start_datagram(
        requester: &mut AnyRequester,
        qp: &Qp,
        wqe: Wqe<'_>,
        to: (&Address, u32),
    ) -> Step {
        let AnyRequester::Datagram(requester) = requester else { unreachable!("the QP is UD") };
        requester.send(qp, wqe, to)
    }

    fn deliver_datagrams(nic: &Nic) {
        shm::datagram::deliver_all(nic);
    }

    #[inline(always)]
    fn poll(cq: &Cq, caller: Caller) -> bool {
        let (nic, has_datagrams) = (&*cq.nic, cq.path.datagram_qps.load(Relaxed) != 0);
        if has_datagrams && nic.control.datagrams.is_ringing() {
            shm::datagram::deliver_all(nic);
        }
        if !(cq.path.has_packets.load(Relaxed) || (has_datagrams && nic.paths.packet.is_open())) {
            return true;
        }
        packet::rx_polling::poll(nic, caller);
        // A poll may send for a long time, and the progress thread must not think that none comes.
        caller != Caller::Program
            || cq.record.debug.polls.load(Relaxed).is_multiple_of(POLLS_PER_RESUME)
            || cq.record.is_unpolled.load(Relaxed) != 0
    }

    fn is_key_unused(nic: &Nic, key: &Withdrawn, qp: Option<&Qp>) -> bool {
        shm::revoke::is_key_unused(nic, key.key, qp)
    }
}
