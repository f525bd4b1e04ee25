//! Runs Ferroce beside other libraries and the floors. `benches/compare` builds and starts this
//! program.
//!
//! On a shared machine figures drift by large factors, so each ratio is taken between neighbouring
//! runs, and the round with the median ratio is reported.

mod contenders;
mod delay_line;
mod floors;
mod hosts;
mod plot;
mod routed;
mod rows;
// A symbolic link to the tests' module, since a crate that can be packaged cannot depend on the
// tests.
#[expect(dead_code, unreachable_pub)]
mod sandbox;
mod sizes;
mod transfers;

use anyhow::{Context, Result};
use clap::Parser;
use ferroce_benches::{Comparison, Target, three_digits};
use rows::Row;
use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

#[derive(Debug, Parser)]
struct Options {
    /// Run only the rows whose names or sections contain this
    #[arg(default_value = "")]
    filter: String,
    /// How often each row is run
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Draw latency.svg and bandwidth.svg into this folder, from the runs at "every size"
    #[arg(long, value_name = "FOLDER")]
    plots: Option<PathBuf>,
}

/// Runs one round of a row, and returns Ferroce's figure and then each rival's. Odd rounds run the
/// contenders in the opposite order.
fn run(row: &Row, round: u32) -> Result<Vec<f64>> {
    let mut order: Vec<_> =
        [&row.ours].into_iter().chain(row.rivals.iter().map(|r| &r.1)).collect();
    let flip = round % 2 == 1;
    if flip {
        order.reverse();
    }
    let mut figures =
        order.iter().map(|contender| contender.run(row.unit)).collect::<Result<Vec<_>>>()?;
    if flip {
        figures.reverse();
    }
    Ok(figures)
}

/// Prints a line for each rival, and says whether all targets are met.
fn print(row: &Row, rounds: &[Vec<f64>]) -> bool {
    let mut all_met = true;
    for (index, &(name, _, target)) in (1..).zip(&row.rivals) {
        let comparison = Comparison::new(rounds.iter().map(|round| (round[0], round[index])));
        let [ours, theirs] = comparison.figures().map(|figure| row.unit.show(figure));
        let [ratio, least, most] =
            [comparison.ratio(), comparison.least(), comparison.most()].map(three_digits);
        let (work, verdict) = (if index == 1 { row.name } else { "" }, comparison.judge(target));
        let judgement = match target {
            Target::None => verdict.to_string(),
            _ => format!("{target}: {verdict}"),
        };
        all_met &= target == Target::None || verdict.is_met();
        println!(
            "| {work} | {ours} | {name} | {theirs} | {ratio} | {least} to {most} | {judgement} |"
        );
    }
    all_met
}

/// The processor and the kernel, to go with the tables.
fn machine() -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let model = model.map_or(std::env::consts::ARCH, |(_, name)| name.trim());
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    Ok(format!("Measured on {model} with Linux {}", kernel.trim()))
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let is_root = fs::read_to_string("/proc/self/uid_map")?.contains(&u32::MAX.to_string());
    let filter = options.filter.to_lowercase();
    let mut rows: Vec<_> = rows::sections()
        .into_iter()
        .chain([transfers::section()])
        .flat_map(|(section, rows)| rows.into_iter().map(move |row| (section, row, Vec::new())))
        .filter(|(section, row, _)| {
            format!("{section}: {}", row.name).to_lowercase().contains(&filter)
        })
        .collect();
    let left_out = rows.extract_if(.., |(_, row, _)| !is_root && row.ours.needs_root()).count();
    let mut sweep = sizes::NAME.contains(&filter).then(sizes::Sweep::default);
    anyhow::ensure!(
        left_out > 0 || !rows.is_empty() || sweep.is_some(),
        "no row's name contains {filter:?}"
    );
    let start = Instant::now();
    for round in 0..options.rounds {
        let (distance, seconds) = (floors::cache_line(), start.elapsed().as_secs());
        eprintln!(
            "round {} of {}, at {seconds} s: a cache line takes {distance:.0} ns",
            round + 1,
            options.rounds
        );
        for (_, row, results) in &mut rows {
            results.push(run(row, round).with_context(|| format!("in the row {:?}", row.name))?);
        }
        // A sweep takes as long as all the rows.
        if let Some(sweep) = sweep.as_mut().filter(|_| rows.is_empty() || round % 2 == 0) {
            sweep.add_round()?;
        }
    }

    println!("{}, in {} rounds.", machine()?, options.rounds);
    let mut all_met = left_out == 0;
    for section in rows.chunk_by(|a, b| a.0 == b.0) {
        println!("\n## {}\n", section[0].0);
        println!("| work | Ferroce | beside | its figure | ratio | in all rounds | target |");
        println!("| --- | --- | --- | --- | --- | --- | --- |");
        section.iter().for_each(|(_, row, rounds)| all_met &= print(row, rounds));
    }
    if left_out > 0 {
        println!("\n{left_out} rows between hosts have not been run: they need root.");
    }
    if let Some(sweep) = sweep {
        all_met &= sweep.print();
        options.plots.iter().try_for_each(|folder| sweep.draw(folder))?;
    }
    Ok(if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
