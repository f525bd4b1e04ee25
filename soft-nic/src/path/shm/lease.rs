//! Lets a program reach a peer's region by its own loads and stores. [`LeaseTable`] has the protocol.
//!
//! [`LeaseTable`]: crate::shm::lease_table::LeaseTable

use super::peer::Peer;
use super::peers::Reach;
use crate::limits::slot_of;
use crate::path::{Nic, Qp};
use crate::shm::heap::Block;
use crate::shm::key_entry::{KeyEntry, Version};
use crate::shm::key_table::{LEASABLE, Scope};
use crate::shm::layout::QpContext;
use crate::shm::lease_table::{LEASES, LeasedKey};
use crate::shm::segment::View;
use ferroce_driver::Access;
use slab::Slab;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

/// What a process has once for leases.
#[derive(Default)]
pub(crate) struct Leases {
    /// The places in this process's table that are in use.
    places: Mutex<Slab<()>>,
    /// The pages of freed regions, each with a peer that still has a lease on the pages.
    deferred: Mutex<Vec<DeferredFree>>,
}

type DeferredFree = (Arc<Peer>, LeasedKey, Arc<Block>);

impl Leases {
    /// Keeps the pages of a region whose key is withdrawn, if some process has a lease on them.
    pub(super) fn keep_if_leased(&self, nic: &Nic, key: u32, block: &Arc<Block>) {
        if nic.control.leases.take_mark(nic.paths.shm.this.keys.index_of(key)) {
            let (key, peers) = (LeasedKey::new(nic.slot, key), nic.paths.shm.peers.all(nic));
            let holders = peers.into_iter().filter(|peer| peer.control().leases.has(key));
            self.deferred.lock().unwrap().extend(holders.map(|peer| (peer, key, block.clone())));
        }
    }

    pub(super) fn free_unused(&self) {
        let mut deferred = self.deferred.lock().unwrap();
        deferred.retain(|(peer, key, _)| !peer.is_gone() && peer.control().leases.has(*key));
    }
}

/// A place in this process's table of leases.
struct Place(Arc<Nic>, usize);

impl Drop for Place {
    fn drop(&mut self) {
        let Self(nic, place) = self;
        if !nic.generation.is_inherited() {
            nic.control.leases.give_up(*place);
            nic.paths.shm.leases.places.lock().unwrap().remove(*place);
        }
    }
}

/// Bytes of a peer's region, which stay mapped in this process, and are not reused, until the drop.
pub struct Lease {
    bytes: View<[AtomicU8]>,
    entry: View<KeyEntry>,
    version: Version,
    /// The contexts of the peer's QP and of this process's QP, each with its epoch.
    connection: [(View<QpContext>, u32); 2],
    peer: Arc<Peer>,
    place: Place,
}

impl Lease {
    /// Checks what the peer of `qp` would check of a request with the rights `need`.
    pub(crate) fn take(qp: &Qp, key: u32, need: Access, range: (u64, usize)) -> Option<Self> {
        let (nic, target) = (&qp.nic, qp.path.shm.dest_qpn().filter(|_| qp.is_ready_to_send())?);
        let Reach::Attached(peer) = nic.paths.shm.peers.reach(nic, slot_of(target)) else {
            return None;
        };
        let context = peer.segment.control.map(|control| &control.qp(target).context);
        let epoch = context.open_epoch()?;
        let own = nic.paths.shm.this.segment.control.map(|control| &control.qp(qp.number).context);
        let own_epoch = own.open_epoch()?;
        let allowed = Access::from_bits_retain(context.access.load(Relaxed));
        (context.dest_qpn.load(Relaxed) == qp.number.0 && allowed.contains(need)).then_some(())?;

        let mut places = nic.paths.shm.leases.places.lock().unwrap();
        let place = (places.len() < LEASES).then(|| Place(nic.clone(), places.insert(())))?;
        drop(places);
        nic.control.leases.take(place.1, LeasedKey::new(peer.identity.slot, key));
        let index = peer.keys.index_of(key);
        peer.control().leases.mark_leased(index);
        let scope = Scope { pd: context.pd.load(Relaxed), qp: context.serial.load(Relaxed) };
        let grant = peer.keys.authorize(key, scope, need | LEASABLE).ok()?;
        let at = grant.translate(range.0, range.1 as u64).ok()?;
        let bytes = peer.segment.view(at.offset, range.1)?;
        let entry = peer.segment.control.map(|control| &control.keys[index]);
        Some(Self {
            bytes,
            entry,
            version: grant.version,
            connection: [(context, epoch), (own, own_epoch)],
            peer,
            place,
        })
    }

    /// The bytes. Other processes may access them at any time.
    #[inline]
    pub fn memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(NonNull::from(&*self.bytes).cast(), self.bytes.len())
    }

    /// Whether the peer lives and still has the key, and both ends of the connection still work.
    #[inline]
    pub fn is_valid(&self) -> bool {
        self.entry.is_at(self.version)
            && self.connection.iter().all(|(context, epoch)| context.epoch.load(Relaxed) == *epoch)
            && self.peer.is_alive()
            && !self.place.0.generation.is_inherited()
    }
}
