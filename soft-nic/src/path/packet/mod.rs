//! The packet path: RoCE v2 between any two QPs, over the links.
//!
//! | module | job |
//! | --- | --- |
//! | `requester`, `responder`, `datagram` | Joins a QP to the state machines in `roce` |
//! | `demux`, `slow_path` | Takes each packet that arrives to its QP, to the connection manager or to another process |
//! | `rx_polling` | Which thread reads the links, and when |
//! | `multicast` | The groups that QPs have joined |
//!
//! The receive lock is taken before any lock of a queue.

pub(super) mod datagram;
mod demux;
mod multicast;
mod remote;
pub(super) mod requester;
pub(super) mod responder;
pub(crate) mod rx_polling;
#[cfg(test)]
mod simulation;
mod slow_path;
mod timers;

use super::{Nic, Qp};
use crate::core::data_path::Caller;
use crate::link::batch::Batch;
use crate::link::context::LinkContext;
use crate::link::port::Port;
use crate::link::route::Route;
use crate::link::tap::Tap;
use crate::link::xdp::XdpLink;
use crate::link::{Link, RxState};
use crate::roce::packet::Header;
use crate::roce::reorder::ReorderBudget;
use crate::roce::{Payload, Sink};
use crate::shm::layout::port_bit;
use crate::shm::sleep::Urgency;
use crate::sys;
use crate::sys::spin_lock::SpinLock;
use demux::Demux;
use ferroce_driver::{OPEN, Result};
use multicast::Membership;
use remote::Remotes;
use rx_polling::PollHints;
use std::convert::Infallible;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use timers::Timers;

/// How long opening a port waits for the kernel to steer packets to the new socket. The port's other
/// processes forward packets meanwhile.
const STEERING_TIMEOUT: Duration = Duration::from_millis(200);
/// While a port has AF_XDP rings, a poller reads a silent socket only once in this many polls. The
/// progress thread watches the sockets instead.
const POLLS_PER_SOCKET_READ: u32 = 256;
/// While packets keep coming, the timers run once in this many reads.
const READS_PER_TIMER_CHECK: u32 = 64;

/// A link that packets arrive by: a port's own, or that of a multicast group on the port's interface.
#[derive(Clone)]
struct Source {
    port: Arc<Port>,
    multicast: Option<Arc<Membership>>,
}

/// All that the receive lock guards.
#[derive(Default)]
struct Rx {
    sources: Vec<Source>,
    has_rings: bool,
    state: RxState,
    demux: Demux,
    /// How many reads in a row have found small datagrams in a socket.
    streak: u32,
    polls: u32,
    /// How many reads in a row have found packets since the timers last ran.
    busy_reads: u32,
}

impl Rx {
    /// Reads each source once, and says how many bursts that gave.
    #[inline]
    fn read(&mut self, nic: &Nic, caller: Caller) -> usize {
        let Self { sources, has_rings, state, demux, streak, polls, busy_reads } = self;
        *polls = polls.wrapping_add(1);
        let is_quiet = caller == Caller::Program && *streak == 0;
        state.skips_sockets =
            *has_rings && is_quiet && !polls.is_multiple_of(POLLS_PER_SOCKET_READ);
        (state.reads_many, state.from_sockets, demux.caller) = (*streak > 1, 0, caller);
        let mut found = 0;
        for Source { port, multicast } in &*sources {
            found += match multicast {
                None => port.receive(state, |header, burst| demux.take(nic, port, header, burst)),
                Some(group) => group.receive(nic, state, demux),
            };
        }
        let is_streak = state.from_sockets > 0 && !std::mem::take(&mut demux.had_large_burst);
        *streak = if is_streak { streak.saturating_add(1) } else { 0 };
        if found > 0 || demux.has_leftovers() {
            demux.finish(nic);
        }
        // A response that still waits in the socket must not be taken for silence.
        *busy_reads += 1;
        if found == 0 || *busy_reads > READS_PER_TIMER_CHECK {
            *busy_reads = 0;
            if let Some(at) = nic.paths.packet.timers.earliest()
                && let now = Instant::now()
                && now >= at
            {
                requester::run_timers(nic, now, caller);
            }
        }
        found
    }
}

