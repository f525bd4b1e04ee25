//! Checks a host, or the path to another.

mod host;
mod path;
mod udp_port;

pub use host::{check_host, diagnose_device};
pub use path::check_path;

use crate::{Finding, Severity};
use serde::Serialize;
use std::fmt::Display;

#[derive(Debug, Default, Serialize)]
pub struct CheckReport {
    pub checks: Vec<Check>,
    pub findings: Vec<Finding>,
}

/// The result of one check.
#[derive(Debug, Serialize)]
pub struct Check {
    pub name: String,
    /// The severity of the check's worst finding.
    pub severity: Option<Severity>,
    /// What was seen.
    pub detail: String,
}

impl CheckReport {
    /// Records a check, and returns whether it found no fault. A cause that an earlier check found
    /// is not repeated.
    fn record(
        &mut self,
        name: impl Display,
        detail: impl Display,
        findings: impl IntoIterator<Item = Finding>,
    ) -> bool {
        let mut findings: Vec<_> = findings.into_iter().collect();
        let severity = findings.iter().map(|finding| finding.severity).min();
        self.checks.push(Check { name: name.to_string(), severity, detail: detail.to_string() });
        findings.retain(|new| {
            !self.findings.iter().any(|old| {
                old.code == new.code && (old.subject == new.subject || old.cause == new.cause)
            })
        });
        self.findings.extend(findings);
        severity != Some(Severity::Fault)
    }

    fn record_transfer(
        &mut self,
        name: impl Display,
        subject: impl Display,
        outcome: anyhow::Result<()>,
    ) -> bool {
        let Err(error) = outcome else {
            return self.record(
                name,
                format_args!(
                    "{} KiB written and read back intact",
                    crate::partner::TRANSFER_BYTES >> 10
                ),
                None,
            );
        };
        let remedy = "look at `dmesg`, and at the error counters in `ferroce devices`";
        let finding = match error.downcast_ref() {
            Some(error) => Finding::of_error(subject, error, "transfer-failed", remedy),
            None => Finding::fault("transfer-failed", subject, format_args!("{error:#}"), remedy),
        };
        self.record(name, "failed", [finding])
    }
}
