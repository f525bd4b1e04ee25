//! One message at a time.
//!
//! In a ping-pong the clock is read, and completions are tidied, just after a post: the reply
//! cannot be back yet, so that work adds nothing to the round trip.

use super::plan::{Side, Verb};
use super::rig::{Lane, Rig};
use super::samples::Samples;
use super::watchdog::{NAP, Watchdog};
use anyhow::{Context, Result, ensure};
use ferroce::{Completion, Memory, Request, Source};

pub(super) fn round(
    rig: &mut Rig,
    count: u64,
    dog: &mut Watchdog<'_>,
    samples: &mut Samples,
) -> Result<()> {
    samples.start();
    match (rig.plan.test.verb, rig.side) {
        (Verb::Send, _) => ping_pong::<Sends>(rig, count, dog, samples)?,
        (Verb::Write, _) => ping_pong::<Writes>(rig, count, dog, samples)?,
        (_, Side::Client) => fetch(rig, count, dog, samples)?,
        (_, Side::Server) => {}
    }
    samples.stop();
    dog.done()
}

fn fetch(rig: &mut Rig, count: u64, dog: &mut Watchdog<'_>, samples: &mut Samples) -> Result<()> {
    let mut memory = rig.lanes[0].idle.pop().context("no buffer is idle")?;
    for _ in 0..count {
        rig.lanes[0].qp.post(match rig.plan.test.verb {
            Verb::Read => Request::read(memory, rig.remote),
            _ => Request::fetch_and_add(memory, rig.remote, 1),
        })?;
        let completion = next(rig, dog)?;
        samples.lap();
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
    /// What is left to do about a message that has arrived.
    type Arrival;

    fn post(&mut self, rig: &mut Rig, number: u64) -> Result<()>;
    fn wait(&mut self, rig: &mut Rig, number: u64, dog: &mut Watchdog<'_>)
    -> Result<Self::Arrival>;
    /// Makes ready for the next post, and for the next message.
    fn tidy(&mut self, rig: &mut Rig, last: Self::Arrival, dog: &mut Watchdog<'_>) -> Result<()>;
}

fn ping_pong<P: Player>(
    rig: &mut Rig,
    count: u64,
    dog: &mut Watchdog<'_>,
    samples: &mut Samples,
) -> Result<()> {
    let (mut player, first) = (P::default(), rig.rounds_total + 1);
    let is_client = rig.side == Side::Client;
    if is_client {
        player.post(rig, first)?;
    }
    for number in first..first + count {
        let arrival = player.wait(rig, number, dog)?;
        let answer = number + u64::from(is_client);
        if answer < first + count {
            player.post(rig, answer)?;
        }
        if is_client {
            samples.lap();
        }
        player.tidy(rig, arrival, dog)?;
    }
    Ok(())
}

/// Inline sends are unsignaled: the reply says that they have arrived.
#[derive(Default)]
struct Sends;

impl Sends {
    #[inline(always)]
    fn sent(rig: &mut Rig, completion: Completion) {
        if rig.inline.is_none() {
            rig.lanes[0].idle.push(completion.into_memory());
        }
    }
}

impl Player for Sends {
    type Arrival = Completion;

    #[inline(always)]
    fn post(&mut self, rig: &mut Rig, _: u64) -> Result<()> {
        #[inline(always)]
        fn send(lane: &mut Lane, request: Request<impl Source>) -> Result<()> {
            Ok(match &lane.destination {
                None => lane.qp.post(request),
                Some(destination) => lane.qp.post(request.to(destination)),
            }?)
        }
        let lane = &mut rig.lanes[0];
        match &rig.inline {
            Some(bytes) => send(lane, Request::send(&bytes[..]).unsignaled()),
            None => {
                let from = lane.idle.pop().context("no buffer is idle")?;
                send(lane, Request::send(from))
            }
        }
    }

    #[inline(always)]
    fn wait(&mut self, rig: &mut Rig, _: u64, dog: &mut Watchdog<'_>) -> Result<Completion> {
        loop {
            let completion = next(rig, dog)?;
            if !completion.operation().is_receive() {
                Self::sent(rig, completion);
                continue;
            }
            if rig.lanes[0].qp.send_room() == 0 {
                make_room(rig, dog)?;
            }
            return Ok(completion);
        }
    }

    #[inline(always)]
    fn tidy(&mut self, rig: &mut Rig, message: Completion, _: &mut Watchdog<'_>) -> Result<()> {
        let (bytes, expected) = (message.bytes(), rig.plan.bytes as usize);
        ensure!(bytes == expected, "a message has {bytes} bytes instead of {expected}");
        rig.received += 1;
        Ok(rig.lanes[0].qp.receive(0, message.into_memory())?)
    }
}

/// An adapter may report the replies to a whole queue of sends before the sends themselves.
#[cold]
fn make_room(rig: &mut Rig, dog: &mut Watchdog<'_>) -> Result<()> {
    while rig.lanes[0].qp.send_room() == 0 {
        let Some(completion) = rig.cq.poll()?.next() else {
            dog.idle()?;
            continue;
        };
        completion.check()?;
        Sends::sent(rig, completion);
    }
    Ok(())
}

/// Each side watches the last byte of its memory, as perftest does.
#[derive(Default)]
struct Writes {
    writing: bool,
}

impl Player for Writes {
    type Arrival = ();

    #[inline(always)]
    fn post(&mut self, rig: &mut Rig, number: u64) -> Result<()> {
        let (lane, last) = (&mut rig.lanes[0], rig.plan.bytes as usize - 1);
        self.writing = true;
        if let Some(bytes) = &mut rig.inline {
            // A load of all the bytes would have to wait for a store of one just before it.
            if bytes[last] != number as u8 {
                bytes[last] = number as u8;
            }
            lane.qp.post(Request::write(&bytes[..], rig.remote))?;
            bytes[last] = (number + 1) as u8;
            return Ok(());
        }
        let mut from =
            lane.idle.pop().and_then(Memory::into_buffer).context("no buffer is idle")?;
        from[last] = number as u8;
        Ok(lane.qp.post(Request::write(from, rig.remote))?)
    }

    #[inline(always)]
    fn tidy(&mut self, rig: &mut Rig, (): (), dog: &mut Watchdog<'_>) -> Result<()> {
        if std::mem::take(&mut self.writing)
            && let Some(buffer) = next(rig, dog)?.into_buffer()
        {
            rig.lanes[0].idle.push(buffer.into());
        }
        Ok(())
    }

    #[inline(always)]
    fn wait(&mut self, rig: &mut Rig, number: u64, dog: &mut Watchdog<'_>) -> Result<()> {
        // Only the first write of a round is still to be tidied here.
        self.tidy(rig, (), dog)?;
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
