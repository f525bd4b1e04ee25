//! Finding and opening a device.

#[cfg(feature = "soft-nic")]
mod check;
mod choice;
#[cfg(feature = "soft-nic")]
mod faults;
#[cfg(feature = "soft-nic")]
mod injector;
mod near;
mod opening;
mod settings;
#[cfg_attr(not(feature = "soft-nic"), path = "no_soft_nic.rs")]
mod soft_nic;

pub(crate) use choice::FULL_MEMBER;
#[cfg(feature = "soft-nic")]
pub use injector::Injector;
pub use near::Near;
pub use opening::{devices, unusable_devices};
pub use settings::DeviceBuilder;

use crate::backend::{self, Backend, dispatch};
use crate::connection::{CmThread, ConnectionEnd};
use crate::{CompletionChannel, CompletionQueue, CompletionQueueBuilder, ProtectionDomain};
use choice::Choice;
use ferroce_driver::contract::Device as _;
use ferroce_driver::{
    Departures, DeviceInfo, Event, GidEntry, Link, PortInfo, PortState, QpNumber, Result, Shortcuts,
};
use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// An open device. Clones share the device.
///
/// The device's descriptor is readable while an asynchronous [`Event`] waits.
///
/// ```
/// use ferroce::{Device, PortState};
///
/// // `Device::open()` takes the best device of the host. This example names the soft NIC.
/// let device = Device::builder().device("soft0").open()?;
/// assert_eq!(device.info().name, "soft0");
/// assert_eq!(device.port_state()?, PortState::Active);
///
/// let pd = device.protection_domain()?;
/// let cq = device.completion_queue(256)?;
/// let qp = pd.queue_pair(&cq).build()?;
/// assert_eq!(qp.address().gid(), device.gid().gid);
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<OpenDevice>);

struct OpenDevice {
    backend: backend::Device,
    choice: Choice,
    settings: DeviceBuilder,
    reason: String,
    shortcuts: Shortcuts,
    cm_thread: OnceLock<CmThread>,
}

impl Device {
    fn new(settings: DeviceBuilder) -> Result<Self> {
        let shortcuts = Shortcuts::from_env()?;
        let (backend, choice, reason) = opening::open(&settings)?;
        Ok(Self(Arc::new(OpenDevice {
            backend,
            choice,
            settings,
            reason,
            shortcuts,
            cm_thread: OnceLock::new(),
        })))
    }

    /// Opens the device that `FERROCE_DEVICE` names, or else the best active port of an adapter, or
    /// else the soft NIC. [`reason`](Self::reason) says why the device was chosen.
    ///
    /// ```
    /// let device = ferroce::Device::open()?;
    /// println!("using {}, because {}", device.info().name, device.reason());
    /// assert_eq!(device.port().state, ferroce::PortState::Active);
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    pub fn open() -> Result<Self> {
        Self::builder().open()
    }

