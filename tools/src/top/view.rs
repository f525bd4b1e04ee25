//! The rows of `ferroce top`, for both the full-screen view and the printed table.

use crate::{screen, units};
use console::style;
use ferroce::QpNumber;
use ferroce_diagnostics::traffic::{Flow, Sample};
use std::collections::{HashMap, VecDeque};
use std::io::{self, Write};

pub(super) const NO_ROWS: &str =
    "No process that this user can see has the soft NIC open, and there is no adapter.";
pub(super) const LABEL_HEADING: &str = "port, process, QP";
/// Each figure's heading and least width, which keeps the columns still while the figures change.
pub(super) const FIGURE_COLUMNS: [(&str, usize); 6] =
    [("out", 8), ("bytes out", 9), ("in", 8), ("bytes in", 9), ("resent", 8), ("errors", 6)];
pub(super) const SPARKLINE_WIDTH: usize = 16;
/// How many of a process's busiest queue pairs are shown.
const MAX_QPS_SHOWN: usize = 8;

/// The latest message rates of each row, by the row's key.
#[derive(Default)]
pub(super) struct History(HashMap<String, VecDeque<f64>>);

/// What happened to a row in the latest interval, which decides its colour.
pub(super) enum Health {
    Good,
    Retransmitting,
    Failing,
}

pub(super) struct Row {
    /// Identifies the row from one sample to the next.
    pub(super) key: String,
    pub(super) label: String,
    rates: Flow,
    /// The count since the start, not a rate.
    errors: f64,
    /// Whether the row is shown. Hidden QPs keep a history too, in case they become busy.
    is_shown: bool,
}

fn messages(flow: &Flow) -> f64 {
    flow.messages_out + flow.messages_in
}

/// The ports, and then each process with its QPs. The busiest processes and QPs come first, except
/// that QPs with errors precede all others.
fn rows(sample: &Sample) -> Vec<Row> {
    let port = |port: &ferroce_diagnostics::traffic::PortRates| {
        let label = format!("{} port {}", port.device, port.port);
        Row {
            key: label.clone(),
            label,
            rates: port.per_second,
            errors: port.total.errors,
            is_shown: true,
        }
    };
    let (mut rows, mut processes): (Vec<_>, Vec<_>) =
        (sample.ports.iter().map(port).collect(), sample.processes.iter().collect());
    processes.sort_by(|a, b| messages(&b.per_second).total_cmp(&messages(&a.per_second)));
    for process in processes {
        let (pid, mut qps) = (process.pid, Vec::from_iter(&process.queue_pairs));
        qps.sort_by(|a, b| {
            b.total
                .errors
                .total_cmp(&a.total.errors)
                .then(messages(&b.per_second).total_cmp(&messages(&a.per_second)))
        });
        let more =
            if qps.len() > MAX_QPS_SHOWN { format!(", {} QPs", qps.len()) } else { String::new() };
        let injected: String =
            process.injected.iter().map(|what| format!(", injected: {what}")).collect();
        let device = |name: &str| {
            if qps.iter().all(|qp| qp.device == name) { String::new() } else { format!(" {name}") }
        };
        let (label, errors) = (
            format!("{pid} {}{more}{injected}", process.name),
            qps.iter().fold(0.0, |sum, qp| sum + qp.total.errors),
        );
        rows.push(Row {
            key: pid.to_string(),
            label,
            rates: process.per_second,
            errors,
            is_shown: true,
        });
        rows.extend(qps.iter().enumerate().map(|(place, qp)| Row {
            key: format!("{pid} {}", qp.qp),
            label: format!(
                "  {} {} {}{}",
                QpNumber(qp.qp),
                qp.transport,
                qp.state,
                device(&qp.device)
            ),
            rates: qp.per_second,
            errors: qp.total.errors,
            is_shown: place < MAX_QPS_SHOWN,
        }));
    }
    rows
}

impl History {
    pub(super) fn add(&mut self, sample: &Sample) {
        let mut old = std::mem::take(&mut self.0);
        for row in rows(sample) {
            let mut rates = old.remove(&row.key).unwrap_or_default();
            rates.push_back(messages(&row.rates));
            rates.drain(..rates.len().saturating_sub(SPARKLINE_WIDTH));
            self.0.insert(row.key, rates);
        }
    }

    /// Draws a row's history, scaled to that row's own peak.
    pub(super) fn sparkline(&self, key: &str) -> String {
        let rates = self.0.get(key).into_iter().flatten();
        let peak = rates.clone().fold(f64::MIN_POSITIVE, |peak, rate| rate.max(peak));
        let spark = |rate: &f64| {
            ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][(8.0 * rate / peak).ceil() as usize]
        };
        format!("{:>SPARKLINE_WIDTH$}", rates.map(spark).collect::<String>())
    }
}

pub(super) fn shown_rows(sample: &Sample) -> Vec<Row> {
    rows(sample).into_iter().filter(|row| row.is_shown).collect()
}

impl Row {
    /// The cells under [`FIGURE_COLUMNS`].
    pub(super) fn figures(&self) -> [String; 6] {
        let figure = |value: f64, show: fn(f64) -> String| {
            if value == 0.0 { "-".to_owned() } else { show(value) }
        };
        [
            figure(self.rates.messages_out, units::rate),
            figure(self.rates.bytes_out, units::bandwidth),
            figure(self.rates.messages_in, units::rate),
            figure(self.rates.bytes_in, units::bandwidth),
            figure(self.rates.retransmissions, units::rate),
            figure(self.errors, |count| count.to_string()),
        ]
    }

    pub(super) fn health(&self) -> Health {
        match self.rates {
            Flow { errors: 0.0, retransmissions: 0.0, .. } => Health::Good,
            Flow { errors: 0.0, .. } => Health::Retransmitting,
            _ => Health::Failing,
        }
    }
}

/// Prints one sample as an ordinary table.
pub(super) fn print(out: &mut impl Write, sample: &Sample) -> io::Result<()> {
    let rows = shown_rows(sample);
    if rows.is_empty() {
        return writeln!(out, "{NO_ROWS}");
    }
    let figures = FIGURE_COLUMNS.map(|(heading, width)| format!(">{heading:>width$}"));
    let headings = Vec::from_iter([LABEL_HEADING].into_iter().chain(figures.iter().map(|h| &**h)));
    let cells = |row: &Row| [row.label.clone()].into_iter().chain(row.figures()).collect();
    let lines = screen::table(&headings, &Vec::from_iter(rows.iter().map(cells)));
    writeln!(out, "{}", lines[0])?;
    lines[1..].iter().zip(&rows).try_for_each(|(line, row)| match row.health() {
        Health::Good => writeln!(out, "{line}"),
        Health::Retransmitting => writeln!(out, "{}", style(line).yellow()),
        Health::Failing => writeln!(out, "{}", style(line).red()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sparkline_tells_a_little_from_nothing() {
        let history = History([("a".to_owned(), [0.0, 1.0, 500.0, 1000.0].into())].into());
        assert_eq!(history.sparkline("a").trim_start(), "·▁▄█");
    }
}
