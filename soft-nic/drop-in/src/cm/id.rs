//! The state of one `rdma_cm_id`, and the changes that concern no other id.

use super::addresses;
use super::addrinfo::AddrInfo;
use super::channel::{CmEvent, EventChannel};
use super::pointers::IdPtr;
use crate::boundary::{Result, invalid};
use crate::object::{Held, Ptr};
use crate::verbs::context::Context;
use crate::verbs::queue_pair::Qp;
use ferroce_driver::abi::*;
use ferroce_driver::contract::DATAGRAM_QKEY;
use ferroce_driver::{Access, Psn, QpAttributes, QpState, Transport};
use ferroce_soft_nic::{self as soft, Bind, BoundPort, CmId, CmListener, Dial, Ece};
use libc::{c_int, c_void};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

/// The selector by which a path record says that a value is exact.
const IB_SA_EQ: u8 = 2;
/// The same rate as `ibv_query_port` reports.
const IB_RATE_100_GBPS: u8 = 16;
/// The packet lifetime, as the exponent in 4.096 µs × 2^n. A QP's ACK timeout is this plus one.
const PACKET_LIFETIME: u8 = 15;

/// A device as the ids use it, with the context and the default PD that all its ids share.
#[derive(Clone)]
pub(super) struct Device {
    pub(super) soft: Arc<soft::Device>,
    pub(super) context: Held<Context>,
    pub(super) pd: *mut ibv_pd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    /// A request has been sent or received. The id stays here if the handshake fails.
    Connect,
    /// The program has been told that the connection has ended.
    Disconnect,
    /// The id's device has failed for good, and the id can only be destroyed.
    DeviceRemoval,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Options {
    pub(super) traffic_class: Option<u8>,
    pub(super) timeout: Option<u8>,
    pub(super) afonly: Option<bool>,
    pub(super) reuseaddr: bool,
}

/// A multicast group that the id has joined.
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub(super) address: IpAddr,
    pub(super) is_send_only: bool,
    /// Whether this library has attached the id's QP to the group.
    pub(super) is_attached: bool,
}

pub(super) struct Id {
    pub(super) pointer: IdPtr,
    pub(super) channel: Arc<EventChannel>,
    pub(super) is_synchronous: bool,
    pub(super) unacknowledged: u32,
    pub(super) state: State,
    pub(super) options: Options,
    /// The addresses as the program named them, which may differ from those that carry the traffic.
    pub(super) source: Option<SocketAddr>,
    pub(super) destination: Option<SocketAddr>,
    pub(super) path_record: Box<ibv_sa_path_rec>,
    /// The index of the id's device, once the id is attached to one.
    pub(super) device: Option<usize>,
    /// One for each device that the id listens on. They are dropped before `port`, whose binding keeps other
    /// processes from the listeners' socket.
    pub(super) listeners: Vec<CmListener>,
    pub(super) port: Option<BoundPort>,
    /// On the active side: the request, so that it can be repeated, and when it was first sent.
    pub(super) request: Option<(Dial, Instant)>,
    pub(super) connection: Option<CmId>,
    /// When the request is repeated, or when the time-wait period ends.
    pub(super) timer: Option<Instant>,
    /// The id is that of a request which the program has not accepted. Such an id gets no events.
    pub(super) is_unaccepted: bool,
    /// The peer's request or response has arrived.
    pub(super) knows_peer: bool,
    /// No further event of the connection will come.
    pub(super) is_finished: bool,
    /// The program has had `RDMA_CM_EVENT_CONNECT_ERROR`, after which it hears no more of the peer.
    pub(super) has_connect_error: bool,
    pub(super) local_ece: Ece,
    pub(super) remote_ece: Ece,
    /// The result of `rdma_resolve_addrinfo`, until `rdma_query_addrinfo` takes it.
    pub(super) addrinfo: Option<AddrInfo>,
    pub(super) groups: Vec<Group>,
    /// The PD and attributes with which `rdma_get_request` creates a QP for each request.
    pub(super) template: Option<(*mut ibv_pd, ibv_qp_init_attr)>,
}

