//! Has each open device's port follow the interface that has the device's address.

use crate::path::OpenDevice;
use crate::sys::{Interface, InterfaceChanges};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, OnceLock, Weak};

#[derive(Default)]
pub(crate) struct PortMonitor {
    /// Opened for the first device that has an address of its own.
    changes: OnceLock<InterfaceChanges>,
    devices: Mutex<Vec<Weak<OpenDevice>>>,
}

impl PortMonitor {
    /// The progress thread must then be woken, to sleep on the `descriptor` too.
    pub(super) fn add(&self, device: &Arc<OpenDevice>) -> io::Result<()> {
        let mut devices = self.devices.lock().unwrap();
        if self.changes.get().is_none() {
            _ = self.changes.set(InterfaceChanges::open()?);
        }
        devices.retain(|device| device.strong_count() > 0);
        devices.push(Arc::downgrade(device));
        // The interface may have changed since the device was described.
        update(device);
        Ok(())
    }

    /// Is readable after a change.
    pub(super) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.changes.get().map(AsFd::as_fd)
    }

    pub(super) fn take_changes(&self) {
        if self.changes.get().is_some_and(InterfaceChanges::take) {
            self.devices
                .lock()
                .unwrap()
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|device| update(&device));
        }
    }
}

fn update(device: &OpenDevice) {
    // Without the list, as at the limit on descriptors, nothing is known.
    if let (Some(address), Ok(interfaces)) = (device.path.addr, Interface::list()) {
        let is_up = Interface::find(interfaces, address).is_some_and(|one| one.is_up);
        device.change_condition(|condition| condition.with_interface(is_up));
    }
}
