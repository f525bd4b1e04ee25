//! Queue pairs that own the memory of their requests.

mod batch;
mod builder;
mod encode;
mod sinks;
mod work_queue;

pub use batch::{ReceiveBatch, SendBatch};
pub use builder::QueuePairBuilder;

use crate::inflight::{SLOW_PATH, SlotArray, SrqSlots, WrInfo};
use crate::memory::{PostLimits, ReadSinks};
use crate::{
    Destination, ExposedMemory, Memory, MemoryWindow, QpAddress, Refused, RemoteSlice, Request,
    Sink, Source, raw,
};
use encode::Signaling;
use ferroce_driver::{
    Access, Capacity, Counters, Error, ErrorKind, Gid, Opcode, QpAttributes, QpNumber, QpState,
    ReceiveRequest, Result, SendRequest, Shortcuts, Transport,
};
use std::fmt;
use std::sync::Arc;
use work_queue::WorkQueue;

/// A queue pair (QP): a send queue for requests, and a receive queue.
///
/// A queue pair may be on another thread than its completion queue. Dropping a queue pair ends its
/// requests, and frees their memory.
///
/// ```
#[doc = include_str!("../doc_setup/device.rs.in")]
/// let (mut cq, mut peer_cq) = (device.completion_queue(256)?, device.completion_queue(256)?);
/// let mut qp = pd.queue_pair(&cq).build()?;
/// let mut peer = pd.queue_pair(&peer_cq).build()?;
///
/// // Each side connects to the other side's address.
/// qp.connect(&peer.address())?;
/// peer.connect(&qp.address())?;
///
/// peer.receive(1, pd.buffer(64)?)?;
/// qp.post(Request::send("hello").tag(2))?;
///
/// let (received, sent) = (peer_cq.next(timeout)?, cq.next(timeout)?);
/// received.check()?;
/// sent.check()?;
/// assert_eq!((received.tag(), sent.tag()), (1, 2));
/// assert_eq!(received.data(), b"hello");
/// # Ok::<(), ferroce::Error>(())
/// ```
pub struct QueuePair {
    pub(crate) raw: raw::QueuePair,
    /// The slots of the shared receive queue. The memory in the slots must outlive `raw`.
    srq_slots: Option<Arc<SrqSlots>>,
    sends: WorkQueue<SendRequest>,
    receives: WorkQueue<ReceiveRequest>,
    /// On UD, the last destination of each slot, whose address handle the device may need.
    destinations: Box<[Option<Destination>]>,
    signaling: Signaling,
    limits: PostLimits,
    /// On iWARP, the bounce buffers that keep the peer from reaching the memory of a read.
    read_sinks: Option<ReadSinks>,
    receive_info: WrInfo,
    /// Added to every `wr_id`: [`SLOW_PATH`] if `Shortcuts::IN_ORDER_CQE` is off, or else zero.
    wr_id_flags: u64,
}

impl QueuePair {
    fn new(mut raw: raw::QueuePair, parts: &QueuePairBuilder<'_>) -> Result<Self> {
        // The device may hold more than was asked for, but only what is reserved is used.
        let (asked, datagrams) = (parts.capacity, raw.transport() == Transport::Ud);
        let receive_depth = if parts.srq.is_some() { 0 } else { asked.receive_depth };
        let sends = parts.send_cq.0.cq_members.join("send_depth", asked.send_depth)?;
        let receives = parts.receive_cq.0.cq_members.join("receive_depth", receive_depth)?;
        if let Some(srq) = parts.srq {
            parts.receive_cq.0.cq_members.add_srq(&srq.srq_slots, raw.number(), datagrams)?;
        }
        raw.init()?;
        let limits = PostLimits::new(parts.pd, raw.capacity().inline_bytes);
        let (is_iwarp, shortcuts) = (raw.device().is_iwarp(), raw.device().shortcuts());
        Ok(Self {
            srq_slots: parts.srq.map(|srq| srq.srq_slots.clone()),
            // SAFETY: a `SendRequest` holds only integers and raw pointers.
            sends: unsafe { WorkQueue::new(sends, asked.send_sges)? },
            // SAFETY: a `ReceiveRequest` holds only integers and raw pointers.
            receives: unsafe { WorkQueue::new(receives, asked.receive_sges)? },
            destinations: vec![
                None;
                if datagrams {
                    asked.send_depth.next_power_of_two() as usize
                } else {
                    0
                }
            ]
            .into(),
            signaling: Signaling::new(asked.send_depth),
            limits,
            read_sinks: is_iwarp.then(|| ReadSinks::new(parts.pd)),
            receive_info: WrInfo::receive(datagrams),
            wr_id_flags: if shortcuts.contains(Shortcuts::IN_ORDER_CQE) { 0 } else { SLOW_PATH },
            raw,
        })
    }

