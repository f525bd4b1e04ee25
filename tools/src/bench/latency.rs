//! One message at a time.
//!
//! In a ping-pong the clock is read, and completions are tidied, just after a post: the reply
//! cannot be back yet, so that work adds nothing to the round trip.

use super::plan::{Side, Verb};
use super::rig::{Lane, Rig};
use super::watchdog::{NAP, Watchdog};
use anyhow::{Context, Result, ensure};
use ferroce::{Completion, Memory, Request, Source};
use hdrhistogram::Histogram;
use std::time::{Duration, Instant};

/// The times of round trips.
pub(super) struct Samples {
    pub(super) histogram: Histogram<u64>,
    pub(super) total: Duration,
}

impl Samples {
    pub(super) fn new() -> Self {
        let histogram = Histogram::new_with_max(1 << 36, 3).expect("the bounds are valid");
        Self { histogram, total: Duration::ZERO }
    }

    #[inline]
    fn record(&mut self, time: Duration) {
        self.histogram.saturating_record(time.as_nanos() as u64);
        self.total += time;
    }
}

pub(super) fn round(
    rig: &mut Rig,
    count: u64,
    dog: &mut Watchdog<'_>,
    samples: &mut Samples,
) -> Result<()> {
    match (rig.plan.test.verb, rig.side) {
        (Verb::Send, _) => ping_pong::<Sends>(rig, count, dog, samples)?,
        (Verb::Write, _) => ping_pong::<Writes>(rig, count, dog, samples)?,
        (_, Side::Client) => fetch(rig, count, dog, samples)?,
        (_, Side::Server) => {}
    }
    dog.done()
}

fn fetch(rig: &mut Rig, count: u64, dog: &mut Watchdog<'_>, samples: &mut Samples) -> Result<()> {
    let mut memory = rig.lanes[0].idle.pop().context("no buffer is idle")?;
    for _ in 0..count {
        let start = Instant::now();
        rig.lanes[0].qp.post(match rig.plan.test.verb {
            Verb::Read => Request::read(memory, rig.remote),
            _ => Request::fetch_and_add(memory, rig.remote, 1),
        })?;
        let completion = next(rig, dog)?;
        samples.record(start.elapsed());
        memory = completion.into_memory();
    }
    rig.lanes[0].idle.push(memory);
    Ok(())
}

#[inline(always)]
fn next(rig: &mut Rig, dog: &mut Watchdog<'_>) -> Result<Completion> {
    loop {
        let mut batch = if rig.plan.events { rig.cq.wait(NAP)? } else { rig.cq.poll()? };
        if let Some(completion) = batch.next() {
            dog.progress();
            completion.check()?;
            return Ok(completion);
        }
        dog.idle()?;
    }
}

