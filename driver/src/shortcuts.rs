//! The special cases that exist only for speed, and the switch that turns them off.
//!
//! A shortcut must gain at least 10% on work that users do, and must not change any result. The
//! module that implements a shortcut states its gain. `FERROCE_TEST_SHORTCUTS_OFF` turns shortcuts
//! off, so that the tests can run the general code alone and a benchmark can measure each gain.

use crate::{Result, fill};

bitflags::bitflags! {
    /// A set of shortcuts.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Shortcuts: u32 {
        /// The safe API matches a CQE that arrives in order without its slow path.
        const IN_ORDER_CQE = 1 << 0;
        /// The soft NIC tries each request of one SGE in code that is compiled for its opcode.
        const FAST_PATH = 1 << 1;
        /// The soft NIC's responders put CQEs straight into the array of a poll.
        const DIRECT_POLL = 1 << 2;
        /// Requests that follow each other with one key have the key looked up once.
        const KEY_CACHE = 1 << 3;
        /// A post starts to take the peer's cache line before it checks anything.
        const POST_PREFETCH = 1 << 4;
        /// A sender checks many of the peer's receives in one cache line.
        const RECV_RUN = 1 << 5;
        /// Small sends that are posted together share a cache line.
        const SLOT_PACKING = 1 << 6;
        /// A medium send into the program's own memory is copied twice, with no system call.
        const BUFFERED_SEND = 1 << 7;
        /// Both processes copy a large send into the program's own memory.
        const COOPERATIVE_COPY = 1 << 8;
        /// The progress thread spins for the next packets of a bulk transfer.
        const BULK_SPIN = 1 << 9;
        /// A packet's payload is copied and summed in one pass.
        const CRC_COPY = 1 << 10;
        /// The fabric posts a put of up to 64 bytes inline, without queueing a transfer.
        const FABRIC_INLINE_PUT = 1 << 11;
        /// The fabric copies an eager message straight to a call that waits for the message.
        const FABRIC_BLOCKING_RECV = 1 << 12;
        /// The fabric lets a receiver read a bounce buffer while the sender still fills it.
        const FABRIC_PIPELINED_COPY = 1 << 13;
        /// The fabric keeps registered bounce buffers for later sends.
        const FABRIC_BOUNCE_CACHE = 1 << 14;
        /// The fabric has the target read the operands of a large accumulate.
        const FABRIC_RENDEZVOUS_ACCUMULATE = 1 << 15;
        /// The fabric polls after every eighth small post, instead of when a send queue fills.
        const FABRIC_EARLY_POLL = 1 << 16;
        /// A run of requests for the program's own memory goes through the ring, with no system call.
        const STREAM = 1 << 17;
        /// A send that has found no receive on this host watches for one.
        const RNR_WATCH = 1 << 18;
        /// The ends of a stream of sends on this host let messages and receives gather.
        const PACING = 1 << 19;
        /// One fence serves both for a post's lock and for its hazard.
        const EARLY_HAZARD = 1 << 20;
        /// The fabric reaches the windows and messages of ranks on this host by loads and stores.
        const FABRIC_MAPPED_WINDOWS = 1 << 21;
        /// A copy for a reader on a distant core goes past the caches.
        const CACHE_BYPASS = 1 << 22;
    }
}

impl Shortcuts {
    /// The shortcuts in force: all but those in `FERROCE_TEST_SHORTCUTS_OFF`, which holds `all` or
    /// names that are separated by commas.
    pub fn from_env() -> Result<Self> {
        let mut off = None;
        fill(&mut off, "FERROCE_TEST_SHORTCUTS_OFF", Self::parse)?;
        Ok(off.map_or(Self::all(), Self::complement))
    }

    fn parse(list: &str) -> Result<Self, String> {
        let parse_name = |name: &str| match name.trim().to_ascii_uppercase().as_str() {
            "ALL" => Ok(Self::all()),
            name => Self::from_name(name).ok_or_else(|| {
                let known: Vec<_> = Self::all().iter_names().map(|(name, _)| name).collect();
                format!("use all, or some of {}", known.join(", ").to_ascii_lowercase())
            }),
        };
        list.split(',').map(parse_name).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_shortcut_is_refused_with_the_known_names() {
        assert_eq!(Shortcuts::parse("all"), Ok(Shortcuts::all()));
        assert_eq!(Shortcuts::parse(" In_Order_Cqe "), Ok(Shortcuts::IN_ORDER_CQE));
        assert!(Shortcuts::parse("in_order_cqe,in").unwrap_err().contains("in_order_cqe"));
    }
}