/// What a process has once for the packet path.
pub(crate) struct PacketPath {
    pub(crate) context: Arc<LinkContext>,
    slot: u16,
    is_open: AtomicBool,
    /// A port stays open until the process closes its last device.
    sources: Mutex<Vec<Source>>,
    /// The ports among the sources. This lock is a leaf, so a send queue may take it.
    ports: Mutex<Vec<Arc<Port>>>,
    opening_rings: Mutex<()>,
    rx: SpinLock<Option<Box<Rx>>>,
    /// The threads that wait for the receive lock. Pollers would otherwise never let go of the lock.
    rx_waiters: AtomicU32,
    #[expect(clippy::vec_box, reason = "a batch moves in and out on the hot path")]
    spare_batches: SpinLock<Vec<Box<Batch>>>,
    taps: Mutex<Vec<Weak<Tap>>>,
    hints: PollHints,
    remotes: Remotes,
    timers: Timers,
    reorder_budget: ReorderBudget,
}

impl PacketPath {
    pub(super) fn new(context: Arc<LinkContext>, slot: u16) -> Self {
        Self {
            context,
            slot,
            is_open: false.into(),
            sources: Mutex::default(),
            ports: Mutex::default(),
            opening_rings: Mutex::default(),
            rx: SpinLock::default(),
            rx_waiters: 0.into(),
            spare_batches: SpinLock::default(),
            taps: Mutex::default(),
            hints: PollHints::default(),
            remotes: Remotes::default(),
            timers: Timers::new(),
            reorder_budget: ReorderBudget::default(),
        }
    }

