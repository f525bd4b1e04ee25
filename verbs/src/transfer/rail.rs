//! A rail: one queue pair of a connection, with its bursts in flight and its credits for sends.
//!
//! A burst of writes ends with a read of the peer's probe word, and has finished when that read has.
//! A write's own completion does not show that the bytes are in the peer's memory: iWARP completes a
//! write when it is sent, and a notification through another adapter can pass a write on the PCIe bus.

use super::block::BURST_REQUESTS;
use super::jobs::{Burst, Work};
use super::stream::Fragment;
use super::wire::{self, End, Header, Join, SEND_BYTES};
use crate::{
    Access, Buffer, Completion, CompletionChannel, CompletionQueue, Connection, ConnectionRequest,
    Device, Error, ErrorKind, ExposedMemory, Notify, ProtectionDomain, QueueId, QueuePair, Request,
    Result, Status,
};
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

/// The receives of a rail. A side sends only while it has a credit for one of the peer's receives,
/// because on iWARP a send that finds no receive ends the connection.
const RECEIVES: u32 = 16;
/// The window of a rail: its requests, its bursts and its bytes in flight. The bytes cover 160 µs at
/// 400 Gb/s, which is time for the engine's thread to wake up.
const REQUESTS: u32 = 512;
const BURSTS: usize = 128;
const WINDOW_BYTES: usize = 8 << 20;
/// The ACK timeout: 67 ms, so that eight tries take 0.5 s.
const ACK_TIMEOUT: u8 = 14;
const PROBE_BYTES: usize = 8;

/// The tags of a rail's requests.
const PIECE: u64 = 0;
const END_OF_BURST: u64 = 1;
const SEND: u64 = 2;
const RECEIVE: u64 = 3;

/// What an engine has on one device.
pub(super) struct Local {
    pub(super) pd: ProtectionDomain,
    pub(super) channel: CompletionChannel,
    pub(super) end: End,
    _probe: ExposedMemory,
}

impl Local {
    pub(super) fn new(device: &Device, engine: u64, index: u8) -> Result<Self> {
        let (pd, channel) = (device.protection_domain()?, device.completion_channel()?);
        let probe = pd.expose(Access::REMOTE_READ).allocate(PROBE_BYTES)?;
        Ok(Self {
            pd,
            channel,
            end: End { engine, device: index, probe: probe.remote() },
            _probe: probe,
        })
    }
}

pub(super) struct Rail {
    qp: QueuePair,
    cq: CompletionQueue,
    pub(super) connection: Connection,
    /// The local device's index.
    pub(super) device: usize,
    pub(super) theirs: End,
    send_buffers: Vec<Buffer>,
    probe_sinks: Vec<Buffer>,
    credits: u32,
    /// The receives that have been posted again, and that the peer has not been told of.
    owed_credits: u32,
    /// Whether the peer must get a new header on this rail.
    pub(super) owes_header: bool,
    pub(super) bursts: VecDeque<Burst>,
    pub(super) bytes_in_flight: usize,
    /// When a request last completed, or was posted to the idle rail.
    pub(super) last_progress: Instant,
    pub(super) failure: Option<Failure>,
    /// How many of `bursts` have completed with a failure.
    failed_bursts: usize,
    /// Whether a request of a burst has failed. No later burst then counts as finished.
    has_failed_request: bool,
}

pub(super) struct Failure {
    pub(super) error: Error,
    /// The index of the burst that has caused the failure, and would cause it again.
    pub(super) culprit: Option<usize>,
}

/// What a poll has found.
pub(super) enum Arrival<'a> {
    Done(Burst),
    Send(Header, &'a [u8]),
}

pub(super) fn aborted(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::ConnectionAborted, "", cause)
}

impl Rail {
    pub(super) fn dial(
        local: &Local,
        to: &[SocketAddr],
        join: Join,
        timeout: Duration,
    ) -> Result<Self> {
        Self::new(local, |qp| {
            let connection = Connection::connect(qp, to, &join.to_bytes(), timeout)?;
            let theirs = End::take(&mut connection.private_data()).ok_or_else(|| {
                let cause = format_args!("{} is not a transfer engine", connection.peer_addr());
                Error::new(ErrorKind::InvalidInput, "connect", cause)
            })?;
            Ok((connection, theirs))
        })
    }

    pub(super) fn accept(
        local: &Local,
        request: ConnectionRequest,
        theirs: End,
        timeout: Duration,
    ) -> Result<Self> {
        Self::new(local, |qp| Ok((request.accept(qp, &local.end.to_bytes(), timeout)?, theirs)))
    }

