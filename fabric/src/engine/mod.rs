//! The state behind one endpoint: a CQ, the connections that complete on that CQ, and the
//! endpoint's operations. No function here waits. The thread that holds the engine calls
//! [`Engine::step`].
//!
//! The engine is the only part of the fabric that uses [`ferroce::raw`]. The safe API records each
//! work request and hands its memory back in an owned completion, and the engine needs a record of
//! its own besides. On the soft NIC, 8-byte operations take 6 to 38% longer with both records.

mod awaited;
mod blocking_recv;
mod bounce;
mod collectives;
mod connect;
mod connection;
mod flow;
mod locks;
mod mapped_read;
mod mapped_ring;
mod message;
mod operations;
mod probes;
mod rendezvous;
mod staging;
mod tagged;
mod target;
mod transfer;
mod waker;
mod withdrawal;

pub(crate) use awaited::{Awaited, Limit};
pub(crate) use bounce::{MAX_CACHED_BUFFERS, MAX_CACHED_BYTES};
pub(crate) use collectives::Abandonment;
pub(crate) use connection::{ConnectionId, INLINE_BYTES};
pub(crate) use flow::Unsent;
pub(crate) use locks::HeldLock;
pub(crate) use message::{CREDIT_WINDOW_BYTES, Header, Kind, PAYLOAD_BYTES};
pub(crate) use operations::{FIRST_WINDOW, OpId, Recipient, SEND_GROUP, UNBOUNDED_GROUP};
pub(crate) use tagged::{Context, Filter, Mode};
pub(crate) use target::TargetWindow;
pub(crate) use transfer::{CHUNK_BYTES, Direction, Transfer};
pub(crate) use waker::Waker;

use crate::control::{Control, FailureCause, Hello, Notice};
use crate::job_info::JobInfo;
use crate::{Error, ErrorKind};
use connection::Connection;
use ferroce::raw::{CompletionQueue, WorkCompletion};
use ferroce::tool_note::ToolNote;
use ferroce::{Capabilities, CompletionChannel, Notify, Status};
use std::collections::HashMap;
use std::sync::Arc;

/// A request from another thread to an engine.
pub(crate) enum Command {
    /// An endpoint of the given rank is making a connection.
    Hello(usize, Hello),
    /// The given rank has failed. If that rank is this one, the job has expelled it.
    Failed(usize, FailureCause),
    /// The given rank tells of a collective call.
    Notice(usize, Notice),
    /// The program has dropped a window. The engine holds the window's token until the operations
    /// on the window have ended.
    WindowDropped(u32, Arc<()>),
    /// The program has dropped an operation's handle without waiting.
    RequestDropped(OpId),
    /// Fail every operation with this error, and accept no more.
    End(Error),
    /// As `End`, for an error of the device.
    Fatal(Error),
}

pub(crate) struct Engine {
    /// The endpoint's index within its rank.
    pub(crate) index: usize,
    /// The endpoint's share of the rank's lanes.
    pub(crate) lanes: usize,
    pub(crate) job: Arc<JobInfo>,
    control: Arc<Control>,
    pub(crate) waker: Arc<Waker>,
    connections: Vec<Connection>,
    /// Every connection, by the job-wide number of the peer endpoint and by lane.
    directory: HashMap<(usize, usize), ConnectionId>,
    /// The primary connections that are ready, by the job-wide number of the peer endpoint.
    pub(crate) ready: Box<[Option<ConnectionId>]>,
    /// The connections that may have something to post at the end of this step.
    scheduled: Vec<ConnectionId>,
    pub(crate) operations: operations::Operations,
    staging: staging::Staging,
    tagged: tagged::Tagged,
    blocking_recv: blocking_recv::BlockingRecv,
    mapped_read: Option<mapped_read::MappedRead>,
    /// The job-wide number of the endpoint whose ring each step reads.
    watched_ring: Option<usize>,
    pub(crate) target: target::Target,
    /// The window locks that this endpoint holds.
    pub(crate) held_locks: Vec<HeldLock>,
    /// The locks whose `unlock` has timed out.
    releases: Vec<locks::Release>,
    /// The probes that stay posted between calls, oldest first.
    kept_probes: Vec<(Filter, OpId)>,
    pub(crate) collectives: collectives::Collectives,
    pub(crate) limit: Limit,
    /// Where tools read the endpoint's status.
    note: Option<ToolNote>,
    /// How many published waits have ended or made progress.
    pub(crate) wait_serial: u64,
    /// Rises with each CQE, and whenever data arrives through mapped memory.
    pub(crate) arrivals: usize,
    /// Failed ranks whose operations the next step will fail.
    pending_failures: Vec<(usize, Error)>,
    /// The error of each failed rank, indexed by rank.
    failures: Box<[Option<Error>]>,
    /// The failed ranks, in the order in which the engine learned of them.
    pub(crate) failed: Vec<usize>,
    /// Why the engine has shut down, if it has.
    end: Option<Error>,
    batch: [WorkCompletion; 32],
    cq: CompletionQueue,
}

