//! An empty shared receive queue holds up all of its queue pairs, and all of their peers. This file
//! replaces the findings of those queue pairs by one finding for the SRQ.

use super::Snapshots;
use super::words::count;
use crate::Finding;
use ferroce::QpNumber;
use ferroce_soft_nic::inspect::{Nic, Qp, Srq};
use std::collections::{BTreeMap, BTreeSet};

impl<'a> Snapshots<'a> {
    pub(super) fn merge_by_srq(&self, findings: impl Iterator<Item = Finding>) -> Vec<Finding> {
        let (mut merged, mut starved) = (Vec::new(), BTreeMap::new());
        for finding in findings {
            match self.receiver_of(&finding).and_then(|(nic, qp)| Some((nic, qp, qp.srq?))) {
                Some((nic, qp, srq)) => {
                    let new = (nic, srq, finding.qp, BTreeSet::new());
                    starved.entry((nic.id, srq.id)).or_insert(new).3.insert(qp.number);
                }
                None => merged.push(finding),
            }
        }
        let of_srqs = starved.into_values().map(|(nic, srq, qp, waiting)| Finding {
            qp,
            ..self.empty_srq(nic, srq, waiting.len() as u64)
        });
        of_srqs.chain(merged).collect()
    }

    /// The queue pair that lacks a receive, if that is what the finding says.
    fn receiver_of(&self, finding: &Finding) -> Option<(&'a Nic, &'a Qp)> {
        let qp = self.now.qp(QpNumber(finding.qp?))?;
        match finding.code {
            "no-receive" => Some((self.now, qp)),
            "peer-has-no-receive" => {
                let (peer, nic) = qp.peer.and_then(|peer| Some((peer, self.nic_of(peer)?)))?;
                Some((nic, nic.qp(peer.number)?))
            }
            _ => None,
        }
    }

    /// `waiting` is the number of the SRQ's queue pairs for which a message waits.
    fn empty_srq(&self, nic: &Nic, Srq { id, depth, .. }: Srq, waiting: u64) -> Finding {
        let users: Vec<_> =
            nic.qps.iter().filter(|qp| qp.srq.is_some_and(|srq| srq.id == id)).collect();
        let earlier = self.host_before.iter().find(|earlier| earlier.id == nic.id);
        let taken = |qp: &&Qp| {
            let old =
                earlier.and_then(|nic| nic.qp(qp.number)).filter(|old| old.serial == qp.serial);
            qp.receives.succeeded.saturating_sub(old.map_or(0, |old| old.receives.succeeded))
        };
        let taken: u64 = users.iter().map(taken).sum();
        let (code, owner) = match nic.id == self.now.id {
            true => ("srq-empty", String::new()),
            false => ("peer-srq-empty", format!(" of process {} ({})", nic.pid, nic.name)),
        };
        let subject = format!("the shared receive queue of QP {}{owner}", users[0].number);
        let level = match users.iter().any(|qp| qp.srq.is_some_and(|srq| srq.is_empty)) {
            true => format!("it has 0 of {depth} receives posted"),
            false => format!("it keeps running out of its {depth} receives"),
        };
        let users = count(users.len() as u64, "queue pair");
        let cause = format!("{level}, and messages wait at {waiting} of its {users}");
        if taken == 0 {
            let remedy =
                "post a receive to the SRQ again after each completion, also after a failed one";
            return Finding::fault(code, subject, cause, remedy);
        }
        let cause = format_args!("{cause}. It has taken {} meanwhile", count(taken, "message"));
        let remedy =
            "unless this backpressure is intended, post receives sooner, or give the SRQ more";
        Finding::fault(code, subject, cause, remedy).into_advice()
    }
}
