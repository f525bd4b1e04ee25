//! Measures what many queue pairs, many regions and long requests cost, between two processes on CPUs 0 and 1, and prints
//! one figure. `compare` runs it.

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use ferroce::{Access, CompletionQueue, Device, ProtectionDomain, QueuePair, RemoteSlice, Request};
use ferroce_benches::{pin, typical};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Test {
    /// Nanoseconds for half the round trip of an 8 B send, on the last of the queue pairs
    Latency,
    /// The resident bytes that each connected queue pair adds
    Resident,
    /// The same, after each queue pair has carried a message each way
    Used,
    /// Nanoseconds to create and connect all queue pairs, and to carry those messages
    Connect,
    /// Nanoseconds for a read of 1 GiB, from heap memory into heap memory
    LongRead,
    /// Nanoseconds for the longest post or poll during that read
    LongestCall,
}

#[derive(Debug, Parser)]
struct Options {
    test: Test,
    /// Queue pairs on each side, all on one completion queue
    #[arg(long, default_value_t = 1)]
    qps: usize,
    /// Regions on each side. The last region receives the messages
    #[arg(long, default_value_t = 1)]
    regions: usize,
    #[arg(long, hide = true)]
    second: bool,
}

struct Side {
    pd: ProtectionDomain,
    cq: CompletionQueue,
    socket: BufReader<UnixStream>,
    is_first: bool,
}

impl Side {
    fn swap(&mut self, ours: &str) -> Result<String> {
        let mut theirs = String::new();
        if !self.is_first {
            self.socket.read_line(&mut theirs)?;
        }
        self.socket.get_mut().write_all(format!("{ours}\n").as_bytes())?;
        if self.is_first {
            self.socket.read_line(&mut theirs)?;
        }
        ensure!(!theirs.is_empty(), "the other side has ended");
        Ok(theirs)
    }

    fn connect(&mut self, count: usize, is_used: bool) -> Result<Vec<QueuePair>> {
        let qps = (0..count).map(|_| self.pd.queue_pair(&self.cq).build());
        let mut qps = qps.collect::<Result<Vec<_>, _>>()?;
        let ours: Vec<_> = qps.iter().map(|qp| qp.address().to_string()).collect();
        for (qp, theirs) in qps.iter_mut().zip(self.swap(&ours.join(" "))?.split_whitespace()) {
            qp.connect(&theirs.parse()?)?;
        }
        if !is_used {
            return Ok(qps);
        }
        qps.iter_mut().try_for_each(|qp| qp.receive(0, ()))?;
        self.swap("")?;
        qps.iter_mut().try_for_each(|qp| qp.post(Request::send(())))?;
        (0..2 * count).try_for_each(|_| self.cq.next(TIMEOUT)?.check())?;
        self.swap("")?;
        Ok(qps)
    }

    fn latency(&mut self, qp: &mut QueuePair, regions: usize) -> Result<f64> {
        let regions = (0..regions).map(|_| self.pd.register(vec![0; 8 << 3]));
        let mut regions = regions.collect::<Result<Vec<_>, _>>()?;
        let mut last = regions.pop().context("it needs a region")?;
        (0..8).rev().try_for_each(|part| qp.receive(0, last.split_off(part << 3)))?;
        self.swap("")?;
        let send = |qp: &mut QueuePair| {
            qp.post(Request::send(&[0; 8]).unsignaled()).expect("there is room")
        };
        if self.is_first {
            send(qp);
        }
        let trip = typical(1_000_000, |_| {
            let message = loop {
                let polled = self.cq.poll().expect("it has room").next();
                if let Some(message) = polled.filter(|one| one.operation().is_receive()) {
                    break message;
                }
            };
            send(qp);
            message.check().expect("it has come whole");
            qp.receive(0, message.into_memory()).expect("there is room");
        });
        self.swap("")?;
        // Leak the regions: dropping each would visit every queue.
        std::mem::forget(regions);
        Ok(trip * 1e9 / 2.0)
    }

    /// Returns the time of the whole read, and of the longest call.
    fn long_read(&mut self, qp: &mut QueuePair) -> Result<[Duration; 2]> {
        const BYTES: usize = 1 << 30;
        let memory =
            self.pd
                .expose(Access::REMOTE_READ)
                .register(vec![1 + u8::from(self.is_first); BYTES])?;
        let theirs = self.swap(&serde_json::to_string(&memory.remote().to_bytes())?)?;
        let (start, remote) =
            (Instant::now(), RemoteSlice::from_bytes(serde_json::from_str(&theirs)?));
        let mut times = [Duration::ZERO; 2];
        if self.is_first {
            qp.post(Request::read(memory.clone(), remote))?;
            let mut done = None;
            while done.is_none() {
                let now = start.elapsed();
                times = [now, times[1].max(now - times[0])];
                done = self.cq.poll()?.next();
            }
            done.context("it has completed")?.check()?;
            ensure!(memory.to_vec().iter().all(|byte| *byte == 1), "the read has not arrived");
        }
        self.swap("").map(|_| times)
    }
}

fn resident_bytes() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/smaps_rollup")?;
    // A page that both sides map counts half for each.
    let line = status.lines().find_map(|line| line.strip_prefix("Pss:")).context("no Pss")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0)
}

fn measure(options: &Options, socket: UnixStream) -> Result<f64> {
    let device = Device::builder().device("soft0").open()?;
    pin(options.second.into());
    let (pd, cq) = (device.protection_domain()?, device.completion_queue(1 << 22)?);
    let mut side = Side { pd, cq, socket: BufReader::new(socket), is_first: !options.second };
    // Leave out the first connection, which includes the two processes finding each other.
    drop(side.connect(1, true)?);
    let (before, start) = (resident_bytes()?, Instant::now());
    let mut qps = side.connect(options.qps, options.test != Test::Resident)?;
    let figure = match options.test {
        Test::Connect => start.elapsed().as_nanos() as f64,
        Test::Resident | Test::Used => (resident_bytes()? - before) / options.qps as f64,
        Test::LongRead => side.long_read(&mut qps[0])?[0].as_nanos() as f64,
        Test::LongestCall => side.long_read(&mut qps[0])?[1].as_nanos() as f64,
        Test::Latency => side.latency(qps.last_mut().context("it needs one")?, options.regions)?,
    };
    side.swap("").map(|_| figure)
}

fn main() -> Result<()> {
    let options = Options::parse();
    if options.second {
        return measure(&options, io::stdin().as_fd().try_clone_to_owned()?.into()).map(drop);
    }
    let (ours, theirs) = UnixStream::pair()?;
    let mut second = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .arg("--second")
        .stdin(OwnedFd::from(theirs))
        .spawn()?;
    println!("{}", measure(&options, ours)?);
    ensure!(second.wait()?.success(), "the second process has failed");
    Ok(())
}
