//! Calls whose deadlines pass. With manual progress, a rank that makes no call serves nobody, so
//! each of these calls would wait for ever.

use crate::harness::{
    LONG, await_signal, cases, exhaust_buffer_credit, is_signalled, pattern, refused, serve_until,
    signal,
};
use crate::serial::check_all;
use ferroce_fabric::{Endpoint, Error, ErrorKind, Job, JobBuilder, Lock, Op, Progress, Result};
use std::time::{Duration, Instant};

cases! {
    a_receive_that_times_out_takes_no_later_message: 2;
    a_large_receive_that_is_cut_short_leaves_its_message: 2, manual;
    a_receive_of_a_deferred_message_that_times_out_leaves_the_message: 2, manual;
    transfers_that_are_cut_short_let_go_of_their_slices: 2, manual;
    each_wait_for_operations_names_an_operation: 2, manual;
    a_request_for_a_lock_is_withdrawn: 3;
    an_unlock_that_times_out_releases_the_lock_after_its_operations: 2, manual;
    a_collective_that_times_out_fails_on_every_rank: 5;
    a_window_that_could_not_be_made_or_freed_harms_no_later_one: 3;
    random_deadlines_never_give_a_wrong_result: 4;
    an_inner_deadline_cannot_extend_an_outer: 1;
}

const SHORT: Duration = Duration::from_millis(20);

fn manual(job: JobBuilder) -> JobBuilder {
    job.progress(Progress::Manual)
}

/// Asserts that `call` times out, no sooner than its deadline, with `words` in its error.
#[track_caller]
fn times_out<T>(
    endpoint: &mut Endpoint,
    words: &str,
    call: impl FnOnce(&mut Endpoint) -> Result<T>,
) -> Error {
    let start = Instant::now();
    let error = refused(endpoint.within(SHORT, call), ErrorKind::TimedOut, words);
    assert!(start.elapsed() >= SHORT);
    error
}

fn a_receive_that_times_out_takes_no_later_message(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    if job.rank() == 1 {
        await_signal("given up");
        return endpoint.send(0, 7, &[5u8])?.wait();
    }
    let (array, mut slice) = (job.array::<u8>(1)?, [0u8]);
    let words = "cannot receive: the deadline has passed while this rank waited for a message from rank 1 with tag 7";
    let error = times_out(endpoint, words, |endpoint| endpoint.receive(1, 7, &mut slice)?.wait());
    assert_eq!(error.rank(), Some(1));
    times_out(endpoint, words, |endpoint| endpoint.receive(1, 7, &array)?.wait());
    // With another receive posted, a receive into a slice needs a record.
    let other = endpoint.receive(0, 8, &array)?.request();
    let any = "from any rank with any tag";
    times_out(endpoint, any, |endpoint| endpoint.receive(None, None, &mut slice)?.wait());
    assert_eq!(endpoint.cancel(other)?, None);
    signal("given up");
    let mut later = [0u8];
    endpoint.receive(1, 7, &mut later)?;
    assert_eq!((slice, array.get(0), later), ([0], 0, [5]));
    Ok(())
}

/// Far more than moves before a deadline that has already passed is noticed.
const LARGE: usize = 4 << 20;

fn a_large_receive_that_is_cut_short_leaves_its_message(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let message = pattern(1, LARGE);
    if job.rank() == 1 {
        let sent = endpoint.send(0, 1, &message)?.request();
        endpoint.send(0, 1, &[9u8])?;
        return endpoint.wait(sent);
    }
    endpoint.probe(1, 1, Duration::MAX)?;
    let mut first = vec![0u8; LARGE];
    for _ in 0..2 {
        let cut = endpoint.within(Duration::ZERO, |e| e.receive(1, 1, &mut first).map(drop));
        refused(cut, ErrorKind::TimedOut, "the data of rank 1's message with tag 1");
    }
    first.fill(7);
    let (second, mut last) = (job.array::<u8>(LARGE)?, [0u8]);
    endpoint.receive(1, 1, &second)?.wait()?;
    endpoint.receive(1, 1, &mut last)?;
    assert!(first.iter().all(|byte| *byte == 7) && second.to_vec() == message && last == [9]);
    Ok(())
}

/// Rank 1 answers more slowly than rank 0 gives up, so some attempt ends in each phase of the match.
fn a_receive_of_a_deferred_message_that_times_out_leaves_the_message(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    if job.rank() == 1 {
        exhaust_buffer_credit(endpoint, 0, 0)?;
        (1..=2).try_for_each(|value| endpoint.send(0, 1, &[value as u8]).map(drop))?;
        signal("deferred");
        while !is_signalled("received") {
            std::thread::sleep(SHORT);
            endpoint.poll();
        }
        return Ok(());
    }
    serve_until(endpoint, "deferred");
    let (mut values, start) = (Vec::new(), Instant::now());
    while values.len() < 2 {
        assert!(start.elapsed() < LONG);
        let mut byte = [0u8];
        match endpoint.within(SHORT / 8, |endpoint| endpoint.receive(1, 1, &mut byte).map(drop)) {
            Ok(()) => values.push(byte[0]),
            Err(error) => assert_eq!((error.kind(), byte), (ErrorKind::TimedOut, [0])),
        }
    }
    signal("received");
    assert_eq!(values, [1, 2]);
    Ok(())
}

