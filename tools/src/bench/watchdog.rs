//! Keeps a polling loop from spinning for ever, at almost no cost to the loop.

use anyhow::{Result, bail};
use ferroce_diagnostics::channel::Channel;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(30);
/// Empty polls between two looks at the clock and the other side.
const SPINS: u32 = 1 << 14;
/// With `-e`, the longest sleep between two looks.
pub(super) const NAP: Duration = Duration::from_millis(20);

pub(super) struct Watchdog<'a> {
    control: &'a mut Channel,
    sleeps: bool,
    spins: u32,
    idle_since: Option<Instant>,
    /// Whether the other side has ended its part of the round.
    peer_done: bool,
}

impl<'a> Watchdog<'a> {
    pub(super) fn new(control: &'a mut Channel, sleeps: bool) -> Self {
        Self { control, sleeps, spins: 0, idle_since: None, peer_done: false }
    }

    #[inline]
    pub(super) fn progress(&mut self) {
        if self.spins != 0 {
            (self.spins, self.idle_since) = (0, None);
        }
    }

    /// Notes a poll that found nothing. Says whether a look has found the other side done.
    #[inline]
    pub(super) fn idle(&mut self) -> Result<bool> {
        self.spins = self.spins.wrapping_add(1);
        if self.sleeps || self.spins.is_multiple_of(SPINS) { self.look() } else { Ok(false) }
    }

    #[cold]
    fn look(&mut self) -> Result<bool> {
        if self.idle_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            bail!("nothing has arrived for {PATIENCE:?}; an unreliable message may have been lost");
        }
        // What it sent before it was done has had the time of one look to arrive.
        let was_done = self.peer_done;
        if !was_done && self.control.has_news() {
            self.control.receive::<()>()?;
            self.peer_done = true;
        }
        // The other side may need this very core.
        std::thread::yield_now();
        Ok(was_done)
    }

    /// Tells the other side that this one has posted its last request of the round.
    pub(super) fn done(&mut self) -> Result<()> {
        self.control.send(&())
    }

    /// Waits for the other side to say the same.
    pub(super) fn end(self) -> Result<()> {
        if self.peer_done { Ok(()) } else { self.control.receive() }
    }
}
