//! One test for each guarantee of `docs/reference/memory-model.md`, by its number.

use crate::harness::cases;
use ferroce_fabric::{Endpoint, Job, Lock, Op, Result, Window};
use std::thread;

cases! {
    m1_a_slice_is_free_when_the_call_returns: 2;
    m2_what_has_completed_is_seen_by_whoever_hears_of_it: 3;
    m3_a_local_write_is_seen_by_whoever_hears_of_it: 2;
    m4_one_endpoints_atomics_keep_their_order: 2;
    m5_atomics_never_tear_an_element: 3;
    m6_a_fence_shows_all_to_all: 3;
    m7_a_lock_hands_on_what_was_done_under_it: 3;
    m8_a_racing_load_sees_the_old_or_the_new_in_each_byte: 2;
    m9_a_write_leaves_its_neighbours_alone: 3;
}

const ROUNDS: u64 = 20;
/// Enough elements for two lanes.
const WIDE: usize = (128 << 10) / 8 + 100;

fn is_all(values: &[u64], wanted: u64) -> bool {
    values.iter().all(|value| *value == wanted)
}

fn fetch(endpoint: &mut Endpoint, window: &Window<u64>, rank: usize) -> Result<Vec<u64>> {
    let mut values = vec![0; window.len_at(rank).unwrap()];
    endpoint.get(window.at(rank, 0), &mut values)?;
    Ok(values)
}

fn m1_a_slice_is_free_when_the_call_returns(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    for len in [1, 100, 5 * WIDE] {
        let (peer, window, mut values) =
            (1 - job.rank(), endpoint.window::<u64>(2 * len)?, vec![1; len]);
        endpoint.put(&values, window.at(peer, 0))?;
        values.fill(2);
        endpoint.accumulate(&values, window.at(peer, len), Op::Sum)?;
        values.fill(3);
        endpoint.send(peer, 0, &values)?;
        values.fill(4);
        endpoint.fence(&window)?;
        endpoint.receive(peer, 0, &mut values)?;
        let all = window.local().to_vec();
        assert!(is_all(&all[..len], 1) && is_all(&all[len..], 2) && is_all(&values, 3));
    }
    Ok(())
}

/// Rank 0 writes to rank 1 and notifies rank 2. Rank 2 checks the data and notifies rank 1, which
/// checks it too.
fn m2_what_has_completed_is_seen_by_whoever_hears_of_it(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let (window, flag) = (endpoint.window::<u64>(WIDE)?, endpoint.window::<u64>(1)?);
    for round in 1..=12 {
        let values = vec![round; WIDE];
        match job.rank() {
            0 => {
                match round % 4 {
                    0 => endpoint.put(&values, window.at(1, 0))?.wait()?,
                    1 => endpoint.accumulate(&values, window.at(1, 0), Op::Replace)?.wait()?,
                    2 => endpoint
                        .scope(|endpoint| endpoint.put(&values, window.at(1, 0)).map(drop))?,
                    _ => endpoint
                        .put(&values, window.at(1, 0))
                        .map(drop)
                        .and_then(|()| endpoint.flush(&window, 1))?,
                }
                endpoint.send(2, 0, &[0u8])?;
            }
            2 => {
                endpoint.receive(0, 0, &mut [0u8])?;
                assert!(is_all(&fetch(endpoint, &window, 1)?, round));
                endpoint.put(&[round], flag.at(1, 0))?;
            }
            _ => {
                while flag.local().get(0) != round {
                    thread::yield_now();
                }
                assert!(is_all(&window.local().to_vec(), round));
            }
        }
        endpoint.barrier()?;
    }
    Ok(())
}

fn m3_a_local_write_is_seen_by_whoever_hears_of_it(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let (peer, window) = (1 - job.rank(), endpoint.window::<u64>(200)?);
    for round in 1..=ROUNDS {
        window.local().write(0, &[round; 200]);
        endpoint.send(peer, 0, &[0u8])?;
        endpoint.receive(peer, 0, &mut [0u8])?;
        assert!(is_all(&fetch(endpoint, &window, peer)?, round));
        assert_eq!(endpoint.fetch_and_op(0, window.at(peer, 199), Op::Keep)?.wait()?, round);
        endpoint.barrier()?;
    }
    Ok(())
}

