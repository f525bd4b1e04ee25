//! The owner's half of the hazard scheme: makes sure that no peer's access is left after a key is
//! withdrawn or an epoch has ended.
//!
//! The owner waits for a peer that runs, which takes at most one copy. The owner does not wait for a peer
//! that is stopped between its check and the end of its copy. It zeroes that peer's permit, which cancels
//! the rest of the copy. A peer that is neither running nor stopped is given up on after a timeout. The
//! library's pages that such a peer may touch are not reused until the peer's hazard has gone.

use super::datagram;
use super::peer::Peer;
use crate::limits::slot_of;
use crate::path::{Nic, Qp};
use crate::shm::hazard::{Hazard, HazardSlot};
use crate::shm::heap::Block;
use crate::shm::layout::QpContext;
use crate::sys::Activity;
use crate::sys::spin_lock::Backoff;
use ferroce_driver::{Error, QpNumber, QpState, Result};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// After this long, the kernel is asked whether the peer runs.
const BRIEF_WAIT: Duration = Duration::from_micros(500);
/// For a peer that the kernel says nothing about: one that is frozen, or in another PID namespace.
const TIMEOUT_IF_UNKNOWN: Duration = Duration::from_secs(2);
/// For a peer that runs. The largest copy takes a few seconds.
const TIMEOUT_IF_RUNNING: Duration = Duration::from_secs(30);

/// Lets the peer of a QP that has just been connected start its accesses.
pub(in crate::path) fn begin_epoch(qp: &Qp) {
    let suspended = if qp.device.condition().is_cut_off() { QpContext::SUSPENDED } else { 0 };
    qp.record
        .context
        .epoch
        .store((qp.nic.serial() % QpContext::SUSPENDED).max(1) | suspended, SeqCst);
    suspend_epoch_if_cut_off(qp);
    if qp.state() == QpState::Error {
        end_epoch(qp);
    }
}

/// Suspends the epoch or goes on with it, as the device's condition says. A peer that finds the same epoch
/// again goes on where it was.
pub(in crate::path) fn suspend_epoch_if_cut_off(qp: &Qp) {
    let mut applied = None;
    // The condition may change meanwhile, on another thread.
    while let is_cut_off = qp.device.condition().is_cut_off()
        && applied.replace(is_cut_off) != Some(is_cut_off)
    {
        let suspended = if is_cut_off { QpContext::SUSPENDED } else { 0 };
        let change = |epoch| (epoch != 0).then_some(epoch & !QpContext::SUSPENDED | suspended);
        _ = qp.record.context.epoch.fetch_update(SeqCst, SeqCst, change);
    }
}

/// SeqCst pairs with `AccessGuard::is_open`: a peer that publishes its hazard after this store finds
/// the epoch ended.
pub(in crate::path) fn end_epoch(qp: &Qp) {
    qp.record.context.epoch.store(0, SeqCst);
}

/// The peer's QP that can reach this process's memory through the QP `owner`.
#[derive(Clone)]
pub(crate) struct RemoteAccessor {
    pub(super) peer: Arc<Peer>,
    pub(super) qp: QpNumber,
    owner: QpNumber,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Presence {
    /// No access of the peer's can land in the program's memory any more.
    Gone,
    Active(Activity),
}

impl RemoteAccessor {
    pub(in crate::path) fn of(owner: &Qp) -> Option<Self> {
        let qp = owner.path.shm.dest_qpn()?;
        let peer = owner.nic.paths.shm.peers.get(&owner.nic, slot_of(qp))?;
        Some(Self { peer, qp, owner: owner.number })
    }

    fn slot(&self) -> &HazardSlot {
        &self.peer.control().qp(self.qp).hazard
    }

    /// The peer's hazard, if it names `owner` and, where a key is given, that key.
    fn hazard(&self, key: Option<u32>) -> Option<Hazard> {
        let hazard = self.slot().get();
        let is_ours = hazard.target() == self.owner.0 && key.is_none_or(|key| key == hazard.key());
        (is_ours && !self.peer.is_gone()).then_some(hazard)
    }

    pub(super) fn is_active(&self, key: Option<u32>) -> bool {
        self.hazard(key).is_some_and(Hazard::is_active)
    }

    /// Looks once, and asks the kernel about the peer if need be.
    pub(super) fn presence(&self, key: Option<u32>) -> Presence {
        if !self.is_active(key) {
            return Presence::Gone;
        }
        let mut activity = self.peer.activity();
        if activity == Activity::Stopped {
            self.slot().permit().store(0, SeqCst);
            // If the peer was continued in between, its system call may have started after all.
            activity = self.peer.activity();
        }
        match activity {
            _ if !self.is_active(key) => Presence::Gone,
            Activity::Stopped => Presence::Gone,
            // The peer is dying, and its socket will soon say that it is gone.
            Activity::Unknown if !self.peer.is_alive() => Presence::Active(Activity::Running),
            activity => Presence::Active(activity),
        }
    }

