//! Every power of two from 1 B to 64 MiB: looks for cliffs, and draws the plots.
//!
//! Each figure is the best of its rounds. When the host moves the cores apart a time trebles, and a
//! median would show that as a cliff.

use crate::contenders::Contender::{self, Ferroce, Memcpy, Ucx};
use crate::contenders::Unit;
use crate::plot::{self, Curve};
use anyhow::{Context, Result};
use std::fs;
use std::path::Path;

pub(crate) const NAME: &str = "every size";
const POWERS: usize = 27;
/// What doubling may cost, and the least that is not taken for noise.
const MOST: f64 = 2.5;
const LEAST: f64 = 0.9;
/// From 64 KiB on, writes and reads must reach this share of memcpy.
const OF_MEMCPY: f64 = 0.95;

struct Series {
    name: &'static str,
    unit: Unit,
    contender: fn(usize) -> Contender,
}

fn ours(test: &str, bytes: usize) -> Contender {
    Ferroce(format!("{test} -s {bytes} -D 0.02").leak())
}

fn ucx(test: &str, bytes: usize) -> Contender {
    let count = (150_000_000 / bytes).clamp(5, 100_000);
    Ucx(format!("-t {test} -s {bytes} -n {count} -w {}", count / 5).leak())
}

/// The floor runs between the two that are held to it.
const SERIES: [Series; 9] = [
    Series { name: "write", unit: Unit::Bandwidth, contender: |bytes| ours("write-bw", bytes) },
    Series { name: "memcpy", unit: Unit::Bandwidth, contender: Memcpy },
    Series { name: "read", unit: Unit::Bandwidth, contender: |bytes| ours("read-bw", bytes) },
    Series { name: "send", unit: Unit::Bandwidth, contender: |bytes| ours("send-bw", bytes) },
    Series { name: "UCX tag_bw", unit: Unit::Bandwidth, contender: |bytes| ucx("tag_bw", bytes) },
    Series { name: "write", unit: Unit::Latency, contender: |bytes| ours("write-lat", bytes) },
    Series { name: "read", unit: Unit::Latency, contender: |bytes| ours("read-lat", bytes) },
    Series { name: "send", unit: Unit::Latency, contender: |bytes| ours("send-lat", bytes) },
    Series {
        name: "UCX ucp_am_lat",
        unit: Unit::Latency,
        contender: |bytes| ucx("ucp_am_lat", bytes),
    },
];
const FLOOR: usize = 1;

/// The nanoseconds for each message, by round, size and series.
#[derive(Default)]
pub(crate) struct Sweep(Vec<[[f64; SERIES.len()]; POWERS]>);

impl Sweep {
    pub(crate) fn add_round(&mut self) -> Result<()> {
        let mut round = [[0.0; SERIES.len()]; POWERS];
        for (power, times) in round.iter_mut().enumerate() {
            for (time, Series { unit, contender, .. }) in times.iter_mut().zip(&SERIES) {
                let figure = contender(1 << power).run(*unit)?;
                *time = if *unit == Unit::Latency {
                    figure
                } else {
                    f64::from(1 << power) * 1e9 / figure
                };
            }
        }
        self.0.push(round);
        Ok(())
    }

    fn time(&self, [power, series]: [usize; 2]) -> f64 {
        self.0.iter().map(|round| round[power][series]).fold(f64::INFINITY, f64::min)
    }

    fn ratio(&self, one: [usize; 2], other: [usize; 2]) -> f64 {
        self.time(one) / self.time(other)
    }

    /// Prints a table, and says whether its targets are met.
    pub(crate) fn print(&self) -> bool {
        let mut all_met = true;
        let mut cell = |(ratio, power): (f64, usize), is_met: bool| {
            all_met &= is_met;
            format!("{ratio:.2} at {}{}", plot::size(power), if is_met { "" } else { " MISSED" })
        };
        let least = |ratios: &[(f64, usize)]| {
            *ratios.iter().min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are sizes")
        };
        println!(
            "\n| work | doubling, at most (≤ {MOST}) | at least (≥ {LEAST}) | from 64 KiB, of memcpy (≥ {OF_MEMCPY}) |"
        );
        println!("| --- | --- | --- | --- |");
        for (index, Series { name, unit, .. }) in SERIES.iter().enumerate() {
            if index == FLOOR || name.starts_with("UCX") {
                continue;
            }
            let step = |series, power| self.ratio([power, series], [power - 1, series]);
            // A step counts for less by as much as the floor's is above 2.
            let jumps = (1..POWERS)
                .map(|power| (step(index, power) / (step(FLOOR, power) / 2.0).max(1.0), power));
            let most = jumps.max_by(|a, b| a.0.total_cmp(&b.0)).expect("there are sizes");
            let saving =
                least(&Vec::from_iter((1..POWERS).map(|power| (step(index, power), power))));
            let share = least(&Vec::from_iter(
                (16..POWERS).map(|power| (self.ratio([power, FLOOR], [power, index]), power)),
            ));
            let share = if index.abs_diff(FLOOR) == 1 {
                cell(share, share.0 >= OF_MEMCPY)
            } else {
                String::new()
            };
            let kind = if *unit == Unit::Latency { "latency" } else { "in a stream" };
            println!(
                "| {name}, {kind} | {} | {} | {share} |",
                cell(most, most.0 <= MOST),
                cell(saving, saving.0 >= LEAST)
            );
        }
        all_met
    }

    pub(crate) fn draw(&self, folder: &Path) -> Result<()> {
        for (unit, file, title) in [
            (Unit::Latency, "latency.svg", "Latency, one way; of a read, until it completes"),
            (Unit::Bandwidth, "bandwidth.svg", "Bandwidth"),
        ] {
            let curve = |(index, series): (usize, &Series)| {
                let figure = |power: usize| {
                    let time = self.time([power, index]);
                    if unit == Unit::Latency { time } else { f64::from(1 << power) * 1e9 / time }
                };
                let is_ours = index != FLOOR && !series.name.starts_with("UCX");
                Curve { name: series.name, is_ours, figures: (0..POWERS).map(figure).collect() }
            };
            let curves: Vec<_> = SERIES
                .iter()
                .enumerate()
                .filter(|(_, series)| series.unit == unit)
                .map(curve)
                .collect();
            let path = folder.join(file);
            fs::write(&path, plot::draw(title, unit, &curves))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}
