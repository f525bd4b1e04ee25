//! Event channels, their events, and the waiting that a synchronous identifier does for the program.

use super::id::IdPtr;
use super::manager::{Manager, manager};
use super::multicast::Group;
use crate::boundary::{Failure, Out, Result, given, guard, invalid, pointer, status};
use crate::cancellation::{Look, await_event, make_blocking};
use crate::verbs::names::name;
use ferroce_driver::QueueId;
use ferroce_driver::abi::*;
use ferroce_soft_nic::EventQueue;
use libc::{c_char, c_int};
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

/// The program's pointer. It is only looked up.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub(super) struct ChannelPtr(pub(super) *mut rdma_event_channel);

pub(super) struct Channel {
    face: rdma_event_channel,
    /// Tells it from an earlier one at the same address.
    name: QueueId,
    pub(super) queue: EventQueue<Box<Event>>,
}

impl Channel {
    pub(super) fn pointer(&self) -> ChannelPtr {
        ChannelPtr((&raw const self.face).cast_mut())
    }
}

#[repr(C)]
pub(super) struct Event {
    pub(super) face: rdma_cm_event,
    /// Who cannot be destroyed until it is acknowledged. For a request, that is the listener.
    pub(super) owner: IdPtr,
    private_data: Vec<u8>,
    pub(super) group: Option<Group>,
}

// SAFETY: its pointers are to objects that any thread may use.
unsafe impl Send for Event {}

impl Event {
    pub(super) fn new(id: IdPtr, event: u32, status: c_int) -> Box<Self> {
        let face = rdma_cm_event { id: id.0, event, status, ..Default::default() };
        Box::new(Self { face, owner: id, private_data: Vec::new(), group: None })
    }

    pub(super) fn id(&self) -> IdPtr {
        IdPtr(self.face.id)
    }

    /// Both forms of the parameters start with it.
    pub(super) fn set_private_data(&mut self, data: &[u8]) {
        self.private_data = data.to_vec();
        let param = &mut self.face.param;
        (param.private_data, param.private_data_len) =
            (self.private_data.as_ptr().cast(), data.len() as u8);
    }

    pub(super) fn set_datagram(&mut self, param: rdma_ud_param) {
        // SAFETY: the event's last two fields are a union that has this.
        unsafe {
            (&raw mut self.face)
                .byte_add(std::mem::offset_of!(rdma_cm_event, param))
                .cast::<rdma_ud_param>()
                .write(param)
        }
    }

    /// What a synchronous call that this ends gives.
    fn outcome(&self) -> Result {
        match (self.face.event, self.face.status) {
            (_, 0) => Ok(()),
            (_, status @ ..0) => Err(Failure::quiet(-status)),
            _ => Err(Failure::quiet(libc::ECONNREFUSED)),
        }
    }
}

impl Manager {
    pub(super) fn create_channel(&mut self) -> Result<Arc<Channel>> {
        let queue = EventQueue::new()?;
        make_blocking(&queue)?;
        let channel = Arc::new(Channel {
            face: rdma_event_channel { fd: queue.as_fd().as_raw_fd() },
            name: QueueId::fresh(),
            queue,
        });
        self.channels.insert(channel.pointer(), channel.clone());
        Ok(channel)
    }

    pub(super) fn channel(&self, channel: ChannelPtr) -> Result<&Arc<Channel>> {
        self.channels
            .get(&channel)
            .ok_or_else(|| invalid("the channel has been destroyed, or was made before a fork"))
    }

