//! The rings and SRQs that complete on a completion queue (CQ), and the CQEs reserved for them.
//!
//! Every slot has a CQE reserved when its queue is created, so safe code cannot overrun a CQ.

use super::{RefusedWrs, Ring, RingWriter, SLOW_PATH, SlotArray, SrqSlots};
use ferroce_driver::{Error, ErrorKind, QpNumber, Result};
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, Weak};

/// A ring's id has an index into `rings` in this many low bits, and a generation above the index.
const INDEX_BITS: u32 = 20;

/// No ring of a queue pair has this index, in any generation.
pub(super) const LAST_INDEX: u32 = (1 << INDEX_BITS) - 1;

pub(crate) struct CqMembers {
    state: Mutex<State>,
    pub(crate) refused_wrs: RefusedWrs,
}

struct State {
    capacity: u32,
    reserved: u32,
    rings: Vec<Option<Arc<Ring>>>,
    /// For each free index, the id that the next ring at that index gets.
    free: VecDeque<u32>,
    /// Each SRQ with its depth. The depth stays reserved for as long as the SRQ lives, because the
    /// CQEs of shared receives can outlast their queue pair.
    srqs: HashMap<u32, (Weak<SrqSlots>, u32)>,
    /// The UD queue pairs that use those SRQs. A destroyed queue pair stays in the set, because its
    /// last CQEs may not have been polled.
    datagram_qps: HashSet<QpNumber>,
}

fn index_of(id: u32) -> usize {
    id as usize % (1 << INDEX_BITS)
}

impl State {
    fn reserve(&mut self, what: &str, entries: u32) -> Result<()> {
        let dead = self.srqs.extract_if(|_, (srq_slots, _)| srq_slots.strong_count() == 0);
        self.reserved -= dead.map(|(_, (_, depth))| depth).sum::<u32>();
        let (left, capacity) = (self.capacity - self.reserved, self.capacity);
        if entries > left {
            let cause = format_args!(
                "{what} is {entries}, and the completion queue has {left} of its {capacity} entries left"
            );
            return Err(Error::new(ErrorKind::LimitExceeded, "create a queue pair", cause)
                .with_remedy("give the completion queue the sum of its queue pairs' depths, plus the depth of each shared receive queue"));
        }
        self.reserved += entries;
        Ok(())
    }

    fn note_transport(&mut self, qp: QpNumber, datagrams: bool) {
        match datagrams {
            true => self.datagram_qps.insert(qp),
            false => self.datagram_qps.remove(&qp),
        };
    }

    fn add(&mut self, slots: SlotArray) -> RingWriter {
        let id = self.free.pop_front().unwrap_or_else(|| {
            assert!(
                self.rings.len() < LAST_INDEX as usize,
                "the completion queue is out of ring ids"
            );
            self.rings.push(None);
            self.rings.len() as u32 - 1
        });
        let writer = RingWriter::new(id, slots);
        self.rings[index_of(id)] = Some(writer.ring().clone());
        writer
    }

    fn remove(&mut self, id: u32) -> Option<Arc<Ring>> {
        // An index whose generations are used up is not used again.
        self.free.extend(Some(id + (1 << INDEX_BITS)).filter(|next| *next < SLOW_PATH as u32));
        self.rings[index_of(id)].take()
    }
}

impl CqMembers {
    /// The id of the matcher's transit ring. No ring of a queue pair has this id.
    pub(crate) const TRANSIT_ID: u32 = SLOW_PATH as u32 - 1;

    pub(crate) fn new(capacity: u32) -> Arc<Self> {
        let (rings, free, srqs, datagram_qps) = Default::default();
        let state = State { capacity, reserved: 0, rings, free, srqs, datagram_qps };
        Arc::new(Self { state: Mutex::new(state), refused_wrs: RefusedWrs::default() })
    }

    /// Changes the CQ's capacity. `resize` resizes the device's CQ, and returns the new capacity.
    pub(crate) fn resize(&self, entries: u32, resize: impl FnOnce() -> Result<u32>) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        if entries < state.reserved {
            let cause = format_args!("entries is {entries}, and {} are reserved", state.reserved);
            return Err(Error::new(ErrorKind::InvalidInput, "resize the completion queue", cause)
                .with_remedy("drop queue pairs first"));
        }
        state.capacity = resize()?;
        Ok(())
    }

    /// Makes a ring, and reserves a CQE for each of its slots.
    pub(crate) fn join(self: &Arc<Self>, what: &str, depth: u32) -> Result<Reservation> {
        let (slots, mut state) = (SlotArray::new(depth)?, self.state.lock().unwrap());
        state.reserve(what, depth)?;
        Ok(Reservation { writer: state.add(slots), cq_members: self.clone() })
    }

    /// Lets `qp` complete the receives of an SRQ on this CQ. The SRQ's first queue pair reserves
    /// CQEs for the whole SRQ.
    pub(crate) fn add_srq(
        &self,
        srq_slots: &Arc<SrqSlots>,
        qp: QpNumber,
        datagrams: bool,
    ) -> Result<()> {
        let mut state = self.state.lock().unwrap();
        if !state.srqs.contains_key(&srq_slots.id) {
            state.reserve("the shared receive queue's depth", srq_slots.depth())?;
            state.srqs.insert(srq_slots.id, (Arc::downgrade(srq_slots), srq_slots.depth()));
        }
        state.note_transport(qp, datagrams);
        Ok(())
    }

    pub(crate) fn ring(&self, id: u32) -> Option<Arc<Ring>> {
        let state = self.state.lock().unwrap();
        state.rings.get(index_of(id))?.clone().filter(|ring| ring.id == id)
    }

    /// The slots of the SRQ `id`, and whether `qp` is a UD queue pair.
    pub(crate) fn srq_slots(&self, id: u32, qp: QpNumber) -> Option<(Arc<SrqSlots>, bool)> {
        let state = self.state.lock().unwrap();
        Some((state.srqs.get(&id)?.0.upgrade()?, state.datagram_qps.contains(&qp)))
    }
}

/// A ring and its reserved CQEs. Dropping the reservation frees the CQEs.
pub(crate) struct Reservation {
    pub(crate) writer: RingWriter,
    cq_members: Arc<CqMembers>,
}

impl Reservation {
    pub(crate) fn refused_wrs(&self) -> &RefusedWrs {
        &self.cq_members.refused_wrs
    }

    /// Tells the CQ of a queue pair on an SRQ, whose number a reset may have changed.
    pub(crate) fn note_transport(&self, qp: QpNumber, datagrams: bool) {
        self.cq_members.state.lock().unwrap().note_transport(qp, datagrams);
    }

    /// Replaces the ring with an empty ring that has a new id.
    pub(crate) fn renew(&mut self, slots: SlotArray) {
        let mut state = self.cq_members.state.lock().unwrap();
        let old = state.remove(self.writer.ring().id);
        let new = state.add(slots);
        // Dropping a ring may deregister memory, which must not happen under the lock.
        drop(state);
        drop((old, std::mem::replace(&mut self.writer, new)));
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut state = self.cq_members.state.lock().unwrap();
        state.reserved -= self.writer.depth();
        // The writer still holds the ring, so this drops no memory.
        state.remove(self.writer.ring().id);
    }
}
