//! Times one thing that the fabric does, between two ranks on CPUs 0 and 1, and prints the
//! nanoseconds for each time. `mpi.c` does the same with MPI, and `compare` runs both.

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use ferroce::{Access, QpAddress, RemoteSlice, Request};
use ferroce_benches::{NAP, WAKES, median, monotonic_ns, pin, typical, with_warm_up};
use ferroce_fabric::{Endpoint, Job, Op, Progress, launch};
use nix::time::{ClockId, clock_gettime};
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier};
use std::time::Duration;
use std::{env, thread};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Test {
    /// A put and a flush
    Put,
    /// A get and a flush
    Get,
    /// A sum of doubles, and a flush
    Accumulate,
    /// Half the round trip of a tagged message
    PingPong,
    /// Half the round trip of a put that the peer waits for in its memory
    PutPingPong,
    /// One of many puts before a flush, over all threads
    Puts,
    /// A write of the safe verbs API, and its completion
    Write,
    /// From a call to the start of its handler, on a rank that sleeps
    Wake,
    /// The processor time of a rank that sleeps, in a second
    Idle,
}

#[derive(Debug, Parser)]
struct Options {
    test: Test,
    #[arg(default_value_t = 8)]
    bytes: usize,
    /// Use plain slices, not arrays
    #[arg(long)]
    slices: bool,
    #[arg(long, default_value_t = 1)]
    threads: usize,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let Ok(rank) = env::var("PMI_RANK") else {
        let statuses = launch(2, Command::new(env::current_exe()?).args(env::args_os().skip(1)))?;
        ensure!(statuses.iter().all(|status| status.success()), "{statuses:?}");
        return Ok(());
    };
    pin(rank.parse()?);
    let sleeps = matches!(options.test, Test::Wake | Test::Idle);
    let progress = if sleeps { Progress::Blocking } else { Progress::default() };
    let job = Job::builder().endpoints(options.threads).progress(progress).join()?;
    let endpoint = &mut job.endpoint(0)?;
    let seconds = match options.test {
        Test::PutPingPong => put_ping_pong(&job, endpoint)?,
        Test::Puts => puts(&job, endpoint)?,
        Test::Write => write(&job, endpoint)?,
        Test::Wake => wake(&job, endpoint)?,
        Test::Idle => idle(endpoint)?,
        _ => transfer(&job, endpoint, &options)?,
    };
    if job.rank() == 0 {
        println!("{}", seconds * 1e9);
    }
    Ok(job.finish()?)
}

fn transfer(job: &Job, endpoint: &mut Endpoint, options: &Options) -> Result<f64> {
    let (len, peer, is_first) = (options.bytes / 8, 1 - job.rank(), job.rank() == 0);
    let count = if options.bytes > 4096 { 1500 } else { 200_000 };
    let (window, array, mut plain) =
        (endpoint.window::<f64>(len)?, job.array(len)?, vec![1.0; len]);
    let (inbox, mut plain_inbox, at) = (job.array::<f64>(len)?, vec![0.0; len], window.at(peer, 0));
    array.write(0, &plain);
    window.local().write(0, &plain);
    endpoint.barrier()?;
    macro_rules! timed {
        ($from:expr, $into:expr) => {
            match options.test {
                Test::PingPong => {
                    typical(count, |_| {
                        if is_first {
                            endpoint.send(peer, 0, $from).unwrap();
                        }
                        endpoint.receive(peer, 0, $into).unwrap().wait().unwrap();
                        if !is_first {
                            endpoint.send(peer, 0, $from).unwrap();
                        }
                    }) / 2.0
                }
                _ if !is_first => 0.0,
                test => typical(count, |_| {
                    match test {
                        Test::Put => endpoint.put($from, at).unwrap(),
                        Test::Get => endpoint.get(at, $into).unwrap(),
                        _ => endpoint.accumulate($from, at, Op::Sum).unwrap(),
                    };
                    endpoint.flush(&window, peer).unwrap();
                }),
            }
        };
    }
    let seconds =
        if options.slices { timed!(&plain, &mut plain_inbox) } else { timed!(&array, &inbox) };
    endpoint.barrier()?;

    let (found, expected) = match options.test {
        Test::Accumulate if !is_first => {
            (window.local().to_vec(), (1 + with_warm_up(count)) as f64)
        }
        Test::Get | Test::PingPong if is_first => {
            (if options.slices { plain_inbox } else { inbox.to_vec() }, 1.0)
        }
        _ => (window.local().to_vec(), 1.0),
    };
    plain.fill(expected);
    ensure!(found == plain, "the elements are wrong");
    Ok(seconds)
}