impl Engine {
    /// The CQ starts with room for this many connections, and grows as more are made.
    const INITIAL_CONNECTIONS: usize = 16;

    pub(crate) fn new(
        index: usize,
        lanes: usize,
        control: &Arc<Control>,
        channel: &CompletionChannel,
    ) -> crate::Result<Self> {
        let job = control.job.clone();
        let (device, waker) = (job.pd.device(), Arc::new(Waker::new()?));
        // Either end of a connection may choose its lane.
        let most = job
            .ranks
            .iter()
            .map(|peer| peer.endpoints * lanes.max(peer.lanes.div_ceil(peer.endpoints)))
            .sum();
        let can_grow = device.info().capabilities.contains(Capabilities::RESIZE_CQ);
        let connections = if can_grow { Self::INITIAL_CONNECTIONS } else { most };
        let entries = (connections * connection::CQES_PER_CONNECTION as usize)
            .min(device.info().limits.cq_entries as usize);
        let cq = CompletionQueue::new(device, entries as u32, Some(channel))?;
        let endpoints = job.endpoints();
        let this = Self {
            index,
            lanes,
            control: control.clone(),
            waker,
            connections: Vec::new(),
            directory: HashMap::new(),
            ready: vec![None; endpoints].into(),
            scheduled: Vec::new(),
            operations: operations::Operations::new(
                job.size(),
                bounce::BouncePool::new(job.shortcuts),
            ),
            staging: staging::Staging::default(),
            tagged: tagged::Tagged::default(),
            blocking_recv: blocking_recv::BlockingRecv::IDLE,
            target: target::Target::default(),
            mapped_read: None,
            watched_ring: None,
            held_locks: Vec::new(),
            releases: Vec::new(),
            kept_probes: Vec::new(),
            collectives: collectives::Collectives::default(),
            limit: Limit::PerCall(job.call_timeout),
            note: ToolNote::new(device),
            wait_serial: 0,
            arrivals: 0,
            pending_failures: Vec::new(),
            failures: vec![None; job.size()].into(),
            failed: Vec::new(),
            end: None,
            batch: [WorkCompletion::default(); 32],
            cq,
            job,
        };
        this.publish_status(None);
        Ok(this)
    }

    /// Handles one batch of CQEs and posts whatever is due. Returns whether there was any work.
    #[inline]
    pub(crate) fn step(&mut self) -> bool {
        let mut found = self.read_watched_ring() || self.poll() > 0;
        if self.waker.take() {
            std::hint::cold_path();
            self.run_commands();
            found = true;
        }
        if self.target.has_mapped_accumulates() {
            found |= self.apply_mapped_piece();
        }
        if self.mapped_read.is_some() {
            found |= self.continue_mapped_read();
        }
        if !self.releases.is_empty() {
            self.release_flushed_locks();
        }
        if !self.scheduled.is_empty() {
            self.run_scheduled();
        }
        if self.pending_failures.is_empty() {
            return found;
        }
        self.apply_failures();
        true
    }

    /// Handles one batch of CQEs, and returns their number. A `wr_id` is a connection's number shifted
    /// left by one bit, with the low bit set for a receive.
    #[inline(always)]
    fn poll(&mut self) -> usize {
        let count = self.cq.poll(&mut self.batch).unwrap_or_else(|error| {
            self.on_fatal_error(error.into());
            0
        });
        self.arrivals = self.arrivals.wrapping_add(count);
        for index in 0..count {
            let WorkCompletion { wr_id, status, byte_len, .. } = self.batch[index];
            let conn = ConnectionId((wr_id >> 1) as u32);
            match (status, wr_id & 1) {
                (Status::SUCCESS, 0) => self.on_send_completion(conn),
                (Status::SUCCESS, _) => self.on_receive_completion(conn, byte_len as usize),
                _ => self.on_error_completion(conn, self.batch[index]),
            }
        }
        count
    }

    fn run_scheduled(&mut self) {
        while let Some(conn) = self.scheduled.pop() {
            self.connections[conn].is_scheduled = false;
            self.send_pending(conn);
            self.post_transfers(conn);
        }
    }

    /// Makes this step end by posting the connection's pending messages and transfers.
    #[inline]
    fn schedule(&mut self, conn: ConnectionId) {
        if !std::mem::replace(&mut self.connections[conn].is_scheduled, true) {
            self.scheduled.push(conn);
        }
    }

    /// Arms the CQ to notify its channel. The caller must then take a step, to find earlier CQEs.
    pub(crate) fn arm(&mut self) {
        self.ask_for_wake();
        if let Err(error) = self.cq.arm(Notify::Any) {
            self.on_fatal_error(error.into());
        }
    }