    /// The QP number.
    pub fn number(&self) -> QpNumber {
        self.raw.number()
    }

    /// What the peer needs to connect to this queue pair, or to send datagrams to it.
    pub fn address(&self) -> QpAddress {
        self.raw.address()
    }

    /// The depths of both queues, and the limits on one request.
    pub fn capacity(&self) -> Capacity {
        let mut capacity = self.raw.capacity();
        capacity.send_depth = self.sends.slots.writer.depth();
        capacity.receive_depth = self.receives.slots.writer.depth();
        capacity
    }

    /// Connects this queue pair to the queue pair at `peer`, and makes it ready to send. The peer
    /// does the same with [this queue pair's address](Self::address). Requests that arrive before
    /// the peer has connected are retried.
    ///
    /// iWARP cannot connect by address. [`Connection::connect`](crate::Connection::connect) works on
    /// every device.
    pub fn connect(&mut self, peer: &QpAddress) -> Result<()> {
        self.raw.connect(peer)
    }

    /// Posts one request. For many requests, a [batch](Self::batch) is faster.
    #[inline(always)]
    pub fn post<M: Source>(&mut self, request: Request<M>) -> Result<(), Refused> {
        let mut batch = self.batch();
        batch.push(request)?;
        batch.post()
    }

    /// Posts `into` as a receive for the peer's next send. The completion returns `tag` and `into`.
    ///
    /// On UD, `into` needs [40 bytes](crate::GRH_BYTES) more than the datagram.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/connected.rs.in")]
    /// qp.receive(0, pd.buffer(64)?)?;
    /// for message in ["one", "two"] {
    ///     peer.post(Request::send(message))?;
    ///     let received = cq.next(timeout)?;
    ///     assert_eq!(received.data(), message.as_bytes());
    ///
    ///     // Post the same buffer again, for the next message.
    ///     qp.receive(0, received.into_memory())?;
    /// }
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    #[inline(always)]
    pub fn receive(&mut self, tag: u64, into: impl Sink) -> Result<(), Refused> {
        let mut batch = self.receive_batch();
        batch.push(tag, into)?;
        batch.post()
    }

