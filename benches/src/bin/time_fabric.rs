//! Times one operation of the fabric, between two ranks on CPUs 0 and 1, and prints the nanoseconds
//! per operation. `mpi.c` does the same with MPI, and `compare` runs both.

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use ferroce_benches::{NAP, WAKES, median, monotonic_ns, pin, typical, with_warm_up};
use ferroce_fabric::{Array, Endpoint, Job, Op, Progress, Sink, Source, launch};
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
    /// This and the next four are collectives, with the bytes as one rank's block. The ranks take
    /// turns as the root, so that no rank can run ahead
    Allgather,
    AllToAll,
    Gather,
    Scatter,
    /// A sum of 64-bit integers, in place at the root
    Reduce,
    /// One of many puts before a flush, over all threads
    Puts,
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

impl Options {
    /// The elements of a transfer or a block, and the number of steps.
    fn work(&self) -> Result<(usize, usize)> {
        ensure!(self.bytes >= 8, "a transfer needs at least 8 bytes");
        Ok((self.bytes / 8, if self.bytes > 4096 { 1500 } else { 200_000 }))
    }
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
        Test::Puts => puts(&job, endpoint)?,
        Test::Wake => wake(&job, endpoint)?,
        Test::Idle => idle(endpoint)?,
        Test::Allgather | Test::AllToAll | Test::Gather | Test::Scatter | Test::Reduce => {
            collective(&job, endpoint, &options)?
        }
        _ if options.slices => transfer::<Vec<f64>>(&job, endpoint, &options)?,
        _ => transfer::<Array<f64>>(&job, endpoint, &options)?,
    };
    // A figure is printed only once both ranks have passed their checks.
    let rank = job.rank();
    job.finish()?;
    if rank == 0 {
        println!("{}", seconds * 1e9);
    }
    Ok(())
}

/// The local side of a transfer: the program's own memory, or the library's.
trait Elements: Sized {
    fn new(job: &Job, values: Vec<f64>) -> Result<Self>;
    fn source(&self) -> impl Source<f64>;
    fn sink(&mut self) -> impl Sink<f64>;
    fn first(&self) -> f64;
    fn set_first(&mut self, value: f64);
    fn into_vec(self) -> Vec<f64>;
}

impl Elements for Vec<f64> {
    fn new(_: &Job, values: Vec<f64>) -> Result<Self> {
        Ok(values)
    }

    fn source(&self) -> impl Source<f64> {
        self
    }

    fn sink(&mut self) -> impl Sink<f64> {
        self
    }

    fn first(&self) -> f64 {
        self[0]
    }

    fn set_first(&mut self, value: f64) {
        self[0] = value;
    }

    fn into_vec(self) -> Vec<f64> {
        self
    }
}

impl Elements for Array<f64> {
    fn new(job: &Job, values: Vec<f64>) -> Result<Self> {
        let array = job.array(values.len())?;
        array.write(0, &values);
        Ok(array)
    }

    fn source(&self) -> impl Source<f64> {
        self
    }

    fn sink(&mut self) -> impl Sink<f64> {
        &*self
    }

    fn first(&self) -> f64 {
        self.get(0)
    }

    fn set_first(&mut self, value: f64) {
        self.write(0, &[value]);
    }

    fn into_vec(self) -> Vec<f64> {
        self.to_vec()
    }
}

/// Every buffer starts with values of its own, so no check passes without the transfer. The first
/// element of a put or a message is the step's stamp, so the warm-up cannot stand in for a later step.
fn transfer<E: Elements>(job: &Job, endpoint: &mut Endpoint, options: &Options) -> Result<f64> {
    let ((len, count), peer, is_first) = (options.work()?, 1 - job.rank(), job.rank() == 0);
    let values = |rank: usize, factor: f64| {
        Vec::from_iter((1..=len).map(|index| factor * (rank * len + index) as f64))
    };
    let stamp = |step: usize| step as f64 + 0.5;
    let (window, exposed) = (endpoint.window::<f64>(len)?, values(peer, -1.0));
    let (mut from, mut into) =
        (E::new(job, values(job.rank(), 1.0))?, E::new(job, vec![0.0; len])?);
    window.local().write(0, &values(job.rank(), -1.0));
    endpoint.barrier()?;

    let at = window.at(peer, 0);
    let seconds = match options.test {
        Test::PingPong => {
            let trip = typical(count, |step| {
                for sends in [is_first, !is_first] {
                    if sends {
                        from.set_first(stamp(step));
                        endpoint.send(peer, 0, from.source()).unwrap();
                    } else {
                        endpoint.receive(peer, 0, into.sink()).unwrap().wait().unwrap();
                        assert!(into.first() == stamp(step), "message {step} has not arrived");
                    }
                }
            });
            trip / 2.0
        }
        _ if !is_first => 0.0,
        Test::Put => typical(count, |step| {
            from.set_first(stamp(step));
            endpoint.put(from.source(), at).unwrap();
            endpoint.flush(&window, peer).unwrap();
        }),
        Test::Get => typical(count, |step| {
            into.set_first(0.0);
            endpoint.get(at, into.sink()).unwrap();
            endpoint.flush(&window, peer).unwrap();
            assert!(into.first() == exposed[0], "get {step} has not arrived");
        }),
        _ => typical(count, |_| {
            endpoint.accumulate(from.source(), at, Op::Sum).unwrap();
            endpoint.flush(&window, peer).unwrap();
        }),
    };
    endpoint.barrier()?;

    let (steps, mut last_sent) = (with_warm_up(count), values(peer, 1.0));
    last_sent[0] = stamp(steps - 1);
    let (found, expected) = match (options.test, is_first) {
        (Test::PingPong, _) => (into.into_vec(), last_sent),
        (Test::Get, true) => (into.into_vec(), exposed),
        (Test::Put, false) => (window.local().to_vec(), last_sent),
        (Test::Accumulate, false) => {
            let sums = values(1, -1.0).into_iter().zip(values(0, steps as f64));
            (window.local().to_vec(), sums.map(|(start, added)| start + added).collect())
        }
        _ => (window.local().to_vec(), values(job.rank(), -1.0)),
    };
    ensure!(found == expected, "the elements of rank {} are wrong", job.rank());
    Ok(seconds)
}

