//! Runs one contender once, on CPUs 0 and 1, and parses its result.

use crate::floors;
use crate::hosts::{self, Namespace};
use crate::routed::{Flow, Route};
use anyhow::{Context, Result, ensure};
use ferroce_benches::three_digits;
use serde_json::Value;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unit {
    /// The mean, in nanoseconds.
    Latency,
    /// Messages a second.
    Rate,
    /// Bytes a second.
    Bandwidth,
    Bytes,
    /// A quotient of two amounts.
    Factor,
}

impl Unit {
    /// Formats a figure with three significant digits.
    pub(crate) fn show(self, figure: f64) -> String {
        let (scale, name) = match self {
            Self::Latency if figure >= 1e6 => (1e6, "ms"),
            Self::Latency if figure >= 1e3 => (1e3, "µs"),
            Self::Latency => (1.0, "ns"),
            Self::Rate => (1e6, "M/s"),
            Self::Bandwidth if figure < 0.2e9 => (1e6, "MB/s"),
            Self::Bandwidth => (1e9, "GB/s"),
            Self::Bytes => (1e3, "kB"),
            Self::Factor => return three_digits(figure),
        };
        format!("{} {name}", three_digits(figure / scale))
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Contender {
    /// `ferroce bench` with these arguments.
    Ferroce(&'static str),
    /// `ferroce bench` on heap memory, with `process_vm_writev` and `process_vm_readv` forbidden.
    Sandboxed(&'static str),
    /// `ferroce bench`, while `ferroce top` takes ten samples a second.
    Watched(&'static str),
    /// `ferroce bench` between two hosts: the link, and the other arguments.
    Across(&'static str, &'static str),
    /// A flow between two hosts, through a router.
    Routed(Route, Flow),
    /// The arguments of `time_scale`.
    Scale(&'static str),
    /// The arguments of `time_transfer`.
    Transfer(&'static str),
    /// Mooncake's engine on the same blocks: the direction, and the number of devices.
    Mooncake(&'static str, u32),
    /// `memcpy` of this many bytes.
    Memcpy(usize),
    /// The arguments of `ucx_perftest`.
    Ucx(&'static str),
    /// The arguments of `ucx_perftest`, over TCP on loopback.
    UcxTcp(&'static str),
    /// A perftest program and its arguments, under `ferroce run`.
    Perftest(&'static str),
    /// The same, with `--check`.
    CheckedPerftest(&'static str),
    /// The sum of two such pairs of processes at once, on any core, without the shortcuts that are named first.
    PerftestPairs(&'static str, &'static str),
    /// The arguments of `time_fabric`.
    Fabric(&'static str),
    /// The arguments of `mpi`, which are those of `time_fabric`.
    Mpi(&'static str),
    Floor(fn() -> f64),
}

impl Contender {
    pub(crate) fn needs_root(self) -> bool {
        matches!(self, Self::Across(..) | Self::Routed(..))
    }

    pub(crate) fn run(self, unit: Unit) -> Result<f64> {
        match self {
            Self::Ferroce(arguments) => ferroce(arguments, unit),
            Self::Sandboxed(arguments) => {
                let sandboxed = thread::spawn(move || {
                    crate::sandbox::forbid_process_vm();
                    through_the_ring(arguments, unit)
                });
                sandboxed.join().expect("it does not panic")
            }
            Self::Watched(arguments) => {
                let mut top = Command::new(sibling_program("ferroce")?);
                let mut top =
                    top.args(["top", "--json", "-i", "100ms"]).stdout(Stdio::null()).spawn()?;
                let figure = ferroce(arguments, unit);
                ensure!(top.try_wait()?.is_none(), "`ferroce top` has ended before the benchmark");
                top.kill().and_then(|()| top.wait())?;
                figure
            }
            Self::Across(link, arguments) => {
                figure(&bench_across(&hosts::JOINED, ["veth", "192.0.2.2"], link, arguments)?, unit)
            }
            Self::Routed(route, flow) => route.measure(flow),
            Self::Scale(arguments) => time_per_operation(
                &mut Command::new(sibling_program("time_scale")?),
                arguments,
                Unit::Latency,
            ),
            Self::Transfer(arguments) => crate::transfers::ferroce(arguments),
            Self::Mooncake(direction, devices) => crate::transfers::mooncake(direction, devices),
            Self::Memcpy(bytes) => Ok(floors::memcpy(bytes)),
            Self::Ucx(arguments) => ucx("sm,self", arguments, unit),
            Self::UcxTcp(arguments) => ucx("tcp", arguments, unit),
            Self::Perftest(arguments) => perftest(&[], PINNED, arguments, unit),
            Self::CheckedPerftest(arguments) => {
                perftest(&[("FERROCE_CHECK", "1")], PINNED, arguments, unit)
            }
            Self::PerftestPairs(without, arguments) => thread::scope(|scope| {
                let pair = |port| {
                    let (variables, arguments) = (
                        [("FERROCE_TEST_SHORTCUTS_OFF", without)],
                        format!("{arguments} -p {port}"),
                    );
                    scope.spawn(move || perftest(&variables, ["0,1"; 2], &arguments, unit))
                };
                [18515, 18516]
                    .map(pair)
                    .into_iter()
                    .map(|pair| pair.join().expect("it does not panic"))
                    .sum()
            }),
            Self::Fabric(arguments) => time_per_operation(
                &mut Command::new(sibling_program("time_fabric")?),
                arguments,
                unit,
            ),
            Self::Mpi(arguments) => {
                let mut command = Command::new("mpirun");
                command.args(
                    "--allow-run-as-root -np 2 --bind-to core --mca oob_tcp_if_include lo"
                        .split(' '),
                );
                command.args("--mca pml ob1 --mca btl self,vader --mca osc sm".split(' '));
                time_per_operation(command.arg(sibling_program("mpi")?), arguments, unit)
            }
            Self::Floor(floor) => Ok(floor()),
        }
    }
}

pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output =
        command.stderr(Stdio::inherit()).output().with_context(|| format!("{command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

pub(crate) fn sibling_program(program: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(program))
}

/// Runs a program that prints the nanoseconds per operation.
fn time_per_operation(command: &mut Command, arguments: &str, unit: Unit) -> Result<f64> {
    let nanoseconds: f64 = output(command.args(arguments.split(' ')))?.trim().parse()?;
    Ok(if unit == Unit::Latency { nanoseconds } else { 1e9 / nanoseconds })
}

fn ferroce(arguments: &str, unit: Unit) -> Result<f64> {
    figure(&bench(arguments)?, unit)
}

/// Runs on heap memory, and checks that the soft NIC reached the other process's memory through the ring.
fn through_the_ring(arguments: &str, unit: Unit) -> Result<f64> {
    let report = bench(&format!("{arguments} --memory heap"))?;
    ensure!(report["path"] == "ring", "{arguments} took the path {}", report["path"]);
    figure(&report, unit)
}

/// Runs `ferroce bench`, which fails unless the right bytes arrived, and returns its JSON.
fn bench(arguments: &str) -> Result<Value> {
    let mut command = Command::new(sibling_program("ferroce")?);
    command.args(["bench", "--json"]).args(arguments.split(' '));
    command.args((!arguments.contains("--cpus")).then_some("--cpus=0,1"));
    command.args((!arguments.contains("-D") && !arguments.contains("-n")).then_some("-D0.3"));
    Ok(serde_json::from_str(&output(&mut command)?)?)
}

pub(crate) fn figure(report: &Value, unit: Unit) -> Result<f64> {
    let field = match unit {
        Unit::Latency => &report["latency_ns"]["mean"],
        Unit::Rate => &report["messages_per_second"],
        Unit::Bandwidth | Unit::Bytes | Unit::Factor => &report["bytes_per_second"],
    };
    field.as_f64().context("the report lacks the figure")
}

/// Waits for a server to exit. If the client has failed, the server is killed first.
pub(crate) fn finish<T>(mut server: Child, client: Result<T>) -> Result<T> {
    if client.is_err() {
        server.kill()?;
    }
    let status = server.wait()?;
    let figure = client?;
    ensure!(status.success(), "the server has ended with {status}");
    Ok(figure)
}

/// Runs `ferroce bench` from the first of `hosts` to the second.
pub(crate) fn bench_across(
    hosts: &[Namespace; 2],
    [near, far]: [&str; 2],
    link: &str,
    arguments: &str,
) -> Result<Value> {
    let mut server = Command::new(sibling_program("ferroce")?);
    server.args(["bench", "--server", "--cpus", "0,1", "--addr", far, "--link", link]);
    let mut server = hosts[1].run(|| server.stderr(Stdio::piped()).spawn())?;
    // The server prints its first line once it listens.
    let mut server_output = BufReader::new(server.stderr.take().context("no pipe")?);
    server_output.read_line(&mut String::new())?;
    let arguments = format!("{arguments} --link {link} --addr {near} {far}");
    finish(server, hosts[0].run(|| bench(&arguments)))
}

fn ucx(transports: &str, arguments: &str, unit: Unit) -> Result<f64> {
    let perftest = |cpu| {
        let mut command = Command::new("stdbuf");
        command.args(["-oL", "ucx_perftest", "-f", "-v", "-c", cpu]).args(arguments.split(' '));
        command
            .env("UCX_TLS", transports)
            .env("UCX_NET_DEVICES", "lo")
            .env("UCX_LOG_LEVEL", "error");
        command
    };
    let mut server = perftest("1").stdout(Stdio::piped()).spawn()?;
    // The server prints its first line once it listens.
    let mut server_output = BufReader::new(server.stdout.take().context("no pipe")?);
    server_output.read_line(&mut String::new())?;
    let table = finish(server, output(perftest("0").arg("127.0.0.1")))?;
    let [values, names] = [0, 1].map(|back| table.lines().nth_back(back).unwrap_or_default());
    let (column, scale) = match unit {
        Unit::Latency => ("overall_lat", 1e3),
        Unit::Rate => ("overall_mr", 1.0),
        Unit::Bandwidth | Unit::Bytes | Unit::Factor => ("overall_bw", f64::from(1 << 20)),
    };
    let found = names.split(',').zip(values.split(',')).find(|(name, _)| *name == column);
    Ok(found.with_context(|| format!("no {column} in {table:?}"))?.1.trim().parse::<f64>()? * scale)
}

/// The CPUs of a client and of its server.
const PINNED: [&str; 2] = ["0", "1"];

/// Runs perftest, and returns the mean latency, rate or bandwidth.
fn perftest(
    variables: &[(&str, &str)],
    cpus: [&str; 2],
    arguments: &str,
    unit: Unit,
) -> Result<f64> {
    let ferroce = sibling_program("ferroce")?;
    let command = |cpu| {
        let mut command = Command::new(&ferroce);
        command.args(["run", "--quiet", "--", "taskset", "-c", cpu, "stdbuf", "-oL"]);
        command.envs(variables.iter().copied());
        command.args(arguments.split(' ')).arg("-F");
        command
    };
    let mut server = command(cpus[1]).stdout(Stdio::piped()).spawn()?;
    // The server prints "Waiting" just before it listens.
    let mut server_output = BufReader::new(server.stdout.take().context("no pipe")?).lines();
    server_output.find(|line| line.as_ref().is_ok_and(|line| line.contains("Waiting")));
    thread::sleep(Duration::from_millis(50));
    let table = finish(server, output(command(cpus[0]).arg("127.0.0.1")))?;
    // perftest's MB is a MiB.
    let (column, scale) = match unit {
        Unit::Latency => (5, 1e3),
        Unit::Rate => (4, 1e6),
        _ => (3, f64::from(1 << 20)),
    };
    let values = table.lines().skip_while(|line| !line.contains("#bytes")).nth(1);
    let mean = values.and_then(|line| line.split_whitespace().nth(column));
    Ok(mean.with_context(|| format!("no mean in {table:?}"))?.parse::<f64>()? * scale)
}
