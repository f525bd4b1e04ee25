//! An open device, with the tables through which the header's inline functions call.

use super::{
    completions, device, domains, events, memory, posting, queries, queue_pair, shared_receives,
};
use crate::boundary::{Failure, Result, invalid, pointer, status};
use crate::cancellation::make_blocking;
use crate::object::{Kind, Object, Ptr, c_field};
use crate::on_demand::OnDemand;
use crate::process::lock;
use crate::refused::{CODE, NULL, refuse};
use crate::{hooks, last_thread, report, totals};
use ferroce_driver::abi::*;
use ferroce_driver::{Departures, Event, PortInfo};
use ferroce_soft_nic::{Device, EventQueue, Generation, Presentation, Settings, has_failed};
use libc::c_int;
use nix::errno::Errno;
use std::mem::{self, offset_of};
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

/// The state behind an `ibv_context`.
///
/// A context from `ibv_open_device` keeps the device open. The connection manager's context is
/// never closed, as in librdmacm, so that context opens the device only while the program has
/// objects on it. A program with no objects can then safely close every descriptor.
pub(crate) struct Context {
    generation: Generation,
    settings: Settings,
    pub(crate) shown: Arc<Presentation>,
    device: OnDemand<Device>,
    events: Mutex<Arc<EventQueue<Event>>>,
}

impl Kind for Context {
    type CStruct = verbs_context;
    const NAME: &str = "the context";
    const OFFSET: usize = offset_of!(verbs_context, context);
}

impl Context {
    /// The port that carries the traffic, whose GIDs are IP addresses.
    pub(crate) fn port(&self) -> &PortInfo {
        &self.shown.wire.ports[0]
    }

    /// Refuses a call that the imitated adapter's provider lacks, by its `departure`.
    pub(crate) fn check_has(&self, departure: Departures) -> Result {
        let why = format_args!("{} {}", self.shown.record.provider.name, departure.describe());
        if self.shown.departs(departure) {
            Err(Failure::new(libc::EOPNOTSUPP, why))
        } else {
            Ok(())
        }
    }

    /// Refuses a query of a device that has failed for good, as Linux does.
    pub(crate) fn check_alive(&self) -> Result {
        let why =
            format_args!("{} has failed for good, by an injected failure", self.shown.info.name);
        if has_failed(self.settings.index) { Err(Failure::new(libc::EIO, why)) } else { Ok(()) }
    }

    pub(crate) fn check_owner(&self) -> Result {
        match self.generation.is_inherited() {
            true => Err(invalid(
                "the object was made before a fork; open the device again in the child",
            )),
            false => Ok(()),
        }
    }
}

impl Object<Context> {
    pub(crate) fn device(&self) -> Result<Arc<Device>> {
        self.check_owner()?;
        self.device.get(|| open_device(&self.settings, self.events()?))
    }

    /// The queue behind `async_fd`, which is replaced if the program has closed that descriptor.
    pub(crate) fn events(&self) -> Result<Arc<EventQueue<Event>>> {
        self.check_owner()?;
        let mut events = lock(&self.events);
        let (fd, tag) = (events.as_fd().as_raw_fd(), fd_tag(self.device.is_kept()));
        // SAFETY: `F_GETSIG` only queries the descriptor.
        if unsafe { libc::fcntl(fd, F_GETSIG) } != tag {
            // Leak the old queue. Dropping it would close a number that may now be another file's.
            mem::forget(mem::replace(&mut *events, event_queue(tag)?));
            let fd = events.as_fd().as_raw_fd();
            c_field!(self, context.async_fd = fd);
            c_field!(self, context.cmd_fd = fd);
        }
        Ok(events.clone())
    }
}

fn open_device(settings: &Settings, events: Arc<EventQueue<Event>>) -> Result<Device> {
    let device = Device::open_with(settings, events)?;
    totals::watch(&device);
    Ok(device)
}

const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;

/// The `F_SETSIG` value that marks a context's descriptor, so that the context notices if the program
/// closes the descriptor and the number is reused. `fstat` cannot tell, since all timerfds share
/// one inode. The mark is harmless: a timerfd never sends the signal.
fn fd_tag(is_kept: bool) -> c_int {
    if is_kept { libc::SIGSTOP } else { libc::SIGKILL }
}

fn event_queue(tag: c_int) -> Result<Arc<EventQueue<Event>>> {
    let events = EventQueue::new()?;
    make_blocking(&events)?;
    // SAFETY: `F_SETSIG` takes an integer.
    Errno::result(unsafe { libc::fcntl(events.as_fd().as_raw_fd(), F_SETSIG, tag) })?;
    Ok(events.into())
}

