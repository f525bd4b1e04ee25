//! Collectives among a part of the ranks.

use crate::harness::{await_signal, cases, refused, signal};
use crate::serial::{check_all, check_every_algorithm};
use ferroce_fabric::ErrorKind::InvalidInput;
use ferroce_fabric::{Endpoint, Job, Op, Result};
use std::thread;

cases! {
    disjoint_groups_work_at_the_same_time: 7;
    overlapping_groups_keep_their_messages_apart: 3;
    a_group_is_served_behind_the_deferred_messages_of_another: 2;
    each_endpoint_has_its_own_calls: 3, |job| job.endpoints(2);
    bad_groups_are_refused: 2;
}

fn disjoint_groups_work_at_the_same_time(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let lists = [&[5, 0, 3, 6][..], &[4, 2], &[1]];
    let list = lists.into_iter().find(|list| list.contains(&job.rank())).unwrap();
    let group = job.group(list.iter().copied())?;
    assert_eq!((group.ranks(), group.size()), (list, list.len()));
    check_every_algorithm(&mut endpoint.among(&group), &group)
}

/// Rank 0 is the root everywhere, and so can run ahead. The others take the groups in another order.
fn overlapping_groups_keep_their_messages_apart(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let mut lists = [&[0, 1][..], &[1, 0], &[0, 2], &[0, 1, 2], &[0, 2, 1]].map(Some);
    let mut order = Vec::from_iter(0..lists.len());
    if job.rank() > 0 {
        await_signal("sent");
        order.reverse();
    }
    for index in order {
        // A group that is made again is the same group.
        let list = lists[index].take().unwrap();
        for round in (0..3).filter(|_| list.contains(&job.rank())) {
            let (group, value) = (job.group(list.iter().copied())?, 10 * index as u64 + round);
            let mut data = [if job.rank() == 0 { value } else { 0 }];
            endpoint.among(&group).broadcast(0, &mut data)?;
            assert_eq!(data, [value]);
        }
    }
    signal("sent");
    // Each rank is in two of these pairs.
    for pair in [[0, 1], [2, 0], [1, 2]].into_iter().filter(|pair| pair.contains(&job.rank())) {
        let group = job.group(pair)?;
        check_all(&mut endpoint.among(&group), &group, 1, 3000)?;
    }
    Ok(())
}

/// The first group's messages use up all of rank 0's credit at rank 1.
fn a_group_is_served_behind_the_deferred_messages_of_another(
    job: &Job,
    endpoint: &mut Endpoint,
) -> Result<()> {
    let (first, second) = (job.group([0, 1])?, job.group([1, 0])?);
    let mut calls = Vec::from_iter((0..62).map(|round| (&first, round)).chain([(&second, 99)]));
    if job.rank() == 1 {
        await_signal("full");
        calls.rotate_right(1);
    }
    for (group, round) in calls {
        if round == 99 {
            signal("full");
        }
        let mut data = [if job.rank() == 0 { round } else { 0u8 }; 8192];
        endpoint.among(group).broadcast(0, &mut data)?;
        assert!(data == [round; 8192]);
    }
    Ok(())
}

fn each_endpoint_has_its_own_calls(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    let group = job.group([2, 1, 0])?;
    let work = |endpoint: &mut Endpoint| {
        (0..20).try_for_each(|round| {
            let mut sum = [100 * endpoint.index() as u64 + round];
            endpoint.among(&group).allreduce(&mut sum, Op::Sum)?;
            assert_eq!(sum, [3 * (100 * endpoint.index() as u64 + round)]);
            Ok(())
        })
    };
    thread::scope(|scope| {
        let second = scope.spawn(|| work(&mut job.endpoint(1)?));
        work(endpoint).and(second.join().unwrap())
    })
}

fn bad_groups_are_refused(job: &Job, endpoint: &mut Endpoint) -> Result<()> {
    refused(job.group([]), InvalidInput, "cannot make the group: the list of ranks is empty");
    refused(job.group([0, 2]), InvalidInput, "there is no rank 2");
    refused(job.group([1, 0, 1]), InvalidInput, "rank 1 is listed twice");
    let (own, other) = (job.group([job.rank()])?, job.group([1 - job.rank()])?);
    assert_eq!((own.position(), other.position()), (Some(0), None));
    refused(endpoint.among(&other).barrier(), InvalidInput, "is not in the group; only members");
    refused(
        endpoint.among(&own).broadcast(1 - job.rank(), &mut [0u8]),
        InvalidInput,
        "the root, rank",
    );
    endpoint.among(&own).barrier()
}
