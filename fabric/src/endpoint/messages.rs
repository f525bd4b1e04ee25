//! Tagged messages, and active messages that call a handler.

use crate::completion::{Ended, Outcome};
use crate::engine::{
    Awaited, ConnectionId, Context, Engine, Filter, Header, Kind, Mode, OpId, PAYLOAD_BYTES,
    SEND_GROUP, UNBOUNDED_GROUP, Unsent,
};
use crate::memory::{Shape, SideRef, StoredSide};
use crate::worker::WorkerGuard;
use crate::{
    Address, Element, Endpoint, Envelope, Error, ErrorKind, Posted, Request, Result, Sink, Source,
};
use ferroce::Shortcuts;
use smallvec::smallvec;
use std::time::Duration;

const SEND: &str = "send";
const RECEIVE: &str = "receive";
const PROBE: &str = "probe";
const CALL: &str = "call the handler";

impl Endpoint {
    /// Sends a message to a rank, or to a `(rank, endpoint)`.
    ///
    /// A message of up to 8 KiB is sent at once, and has completed when it has arrived. A larger
    /// message completes when it has been received. One sender's messages are matched in order.
    ///
    /// A receiver keeps up to 512 KiB of one sender's messages that have no receive yet. Beyond that
    /// limit the call still returns, but the message stays here and completes only when the
    /// receiver has made room or has a receive for it. So wait for sends to keep pace with a receiver.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/two_ranks.rs.in")]
    /// if rank == 0 {
    ///     endpoint.send(1, 7, &[1u32, 2, 3])?.wait()?;
    /// } else {
    ///     let mut values = [0u32; 4];
    ///     let envelope = endpoint.receive(0, None, &mut values)?.wait()?;
    ///     assert_eq!((envelope.from.rank, envelope.tag, envelope.bytes), (0, 7, 12));
    ///     assert_eq!(values, [1, 2, 3, 0]);
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline(always)]
    pub fn send<T: Element>(
        &mut self,
        to: impl Into<Address>,
        tag: u64,
        from: impl Source<T>,
    ) -> Result<Posted<'_, ()>> {
        let header = Header::new(Kind::Eager, Context::Program as u32, tag);
        let started = self.worker.lock().send(SEND, to.into(), header, &from.side().0);
        self.posted(SEND, started, drop)
    }

    /// Receives the first message to this endpoint that has the given rank and tag. `None` matches
    /// any rank or tag. The message may be shorter than `into`.
    ///
    /// When a rank fails, the waiting receives from any rank fail too. If none is waiting, the next
    /// receive from any rank that finds no message fails. A receive into a slice that
    /// [times out](Self::within) leaves its message for a later receive.
    ///
    /// [`send`](Self::send) has an example.
    #[inline(always)]
    pub fn receive<T: Element>(
        &mut self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u64>>,
        into: impl Sink<T>,
    ) -> Result<Posted<'_, Envelope>> {
        let filter = Filter { rank: from.into(), tag: tag.into() };
        let received = self.worker.lock().receive(filter, &mut into.side().0);
        let ended = received.map_err(|error| error.during(RECEIVE))?.map(Ended::Received);
        let read = |outcome: Outcome| outcome.envelope.expect("the receive has been matched");
        Ok(Posted { endpoint: self, ended, read })
    }

    /// The envelope of the message that a [`receive`](Self::receive) with the same rank and tag would
    /// get next. The message stays queued. Waits for up to `timeout` if there is no such message.
    ///
    /// ```
    /// use ferroce_fabric::{Job, Result};
    /// use std::time::Duration;
    ///
    /// Job::builder().run(2, |job| -> Result<()> {
    ///     let mut endpoint = job.endpoint(0)?;
    ///     endpoint.send(1 - job.rank(), 7, &vec![1u8; 10 + job.rank()])?;
    ///     let envelope = endpoint.probe(None, None, Duration::MAX)?.expect("it waits for ever");
    ///     let mut bytes = vec![0u8; envelope.bytes];
    ///     endpoint.receive(envelope.from.rank, envelope.tag, &mut bytes)?;
    ///     assert_eq!(bytes.len(), 11 - job.rank());
    ///     Ok(())
    /// }).unwrap();
    /// ```
    pub fn probe(
        &mut self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u64>>,
        timeout: Duration,
    ) -> Result<Option<Envelope>> {
        let (mut guard, filter) =
            (self.worker.lock(), Filter { rank: from.into(), tag: tag.into() });
        guard.check_filter(filter).map_err(|error| error.during(PROBE))?;
        let op = guard.start_probe(PROBE, filter);
        let has_ended = |engine: &mut Engine| engine.operations.has_ended(op);
        if has_ended(&mut guard) || guard.wait_for(timeout, Awaited::Message(filter), has_ended) {
            return guard.operations.take_result(op).map(|outcome| outcome.envelope);
        }
        guard.keep_probe(filter, op);
        Ok(None)
    }

    /// Cancels a receive, and returns `None`: the receive's array is unchanged, and free. If a
    /// message has matched the receive already, [waits](Self::wait) for that message and returns its
    /// envelope. So no message is lost.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/two_ranks.rs.in")]
    /// let array = job.array::<u8>(8)?;
    /// let request = endpoint.receive(peer, 99, &array)?.request();
    /// assert_eq!(endpoint.cancel(request)?, None); // The peer has sent nothing.
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Panics
    /// If the request is another endpoint's.
    #[track_caller]
    pub fn cancel(&mut self, mut request: Request<Envelope>) -> Result<Option<Envelope>> {
        self.assert_own(&request.worker, "request");
        let (mut guard, op) = (self.worker.lock(), request.op.take().ok_or_else(Error::ended)?);
        guard.cancel_recv(op);
        guard.wait_and_take(op).map(|outcome| outcome.envelope)
    }

    /// Makes `handler` serve the [calls](Self::call) of `id` to this endpoint, replacing any
    /// earlier handler. The handler gets the caller's address and the payload, and returns an
    /// answer of up to 8 KiB.
    ///
    /// The handler runs on whichever thread drives the endpoint, and the endpoint does nothing else
    /// meanwhile. The handler must therefore not use the endpoint or wait for it. A panic in the
    /// handler fails only that call.
    ///
    /// [`call`](Self::call) has an example.
    pub fn handle(
        &mut self,
        id: u32,
        handler: impl FnMut(Address, &[u8]) -> Vec<u8> + Send + 'static,
    ) {
        let replaced = self.worker.lock().target.handlers.insert(id, Box::new(handler));
        drop(replaced);
    }

    /// An active message: runs a peer's [handler](Self::handle) on up to 8 KiB. The result is the
    /// handler's answer.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/two_ranks.rs.in")]
    /// const SHOUT: u32 = 1;
    /// endpoint.handle(SHOUT, |_caller, payload| payload.to_ascii_uppercase());
    /// endpoint.barrier()?; // The peer has its handler too.
    /// assert_eq!(endpoint.call(peer, SHOUT, b"hello")?.wait()?, b"HELLO");
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn call(
        &mut self,
        to: impl Into<Address>,
        id: u32,
        payload: &[u8],
    ) -> Result<Posted<'_, Vec<u8>>> {
        let started = if payload.len() <= PAYLOAD_BYTES {
            self.worker.lock().start_request(
                CALL,
                SEND_GROUP,
                to.into(),
                Header::new(Kind::Call, id, 0),
                payload,
            )
        } else {
            let cause = format_args!(
                "the payload has {} bytes, above the limit of {PAYLOAD_BYTES}",
                payload.len()
            );
            Err(Error::new(ErrorKind::LimitExceeded, cause))
        };
        self.posted(CALL, started.map(drop), |outcome| outcome.data.into_vec())
    }
}

