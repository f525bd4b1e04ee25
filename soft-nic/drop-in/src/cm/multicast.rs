//! The calls that join and leave multicast groups. On RoCE v2, a group's GID is its IP address.

use super::addresses::{self, Address};
use super::channel::CmEvent;
use super::delivery::operation;
use super::id::{Group, State};
use super::manager::{Manager, manager};
use super::pointers::IdPtr;
use crate::boundary::{Failure, Result, invalid, non_null, status};
use ferroce_driver::abi::*;
use ferroce_driver::contract::DATAGRAM_QKEY;
use ferroce_driver::{GlobalRoute, Path, QpNumber, Transport};
use libc::{c_int, c_void};

impl Manager {
    fn join(
        &mut self,
        id: IdPtr,
        address: Address,
        is_send_only: bool,
        context: *mut c_void,
    ) -> Result<bool> {
        let (device, id, address) =
            (self.device_of(id)?, self.id(id)?, address.get()?.ip().to_canonical());
        id.check_attached()?;
        id.expect(
            &[State::Bound, State::AddressResolved],
            "join with an id that is bound or resolved",
        )?;
        if id.transport() != Transport::Ud || !address.is_multicast() {
            return Err(invalid(format_args!(
                "the id must be of RDMA_PS_UDP, and {address} must be a multicast address"
            )));
        }
        if id.groups.iter().any(|group| group.address == address) {
            return Err(Failure::new(
                libc::EADDRINUSE,
                format_args!("the id has joined {address} already"),
            ));
        }
        let source = addresses::check_route(
            device.context.port(),
            id.source.expect("the id is bound").ip(),
            address,
        )?;
        let (mut path, mut route) = (Path::new(1), GlobalRoute::new(address.into(), source.index));
        route.traffic_class = id.options.traffic_class.unwrap_or(0);
        path.global = Some(route);
        let group = Group { address, is_send_only, is_attached: false };
        let mut event = CmEvent::new(id.pointer, RDMA_CM_EVENT_MULTICAST_JOIN, 0);
        event.group = Some(address);
        event.set_datagram(rdma_ud_param {
            private_data: context,
            private_data_len: 0,
            ah_attr: (&device.context.shown.shown_path(path)).into(),
            qp_num: QpNumber::MAX.0,
            qkey: DATAGRAM_QKEY,
        });
        id.groups.push(group);
        id.channel.queue.push(event);
        Ok(true)
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_join_multicast(
    id: IdPtr,
    address: Address,
    context: *mut c_void,
) -> c_int {
    operation("rdma_join_multicast", id, |manager| manager.join(id, address, false, context))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_join_multicast_ex(
    id: IdPtr,
    join_attr: Option<&rdma_cm_join_mc_attr_ex>,
    context: *mut c_void,
) -> c_int {
    operation("rdma_join_multicast_ex", id, |manager| {
        let &rdma_cm_join_mc_attr_ex { comp_mask, join_flags, addr } =
            non_null(join_attr, "mc_join_attr")?;
        if comp_mask != RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS
            || join_flags > RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER
        {
            return Err(invalid(
                "comp_mask must name the address and the flags, and join_flags must be one RDMA_MC_JOIN_FLAG_*",
            ));
        }
        // SAFETY: the program passes a valid address, or null.
        manager.join(id, unsafe { Address::new(addr) }, join_flags != 0, context)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_leave_multicast(id: IdPtr, address: Address) -> c_int {
    status("rdma_leave_multicast", || {
        let (mut manager, address) = (manager(), address.get()?.ip().to_canonical());
        let id = manager.id(id)?;
        let group = id.groups.extract_if(.., |group| group.address == address).next();
        id.detach(group.ok_or_else(|| {
            Failure::new(libc::EADDRNOTAVAIL, format_args!("the id has not joined {address}"))
        })?);
        let is_join_event =
            |event: &CmEvent| event.owner == id.pointer && event.group == Some(address);
        id.channel.queue.remove(|event| is_join_event(event));
        Ok(())
    })
}
