//! The collectives among all ranks. `jobs.rs` checks each of them on 1 to 16 ranks.

use crate::harness::{await_signal, cases, is_signalled, pattern, refused, signal};
use crate::serial::check_every_algorithm;
use ferroce_fabric::ErrorKind::{InvalidInput, Mismatch};
use ferroce_fabric::{Endpoint, ErrorKind, Job, Lock, Op, Progress, Result};
use std::time::Duration;

cases! {
    they_work_for_one_rank: 1;
    they_work_for_a_count_that_is_no_power_of_two: 6;
    sixteen_ranks_do_all_of_it: 16;
    every_algorithm_gives_the_serial_result: 6;
    the_endpoints_own_methods_span_the_job: 3;
    a_source_may_be_an_array_with_or_without_gaps: 6;
    messages_of_all_sizes_stay_in_order_while_a_root_runs_ahead: 2;
    a_small_message_wakes_a_rank_that_sleeps: 2, |job| job.progress(Progress::Blocking);
    buffers_of_the_wrong_length_are_refused: 2;
    ranks_that_disagree_are_told: 2;
    one_rank_that_disagrees_fails_the_call_on_all: 5;
    ranks_that_both_wait_for_the_other_as_the_root_are_told: 2;
    a_rank_that_goes_on_without_sending_is_found_out: 3;
    a_message_that_no_call_has_expected_fails_the_next_call: 2;
}

fn all_three(job: &Job, endpoint: &mut Endpoint, large: usize) -> Result<()> {
    let (rank, size) = (job.rank(), job.size());
    for round in 0..3 {
        signal(&format!("{round}-{rank}"));
        endpoint.barrier()?;
        assert!((0..size).all(|other| is_signalled(&format!("{round}-{other}"))));
    }
    for (root, length) in [(0, 0), (size / 2, 5), (size - 1, large)] {
        let mut data = if rank == root { pattern(root, length) } else { vec![0; length] };
        endpoint.broadcast(root, &mut data)?;
        assert!(data == pattern(root, length));
    }
    let mut sums = Vec::from_iter((0..large as u64 / 8).map(|index| index << rank));
    endpoint.allreduce(&mut sums, Op::Sum)?;
    assert!((0..).zip(sums).all(|(index, sum)| sum == index * ((1 << size) - 1)));

    // These results depend on the order of the reduction, which must be the same on every rank.
    let (mut sum, mut zero) =
        ([0.1f64.powi(rank as i32) * 1e7], [if rank % 2 == 0 { 0.0f64 } else { -0.0 }]);
    endpoint.allreduce(&mut sum, Op::Sum)?;
    endpoint.allreduce(&mut zero, Op::Min)?;
    let ours = [sum[0].to_bits(), zero[0].to_bits()];
    let mut first = ours;
    endpoint.broadcast(0, &mut first)?;
    assert_eq!(ours, first);
    Ok(())
}

fn they_work_for_one_rank(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    refused(
        endpoint.broadcast(1, &mut [0u8]),
        ErrorKind::InvalidInput,
        "cannot broadcast: there is no rank 1",
    );
    refused(endpoint.allreduce(&mut [0f32], Op::And), ErrorKind::InvalidInput, "is for integers");
    all_three(job, endpoint, 100)
}

fn they_work_for_a_count_that_is_no_power_of_two(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    all_three(job, endpoint, 140_000)
}

fn sixteen_ranks_do_all_of_it(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    all_three(job, endpoint, 9000)?;
    let (rank, window) = (job.rank(), endpoint.window::<u64>(18)?);
    for other in 0..16 {
        endpoint.put(&[rank as u64], window.at(other, rank))?;
        endpoint.accumulate(&[rank as u64], window.at(other, 16), Op::Sum)?;
        endpoint.send(other, 0, &[rank as u64])?;
    }
    let mut count = [0];
    endpoint.lock(&window, 0, Lock::Exclusive)?;
    endpoint.get(window.at(0, 17), &mut count)?;
    endpoint.put(&[count[0] + 1], window.at(0, 17))?;
    endpoint.unlock(&window, 0)?;
    for _ in 0..16 {
        let from = endpoint.receive(None, 0, &mut count)?.wait()?.from;
        assert_eq!(count, [from.rank as u64]);
    }
    endpoint.fence(&window)?;
    assert!(
        window
            .local()
            .to_vec()
            .into_iter()
            .eq((0..16).chain([120, if rank == 0 { 16 } else { 0 }]))
    );
    Ok(())
}

