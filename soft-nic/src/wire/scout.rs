//! Finds out whether anything at an address has the port open.
//!
//! A process that is killed says no goodbye, and a host with no soft NIC running rejects no request.
//! Their kernels do answer with ICMP, but that could come to any socket on a shared port. So a
//! socket of its own sends a message that means nothing.

use super::manager;
use super::port::Route;
use crate::os::{Marks, UdpSocket};
use crate::roce::cm::message::{Disconnected, Message};
use crate::roce::icrc::{Envelope, Icrc};
use std::time::{Duration, Instant};

/// Between two messages, and so between two looks for an answer.
pub(super) const PAUSE: Duration = Duration::from_millis(50);
/// ARP gives up after three seconds.
const LIFE: Duration = Duration::from_secs(5);

pub(super) struct Scout {
    socket: UdpSocket,
    envelope: Envelope,
    /// When its last message left.
    sent_at: Option<Instant>,
}

impl Scout {
    pub(super) fn new(route: &Route) -> Option<Self> {
        let (socket, from_port) = UdpSocket::scout(&route.port.interface).ok()?;
        Some(Self { socket, envelope: Envelope { from_port, ..route.envelope }, sent_at: None })
    }

    /// Sends a message, unless it has just done so. A route that is missing shows at once.
    pub(super) fn send(&mut self, now: Instant) -> Option<i32> {
        if self.sent_at.is_some_and(|at| now < at + PAUSE) {
            return None;
        }
        self.sent_at = Some(now);
        let (header, nothing) =
            (manager::header(0), Message { transaction: 0, body: Disconnected::default().into() });
        let (payload, to) =
            (nothing.encode(), self.socket.name(self.envelope.to, crate::roce::PORT));
        let mut packet = vec![0; header.packet_bytes(payload.len())];
        header.encode(payload.len(), &mut packet).copy_from_slice(&payload);
        Icrc::default().seal(&self.envelope, 0, &mut packet);
        self.socket.send(&to, Marks::default(), &packet, packet.len()).err()?.raw_os_error()
    }

    /// The `errno` that has come back, and when the message had left by.
    pub(super) fn report(&self) -> Option<(i32, Instant)> {
        self.socket.take_error().zip(self.sent_at)
    }

    pub(super) fn is_spent(&self, now: Instant) -> bool {
        self.sent_at.is_none_or(|at| now > at + LIFE)
    }
}
