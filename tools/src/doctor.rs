//! `ferroce doctor`.

use crate::partner_flags::{PartnerFlags, second};
use crate::screen;
use anyhow::Result;
use clap::Args;
use console::style;
use ferroce_diagnostics::Severity;
use ferroce_diagnostics::doctor::{Check, check_host, check_path};
use std::process::ExitCode;

const EXAMPLES: &str = "\
Examples:
  ferroce doctor              check this host, and make a transfer on each device
  ferroce doctor -d mlx5_0    check only mlx5_0
  ferroce doctor --server     on node7, and then on this host:
  ferroce doctor node7        check the path: addresses, a blocked port, loss and the MTU

The exit status is 1 if a fault is found. Advice does not count as a fault.";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Options {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    partner: PartnerFlags,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    if let Some(served) = options.partner.serve() {
        return served;
    }
    let flags = &options.partner.device;
    let report = match options.partner.dial()? {
        Some(mut partner) => check_path(&mut partner)?,
        None => check_host(&flags.builder(), flags.name().as_deref(), second)?,
    };
    let out = &mut screen::report();
    if options.json {
        screen::json(out, &report)?;
        return Ok(screen::verdict(&report.findings));
    }
    for Check { name, severity, detail } in &report.checks {
        let mark = match severity {
            None => style("ok    ").green(),
            Some(Severity::Advice) => style("advice").yellow(),
            Some(Severity::Fault) => style("fault ").red(),
        };
        screen::paragraph(out, &format!("{mark}  "), 8, &format!("{name}: {detail}"))?;
    }
    screen::findings(out, &report.findings, "Nothing is wrong.")?;
    Ok(screen::verdict(&report.findings))
}
