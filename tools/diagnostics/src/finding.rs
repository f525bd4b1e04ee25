//! What every diagnosis ends in.

use ferroce::{Error, ErrorKind};
use serde::Serialize;
use std::fmt::Display;

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Something does not work.
    Fault,
    /// It works, and could work better.
    Advice,
}

/// One thing that is wrong. Its texts may hold names that devices and peers have chosen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// The kind of cause, such as `port-down`. Scripts depend on these.
    pub code: &'static str,
    /// How much it matters.
    pub severity: Severity,
    /// What it is about.
    pub subject: String,
    /// The number of the queue pair, if it is about one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub qp: Option<u32>,
    /// What is wrong with that.
    pub cause: String,
    /// What to do.
    pub remedy: String,
}

impl Finding {
    pub(crate) fn fault(
        code: &'static str,
        subject: impl Display,
        cause: impl Display,
        remedy: impl Display,
    ) -> Self {
        let (subject, cause, remedy) = (subject.to_string(), cause.to_string(), remedy.to_string());
        Self { code, severity: Severity::Fault, subject, qp: None, cause, remedy }
    }

    /// The library's errors have causes and remedies of their own. `code` and `remedy` are for those that lack them.
    pub(crate) fn of_error(
        subject: impl Display,
        error: &Error,
        code: &'static str,
        remedy: &str,
    ) -> Self {
        let wants = |word| error.remedy().is_some_and(|remedy| remedy.contains(word));
        let code = match error.kind() {
            ErrorKind::MissingLibrary => "library-missing",
            ErrorKind::MissingProvider => "provider-missing",
            ErrorKind::PermissionDenied => "permission-denied",
            ErrorKind::NotFound if wants("modprobe") => "module-missing",
            ErrorKind::NotFound if wants("/dev/infiniband") => "device-file-missing",
            ErrorKind::LockedMemoryLimit => "locked-memory",
            ErrorKind::PortDown => "port-down",
            ErrorKind::NoSubnetManager => "no-subnet-manager",
            ErrorKind::AddressInUse => "udp-port-taken",
            ErrorKind::AddressMismatch => "gid-mismatch",
            _ => code,
        };
        Self::fault(code, subject, error.cause_alone(), error.remedy().unwrap_or(remedy))
    }

    /// For an adapter that cannot be opened.
    pub fn of_unusable(name: &str, error: &Error) -> Self {
        Self::of_error(name, error, "adapter-unusable", "use another device")
    }

    pub(crate) fn into_advice(self) -> Self {
        Self { severity: Severity::Advice, ..self }
    }

    /// Whether it is more than advice.
    pub fn is_fault(&self) -> bool {
        self.severity == Severity::Fault
    }
}
