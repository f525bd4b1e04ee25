//! The flags of `ferroce bench`, and the plans that they stand for.

use super::plan::{Connection, Length, MemoryKind, Plan, Test, Verb};
use crate::device_flags::DeviceFlags;
use crate::units;
use clap::{Args, value_parser};
use ferroce::{Device, Mtu};
use std::time::Duration;

/// The tests that run when none is named, as (verb, is a latency test, bytes).
const OVERVIEW: [(Verb, bool, u32); 9] = [
    (Verb::Send, true, 8),
    (Verb::Write, true, 8),
    (Verb::Read, true, 8),
    (Verb::Atomic, true, 8),
    (Verb::Send, false, 8),
    (Verb::Write, false, 8),
    (Verb::Send, false, 1 << 20),
    (Verb::Write, false, 1 << 20),
    (Verb::Read, false, 1 << 20),
];

const EXAMPLES: &str = "\
Examples:
  ferroce bench                              a short table, between two processes on this host
  ferroce bench write-bw -a --memory heap    every size, on memory that the program registers
  ferroce bench --server                     on node7, and then on this host:
  ferroce bench send-lat node7

The exit status is 1 if a test fails or moves the wrong bytes.";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Options {
    /// send-lat, write-lat, read-lat, atomic-lat, or the same with -bw [default: a short table]
    test: Option<String>,
    /// The host where `ferroce bench --server` waits [default: start a second process here]
    host: Option<String>,
    /// Wait for one client, and run the tests that it asks for
    #[arg(long)]
    server: bool,
    /// The server's TCP port
    #[arg(short, long, default_value_t = 18515)]
    pub(super) port: u16,
    /// Be the second process: serve the socket on standard input
    #[arg(long, hide = true)]
    second: bool,

    /// Connect through the connection manager (a listener), as iWARP always does
    #[arg(short = 'R', long, alias = "rdma_cm")]
    rdma_cm: bool,
    /// Pin the client to CPU A and the server to CPU B
    #[arg(long, value_name = "A,B", value_parser = parse_cpus)]
    pub(super) cpus: Option<[usize; 2]>,
    /// The kind of memory that holds the messages
    #[arg(long, default_value = "shared", ignore_case = true)]
    memory: MemoryKind,
    /// Print one JSON object for each result
    #[arg(long)]
    pub(super) json: bool,

    /// The message size, such as 8, 4K or 1M [default: 8 for latency, 64K for bandwidth]
    #[arg(short, long, value_parser = parse_size)]
    size: Option<u32>,
    /// Run every power of two from 2 B to 8 MiB
    #[arg(short, long, conflicts_with = "size")]
    all: bool,
    /// Messages on each queue pair [default: as many as fit in 1 s, or in 0.2 s for each row of a table]
    #[arg(short = 'n', long, alias = "iters", value_parser = value_parser!(u64).range(1..=1 << 40))]
    iterations: Option<u64>,
    /// Run each test for this long, instead of for a number of messages
    #[arg(short = 'D', long, value_name = "SECONDS", conflicts_with = "iterations", value_parser = parse_seconds)]
    duration: Option<Duration>,
    /// Queue pairs, for bandwidth tests
    #[arg(short, long = "qp", value_name = "COUNT", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1 << 16))]
    qps: u32,
    /// Requests in flight on each queue pair, for bandwidth tests
    #[arg(short, long, value_name = "COUNT", default_value_t = 128, value_parser = value_parser!(u32).range(1..=1 << 16))]
    tx_depth: u32,
    /// Requests in each post, for bandwidth tests [default: 32]
    #[arg(short = 'l', long, alias = "post_list", value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    post_list: Option<u32>,
    /// Signal one request in this many, for bandwidth tests
    #[arg(short = 'Q', long, value_name = "COUNT", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    cq_mod: u32,
    /// The path MTU [default: the port's]
    #[arg(short, long, value_parser = parse_mtu)]
    mtu: Option<u32>,
    /// The transport
    #[arg(short, long, default_value = "RC", ignore_case = true)]
    connection: Connection,
    /// Send messages of up to this size inline [default: 64]
    #[arg(short = 'I', long, alias = "inline_size", value_name = "SIZE", value_parser = parse_size)]
    inline_size: Option<u32>,
    /// Have both sides post, for bandwidth tests
    #[arg(short, long)]
    bidirectional: bool,
    /// Sleep on the completion queue instead of polling it
    #[arg(short, long)]
    events: bool,

    #[command(flatten)]
    pub(super) device: DeviceFlags,
}

