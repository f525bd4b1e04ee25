//! The shared-memory path, between QPs on one host. There are no packets.
//!
//! A request is carried out in one of two ways. A *direct* request is carried out by the requester,
//! which checks the key in the peer's table and copies, as a DMA engine would. The peer's process takes
//! no part. A *bounced* request travels through the peer's message ring, and a poller or the progress
//! thread there carries it out and replies. Only requests that succeed are direct. Whatever cannot be
//! done directly, or looks wrong, is bounced, so the core's responder decides every error.
//!
//! | module | job |
//! | --- | --- |
//! | `requester`, `remote_qp` | Chooses the way for each request, and holds the peer's QP |
//! | `direct`, `direct_send`, `cooperative_copy`, `bounce` | The ways |
//! | `parts` | Cuts a long direct request into parts, and copies each by stores or by system call |
//! | `stream`, `stream_server` | Bounces a run of requests that would each need a system call |
//! | `message`, `responder` | The messages in a ring, and their consumer |
//! | `pacing` | Keeps the ends of a stream of sends off each other's cache lines |
//! | `shared_rq` | The copy of a receive queue that the peer reads |
//! | `datagram` | Unreliable datagrams |
//! | `access_guard`, `revoke`, `kernel_copies` | Ends a peer's access to memory |
//! | `lease` | Lets the program reach a peer's region by loads and stores |
//! | `peer`, `peers` | Finds other processes, and maps their memory |

mod access_guard;
mod bounce;
mod cooperative_copy;
pub(super) mod datagram;
mod direct;
mod direct_send;
pub(crate) mod kernel_copies;
pub(crate) mod lease;
mod message;
mod pacing;
mod parts;
pub(super) mod peer;
pub(crate) mod peers;
mod remote_qp;
pub(super) mod requester;
pub(super) mod responder;
pub(crate) mod revoke;
pub(super) mod shared_rq;
mod stream;
pub(crate) mod stream_server;

use crate::shm::this_process::{OPEN, ThisProcess};
use crate::sys::spin_lock::SpinLock;
use crate::sys::{Socket, SpareDescriptor, out_of_resources};
use ferroce_driver::{QpNumber, Result};
use lease::Leases;
use peer::Peer;
use peers::Peers;
use revoke::Revocation;
use shared_rq::SharedRq;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU32};

/// What a process has once for the shared-memory path.
pub(crate) struct ShmPath {
    /// This process, as the peer of its own QPs.
    pub(super) this: Arc<Peer>,
    pub(crate) peers: Peers,
    pub(crate) revocation: Revocation,
    leases: Leases,
    pub(crate) spare_descriptor: SpareDescriptor,
    /// Held while datagrams are taken from the peers' rings.
    delivering_datagrams: SpinLock<()>,
}

impl ShmPath {
    /// Peers attach at `listener`.
    pub(super) fn new(process: &ThisProcess, listener: Socket) -> Result<Self> {
        let system = |call| move |error| out_of_resources(OPEN, call, error);
        Ok(Self {
            this: Arc::new(Peer::this(process)),
            peers: Peers::new(listener).map_err(system("epoll"))?,
            revocation: Revocation::default(),
            leases: Leases::default(),
            spare_descriptor: SpareDescriptor::new().map_err(system("opening a socket"))?,
            delivering_datagrams: SpinLock::default(),
        })
    }

    /// Frees the pages that were kept for peers which are now done with them.
    pub(crate) fn free_unused(&self) {
        self.revocation.free_unused();
        self.leases.free_unused();
    }
}

/// What a QP has for the shared-memory path, outside the locks of its queues.
#[derive(Default)]
pub(crate) struct ShmQp {
    pub(super) shared_rq: Option<SharedRq>,
    /// The peer's cache line that the next request will probably write. See `requester`.
    pub(super) next_store: AtomicPtr<u8>,
    /// One more than the number of the peer's QP, or zero.
    dest_qpn: AtomicU32,
}

impl ShmQp {
    pub(super) fn new(shared_rq: Option<SharedRq>) -> Self {
        Self { shared_rq, ..Self::default() }
    }

    fn dest_qpn(&self) -> Option<QpNumber> {
        self.dest_qpn.load(SeqCst).checked_sub(1).map(QpNumber)
    }

    pub(super) fn set_dest_qpn(&self, peer: Option<QpNumber>) {
        self.dest_qpn.store(peer.map_or(0, |peer| peer.0 + 1), SeqCst);
    }
}
