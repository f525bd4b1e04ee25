//! The open device, which makes every other object.

use super::context::Context;
use super::failures::{failed, failed_on_path, with_neighbour_retries};
use super::library::{Owned, io_result};
use super::{
    Channel, CompletionQueue, Connection, Listener, QueuePair, Region, Rights, SharedReceiveQueue,
    Window,
};
use crate::abi::*;
use crate::contract::{self, Call, CqOptions, DmaBufRange, Offer, QpParts};
use crate::{
    Access, Capabilities, DeviceInfo, Event, Handle, Path, Record, Result, Transport, WindowType,
    await_readable,
};
use std::mem::offset_of;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

/// An open adapter (`ibv_context`).
pub struct Device(Arc<Context>);

/// A protection domain (`ibv_pd`).
#[derive(Clone)]
pub struct ProtectionDomain {
    raw: Arc<Owned<ibv_pd>>,
    pub(super) context: Arc<Context>,
}

impl ProtectionDomain {
    pub(super) fn get(&self) -> *mut ibv_pd {
        self.raw.get()
    }
}

/// An address handle (`ibv_ah`).
pub struct AddressHandle(Owned<ibv_ah>);

impl contract::AddressHandle for AddressHandle {
    #[inline]
    fn handle(&self) -> Handle {
        Handle(self.0.get() as u64)
    }
}

impl Device {
    pub(super) fn new(context: Context) -> Self {
        Self(Arc::new(context))
    }

    fn own<'a>(
        &self,
        operation: &'static str,
        pd: &'a ProtectionDomain,
    ) -> Result<&'a ProtectionDomain> {
        self.0.check_part(operation, "protection domain", &pd.context).map(|()| pd)
    }

    /// The state of the port `number` now.
    pub fn port_state(&self, number: u8) -> Result<crate::PortState> {
        let port = super::description::port(&self.0, number);
        port.map(|port| port.state)
            .map_err(|error| crate::Error::system("query the port", "ibv_query_port", error))
    }

    /// What the device and its port `number` answer to the verbs calls.
    pub fn record(&self, number: u8) -> Result<Record> {
        super::description::record(&self.0, number)
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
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
        &self.0.info
    }

    fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        await_readable(self.as_fd(), timeout, || self.0.take_event())
            .map_err(|error| failed("read an event", "ibv_get_async_event", error))
    }

    fn explain(_: u32) -> Option<&'static str> {
        None
    }

    fn protection_domain(&self) -> Result<ProtectionDomain> {
        let (verbs, context) = (self.0.verbs, self.0.clone());
        // SAFETY: the context is open.
        let raw = unsafe {
            Owned::new((verbs.ibv_alloc_pd)(context.get()), verbs.ibv_dealloc_pd, context.clone())
        };
        let raw =
            raw.map_err(|error| failed("create a protection domain", "ibv_alloc_pd", error))?;
        Ok(ProtectionDomain { raw: Arc::new(raw), context })
    }

    fn allocate(
        &self,
        pd: &ProtectionDomain,
        length: usize,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Region> {
        Region::allocate(self.own(Region::REGISTER, pd)?, length, access, Rights::ForReads, iova)
    }

    unsafe fn register(
        &self,
        pd: &ProtectionDomain,
        memory: NonNull<[u8]>,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Region> {
        // SAFETY: passed on from the caller.
        unsafe {
            Region::register(
                self.own(Region::REGISTER, pd)?,
                memory,
                access,
                Rights::ForReads,
                iova,
            )
        }
    }

    fn register_dma_buf(
        &self,
        pd: &ProtectionDomain,
        range: DmaBufRange<'_>,
        access: Access,
    ) -> Result<Region> {
        Region::of_dma_buf(self.own(DmaBufRange::REGISTER, pd)?, range, access)
    }

    fn clock(&self) -> Result<Duration> {
        const OPERATION: &str = "read the device's clock";
        type Query = unsafe extern "C" fn(*mut ibv_context, *mut ibv_values_ex) -> libc::c_int;
        self.0.info.require(OPERATION, Capabilities::TIMESTAMPS)?;
        let mut values =
            ibv_values_ex { comp_mask: IBV_VALUES_MASK_RAW_CLOCK, ..Default::default() };
        // SAFETY: the entry has this type, and the context is open.
        let code = unsafe {
            let query = self.0.extended::<Query>(offset_of!(verbs_context, query_rt_values));
            self.0.op(OPERATION, query)?(self.0.get(), &mut values)
        };
        io_result(code).map_err(|error| failed(OPERATION, "ibv_query_rt_values_ex", error))?;
        // `tv_nsec` holds the whole count of ticks.
        Ok(self.0.time_of(values.raw_clock.tv_nsec as u64))
    }

    fn window(&self, pd: &ProtectionDomain, kind: WindowType) -> Result<Window> {
        Window::new(self.own(Window::CREATE, pd)?, kind)
    }

    fn address_handle(&self, pd: &ProtectionDomain, path: &Path) -> Result<AddressHandle> {
        const OPERATION: &str = "create an address handle";
        let (verbs, pd) = (self.0.verbs, self.own(OPERATION, pd)?);
        self.0.info.require(OPERATION, Capabilities::UD)?;
        let mut attr = (&self.0.live_path(OPERATION, path)?).into();
        // SAFETY: the domain is alive.
        let raw = with_neighbour_retries(|| unsafe {
            Owned::new((verbs.ibv_create_ah)(pd.get(), &mut attr), verbs.ibv_destroy_ah, pd.clone())
        });
        raw.map(AddressHandle)
            .map_err(|e| failed_on_path(OPERATION, "ibv_create_ah", Some(path), e))
    }

    fn channel(&self) -> Result<Channel> {
        Channel::new(&self.0)
    }

    fn completion_queue(
        &self,
        options: CqOptions,
        channel: Option<&Channel>,
    ) -> Result<CompletionQueue> {
        CompletionQueue::new(&self.0, options, channel)
    }

    fn shared_receive_queue(
        &self,
        pd: &ProtectionDomain,
        depth: u32,
        sges: u32,
    ) -> Result<SharedReceiveQueue> {
        SharedReceiveQueue::new(self.own(SharedReceiveQueue::CREATE, pd)?, depth, sges)
    }

    fn queue_pair(&self, parts: QpParts<'_, Self>) -> Result<QueuePair> {
        self.own(QueuePair::CREATE, parts.pd)?;
        QueuePair::new(parts)
    }

    fn listen(&self, address: SocketAddr, transport: Transport) -> Result<Listener> {
        Listener::new(&self.0, address, transport)
    }

    fn dial(&self, call: &Call, offer: &Offer) -> Result<Connection> {
        self.0.check_port(contract::CONNECT, call.port)?;
        Connection::dial(&self.0, call, offer)
    }
}
