//! The calls that make and end a connection: connect, accept, reject, establish and disconnect.

use super::addresses;
use super::delivery::operation;
use super::handshake::{IB_CM_REJ_CONSUMER_DEFINED, IB_CM_REJ_VENDOR_OPTION_NOT_SUPPORTED};
use super::id::{Device, Id, State};
use super::manager::{Manager, manager, port_space};
use super::pointers::IdPtr;
use crate::boundary::{Failure, Result, array, invalid, non_null, status};
use ferroce_driver::abi::*;
use ferroce_driver::contract::{self, CONNECT, Offer};
use ferroce_driver::{QpNumber, Transport, check_limit};
use ferroce_soft_nic::{CmId, ConnParam, Dial, Ece, VerbsCall};
use libc::c_int;
use std::time::Instant;

impl Id {
    /// Converts and checks the program's connection parameters. `read_depths` are the
    /// `initiator_depth` and `responder_resources` for a program that leaves them to the library.
    fn conn_param(
        &mut self,
        device: &Device,
        param: Option<&rdma_conn_param>,
        read_depths: (u8, u8),
    ) -> Result<ConnParam> {
        // SAFETY: `qp` is null, or a QP that the program keeps alive while it uses the id.
        let qp = unsafe { self.c_struct().qp.as_ref() }.map(|qp| (qp.qp_num, !qp.srq.is_null()));
        let is_connection = self.transport() == Transport::Rc;
        if is_connection && qp.is_none() {
            non_null(param, "the id has no queue pair, and conn_param")?;
        }
        let param = param.copied().unwrap_or(rdma_conn_param {
            responder_resources: RDMA_MAX_RESP_RES,
            initiator_depth: RDMA_MAX_RESP_RES,
            retry_count: 7,
            rnr_retry_count: 7,
            ..Default::default()
        });
        let (limits, (number, srq)) =
            (&device.context.shown.info.limits, qp.unwrap_or((param.qp_num, param.srq != 0)));
        let depth = |name, asked, default: u8, max| match asked {
            RDMA_MAX_RESP_RES => Ok(default.min(max)),
            _ if is_connection => check_limit(CONNECT, name, asked, max).map(|()| asked),
            _ => Ok(0),
        };
        let offer = Offer {
            number: QpNumber(number & QpNumber::MAX.0),
            max_rd_atomic: depth(
                "initiator_depth",
                param.initiator_depth,
                read_depths.0,
                limits.max_rd_atomic,
            )?,
            max_dest_rd_atomic: depth(
                "responder_resources",
                param.responder_resources,
                read_depths.1,
                limits.max_dest_rd_atomic,
            )?,
            retry_count: param.retry_count.min(7),
            rnr_retry: param.rnr_retry_count.min(7),
            srq,
            // SAFETY: the program guarantees that it has this much private data.
            private_data: unsafe {
                array(param.private_data.cast(), param.private_data_len.into())
            }
            .to_vec(),
        };
        Ok(ConnParam { offer, flow_control: param.flow_control & 1 != 0, ece: self.local_ece })
    }

    /// Sends the message of a handshake. As on Linux, a failure rejects the connection.
    fn send_or_reject(
        &mut self,
        remedy: &str,
        send: impl FnOnce(&mut CmId) -> Result<bool>,
    ) -> Result {
        self.expect(&[State::Connect], remedy)?;
        let refusal = || {
            invalid(format_args!(
                "the peer has given up, or the handshake is past this step; {remedy}"
            ))
        };
        let connection = self.connection.as_mut().ok_or_else(refusal)?;
        let sent = send(connection).and_then(|is_sent| is_sent.then_some(()).ok_or_else(refusal));
        sent.inspect_err(|_| {
            self.is_finished |= connection.reject(IB_CM_REJ_CONSUMER_DEFINED, &[]).unwrap_or(false)
        })
    }

    pub(super) fn establish(&mut self) -> Result {
        self.send_or_reject("wait for RDMA_CM_EVENT_CONNECT_RESPONSE", |connection| {
            Ok(connection.confirm()?)
        })
    }
}

impl Manager {
    fn connect(&mut self, pointer: IdPtr, param: Option<&rdma_conn_param>) -> Result {
        let (device, id) = (self.device_of(pointer)?, self.id(pointer)?);
        id.expect(&[State::RouteResolved], "call rdma_resolve_route, and wait for its event")?;
        device.soft.admit(VerbsCall::Connect)?;
        let (transport, ours) =
            (id.transport(), id.conn_param(&device, param, (u8::MAX, u8::MAX))?);
        check_limit(
            CONNECT,
            "private_data_len",
            ours.offer.private_data.len(),
            contract::request_bytes(transport),
        )?;
        let named = [id.source, id.destination].map(|end| end.expect("the route is resolved"));
        let carried =
            named.map(|end| addresses::wire_address(device.context.port(), end.ip())).into();
        let named = named.map(|end| (end.ip().to_canonical(), end.port()).into()).into();
        let (space, traffic_class) =
            (port_space(id.c_struct().ps)?, id.options.traffic_class.unwrap_or(0));
        id.request =
            Some((Dial { named, carried, space, transport, traffic_class, ours }, Instant::now()));
        self.send_request(pointer)?;
        self.id(pointer).map(|id| id.state = State::Connect)
    }