    /// Whether the process has a port open.
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.is_open.load(Acquire)
    }

    /// Runs `work` with a batch, and sends what `work` leaves in the batch.
    #[inline]
    fn with_batch<R>(&self, work: impl FnOnce(&mut Batch) -> R) -> R {
        let mut batch = self.take_batch();
        let result = work(&mut batch);
        self.return_batch(batch);
        result
    }

    /// Sends one packet that belongs to none of the program's QPs.
    pub(super) fn send_datagram(&self, route: &Arc<Route>, header: &Header, bytes: &[u8]) {
        let fill = |into: &mut Payload<'_>| {
            into.bytes.copy_from_slice(bytes);
            Ok::<_, Infallible>(())
        };
        let Ok(()) = self.with_batch(|batch| batch.to(route).send(header, bytes.len(), fill));
    }

    #[inline]
    fn take_batch(&self) -> Box<Batch> {
        let spare = self.spare_batches.lock().pop();
        spare.unwrap_or_default()
    }

    #[inline]
    fn return_batch(&self, mut batch: Box<Batch>) {
        batch.flush();
        self.spare_batches.lock().push(batch);
    }

    /// Takes the receive lock, and so waits for the packets that are being handled and for their
    /// answers. Call it under no lock of a queue.
    fn with_rx<R>(&self, work: impl FnOnce(&mut Rx) -> R) -> R {
        self.rx_waiters.fetch_add(1, Relaxed);
        let mut rx = self.rx.lock();
        self.rx_waiters.fetch_sub(1, Relaxed);
        work(rx.get_or_insert_with(Box::default))
    }

    /// Handles the packets that have arrived, unless another thread is doing that.
    #[inline]
    fn try_read(&self, nic: &Nic, caller: Caller) -> Option<usize> {
        let mut rx = (self.rx_waiters.load(Relaxed) == 0).then(|| self.rx.try_lock())??;
        Some(rx.as_mut()?.read(nic, caller))
    }

    /// Returns once no packet is being handled, and lets go of `qp`. Call it under no lock.
    pub(super) fn forget(&self, qp: &Arc<Qp>) {
        self.leave_groups(qp, None);
        if self.is_open() {
            self.with_rx(|rx| rx.demux.forget(qp));
        }
    }

    /// Has every receiving thread read these sources from now on.
    fn publish(&self, sources: &[Source]) {
        let has_rings = sources.iter().any(|source| source.port.xdp.get().is_some());
        self.with_rx(|rx| (rx.sources, rx.has_rings) = (sources.to_vec(), has_rings));
        self.is_open.store(!sources.is_empty(), Release);
        self.hints.sources_changed.store(true, SeqCst);
        self.context.notifier.wake_progress_thread(Urgency::Now);
    }

    /// The port on `address`, which is opened if need be. Call it under no lock of a queue.
    pub(crate) fn port(
        &self,
        nic: &Nic,
        operation: &'static str,
        address: IpAddr,
    ) -> Result<Arc<Port>> {
        let mut sources = self.sources.lock().unwrap();
        if let Some(port) = self.open_port(address) {
            return Ok(port);
        }
        let port = Arc::new(Port::open(&self.context.child(None), operation, address, self.slot)?);
        if sources.is_empty() {
            // Posting must not allocate, even while the progress thread holds a batch.
            self.spare_batches.lock().resize_with(2, Box::default);
        }
        sources.push(Source { port: port.clone(), multicast: None });
        self.ports.lock().unwrap().push(port.clone());
        self.publish(&sources);
        drop(sources);
        let start = Instant::now();
        while start.elapsed() < STEERING_TIMEOUT {
            self.with_rx(|rx| {
                rx.read(nic, Caller::Program);
                rx.demux.serve_group(&port);
                rx.demux.finish(nic);
            });
            if port.group.lock().unwrap().is_settled() {
                break;
            }
            let descriptors = [port.udp.socket.as_fd(), port.group_sockets.as_fd()];
            sys::await_any(&descriptors, Duration::from_micros(200));
        }
        nic.control.ports_open.fetch_or(port_bit(address), Release);
        Ok(port)
    }

    /// The port on `address`, if it is open.
    pub(super) fn open_port(&self, address: IpAddr) -> Option<Arc<Port>> {
        self.ports.lock().unwrap().iter().find(|port| port.address() == address).cloned()
    }

    /// Has the port on `address` use AF_XDP from now on. Says whether the driver needs no copy.
    pub(super) fn use_xdp(&self, nic: &Nic, address: Option<IpAddr>) -> Result<bool> {
        let _alone = self.opening_rings.lock().unwrap();
        let open_port = address.and_then(|address| self.open_port(address));
        if let Some(xdp) = open_port.as_ref().and_then(|port| port.xdp.get()) {
            return Ok(xdp.rings.is_zero_copy());
        }
        let port = || self.port(nic, OPEN, address.expect("the rings have an address"));
        let xdp = XdpLink::open(address, || Ok(port()?.udp.clone()))?;
        let is_zero_copy = port()?.xdp.get_or_init(|| xdp).rings.is_zero_copy();
        self.publish(&self.sources.lock().unwrap());
        Ok(is_zero_copy)
    }

    pub(super) fn add_tap(&self, tap: &Arc<Tap>) {
        let mut taps = self.taps.lock().unwrap();
        taps.retain(|tap| tap.strong_count() > 0);
        taps.push(Arc::downgrade(tap));
    }

    fn taps(&self) -> Vec<Arc<Tap>> {
        self.taps.lock().unwrap().iter().filter_map(Weak::upgrade).collect()
    }

    /// Whether an injected fault still delays a packet.
    pub(super) fn has_delayed_packets(&self) -> bool {
        self.is_open() && self.taps().iter().any(|tap| tap.next_departure().is_some())
    }

    /// Closes the sockets, and lets go of all that points back to the NIC.
    pub(super) fn close(&self) {
        self.taps().iter().for_each(|tap| tap.clear());
        *self.rx.lock() = None;
        self.sources.lock().unwrap().clear();
        self.ports.lock().unwrap().clear();
    }
}