    fn new(
        local: &Local,
        connect: impl FnOnce(&mut QueuePair) -> Result<(Connection, End)>,
    ) -> Result<Self> {
        let (pd, messages) = (&local.pd, RECEIVES as usize * SEND_BYTES);
        let cq = local.channel.completion_queue(REQUESTS + 2 * RECEIVES)?;
        let builder = pd.queue_pair(&cq).send_depth(REQUESTS + RECEIVES).receive_depth(RECEIVES);
        let mut qp = builder.inline_bytes(0).timeout(ACK_TIMEOUT).build()?;
        let mut receives = pd.buffer(2 * messages + BURSTS * PROBE_BYTES)?;
        let (sinks, sends) = (receives.split_off(2 * messages), receives.split_off(messages));
        receives.into_chunks(SEND_BYTES).try_for_each(|buffer| qp.receive(RECEIVE, buffer))?;
        let (connection, theirs) = connect(&mut qp)?;
        Ok(Self {
            qp,
            cq,
            connection,
            device: local.end.device.into(),
            theirs,
            send_buffers: sends.into_chunks(SEND_BYTES).collect(),
            probe_sinks: sinks.into_chunks(PROBE_BYTES).collect(),
            credits: RECEIVES,
            owed_credits: 0,
            owes_header: true,
            bursts: VecDeque::new(),
            bytes_in_flight: 0,
            last_progress: Instant::now(),
            failure: None,
            failed_bursts: 0,
            has_failed_request: false,
        })
    }

    pub(super) fn peer_addr(&self) -> SocketAddr {
        self.connection.peer_addr()
    }

    pub(super) fn cq_id(&self) -> QueueId {
        self.cq.id()
    }

    pub(super) fn arm(&mut self) {
        let armed = self.cq.arm(Notify::Any);
        self.check(armed);
    }

