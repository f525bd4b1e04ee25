//! The ids and channels of a process, under one lock.

use super::channel::{CmEvent, EventChannel};
use super::id::{Device, Id, State};
use super::pointers::{ChannelPtr, IdPtr};
use super::watcher::Watcher;
use crate::boundary::{Failure, Result, invalid};
use crate::object::{Held, Ptr};
use crate::process::{PerProcess, lock};
use crate::verbs::context::{self, Context};
use crate::verbs::{device, domains, events};
use ferroce_driver::Transport;
use ferroce_driver::abi::*;
use ferroce_soft_nic::{DEVICES, PortSpace};
use libc::c_void;
use std::collections::{HashMap, VecDeque};
use std::mem;
use std::net::IpAddr;
use std::ptr::NonNull;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

#[derive(Default)]
pub(super) struct Manager {
    pub(super) ids: HashMap<IdPtr, Id>,
    pub(super) channels: HashMap<ChannelPtr, Arc<EventChannel>>,
    /// The latest channel to be destroyed. A thread that comes late to wait on it sleeps for ever.
    pub(super) last_destroyed: Option<ChannelPtr>,
    pub(super) watcher: Watcher,
    /// For each device, the context that its ids share, and the default PD. Neither is ever destroyed.
    shared: [Option<(Held<Context>, *mut ibv_pd)>; DEVICES],
    /// Keeps the devices open for as long as there are ids.
    devices: [Option<Device>; DEVICES],
}

// SAFETY: the manager points only to objects that any thread may use.
unsafe impl Send for Manager {}

static MANAGER: PerProcess<(Mutex<Manager>, Condvar)> = PerProcess::new();

pub(super) fn manager() -> MutexGuard<'static, Manager> {
    lock(&MANAGER.get().0)
}

/// Waits until the program has acknowledged every delivered event of `id`, and locks the manager.
pub(super) fn lock_when_acknowledged(
    call: &str,
    id: IdPtr,
) -> Result<MutexGuard<'static, Manager>> {
    let mut manager = manager();
    manager.id(id)?;
    manager.acknowledge_kept(id);
    let pending = |manager: &Manager| manager.ids.get(&id).map_or(0, |id| id.unacknowledged);
    Ok(events::await_acknowledgements(call, (manager, &MANAGER.get().1), pending))
}

pub(super) fn port_space(ps: u32) -> Result<PortSpace> {
    let found = PortSpace::ALL.into_iter().find(|space| *space as u32 == ps);
    found.ok_or_else(|| invalid(format_args!("the port space {ps:#x} is not an RDMA_PS_* value")))
}

fn unknown_id() -> Failure {
    invalid("the id has been destroyed, or was made before a fork")
}

impl Manager {
    pub(super) fn id(&mut self, id: IdPtr) -> Result<&mut Id> {
        self.ids.get_mut(&id).ok_or_else(unknown_id)
    }

    pub(super) fn channel(&self, channel: ChannelPtr) -> Result<&Arc<EventChannel>> {
        self.channels
            .get(&channel)
            .ok_or_else(|| invalid("the channel has been destroyed, or was made before a fork"))
    }

    pub(super) fn shared(&mut self, index: usize) -> Result<&(Held<Context>, *mut ibv_pd)> {
        let open = || -> Result<_> {
            // SAFETY: the context has just been opened, and is never closed.
            let context = unsafe { Ptr::new(context::open(index, false)?) };
            Ok((context.hold()?, domains::alloc_pd(context, false)?))
        };
        let shared = self.shared[index].take().map_or_else(open, Ok)?;
        Ok(self.shared[index].insert(shared))
    }

    /// Returns the device `index`, and opens it if no id has needed it yet.
    pub(super) fn device(&mut self, index: usize) -> Result<Device> {
        if let Some(device) = &self.devices[index] {
            return Ok(device.clone());
        }
        ferroce_soft_nic::on_device_failure(|index| manager().remove_device(index));
        let (context, pd) = self.shared(index)?.clone();
        Ok(self.devices[index].insert(Device { soft: context.device()?, context, pd }).clone())
    }

    /// The device of an id. For an id that has none yet, any device does.
    pub(super) fn device_of(&mut self, id: IdPtr) -> Result<Device> {
        let index = self.id(id)?.device.or_else(|| device::living().next());
        self.device(index.unwrap_or(0))
    }

    /// The working device that has the address `ip`.
    pub(super) fn device_at(&mut self, ip: IpAddr) -> Result<Option<Device>> {
        for index in device::living() {
            if self.shared(index)?.0.port().addresses.contains(&ip.to_canonical()) {
                return self.device(index).map(Some);
            }
        }
        Ok(None)
    }

