//! Runs one contender once, on CPUs 0 and 1, and reads its figure.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::thread;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unit {
    /// Nanoseconds, the mean.
    Latency,
    /// Messages a second.
    Rate,
    /// Bytes a second.
    Bandwidth,
}

impl Unit {
    pub(crate) fn show(self, figure: f64) -> String {
        match self {
            Self::Latency => format!("{figure:.0} ns"),
            Self::Rate => format!("{:.2} M/s", figure / 1e6),
            Self::Bandwidth => format!("{:.2} GB/s", figure / 1e9),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Contender {
    /// The arguments of `ferroce bench`.
    Ferroce(&'static str),
    /// The same, with `process_vm_writev` forbidden.
    Sandboxed(&'static str),
    /// The arguments of `ucx_perftest`.
    Ucx(&'static str),
    /// The same, over TCP on loopback.
    UcxTcp(&'static str),
    Floor(fn() -> f64),
}

impl Contender {
    pub(crate) fn run(self, unit: Unit) -> Result<f64> {
        match self {
            Self::Ferroce(arguments) => ferroce(arguments, unit),
            Self::Sandboxed(arguments) => {
                let sandboxed = thread::spawn(move || {
                    ferroce_tests::sandbox::forbid_process_vm();
                    ferroce(arguments, unit)
                });
                sandboxed.join().expect("it does not panic")
            }
            Self::Ucx(arguments) => ucx("sm,self", arguments, unit),
            Self::UcxTcp(arguments) => ucx("tcp", arguments, unit),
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

fn ferroce(arguments: &str, unit: Unit) -> Result<f64> {
    let mut command = Command::new(std::env::current_exe()?.with_file_name("ferroce"));
    command.args("bench --json --cpus 0,1 -D 0.3".split(' ').chain(arguments.split(' ')));
    let report: Value = serde_json::from_str(&output(&mut command)?)?;
    let field = match unit {
        Unit::Latency => &report["latency_ns"]["mean"],
        Unit::Rate => &report["messages_per_second"],
        Unit::Bandwidth => &report["bytes_per_second"],
    };
    field.as_f64().context("the report lacks the figure")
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
    let table = output(perftest("0").arg("127.0.0.1"));
    if table.is_err() {
        server.kill()?;
    }
    server.wait()?;

    let table = table?;
    let [values, names] = [0, 1].map(|back| table.lines().nth_back(back).unwrap_or_default());
    let (column, scale) = match unit {
        Unit::Latency => ("overall_lat", 1e3),
        Unit::Rate => ("overall_mr", 1.0),
        Unit::Bandwidth => ("overall_bw", f64::from(1 << 20)),
    };
    let found = names.split(',').zip(values.split(',')).find(|(name, _)| *name == column);
    Ok(found.with_context(|| format!("no {column} in {table:?}"))?.1.trim().parse::<f64>()? * scale)
}