fn parse_size(text: &str) -> Result<u32, String> {
    match units::parse_bytes(text)? {
        bytes @ ..=0x8000_0000 => Ok(bytes as u32),
        _ => Err("a message can be at most 2 GiB".to_owned()),
    }
}

fn parse_mtu(text: &str) -> Result<u32, String> {
    let mtu = Mtu::from_bytes(parse_size(text)?).ok_or("use 256, 512, 1024, 2048 or 4096")?;
    Ok(mtu.bytes())
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().trim_end_matches('s').parse().ok();
    (seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
        .filter(|duration| !duration.is_zero())
        .ok_or("write a number of seconds above 0, such as 5 or 0.5")
}

fn parse_cpus(text: &str) -> Result<[usize; 2], &'static str> {
    let cpus: Result<Vec<_>, _> = text.split(',').map(|cpu| cpu.trim().parse()).collect();
    cpus.ok().and_then(|cpus| cpus.try_into().ok()).ok_or("write two CPU numbers, such as 0,1")
}

/// The role of this process.
#[derive(Debug)]
pub(crate) enum Role {
    Measure(Measurements),
    Serve,
    ServeParent,
}

#[derive(Debug)]
pub(crate) struct Measurements {
    pub(super) host: Option<String>,
    pub(super) plans: Vec<Plan>,
    /// Whether the user named the test. If so, a device that cannot run the test is an error.
    pub(super) named: bool,
}

impl Options {
    pub(crate) fn role(&self) -> Result<Role, String> {
        let (test, host) = self.test_and_host()?;
        match (self.server, host) {
            _ if self.second => Ok(Role::ServeParent),
            (true, Some(host)) => Err(format!("--server takes no HOST, and {host:?} is no test")),
            (true, None) => Ok(Role::Serve),
            (false, host) => {
                let (host, plans) = (host.map(str::to_owned), self.plans(test)?);
                Ok(Role::Measure(Measurements { host, plans, named: test.is_some() }))
            }
        }
    }

    /// Interprets the positional arguments. A single word is a host, unless it looks like a
    /// misspelt test.
    fn test_and_host(&self) -> Result<(Option<Test>, Option<&str>), String> {
        let Some(word) = self.test.as_deref().map(str::trim) else { return Ok((None, None)) };
        let name = word.to_ascii_lowercase().replace('_', "-");
        let name = name.trim_start_matches("ib-");
        if let Some(test) = Test::all().find(|test| test.to_string() == name) {
            return Ok((Some(test), self.host.as_deref().map(str::trim)));
        }
        let names: Vec<_> = Test::all().map(|test| test.to_string()).collect();
        let parts = || names.iter().flat_map(|name| name.split('-'));
        if self.host.is_some() || name.split('-').any(|part| parts().any(|known| known == part)) {
            return Err(format!("{word:?} is no test; use one of {}", names.join(", ")));
        }
        Ok((None, Some(word)))
    }