    /// Tells each id of a device that has failed, and ends the id's connection, as Linux does when a device is removed.
    pub(super) fn remove_device(&mut self, index: usize) {
        for id in self
            .ids
            .values_mut()
            .filter(|id| id.device == Some(index) && id.state != State::DeviceRemoval)
        {
            self.watcher.cancel_timer(id.pointer, id.timer.take());
            id.listeners.clear();
            (id.connection, id.request, id.state, id.is_finished) =
                (None, None, State::DeviceRemoval, true);
            if !id.is_unaccepted {
                id.queue_event(RDMA_CM_EVENT_DEVICE_REMOVAL, 0);
            }
        }
    }

    /// If the last id is gone, stops the watcher thread and releases the devices.
    pub(super) fn release_if_idle(mut this: MutexGuard<'_, Self>) {
        if this.ids.is_empty() {
            let (watcher, device) = (mem::take(&mut this.watcher), mem::take(&mut this.devices));
            // Unlock before joining the thread, which may be waiting for the lock.
            drop((this, watcher, device));
        }
    }

    pub(super) fn create_channel(&mut self) -> Result<Arc<EventChannel>> {
        let channel = Arc::new(EventChannel::new()?);
        self.channels.insert(channel.pointer(), channel.clone());
        Ok(channel)
    }

    /// Looks up an id's channel, and says whether the id is synchronous. A null channel makes the
    /// id synchronous, with a private channel.
    fn channel_for(&mut self, channel: ChannelPtr) -> Result<(Arc<EventChannel>, bool)> {
        match channel.0.is_null() {
            true => Ok((self.create_channel()?, true)),
            false => Ok((self.channel(channel)?.clone(), false)),
        }
    }

    pub(super) fn create(
        &mut self,
        channel: ChannelPtr,
        context: *mut c_void,
        ps: u32,
    ) -> Result<&mut Id> {
        let transport = match port_space(ps)? {
            PortSpace::Tcp | PortSpace::Ib => Transport::Rc,
            PortSpace::Udp | PortSpace::Ipoib => Transport::Ud,
        };
        let (channel, is_synchronous) = self.channel_for(channel)?;
        let id = Id::new(channel, is_synchronous, context, ps, transport);
        Ok(self.ids.entry(id.pointer).or_insert(id))
    }

    /// Removes the undelivered events of `id` from its channel. For a listener, these include its
    /// connection requests and all later events of the ids in those requests.
    fn withdraw_events(id: &Id) -> VecDeque<Box<CmEvent>> {
        let own = id.channel.queue.remove(|event| event.owner == id.pointer);
        let is_of_request = |event: &CmEvent| own.iter().any(|own| own.id() == event.owner);
        let later = id.channel.queue.remove(|event| is_of_request(event));
        own.into_iter().chain(later).collect()
    }

    pub(super) fn destroy(&mut self, id: IdPtr) {
        let Some(id) = self.ids.remove(&id) else { return };
        self.watcher.cancel_timer(id.pointer, id.timer);
        if id.is_synchronous {
            self.channels.remove(&id.channel.pointer());
        }
        Self::withdraw_events(&id).iter().for_each(|event| self.destroy(event.id()));
    }

    pub(super) fn migrate(&mut self, id: IdPtr, to: ChannelPtr) -> Result {
        if to.0.is_null() && self.id(id)?.is_synchronous {
            return Err(invalid("the id is synchronous already"));
        }
        let (channel, is_synchronous) = self.channel_for(to)?;
        let this = self.id(id)?;
        let (events, old) = (Self::withdraw_events(this), this.channel.pointer());
        if std::mem::replace(&mut this.is_synchronous, is_synchronous) {
            self.channels.remove(&old);
        }
        for moved in events.iter().map(|event| event.id()).chain([id]) {
            let moved = self.id(moved)?;
            (moved.c_struct().channel, moved.channel) = (channel.pointer().0, channel.clone());
        }
        events.into_iter().for_each(|event| channel.queue.push(event));
        Ok(())
    }

    /// # Safety
    /// `event` must have been delivered to the program, and not yet acknowledged.
    pub(super) unsafe fn acknowledge(&mut self, event: NonNull<rdma_cm_event>) {
        // SAFETY: `poll_channel` leaked this box when it delivered the event.
        self.count_acknowledgement(
            unsafe { Box::from_raw(event.cast::<CmEvent>().as_ptr()) }.owner,
        );
    }

    /// Acknowledges the event in `rdma_cm_id::event`, if there is one. A synchronous id keeps its
    /// last event there for the program to read, until the next call on the id.
    pub(super) fn acknowledge_kept(&mut self, id: IdPtr) {
        let kept = self.ids.get_mut(&id).map(|id| std::mem::take(&mut id.c_struct().event));
        if let Some(event) = kept.and_then(NonNull::new) {
            // SAFETY: only `await_sync_event` sets the field, and only to a delivered event.
            unsafe { self.acknowledge(event) };
        }
    }

    fn count_acknowledgement(&mut self, id: IdPtr) {
        if let Some(id) = self.ids.get_mut(&id) {
            id.unacknowledged = id.unacknowledged.saturating_sub(1);
            MANAGER.get().1.notify_all();
        }
    }
}
