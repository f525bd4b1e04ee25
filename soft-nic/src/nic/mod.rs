//! What a process has once, however often it opens the device.

mod agent;
pub(crate) mod kernel_copies;
pub(crate) mod key_users;
pub(crate) mod keys;
pub(crate) mod peer;
pub(crate) mod peers;
mod registry;

use crate::completion::Cq;
use crate::limits::{COMPLETION_QUEUES, QUEUE_PAIRS, SLOTS, describe};
use crate::local::visitors::Retired;
use crate::os::{
    self, Bell, Generation, GuardPage, PerProcess, Socket, SpareDescriptor, Thread, Tracker,
};
use crate::queue_pair::Qp;
use crate::shared::heap::Heap;
use crate::shared::layout::{Control, VERSION};
use crate::shared::segment::{Segment, View};
use crate::spin_lock::SpinLock;
use crate::wire::Wire;
use ferroce_driver::{DeviceInfo, Error, ErrorKind, Result};
use kernel_copies::KernelCopies;
use key_users::KeyUsers;
use keys::Keys;
use peer::{Identity, Peer};
use peers::Peers;
use registry::Registry;
use std::io;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, Weak};

/// The name of the agent thread, by which tools find the processes.
pub(crate) const AGENT: &str = "ferroce-agent";

const OPEN: &str = "open soft0";

pub(crate) struct Nic {
    pub(crate) generation: Generation,
    pub(crate) info: DeviceInfo,
    pub(crate) control: View<Control>,
    pub(crate) heap: Arc<Heap>,
    /// This process, as a peer of its own queue pairs.
    pub(crate) this: Arc<Peer>,
    pub(crate) peers: Peers,
    pub(crate) keys: Keys,
    pub(crate) key_users: KeyUsers,
    pub(crate) spare_descriptor: SpareDescriptor,
    pub(crate) program_memory: Tracker,
    pub(crate) qps: Registry<Qp>,
    pub(crate) cqs: Registry<Cq>,
    pub(crate) retired: Retired,
    /// Held while datagrams are taken from peers' outboxes.
    pub(crate) sorting_datagrams: SpinLock<()>,
    pub(crate) wire: Wire,
    /// The queue pairs that have yet to learn whether their peers want packets.
    pub(crate) undecided: Mutex<Vec<Weak<Qp>>>,
    serials: AtomicU32,
    stopping: AtomicBool,
    kernel_copies: Arc<KernelCopies>,
}

impl Nic {
    fn new() -> Result<Self> {
        let system = |call| move |error| out_of_resources(OPEN, call, error);
        let segment = Arc::new(Segment::create().map_err(system("creating shared memory"))?);
        let guard = GuardPage::new().map_err(system("mmap"))?;
        let id = os::random().map_err(system("getrandom"))? | 1;
        let salt = os::random().map_err(system("getrandom"))? as u32;
        os::note_opening_user();
        let (slot, listener) = claim_slot(id)?;
        let identity = Identity { id, slot, salt, guard: guard.address() };
        let keys = Keys::new(&segment.control, salt).map_err(system("mmap"))?;
        let bell = Bell::new().map_err(system("eventfd"))?;
        segment.control.peers[usize::from(slot)].id.store(id, Relaxed);
        let story = &segment.control.story;
        story.version.store(VERSION, Relaxed);
        story.id.store(id, Relaxed);
        story.user.store(os::user(), Relaxed);
        story.slot.store(slot.into(), Relaxed);
        story.socket.store(listener.inode().map_err(system("fstat"))?, SeqCst);
        let this = Arc::new(Peer::this(identity, segment.clone(), bell, keys.table.clone()));
        let gate = segment.control.map(|control| &control.copy_gate);
        let kernel_copies = Arc::new(KernelCopies::new(gate, guard));
        Ok(Self {
            generation: Generation::current(),
            info: describe(),
            control: segment.control.clone(),
            heap: Heap::new(segment.clone()),
            wire: Wire::new(this.clone()),
            undecided: Mutex::default(),
            this,
            peers: Peers::new(listener).map_err(system("epoll"))?,
            keys,
            key_users: KeyUsers::default(),
            spare_descriptor: SpareDescriptor::new().map_err(system("opening a socket"))?,
            // A QP number comes round again as late as it can: an old peer may still use it. The first
            // is random, so that it differs from that of another user's process in the same slot.
            qps: Registry::new("queue pairs", QUEUE_PAIRS, QUEUE_PAIRS, (id >> 40) as usize),
            cqs: Registry::new("completion queues", COMPLETION_QUEUES, 64, 0),
            retired: Retired::default(),
            sorting_datagrams: SpinLock::default(),
            serials: AtomicU32::new(1),
            stopping: AtomicBool::new(false),
            program_memory: Tracker::new(kernel_copies.clone()),
            kernel_copies,
        })
    }

