//! What has changed since a subnet was saved. Nodes are matched by GUID, and links by their ends.

use super::checks::some_of;
use super::mad::COUNTERS;
use super::report::Findings;
use super::subnet::{End, Guid, Link, Subnet};
use crate::Finding;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

/// The kind of a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ChangeKind {
    /// A node can no longer be reached.
    NodeLost,
    /// A node is new.
    NodeAdded,
    /// A node has another description.
    NodeRenamed,
    /// A link is gone.
    LinkLost,
    /// A link is new.
    LinkAdded,
    /// A cable leads to another port.
    LinkMoved,
    /// A link has another width, speed or state.
    LinkChanged,
    /// A port has another LID.
    LidChanged,
    /// A counter is higher.
    CounterRose,
    /// A counter is lower, so it has been cleared.
    CounterReset,
}

/// One difference. Its texts may contain names that devices chose, so escape them to print.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Change {
    /// The kind of the change.
    pub kind: ChangeKind,
    /// The node, link or port, in words.
    pub subject: String,
    /// The node, if the change concerns a whole node.
    pub node: Option<Guid>,
    /// The port, or the two ends of the link.
    pub ends: Vec<End>,
    /// The old value, if there was one.
    pub before: Option<String>,
    /// The new value, if there is one.
    pub after: Option<String>,
}

impl Change {
    fn of_node(kind: ChangeKind, guid: Guid, subject: impl Display) -> Self {
        Self { node: Some(guid), ..Self::at(kind, &[], subject.to_string()) }
    }

    fn at(kind: ChangeKind, ends: &[End], subject: String) -> Self {
        Self { kind, subject, node: None, ends: ends.to_vec(), before: None, after: None }
    }

    fn values(self, before: impl Display, after: impl Display) -> Self {
        Self { before: Some(before.to_string()), after: Some(after.to_string()), ..self }
    }
}

pub(super) fn compare(old: &Subnet, new: &Subnet, findings: &mut Findings) -> Vec<Change> {
    let mut changes = Vec::new();
    nodes(old, new, &mut changes, findings);
    links(old, new, &mut changes, findings);
    ports(old, new, &mut changes);
    changes.sort_by_key(|change| change.kind);
    changes
}

fn nodes(old: &Subnet, new: &Subnet, changes: &mut Vec<Change>, findings: &mut Findings) {
    let mut neighbours = BTreeMap::<Guid, Vec<End>>::new();
    for &Link { ends: [a, b], .. } in &old.links {
        neighbours.entry(a.node).or_default().push(b);
        neighbours.entry(b.node).or_default().push(a);
    }
    for node in &old.nodes {
        let Some(now) = new.node(node.guid) else {
            changes.push(Change::of_node(ChangeKind::NodeLost, node.guid, node));
            let mut ends = neighbours.remove(&node.guid).unwrap_or_default();
            ends.retain(|end| new.node(end.node).is_some());
            let (place, remedy) = match ends.is_empty() {
                true => ("behind other lost nodes".into(), "bring those nodes back first"),
                false => (format!("on {}", some_of(old, &ends)), "check its power and its cables"),
            };
            let cause = format!("this {} can no longer be reached; it was {place}", node.kind);
            findings.add(&[], Finding::fault("node-lost", node, cause, remedy));
            continue;
        };
        if now.description != node.description {
            let change = Change::of_node(ChangeKind::NodeRenamed, node.guid, now);
            changes.push(change.values(&node.description, &now.description));
        }
    }
    let added = new.nodes.iter().filter(|node| old.node(node.guid).is_none());
    changes.extend(added.map(|node| Change::of_node(ChangeKind::NodeAdded, node.guid, node)));
}

/// What stays the same when a cable is moved, by which a lost link is matched with an added link.
///
/// A switch port that now leads to another adapter is no anchor: the first adapter has lost its
/// link.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Anchor {
    Nodes(Guid, Guid),
    AdapterPort(End),
    PortBetweenSwitches(End),
}

