//! What a walk finds. Its JSON is also the saved format.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

/// A globally unique identifier. In JSON it is a string, since many readers round 64-bit numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Guid(pub u64);

impl Display for Guid {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{:#018x}", self.0)
    }
}

impl From<Guid> for String {
    fn from(guid: Guid) -> Self {
        guid.to_string()
    }
}

impl TryFrom<String> for Guid {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let number = text.strip_prefix("0x").and_then(|hex| u64::from_str_radix(hex, 16).ok());
        number.map(Self).ok_or_else(|| format!("{text:?} is not a GUID such as 0x0002c90300a1b2c3"))
    }
}

/// An enumeration whose values have one name, in text and in JSON.
macro_rules! named {
    ($(#[$about:meta])* $type:ident { $($value:ident = $name:literal),* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $type {
            $(#[doc = $name] #[serde(rename = $name)] $value),*
        }

        impl Display for $type {
            fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$value => $name),* })
            }
        }
    };
}

named! {
    /// What a node is.
    Kind { Switch = "switch", Router = "router", Adapter = "adapter" }
}

named! {
    /// The rate of a lane, slowest first.
    Speed { Sdr = "SDR", Ddr = "DDR", Qdr = "QDR", Fdr = "FDR", Edr = "EDR", Hdr = "HDR", Ndr = "NDR" }
}

named! {
    /// How far a port has come. Only an active one carries data.
    State { Down = "down", Init = "init", Armed = "armed", Active = "active" }
}

named! {
    /// What a port's physical layer is doing.
    Physical {
        Sleeping = "sleeping", Polling = "polling", Disabled = "disabled", Training = "training",
        Up = "up", Recovering = "recovering", Testing = "testing"
    }
}

/// The error counters that are not zero, by name.
pub type Counters = BTreeMap<String, u16>;

/// A port's widths or speeds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Modes<T> {
    pub(super) active: Option<T>,
    pub(super) supported: Vec<T>,
    /// Those of the supported ones that its settings allow.
    pub(super) enabled: Vec<T>,
}

impl<T> Default for Modes<T> {
    fn default() -> Self {
        Self { active: None, supported: Vec::new(), enabled: Vec::new() }
    }
}

pub(super) fn best_of_both<T: Copy + Ord>(ours: &[T], theirs: &[T]) -> Option<T> {
    ours.iter().copied().filter(|mode| theirs.contains(mode)).max()
}

/// A port. Port 0 of a switch is its management port, and has its address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// Its number on the node.
    pub number: u8,
    /// The outer ports of a switch have none.
    pub guid: Option<Guid>,
    /// Its first LID, if it has been given one.
    pub lid: Option<u16>,
    /// It has 2 to this power of LIDs.
    pub lmc: u8,
    /// `None` if the node did not say.
    pub state: Option<State>,
    /// `None` if the node did not say.
    pub physical_state: Option<Physical>,
    /// Whether a subnet manager runs behind it.
    pub manager: bool,
    /// `None` if they could not be read.
    pub counters: Option<Counters>,
    #[serde(skip)]
    pub(super) widths: Modes<u8>,
    #[serde(skip)]
    pub(super) speeds: Modes<Speed>,
}

impl Port {
    /// Whether management packets can cross its cable.
    pub(super) fn is_up(&self) -> bool {
        self.physical_state == Some(Physical::Up) || self.state > Some(State::Down)
    }
}

/// A switch, a router or an adapter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    /// The node's own GUID.
    pub guid: Guid,
    /// What it is.
    pub kind: Kind,
    /// What it calls itself, which can be any text.
    pub description: String,
    /// How many connectors it has.
    pub port_count: u8,
    /// By number: every port of a switch, and of other nodes those on this subnet.
    pub ports: Vec<Port>,
}

impl Node {
    pub(super) fn port(&self, number: u8) -> Option<&Port> {
        self.ports.iter().find(|port| port.number == number)
    }

    /// The LID at which a port answers.
    pub fn lid(&self, port: u8) -> Option<u16> {
        self.port(if self.kind == Kind::Switch { 0 } else { port })?.lid
    }
}

impl Display for Node {
    /// With the GUID, since many nodes keep the description that they left the factory with.
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.description.as_str() {
            "" => write!(f, "{}", self.guid),
            description => write!(f, "{description} ({})", self.guid),
        }
    }
}

/// A port of some node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct End {
    /// The node's GUID.
    pub node: Guid,
    /// The port's number.
    pub port: u8,
}

/// A cable that is up. What neither end would tell is `None`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    /// The lesser end comes first.
    pub ends: [End; 2],
    /// How many lanes are in use.
    pub width: Option<u8>,
    /// The rate of each.
    pub speed: Option<Speed>,
    /// The state of the end that has come less far.
    pub state: Option<State>,
    /// The most that both ends support.
    pub supported_width: Option<u8>,
    /// The most that both ends support.
    pub supported_speed: Option<Speed>,
}

impl Link {
    /// Its width and speed, as in `4x EDR`.
    pub fn rate(&self) -> String {
        let width = self.width.map_or("?".into(), |width| width.to_string());
        format!("{width}x {}", self.speed.map_or("?".into(), |speed| speed.to_string()))
    }
}

/// All that can be reached from one port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subnet {
    /// The local device and port, as in `mlx5_0:1`.
    pub device: String,
    /// That port, in the subnet's terms.
    pub origin: End,
    /// In the order of their GUIDs.
    pub nodes: Vec<Node>,
    /// In the order of their ends.
    pub links: Vec<Link>,
}

impl Subnet {
    /// The node of this GUID.
    pub fn node(&self, guid: Guid) -> Option<&Node> {
        self.nodes.binary_search_by_key(&guid, |node| node.guid).ok().map(|at| &self.nodes[at])
    }

    /// The port at this end.
    pub fn port(&self, end: End) -> Option<&Port> {
        self.node(end.node)?.port(end.port)
    }

    /// Every port, in order.
    pub fn ports(&self) -> impl Iterator<Item = (End, &Port)> {
        self.nodes.iter().flat_map(|node| {
            node.ports.iter().map(|port| (End { node: node.guid, port: port.number }, port))
        })
    }

    /// The link between two ends.
    pub fn link(&self, ends: [End; 2]) -> Option<&Link> {
        self.links.binary_search_by_key(&ends, |link| link.ends).ok().map(|at| &self.links[at])
    }

    pub(super) fn is_switch(&self, end: End) -> bool {
        self.node(end.node).is_some_and(|node| node.kind == Kind::Switch)
    }

    pub(super) fn name(&self, End { node, port }: End) -> String {
        format!("{} port {port}", self.node(node).map_or(node.to_string(), Node::to_string))
    }

    pub(super) fn link_name(&self, [one, other]: [End; 2]) -> String {
        format!("{} to {}", self.name(one), self.name(other))
    }
}
