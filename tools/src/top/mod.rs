//! `ferroce top`: the traffic of this host, as a live view, a table, JSON or Prometheus's text.

mod live;
mod prometheus;
mod view;

use crate::{screen, units};
use anyhow::Result;
use clap::Args;
use ferroce_diagnostics::traffic::Reading;
use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

const EXAMPLES: &str = "\
Examples:
  ferroce top                    a live view; q quits, and the arrow keys scroll
  ferroce top --once -i 5s       the rates over five seconds
  ferroce top --json             one object for each interval, until interrupted
  ferroce top --prometheus       the counters, for a textfile collector

If the output is not a terminal, top prints one sample, as with --once. The exit status is then 1
if an error occurred during the sample.";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Options {
    /// The time from one sample to the next
    #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = units::parse_wait)]
    interval: Duration,
    /// Print one sample, and exit
    #[arg(long)]
    once: bool,
    /// Print one JSON object for each sample
    #[arg(long)]
    json: bool,
    /// Print the counters in Prometheus's text format, and exit
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let (out, mut reading) = (&mut io::stdout(), Reading::take()?);
    if options.prometheus {
        return Ok(prometheus::write(out, &reading).map(|()| ExitCode::SUCCESS)?);
    }
    if !options.once && !options.json && out.is_terminal() {
        return live::show(reading, options.interval).map(|()| ExitCode::SUCCESS);
    }
    loop {
        thread::sleep(options.interval);
        let earlier = std::mem::replace(&mut reading, Reading::take()?);
        let sample = reading.since(&earlier);
        match options.json {
            true => screen::json(out, &sample)?,
            false => view::print(out, &sample)?,
        }
        if options.once || !options.json {
            return Ok(ExitCode::from(u8::from(sample.has_errors())));
        }
    }
}
