//! Puts, gets, fences and locks.

use crate::harness::{SIZES, await_signal, cases, pattern, refused, resident_bytes, signal};
use ferroce_fabric::ErrorKind::InvalidInput;
use ferroce_fabric::{Endpoint, ErrorKind, Job, Lock, Op, Progress, Result};

cases! {
    every_size_arrives_whole_from_slices_and_arrays: 2;
    both_sides_can_be_strided: 2;
    a_rank_reaches_itself: 1;
    a_window_may_be_empty: 3;
    a_place_outside_the_window_is_refused_and_harms_nothing: 2;
    a_scope_returns_while_an_earlier_transfer_is_in_flight: 2, |job| job.progress(Progress::Manual);
    a_flush_leaves_other_windows_in_flight: 2, |job| job.progress(Progress::Manual);
    a_scope_that_fails_is_closed: 2;
    an_exclusive_lock_excludes: 4;
    a_shared_lock_is_held_by_many: 3;
    a_lock_is_not_taken_or_released_twice: 1;
    finishing_releases_a_lock: 2;
    a_dropped_window_serves_those_that_still_have_it: 2;
    dropped_windows_are_freed: 2;
    a_rank_with_no_memory_fails_the_window_everywhere: 3;
}

fn every_size_arrives_whole_from_slices_and_arrays(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let (peer, most) = (1 - job.rank(), SIZES[SIZES.len() - 1]);
    let (window, array) = (endpoint.window::<u8>(most + 4)?, job.array::<u8>(most)?);
    for size in SIZES {
        for in_place in [false, true] {
            let bytes = |rank: usize| pattern(4 * size + 2 * rank + usize::from(in_place), size);
            let (ours, mut back) = (bytes(job.rank()), vec![0; size]);
            if in_place {
                array.write(0, &ours);
                endpoint.put(array.part(..size), window.at(peer, 3))?.wait()?;
                array.write(0, &back);
                endpoint.get(window.at(peer, 3), array.part(..size))?.wait()?;
                array.read(0, &mut back);
            } else {
                endpoint.put(&ours, window.at(peer, 3))?.wait()?;
                endpoint.get(window.at(peer, 3), &mut back)?;
            }
            assert!(back == ours, "{size} bytes came back changed");
            endpoint.fence(&window)?;
            let all = window.local().to_vec();
            assert!(all[3..][..size] == bytes(peer), "{size} bytes arrived changed");
            assert!(all[..3].iter().chain(&all[3 + size..]).all(|byte| *byte == 0));
            endpoint.barrier()?;
        }
    }
    Ok(())
}

fn both_sides_can_be_strided(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    const LEN: usize = 40_000;
    let (array, values) = (job.array::<u32>(LEN)?, Vec::from_iter(1..=LEN as u32));
    array.write(0, &values);
    // Each row has the local block and stride, the remote block and stride, and the local extent.
    for (near, far, extent) in [
        ((1, 3), (2, 5), 20),
        ((1, 1), (1, 7), 90),
        ((3000, 3001), (700, 720), 36_000),
        ((5, 9), (1, 1), 400),
    ] {
        let window = endpoint.window::<u32>(LEN)?;
        let places = |(block, stride)| (0..).filter(move |index| index % stride < block);
        let picked: Vec<_> =
            places(near).take_while(|index| *index < extent).map(|index| values[index]).collect();
        let (part, remote) = (
            array.part(..extent).strided(near.0, near.1),
            window.at(1 - job.rank(), 1).strided(far.0, far.1),
        );
        endpoint.put(part, remote)?.wait()?;
        let (mut plain, spread) = (vec![0; picked.len()], job.array::<u32>(extent)?);
        endpoint.get(remote, &mut plain)?;
        endpoint.get(remote, spread.part(..).strided(near.0, near.1))?.wait()?;
        assert_eq!(plain, picked);
        assert!(
            (0..extent).all(|index| spread.get(index)
                == if index % near.1 < near.0 { values[index] } else { 0 })
        );

        endpoint.accumulate(part, remote, Op::Sum)?;
        endpoint.fence(&window)?;
        let mut expected = vec![0; LEN];
        places(far).zip(&picked).for_each(|(index, value)| expected[1 + index] = 2 * value);
        assert!(window.local().to_vec() == expected);
    }
    Ok(())
}

fn a_rank_reaches_itself(_: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (window, large) = (endpoint.window::<i16>(2)?, pattern(1, 300_000));
    endpoint.lock(&window, 0, Lock::Exclusive)?;
    endpoint.put(&[-5], window.at(0, 0))?;
    endpoint.accumulate(&[7], window.at(0, 1), Op::Sum)?;
    endpoint.unlock(&window, 0)?;
    assert_eq!(window.local().to_vec(), [-5, 7]);
    let mut back = vec![0; large.len()];
    endpoint.send(0, 0, &large)?;
    endpoint.receive(0, 0, &mut back)?;
    assert!(back == large);
    Ok(())
}

