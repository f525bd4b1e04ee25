//! The flags of the checker. Each has a `FERROCE_*` variable of the same name.

use anyhow::Context;
use clap::Args;
use ferroce::{Check, FindingKind};
use ferroce_soft_nic::parse_kinds;
use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Checking")]
pub(super) struct CheckFlags {
    /// Turn on the checker, which delays and reorders requests as an adapter may, and reports the program's bugs. The first error ends the process with status 86, unless you give --check=warn
    #[arg(long, env = "FERROCE_CHECK", value_name = "warn", num_args = 0..=1, require_equals = true, default_missing_value = "1", value_parser = parse_check)]
    check: Option<Check>,
    /// Append each report of every process to this file, as a line of JSON
    #[arg(long, env = "FERROCE_CHECK_REPORT", value_name = "FILE")]
    check_report: Option<OsString>,
    /// Suppress these kinds of report, such as overlap,left-at-exit
    #[arg(long, env = "FERROCE_CHECK_SUPPRESS", value_name = "NAMES", value_parser = parse_kinds)]
    check_suppress: Vec<::std::vec::Vec<FindingKind>>,
}

/// An empty variable counts as unset.
fn parse_check(text: &str) -> Result<Check, &'static str> {
    if text.trim().is_empty() { Ok(Check::Off) } else { text.parse() }
}

impl CheckFlags {
    pub(super) fn is_on(&self) -> bool {
        self.check.is_some_and(|check| check != Check::Off)
    }

    /// The environment variables that pass these flags on to another program.
    pub(super) fn variables(&self) -> anyhow::Result<Vec<(&'static str, OsString)>> {
        let report = self.check_report.as_ref().filter(|file| !file.is_empty());
        // The path is made absolute, since the program may change its working directory.
        let report = report.map(std::path::absolute).transpose()?;
        if let Some(file) = &report {
            anyhow::ensure!(
                self.is_on(),
                "the report {} would stay empty without --check",
                file.display()
            );
            let opened = File::options().append(true).create(true).open(file);
            opened.with_context(|| format!("cannot append to {}", file.display()))?;
        }
        let names: Vec<_> =
            self.check_suppress.iter().flatten().map(FindingKind::to_string).collect();
        let all = [
            ("FERROCE_CHECK", self.check.map(|check| check.to_string().into())),
            ("FERROCE_CHECK_REPORT", report.map(PathBuf::into_os_string)),
            ("FERROCE_CHECK_SUPPRESS", (!names.is_empty()).then(|| names.join(",").into())),
        ];
        Ok(all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect())
    }
}
