//! `ferroce inject`.

use crate::screen;
use anyhow::Result;
use clap::{Args, value_parser};
use ferroce::{InjectedEvent, QpNumber, parse_number};
use ferroce_diagnostics::injection::inject;
use std::io::Write;
use std::process::ExitCode;

const EXAMPLES: &str = "\
Examples:
  ferroce inject port-down -d soft1              in all of this user's running programs
  ferroce inject port-up -d soft1 --pid 4711     in one process and its descendants
  ferroce inject qp-fatal -d soft0 --qp 0x4c012  `ferroce top` shows the QP numbers

A process that starts later has healthy devices. The exit status is 1 if no process was reached.";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Options {
    /// The event: port-down, port-up, gid-change, device-fatal, qp-fatal, cq-error, stall or resume
    event: InjectedEvent,
    /// The device, such as soft1 [default: the only device, if there is just one]
    #[arg(short, long)]
    device: Option<String>,
    /// Affect only this process and its descendants [default: all of this user's processes in this network namespace]
    #[arg(long, value_parser = value_parser!(u32).range(1..=i32::MAX.into()))]
    pid: Option<u32>,
    /// The number of the queue pair that qp-fatal fails. With cq-error, only this queue pair's send CQ fails
    #[arg(long, value_name = "N", value_parser = parse_number::<u32>)]
    qp: Option<u32>,
}

pub(crate) fn run(&Options { event, ref device, pid, qp }: &Options) -> Result<ExitCode> {
    match (event, qp) {
        (InjectedEvent::QpFatal, None) => {
            crate::wrong_usage("inject", "qp-fatal needs --qp; `ferroce top` shows the QP numbers")
        }
        (InjectedEvent::QpFatal | InjectedEvent::CqError, _) | (_, None) => {}
        _ => crate::wrong_usage(
            "inject",
            &format!("{event} acts on a whole device, and takes no --qp"),
        ),
    }
    let out = &mut screen::report();
    for line in inject(event, device.as_deref(), pid, qp.map(QpNumber))? {
        writeln!(out, "{}", screen::plain(&line))?;
    }
    Ok(ExitCode::SUCCESS)
}
