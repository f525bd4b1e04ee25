//! Runs one contender once, on CPUs 0 and 1, and reads its figure.

use crate::{floors, hosts};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unit {
    /// Nanoseconds, the mean.
    Latency,
    /// Messages a second.
    Rate,
    /// Bytes a second.
    Bandwidth,
    Bytes,
}

impl Unit {
    pub(crate) fn show(self, figure: f64) -> String {
        match self {
            Self::Latency if figure >= 1e6 => format!("{:.1} ms", figure / 1e6),
            Self::Latency if figure >= 1e4 => format!("{:.1} µs", figure / 1e3),
            Self::Latency => format!("{figure:.0} ns"),
            Self::Rate => format!("{:.2} M/s", figure / 1e6),
            Self::Bandwidth => format!("{:.2} GB/s", figure / 1e9),
            Self::Bytes => format!("{:.1} KiB", figure / 1024.0),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Contender {
    /// The arguments of `ferroce bench`.
    Ferroce(&'static str),
    /// The same, with `process_vm_writev` forbidden.
    Sandboxed(&'static str),
    /// The same, while `ferroce top` takes ten samples a second.
    Watched(&'static str),
    /// A link, and the arguments for a run on it between two hosts.
    Across(&'static str, &'static str),
    /// The arguments of `time_scale`.
    Scale(&'static str),
    /// The size of the messages of libfabric's `fi_pingpong`, over shared memory.
    Libfabric(&'static str),
    /// A size.
    Memcpy(usize),
    /// The arguments of `ucx_perftest`.
    Ucx(&'static str),
    /// The same, over TCP on loopback.
    UcxTcp(&'static str),
    /// A perftest program and its arguments, under `ferroce run`.
    Perftest(&'static str),
    /// The arguments of `time_fabric`.
    Fabric(&'static str),
    /// Open MPI's one-sided components, and the arguments of `mpi`.
    Mpi(&'static str, &'static str),
    Floor(fn() -> f64),
}

impl Contender {
    pub(crate) fn run(self, unit: Unit) -> Result<f64> {
        match self {
            Self::Ferroce(arguments) => ferroce(arguments, unit),
            Self::Sandboxed(arguments) => {
                let sandboxed = thread::spawn(move || {
                    crate::sandbox::forbid_process_vm();
                    ferroce(arguments, unit)
                });
                sandboxed.join().expect("it does not panic")
            }
            Self::Watched(arguments) => {
                let mut top = Command::new(beside("ferroce")?);
                let mut top =
                    top.args(["top", "--json", "-i", "100ms"]).stdout(Stdio::null()).spawn()?;
                let figure = ferroce(arguments, unit);
                top.kill().and_then(|()| top.wait())?;
                figure
            }
            Self::Across(link, arguments) => across(link, arguments, unit),
            Self::Scale(arguments) => {
                each_time(&mut Command::new(beside("time_scale")?), arguments, Unit::Latency)
            }
            Self::Libfabric(bytes) => libfabric(bytes),
            Self::Memcpy(bytes) => Ok(floors::memcpy(bytes)),
            Self::Ucx(arguments) => ucx("sm,self", arguments, unit),
            Self::UcxTcp(arguments) => ucx("tcp", arguments, unit),
            Self::Perftest(arguments) => perftest(arguments),
            Self::Fabric(arguments) => {
                each_time(&mut Command::new(beside("time_fabric")?), arguments, unit)
            }
            Self::Mpi(osc, arguments) => {
                let mut command = Command::new("mpirun");
                command.args(
                    "--allow-run-as-root -np 2 --bind-to core --mca oob_tcp_if_include lo"
                        .split(' '),
                );
                command.args("--mca pml ob1 --mca btl self,vader --mca osc".split(' ')).arg(osc);
                each_time(command.arg(beside("mpi")?), arguments, unit)
            }
            Self::Floor(floor) => Ok(floor()),
        }
    }
}

fn output(command: &mut Command) -> Result<String> {
    let output =
        command.stderr(Stdio::inherit()).output().with_context(|| format!("{command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

fn beside(program: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(program))
}

/// Runs a program that prints the nanoseconds for each time.
fn each_time(command: &mut Command, arguments: &str, unit: Unit) -> Result<f64> {
    let nanoseconds: f64 = output(command.args(arguments.split(' ')))?.trim().parse()?;
    Ok(if unit == Unit::Latency { nanoseconds } else { 1e9 / nanoseconds })
}

fn ferroce(arguments: &str, unit: Unit) -> Result<f64> {
    let mut command = Command::new(beside("ferroce")?);
    command.args("bench --json --cpus 0,1".split(' ').chain(arguments.split(' ')));
    command.args((!arguments.contains("-D")).then_some("-D0.3"));
    let report: Value = serde_json::from_str(&output(&mut command)?)?;
    let field = match unit {
        Unit::Latency => &report["latency_ns"]["mean"],
        Unit::Rate => &report["messages_per_second"],
        Unit::Bandwidth | Unit::Bytes => &report["bytes_per_second"],
    };
    field.as_f64().context("the report lacks the figure")
}

/// Waits for a server, which is ended if its client has failed.
fn finish<T>(mut server: Child, client: Result<T>) -> Result<T> {
    if client.is_err() {
        server.kill()?;
    }
    server.wait()?;
    client
}

fn across(link: &str, arguments: &str, unit: Unit) -> Result<f64> {
    let mut server = Command::new(beside("ferroce")?);
    server.args("bench --server --cpus 0,1 --addr 192.0.2.2 --link".split(' ')).arg(link);
    let mut server = hosts::on(1, || server.stderr(Stdio::piped()).spawn())?;
    // Its first line says that it listens.
    let mut says = BufReader::new(server.stderr.take().context("no pipe")?);
    says.read_line(&mut String::new())?;
    let arguments = format!("{arguments} --link {link} --addr 192.0.2.1 192.0.2.2");
    finish(server, hosts::on(0, || ferroce(&arguments, unit)))
}

/// Bytes a second, in one direction at a time.
fn libfabric(bytes: &str) -> Result<f64> {
    let command = |cpu| {
        let mut command = Command::new("taskset");
        command
            .args(["-c", cpu])
            .args("fi_pingpong -p shm -e rdm -I 2000 -S".split(' '))
            .arg(bytes);
        command
    };
    let server = command("1").stdout(Stdio::null()).spawn()?;
    // It does not say when it listens.
    let is_listening = || {
        fs::read_to_string("/proc/net/tcp").is_ok_and(|all| all.contains(":B9E8 00000000:0000 0A"))
    };
    (0..500).take_while(|_| !is_listening()).for_each(|_| thread::sleep(Duration::from_millis(10)));
    let table = finish(server, output(command("0").arg("127.0.0.1")))?;
    let figure = table.lines().nth(1).and_then(|line| line.split_whitespace().nth(5));
    Ok(figure.with_context(|| format!("no MB/sec in {table:?}"))?.parse::<f64>()? * 1e6)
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
    // Its first line says that it listens.
    let mut says = BufReader::new(server.stdout.take().context("no pipe")?);
    says.read_line(&mut String::new())?;
    let table = finish(server, output(perftest("0").arg("127.0.0.1")))?;
    let [values, names] = [0, 1].map(|back| table.lines().nth_back(back).unwrap_or_default());
    let (column, scale) = match unit {
        Unit::Latency => ("overall_lat", 1e3),
        Unit::Rate => ("overall_mr", 1.0),
        Unit::Bandwidth | Unit::Bytes => ("overall_bw", f64::from(1 << 20)),
    };
    let found = names.split(',').zip(values.split(',')).find(|(name, _)| *name == column);
    Ok(found.with_context(|| format!("no {column} in {table:?}"))?.1.trim().parse::<f64>()? * scale)
}

/// The mean of a latency test.
fn perftest(arguments: &str) -> Result<f64> {
    let ferroce = beside("ferroce")?;
    let command = |cpu| {
        let mut command = Command::new(&ferroce);
        command.args(["run", "--", "taskset", "-c", cpu, "stdbuf", "-oL"]);
        command.args(arguments.split(' ')).arg("-F");
        command
    };
    let mut server = command("1").stdout(Stdio::piped()).spawn()?;
    // It says that it waits just before it listens.
    let mut says = BufReader::new(server.stdout.take().context("no pipe")?).lines();
    says.find(|line| line.as_ref().is_ok_and(|line| line.contains("Waiting")));
    thread::sleep(Duration::from_millis(50));
    let table = finish(server, output(command("0").arg("127.0.0.1")))?;
    let values = table.lines().skip_while(|line| !line.contains("t_avg")).nth(1);
    let mean = values.and_then(|line| line.split_whitespace().nth(5));
    Ok(mean.with_context(|| format!("no t_avg in {table:?}"))?.parse::<f64>()? * 1e3)
}
