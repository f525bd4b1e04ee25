//! The steps from a request to a connection. No step waits, so that blocking and async calls can
//! share the steps.

use super::first_message::{self, FirstMessage};
use super::{Connection, ConnectionEnd, endpoints};
use crate::backend::{self, create, dispatch};
use crate::raw;
use ferroce_driver::contract::{
    self, ACCEPT_BYTES, CONNECT, Connection as _, Device as _, News, Offer, REQUEST_BYTES,
};
use ferroce_driver::{
    Error, ErrorKind, QpAttributes, QpState, Result, Transport, check_limit, sleep_on,
};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

pub(super) const ACCEPT: &str = "accept the connection";

/// How often to check for iWARP's first message, which no descriptor reports.
const FIRST_MESSAGE_POLL_INTERVAL: Duration = Duration::from_micros(200);

/// A queue pair of either layer: a [`QueuePair`](crate::QueuePair) or a [`raw::QueuePair`].
pub trait Connectable: sealed::Sealed {}

pub(crate) mod sealed {
    #![expect(missing_debug_implementations, reason = "they seal a public trait")]

    /// Generic code in other crates can call `Sealed::raw`, so the result is opaque.
    pub struct Raw<'a>(pub(crate) &'a mut crate::raw::QueuePair);

    pub trait Sealed {
        fn raw(&mut self) -> Raw<'_>;
    }
}

impl Connectable for raw::QueuePair {}
impl Connectable for crate::QueuePair {}

impl sealed::Sealed for raw::QueuePair {
    fn raw(&mut self) -> sealed::Raw<'_> {
        sealed::Raw(self)
    }
}

impl sealed::Sealed for crate::QueuePair {
    fn raw(&mut self) -> sealed::Raw<'_> {
        sealed::Raw(&mut self.raw)
    }
}

/// Takes `qp` to INIT, and returns its connection parameters. The private data is padded to `room`
/// bytes, as InfiniBand pads it.
fn offer(qp: &mut raw::QueuePair, private_data: &[u8], room: usize) -> Result<Offer> {
    check_limit(CONNECT, "the length of private_data", private_data.len(), room)?;
    if qp.transport() != Transport::Rc {
        let cause = format_args!("the queue pair is {}, and a listener serves RC", qp.transport());
        return Err(Error::new(ErrorKind::InvalidInput, CONNECT, cause)
            .with_remedy("swap QpAddresses instead or, for UD, use Listener::bind_datagrams"));
    }
    qp.prepare(CONNECT)?;
    let (mut private_data, depth) = (private_data.to_vec(), qp.address().read_depth);
    private_data.resize(room, 0);
    Ok(Offer {
        number: qp.number(),
        max_rd_atomic: depth,
        max_dest_rd_atomic: depth,
        retry_count: qp.settings.retry_count,
        rnr_retry: qp.settings.rnr_retry,
        srq: qp.capacity().receive_depth == 0,
        private_data,
    })
}

/// The active side of a connection, which tries the listener's addresses in turn.
pub(crate) struct Connector {
    offer: Offer,
    rest: std::vec::IntoIter<SocketAddr>,
    /// The first failure. The first address is the likeliest, so its error is the most useful.
    failure: Option<Error>,
}

impl Connector {
    pub(crate) fn new(
        qp: &mut raw::QueuePair,
        addresses: io::Result<impl Iterator<Item = SocketAddr>>,
        private_data: &[u8],
    ) -> Result<Self> {
        let rest = endpoints::sorted(CONNECT, qp.device(), addresses)?.into_iter();
        let mut offer = offer(qp, private_data, REQUEST_BYTES)?;
        if qp.device().is_iwarp() {
            offer.private_data.extend(first_message::MAGIC);
        }
        Ok(Self { offer, rest, failure: None })
    }

