//! The two ways for a CM message to travel.

use super::sockets::{Frame, Kind, SocketId, Sockets};
use crate::link::Link;
use crate::link::context::LinkContext;
use crate::link::route::Route;
use crate::path::Nic;
use crate::roce::cm::exchange::Delivery;
use crate::roce::cm::message::Message;
use crate::roce::cm::{QKEY, QP};
use crate::roce::opcode::Code;
use crate::roce::packet::Header;
use ferroce_driver::{Opcode, Transport};
use std::net::IpAddr;
use std::sync::Arc;

#[derive(Clone)]
pub(super) enum Carrier {
    /// Datagrams from QP 1 to QP 1.
    Packets(Arc<Route>),
    /// The socket to a process of this host, with this side's address and the peer's.
    Socket(SocketId, (IpAddr, IpAddr)),
}

/// The sender of a message. A sender's communication IDs are unique.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Sender {
    Address(IpAddr),
    Socket(SocketId),
}

impl Carrier {
    /// This side's address and the peer's, as in the GIDs of the connection.
    pub(super) fn addresses(&self) -> (IpAddr, IpAddr) {
        match self {
            Self::Packets(route) => (route.from(), route.to()),
            Self::Socket(_, addresses) => *addresses,
        }
    }

    /// Where the carrier's packets are counted.
    pub(super) fn context(&self) -> Option<&LinkContext> {
        match self {
            Self::Packets(route) => Some(route.link.context()),
            Self::Socket(..) => None,
        }
    }

    pub(super) fn peer(&self) -> Sender {
        match self {
            Self::Packets(route) => Sender::Address(route.to()),
            Self::Socket(socket, _) => Sender::Socket(*socket),
        }
    }

    pub(super) fn delivery(&self) -> Delivery {
        match self {
            Self::Packets(_) => Delivery::Lossy,
            Self::Socket(..) => Delivery::Reliable,
        }
    }
}

/// The state that sending needs.
#[derive(Default)]
pub(super) struct Outbox {
    pub(super) sockets: Sockets,
    psn: u32,
}

impl Outbox {
    pub(super) fn send(&mut self, nic: &Nic, carrier: &Carrier, message: &Message) {
        match carrier {
            Carrier::Packets(route) => {
                self.psn = self.psn.wrapping_add(1);
                nic.paths.packet.send_datagram(
                    route,
                    &datagram_header(self.psn),
                    &message.encode(),
                );
            }
            Carrier::Socket(socket, addresses) => {
                self.sockets.send(*socket, Frame::new(Kind::Message, *addresses, message));
            }
        }
    }
}

pub(super) fn datagram_header(psn: u32) -> Header {
    let code = Code::of_request(Transport::Ud, Opcode::SEND, true, true);
    Header { qkey: QKEY, source_qp: QP, ..Header::new(code, QP, psn) }
}
