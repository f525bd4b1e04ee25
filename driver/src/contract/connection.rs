//! What every connection manager provides. No call here waits for a peer.
//!
//! | active side | passive side |
//! | --- | --- |
//! | `dial` | `take` |
//! | | `steps`, then `accept`; or `reject` |
//! | gets `Accepted`; `steps`, then `confirm` | gets `Established` |
//!
//! The connection manager (CM) only negotiates. The caller applies the state transitions that
//! `steps` returns to the queue pair.
//!
//! For UD the CM only tells the active side where to send (SIDR). There is no `confirm`, and the
//! single step holds the path, the QP number and the Q_Key.

use crate::{Error, ErrorKind, QpAttributes, QpNumber, Result, Transport};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

/// The size of a request's (REQ) private data. InfiniBand's CM messages fix these sizes, and pad
/// the data with zeros.
pub const REQUEST_BYTES: usize = 56;
/// The size of an acceptance's (REP) private data.
pub const ACCEPT_BYTES: usize = 196;
/// The size of a rejection's (REJ) private data.
pub const REJECT_BYTES: usize = 148;

/// The Q_Key that librdmacm gives every UD queue pair, and tells every peer.
pub const DATAGRAM_QKEY: u32 = 0x0123_4567;

/// The size of the private data of a request on `transport`.
pub fn request_bytes(transport: Transport) -> usize {
    if transport == Transport::Ud { 180 } else { REQUEST_BYTES }
}

/// The size of the private data of an acceptance on `transport`.
pub fn accept_bytes(transport: Transport) -> usize {
    if transport == Transport::Ud { 136 } else { ACCEPT_BYTES }
}

// The reasons in a REJ message.
const IB_CM_REJ_NO_RESOURCES: u16 = 3;
const IB_CM_REJ_TIMEOUT: u16 = 4;
const IB_CM_REJ_INVALID_SERVICE_ID: u16 = 8;
const IB_CM_REJ_CONSUMER_DEFINED: u16 = 28;
const IB_CM_REJ_VENDOR_OPTION_NOT_SUPPORTED: u16 = 35;

/// The operation in the errors of a listener.
pub const LISTEN: &str = "listen";
/// The operation in the errors of a handshake, on either side.
pub const CONNECT: &str = "connect";

/// The connection parameters that one side sends to the other, as in `rdma_conn_param`.
#[derive(Clone, Debug, Default)]
pub struct Offer {
    /// The number of the sender's queue pair.
    pub number: QpNumber,
    /// Reads and atomics that the sender wants to have in flight.
    pub max_rd_atomic: u8,
    /// Reads and atomics that the sender lets the other side have in flight.
    pub max_dest_rd_atomic: u8,
    /// The other side's retries when no acknowledgement comes.
    pub retry_count: u8,
    /// The other side's retries after an RNR NAK.
    pub rnr_retry: u8,
    /// Whether the sender's queue pair has a shared receive queue.
    pub srq: bool,
    /// The program's own bytes.
    pub private_data: Vec<u8>,
}

/// The addresses and options of an outgoing connection.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// The local port.
    pub port: u8,
    /// One of that port's addresses.
    pub from: IpAddr,
    /// The listener.
    pub to: SocketAddr,
    /// RC or UD. Each transport has its own port space.
    pub transport: Transport,
    /// The traffic class, from which the manager derives the service level.
    pub traffic_class: Option<u8>,
}

/// A CM event on a connection.
#[derive(Debug)]
pub enum News {
    /// The listener has accepted, with this private data.
    Accepted(Vec<u8>),
    /// The active side is ready.
    Established,
    /// The other side has ended the connection, or has died.
    Disconnected,
}

/// Waits for connection requests. The descriptor is readable when `take` may return a request.
pub trait Listener: AsFd + Send + Sync {
    /// The connection that a request starts.
    type Connection: Connection;
    /// The listening address.
    fn local_addr(&self) -> SocketAddr;
    /// The oldest request, if there is one.
    fn take(&self) -> Result<Option<(Self::Connection, Offer)>>;
}

