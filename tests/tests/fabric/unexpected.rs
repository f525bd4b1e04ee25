//! The limit on unexpected messages, and the matching of the messages that senders defer.

use crate::harness::{
    await_signal, cases, exhaust_buffer_credit, pattern, refused, resident_bytes, signal,
    sleep_until,
};
use ferroce_fabric::{Endpoint, ErrorKind, Job, Lock, Op, Progress, Result};
use std::collections::VecDeque;
use std::thread;
use std::time::Duration;

cases! {
    a_flood_of_eager_messages_takes_bounded_memory: 4;
    a_flood_of_empty_messages_takes_bounded_memory: 4;
    a_flood_of_rendezvous_messages_takes_bounded_memory: 4;
    sends_past_the_limit_complete_when_the_receiver_catches_up: 2;
    messages_to_oneself_have_the_same_limit: 1;
    sends_within_the_limit_need_no_receive: 2;
    a_broadcast_root_cannot_run_ahead_without_limit: 2;
    random_receives_never_overtake: 4;
    random_receives_never_overtake_with_manual_progress: 3, |job| job.progress(Progress::Manual);
    more_tags_are_awaited_than_a_query_can_name: 2;
    a_deferred_message_is_received_while_both_ranks_sleep: 2, |job| job.progress(Progress::Blocking);
    a_deferred_message_that_is_too_long_waits_for_a_longer_receive: 2;
    other_operations_pass_deferred_messages: 2;
}

/// As `docs/reference/fabric.md` states them: the limit, the charge beyond a message's payload, and the step
/// in which credit returns.
const LIMIT: usize = 512 << 10;
const OVERHEAD: usize = 256;
const STEP: usize = 64 << 10;

const FLOOD: u64 = 100;
const LATER: u64 = 101;

/// Three ranks each start `count` sends that rank 0 never receives, and then one send that it does
/// receive.
fn flood(
    job: &Job,
    endpoint: &mut Endpoint,
    count: usize,
    send: impl Fn(&mut Endpoint) -> Result<()>,
) -> Result<()> {
    // Calls touch every receive buffer of the links, so that only messages add memory later.
    endpoint.handle(0, |_, _| Vec::new());
    endpoint.barrier()?;
    if job.rank() > 0 {
        (0..32).try_for_each(|_| endpoint.call(0, 0, &[1; 8192])?.wait().map(drop))?;
    }
    endpoint.barrier()?;
    if job.rank() > 0 {
        await_signal("measured");
        (0..count).try_for_each(|_| send(endpoint))?;
        return endpoint.send(0, LATER, &[job.rank() as u8])?.wait();
    }
    let (before, mut ranks) = (resident_bytes(), [0u8; 3]);
    signal("measured");
    for rank in ranks.chunks_mut(1) {
        endpoint.receive(None, LATER, rank)?;
    }
    let growth = resident_bytes().saturating_sub(before);
    assert!(growth < 3 * LIMIT + (2 << 20), "the receiver has grown by {growth} bytes");
    ranks.sort_unstable();
    assert_eq!(ranks, [1, 2, 3]);
    Ok(())
}

fn a_flood_of_eager_messages_takes_bounded_memory(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    flood(job, endpoint, 1000, |endpoint| endpoint.send(0, FLOOD, &[1u8; 8192]).map(drop))
}

fn a_flood_of_empty_messages_takes_bounded_memory(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    flood(job, endpoint, 40_000, |endpoint| endpoint.send(0, FLOOD, &[0u8; 0]).map(drop))
}

fn a_flood_of_rendezvous_messages_takes_bounded_memory(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let large = job.array::<u8>(10_000)?;
    flood(job, endpoint, 40_000, |endpoint| endpoint.send(0, FLOOD, &large).map(drop))
}

/// Rank 0 sends four times the limit to the last rank, which receives only after a barrier.
fn send_past_the_limit(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    const SIZE: usize = 8192;
    const COUNT: usize = 4 * LIMIT / SIZE;
    let (receiver, sent) = (job.size() - 1, endpoint.counter());
    if job.rank() == 0 {
        for number in 0..COUNT {
            endpoint.send(receiver, 0, &pattern(number, SIZE))?.to_counter(&sent);
        }
        let fitting = (LIMIT / (SIZE + OVERHEAD)) as u64;
        endpoint.wait_counter(&sent, fitting)?;
        // A message that is received has passed every earlier message that could be sent.
        endpoint.send(receiver, LATER, &[0u8])?;
    }
    if job.rank() == receiver {
        endpoint.receive(0, LATER, &mut [0u8])?;
    }
    endpoint.barrier()?;
    let completed = sent.succeeded() as usize;
    assert!(completed * (SIZE + OVERHEAD) <= LIMIT, "{completed} sends have completed");
    endpoint.barrier()?;
    if job.rank() == receiver {
        let mut bytes = vec![0; SIZE];
        for number in 0..COUNT {
            endpoint.receive(0, None, &mut bytes)?;
            assert!(bytes == pattern(number, SIZE), "message {number}");
        }
    }
    endpoint.wait_counter(&sent, if job.rank() == 0 { COUNT as u64 } else { 0 })
}