    /// Returns whether an event will follow.
    fn accept(&mut self, pointer: IdPtr, param: Option<&rdma_conn_param>) -> Result<bool> {
        let (device, id) = (self.device_of(pointer)?, self.id(pointer)?);
        let (transport, theirs) =
            (id.transport(), id.connection.as_ref().map(|connection| &connection.theirs().offer));
        let asked =
            theirs.map_or((0, 0), |theirs| (theirs.max_dest_rd_atomic, theirs.max_rd_atomic));
        let mut ours = id.conn_param(&device, param, asked)?;
        ours.ece = Ece { vendor_id: id.remote_ece.vendor_id, ..ours.ece };
        if transport == Transport::Rc {
            id.connect_queue_pair(Some((ours.offer.max_rd_atomic, ours.offer.max_dest_rd_atomic)))?;
        }
        let accepted = id.send_or_reject(
            "call rdma_accept once, on the id of an RDMA_CM_EVENT_CONNECT_REQUEST",
            |connection| {
                check_limit(
                    CONNECT,
                    "private_data_len",
                    ours.offer.private_data.len(),
                    contract::accept_bytes(transport),
                )?;
                Ok(connection.accept(&ours)?)
            },
        );
        accepted.inspect_err(|_| _ = id.fail_queue_pair())?;
        (id.is_unaccepted, id.is_finished) = (false, transport == Transport::Ud);
        Ok(!id.is_finished)
    }

    /// Returns whether an event will follow. Once a request has been sent or received, the call
    /// succeeds in every state, so that a program can always flush its QP with it.
    fn disconnect(&mut self, pointer: IdPtr) -> Result<bool> {
        let id = self.id(pointer)?;
        id.check_attached()?;
        id.fail_queue_pair()?;
        id.expect(
            &[State::Listening, State::Connect, State::Disconnect],
            "the id has sent no connection request",
        )?;
        id.connection.as_ref().map_or(Ok(()), CmId::disconnect)?;
        // A synchronous call on Linux would wait for ever here, if no event is to come.
        let is_silent = id.is_finished || id.is_unaccepted || id.state == State::Listening;
        Ok(!is_silent || (id.state != State::Listening && !id.channel.queue.is_empty()))
    }

    fn reject(&mut self, pointer: IdPtr, reason: u16, private_data: &[u8]) -> Result {
        let id = self.id(pointer)?;
        let room = contract::REJECT_BYTES.min(contract::accept_bytes(id.transport()));
        check_limit(CONNECT, "private_data_len", private_data.len(), room)?;
        if !id
            .connection
            .as_ref()
            .map_or(Ok(false), |connection| connection.reject(reason, private_data))?
        {
            return Err(invalid("the id has no handshake under way; its peer may have given up"));
        }
        id.is_finished = true;
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_connect(id: IdPtr, param: Option<&rdma_conn_param>) -> c_int {
    operation("rdma_connect", id, |manager| manager.connect(id, param).map(|()| true))
}

/// `param` is copied first, because it may point into the kept event, which this call frees.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_accept(id: IdPtr, param: *const rdma_conn_param) -> c_int {
    // SAFETY: the program passes valid parameters, or null.
    let param = unsafe { param.as_ref() }.copied();
    operation("rdma_accept", id, |manager| {
        let has_event = manager.accept(id, param.as_ref())?;
        manager.acknowledge_kept(id);
        Ok(has_event)
    })
}

/// # Safety
/// `data` must be null, or have `length` bytes.
unsafe fn reject(id: IdPtr, reason: u16, data: *const u8, length: u8) -> c_int {
    status("rdma_reject", || {
        let mut manager = manager();
        // SAFETY: the caller guarantees the bytes.
        manager.reject(id, reason, unsafe { array(data, length.into()) })?;
        manager.acknowledge_kept(id);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject(id: IdPtr, data: *const u8, length: u8) -> c_int {
    // SAFETY: both functions require the same of their caller.
    unsafe { reject(id, IB_CM_REJ_CONSUMER_DEFINED, data, length) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject_ece(id: IdPtr, data: *const u8, length: u8) -> c_int {
    // SAFETY: both functions require the same of their caller.
    unsafe { reject(id, IB_CM_REJ_VENDOR_OPTION_NOT_SUPPORTED, data, length) }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_establish(id: IdPtr) -> c_int {
    status("rdma_establish", || {
        let mut manager = manager();
        let id = manager.id(id)?;
        if !id.c_struct().qp.is_null() {
            return Err(invalid("the id has a queue pair, so the library finishes its handshake"));
        }
        id.establish()
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_notify(id: IdPtr, event: u32) -> c_int {
    status("rdma_notify", || {
        let mut manager = manager();
        match manager.id(id)?.connection.as_ref().filter(|_| event == IBV_EVENT_COMM_EST) {
            Some(connection) if connection.assume_established()? => Ok(()),
            Some(connection) if connection.is_established() => Err(Failure::quiet(libc::EISCONN)),
            _ => Err(invalid(
                "the event must be IBV_EVENT_COMM_EST, and the id must have accepted a connection",
            )),
        }
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_disconnect(id: IdPtr) -> c_int {
    operation("rdma_disconnect", id, |manager| manager.disconnect(id))
}