fn a_window_may_be_empty(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (nowhere, partly) = (endpoint.window::<f64>(0)?, endpoint.window::<f64>(job.rank())?);
    assert!(nowhere.local().is_empty());
    assert_eq!([0, 2, 3].map(|rank| partly.len_at(rank)), [Some(0), Some(2), None]);
    endpoint.lock(&nowhere, 0, Lock::Exclusive)?;
    endpoint.put(&[], nowhere.at(0, 0))?.wait()?;
    endpoint.get(nowhere.at(0, 0), &mut [])?.wait()?;
    endpoint.accumulate(&[], nowhere.at(0, 0), Op::Sum)?.wait()?;
    endpoint.unlock(&nowhere, 0)?;
    endpoint.fence(&nowhere)?;
    endpoint.accumulate(&[1.0], partly.at(1, 0), Op::Sum)?;
    endpoint.fence(&partly)?;
    assert_eq!(partly.local().to_vec(), [&[][..], &[3.0], &[0.0; 2]][job.rank()]);
    Ok(())
}

fn a_place_outside_the_window_is_refused_and_harms_nothing(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let window = endpoint.window::<f32>(4)?;
    let beyond = "elements 3..5, and rank 1 has 4 in the window";
    refused(endpoint.put(&[1.0; 2], window.at(1, 3)), InvalidInput, beyond);
    refused(endpoint.get(window.at(1, 3), &mut [0.0; 2]), InvalidInput, beyond);
    refused(endpoint.accumulate(&[1.0; 2], window.at(1, 3), Op::Sum), InvalidInput, beyond);
    refused(endpoint.put(&[1.0; 3], window.at(1, 0).strided(1, 2)), InvalidInput, "elements 0..5");
    refused(endpoint.put(&[1.0], window.at(1, usize::MAX)), InvalidInput, "rank 1 has 4");
    refused(endpoint.compare_and_swap(window.at(1, 4), 0.0, 1.0), InvalidInput, "elements 4..5");
    refused(
        endpoint.accumulate(&[1.0], window.at(1, 0), Op::Xor),
        InvalidInput,
        "Xor is for integers, not for f32",
    );
    refused(
        endpoint.get_accumulate(&[1.0], window.at(1, 0), Op::Sum, &mut [0.0; 2]),
        InvalidInput,
        "room for 2",
    );
    let no_rank = "there is no rank 2: the job has ranks 0 to 1";
    refused(endpoint.put(&[1.0], window.at(2, 0)), InvalidInput, no_rank);
    refused(endpoint.flush(&window, 2), InvalidInput, no_rank);
    refused(endpoint.lock(&window, 2, Lock::Shared), InvalidInput, no_rank);
    endpoint.put(&[job.rank() as f32 + 1.0], window.at(1 - job.rank(), 3))?;
    endpoint.fence(&window)?;
    assert_eq!(window.local().to_vec(), [0.0, 0.0, 0.0, 2.0 - job.rank() as f32]);
    Ok(())
}

/// Several times as many bytes as can be in flight, even after one more wait.
const LARGE: usize = 12 << 20;

/// With manual progress nothing moves between the calls, so this does not depend on timing.
fn a_scope_returns_while_an_earlier_transfer_is_in_flight(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let (window, bytes) = (endpoint.window::<u8>(LARGE + 20_000)?, pattern(1, LARGE));
    if job.rank() == 0 {
        let (large, earlier, mut seen) = (job.array(LARGE)?, endpoint.counter(), [0; 2]);
        large.write(0, &bytes);
        endpoint.put(&large, window.at(1, 0))?.to_counter(&earlier);
        let inner = endpoint.scope(|endpoint| {
            let inner = endpoint.counter();
            endpoint.put(&[7], window.at(1, LARGE))?.to_counter(&inner);
            endpoint.put(large.part(..10_000), window.at(1, LARGE + 1))?.to_counter(&inner);
            Ok(inner)
        })?;
        assert_eq!((inner.succeeded(), earlier.succeeded()), (2, 0));
        assert!(endpoint.bytes_by_lane().iter().sum::<u64>() < LARGE as u64, "all has been posted");
        endpoint.get(window.at(1, LARGE), &mut seen)?;
        assert_eq!(seen, [7, bytes[0]]);
        endpoint.wait_counter(&earlier, 1)?;
    }
    endpoint.barrier()?;
    assert!(job.rank() == 0 || window.local().to_vec()[..LARGE] == bytes);
    Ok(())
}

