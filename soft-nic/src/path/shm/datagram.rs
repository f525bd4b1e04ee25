//! Unreliable datagrams between processes of one host.
//!
//! A process keeps one ring for each process that it sends to, in its own memory, so that every ring has
//! one producer. The receiving process hands the datagrams to its QPs. A slot's words are:
//!
//! | word | low half | high half |
//! | --- | --- | --- |
//! | 0 | length, with the GRH | immediate |
//! | 1 | position in the data area | Q_Key |
//! | 2 | destination QP | source QP |

use super::message::{self, Flags};
use super::peer::Peer;
use crate::core::data_path::{Step, Wait};
use crate::core::sgl::IoVec;
use crate::core::target::Datagram;
use crate::core::wqe::Wqe;
use crate::limits::SLOTS;
use crate::path::{Nic, Qp};
use crate::shm::heap::Block;
use crate::shm::layout::CqRecord;
use crate::shm::message_ring::MessageRing;
use crate::shm::ring::{Cursor, Producer};
use crate::shm::sleep::Urgency;
use crate::sys::copy::Unconditional;
use crate::sys::spin_lock::SpinLock;
use crate::sys::{Activity, ProcessId};
use crate::wc_error::{Cause, WcError};
use ferroce_driver::{GRH_BYTES, NetworkHeader, Opcode, QpNumber, Status};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

const RING_SLOTS: u32 = 1024;
/// The bit of a slot's header that says that the datagram's addresses are IPv4.
const IS_IPV4: u32 = 1 << 20;

/// The rings of the datagrams to and from one peer.
#[derive(Default)]
pub(super) struct DatagramRings {
    outgoing: SpinLock<Option<Outgoing>>,
    incoming: SpinLock<Option<(MessageRing, Cursor)>>,
}

struct Outgoing {
    ring: MessageRing,
    _block: Block,
    producer: Producer,
    full_since: Option<Instant>,
}

/// Whether to drop a datagram whose process has taken none since `since`, so that the datagrams behind
/// it can go on to other processes.
pub(in crate::path) fn has_waited_too_long(since: Instant, process: Option<ProcessId>) -> bool {
    let waited = since.elapsed();
    waited > Duration::from_secs(2)
        || (waited > Duration::from_millis(2)
            && process.is_some_and(|process| process.activity() == Activity::Stopped))
}

/// Gives `None` if the datagram is dropped.
pub(in crate::path) fn send(
    qp: &Qp,
    peer: &Peer,
    wqe: Wqe<'_>,
    (route, qkey): (&NetworkHeader, u32),
) -> Option<Step> {
    let (nic, target) = (&qp.nic, wqe.request.destination().1);
    let mut outgoing = peer.datagrams.outgoing.lock();
    if outgoing.is_none() {
        let Ok((block, ring)) = MessageRing::allocate(&nic.heap, RING_SLOTS) else {
            return Some(Step::Fail(WcError::new(Status::LOCAL_OPERATION, Cause::NoAddressSpace)));
        };
        nic.paths.shm.peers.publish_datagram_ring(nic, peer, block.offset());
        *outgoing =
            Some(Outgoing { ring, _block: block, producer: Producer::default(), full_since: None });
    }
    let Outgoing { ring, producer, full_since, .. } = outgoing.as_mut()?;
    let cq = peer.control().qp(target).context.receive_cq.load(Acquire);
    let length = GRH_BYTES as u32 + wqe.len();
    let room = producer.reserve(&ring.slots, length, || ring.head.replies.progress.get());
    let Some((position, data)) = room.and_then(|at| Some((at, ring.data(at, length)?))) else {
        peer.notifier.request_progress(cq, Urgency::Now);
        let since = *full_since.get_or_insert_with(Instant::now);
        return (!has_waited_too_long(since, peer.process)).then_some(Step::Wait(Wait::Busy));
    };
    *full_since = None;

    let grh = route.for_datagram(wqe.sgl.len(), wqe.opcode == Opcode::SEND_WITH_IMMEDIATE);
    let (for_grh, for_payload) = data.split_at(GRH_BYTES);
    let copied = IoVec::from(&grh[..]).copy_to(for_grh.into(), Unconditional);
    if let Err(error) = copied.and_then(|()| wqe.sgl.gather(0, for_payload.into(), Unconditional)) {
        return Some(Step::Fail(error));
    }
    let slot = producer.next().slot(&ring.slots);
    slot.set_pair(0, length, wqe.request.extra());
    slot.set_pair(1, position, qkey);
    slot.set_pair(2, target.0, qp.number.0);
    let version = if route.source.to_ip().is_ipv4() { IS_IPV4 } else { 0 };
    producer.publish(
        &ring.slots,
        message::header(wqe, Flags::empty()) | version,
        Some((position, length)),
    );
    drop(outgoing);

    fence(SeqCst);
    peer.control().datagrams.ring(nic.slot.into());
    peer.notifier.announce_messages(cq, CqRecord::notify_level(wqe.is_solicited()), Urgency::Lazy);
    Some(Step::Done)
}

/// Delivers or drops every datagram whose send has completed. Call it under no lock.
pub(crate) fn deliver_all(nic: &Nic) {
    let _delivering = nic.paths.shm.delivering_datagrams.lock();
    nic.control.datagrams.take(|slot| {
        if let Some(peer) = nic.paths.shm.peers.get(nic, (slot % SLOTS) as u16) {
            deliver_from(nic, &peer);
        }
    });
}

fn deliver_from(nic: &Nic, peer: &Peer) {
    let mut incoming = peer.datagrams.incoming.lock();
    if incoming.is_none() {
        let offset = peer.control().peers[usize::from(nic.slot)].datagram_ring.load(Acquire);
        *incoming = MessageRing::at(&peer.segment, offset, RING_SLOTS).zip(Some(Cursor::default()));
        if incoming.is_none() && offset != 0 {
            let cause = peer.segment.why_unusable(offset).text();
            tracing::warn!(cause, "cannot take a peer's datagrams");
        }
    }
    let Some((ring, cursor)) = &mut *incoming else { return };
    let mut qp: Option<Arc<Qp>> = None;
    // Any datagram after these was sent after the doorbell was cleared, and rings the doorbell again.
    for _ in 0..RING_SLOTS {
        let Some((header, slot)) = cursor.peek(&ring.slots) else { break };
        let ((length, extra), (position, qkey), (target, source)) =
            (slot.pair(0), slot.pair(1), slot.pair(2));
        if qp.as_ref().is_none_or(|qp| qp.number != QpNumber(target)) {
            qp = nic.find_qp(QpNumber(target));
        }
        if let (Some(qp), Some(data)) = (&qp, ring.data(position, length))
            && data.len() >= GRH_BYTES
            && !qp.device.condition().is_cut_off()
        {
            let datagram = Datagram {
                qkey,
                source: QpNumber(source),
                is_ipv4: header & IS_IPV4 != 0,
                data: IoVec::from(data).into(),
                outcome: message::outcome(header, length, extra),
            };
            qp.await_send_turn();
            qp.with_responder(|_, target| target.deliver_datagram(datagram));
        }
        cursor.advance(Some((position, length)));
    }
    ring.head.replies.progress.set(*cursor);
}
