//! Settings that come from the environment.

use crate::{Error, ErrorKind, OPEN, Result};
use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fmt};

/// The variables that some part of Ferroce reads, after `FERROCE_`.
const KNOWN: [&str; 22] = [
    "ADDR",
    "CORRUPT",
    "DELAY",
    "DEVICE",
    "DUPLICATE",
    "GID_TYPE",
    "LANES",
    "LINK",
    "LOSS",
    "NAME",
    "PARTITION",
    "PATIENCE",
    "PCAP",
    "PKEY",
    "PROGRESS",
    "QUIET",
    "REORDER",
    "SEED",
    "SERVICE_LEVEL",
    "SYSFS",
    "TOTALS",
    "TRAFFIC_CLASS",
];

/// What to say of a variable's name, if it looks like one of ours and is not.
fn objection(name: &str) -> Option<String> {
    let upper = name.to_uppercase();
    let rest = upper.strip_prefix("FERROCE_").filter(|rest| !rest.starts_with("TEST_"))?;
    if name == upper && KNOWN.contains(&rest) {
        return None;
    }
    let likeness = |known: &str| strsim::jaro_winkler(known, rest);
    let closest = KNOWN.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let hint = closest.filter(|known| likeness(known) > 0.8);
    let hint = hint.map(|known| format!("; did you mean FERROCE_{known}?")).unwrap_or_default();
    Some(format!("{} is not a setting, and is ignored{hint}", name.escape_debug()))
}

/// Warns on standard error, once in a process, of misspelt variables. A test that asks for loss and
/// gets none would pass for the wrong reason.
pub fn check_variables() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if !IS_DONE.swap(true, Relaxed) {
        for text in env::vars_os().filter_map(|(name, _)| objection(&name.to_string_lossy())) {
            _ = writeln!(io::stderr(), "ferroce: {text}");
        }
    }
}

/// A setting that the program did not give may come from a variable. An empty one counts as unset.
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

/// Reads a key or a class, in decimal or after `0x`.
pub fn parse_number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let text = text.trim().to_ascii_lowercase();
    let number =
        text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16));
    let most = u64::MAX >> (64 - 8 * size_of::<T>());
    let number = number.ok().and_then(|number| number.try_into().ok());
    number.ok_or_else(|| format!("use a number from 0 to {most}, or from 0x0 to {most:#x}"))
}
