//! What describes a queue pair: its transport, size, state, attributes and counters.

use crate::{
    Access, Error, ErrorKind, Limits, Mtu, Opcode, Path, Psn, QpNumber, Result, SendFlags,
    SendRequest, check_limit,
};
use std::fmt;

/// The service that a queue pair gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Reliable connection: every operation, in order, acknowledged.
    #[default]
    Rc = 2,
    /// Unreliable connection: sends and writes, which may be lost.
    Uc = 3,
    /// Unreliable datagrams: sends of up to one MTU, to any number of peers.
    Ud = 4,
}

impl Transport {
    /// The transport for libibverbs' code.
    #[doc(hidden)]
    pub fn from_code(code: u32) -> Option<Self> {
        [Self::Rc, Self::Uc, Self::Ud].into_iter().find(|transport| *transport as u32 == code)
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Ud => "UD",
        })
    }
}

/// The state of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpState {
    /// RESET: the queues are empty, and accept no requests.
    Reset = 0,
    /// INIT: receives can be posted, but nothing arrives yet.
    Init = 1,
    /// RTR: the queue pair responds to its peer's requests.
    ReadyToReceive = 2,
    /// RTS: the queue pair sends and receives.
    ReadyToSend = 3,
    /// SQD: the send queue finishes the requests in progress and starts no others.
    SendQueueDrained = 4,
    /// SQE: a UC or UD send has failed. Sends are flushed, and receives go on.
    SendQueueError = 5,
    /// ERR: every request is flushed.
    Error = 6,
}

impl QpState {
    /// The state for libibverbs' code. An unknown code is the error state.
    #[doc(hidden)]
    #[inline]
    pub fn from_code(code: u32) -> Self {
        match code {
            0 => Self::Reset,
            1 => Self::Init,
            2 => Self::ReadyToReceive,
            3 => Self::ReadyToSend,
            4 => Self::SendQueueDrained,
            5 => Self::SendQueueError,
            _ => Self::Error,
        }
    }

    /// Whether sends may be posted in this state, even if they are then flushed.
    #[doc(hidden)]
    #[inline]
    pub fn takes_sends(self) -> bool {
        self as u32 >= Self::ReadyToSend as u32
    }
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][*self as usize])
    }
}

/// The size of a queue pair's two queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capacity {
    /// Requests that the send queue holds.
    pub send_depth: u32,
    /// Requests that the receive queue holds; zero with a shared receive queue.
    pub receive_depth: u32,
    /// Scatter/gather entries in one send request.
    pub send_sges: u32,
    /// Scatter/gather entries in one receive.
    pub receive_sges: u32,
    /// Bytes that can be sent inline.
    pub inline_bytes: u32,
}

impl Capacity {
    /// Refuses a queue pair that is too large for a device.
    #[doc(hidden)]
    pub fn check(&self, limits: &Limits) -> Result<()> {
        [
            ("send_depth", self.send_depth, limits.queue_depth),
            ("receive_depth", self.receive_depth, limits.queue_depth),
            ("send_sges", self.send_sges, limits.sges),
            ("receive_sges", self.receive_sges, limits.sges),
            ("inline_bytes", self.inline_bytes, limits.inline_bytes.unwrap_or(u32::MAX)),
        ]
        .into_iter()
        .try_for_each(|(field, value, max)| check_limit("create a queue pair", field, value, max))
    }