/// A link's anchors, in two groups. The more reliable group comes first.
fn anchors(subnet: &Subnet, ends @ [a, b]: [End; 2]) -> [Vec<Anchor>; 2] {
    let adapters = ends.into_iter().filter(|&end| !subnet.is_switch(end));
    let mut ports: Vec<_> = adapters.map(Anchor::AdapterPort).collect();
    if ports.is_empty() {
        ports.extend(ends.map(Anchor::PortBetweenSwitches));
    }
    [vec![Anchor::Nodes(a.node, b.node)], ports]
}

fn links(old: &Subnet, new: &Subnet, changes: &mut Vec<Change>, findings: &mut Findings) {
    let only_in = |ours: &Subnet, theirs: &Subnet| -> BTreeSet<_> {
        ours.links
            .iter()
            .map(|link| link.ends)
            .filter(|&ends| theirs.link(ends).is_none())
            .collect()
    };
    let (mut lost, mut added) = (only_in(old, new), only_in(new, old));
    let mut pairs: Vec<_> = old.links.iter().map(|link| (link.ends, link.ends)).collect();
    for group in 0..2 {
        let mut candidates = BTreeMap::<_, Vec<_>>::new();
        for &ends in &added {
            for &anchor in &anchors(new, ends)[group] {
                candidates.entry(anchor).or_default().push(ends);
            }
        }
        lost.retain(|&was| {
            let anchors = &anchors(old, was)[group];
            let mut matches = anchors.iter().filter_map(|anchor| candidates.get(anchor)).flatten();
            let moved = matches.find(|ends| added.remove(*ends));
            pairs.extend(moved.map(|&is| (was, is)));
            moved.is_none()
        });
    }
    for ends in lost {
        let subject = old.link_name(ends);
        // The finding for a lost node covers its links.
        if ends.iter().all(|end| new.node(end.node).is_some()) {
            let remedy =
                "check the cable and both ports; if the change is intended, save the subnet anew";
            findings.add(&[], Finding::fault("link-lost", &subject, "the link is gone", remedy));
        }
        changes.push(Change::at(ChangeKind::LinkLost, &ends, subject));
    }
    let change = |kind, ends: [End; 2]| Change::at(kind, &ends, new.link_name(ends));
    changes.extend(added.into_iter().map(|ends| change(ChangeKind::LinkAdded, ends)));
    for (was, is) in pairs.into_iter().filter_map(|(was, is)| old.link(was).zip(new.link(is))) {
        if was.ends != is.ends {
            let moved = change(ChangeKind::LinkMoved, is.ends);
            changes.push(moved.values(old.link_name(was.ends), new.link_name(is.ends)));
        }
        if (was.width, was.speed, was.state) == (is.width, is.speed, is.state) {
            continue;
        }
        let text = |link: &Link| {
            link.state.map_or(link.rate(), |state| format!("{} {state}", link.rate()))
        };
        changes.push(change(ChangeKind::LinkChanged, is.ends).values(text(was), text(is)));
        if is.width.is_some() && is.width < was.width || is.speed.is_some() && is.speed < was.speed
        {
            let cause = format!("the link ran at {}, and now runs at {}", was.rate(), is.rate());
            let remedy = "check the cable and the ports' settings";
            let finding = Finding::fault("link-degraded", new.link_name(is.ends), cause, remedy);
            findings.add(&is.ends, finding);
        }
    }
}

fn ports(old: &Subnet, new: &Subnet, changes: &mut Vec<Change>) {
    for (end, is) in new.ports() {
        let Some(was) = old.port(end) else { continue };
        if let Some((before, after)) = was.lid.zip(is.lid).filter(|(was, is)| was != is) {
            let change = Change::at(ChangeKind::LidChanged, &[end], new.name(end));
            changes.push(change.values(before, after));
        }
        let (Some(was), Some(is)) = (&was.counters, &is.counters) else { continue };
        for name in COUNTERS.iter().map(|counter| counter.name) {
            let [before, after] = [was, is].map(|counts| counts.get(name).copied().unwrap_or(0));
            if before != after {
                let kind =
                    if after > before { ChangeKind::CounterRose } else { ChangeKind::CounterReset };
                let subject = format!("{name} of {}", new.name(end));
                changes.push(Change::at(kind, &[end], subject).values(before, after));
            }
        }
    }
}