    /// Has the rail fail, unless it has. The session then closes the rail.
    pub(super) fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(Failure { error, culprit: None });
    }

    fn check(&mut self, result: Result<(), impl Into<Error>>) {
        result.unwrap_or_else(|error| self.fail(error.into()));
    }

    /// Whether a request is in flight.
    pub(super) fn is_busy(&self) -> bool {
        !self.bursts.is_empty() || self.send_buffers.len() < RECEIVES as usize
    }

    fn before_post(&mut self) {
        if !self.is_busy() {
            self.last_progress = Instant::now();
        }
    }

    pub(super) fn has_room_for_burst(&self) -> bool {
        self.failure.is_none()
            && self.bytes_in_flight < WINDOW_BYTES
            && self.bursts.len() < BURSTS
            && self.qp.send_room() > BURST_REQUESTS as u32 + RECEIVES
    }

    pub(super) fn post_burst(&mut self, burst: Burst, work: &Work) {
        self.before_post();
        if let Err(error) = self.post_pieces(&burst, work) {
            let culprit = (error.kind() == ErrorKind::InvalidInput).then_some(self.bursts.len());
            self.failure = Some(Failure { error, culprit });
        }
        self.bytes_in_flight += burst.bytes;
        self.bursts.push_back(burst);
    }

    /// Tests that the peer is still there, with a burst that belongs to no transfer.
    pub(super) fn post_probe(&mut self) {
        let work = Work { is_write: true, ..Work::default() };
        self.post_burst(Burst { job: u64::MAX, pieces: 0..0, bytes: 0 }, &work);
    }

    fn post_pieces(&mut self, burst: &Burst, work: &Work) -> Result<()> {
        let (pieces, mut batch) = (&work.pieces[burst.pieces.clone()], self.qp.batch());
        for (piece, left) in pieces.iter().zip((0..pieces.len()).rev()) {
            let remote = work.regions[piece.region].slices.get(usize::from(self.theirs.device));
            let remote = remote.filter(|region| region.len() >= piece.remote().end);
            let Some((view, remote)) = work.views[self.device].as_ref().zip(remote) else {
                let cause = "a device had failed when the memory was registered";
                return Err(Error::new(ErrorKind::InvalidInput, "", cause));
            };
            let (local, remote) = (view.slice(piece.local()), remote.slice(piece.remote()));
            batch.push(match (work.is_write, left) {
                (true, _) => Request::write(local, remote).tag(PIECE).unsignaled(),
                (false, 0) => Request::read(local, remote).tag(END_OF_BURST),
                (false, _) => Request::read(local, remote).tag(PIECE).unsignaled(),
            })?;
        }
        if work.is_write {
            let sink = self.probe_sinks.pop().expect("there is a sink for each burst");
            batch.push(Request::read(sink, self.theirs.probe).tag(END_OF_BURST))?;
        }
        Ok(batch.post()?)
    }

    /// The last credit is kept for a header that returns credits, or both sides could run out.
    pub(super) fn can_send(&self) -> bool {
        self.failure.is_none()
            && !self.send_buffers.is_empty()
            && self.credits > u32::from(self.owed_credits == 0)
    }

    /// Whether the rail has something to tell the peer, even with no fragment to send.
    pub(super) fn must_send(&self) -> bool {
        self.owes_header || self.owed_credits >= RECEIVES / 2
    }

    pub(super) fn send(&mut self, mut header: Header, fragment: Option<(u64, &Fragment)>) {
        self.before_post();
        header.credits = std::mem::take(&mut self.owed_credits) as u8;
        header.fragment = fragment.map(|(number, fragment)| (number, fragment.is_last));
        (self.credits, self.owes_header) = (self.credits - 1, false);
        let mut buffer = self.send_buffers.pop().expect("the caller has asked `can_send`");
        let bytes = fragment.map_or(&[][..], |(_, fragment)| &fragment.bytes);
        buffer.set_len(Header::BYTES + bytes.len());
        buffer.iter_mut().zip(header.to_bytes()).for_each(|(to, byte)| *to = byte);
        buffer[Header::BYTES..].copy_from_slice(bytes);
        let posted = self.qp.post(Request::send(buffer).tag(SEND));
        self.check(posted);
    }

    /// Takes all completions, and says whether there was one.
    pub(super) fn poll(&mut self, mut report: impl FnMut(Arrival<'_>)) -> bool {
        // The end is read first, so that no completion from before the end is missed.
        let (end, mut has_any) = (self.connection.end(), false);
        loop {
            match self.cq.poll().map(|mut batch| batch.next()) {
                Ok(Some(done)) => self.complete(done, &mut report),
                Ok(None) => break,
                Err(error) => break self.fail(error),
            }
            has_any = true;
        }
        end.inspect(|end| self.fail(aborted(end)));
        has_any
    }

    fn complete(&mut self, done: Completion, report: &mut impl FnMut(Arrival<'_>)) {
        if done.status() != Status::SUCCESS {
            return self.note_failure(&done);
        }
        match done.tag() {
            END_OF_BURST if !self.has_failed_request => {
                self.probe_sinks.extend(done.into_buffer());
                let burst = self.bursts.pop_front().expect("each burst has one end");
                (self.bytes_in_flight, self.last_progress) =
                    (self.bytes_in_flight - burst.bytes, Instant::now());
                report(Arrival::Done(burst));
            }
            SEND => {
                self.send_buffers.extend(done.into_buffer());
                self.last_progress = Instant::now();
            }
            RECEIVE => {
                let mut bytes = done.data();
                if let Some(header) = Header::take(&mut bytes) {
                    self.credits = (self.credits + u32::from(header.credits)).min(RECEIVES);
                    self.owes_header |= header.fragment.is_some();
                    report(Arrival::Send(header, bytes));
                }
                let posted = self.qp.receive(RECEIVE, done.into_memory());
                self.check(posted);
                self.owed_credits += 1;
            }
            _ => {}
        }
    }

    fn note_failure(&mut self, done: &Completion) {
        const LASTING: [Status; 4] = [
            Status::REMOTE_ACCESS,
            Status::REMOTE_INVALID_REQUEST,
            Status::REMOTE_OPERATION,
            Status::LOCAL_PROTECTION,
        ];
        let Err(error) = done.check() else { return };
        let is_in_burst = matches!(done.tag(), PIECE | END_OF_BURST);
        if is_in_burst && LASTING.contains(&done.status()) {
            let error = error.with_remedy("check that the peer still has the region");
            self.failure = Some(Failure { error, culprit: Some(self.failed_bursts) });
        } else if done.status() == Status::FLUSHED {
            self.fail(self.connection.end().as_ref().map_or(error, aborted));
        } else if self.failure.as_ref().is_none_or(|known| known.culprit.is_none()) {
            self.failure = Some(Failure { error, culprit: None });
        }
        self.has_failed_request |= is_in_burst;
        self.failed_bursts += usize::from(done.tag() == END_OF_BURST);
    }

    /// Destroys the queue pair, and gives the bursts that have not finished. After `Ok`, no device can
    /// touch their memory.
    pub(super) fn close(self) -> (VecDeque<Burst>, Result<()>) {
        (self.bursts, self.qp.close().map(drop))
    }
}

/// Whether a listener's rejection says that its engine has no such connection.
pub(super) fn is_forgotten(error: &Error) -> bool {
    error.rejection().is_some_and(|reason| reason.starts_with(wire::UNKNOWN))
}
