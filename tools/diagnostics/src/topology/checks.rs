//! What is wrong with a subnet as it is now.

use super::mad::{COUNTERS, Category};
use super::report::Findings;
use super::subnet::{End, Guid, Link, Modes, Physical, Port, State, Subnet, best_of_both};
use super::walk::Walk;
use crate::Finding;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

pub(super) fn check(walk: &Walk, saved: Option<&Subnet>, findings: &mut Findings) {
    let subnet = &walk.subnet;
    manager(walk, findings);
    unanswered(walk, findings);
    duplicates(walk, findings);
    for link in &subnet.links {
        let [Some(a), Some(b)] = link.ends.map(|end| subnet.port(end)) else { continue };
        let reseat = "reseat the cable at both ends, and replace it if lanes stay down";
        rate(subnet, link, [&a.widths, &b.widths], ("link-narrow", "x", reseat), findings);
        let rating = "check that the cable is rated for that speed, and reseat or replace it";
        rate(subnet, link, [&a.speeds, &b.speeds], ("link-slow", "", rating), findings);
    }
    for (end, port) in subnet.ports() {
        counters(subnet, end, port, saved.and_then(|saved| saved.port(end)), findings);
        if matches!(port.physical_state, Some(Physical::Training | Physical::Recovering)) {
            let cause = "the port has a signal, and is trying to bring its link up";
            let remedy = "look again in a minute; if the port is still training, reseat or replace the cable";
            let finding = Finding::fault("port-training", subnet.name(end), cause, remedy);
            findings.add(&[end], finding.into_advice());
        }
    }
    unread_counters(subnet, findings);
}