/// Ranks cannot map these windows, so every transfer is made of requests.
fn transfers_that_are_cut_short_let_go_of_their_slices(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let window = endpoint.window_over(vec![1u8; LARGE])?;
    if job.rank() == 0 {
        let (at, mut bytes) = (window.at(1, 0), vec![0u8; LARGE]);
        endpoint.get(at, &mut bytes[..1 << 20])?;
        let cut = endpoint.within(Duration::ZERO, |e| e.get(at, &mut bytes).map(drop));
        refused(cut, ErrorKind::TimedOut, "rank 1 to complete a request to get");
        bytes.fill(2);
        endpoint.flush(&window, 1)?;
        assert!(bytes.iter().all(|byte| *byte == 2));
        let cut = endpoint.within(Duration::ZERO, |e| e.put(&bytes, at).map(drop));
        refused(cut, ErrorKind::TimedOut, "cannot put: the deadline has passed");
        bytes.fill(3);
        endpoint.flush(&window, 1)?;
    }
    endpoint.fence(&window)?;
    let bytes = window.local().to_vec();
    assert!(bytes.iter().all(|byte| *byte <= 2) && bytes[LARGE - 1] == 1);
    assert_eq!(bytes[0], 1 + job.rank() as u8);
    Ok(())
}

fn each_wait_for_operations_names_an_operation(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let window = endpoint.window_over(vec![0u64; 1])?;
    if job.rank() == 1 {
        signal("idle");
        await_signal("given up");
        endpoint.receive(0, 3, &mut vec![0u8; 10_000])?;
        return endpoint.fence(&window);
    }
    serve_until(endpoint, "idle");
    let (at, counter, mut old) = (window.at(1, 0), endpoint.counter(), [77]);
    let words = "rank 1 to complete a request to accumulate";
    endpoint.accumulate(&[1], at, Op::Sum)?.to_counter(&counter);
    times_out(endpoint, words, |endpoint| endpoint.wait_counter(&counter, 1));
    times_out(endpoint, words, |endpoint| endpoint.flush(&window, 1));
    times_out(endpoint, words, |e| e.scope(|e| e.accumulate(&[1], at, Op::Sum).map(drop)));
    times_out(endpoint, "accumulate, and 1 more", |endpoint| endpoint.flush_all(&window));
    times_out(endpoint, "cannot get and accumulate", |endpoint| {
        endpoint.get_accumulate(&[1], at, Op::Sum, &mut old).map(drop)
    });
    times_out(endpoint, "rank 1 to receive a message with tag 3", |endpoint| {
        endpoint.send(1, 3, &[0u8; 10_000])?.wait()
    });
    let mut started = 3;
    times_out(endpoint, "rank 1 to take earlier requests", |endpoint| {
        (0..1000).try_for_each(|_| endpoint.accumulate(&[1], at, Op::Sum).map(|_| started += 1))
    });
    signal("given up");
    // The operations have gone on, and none has touched `old`.
    endpoint.wait_counter(&counter, 1)?;
    assert_eq!((endpoint.fetch_and_op(0, at, Op::Keep)?.wait()?, old), (started, [77]));
    endpoint.fence(&window)
}

fn a_request_for_a_lock_is_withdrawn(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let window = endpoint.window::<u8>(1)?;
    match job.rank() {
        0 => {
            endpoint.lock(&window, 0, Lock::Shared)?;
            signal("held");
            await_signal("shared");
            endpoint.unlock(&window, 0)?;
        }
        1 => {
            await_signal("held");
            endpoint.put(&[1], window.at(0, 0))?.wait()?;
            let lock = |endpoint: &mut Endpoint| endpoint.lock(&window, 0, Lock::Exclusive);
            times_out(endpoint, "the lock of window 0 at rank 0", lock);
            signal("withdrawn");
            await_signal("shared");
            lock(endpoint)?;
            endpoint.unlock(&window, 0)?;
        }
        // This request would wait behind the exclusive one, if that were still there.
        _ => {
            await_signal("withdrawn");
            endpoint.lock_guard(&window, 0, Lock::Shared)?.release()?;
            signal("shared");
        }
    }
    endpoint.free_window(window)
}

fn an_unlock_that_times_out_releases_the_lock_after_its_operations(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let window = endpoint.window_over(vec![0u64; 1])?;
    if job.rank() == 1 {
        serve_until(endpoint, "held");
        signal("idle");
        await_signal("given up");
        endpoint.lock(&window, 1, Lock::Exclusive)?;
        assert_eq!(window.local().get(0), 4);
        endpoint.unlock(&window, 1)?;
    } else {
        endpoint.lock(&window, 1, Lock::Exclusive)?;
        signal("held");
        serve_until(endpoint, "idle");
        endpoint.accumulate(&[4], window.at(1, 0), Op::Sum)?;
        times_out(endpoint, "cannot release the lock", |endpoint| endpoint.unlock(&window, 1));
        signal("given up");
        endpoint.lock(&window, 1, Lock::Shared)?;
        endpoint.unlock(&window, 1)?;
    }
    endpoint.barrier()
}

