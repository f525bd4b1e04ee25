//! Data that is too large for messages. Its owner offers it, and the peer reads it and says so.
//!
//! A message that has to be copied first is offered in instalments, so that both ends work at once.

use super::{Engine, Header, Kind, LinkId, OpId, Transfer};
use crate::memory::{Local, Shape, Side};
use ferroce::raw::Opcode;
use ferroce::{ExposedMemory, RemoteKey};
use std::ops::Range;
use std::slice;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A smaller instalment would not pay for its message.
const LEAST_INSTALMENT: usize = 32 << 10;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Offer {
    addr: u64,
    length: u64,
    rkey: u32,
    op: u32,
    lanes: u32,
    /// How many of its bytes are there already, or [`ALL`].
    filled: u32,
}

const ALL: u32 = u32::MAX;

/// The peer's newest offer, while instalments of it are to come. It makes no other until then.
pub(super) struct Unfilled {
    rkey: RemoteKey,
    /// The address up to which it may be read.
    end: u64,
    /// The read that has come that far.
    stalled: Option<Transfer>,
}

impl Offer {
    pub(super) fn len(&self) -> usize {
        self.length as usize
    }
}

impl Engine {
    /// Offers the operation's local side, which is one run of an array. The operation ends when that
    /// has been read. The link must have a credit, and so many lanes.
    pub(crate) fn offer(&mut self, link: LinkId, header: Header, op: OpId, lanes: usize) {
        self.offer_part(link, header, op, lanes, ALL);
    }

    /// The same, for a local side that is a spare, into which this copies `from`.
    pub(crate) fn offer_copy(
        &mut self,
        link: LinkId,
        header: Header,
        op: OpId,
        lanes: usize,
        from: &Side<&ExposedMemory>,
    ) {
        let Local::Array { memory, .. } = &self.operations[op].local else {
            unreachable!("a spare is an array")
        };
        // No step is taken meanwhile, so the credits stay free.
        let (addr, length) = (memory.remote().addr(), from.len());
        let most = self.credits(link).div_ceil(2);
        let size = length.div_ceil(most).next_multiple_of(LEAST_INSTALMENT);
        for start in (0..length).step_by(size) {
            let end = length.min(start + size);
            self.fill_spare(op, from, start..end);
            if start == 0 {
                let filled = if end == length { ALL } else { end.min(ALL as usize - 1) as u32 };
                self.offer_part(link, header, op, lanes, filled);
            } else {
                let header = Header::new(Kind::Filled, 0, addr + end as u64);
                self.tell(link, header.code((end == length).into()), &[]);
            }
        }
    }

    /// Copies a range of `from` into the operation's spare. The range must not have been offered.
    pub(crate) fn fill_spare(&self, op: OpId, from: &Side<&ExposedMemory>, range: Range<usize>) {
        let Local::Array { memory, .. } = &self.operations[op].local else {
            unreachable!("a spare is an array")
        };
        assert!(range.end <= memory.len());
        // SAFETY: the range is within the spare, and the peer has not been told to read it.
        let into =
            unsafe { slice::from_raw_parts_mut(memory.as_ptr().add(range.start), range.len()) };
        from.read(range.start, into);
    }

    fn offer_part(&mut self, link: LinkId, header: Header, op: OpId, lanes: usize, filled: u32) {
        let Local::Array { memory, offset, length, .. } = &self.operations[op].local else {
            unreachable!("a slice is copied to an array first")
        };
        let (remote, length) = (memory.remote(), *length as u64);
        let addr = remote.addr() + *offset as u64;
        let offer =
            Offer { addr, length, rkey: remote.rkey().0, op: op.0, lanes: lanes as u32, filled };
        if header.kind == Kind::Pull {
            self.links[link].pulled = Some(op);
        }
        self.tell(link, header, offer.as_bytes());
    }

    /// Whether an atomic operation may be sent on it, and would keep its place in the order.
    #[inline]
    pub(crate) fn takes_atomics(&self, link: LinkId) -> bool {
        self.has_credit(link) && self.links[link].pulled.is_none()
    }

    /// A message has been offered, whether or not it has a receive.
    pub(super) fn note_offer(&mut self, link: LinkId, Offer { addr, rkey, filled, .. }: Offer) {
        let (rkey, end) = (RemoteKey(rkey), addr + u64::from(filled));
        self.links[link].unfilled =
            (filled != ALL).then_some(Unfilled { rkey, end, stalled: None });
    }

    pub(super) fn take_instalment(&mut self, link: LinkId, header: Header) {
        let Some(unfilled) = &mut self.links[link].unfilled else { return self.garbled(link) };
        let stalled = unfilled.stalled.take();
        unfilled.end = header.word;
        if header.code != 0 {
            self.links[link].unfilled = None;
        }
        if let Some(transfer) = stalled {
            self.links[link].transfers.push_front(transfer);
            self.touch(link);
        }
    }

    /// How many bytes the link's next transfer may read now, from `addr` on. If none, it is put
    /// aside: a sender that is held up in its copy must not hold up the others.
    #[inline]
    pub(super) fn readable(&mut self, link: LinkId, rkey: RemoteKey, addr: u64) -> usize {
        let link = &mut self.links[link];
        let Some(unfilled) = link.unfilled.as_mut().filter(|unfilled| unfilled.rkey == rkey) else {
            return usize::MAX;
        };
        if addr >= unfilled.end {
            unfilled.stalled = link.transfers.pop_front();
        }
        unfilled.end.saturating_sub(addr) as usize
    }

    /// Reads it for `op`, of which that is the only part.
    pub(super) fn fetch(&mut self, op: OpId, link: LinkId, offer: Offer) {
        self.note_stripes(link, offer.lanes as usize);
        self.operations[op].offer = Some((link, OpId(offer.op)));
        let (addr, length) = (offer.addr, offer.len());
        let (rkey, lanes) = (RemoteKey(offer.rkey), self.stripes(link).min(offer.lanes as usize));
        let (opcode, shape) = (Opcode::READ, Shape::SOLID);
        self.start(link, Transfer { op, opcode, addr, rkey, shape, length, posted: 0, lanes });
    }

    #[inline(never)]
    pub(super) fn release_offer(&mut self, op: OpId) {
        if let Some((link, theirs)) = self.operations[op].offer.take() {
            self.notify(link, Header::new(Kind::Taken, theirs.0, 0));
        }
    }
}
