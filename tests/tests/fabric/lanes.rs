//! The budget of lanes, and endpoints on threads.

use crate::harness::{await_signal, cases, refused, signal};
use ferroce_fabric::{Endpoint, ErrorKind, Job, Op, Result};
use std::thread;

cases! {
    a_sole_endpoint_stripes_over_all_lanes: 2, |job| job.lanes(3);
    the_budget_is_divided_among_the_endpoints: 1, |job| job.lanes(5).endpoints(3);
    connections_are_made_on_first_use: 3;
    the_queue_grows_with_the_links: 2, |job| job.lanes(20);
    each_thread_works_while_another_waits: 2, |job| job.endpoints(2);
}

fn a_sole_endpoint_stripes_over_all_lanes(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    const SHARE: u64 = 256 << 10;
    let (peer, window) = (1 - job.rank(), endpoint.window::<u8>(3 * SHARE as usize)?);
    let array = job.array::<u8>(window.local().len())?;
    endpoint.put(&array, window.at(peer, 0))?.wait()?;
    assert_eq!(endpoint.bytes_by_lane(), [SHARE; 3]);
    endpoint.get(window.at(peer, 0), &mut array.to_vec())?;
    assert_eq!(endpoint.bytes_by_lane(), [2 * SHARE; 3]);
    endpoint.send(peer, 0, window.local())?;
    endpoint.receive(peer, 0, &array)?.wait()?;
    assert_eq!((endpoint.bytes_by_lane(), endpoint.connections()), (vec![3 * SHARE; 3], 3));
    Ok(())
}

fn the_budget_is_divided_among_the_endpoints(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    assert_eq!([endpoint.lanes(), job.endpoint(1)?.lanes(), job.endpoint(2)?.lanes()], [2, 2, 1]);
    refused(job.endpoint(0), ErrorKind::InvalidInput, "endpoint 0 is in use");
    refused(job.endpoint(3), ErrorKind::LimitExceeded, "the lanes are divided among 3");
    refused(endpoint.send((0, 3), 0, &[0u8]), ErrorKind::InvalidInput, "rank 0 has no endpoint 3");
    refused(job.endpoint(1)?.window::<u8>(1), ErrorKind::InvalidInput, "endpoint 0 makes windows");
    Ok(())
}

fn connections_are_made_on_first_use(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    match job.rank() {
        0 => endpoint.send(1, 0, &[0u8])?.wait()?,
        1 => _ = endpoint.receive(0, 0, &mut [0u8])?,
        _ => {}
    }
    assert_eq!(endpoint.connections(), usize::from(job.rank() < 2));
    signal(&format!("counted-{}", job.rank()));
    (0..3).for_each(|rank| await_signal(&format!("counted-{rank}")));
    Ok(())
}

fn the_queue_grows_with_the_links(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let window = endpoint.window::<u8>(20 << 17)?;
    if job.rank() == 0 {
        endpoint.put(&vec![1; 20 << 17], window.at(1, 0))?;
    }
    endpoint.fence(&window)?;
    assert_eq!(endpoint.connections(), 20);
    assert!(window.local().to_vec().iter().all(|byte| usize::from(*byte) == job.rank()));
    Ok(())
}

/// Endpoint 0 is inside a call for as long as endpoint 1 works.
fn each_thread_works_while_another_waits(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let (peer, window, mut word) = (1 - job.rank(), endpoint.window::<u32>(2)?, [0u32]);
    let second = || -> Result<()> {
        let (mut endpoint, mut ranks) = (job.endpoint(1)?, [1u32]);
        endpoint.put(&[5], window.at(peer, 0))?;
        endpoint.accumulate(&[6], window.at(peer, 1), Op::Sum)?;
        endpoint.fence(&window)?;
        endpoint.allreduce(&mut ranks, Op::Sum)?;
        endpoint.send((peer, 0), 0, &ranks)?.wait()
    };
    let from = thread::scope(|scope| {
        scope.spawn(|| second().unwrap());
        endpoint.receive(peer, 0, &mut word)?.wait().map(|envelope| envelope.from)
    })?;
    assert_eq!((from, word, window.local().to_vec()), ((peer, 1).into(), [2], vec![5, 6]));
    Ok(())
}
