//! The part that the kernel's `rdma_cm` plays for an adapter: it sends connection requests, and turns
//! the peers' messages and the timers into events.

use super::channel::CmEvent;
use super::id::{Id, State};
use super::manager::{Manager, manager};
use super::pointers::IdPtr;
use crate::boundary::{Failure, Result};
use ferroce_driver::abi::*;
use ferroce_driver::{Error, ErrorKind, Transport, contract};
use ferroce_soft_nic::{self as soft, CmId, ConnParam, Dial};
use std::ptr;
use std::task::Waker;
use std::time::{Duration, Instant};

/// For how long a request that finds no listener is repeated, and at what interval.
///
/// Some programs tell their peer a port before they listen on it. With an adapter that works,
/// because the peer takes a while to resolve the address. The soft NIC resolves at once.
const RETRY_PERIOD: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// The time from the end of a connection to `RDMA_CM_EVENT_TIMEWAIT_EXIT`, as on RoCE.
const TIME_WAIT: Duration = Duration::from_millis(512);

/// The kernel's reasons for a rejection, and its statuses for a failed UD look-up (SIDR). Programs
/// see these as the status of an event.
const IB_CM_REJ_INVALID_SERVICE_ID: u16 = 8;
pub(super) const IB_CM_REJ_CONSUMER_DEFINED: u16 = 28;
pub(super) const IB_CM_REJ_VENDOR_OPTION_NOT_SUPPORTED: u16 = 35;
const IB_SIDR_UNSUPPORTED: u16 = 1;
const IB_SIDR_REJECT: u16 = 2;

/// Runs on the watcher's thread each time that it wakes.
fn on_wakeup(id: Option<IdPtr>, next_timer: &mut Option<Instant>) -> Result {
    let mut manager = manager();
    let served = id.map_or(Ok(()), |id| manager.serve(id));
    while let Some(id) = manager.watcher.pop_expired() {
        manager.on_timer(id);
    }
    *next_timer = manager.watcher.next_timer();
    served
}

impl Manager {
    /// The waker with which the soft NIC reports that `id` has an event.
    pub(super) fn waker(&mut self, id: IdPtr) -> Result<Waker> {
        self.watcher.waker(on_wakeup, id)
    }

    fn start_timer(&mut self, id: IdPtr, duration: Duration) {
        let due = self.watcher.start_timer(id, duration);
        self.ids.get_mut(&id).into_iter().for_each(|id| id.timer = Some(due));
    }

    fn on_timer(&mut self, pointer: IdPtr) {
        let Some(id) = self.ids.get_mut(&pointer) else { return };
        id.timer = None;
        if id.state == State::Disconnect {
            id.finish(CmEvent::new(pointer, RDMA_CM_EVENT_TIMEWAIT_EXIT, 0));
        } else if let Err(failure) = self.send_request(pointer) {
            let event =
                CmEvent::new(pointer, RDMA_CM_EVENT_CONNECT_ERROR, -failure.report("rdma_connect"));
            if let Some(id) = self.ids.get_mut(&pointer) {
                id.finish(event);
            }
        }
    }

    /// Sends the id's connection request, or repeats it.
    pub(super) fn send_request(&mut self, pointer: IdPtr) -> Result {
        let (device, waker, id) =
            (self.device_of(pointer)?, self.waker(pointer)?, self.id(pointer)?);
        let Some((dial, _)) = &id.request else { return Ok(()) };
        match CmId::connect(&device.soft, dial.clone(), waker) {
            Ok(connection) => id.connection = Some(connection),
            Err(error) => self.fail(pointer, error, None),
        }
        Ok(())
    }

