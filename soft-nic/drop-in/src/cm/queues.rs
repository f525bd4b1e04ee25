//! The calls that create and destroy an id's QP, CQs and SRQ.

use super::id::{Id, object};
use super::manager::manager;
use super::pointers::IdPtr;
use crate::boundary::{Out, Result, guard, invalid, non_null, status};
use crate::verbs::completions::{self, ibv_destroy_comp_channel, ibv_destroy_cq};
use crate::verbs::queue_pair::{self, ibv_destroy_qp};
use crate::verbs::shared_receives::{self, ibv_destroy_srq};
use ferroce_driver::abi::*;
use ferroce_driver::{QpState, Transport};
use libc::c_int;
use std::{mem, ptr};

impl Id {
    fn domain(&mut self, pd: *mut ibv_pd) -> Result<*mut ibv_pd> {
        self.check_attached()?;
        // SAFETY: the program passes a live PD, or null.
        match unsafe { pd.as_ref() } {
            None => Ok(self.c_struct().pd),
            Some(pd) if pd.context != self.c_struct().verbs => Err(invalid(
                "the protection domain belongs to another context; allocate it from id->verbs",
            )),
            Some(_) => Ok(pd),
        }
    }

    fn create_queue_pair(
        &mut self,
        pd: *mut ibv_pd,
        init_attr: &mut ibv_qp_init_attr,
        operations: Option<u64>,
    ) -> Result {
        let (pd, mut parts) = (self.domain(pd)?, *init_attr);
        if !self.c_struct().qp.is_null() {
            return Err(invalid("the id has a queue pair already"));
        }
        if self.c_struct().ps != RDMA_PS_IB
            && (parts.qp_type == Transport::Ud as u32) != (self.transport() == Transport::Ud)
        {
            return Err(invalid(format_args!(
                "qp_type is {}, and the id's port space is for {}",
                parts.qp_type,
                self.transport()
            )));
        }
        let mut create = || {
            let (id, c_struct) = (self.pointer.0, self.c_struct());
            if parts.srq.is_null() {
                parts.srq = c_struct.srq;
            }
            for (requested_cq, depth, cq, channel) in [
                (
                    &mut parts.send_cq,
                    parts.cap.max_send_wr,
                    &mut c_struct.send_cq,
                    &mut c_struct.send_cq_channel,
                ),
                (
                    &mut parts.recv_cq,
                    parts.cap.max_recv_wr,
                    &mut c_struct.recv_cq,
                    &mut c_struct.recv_cq_channel,
                ),
            ] {
                if requested_cq.is_null() && cq.is_null() {
                    *channel = completions::create_channel(object(c_struct.verbs))?;
                    *cq = completions::create(
                        object(c_struct.verbs),
                        depth.max(1) as c_int,
                        id.cast(),
                        object(*channel),
                        0,
                    )?;
                }
                if requested_cq.is_null() {
                    *requested_cq = *cq;
                }
            }
            c_struct.qp = queue_pair::create(object(pd), &mut parts, operations)?;
            if c_struct.ps == RDMA_PS_IB {
                c_struct.qp_type = parts.qp_type;
            }
            self.start_queue_pair()
        };
        create().inspect_err(|_| {
            Queues::take(self.c_struct()).destroy();
            Queues::forget(self.c_struct());
        })?;
        (*init_attr, self.c_struct().pd) = (parts, pd);
        // librdmacm replaces the id's ECE options with the QP's, and the soft NIC's QPs have none.
        self.local_ece = Default::default();
        Ok(())
    }

    fn create_srq(
        &mut self,
        pd: *mut ibv_pd,
        context: *mut libc::c_void,
        size: &mut ibv_srq_attr,
    ) -> Result {
        let pd = self.domain(pd)?;
        if !self.c_struct().srq.is_null() {
            return Err(invalid("the id has a shared receive queue already"));
        }
        (self.c_struct().srq, self.c_struct().pd) =
            (shared_receives::create(object(pd), context, size)?, pd);
        Ok(())
    }
}

/// A QP, with the CQs and completion channels that were created for it. Destroying these may wait
/// for acknowledgements, so they are taken out of the id and destroyed without the manager's lock.
struct Queues(*mut ibv_qp, [(*mut ibv_cq, *mut ibv_comp_channel); 2]);

