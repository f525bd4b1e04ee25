//! `ferroce explain`.

use crate::{screen, units};
use anyhow::Result;
use clap::{Args, value_parser};
use ferroce::QpNumber;
use ferroce_diagnostics::Finding;
use ferroce_diagnostics::explain::{CqSummary, Explanation, QpSummary, RankSummary, explain};
use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

/// The most rows in a printed table. The JSON has all rows.
const MAX_ROWS: usize = 16;
/// The most printed findings with the same code.
const MAX_FINDINGS_PER_CODE: usize = 3;

const EXAMPLES: &str = "\
Examples:
  ferroce explain 4711                   why does process 4711 get no completion?
  ferroce explain $! --watch 5s          a program that polls only now and then
  ferroce explain $(pgrep -n mpirun)     which rank of a job waits for which?
  ferroce explain 4711 --json | jq .findings

It sees programs on the soft NIC, in Rust or under `ferroce run`; `ferroce top` lists them. For a
launcher, explain looks at that process's descendants. The exit status is 1 if it finds a cause.";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Options {
    /// The process
    #[arg(value_parser = value_parser!(u32).range(1..=i32::MAX.into()))]
    pid: u32,
    /// How long something must make no progress to count as stuck
    #[arg(short, long, value_name = "TIME", default_value = "500ms", value_parser = units::parse_wait)]
    watch: Duration,
    /// Print one JSON object for each process
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let (out, explanations) = (&mut screen::report(), explain(options.pid, options.watch)?);
    match options.json {
        true => explanations.iter().try_for_each(|explanation| screen::json(out, explanation))?,
        false => print_all(out, &explanations, options.watch)?,
    }
    let findings: Vec<_> = explanations.into_iter().flat_map(|one| one.findings).collect();
    Ok(screen::verdict(&findings))
}

/// If ranks wait for each other, the ranks whose queues have no finding share one table, and their
/// queues are left out.
fn print_all(out: &mut impl Write, all: &[Explanation], watch: Duration) -> io::Result<()> {
    let has_waits = all.iter().any(Explanation::is_about_ranks);
    let (ranks, others): (Vec<_>, Vec<_>) = all.iter().partition(|one| {
        one.is_about_ranks() || (has_waits && !one.ranks.is_empty() && one.findings.is_empty())
    });
    if has_waits {
        let processes = match &ranks[..] {
            [one] => format!("Process {} ({})", one.pid, one.name),
            _ => format!("{} processes", ranks.len()),
        };
        screen::paragraph(out, "", 2, &format!("{processes}, watched for {watch:?}"))?;
        print_ranks(out, &ranks)?;
        let mut findings = Vec::new();
        for finding in ranks.iter().flat_map(|one| &one.findings) {
            findings.extend(Some(finding.clone()).filter(|new| !findings.contains(new)));
        }
        print_findings(out, &findings, "")?;
    }
    for (index, explanation) in others.into_iter().enumerate() {
        write!(out, "{}", if has_waits || index > 0 { "\n" } else { "" })?;
        print(out, explanation, watch)?;
    }
    Ok(())
}

fn print_ranks(out: &mut impl Write, processes: &[&Explanation]) -> io::Result<()> {
    let mut ranks: Vec<_> =
        processes.iter().flat_map(|one| one.ranks.iter().map(|rank| (one.pid, rank))).collect();
    ranks.sort_by_key(|(_, rank)| (rank.rank, rank.endpoint));
    let row = |(pid, rank): (u32, &RankSummary)| {
        let waits_for = rank.waits_for.as_deref().unwrap_or("-");
        let name = match rank.endpoint {
            0 => rank.rank.to_string(),
            endpoint => format!("{}, endpoint {endpoint}", rank.rank),
        };
        vec![name, pid.to_string(), waits_for.to_owned()]
    };
    print_rows(out, &["rank", ">process", "waits for"], ranks.into_iter().map(row))
}

fn qp_row(qp: &QpSummary) -> Vec<String> {
    let at = qp.peer_address.as_ref().map(|address| format!(" at {address}")).unwrap_or_default();
    vec![
        QpNumber(qp.qp).to_string(),
        format!("{} {}", qp.transport, qp.state),
        qp.peer_qp.map_or("-".to_owned(), |peer| format!("{}{at}", QpNumber(peer))),
        format!("{}, {}", qp.send_cq, qp.receive_cq),
        qp.requests_waiting.to_string(),
        qp.requests_ended.to_string(),
        qp.receives_posted.map_or("shared".to_owned(), |count| count.to_string()),
        qp.receives_ended.to_string(),
    ]
}

fn cq_row(cq: &CqSummary) -> Vec<String> {
    let counts =
        [cq.cq, cq.completions_waiting, cq.capacity, cq.polls].map(|count| count.to_string());
    let states = [cq.armed.unwrap_or("no"), if cq.has_sleeper { "yes" } else { "no" }];
    counts.into_iter().chain(states.map(str::to_owned)).collect()
}

fn print_rows(
    out: &mut impl Write,
    headings: &[&str],
    rows: impl ExactSizeIterator<Item = Vec<String>>,
) -> io::Result<()> {
    let count = rows.len();
    if count > 0 {
        writeln!(out)?;
        screen::print_table(out, headings, &rows.take(MAX_ROWS).collect::<Vec<_>>())?;
    }
    if count > MAX_ROWS { writeln!(out, "and {} more", count - MAX_ROWS) } else { Ok(()) }
}

fn print(out: &mut impl Write, explanation: &Explanation, watch: Duration) -> io::Result<()> {
    let Explanation { pid, name, queue_pairs, completion_queues, waiting_in, findings, .. } =
        explanation;
    screen::paragraph(out, "", 2, &format!("Process {pid} ({name}), watched for {watch:?}"))?;
    print_ranks(out, &[explanation])?;
    let (named, mut qps): (HashSet<_>, Vec<_>) =
        (findings.iter().filter_map(|finding| finding.qp).collect(), queue_pairs.iter().collect());
    qps.sort_by_key(|qp| !named.contains(&qp.qp));
    let headings =
        ["QP", "state", "peer", "CQs", ">requests waiting", ">ended", ">receives posted", ">ended"];
    print_rows(out, &headings, qps.into_iter().map(qp_row))?;
    let headings = [">CQ", ">completions waiting", ">room", ">polls", "armed", "slept on"];
    print_rows(out, &headings, completion_queues.iter().map(cq_row))?;
    if !waiting_in.is_empty() {
        writeln!(out)?;
        screen::paragraph(out, "", 2, &format!("Threads wait in: {}.", waiting_in.join(", ")))?;
    }

    let is_busy = queue_pairs.iter().any(|qp| qp.requests_ended > 0 || qp.receives_ended > 0);
    let if_none = if is_busy {
        "Nothing is stuck, and requests are completing."
    } else {
        "Nothing is stuck: it is idle, or waits for a peer to send."
    };
    print_findings(out, findings, if_none)
}

fn print_findings(out: &mut impl Write, findings: &[Finding], if_none: &str) -> io::Result<()> {
    let (mut counts, mut shown) = (HashMap::new(), findings.to_vec());
    shown.retain(|finding| {
        *counts.entry(finding.code).and_modify(|count| *count += 1).or_insert(1)
            <= MAX_FINDINGS_PER_CODE
    });
    screen::findings(out, &shown, if_none)?;
    match findings.len() - shown.len() {
        0 => Ok(()),
        more => writeln!(out, "\nand {more} more like these, which --json lists"),
    }
}
