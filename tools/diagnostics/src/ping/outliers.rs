//! Finds the nodes and links whose round trips stand out from the rest.

use super::{Percentiles, Rank, Trips};
use crate::Finding;
use std::collections::BTreeMap;
use std::time::Duration;

/// A pair is slow if even its 10th percentile exceeds this multiple of the baseline, plus some
/// slack. Extra switches between two hosts make less of a difference than that.
const FACTOR: u64 = 3;
const SLACK_NS: u64 = 1000;
/// A software device needs more slack, because it waits for the scheduler.
const SOFTWARE_SLACK_NS: u64 = 300_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Flaw {
    Slow,
    Lossy,
    Dead,
}

/// Two ranks, with both directions taken together.
#[derive(Clone, Copy)]
struct Pair {
    ranks: [usize; 2],
    is_within_host: bool,
    sent: u64,
    lost: u64,
    /// The round trips of the faster direction.
    times: Option<Percentiles>,
    /// The baseline: the median round trip of healthy pairs of the same kind.
    baseline: u64,
    flaw: Option<Flaw>,
}

fn pairs(ranks: &[Rank], trips: &[Vec<Option<Trips>>], slack: u64) -> Vec<Pair> {
    let pair = |a: usize, b: usize| {
        let both = [trips[a][b]?, trips[b][a]?];
        Some(Pair {
            ranks: [a, b],
            is_within_host: host_key(&ranks[a]) == host_key(&ranks[b]),
            sent: both.iter().map(|trips| u64::from(trips.sent)).sum(),
            lost: both.iter().map(|trips| u64::from(trips.sent - trips.received)).sum(),
            times: both
                .iter()
                .filter_map(|trips| trips.round_trip_ns)
                .min_by_key(|times| times.p50),
            baseline: 0,
            // Test each direction, since one end may have been unable to send at all.
            flaw: both.iter().any(|trips| trips.received == 0).then_some(Flaw::Dead),
        })
    };
    let mut pairs: Vec<_> = (0..ranks.len())
        .flat_map(|a| (a + 1..ranks.len()).filter_map(move |b| pair(a, b)))
        .collect();
    // With one bad node in four, half the pairs are bad. The lower quartile is still a healthy
    // pair.
    let baseline = [false, true].map(|is_within_host| {
        let alike = pairs.iter().filter(|pair| pair.is_within_host == is_within_host);
        let mut medians: Vec<_> = alike.filter_map(|pair| Some(pair.times?.p50)).collect();
        medians.sort_unstable();
        medians.get(medians.len() / 4).copied().unwrap_or(0)
    });
    for pair in &mut pairs {
        pair.baseline = baseline[usize::from(pair.is_within_host)];
        let is_slow = pair.times.is_some_and(|times| times.p10 > FACTOR * pair.baseline + slack);
        pair.flaw =
            pair.flaw.or((pair.lost > 0).then_some(Flaw::Lossy)).or(is_slow.then_some(Flaw::Slow));
    }
    pairs
}

/// Identifies a rank's host. The name is not enough, since containers and network namespaces can
/// share it.
fn host_key(rank: &Rank) -> (&str, &str) {
    (&rank.host, &rank.address)
}

fn name(ranks: &[Rank], numbers: &[usize]) -> String {
    let Rank { host, address, .. } = &ranks[numbers[0]];
    let list: Vec<_> = numbers.iter().map(usize::to_string).collect();
    let at = if address.is_empty() { String::new() } else { format!(" at {address}") };
    format!("rank{} {} ({host}{at})", if list.len() > 1 { "s" } else { "" }, list.join(", "))
}

