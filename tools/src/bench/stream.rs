//! Many messages in flight. Every request is signaled, and every completion is polled and checked.

use super::plan::{Connection, Verb};
use super::rig::{Lane, Rig};
use super::watchdog::{NAP, Watchdog};
use anyhow::{Context, Result, ensure};
use ferroce::{Destination, ExposedMemory, Operation, QueuePair, RemoteSlice, Request, Source};
use std::time::{Duration, Instant};

/// Posts `count` requests on each queue pair if this side posts, and takes the other side's sends.
/// Returns how long its own requests took.
pub(super) fn round(rig: &mut Rig, count: u64, dog: &mut Watchdog<'_>) -> Result<Duration> {
    let plan = rig.plan;
    let total = count * u64::from(plan.qps);
    let posts = plan.posts(rig.side);
    let receives = plan.test.verb == Verb::Send && plan.posts(rig.side.other());
    let mut unposted = vec![if posts { count } else { 0 }; rig.lanes.len()];
    let (mut unfinished, mut expected) = (total * u64::from(posts), total * u64::from(receives));
    let (start, mut took) = (Instant::now(), None);
    let mut receipt = rig.receipt.clone().filter(|_| posts);

    loop {
        if unfinished == 0
            && let Some(receipt) = receipt.take()
        {
            unfinished = confirm(&mut rig.lanes, &receipt, rig.remote)?;
        }
        if unfinished == 0 && took.is_none() {
            took = Some(start.elapsed());
            dog.done()?;
        }
        if let (Some(took), 0) = (took, expected) {
            return Ok(took);
        }
        let mut posted = false;
        for ((tag, lane), unposted) in (0..).zip(&mut rig.lanes).zip(&mut unposted) {
            let list = (*unposted).min(plan.post_list.into()) as u32;
            if list > 0 && lane.qp.send_room() >= list {
                post(lane, plan.test.verb, rig.inline.as_deref(), rig.remote, tag, list)?;
                (*unposted, posted) = (*unposted - u64::from(list), true);
            }
        }

        let before = unfinished + expected;
        // One batch for each lane that may have posted.
        for _ in 0..rig.lanes.len() {
            let sleep = plan.events && !posted && unfinished + expected == before;
            let left = unfinished + expected;
            let (mut tag, mut lane) = (0, &mut rig.lanes[0]);
            let mut again = lane.qp.receive_batch();
            for completion in if sleep { rig.cq.wait(NAP)? } else { rig.cq.poll()? } {
                completion.check()?;
                if completion.tag() != tag {
                    again.post()?;
                    tag = completion.tag();
                    lane = &mut rig.lanes[tag as usize];
                    again = lane.qp.receive_batch();
                }
                if completion.operation().is_receive() {
                    let (bytes, size) = (completion.bytes(), plan.bytes as usize);
                    ensure!(bytes == size, "a message has {bytes} bytes instead of {size}");
                    again.push(tag, completion.into_memory())?;
                    (expected, rig.received) = (expected.saturating_sub(1), rig.received + 1);
                } else {
                    unfinished -= 1;
                    let is_receipt = || {
                        completion.operation() == Operation::READ && plan.test.verb != Verb::Read
                    };
                    if rig.inline.is_none() && !is_receipt() {
                        lane.idle.push(completion.into_memory());
                    }
                }
            }
            again.post()?;
            if unfinished + expected == left {
                break;
            }
        }
        if posted || unfinished + expected != before {
            dog.progress();
        } else if dog.idle()? && plan.connection != Connection::Rc {
            // The rest were dropped.
            expected = 0;
        }
    }
}

/// Posts a read on each queue pair, which cannot pass what went before. Returns how many.
#[cold]
fn confirm(lanes: &mut [Lane], into: &ExposedMemory, from: RemoteSlice) -> Result<u64> {
    for (tag, lane) in (0..).zip(&mut *lanes) {
        lane.qp.post(Request::read(into.slice(..from.len().min(1)), from).tag(tag))?;
    }
    Ok(lanes.len() as u64)
}

#[inline(always)]
fn post(
    lane: &mut Lane,
    verb: Verb,
    inline: Option<&[u8]>,
    remote: RemoteSlice,
    tag: u64,
    count: u32,
) -> Result<()> {
    let Lane { qp, destination, idle } = lane;
    let (destination, mut memory) =
        (destination.as_ref(), || idle.pop().context("no buffer is idle"));
    match (verb, inline) {
        (Verb::Send, Some(bytes)) => sends(qp, destination, tag, count, || Ok(bytes)),
        (Verb::Send, None) => sends(qp, destination, tag, count, memory),
        (Verb::Write, Some(bytes)) => list(qp, tag, count, || Ok(Request::write(bytes, remote))),
        (Verb::Write, None) => list(qp, tag, count, || Ok(Request::write(memory()?, remote))),
        (Verb::Read, _) => list(qp, tag, count, || Ok(Request::read(memory()?, remote))),
        (Verb::Atomic, _) => {
            list(qp, tag, count, || Ok(Request::fetch_and_add(memory()?, remote, 1)))
        }
    }
}

#[inline(always)]
fn sends<M: Source>(
    qp: &mut QueuePair,
    destination: Option<&Destination>,
    tag: u64,
    count: u32,
    mut from: impl FnMut() -> Result<M>,
) -> Result<()> {
    match destination {
        None => list(qp, tag, count, || Ok(Request::send(from()?))),
        Some(destination) => list(qp, tag, count, || Ok(Request::send(from()?).to(destination))),
    }
}

#[inline(always)]
fn list<M: Source>(
    qp: &mut QueuePair,
    tag: u64,
    count: u32,
    mut request: impl FnMut() -> Result<Request<M>>,
) -> Result<()> {
    let mut batch = qp.batch();
    for _ in 0..count {
        batch.push(request()?.tag(tag))?;
    }
    Ok(batch.post()?)
}
