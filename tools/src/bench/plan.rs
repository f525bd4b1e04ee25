//! The description of one measurement. The client decides on the plan, and sends it to the server.

use clap::ValueEnum;
use ferroce::Transport;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Verb {
    Send,
    Write,
    Read,
    Atomic,
}

impl Verb {
    pub(super) const ALL: [Self; 4] = [Self::Send, Self::Write, Self::Read, Self::Atomic];

    /// Whether the bytes travel to the side that posts.
    pub(super) fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::Atomic)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Test {
    pub(super) verb: Verb,
    pub(super) latency: bool,
}

impl Test {
    pub(super) fn all() -> impl Iterator<Item = Self> {
        [true, false].into_iter().flat_map(|latency| Verb::ALL.map(|verb| Self { verb, latency }))
    }

    /// Whether the server answers each message with a message of its own.
    pub(super) fn is_ping_pong(self) -> bool {
        self.latency && !self.verb.fetches()
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = ["send", "write", "read", "atomic"][self.verb as usize];
        f.pad(&format!("{verb}-{}", if self.latency { "lat" } else { "bw" }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(super) enum MemoryKind {
    /// Memory that the library allocates
    Shared,
    /// The program's own memory: a registered Vec
    Heap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "UPPERCASE")]
#[value(rename_all = "UPPER")]
pub(super) enum Connection {
    Rc,
    Uc,
    Ud,
}

impl Connection {
    pub(super) fn transport(self) -> Transport {
        [Transport::Rc, Transport::Uc, Transport::Ud][self as usize]
    }

    pub(super) fn carries(self, verb: Verb) -> bool {
        match self {
            Self::Rc => true,
            Self::Uc => !verb.fetches(),
            Self::Ud => verb == Verb::Send,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Length {
    /// Messages on each queue pair.
    Iterations(u64),
    Time(Duration),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Plan {
    pub(super) test: Test,
    pub(super) bytes: u32,
    pub(super) length: Length,
    pub(super) memory: MemoryKind,
    pub(super) connection: Connection,
    pub(super) qps: u32,
    pub(super) tx_depth: u32,
    pub(super) post_list: u32,
    /// One request in this many is signaled.
    pub(super) cq_mod: u32,
    pub(super) mtu: Option<u32>,
    pub(super) inline_bytes: Option<u32>,
    pub(super) bidirectional: bool,
    pub(super) events: bool,
    pub(super) rdma_cm: bool,
    /// The seed of the payload's pattern.
    pub(super) seed: u64,
}

/// Which end of a measurement a process is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Client,
    Server,
}

impl Side {
    pub(super) fn other(self) -> Self {
        if self == Self::Client { Self::Server } else { Self::Client }
    }
}

impl Plan {
    /// Whether `side` posts requests.
    pub(super) fn posts(&self, side: Side) -> bool {
        side == Side::Client || self.bidirectional || self.test.is_ping_pong()
    }

    /// The payload that `side` sends. No byte is zero, so that a byte that was never written shows.
    pub(super) fn pattern(&self, side: Side) -> Vec<u8> {
        let mut bytes = vec![0; self.bytes as usize];
        fastrand::Rng::with_seed(self.seed ^ side as u64).fill(&mut bytes);
        bytes.iter_mut().for_each(|byte| *byte = (*byte).max(1));
        bytes
    }
}
