//! The round trips of all pairs, as a grid that fits a screen or a picture.

use crate::{screen, units};
use console::{Style, pad_str};
use ferroce_diagnostics::ping::{Matrix, Trips};
use std::io::{self, Write};

/// One cell of the map: the worst pair in a block of ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cell {
    #[default]
    Empty,
    /// The median round trip, in nanoseconds.
    Time(u64),
    Lossy(u64),
    Dead,
}

/// The thresholds between the levels of heat, as multiples of the baseline.
const LEVELS: [f64; 4] = [1.5, 3.0, 10.0, 30.0];

pub(super) struct HeatMap {
    /// How many ranks share one row or column.
    pub(super) block: usize,
    pub(super) cells: Vec<Vec<Cell>>,
    pub(super) labels: Vec<String>,
    pub(super) title: String,
    /// The baseline: the lower quartile of all pairs' medians.
    baseline: f64,
}

impl HeatMap {
    pub(super) fn new(matrix: &Matrix, max_cells: usize) -> Self {
        let (size, bytes) = (matrix.ranks.len(), matrix.bytes);
        let block = size.div_ceil(max_cells);
        let cell = |trips: &Trips| match trips.round_trip_ns {
            None => Cell::Dead,
            Some(times) if trips.received < trips.sent => Cell::Lossy(times.p50),
            Some(times) => Cell::Time(times.p50),
        };
        let mut cells = vec![vec![Cell::Empty; size.div_ceil(block)]; size.div_ceil(block)];
        for (from, row) in matrix.pairs.iter().enumerate() {
            for (to, trips) in row.iter().enumerate() {
                let place = &mut cells[from / block][to / block];
                *place = trips.as_ref().map_or(Cell::Empty, cell).max(*place);
            }
        }
        let label = |(first, rank): (usize, &ferroce_diagnostics::ping::Rank)| match (first + block)
            .min(size)
            - 1
        {
            last if last == first => format!("{first} {} {}", rank.host, rank.address),
            last => format!("{first}-{last} {}", rank.host),
        };
        let labels = matrix
            .ranks
            .iter()
            .enumerate()
            .step_by(block)
            .map(label)
            .map(|label| screen::plain(&label))
            .collect();
        let times = matrix.pairs.iter().flatten().flatten().filter_map(|trips| trips.round_trip_ns);
        let mut medians: Vec<_> = times.map(|times| times.p50).collect();
        medians.sort_unstable();
        let baseline = medians.get(medians.len() / 4).map_or(0.0, |time| *time as f64);
        let worst = if block > 1 { "; the worst of each block" } else { "" };
        let title =
            format!("Median round trip of {bytes} B, from the row's rank to the column's{worst}");
        Self { block, cells, labels, title, baseline }
    }

    pub(super) fn level(&self, time: u64) -> usize {
        LEVELS.partition_point(|factor| time as f64 >= factor * self.baseline)
    }

    /// The legend: the range of times of each level. It is empty if no probe was answered.
    pub(super) fn scale(&self) -> Vec<String> {
        let [a, b, c, d] =
            LEVELS.map(|factor| format!("from {}", units::nanoseconds(factor * self.baseline)));
        if self.baseline > 0.0 { vec!["less".to_owned(), a, b, c, d] } else { Vec::new() }
    }
}

impl Cell {
    pub(super) fn text(self) -> String {
        match self {
            Self::Empty => String::new(),
            Self::Time(time) | Self::Lossy(time) => units::nanoseconds(time as f64),
            Self::Dead => "no reply".to_owned(),
        }
    }
}

/// Prints the map. With few ranks each cell has a figure, and with many it has one character.
pub(super) fn print(out: &mut impl Write, matrix: &Matrix) -> io::Result<()> {
    const SHADES: [(char, u8); 5] = [('·', 34), ('░', 106), ('▒', 178), ('▓', 208), ('█', 196)];
    const LABEL: usize = 26;
    let map = HeatMap::new(matrix, 64);
    let (count, shade) = (map.cells.len(), |level: usize| Style::new().color256(SHADES[level].1));
    let width = ((screen::COLUMNS - LABEL) / count).min(12);
    let (has_figures, step) = (width >= 10, 5usize.div_ceil(width));
    writeln!(out, "{}\n", map.title)?;
    let number = |column: usize| match column * map.block {
        rank if has_figures => format!("{rank:>width$}"),
        rank => format!("{rank:<0$}", step * width),
    };
    writeln!(
        out,
        "{:LABEL$}{}",
        "",
        (0..count).step_by(step).map(number).collect::<String>().trim_end()
    )?;
    for (label, row) in map.labels.iter().zip(&map.cells) {
        let draw = |cell: &Cell| {
            let (mark, style) = match *cell {
                Cell::Empty => (' ', Style::new()),
                Cell::Time(time) => (SHADES[map.level(time)].0, shade(map.level(time))),
                Cell::Lossy(_) => ('!', Style::new().magenta().bold()),
                Cell::Dead => ('X', Style::new().red().bold()),
            };
            let text = if has_figures {
                format!("{:>width$}", format!("{mark} {}", cell.text()))
            } else {
                mark.to_string().repeat(width)
            };
            style.apply_to(text).to_string()
        };
        let label = pad_str(label, LABEL - 1, console::Alignment::Left, Some("…"));
        writeln!(
            out,
            "{}",
            format!("{label} {}", row.iter().map(draw).collect::<String>()).trim_end()
        )?;
    }
    let scale = map
        .scale()
        .into_iter()
        .enumerate()
        .map(|(level, time)| format!("{} {time}", shade(level).apply_to(SHADES[level].0)));
    writeln!(out, "\n{}  ! loss  X no reply", scale.collect::<Vec<_>>().join("  "))
}
