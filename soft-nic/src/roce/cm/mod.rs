//! InfiniBand's connection manager, with the annex that gives it IP addresses and ports.
//!
//! | to | messages |
//! | --- | --- |
//! | connect | REQ, REP, RTU; MRA says that an answer is on its way, and REJ that none is |
//! | disconnect | DREQ, DREP |
//! | find a UD queue pair | SIDR_REQ, SIDR_REP |

pub(crate) mod exchange;
pub(crate) mod message;

use ferroce_driver::{QpNumber, Transport};

/// Every message is a datagram from this queue pair to the same one, with this Q_Key.
pub(crate) const QP: QpNumber = QpNumber(1);
pub(crate) const QKEY: u32 = 0x8001_0000;

/// The service ID of a port: 1, an IP protocol's number, and the port.
pub(crate) fn service(transport: Transport, port: u16) -> u32 {
    let protocol = if transport == Transport::Ud { 0x0111 } else { 0x0106 };
    protocol << 16 | u32::from(port)
}