/// Only rank 0 has a deadline, and rank 3 comes when the others have given up.
fn a_collective_that_times_out_fails_on_every_rank(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    for len in [1, 100_000] {
        let (mut data, given_up) = (vec![1u32; len], format!("given up {len}"));
        let mut reduce = |endpoint: &mut Endpoint| endpoint.allreduce(&mut data, Op::Sum);
        endpoint.barrier()?;
        if job.rank() == 0 {
            times_out(endpoint, "cannot reduce on all ranks: the deadline has passed", reduce);
            signal(&given_up);
        } else {
            if job.rank() == 3 {
                await_signal(&given_up);
            }
            let words = "rank 0 has abandoned allreduce (Sum of u32), as its deadline has passed";
            // The late rank may finish with the messages that were sent before the deadline.
            let result = reduce(endpoint);
            if len > 1 || result.is_err() {
                assert_eq!(refused(result, ErrorKind::TimedOut, words).rank(), Some(0));
            }
        }
        data.fill(3);
        let mut again = vec![2u32; len];
        endpoint.allreduce(&mut again, Op::Sum)?;
        assert!(again == vec![10; len] && data == vec![3; len]);
    }
    Ok(())
}

fn a_window_that_could_not_be_made_or_freed_harms_no_later_one(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    type Call<'a> = Box<dyn FnOnce(&mut Endpoint) -> Result<()> + 'a>;
    let (kept, freed) = (endpoint.window::<u8>(1)?, endpoint.window::<u8>(1)?);
    let calls: [(_, Call<'_>); 3] = [
        ("create the window", Box::new(|endpoint| endpoint.window::<u8>(1).map(drop))),
        ("pass the fence", Box::new(|endpoint| endpoint.fence(&kept))),
        ("free the window", Box::new(|endpoint| endpoint.free_window(freed))),
    ];
    for (name, call) in calls {
        if job.rank() == 0 {
            times_out(endpoint, name, call);
            signal(name);
        } else {
            await_signal(name);
            // A late rank may pass with the messages that were sent before the deadline.
            call(endpoint).unwrap_or_else(|error| assert_eq!(error.kind(), ErrorKind::TimedOut));
        }
    }
    let window = endpoint.window::<u8>(1)?;
    for window in [&window, &kept] {
        endpoint.accumulate(&[1], window.at(0, 0), Op::Sum)?;
        endpoint.fence(window)?;
        assert_eq!(window.local().get(0), if job.rank() == 0 { 3 } else { 0 });
    }
    Ok(())
}

/// Each call either times out or has the right result, and no message of the program is lost.
fn random_deadlines_never_give_a_wrong_result(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (all, own, seed) = (job.group(0..4)?, job.rank(), fastrand::u64(..));
    let mut random = fastrand::Rng::with_seed(seed);
    let mut attempt = |endpoint: &mut Endpoint,
                       call: &mut dyn FnMut(&mut Endpoint) -> Result<()>| {
        let timeout = Duration::from_micros(1 << random.u32(..18));
        let error = endpoint.within(timeout, call).err();
        error
            .inspect(|error| assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}; seed {seed}"))
            .is_none()
    };
    for round in 0..16 {
        let len = [1, 700, 9000, 70_000][round % 4];
        let part = |from: usize| pattern(4 * round + from, len);
        let (mut gathered, mut sums) = (vec![0; 4 * len], vec![own as u8; 4 * len]);
        if attempt(endpoint, &mut |e| e.among(&all).allgather(&part(own), &mut gathered)) {
            assert!(gathered == [0, 1, 2, 3].map(part).concat(), "seed {seed}");
        }
        if attempt(endpoint, &mut |e| e.reduce(round % 3, &mut sums, Op::Sum)) && own == round % 3 {
            assert!(sums == vec![6; 4 * len], "seed {seed}");
        }
        endpoint.send((own + 1) % 4, 0, &part(own))?;
        let receive = &mut |e: &mut Endpoint| e.receive(None, 0, &mut gathered).map(drop);
        assert!((0..10_000).any(|_| attempt(endpoint, receive)), "seed {seed}");
        assert!(gathered[..len] == part((own + 3) % 4), "seed {seed}");
    }
    check_all(&mut endpoint.among(&all), &all, 2, 1100)
}

fn an_inner_deadline_cannot_extend_an_outer(_: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let receive = |endpoint: &mut Endpoint| endpoint.receive(0, 0, &mut [0u8]).map(drop);
    times_out(endpoint, "tag 0", |endpoint| endpoint.within(Duration::MAX, receive));
    endpoint.within(Duration::MAX, |endpoint| times_out(endpoint, "tag 0", receive));
    // The deadlines are gone: this waits for a first connection.
    endpoint.send(0, 0, &[1u8])?.wait()?;
    receive(endpoint)
}
