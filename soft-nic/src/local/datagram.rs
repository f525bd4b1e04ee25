//! Unreliable datagrams.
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
use crate::limits::{MTU, SLOTS, index_of, slot_of};
use crate::nic::Nic;
use crate::nic::peer::Peer;
use crate::nic::peers::Reach;
use crate::os::{Activity, ProcessId};
use crate::queue_pair::Qp;
use crate::queue_pair::receiver::Receiver;
use crate::queue_pair::step::{Step, Wait};
use crate::shared::heap::Block;
use crate::shared::layout::CqRecord;
use crate::shared::mailbox::Mailbox;
use crate::shared::ring::{Cursor, Producer, Slot};
use crate::shared::sleep::Urgency;
use crate::spans::{Local, Spans};
use crate::spin_lock::SpinLock;
use ferroce_driver::{
    CompletionFlags, GRH_BYTES, Handle, NetworkHeader, Opcode, QpNumber, QpState, SendFlags,
    SendRequest, Status, Transport,
};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

const OUTBOX_SLOTS: u32 = 1024;
/// The header's bit for "the network header is real", and where its service level is.
const GLOBAL: u32 = 1 << 16;
const SERVICE_LEVEL_SHIFT: u32 = 20;
/// A Q_Key with this bit stands for the sender's own.
const OWN_QKEY: u32 = 1 << 31;

/// What an address handle knows.
pub(crate) struct Route {
    pub(crate) pd: u32,
    pub(crate) service_level: u8,
    pub(crate) header: Option<NetworkHeader>,
}

impl Route {
    pub(crate) fn handle(self: &Arc<Self>) -> Handle {
        Handle(Arc::as_ptr(self) as u64)
    }

    /// # Safety
    /// `handle` must be that of a live route.
    pub(crate) unsafe fn share(handle: Handle) -> Arc<Self> {
        // SAFETY: the handle is the pointer of an `Arc` that is still held.
        unsafe {
            Arc::increment_strong_count(handle.0 as *const Self);
            Arc::from_raw(handle.0 as *const Self)
        }
    }
}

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
fn is_hopeless(since: Instant, process: Option<ProcessId>) -> bool {
    let waited = since.elapsed();
    waited > Duration::from_secs(2)
        || (waited > Duration::from_millis(2)
            && process.is_some_and(|process| process.activity() == Activity::Stopped))
}

/// # Safety
/// `payload` must be the request's checked local side, and its address handle alive.
pub(super) unsafe fn send(
    qp: &Qp,
    last_peer: &mut Option<Arc<Peer>>,
    request: &SendRequest,
    payload: &Spans,
) -> Step {
    let (handle, target, qkey) = request.destination();
    // SAFETY: passed on from the caller.
    let route = unsafe { &*(handle.0 as *const Route) };
    if route.pd != qp.scope.pd {
        return Step::Fail(Fault::new(Status::LOCAL_OPERATION, Cause::ForeignAddress));
    }
    if payload.len() > MTU.bytes() as usize {
        return Step::Fail(Fault::new(Status::LOCAL_LENGTH, Cause::AboveMtu));
    }
    let done = Step::Done(payload.len() as u32);
    let dropped = || {
        qp.record.sends.dropped.add(1);
        done
    };
    let (nic, slot) = (&qp.nic, slot_of(target));
    last_peer.take_if(|peer| peer.identity.slot != slot || !peer.is_alive());
    let peer = match last_peer {
        Some(peer) => peer,
        None => match nic.peers.reach(nic, slot) {
            Reach::Attached(peer) => last_peer.insert(peer),
            Reach::Pending { since, process } if !is_hopeless(since, process) => {
                return Step::Wait(Wait::Busy);
            }
            _ => return dropped(),
        },
    };

    let mut outgoing = peer.post.outgoing.lock();
    if outgoing.is_none() {
        let Ok((block, mailbox)) = Mailbox::allocate(&nic.heap, OUTBOX_SLOTS) else {
            return dropped();
        };
        nic.peers.publish_outbox(nic, peer, block.offset());
        let producer = Producer::default();
        *outgoing = Some(Outbox { mailbox, _block: block, producer, full_since: None });
    }
    let Some(Outbox { mailbox, producer, full_since, .. }) = &mut *outgoing else {
        return dropped();
    };
    let cq = peer.control().qp(target).face.receive_cq.load(Acquire);
    let length = (GRH_BYTES + payload.len()) as u32;
    let room = producer.reserve(&mailbox.slots, length, || mailbox.head.replies.progress.get());
    let Some((position, data)) = room.and_then(|at| Some((at, mailbox.data(at, length)?))) else {
        peer.call_agent(cq, Urgency::Now);
        return match is_hopeless(*full_since.get_or_insert_with(Instant::now), peer.process) {
            true => dropped(),
            false => Step::Wait(Wait::Busy),
        };
    };
    *full_since = None;

    let immediate = request.opcode == Opcode::SEND_WITH_IMMEDIATE;
    let network = route.header.map(|header| header.for_datagram(payload.len(), immediate));
    // SAFETY: that part of the data area is free, and holds the header and the payload.
    unsafe {
        data.cast::<[u8; GRH_BYTES]>().write(network.unwrap_or([0; GRH_BYTES]));
        payload.gather(0, data.add(GRH_BYTES), payload.len());
    }
    let slot = producer.next().slot(&mailbox.slots);
    slot.set_pair(1, position, if qkey & OWN_QKEY == 0 { qkey } else { qp.qkey() });
    slot.set_pair(2, target.0, qp.number.0);
    let header = message::describe(slot, request, length as usize, Flags::empty())
        | if network.is_some() { GLOBAL } else { 0 }
        | u32::from(route.service_level) << SERVICE_LEVEL_SHIFT;
    producer.publish(&mailbox.slots, header, Some((position, length)));
    drop(outgoing);

    fence(SeqCst);
    peer.control().datagrams.ring(nic.this.identity.slot.into());
    let armed_for = match request.flags.contains(SendFlags::SOLICITED) {
        true => CqRecord::ARMED_SOLICITED,
        false => CqRecord::ARMED_ANY,
    };
    peer.announce(cq, armed_for, Urgency::Lazy);
    done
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
        if let (Some(qp), Some(data)) = (&qp, mailbox.data(position, length)) {
            qp.with_responder(|responder, entries| {
                deliver(&mut responder.receiver, entries, header, slot, (data, length));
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
    let qp = &receiver.qp;
    let receiving = !matches!(qp.state(), QpState::Reset | QpState::Init | QpState::Error);
    let welcome = qp.transport == Transport::Ud && receiving && qp.qkey() == slot.pair(1).1;
    if !welcome || !receiver.claim() {
        return receiver.qp.record.receives.dropped.add(1);
    }
    let mut spans = Spans::default();
    if let Err(fault) = receiver.find(length as usize, &mut spans) {
        receiver.end(entries, Err(fault));
        receiver.qp.fail();
        return;
    }
    // SAFETY: the receive was just checked for this length, and the outbox holds that much.
    unsafe { spans.scatter(0, data, length as usize) };
    let solicited = header & Flags::SOLICITED.bits() != 0;
    let mut outcome = message::outcome(Opcode(header & 0xff), length, slot.pair(0).1, solicited);
    outcome.source = QpNumber(slot.pair(2).1);
    outcome.service_level = (header >> SERVICE_LEVEL_SHIFT) as u8 & 15;
    if header & GLOBAL != 0 {
        outcome.flags |= CompletionFlags::GRH.bits() as u8;
    }
    receiver.end(entries, Ok(outcome));
}