/// One side's moves in a ping-pong. `number` counts the messages of each side, from 1.
trait Player: Default {
    fn post(&mut self, rig: &mut Rig, number: u64) -> Result<()>;
    /// Waits for the post to complete, and makes ready for the next.
    fn tidy(&mut self, rig: &mut Rig, dog: &mut Watchdog<'_>) -> Result<()>;
    fn wait(&mut self, rig: &mut Rig, number: u64, dog: &mut Watchdog<'_>) -> Result<()>;
}

fn ping_pong<P: Player>(
    rig: &mut Rig,
    count: u64,
    dog: &mut Watchdog<'_>,
    samples: &mut Samples,
) -> Result<()> {
    let (mut player, numbers) = (P::default(), rig.rounds_total + 1..rig.rounds_total + 1 + count);
    if rig.side == Side::Server {
        for number in numbers {
            player.wait(rig, number, dog)?;
            player.post(rig, number)?;
            player.tidy(rig, dog)?;
        }
        return Ok(());
    }
    // The first round trip is timed from before its post, and the last up to its reply.
    let mut last = Instant::now();
    for number in numbers.clone() {
        player.post(rig, number)?;
        if number != numbers.start {
            let now = Instant::now();
            samples.record(now - std::mem::replace(&mut last, now));
        }
        player.tidy(rig, dog)?;
        player.wait(rig, number, dog)?;
    }
    samples.record(last.elapsed());
    player.tidy(rig, dog)
}

#[derive(Default)]
struct Sends {
    sending: bool,
    /// A message that has arrived, and the memory of those whose receives are to be posted again.
    arrived: bool,
    used: [Option<Memory>; 2],
}

impl Sends {
    #[inline(always)]
    fn take(&mut self, rig: &mut Rig, dog: &mut Watchdog<'_>) -> Result<()> {
        let completion = next(rig, dog)?;
        if completion.operation().is_receive() {
            let (bytes, expected) = (completion.bytes(), rig.plan.bytes as usize);
            ensure!(bytes == expected, "a message has {bytes} bytes instead of {expected}");
            self.used[usize::from(self.used[0].is_some())] = Some(completion.into_memory());
            (self.arrived, rig.received) = (true, rig.received + 1);
        } else {
            self.sending = false;
            if rig.inline.is_none() {
                rig.lanes[0].idle.push(completion.into_memory());
            }
        }
        Ok(())
    }
}

impl Player for Sends {
    #[inline(always)]
    fn post(&mut self, rig: &mut Rig, _: u64) -> Result<()> {
        #[inline(always)]
        fn send(lane: &mut Lane, from: impl Source) -> Result<()> {
            Ok(match &lane.destination {
                None => lane.qp.post(Request::send(from)),
                Some(destination) => lane.qp.post(Request::send(from).to(destination)),
            }?)
        }
        let lane = &mut rig.lanes[0];
        self.sending = true;
        match &rig.inline {
            Some(bytes) => send(lane, &bytes[..]),
            None => {
                let from = lane.idle.pop().context("no buffer is idle")?;
                send(lane, from)
            }
        }
    }

    #[inline(always)]
    fn tidy(&mut self, rig: &mut Rig, dog: &mut Watchdog<'_>) -> Result<()> {
        while self.sending {
            self.take(rig, dog)?;
        }
        for memory in self.used.iter_mut().filter_map(Option::take) {
            rig.lanes[0].qp.receive(0, memory)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn wait(&mut self, rig: &mut Rig, _: u64, dog: &mut Watchdog<'_>) -> Result<()> {
        while !std::mem::take(&mut self.arrived) {
            self.take(rig, dog)?;
        }
        Ok(())
    }
}

/// Each side watches the last byte of its memory, as perftest does.
#[derive(Default)]
struct Writes {
    writing: bool,
}

impl Player for Writes {
    #[inline(always)]
    fn post(&mut self, rig: &mut Rig, number: u64) -> Result<()> {
        let (lane, last) = (&mut rig.lanes[0], rig.plan.bytes as usize - 1);
        self.writing = true;
        if let Some(bytes) = &mut rig.inline {
            bytes[last] = number as u8;
            return Ok(lane.qp.post(Request::write(&bytes[..], rig.remote))?);
        }
        let mut from =
            lane.idle.pop().and_then(Memory::into_buffer).context("no buffer is idle")?;
        from[last] = number as u8;
        Ok(lane.qp.post(Request::write(from, rig.remote))?)
    }

    #[inline(always)]
    fn tidy(&mut self, rig: &mut Rig, dog: &mut Watchdog<'_>) -> Result<()> {
        if std::mem::take(&mut self.writing)
            && let Some(buffer) = next(rig, dog)?.into_buffer()
        {
            rig.lanes[0].idle.push(buffer.into());
        }
        Ok(())
    }

    #[inline(always)]
    fn wait(&mut self, rig: &mut Rig, number: u64, dog: &mut Watchdog<'_>) -> Result<()> {
        let (mut seen, last) = ([0], rig.landing.len() - 1);
        loop {
            rig.landing.read(last, &mut seen);
            if seen == [number as u8] {
                dog.progress();
                return Ok(());
            }
            dog.idle()?;
        }
    }
}