fn sends_past_the_limit_complete_when_the_receiver_catches_up(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    send_past_the_limit(job, endpoint)
}

fn messages_to_oneself_have_the_same_limit(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    send_past_the_limit(job, endpoint)
}

/// Credit that a receive failed to return would leave a later round waiting for ever.
fn sends_within_the_limit_need_no_receive(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    const SIZE: usize = 4000;
    const COUNT: usize = (LIMIT - STEP) / (SIZE + OVERHEAD);
    let (peer, mut bytes) = (1 - job.rank(), vec![0; SIZE]);
    for round in 0..3 {
        endpoint.scope(|endpoint| {
            (0..COUNT).try_for_each(|_| endpoint.send(peer, 0, &pattern(round, SIZE)).map(drop))
        })?;
        endpoint.barrier()?;
        for _ in 0..COUNT {
            endpoint.receive(peer, 0, &mut bytes)?;
            assert!(bytes == pattern(round, SIZE), "round {round}");
        }
    }
    Ok(())
}

/// Rank 1 is slow, and shows in its window which broadcast it has reached.
fn a_broadcast_root_cannot_run_ahead_without_limit(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    const LEN: usize = 1024;
    const AHEAD: u64 = (LIMIT / (8 * LEN + OVERHEAD)) as u64;
    let (window, mut reached) = (endpoint.window::<u64>(1)?, [0]);
    for number in 1..=3 * AHEAD {
        let mut data = [if job.rank() == 0 { number } else { 0 }; LEN];
        if job.rank() == 1 {
            thread::sleep(Duration::from_millis(2));
            window.local().write(0, &[number]);
        }
        endpoint.broadcast(0, &mut data)?;
        assert!(data == [number; LEN]);
        if job.rank() == 0 && number % 16 == 0 {
            endpoint.get(window.at(1, 0), window.local())?.wait()?;
            window.local().read(0, &mut reached);
            assert!(number <= reached[0] + AHEAD, "the root is at {number}, rank 1 at {reached:?}");
        }
    }
    Ok(())
}

/// The tag and the length of each message of `rank`.
fn script(seed: u64, rank: usize) -> Vec<(u64, usize)> {
    let mut random = fastrand::Rng::with_seed(seed + rank as u64);
    let message = |_| (random.u64(..5), [8, 8, 5000, 8192, 8192, 9000][random.usize(..6)]);
    (0..250).map(message).collect()
}

/// Every rank sends to rank 0, which posts batches of receives by rank, by tag, by both or by
/// neither. Each receive must get the oldest matching message that its sender has left.
fn random_receives_never_overtake(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    const ROOM: usize = 9000;
    const BATCH: usize = 8;
    let mut seed = [fastrand::u32(..).into()];
    endpoint.broadcast(0, &mut seed)?;
    let ([seed], sent) = (seed, endpoint.counter());
    let ours = script(seed, job.rank());
    for (number, &(tag, length)) in ours.iter().enumerate() {
        endpoint.send(0, tag, &pattern(number, length))?.to_counter(&sent);
    }
    if job.rank() > 0 {
        return endpoint.wait_counter(&sent, ours.len() as u64);
    }
    println!("the seed of the messages is {seed}");
    let (mut random, room) = (fastrand::Rng::with_seed(seed), job.array::<u8>(BATCH * ROOM)?);
    let mut left: Vec<VecDeque<_>> =
        (0..job.size()).map(|rank| script(seed, rank).into_iter().enumerate().collect()).collect();
    while left.iter().any(|messages| !messages.is_empty()) {
        let mut batch = Vec::new();
        for _ in 0..random.usize(1..=BATCH) {
            // Tag 0 is taken only by wildcards, so messages with that tag use up the credit.
            let from = random.bool().then(|| random.usize(..job.size()));
            let tag = (random.u8(..8) > 0).then(|| random.u64(1..5));
            let senders = (0..job.size()).filter(|rank| from.is_none_or(|from| from == *rank));
            let matching = senders
                .flat_map(|rank| &left[rank])
                .filter(|(_, (other, _))| tag.is_none_or(|tag| tag == *other));
            // The earlier receives of the batch cannot take all of these.
            if matching.count() > batch.len() {
                let into = room.part(batch.len() * ROOM..(batch.len() + 1) * ROOM);
                batch.push((from, tag, endpoint.receive(from, tag, into)?.request()));
            }
        }
        for (place, (from, tag, request)) in batch.into_iter().enumerate() {
            let envelope = endpoint.wait(request)?;
            assert!(from.is_none_or(|from| from == envelope.from.rank));
            let left = &mut left[envelope.from.rank];
            let oldest = left.iter().position(|(_, (other, _))| tag.is_none_or(|t| t == *other));
            let (number, (tag, length)) = left.remove(oldest.unwrap()).unwrap();
            assert_eq!((envelope.tag, envelope.bytes), (tag, length));
            let mut bytes = vec![0; length];
            room.read(place * ROOM, &mut bytes);
            assert!(bytes == pattern(number, length), "message {number} has been overtaken");
        }
    }
    endpoint.wait_counter(&sent, ours.len() as u64)
}

