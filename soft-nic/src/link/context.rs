//! The packet counters, and the timer that all the links of a process share.
//!
//! The process, each of its ports and each open device have a context. A count in any context is also
//! added to the process's totals, which tools read.

use crate::packet_counter::PacketCounter;
use crate::shm::notifier::Notifier;
use crate::shm::sleep::Urgency;
use ferroce_driver::Shortcuts;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

pub(crate) const COUNTERS: usize = PacketCounter::NAMES.len();

pub(crate) struct LinkContext {
    pub(crate) notifier: Arc<Notifier>,
    pub(super) sums_while_copying: bool,
    /// When the earliest timer is due, in nanoseconds after `epoch`.
    due: Arc<AtomicU64>,
    epoch: Instant,
    own: [AtomicU64; COUNTERS],
    /// For the context of an open device: the device's index, and whether its packets are dropped.
    device: Option<usize>,
    pub(crate) is_cut_off: AtomicBool,
}

impl LinkContext {
    pub(crate) fn new(notifier: Arc<Notifier>, shortcuts: Shortcuts) -> Arc<Self> {
        Arc::new(Self {
            notifier,
            sums_while_copying: shortcuts.contains(Shortcuts::CRC_COPY),
            due: Arc::new(u64::MAX.into()),
            epoch: Instant::now(),
            own: [0; COUNTERS].map(AtomicU64::new),
            device: None,
            is_cut_off: false.into(),
        })
    }

    /// The context of a port, or of an open device with this index.
    pub(crate) fn child(&self, device: Option<usize>) -> Arc<Self> {
        let (notifier, due) = (self.notifier.clone(), self.due.clone());
        let (own, is_cut_off) = ([0; COUNTERS].map(AtomicU64::new), false.into());
        Arc::new(Self { notifier, due, own, device, is_cut_off, ..*self })
    }

    /// A context with counters of its own, and no progress thread.
    #[cfg(test)]
    pub(crate) fn detached() -> Arc<Self> {
        let control = crate::shm::segment::Segment::create().unwrap().control;
        let eventfd = crate::sys::EventFd::new().unwrap();
        Self::new(Arc::new(Notifier { control, eventfd }), Shortcuts::all())
    }

    #[inline]
    fn total(&self, what: PacketCounter) -> &AtomicU64 {
        &self.notifier.control.packet_counters[what as usize]
    }

    /// This context's counter, and the sum over the openings of its device.
    #[inline]
    fn parts(&self, what: PacketCounter) -> impl Iterator<Item = &AtomicU64> {
        let record = self.device.map(|index| &self.notifier.control.debug.devices[index]);
        let sum = record.map(|record| &record.packet_counters[what as usize]);
        sum.into_iter().chain([&self.own[what as usize]])
    }

    #[inline]
    pub(crate) fn count(&self, what: PacketCounter, amount: usize) {
        if amount > 0 {
            let counters = self.parts(what).chain([self.total(what)]);
            counters.for_each(|counter| _ = counter.fetch_add(amount as u64, Relaxed));
        }
    }

    /// As `count`, for a counter that only the one receiving thread raises.
    #[inline]
    pub(super) fn count_received(&self, what: PacketCounter, amount: usize) {
        self.parts(what).chain([self.total(what)]).for_each(|counter| add_alone(counter, amount));
    }

    /// Counts a device's packets that leave. The link adds them to the process's total.
    #[inline]
    pub(super) fn count_departures(&self, packets: usize) {
        self.parts(PacketCounter::Sent)
            .for_each(|counter| _ = counter.fetch_add(packets as u64, Relaxed));
    }

    /// Counts a packet that has come for a device, and says whether the device takes it. Only the receiving
    /// thread may call this.
    #[inline]
    pub(crate) fn takes_packet(&self) -> bool {
        let is_cut_off = self.is_cut_off.load(Relaxed);
        if is_cut_off {
            self.count(PacketCounter::InjectedOutage, 1);
        } else if self.device.is_some() {
            self.parts(PacketCounter::Received).for_each(|counter| add_alone(counter, 1));
        }
        !is_cut_off
    }

    /// What has been counted in this very context.
    pub(crate) fn counts(&self) -> [u64; COUNTERS] {
        self.own.each_ref().map(|count| count.load(Relaxed))
    }

    /// Has the progress thread run the timers no later than `at`.
    pub(crate) fn schedule(&self, at: Option<Instant>) {
        let Some(at) = at else { return };
        let nanoseconds = at.saturating_duration_since(self.epoch).as_nanos() as u64;
        if nanoseconds < self.due.fetch_min(nanoseconds, SeqCst) {
            self.notifier.wake_progress_thread(Urgency::Now);
        }
    }

    pub(crate) fn next_timer(&self) -> Instant {
        self.epoch + Duration::from_nanos(self.due.load(SeqCst))
    }

    /// Comes before the timers run. Each timer that is still pending schedules itself again.
    pub(crate) fn clear_timer(&self) {
        self.due.store(u64::MAX, SeqCst);
    }
}

#[inline]
fn add_alone(counter: &AtomicU64, amount: usize) {
    counter.store(counter.load(Relaxed).wrapping_add(amount as u64), Relaxed);
}
