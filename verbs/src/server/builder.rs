//! The settings of a new server.

use super::Server;
use crate::{ProtectionDomain, QueuePairBuilder};
use ferroce_driver::Result;
use std::net::ToSocketAddrs;
use std::time::Duration;

/// Makes a [`Server`].
///
/// ```
#[doc = include_str!("../doc_setup/device.rs.in")]
/// let server = Server::builder(&pd)
///     .buffers(64)
///     .message_bytes(16 << 10)
///     .max_clients(8)
///     .queue_pair(|qp| qp.timeout(14))
///     .bind("localhost:0")?;
/// assert_ne!(server.local_addr().port(), 0);
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerBuilder {
    pub(super) pd: ProtectionDomain,
    pub(super) buffers: u32,
    pub(super) message_bytes: usize,
    pub(super) max_clients: u32,
    pub(super) send_depth: u32,
    pub(super) client_timeout: Duration,
    pub(super) queue_pair: fn(QueuePairBuilder<'_>) -> QueuePairBuilder<'_>,
}

impl ServerBuilder {
    pub(super) fn new(pd: &ProtectionDomain) -> Self {
        Self {
            pd: pd.clone(),
            buffers: 256,
            message_bytes: 4096,
            max_clients: 1024,
            send_depth: 16,
            client_timeout: Duration::from_secs(5),
            queue_pair: |builder| builder,
        }
    }

    /// How many receive buffers all clients share. The default is 256.
    pub fn buffers(mut self, count: u32) -> Self {
        self.buffers = count;
        self
    }

    /// The size of each buffer. A client that sends a longer message is closed. The default is 4096.
    pub fn message_bytes(mut self, bytes: usize) -> Self {
        self.message_bytes = bytes;
        self
    }

    /// How many clients there may be at once. Further requests are rejected, with the private data
    /// `busy`. The default is 1024.
    pub fn max_clients(mut self, count: u32) -> Self {
        self.max_clients = count;
        self
    }

    /// How many requests to one client may be in flight. Further requests wait in the server. The
    /// default is 16.
    pub fn send_depth(mut self, depth: u32) -> Self {
        self.send_depth = depth;
        self
    }

    /// How long a client has to confirm its connection, or to receive a message that the server has sent.
    /// Then the server closes the client, which frees the buffers of those messages. The default is 5 s.
    pub fn client_timeout(mut self, timeout: Duration) -> Self {
        self.client_timeout = timeout;
        self
    }

    /// Sets the other attributes of each client's queue pair, as in `|qp| qp.timeout(14)`.
    pub fn queue_pair(mut self, set: fn(QueuePairBuilder<'_>) -> QueuePairBuilder<'_>) -> Self {
        self.queue_pair = set;
        self
    }

    /// Creates the server, which listens at `addr` as a [`Listener`](crate::Listener::bind) does.
    pub fn bind(self, addr: impl ToSocketAddrs) -> Result<Server> {
        Server::new(self, addr)
    }
}
