//! Creating, modifying and destroying queue pairs.

use super::address;
use super::builder::{self, Builder};
use super::completions::Cq;
use super::context::Context;
use super::domains::{InDomain, Pd};
use super::events::{self, EventSource};
use super::shared_receives::Srq;
use crate::boundary::{Failure, Out, Result, code, invalid, non_null, pointer, unsupported};
use crate::object::{Held, Kind, ManualMutex, Object, Ptr, c_field};
use crate::process::lock;
use crate::totals;
use ferroce_driver::abi::*;
use ferroce_driver::contract::{Device as _, QpParts, QueuePair as _};
use ferroce_driver::{Capacity, Departures, ErrorKind, Gid, Mtu, QpAttributes, QpState, Transport};
use ferroce_soft_nic as soft;
use libc::c_int;
use std::cell::Cell;
use std::collections::HashSet;
use std::ptr;
use std::sync::Mutex;

const UD_OPERATIONS: u64 = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
const UC_OPERATIONS: u64 = UD_OPERATIONS
    | IBV_QP_EX_WITH_SEND_WITH_INV
    | IBV_QP_EX_WITH_RDMA_WRITE
    | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
    | IBV_QP_EX_WITH_LOCAL_INV
    | IBV_QP_EX_WITH_BIND_MW;
const RC_OPERATIONS: u64 = UC_OPERATIONS
    | IBV_QP_EX_WITH_RDMA_READ
    | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
    | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
    | IBV_QP_EX_WITH_ATOMIC_WRITE;

thread_local! {
    /// Whether the last QP that this thread destroyed was never used. Libraries find the limit on inline
    /// data by creating and destroying QPs until a creation fails, and that failure is no news.
    static IS_PROBING: Cell<bool> = const { Cell::new(false) };
}

pub(crate) struct Qp {
    pub(super) soft: soft::QueuePair,
    pub(crate) transport: Transport,
    pub(super) sq_sig_all: bool,
    /// Serializes `ibv_post_recv`: the soft NIC lets only one thread at a time post receives.
    pub(super) receive_lock: Mutex<()>,
    /// Present if the QP was created with `send_ops_flags`, for the `ibv_wr_*` calls.
    pub(super) builder: Option<ManualMutex<Builder>>,
    /// The path as the program set it, for `ibv_query_qp` to return.
    path: Mutex<ibv_ah_attr>,
    groups: Mutex<HashSet<Gid>>,
    pub(super) pd: InDomain,
    _queues: ([Held<Cq>; 2], Option<Held<Srq>>),
}

impl Kind for Qp {
    type CStruct = ibv_qp_ex;
    const NAME: &str = "the queue pair";
}

fn describe(capacity: Capacity) -> ibv_qp_cap {
    ibv_qp_cap {
        max_send_wr: capacity.send_depth,
        max_recv_wr: capacity.receive_depth,
        max_send_sge: capacity.send_sges,
        max_recv_sge: capacity.receive_sges,
        max_inline_data: capacity.inline_bytes,
    }
}

