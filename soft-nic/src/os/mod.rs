//! Every call to the operating system. A port replaces this module alone.

mod fork;
mod interface;
mod memory;
mod onlooker;
mod probe;
mod process;
mod routing;
mod socket;
mod udp;
mod wake;
pub(crate) mod xdp;

pub use fork::{Generation, PerProcess};
pub(crate) use interface::{Ethernet, Interface};
pub(crate) use memory::{
    GuardPage, MemoryFile, installed_memory, make_read_only, page_size, populate,
};
pub use probe::expect_unmapping;
pub(crate) use probe::{has_hole, is_wary};
pub(crate) use process::{
    Activity, CopyError, DeathWatch, Direction, ProcessId, become_agent, has_died, without_signals,
};
pub(crate) use routing::{NextHop, Routing};
pub(crate) use socket::{Descriptors, Socket, SocketSet, user};
pub(crate) use udp::{
    DATAGRAM_BYTES, DATAGRAMS_PER_CALL, Datagram, Datagrams, GLANCE_BYTES, HOP_LIMIT, Marks,
    SEGMENTS, UdpSocket,
};
pub(crate) use wake::{Bell, await_any, futex_wait, futex_wake};

/// Unpredictable bits, for keys and names.
pub(crate) fn random() -> std::io::Result<u64> {
    getrandom::u64().map_err(|error| std::io::Error::other(error.to_string()))
}

/// A clock that is several times cheaper to read than `Instant`.
#[inline]
pub(crate) fn this_second() -> i64 {
    nix::time::ClockId::CLOCK_MONOTONIC_COARSE.now().map_or(0, |now| now.tv_sec())
}
