//! Injects failures into one open device.

use super::Device;
use crate::inject::{CallFailure, Trigger, VerbsCall, device_has_failed, schedule};
use crate::injected_event::InjectedEvent;
use ferroce_driver::contract::PostError;
use ferroce_driver::{Error, ErrorKind, QpNumber, Result};
use std::sync::atomic::Ordering::Relaxed;

const INJECT: &str = "inject a failure";

impl Device {
    /// Injects an event now. With `only`, `qp-fatal` and `cq-error` hit that QP and its send CQ alone.
    pub fn inject(&self, event: InjectedEvent, only: Option<QpNumber>) -> Result<()> {
        self.nic.check_owner(INJECT)?;
        match (schedule::inject(&self.inner, event, only), only) {
            (false, Some(qp)) => {
                let cause = format_args!(
                    "this open device ({}) has no queue pair {qp}",
                    self.shown.info.name
                );
                Err(Error::new(ErrorKind::NotFound, INJECT, cause))
            }
            _ => Ok(()),
        }
    }

    /// Injects an event later.
    pub fn schedule(&self, event: InjectedEvent, trigger: Trigger) -> Result<()> {
        self.nic.check_owner(INJECT).map(|()| schedule::add_event(&self.inner, event, trigger))
    }

    /// Has calls fail from now on. `seed` decides which calls of a share fail.
    pub fn fail_calls(&self, failure: CallFailure, seed: u64) -> Result<()> {
        self.nic
            .check_owner(INJECT)
            .map(|()| schedule::add_call_failure(&self.inner, failure, seed))
    }

    /// Takes back the events and the failures of calls that have yet to happen.
    pub fn cancel_failures(&self) {
        schedule::cancel(&self.inner);
    }

    /// Counts a call, and gives its injected failure, if it has one.
    pub fn admit(&self, call: VerbsCall) -> Result<()> {
        schedule::admit(&self.inner, call)
    }

    #[inline]
    pub(super) fn admit_post(&self, call: VerbsCall) -> Result<(), PostError> {
        match self.inner.has_counted_calls.load(Relaxed) {
            true => self.admit(call).map_err(|error| PostError { posted: 0, error }),
            false => Ok(()),
        }
    }

    /// Refuses an `operation` that needs the kernel's driver, once the device has failed.
    pub fn check_alive(&self, operation: &'static str) -> Result<()> {
        match self.inner.condition().is_fatal() {
            true => Err(device_has_failed(operation, &self.shown.info.name)),
            false => Ok(()),
        }
    }
}
