//! Carries RoCE v2 packets between the state machines and the network.
//!
//! | module | job |
//! | --- | --- |
//! | `port`, `group`, `steering` | The UDP port, and sharing it between processes |
//! | `bypass`, `frame` | AF_XDP rings in its place, and the headers that they need |
//! | `outbound`, `inbound` | Sends packets in batches; takes each that comes to its owner |
//! | `lending` | Sends long runs of them with no copy |
//! | `endpoint` | What a queue pair does with one |
//! | `manager`, `scout` | The connection manager's exchanges, and peers that are gone |
//! | `tap`, `capture` | Faults, and the pcap file |
//! | `watch` | When the agent reads the sockets |
//!
//! The reception's lock is taken before any other.

pub(crate) mod bypass;
pub(crate) mod capture;
pub(crate) mod endpoint;
mod frame;
mod group;
pub(crate) mod inbound;
pub(crate) mod lending;
pub(crate) mod manager;
pub(crate) mod outbound;
pub(crate) mod port;
mod scout;
mod steering;
pub(crate) mod tap;
#[cfg(test)]
mod tests;
pub(crate) mod watch;

use crate::completion::Driver;
use crate::nic::Nic;
use crate::nic::peer::Peer;
use crate::os::xdp::Rings;
use crate::os::{self, UdpSocket};
use crate::queue_pair::Qp;
use crate::roce::PORT;
use crate::roce::tally::Count;
use crate::shared::layout::port_bit;
use crate::shared::sleep::Urgency;
use crate::spin_lock::SpinLock;
use bypass::Bypass;
use ferroce_driver::{OPEN, Result};
use inbound::Reception;
use manager::Manager;
use outbound::Batch;
use port::Port;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use tap::Tap;

/// How long opening a port waits until the kernel steers to it. Others pass packets on meanwhile.
const JOIN_PATIENCE: Duration = Duration::from_millis(200);
/// How long closing the device waits for its last words to get out.
const FAREWELL: Duration = Duration::from_millis(250);

/// A socket that packets come from.
#[derive(Clone)]
struct Source {
    port: Arc<Port>,
    multicast: Option<Arc<Membership>>,
}

struct Membership {
    group: IpAddr,
    socket: UdpSocket,
    qps: Mutex<Vec<Arc<Qp>>>,
}

impl Source {
    #[inline]
    fn rings(&self) -> Option<&Rings> {
        self.port.bypass.get().filter(|_| self.multicast.is_none()).map(|bypass| &bypass.rings)
    }

    fn socket(&self) -> &UdpSocket {
        self.multicast.as_ref().map_or(&self.port.udp, |membership| &membership.socket)
    }
}

pub(crate) struct Wire {
    this: Arc<Peer>,
    is_open: AtomicBool,
    /// A port stays open for as long as the device.
    sources: Mutex<Vec<Source>>,
    opening_rings: Mutex<()>,
    reception: SpinLock<Option<Box<Reception>>>,
    /// The threads that wait for that lock. Pollers would otherwise never let go of it.
    waiting: AtomicU32,
    #[expect(clippy::vec_box, reason = "a batch moves in and out on the hot path")]
    batches: SpinLock<Vec<Box<Batch>>>,
    taps: Mutex<Vec<Weak<Tap>>>,
    manager: Mutex<Manager>,
    /// The earliest timer, in nanoseconds after `epoch`.
    due: AtomicU64,
    epoch: Instant,
    pub(crate) signs: watch::Signs,
}

impl Wire {
    pub(crate) fn new(this: Arc<Peer>) -> Self {
        Self {
            manager: Manager::new(this.identity).into(),
            this,
            is_open: false.into(),
            sources: Mutex::default(),
            opening_rings: Mutex::default(),
            reception: SpinLock::default(),
            waiting: 0.into(),
            batches: SpinLock::default(),
            taps: Mutex::default(),
            due: u64::MAX.into(),
            epoch: Instant::now(),
            signs: watch::Signs::default(),
        }
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.is_open.load(Acquire)
    }

