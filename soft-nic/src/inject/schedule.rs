//! The process's open devices, and the failures that wait for their time or their call.
//!
//! The lock here is taken before any lock of a queue, and before the connection manager's.

use super::call::{VerbsCall, device_has_failed};
use super::effects;
use crate::injected_event::{Condition, InjectedEvent};
use crate::limits::DEVICES;
use crate::path::{Nic, OpenDevice, Qp};
use crate::shm::sleep::Urgency;
use crate::sys::PerProcess;
use ferroce_driver::{QpNumber, Result};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::{Duration, Instant};

/// When a scheduled event happens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    /// After this time.
    At(Duration),
    /// Once this many requests have been posted to the device's send queues.
    AfterRequests(u64),
}

/// An event for one of the process's devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScheduledEvent {
    /// What happens.
    pub event: InjectedEvent,
    /// The device's index.
    pub device: usize,
    /// When it happens.
    pub trigger: Trigger,
}

/// Which calls of one kind fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Calls {
    /// Only this one, counted from 1.
    Nth(u64),
    /// Each with this chance.
    Share(f64),
}

/// Calls that are to fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CallFailure {
    /// The kind of call.
    pub call: VerbsCall,
    /// Which of those calls.
    pub which: Calls,
}

/// The failures of a whole process. The first opening of a device starts the plan.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// The events, in the order in which they happen if they are due together.
    pub events: Vec<ScheduledEvent>,
    /// The failing calls, which are counted over all devices.
    pub calls: Vec<CallFailure>,
}

/// The devices that a failure is for.
enum Scope {
    AllDevices,
    /// Every opening of the device with this index.
    Device(usize),
    Opening(Weak<OpenDevice>),
}

impl Scope {
    fn covers(&self, device: &OpenDevice) -> bool {
        match self {
            Self::AllDevices => true,
            Self::Device(index) => *index == device.index,
            Self::Opening(opening) => std::ptr::eq(opening.as_ptr(), device),
        }
    }

    fn is_gone(&self) -> bool {
        matches!(self, Self::Opening(opening) if opening.strong_count() == 0)
    }
}

struct PendingEvent {
    scope: Scope,
    event: InjectedEvent,
    /// A time counts from `since`. A number of requests counts down.
    trigger: Trigger,
    since: Instant,
}

impl PendingEvent {
    fn time_left(&self) -> Option<Duration> {
        match self.trigger {
            Trigger::At(time) => Some(time.saturating_sub(self.since.elapsed())),
            Trigger::AfterRequests(count) => (count == 0).then_some(Duration::ZERO),
        }
    }
}

struct CallRule {
    scope: Scope,
    failure: CallFailure,
    calls: u64,
    random: fastrand::Rng,
}

impl CallRule {
    fn new(scope: Scope, failure: CallFailure, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed.wrapping_add(failure.call as u64));
        Self { scope, failure, calls: 0, random }
    }

    /// Counts a call, and says whether the call fails.
    fn count(&mut self) -> bool {
        self.calls += 1;
        match self.failure.which {
            Calls::Nth(nth) => self.calls == nth,
            Calls::Share(chance) => self.random.f64() < chance,
        }
    }
}

#[derive(Default)]
struct Schedule {
    has_started_plan: bool,
    devices: Vec<Weak<OpenDevice>>,
    /// The condition that a later opening of each device starts in.
    conditions: [Condition; DEVICES],
    events: Vec<PendingEvent>,
    rules: Vec<CallRule>,
    /// The devices that have failed, and that `ON_DEVICE_FAILURE` has yet to hear of.
    unreported: Vec<usize>,
}

static SCHEDULE: PerProcess<Mutex<Schedule>> = PerProcess::new();
static ON_DEVICE_FAILURE: OnceLock<fn(usize)> = OnceLock::new();

fn schedule() -> MutexGuard<'static, Schedule> {
    SCHEDULE.get().lock().unwrap()
}

