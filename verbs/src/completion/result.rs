//! The result of one request.

use crate::inflight::{Slot, WrInfo};
use crate::memory::PackedMemory;
use crate::{Buffer, Memory};
use ferroce_driver::{
    CompletionFlags, Error, ErrorKind, GRH_BYTES, Operation, QpNumber, RemoteKey, Result, Status,
    WorkCompletion,
};
use std::fmt;

/// The result of a request or a receive. A completion owns the memory that was posted, even after a
/// failure.
///
/// ```
#[doc = include_str!("../doc_setup/connected.rs.in")]
/// qp.receive(7, pd.buffer(4096)?)?;
/// peer.post(Request::send("hello"))?;
///
/// let done = cq.next(timeout)?;
/// done.check()?;
/// assert_eq!((done.tag(), done.operation()), (7, Operation::RECEIVE));
/// assert_eq!(done.data(), b"hello");
/// assert_eq!(done.into_buffer().unwrap().len(), 4096);
/// # Ok::<(), ferroce::Error>(())
/// ```
#[must_use = "the request may have failed: call `check`"]
pub struct Completion {
    memory: PackedMemory,
    tag: u64,
    info: WrInfo,
    work: WorkCompletion,
    explain: Explain,
}

/// Turns a device's `vendor_err` into words.
pub(super) type Explain = fn(u32) -> Option<&'static str>;

impl Completion {
    #[inline(always)]
    pub(super) fn new(work: WorkCompletion, slot: Slot, explain: Explain) -> Self {
        let Slot { memory, tag, info, read_sink } = slot;
        debug_assert!(read_sink.is_none(), "the matcher has finished the read");
        std::mem::forget(read_sink);
        Self { memory, tag, info, work, explain }
    }

    /// The CQE, if it is for a receive that succeeded. In any other CQE, most fields that describe
    /// the message are undefined.
    #[inline(always)]
    fn message(&self) -> Option<&WorkCompletion> {
        let is_receive = self.info.operation().is_receive();
        (is_receive && self.work.status == Status::SUCCESS).then_some(&self.work)
    }

    /// The tag that the request was posted with.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// How the request ended.
    #[inline]
    pub fn status(&self) -> Status {
        self.work.status
    }

