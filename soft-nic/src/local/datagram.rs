//! Unreliable datagrams between processes of one host.
//!
//! A process keeps one outbox for each process that it sends to, in its own memory, so that every
//! ring still has one producer. The target sorts them to its queue pairs. A slot's words are:
//!
//! | word | low half | high half |
//! | --- | --- | --- |
//! | 0 | length, with the network header | immediate |
//! | 1 | position in the data area | Q_Key |
//! | 2 | destination | source |

use super::message::{self, Flags};
use crate::completion::Entries;
use crate::fault::{Cause, Fault};
use crate::limits::{SLOTS, index_of};
use crate::nic::Nic;
use crate::nic::peer::Peer;
use crate::os::{Activity, ProcessId};
use crate::queue_pair::Qp;
use crate::queue_pair::datagrams::Route;
use crate::queue_pair::execute::{self, Datagram};
use crate::queue_pair::receiver::Receiver;
use crate::queue_pair::step::{Step, Wait};
use crate::shared::heap::Block;
use crate::shared::layout::CqRecord;
use crate::shared::mailbox::Mailbox;
use crate::shared::ring::{Cursor, Producer, Slot};
use crate::shared::sleep::Urgency;
use crate::spans::{Local, Run, Spans};
use crate::spin_lock::SpinLock;
use ferroce_driver::{
    CompletionFlags, GRH_BYTES, Opcode, QpNumber, SendFlags, SendRequest, Status,
};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

const OUTBOX_SLOTS: u32 = 1024;
/// Where the kind of packet is in the header.
const KIND_SHIFT: u32 = 20;

/// The datagrams to and from one peer.
#[derive(Default)]
pub(crate) struct Post {
    outgoing: SpinLock<Option<Outbox>>,
    incoming: SpinLock<Option<(Mailbox, Cursor)>>,
}

struct Outbox {
    mailbox: Mailbox,
    _block: Block,
    producer: Producer,
    full_since: Option<Instant>,
}

/// Whether to drop datagrams for a process that has not taken any since `since`, and let those
/// behind them go on to others.
pub(crate) fn is_hopeless(since: Instant, process: Option<ProcessId>) -> bool {
    let waited = since.elapsed();
    waited > Duration::from_secs(2)
        || (waited > Duration::from_millis(2)
            && process.is_some_and(|process| process.activity() == Activity::Stopped))
}

/// Gives `None` if the datagram is dropped.
///
/// # Safety
/// `payload` must be the request's checked local side.
pub(crate) unsafe fn send(
    qp: &Qp,
    peer: &Peer,
    route: &Route,
    (request, payload): (&SendRequest, &Spans),
    qkey: u32,
) -> Option<Step> {
    let (nic, target) = (&qp.nic, request.destination().1);
    let mut outgoing = peer.post.outgoing.lock();
    if outgoing.is_none() {
        let Ok((block, mailbox)) = Mailbox::allocate(&nic.heap, OUTBOX_SLOTS) else {
            return Some(Step::Fail(Fault::new(Status::LOCAL_OPERATION, Cause::NoAddressSpace)));
        };
        nic.peers.publish_outbox(nic, peer, block.offset());
        let producer = Producer::default();
        *outgoing = Some(Outbox { mailbox, _block: block, producer, full_since: None });
    }
    let Outbox { mailbox, producer, full_since, .. } = outgoing.as_mut()?;
    let cq = peer.control().qp(target).face.receive_cq.load(Acquire);
    let length = (GRH_BYTES + payload.len()) as u32;
    let room = producer.reserve(&mailbox.slots, length, || mailbox.head.replies.progress.get());
    let Some((position, data)) = room.and_then(|at| Some((at, mailbox.data(at, length)?))) else {
        peer.call_agent(cq, Urgency::Now);
        let since = *full_since.get_or_insert_with(Instant::now);
        return (!is_hopeless(since, peer.process)).then_some(Step::Wait(Wait::Busy));
    };
    *full_since = None;

    let immediate = request.opcode == Opcode::SEND_WITH_IMMEDIATE;
    let network = route.header.for_datagram(payload.len(), immediate);
    // SAFETY: that part of the data area is free, and holds the header and the payload.
    let gathered = unsafe {
        data.cast::<[u8; GRH_BYTES]>().write(network);
        payload.gather(0, data.add(GRH_BYTES), payload.len())
    };
    if let Err(fault) = gathered {
        return Some(Step::Fail(fault));
    }
    let slot = producer.next().slot(&mailbox.slots);
    slot.set_pair(1, position, qkey);
    slot.set_pair(2, target.0, qp.number.0);
    let header = message::describe(slot, request, length as usize, Flags::empty())
        | u32::from(execute::packet_kind(route.header.source.to_ip())) << KIND_SHIFT;
    producer.publish(&mailbox.slots, header, Some((position, length)));
    drop(outgoing);

    fence(SeqCst);
    peer.control().datagrams.ring(nic.this.identity.slot.into());
    let armed_for = match request.flags.contains(SendFlags::SOLICITED) {
        true => CqRecord::ARMED_SOLICITED,
        false => CqRecord::ARMED_ANY,
    };
    peer.announce(cq, armed_for, Urgency::Lazy);
    Some(Step::Done(payload.len() as u32))
}

