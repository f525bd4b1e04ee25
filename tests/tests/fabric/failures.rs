//! Ranks that die. The harness checks that `finish` then fails too.

use crate::harness::{
    LONG, await_signal, cases, die, exhaust_buffer_credit, refused, signal, sleep_until,
};
use ferroce_fabric::{Endpoint, ErrorKind, Job, JobBuilder, Lock, Op, Progress, Result};
use std::time::Duration;

cases! {
    all_that_involves_a_dead_rank_names_it_and_the_rest_goes_on: 4, impatient;
    what_is_waiting_for_a_rank_fails_when_it_dies: 3, |job| impatient(job).progress(Progress::Manual);
    the_lock_of_a_dead_holder_is_refused: 4, impatient;
    a_rank_that_dies_among_its_atomics_holds_up_no_other: 3, impatient;
    a_window_that_was_in_use_fails_once_its_rank_is_dead: 2, impatient;
    a_rank_that_was_never_connected_is_found_dead: 3, impatient;
    a_transfer_fails_when_its_peer_dies_midway: 2, impatient;
    deferred_sends_fail_when_their_receiver_dies: 2, impatient;
    deferred_messages_are_lost_with_their_sender: 3, impatient;
}

fn impatient(job: JobBuilder) -> JobBuilder {
    job.patience(Duration::from_secs(4))
}

#[track_caller]
fn blames<T>(rank: usize, result: Result<T>) {
    assert_eq!(
        refused(result, ErrorKind::RankFailed, &format!("rank {rank} has")).rank(),
        Some(rank)
    );
}

/// Makes `rank` die, once the other ranks have returned from their last collective call.
fn die_if(job: &Job, rank: usize) {
    signal(&format!("ready-{}", job.rank()));
    if job.rank() == rank {
        (0..job.size()).for_each(|other| await_signal(&format!("ready-{other}")));
        die(job);
    }
}

fn all_that_involves_a_dead_rank_names_it_and_the_rest_goes_on(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let window = endpoint.window::<u64>(2000)?;
    endpoint.lock(&window, 2, Lock::Shared)?;
    if job.rank() == 2 {
        [0, 1, 3].into_iter().try_for_each(|rank| endpoint.send(rank, 9, &[9u8])?.wait())?;
    }
    die_if(job, 2);
    blames(2, endpoint.barrier());
    let at = window.at(2, 0);
    blames(2, endpoint.put(&[1], at));
    blames(2, endpoint.put(&[1; 2000], at));
    blames(2, endpoint.get(at, &mut [0]));
    blames(2, endpoint.accumulate(&[1], at, Op::Sum));
    blames(2, endpoint.compare_and_swap(at, 0, 1));
    blames(2, endpoint.flush(&window, 2));
    blames(2, endpoint.unlock(&window, 2));
    blames(2, endpoint.lock(&window, 2, Lock::Shared));
    blames(2, endpoint.send(2, 0, &[0u8]));
    blames(2, endpoint.call(2, 0, &[]));
    blames(2, endpoint.fence(&window));
    blames(2, endpoint.broadcast(0, &mut [0u8]));
    blames(2, endpoint.window::<u8>(1));
    // The dead rank's last message can still be received.
    assert_eq!(endpoint.receive(2, None, &mut [0u8])?.wait()?.tag, 9);
    blames(2, endpoint.receive(2, None, &mut [0u8]));
    blames(2, endpoint.receive(None, 1, &mut [0u8]));
    assert_eq!(job.failed_ranks(), [2]);

    let (survivors, with_the_dead) = (job.group([3, 0, 1])?, job.group([job.rank(), 2])?);
    blames(2, endpoint.among(&with_the_dead).barrier());
    blames(2, endpoint.probe(2, None, LONG));
    crate::serial::check_all(&mut endpoint.among(&survivors), &survivors, 1, 3000)?;

    let next = [1, 3, 0, 0][job.rank()];
    endpoint.accumulate(&[4], window.at(next, 0), Op::Sum)?.wait()?;
    endpoint.send(next, 2, &[0u8])?.wait()?;
    endpoint.receive(None, 2, &mut [0u8])?;
    assert_eq!(window.local().get(0), 4);
    Ok(())
}

fn what_is_waiting_for_a_rank_fails_when_it_dies(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (window, array, counter) =
        (endpoint.window::<u8>(1)?, job.array::<u8>(10_000)?, endpoint.counter());
    if job.rank() == 1 {
        signal("idle");
        die_if(job, 1);
    }
    await_signal("idle");
    let requests =
        [endpoint.receive(1, 0, &array)?.request(), endpoint.receive(None, 0, &array)?.request()];
    endpoint.send(1, 0, &array)?.to_counter(&counter);
    endpoint.fetch_and_op(1, window.at(1, 0), Op::Sum)?.to_queue(0);
    endpoint.accumulate(&[1], window.at(1, 0), Op::Sum)?;
    let scope = endpoint.scope(|endpoint| {
        endpoint.call(1, 0, &[])?.to_queue(1);
        die_if(job, 1);
        Ok(())
    });
    blames(1, scope);
    requests.into_iter().for_each(|request| blames(1, endpoint.wait(request)));
    blames(1, endpoint.wait_counter(&counter, 1));
    (0..2).for_each(|_| blames(1, endpoint.next_completion(LONG).unwrap().check()));
    refused(endpoint.flush_all(&window), ErrorKind::RankFailed, "cannot accumulate: rank 1");
    endpoint.flush_all(&window)
}