/// Creates a QP. `operations` is `send_ops_flags`, if the program passed those.
pub(crate) fn create(
    pd: Ptr<Pd>,
    init_attr: &mut ibv_qp_init_attr,
    operations: Option<u64>,
) -> Result<*mut ibv_qp> {
    let transport =
        Transport::from_code(init_attr.qp_type).ok_or_else(|| match init_attr.qp_type {
            0 | 1 => invalid(format_args!("qp_type is {}", init_attr.qp_type)),
            _ => unsupported("XRC, raw packets or any type but RC, UC and UD"),
        })?;
    let offered = match transport {
        Transport::Ud => UD_OPERATIONS,
        Transport::Uc => UC_OPERATIONS,
        _ => RC_OPERATIONS,
    };
    if let lacking @ 1.. = operations.unwrap_or(0) & !offered {
        return Err(unsupported(format_args!("the send_ops_flags {lacking:#x} on {transport}")));
    }
    if let Some(operations) = operations {
        let context = &pd.get()?.context;
        context.check_has(Departures::NO_QP_EX)?;
        if operations & IBV_QP_EX_WITH_ATOMIC_WRITE != 0 {
            context.check_has(Departures::NO_ATOMIC_WRITE)?;
        }
    }
    // SAFETY: the program passes live queues, or null.
    let (cqs, srq) = unsafe {
        (
            [init_attr.send_cq, init_attr.recv_cq].map(|cq| Ptr::<Cq>::new(cq)),
            Ptr::<Srq>::new(init_attr.srq),
        )
    };
    let (pd, cqs, srq) =
        (InDomain::new(pd)?, [cqs[0].hold()?, cqs[1].hold()?], srq.hold_optional());
    let (mut capacity, cap) = (Capacity::default(), init_attr.cap);
    (capacity.send_depth, capacity.send_sges) = (cap.max_send_wr, cap.max_send_sge.max(1));
    capacity.inline_bytes = cap.max_inline_data.max(pd.context.shown.record.default_inline_data);
    if srq.is_none() {
        (capacity.receive_depth, capacity.receive_sges) =
            (cap.max_recv_wr, cap.max_recv_sge.max(1));
    }
    let soft = pd.domain.device.queue_pair(QpParts {
        pd: &pd.domain.soft,
        send_cq: &cqs[0].soft,
        receive_cq: &cqs[1].soft,
        srq: srq.as_ref().map(|srq| &srq.soft),
        transport,
        capacity,
    });
    let soft = soft.map_err(|error| match error.kind() {
        ErrorKind::LimitExceeded if IS_PROBING.get() => Failure::quiet(Failure::from(error).errno),
        _ => error.into(),
    })?;
    init_attr.cap = describe(soft.capacity());
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, qp_type, .. } = *init_attr;
    let plain = ibv_qp {
        context: pd.context.as_c(),
        qp_context,
        pd: pd.as_c(),
        send_cq,
        recv_cq,
        srq: init_attr.srq,
        qp_num: soft.number().0,
        qp_type,
        ..Default::default()
    };
    totals::count_queue_pair(soft.device_index());
    let source = EventSource::Qp(soft.number());
    let qp = Qp {
        soft,
        transport,
        sq_sig_all: init_attr.sq_sig_all != 0,
        receive_lock: Mutex::default(),
        builder: operations.map(|_| ManualMutex::new(Builder::default())),
        path: Mutex::default(),
        groups: Mutex::default(),
        pd,
        _queues: (cqs, srq),
    };
    Ok(events::register(source, Object::publish(builder::extend(plain), qp)))
}

