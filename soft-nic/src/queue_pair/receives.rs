//! Posting to a queue pair's own receive queue.

use super::Qp;
use super::shared_receives::Srq;
use crate::local::datagram;
use crate::nic::{Nic, out_of_resources};
use crate::shared::heap::Block;
use crate::shared::receive_ring::{ReceiveRing, Shape};
use crate::shared::stretch::{Alike, Stretch};
use ferroce_driver::contract::PostError;
use ferroce_driver::{
    Capacity, Error, QpState, ReceiveRequest, Result, Sge, Transport, check_limit,
};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

pub(super) const POST: &str = "post a receive";

pub(super) enum Receives {
    Own(OwnReceives),
    Shared(Arc<Srq>),
}

pub(super) struct OwnReceives {
    pub(super) ring: ReceiveRing,
    /// The copy that a connected peer reads.
    board: Option<(ReceiveRing, Block)>,
    shape: Shape,
    posted: AtomicU32,
}

impl OwnReceives {
    pub(super) fn new(nic: &Nic, transport: Transport, capacity: &Capacity) -> Result<Self> {
        let shape = Shape { depth: capacity.receive_depth, sges: capacity.receive_sges };
        let board = (transport != Transport::Ud).then(|| ReceiveRing::allocate(&nic.heap, shape));
        let board = board.transpose().map_err(|error| {
            out_of_resources("create a queue pair", "allocating shared memory", error)
        })?;
        Ok(Self { ring: ReceiveRing::private(shape)?, board, shape, posted: AtomicU32::new(0) })
    }
}

impl Receives {
    pub(super) fn board_offset(&self) -> u64 {
        match self {
            Self::Own(OwnReceives { board: Some((_, block)), .. }) => block.offset(),
            _ => 0,
        }
    }
}

/// Publishes a chain of receives from the sequence number `first` on, up to `room` of them.
/// Returns how many, and why not more.
///
/// # Safety
/// The chain and its lists must be in place.
#[inline]
pub(super) unsafe fn publish(
    ring: &ReceiveRing,
    shape: Shape,
    (first, room): (u32, u32),
    chain: &ReceiveRequest,
) -> (u32, Result<(), PostError>) {
    let (mut next, mut count) = (Some(chain), 0);
    while let Some(request) = next {
        let field = "the number of SGEs (receive_sges)";
        let admitted = match count < room {
            true => check_limit(POST, field, request.sge_count(), shape.sges),
            false => Err(Error::queue_full(POST, "depth", shape.depth)),
        };
        if let Err(error) = admitted {
            return (count, Err(PostError { posted: count as usize, error }));
        }
        // SAFETY: passed on from the caller.
        unsafe {
            // Once it is published it may complete, and another thread free it.
            next = request.next.as_ref();
            ring.publish(first.wrapping_add(count), request.wr_id, request.sges());
        }
        count += 1;
    }
    (count, Ok(()))
}

/// Shows the peer the receives of `ring` that have the numbers `sequences`.
#[inline(always)]
fn show(board: &ReceiveRing, stretch: &Stretch, sequences: Range<u32>, ring: &ReceiveRing) {
    let mut sequence = sequences.start;
    // Of the last few, which are alike.
    let (mut count, mut last, mut lowest, mut highest) = (0, Sge::default(), 0, 0);
    while sequence != sequences.end {
        match board.publish_copy(ring, sequence) {
            Some(sge) if count > 0 && (sge.lkey, sge.length) == (last.lkey, last.length) => {
                (count, lowest, highest) = (count + 1, sge.addr.min(lowest), sge.addr.max(highest));
            }
            Some(sge) => (count, last, lowest, highest) = (1, sge, sge.addr, sge.addr),
            None => count = 0,
        }
        sequence = sequence.wrapping_add(1);
    }
    if count > 0 {
        stretch.add(sequence.wrapping_sub(count), &alike(count, last, lowest, highest));
    }
}