    /// A number that is not zero, and differs from the four billion before it.
    pub(crate) fn serial(&self) -> u32 {
        std::iter::repeat_with(|| self.serials.fetch_add(1, Relaxed)).find(|&n| n != 0).unwrap_or(1)
    }

    /// Refuses the use of a parent's objects in a forked child.
    #[inline(always)]
    pub(crate) fn check_owner(&self, operation: &'static str) -> Result<()> {
        if self.generation.is_inherited() { Err(inherited(operation)) } else { Ok(()) }
    }
}

#[cold]
#[inline(never)]
fn inherited(operation: &'static str) -> Error {
    Error::new(ErrorKind::InvalidState, operation, "the object was made before a fork")
        .with_remedy("open the device again in the child")
}

/// An error from the system, with the limit to raise if that is the likely cause.
pub(crate) fn out_of_resources(operation: &'static str, call: &str, error: io::Error) -> Error {
    match limit_to_raise(&error) {
        Some(remedy) => Error::system(operation, call, error).with_remedy(remedy),
        None => Error::system(operation, call, error),
    }
}

/// The remedy for a system call that has met a limit of the process's.
pub fn limit_to_raise(error: &io::Error) -> Option<&'static str> {
    match error.raw_os_error()? {
        libc::EMFILE => Some("raise the limit on open files (ulimit -n)"),
        libc::EFBIG => Some("raise the limit on file size (ulimit -f)"),
        libc::ENOMEM => Some("free memory, or raise the limit on address space (ulimit -v)"),
        _ => None,
    }
}

/// Takes a host-wide slot, by being the one to bind its name.
fn claim_slot(random: u64) -> Result<(u16, Socket)> {
    let usable = SLOTS as u64 - 2;
    for step in 0..usable {
        let slot = (1 + ((random >> 8) + step) % usable) as u16;
        match Socket::listen(&slot.to_string()) {
            Ok(listener) => return Ok((slot, listener)),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            Err(error) => return Err(out_of_resources(OPEN, "binding a Unix socket", error)),
        }
    }
    let cause = format_args!("{usable} processes have it open, which is the limit for one user");
    Err(Error::new(ErrorKind::LimitExceeded, OPEN, cause))
}

/// The NIC with its agent. The agent stops when the program's last object is gone.
pub(crate) struct Running {
    nic: Arc<Nic>,
    agent: Option<Thread>,
}

impl Running {
    pub(crate) fn get() -> Result<Arc<Self>> {
        static CURRENT: PerProcess<Mutex<Weak<Running>>> = PerProcess::new();
        let mut current = CURRENT.get().lock().unwrap();
        if let Some(running) = current.upgrade() {
            return Ok(running);
        }
        let nic = Arc::new(Nic::new()?);
        let agent = agent::spawn(nic.clone())
            .map_err(|error| out_of_resources(OPEN, "starting a thread", error))?;
        let running = Arc::new(Self { nic, agent: Some(agent) });
        *current = Arc::downgrade(&running);
        Ok(running)
    }
}

impl Deref for Running {
    type Target = Arc<Nic>;

    fn deref(&self) -> &Arc<Nic> {
        &self.nic
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // After a fork, the thread exists only in the parent.
        let Some(agent) = self.agent.take_if(|_| !self.nic.generation.is_inherited()) else {
            return;
        };
        self.nic.wire.linger();
        self.nic.heap.close();
        self.nic.stopping.store(true, SeqCst);
        self.nic.this.bell.ring();
        agent.join();
        self.nic.wire.close();
    }
}
