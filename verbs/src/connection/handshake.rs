//! The steps from a request to a connection. None of them waits, so that blocking and async calls
//! can share them.

use super::greeting::{self, Greeting};
use super::{Connection, endpoints};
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

/// How often to look for a greeting, which no descriptor reports.
const GREETING_PAUSE: Duration = Duration::from_micros(200);

/// A queue pair of either layer: a [`QueuePair`](crate::QueuePair) or a [`raw::QueuePair`].
pub trait Connectable: sealed::Sealed {}

pub(crate) mod sealed {
    #![expect(missing_debug_implementations, reason = "they seal a public trait")]

    /// A generic function outside can call the method, so what it returns is opaque.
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

/// Takes `qp` to INIT, and describes it. The data is padded as InfiniBand would.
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

/// The addresses of a listener, to be tried in turn.
pub(crate) struct Dialling {
    offer: Offer,
    rest: std::vec::IntoIter<SocketAddr>,
    /// The first address is the likeliest, and its failure says the most.
    failure: Option<Error>,
}

impl Dialling {
    pub(crate) fn new(
        qp: &mut raw::QueuePair,
        addresses: io::Result<impl Iterator<Item = SocketAddr>>,
        private_data: &[u8],
    ) -> Result<Self> {
        let rest = endpoints::sorted(CONNECT, qp.device(), addresses)?.into_iter();
        let mut offer = offer(qp, private_data, REQUEST_BYTES)?;
        if qp.device().is_iwarp() {
            offer.private_data.extend(greeting::MARK);
        }
        Ok(Self { offer, rest, failure: None })
    }

    /// Starts the next attempt. The error is final.
    pub(crate) fn attempt<'a>(&mut self, qp: &'a mut raw::QueuePair) -> Result<Handshake<'a>> {
        while let Some(to) = self.rest.next().filter(|_| matches!(qp.state(), Ok(QpState::Init))) {
            let dial = |call| {
                Ok(create!(qp.device().backend(), |device| device.dial(&call, &self.offer)?))
            };
            match endpoints::call(qp.device(), to, Transport::Rc, qp.settings.traffic_class)
                .and_then(dial)
            {
                Ok(link) => return Ok(Handshake::new(qp, link, None)),
                Err(error) => self.note(error)?,
            }
        }
        let failed = || Error::new(ErrorKind::InvalidState, CONNECT, "the queue pair has failed");
        Err(self.failure.take().unwrap_or_else(failed))
    }

    /// Takes the failure of an attempt, and hands it back unless another address may do better.
    pub(crate) fn note(&mut self, error: Error) -> Result<()> {
        if !endpoints::another_may_do(&error) {
            return Err(error);
        }
        self.failure.get_or_insert(error);
        Ok(())
    }
}

/// Dropping it withdraws, and fails a queue pair that has been told of its peer.
pub(crate) struct Handshake<'a> {
    qp: &'a mut raw::QueuePair,
    /// It is taken at the end.
    link: Option<backend::Connection>,
    /// The request's private data, if this side accepts.
    request: Option<Vec<u8>>,
    greeting: Option<Greeting>,
    has_stepped: bool,
}

impl<'a> Handshake<'a> {
    fn new(
        qp: &'a mut raw::QueuePair,
        link: backend::Connection,
        request: Option<Vec<u8>>,
    ) -> Self {
        Self { qp, link: Some(link), request, greeting: None, has_stepped: false }
    }

    pub(super) fn accept(
        qp: &'a mut raw::QueuePair,
        link: backend::Connection,
        mut theirs: Offer,
        private_data: &[u8],
    ) -> Result<Self> {
        let (name, port) = dispatch!(&link, link => link.carrier());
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
        let note = split(&mut theirs.private_data, REQUEST_BYTES);
        let mut this = Self::new(qp, link, Some(theirs.private_data));
        if this.qp.device().is_iwarp() && note.starts_with(greeting::MARK) {
            this.greeting = Some(Greeting::invite(&this.qp.pd, &mut ours.private_data)?);
        }
        this.take_steps()?;
        dispatch!(this.link(), link => link.accept(&ours))?;
        Ok(this)
    }

    fn link(&mut self) -> &mut backend::Connection {
        self.link.as_mut().expect("a handshake is not used after its end")
    }

