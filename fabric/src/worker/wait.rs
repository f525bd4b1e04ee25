//! How a call waits: it drives the engine, spins, sleeps, and gives up at its deadline.

use super::WorkerGuard;
use super::spin::{CALL_SPIN, Spin};
use crate::Result;
use crate::engine::{Awaited, Engine, Limit};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// A wait reads the clock after this many steps that find no work, so that a short wait never does.
const STEPS_PER_CLOCK: u32 = 64;
/// A step that finds work counts as this many, since such a step may take long.
const BUSY_STEP: u32 = 16;
/// The intervals between a wait's reminders double, up to this one.
const MAX_REMINDER_INTERVAL: Duration = Duration::from_millis(500);

/// The times of a wait that has read the clock.
struct Timers {
    start: Instant,
    deadline: Option<Instant>,
    /// The next reminder, and the interval before it.
    reminder: Option<(Instant, Duration)>,
    /// The engine's count of arrivals when the wait was published, if tools can see the wait.
    published_at: Option<usize>,
}

impl WorkerGuard<'_> {
    /// Drives the engine until `is_done` holds, and fails if the call's deadline passes first. To rule
    /// out a hang, `is_done` must also become true when a rank that the caller depends on fails.
    #[inline(always)]
    pub(crate) fn wait(
        &mut self,
        awaited: Awaited<'_>,
        is_done: impl Fn(&mut Engine) -> bool,
    ) -> Result<()> {
        if is_done(self) {
            return Ok(());
        }
        self.step();
        match is_done(self) || self.keep_waiting(None, awaited, is_done) {
            true => Ok(()),
            false => Err(self.timed_out(awaited)),
        }
    }

    /// For a call that has a timeout as its argument. Takes at least one step, and returns whether
    /// `is_done` became true in time.
    #[inline(always)]
    pub(crate) fn wait_for(
        &mut self,
        timeout: Duration,
        awaited: Awaited<'_>,
        is_done: impl Fn(&mut Engine) -> bool,
    ) -> bool {
        self.step();
        is_done(self) || (!timeout.is_zero() && self.keep_waiting(Some(timeout), awaited, is_done))
    }

    /// The deadline of the present call. A limit for each call counts from the first time that the
    /// call asks.
    pub(crate) fn deadline(&mut self, now: Instant) -> Option<Instant> {
        match self.limit {
            Limit::PerCall(timeout) => self.first_wait.get_or_insert(now).checked_add(timeout),
            Limit::Until(deadline) => deadline,
        }
    }

    #[inline(never)]
    fn keep_waiting(
        &mut self,
        timeout: Option<Duration>,
        awaited: Awaited<'_>,
        is_done: impl Fn(&mut Engine) -> bool,
    ) -> bool {
        let (mut spin, mut steps, mut timers) = (Spin::new(self.job.progress, CALL_SPIN), 0, None);
        let has_succeeded = loop {
            let found = self.step();
            if found {
                spin.restart();
                if is_done(self) {
                    break true;
                }
            }
            let sleeps = !found && !spin.again();
            steps += if found { BUSY_STEP } else { 1 };
            if !sleeps && steps < STEPS_PER_CLOCK {
                continue;
            }
            steps = 0;
            let Some(left) = self.follow_timers(&mut timers, timeout, awaited, sleeps) else {
                break is_done(self);
            };
            if sleeps {
                self.sleep(left);
                if is_done(self) {
                    break true;
                }
            }
        };
        if timers.is_some_and(|timers| timers.published_at.is_some()) {
            self.withdraw_status();
        }
        has_succeeded
    }

    /// Publishes a long wait and sends its reminders. Returns how long the wait may sleep, or `None`
    /// if the deadline has passed.
    #[cold]
    fn follow_timers(
        &mut self,
        timers: &mut Option<Timers>,
        timeout: Option<Duration>,
        awaited: Awaited<'_>,
        sleeps: bool,
    ) -> Option<Duration> {
        let now = Instant::now();
        let Timers { start, deadline, reminder, published_at } =
            timers.get_or_insert_with(|| Timers {
                start: now,
                deadline: timeout.map_or_else(|| self.deadline(now), |time| now.checked_add(time)),
                reminder: awaited.first_reminder().map(|interval| (now + interval, interval)),
                published_at: None,
            });
        if deadline.is_some_and(|deadline| deadline <= now) {
            return None;
        }
        // Not all work is progress. The reminders of other ranks wake the engine too.
        if published_at.take_if(|count| *count != self.arrivals).is_some() {
            self.withdraw_status();
            *start = now;
        }
        if published_at.is_none() && (sleeps || now - *start >= CALL_SPIN) {
            self.publish_status(Some(awaited));
            *published_at = Some(self.arrivals);
        }
        if let Some((due, interval)) = reminder.as_mut().filter(|(due, _)| *due <= now) {
            self.remind(awaited);
            *interval = MAX_REMINDER_INTERVAL.min(2 * *interval);
            *due = now + *interval;
        }
        let wakes = deadline.iter().copied().chain(reminder.map(|(due, _)| due));
        Some(wakes.min().map_or(Duration::MAX, |wake| wake - now))
    }

    /// Shows tools that the wait has ended, or has made progress.
    #[cold]
    fn withdraw_status(&mut self) {
        self.wait_serial += 1;
        self.publish_status(None);
    }

    #[cold]
    fn sleep(&mut self, timeout: Duration) {
        let worker = self.worker;
        let channel = worker.channel.try_lock().unwrap_or_else(|_| {
            // The progress thread is asleep on the channel, and would consume the notification.
            worker.waker.wake();
            worker.channel.lock().unwrap()
        });
        self.arm();
        if !self.step() {
            if let Err(error) = worker.waker.sleep(&channel, timeout) {
                self.on_fatal_error(error);
            }
            self.step();
        }
        worker.is_program_active.store(true, Relaxed);
    }
}