    #[inline]
    pub(crate) fn add(&self, what: Count, amount: usize) {
        self.this.control().packets[what as usize].fetch_add(amount as u64, Relaxed);
    }

    pub(crate) fn counts(&self) -> Vec<(&'static str, u64)> {
        let values = self.this.control().packets.iter().map(|count| count.load(Relaxed));
        Count::NAMES.iter().copied().zip(values).collect()
    }

    /// Has the agent look now.
    fn call_agent(&self, urgency: Urgency) {
        self.this.control().alarm.call(urgency, || self.this.bell.ring());
    }

    /// Has the agent run the timers by then.
    fn schedule(&self, at: Option<Instant>) {
        let Some(at) = at else { return };
        let nanoseconds = at.saturating_duration_since(self.epoch).as_nanos() as u64;
        if nanoseconds < self.due.fetch_min(nanoseconds, SeqCst) {
            self.call_agent(Urgency::Now);
        }
    }

    /// Runs `work` with a batch, and sends what it leaves there.
    #[inline]
    pub(crate) fn with_batch<R>(&self, work: impl FnOnce(&mut Batch) -> R) -> R {
        let mut batch = self.lend_batch();
        let result = work(&mut batch);
        self.return_batch(batch);
        result
    }

    #[inline]
    pub(crate) fn lend_batch(&self) -> Box<Batch> {
        let spare = self.batches.lock().pop();
        spare.unwrap_or_default()
    }

    #[inline]
    pub(crate) fn return_batch(&self, mut batch: Box<Batch>) {
        batch.flush(self);
        self.batches.lock().push(batch);
    }

    /// Waits for the packets that are being dealt with, and their answers. Call it under no lock
    /// of a queue's.
    fn with_reception<R>(&self, work: impl FnOnce(&mut Reception) -> R) -> R {
        self.waiting.fetch_add(1, Relaxed);
        let mut reception = self.reception.lock();
        self.waiting.fetch_sub(1, Relaxed);
        work(reception.get_or_insert_with(Box::default))
    }

    /// Deals with the packets that have come, unless another thread is at it.
    #[inline]
    fn pump(&self, nic: &Nic, by: Driver) -> Option<usize> {
        let mut reception =
            (self.waiting.load(Relaxed) == 0).then(|| self.reception.try_lock())??;
        Some(reception.as_mut()?.pump(nic, by))
    }

    /// Returns once no packet is being dealt with, and lets go of `qp`. Call it under no lock.
    pub(crate) fn forget(&self, qp: &Arc<Qp>) {
        if self.is_open() {
            self.with_reception(|reception| reception.forget(qp));
        }
    }

    fn publish(&self, sources: &[Source]) {
        self.with_reception(|reception| reception.sources = sources.to_vec());
        self.is_open.store(!sources.is_empty(), Release);
        self.signs.sources_changed.store(true, SeqCst);
        self.call_agent(Urgency::Now);
    }

    /// The port on `address`, which is opened if need be. Call it under no lock of a queue's.
    pub(crate) fn port(
        &self,
        nic: &Nic,
        operation: &'static str,
        address: IpAddr,
    ) -> Result<Arc<Port>> {
        let mut sources = self.sources.lock().unwrap();
        if let Some(source) = sources.iter().find(|source| source.port.address() == address) {
            return Ok(source.port.clone());
        }
        let port = Arc::new(Port::open(operation, address, self.this.identity.slot)?);
        sources.push(Source { port: port.clone(), multicast: None });
        self.publish(&sources);
        drop(sources);
        let start = Instant::now();
        while start.elapsed() < JOIN_PATIENCE {
            self.with_reception(|reception| {
                reception.serve_group(nic, &port);
                reception.pump(nic, Driver::Program);
            });
            if port.group.lock().unwrap().is_settled() {
                break;
            }
            os::await_any(&[port.udp.as_fd(), port.set.as_fd()], Duration::from_micros(200));
        }
        self.this.control().ports_open.fetch_or(port_bit(address), Release);
        Ok(port)
    }

