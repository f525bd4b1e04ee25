//! Finds out why a live program gets no completion. It takes two snapshots of the soft NIC, and
//! diagnoses whatever made no progress between them.

mod completions;
mod connections;
mod queue_pairs;
mod ranks;
mod shared_receives;
mod words;

pub use ranks::RankSummary;

use crate::{Finding, injection};
use anyhow::{Result, anyhow, bail};
use ferroce::{Notify, QpNumber};
use ferroce_soft_nic::inspect::{self, Cq, Nic, Qp};
use ranks::Jobs;
use serde::Serialize;
use std::collections::HashMap;
use std::time::Duration;
use std::{fs, io, iter, thread};

/// What one process is doing.
#[derive(Debug, Serialize)]
pub struct Explanation {
    pub pid: u32,
    pub name: String,
    /// The endpoints of the fabric's ranks in this process.
    pub ranks: Vec<RankSummary>,
    pub queue_pairs: Vec<QpSummary>,
    pub completion_queues: Vec<CqSummary>,
    /// The calls of the C library in which threads wait, one for each thread.
    pub waiting_in: Vec<String>,
    pub findings: Vec<Finding>,
}

impl Explanation {
    /// Whether there are findings, and all of them are about the waits of ranks.
    pub fn is_about_ranks(&self) -> bool {
        let is_about_ranks = |finding: &Finding| ranks::CODES.contains(&finding.code);
        !self.findings.is_empty() && self.findings.iter().all(is_about_ranks)
    }
}

/// A queue pair. The `*_ended` counts cover only the time between the two snapshots.
#[derive(Debug, Serialize)]
pub struct QpSummary {
    pub qp: u32,
    pub device: String,
    pub transport: String,
    pub state: String,
    pub peer_qp: Option<u32>,
    /// Present only if the peer is reached by packets.
    pub peer_address: Option<String>,
    pub send_cq: u32,
    pub receive_cq: u32,
    pub requests_waiting: u32,
    pub requests_ended: u64,
    /// A receive counts until its completion is polled. Unknown with a shared receive queue.
    pub receives_posted: Option<u32>,
    pub receives_ended: u64,
}

#[derive(Debug, Serialize)]
pub struct CqSummary {
    pub cq: u32,
    pub capacity: u32,
    pub completions_waiting: u32,
    pub polls: u32,
    pub armed: Option<&'static str>,
    pub has_sleeper: bool,
}

/// Watches `pid` for the time `watch`. If `pid` has no soft NIC, this watches its descendants
/// instead, since a launcher stays the parent of its programs.
pub fn explain(pid: u32, watch: Duration) -> Result<Vec<Explanation>> {
    let mut before = inspect::inspect(pid).map_err(|error| cannot_look(pid, error))?;
    let host_before = all_nics()?;
    if before.is_empty() {
        before.extend(host_before.iter().filter(|nic| is_descendant(nic.pid, pid)).cloned());
    }
    if before.is_empty() {
        bail!(
            "process {pid} does not have the soft NIC open; `ferroce top` lists those that do, and an adapter's queues cannot be seen"
        );
    }
    thread::sleep(watch);
    let mut host = all_nics()?;
    // The scan finds processes by their progress thread. A process that was stopped while it opened
    // the device has no such thread yet.
    if host.iter().all(|nic| nic.pid != pid) {
        host.extend(inspect::inspect(pid).unwrap_or_default());
    }
    let jobs = Jobs::new(&host_before, &host);
    let pairs = before
        .iter()
        .filter_map(|before| Some((before, host.iter().find(|now| now.id == before.id)?)));
    let explanations = pairs
        .map(|(before, now)| Ok(Snapshots::new(before, now, &host_before, &host)?.explain(&jobs)))
        .collect::<Result<Vec<_>>>()?;
    if explanations.is_empty() {
        bail!("process {pid} has ended, or closed the device, while it was watched");
    }
    Ok(explanations)
}

/// Snapshots of all the soft NICs that this user may inspect.
pub(crate) fn all_nics() -> io::Result<Vec<Nic>> {
    Ok(inspect::processes()?.into_iter().flat_map(inspect::inspect).flatten().collect())
}

pub(crate) fn is_descendant(pid: u32, ancestor: u32) -> bool {
    iter::successors(parent(pid), |pid| parent(*pid)).take(64).any(|other| other == ancestor)
}

fn parent(pid: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
}

fn cannot_look(pid: u32, error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::NotFound => {
            anyhow!("there is no process {pid}; `ferroce top` lists those that use the soft NIC")
        }
        io::ErrorKind::PermissionDenied => {
            anyhow!("this user may not look at process {pid}; run this as its user, or as root")
        }
        _ => anyhow!("cannot look at process {pid}: {error}"),
    }
}

/// Two snapshots of a process, and of all soft NICs of the host.
struct Snapshots<'a> {
    before: &'a Nic,
    now: &'a Nic,
    host_before: &'a [Nic],
    host: &'a [Nic],
    is_living: Box<dyn Fn(QpNumber) -> bool>,
    uses: HashMap<u32, CqUsers>,
}

/// A summary of the queue pairs that use one completion queue.
#[derive(Default)]
struct CqUsers {
    qps: Vec<QpNumber>,
    has_progress: bool,
    /// Whether any request or receive has yet to complete on the CQ.
    expects: bool,
    has_working_qp: bool,
}

