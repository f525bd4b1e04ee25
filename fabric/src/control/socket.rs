//! The control plane's datagrams on a UDP socket, for a job in which some device has no UD.

use super::{ControlLink, ControlMessage};
use crate::{Error, ErrorKind, Result};
use ferroce::Device;
use std::hash::{BuildHasher, RandomState};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::time::Duration;
use std::{io, iter};

/// The most datagrams that one call takes, so that a flood does not hold up the ticks.
const BATCH: usize = 128;

/// A rank's socket, and the random key that a datagram for the rank must start with. The key keeps
/// out datagrams that were meant for an earlier owner of the port, as a Q_Key does.
type Address = (SocketAddr, u64);

pub(crate) struct ControlSocket {
    socket: UdpSocket,
    own: Address,
    peers: Vec<Address>,
}

fn failed(error: io::Error) -> Error {
    Error::new(ErrorKind::Device, format_args!("the control socket has failed: {error}"))
}

impl ControlSocket {
    /// Binds a free port at the device's address.
    pub(crate) fn bind(device: &Device) -> Result<Self> {
        let ip = device.addr().ok_or_else(|| {
            let name = &device.info().name;
            let cause = format_args!("a rank's device lacks UD, so the job needs IP, and {name} has no address; give the interface of {name} an IP address");
            Error::new(ErrorKind::Device, cause)
        })?;
        let socket = UdpSocket::bind((ip, 0)).map_err(failed)?;
        socket.set_nonblocking(true).map_err(failed)?;
        let own = (socket.local_addr().map_err(failed)?, RandomState::new().hash_one(ip));
        Ok(Self { socket, own, peers: Vec::new() })
    }

    /// What the other ranks need, as text.
    pub(crate) fn record(&self) -> String {
        format!("{},{}", self.own.0, self.own.1)
    }

    /// `records` has each rank's record.
    pub(crate) fn join(self, records: &[String]) -> Result<Box<dyn ControlLink>> {
        let parse = |(rank, record): (usize, &String)| {
            let address = record
                .split_once(',')
                .and_then(|(socket, key)| socket.parse().ok().zip(key.parse().ok()));
            address.ok_or_else(|| {
                Error::new(
                    ErrorKind::Mismatch,
                    format_args!("rank {rank} has the control socket {record:?}"),
                )
                .with_rank(rank)
            })
        };
        Ok(Box::new(Self {
            peers: records.iter().enumerate().map(parse).collect::<Result<_>>()?,
            ..self
        }))
    }

    fn send_to(&self, (socket, key): Address, datagram: &[u8]) -> io::Result<usize> {
        self.socket.send_to(&[&key.to_le_bytes(), datagram].concat(), socket)
    }
}

impl ControlLink for ControlSocket {
    fn check(&self, rank: usize) -> Result<()> {
        self.send_to(self.peers[rank], &[]).map(drop).map_err(failed)
    }

    fn send(&self, rank: usize, datagram: Vec<u8>) {
        _ = self.send_to(self.peers[rank], &datagram);
    }

    fn is_idle(&self) -> bool {
        true
    }

    fn receive(&self, timeout: Duration) -> Result<Vec<Vec<u8>>> {
        crate::sleep::until_readable([self.socket.as_fd()], timeout);
        let mut bytes = [0; 8 + ControlMessage::BYTES];
        let arrivals = iter::from_fn(|| match self.socket.recv(&mut bytes) {
            Ok(length) => {
                Some(Ok(bytes[..length].strip_prefix(&self.own.1.to_le_bytes()).map(Vec::from)))
            }
            Err(error) => (error.kind() != io::ErrorKind::WouldBlock).then(|| Err(failed(error))),
        });
        arrivals.take(BATCH).filter_map(Result::transpose).collect()
    }

    fn close(&self) {
        _ = self.send_to(self.own, &[]);
    }
}