    /// Has the port on `address` bypass the kernel from now on, and says whether with no copy.
    pub(crate) fn bypass(&self, nic: &Nic, address: Option<IpAddr>) -> Result<bool> {
        let _alone = self.opening_rings.lock().unwrap();
        let port = address.and_then(|address| self.open_port(address));
        if let Some(bypass) = port.as_ref().and_then(|port| port.bypass.get()) {
            return Ok(bypass.rings.is_zero_copy());
        }
        let bypass = Bypass::open(address)?;
        let port = self.port(nic, OPEN, address.expect("the rings have one"))?;
        let is_zero_copy = port.bypass.get_or_init(|| bypass).rings.is_zero_copy();
        self.publish(&self.sources.lock().unwrap());
        Ok(is_zero_copy)
    }

    /// The port on `address`, if it is open.
    pub(crate) fn open_port(&self, address: IpAddr) -> Option<Arc<Port>> {
        let sources = self.sources.lock().unwrap();
        sources.iter().map(|source| &source.port).find(|port| port.address() == address).cloned()
    }

    pub(crate) fn add_tap(&self, tap: &Arc<Tap>) {
        let mut taps = self.taps.lock().unwrap();
        taps.retain(|tap| tap.strong_count() > 0);
        taps.push(Arc::downgrade(tap));
    }

    fn taps(&self) -> Vec<Arc<Tap>> {
        self.taps.lock().unwrap().iter().filter_map(Weak::upgrade).collect()
    }

    /// Has `qp` get the datagrams that come to `group` by `port`'s interface.
    pub(crate) fn join(
        &self,
        operation: &'static str,
        qp: &Arc<Qp>,
        port: Arc<Port>,
        group: IpAddr,
    ) -> Result<()> {
        let mut sources = self.sources.lock().unwrap();
        let of_port = sources.iter().filter(|source| Arc::ptr_eq(&source.port, &port));
        if let Some(known) = of_port.flat_map(|source| &source.multicast).find(|m| m.group == group)
        {
            let mut qps = known.qps.lock().unwrap();
            qps.retain(|other| !Arc::ptr_eq(other, qp));
            qps.push(qp.clone());
            return Ok(());
        }
        let socket = UdpSocket::member(&port.interface, group, PORT)
            .map_err(|error| port::cannot_bind(operation, group, error))?;
        let membership = Membership { group, socket, qps: vec![qp.clone()].into() };
        sources.push(Source { port, multicast: Some(Arc::new(membership)) });
        self.publish(&sources);
        Ok(())
    }

    /// Takes `qp` out of `group`, or out of all. Says whether it was in any.
    pub(crate) fn leave(&self, qp: &Arc<Qp>, group: Option<IpAddr>) -> bool {
        let (mut sources, mut was_in) = (self.sources.lock().unwrap(), false);
        sources.retain(|source| {
            let wanted =
                |membership: &&Arc<Membership>| group.is_none_or(|g| g == membership.group);
            source.multicast.as_ref().filter(wanted).is_none_or(|membership| {
                let mut qps = membership.qps.lock().unwrap();
                was_in |= qps.extract_if(.., |other| Arc::ptr_eq(other, qp)).count() > 0;
                !qps.is_empty()
            })
        });
        if was_in {
            self.publish(&sources);
        }
        was_in
    }

    /// Gives disconnections and delayed packets a moment. The agent must still be running.
    pub(crate) fn linger(&self) {
        let start = Instant::now();
        let has_more = || {
            self.manager.lock().unwrap().is_disconnecting()
                || self.taps().iter().any(|tap| tap.holds_packets())
        };
        while self.is_open() && has_more() && start.elapsed() < FAREWELL {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// Closes its sockets, and lets go of all that points back to the device.
    pub(crate) fn close(&self) {
        self.taps().iter().for_each(|tap| tap.clear());
        *self.manager.lock().unwrap() = Manager::new(self.this.identity);
        *self.reception.lock() = None;
        self.sources.lock().unwrap().clear();
    }
}