    /// `Ok` if the request succeeded, or else an error that says what failed and why. At the end of
    /// a connection, the error's kind is [`Flushed`](ErrorKind::Flushed).
    ///
    /// ```
    #[doc = include_str!("../doc_setup/connected.rs.in")]
    /// let read_only = pd.expose(Access::REMOTE_READ).allocate(64)?;
    /// qp.receive(0, pd.buffer(64)?)?;
    /// qp.post(Request::write(pd.buffer(64)?, read_only.remote()))?;
    ///
    /// let failed = cq.next(timeout)?;
    /// assert_eq!(failed.check().unwrap_err().kind(), ErrorKind::RequestFailed);
    /// assert_eq!(failed.status(), Status::REMOTE_ACCESS);
    /// assert!(failed.into_buffer().is_some());
    ///
    /// // The queue pair is now in the error state, and flushes the receive.
    /// assert_eq!(cq.next(timeout)?.check().unwrap_err().kind(), ErrorKind::Flushed);
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        match self.work.status {
            Status::SUCCESS => Ok(()),
            status => {
                let WorkCompletion { qp_num, vendor_err, .. } = self.work;
                let (tag, operation) = (self.tag, self.operation());
                Err(match self.memory.refusal() {
                    Some(refusal) => refused(tag, operation, qp_num, refusal),
                    None => failure(tag, operation, qp_num, status, vendor_err, self.explain),
                })
            }
        }
    }

    /// The request's operation. Unlike the opcode of a CQE, the operation is known after a failure
    /// too.
    #[inline]
    pub fn operation(&self) -> Operation {
        self.message().map_or(self.info.operation(), |work| work.operation)
    }

    /// The queue pair that the request was posted to.
    #[inline]
    pub fn queue_pair(&self) -> QpNumber {
        self.work.qp_num
    }

    /// The bytes that were moved, not counting a datagram's network header. Zero after a failure.
    #[inline]
    pub fn bytes(&self) -> usize {
        match self.message() {
            Some(work) => (work.byte_len as usize).saturating_sub(self.header_bytes()),
            None if self.work.status == Status::SUCCESS => self.info.length as usize,
            None => 0,
        }
    }

    #[inline]
    fn header_bytes(&self) -> usize {
        if self.info.is_datagram() { GRH_BYTES } else { 0 }
    }

    /// The bytes that were moved, if the memory is one [`Buffer`] or a range of one; otherwise an
    /// empty slice. For a datagram the bytes start at offset 40.
    #[inline]
    pub fn data(&self) -> &[u8] {
        let bytes = self.memory.bytes().filter(|_| self.operation() != Operation::RECEIVE_WRITE);
        let range = self.header_bytes()..self.header_bytes() + self.bytes();
        bytes.and_then(|bytes| bytes.get(range)).unwrap_or_default()
    }

    /// The immediate value that came with the message.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.message()?.immediate()
    }

    /// The local window's key that the message invalidated.
    #[inline]
    pub fn invalidated(&self) -> Option<RemoteKey> {
        self.message()?.invalidated()
    }

    /// The queue pair that sent a datagram.
    pub fn sender(&self) -> Option<QpNumber> {
        self.info.is_datagram().then_some(self.message()?.src_qp)
    }

    /// Takes the memory back.
    #[inline(always)]
    pub fn into_memory(self) -> Memory {
        self.memory.unpack()
    }

    /// Takes the memory back, if the memory is one [`Buffer`] or a range of one. The buffer has the
    /// length that it was posted with.
    #[inline(always)]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.memory.into_buffer()
    }

    /// The CQE and the GRH, if any, of a received datagram, from which a reply is addressed.
    pub(crate) fn datagram(&self) -> Option<(&WorkCompletion, Option<&[u8; GRH_BYTES]>)> {
        let (work, bytes) =
            (self.message().filter(|_| self.info.is_datagram())?, self.memory.bytes()?);
        Some((work, bytes.first_chunk().filter(|_| work.flags.contains(CompletionFlags::GRH))))
    }
}

/// The error for a failed request. The fields are passed separately, so that the caller can keep
/// the completion in registers.
#[cold]
#[inline(never)]
fn failure(
    tag: u64,
    operation: Operation,
    qp_num: QpNumber,
    status: Status,
    vendor_err: u32,
    explain: Explain,
) -> Error {
    let detail = detail(vendor_err, explain);
    let cause =
        format_args!("{operation:?} with tag {tag} on queue pair {qp_num}: {status}{detail}");
    let kind =
        if status == Status::FLUSHED { ErrorKind::Flushed } else { ErrorKind::RequestFailed };
    Error::new(kind, "complete the request", cause)
}

/// The error with which a failed request ends its queue pair's connection.
pub(super) fn failure_of_queue_pair(work: &WorkCompletion, explain: Explain) -> Error {
    let (status, detail) = (work.status, detail(work.vendor_err, explain));
    let cause = format_args!("queue pair {} has failed: {status}{detail}", work.qp_num);
    Error::new(ErrorKind::RequestFailed, "", cause)
}

fn detail(vendor_err: u32, explain: Explain) -> String {
    match explain(vendor_err) {
        Some(cause) => format!(": {cause}"),
        None if vendor_err != 0 => format!(", vendor error {vendor_err:#x}"),
        None => String::new(),
    }
}

#[cold]
#[inline(never)]
fn refused(tag: u64, operation: Operation, qp_num: QpNumber, refusal: &Error) -> Error {
    let cause = format_args!(
        "{operation:?} with tag {tag} on queue pair {qp_num} was refused when its batch was \
         dropped: {}",
        refusal.cause_alone()
    );
    let error = Error::new(ErrorKind::RequestFailed, "complete the request", cause);
    refusal.remedy().into_iter().fold(error, Error::with_remedy)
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
