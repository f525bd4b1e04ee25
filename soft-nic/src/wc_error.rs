//! Why a request failed, more exactly than its status can say. The cause travels in the
//! completion's `vendor_err`.

use ferroce_driver::Status;
use std::io;

macro_rules! causes {
    ($($name:ident: $text:literal,)*) => {
        /// The codes are shared with peers: add new causes at the end.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum Cause {
            /// The status says all that is known.
            Unknown,
            $(#[doc = $text] $name,)*
        }

        impl Cause {
            pub(crate) fn from_code(code: u32) -> Self {
                [$(Self::$name,)*].into_iter().find(|c| *c as u32 == code).unwrap_or(Self::Unknown)
            }

            /// A description of the cause, for error messages.
            pub fn text(self) -> Option<&'static str> {
                match self {
                    Self::Unknown => None,
                    $(Self::$name => Some($text),)*
                }
            }
        }
    };
}

causes! {
    BadKey: "the key is unknown or was revoked",
    OtherDomain: "the key belongs to another protection domain",
    OtherQueuePair: "the type 2 window was bound by another queue pair",
    OutOfRange: "the bytes reach outside the region or window",
    NoRight: "the region or window was not given the access that this request needs",
    Unmapped: "the memory was unmapped, protected or truncated while it was registered",
    QpForbids: "the responder's access attribute (qp_access_flags) forbids this operation, or its max_dest_rd_atomic is 0",
    Unaligned: "an atomic's address must be a multiple of 8",
    AtomicLength: "an atomic's local buffer must be exactly 8 bytes",
    TooLong: "a message can be at most 2 GiB",
    AboveMtu: "a datagram can be at most one MTU",
    ReceiveTooSmall: "the receive buffer is smaller than the message",
    NoReceive: "post receives before the peer sends, or raise rnr_retry",
    WrongTransport: "UD can only send, and UC can neither read nor do atomics",
    UnknownOpcode: "there is no such opcode",
    NoProcess: "no process of this user in this network namespace has that QP number",
    Incompatible: "the peer's process could not be attached, as when it runs another version of Ferroce",
    NoQueuePair: "the peer's queue pair is reset or destroyed",
    PeerNotReady: "the peer's queue pair is still in INIT, so it has not connected",
    PeerFailed: "the peer's queue pair is in the error state",
    PeerElsewhere: "the peer's queue pair is of another transport, or connected to another queue pair",
    WrongPsn: "this sq_psn differs from the peer's rq_psn",
    PeerSilent: "the peer's process does not answer: it is frozen or out of descriptors (ulimit -n), or shared memory was overwritten",
    NotAWindow: "the key or handle is not that of a window of the right type",
    WindowInUse: "a type 2 window must be invalidated before it is bound again",
    BadBinding: "a type 2 window cannot be empty, and a type 1 window cannot be zero-based",
    Malformed: "the memory shared with the peer is corrupt",
    ForeignAddress: "the address handle belongs to another protection domain",
    NoAnswer: "check that the peer runs and has connected back with this address and PSN, and that UDP port 4791 gets through both ways",
    WrongMtu: "a packet's length does not fit the path MTU, so the two ends disagree on path_mtu",
    WrongLength: "a write's packets do not add up to its length",
    OpcodeOrder: "a packet's opcode cannot follow the previous packet's",
    NoDescriptors: "this process has no descriptor left for its peer; raise the limit on open files (ulimit -n)",
    NoAddressSpace: "this process cannot map more shared memory; raise the limit on address space (ulimit -v)",
    PeerHasNoDescriptors: "the peer's process has no descriptor left; raise its limit on open files (ulimit -n)",
    PeerHasNoAddressSpace: "the peer's process cannot map more shared memory; raise its limit on address space (ulimit -v)",
    AddressLost: "this host has lost the device's address; give the interface its address again, or open the device anew",
    PortDown: "this port is down, by an injected failure",
    Stalled: "this device has stalled, by an injected failure",
    PeerCutOff: "the peer's port is down or its device has stalled, by an injected failure",
}

impl Cause {
    /// The resource limit of this process that a failed system call has hit, if any.
    pub(crate) fn of_limit(error: &io::Error) -> Option<Self> {
        if crate::sys::is_out_of_descriptors(error) {
            return Some(Self::NoDescriptors);
        }
        (error.kind() == io::ErrorKind::OutOfMemory).then_some(Self::NoAddressSpace)
    }

    /// The cause to report to the peer when this process has hit a limit.
    pub(crate) fn for_peer(self) -> Self {
        match self {
            Self::NoDescriptors => Self::PeerHasNoDescriptors,
            Self::NoAddressSpace => Self::PeerHasNoAddressSpace,
            other => other,
        }
    }

    /// Whether the cause is a resource limit of either process.
    pub(crate) fn is_limit(self) -> bool {
        matches!(self.for_peer(), Self::PeerHasNoDescriptors | Self::PeerHasNoAddressSpace)
    }
}

/// A status with its cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WcError {
    status: u8,
    pub(crate) cause: Cause,
}

impl WcError {
    pub(crate) const NONE: Self = Self::new(Status::SUCCESS, Cause::Unknown);
    pub(crate) const UNMAPPED: Self = Self::new(Status::LOCAL_PROTECTION, Cause::Unmapped);
    pub(crate) const FLUSHED: Self = Self::new(Status::FLUSHED, Cause::Unknown);

    pub(crate) const fn new(status: Status, cause: Cause) -> Self {
        Self { status: status.0 as u8, cause }
    }

    #[inline]
    pub(crate) fn status(self) -> Status {
        Status(self.status.into())
    }

    pub(crate) fn to_bits(self) -> u32 {
        u32::from(self.status) << 8 | self.cause as u32
    }

    pub(crate) fn from_bits(bits: u32) -> Self {
        Self { status: (bits >> 8) as u8, cause: Cause::from_code(bits & 0xff) }
    }
}