    /// Carries out the queued commands, and returns whether a step must follow. No handler of the
    /// program runs here, so any thread may call this.
    pub(crate) fn run_commands(&mut self) -> bool {
        let mut has_notices = false;
        while let Some(command) = self.waker.next_command() {
            match command {
                Command::Hello(rank, hello) => self.on_hello(rank, hello),
                Command::Failed(rank, cause) if rank != self.job.rank => {
                    self.pending_failures.push((rank, cause.error(rank)))
                }
                Command::Failed(rank, cause) => {
                    let cause =
                        format_args!("the job has given this rank up: {}", cause.error(rank));
                    let given_up = Error::new(ErrorKind::RankFailed, cause).with_rank(rank);
                    self.shut_down(self.job.device_failure().unwrap_or(given_up));
                }
                Command::Notice(rank, notice) => {
                    self.on_notice(rank, notice);
                    has_notices = true;
                }
                Command::WindowDropped(window, token) => {
                    self.operations.on_window_dropped(window, token)
                }
                Command::RequestDropped(op) => self.operations.set_recipient(op, Recipient::Group),
                Command::End(error) => self.shut_down(error),
                Command::Fatal(error) => self.on_fatal_error(error),
            }
        }
        if self.pending_failures.is_empty() {
            return has_notices;
        }
        self.waker.note_failure();
        true
    }

    /// Fails if `rank` has failed or does not exist.
    #[inline]
    pub(crate) fn check(&self, rank: usize) -> crate::Result<()> {
        match self.failures.get(rank) {
            Some(None) => Ok(()),
            Some(Some(error)) => Err(error.clone()),
            None => Err(Error::no_rank(rank, self.job.size())),
        }
    }

    /// Fails if the engine has been shut down.
    #[inline]
    pub(crate) fn check_running(&self) -> crate::Result<()> {
        self.end.clone().map_or(Ok(()), Err)
    }

    /// Whether the engine has shut down and has failed all its operations.
    pub(crate) fn has_ended(&self) -> bool {
        self.end.is_some() && self.pending_failures.is_empty()
    }

    /// A work request has failed. Unless this rank's device has failed, the peer's rank counts as failed.
    #[cold]
    fn on_error_completion(&mut self, conn: ConnectionId, completion: WorkCompletion) {
        let rank = self.connections[conn].peer.rank;
        if self.connections[conn].qp.is_some()
            && self.pending_failures.iter().all(|(other, _)| *other != rank)
        {
            if let Some(error) = self.job.device_failure() {
                return self.on_fatal_error(error);
            }
            let detail = self.cq.explain(&completion).map(|detail| format!("; {detail}"));
            let (broke, status) = (FailureCause::Disconnected.error(rank), completion.status);
            let cause = format!("{broke}: {status}{}", detail.unwrap_or_default());
            self.pending_failures
                .push((rank, Error::new(ErrorKind::RankFailed, cause).with_rank(rank)));
            self.control.report_failure(rank, FailureCause::Disconnected);
        }
    }

    /// Shuts the engine down after an error that no call can return. The other ranks are told,
    /// because they could otherwise wait for this rank for ever.
    #[cold]
    pub(crate) fn on_fatal_error(&mut self, error: Error) {
        if self.end.is_none() {
            self.control.report_failure(self.job.rank, FailureCause::DeviceError);
            self.shut_down(self.job.device_failure().unwrap_or(error));
        }
    }

    fn shut_down(&mut self, error: Error) {
        if self.end.is_none() {
            self.pending_failures.extend((0..self.job.size()).map(|rank| (rank, error.clone())));
            self.end = Some(error);
        }
    }

    /// Disconnects the ranks in `pending_failures`, and fails every operation that involves them.
    #[cold]
    fn apply_failures(&mut self) {
        self.waker.note_failure();
        // Messages that a rank sent before it failed can still be received, so drain the CQ first.
        for _ in 0..self.cq.capacity().div_ceil(self.batch.len() as u32) {
            if self.poll() == 0 {
                break;
            }
        }
        for (rank, error) in std::mem::take(&mut self.pending_failures) {
            if self.failures[rank].is_none() {
                self.failures[rank] = Some(error.clone());
                self.failed.push(rank);
                self.disconnect(rank);
                self.forget_origin(rank);
                self.operations.fail_all(rank, &error);
                self.mapped_read.take_if(|read| self.operations.has_ended(read.op));
                self.fail_receives(rank, &error);
                self.grant_all_locks();
            }
        }
        if self.end.is_some() {
            // A handler may own a window, which owns this engine. Break that cycle, and let go of
            // the windows that are locked.
            self.held_locks.clear();
            self.note = None;
            self.target = target::Target::default();
        }
        self.run_scheduled();
    }

    pub(crate) fn connection_count(&self) -> usize {
        self.connections.iter().filter(|conn| conn.qp.is_some()).count()
    }

    pub(crate) fn bytes_by_lane(&self) -> Vec<u64> {
        let of = |lane| {
            self.connections.iter().filter(|conn| conn.lane == lane).map(|conn| conn.bytes).sum()
        };
        (0..self.lanes).map(of).collect()
    }
}
