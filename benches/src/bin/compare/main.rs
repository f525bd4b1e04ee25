//! Runs Ferroce beside its peers and floors. `benches/compare` builds and starts it.
//!
//! On a shared machine figures drift by large factors, so each ratio is taken between neighbouring
//! runs, and the median over the rounds is reported.

mod contenders;
mod floors;
mod hosts;
mod plot;
mod rows;
// A link to the tests' own: a crate that can be packaged cannot depend on theirs.
#[expect(dead_code, unreachable_pub)]
mod sandbox;
mod sizes;

use anyhow::Result;
use clap::Parser;
use ferroce_benches::median;
use rows::{Row, Target};
use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(Debug, Parser)]
struct Options {
    /// Run only the rows whose names contain this
    #[arg(default_value = "")]
    filter: String,
    /// How often each row is run
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Draw latency.svg and bandwidth.svg into this folder, from the runs at "every size"
    #[arg(long, value_name = "FOLDER")]
    plots: Option<PathBuf>,
}

/// Ferroce's figure, and then each rival's. Odd rounds run them in the opposite order.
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

/// Prints a row, and says whether its targets are met.
fn print(row: &Row, rounds: &[Vec<f64>]) -> bool {
    let figure = |index: usize| row.unit.show(median(rounds.iter().map(|round| round[index])));
    let mut all_met = true;
    for (index, (name, _, target)) in (1..).zip(&row.rivals) {
        let ratio = median(rounds.iter().map(|round| round[0] / round[index]));
        let (goal, met) = match *target {
            Target::None => (String::new(), true),
            Target::AtMost(limit) => (format!("≤ {limit}"), ratio <= limit),
            Target::AtLeast(limit) => (format!("≥ {limit}"), ratio >= limit),
        };
        all_met &= met;
        let (work, ours) = if index == 1 { (row.name, figure(0)) } else { Default::default() };
        let (theirs, missed) = (figure(index), if met { "" } else { " MISSED" });
        let digits = if ratio < 0.02 { 4 } else { 2 };
        println!("| {work} | {ours} | {name} | {theirs} | {ratio:.digits$} | {goal}{missed} |");
    }
    all_met
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let mut rows = rows::all();
    rows.retain(|row| row.name.contains(&options.filter));
    if !fs::read_to_string("/proc/self/uid_map")?.contains(&u32::MAX.to_string())
        && rows.extract_if(.., |row| row.name.starts_with("xdp")).count() > 0
    {
        eprintln!("compare: the rows of xdp need root, and are left out");
    }
    let mut sweep = sizes::NAME.contains(&options.filter).then(sizes::Sweep::default);
    anyhow::ensure!(
        !rows.is_empty() || sweep.is_some(),
        "no row's name contains {:?}",
        options.filter
    );
    let mut results = vec![Vec::new(); rows.len()];
    for round in 0..options.rounds {
        let distance = floors::cache_line();
        eprintln!("round {} of {}: a cache line takes {distance:.0} ns", round + 1, options.rounds);
        for (row, results) in rows.iter().zip(&mut results) {
            results.push(run(row, round)?);
        }
        // A sweep takes as long as all the rows.
        sweep
            .iter_mut()
            .filter(|_| rows.is_empty() || round % 2 == 0)
            .try_for_each(sizes::Sweep::add_round)?;
    }
    println!("| work | Ferroce | beside | its figure | ratio | target |");
    println!("| --- | --- | --- | --- | --- | --- |");
    let mut missed = rows.iter().zip(&results).filter(|(row, rounds)| !print(row, rounds)).count();
    if let Some(sweep) = sweep {
        missed += usize::from(!sweep.print());
        options.plots.iter().try_for_each(|folder| sweep.draw(folder))?;
    }
    Ok(if missed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