    fn serve(&mut self, pointer: IdPtr) -> Result {
        let Some(id) = self.ids.get_mut(&pointer) else { return Ok(()) };
        if let Some(index) = id.device.filter(|index| soft::has_failed(*index)) {
            self.remove_device(index);
            return Ok(());
        }
        if !id.listeners.is_empty() {
            return self.take_request(pointer);
        }
        let Some(event) =
            id.connection.as_mut().and_then(|connection| connection.next_event().transpose())
        else {
            return Ok(());
        };
        match event.unwrap_or_else(soft::CmEvent::Failed) {
            soft::CmEvent::Accepted => id.on_response(),
            soft::CmEvent::Rejected { code, private_data, error } => {
                self.fail(pointer, error, Some((code, private_data)))
            }
            soft::CmEvent::Failed(error) => self.fail(pointer, error, None),
            soft::CmEvent::Established => id.queue_event(RDMA_CM_EVENT_ESTABLISHED, 0),
            soft::CmEvent::DisconnectRequested => id.on_disconnect(0),
            soft::CmEvent::Disconnected { is_answered } => {
                id.on_disconnect(if is_answered { 0 } else { -libc::ETIMEDOUT });
                self.start_timer(pointer, TIME_WAIT);
            }
        }
        Ok(())
    }

    /// Ends a handshake with the event that the kernel would report, unless the request has found no
    /// listener and may still be repeated. `rejection` is the peer's code and private data.
    fn fail(&mut self, pointer: IdPtr, error: Error, rejection: Option<(u16, Vec<u8>)>) {
        let Some(id) = self.ids.get_mut(&pointer) else { return };
        let (kind, is_datagram) = (error.kind(), id.transport() == Transport::Ud);
        let is_early = id.request.as_ref().is_some_and(|(_, since)| since.elapsed() < RETRY_PERIOD);
        if is_early && kind == ErrorKind::ConnectionRefused {
            return self.start_timer(pointer, RETRY_INTERVAL);
        }
        // A rejection is the peer's decision, and a program hears nothing of a request that is withdrawn.
        let is_routine = kind == ErrorKind::Rejected || id.is_unaccepted;
        let failure = if is_routine { Failure::quiet(libc::ECONNREFUSED) } else { error.into() };
        let errno =
            failure.report(if id.request.is_some() { "rdma_connect" } else { "rdma_accept" });
        // Where the soft NIC has found out with no message, Linux's peer would have sent one.
        let implied = |reason, status| match is_datagram {
            true => (status, vec![0; contract::accept_bytes(Transport::Ud)]),
            false => (reason, vec![0; contract::REJECT_BYTES]),
        };
        // Linux tells a port that has a listener at another of its addresses from a port that has none.
        let is_taken = |(dial, _): &(Dial, Instant)| {
            dial.carried.0 == dial.carried.1
                && id.port.as_ref().is_some_and(|port| port.is_listened_on(dial.named.1.port()))
        };
        let no_listener =
            if is_datagram { IB_SIDR_UNSUPPORTED } else { IB_CM_REJ_INVALID_SERVICE_ID };
        let rejection = rejection.filter(|(code, _)| *code != no_listener).or(match kind {
            ErrorKind::ConnectionRefused if id.request.as_ref().is_some_and(is_taken) => {
                Some(implied(IB_CM_REJ_CONSUMER_DEFINED, IB_SIDR_REJECT))
            }
            ErrorKind::ConnectionRefused => {
                Some(implied(IB_CM_REJ_INVALID_SERVICE_ID, IB_SIDR_UNSUPPORTED))
            }
            ErrorKind::ConnectionAborted => {
                Some(implied(IB_CM_REJ_CONSUMER_DEFINED, IB_SIDR_REJECT))
            }
            _ => None,
        });
        let (event, status) = match &rejection {
            Some((code, _)) if is_datagram => (RDMA_CM_EVENT_UNREACHABLE, (*code).into()),
            Some((code, _)) => (RDMA_CM_EVENT_REJECTED, (*code).into()),
            None if kind == ErrorKind::Unreachable => (RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT),
            None => (RDMA_CM_EVENT_CONNECT_ERROR, -errno),
        };
        let mut event = CmEvent::new(pointer, event, status);
        rejection.inspect(|(_, data)| event.set_private_data(data));
        id.finish(event);
    }