    fn plans(&self, test: Option<Test>) -> Result<Vec<Plan>, String> {
        let post_list = self.post_list.unwrap_or(self.tx_depth.min(32));
        if post_list > self.tx_depth {
            return Err(format!("-l {post_list} is above the depth; add -t {post_list}"));
        }
        // A run of unsignaled requests must leave room for a post, and stay within half of the queue.
        let depth = self.cq_mod.saturating_add(self.cq_mod.max(post_list));
        if self.cq_mod > 1 && depth > self.tx_depth {
            return Err(format!("-Q {} needs a deeper queue; add -t {depth}", self.cq_mod));
        }
        if self.rdma_cm && (self.connection != Connection::Rc || self.mtu.is_some()) {
            return Err(
                "-R makes RC connections with the path's MTU; leave out -c and -m".to_owned()
            );
        }
        let mut rows: Vec<(Test, u32)> = match test {
            Some(test) => {
                self.check(test)?;
                self.sizes(test).into_iter().map(|bytes| (test, bytes)).collect()
            }
            None if self.all || self.size.is_some() => Test::all()
                .flat_map(|test| self.sizes(test).into_iter().map(move |bytes| (test, bytes)))
                .collect(),
            None => OVERVIEW.map(|(verb, latency, bytes)| (Test { verb, latency }, bytes)).into(),
        };
        rows.retain(|(test, _)| self.check(*test).is_ok());
        if rows.is_empty() {
            return Err("no test takes these flags together".to_owned());
        }
        let default_duration = Duration::from_millis(if rows.len() == 1 { 1000 } else { 200 });
        let length = (self.iterations.map(Length::Iterations))
            .unwrap_or(Length::Time(self.duration.unwrap_or(default_duration)));
        let plan = |(test, bytes)| Plan {
            test,
            bytes,
            length,
            memory: self.memory,
            connection: self.connection,
            qps: self.qps,
            tx_depth: self.tx_depth,
            post_list: if test.latency { 1 } else { post_list },
            cq_mod: self.cq_mod,
            mtu: self.mtu,
            inline_bytes: self.inline_size,
            bidirectional: self.bidirectional,
            events: self.events,
            rdma_cm: self.rdma_cm,
            seed: fastrand::u64(..),
        };
        Ok(rows.into_iter().map(plan).collect())
    }

    fn sizes(&self, test: Test) -> Vec<u32> {
        match self.size {
            _ if test.verb == Verb::Atomic => vec![8],
            Some(bytes) => vec![bytes],
            None if self.all => (1..=23).map(|bits| 1 << bits).collect(),
            None if test.latency => vec![8],
            None => vec![64 << 10],
        }
    }

    /// Whether the user left the size open, so that a datagram test may reduce the size to the MTU.
    pub(super) fn has_default_sizes(&self) -> bool {
        self.size.is_none()
    }

    fn check(&self, test: Test) -> Result<(), String> {
        let watches_memory = test == Test { verb: Verb::Write, latency: true };
        let mistake = match test.verb {
            verb if !self.connection.carries(verb) => "needs another transport; use -c RC",
            Verb::Atomic if self.size.is_some_and(|bytes| bytes != 8) => "always moves 8 bytes",
            _ if test.latency && self.qps > 1 => "uses one queue pair; -q is for bandwidth tests",
            _ if test.latency && self.bidirectional => "has one direction; -b is for bandwidth",
            _ if test.latency && self.post_list > Some(1) => {
                "posts one request at a time; -l is for bandwidth"
            }
            _ if test.latency && self.cq_mod > 1 => "waits for each message; -Q is for bandwidth",
            _ if watches_memory && self.events => {
                "watches memory for the peer's write, so -e has nothing to sleep on"
            }
            _ if watches_memory && self.size == Some(0) => "needs a byte to watch; use -s 1",
            Verb::Write if self.connection == Connection::Uc && self.size == Some(0) => {
                "of 0 bytes leaves nothing to check on UC; use -s 1"
            }
            _ => return Ok(()),
        };
        Err(format!("{test} {mistake}"))
    }

    pub(super) fn open_device(&self) -> ferroce::Result<Device> {
        // Only the first process writes the capture, which has both directions.
        let mut flags = self.device.clone();
        flags.network.pcap.take_if(|_| self.second);
        flags.builder().open()
    }
}
