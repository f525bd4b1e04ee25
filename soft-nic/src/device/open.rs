//! The open device, which makes every other object.

use super::running::Running;
use super::settings::Settings;
use super::{
    Channel, CompletionQueue, Connection, Listener, QueuePair, Region, SharedReceiveQueue, Window,
};
use crate::check::{Checker, Finding};
use crate::core::event_queue::EventQueue;
use crate::core::quota::Charge;
use crate::core::wr::handle_of;
use crate::inject::{VerbsCall, device_has_failed, has_failed, schedule};
use crate::injected_event::Condition;
use crate::path::{self, Address, OpenDevice};
use crate::profile::Presentation;
use crate::shm::sleep::Urgency;
use crate::sys::{monotonic_time, out_of_resources};
use crate::wc_error::Cause;
use ferroce_driver::abi::ibv_device_attr;
use ferroce_driver::contract::{self, Call, CqOptions, DmaBufRange, Offer, QpParts};
use ferroce_driver::{
    Access, Capabilities, DeviceInfo, Error, Event, Handle, OPEN, Path, QpNumber, Result,
    Transport, WindowType,
};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

/// An open device, with asynchronous events of its own.
#[derive(Clone)]
pub struct Device {
    pub(super) inner: Arc<OpenDevice>,
    pub(super) shown: Arc<Presentation>,
    /// Is dropped before `nic`.
    pub(super) checker: Option<Arc<Checker>>,
    pub(super) nic: Arc<Running>,
}

/// The scope of keys.
pub struct ProtectionDomain {
    device: Device,
    id: u32,
    _charge: Charge,
}

/// The destination of datagrams.
pub struct AddressHandle {
    address: Arc<Address>,
    _device: Device,
    _charge: Charge,
}

impl Device {
    /// Opens the device. The first call in a process starts the progress thread.
    pub fn open(settings: &Settings) -> Result<Self> {
        let events = EventQueue::new()
            .map_err(|e| out_of_resources("open soft0", "opening a descriptor", e))?;
        Self::open_with(settings, events.into())
    }

    /// The same, with a queue for its events that no other open device has.
    pub fn open_with(settings: &Settings, events: Arc<EventQueue<Event>>) -> Result<Self> {
        let (shown, nic) = (Arc::new(settings.present_in(Condition::default())?), Running::get()?);
        if has_failed(settings.index) {
            return Err(device_has_failed(OPEN, &shown.info.name).with_errno(libc::ENODEV));
        }
        let inner = Arc::new(settings.open(&nic, shown.wire.clone(), events)?);
        if inner.path.addr.is_some() {
            nic.ports
                .add(&inner)
                .map_err(|e| out_of_resources("open soft0", "opening a netlink socket", e))?;
            nic.notifier.wake_progress_thread(Urgency::Now);
        }
        let checker =
            settings.check.as_ref().map(|check| Checker::new(&inner, check)).transpose()?;
        schedule::add_device(&inner, &settings.plan, settings.faults.seed);
        Ok(Self { inner, shown, checker: checker.map(Arc::new), nic })
    }

    /// The device as programs see it.
    pub fn presentation(&self) -> &Arc<Presentation> {
        &self.shown
    }

    /// The limits that the device reports.
    pub(super) fn attr(&self) -> &ibv_device_attr {
        &self.shown.record.device.orig_attr
    }

    /// Refuses a call that the imitated adapter lacks.
    pub(super) fn require(&self, operation: &'static str, needed: Capabilities) -> Result<()> {
        self.shown.info.require(operation, needed)
    }

    /// The checker, unless that is off or this is a forked child, in which the core refuses every call.
    #[inline(always)]
    pub(super) fn checker(&self) -> Option<&Checker> {
        self.checker.as_deref().filter(|checker| !checker.is_inherited())
    }

    /// Tells the checker that the C library has had to find the GID of a peer that the program named by LID.
    pub fn report_no_gid(&self, qp: Option<QpNumber>) {
        self.checker().inspect(|checker| checker.report_no_gid(qp));
    }

    /// The checker's findings since the last call.
    pub fn take_findings(&self) -> Vec<Finding> {
        self.checker().map(Checker::take_findings).unwrap_or_default()
    }

    /// Whether the port is active now. The port follows the interface that has the device's address.
    pub fn is_port_active(&self) -> bool {
        self.inner.condition().is_port_active()
    }

    /// Which of the process's devices this is.
    pub fn index(&self) -> usize {
        self.inner.index
    }

    /// What this open device has counted of packets, by name.
    pub fn counts(&self) -> Vec<(&'static str, u64)> {
        self.inner.counts()
    }

    /// On the `xdp` link, whether the interface's driver needs no copy.
    pub fn is_zero_copy(&self) -> Option<bool> {
        self.inner.path.is_zero_copy
    }

    /// Lets none of the device's packets through, or all again. Says whether the device was opened to have packets.
    pub fn set_partitioned(&self, is_cut: bool) -> bool {
        self.inner.path.tap.as_ref().inspect(|tap| tap.set_partitioned(is_cut)).is_some()
    }