fn ranks_that_disagree_are_told(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (is_first, words) = (job.rank() == 0, "is in another collective call, or has given");
    let other_call =
        if is_first { endpoint.barrier() } else { endpoint.allreduce::<u8>(&mut [], Op::Sum) };
    assert_eq!(refused(other_call, ErrorKind::Mismatch, words).rank(), Some(1 - job.rank()));
    refused(
        endpoint.allreduce(&mut [1], if is_first { Op::Sum } else { Op::Max }),
        ErrorKind::Mismatch,
        words,
    );
    let other_type = if is_first {
        endpoint.window::<u32>(1).map(drop)
    } else {
        endpoint.window::<f32>(1).map(drop)
    };
    refused(other_type, ErrorKind::Mismatch, words);
    refused(
        endpoint.allreduce(&mut vec![1u8; 1 + job.rank()], Op::Sum),
        ErrorKind::Mismatch,
        words,
    );
    endpoint.barrier()
}

fn every_algorithm_gives_the_serial_result(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let all = job.group(0..job.size())?;
    check_every_algorithm(&mut endpoint.among(&all), &all)
}

fn the_endpoints_own_methods_span_the_job(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (own, mut three, mut one) = (job.rank() as i16, [0i16; 3], [0i16]);
    endpoint.gather(1, &[own + 1], &mut three)?;
    assert_eq!(three, if own == 1 { [1, 2, 3] } else { [0; 3] });
    endpoint.scatter(1, &three, &mut one)?;
    endpoint.allgather(&[-one[0]], &mut three)?;
    assert_eq!(three, [-1, -2, -3]);
    endpoint.all_to_all(&[own, 10 + own, 20 + own], &mut three)?;
    assert_eq!(three, [0, 1, 2].map(|from| 10 * own + from));
    let mut varying = [0i16; 3];
    let from = vec![own; 3 * job.rank()];
    endpoint.all_to_all_varying(&from, &[job.rank(); 3], &mut varying, &[0, 1, 2])?;
    assert_eq!(varying, [1, 2, 2]);
    let mut largest = [f32::from(own), -f32::from(own)];
    endpoint.reduce(1, &mut largest, Op::Max)?;
    assert_eq!(largest, [[0.0, 0.0], [2.0, 0.0], [2.0, -2.0]][job.rank()]);
    // The group of all ranks in order is the job.
    let all = job.group(0..3)?;
    if own == 0 { endpoint.among(&all).barrier() } else { endpoint.barrier() }
}

fn a_source_may_be_an_array_with_or_without_gaps(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (own, size) = (job.rank(), job.size());
    for (len, stride) in [(3, 1), (3, 2), (33_000, 1), (9000, 3)] {
        let array = job.array::<u8>(1 + stride * size * len)?;
        array.write(0, &pattern(own, array.len()));
        let blocks = |count| array.part(1..1 + stride * count * len).strided(1, stride);
        let block = |from, index: usize| {
            let all = pattern(from, array.len()).into_iter().skip(1).step_by(stride);
            all.skip(index * len).take(len)
        };
        let from_each = |index| Vec::from_iter((0..size).flat_map(|from| block(from, index)));
        let mut all = vec![0; size * len];
        endpoint.all_to_all(blocks(size), &mut all)?;
        assert!(all == from_each(own));
        endpoint.allgather(blocks(1), &mut all)?;
        assert!(all == from_each(0));
        all.fill(0);
        endpoint.gather(4, blocks(1), &mut all)?;
        assert!(own != 4 || all == from_each(0));
        endpoint.scatter(1, blocks(size), &mut all[..len])?;
        assert!(all[..len].iter().copied().eq(block(1, own)));
    }
    Ok(())
}

/// On one host the small messages take a ring while it has room, and the others the queue pair.
fn messages_of_all_sizes_stay_in_order_while_a_root_runs_ahead(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let mut seed = [fastrand::u64(..)];
    endpoint.broadcast(0, &mut seed)?;
    let mut random = fastrand::Rng::with_seed(seed[0]);
    for call in 0..600 {
        let limit = [8, 8, 8, 8, 232, 300, 300, 12_000]
            [random.usize(..if call % 200 < 150 { 7 } else { 8 })];
        let (root, expected) = (call / 200 % 2, pattern(call, random.usize(..=limit)));
        let mut data = if job.rank() == root { expected.clone() } else { vec![0; expected.len()] };
        endpoint.broadcast(root, &mut data)?;
        assert!(data == expected, "call {call} with the seed {seed:?}");
    }
    Ok(())
}

/// A lost wake-up would last until the next reminder, and those of all rounds far beyond the deadline.
fn a_small_message_wakes_a_rank_that_sleeps(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    endpoint.within(Duration::from_secs(60), |endpoint| {
        (0..800u64).try_for_each(|round| {
            let root = round as usize % 2;
            let mut data = [if job.rank() == root { round } else { 0 }];
            endpoint.broadcast(root, &mut data).map(|()| assert_eq!(data, [round]))
        })
    })
}