impl Schedule {
    fn covered(&self, scope: &Scope) -> Vec<Arc<OpenDevice>> {
        self.devices
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|device| scope.covers(device))
            .collect()
    }

    /// Says whether a device has the QP `only`, if that is given.
    fn apply(
        &mut self,
        nic: &Nic,
        scope: &Scope,
        event: InjectedEvent,
        only: Option<QpNumber>,
    ) -> bool {
        let devices = self.covered(scope);
        let mut qps = devices.iter().flat_map(|device| effects::queue_pairs(device));
        if only.is_some_and(|only| qps.all(|qp| qp.number != only)) {
            return false;
        }
        devices.iter().for_each(|device| effects::apply(device, event, only));
        if let Scope::Device(index) = scope {
            self.conditions[*index] = self.conditions[*index].after(event);
            nic.control.debug.devices[*index].condition.store(self.conditions[*index].0, SeqCst);
            if event == InjectedEvent::DeviceFatal {
                self.unreported.push(*index);
                nic.notifier.wake_progress_thread(Urgency::Now);
            }
        }
        true
    }

    /// Carries out the events that are due. `poster` has just posted the requests that some of them waited for.
    fn run_due(&mut self, nic: &Nic, poster: Option<QpNumber>) {
        let is_due = |pending: &mut PendingEvent| pending.time_left() == Some(Duration::ZERO);
        let mut due: Vec<_> = self.events.extract_if(.., is_due).collect();
        due.sort_by_key(|pending| match pending.trigger {
            Trigger::At(time) => pending.since.checked_add(time),
            Trigger::AfterRequests(_) => None,
        });
        for PendingEvent { scope, event, trigger, .. } in due {
            self.apply(
                nic,
                &scope,
                event,
                poster.filter(|_| matches!(trigger, Trigger::AfterRequests(_))),
            );
        }
    }

    /// Has the calls of each device come here, if a failure depends on them.
    fn count_calls(&self) {
        let counted = self
            .events
            .iter()
            .filter(|pending| matches!(pending.trigger, Trigger::AfterRequests(_)));
        let scopes =
            counted.map(|pending| &pending.scope).chain(self.rules.iter().map(|rule| &rule.scope));
        for device in scopes.flat_map(|scope| self.covered(scope)) {
            // A QP that is made meanwhile looks at the first flag after it has set the second.
            if !device.has_counted_calls.swap(true, SeqCst) {
                effects::queue_pairs(&device).for_each(|qp| qp.is_plain.store(false, SeqCst));
            }
        }
    }

    fn after_change(&mut self, nic: &Nic) {
        self.count_calls();
        self.run_due(nic, None);
        if !self.events.is_empty() {
            nic.notifier.wake_progress_thread(Urgency::Now);
        }
    }
}

/// The condition that the device `index` has for the whole process.
pub(crate) fn condition_of(index: usize) -> Condition {
    schedule().conditions[index]
}

/// Whether the device `index` has failed for good in this process.
pub fn has_failed(index: usize) -> bool {
    condition_of(index).is_fatal()
}

/// Has the progress thread call `handler`, under no lock, with the index of each device that fails for the whole process.
pub fn on_device_failure(handler: fn(usize)) {
    _ = ON_DEVICE_FAILURE.set(handler);
}

/// Takes a device that has just been opened. `seed` decides which calls of a share fail.
pub(crate) fn add_device(device: &Arc<OpenDevice>, plan: &Plan, seed: u64) {
    let (mut schedule, since) = (schedule(), Instant::now());
    schedule.devices.retain(|device| device.strong_count() > 0);
    schedule.events.retain(|pending| !pending.scope.is_gone());
    schedule.rules.retain(|rule| !rule.scope.is_gone());
    schedule.devices.push(Arc::downgrade(device));
    // The program has not seen the device before, so the device's condition raises no event.
    let condition = schedule.conditions[device.index];
    device.condition.fetch_or(condition.0, SeqCst);
    device.path.context.is_cut_off.store(condition.is_cut_off(), SeqCst);
    device.nic.control.debug.devices[device.index].condition.fetch_or(condition.0, SeqCst);
    if !std::mem::replace(&mut schedule.has_started_plan, true) {
        for &ScheduledEvent { event, device, trigger } in &plan.events {
            schedule.events.push(PendingEvent {
                scope: Scope::Device(device),
                event,
                trigger,
                since,
            });
        }
        schedule.rules.extend(
            plan.calls.iter().map(|failure| CallRule::new(Scope::AllDevices, *failure, seed)),
        );
    }
    schedule.after_change(&device.nic);
}

