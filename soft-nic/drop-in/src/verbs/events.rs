//! Asynchronous events, and the count of delivered events that each object must see acknowledged.

use super::completions::Cq;
use super::context::Context;
use super::queue_pair::Qp;
use super::shared_receives::Srq;
use crate::boundary::{Out, guard, non_null};
use crate::cancellation::{EventPoll, await_event_of};
use crate::object::{Object, Ptr};
use crate::process::{PerProcess, lock};
use crate::report;
use ferroce_driver::abi::*;
use ferroce_driver::contract::{CompletionQueue as _, QueuePair as _, SharedReceiveQueue as _};
use ferroce_driver::{Event, QpNumber, QueueId};
use ferroce_soft_nic::ShownWait;
use libc::{c_int, c_void};
use std::collections::HashMap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// The QP, CQ or SRQ that an event is about, by the soft NIC's name for it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum EventSource {
    Qp(QpNumber),
    Queue(QueueId),
}

struct Registered {
    /// The program's pointer. The object is unregistered before it is destroyed.
    object: *mut c_void,
    unacknowledged: u32,
}

// SAFETY: objects may be used from any thread.
unsafe impl Send for Registered {}

#[derive(Default)]
struct Registry {
    objects: Mutex<HashMap<EventSource, Registered>>,
    acknowledged: Condvar,
}

static REGISTRY: PerProcess<Registry> = PerProcess::new();

pub(super) fn register<C>(source: EventSource, object: *mut C) -> *mut C {
    lock(&REGISTRY.get().objects)
        .insert(source, Registered { object: object.cast(), unacknowledged: 0 });
    object
}

/// Waits until `pending` counts no unacknowledged events, as rdma-core's destructors do. A program
/// that forgot an acknowledgement would hang silently, so a long wait prints a warning.
pub(crate) fn await_acknowledgements<'a, T>(
    call: &str,
    (state, signal): (MutexGuard<'a, T>, &Condvar),
    pending: impl Fn(&T) -> u32,
) -> MutexGuard<'a, T> {
    let _shown = Some(pending(&state))
        .filter(|count| *count > 0)
        .and_then(|count| ShownWait::new(call, count));
    let waited =
        signal.wait_timeout_while(state, Duration::from_secs(2), |state| pending(state) > 0);
    let state = waited.unwrap_or_else(PoisonError::into_inner).0;
    if let count @ 1.. = pending(&state) {
        report::warn(format_args!(
            "{call}: waiting for the program to acknowledge events ({count})"
        ));
    }
    signal.wait_while(state, |state| pending(state) > 0).unwrap_or_else(PoisonError::into_inner)
}

/// Unregisters an object that is about to be destroyed, once its events are acknowledged. An object
/// inherited through `fork` is not registered in the child, and is skipped.
pub(super) fn unregister<C>(call: &str, source: EventSource, object: *mut C) {
    let Registry { objects, acknowledged } = REGISTRY.get();
    let objects = lock(objects);
    if objects.get(&source).is_some_and(|objects| objects.object == object.cast()) {
        let pending =
            |all: &HashMap<_, Registered>| all.get(&source).map_or(0, |one| one.unacknowledged);
        await_acknowledgements(call, (objects, acknowledged), pending).remove(&source);
    }
}

/// Counts an event as delivered, and returns its object. Returns `None` if the object is destroyed.
pub(super) fn deliver<C>(source: EventSource) -> Option<*mut C> {
    let mut objects = lock(&REGISTRY.get().objects);
    let objects = objects.get_mut(&source)?;
    objects.unacknowledged = objects.unacknowledged.saturating_add(1);
    Some(objects.object.cast())
}

pub(super) fn acknowledge(source: EventSource, count: u32) {
    if let Some(objects) = lock(&REGISTRY.get().objects).get_mut(&source) {
        objects.unacknowledged = objects.unacknowledged.saturating_sub(count);
        REGISTRY.get().acknowledged.notify_all();
    }
}

