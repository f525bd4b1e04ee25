//! When the agent reads the sockets.
//!
//! A thread that polls reads them itself, and waking the agent for each packet would only take its
//! core away. So the agent sleeps on them only while nobody polls, while somebody sleeps, or while
//! it is the one that finds one-sided requests, which no poller may be waiting for.

use super::Source;
use crate::completion::Driver;
use crate::nic::Nic;
use crate::os::Descriptors;
use crate::os::xdp::Rings;
use crate::shared::layout::LOOPBACKS;
use crate::shared::sleep::Urgency;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

/// For so many ticks after it was needed, it goes on watching whoever polls.
const AFTERGLOW: u32 = 8;

const TURN: usize = 64;
const LINGER_STEP: Duration = Duration::from_micros(20);
const LONGEST_LINGER: Duration = Duration::from_micros(200);

/// What the program's threads and the agent tell each other.
#[derive(Default)]
pub(crate) struct Signs {
    polled: AtomicBool,
    turned_away: AtomicU32,
    /// A thread has gone to sleep, or the agent has found a one-sided request.
    pub(super) needed: AtomicBool,
    /// The last datagram was a large one.
    pub(super) in_bulk: AtomicBool,
    watching: AtomicBool,
    pub(super) sources_changed: AtomicBool,
}

/// A program's thread takes the packets that have come.
#[inline]
pub(crate) fn drive(nic: &Nic, by: Driver) {
    let (wire, signs) = (&nic.wire, &nic.wire.signs);
    let found = wire.pump(nic, by).unwrap_or_else(|| {
        // The thread that has the sockets may be waiting for this very core.
        if signs.turned_away.fetch_add(1, Relaxed).is_multiple_of(64) {
            std::thread::yield_now();
        }
        0
    });
    if by == Driver::Sleeper {
        signs.needed.store(true, SeqCst);
        if !signs.watching.load(SeqCst) {
            wire.call_agent(Urgency::Now);
        }
    } else if !signs.polled.load(Relaxed) && (found > 0 || !signs.watching.load(Relaxed)) {
        signs.polled.store(true, Relaxed);
        // An agent whose packets are all taken from under it would never notice.
        wire.call_agent(Urgency::Lazy);
    }
}

/// The agent's part.
pub(crate) struct Watch {
    sources: Vec<Source>,
    was_polled: bool,
    next_look: Instant,
    needed_until: Instant,
    watching: bool,
    linger: Duration,
    /// Whether the last sleep was ended by another process on a port.
    pub(crate) has_notes: bool,
}

impl Watch {
    pub(crate) fn new() -> Self {
        let (now, sources) = (Instant::now(), Vec::new());
        Self {
            sources,
            was_polled: false,
            next_look: now,
            needed_until: now,
            watching: false,
            linger: Duration::ZERO,
            has_notes: false,
        }
    }

    /// Whether it must wake at every tick.
    pub(crate) fn must_doze(&self) -> bool {
        self.was_polled
    }

    /// If so, pollers seldom read the sockets.
    fn has_rings(&self) -> bool {
        self.sources.iter().any(|source| source.rings().is_some())
    }

    /// Does what is due, and says how long it can sleep.
    pub(crate) fn turn(&mut self, nic: &Nic, tick: Duration) -> Duration {
        let (wire, signs) = (&nic.wire, &nic.wire.signs);
        if nic.control.ports_wanted.load(Relaxed) != 0 {
            open_for_peers(nic);
        }
        if !wire.is_open() {
            return Duration::MAX;
        }
        if signs.sources_changed.swap(false, Acquire) {
            self.sources.clone_from(&wire.sources.lock().unwrap());
        }
        let now = Instant::now();
        if now >= self.next_look {
            (self.was_polled, self.next_look) = (signs.polled.swap(false, Relaxed), now + tick / 2);
        }
        let has_more = (self.watching || !self.was_polled || self.has_rings()) && self.read_on(nic);
        signs.watching.store(false, SeqCst);
        if signs.needed.swap(false, SeqCst) {
            self.needed_until = now + AFTERGLOW * tick;
        }
        self.watching = !self.was_polled || now < self.needed_until;
        signs.watching.store(self.watching, SeqCst);

        let due = || wire.epoch + Duration::from_nanos(wire.due.load(SeqCst));
        if std::mem::take(&mut self.has_notes) || now >= due() {
            wire.due.store(u64::MAX, SeqCst);
            self.keep_time(nic, now);
        }
        if has_more { Duration::ZERO } else { due().saturating_duration_since(now) }
    }

    fn keep_time(&self, nic: &Nic, now: Instant) {
        let (wire, taps) = (&nic.wire, nic.wire.taps());
        wire.with_reception(|reception| {
            for source in self.sources.iter().filter(|source| source.multicast.is_none()) {
                reception.serve_group(nic, &source.port);
            }
            for tap in &taps {
                reception.release(nic, tap, now);
            }
            reception.finish(nic, Driver::Agent);
        });
        taps.iter().for_each(|tap| tap.send_due(wire));
        wire.manager.lock().unwrap().keep_time(wire, now);
    }

    /// What to sleep on: the other processes on its ports, and then the sockets if it watches them.
    pub(crate) fn descriptors(&self) -> [Descriptors<'_>; 2] {
        let ports = self.sources.iter().filter(|source| source.multicast.is_none());
        let has_rings = self.has_rings();
        let watched = self.sources.iter().filter(|_| self.watching || has_rings);
        let rings = self
            .sources
            .iter()
            .filter(|_| self.watching)
            .flat_map(Source::rings)
            .flat_map(Rings::descriptors);
        [
            ports.map(|s| s.port.set.as_fd()).collect(),
            watched.map(|s| s.socket().as_fd()).chain(rings).collect(),
        ]
    }

    /// Reads packets for as long as they keep coming, up to a turn's worth, and says whether more
    /// may have come. Waking a sleeper takes longer than several batches, so in the middle of a large
    /// transfer it waits a moment for the next: the longer, the more have come without a break.
    fn read_on(&mut self, nic: &Nic) -> bool {
        let (mut found, mut last) = (0, Instant::now());
        while found < TURN {
            match nic.wire.pump(nic, Driver::Agent).unwrap_or(0) {
                0 if last.elapsed() < self.linger => {}
                0 => {
                    self.linger = Duration::ZERO;
                    return false;
                }
                count if nic.wire.signs.in_bulk.swap(false, Relaxed) => {
                    (found, last) = (found + count, Instant::now());
                    self.linger = (self.linger + LINGER_STEP).min(LONGEST_LINGER);
                }
                count => found += count,
            }
        }
        true
    }
}

/// A peer on this host wants to send this process datagrams as packets.
fn open_for_peers(nic: &Nic) {
    let wanted = nic.control.ports_wanted.swap(0, Acquire);
    for (bit, address) in LOOPBACKS.into_iter().enumerate() {
        match (wanted >> bit & 1 == 1).then(|| nic.wire.port(nic, "take datagrams", address)) {
            Some(Ok(port)) => port.report_marks(),
            Some(Err(error)) => tracing::warn!(%error),
            None => {}
        }
    }
}