impl Queues {
    /// Clears only the `qp` field. The CQ fields stay until `forget`, because another thread may
    /// still read them to acknowledge an event.
    fn take(c_struct: &mut rdma_cm_id) -> Self {
        let queues = [
            (c_struct.send_cq, c_struct.send_cq_channel),
            (c_struct.recv_cq, c_struct.recv_cq_channel),
        ];
        Self(mem::take(&mut c_struct.qp), queues)
    }

    fn forget(c_struct: &mut rdma_cm_id) {
        (c_struct.send_cq, c_struct.send_cq_channel, c_struct.recv_cq, c_struct.recv_cq_channel) =
            Default::default();
    }

    fn destroy(self) {
        (!self.0.is_null()).then(|| ibv_destroy_qp(object(self.0)));
        // A program may have put one CQ and one channel in both places, as rsockets do.
        let own = self.1.into_iter().filter(|(_, channel)| !channel.is_null());
        let (mut cqs, mut channels): (Vec<_>, Vec<_>) = own.unzip();
        cqs.dedup();
        channels.dedup();
        cqs.into_iter().filter(|cq| !cq.is_null()).for_each(|cq| _ = ibv_destroy_cq(object(cq)));
        channels.into_iter().for_each(|channel| _ = ibv_destroy_comp_channel(object(channel)));
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_init_qp_attr(
    id: IdPtr,
    attr: Option<&mut ibv_qp_attr>,
    mask: Out<'_, c_int>,
) -> c_int {
    status("rdma_init_qp_attr", || {
        let (mut manager, attr, mask) =
            (manager(), non_null(attr, "qp_attr")?, non_null(mask, "qp_attr_mask")?);
        let (filled, bits) =
            manager.id(id)?.qp_attributes(QpState::from_code(attr.qp_state))?.to_c();
        *attr = filled;
        mask.write(bits);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rdma_create_qp(
    id: IdPtr,
    pd: *mut ibv_pd,
    init_attr: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    status("rdma_create_qp", || {
        manager().id(id)?.create_queue_pair(pd, non_null(init_attr, "qp_init_attr")?, None)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_qp_ex(id: IdPtr, init_attr: Option<&mut ibv_qp_init_attr_ex>) -> c_int {
    status("rdma_create_qp_ex", || {
        let init_attr = non_null(init_attr, "qp_init_attr")?;
        let pd = if init_attr.comp_mask & IBV_QP_INIT_ATTR_PD == 0 {
            ptr::null_mut()
        } else {
            init_attr.pd
        };
        let (plain, operations) = queue_pair::split(init_attr)?;
        manager().id(id)?.create_queue_pair(pd, plain, operations)
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rdma_destroy_qp(id: IdPtr) {
    _ = guard("rdma_destroy_qp", || {
        let queues = {
            let mut manager = manager();
            let id = manager.id(id)?;
            id.leave_groups();
            Queues::take(id.c_struct())
        };
        queues.destroy();
        Queues::forget(manager().id(id)?.c_struct());
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_srq(
    id: IdPtr,
    pd: *mut ibv_pd,
    init_attr: Option<&mut ibv_srq_init_attr>,
) -> c_int {
    status("rdma_create_srq", || {
        let init_attr = non_null(init_attr, "attr")?;
        manager().id(id)?.create_srq(pd, init_attr.srq_context, &mut init_attr.attr)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_srq_ex(id: IdPtr, init_attr: Option<&mut ibv_srq_init_attr_ex>) -> c_int {
    status("rdma_create_srq_ex", || {
        let init_attr = non_null(init_attr, "attr")?;
        shared_receives::check_extended(init_attr)?;
        let pd = if init_attr.comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 {
            ptr::null_mut()
        } else {
            init_attr.pd
        };
        manager().id(id)?.create_srq(pd, init_attr.srq_context, &mut init_attr.attr)
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rdma_destroy_srq(id: IdPtr) {
    let srq = guard("rdma_destroy_srq", || Ok(mem::take(&mut manager().id(id)?.c_struct().srq)));
    srq.ok().filter(|srq| !srq.is_null()).map(|srq| ibv_destroy_srq(object(srq)));
}