fn put_ping_pong(job: &Job, endpoint: &mut Endpoint) -> Result<f64> {
    let (window, is_first) = (endpoint.window::<u64>(1)?, job.rank() == 0);
    let trip = |trip: usize| {
        let ball = trip as u64 + 1;
        while !is_first && window.local().get(0) != ball {}
        endpoint.put(&[ball], window.at(1 - job.rank(), 0)).unwrap();
        while is_first && window.local().get(0) != ball {}
    };
    Ok(typical(1_000_000, trip) / 2.0)
}

fn puts(job: &Job, endpoint: &mut Endpoint) -> Result<f64> {
    const COUNT: usize = 3_000_000;
    let (window, start) = (endpoint.window::<u64>(1024)?, Barrier::new(job.endpoints()));
    if job.rank() == 1 {
        return Ok(0.0);
    }
    let work = |endpoint: &mut Endpoint| {
        let at = window.at(1, 512 * endpoint.index());
        pin(endpoint.index());
        endpoint.put(&[0], at).unwrap().wait().unwrap();
        start.wait();
        let seconds = typical(COUNT, |index| _ = endpoint.put(&[index as u64], at).unwrap());
        endpoint.flush(&window, 1).unwrap();
        seconds
    };
    let slowest = thread::scope(|scope| {
        let spawn = |index| scope.spawn(move || work(&mut job.endpoint(index).unwrap()));
        let others: Vec<_> = (1..job.endpoints()).map(spawn).collect();
        let own = work(endpoint);
        others.into_iter().map(|other| other.join().unwrap()).fold(own, f64::max)
    });
    Ok(slowest / job.endpoints() as f64)
}

fn write(job: &Job, endpoint: &mut Endpoint) -> Result<f64> {
    let (pd, mut cq) = (job.device().protection_domain()?, job.device().completion_queue(256)?);
    let (mut qp, board) =
        (pd.queue_pair(&cq).build()?, pd.expose(Access::REMOTE_WRITE).allocate(8)?);
    let (peer, mut address, mut remote) =
        (1 - job.rank(), qp.address().to_bytes(), board.remote().to_bytes());
    for bytes in [&mut address[..], &mut remote] {
        endpoint.send(peer, 0, &*bytes)?;
        endpoint.receive(peer, 0, bytes)?;
    }
    qp.connect(&QpAddress::from_bytes(&address)?)?;
    endpoint.barrier()?;
    let remote = RemoteSlice::from_bytes(remote);
    let mut one = |index: usize| {
        qp.post(Request::write(&index.to_ne_bytes(), remote)).unwrap();
        while cq.poll().unwrap().next().map(|end| end.check().unwrap()).is_none() {}
    };
    let seconds = if job.rank() == 0 { typical(2_000_000, &mut one) } else { 0.0 };
    endpoint.barrier()?;
    Ok(seconds)
}

fn wake(job: &Job, endpoint: &mut Endpoint) -> Result<f64> {
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    endpoint.handle(0, move |_, _| {
        let now = monotonic_ns();
        counted.fetch_add(1, Relaxed);
        now.to_ne_bytes().to_vec()
    });
    endpoint.barrier()?;
    if job.rank() == 1 {
        while calls.load(Relaxed) < WAKES {
            thread::sleep(Duration::from_millis(100));
        }
        return Ok(0.0);
    }
    let delay = |_| {
        thread::sleep(NAP);
        let start = monotonic_ns();
        let answer = endpoint.call(1, 0, &[]).unwrap().wait().unwrap();
        (u64::from_ne_bytes(answer.try_into().unwrap()) - start) as f64 / 1e9
    };
    Ok(median((0..WAKES).map(delay)))
}

fn idle(endpoint: &mut Endpoint) -> Result<f64> {
    const SECONDS: u32 = 3;
    let used = || clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).map(Duration::from);
    endpoint.barrier()?;
    let before = used()?;
    thread::sleep(Duration::from_secs(SECONDS.into()));
    Ok(((used()? - before) / SECONDS).as_secs_f64())
}