fn the_lock_of_a_dead_holder_is_refused(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let window = endpoint.window::<u8>(1)?;
    if job.rank() == 3 {
        endpoint.lock(&window, 0, Lock::Exclusive)?;
        endpoint.lock(&window, 1, Lock::Shared)?;
    }
    endpoint.barrier()?;
    die_if(job, 3);
    for lock in [Lock::Exclusive, Lock::Shared] {
        refused(
            endpoint.lock(&window, 0, lock),
            ErrorKind::RankFailed,
            "rank 3 has failed while it held the lock",
        );
    }
    blames(3, endpoint.lock(&window, 1, Lock::Exclusive));
    endpoint.lock(&window, 1, Lock::Shared)?;
    endpoint.unlock(&window, 1)?;
    endpoint.lock(&window, 2, Lock::Exclusive)?;
    endpoint.unlock(&window, 2)
}

fn a_rank_that_was_never_connected_is_found_dead(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    die_if(job, 0);
    await_signal("died-0");
    if job.rank() == 1 {
        // The signal comes just before the death, so a first message may still arrive.
        blames(0, (0..1_000_000).try_for_each(|_| endpoint.send(0, 0, &[0u8])?.wait()));
    }
    sleep_until(|| job.failed_ranks() == [0]);
    Ok(())
}

fn a_transfer_fails_when_its_peer_dies_midway(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (window, mut bytes) = (endpoint.window::<u8>(1 << 20)?, vec![1; 1 << 20]);
    if job.rank() == 1 {
        sleep_until(|| window.local().get(0) == 1);
        die(job);
    }
    let mut round = || {
        endpoint.put(&bytes, window.at(1, 0))?;
        endpoint.get(window.at(1, 0), window.local())?;
        endpoint.get(window.at(1, 0), &mut bytes[1..]).map(drop)
    };
    blames(1, (0..1_000_000).try_for_each(|_| round()));
    Ok(())
}

fn deferred_sends_fail_when_their_receiver_dies(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    if job.rank() == 1 {
        die_if(job, 1);
    }
    exhaust_buffer_credit(endpoint, 1, 0)?;
    let requests =
        [endpoint.send(1, 0, &[0u8])?.request(), endpoint.send(1, 0, &[0u8; 10_000])?.request()];
    die_if(job, 1);
    requests.into_iter().for_each(|request| blames(1, endpoint.wait(request)));
    Ok(())
}

/// Ranks 1 and 2 have both run out of credit at rank 0 when rank 1 dies.
fn deferred_messages_are_lost_with_their_sender(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    if job.rank() > 0 {
        endpoint.send(0, 1, &[1u8])?.wait()?;
        exhaust_buffer_credit(endpoint, 0, 0)?;
        endpoint.send(0, 2, &[job.rank() as u8])?;
    }
    let (array, mut byte) = (job.array::<u8>(1)?, [0u8]);
    let unsent = endpoint.receive(1, 3, &array)?.request();
    die_if(job, 1);
    blames(1, endpoint.wait(unsent));
    if job.rank() == 0 {
        blames(1, endpoint.receive(1, 2, &mut byte));
        endpoint.receive(1, 1, &mut byte)?;
        assert_eq!(byte, [1]);
        blames(1, endpoint.receive(None, 2, &mut byte));
        endpoint.receive(None, 2, &mut byte)?;
        assert_eq!(byte, [2]);
    }
    Ok(())
}

fn a_rank_that_dies_among_its_atomics_holds_up_no_other(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    const LEN: usize = 1 << 14;
    let window = endpoint.window::<u64>(LEN)?;
    if job.rank() == 2 {
        endpoint.accumulate(&[1 << 32; 32], window.at(0, 0), Op::Or)?.wait()?;
        std::thread::scope(|scope| {
            scope.spawn(|| die_if(job, 2));
            while endpoint.accumulate(&[1 << 32; 32], window.at(0, 0), Op::Or).is_ok() {}
        });
    }
    die_if(job, 2);
    await_signal("died-2");
    // The first round comes before the death is known, and the second after.
    for round in 1..=2 {
        if job.rank() == 1 {
            endpoint.accumulate(&vec![1; LEN], window.at(0, 0), Op::Sum)?.wait()?;
            assert_eq!(
                endpoint.fetch_and_op(1, window.at(0, 0), Op::Sum)?.wait()?,
                1 << 32 | (2 * round - 1)
            );
            assert_eq!(endpoint.fetch_and_op(0, window.at(0, LEN - 1), Op::Keep)?.wait()?, round);
        }
        sleep_until(|| job.failed_ranks() == [2]);
    }
    Ok(())
}

/// The dead rank's pages stay mapped, so loads and stores alone would go on succeeding.
fn a_window_that_was_in_use_fails_once_its_rank_is_dead(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let window = endpoint.window::<u64>(1)?;
    let (at, start) = (window.at(1, 0), std::time::Instant::now());
    (0..3).try_for_each(|value| endpoint.put(&[value], at)?.wait())?;
    endpoint.fence(&window)?;
    die_if(job, 1);
    blames(
        1,
        loop {
            assert!(start.elapsed() < LONG);
            if let Err(error) = endpoint.put(&[4], at).and_then(|put| put.wait()) {
                break Err::<(), _>(error);
            }
        },
    );
    blames(1, endpoint.get(at, &mut [0]));
    blames(1, endpoint.fetch_and_op(1, at, Op::Sum));
    blames(1, endpoint.flush(&window, 1));
    Ok(())
}
