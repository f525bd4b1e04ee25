//! What the libraries above read of this process's shared state, and add to it, for tools.

use super::running::Running;
use super::{Device, QueuePair};
use crate::limits::qp_number;
use crate::path::Srq;
use crate::shm::debug_state::{NOTES, Totals, WaitRecord};
use crate::shm::layout::{Control, QpRecord};
use crate::shm::segment::View;
use crate::sys::Generation;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::{fmt, ptr};

/// Reads the traffic of the process's QPs, without keeping the soft NIC open.
#[derive(Clone)]
pub struct Traffic(Weak<Running>);

impl Device {
    /// A reader of the traffic of all the process's QPs, on every open device.
    pub fn traffic(&self) -> Traffic {
        Traffic(Arc::downgrade(&self.nic))
    }
}

impl Traffic {
    /// The traffic of the QPs that exist on the device `index`, for a process that is ending: the soft NIC then
    /// stays open. The call is async-signal-safe.
    pub fn at_exit(&self, index: usize) -> Totals {
        let Some(nic) = self.0.upgrade().map(ManuallyDrop::new) else { return Totals::default() };
        let records =
            nic.control.debug.qps.indices().map(|qp| nic.control.qp(qp_number(nic.slot, qp)));
        records
            .filter(|record| record.context.device.load(Relaxed) as usize == index)
            .map(QpRecord::totals)
            .sum()
    }
}

impl QueuePair {
    /// The index of the queue pair's device.
    pub fn device_index(&self) -> usize {
        self.qp.device.index
    }

    /// The queue pair's traffic so far.
    pub fn totals(&self) -> Totals {
        self.qp.record.totals()
    }
}

/// Shows tools which SRQ a new QP takes its receives from.
pub(super) fn show_srq(record: &QpRecord, srq: &Srq) {
    record.debug.srq.store(ptr::from_ref(srq).addr() as u64, Relaxed);
    record.debug.srq_depth.store(srq.shape.depth, Relaxed);
}

/// Shows `ferroce explain` that a thread waits in a call, until this is dropped.
pub struct ShownWait(View<WaitRecord>, Generation);

impl ShownWait {
    /// `unacknowledged` is how many events the call waits for the program to acknowledge. Gives `None`
    /// if the soft NIC is not open, or if too many threads wait already.
    pub fn new(call: &str, unacknowledged: u32) -> Option<Self> {
        let control = Running::control()?;
        let index =
            control.debug.waits.iter().position(|record| record.claim(call, unacknowledged))?;
        Some(Self(control.map(|control| &control.debug.waits[index]), Generation::current()))
    }
}

impl Drop for ShownWait {
    fn drop(&mut self) {
        if !self.1.is_inherited() {
            self.0.release();
        }
    }
}

/// A line of text that tools can read, until this is dropped.
pub struct ShownNote {
    control: View<Control>,
    index: usize,
    generation: Generation,
}

impl ShownNote {
    /// Gives `None` if the process has too many notes already.
    pub fn new(device: &Device) -> Option<Self> {
        let control = device.nic.control.clone();
        let index = control.debug.used_notes.claim(NOTES)?;
        Some(Self { control, index, generation: Generation::current() })
    }

    /// Replaces the text, of which tools see the first 512 bytes.
    pub fn set(&self, text: &str) {
        if !self.generation.is_inherited() {
            self.control.debug.notes[self.index].set(text);
        }
    }
}

impl Drop for ShownNote {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            self.set("");
            self.control.debug.used_notes.remove(self.index);
        }
    }
}

impl fmt::Debug for ShownNote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ShownNote({})", self.index)
    }
}