    /// Gives the oldest event to `take`, with what follows from it done.
    fn look(
        &mut self,
        channel: ChannelPtr,
        take: impl FnOnce(&mut Self, &'static mut Event) -> Result,
    ) -> Result<Look> {
        let queue = &self.channel(channel)?.queue;
        let Some(mut event) = queue.pop(Duration::ZERO) else {
            return Look::at(queue);
        };
        let owner = self.id(event.owner)?;
        match event.face.event {
            RDMA_CM_EVENT_CONNECT_REQUEST => {
                let (context, is_synchronous) = (owner.face().context, owner.is_synchronous);
                self.id(event.id())?.face().context = context;
                if is_synchronous {
                    self.migrate(event.id(), ChannelPtr::NONE)
                        .inspect_err(|_| self.destroy(event.id()))?;
                }
            }
            RDMA_CM_EVENT_CONNECT_RESPONSE => owner.follow_answer(&mut event),
            RDMA_CM_EVENT_REJECTED => _ = owner.fail_queue_pair(),
            RDMA_CM_EVENT_MULTICAST_JOIN => owner.follow_join(&mut event),
            _ => {}
        }
        self.id(event.owner)?.unacknowledged += 1;
        take(self, Box::leak(event)).map(|()| Look::Found)
    }

    /// # Safety
    /// It must be an event that the program has been given, and has not acknowledged.
    unsafe fn acknowledge(&mut self, event: NonNull<rdma_cm_event>) {
        // SAFETY: `look` leaked this box.
        self.count_acknowledgement(unsafe { Box::from_raw(event.cast::<Event>().as_ptr()) }.owner);
    }

    /// A synchronous identifier keeps its last event for the program to read, until its next call.
    pub(super) fn acknowledge_kept(&mut self, id: IdPtr) {
        let kept = self.ids.get_mut(&id).map(|id| std::mem::take(&mut id.face().event));
        if let Some(event) = kept.and_then(NonNull::new) {
            // SAFETY: only `keep_next` sets that field.
            unsafe { self.acknowledge(event) };
        }
    }
}

/// Waits for the next event of a synchronous identifier. `keeper` says who keeps it.
pub(super) fn keep_next(call: &str, id: IdPtr, mut keeper: impl FnMut(&Event) -> IdPtr) -> c_int {
    await_event(call, || {
        let mut manager = manager();
        manager.acknowledge_kept(id);
        let channel = manager.id(id)?.channel.pointer();
        manager.look(channel, |manager, event| {
            let outcome = event.outcome();
            manager.id(keeper(event))?.face().event = ptr::from_mut(event).cast();
            outcome
        })
    })
}

/// The body of a C function that may lead to an event, as `start` says. A synchronous identifier
/// waits for that. The caller must be `C-unwind`, and own nothing.
pub(super) fn operation(
    call: &str,
    id: IdPtr,
    start: impl FnOnce(&mut Manager) -> Result<bool>,
) -> c_int {
    let must_wait = guard(call, || {
        let mut manager = manager();
        Ok(start(&mut manager)? && manager.id(id)?.is_synchronous)
    });
    must_wait.map_or(-1, |must_wait| if must_wait { keep_next(call, id, |_| id) } else { 0 })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    pointer("rdma_create_event_channel", || Ok(manager().create_channel()?.pointer().0))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_event_channel(channel: ChannelPtr) {
    _ = guard("rdma_destroy_event_channel", || {
        let mut manager = manager();
        manager.last_destroyed = manager.channels.remove(&channel).map(|_| channel);
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_get_cm_event(
    channel: ChannelPtr,
    mut into: Out<'_, *mut rdma_cm_event>,
) -> c_int {
    let mut first = None;
    await_event("rdma_get_cm_event", || {
        let (mut manager, into) = (manager(), given(into.as_mut(), "event")?);
        // Programs destroy a channel under their event thread, and count on its sleeping on.
        let name = manager.channels.get(&channel).map(|channel| channel.name);
        if *first.get_or_insert(name) != name
            || (name.is_none() && manager.last_destroyed == Some(channel))
        {
            return Ok(Look::never());
        }
        manager.look(channel, |_, event| Ok(_ = into.write(ptr::from_mut(event).cast())))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_ack_cm_event(event: Option<NonNull<rdma_cm_event>>) -> c_int {
    status("rdma_ack_cm_event", || {
        // SAFETY: the program acknowledges each event once.
        given(event, "event").map(|event| unsafe { manager().acknowledge(event) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_event_str(event: c_int) -> *const c_char {
    const NAMES: &[&CStr] = &[
        c"RDMA_CM_EVENT_ADDR_RESOLVED",
        c"RDMA_CM_EVENT_ADDR_ERROR",
        c"RDMA_CM_EVENT_ROUTE_RESOLVED",
        c"RDMA_CM_EVENT_ROUTE_ERROR",
        c"RDMA_CM_EVENT_CONNECT_REQUEST",
        c"RDMA_CM_EVENT_CONNECT_RESPONSE",
        c"RDMA_CM_EVENT_CONNECT_ERROR",
        c"RDMA_CM_EVENT_UNREACHABLE",
        c"RDMA_CM_EVENT_REJECTED",
        c"RDMA_CM_EVENT_ESTABLISHED",
        c"RDMA_CM_EVENT_DISCONNECTED",
        c"RDMA_CM_EVENT_DEVICE_REMOVAL",
        c"RDMA_CM_EVENT_MULTICAST_JOIN",
        c"RDMA_CM_EVENT_MULTICAST_ERROR",
        c"RDMA_CM_EVENT_ADDR_CHANGE",
        c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
    ];
    name(NAMES, event, c"UNKNOWN EVENT")
}