fn a_flush_leaves_other_windows_in_flight(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (bulk, small) = (endpoint.window::<u8>(LARGE / 2)?, endpoint.window::<u8>(1)?);
    if job.rank() == 0 {
        let earlier = endpoint.counter();
        endpoint.get(bulk.at(1, 0), bulk.local())?.to_counter(&earlier);
        endpoint.put(&[1], small.at(1, 0))?;
        endpoint.flush(&small, 1)?;
        endpoint.flush(&bulk, 0)?;
        assert_eq!(earlier.succeeded(), 0);
        endpoint.flush_all(&bulk)?;
        assert_eq!(earlier.succeeded(), 1);
    }
    Ok(())
}

fn a_scope_that_fails_is_closed(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (peer, array) = (1 - job.rank(), job.array::<u8>(1)?);
    let nested = endpoint.scope(|endpoint| {
        let inner = endpoint.scope(|endpoint| {
            endpoint.receive(peer, 99, &array)?;
            endpoint.send(2, 0, &[0u8]).map(drop)
        });
        refused(inner, InvalidInput, "no rank 2");
        // The scope reports this failure, so `finish` must not report it again.
        endpoint.call(peer, 5, &[])?;
        Ok(())
    });
    refused(nested, ErrorKind::Handler, "no handler 5");
    endpoint.scope(|endpoint| endpoint.send(peer, 1, &[0u8]).map(drop))
}

fn an_exclusive_lock_excludes(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let window = endpoint.window::<u32>(2)?;
    for round in 0..30 {
        let (mut pair, is_reader) = ([0; 2], round % 3 == 0);
        endpoint.lock(&window, 0, if is_reader { Lock::Shared } else { Lock::Exclusive })?;
        endpoint.get(window.at(0, 0), &mut pair)?;
        assert_eq!(pair[0], pair[1]);
        if !is_reader {
            endpoint.put(&[pair[0] + 1], window.at(0, 0))?.wait()?;
            endpoint.put(&[pair[0] + 1], window.at(0, 1))?;
        }
        endpoint.unlock(&window, 0)?;
    }
    endpoint.barrier()?;
    assert!(job.rank() != 0 || window.local().to_vec() == [80; 2]);
    Ok(())
}

fn a_shared_lock_is_held_by_many(_: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (window, mut holders) = (endpoint.window::<u8>(0)?, [1]);
    endpoint.lock(&window, 1, Lock::Shared)?;
    endpoint.allreduce(&mut holders, Op::Sum)?;
    assert_eq!(holders, [3]);
    endpoint.unlock(&window, 1)
}

fn a_lock_is_not_taken_or_released_twice(_: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let window = endpoint.window::<u8>(0)?;
    endpoint.lock(&window, 0, Lock::Exclusive)?;
    refused(endpoint.lock(&window, 0, Lock::Shared), InvalidInput, "already holds the lock");
    endpoint.unlock(&window, 0)?;
    refused(endpoint.unlock(&window, 0), InvalidInput, "does not hold the lock");
    Ok(())
}

fn finishing_releases_a_lock(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let window = endpoint.window::<u8>(1)?;
    if job.rank() == 0 {
        endpoint.lock(&window, 1, Lock::Exclusive)?;
        signal("held");
        return endpoint.put(&[9], window.at(1, 0)).map(drop);
    }
    await_signal("held");
    endpoint.lock(&window, 1, Lock::Exclusive)?;
    assert_eq!(window.local().get(0), 9);
    Ok(())
}

fn a_dropped_window_serves_those_that_still_have_it(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let first = Some(endpoint.window::<u64>(1)?).filter(|_| job.rank() == 0);
    let second = endpoint.window::<u64>(1)?;
    if let Some(first) = first {
        endpoint.put(&[3], first.at(1, 0))?.wait()?;
        assert_eq!(endpoint.fetch_and_op(1, first.at(1, 0), Op::Sum)?.wait()?, 3);
    }
    endpoint.fence(&second)?;
    assert_eq!(second.local().get(0), 0);
    Ok(())
}

fn dropped_windows_are_freed(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let mut before = 0;
    for round in 0..24 {
        let window = endpoint.window::<u8>(4 << 20)?;
        (0..1024).for_each(|page| window.local().write(page << 12, &[1]));
        // The window is dropped with this accumulate in flight.
        endpoint.accumulate(&[1], window.at(1 - job.rank(), 1), Op::Sum)?;
        before = if round == 3 { resident_bytes() } else { before };
    }
    assert!(resident_bytes() < before + (24 << 20));
    Ok(())
}

fn a_rank_with_no_memory_fails_the_window_everywhere(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    match job.rank() {
        1 => refused(endpoint.window::<u64>(usize::MAX), InvalidInput, "fit no memory"),
        _ => refused(endpoint.window::<u64>(1), ErrorKind::Device, "rank 1 has no memory"),
    };
    endpoint.window::<u64>(1).map(drop)
}
