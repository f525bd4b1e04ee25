//! The owner's side of the [`CopyGate`]: pauses the copies that peers make by system call.

use crate::os::{GuardPage, PeerCopies, RegionId};
use crate::shared::copy_gate::CopyGate;
use crate::shared::segment::View;
use crate::spin_lock::Backoff;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// The most that a peer copies with one system call, which takes a few milliseconds.
pub(crate) const KERNEL_COPY_BYTES: usize = 16 << 20;
/// A peer whose copy takes longer than this is stopped, before its system call or after it.
const LONGEST_COPY: Duration = Duration::from_secs(2);

pub(crate) struct KernelCopies {
    gate: View<CopyGate>,
    guard: GuardPage,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_paused: bool,
    /// A stopped peer has passed the gate. The closed guard page fails its copy when it goes on.
    is_blocked: bool,
}

impl KernelCopies {
    pub(super) fn new(gate: View<CopyGate>, guard: GuardPage) -> Self {
        Self { gate, guard, state: Mutex::default() }
    }

    /// Lets peers copy again once the stopped one has gone on, or ended. It never waits.
    pub(super) fn unblock_if_idle(&self) {
        if let Ok(mut state) = self.state.try_lock()
            && state.is_blocked
            && self.gate.is_idle()
        {
            state.is_blocked = false;
            self.guard.set_open(true);
            self.gate.set_closed(state.is_paused);
        }
    }
}

impl PeerCopies for KernelCopies {
    fn pause(&self) {
        let (mut state, start) = (self.state.lock().unwrap(), Instant::now());
        let mut backoff = Backoff::default();
        state.is_paused = true;
        self.gate.set_closed(true);
        while !state.is_blocked && !self.gate.is_idle() {
            if start.elapsed() > LONGEST_COPY {
                self.guard.set_open(false);
                state.is_blocked = true;
            }
            backoff.pause();
        }
    }

    fn resume(&self) {
        let mut state = self.state.lock().unwrap();
        state.is_paused = false;
        self.gate.set_closed(state.is_blocked);
    }

    fn set_has_holes(&self, region: RegionId, has_holes: bool) {
        self.gate.set_has_holes(region, has_holes);
    }
}
