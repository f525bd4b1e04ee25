//! Work completions (CQEs), with the layout of `ibv_wc`.

use crate::{QpNumber, RemoteKey};
use std::fmt;

/// How a work request ended.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Status(pub u32);

macro_rules! statuses {
    ($($name:ident = $code:literal, $c_name:literal, $meaning:literal;)*) => {
        impl Status {
            $(#[doc = concat!("`IBV_WC_", $c_name, "`: ", $meaning, ".")]
            pub const $name: Self = Self($code);)*

            fn describe(self) -> Option<(&'static str, &'static str)> {
                match self {
                    $(Self::$name => Some(($c_name, $meaning)),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    SUCCESS = 0, "SUCCESS", "the request succeeded";
    LOCAL_LENGTH = 1, "LOC_LEN_ERR", "the message does not fit the local buffer or the path";
    LOCAL_OPERATION = 2, "LOC_QP_OP_ERR", "this queue pair cannot do that operation";
    LOCAL_PROTECTION = 4, "LOC_PROT_ERR", "a local buffer has a bad key, range or rights";
    FLUSHED = 5, "WR_FLUSH_ERR", "the queue pair was in the error state, after an earlier failure, a disconnect or a change to ERR";
    WINDOW_BIND = 6, "MW_BIND_ERR", "the memory window could not be bound or invalidated";
    BAD_RESPONSE = 7, "BAD_RESP_ERR", "the peer answered with something unexpected";
    LOCAL_ACCESS = 8, "LOC_ACCESS_ERR", "the peer's request had a bad key, range or rights";
    REMOTE_INVALID_REQUEST = 9, "REM_INV_REQ_ERR", "the peer refused the request: its receive is too small, an atomic is unaligned, or its queue pair forbids the operation";
    REMOTE_ACCESS = 10, "REM_ACCESS_ERR", "the remote key, range or rights are wrong";
    REMOTE_OPERATION = 11, "REM_OP_ERR", "the peer's receive has a bad key, range or rights";
    RETRY_EXCEEDED = 12, "RETRY_EXC_ERR", "the peer did not answer: it is gone, unreachable or not connected to this queue pair";
    RNR_RETRY_EXCEEDED = 13, "RNR_RETRY_EXC_ERR", "the peer had no receive posted";
    REMOTE_ABORT = 16, "REM_ABORT_ERR", "the peer aborted the operation";
    FATAL = 19, "FATAL_ERR", "the device failed";
    RESPONSE_TIMEOUT = 20, "RESP_TIMEOUT_ERR", "the response did not come in time";
    GENERAL = 21, "GENERAL_ERR", "the device reported an error that has no name";
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.describe() {
            Some((name, meaning)) => write!(f, "{meaning} ({name})"),
            None => write!(f, "the device reported status {}", self.0),
        }
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.describe() {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "Status({})", self.0),
        }
    }
}

/// What a completed request did.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Operation(pub u32);

impl Operation {
    /// `IBV_WC_SEND`: a send of any kind.
    pub const SEND: Self = Self(0);
    /// `IBV_WC_RDMA_WRITE`: an RDMA write, with or without an immediate value.
    pub const WRITE: Self = Self(1);
    /// `IBV_WC_RDMA_READ`: an RDMA read.
    pub const READ: Self = Self(2);
    /// `IBV_WC_COMP_SWAP`: a compare-and-swap.
    pub const COMPARE_AND_SWAP: Self = Self(3);
    /// `IBV_WC_FETCH_ADD`: a fetch-and-add.
    pub const FETCH_AND_ADD: Self = Self(4);
    /// `IBV_WC_BIND_MW`: the binding of a memory window.
    pub const BIND_WINDOW: Self = Self(5);
    /// `IBV_WC_LOCAL_INV`: a local invalidation.
    pub const LOCAL_INVALIDATE: Self = Self(6);
    #[doc(hidden)]
    pub const ATOMIC_WRITE: Self = Self(9);
    /// `IBV_WC_RECV`: a receive that a send filled.
    pub const RECEIVE: Self = Self(128);
    /// `IBV_WC_RECV_RDMA_WITH_IMM`: a receive that a write with an immediate value used, leaving
    /// its buffer alone.
    pub const RECEIVE_WRITE: Self = Self(129);

    /// Whether the request came from a receive queue.
    #[inline]
    pub const fn is_receive(self) -> bool {
        self.0 & Self::RECEIVE.0 != 0
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::SEND => "send",
            Self::WRITE => "write",
            Self::READ => "read",
            Self::COMPARE_AND_SWAP => "compare-and-swap",
            Self::FETCH_AND_ADD => "fetch-and-add",
            Self::BIND_WINDOW => "window bind",
            Self::LOCAL_INVALIDATE => "local invalidate",
            Self::RECEIVE => "receive",
            Self::RECEIVE_WRITE => "receive of a write",
            Self(code) => return write!(f, "operation {code}"),
        })
    }
}

bitflags::bitflags! {
    /// Which optional parts of a [`WorkCompletion`] are present.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    #[repr(transparent)]
    pub struct CompletionFlags: u32 {
        /// `IBV_WC_GRH`: the first 40 bytes of the UD receive hold a network header.
        const GRH = 1;
        /// `IBV_WC_WITH_IMM`: the message carried an immediate value.
        const IMMEDIATE = 1 << 1;
        /// `IBV_WC_WITH_INV`: the message invalidated a key.
        const INVALIDATED = 1 << 3;
    }
}

/// The result of a work request: an `ibv_wc`. Unless `status` is [`Status::SUCCESS`], only `wr_id`,
/// `status`, `vendor_err` and `qp_num` mean anything.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[non_exhaustive]
pub struct WorkCompletion {
    /// The request's `wr_id`.
    pub wr_id: u64,
    /// How the request ended.
    pub status: Status,
    /// The request's operation.
    pub operation: Operation,
    /// The device's own code for the cause of an error.
    pub vendor_err: u32,
    /// The bytes received, read or written by the peer. For UD the count includes the 40 bytes of
    /// the GRH.
    pub byte_len: u32,
    /// The immediate in network byte order, or the invalidated key.
    #[doc(hidden)]
    pub extra: u32,
    /// The local queue pair.
    pub qp_num: QpNumber,
    /// The sender of a datagram.
    pub src_qp: QpNumber,
    /// Which optional parts are present.
    pub flags: CompletionFlags,
    /// The partition of a management datagram.
    pub pkey_index: u16,
    /// The LID that a datagram came from.
    pub slid: u16,
    /// The service level of a datagram.
    pub sl: u8,
    /// The low bits of the LID that a datagram was sent to.
    pub dlid_path_bits: u8,
}

impl WorkCompletion {
    /// The immediate value, in host byte order.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.flags.contains(CompletionFlags::IMMEDIATE).then(|| u32::from_be(self.extra))
    }

    /// The key that the message invalidated.
    #[inline]
    pub fn invalidated(&self) -> Option<RemoteKey> {
        self.flags.contains(CompletionFlags::INVALIDATED).then_some(RemoteKey(self.extra))
    }
}

/// Which completions an armed completion queue reports to its channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Notify {
    /// The next error, or the next receive whose sender marked it solicited.
    Solicited,
    /// The next completion.
    Any,
}