    /// Says whether the peer's access has ended, as opposed to the wait having timed out.
    pub(crate) fn wait_until_gone(&self, key: Option<u32>) -> bool {
        if !self.is_active(key) {
            return true;
        }
        let (start, mut backoff) = (Instant::now(), Backoff::default());
        while self.is_active(key) && start.elapsed() < BRIEF_WAIT {
            backoff.pause();
        }
        loop {
            let timeout = match self.presence(key) {
                Presence::Gone => return true,
                Presence::Active(Activity::Running) => TIMEOUT_IF_RUNNING,
                Presence::Active(_) => TIMEOUT_IF_UNKNOWN,
            };
            if start.elapsed() > timeout {
                self.slot().permit().store(0, SeqCst);
                return false;
            }
            std::thread::sleep(BRIEF_WAIT);
        }
    }
}

#[derive(Default)]
pub(crate) struct Revocation {
    /// Pages that a peer may still touch, each with that peer and the key that the peer uses.
    deferred: Mutex<Vec<DeferredFree>>,
    /// Peers add to `cqs_with_messages` and `accessed_qps` with no lock. A thread that takes an index out
    /// of one of those sets holds the matching lock until it has acted on the index.
    delivering: Mutex<()>,
    finding_accessors: Mutex<()>,
}

type DeferredFree = (RemoteAccessor, Option<u32>, Arc<Block>);

impl Revocation {
    /// Keeps `block` for as long as the hazard of `accessor` names its owner and, if given, `key`.
    pub(crate) fn defer_free(&self, accessor: RemoteAccessor, key: Option<u32>, block: Arc<Block>) {
        if accessor.hazard(key).is_some() {
            self.deferred.lock().unwrap().push((accessor, key, block));
        }
    }

    pub(super) fn free_unused(&self) {
        self.deferred.lock().unwrap().retain(|(accessor, key, _)| accessor.hazard(*key).is_some());
    }

    /// The peers whose access has outlasted their QP's connection, or a region.
    fn late_accessors(&self) -> Vec<RemoteAccessor> {
        self.deferred.lock().unwrap().iter().map(|(accessor, ..)| accessor.clone()).collect()
    }
}

/// Withdraws a region's key, and returns once no access through the key can land. `block` has the
/// region's pages if they are the library's.
pub(crate) fn revoke_region(nic: &Nic, key: u32, block: Option<&Arc<Block>>) -> Result<()> {
    // Sends that have completed at their sender must land while they still can.
    deliver_completed_sends(nic);
    nic.keys.withdraw_region(key)?;
    block.inspect(|block| nic.paths.shm.leases.keep_if_leased(nic, key, block));
    nic.quiesce_send_queues();
    nic.quiesce_responders();
    for accessor in
        accessors(nic).into_iter().filter(|accessor| !accessor.wait_until_gone(Some(key)))
    {
        let block = block.ok_or_else(|| Error::peer_stalled("deregister memory"))?;
        nic.paths.shm.revocation.defer_free(accessor, Some(key), block.clone());
    }
    Ok(())
}

/// Delivers the sends that have completed at their senders.
fn deliver_completed_sends(nic: &Nic) {
    datagram::deliver_all(nic);
    let _delivering = nic.paths.shm.revocation.delivering.lock().unwrap();
    for index in nic.control.cqs_with_messages.indices() {
        nic.control.cqs_with_messages.remove(index);
        // Pairs with the fence of a sender, which adds the index after its message.
        fence(SeqCst);
        nic.cqs.get(index).inspect(|cq| cq.serve_responders());
    }
}

/// Every peer that could be using a key that was withdrawn before the call.
pub(crate) fn accessors(nic: &Nic) -> Vec<RemoteAccessor> {
    let (revocation, accessed) = (&nic.paths.shm.revocation, &nic.control.accessed_qps);
    // Pairs with the insertion in `AccessGuard::enter`.
    fence(SeqCst);
    let _finding = revocation.finding_accessors.lock().unwrap();
    let still_active = |index| {
        accessed.remove(index);
        let accessor =
            RemoteAccessor::of(&*nic.qps.get(index)?).filter(|peer| peer.is_active(None))?;
        accessed.insert(index);
        Some(accessor)
    };
    // In this order, because a QP defers the freeing of its ring before it forgets its peer.
    let mut accessors: Vec<_> = accessed.indices().filter_map(still_active).collect();
    accessors.extend(revocation.late_accessors());
    accessors
}

/// Whether no peer uses a withdrawn key. `qp` is the only QP that could reach the key, if there is one.
pub(in crate::path) fn is_key_unused(nic: &Nic, key: u32, qp: Option<&Qp>) -> bool {
    let is_gone = |accessor: &RemoteAccessor| accessor.presence(Some(key)) == Presence::Gone;
    let Some(qp) = qp else { return accessors(nic).iter().all(is_gone) };
    RemoteAccessor::of(qp).iter().all(is_gone)
        && nic.paths.shm.revocation.late_accessors().iter().all(is_gone)
}