    /// Starts the next attempt. An error means that no address is left to try.
    pub(crate) fn attempt<'a>(&mut self, qp: &'a mut raw::QueuePair) -> Result<Attempt<'a>> {
        while let Some(to) = self.rest.next().filter(|_| matches!(qp.state(), Ok(QpState::Init))) {
            let dial = |call| {
                Ok(create!(qp.device().backend(), |device| device.dial(&call, &self.offer)?))
            };
            match endpoints::call(qp.device(), to, Transport::Rc, qp.settings.traffic_class)
                .and_then(dial)
            {
                Ok(cm) => return Ok(Attempt { handshake: Handshake::new(cm, None), qp }),
                Err(error) => self.record_failure(error)?,
            }
        }
        let failed = || Error::new(ErrorKind::InvalidState, CONNECT, "the queue pair has failed");
        Err(self.failure.take().unwrap_or_else(failed))
    }

    /// Records the failure of an attempt. Returns the error if no other address could succeed.
    pub(crate) fn record_failure(&mut self, error: Error) -> Result<()> {
        if !endpoints::should_try_next_address(&error) {
            return Err(error);
        }
        self.failure.get_or_insert(error);
        Ok(())
    }
}

/// A handshake in progress. Each step is given the same queue pair. Dropping a handshake withdraws
/// from it.
pub(crate) struct Handshake {
    /// The connection manager's state, which moves to the `Connection` when the handshake succeeds.
    cm: Option<backend::Connection>,
    /// The request's private data, if this side accepts.
    request: Option<Vec<u8>>,
    first_message: Option<FirstMessage>,
    has_stepped: bool,
}

impl Handshake {
    fn new(cm: backend::Connection, request: Option<Vec<u8>>) -> Self {
        Self { cm: Some(cm), request, first_message: None, has_stepped: false }
    }

    pub(super) fn accept(
        qp: &mut raw::QueuePair,
        cm: backend::Connection,
        mut theirs: Offer,
        private_data: &[u8],
    ) -> Result<Self> {
        let (name, port) = dispatch!(&cm, cm => cm.carrier());
        let (device, own_port) = (&qp.device().info().name, qp.device().port().number);
        if (&name, port) != (device, own_port) {
            let cause = format_args!(
                "the request came in by {name}:{port}, and the queue pair is on {device}:{own_port}"
            );
            return Err(Error::new(ErrorKind::InvalidInput, CONNECT, cause).with_remedy(
                format_args!("open {name}:{port}, or listen at an address of {device} alone"),
            ));
        }
        let mut ours = offer(qp, private_data, ACCEPT_BYTES)?;
        ours.max_rd_atomic = ours.max_rd_atomic.min(theirs.max_dest_rd_atomic);
        ours.max_dest_rd_atomic = ours.max_dest_rd_atomic.min(theirs.max_rd_atomic);
        let trailer = split(&mut theirs.private_data, REQUEST_BYTES);
        let mut this = Self::new(cm, Some(theirs.private_data));
        if qp.device().is_iwarp() && trailer.starts_with(first_message::MAGIC) {
            this.first_message = Some(FirstMessage::invite(&qp.pd, &mut ours.private_data)?);
        }
        let accepted =
            this.take_steps(qp).and_then(|()| dispatch!(this.cm(), cm => cm.accept(&ours)));
        accepted.inspect_err(|_| this.withdraw(qp)).map(|()| this)
    }

    fn cm(&mut self) -> &mut backend::Connection {
        self.cm.as_mut().expect("a handshake is not used after its end")
    }

    fn peer(&mut self) -> SocketAddr {
        dispatch!(self.cm(), cm => cm.addresses().1)
    }

    /// Takes the queue pair to RTS. The connection manager chooses the path, the peer's QP number
    /// and the PSNs. The other attributes come from the queue pair's builder.
    fn take_steps(&mut self, qp: &mut raw::QueuePair) -> Result<()> {
        let (settings, depth) = (qp.settings, qp.address().read_depth);
        for mut step in dispatch!(self.cm(), cm => cm.steps())? {
            step.access = step.access.and(Some(settings.access));
            step.min_rnr_timer = step.min_rnr_timer.and(Some(settings.min_rnr_timer));
            step.timeout = step.timeout.and(Some(settings.timeout));
            step.retry_count = step.retry_count.and(Some(settings.retry_count));
            step.rnr_retry = step.rnr_retry.and(Some(settings.rnr_retry));
            step.max_rd_atomic = step.max_rd_atomic.map(|theirs| theirs.min(depth));
            step.max_dest_rd_atomic = step.max_dest_rd_atomic.map(|theirs| theirs.min(depth));
            step.path = step.path.map(|path| settings.classify(path));
            qp.modify(&step)?;
            self.has_stepped |= step.state != Some(QpState::Init);
        }
        Ok(())
    }

