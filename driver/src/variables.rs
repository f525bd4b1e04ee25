//! Settings that come from the environment.

use crate::{Error, ErrorKind, OPEN, Result};
use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fmt};

/// The variables that some part of Ferroce reads, after `FERROCE_`.
const KNOWN: [&str; 31] = [
    "ADDR",
    "CHECK",
    "CHECK_REPORT",
    "CHECK_SUPPRESS",
    "CORRUPT",
    "DELAY",
    "DEVICE",
    "DEVICES",
    "DUPLICATE",
    "FAIL",
    "GID_TYPE",
    "INJECT",
    "LANES",
    "LINK",
    "LOSS",
    "NAME",
    "NEAR",
    "PARTITION",
    "PATIENCE",
    "PCAP",
    "PKEY",
    "PROFILE",
    "PROGRESS",
    "QUIET",
    "REORDER",
    "SEED",
    "SERVICE_LEVEL",
    "SYSFS",
    "TIMEOUT",
    "TOTALS",
    "TRAFFIC_CLASS",
];

/// The one of the `known` names that `typed` is likely a misspelling of.
pub fn closest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let likeness = |known: &str| strsim::jaro_winkler(known, typed);
    let closest = known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    closest.filter(|known| likeness(known) > 0.8)
}

/// The warning for a variable whose name starts with `FERROCE_` and is not a setting.
fn misspelling_warning(name: &str) -> Option<String> {
    let upper = name.to_uppercase();
    let rest = upper.strip_prefix("FERROCE_").filter(|rest| !rest.starts_with("TEST_"))?;
    if name == upper && KNOWN.contains(&rest) {
        return None;
    }
    let hint = closest(rest, KNOWN);
    let hint = hint.map(|known| format!("; did you mean FERROCE_{known}?")).unwrap_or_default();
    Some(format!("{} is not a setting, and is ignored{hint}", name.escape_debug()))
}

/// Warns on standard error, once in a process, of misspelt variables. A test that asks for packet
/// loss and gets no loss would pass for the wrong reason.
pub fn check_variables() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if !IS_DONE.swap(true, Relaxed) {
        for text in
            env::vars_os().filter_map(|(name, _)| misspelling_warning(&name.to_string_lossy()))
        {
            _ = writeln!(io::stderr(), "ferroce: {text}");
        }
    }
}

/// Reads `setting` from the variable `name`, unless the program has given a value. An empty
/// variable counts as unset.
pub fn fill<T, E: fmt::Display>(
    setting: &mut Option<T>,
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<()> {
    let text = env::var_os(name).unwrap_or_default();
    let text = text.to_string_lossy();
    if setting.is_none() && !text.trim().is_empty() {
        *setting = Some(parse(text.trim()).map_err(|error| {
            Error::new(ErrorKind::InvalidInput, OPEN, format_args!("{name} is {text:?}: {error}"))
        })?);
    }
    Ok(())
}

/// Whether the boolean environment variable `name` is on.
pub fn is_on(name: &str) -> bool {
    let value = env::var(name).unwrap_or_default().trim().to_ascii_lowercase();
    !["", "0", "no", "off", "false"].contains(&value.as_str())
}

/// Parses a P_Key, service level or traffic class, in decimal or in hexadecimal after `0x`.
pub fn parse_number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let text = text.trim().to_ascii_lowercase();
    let number =
        text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16));
    let most = u64::MAX >> (64 - 8 * size_of::<T>());
    let number = number.ok().and_then(|number| number.try_into().ok());
    number.ok_or_else(|| format!("use a number from 0 to {most}, or from 0x0 to {most:#x}"))
}
