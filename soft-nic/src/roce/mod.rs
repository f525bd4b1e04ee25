//! RoCE v2, as pure state machines: no socket, thread, clock or `unsafe`. Time and packets come in
//! as arguments, and memory is behind traits.
//!
//! | module | job |
//! | --- | --- |
//! | `opcode`, `packet`, `icrc` | The format of a packet |
//! | `requester`, `completer` | Cuts requests into packets, and reads the answers |
//! | `recovery` | Sends them again when no answer comes |
//! | `pace` | How much may be unanswered, and for how long |
//! | `responder` | Carries requests out once and in order, and answers them |
//! | `cm` | The connection manager |
//! | `faults` | Loses, repeats, reorders, corrupts and delays packets, from a seed |
//! | `tally` | What is counted |
//! | `fuzz` | What the fuzzers run |

#![forbid(unsafe_code)]

pub(crate) mod cm;
mod completer;
pub(crate) mod faults;
#[cfg(any(test, fuzzing))]
#[cfg_attr(test, allow(unreachable_pub, reason = "only a fuzzer's build exports it"))]
pub mod fuzz;
pub(crate) mod icrc;
pub(crate) mod opcode;
mod pace;
pub(crate) mod packet;
mod recovery;
pub(crate) mod requester;
pub(crate) mod responder;
pub(crate) mod tally;
#[cfg(test)]
mod tests;

use icrc::Lead;
use packet::Header;
use tally::Count;

/// The UDP port that every packet goes to.
pub(crate) const PORT: u16 = 4791;
/// The most packets that a requester has unanswered.
pub(crate) const LARGEST_WINDOW: u32 = 256;

/// The place of a packet's payload.
pub(crate) struct Payload<'a> {
    pub(crate) bytes: &'a mut [u8],
    /// The ICRC up to here, if whoever fills the place may carry that on.
    pub(crate) sum_before: Option<Lead>,
    /// Where that has led.
    pub(crate) sum_after: Option<u32>,
}

impl<'a> From<&'a mut [u8]> for Payload<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { bytes, sum_before: None, sum_after: None }
    }
}

/// Where a state machine puts its packets.
pub(crate) trait Sink {
    /// Sends a packet with `length` bytes of payload, unless `fill` fails to provide them.
    fn send<E>(
        &mut self,
        header: &Header,
        length: usize,
        fill: impl FnOnce(&mut Payload<'_>) -> Result<(), E>,
    ) -> Result<(), E>;

    fn count(&mut self, what: Count);

    /// Hears that `count` packets of `mtu` bytes follow, from `psn` on. None has been sent before.
    #[inline]
    fn expect_run(&mut self, _psn: u32, _count: usize, _mtu: usize) {}

    #[inline]
    fn send_bare(&mut self, header: &Header) {
        let Ok(()) = self.send::<std::convert::Infallible>(header, 0, |_| Ok(()));
    }
}

/// How far the sequence number `psn` is ahead of `from`, both taken to 24 bits. Half of all
/// numbers count as behind.
#[inline]
fn distance(from: u32, psn: u32) -> i32 {
    (psn.wrapping_sub(from) << 8) as i32 >> 8
}

/// The packets of a message. An empty one has one too.
#[inline]
fn packets(length: u32, mtu_bits: u32) -> u32 {
    (length.saturating_sub(1) >> mtu_bits) + 1
}