/// Splits extended attributes into the `ibv_qp_init_attr` at their start, and `send_ops_flags`.
pub(crate) fn split(
    init_attr: &mut ibv_qp_init_attr_ex,
) -> Result<(&mut ibv_qp_init_attr, Option<u64>)> {
    let (mask, supported) =
        (init_attr.comp_mask, IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
    if mask & !(supported | IBV_QP_INIT_ATTR_CREATE_FLAGS) != 0 {
        return Err(unsupported("XRC, segmentation offload or receive-side scaling"));
    }
    if mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 && init_attr.create_flags != 0 {
        return Err(unsupported(format_args!("the create_flags {:#x}", init_attr.create_flags)));
    }
    let operations =
        (mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0).then_some(init_attr.send_ops_flags);
    // SAFETY: the fields of the plain structure are the first of the extended one.
    Ok((unsafe { &mut *ptr::from_mut(init_attr).cast() }, operations))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_qp(pd: Ptr<Pd>, init_attr: Option<&mut ibv_qp_init_attr>) -> *mut ibv_qp {
    pointer("ibv_create_qp", || create(pd, non_null(init_attr, "qp_init_attr")?, None))
}

pub(super) extern "C" fn create_qp_ex(
    _: Ptr<Context>,
    init_attr: Option<&mut ibv_qp_init_attr_ex>,
) -> *mut ibv_qp {
    pointer("ibv_create_qp_ex", || {
        let init_attr = non_null(init_attr, "qp_init_attr_ex")?;
        let pd = (init_attr.comp_mask & IBV_QP_INIT_ATTR_PD != 0).then_some(init_attr.pd);
        let (plain, operations) = split(init_attr)?;
        // SAFETY: the program passes a live PD, or null.
        create(unsafe { Ptr::new(non_null(pd, "pd")?) }, plain, operations)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(qp: Ptr<Qp>) -> *mut ibv_qp_ex {
    qp.optional().filter(|qp| qp.builder.is_some()).map_or(ptr::null_mut(), Object::c_struct)
}

impl Object<Qp> {
    pub(crate) fn modify(&self, changes: &QpAttributes) -> Result {
        self.soft.modify(changes)?;
        changes.path.inspect(|path| *lock(&self.path) = path.into());
        changes.state.inspect(|state| c_field!(self, qp_base.state = *state as u32));
        Ok(())
    }

    pub(crate) fn set_multicast(&self, group: Gid, is_member: bool) -> Result {
        let mut groups = lock(&self.groups);
        self.soft.set_multicast(group, 0, is_member)?;
        _ = if is_member { groups.insert(group) } else { groups.remove(&group) };
        Ok(())
    }

    fn translate(&self, attr: &ibv_qp_attr, mask: c_int) -> Result<QpAttributes> {
        let path = (mask & IBV_QP_AV != 0)
            .then(|| address::path(&self.pd.context.shown, &attr.ah_attr))
            .transpose()?;
        let next = if mask & IBV_QP_STATE != 0 { attr.qp_state } else { attr.cur_qp_state };
        if mask & IBV_QP_CUR_STATE != 0 && next != QpState::ReadyToSend as u32 {
            return Err(invalid("only a transition to RTS takes IBV_QP_CUR_STATE"));
        }
        if mask & IBV_QP_STATE != 0 && attr.qp_state > QpState::Error as u32 {
            return Err(invalid(format_args!("qp_state is {}", attr.qp_state)));
        }
        if mask & IBV_QP_PATH_MTU != 0
            && attr.path_mtu.try_into().ok().and_then(Mtu::from_code).is_none()
        {
            return Err(invalid(format_args!(
                "path_mtu is {}, which is not an IBV_MTU_* value",
                attr.path_mtu
            )));
        }
        let mut changes = QpAttributes::from_c(attr, mask);
        let mut left = mask & !changes.to_c().1 & !IBV_QP_CUR_STATE;
        if attr.path_mig_state == IBV_MIG_MIGRATED {
            left &= !IBV_QP_PATH_MIG_STATE;
        }
        if left != 0 {
            let what = "alternate paths, rate limits or resizing";
            return Err(unsupported(format_args!("{what}, and the mask has {left:#x}")));
        }
        changes.path = path;
        Ok(changes)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: Ptr<Qp>, attr: Option<&ibv_qp_attr>, mask: c_int) -> c_int {
    code("ibv_modify_qp", || {
        let (qp, attr) = (qp.get()?, non_null(attr, "attr")?);
        let changes = qp.translate(attr, mask)?;
        qp.modify(&changes)?;
        changes.path.inspect(|_| *lock(&qp.path) = attr.ah_attr);
        if changes.path.is_some()
            && address::is_by_lid_on_ethernet(&qp.pd.context.shown, &attr.ah_attr)
        {
            qp.pd.domain.device.report_no_gid(Some(qp.soft.number()));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    qp: Ptr<Qp>,
    into: Out<'_, ibv_qp_attr>,
    _mask: c_int,
    init_attr: Out<'_, ibv_qp_init_attr>,
) -> c_int {
    code("ibv_query_qp", || {
        let qp = qp.get()?;
        qp.pd.context.check_has(Departures::NO_QUERY_QP)?;
        let ((mut attr, mask), cap) = (qp.soft.query()?.to_c(), describe(qp.soft.capacity()));
        (attr.cur_qp_state, attr.cap) = (attr.qp_state, cap);
        if mask & IBV_QP_AV != 0 {
            attr.ah_attr = *lock(&qp.path);
        }
        c_field!(qp, qp_base.state = attr.qp_state);
        non_null(into, "attr")?.write(attr);
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = c_field!(qp, qp_base);
        let sq_sig_all = qp.sq_sig_all.into();
        non_null(init_attr, "init_attr")?.write(ibv_qp_init_attr {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
        });
        Ok(())
    })
}

/// Reports no ordering: the soft NIC guarantees only that the last word of a write lands last.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_: Ptr<Qp>, _opcode: u32, _flags: u32) -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_attach_mcast(qp: Ptr<Qp>, group: Option<&Gid>, _lid: u16) -> c_int {
    code("ibv_attach_mcast", || qp.get()?.set_multicast(*non_null(group, "gid")?, true))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_detach_mcast(qp: Ptr<Qp>, group: Option<&Gid>, _lid: u16) -> c_int {
    code("ibv_detach_mcast", || qp.get()?.set_multicast(*non_null(group, "gid")?, false))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_destroy_qp(qp: Ptr<Qp>) -> c_int {
    code("ibv_destroy_qp", || {
        let this = qp.get()?;
        if let Some(group) = lock(&this.groups).iter().next() {
            let why = format_args!(
                "the queue pair is in the multicast group {}; detach it first",
                group.to_ip()
            );
            return Err(Failure::new(libc::EBUSY, why));
        }
        this.soft.stop_peer()?;
        events::unregister("ibv_destroy_qp", EventSource::Qp(this.soft.number()), this.c_struct());
        IS_PROBING.set(c_field!(this, qp_base.state) == QpState::Reset as u32);
        totals::add(this.soft.device_index(), this.soft.totals());
        qp.release()
    })
}
