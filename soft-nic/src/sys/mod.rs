//! Linux and the processor: system calls, assembly and SIMD. This layer imports no other module of
//! the crate.

#![allow(unsafe_code)]

mod backtrace;
mod blocked_call;
pub(crate) mod copy;
pub(crate) mod crc_copy;
mod error;
mod fork;
mod interface;
mod interpose;
mod mapping;
mod memory;
mod namespace_marks;
pub(crate) mod prefetch;
mod process;
mod procfs;
mod program_memory;
mod routing;
mod socket;
pub(crate) mod spin_lock;
mod thread;
mod udp;
pub mod valgrind;
mod vma;
mod wake;
pub(crate) mod xdp;

pub(crate) use backtrace::{module_of, return_addresses};
pub(crate) use blocked_call::awaits_descriptor;
pub use error::limit_to_raise;
pub(crate) use error::{is_out_of_descriptors, out_of_resources};
pub use fork::{Generation, PerProcess, without_fork};
pub(crate) use interface::{Ethernet, Interface, InterfaceChanges};
pub use interpose::Next;
pub(crate) use mapping::{CopiedOnFork, Mapping};
pub(crate) use memory::{
    GuardPage, MemoryFile, advise_huge_pages, installed_memory, make_read_only, page_size, populate,
};
pub(crate) use namespace_marks::NamespaceMarks;
pub(crate) use process::{
    Activity, CopyError, DeathWatch, Direction, IOVECS, ProcessId, at_exit, exit_at_once, has_died,
    request_short_time_slice,
};
pub(crate) use program_memory::UNMAP_THREAD;
pub(crate) use program_memory::{
    CopyGuard, PeerCopies, RegionId, TrackedRegion, Tracker, Usage, are_copies_cheap, catch_faults,
};
pub use program_memory::{before_unmapping, expect_unmapping, is_registered, unmapping_by};
pub(crate) use routing::{NextHop, Routing};
pub(crate) use socket::{
    Descriptors, PENDING_CONNECTIONS, Socket, SocketSet, SpareDescriptor, note_opening_user, user,
};
pub(crate) use thread::ThreadUsage;
pub use thread::{Thread, without_cancellation};
pub(crate) use udp::{
    DATAGRAM_BYTES, DATAGRAMS_PER_CALL, Datagrams, HOP_LIMIT, IpFields, SEGMENTS, UdpSocket,
};
pub(crate) use vma::has_shared_file;
pub use vma::may_be_shared;
pub(crate) use wake::{EventFd, Readiness, await_any, futex_wait, futex_wake};

/// The UDP port that IANA has assigned to RoCE v2.
pub(crate) const ROCE_PORT: u16 = 4791;

/// Unpredictable bits, for keys and names.
pub(crate) fn random() -> std::io::Result<u64> {
    getrandom::u64().map_err(|error| std::io::Error::other(error.to_string()))
}

/// The monotonic time in whole seconds, from a clock that is several times cheaper to read than
/// `Instant`.
#[inline]
pub(crate) fn this_second() -> i64 {
    nix::time::ClockId::CLOCK_MONOTONIC_COARSE.now().map_or(0, |now| now.tv_sec())
}

/// The time by `CLOCK_MONOTONIC`.
pub fn monotonic_time() -> std::time::Duration {
    nix::time::ClockId::CLOCK_MONOTONIC.now().map_or_else(|_| Default::default(), Into::into)
}