fn m4_one_endpoints_atomics_keep_their_order(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (peer, window) = (1 - job.rank(), endpoint.window::<u64>(3000)?);
    for round in 1..=ROUNDS {
        let last = window.at(peer, 2999);
        endpoint.accumulate(&[round; 3000], window.at(peer, 0), Op::Replace)?;
        endpoint.accumulate(&[3], last, Op::Product)?;
        endpoint.compare_and_swap(last, 3 * round, 3 * round + 1)?;
        endpoint.accumulate(&[2], last, Op::Product)?;
        assert_eq!(endpoint.fetch_and_op(0, last, Op::Keep)?.wait()?, 6 * round + 2);
    }
    // For a large accumulate, the target reads the operands itself.
    let (window, threes) = (endpoint.window::<u64>(WIDE + 1)?, job.array(WIDE)?);
    let last = window.at(peer, WIDE);
    threes.write(0, &vec![3; WIDE]);
    endpoint.accumulate(&[5], last, Op::Replace)?;
    endpoint.accumulate(&threes, window.at(peer, 1), Op::Sum)?;
    endpoint.accumulate(&threes, window.at(peer, 1), Op::Product)?;
    assert_eq!(endpoint.compare_and_swap(last, 24, 1)?.wait()?, 24);
    endpoint.fence(&window)?;
    let all = window.local().to_vec();
    assert!(all[0] == 0 && is_all(&all[1..WIDE], 9) && all[WIDE] == 1);
    Ok(())
}

fn m5_atomics_never_tear_an_element(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let window = endpoint.window::<u64>(1500)?;
    let mark = |rank: usize| u64::from_ne_bytes([1 + rank as u8; 8]);
    let ours = [mark(job.rank()); 1500];
    // From here on every element holds a mark, and no mark is zero.
    endpoint.accumulate(&ours, window.at(0, 0), Op::Replace)?;
    for _ in 0..ROUNDS {
        let mut old = vec![0; 1500];
        endpoint.get_accumulate(&ours, window.at(0, 0), Op::Replace, &mut old)?;
        assert!(old.iter().all(|value| (0..3).any(|rank| *value == mark(rank))));
    }
    Ok(())
}

fn m6_a_fence_shows_all_to_all(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let window = endpoint.window::<u64>(3)?;
    for round in 1..=ROUNDS {
        window.local().write(job.rank(), &[round]);
        endpoint.put(&[round], window.at((job.rank() + 1) % 3, job.rank()))?;
        endpoint.accumulate(&[1], window.at((job.rank() + 2) % 3, job.rank()), Op::Sum)?;
        endpoint.fence(&window)?;
        assert!(
            is_all(&window.local().to_vec(), round) && is_all(&fetch(endpoint, &window, 0)?, round)
        );
        endpoint.fence(&window)?;
    }
    Ok(())
}

/// The target takes its turns with its own loads and stores.
fn m7_a_lock_hands_on_what_was_done_under_it(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let window = endpoint.window::<u64>(2000)?;
    for _ in 0..ROUNDS {
        endpoint.lock(&window, 0, Lock::Exclusive)?;
        let seen =
            if job.rank() == 0 { window.local().to_vec() } else { fetch(endpoint, &window, 0)? };
        assert!(is_all(&seen, seen[0]));
        match job.rank() {
            0 => window.local().write(0, &[seen[0] + 1; 2000]),
            _ => _ = endpoint.put(&[seen[0] + 1; 2000], window.at(0, 0))?,
        }
        endpoint.unlock(&window, 0)?;
    }
    endpoint.barrier()?;
    assert!(is_all(&fetch(endpoint, &window, 0)?, 3 * ROUNDS));
    Ok(())
}

fn m8_a_racing_load_sees_the_old_or_the_new_in_each_byte(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let (window, stop) = (endpoint.window::<u8>(5000)?, endpoint.window::<u8>(1)?);
    if job.rank() == 0 {
        for _ in 0..ROUNDS {
            endpoint.put(&[0x0f; 5000], window.at(1, 0))?.wait()?;
            endpoint.accumulate(&[0xf0; 5000], window.at(1, 0), Op::Replace)?.wait()?;
        }
        return endpoint.put(&[1], stop.at(1, 0))?.wait();
    }
    while stop.local().get(0) == 0 {
        assert!(window.local().to_vec().iter().all(|byte| [0, 0x0f, 0xf0].contains(byte)));
        thread::yield_now();
    }
    assert!(window.local().to_vec() == [0xf0; 5000]);
    Ok(())
}

/// Three ranks change neighbouring bytes at once, each with a different operation.
fn m9_a_write_leaves_its_neighbours_alone(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (window, mut seen) = (endpoint.window::<u8>(21)?, [0]);
    for round in 1..=100 {
        match job.rank() {
            0 => {
                assert_eq!(window.local().get(20), round - 1);
                window.local().write(20, &[round]);
                thread::yield_now();
            }
            1 => {
                endpoint.get(window.at(0, 0), &mut seen)?;
                assert_eq!(seen, [round - 1]);
                endpoint.put(&[round], window.at(0, 0))?.wait()?;
            }
            _ => _ = endpoint.accumulate(&[1; 19], window.at(0, 1), Op::Sum)?,
        }
    }
    endpoint.fence(&window)?;
    assert!(job.rank() != 0 || window.local().to_vec() == [100; 21]);
    Ok(())
}