    /// Handles one arrival at a listener. For a request, it creates the id and queues
    /// `RDMA_CM_EVENT_CONNECT_REQUEST`.
    fn take_request(&mut self, pointer: IdPtr) -> Result {
        let listener = self.id(pointer)?;
        let (channel, rdma_cm_id { ps, qp_type, .. }) =
            (listener.channel.clone(), *listener.c_struct());
        let new = self.create(channel.pointer(), ptr::null_mut(), ps)?.pointer;
        let taken = self.waker(new).and_then(|waker| {
            let mut listeners = self.id(pointer)?.listeners.iter();
            Ok(listeners.find_map(|listener| listener.take(&waker).transpose()).transpose()?)
        });
        let Ok(Some(connection)) = taken else {
            self.destroy(new);
            return taken.map(drop);
        };
        let device = self.device(connection.device_index())?;
        let (id, mut event) = (self.id(new)?, CmEvent::new(new, RDMA_CM_EVENT_CONNECT_REQUEST, 0));
        (event.owner, event.c_struct.listen_id, id.c_struct().qp_type) =
            (pointer, pointer.0, qp_type);
        describe(&mut event, connection.theirs());
        let (ours, theirs) = connection.named_addresses();
        (id.source, id.destination, id.remote_ece) =
            (Some(ours), Some(theirs), connection.theirs().ece);
        id.options.traffic_class = Some(connection.traffic_class());
        (id.state, id.is_unaccepted, id.knows_peer) = (State::Connect, true, true);
        id.connection = Some(connection);
        id.attach(&device);
        id.publish_addresses(&device);
        id.publish_route(&device);
        channel.queue.push(event);
        Ok(())
    }
}

impl Id {
    fn on_response(&mut self) {
        let connection = self.connection.as_ref().expect("the response came on the connection");
        let mut event = CmEvent::new(self.pointer, RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
        if connection.transport() == Transport::Ud {
            let (attr, _) = connection.steps()[0].to_c();
            let (ah_attr, qp_num, qkey) = (attr.ah_attr, attr.dest_qp_num, attr.qkey);
            event.set_datagram(rdma_ud_param { ah_attr, qp_num, qkey, ..Default::default() });
            event.set_private_data(&connection.theirs().offer.private_data);
            event.c_struct.event = RDMA_CM_EVENT_ESTABLISHED;
            self.finish(event);
        } else {
            describe(&mut event, connection.theirs());
            (self.remote_ece, self.knows_peer) = (connection.theirs().ece, true);
            self.channel.queue.push(event);
        }
    }

    /// The program hears once that its connection has ended, whichever side has disconnected first.
    fn on_disconnect(&mut self, status: i32) {
        if std::mem::replace(&mut self.state, State::Disconnect) == State::Connect {
            self.queue_event(RDMA_CM_EVENT_DISCONNECTED, status);
        }
    }

    /// Queues the id's last event.
    fn finish(&mut self, event: Box<CmEvent>) {
        self.is_finished = true;
        if !self.is_unaccepted {
            self.channel.queue.push(event);
        }
    }
}

/// Copies the peer's parameters to an event. The event shows them from this side's point of view,
/// so the two read depths change places.
fn describe(event: &mut CmEvent, ConnParam { offer, flow_control, .. }: &ConnParam) {
    event.c_struct.param = rdma_conn_param {
        responder_resources: offer.max_rd_atomic,
        initiator_depth: offer.max_dest_rd_atomic,
        flow_control: (*flow_control).into(),
        retry_count: offer.retry_count,
        rnr_retry_count: offer.rnr_retry,
        srq: offer.srq.into(),
        qp_num: offer.number.0,
        ..Default::default()
    };
    event.set_private_data(&offer.private_data);
}