    /// Refuses a part that another open device made.
    pub(super) fn check_part(
        &self,
        operation: &'static str,
        what: &str,
        owner: &Self,
    ) -> Result<()> {
        self.nic.check_owner(operation)?;
        let is_ours = Arc::ptr_eq(&self.inner, &owner.inner);
        if is_ours { Ok(()) } else { Err(Error::foreign_part(operation, what)) }
    }

    pub(super) fn domain(&self, operation: &'static str, pd: &ProtectionDomain) -> Result<u32> {
        self.check_part(operation, "protection domain", &pd.device).map(|()| pd.id)
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.events.as_fd()
    }
}

impl contract::Device for Device {
    type ProtectionDomain = ProtectionDomain;
    type Region = Region;
    type Window = Window;
    type AddressHandle = AddressHandle;
    type Channel = Channel;
    type CompletionQueue = CompletionQueue;
    type SharedReceiveQueue = SharedReceiveQueue;
    type QueuePair = QueuePair;
    type Listener = Listener;
    type Connection = Connection;

    fn info(&self) -> &DeviceInfo {
        &self.shown.info
    }

    fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        self.nic.check_owner("read an event")?;
        Ok(self.inner.events.pop(timeout))
    }

    fn explain(vendor_err: u32) -> Option<&'static str> {
        Cause::from_code(vendor_err).text()
    }

    fn protection_domain(&self) -> Result<ProtectionDomain> {
        const OPERATION: &str = "create a protection domain";
        self.nic.check_owner(OPERATION)?;
        self.admit(VerbsCall::AllocPd)?;
        let _charge =
            self.nic.quotas.pds.charge(OPERATION, "protection domains", self.attr().max_pd)?;
        Ok(ProtectionDomain { device: self.clone(), id: self.nic.serial(), _charge })
    }

    fn allocate(
        &self,
        pd: &ProtectionDomain,
        length: usize,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Region> {
        Region::allocate(self, pd, length, access, iova)
    }

    #[allow(unsafe_code, reason = "the contract declares this method unsafe")]
    unsafe fn register(
        &self,
        pd: &ProtectionDomain,
        memory: NonNull<[u8]>,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Region> {
        Region::register(self, pd, memory, access, iova)
    }

    fn register_dma_buf(
        &self,
        pd: &ProtectionDomain,
        range: DmaBufRange<'_>,
        access: Access,
    ) -> Result<Region> {
        Region::of_dma_buf(self, pd, range, access)
    }

    fn clock(&self) -> Result<Duration> {
        self.require("read the device's clock", Capabilities::TIMESTAMPS).map(|()| monotonic_time())
    }

    fn window(&self, pd: &ProtectionDomain, kind: WindowType) -> Result<Window> {
        self.admit(VerbsCall::AllocMw)?;
        Window::new(self, pd, kind)
    }

    fn address_handle(&self, pd: &ProtectionDomain, path: &Path) -> Result<AddressHandle> {
        const OPERATION: &str = "create an address handle";
        self.require(OPERATION, Capabilities::UD)?;
        self.admit(VerbsCall::CreateAh)?;
        let (pd, path) = (self.domain(OPERATION, pd)?, self.shown.wire_path(OPERATION, path)?);
        let _charge = self.nic.quotas.address_handles.charge(
            OPERATION,
            "address handles",
            self.attr().max_ah,
        )?;
        let address = path::new_address(&self.inner, pd, &path)?.into();
        Ok(AddressHandle { address, _device: self.clone(), _charge })
    }

    fn channel(&self) -> Result<Channel> {
        self.admit(VerbsCall::CreateCompChannel)?;
        Channel::new(self)
    }

    fn completion_queue(
        &self,
        options: CqOptions,
        channel: Option<&Channel>,
    ) -> Result<CompletionQueue> {
        self.admit(VerbsCall::CreateCq)?;
        CompletionQueue::new(self, options, channel)
    }

    fn shared_receive_queue(
        &self,
        pd: &ProtectionDomain,
        depth: u32,
        sges: u32,
    ) -> Result<SharedReceiveQueue> {
        self.admit(VerbsCall::CreateSrq)?;
        SharedReceiveQueue::new(self, pd, depth, sges)
    }

    fn queue_pair(&self, parts: QpParts<'_, Self>) -> Result<QueuePair> {
        self.admit(VerbsCall::CreateQp)?;
        QueuePair::new(self, parts)
    }

    fn listen(&self, address: SocketAddr, transport: Transport) -> Result<Listener> {
        self.admit(VerbsCall::Listen)?;
        Listener::new(self, address, transport)
    }

    fn dial(&self, call: &Call, offer: &Offer) -> Result<Connection> {
        self.admit(VerbsCall::Connect)?;
        Connection::dial(self, call, offer)
    }
}

impl contract::AddressHandle for AddressHandle {
    #[inline]
    fn handle(&self) -> Handle {
        handle_of(&self.address)
    }
}