fn random_receives_never_overtake_with_manual_progress(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    random_receives_never_overtake(job, endpoint)
}

/// With so many tags, the sender lists all its messages, in several parts. A receive that is posted
/// between two parts must not take a message from the second part ahead of a message from the
/// first.
fn more_tags_are_awaited_than_a_query_can_name(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    const COUNT: usize = 1200;
    let tag = |index: usize| 1000 + index as u64;
    let (values, received) = (job.array::<u64>(COUNT)?, endpoint.counter());
    if job.rank() == 1 {
        exhaust_buffer_credit(endpoint, 0, FLOOD)?;
        (0..5000u64).try_for_each(|number| endpoint.send(0, LATER, &[number]).map(drop))?;
        endpoint.barrier()?;
        endpoint.barrier()?;
        let mut tags = (0..COUNT).rev().map(tag);
        return tags.try_for_each(|tag| endpoint.send(0, tag, &[tag]).map(drop));
    }
    endpoint.barrier()?;
    for index in 0..COUNT {
        endpoint.receive(1, tag(index), values.part(index..=index))?.to_counter(&received);
    }
    for number in 0..5u64 {
        let mut found = [0];
        endpoint.receive(1, LATER, &mut found)?;
        assert_eq!(found, [number]);
    }
    endpoint.barrier()?;
    endpoint.wait_counter(&received, COUNT as u64)?;
    assert!(values.to_vec().into_iter().eq((0..COUNT).map(tag)));
    Ok(())
}

fn a_deferred_message_is_received_while_both_ranks_sleep(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let (array, ended) = (job.array::<u8>(20_000)?, endpoint.counter());
    for (round, length) in [(1, 5), (2, 20_000)] {
        if job.rank() == 0 {
            exhaust_buffer_credit(endpoint, 1, FLOOD)?;
            endpoint.send(1, LATER, &pattern(length, length))?.to_counter(&ended);
            signal(&format!("sent-{round}"));
        } else {
            await_signal(&format!("sent-{round}"));
            endpoint.receive(0, LATER, &array)?.to_counter(&ended);
        }
        sleep_until(|| ended.succeeded() == round);
        assert!(job.rank() == 0 || array.to_vec()[..length] == pattern(length, length));
    }
    Ok(())
}

fn a_deferred_message_that_is_too_long_waits_for_a_longer_receive(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let peer = 1 - job.rank();
    exhaust_buffer_credit(endpoint, peer, FLOOD)?;
    for size in [10, 10_000] {
        endpoint.send(peer, LATER, &pattern(1, size))?;
        let words = format!("has {size} bytes, and the receive room for 9");
        refused(endpoint.receive(peer, LATER, &mut [0u8; 9]), ErrorKind::TooLong, &words);
        let mut whole = vec![0; size];
        endpoint.receive(peer, LATER, &mut whole)?;
        assert!(whole == pattern(1, size));
    }
    Ok(())
}

fn other_operations_pass_deferred_messages(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (peer, mut sums) = (1 - job.rank(), vec![1u64; 2000]);
    endpoint.handle(0, |_, payload| payload.to_vec());
    exhaust_buffer_credit(endpoint, peer, FLOOD)?;
    let last = endpoint.send(peer, FLOOD, &[0u8])?.request();

    let window = endpoint.window::<u64>(2)?;
    endpoint.lock(&window, peer, Lock::Exclusive)?;
    endpoint.put(&[7], window.at(peer, 0))?;
    endpoint.accumulate(&[5], window.at(peer, 1), Op::Sum)?;
    endpoint.unlock(&window, peer)?;
    assert_eq!(endpoint.fetch_and_op(1, window.at(peer, 1), Op::Sum)?.wait()?, 5);
    assert_eq!(endpoint.call(peer, 0, &[9])?.wait()?, [9]);
    endpoint.allreduce(&mut sums, Op::Sum)?;
    endpoint.fence(&window)?;
    assert!(window.local().to_vec() == [7, 6] && sums == [2; 2000]);
    assert!(!endpoint.test(&last, Duration::ZERO), "the last send was not deferred");
    Ok(())
}