/// Converts a function of this library to the type that the header's table of operations declares.
macro_rules! typed {
    ($function:path) => {
        // SAFETY: a `Ptr` and an optional reference are passed as a pointer is.
        unsafe { std::mem::transmute_copy(&($function as Entry)) }
    };
}

macro_rules! refused {
    ($call:literal, $what:literal, $result:ident) => {{
        extern "C" fn refused() -> isize {
            refuse($call, $what, $result)
        }
        refused as Entry
    }};
}

fn tables(index: usize, async_fd: c_int, vectors: u32) -> verbs_context {
    let ops = ibv_context_ops {
        alloc_mw: typed!(memory::alloc_mw),
        bind_mw: typed!(posting::bind_mw),
        dealloc_mw: typed!(memory::dealloc_mw),
        poll_cq: typed!(completions::poll_cq),
        req_notify_cq: typed!(completions::req_notify_cq),
        post_srq_recv: typed!(posting::post_srq_recv),
        post_send: typed!(posting::post_send),
        post_recv: typed!(posting::post_recv),
        ..Default::default()
    };
    let context = ibv_context {
        device: device::at(index),
        ops,
        // The soft NIC has no command file, but programs expect a descriptor that they can `dup`.
        cmd_fd: async_fd,
        async_fd,
        num_comp_vectors: vectors as c_int,
        // `__VERBS_ABI_IS_EXTENDED`: a `verbs_context` precedes this structure.
        abi_compat: ptr::without_provenance_mut(usize::MAX),
        ..Default::default()
    };
    verbs_context {
        query_port: queries::query_port as Entry,
        query_device_ex: queries::query_device_ex as Entry,
        create_cq_ex: completions::create_cq_ex as Entry,
        create_qp_ex: queue_pair::create_qp_ex as Entry,
        create_srq_ex: shared_receives::create_srq_ex as Entry,
        advise_mr: refused!("ibv_advise_mr", "on-demand paging", CODE),
        alloc_null_mr: refused!("ibv_alloc_null_mr", "null regions", NULL),
        create_counters: refused!("ibv_create_counters", "flow counters", NULL),
        alloc_dm: refused!("ibv_alloc_dm", "device memory", NULL),
        create_flow_action_esp: refused!("ibv_create_flow_action_esp", "flow steering", NULL),
        ibv_create_flow: refused!("ibv_create_flow", "flow steering", NULL),
        modify_qp_rate_limit: refused!("ibv_modify_qp_rate_limit", "rate limits", CODE),
        alloc_parent_domain: domains::alloc_parent_domain as Entry,
        alloc_td: domains::alloc_td as Entry,
        dealloc_td: domains::dealloc_td as Entry,
        modify_cq: refused!("ibv_modify_cq", "moderation", CODE),
        create_rwq_ind_table: refused!("ibv_create_rwq_ind_table", "receive-side scaling", NULL),
        create_wq: refused!("ibv_create_wq", "receive-side scaling", NULL),
        query_rt_values: queries::query_rt_values as Entry,
        open_qp: refused!("ibv_open_qp", "XRC", NULL),
        open_xrcd: refused!("ibv_open_xrcd", "XRC", NULL),
        sz: size_of::<verbs_context>(),
        context,
        ..Default::default()
    }
}

/// Opens a context on the device `index`. `is_kept` says whether the device stays open while no object uses it.
pub(crate) fn open(index: usize, is_kept: bool) -> Result<*mut ibv_context> {
    report::forward_warnings();
    last_thread::note_device_open();
    hooks::HAS_OPENED.store(true, Relaxed);
    let settings = device::settings()?.device(index);
    // With a capture file, keep the device open: reopening it would restart the capture.
    let is_kept = is_kept || settings.pcap.is_some();
    let events = event_queue(fd_tag(is_kept))?;
    let device = is_kept.then(|| open_device(&settings, events.clone())).transpose()?;
    let shown = device
        .as_ref()
        .map_or_else(|| settings.present().map(Arc::new), |d| Ok(d.presentation().clone()))?;
    let c_struct = tables(index, events.as_fd().as_raw_fd(), shown.record.num_comp_vectors);
    let device = OnDemand::new(device);
    let (generation, events) = (Generation::current(), events.into());
    Ok(Object::publish(c_struct, Context { generation, settings, shown, device, events }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    pointer("ibv_open_device", || open(device::index_of(device)?, true))
}

/// Objects that the program has not destroyed are leaked. Their QPs are reset, so that they stop
/// touching memory, as on an adapter.
#[unsafe(no_mangle)]
extern "C" fn ibv_close_device(context: Ptr<Context>) -> c_int {
    status("ibv_close_device", || {
        let this = context.get()?;
        events::each_queue_pair(|qp| {
            if ptr::eq(&*qp.pd.context, this) {
                _ = qp.soft.stop();
            }
        });
        crate::cancellation::release_awaited(context)
    })
}
