//! An open device. Every limit and every fact about the port is read from this value, so two open
//! devices in one process may differ in any of them.

use super::data_path::DataPath;
use super::event_queue::EventQueue;
use super::nic::Nic;
use crate::injected_event::Condition;
use ferroce_driver::{Departures, DeviceInfo, Event, Limits, Mtu, PortInfo, QpNumber, Shortcuts};
use std::net::IpAddr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};

pub(crate) struct Device<P: DataPath> {
    pub(crate) nic: Arc<Nic<P>>,
    pub(crate) info: DeviceInfo,
    pub(crate) events: Arc<EventQueue<Event>>,
    pub(crate) shortcuts: Shortcuts,
    pub(crate) path: P::Device,
    /// Which of the process's devices this is.
    pub(crate) index: usize,
    /// The device's [`Condition`] now. `info` has the port's state at the opening.
    pub(crate) condition: AtomicU32,
    /// Whether an injected failure may depend on the device's calls.
    pub(crate) has_counted_calls: AtomicBool,
    /// Is told, under the core's locks, of each QP whose peer has used a key for memory that is gone.
    pub(crate) on_stale_key: OnceLock<Box<dyn Fn(QpNumber) + Send + Sync>>,
}

impl<P: DataPath> Device<P> {
    pub(crate) fn limits(&self) -> &Limits {
        &self.info.limits
    }

    #[inline]
    fn port(&self) -> &PortInfo {
        &self.info.ports[0]
    }

    /// Whether the device has any of these departures.
    #[inline]
    pub(crate) fn departs(&self, any: Departures) -> bool {
        self.info.departures.intersects(any)
    }

    /// What the CQE of a failed request says of its `operation`.
    #[cold]
    pub(super) fn failed_operation(&self, operation: u8) -> u8 {
        if self.departs(Departures::ERROR_CQE_HAS_NO_OPCODE) { 0 } else { operation }
    }

    /// Whether the port stands for an InfiniBand or Omni-Path port.
    pub(super) fn has_lids(&self) -> bool {
        self.port().lid != 0
    }

    pub(super) fn message_bytes(&self) -> u32 {
        self.port().message_bytes
    }

    /// SeqCst, so that a change either is seen here or finds the QP that this thread has made ready.
    #[inline]
    pub(crate) fn condition(&self) -> Condition {
        Condition(self.condition.load(SeqCst))
    }

    /// Raises the port's event, if the port's state changes. Gives the condition before the change.
    pub(crate) fn change_condition(&self, change: impl Fn(Condition) -> Condition) -> Condition {
        let (Ok(old) | Err(old)) =
            self.condition.fetch_update(SeqCst, SeqCst, |old| Some(change(Condition(old)).0));
        let (old, new) = (Condition(old), change(Condition(old)));
        if old.is_port_active() != new.is_port_active() && !new.is_fatal() {
            let event = if new.is_port_active() { Event::PortActive } else { Event::PortDown };
            self.events.push(event(self.port().number));
        }
        old
    }

    #[inline]
    pub(crate) fn mtu(&self) -> Mtu {
        self.port().mtu
    }

    #[inline]
    pub(crate) fn addresses(&self) -> &[IpAddr] {
        &self.port().addresses
    }
}
