//! Revocation: making sure that no access is left after a key is withdrawn or a gate closed.
//!
//! A peer that runs is waited for, which takes at most one copy. A peer that is stopped between its
//! check and the end of its copy is not: its permit is withdrawn, which cancels the rest of the copy.
//! A peer that does neither in time is given up on. The library's pages that it may touch are then
//! retired, so that they are not reused until it has left.

use super::datagram;
use crate::limits::slot_of;
use crate::nic::Nic;
use crate::nic::keys::Withdrawn;
use crate::nic::peer::Peer;
use crate::os::Activity;
use crate::queue_pair::Qp;
use crate::shared::heap::Block;
use crate::shared::layout::{Mark, Visit};
use crate::spin_lock::Backoff;
use ferroce_driver::{Error, ErrorKind, QpNumber};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// After this the kernel is asked whether the peer runs.
const BRIEFLY: Duration = Duration::from_micros(500);
/// For a peer that the kernel says nothing about: frozen, or in another PID namespace.
const UNKNOWN_PATIENCE: Duration = Duration::from_secs(2);
/// For a peer that runs. The largest copy takes a few seconds.
const RUNNING_PATIENCE: Duration = Duration::from_secs(30);

/// The one queue pair that can reach this process through its queue pair `host`.
#[derive(Clone)]
pub(crate) struct Visitor {
    pub(super) peer: Arc<Peer>,
    pub(super) qp: QpNumber,
    host: QpNumber,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Presence {
    /// No access of its can land in the program's memory any more.
    Gone,
    Inside(Activity),
}

impl Visitor {
    pub(crate) fn of(host: &Qp) -> Option<Self> {
        let qp = host.dest_qpn()?;
        Some(Self { peer: host.nic.peers.get(&host.nic, slot_of(qp))?, qp, host: host.number })
    }

    fn visit(&self) -> &Visit {
        &self.peer.control().qp(self.qp).visit
    }

    /// Its mark, if that is on `host` and, where one is given, on `key`.
    fn mark(&self, key: Option<u32>) -> Option<Mark> {
        // SeqCst pairs with the exchange in `Door::enter`.
        let mark = Mark(self.visit().mark.load(SeqCst));
        let is_ours = mark.target() == self.host && key.is_none_or(|key| key == mark.key());
        (is_ours && !self.peer.is_gone()).then_some(mark)
    }

    pub(super) fn is_inside(&self, key: Option<u32>) -> bool {
        self.mark(key).is_some_and(Mark::is_active)
    }

    /// Looks once, asking the kernel if need be.
    pub(super) fn presence(&self, key: Option<u32>) -> Presence {
        if !self.is_inside(key) {
            return Presence::Gone;
        }
        let mut activity = self.peer.activity();
        if activity == Activity::Stopped {
            self.visit().permit().store(0, SeqCst);
            // If it was continued in between, its call may have started after all.
            activity = self.peer.activity();
        }
        match activity {
            _ if !self.is_inside(key) => Presence::Gone,
            Activity::Stopped => Presence::Gone,
            // It is dying, and its agent's socket will soon say that it is gone.
            Activity::Unknown if !self.peer.is_alive() => Presence::Inside(Activity::Running),
            activity => Presence::Inside(activity),
        }
    }

    /// Says whether it is gone.
    pub(crate) fn wait_until_gone(&self, key: Option<u32>) -> bool {
        if !self.is_inside(key) {
            return true;
        }
        let (start, mut backoff) = (Instant::now(), Backoff::default());
        while self.is_inside(key) && start.elapsed() < BRIEFLY {
            backoff.pause();
        }
        loop {
            let patience = match self.presence(key) {
                Presence::Gone => return true,
                Presence::Inside(Activity::Running) => RUNNING_PATIENCE,
                Presence::Inside(_) => UNKNOWN_PATIENCE,
            };
            if start.elapsed() > patience {
                self.visit().permit().store(0, SeqCst);
                return false;
            }
            std::thread::sleep(BRIEFLY);
        }
    }
}

/// Pages that a peer may still touch.
#[derive(Default)]
pub(crate) struct Retired(Mutex<Vec<Kept>>);

type Kept = (Visitor, Option<u32>, Arc<Block>);

impl Retired {
    /// Keeps `block` for as long as `visitor` has a mark on its host, or on `key` if one is given.
    pub(crate) fn keep(&self, visitor: Visitor, key: Option<u32>, block: Arc<Block>) {
        if visitor.mark(key).is_some() {
            self.0.lock().unwrap().push((visitor, key, block));
        }
    }

    pub(crate) fn sweep(&self) {
        self.0.lock().unwrap().retain(|(visitor, key, _)| visitor.mark(*key).is_some());
    }
}

/// Delivers the sends that have completed at their senders.
pub(crate) fn settle(nic: &Nic) {
    datagram::sort(nic);
    let (_settling, unsettled) =
        (nic.key_users.settling.lock().unwrap(), &nic.control.unsettled_cqs);
    for index in unsettled.indices() {
        unsettled.remove(index);
        // Pairs with the fence of a sender, which adds the index after its message.
        fence(SeqCst);
        nic.cqs.get(index).inspect(|cq| cq.settle());
    }
}

/// Returns once this process's send queues are done with a key that has been withdrawn.
pub(crate) fn wait_for_senders(nic: &Nic) {
    // Pairs with the insertion that comes before each check of a key.
    fence(SeqCst);
    let senders = nic.key_users.send_queues.indices().filter_map(|index| nic.qps.get(index));
    senders.for_each(|qp| qp.wait_for_sender());
}

/// Every peer that could be using a withdrawn key: those of live queue pairs, and those that
/// their queue pair left behind. This process's own responders are done with it on return.
pub(crate) fn everyone(nic: &Nic) -> Vec<Visitor> {
    // Pairs with the insertions that come before each check of a key.
    fence(SeqCst);
    let responders = nic.key_users.responders.indices().filter_map(|index| nic.cqs.get(index));
    responders.for_each(|cq| cq.wait_for_responders());
    let (_finding, visited) =
        (nic.key_users.finding_visitors.lock().unwrap(), &nic.control.visited_qps);
    let still_inside = |index| {
        visited.remove(index);
        let visitor =
            Visitor::of(&*nic.qps.get(index)?).filter(|visitor| visitor.is_inside(None))?;
        visited.insert(index);
        Some(visitor)
    };
    // In this order: a queue pair retires its visitor before it forgets it.
    let mut visitors: Vec<_> = visited.indices().filter_map(still_inside).collect();
    visitors.extend(nic.retired.0.lock().unwrap().iter().map(|(visitor, ..)| visitor.clone()));
    visitors
}

/// Whether no access through a window's withdrawn key is left. It never waits for a peer.
pub(crate) fn have_left(nic: &Nic, withdrawn: &Withdrawn) -> bool {
    let gone = |visitor: &Visitor| visitor.presence(Some(withdrawn.key)) == Presence::Gone;
    let Some(qp) = &withdrawn.qp else { return everyone(nic).iter().all(gone) };
    qp.receive_cq.with(|_| ());
    Visitor::of(qp).iter().all(gone)
        && nic.retired.0.lock().unwrap().iter().all(|(visitor, ..)| gone(visitor))
}

pub(crate) fn stalled(operation: &'static str) -> Error {
    let cause = "a peer is frozen, or stuck in the kernel, in the middle of a copy";
    Error::new(ErrorKind::PeerStalled, operation, cause)
        .with_remedy("thaw or kill that process, and try again")
}