    /// Advances the handshake without blocking. After `None`, wait for the descriptor or for the
    /// [pause](Self::pause).
    pub(crate) fn advance(&mut self, qp: &mut raw::QueuePair) -> Result<Option<Connection>> {
        let operation = self.operation();
        self.take_news(qp).map_err(|error| error.during(operation))
    }

    fn operation(&self) -> &'static str {
        if self.request.is_some() { ACCEPT } else { CONNECT }
    }

    fn take_news(&mut self, qp: &mut raw::QueuePair) -> Result<Option<Connection>> {
        let (private_data, is_over) = loop {
            let news = dispatch!(self.cm(), cm => cm.news())?;
            let is_over = matches!(news, Some(News::Disconnected));
            match (news, self.first_message.as_ref().map(FirstMessage::is_wait_over)) {
                (_, Some(true)) | (Some(News::Established), None) if self.request.is_some() => {
                    break (self.request.take().unwrap_or_default(), is_over);
                }
                (None, _) => return Ok(None),
                (Some(News::Established), Some(false)) => {}
                (Some(News::Accepted(mut data)), _) if self.request.is_none() => {
                    self.take_steps(qp)?;
                    dispatch!(self.cm(), cm => cm.confirm())?;
                    let trailer = split(&mut data, ACCEPT_BYTES);
                    first_message::answer(qp, &trailer)?;
                    break (data, false);
                }
                _ => return Err(contract::abandoned(self.peer())),
            }
        };
        let cm = self.cm.take().expect("a handshake is not used after its end");
        qp.first_message =
            self.first_message.take().filter(|first_message| !first_message.has_arrived());
        let connection = Connection::establish(qp, cm, private_data)?;
        self.has_stepped = false;
        if is_over {
            connection.end_with(ConnectionEnd::PeerLeft);
        }
        Ok(Some(connection))
    }

    /// The longest that the caller may wait before the next `advance`, if there is a limit.
    pub(crate) fn pause(&self) -> Option<Duration> {
        self.first_message.as_ref().map(|_| FIRST_MESSAGE_POLL_INTERVAL)
    }

    /// The error for a handshake that has not ended within `timeout`.
    pub(crate) fn timed_out(&mut self, timeout: Duration) -> Error {
        let (verb, remedy) = match self.request {
            Some(_) => ("confirm", "check that its program is running"),
            None => ("accept", "check that its program takes requests, and that `ping` reaches it"),
        };
        let cause = format_args!("{} did not {verb} within {timeout:?}", self.peer());
        Error::new(ErrorKind::TimedOut, self.operation(), cause).with_remedy(remedy)
    }

    /// Withdraws from a handshake that has not succeeded, and moves the queue pair to ERR if the queue
    /// pair has gone beyond INIT.
    fn withdraw(&mut self, qp: &mut raw::QueuePair) {
        self.cm = None;
        if self.has_stepped {
            _ = qp.modify(&QpAttributes::to(QpState::Error));
        }
    }
}

/// Leaves the program's `room` bytes in `data`, and returns the trailer that followed those bytes.
fn split(data: &mut Vec<u8>, room: usize) -> Vec<u8> {
    data.resize(data.len().max(room), 0);
    data.split_off(room)
}

impl AsFd for Handshake {
    fn as_fd(&self) -> BorrowedFd<'_> {
        let cm = self.cm.as_ref().expect("a handshake is not used after its end");
        dispatch!(cm, cm => cm.as_fd())
    }
}

/// A handshake that borrows its queue pair, and [withdraws](Handshake::withdraw) on drop.
pub(crate) struct Attempt<'a> {
    pub(crate) handshake: Handshake,
    pub(crate) qp: &'a mut raw::QueuePair,
}

impl Attempt<'_> {
    /// Blocks until the handshake ends, or until `timeout` after `start`.
    pub(super) fn finish(mut self, start: Instant, timeout: Duration) -> Result<Connection> {
        let Self { handshake, qp } = &mut self;
        loop {
            if let Some(connection) = handshake.advance(qp)? {
                return Ok(connection);
            }
            let Some(left) = timeout.checked_sub(start.elapsed()) else {
                return Err(handshake.timed_out(timeout));
            };
            sleep_on(handshake.as_fd(), handshake.pause().unwrap_or(left).min(left));
        }
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.handshake.withdraw(self.qp);
    }
}
