//! An open device, with the tables through which the header's inline functions call.

use super::{
    completions, device, events, memory, posting, queries, queue_pair, shared_receives, totals,
};
use crate::boundary::{Result, pointer, status};
use crate::cancellation::make_blocking;
use crate::object::{Kind, Object, Ptr};
use crate::refused::{CODE, NULL, refuse};
use crate::{hooks, report};
use ferroce_driver::abi::*;
use ferroce_driver::contract::{Device as _, QueuePair as _};
use ferroce_driver::{PortInfo, QpAttributes, QpState};
use ferroce_soft_nic::{Device, Settings};
use libc::c_int;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) struct Context {
    pub(crate) device: Device,
}

impl Kind for Context {
    type Face = verbs_context;
    const NAME: &str = "the context";
    const OFFSET: usize = offset_of!(verbs_context, context);
}

impl Context {
    pub(crate) fn port(&self) -> &PortInfo {
        &self.device.info().ports[0]
    }
}

/// One of our functions, as a table has it. Their parameters have the ABI of the header's.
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

fn tables(async_fd: c_int) -> verbs_context {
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
        device: device::the_device(),
        ops,
        // There is no such file, and programs expect a descriptor that they can duplicate.
        cmd_fd: async_fd,
        async_fd,
        num_comp_vectors: completions::VECTORS as c_int,
        // It says that the rest stands before it.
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
        alloc_parent_domain: refused!("ibv_alloc_parent_domain", "parent domains", NULL),
        alloc_td: refused!("ibv_alloc_td", "thread domains", NULL),
        modify_cq: refused!("ibv_modify_cq", "moderation", CODE),
        create_rwq_ind_table: refused!("ibv_create_rwq_ind_table", "receive-side scaling", NULL),
        create_wq: refused!("ibv_create_wq", "receive-side scaling", NULL),
        query_rt_values: refused!("ibv_query_rt_values_ex", "a clock", CODE),
        open_qp: refused!("ibv_open_qp", "XRC", NULL),
        open_xrcd: refused!("ibv_open_xrcd", "XRC", NULL),
        sz: size_of::<verbs_context>(),
        context,
        ..Default::default()
    }
}

pub(crate) fn open() -> Result<*mut ibv_context> {
    report::pass_warnings_on();
    totals::print_at_exit();
    hooks::HAS_OPENED.store(true, Relaxed);
    let device = Device::open(&Settings::from_env()?)?;
    make_blocking(&device)?;
    Ok(Object::publish(tables(device.as_fd().as_raw_fd()), Context { device }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    pointer("ibv_open_device", || device::check(device).and_then(|()| open()))
}

/// What the program has not destroyed leaks. But as with an adapter, it no longer touches memory.
#[unsafe(no_mangle)]
extern "C" fn ibv_close_device(context: Ptr<Context>) -> c_int {
    status("ibv_close_device", || {
        let this = context.get()?;
        events::each_queue_pair(|qp| {
            if ptr::eq(&*qp.pd.context, this) {
                _ = qp.soft.modify(&QpAttributes::to(QpState::Reset));
            }
        });
        crate::cancellation::release_awaited(context)
    })
}