/// Delivers or drops every datagram whose send has completed. Call it under no other lock.
pub(crate) fn sort(nic: &Nic) {
    let _sorting = nic.sorting_datagrams.lock();
    nic.control.datagrams.take(|slot| {
        if let Some(peer) = nic.peers.get(nic, (slot % SLOTS) as u16) {
            sort_from(nic, &peer);
        }
    });
}

fn sort_from(nic: &Nic, peer: &Peer) {
    let mut incoming = peer.post.incoming.lock();
    if incoming.is_none() {
        let offset = peer.control().peers[usize::from(nic.this.identity.slot)].outbox.load(Acquire);
        *incoming = Mailbox::at(&peer.segment, offset, OUTBOX_SLOTS).zip(Some(Cursor::default()));
        if incoming.is_none() && offset != 0 {
            let cause = peer.segment.why_unusable(offset).text();
            tracing::warn!(cause, "cannot take a peer's datagrams");
        }
    }
    let Some((mailbox, cursor)) = &mut *incoming else { return };
    let mut qp: Option<Arc<Qp>> = None;
    // Whatever comes after these was sent after the doorbell was cleared, and rings it again.
    for _ in 0..OUTBOX_SLOTS {
        let Some((header, slot)) = cursor.peek(&mailbox.slots) else { break };
        let ((length, _), (position, _), (target, _)) = (slot.pair(0), slot.pair(1), slot.pair(2));
        let target = QpNumber(target);
        if qp.as_ref().is_none_or(|qp| qp.number != target) {
            qp = nic.qps.get(index_of(target)).filter(|qp| qp.number == target);
        }
        if let (Some(qp), Some(data)) = (&qp, mailbox.data(position, length))
            && length as usize >= GRH_BYTES
        {
            qp.with_responder(|responder, entries| {
                deliver(responder.receiver(), entries, header, slot, (data, length));
            });
        }
        cursor.advance(Some((position, length)));
    }
    mailbox.head.replies.progress.set(*cursor);
}

fn deliver(
    receiver: &mut Receiver,
    entries: &mut Entries,
    header: u32,
    slot: &Slot,
    (data, length): (*mut u8, u32),
) {
    let solicited = header & Flags::SOLICITED.bits() != 0;
    let mut outcome = execute::outcome(Opcode(header & 0xff), length, slot.pair(0).1, solicited);
    outcome.source = QpNumber(slot.pair(2).1);
    outcome.service_level = (header >> KIND_SHIFT) as u8 & 15;
    outcome.flags |= CompletionFlags::GRH.bits() as u8;
    let mut spans = Spans::default();
    spans.push(Run::stable(data, length as usize));
    let datagram = Datagram { qkey: slot.pair(1).1, data: &spans, outcome };
    // SAFETY: the outbox holds that much.
    _ = unsafe { execute::deliver_datagram(receiver, entries, &datagram) };
}
