//! Settings that come from the environment.

use crate::{Error, ErrorKind, OPEN, Result};
use std::{env, fmt};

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