pub(super) fn inject_into_process(
    nic: &Nic,
    index: usize,
    event: InjectedEvent,
    only: Option<QpNumber>,
) -> bool {
    schedule().apply(nic, &Scope::Device(index), event, only)
}

/// Injects an event into this opening alone. Says whether the device has the QP `only`, if that is given.
pub(crate) fn inject(
    device: &Arc<OpenDevice>,
    event: InjectedEvent,
    only: Option<QpNumber>,
) -> bool {
    schedule().apply(&device.nic, &Scope::Opening(Arc::downgrade(device)), event, only)
}

pub(crate) fn add_event(device: &Arc<OpenDevice>, event: InjectedEvent, trigger: Trigger) {
    let (mut schedule, scope) = (schedule(), Scope::Opening(Arc::downgrade(device)));
    schedule.events.push(PendingEvent { scope, event, trigger, since: Instant::now() });
    schedule.after_change(&device.nic);
}

pub(crate) fn add_call_failure(device: &Arc<OpenDevice>, failure: CallFailure, seed: u64) {
    let mut schedule = schedule();
    schedule.rules.push(CallRule::new(Scope::Opening(Arc::downgrade(device)), failure, seed));
    schedule.after_change(&device.nic);
}

/// Takes back what waits for this opening alone.
pub(crate) fn cancel(device: &OpenDevice) {
    let (mut schedule, is_other) =
        (schedule(), |scope: &Scope| !(matches!(scope, Scope::Opening(_)) && scope.covers(device)));
    schedule.events.retain(|pending| is_other(&pending.scope));
    schedule.rules.retain(|rule| is_other(&rule.scope));
}

/// Counts a call, and gives its injected failure, if it has one.
pub(crate) fn admit(device: &OpenDevice, call: VerbsCall) -> Result<()> {
    if !call.is_post() && device.condition().is_fatal() {
        return Err(device_has_failed(call.operation(), &device.info.name));
    }
    if !device.has_counted_calls.load(Relaxed) {
        return Ok(());
    }
    let mut schedule = schedule();
    let rules = schedule
        .rules
        .iter_mut()
        .filter(|rule| rule.failure.call == call && rule.scope.covers(device));
    if rules.map(CallRule::count).filter(|fails| *fails).count() == 0 {
        return Ok(());
    }
    device.nic.control.debug.devices[device.index].failed_calls.fetch_add(1, Relaxed);
    Err(call.failure())
}

/// Counts the requests that `qp` has just posted. Call it under no lock of a queue.
pub(crate) fn count_requests(qp: &Qp, posted: u64) {
    let mut schedule = schedule();
    for pending in schedule.events.iter_mut().filter(|pending| pending.scope.covers(&qp.device)) {
        if let Trigger::AfterRequests(left) = &mut pending.trigger {
            *left = left.saturating_sub(posted);
        }
    }
    schedule.run_due(&qp.nic, Some(qp.number));
}

/// The progress thread's turn. Says how long the thread may sleep.
pub(crate) fn run_timers(nic: &Nic) -> Duration {
    let mut schedule = schedule();
    schedule.run_due(nic, None);
    let pause = schedule.events.iter().filter_map(PendingEvent::time_left).min();
    let failed = std::mem::take(&mut schedule.unreported);
    drop(schedule);
    ON_DEVICE_FAILURE.get().inspect(|handler| failed.into_iter().for_each(handler));
    pause.unwrap_or(Duration::MAX)
}
