//! Failures on demand, for one open device of the soft NIC.

use super::Device;
use crate::backend::Backend;
use ferroce_driver::{Error, ErrorKind, QpNumber, Result};
use ferroce_soft_nic::{self as soft, CallFailure, Calls, InjectedEvent, Trigger, VerbsCall};
use std::time::Duration;

/// Injects failures into one [`Device`] and its clones. No other `Device` sees the failures, not even one of the
/// same name, so tests can run in parallel.
///
/// ```
/// # fn main() -> ferroce::Result<()> {
/// use ferroce::{Device, Event, InjectedEvent, VerbsCall};
/// use std::time::Duration;
///
/// let device = Device::builder().device("soft0").open()?;
/// let injector = device.injector()?;
/// injector.inject(InjectedEvent::PortDown)?;
/// assert_eq!(device.next_event(Duration::ZERO)?, Some(Event::PortDown(1)));
///
/// injector.fail_nth(VerbsCall::CreateCq, 2)?;
/// assert!(device.completion_queue(8).is_ok() && device.completion_queue(8).is_err());
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Injector(soft::Device);

impl Device {
    /// The handle through which a test makes this device fail.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) if the device is an adapter.
    pub fn injector(&self) -> Result<Injector> {
        match self.backend() {
            Backend::Soft(device) => Ok(Injector(device.clone())),
            Backend::Hardware(_) => {
                let cause = format_args!("{} is not the soft NIC", self.info().name);
                Err(Error::new(ErrorKind::Unsupported, INJECT, cause).with_remedy("open soft0"))
            }
        }
    }
}

const INJECT: &str = "inject a failure";

fn check(is_valid: bool, cause: &str) -> Result<()> {
    if is_valid { Ok(()) } else { Err(Error::new(ErrorKind::InvalidInput, INJECT, cause)) }
}

impl Injector {
    /// Makes the event happen before the call returns. [`QpFatal`](InjectedEvent::QpFatal) and
    /// [`CqError`](InjectedEvent::CqError) hit all the queues of the device.
    pub fn inject(&self, event: InjectedEvent) -> Result<()> {
        self.0.inject(event, None)
    }

    /// As `inject`, but `QpFatal` hits only `qp`, and `CqError` only the completion queue of its sends.
    pub fn inject_into(&self, qp: QpNumber, event: InjectedEvent) -> Result<()> {
        self.0.inject(event, Some(qp))
    }

    /// Makes the event happen after `delay`.
    pub fn inject_after(&self, delay: Duration, event: InjectedEvent) -> Result<()> {
        self.0.schedule(event, Trigger::At(delay))
    }

    /// Makes the event happen once `count` more send requests have been posted, at the end of that post. Receives
    /// do not count. `QpFatal` and `CqError` hit the queue pair of that post.
    pub fn inject_after_requests(&self, count: u64, event: InjectedEvent) -> Result<()> {
        self.0.schedule(event, Trigger::AfterRequests(count))
    }

    /// Has one call fail: with an `nth` of 1, the next.
    pub fn fail_nth(&self, call: VerbsCall, nth: u64) -> Result<()> {
        check(nth > 0, "calls are counted from 1")?;
        self.0.fail_calls(CallFailure { call, which: Calls::Nth(nth) }, 0)
    }

    /// Has each call fail with a `chance` from 0 to 1. The same `seed` picks the same calls.
    pub fn fail_share(&self, call: VerbsCall, chance: f64, seed: u64) -> Result<()> {
        check((0.0..=1.0).contains(&chance), "a chance is from 0 to 1, such as 0.01 for 1%")?;
        self.0.fail_calls(CallFailure { call, which: Calls::Share(chance) }, seed)
    }

    /// Takes back the scheduled events and the failures of calls. What has happened already stays.
    pub fn cancel(&self) {
        self.0.cancel_failures();
    }
}
