//! An InfiniBand subnet: its nodes and links, what is wrong with them, and what has changed.
//!
//! `local_port` opens a port through `umad`. `walk` asks the subnet questions, which `mad` encodes
//! and `exchange` keeps in flight, and builds a [`Subnet`]. `checks` and `diff` judge it. Only Get
//! methods are sent, so the subnet is left as it was.

mod checks;
mod diff;
mod exchange;
mod local_port;
mod mad;
#[cfg(test)]
mod model;
mod report;
mod saved;
mod subnet;
#[cfg(test)]
mod tests;
#[allow(unsafe_code)]
mod umad;
mod walk;

pub use diff::{Change, ChangeKind};
pub use report::Report;
pub use saved::load;
pub use subnet::{Counters, End, Guid, Kind, Link, Node, Physical, Port, Speed, State, Subnet};

/// Walks the subnet of `device`, which is `NAME`, `NAME:PORT` or else the best InfiniBand port, and
/// judges it, against `saved` if there is one.
pub fn survey(device: Option<&str>, saved: Option<&Subnet>) -> anyhow::Result<Report> {
    let (name, mut port) = local_port::open(device)?;
    Report::new(walk::walk(&mut port, &name)?, saved)
}
