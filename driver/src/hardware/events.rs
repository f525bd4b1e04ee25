//! Asynchronous events. To close a queue pair that has an SRQ, the driver may have to wait for one
//! event. The driver then holds the other events for the program.

use super::context::Context;
use super::library::io_result;
use super::wakeup::Wakeup;
use crate::abi::*;
use crate::{Event, QpNumber, QueueId, sleep_on};
use std::collections::{HashSet, VecDeque};
use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// How long to wait for `IBV_EVENT_QP_LAST_WQE_REACHED`. A device that has failed never raises it.
const LAST_WQE_TIMEOUT: Duration = Duration::from_secs(1);
/// Another thread may read that event, so the waiter looks again this often.
const LAST_WQE_INTERVAL: Duration = Duration::from_millis(1);

/// The events of a provider with `SHARED_FLUSH_IS_LATE`.
pub(super) struct HeldEvents {
    pub(super) wakeup: Wakeup,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    for_program: VecDeque<Event>,
    /// The queue pairs that have reached their last WQE since they were last reset.
    flushed: HashSet<QpNumber>,
}

impl Context {
    fn read_event(&self) -> io::Result<Option<Event>> {
        let (verbs, mut event) = (self.verbs, ibv_async_event::default());
        loop {
            // SAFETY: the context is open. The object of an event cannot be destroyed until the
            // event is acknowledged.
            let known = unsafe {
                match io_result((verbs.ibv_get_async_event)(self.get(), &mut event)) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                    other => other?,
                }
                let known = translate(&event);
                (verbs.ibv_ack_async_event)(&mut event);
                known
            };
            if known.is_some() {
                return Ok(known);
            }
        }
    }

    /// Reads all of the kernel's events, and then runs `work` on the events that are held.
    fn with_events<T>(
        &self,
        held: &HeldEvents,
        work: impl FnOnce(&mut State) -> T,
    ) -> io::Result<T> {
        let mut state = held.state.lock().unwrap();
        let read = loop {
            match self.read_event() {
                Ok(Some(event)) => {
                    if let Event::LastReceiveReached(qp) = event {
                        state.flushed.insert(qp);
                    }
                    state.for_program.push_back(event);
                }
                end => break end,
            }
        };
        // The program gets a removed device's last events before it gets the error.
        let result = if state.for_program.is_empty() { read.map(drop) } else { Ok(()) };
        let result = result.map(|()| work(&mut state));
        held.wakeup.set(!state.for_program.is_empty());
        result
    }

    pub(super) fn take_event(&self) -> io::Result<Option<Event>> {
        match &self.held_events {
            Some(held) => self.with_events(held, |state| state.for_program.pop_front()),
            None => self.read_event(),
        }
    }

    /// Waits until `qp`, which is in ERR, has completed every shared receive that it has taken.
    pub(super) fn await_last_wqe(&self, qp: QpNumber) {
        let (Some(held), start) = (&self.held_events, Instant::now()) else { return };
        while let Ok(false) = self.with_events(held, |state| state.flushed.contains(&qp)) {
            if start.elapsed() > LAST_WQE_TIMEOUT {
                return tracing::warn!(%qp, "the device has not flushed the queue pair, so a shared receive may be lost");
            }
            sleep_on(self.async_fd(), LAST_WQE_INTERVAL);
        }
    }

    /// Drops the held events of a queue pair that is reset or destroyed.
    pub(super) fn forget_events(&self, qp: QpNumber) {
        let Some(held) = &self.held_events else { return };
        _ = self.with_events(held, |state| {
            state.flushed.remove(&qp);
            state.for_program.retain(|event| event.queue_pair() != Some(qp));
        });
    }
}

/// Translates an asynchronous event. Returns `None` for features that Ferroce never uses, such as
/// alternate paths.
///
/// # Safety
/// The event must not be acknowledged yet.
unsafe fn translate(event: &ibv_async_event) -> Option<Event> {
    // SAFETY: each closure is called only for the types of event whose element the closure reads.
    let (qp, cq, srq) = unsafe {
        (
            || QpNumber((*event.element.cast::<ibv_qp>()).qp_num),
            || QueueId::from_context((*event.element.cast::<ibv_cq>()).cq_context),
            || QueueId::from_context((*event.element.cast::<ibv_srq>()).srq_context),
        )
    };
    let port = event.element.addr() as u8;
    Some(match event.event_type {
        IBV_EVENT_QP_FATAL => Event::QpFatal(qp()),
        IBV_EVENT_QP_REQ_ERR => Event::QpRequestError(qp()),
        IBV_EVENT_QP_ACCESS_ERR => Event::QpAccessError(qp()),
        IBV_EVENT_COMM_EST => Event::CommunicationEstablished(qp()),
        IBV_EVENT_SQ_DRAINED => Event::SendQueueDrained(qp()),
        IBV_EVENT_QP_LAST_WQE_REACHED => Event::LastReceiveReached(qp()),
        IBV_EVENT_CQ_ERR => Event::CqOverrun(cq()),
        IBV_EVENT_SRQ_LIMIT_REACHED => Event::SrqLimitReached(srq()),
        IBV_EVENT_SRQ_ERR => Event::SrqFatal(srq()),
        IBV_EVENT_PORT_ACTIVE => Event::PortActive(port),
        IBV_EVENT_PORT_ERR => Event::PortDown(port),
        IBV_EVENT_LID_CHANGE | IBV_EVENT_GID_CHANGE | IBV_EVENT_PKEY_CHANGE => {
            Event::PortAddressChanged(port)
        }
        IBV_EVENT_SM_CHANGE | IBV_EVENT_CLIENT_REREGISTER => Event::SubnetManagerChanged(port),
        IBV_EVENT_DEVICE_FATAL => Event::DeviceFatal,
        _ => return None,
    })
}
