//! What every connection manager provides. No call here waits for a peer.
//!
//! | the side that dials | the side that listens |
//! | --- | --- |
//! | `dial` | `take` |
//! | | `steps`, then `accept`; or `reject` |
//! | gets `Accepted`; `steps`, then `confirm` | gets `Established` |
//!
//! The manager only negotiates. Its user takes the queue pair through the steps.
//!
//! For UD it only tells the side that dials where to send: there is no `confirm`, and the one step
//! holds the path, the number and the Q_Key.

use crate::{Error, ErrorKind, QpAttributes, QpNumber, Result, Transport};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

/// The private data of a request. InfiniBand's messages set these sizes, and pad with zeros.
pub const REQUEST_BYTES: usize = 56;
/// The private data of an acceptance.
pub const ACCEPT_BYTES: usize = 196;
/// The private data of a rejection.
pub const REJECT_BYTES: usize = 148;

/// The Q_Key that librdmacm gives every UD queue pair, and tells every peer.
pub const DATAGRAM_QKEY: u32 = 0x0123_4567;

/// The private data of a request on `transport`.
pub fn request_bytes(transport: Transport) -> usize {
    if transport == Transport::Ud { 180 } else { REQUEST_BYTES }
}

/// The private data of an acceptance on `transport`.
pub fn accept_bytes(transport: Transport) -> usize {
    if transport == Transport::Ud { 136 } else { ACCEPT_BYTES }
}

/// The operation in the errors of a listener.
pub const LISTEN: &str = "listen";
/// The operation in the errors of a handshake, on either side.
pub const CONNECT: &str = "connect";

/// What one side tells the other of its queue pair.
#[derive(Clone, Debug, Default)]
pub struct Offer {
    /// Its number.
    pub number: QpNumber,
    /// Reads and atomics that it wants to have in flight.
    pub max_rd_atomic: u8,
    /// Reads and atomics that it lets the other side have in flight.
    pub max_dest_rd_atomic: u8,
    /// The other side's retries when no answer comes.
    pub retry_count: u8,
    /// The other side's retries when this one has no receive.
    pub rnr_retry: u8,
    /// Whether it has a shared receive queue.
    pub srq: bool,
    /// The program's own bytes.
    pub private_data: Vec<u8>,
}

/// Where to dial.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// The local port.
    pub port: u8,
    /// One of that port's addresses.
    pub from: IpAddr,
    /// The listener.
    pub to: SocketAddr,
    /// RC or UD. Each has ports of its own.
    pub transport: Transport,
    /// The traffic class, from which the manager derives the service level.
    pub traffic_class: Option<u8>,
}

/// What has happened to a connection.
#[derive(Debug)]
pub enum News {
    /// The listener has accepted, with this private data.
    Accepted(Vec<u8>),
    /// The side that dialled is ready.
    Established,
    /// The other side has ended it, or has died.
    Disconnected,
}

/// Waits for requests. Its descriptor is readable when `take` is worth calling.
pub trait Listener: AsFd + Send + Sync {
    /// What a request becomes.
    type Connection: Connection;
    /// Where it listens.
    fn local_addr(&self) -> SocketAddr;
    /// The oldest request, if there is one.
    fn take(&self) -> Result<Option<(Self::Connection, Offer)>>;
}

/// One end of a connection, from its request on. Its descriptor is readable when `news` is worth
/// calling. Dropping it rejects, withdraws or disconnects, whichever is due.
pub trait Connection: AsFd + Send {
    /// This end's address and the other's. The first is known once there is news.
    fn addresses(&self) -> (SocketAddr, SocketAddr);
    /// The name of the device that carries it, and the port.
    fn carrier(&self) -> (String, u8);
    /// The oldest news, if there is any. An error ends the handshake.
    fn news(&mut self) -> Result<Option<News>>;
    /// The changes that take the queue pair from INIT to RTS, once the peer's offer is here.
    fn steps(&self) -> Result<Vec<QpAttributes>>;
    /// Answers a request.
    fn accept(&mut self, offer: &Offer) -> Result<()>;
    /// Turns a request down.
    fn reject(&mut self, private_data: &[u8]) -> Result<()>;
    /// Answers an acceptance.
    fn confirm(&mut self) -> Result<()>;
}

/// Nothing listens at `peer`.
pub fn no_listener(peer: SocketAddr) -> Error {
    Error::new(ErrorKind::ConnectionRefused, CONNECT, format_args!("nothing listens at {peer}"))
        .with_remedy("start the listener first, and check its address and port")
}

/// The listener at `peer` could not take the request.
pub fn out_of_resources(peer: SocketAddr) -> Error {
    let cause = format_args!("the listener at {peer} is out of descriptors or other resources");
    Error::new(ErrorKind::ConnectionRefused, CONNECT, cause)
        .with_remedy("raise its limit on open files (ulimit -n), and try again")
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
        3 => out_of_resources(peer),
        4 => abandoned(peer),
        8 => no_listener(peer),
        28 => rejected(peer, private_data),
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
