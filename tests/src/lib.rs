//! The harness of the conformance suite.
//!
//! A case is one function, which two processes run side by side. [`Run::a`] and [`Run::b`] give
//! them turns; the rest of the function runs in both. While one has its turn the other sleeps in a
//! system call, so every case also shows that a target needs no thread of its program.

#![expect(missing_debug_implementations, reason = "nothing prints the harness")]

mod departures;
mod end;
mod harness;
mod inventory;
mod memory;
pub mod pair;
mod run;
pub mod sandbox;
mod sides;
pub mod stranger;
mod work;

pub use departures::Departure;
pub use end::{Builder, End, PATIENCE};
pub use harness::{BY_ADDRESS, Case, Need, main};
pub use inventory::Inventory;
pub use memory::Block;
pub use run::{MemoryKind, Run};
pub use sides::{command_on_host, seed};
pub use work::Work;

/// A loopback address that no other test has, and so neither its UDP port.
pub fn private_loopback() -> std::net::IpAddr {
    [127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(2..255)].into()
}
