//! The rows of the transfer engine, beside hand-posted verbs and Mooncake's engine.

use crate::contenders::{Contender, Unit, output, sibling_program};
use crate::rows::Row;
use anyhow::{Context, Result};
use ferroce_benches::Target;
use std::process::Command;

pub(crate) fn section() -> (&'static str, Vec<Row>) {
    let row = |direction: &str, memory: &str, devices: u32| {
        let ours =
            |way| Contender::Transfer(format!("{way} {direction} {memory} {devices}").leak());
        let by_hand = ("hand-posted verbs", ours("verbs"), Target::AtLeast(0.9));
        let mooncake = Contender::Mooncake(direction.to_owned().leak(), devices);
        let rivals = [
            (devices == 1).then_some(by_hand),
            (memory == "heap").then_some(("Mooncake", mooncake, Target::None)),
        ];
        let plural = if devices == 1 { "" } else { "s" };
        let name = format!("{direction}, {memory} memory, {devices} device{plural}").leak();
        Row {
            name,
            unit: Unit::Bandwidth,
            ours: ours("engine"),
            rivals: rivals.into_iter().flatten().collect(),
        }
    };
    let kinds = [("library", 1), ("heap", 1), ("heap", 2)];
    let rows = kinds
        .into_iter()
        .flat_map(|(memory, devices)| ["write", "read"].map(|way| row(way, memory, devices)));
    ("Transfers", rows.collect())
}

/// Runs `time_transfer`, and gives the bytes a second.
pub(crate) fn ferroce(arguments: &str) -> Result<f64> {
    let mut command = Command::new(sibling_program("time_transfer")?);
    Ok(output(command.args(arguments.split(' ')))?.trim().parse()?)
}

/// Runs Mooncake under `ferroce run`, and gives the bytes a second. `benches/compare` names the Python that has Mooncake.
pub(crate) fn mooncake(direction: &str, devices: u32) -> Result<f64> {
    let python = std::env::var("MOONCAKE_PYTHON").context("MOONCAKE_PYTHON")?;
    let program =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/interop/programs/mooncake_blocks.py");
    let mut command = Command::new(sibling_program("ferroce")?);
    command.args([
        "run",
        "--quiet",
        "--devices",
        &devices.to_string(),
        "--",
        &python,
        program,
        direction,
    ]);
    Ok(output(command.env("MC_LOG_LEVEL", "ERROR").env("GLOG_minloglevel", "2"))?.trim().parse()?)
}
