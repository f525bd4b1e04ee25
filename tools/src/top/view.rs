//! A sample as a table, with a sparkline for each row.

use crate::{screen, units};
use console::style;
use ferroce::QpNumber;
use ferroce_diagnostics::traffic::{Flow, Sample};
use std::collections::{HashMap, VecDeque};

const SPARKS: usize = 16;
/// A process shows so many of its busiest queue pairs.
const QPS: usize = 8;

/// The latest message rates of each row.
#[derive(Default)]
pub(super) struct History(HashMap<String, VecDeque<f64>>);

struct Row {
    key: String,
    label: String,
    rates: Flow,
    errors: f64,
    /// Whether it is on the screen.
    is_shown: bool,
}

fn messages(flow: &Flow) -> f64 {
    flow.messages_out + flow.messages_in
}

/// The busiest come first, and before them those with errors.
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
        let more = if qps.len() > QPS { format!(", {} QPs", qps.len()) } else { String::new() };
        let (label, errors) = (
            format!("{pid} {}{more}", process.name),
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
            label: format!("  {} {} {}", QpNumber(qp.qp), qp.transport, qp.state),
            rates: qp.per_second,
            errors: qp.total.errors,
            is_shown: place < QPS,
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
            rates.drain(..rates.len().saturating_sub(SPARKS));
            self.0.insert(row.key, rates);
        }
    }

    /// Each is drawn to its own peak.
    fn sparkline(&self, key: &str) -> String {
        let rates = self.0.get(key).into_iter().flatten();
        let peak = rates.clone().fold(f64::MIN_POSITIVE, |peak, rate| rate.max(peak));
        let spark = |rate: &f64| {
            ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][(8.0 * rate / peak).ceil() as usize]
        };
        format!("{:>SPARKS$}", rates.map(spark).collect::<String>())
    }
}

/// The heading and the rows.
pub(super) fn lines(width: usize, sample: &Sample, history: Option<&History>) -> Vec<String> {
    let rows: Vec<_> = rows(sample).into_iter().filter(|row| row.is_shown).collect();
    if rows.is_empty() {
        return vec![
            "No process that this user can see has the soft NIC open, and there is no adapter."
                .to_owned(),
        ];
    }
    let history = history.filter(|_| width >= 96);
    let cells = |Row { key, label, rates, errors, .. }: &Row| {
        let figure = |value: f64, show: fn(f64) -> String| {
            if value == 0.0 { "-".to_owned() } else { show(value) }
        };
        let [out, into, again] = [rates.messages_out, rates.messages_in, rates.retransmissions]
            .map(|rate| figure(rate, units::rate));
        let [bytes_out, bytes_in] =
            [rates.bytes_out, rates.bytes_in].map(|rate| figure(rate, units::bandwidth));
        let cells = [
            label.clone(),
            out,
            bytes_out,
            into,
            bytes_in,
            again,
            figure(*errors, |count| count.to_string()),
        ];
        cells.into_iter().chain(history.map(|history| history.sparkline(key))).collect()
    };
    // The padding keeps the columns still while the figures change.
    let headings = [
        "port, process, QP",
        ">     out",
        ">bytes out",
        ">      in",
        "> bytes in",
        ">  resent",
        ">errors",
        ">messages",
    ];
    let headings = &headings[..7 + usize::from(history.is_some())];
    let mut lines = screen::table(width, headings, &rows.iter().map(cells).collect::<Vec<_>>());
    for (line, row) in lines[1..].iter_mut().zip(&rows) {
        match row.rates {
            Flow { errors: 0.0, retransmissions: 0.0, .. } => {}
            Flow { errors: 0.0, .. } => *line = style(&line).yellow().to_string(),
            _ => *line = style(&line).red().to_string(),
        }
    }
    lines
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