impl Id {
    /// Allocates the `rdma_cm_id`. `ps` is its port space.
    pub(super) fn new(
        channel: Arc<EventChannel>,
        is_synchronous: bool,
        context: *mut c_void,
        ps: u32,
        transport: Transport,
    ) -> Self {
        let (qp_type, c_channel) = (transport as u32, channel.pointer().0);
        let c_struct =
            rdma_cm_id { channel: c_channel, context, ps, qp_type, ..Default::default() };
        Self {
            pointer: IdPtr(Box::into_raw(Box::new(c_struct))),
            channel,
            is_synchronous,
            unacknowledged: 0,
            state: State::Idle,
            options: Options::default(),
            source: None,
            destination: None,
            path_record: Box::default(),
            device: None,
            listeners: Vec::new(),
            port: None,
            request: None,
            connection: None,
            timer: None,
            is_unaccepted: false,
            knows_peer: false,
            is_finished: false,
            has_connect_error: false,
            local_ece: Ece::default(),
            remote_ece: Ece::default(),
            addrinfo: None,
            groups: Vec::new(),
            template: None,
        }
    }

    pub(super) fn c_struct(&mut self) -> &mut rdma_cm_id {
        // SAFETY: this `Id` owns the structure, and the program does not write to it during a call.
        unsafe { &mut *self.pointer.0 }
    }

    /// The id's port space: RC for connections, or UD for datagrams.
    pub(super) fn transport(&mut self) -> Transport {
        if self.c_struct().qp_type == Transport::Ud as u32 { Transport::Ud } else { Transport::Rc }
    }

    /// Fails unless the id is in one of `states`. `remedy` tells the user what to do first.
    pub(super) fn expect(&self, states: &[State], remedy: &str) -> Result {
        let refusal = || invalid(format_args!("the id is in the state {:?}; {remedy}", self.state));
        states.contains(&self.state).then_some(()).ok_or_else(refusal)
    }

    /// Changes the id's binding, if the id has one.
    pub(super) fn update_binding(&mut self, change: impl FnOnce(&mut Bind)) -> Result {
        Ok(self.port.as_mut().map_or(Ok(()), |port| port.update(change))?)
    }

    pub(super) fn attach(&mut self, device: &Device) {
        self.device = Some(device.soft.index());
        let c_struct = self.c_struct();
        (c_struct.verbs, c_struct.pd, c_struct.port_num) = (device.context.as_c(), device.pd, 1);
    }

    pub(super) fn check_attached(&mut self) -> Result {
        let refusal = || {
            invalid(
                "the id has no device; bind it to a particular address, or call rdma_resolve_addr",
            )
        };
        (!self.c_struct().verbs.is_null()).then_some(()).ok_or_else(refusal)
    }

    pub(super) fn queue_event(&self, kind: u32, status: c_int) {
        self.channel.queue.push(CmEvent::new(self.pointer, kind, status));
    }

    /// Writes the source and destination addresses, and their GIDs, to `rdma_cm_id::route`.
    pub(super) fn publish_addresses(&mut self, device: &Device) {
        let destination = self.destination.or(self.source.map(addresses::wildcard));
        let (ends, port) = ([self.source, destination], device.context.port());
        let shown = &mut self.c_struct().route.addr;
        let places = [
            (&mut shown.src_storage, &mut shown.addr.sgid),
            (&mut shown.dst_storage, &mut shown.addr.dgid),
        ];
        for (end, (storage, gid)) in
            ends.into_iter().zip(places).filter_map(|(end, place)| Some((end?, place)))
        {
            *storage = addresses::to_c(end).0;
            if !end.ip().is_unspecified() {
                gid.raw =
                    device.context.shown.shown_address(addresses::wire_address(port, end.ip())).0.0;
            }
        }
        shown.addr.pkey = device.context.shown.port().pkeys[0].to_be();
    }

    pub(super) fn publish_route(&mut self, device: &Device) {
        let rdma_ib_addr { sgid, dgid, pkey } = self.c_struct().route.addr.addr;
        let lid = |end: Option<SocketAddr>| {
            let carried = end.map(|end| addresses::wire_address(device.context.port(), end.ip()));
            carried.map_or(0, |ip| device.context.shown.shown_address(ip).1.to_be())
        };
        *self.path_record = ibv_sa_path_rec {
            dlid: lid(self.destination),
            slid: lid(self.source),
            dgid,
            sgid,
            pkey,
            hop_limit: 64,
            traffic_class: self.options.traffic_class.unwrap_or(0),
            reversible: 1,
            numb_path: 1,
            mtu_selector: IB_SA_EQ,
            mtu: device.context.port().mtu.code(),
            rate_selector: IB_SA_EQ,
            rate: IB_RATE_100_GBPS,
            packet_life_time_selector: IB_SA_EQ,
            packet_life_time: PACKET_LIFETIME,
            ..Default::default()
        };
        let path_record = &raw mut *self.path_record;
        let route = &mut self.c_struct().route;
        (route.path_rec, route.num_paths) = (path_record.cast(), 1);
    }

