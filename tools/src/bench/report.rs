//! Results, as a table or as JSON.

use super::plan::{Connection, MemoryKind, Plan};
use super::samples::Samples;
use crate::units;
use serde::Serialize;
use std::io::{self, Write};

/// The result of one measurement. Scripts depend on the names of these fields.
#[derive(Debug, Serialize)]
pub(super) struct Report {
    pub(super) test: String,
    pub(super) device: String,
    pub(super) link: Option<String>,
    pub(super) bytes: u32,
    pub(super) iterations: u64,
    pub(super) verified: bool,
    pub(super) bytes_per_second: f64,
    pub(super) messages_per_second: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) latency_ns: Option<Latency>,
    pub(super) lost: u64,
    pub(super) memory: MemoryKind,
    pub(super) path: Option<&'static str>,
    pub(super) connection: Connection,
    pub(super) qps: u32,
    pub(super) post_list: u32,
    pub(super) cq_mod: u32,
    pub(super) inline: bool,
    pub(super) bidirectional: bool,
}

#[derive(Debug, Serialize)]
pub(super) struct Latency {
    mean: f64,
    p50: f64,
    p99: f64,
    max: f64,
}

impl Latency {
    pub(super) fn of(plan: &Plan, samples: &Samples) -> Self {
        let share = if plan.test.is_ping_pong() { 0.5 } else { 1.0 };
        let quantile = |quantile| samples.quantile(quantile) * share;
        let mean = samples.mean() * share;
        Self { mean, p50: quantile(0.5), p99: quantile(0.99), max: quantile(1.0) }
    }
}

/// The printed table of results. A new heading appears whenever the kind of test changes.
#[derive(Default)]
pub(super) struct Table {
    latency: Option<bool>,
}

impl Table {
    pub(super) fn print(&mut self, out: &mut impl Write, report: &Report) -> io::Result<()> {
        let mut row = |cells: [&str; 7]| {
            let [test, size, a, b, c, d, note] = cells;
            let middle: String = [a, b, c, d]
                .iter()
                .filter(|cell| !cell.is_empty())
                .map(|cell| format!("{cell:>11}"))
                .collect();
            writeln!(out, "{}", format!("{test:<11}{size:>8}{middle}  {note}").trim_end())
        };
        let latency = report.latency_ns.is_some();
        if self.latency.is_none() {
            let link =
                report.link.as_ref().map(|link| format!(", {link} link")).unwrap_or_default();
            let memory = if report.memory == MemoryKind::Heap { "heap" } else { "library" };
            let transport = report.connection.transport();
            row([
                &format!("{}{link}, {transport}, {memory} memory", report.device),
                "",
                "",
                "",
                "",
                "",
                "",
            ])?;
        }
        if self.latency.replace(latency) != Some(latency) {
            row([""; 7])?;
            row(match latency {
                true => ["test", "size", "mean", "p50", "p99", "max", ""],
                false => ["test", "size", "messages", "bandwidth", "", "", ""],
            })?;
        }
        let [a, b, c, d] = match &report.latency_ns {
            Some(Latency { mean, p50, p99, max }) => {
                [*mean, *p50, *p99, *max].map(units::nanoseconds)
            }
            None => {
                let rate = units::rate(report.messages_per_second);
                [rate, units::bandwidth(report.bytes_per_second), String::new(), String::new()]
            }
        };
        row([&report.test, &units::bytes(report.bytes.into()), &a, &b, &c, &d, &note(report)])
    }
}

fn note(report: &Report) -> String {
    let verdict = if report.verified { "verified" } else { "WRONG BYTES" };
    let path = match report.path {
        Some("process_vm") if report.test.starts_with("read") => ", by process_vm_readv",
        Some("process_vm") => ", by process_vm_writev",
        Some("ring") => ", through a shared ring",
        _ => "",
    };
    let lost = if report.lost == 0 { String::new() } else { format!(", {} lost", report.lost) };
    format!("{verdict}{path}{lost}")
}