impl<'a> Snapshots<'a> {
    fn new(
        before: &'a Nic,
        now: &'a Nic,
        host_before: &'a [Nic],
        host: &'a [Nic],
    ) -> io::Result<Self> {
        let mut this = Self {
            before,
            now,
            host_before,
            host,
            is_living: Box::new(now.living()?),
            uses: HashMap::new(),
        };
        for qp in &now.qps {
            let [requests, receives] = this.ended(qp);
            let is_new = this.earlier(qp).is_none();
            for (cq, ended, expects) in [
                (qp.sends.cq, requests, qp.waiting > 0),
                (qp.receives.cq, receives, has_receives(qp)),
            ] {
                let users = this.uses.entry(cq).or_default();
                users.qps.extend(Some(qp.number).filter(|number| users.qps.last() != Some(number)));
                users.has_progress |= ended > 0 || is_new;
                users.expects |= expects;
                users.has_working_qp |= is_working(qp);
            }
        }
        Ok(this)
    }

    /// The queue pair in the first snapshot, if it was in the same state then.
    fn earlier(&self, qp: &Qp) -> Option<&'a Qp> {
        self.before.qp(qp.number).filter(|old| (old.serial, old.state) == (qp.serial, qp.state))
    }

    /// How many requests and receives succeeded between the snapshots.
    fn ended(&self, qp: &Qp) -> [u64; 2] {
        let old = self.before.qp(qp.number).filter(|old| old.serial == qp.serial);
        let [requests, receives] =
            old.map_or([0; 2], |old| [old.sends.succeeded, old.receives.succeeded]);
        [
            qp.sends.succeeded.saturating_sub(requests),
            qp.receives.succeeded.saturating_sub(receives),
        ]
    }

    fn polls(&self, cq: &Cq) -> u32 {
        cq.polls.wrapping_sub(self.before.cq(cq.index).map_or(0, |old| old.polls))
    }

    /// Whether the program is waiting on this CQ, and the CQ has had no completion.
    fn waits_in_vain(&self, index: u32) -> bool {
        let is_wanted = |cq: &Cq| {
            self.polls(cq) > 0 || cq.has_sleeper || cq.channel_has_sleeper || cq.armed.is_some()
        };
        self.now.cq(index).is_some_and(|cq| cq.entries == 0 && is_wanted(cq))
            && !self.uses[&index].has_progress
    }

    fn explain(&self, jobs: &Jobs) -> Explanation {
        let Nic { pid, name, qps, cqs, .. } = self.now;
        let mut findings: Vec<_> = injection::findings_of(self.now).collect();
        findings.extend(self.merge_by_srq(qps.iter().filter_map(|qp| self.diagnose_qp(qp))));
        findings.extend(jobs.diagnose(self.now));
        let is_stopped = self.before.is_stopped && self.now.is_stopped;
        let judged = cqs.iter().filter(|cq| !is_stopped || cq.is_overrun);
        findings.extend(judged.filter_map(|cq| self.diagnose_cq(cq)));
        findings.extend(
            self.diagnose_waits().chain(self.diagnose_connections()).filter(|_| !is_stopped),
        );
        if is_stopped {
            let remedy = format_args!("let it go on, with `kill -CONT {pid}` or in its debugger");
            findings.push(Finding::fault(
                "stopped",
                format_args!("process {pid}"),
                "it is stopped, so it polls nothing",
                remedy,
            ));
        }
        Explanation {
            pid: *pid,
            name: name.clone(),
            ranks: jobs.summaries(self.now),
            queue_pairs: qps.iter().map(|qp| self.qp_summary(qp)).collect(),
            completion_queues: cqs.iter().map(|cq| self.cq_summary(cq)).collect(),
            waiting_in: self.lasting_waits().map(|wait| wait.call.clone()).collect(),
            findings,
        }
    }

    fn qp_summary(&self, qp: &Qp) -> QpSummary {
        let [requests_ended, receives_ended] = self.ended(qp);
        QpSummary {
            qp: qp.number.0,
            device: self.now.device_of(qp).to_owned(),
            transport: qp.transport.to_string(),
            state: qp.state.to_string(),
            peer_qp: qp.peer.map(|peer| peer.number.0),
            peer_address: qp
                .peer
                .filter(|peer| peer.by_packets)
                .map(|peer| peer.address.to_string()),
            send_cq: qp.sends.cq,
            receive_cq: qp.receives.cq,
            requests_waiting: qp.waiting,
            requests_ended,
            receives_posted: qp.srq.is_none().then_some(qp.receives.held),
            receives_ended,
        }
    }

    fn cq_summary(&self, cq: &Cq) -> CqSummary {
        CqSummary {
            cq: cq.index,
            capacity: cq.capacity,
            completions_waiting: cq.entries,
            polls: self.polls(cq),
            armed: cq
                .armed
                .map(|notify| if notify == Notify::Solicited { "solicited" } else { "any" }),
            has_sleeper: cq.has_sleeper || cq.channel_has_sleeper,
        }
    }
}

fn has_receives(qp: &Qp) -> bool {
    qp.srq.is_some() || qp.receives.held > 0
}

fn is_working(qp: &Qp) -> bool {
    !matches!(qp.state, ferroce::QpState::Reset | ferroce::QpState::Init | ferroce::QpState::Error)
}
