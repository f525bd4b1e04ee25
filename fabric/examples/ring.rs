//! The smallest job: a put to the next rank, and a sum on rank 0.

use ferroce_fabric::{Job, Op, Result};

fn work(job: &Job) -> Result<()> {
    let mut endpoint = job.endpoint(0)?;
    let window = endpoint.window::<u64>(2)?;
    let (rank, next) = (job.rank() as u64, (job.rank() + 1) % job.size());

    // Greet the next rank, and add to a total on rank 0. Neither has to call anything.
    endpoint.put(&[rank], window.at(next, 0))?;
    endpoint.accumulate(&[rank], window.at(0, 1), Op::Sum)?;
    endpoint.fence(&window)?;

    let mut total = [0];
    endpoint.get(window.at(0, 1), &mut total)?;
    println!("rank {rank} follows {}, and the total is {}", window.local().get(0), total[0]);
    Ok(())
}

fn main() -> Result<()> {
    // Four threads, or as many processes as `mpirun`, `mpiexec` or `srun` has started.
    Job::builder().run(4, work).map(drop)
}