    /// Refuses a request that is too large for the send queue, and returns its length.
    ///
    /// # Safety
    /// The request's SGL must be valid.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn check_request(
        &self,
        operation: &'static str,
        request: &SendRequest,
    ) -> Result<u64> {
        check_limit(
            operation,
            "the number of SGEs (send_sges)",
            request.sge_count(),
            self.send_sges,
        )?;
        // SAFETY: passed on from the caller.
        let length = unsafe { request.sges() }.iter().map(|sge| u64::from(sge.length)).sum();
        if request.opcode == Opcode::ATOMIC_WRITE && (length, request.remote().0 % 8) != (8, 0) {
            let cause =
                "an atomic write must be 8 bytes long, to an address that is a multiple of 8";
            return Err(Error::new(ErrorKind::InvalidInput, operation, cause));
        }
        if request.flags.contains(SendFlags::INLINE) {
            if request.opcode.fetches() {
                let cause = "a read or an atomic cannot be inline";
                return Err(Error::new(ErrorKind::InvalidInput, operation, cause));
            }
            check_limit(
                operation,
                "the inline data (inline_bytes)",
                length,
                self.inline_bytes.into(),
            )?;
        }
        Ok(length)
    }
}

macro_rules! attributes {
    ($($(#[$doc:meta])* $field:ident: $type:ty,)*) => {
        /// Attributes of a queue pair. `modify` applies the fields that are `Some`, and `query`
        /// fills in the attributes that the queue pair has.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct QpAttributes {
            $($(#[$doc])* pub $field: Option<$type>,)*
        }

        impl QpAttributes {
            $($(#[$doc])*
            #[must_use]
            pub const fn $field(mut self, $field: $type) -> Self {
                self.$field = Some($field);
                self
            })*

            /// Copies the attributes that `changes` sets.
            #[doc(hidden)]
            pub fn merge(&mut self, changes: &Self) {
                $(self.$field = changes.$field.or(self.$field);)*
            }

            pub(crate) fn names(&self) -> Vec<&'static str> {
                [$(self.$field.map(|_| stringify!($field)),)*].into_iter().flatten().collect()
            }
        }
    };
}

attributes! {
    /// The state.
    state: QpState,
    /// The local port, counted from 1.
    port: u8,
    /// The partition, as an index into the port's P_Key table.
    pkey_index: u16,
    /// The remote operations that the queue pair lets its peer do.
    access: Access,
    /// The key that datagrams must carry to be received.
    qkey: u32,
    /// The address vector of the peer.
    path: Path,
    /// The largest packet on that path.
    path_mtu: Mtu,
    /// The peer's queue pair.
    dest_qpn: QpNumber,
    /// The next PSN to expect.
    rq_psn: Psn,
    /// The next PSN to send.
    sq_psn: Psn,
    /// Reads and atomics that this side has in flight at most.
    max_rd_atomic: u8,
    /// Reads and atomics that the peer may have in flight.
    max_dest_rd_atomic: u8,
    /// How long the peer waits after an RNR NAK, which says that no receive is posted: 1 is 10 µs,
    /// 31 is 492 ms, 0 is 655 ms.
    min_rnr_timer: u8,
    /// How long to wait for an acknowledgement: 4.096 µs × 2^`timeout`, or for ever if 0.
    timeout: u8,
    /// Retries when no acknowledgement comes, 0 to 7.
    retry_count: u8,
    /// Retries when the peer has no receive: 0 to 6, or 7 for no limit.
    rnr_retry: u8,
    /// Whether draining the send queue ends with an event.
    notify_drained: bool,
}

impl QpAttributes {
    /// A change to `state`, with no other attribute yet.
    pub fn to(state: QpState) -> Self {
        Self::default().state(state)
    }
}

/// What a queue pair has done since it was created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Requests of the send queue that succeeded.
    pub requests: u64,
    /// The bytes that those requests moved, in either direction.
    pub request_bytes: u64,
    /// Receives that succeeded.
    pub receives: u64,
    /// The bytes that those receives report.
    pub receive_bytes: u64,
    /// Requests and receives that failed, not counting those that were flushed.
    pub errors: u64,
    /// Times that a request waited because the peer had no receive.
    pub rnr_waits: u64,
    /// Unreliable messages that this queue pair could not deliver or could not take.
    pub dropped: u64,
    /// Copies to or from a peer's own memory that took a system call.
    pub kernel_copies: u64,
    /// Requests that the peer's process had to carry out.
    pub relayed: u64,
}
