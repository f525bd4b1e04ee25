//! The fixtures that are jobs of the fabric. Unless a launcher starts them, the ranks are threads.

use crate::ROLE;
use crate::fixtures::then_sleep;
use ferroce_fabric::{Endpoint, Job, JobBuilder, Lock, Op, Progress, Result, Window, launch};
use std::process::Command;
use std::{env, thread};

type Work = fn(usize, &mut Endpoint, &Window<u8>) -> Result<()>;

/// Runs `work` on each rank, after two collective calls. "ready" is printed as rank 0 begins.
fn job(builder: JobBuilder, ranks: usize, work: Work) {
    let rank = |job: &Job| {
        let mut endpoint = job.endpoint(0)?;
        let window = endpoint.window::<u8>(1)?;
        endpoint.put(&[1], window.at((job.rank() + 1) % ranks, 0))?;
        endpoint.fence(&window)?;
        if job.rank() == 0 {
            thread::spawn(then_sleep);
        }
        work(job.rank(), &mut endpoint, &window)
    };
    builder.run(ranks, rank).unwrap();
}

fn sleep() -> Result<()> {
    loop {
        thread::park();
    }
}

pub(crate) fn an_idle_job() {
    job(Job::builder(), 3, |_, _, _| sleep())
}

pub(crate) fn a_job_that_waits_for_a_busy_rank() {
    job(Job::builder(), 3, |rank, endpoint, _| if rank == 0 { sleep() } else { endpoint.barrier() })
}

fn receive_or_reduce(rank: usize, endpoint: &mut Endpoint) -> Result<()> {
    if rank == 1 {
        endpoint.receive(0, 99, &mut [0u8])?;
    }
    endpoint.allreduce(&mut [1u64], Op::Sum)
}

pub(crate) fn a_receive_against_a_collective() {
    job(Job::builder(), 4, |rank, endpoint, _| receive_or_reduce(rank, endpoint))
}

/// Each rank waits for a large send before it receives.
pub(crate) fn a_deadlock_of_ranks_that_spin() {
    job(Job::builder().progress(Progress::Polling), 2, |rank, endpoint, _| {
        endpoint.send(1 - rank, 5, &[0u8; 10_000])?.wait()
    })
}

pub(crate) fn a_deadlock_of_locks() {
    job(Job::builder(), 2, |rank, endpoint, window| {
        endpoint.lock(window, rank, Lock::Exclusive)?;
        endpoint.barrier()?;
        endpoint.lock(window, 1 - rank, Lock::Shared)
    })
}

pub(crate) fn receives_from_any_rank_everywhere() {
    job(Job::builder(), 3, |_, endpoint, _| endpoint.receive(None, None, &mut [0u8]).map(drop))
}

pub(crate) fn be_a_launcher() {
    thread::spawn(then_sleep);
    launch(4, Command::new(env::current_exe().unwrap()).env(ROLE, "rank")).unwrap();
}

pub(crate) fn be_a_rank() {
    let rank = |job: &Job| {
        let mut endpoint = job.endpoint(0)?;
        endpoint.barrier()?;
        receive_or_reduce(job.rank(), &mut endpoint)
    };
    Job::builder().run(4, rank).unwrap();
}