pub(super) fn each_queue_pair(mut visit: impl FnMut(&Object<Qp>)) {
    for (source, objects) in lock(&REGISTRY.get().objects).iter() {
        if let EventSource::Qp(_) = source {
            // SAFETY: a registered object is alive, and the lock keeps it registered.
            unsafe { Ptr::new(objects.object) }.optional().into_iter().for_each(&mut visit);
        }
    }
}

/// Converts an event to the C form. Gives `None` if the event's object has been destroyed.
fn translate(event: Event) -> Option<ibv_async_event> {
    // `element` is a union of pointers and a port number. Both of our targets are little-endian.
    let of_port = |event_type, port: u8| {
        Some(ibv_async_event { element: std::ptr::without_provenance_mut(port.into()), event_type })
    };
    let (event_type, source) = match event {
        Event::PortActive(port) => return of_port(IBV_EVENT_PORT_ACTIVE, port),
        Event::PortDown(port) => return of_port(IBV_EVENT_PORT_ERR, port),
        Event::PortAddressChanged(port) => return of_port(IBV_EVENT_GID_CHANGE, port),
        Event::DeviceFatal => return of_port(IBV_EVENT_DEVICE_FATAL, 0),
        Event::QpAccessError(qp) => (IBV_EVENT_QP_ACCESS_ERR, EventSource::Qp(qp)),
        Event::QpRequestError(qp) => (IBV_EVENT_QP_REQ_ERR, EventSource::Qp(qp)),
        Event::QpFatal(qp) => (IBV_EVENT_QP_FATAL, EventSource::Qp(qp)),
        Event::CommunicationEstablished(qp) => (IBV_EVENT_COMM_EST, EventSource::Qp(qp)),
        Event::SendQueueDrained(qp) => (IBV_EVENT_SQ_DRAINED, EventSource::Qp(qp)),
        Event::LastReceiveReached(qp) => (IBV_EVENT_QP_LAST_WQE_REACHED, EventSource::Qp(qp)),
        Event::CqOverrun(id) => (IBV_EVENT_CQ_ERR, EventSource::Queue(id)),
        Event::SrqLimitReached(id) => (IBV_EVENT_SRQ_LIMIT_REACHED, EventSource::Queue(id)),
        Event::SrqFatal(id) => (IBV_EVENT_SRQ_ERR, EventSource::Queue(id)),
        _ => return None,
    };
    Some(ibv_async_event { element: deliver(source)?, event_type })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_async_event(
    context: Ptr<Context>,
    mut into: Out<'_, ibv_async_event>,
) -> c_int {
    await_event_of("ibv_get_async_event", context, |context| {
        let (events, into) = (context.events()?, non_null(into.as_mut(), "event")?);
        while let Some(event) = events.pop(Duration::ZERO) {
            if let Some(event) = translate(event) {
                into.write(event);
                return Ok(EventPoll::Delivered);
            }
        }
        EventPoll::empty(&events)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_async_event(event: Option<&ibv_async_event>) {
    _ = guard("ibv_ack_async_event", || {
        let &ibv_async_event { element, event_type } = non_null(event, "event")?;
        // SAFETY: the object cannot be destroyed until this event is acknowledged, and the event's
        // type gives the object's kind.
        let source = unsafe {
            match event_type {
                IBV_EVENT_CQ_ERR => EventSource::Queue(Ptr::<Cq>::new(element).get()?.soft.id()),
                IBV_EVENT_SRQ_LIMIT_REACHED | IBV_EVENT_SRQ_ERR => {
                    EventSource::Queue(Ptr::<Srq>::new(element).get()?.soft.id())
                }
                IBV_EVENT_QP_FATAL..=IBV_EVENT_SQ_DRAINED | IBV_EVENT_QP_LAST_WQE_REACHED => {
                    EventSource::Qp(Ptr::<Qp>::new(element).get()?.soft.number())
                }
                _ => return Ok(()),
            }
        };
        acknowledge(source, 1);
        Ok(())
    });
}