/// A finding for the most common flaw among `pairs`. `codes` are in the order of [`Flaw`].
fn finding(codes: [&'static str; 3], subject: String, pairs: &[&Pair], remedy: &str) -> Finding {
    let with = |flaw| pairs.iter().filter(move |pair| pair.flaw == Some(flaw));
    let flaw = [Flaw::Slow, Flaw::Lossy, Flaw::Dead]
        .into_iter()
        .max_by_key(|flaw| with(*flaw).count())
        .expect("there are three");
    let time = |nanoseconds| format!("{:.1?}", Duration::from_nanos(nanoseconds));
    let cause = match flaw {
        Flaw::Dead => "no probe comes back".to_owned(),
        Flaw::Lossy => {
            let (lost, sent) = pairs
                .iter()
                .fold((0, 0), |(lost, sent), pair| (lost + pair.lost, sent + pair.sent));
            format!("{lost} of {sent} probes are lost")
        }
        Flaw::Slow => {
            let mut medians: Vec<_> =
                with(flaw).filter_map(|pair| Some((pair.times?.p50, pair.baseline))).collect();
            medians.sort_unstable();
            let (median, baseline) = medians[medians.len() / 2];
            format!("a round trip takes {}, where {} is usual", time(median), time(baseline))
        }
    };
    Finding::fault(codes[flaw as usize], subject, cause, remedy)
}

pub(super) fn find(
    ranks: &[Rank],
    trips: &[Vec<Option<Trips>>],
    is_software: bool,
) -> Vec<Finding> {
    const NODE: [&str; 3] = ["slow-node", "lossy-node", "unreachable-node"];
    const LINK: [&str; 3] = ["slow-link", "lossy-link", "dead-link"];
    let absent = |(number, rank): (usize, &Rank)| {
        Some(Finding::fault(
            "unusable-node",
            name(ranks, &[number]),
            rank.error.as_ref()?,
            "run `ferroce doctor` there",
        ))
    };
    let mut findings: Vec<_> = ranks.iter().enumerate().filter_map(absent).collect();
    let pairs = pairs(ranks, trips, if is_software { SOFTWARE_SLACK_NS } else { SLACK_NS });
    let mut bad: Vec<_> = pairs.iter().filter(|pair| pair.flaw.is_some()).collect();

    // Blame a rank if most of its pairs are bad. If the job has several hosts, only pairs between
    // hosts count.
    let is_one_host = pairs.iter().all(|pair| pair.is_within_host);
    let mut counts = vec![(0, 0); ranks.len()];
    for pair in pairs.iter().filter(|pair| pair.is_within_host == is_one_host) {
        for rank in pair.ranks {
            counts[rank] = (counts[rank].0 + usize::from(pair.flaw.is_some()), counts[rank].1 + 1);
        }
    }
    let blamed: Vec<_> = (0..ranks.len())
        .filter(|rank| matches!(counts[*rank], (bad, all @ 2..) if 4 * bad >= 3 * all))
        .collect();
    if 2 * blamed.len() > ranks.len() {
        let is_on_loopback = ranks
            .iter()
            .any(|rank| rank.address.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback()));
        let remedy = match is_on_loopback && bad.iter().all(|pair| pair.flaw == Some(Flaw::Dead)) {
            true => {
                "the soft NIC is on loopback: set FERROCE_ADDR to an interface, such as eth0, or to each host's own address"
            }
            false => {
                "look for what those paths share, such as a switch or a firewall rule; `ferroce doctor HOST` tests one path"
            }
        };
        findings.push(finding(LINK, "most pairs of ranks".to_owned(), &bad, remedy));
        return findings;
    }
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    blamed.into_iter().for_each(|rank| hosts.entry(host_key(&ranks[rank])).or_default().push(rank));
    for numbers in hosts.values() {
        let theirs: Vec<_> = pairs
            .iter()
            .filter(|pair| {
                pair.flaw.is_some() && pair.ranks.iter().any(|rank| numbers.contains(rank))
            })
            .collect();
        bad.retain(|pair| !pair.ranks.iter().any(|rank| numbers.contains(rank)));
        findings.push(finding(
            NODE,
            name(ranks, numbers),
            &theirs,
            "check that host's cable, switch port and load. To test its path, run `ferroce doctor --server` there, and `ferroce doctor HOST` on another host",
        ));
    }
    // All pairs of ranks on the same two hosts share one link, and get one finding.
    let mut links = BTreeMap::<_, Vec<_>>::new();
    for pair in bad {
        let mut ends = pair
            .ranks
            .map(|rank| (host_key(&ranks[rank]), if pair.is_within_host { rank } else { 0 }));
        ends.sort_unstable();
        links.entry(ends).or_default().push(pair);
    }
    findings.extend(links.values().map(|pairs| {
        let [from, to] = pairs[0].ranks.map(|rank| name(ranks, &[rank]));
        finding(
            LINK,
            format!("the link between {from} and {to}"),
            pairs,
            "check the switches on that route, and run `ferroce doctor HOST` between the two",
        )
    }));
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The findings for a job with one rank for each entry of `hosts`. `outcome` gives a pair's
    /// round trip in microseconds, and how many of 100 probes come back.
    fn verdicts(hosts: &[u8], outcome: impl Fn([usize; 2]) -> (u64, u32)) -> Vec<String> {
        let ranks: Vec<_> =
            hosts.iter().map(|host| Rank { host: format!("h{host}"), ..Rank::default() }).collect();
        let trips = |a: usize, b: usize| {
            let (time, received) = outcome([a.min(b), a.max(b)]);
            (a != b).then(|| Trips {
                sent: 100,
                received,
                round_trip_ns: (received > 0).then(|| Percentiles::from_array([time * 1000; 6])),
            })
        };
        let trips: Vec<Vec<_>> =
            (0..hosts.len()).map(|a| (0..hosts.len()).map(|b| trips(a, b)).collect()).collect();
        find(&ranks, &trips, false)
            .iter()
            .map(|finding| format!("{} {}", finding.code, finding.subject))
            .collect()
    }

    const GOOD: (u64, u32) = (4, 100);

    #[test]
    fn shared_hosts_and_more_switches_are_no_fault() {
        let found =
            verdicts(
                &[0, 0, 0, 0, 1, 2],
                |[a, b]| if b < 4 { (1, 100) } else { (5 + a as u64 * 2, 100) },
            );
        assert_eq!(found, [""; 0]);
    }

    #[test]
    fn a_node_is_named_once_for_all_its_pairs() {
        for (outcome, code) in [((40, 100), "slow"), ((4, 97), "lossy"), ((0, 0), "unreachable")] {
            for size in [3, 4, 9] {
                let found = verdicts(&Vec::from_iter(0..size), |pair| {
                    if pair.contains(&2) { outcome } else { GOOD }
                });
                assert_eq!(found, [format!("{code}-node rank 2 (h2)")]);
            }
        }
        let found = verdicts(&[0, 0, 1, 1, 2, 2, 3, 3], |[a, b]| {
            if (a / 2 == 1) != (b / 2 == 1) { (40, 100) } else { GOOD }
        });
        assert_eq!(found, ["slow-node ranks 2, 3 (h1)"]);
    }

    #[test]
    fn a_pair_that_works_in_one_direction_only_is_dead() {
        let good =
            Trips { sent: 9, received: 9, round_trip_ns: Some(Percentiles::from_array([1; 6])) };
        let trips = [vec![None, Some(good)], vec![Some(Trips::default()), None]];
        let found = find(&[Rank::default(), Rank::default()], &trips, false);
        assert_eq!(found[0].code, "dead-link");
    }

    #[test]
    fn a_link_is_named_where_both_ends_are_fine_with_others() {
        let found = verdicts(&[0, 1, 2, 3], |pair| if pair == [1, 3] { (40, 100) } else { GOOD });
        assert_eq!(found, ["slow-link the link between rank 1 (h1) and rank 3 (h3)"]);
        assert_eq!(
            verdicts(&[0, 1], |_| (0, 0)),
            ["dead-link the link between rank 0 (h0) and rank 1 (h1)"]
        );
        assert_eq!(verdicts(&[0, 1, 2, 3], |_| (4, 90)), ["lossy-link most pairs of ranks"]);
    }
}
