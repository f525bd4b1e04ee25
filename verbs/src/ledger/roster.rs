//! Which ledgers complete on a completion queue, and how much of its room they have reserved.

use super::{Pool, Refusals, Ring, RingWriter, Room, SPECIAL};
use ferroce_driver::{Error, ErrorKind, QpNumber, Result};
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, Weak};

/// A ring's name is a generation above this many bits of index.
const INDEX_BITS: u32 = 20;

/// No ring of a queue pair has this index, in any generation.
pub(super) const LAST_INDEX: u32 = (1 << INDEX_BITS) - 1;

pub(crate) struct Roster {
    members: Mutex<Members>,
    pub(crate) refusals: Refusals,
}

struct Members {
    capacity: u32,
    reserved: u32,
    rings: Vec<Option<Arc<Ring>>>,
    /// The next name of each index that is free.
    free: VecDeque<u32>,
    /// Each pool with its depth, which stays reserved while it lives: the completions of shared
    /// receives outlast their queue pair.
    pools: HashMap<u32, (Weak<Pool>, u32)>,
    /// The UD queue pairs that use those. One stays after its end, for its last completions.
    datagram_qps: HashSet<QpNumber>,
}

fn index_of(name: u32) -> usize {
    name as usize % (1 << INDEX_BITS)
}

impl Members {
    fn reserve(&mut self, what: &str, entries: u32) -> Result<()> {
        let dead = self.pools.extract_if(|_, (pool, _)| pool.strong_count() == 0);
        self.reserved -= dead.map(|(_, (_, depth))| depth).sum::<u32>();
        let (left, capacity) = (self.capacity - self.reserved, self.capacity);
        if entries > left {
            let cause = format_args!(
                "{what} is {entries}, and the completion queue has {left} of its {capacity} entries left"
            );
            return Err(Error::new(ErrorKind::LimitExceeded, "create a queue pair", cause)
                .with_remedy("give the completion queue the sum of its queue pairs' depths"));
        }
        self.reserved += entries;
        Ok(())
    }

    fn add(&mut self, room: Room) -> RingWriter {
        let name = self.free.pop_front().unwrap_or_else(|| {
            assert!(self.rings.len() < LAST_INDEX as usize, "the completion queue is out of names");
            self.rings.push(None);
            self.rings.len() as u32 - 1
        });
        let writer = RingWriter::new(name, room);
        self.rings[index_of(name)] = Some(writer.ring().clone());
        writer
    }

    fn remove(&mut self, name: u32) -> Option<Arc<Ring>> {
        // An index whose generations are used up is not used again.
        self.free.extend(Some(name + (1 << INDEX_BITS)).filter(|next| *next < SPECIAL as u32));
        self.rings[index_of(name)].take()
    }
}

impl Roster {
    /// No ring of a queue pair has this name.
    pub(crate) const UNUSED_NAME: u32 = SPECIAL as u32 - 1;

    pub(crate) fn new(capacity: u32) -> Arc<Self> {
        let (rings, free, pools, datagram_qps) = Default::default();
        let members = Members { capacity, reserved: 0, rings, free, pools, datagram_qps };
        Arc::new(Self { members: Mutex::new(members), refusals: Refusals::default() })
    }

    /// Changes the capacity, once `resize` has done so on the device and returned the new one.
    pub(crate) fn resize(&self, entries: u32, resize: impl FnOnce() -> Result<u32>) -> Result<()> {
        let mut members = self.members.lock().unwrap();
        if entries < members.reserved {
            let cause = format_args!("entries is {entries}, and {} are reserved", members.reserved);
            return Err(Error::new(ErrorKind::InvalidInput, "resize the completion queue", cause)
                .with_remedy("drop queue pairs first"));
        }
        members.capacity = resize()?;
        Ok(())
    }

    /// Makes a ring, and reserves an entry for each of its slots.
    pub(crate) fn join(self: &Arc<Self>, what: &str, depth: u32) -> Result<Reservation> {
        let (room, mut members) = (Room::new(depth)?, self.members.lock().unwrap());
        members.reserve(what, depth)?;
        Ok(Reservation { writer: members.add(room), roster: self.clone() })
    }

    /// Lets one more queue pair complete `pool`'s receives here. The first reserves room for all.
    pub(crate) fn seat(&self, pool: &Arc<Pool>, qp: QpNumber, datagrams: bool) -> Result<()> {
        let mut members = self.members.lock().unwrap();
        if !members.pools.contains_key(&pool.name) {
            members.reserve("the shared receive queue's depth", pool.depth())?;
            members.pools.insert(pool.name, (Arc::downgrade(pool), pool.depth()));
        }
        match datagrams {
            true => members.datagram_qps.insert(qp),
            false => members.datagram_qps.remove(&qp),
        };
        Ok(())
    }

    pub(crate) fn ring(&self, name: u32) -> Option<Arc<Ring>> {
        let members = self.members.lock().unwrap();
        members.rings.get(index_of(name))?.clone().filter(|ring| ring.name == name)
    }

    /// A pool, and whether `qp` takes datagrams from it.
    pub(crate) fn pool(&self, name: u32, qp: QpNumber) -> Option<(Arc<Pool>, bool)> {
        let members = self.members.lock().unwrap();
        Some((members.pools.get(&name)?.0.upgrade()?, members.datagram_qps.contains(&qp)))
    }
}

/// A ring with its room in a completion queue.
pub(crate) struct Reservation {
    pub(crate) writer: RingWriter,
    roster: Arc<Roster>,
}

impl Reservation {
    pub(crate) fn refusals(&self) -> &Refusals {
        &self.roster.refusals
    }

    /// Swaps the ring for an empty one with another name.
    pub(crate) fn renew(&mut self, room: Room) {
        let mut members = self.roster.members.lock().unwrap();
        let old = members.remove(self.writer.ring().name);
        let new = members.add(room);
        // Dropping a ring may drop memory, which is not done under the lock.
        drop(members);
        drop((old, std::mem::replace(&mut self.writer, new)));
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut members = self.roster.members.lock().unwrap();
        members.reserved -= self.writer.depth();
        // The writer still holds the ring, so this drops no memory.
        members.remove(self.writer.ring().name);
    }
}