    /// Starts a batch of requests.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/connected.rs.in")]
    /// let target = pd.expose(Access::REMOTE_WRITE).allocate(6)?;
    ///
    /// let mut batch = qp.batch();
    /// for (offset, text) in [(0, "ab"), (2, "cd"), (4, "ef")] {
    ///     batch.push(Request::write(text, target.remote().slice(offset..)))?;
    /// }
    /// batch.post()?;
    ///
    /// for _ in 0..3 {
    ///     cq.next(timeout)?.check()?;
    /// }
    /// assert_eq!(target.to_vec(), b"abcdef");
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    #[inline(always)]
    pub fn batch<'data>(&mut self) -> SendBatch<'_, 'data> {
        SendBatch::new(self)
    }

    /// Starts a batch of receives.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/connected.rs.in")]
    /// // Fill the receive queue from one registration.
    /// let buffers = pd.buffer(qp.receive_room() as usize * 1024)?.into_chunks(1024);
    /// let mut batch = qp.receive_batch();
    /// for (tag, buffer) in (0..).zip(buffers) {
    ///     batch.push(tag, buffer)?;
    /// }
    /// batch.post()?;
    /// assert_eq!(qp.receive_room(), 0);
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    #[inline(always)]
    pub fn receive_batch(&mut self) -> ReceiveBatch<'_> {
        ReceiveBatch::new(self)
    }

    /// How many more requests the send queue has room for. Polling completions frees room.
    #[inline]
    pub fn send_room(&self) -> u32 {
        self.sends.slots.writer.room()
    }

    /// How many more receives the receive queue has room for.
    #[inline]
    pub fn receive_room(&self) -> u32 {
        self.receives.slots.writer.room()
    }

    /// Posts the binding of `window` to `memory`, and returns the slice that the peer can use.
    ///
    /// The peer may use the slice once the binding has completed, or once a later send of this
    /// queue pair has delivered the slice. To unbind a type 1 window, bind the window to an empty
    /// slice. A type 2 window must be [invalidated](Request::invalidate) before it is bound again.
    ///
    /// [`MemoryWindow`] has an example.
    pub fn bind(
        &mut self,
        tag: u64,
        window: &mut MemoryWindow,
        memory: &ExposedMemory,
        access: Access,
    ) -> Result<RemoteSlice> {
        if !window.pd.is(&self.raw.pd) || !memory.belongs_to(&self.raw.pd) {
            return Err(encode::invalid(
                "the window or the memory is of another protection domain",
            ));
        }
        let (binding, mut batch) = (MemoryWindow::binding(memory, access), self.batch());
        batch.push(Request::new(Opcode::BIND_WINDOW, (), RemoteSlice::EMPTY, [0; 2]).tag(tag))?;
        // SAFETY: the window keeps its region alive, and peers may use exposed memory.
        unsafe {
            batch.post_by(|qp, staged| {
                qp.bind_window(staged.wr_id, staged.flags, &mut window.raw, &binding).map(drop)
            })?;
        }
        Ok(window.record_binding(memory.clone(), access))
    }

    /// Attaches a UD queue pair to a multicast group, and returns the group's destination. The
    /// queue pair also receives its own datagrams to the group. On RoCE, `group` is an IP address
    /// and `lid` is 0; on InfiniBand both come from the subnet manager. The members must have one
    /// Q_Key.
    pub fn join_multicast(&mut self, group: impl Into<Gid>, lid: u16) -> Result<Destination> {
        let group = group.into();
        self.raw.join_multicast(group, lid)?;
        let destination = Destination::of_group(&self.raw.pd, group, lid, self.address().qkey);
        destination.inspect_err(|_| _ = self.raw.leave_multicast(group, lid))
    }

    /// Undoes [`join_multicast`](Self::join_multicast), as dropping the queue pair does.
    pub fn leave_multicast(&mut self, group: impl Into<Gid>, lid: u16) -> Result<()> {
        self.raw.leave_multicast(group, lid)
    }

    /// The queue pair's state and attributes.
    pub fn query(&self) -> Result<QpAttributes> {
        self.raw.query()
    }

    /// The queue pair's state.
    pub fn state(&self) -> Result<QpState> {
        self.raw.state()
    }

    /// The queue pair's counters, if the device counts by queue pair, as the soft NIC does.
    pub fn counters(&self) -> Option<Counters> {
        self.raw.counters()
    }

    /// Makes one state transition, or changes attributes. After an error, nothing has changed.
    ///
    /// A change to [`QpState::Error`] flushes every request, so that each request comes back in a
    /// completion. For the reset state, use [`reset`](Self::reset).
    pub fn modify(&mut self, changes: &QpAttributes) -> Result<()> {
        if changes.state == Some(QpState::Reset) {
            let cause = "a change to RESET would lose the memory that is posted";
            return Err(Error::new(ErrorKind::InvalidInput, "modify the queue pair", cause)
                .with_remedy("call `reset`"));
        }
        self.raw.modify(changes)
    }

    /// Ends the connection and every request, and returns the queue pair to the state in which it
    /// was built, but with a new [address](Self::address). Returns the tag and the memory of each
    /// request, and then of each receive, whose completion was not polled.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/connected.rs.in")]
    /// qp.receive(7, pd.buffer(64)?)?;
    /// let returned = qp.reset()?;
    /// assert!(matches!(returned[..], [(7, Memory::Buffer(_))]));
    ///
    /// // The queue pair can be connected again.
    /// peer.reset()?;
    /// qp.connect(&peer.address())?;
    /// peer.connect(&qp.address())?;
    /// qp.post(Request::write((), RemoteSlice::EMPTY))?;
    /// cq.next(timeout)?.check()?;
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`PeerStalled`](ErrorKind::PeerStalled) leaves the queue pair in the error state, with its
    /// memory.
    pub fn reset(&mut self) -> Result<Vec<(u64, Memory)>> {
        let Capacity { send_depth, receive_depth, .. } = self.capacity();
        let storage = (SlotArray::new(send_depth)?, SlotArray::new(receive_depth)?);
        self.raw.modify(&QpAttributes::to(QpState::Reset))?;
        // If this fails the slots keep their memory, for `close` to return.
        self.raw.init()?;
        // SAFETY: the reset has ended every request.
        let returned = unsafe { self.reclaim() };
        self.sends.slots.renew(storage.0);
        self.receives.slots.renew(storage.1);
        if self.srq_slots.is_some() {
            self.receives
                .slots
                .note_transport(self.raw.number(), self.raw.transport() == Transport::Ud);
        }
        Ok(returned)
    }

    /// Destroys the queue pair, as dropping does, but returns the tags and the memory that are still
    /// posted, as [`reset`](Self::reset) does.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/connected.rs.in")]
    /// qp.receive(7, pd.buffer(64)?)?;
    ///
    /// let (tag, memory) = qp.close()?.pop().unwrap();
    /// assert_eq!((tag, memory.into_buffer().unwrap().len()), (7, 64));
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    ///
    /// # Errors
    /// After [`PeerStalled`](ErrorKind::PeerStalled) the memory is dropped, and not returned,
    /// because the peer may still write to the memory.
    pub fn close(mut self) -> Result<Vec<(u64, Memory)>> {
        // SAFETY: closing has ended every request.
        self.raw.close().map(|()| unsafe { self.reclaim() })
    }

    /// Takes back the posted memory. Afterwards the rings must be renewed, or the queue pair dropped.
    ///
    /// # Safety
    /// The device must be done with every request.
    unsafe fn reclaim(&mut self) -> Vec<(u64, Memory)> {
        self.destinations.fill(None);
        if let Some(read_sinks) = &mut self.read_sinks {
            // The old peer knows the keys of the bounce buffers.
            *read_sinks = ReadSinks::new(&self.raw.pd);
        }
        self.signaling = Signaling::new(self.sends.slots.writer.depth());
        // SAFETY: passed on from the caller.
        unsafe { self.sends.reclaim().chain(self.receives.reclaim()) }.collect()
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let Err(error) = self.raw.close() else {
            // SAFETY: closing has ended every request.
            return drop(unsafe { self.reclaim() });
        };
        if error.kind() == ErrorKind::PeerStalled
            && self.raw.modify(&QpAttributes::to(QpState::Error)).is_ok()
        {
            self.srq_slots.iter().for_each(|slots| slots.note_stalled_peer());
            // SAFETY: only a stalled peer may still use the memory. The memory is not handed
            // back, and its deregistration keeps the pages from reuse until the peer has left.
            unsafe { self.reclaim() }.into_iter().for_each(|(_, memory)| memory.retire());
        } else {
            // The device may still have the memory: the slots are never emptied, and the shared
            // receives and the destinations are never freed.
            std::mem::forget((self.srq_slots.take(), std::mem::take(&mut self.destinations)));
        }
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}