    /// Starts choosing a device.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder::default()
    }

    /// The device's name, capabilities, limits and ports, as they were when the device was opened.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/device.rs.in")]
    /// let info = device.info();
    /// assert!(info.capabilities.contains(Capabilities::ATOMICS));
    ///
    /// let entries = info.limits.cq_entries.min(4096);
    /// assert!(device.completion_queue(entries)?.capacity() >= entries);
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    pub fn info(&self) -> &DeviceInfo {
        dispatch!(self.backend(), device => device.info())
    }

    /// Why this device was chosen, and what was wrong with the others, in words for a log.
    pub fn reason(&self) -> &str {
        &self.0.reason
    }

    /// The port that the device's queue pairs use.
    pub fn port(&self) -> &PortInfo {
        &self.0.choice.port
    }

    /// The current state of the device's [port](Self::port).
    pub fn port_state(&self) -> Result<PortState> {
        match self.backend() {
            #[cfg(feature = "soft-nic")]
            Backend::Soft(device) if device.is_port_active() => Ok(PortState::Active),
            #[cfg(feature = "soft-nic")]
            Backend::Soft(device) => device.check_alive("query the port").map(|()| PortState::Down),
            Backend::Hardware(device) => device.port_state(self.port().number),
        }
    }

    /// The GID that the device's queue pairs use, unless a listener connects the queue pairs.
    pub fn gid(&self) -> &GidEntry {
        &self.0.choice.gid
    }

    /// The P_Key that the device's queue pairs use.
    pub fn pkey(&self) -> u16 {
        self.port().pkeys.get(usize::from(self.pkey_index())).copied().unwrap_or(0xffff)
    }

    /// The IP address at which peers reach the device's listeners, if the port has an address.
    pub fn addr(&self) -> Option<IpAddr> {
        self.0.choice.addr
    }

    /// The link, if this is the soft NIC.
    pub fn link(&self) -> Option<Link> {
        let is_adapter = matches!(self.backend(), Backend::Hardware(_));
        (!is_adapter).then(|| self.0.settings.link.unwrap_or(Link::Local))
    }

    /// The soft NIC's counts of this `Device`'s packets, by name: the packets that were sent, and
    /// the packets that were dropped for each cause. Later versions may add names. An adapter has
    /// no counters here. A packet that belongs to no queue pair counts for every open device at its address.
    pub fn counters(&self) -> BTreeMap<&'static str, u64> {
        match self.backend() {
            #[cfg(feature = "soft-nic")]
            Backend::Soft(device) => device.counts().into_iter().collect(),
            Backend::Hardware(_) => BTreeMap::new(),
        }
    }

    /// Creates a protection domain, within which memory and queue pairs can be used together.
    pub fn protection_domain(&self) -> Result<ProtectionDomain> {
        ProtectionDomain::new(self)
    }

    /// Creates a completion queue. The send and receive depths of the queue pairs that use the
    /// completion queue may add up to `entries`.
    pub fn completion_queue(&self, entries: u32) -> Result<CompletionQueue> {
        self.completion_queue_builder(entries).build()
    }

    /// Starts making a completion queue that has a channel, a completion vector or timestamps.
    pub fn completion_queue_builder(&self, entries: u32) -> CompletionQueueBuilder<'_> {
        CompletionQueueBuilder::new(self, entries)
    }

    /// The time by the clock that [stamps completions](CompletionQueue::timestamp). The clock's zero is
    /// arbitrary, and an adapter's clock may wrap around.
    pub fn clock(&self) -> Result<Duration> {
        dispatch!(self.backend(), device => device.clock())
    }

    /// The device as the text of a [profile](DeviceBuilder::profile), with which the soft NIC can
    /// imitate the device and its [port](Self::port).
    #[cfg(feature = "soft-nic")]
    pub fn to_profile(&self) -> Result<String> {
        let record = match self.backend() {
            Backend::Hardware(_) if self.is_iwarp() => {
                let cause = format_args!(
                    "{} is iWARP, which the soft NIC cannot imitate",
                    self.info().name
                );
                return Err(crate::Error::new(
                    crate::ErrorKind::Unsupported,
                    "record the device",
                    cause,
                ));
            }
            Backend::Hardware(device) => device.record(self.port().number)?,
            Backend::Soft(device) => device.presentation().record.clone(),
        };
        let description = format!("Recorded from port {} of {}", self.port().number, record.name);
        Ok(ferroce_soft_nic::Profile { description, record, sources: Vec::new() }.to_json())
    }

    /// Creates a channel, for waiting on many completion queues or in an event loop.
    pub fn completion_channel(&self) -> Result<CompletionChannel> {
        CompletionChannel::new(self)
    }

    /// Takes the oldest asynchronous event, waiting up to `timeout` for one.
    ///
    /// A queue pair has no completion for a peer's bad write, so an event reports the failure:
    ///
    /// ```
    #[doc = include_str!("../doc_setup/connected.rs.in")]
    /// let read_only = pd.expose(Access::REMOTE_READ).allocate(64)?;
    /// peer.post(Request::write("forbidden", read_only.remote()))?;
    ///
    /// assert_eq!(device.next_event(timeout)?, Some(Event::QpAccessError(qp.number())));
    /// assert_eq!(qp.state()?, QpState::Error);
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    pub fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        let event = dispatch!(self.backend(), device => device.next_event(timeout))?;
        let (qp, cause) = match event {
            Some(Event::QpAccessError(qp)) => (qp, "the peer has used a bad key, range or right"),
            Some(Event::QpRequestError(qp)) => (qp, "the peer has sent an invalid request"),
            Some(Event::QpFatal(qp)) => {
                (qp, "the device has reported a fatal error of the queue pair")
            }
            _ => return Ok(event),
        };
        self.note_failure(qp, || Some(ConnectionEnd::failure(cause)));
        Ok(event)
    }

    /// Ends the connection of `qp`, if the queue pair has one and has failed. `cause` is asked why.
    pub(crate) fn note_failure(&self, qp: QpNumber, cause: impl FnOnce() -> Option<ConnectionEnd>) {
        if let Some(cm_thread) = self.0.cm_thread.get() {
            cm_thread.note_failure(qp, cause);
        }
    }

    pub(crate) fn is_iwarp(&self) -> bool {
        self.gid().gid_type == crate::GidType::Iwarp
    }

    /// Whether the device has any of these departures.
    pub(crate) fn departs(&self, any: Departures) -> bool {
        self.info().departures.intersects(any)
    }

    /// Whether Linux's rules for pinning hold for the device's registrations.
    pub(crate) fn pins_memory(&self) -> bool {
        match self.backend() {
            #[cfg(feature = "soft-nic")]
            Backend::Soft(device) => device.presentation().has_profile,
            Backend::Hardware(_) => true,
        }
    }

    pub(crate) fn shortcuts(&self) -> Shortcuts {
        self.0.shortcuts
    }

    pub(crate) fn backend(&self) -> &backend::Device {
        &self.0.backend
    }

    pub(crate) fn pkey_index(&self) -> u16 {
        self.0.choice.pkey_index
    }

    /// Whether the settings name the device's address, so that no other address of the port may be
    /// used.
    pub(crate) fn is_addr_fixed(&self) -> bool {
        self.addr().is_some() && self.0.settings.addr == self.addr()
    }

    /// The service level and the traffic class, where they were set.
    pub(crate) fn classes(&self) -> (Option<u8>, Option<u8>) {
        (self.0.settings.service_level, self.0.settings.traffic_class)
    }

    pub(crate) fn cm_thread(&self) -> Result<&CmThread> {
        self.0
            .cm_thread
            .get()
            .map_or_else(|| CmThread::start().map(|new| self.0.cm_thread.get_or_init(|| new)), Ok)
    }

    /// The function that turns this device's `vendor_err` codes into words.
    pub(crate) fn explainer(&self) -> fn(u32) -> Option<&'static str> {
        fn of<D: ferroce_driver::contract::Device>(_: &D) -> fn(u32) -> Option<&'static str> {
            D::explain
        }
        dispatch!(self.backend(), device => of(device))
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        dispatch!(self.backend(), device => device.as_fd())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.info().name).finish()
    }
}