    fn peer(&mut self) -> SocketAddr {
        dispatch!(self.link(), link => link.addresses().1)
    }

    /// The manager chooses the path and the numbers. The rest is as the queue pair was built.
    fn take_steps(&mut self) -> Result<()> {
        let (settings, depth) = (self.qp.settings, self.qp.address().read_depth);
        for mut step in dispatch!(self.link(), link => link.steps())? {
            step.access = step.access.and(Some(settings.access));
            step.min_rnr_timer = step.min_rnr_timer.and(Some(settings.min_rnr_timer));
            step.timeout = step.timeout.and(Some(settings.timeout));
            step.retry_count = step.retry_count.and(Some(settings.retry_count));
            step.rnr_retry = step.rnr_retry.and(Some(settings.rnr_retry));
            step.max_rd_atomic = step.max_rd_atomic.map(|theirs| theirs.min(depth));
            step.max_dest_rd_atomic = step.max_dest_rd_atomic.map(|theirs| theirs.min(depth));
            step.path = step.path.map(|path| settings.classify(path));
            self.qp.modify(&step)?;
            self.has_stepped |= step.state != Some(QpState::Init);
        }
        Ok(())
    }

    /// Does what can be done now. After `None`, wait for the descriptor or the [pause](Self::pause).
    pub(crate) fn advance(&mut self) -> Result<Option<Connection>> {
        let (private_data, is_over) = loop {
            let news = dispatch!(self.link(), link => link.news())?;
            let is_over = matches!(news, Some(News::Disconnected));
            match (news, self.greeting.as_ref().map(Greeting::is_settled)) {
                (_, Some(true)) | (Some(News::Established), None) if self.request.is_some() => {
                    break (self.request.take().unwrap_or_default(), is_over);
                }
                (None, _) => return Ok(None),
                (Some(News::Established), Some(false)) => {}
                (Some(News::Accepted(mut data)), _) if self.request.is_none() => {
                    self.take_steps()?;
                    dispatch!(self.link(), link => link.confirm())?;
                    let note = split(&mut data, ACCEPT_BYTES);
                    greeting::answer(self.qp, &note)?;
                    break (data, false);
                }
                _ => return Err(contract::abandoned(self.peer())),
            }
        };
        let link = self.link.take().expect("a handshake is not used after its end");
        self.qp.greeting = self.greeting.take().filter(|greeting| !greeting.has_come());
        let connection = Connection::establish(self.qp, link, private_data)?;
        self.has_stepped = false;
        if is_over {
            connection.disconnect();
        }
        Ok(Some(connection))
    }

    /// The longest that it may be left alone, if there is a limit.
    pub(crate) fn pause(&self) -> Option<Duration> {
        self.greeting.as_ref().map(|_| GREETING_PAUSE)
    }

    /// Sees it through, until `timeout` after `start`.
    pub(super) fn finish(mut self, start: Instant, timeout: Duration) -> Result<Connection> {
        loop {
            if let Some(connection) = self.advance()? {
                return Ok(connection);
            }
            let Some(left) = timeout.checked_sub(start.elapsed()) else {
                let (verb, remedy) = match self.request {
                    Some(_) => ("confirm", "check that its program is running"),
                    None => (
                        "accept",
                        "check that its program takes requests, and that `ping` reaches it",
                    ),
                };
                let cause = format_args!("{} did not {verb} within {timeout:?}", self.peer());
                return Err(Error::new(ErrorKind::TimedOut, CONNECT, cause).with_remedy(remedy));
            };
            sleep_on(self.as_fd(), self.pause().unwrap_or(left).min(left));
        }
    }
}

/// Leaves the program's `room` bytes in `data`, and returns what stood behind them.
fn split(data: &mut Vec<u8>, room: usize) -> Vec<u8> {
    data.resize(data.len().max(room), 0);
    data.split_off(room)
}

impl AsFd for Handshake<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        let link = self.link.as_ref().expect("a handshake is not used after its end");
        dispatch!(link, link => link.as_fd())
    }
}

impl Drop for Handshake<'_> {
    fn drop(&mut self) {
        self.link = None;
        if self.has_stepped {
            _ = self.qp.modify(&QpAttributes::to(QpState::Error));
        }
    }
}
