//! Describes work requests and failures in words.

use ferroce::Status;
use ferroce::raw::Opcode;
use ferroce_soft_nic::inspect::{Cause, ErrorSource, Failure, Work};

pub(super) fn count(number: impl Into<u64>, thing: &str) -> String {
    match number.into() {
        1 => format!("1 {thing}"),
        number => format!("{number} {thing}s"),
    }
}

fn operation(opcode: Option<Opcode>) -> &'static str {
    match opcode {
        Some(opcode) if opcode.is_send() => "send",
        Some(Opcode::WRITE_WITH_IMMEDIATE) => "write with immediate",
        Some(opcode) if opcode.is_write() => "write",
        Some(Opcode::READ) => "read",
        Some(Opcode::COMPARE_AND_SWAP) => "compare-and-swap",
        Some(Opcode::FETCH_AND_ADD) => "fetch-and-add",
        _ => "request",
    }
}

pub(super) fn request(work: Work) -> String {
    let Work { wr_id, opcode, length, address, key } = work;
    let is_one_sided = opcode.is_some_and(|opcode| opcode.is_write() || opcode.fetches());
    let place =
        if is_one_sided { format!(" at {address:#x} with rkey {key:#x}") } else { String::new() };
    format!("the {} of {}{place} ({})", operation(opcode), count(length, "byte"), id(wr_id))
}

/// Formats a `wr_id`. Large values are usually pointers, and so are shown in hexadecimal.
fn id(wr_id: u64) -> String {
    if wr_id >> 32 == 0 { format!("wr_id {wr_id}") } else { format!("wr_id {wr_id:#x}") }
}

pub(super) fn failure(failure: Failure) -> String {
    let Failure { source, work, status, cause } = failure;
    let what = match source {
        ErrorSource::Request => format!("{} has failed", request(work)),
        ErrorSource::Receive => {
            format!("the receive of {} ({}) has failed", count(work.length, "byte"), id(work.wr_id))
        }
        ErrorSource::Peer => format!("it has refused a {} of its peer's", operation(work.opcode)),
        ErrorSource::Injected => return "a failure was injected".to_owned(),
    };
    // The texts of these two causes are remedies, so `remedy` prints them instead.
    let detail = cause.text().filter(|_| !matches!(cause, Cause::NoReceive | Cause::NoAnswer));
    format!("{what}: {status}{}", detail.map(|text| format!("; {text}")).unwrap_or_default())
}

pub(super) fn remedy(failure: Failure) -> String {
    let first = match (failure.source, failure.status) {
        _ if failure.source == ErrorSource::Injected
            || matches!(failure.cause, Cause::PortDown | Cause::PeerCutOff) =>
        {
            "have the program recover from the injected failure"
        }
        (ErrorSource::Peer, _) => "mend the peer's request",
        (_, Status::RNR_RETRY_EXCEEDED | Status::RETRY_EXCEEDED)
            if failure.cause == Cause::NoReceive || failure.cause == Cause::NoAnswer =>
        {
            failure.cause.text().unwrap_or_default()
        }
        (_, Status::RETRY_EXCEEDED) => {
            "have the peer connect before this end sends, and stay until it is done"
        }
        _ => "mend that request",
    };
    format!(
        "{first}. Check the status of every completion; after a failure, reset the queue pair and connect it again"
    )
}