/// One end of a connection, from the request on. The descriptor is readable when `news` may return
/// an event. Dropping a connection rejects, withdraws or disconnects it, according to its stage.
pub trait Connection: AsFd + Send {
    /// The local and the remote address. The local address is known after the first event.
    fn addresses(&self) -> (SocketAddr, SocketAddr);
    /// The name of the device that carries the connection, and the port.
    fn carrier(&self) -> (String, u8);
    /// The oldest CM event, if there is any. An error ends the handshake.
    fn news(&mut self) -> Result<Option<News>>;
    /// The changes that take the queue pair from INIT to RTS, once the peer's offer is here.
    fn steps(&self) -> Result<Vec<QpAttributes>>;
    /// Accepts a request (REP).
    fn accept(&mut self, offer: &Offer) -> Result<()>;
    /// Rejects a request (REJ).
    fn reject(&mut self, private_data: &[u8]) -> Result<()>;
    /// Confirms the peer's acceptance (RTU).
    fn confirm(&mut self) -> Result<()>;
}

/// Nothing listens at `peer`.
pub fn no_listener(peer: SocketAddr) -> Error {
    Error::new(ErrorKind::ConnectionRefused, CONNECT, format_args!("nothing listens at {peer}"))
        .with_remedy("start the listener first, and check its address and port")
}

/// The listener at `peer` could not take the request.
pub fn out_of_resources(peer: SocketAddr) -> Error {
    let cause = format_args!(
        "the listener at {peer} is out of descriptors, or has too many requests waiting"
    );
    Error::new(ErrorKind::ConnectionRefused, CONNECT, cause).with_remedy(
        "raise its limit on open files (ulimit -n), or have its program accept or reject the waiting requests",
    )
}

/// The program at `peer` has turned the request down.
pub fn rejected(peer: SocketAddr, private_data: &[u8]) -> Error {
    let mut padded = private_data.to_vec();
    padded.resize(padded.len().max(REJECT_BYTES), 0);
    let text = str::from_utf8(&padded).map(|text| text.trim_end_matches('\0'));
    let says = text.ok().filter(|text| !text.is_empty()).map(|text| format!(": {text:?}"));
    let cause = format!("{peer} rejected the request{}", says.unwrap_or_default());
    Error::new(ErrorKind::Rejected, CONNECT, cause).with_rejection(padded)
}

/// The connection manager at `peer` has sent a rejection, with InfiniBand's code for the `reason`.
pub fn refused(peer: SocketAddr, reason: u16, private_data: &[u8]) -> Error {
    match reason {
        IB_CM_REJ_NO_RESOURCES => out_of_resources(peer),
        IB_CM_REJ_TIMEOUT => abandoned(peer),
        IB_CM_REJ_INVALID_SERVICE_ID => no_listener(peer),
        IB_CM_REJ_CONSUMER_DEFINED | IB_CM_REJ_VENDOR_OPTION_NOT_SUPPORTED => {
            rejected(peer, private_data)
        }
        _ => {
            let cause = format_args!("the connection manager at {peer} gave reason {reason}");
            Error::new(ErrorKind::ConnectionRefused, CONNECT, cause)
                .with_remedy("check that both ends agree on the MTU, partition and GID type")
        }
    }
}

/// The other side has left in the middle of the handshake.
pub fn abandoned(peer: SocketAddr) -> Error {
    let cause = format_args!("{peer} gave up, or ended, before the connection was made");
    Error::new(ErrorKind::ConnectionAborted, CONNECT, cause)
}

/// Another listener has `address`.
pub fn address_in_use(address: SocketAddr) -> Error {
    Error::new(ErrorKind::AddressInUse, LISTEN, format_args!("{address} is in use"))
        .with_remedy("use another port, or 0 for any that is free")
}