fn buffers_of_the_wrong_length_are_refused(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (own, two, three) = (job.rank(), &mut [0u8; 2], &mut [0u8; 3]);
    let words = "`into` has 3 elements, and needs 1 for each of the 2 ranks";
    refused(endpoint.gather(own, &[1], three), InvalidInput, words);
    refused(endpoint.allgather(&[1], three), InvalidInput, words);
    refused(endpoint.all_to_all(&*two, three), InvalidInput, words);
    refused(endpoint.all_to_all(&*three, two), InvalidInput, "`from` has 3 elements");
    refused(endpoint.scatter(own, &*three, two), InvalidInput, "cannot scatter: `from` has 3");
    refused(endpoint.reduce(2, two, Op::Sum), InvalidInput, "there is no rank 2");
    for (sent, received, words) in [
        (&[2][..], &[1, 2][..], "`send_counts` has 1 counts, for 2 ranks"),
        (&[1, 1], &[1, usize::MAX], "and `into` has 3 elements"),
        (&[1, 1], &[3, 0], "this rank sends itself 1 elements"),
    ] {
        refused(endpoint.all_to_all_varying(&*two, sent, three, received), InvalidInput, words);
    }
    endpoint.barrier()
}

/// No rank can finish these calls without rank 3. The ranks stay in step afterwards.
fn one_rank_that_disagrees_fails_the_call_on_all(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (is_odd, mut five) = (job.rank() == 3, [0u8; 5]);
    let words = "is in another collective call";
    // The two lengths take different algorithms.
    let mut data = vec![0u8; if is_odd { 200_000 } else { 4 }];
    let error = refused(endpoint.allreduce(&mut data, Op::Sum), Mismatch, "another root, length");
    assert!(is_odd || error.rank() == Some(3), "{error}");
    match is_odd {
        true => refused(endpoint.all_to_all(&[0; 5], &mut five), Mismatch, "allgather (u8), and"),
        false => {
            refused(endpoint.allgather(&[0], &mut five), Mismatch, "rank 3 has called all_to_all")
        }
    };
    match is_odd {
        true => refused(endpoint.allgather(&[0; 2], &mut five), InvalidInput, "needs 2"),
        false => refused(endpoint.allgather(&[0], &mut five), Mismatch, "rank 3 has abandoned"),
    };
    let (from, counts) = (vec![0u8; 5 << usize::from(is_odd)], [1 << usize::from(is_odd); 5]);
    let mut into = from.clone();
    refused(endpoint.all_to_all_varying(&from, &counts, &mut into, &counts), Mismatch, words);
    endpoint.allgather(&[job.rank() as u8], &mut five)?;
    assert_eq!(five, [0, 1, 2, 3, 4]);
    Ok(())
}

/// No message meets a receive: first nobody sends, and then nobody receives.
fn ranks_that_both_wait_for_the_other_as_the_root_are_told(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let words = "has called broadcast (u8) with another root";
    refused(endpoint.broadcast(1 - job.rank(), &mut [0u8]), Mismatch, words);
    refused(endpoint.broadcast(job.rank(), &mut [0u8; 10_000]), Mismatch, words);
    endpoint.barrier()
}

fn a_message_that_no_call_has_expected_fails_the_next_call(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    endpoint.broadcast(job.rank(), &mut [0u8])?;
    // A rank may pass the barrier before it hears that the other rank has failed there.
    let result = endpoint.barrier();
    let mut failures = [u8::from(result.is_err())];
    if result.is_err() {
        refused(result, Mismatch, "is in another collective call");
    }
    // A rank that had heard of the failure first may have yet to meet the message that waits there.
    endpoint.barrier().unwrap_or_else(|error| assert_eq!(error.kind(), Mismatch));
    endpoint.allreduce(&mut failures, Op::Sum)?;
    assert!(failures[0] > 0);
    Ok(())
}

/// Rank 1 sends its block to rank 2, so its first message to rank 0 is that of the broadcast.
fn a_rank_that_goes_on_without_sending_is_found_out(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    if job.rank() == 0 {
        (1..3).for_each(|rank| await_signal(&format!("gathered {rank}")));
        let error = refused(endpoint.gather(0, &[0u8], &mut [0; 3]), Mismatch, "do not fit");
        assert_eq!(error.rank(), Some(1));
    } else {
        endpoint.gather(2 * (job.rank() % 2), &[0u8], &mut [])?;
        signal(&format!("gathered {}", job.rank()));
    }
    // Rank 2 meets the stray block, unless it has heard of the failure first.
    endpoint.broadcast(1, &mut [0u8]).unwrap_or_else(|error| assert_eq!(error.kind(), Mismatch));
    endpoint.barrier()
}