/// `into` has room for two blocks.
fn move_blocks(
    endpoint: &mut Endpoint,
    test: Test,
    root: usize,
    from: impl Source<u64>,
    into: &mut [u64],
) -> ferroce_fabric::Result<()> {
    match test {
        Test::Allgather => endpoint.allgather(from, into),
        Test::AllToAll => endpoint.all_to_all(from, into),
        Test::Gather => endpoint.gather(root, from, into),
        _ => endpoint.scatter(root, from, into.split_at_mut(into.len() / 2).0),
    }
}

/// Each step checks the first element that has come from the peer, which is the step's number. One more
/// step, on fresh buffers, checks every element.
fn collective(job: &Job, endpoint: &mut Endpoint, options: &Options) -> Result<f64> {
    let ((len, count), test, rank) = (options.work()?, options.test, endpoint.rank());
    let (peer, has_two_blocks) = (1 - rank, matches!(test, Test::AllToAll | Test::Scatter));
    let values = |rank: usize| Vec::from_iter((1..=2 * len).map(|i| (2 * len * rank + i) as u64));
    // Where the block for the peer starts, and where the peer's block arrives.
    let sent = if has_two_blocks { peer * len } else { 0 };
    let arrived = if test == Test::Scatter { 0 } else { peer * len };
    let receives = |root| match test {
        Test::Gather | Test::Reduce => root == rank,
        Test::Scatter => root == peer,
        _ => true,
    };
    // Without `--slices`, the source is this array. A reduction is in place, and so always on a slice.
    let array = (!options.slices).then(|| job.array(2 * len)).transpose()?;
    ensure!(array.is_none() || test != Test::Reduce, "a reduction needs --slices");
    let sent_len = if has_two_blocks { 2 * len } else { len };
    let mut call = |root, from: &mut [u64], into: &mut [u64]| match &array {
        Some(array) => {
            array.write(sent, &from[sent..=sent]);
            move_blocks(endpoint, test, root, array.part(..sent_len), into)
        }
        None if test == Test::Reduce => endpoint.reduce(root, &mut from[..len], Op::Sum),
        None => move_blocks(endpoint, test, root, &from[..sent_len], into),
    };
    array.iter().for_each(|array| array.write(0, &values(rank)));
    let (mut from, mut into) = (values(rank), vec![0; 2 * len]);
    let seconds = typical(count, |step| {
        let (root, stamp) = (step % 2, step as u64 + 1);
        from[sent] = stamp;
        call(root, &mut from, &mut into).unwrap();
        let has_arrived =
            if test == Test::Reduce { from[0] == 2 * stamp } else { into[arrived] == stamp };
        assert!(has_arrived || !receives(root), "step {step} has not arrived");
    });
    for root in 0..2 {
        let (mut from, mut into) = (values(rank), vec![0; 2 * len]);
        call(root, &mut from, &mut into)?;
        let block =
            |from: usize| values(from)[usize::from(has_two_blocks) * rank * len..][..len].to_vec();
        let is_right = match test {
            Test::Scatter => into[..len] == block(root),
            _ if !receives(root) => from == values(rank),
            Test::Reduce => (0..len).all(|index| from[index] == 2 * (index + 1 + len) as u64),
            _ => into == [block(0), block(1)].concat(),
        };
        ensure!(is_right, "the elements of rank {rank} are wrong");
    }
    Ok(seconds)
}

fn puts(job: &Job, endpoint: &mut Endpoint) -> Result<f64> {
    const COUNT: usize = 3_000_000;
    let (window, start) = (endpoint.window::<u64>(1024)?, Barrier::new(job.endpoints()));
    if job.rank() == 1 {
        endpoint.barrier()?;
        for index in 0..job.endpoints() {
            let found = window.local().get(512 * index) as usize;
            ensure!(found == with_warm_up(COUNT), "thread {index} has left {found} in the window");
        }
        return Ok(0.0);
    }
    let work = |endpoint: &mut Endpoint| {
        let at = window.at(1, 512 * endpoint.index());
        pin(endpoint.index());
        endpoint.put(&[0], at).unwrap().wait().unwrap();
        start.wait();
        // The window is mapped from the second put on, so the last put lands last.
        let seconds = typical(COUNT, |index| _ = endpoint.put(&[index as u64 + 1], at).unwrap());
        endpoint.flush(&window, 1).unwrap();
        seconds
    };
    let slowest = thread::scope(|scope| {
        let spawn = |index| scope.spawn(move || work(&mut job.endpoint(index).unwrap()));
        let others: Vec<_> = (1..job.endpoints()).map(spawn).collect();
        let own = work(endpoint);
        others.into_iter().map(|other| other.join().unwrap()).fold(own, f64::max)
    });
    endpoint.barrier()?;
    Ok(slowest / job.endpoints() as f64)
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