/// `count` receives with entries like `sge`, which start from `lowest` to `highest`.
#[inline(always)]
fn alike(count: u32, sge: Sge, lowest: u64, highest: u64) -> Alike {
    let addresses = lowest..highest.saturating_add(sge.length.into());
    Alike { count, key: sge.lkey.0, length: sge.length, addresses }
}

impl Qp {
    /// # Safety
    /// As the contract says for `post_receive`.
    #[inline]
    pub(crate) unsafe fn post_receive(&self, chain: &ReceiveRequest) -> Result<(), PostError> {
        // SAFETY: passed on from the caller.
        unsafe { if self.post_lone_receive(chain) { Ok(()) } else { self.post_receives(chain) } }
    }

    /// Posts a lone receive with one entry on a working connection, and says whether it was one.
    #[inline(always)]
    unsafe fn post_lone_receive(&self, request: &ReceiveRequest) -> bool {
        let Receives::Own(own @ OwnReceives { board: Some((board, _)), .. }) = &self.receives
        else {
            return false;
        };
        let (sequence, room) = self.receive_room(own);
        if !request.next.is_null()
            || request.sge_count() != 1
            || own.shape.sges == 0
            || room == 0
            || self.nic.generation.is_inherited()
            || !self.is_ready_to_send()
        {
            return false;
        }
        // SAFETY: the caller keeps the list in place.
        let (wr_id, sge) = (request.wr_id, unsafe { request.sges() }[0]);
        own.ring.publish(sequence, wr_id, &[sge]);
        self.note_receives(own, sequence.wrapping_add(1));
        board.publish(sequence, wr_id, &[sge]);
        self.record.stretch.add(sequence, &alike(1, sge, sge.addr, sge.addr));
        true
    }

    #[inline(never)]
    unsafe fn post_receives(&self, chain: &ReceiveRequest) -> Result<(), PostError> {
        let own = self.own_receives().map_err(|error| PostError { posted: 0, error })?;
        if self.transport == Transport::Ud {
            // A datagram that came before this receive must not find it.
            datagram::sort(&self.nic);
        }
        let (first, room) = self.receive_room(own);
        // SAFETY: passed on from the caller.
        let (count, result) = unsafe { publish(&own.ring, own.shape, (first, room), chain) };
        self.note_receives(own, first.wrapping_add(count));
        if let Some((board, _)) = &own.board {
            show(board, &self.record.stretch, first..first.wrapping_add(count), &own.ring);
        }
        result
    }

    /// The number of the next receive, and how many there is room for.
    #[inline(always)]
    fn receive_room(&self, own: &OwnReceives) -> (u32, u32) {
        let next = own.posted.load(Relaxed);
        // Acquire pairs with the release of the poll that freed the slots.
        let taken = next.wrapping_sub(self.record.receives.retired.load(Acquire));
        (next, own.shape.depth.saturating_sub(taken))
    }

    /// The receives before `next` are in the private ring, and not yet on the board.
    #[inline(always)]
    fn note_receives(&self, own: &OwnReceives, next: u32) {
        own.posted.store(next, Relaxed);
        self.record.receives.posted.store(next, Relaxed);
        // Either a flush finds these receives, or we find the error state. The fence comes before
        // the board is written, or it would wait for cache lines that the peer holds.
        fence(SeqCst);
        if self.state() == QpState::Error {
            std::hint::cold_path();
            self.call_responder();
        }
    }

    #[inline]
    fn own_receives(&self) -> Result<&OwnReceives> {
        self.nic.check_owner(POST)?;
        match &self.receives {
            Receives::Shared(_) => Err(Error::takes_no_receives(POST, true)),
            Receives::Own(_) if self.state() == QpState::Reset => {
                Err(Error::takes_no_receives(POST, false))
            }
            Receives::Own(own) => Ok(own),
        }
    }
}
