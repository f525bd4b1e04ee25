//! The owner's side of the [`CopyGate`]: pauses the copies that peers make by system call.

use crate::shm::copy_gate::CopyGate;
use crate::shm::segment::View;
use crate::sys::spin_lock::wait_while;
use crate::sys::{GuardPage, PeerCopies, RegionId};
use std::sync::Mutex;
use std::time::Duration;

/// A peer whose copy takes longer than this is assumed to be stopped, before its system call or after it.
const LONGEST_COPY: Duration = Duration::from_secs(2);

pub(crate) struct KernelCopies {
    gate: View<CopyGate>,
    guard: GuardPage,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_paused: bool,
    /// A stopped peer has passed the gate. The closed guard page fails the peer's copy when the peer goes on.
    is_guard_closed: bool,
}

impl KernelCopies {
    pub(crate) fn new(gate: View<CopyGate>, guard: GuardPage) -> Self {
        Self { gate, guard, state: Mutex::default() }
    }

    /// Lets peers copy again once the stopped one has gone on, or ended. It never waits.
    pub(crate) fn reopen_if_idle(&self) {
        if let Ok(mut state) = self.state.try_lock()
            && state.is_guard_closed
            && self.gate.is_idle()
        {
            state.is_guard_closed = false;
            self.guard.set_open(true);
            self.gate.set_closed(state.is_paused);
        }
    }
}

impl PeerCopies for KernelCopies {
    fn pause(&self) {
        let mut state = self.state.lock().unwrap();
        state.is_paused = true;
        self.gate.set_closed(true);
        if !state.is_guard_closed && !wait_while(LONGEST_COPY, || !self.gate.is_idle()) {
            self.guard.set_open(false);
            state.is_guard_closed = true;
        }
    }

    fn resume(&self) {
        let mut state = self.state.lock().unwrap();
        state.is_paused = false;
        self.gate.set_closed(state.is_guard_closed);
    }

    fn set_has_holes(&self, region: RegionId, has_holes: bool) {
        self.gate.set_has_holes(region, has_holes);
    }
}
