//! `ferroce ping`.

mod heat_map;
mod svg;

use crate::partner_flags::{PartnerFlags, second};
use crate::{screen, units};
use anyhow::{Context, Result};
use clap::{Args, value_parser};
use ferroce_diagnostics::partner::Partner;
use ferroce_diagnostics::ping::{Job, MIN_PROBE_BYTES, Percentiles, Report, Series, ping};
use indicatif::{ProgressBar, ProgressFinish};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

const EXAMPLES: &str = "\
Examples:
  ferroce ping --server                   on node7, and then on this host:
  ferroce ping node7                      1000 round trips, with loss and percentiles
  ferroce ping node7 -s 4K -i 10ms -c 500
  ferroce ping                            to a second process on this host
  mpirun -np 8 --map-by node ferroce ping --svg map.svg
                                          every pair of ranks, and the node or link that stands out

The exit status is 1 if probes are lost, or if a node or a link is slow or unusable.";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Options {
    /// How many probes to send [default: 1000, or 100 for each pair of ranks]
    #[arg(short, short_alias = 'n', long, value_parser = value_parser!(u32).range(1..=10_000_000))]
    count: Option<u32>,
    /// The size of a probe, from 8 bytes to the MTU
    #[arg(short, long, default_value = "8", value_parser = parse_size)]
    size: usize,
    /// The least time between two probes [default: none]
    #[arg(short, long, value_name = "TIME", value_parser = units::parse_wait)]
    interval: Option<Duration>,
    /// A probe counts as lost after this long with no answer
    #[arg(short = 'W', long, value_name = "TIME", default_value = "2s", value_parser = units::parse_wait)]
    timeout: Duration,
    /// Under mpirun, mpiexec or srun: also draw the heat map into this SVG file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["host", "server"])]
    svg: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    partner: PartnerFlags,
}

fn parse_size(text: &str) -> Result<usize, String> {
    let size = usize::try_from(units::parse_bytes(text)?)
        .ok()
        .filter(|size| (MIN_PROBE_BYTES..=1 << 16).contains(size));
    size.ok_or(format!("use from {MIN_PROBE_BYTES} bytes up to the MTU, which is 4K at most"))
}

impl Options {
    fn series(&self, default_count: u32) -> Series {
        Series {
            count: self.count.unwrap_or(default_count),
            bytes: self.size,
            interval: self.interval.unwrap_or_default(),
            timeout: self.timeout,
        }
    }
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    if let Some(served) = options.partner.serve() {
        return served;
    }
    let mut partner = match options.partner.dial()? {
        Some(partner) => partner,
        None => match Job::find()? {
            Some(job) => return all_pairs(options, job),
            None if options.svg.is_some() => crate::wrong_usage(
                "ping",
                "--svg draws all pairs of ranks: start this with mpirun, mpiexec or srun",
            ),
            None => Partner::start(options.partner.device.builder().open()?, second())?,
        },
    };
    let series = options.series(1000);
    let progress = ProgressBar::new(series.count.into()).with_finish(ProgressFinish::AndClear);
    let report = ping(&mut partner, series, move || progress.inc(1))?;
    let out = &mut screen::report();
    if options.json {
        screen::json(out, &report)?
    } else {
        print(out, &report)?
    }
    Ok(screen::verdict(&report.findings))
}

fn print(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let Report { host, address, device, bytes, trips, loss, findings } = report;
    let (sent, received, loss) = (trips.sent, trips.received, 100.0 * loss);
    let summary = format!(
        "{device} to {host} at {address}: {sent} probes of {bytes} B sent, {received} back, {loss:.1}% lost"
    );
    screen::paragraph(out, "", 2, &summary)?;
    if let Some(Percentiles { min, p50, p90, p99, max, .. }) = trips.round_trip_ns {
        let times = [min, p50, p90, p99, max].map(|time| units::nanoseconds(time as f64));
        let row = ["round trip".to_owned()].into_iter().chain(times).collect();
        screen::print_table(out, &["", ">min", ">p50", ">p90", ">p99", ">max"], &[row])?;
    }
    screen::findings(out, findings, "Nothing is lost.")
}

fn all_pairs(options: &Options, job: Job) -> Result<ExitCode> {
    let warn = |text: String| eprintln!("ferroce: {}", screen::plain(&text));
    let Some(matrix) = job.measure(options.partner.device.builder(), options.series(100), warn)?
    else {
        return Ok(ExitCode::SUCCESS);
    };
    let out = &mut screen::report();
    if options.json {
        screen::json(out, &matrix)?;
    } else {
        heat_map::print(out, &matrix)?;
        screen::findings(out, &matrix.findings, "No node or link stands out.")?;
    }
    if let Some(file) = &options.svg {
        std::fs::write(file, svg::draw(&matrix))
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(screen::verdict(&matrix.findings))
}
