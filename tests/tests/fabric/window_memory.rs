//! Windows over the program's own memory, freeing windows, and the guards of locks.

use crate::harness::{cases, pattern, refused, resident_bytes};
use ferroce_fabric::ErrorKind::InvalidInput;
use ferroce_fabric::{Endpoint, ErrorKind, Job, Lock, Op, Progress, Result};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

cases! {
    a_window_over_a_vector_changes_that_vector: 3;
    freeing_a_window_returns_its_memory_at_once: 2;
    freeing_waits_for_the_operations_of_other_endpoints: 2, |job| job.endpoints(2).progress(Progress::Manual);
    a_window_that_is_still_in_use_is_not_freed: 2;
    memory_that_cannot_be_reclaimed_is_refused: 1;
    a_guard_releases_its_lock_however_it_ends: 3;
}

/// Rank 0 has a vector, rank 1 the library's memory, and rank 2 an empty box.
fn a_window_over_a_vector_changes_that_vector(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    const LEN: usize = 40_000;
    let values = Vec::from_iter((0..LEN).map(|index| index as f64));
    let address = values.as_ptr();
    let window = match job.rank() {
        0 => endpoint.window_over(values)?,
        1 => endpoint.window::<f64>(1)?,
        _ => endpoint.window_over(Box::<[f64]>::default())?,
    };
    assert_eq!([0, 1, 2].map(|rank| window.len_at(rank)), [LEN, 1, 0].map(Some));
    let mut last = [0.0];
    endpoint.get(window.at(0, LEN - 1), &mut last)?;
    assert_eq!(last, [(LEN - 1) as f64]);
    endpoint.fence(&window)?;
    endpoint.accumulate(&vec![1.0; LEN - 3], window.at(0, 3), Op::Sum)?;
    endpoint.fetch_and_op(0.5, window.at(0, 3), Op::Sum)?;
    endpoint.put(&[-1.0], window.at(0, job.rank()))?;
    match job.rank() {
        0 => {
            let values: Vec<f64> = endpoint.reclaim_window(window)?;
            assert_eq!((values.as_ptr(), &values[..4]), (address, &[-1.0, -1.0, -1.0, 7.5][..]));
            assert!((4..LEN).all(|index| values[index] == index as f64 + 3.0));
        }
        1 => endpoint.free_window(window)?,
        _ => assert!(endpoint.reclaim_window::<_, Box<[f64]>>(window)?.is_empty()),
    }
    Ok(())
}

fn freeing_a_window_returns_its_memory_at_once(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let window = endpoint.window::<u8>(32 << 20)?;
    (0..8192).for_each(|page| window.local().write(page << 12, &[1]));
    endpoint.accumulate(&[1], window.at(1 - job.rank(), 1), Op::Sum)?;
    let before = resident_bytes();
    endpoint.free_window(window)?;
    assert!(resident_bytes() + (24 << 20) < before);
    Ok(())
}

fn freeing_waits_for_the_operations_of_other_endpoints(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    const LEN: usize = 3 << 20;
    let (window, array) = (endpoint.window_over(vec![0u8; LEN])?, job.array::<u8>(LEN)?);
    array.write(0, &pattern(job.rank(), LEN));
    // With manual progress, most of this put is posted only by the next call that drives its endpoint.
    job.endpoint(1)?.put(&array, window.at(1 - job.rank(), 0))?;
    assert!(endpoint.reclaim_window::<_, Vec<u8>>(window)? == pattern(1 - job.rank(), LEN));
    Ok(())
}

fn a_window_that_is_still_in_use_is_not_freed(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let words = "cannot free the window: rank 1 still has a clone of the window, or holds one";
    let window = endpoint.window::<u8>(1)?;
    let clone = Some(window.clone()).filter(|_| job.rank() == 1);
    assert_eq!(refused(endpoint.free_window(window), InvalidInput, words).rank(), Some(1));
    if let Some(clone) = clone {
        assert_eq!(endpoint.fetch_and_op(1, clone.at(0, 0), Op::Sum)?.wait()?, 0);
    }
    let locked = endpoint.window::<u8>(1)?;
    if job.rank() == 1 {
        endpoint.lock(&locked, 0, Lock::Shared)?;
    }
    refused(endpoint.free_window(locked), InvalidInput, words);
    let mut two = vec![endpoint.window::<u8>(1)?, endpoint.window::<u8>(1)?];
    let different = endpoint.free_window(two.remove(job.rank()));
    refused(different, ErrorKind::Mismatch, "free_window with another root, length or window");
    Ok(())
}

fn memory_that_cannot_be_reclaimed_is_refused(_: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let words = "cannot reclaim the memory: the window was not made over a";
    let allocated = endpoint.window::<u8>(1)?;
    refused(endpoint.reclaim_window::<_, Vec<u8>>(allocated), InvalidInput, words);
    let window = endpoint.window_over(vec![4u8])?;
    let local = window.local().clone();
    refused(endpoint.reclaim_window::<_, Vec<u8>>(window), InvalidInput, "still uses the memory");
    assert_eq!(local.to_vec(), [4]);
    Ok(())
}

fn a_guard_releases_its_lock_however_it_ends(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let window = endpoint.window_over(vec![0u32; 1])?;
    for round in 0..12 {
        let add_one = || {
            let (mut locked, mut count) = (endpoint.lock_guard(&window, 0, Lock::Exclusive)?, [0]);
            locked.get(window.at(0, 0), &mut count)?;
            locked.put(&[count[0] + 1], window.at(0, 0))?;
            match round % 4 {
                0 => locked.release(),
                1 => locked.send(9, 0, &[0u8]).map(drop),
                2 => resume_unwind(Box::new(())),
                _ => locked.unlock(&window, 0),
            }
        };
        let ended = catch_unwind(AssertUnwindSafe(add_one)).ok().map(|result| result.is_ok());
        assert_eq!(ended, [Some(true), Some(false), None, Some(true)][round % 4]);
    }
    endpoint.barrier()?;
    assert_eq!(window.local().get(0), if job.rank() == 0 { 36 } else { 0 });
    endpoint.free_window(window)
}
