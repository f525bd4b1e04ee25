//! Errors that several kinds of device report, so that the wording is the same on all of them.

use crate::{Error, ErrorKind, Gid, QpState, Result, Transport};

#[doc(hidden)]
impl Error {
    /// The process has `count` objects of the kind `what`, and the device allows no more.
    pub fn too_many(operation: &'static str, count: usize, what: &str) -> Self {
        let cause = format_args!("the process has {count} {what}, which is the limit");
        Self::new(ErrorKind::LimitExceeded, operation, cause)
            .with_remedy("destroy some first")
            .with_errno(libc::ENOMEM)
    }

    /// Gives the error the `errno` that Linux or a provider would set.
    pub fn with_errno(self, errno: i32) -> Self {
        self.with_os_error(&std::io::Error::from_raw_os_error(errno))
    }

    /// A call has given up waiting for a peer's access to end.
    #[cold]
    pub fn peer_stalled(operation: &'static str) -> Self {
        let cause = "a peer is frozen, or stuck in the kernel, in the middle of a copy";
        Self::new(ErrorKind::PeerStalled, operation, cause)
            .with_remedy("thaw or kill that process, and try again")
    }

    /// A request was posted in the error state, and the provider of `device` does not flush those.
    #[cold]
    pub fn too_late_to_post(operation: &'static str, device: &str) -> Self {
        let cause =
            format_args!("the queue pair is in ERR, and {device} refuses posts in that state");
        Self::new(ErrorKind::InvalidState, operation, cause)
            .with_remedy("poll the completions for the cause, and reset the queue pair")
    }

    /// The `length` bytes at `address` could not be pinned.
    pub fn cannot_pin(operation: &'static str, address: u64, length: usize) -> Self {
        let cause = format_args!("the {length} bytes at {address:#x} cannot all be pinned");
        Self::new(ErrorKind::InvalidInput, operation, cause).with_remedy(
            "the bytes must be mapped. With more access than REMOTE_READ they must also be writable, and \
             not a shared mapping of an ordinary file: use a private mapping, a memfd, tmpfs or hugetlbfs",
        )
    }

    #[cold]
    pub fn foreign_part(operation: &'static str, what: &str) -> Self {
        let cause = format_args!("the {what} was created from a different open device");
        Self::new(ErrorKind::InvalidInput, operation, cause)
            .with_remedy("create objects that are used together from the same open device")
    }

    #[cold]
    pub fn queue_full(operation: &'static str, field: &str, depth: u32) -> Self {
        let cause = format_args!("all {depth} slots ({field}) are taken");
        Self::new(ErrorKind::QueueFull, operation, cause).with_remedy(
            "poll the completions of signaled requests, which frees them, or create a deeper queue",
        )
    }

    #[cold]
    pub fn too_early_to_send(state: QpState) -> Self {
        let cause = format_args!("the queue pair is in {state}, and sends need RTS");
        Self::new(ErrorKind::InvalidState, "post to the send queue", cause)
            .with_remedy("connect it first")
    }

    /// A receive was posted to a queue pair that uses an SRQ (`shares`), or else is in RESET.
    #[cold]
    pub fn takes_no_receives(operation: &'static str, shares: bool) -> Self {
        match shares {
            true => Self::new(
                ErrorKind::InvalidInput,
                operation,
                "the queue pair uses a shared receive queue",
            )
            .with_remedy("post the receive to the shared receive queue"),
            false => Self::new(ErrorKind::InvalidState, operation, "the queue pair is in RESET")
                .with_remedy("move the queue pair to INIT first"),
        }
    }

    #[cold]
    pub fn no_channel() -> Self {
        Self::new(ErrorKind::InvalidInput, "arm the completion queue", "it has no channel")
            .with_remedy("create the completion queue from a completion channel")
    }

    #[cold]
    pub fn not_type_1() -> Self {
        Self::new(ErrorKind::InvalidInput, "bind the window", "it is not of type 1")
            .with_remedy("bind a type 2 window with a request")
    }

    #[cold]
    pub fn needs_manager(operation: &'static str, device: &str) -> Self {
        let cause = format_args!("{device} is iWARP, which lacks CONNECT_BY_ADDRESS");
        Self::new(ErrorKind::Unsupported, operation, cause)
            .with_remedy("use a Listener and Connection::connect, which work on every device")
    }

    pub fn not_a_member(operation: &'static str, group: std::net::IpAddr) -> Self {
        Self::new(ErrorKind::NotFound, operation, format_args!("the queue pair is not in {group}"))
    }
}

/// Checks a change to a queue pair's multicast groups, and returns the name of the operation.
pub fn check_multicast(transport: Transport, group: Gid, is_member: bool) -> Result<&'static str> {
    let operation =
        if is_member { "join the multicast group" } else { "leave the multicast group" };
    let cause = match group.to_ip() {
        _ if transport != Transport::Ud => format!("the queue pair is {transport}, not UD"),
        group if !group.is_multicast() => format!("{group} is not in 224.0.0.0/4 or ff00::/8"),
        _ => return Ok(operation),
    };
    Err(Error::new(ErrorKind::InvalidInput, operation, cause))
}