/// Names the first few of `ports`, and counts the rest.
pub(super) fn some_of(subnet: &Subnet, ports: &[End]) -> String {
    let names: Vec<_> = ports.iter().take(4).map(|&end| subnet.name(end)).collect();
    match ports.len() - names.len() {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}

fn manager(Walk { subnet, silent, duplicate_guids }: &Walk, findings: &mut Findings) {
    let idle = subnet.links.iter().filter_map(|link| Some((link, link.state?)));
    let idle: Vec<_> = idle.filter(|(_, state)| *state != State::Active).collect();
    let seen = subnet.ports().any(|(_, port)| port.manager);
    // A subnet manager may run where the walk could not reach, unless no link at all is active.
    let gaps = !silent.is_empty()
        || !duplicate_guids.is_empty()
        || subnet.ports().any(|(_, port)| port.state.is_none());
    if !seen && (!gaps || !idle.is_empty() && idle.len() == subnet.links.len()) {
        let cause = match idle.len() {
            0 => "no subnet manager runs, so a link that comes up will not become active".into(),
            n => format!(
                "no subnet manager runs, and {n} of {} links wait to become active",
                subnet.links.len()
            ),
        };
        let remedy = "start opensm on one host, or turn on the manager of a managed switch";
        let ends: Vec<_> = idle.iter().flat_map(|(link, _)| link.ends).collect();
        return findings.add(&ends, Finding::fault("no-manager", "the subnet", cause, remedy));
    }
    for (link, state) in idle {
        let cause = format!("the link is up, but in state {state} it carries no data");
        let remedy = "give the subnet manager a few seconds, and then read its log";
        let subject = subnet.link_name(link.ends);
        findings.add(&link.ends, Finding::fault("link-inactive", subject, cause, remedy));
    }
}

fn unanswered(Walk { subnet, silent, .. }: &Walk, findings: &mut Findings) {
    let remedy = "check that the node has not hung and that its driver is loaded, then the cable, \
                  and then whether an M_Key forbids reading";
    for &end in silent {
        let cause = "its link is up, but the neighbour does not answer, so nothing beyond this port is shown";
        findings.add(&[end], Finding::fault("no-answer", subnet.name(end), cause, remedy));
    }
    for node in &subnet.nodes {
        let unread = node.ports.iter().filter(|port| port.state.is_none());
        let ends: Vec<_> = unread.map(|port| End { node: node.guid, port: port.number }).collect();
        if !ends.is_empty() {
            let cause =
                format!("the node does not report the state of {} of its ports", ends.len());
            findings.add(&ends, Finding::fault("no-answer", node, cause, remedy));
        }
    }
}

fn duplicates(Walk { subnet, duplicate_guids, .. }: &Walk, findings: &mut Findings) {
    let new_guid = "give one of the two a GUID of its own with the vendor's firmware tool";
    for (&end, &guid) in duplicate_guids {
        let known = subnet.node(guid).map_or(guid.to_string(), ToString::to_string);
        let cause = format!(
            "its neighbour has the GUID of {known}, which is cabled differently, so the neighbour is left out of the report"
        );
        let remedy = format!("walk again if cables were being moved; if not, {new_guid}");
        findings.add(&[end], Finding::fault("duplicate-guid", subnet.name(end), cause, remedy));
    }
    let mut guids = BTreeMap::<Guid, Vec<End>>::new();
    let mut lids = BTreeMap::<u16, Vec<End>>::new();
    for (end, port) in subnet.ports() {
        if let Some(guid) = port.guid {
            guids.entry(guid).or_default().push(end);
        }
        // A port ignores the low `lmc` bits of a LID.
        let low = (1 << port.lmc) - 1;
        for lid in port.lid.into_iter().flat_map(|lid| lid & !low..=lid | low) {
            lids.entry(lid).or_default().push(end);
        }
    }
    for (guid, ends) in guids.iter().filter(|(_, ends)| ends.len() > 1) {
        let (subject, cause) = (format!("port GUID {guid}"), shared(subnet, ends));
        findings.add(ends, Finding::fault("duplicate-guid", subject, cause, new_guid));
    }
    let mut reported = BTreeSet::new();
    for (lid, ends) in lids.iter().filter(|(_, ends)| ends.len() > 1 && reported.insert(*ends)) {
        let (subject, cause) = (format!("LID {lid}"), shared(subnet, ends));
        let remedy = "have one subnet manager assign the LIDs anew, as `opensm -r` does";
        findings.add(ends, Finding::fault("duplicate-lid", subject, cause, remedy));
    }
}

fn shared(subnet: &Subnet, ends: &[End]) -> String {
    format!("it is shared by {}", some_of(subnet, ends))
}

/// Checks a link's width or speed. A mode that both ends have disabled is taken to be intended.
fn rate<T: Copy + Ord + Display>(
    subnet: &Subnet,
    link: &Link,
    [a, b]: [&Modes<T>; 2],
    (code, unit, remedy): (&'static str, &str, &str),
    findings: &mut Findings,
) {
    let Some(active) = a.active.or(b.active) else { return };
    let better = |ours, theirs| best_of_both(ours, theirs).filter(|best| *best > active);
    let subject = || subnet.link_name(link.ends);
    if let Some(best) = better(&a.enabled, &b.enabled) {
        let cause = format!("it runs at {active}{unit}, and both ends support {best}{unit}");
        return findings.add(&link.ends, Finding::fault(code, subject(), cause, remedy));
    }
    let held = [(better(&a.supported, &b.enabled), 0), (better(&b.supported, &a.enabled), 1)];
    if let Some((Some(best), side)) = held.into_iter().max() {
        let cause = format!(
            "it runs at {active}{unit}, and both ends support {best}{unit}, but that is turned off \
             on {}",
            subnet.name(link.ends[side])
        );
        let remedy = "unless that is intended, enable it with ibportstate and reset the port";
        findings.add(&link.ends, Finding::fault(code, subject(), cause, remedy).into_advice());
    }
}

fn counters(subnet: &Subnet, end: End, port: &Port, saved: Option<&Port>, findings: &mut Findings) {
    let Some(now) = port.counters.as_ref().filter(|now| !now.is_empty()) else { return };
    let before = saved.and_then(|saved| saved.counters.as_ref());
    // Lists the counters of one category, and says whether any may have risen since the subnet was
    // saved.
    let summarize = |category| {
        let (mut counts, mut fresh) = (Vec::new(), false);
        for counter in COUNTERS.iter().filter(|counter| counter.category == category) {
            let Some(&count) = now.get(counter.name) else { continue };
            let stuck = count == counter.limit;
            fresh |= stuck || before.and_then(|before| before.get(counter.name)) != Some(&count);
            let note = if stuck { " or more (the counter's maximum)" } else { "" };
            counts.push(format!("{} {count}{note}", counter.name));
        }
        (!counts.is_empty()).then(|| (counts.join(", "), fresh))
    };
    let clear = subnet.node(end.node).and_then(|node| node.lid(end.port)).unwrap_or(0);
    let clear = format!("`perfquery -R {clear} {}` clears the counters", end.port);
    let mut add = |code, is_fault, cause: String, remedy: &str| {
        let finding = Finding::fault(code, subnet.name(end), cause, format!("{remedy}; {clear}"));
        findings.add(&[end], if is_fault { finding } else { finding.into_advice() });
    };
    match summarize(Category::Signal) {
        Some((counts, true)) => {
            let ends = subnet.links.iter().map(|link| link.ends).find(|ends| ends.contains(&end));
            let peer = ends.and_then(|ends| ends.into_iter().find(|other| *other != end));
            let to = peer.map(|peer| format!(" to {}", subnet.name(peer))).unwrap_or_default();
            let remedy =
                format!("if the counters keep rising, clean, reseat or replace the cable{to}");
            add("link-errors", true, counts, &remedy);
        }
        Some((counts, false)) => {
            add(
                "link-errors",
                false,
                format!("{counts}, none of them new"),
                "check later that the counters have not risen",
            );
        }
        None => {}
    }
    if let Some((counts, true)) = summarize(Category::Downed) {
        // Without a saved subnet, only this counter distinguishes a cut cable from an unused port.
        if port.state == Some(State::Down) {
            let cause = format!("the port is down, but has had a link: {counts}");
            add("port-down", false, cause, "unless its peer was turned off, check the cable");
        } else {
            let cause = format!("its link has been down: {counts}");
            add("link-downed", false, cause, "unless its peer was restarted, check the cable");
        }
    }
    if let Some((counts, true)) = summarize(Category::Drops) {
        let remedy = "look for congestion, a bad link elsewhere on the path, or a wrong P_Key";
        add("packets-dropped", false, counts, remedy);
    }
}

fn unread_counters(subnet: &Subnet, findings: &mut Findings) {
    let active = |port: &Port| port.state == Some(State::Active);
    let unread = subnet.ports().filter(|(end, port)| end.port != 0 && port.counters.is_none());
    let ends: Vec<_> = unread.filter(|(_, port)| active(port)).map(|(end, _)| end).collect();
    if !ends.is_empty() {
        let cause = "the error counters of these ports could not be read";
        let remedy = "walk from an active port that is a full member of the default partition, \
                      and check that `perfquery LID PORT` reaches them";
        let finding = Finding::fault("counters-unread", some_of(subnet, &ends), cause, remedy);
        findings.add(&[], finding.into_advice());
    }
}