impl WorkerGuard<'_> {
    /// Starts an operation of one message, which ends when the peer has handled the message.
    pub(super) fn start_request(
        &mut self,
        name: &'static str,
        group: u32,
        to: Address,
        header: Header,
        payload: &[u8],
    ) -> Result<OpId> {
        let conn = self.connection_to(to)?;
        self.wait_on_rank(to.rank, |engine| engine.has_credit(conn))?;
        let op = self.operations.begin(name, group, to.rank);
        self.send_request(conn, header, (op, 0), payload.len(), |bytes| {
            bytes.copy_from_slice(payload)
        });
        self.operations.complete_one(op);
        Ok(op)
    }

    /// Starts a send. `header` is that of an eager message.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        name: &'static str,
        to: Address,
        header: Header,
        from: &SideRef<'_>,
    ) -> Result<()> {
        self.check_side(from)?;
        if from.len() > PAYLOAD_BYTES {
            return self.send_large(name, to, header, from);
        }
        let conn = self.connection_to(to)?;
        if !self.take_credits(conn, Context::of(header), to.rank, from.len())? {
            self.defer_eager(name, conn, to.rank, header, from);
            return Ok(());
        }
        let op = self.operations.begin(name, SEND_GROUP, to.rank);
        self.send_eager(conn, header, op, from.len(), |payload| from.read(0, payload));
        self.finish_post(conn, op)
    }

    /// Sends a collective's eager message, for whose completion nothing will wait, and returns true. Returns false
    /// if the message is too long, or must be deferred.
    #[inline(always)]
    pub(super) fn try_send_unrecorded(
        &mut self,
        to: Address,
        header: Header,
        payload: &[u8],
    ) -> Result<bool> {
        if payload.len() > PAYLOAD_BYTES {
            return Ok(false);
        }
        let conn = self.connection_to(to)?;
        if self.send_by_ring(conn, header, payload) {
            return Ok(true);
        }
        let has_credits = self.take_credits(conn, Context::of(header), to.rank, payload.len())?;
        if has_credits {
            self.send_one_way(conn, header, payload);
            self.check_running()?;
        }
        Ok(has_credits)
    }

    /// Waits until the connection has a message credit. Then takes the message's buffer credit, and
    /// returns whether there was enough.
    #[inline(always)]
    fn take_credits(
        &mut self,
        conn: ConnectionId,
        context: Context,
        rank: usize,
        bytes: usize,
    ) -> Result<bool> {
        if self.has_credit(conn) && self.take_buffer_credit(conn, context, bytes) {
            return Ok(true);
        }
        // Buffer credit may have returned. If so, deferred messages must go first, or their queue
        // would grow even though the receiver keeps up.
        self.step();
        self.wait_on_rank(rank, |engine| {
            engine.has_credit(conn) && !engine.is_draining(conn, context)
        })?;
        Ok(self.take_buffer_credit(conn, context, bytes))
    }

    /// Queues a copy of an eager message for which there is no buffer credit.
    #[cold]
    fn defer_eager(
        &mut self,
        name: &'static str,
        conn: ConnectionId,
        rank: usize,
        header: Header,
        from: &SideRef<'_>,
    ) {
        let mut payload = smallvec![0; from.len()];
        from.read(0, &mut payload);
        let op = self.operations.begin_unbounded_send(name, rank, header.word);
        self.defer(conn, header, op, Unsent::Eager(payload));
    }

    /// Starts a rendezvous send. A contiguous array is read in place, and any other source is
    /// copied to a bounce buffer.
    #[inline(never)]
    fn send_large(
        &mut self,
        name: &'static str,
        to: Address,
        mut header: Header,
        from: &SideRef<'_>,
    ) -> Result<()> {
        let (conn, length) = (self.connection_to(to)?, from.len());
        let lanes = self.connect_lanes(conn, |_| to, length)?;
        let array = from.contiguous_array();
        let is_in_place = array.is_some();
        let local = array.map_or_else(|| self.bounce_buffer(length), Ok)?;
        self.check(to.rank)?;
        let has_buffer_credit = self.take_credits(conn, Context::of(header), to.rank, length)?;
        let op = self.operations.begin_unbounded_send(name, to.rank, header.word);
        (self.operations[op].local, self.operations[op].has_bounce_buffer) = (local, !is_in_place);
        header.kind = Kind::Rts;
        match (has_buffer_credit, is_in_place) {
            (true, true) => self.send_rts(conn, header, op, lanes),
            (true, false) => self.copy_and_send_rts(conn, header, op, lanes, from),
            (false, _) => {
                if !is_in_place {
                    self.fill_bounce_buffer(conn, op, from, 0..length);
                }
                self.defer(conn, header, op, Unsent::Rts(lanes));
            }
        }
        Ok(())
    }

    /// An empty bounce buffer for a message of `length` bytes.
    pub(super) fn bounce_buffer(&mut self, length: usize) -> Result<StoredSide> {
        let Engine { operations, job, .. } = &mut **self;
        let (memory, job_id) = (operations.bounce_buffers.take(&job.pd, length)?, job.id);
        Ok(StoredSide::Array { memory, job_id, offset: 0, length, shape: Shape::CONTIGUOUS })
    }

    /// Waits for a message whose header has `key`, with no operation record, unless `is_futile` ends
    /// the wait. With `None`, nothing has been received and the caller must post a receive.
    #[inline(always)]
    pub(super) fn try_blocking_recv(
        &mut self,
        (filter, key): (Filter, u32),
        into: &mut SideRef<'_>,
        awaited: Awaited<'_>,
        is_futile: impl Fn(&Engine) -> bool,
    ) -> Result<Option<Envelope>> {
        if !self.job.shortcuts.contains(Shortcuts::FABRIC_BLOCKING_RECV) || is_futile(self) {
            return Ok(None);
        }
        self.start_blocking_recv(filter, key);
        let waited = self.lend(into, Engine::blocking_recv_sink, |guard| {
            guard.wait(awaited, |engine| !engine.is_blocking_recv_waiting() || is_futile(engine))
        });
        let received = self.end_blocking_recv();
        waited.map(|()| received)
    }

    /// Receives for the program. With an envelope, the receive has ended and has no record.
    #[inline(always)]
    fn receive(&mut self, filter: Filter, into: &mut SideRef<'_>) -> Result<Option<Envelope>> {
        self.check_filter(filter)?;
        self.drop_probes_for(filter);
        let (wanted, awaited) = ((filter, Context::Program as u32), Awaited::Message(filter));
        let is_array = !into.is_slice();
        match self.try_blocking_recv(wanted, into, awaited, |_| is_array)? {
            None => self.post_receive(filter, into).map(|()| None),
            received => Ok(received),
        }
    }

    /// Posts a receive. If `into` is a slice, waits until the receive has ended.
    #[inline]
    fn post_receive(&mut self, filter: Filter, into: &mut SideRef<'_>) -> Result<()> {
        self.check_side(into)?;
        let op = self.operations.begin(RECEIVE, UNBOUNDED_GROUP, filter.rank.unwrap_or(usize::MAX));
        let waited = self.fill_sink(op, into, |guard| {
            guard.post_recv(Context::Program, op, filter, Mode::Receive);
            Ok(())
        });
        self.check_started(op, waited)
    }

    #[inline(always)]
    fn check_filter(&self, filter: Filter) -> Result<()> {
        filter.rank.map_or(Ok(()), |rank| self.job.address_of(rank).map(drop))
    }
}
