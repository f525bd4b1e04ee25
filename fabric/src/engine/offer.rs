//! Data that is too large for messages. Its owner offers it, and the peer reads it and says so.

use super::{Engine, Header, Kind, LinkId, OpId, Transfer};
use crate::memory::{Local, Shape};
use ferroce::RemoteKey;
use ferroce::raw::Opcode;
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Offer {
    addr: u64,
    length: u64,
    rkey: u32,
    op: u32,
    lanes: u64,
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
        let Local::Array { memory, offset, length, .. } = &self.operations[op].local else {
            unreachable!("a slice is copied to an array first")
        };
        let (remote, length) = (memory.remote(), *length as u64);
        let addr = remote.addr() + *offset as u64;
        let offer = Offer { addr, length, rkey: remote.rkey().0, op: op.0, lanes: lanes as u64 };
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