    pub(super) fn queue_pair(&mut self) -> Ptr<Qp> {
        object(self.c_struct().qp)
    }

    /// What `rdma_init_qp_attr` gives for `state`. Until the id has a connection, and for UD, Linux
    /// gives the attributes for INIT whatever the state.
    pub(super) fn qp_attributes(&mut self, state: QpState) -> Result<QpAttributes> {
        self.check_attached()?;
        let init = QpAttributes::to(state).port(1).pkey_index(0);
        if self.transport() == Transport::Ud {
            return Ok(init.qkey(DATAGRAM_QKEY));
        }
        let connection = match (self.state, &self.connection) {
            (State::Listening, _) => return Err(invalid("the id is a listener")),
            (State::Connect | State::Disconnect, Some(connection)) if connection.is_open() => {
                connection
            }
            (State::Connect | State::Disconnect, _) => {
                return Err(invalid("the handshake or the connection is over"));
            }
            _ => return Ok(init.access(Access::empty())),
        };
        if state == QpState::Init {
            let serves_reads = connection.has_responder_resources();
            return Ok(init.access(if serves_reads {
                Access::REMOTE
            } else {
                Access::REMOTE_WRITE
            }));
        }
        let step = connection
            .steps()
            .into_iter()
            .find(|step| self.knows_peer && step.state == Some(state));
        let mut step = step.ok_or_else(|| {
            invalid(format_args!("there are no attributes for {state}; RTR and RTS need the peer's request or response"))
        })?;
        step.timeout = step.timeout.map(|usual| self.options.timeout.unwrap_or(usual));
        Ok(step)
    }

    /// Takes the id's new QP to INIT or, for UD, to RTS.
    pub(super) fn start_queue_pair(&mut self) -> Result {
        let qp = self.queue_pair();
        let qp = qp.get()?;
        qp.modify(&self.qp_attributes(QpState::Init)?)?;
        if qp.transport == Transport::Ud {
            qp.modify(&QpAttributes::to(QpState::ReadyToReceive))?;
            qp.modify(&QpAttributes::to(QpState::ReadyToSend).sq_psn(Psn(0)))?;
        }
        Ok(())
    }

    /// Takes the id's QP, if it has one, from INIT to RTS. `read_depths` overrides `max_rd_atomic`
    /// and `max_dest_rd_atomic`.
    pub(super) fn connect_queue_pair(&mut self, read_depths: Option<(u8, u8)>) -> Result {
        let qp = self.queue_pair();
        let Some(qp) = qp.optional() else { return Ok(()) };
        for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
            let mut step = self.qp_attributes(state)?;
            step.max_rd_atomic =
                step.max_rd_atomic.map(|depth| read_depths.map_or(depth, |depths| depths.0));
            step.max_dest_rd_atomic =
                step.max_dest_rd_atomic.map(|depth| read_depths.map_or(depth, |depths| depths.1));
            if qp.transport == Transport::Uc {
                (step.max_rd_atomic, step.max_dest_rd_atomic, step.min_rnr_timer) =
                    Default::default();
                (step.timeout, step.retry_count, step.rnr_retry) = Default::default();
            }
            qp.modify(&step)?;
        }
        Ok(())
    }

    pub(super) fn fail_queue_pair(&mut self) -> Result {
        self.queue_pair()
            .optional()
            .map_or(Ok(()), |qp| qp.modify(&QpAttributes::to(QpState::Error)))
    }

    pub(super) fn detach(&mut self, group: Group) {
        let qp = self.queue_pair();
        qp.optional()
            .filter(|_| group.is_attached)
            .map(|qp| qp.set_multicast(group.address.into(), false));
    }

    /// Detaches the id's QP from all groups.
    pub(super) fn leave_groups(&mut self) {
        for index in 0..self.groups.len() {
            self.detach(self.groups[index]);
            self.groups[index].is_attached = false;
        }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: `Id::new` leaked this box.
        drop(unsafe { Box::from_raw(self.pointer.0) });
    }
}

/// Wraps a pointer to a verbs object, from an `rdma_cm_id` or from the program's arguments.
pub(super) fn object<T: crate::object::Kind, C>(pointer: *mut C) -> Ptr<T> {
    // SAFETY: the program keeps these objects alive while it uses the id.
    unsafe { Ptr::new(pointer) }
}
