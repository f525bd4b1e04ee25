//! The end of one request.

use crate::ledger::Slot;
use crate::{Buffer, Memory};
use ferroce_driver::{
    CompletionFlags, Error, ErrorKind, GRH_BYTES, Operation, QpNumber, RemoteKey, Result, Status,
    WorkCompletion,
};
use std::fmt;

/// The end of a request or a receive. It has the memory that was posted, also after a failure.
#[must_use = "the request may have failed: call `check`"]
pub struct Completion {
    memory: Memory,
    /// With the tag as its `wr_id`, and the operation and the length filled in from the slot.
    work: WorkCompletion,
    datagram: bool,
    explain: fn(u32) -> Option<&'static str>,
}

impl Completion {
    /// `datagrams` says whether the queue's receives start with a network header.
    #[inline(always)]
    pub(super) fn new(
        mut work: WorkCompletion,
        slot: Slot,
        datagrams: bool,
        explain: fn(u32) -> Option<&'static str>,
    ) -> Self {
        let posted = Operation(slot.operation.into());
        let succeeded = work.status == Status::SUCCESS;
        // The device leaves these undefined after an error, and some of them for sends.
        if !(succeeded && posted.is_receive()) {
            work.operation = posted;
            work.byte_len = if succeeded { slot.length } else { 0 };
            work.flags = CompletionFlags::empty();
        }
        work.wr_id = slot.tag;
        Self { memory: slot.memory, work, datagram: datagrams && succeeded, explain }
    }

    /// The tag that it was posted with.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.work.wr_id
    }

    /// How it ended.
    #[inline]
    pub fn status(&self) -> Status {
        self.work.status
    }

    /// An error that says what failed and why, unless it succeeded.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.work.status {
            Status::SUCCESS => Ok(()),
            _ => Err(failure(self.work, self.explain)),
        }
    }

    /// What it was. Unlike a device's own completion, this is known after a failure too.
    #[inline]
    pub fn operation(&self) -> Operation {
        self.work.operation
    }

    /// The queue pair that it belongs to.
    #[inline]
    pub fn queue_pair(&self) -> QpNumber {
        self.work.qp_num
    }

    /// The bytes that were moved, not counting a datagram's network header. Zero after a failure.
    #[inline]
    pub fn bytes(&self) -> usize {
        (self.work.byte_len as usize).saturating_sub(self.header_bytes())
    }

    #[inline]
    fn header_bytes(&self) -> usize {
        if self.datagram { GRH_BYTES } else { 0 }
    }

    /// The bytes that were moved, if the memory is one [`Buffer`]; otherwise none. For a datagram
    /// they start at offset 40.
    #[inline]
    pub fn data(&self) -> &[u8] {
        match &self.memory {
            Memory::Buffer(buffer) if self.work.operation != Operation::RECEIVE_WRITE => {
                buffer.get(self.header_bytes()..self.work.byte_len as usize).unwrap_or_default()
            }
            _ => &[],
        }
    }

    /// The immediate value that came with the message.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.work.immediate()
    }

    /// The key of ours that the message invalidated.
    #[inline]
    pub fn invalidated(&self) -> Option<RemoteKey> {
        self.work.invalidated()
    }

    /// The queue pair that sent a datagram.
    pub fn sender(&self) -> Option<QpNumber> {
        self.datagram.then_some(self.work.src_qp)
    }

    /// The memory that was posted.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Takes the memory back.
    #[inline]
    pub fn into_memory(self) -> Memory {
        self.memory
    }

    /// Takes the memory back, if it is one [`Buffer`]. Its length is as it was posted.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.memory.into_buffer()
    }

    /// What a reply to a datagram needs, with the network header if there is one.
    pub(crate) fn datagram(&self) -> Option<(&WorkCompletion, Option<&[u8; GRH_BYTES]>)> {
        let (true, Memory::Buffer(buffer)) = (self.datagram, &self.memory) else { return None };
        let has_header = self.work.flags.contains(CompletionFlags::GRH);
        Some((&self.work, buffer.first_chunk().filter(|_| has_header)))
    }
}

#[cold]
fn failure(work: WorkCompletion, explain: fn(u32) -> Option<&'static str>) -> Error {
    let WorkCompletion { wr_id, operation, qp_num, status, vendor_err, .. } = work;
    let detail = match explain(vendor_err) {
        Some(cause) => format!(": {cause}"),
        None if vendor_err != 0 => format!(", vendor error {vendor_err:#x}"),
        None => String::new(),
    };
    let cause =
        format_args!("{operation:?} with tag {wr_id} on queue pair {qp_num}: {status}{detail}");
    Error::new(ErrorKind::RequestFailed, "complete the request", cause)
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("tag", &self.tag())
            .field("operation", &self.operation())
            .field("status", &self.status())
            .field("queue_pair", &self.queue_pair())
            .field("bytes", &self.bytes())
            .field("memory", &self.memory)
            .finish_non_exhaustive()
    }
}
