//! The settings of a new queue pair.

use super::QueuePair;
use crate::raw::{self, Settings};
use crate::{CompletionQueue, ProtectionDomain, SharedReceiveQueue};
use ferroce_driver::{Access, Capacity, Mtu, Result, Transport};

/// Makes a [`QueuePair`] or, from raw queues, a [`raw::QueuePair`].
///
/// The defaults are an RC queue pair with 128 slots in each queue, one piece of memory for each
/// request, and 64 inline bytes.
///
/// ```
#[doc = include_str!("../doc_setup/device.rs.in")]
/// // Each completion queue needs room for the depth of the work queue that it serves.
/// let (send_cq, receive_cq) = (device.completion_queue(512)?, device.completion_queue(16)?);
/// let qp = pd
///     .queue_pair(&send_cq)
///     .send_depth(512)
///     .receive_cq(&receive_cq)
///     .receive_depth(16)
///     .build()?;
/// assert_eq!((qp.send_room(), qp.receive_room()), (512, 16));
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct QueuePairBuilder<'a, Cq = CompletionQueue, Srq = SharedReceiveQueue> {
    pub(crate) pd: &'a ProtectionDomain,
    pub(crate) send_cq: &'a Cq,
    pub(crate) receive_cq: &'a Cq,
    pub(crate) srq: Option<&'a Srq>,
    pub(crate) capacity: Capacity,
    pub(crate) settings: Settings,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty => $part:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.$part.$name = $name.into();
            self
        }
    )*};
}

impl<'a, Cq, Srq> QueuePairBuilder<'a, Cq, Srq> {
    pub(crate) fn new(pd: &'a ProtectionDomain, cq: &'a Cq) -> Self {
        let mut capacity = Capacity::default();
        (capacity.send_depth, capacity.receive_depth) = (128, 128);
        (capacity.send_sges, capacity.receive_sges, capacity.inline_bytes) = (1, 1, 64);
        Self {
            pd,
            send_cq: cq,
            receive_cq: cq,
            srq: None,
            capacity,
            settings: Settings::new(pd.device()),
        }
    }

    /// Makes receives complete on `cq`. By default they share the completion queue of the sends.
    pub fn receive_cq(mut self, cq: &'a Cq) -> Self {
        self.receive_cq = cq;
        self
    }

    /// Makes the queue pair take its receives from `srq`, in place of a receive queue of its own.
    pub fn shared_receive_queue(mut self, srq: &'a Srq) -> Self {
        self.srq = Some(srq);
        self
    }

    setters! {
        /// The service: RC, UC or UD.
        transport: Transport => settings,
        /// How many requests may be posted and not yet polled.
        send_depth: u32 => capacity,
        /// How many receives may be posted and not yet polled.
        receive_depth: u32 => capacity,
        /// How many pieces of memory (SGEs) a request may have.
        send_sges: u32 => capacity,
        /// How many pieces of memory (SGEs) a receive may have.
        receive_sges: u32 => capacity,
        /// How many bytes may be sent inline.
        inline_bytes: u32 => capacity,
        /// The remote operations that the peer may try. By default all are allowed, and the peer
        /// still needs a key.
        access: Access => settings,
        /// The largest packet. The default is the port's MTU. A connection uses the smaller MTU of
        /// its two ends, or the path's MTU if a listener makes the connection.
        mtu: Mtu => settings,
        /// How many reads and atomics may be in flight, each way. By default the device's limit.
        read_depth: u8 => settings,
        /// How long to wait for an acknowledgement before a retry: 4.096 µs × 2^`timeout`, or for
        /// ever if 0. The default is 16, which is 268 ms.
        timeout: u8 => settings,
        /// Retries when no acknowledgement comes, 0 to 7. The default is 7.
        retry_count: u8 => settings,
        /// Retries after an RNR NAK, which says that the peer has no receive: 0 to 6, or the
        /// default 7 for no limit.
        rnr_retry: u8 => settings,
        /// How long the peer waits after this side's RNR NAK: from the default 1, which is 10 µs,
        /// to 31, which is 492 ms; 0 is 655 ms.
        min_rnr_timer: u8 => settings,
        /// The key that datagrams must carry to be received.
        qkey: u32 => settings,
        /// The service level of the connection, 0 to 15. The default is the device's setting.
        service_level: u8 => settings,
        /// The traffic class of the connection. The default is the device's setting.
        traffic_class: u8 => settings,
    }
}

impl QueuePairBuilder<'_> {
    /// Creates the queue pair, ready for receives. A UD queue pair is ready to send too. RC and UC
    /// queue pairs must be [connected](QueuePair::connect) first.
    pub fn build(self) -> Result<QueuePair> {
        let raw = QueuePairBuilder {
            pd: self.pd,
            send_cq: &self.send_cq.0.raw,
            receive_cq: &self.receive_cq.0.raw,
            srq: self.srq.map(|srq| &srq.raw),
            capacity: self.capacity,
            settings: self.settings,
        };
        QueuePair::new(raw.build()?, &self)
    }
}

impl QueuePairBuilder<'_, raw::CompletionQueue, raw::SharedReceiveQueue> {
    /// Creates the raw queue pair, in the reset state.
    pub fn build(self) -> Result<raw::QueuePair> {
        raw::QueuePair::new(&self)
    }
}
