//! The calls that create, configure and destroy ids, and that list the devices.

use super::addrinfo::AddrInfo;
use super::delivery::operation;
use super::id::{Id, State};
use super::manager::{Manager, lock_when_acknowledged, manager};
use super::pointers::{ChannelPtr, IdPtr};
use crate::boundary::{
    Failure, Out, Result, array, invalid, list_of, non_null, pointer, status, unsupported,
};
use crate::verbs::device;
use ferroce_driver::Transport;
use ferroce_driver::abi::*;
use ferroce_soft_nic::Ece;
use libc::{c_char, c_int, c_void};
use std::ptr;

#[unsafe(no_mangle)]
extern "C" fn rdma_get_devices(mut count: Out<'_, c_int>) -> *mut *mut ibv_context {
    count.as_mut().map(|count| count.write(0));
    pointer("rdma_get_devices", || {
        let open = |index| {
            let context = manager().shared(index)?.0.clone();
            // The program may have closed `async_fd`, and may wait on it next. This replaces the
            // descriptor if so.
            context.events().map(|_| context.as_c())
        };
        list_of(&device::living().map(open).collect::<Result<Vec<_>>>()?, count)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_free_devices(list: *mut c_void) {
    // SAFETY: `list_of` allocated the list with `calloc`.
    unsafe { libc::free(list) }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_id(
    channel: ChannelPtr,
    into: Out<'_, IdPtr>,
    context: *mut c_void,
    ps: u32,
) -> c_int {
    status("rdma_create_id", || {
        non_null(into, "id")?.write(manager().create(channel, context, ps)?.pointer);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rdma_destroy_id(id: IdPtr) -> c_int {
    status("rdma_destroy_id", || {
        let mut manager = lock_when_acknowledged("rdma_destroy_id", id)?;
        manager.destroy(id);
        Manager::release_if_idle(manager);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_migrate_id(id: IdPtr, to: ChannelPtr) -> c_int {
    status("rdma_migrate_id", || lock_when_acknowledged("rdma_migrate_id", id)?.migrate(id, to))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_set_option(
    id: IdPtr,
    level: c_int,
    name: c_int,
    value: *const u8,
    length: usize,
) -> c_int {
    status("rdma_set_option", || {
        let mut manager = manager();
        let id = manager.id(id)?;
        // SAFETY: the program guarantees that `value` has `length` bytes.
        match (level, name, unsafe { array(value, length) }) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &[class]) => {
                id.options.traffic_class = Some(class)
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &[code])
                if id.transport() == Transport::Rc =>
            {
                id.options.timeout = Some(code)
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, flag @ [_, _, _, _]) => {
                id.expect(
                    &[State::Idle, State::Bound],
                    "set RDMA_OPTION_ID_AFONLY before the id listens or resolves an address",
                )?;
                id.options.afonly = Some(flag != [0; 4]);
                id.update_binding(|bind| bind.afonly = flag != [0; 4])?;
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, flag @ [_, _, _, _]) => {
                let reuseaddr = flag != [0; 4];
                if !reuseaddr || id.state == State::Listening {
                    id.expect(
                        &[State::Idle],
                        "set RDMA_OPTION_ID_REUSEADDR before the id is bound",
                    )?;
                }
                id.options.reuseaddr = reuseaddr;
                id.update_binding(|bind| bind.reuseaddr = reuseaddr)?;
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS..=RDMA_OPTION_ID_ACK_TIMEOUT, value) => {
                return Err(invalid(format_args!(
                    "option {name} of this id cannot be the bytes {value:?}"
                )));
            }
            (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, _) => {
                return Err(unsupported("InfiniBand's path records"));
            }
            _ => {
                return Err(Failure::new(
                    libc::ENOSYS,
                    format_args!("level {level} has no option {name}"),
                ));
            }
        }
        Ok(())
    })
}

/// Finds an id for the ECE calls, which are for programs that manage their own QP.
fn id_without_qp(manager: &mut Manager, id: IdPtr) -> Result<&mut Id> {
    let id = manager.id(id)?;
    if id.c_struct().qp.is_null() {
        Ok(id)
    } else {
        Err(invalid("the id has a queue pair; ECE is for programs that manage their own"))
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_set_local_ece(id: IdPtr, ece: Option<&ibv_ece>) -> c_int {
    status("rdma_set_local_ece", || match *non_null(ece, "ece")? {
        ibv_ece { vendor_id: vendor_id @ 1.., options, comp_mask: 0 } => {
            id_without_qp(&mut manager(), id).map(|id| id.local_ece = Ece { vendor_id, options })
        }
        _ => Err(invalid("vendor_id must not be 0, and comp_mask must be 0")),
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_remote_ece(id: IdPtr, into: Out<'_, ibv_ece>) -> c_int {
    status("rdma_get_remote_ece", || {
        let Ece { vendor_id, options } = id_without_qp(&mut manager(), id)?.remote_ece;
        non_null(into, "ece")?.write(ibv_ece { vendor_id, options, comp_mask: 0 });
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_resolve_addrinfo(
    id: IdPtr,
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
) -> c_int {
    const CALL: &str = "rdma_resolve_addrinfo";
    // The resolver may take long, so it runs before the manager is locked.
    let mut found = ptr::null_mut();
    let resolved = status(CALL, || {
        if hints.is_some_and(|hints| hints.ai_flags & RAI_SA != 0) {
            return Err(unsupported("InfiniBand's service records"));
        }
        // SAFETY: both functions require the same of their caller.
        let info = unsafe { AddrInfo::find(node, service, hints)? };
        info.map(|info| found = info.into_raw()).map_err(Failure::quiet)
    });
    if resolved != 0 {
        return resolved;
    }
    operation(CALL, id, |manager| {
        // SAFETY: `into_raw` has just given the pointer.
        let (info, id) = (unsafe { AddrInfo::from_raw(found) }, manager.id(id)?);
        if id.addrinfo.is_some() {
            return Err(Failure::new(
                libc::EBUSY,
                "call rdma_query_addrinfo for the earlier result first",
            ));
        }
        id.addrinfo = Some(info);
        id.queue_event(RDMA_CM_EVENT_ADDRINFO_RESOLVED, 0);
        Ok(true)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_query_addrinfo(id: IdPtr, into: Out<'_, *mut rdma_addrinfo>) -> c_int {
    status("rdma_query_addrinfo", || {
        let (into, info) = (non_null(into, "info")?, manager().id(id)?.addrinfo.take());
        into.write(
            info.ok_or_else(|| Failure::new(libc::ENOENT, "call rdma_resolve_addrinfo first"))?
                .into_raw(),
        );
        Ok(())
    })
}
