//! Requests for a send queue: an operation, its options and its memory.

use crate::{Destination, RemoteSlice, Sink, Source};
use ferroce_driver::{Opcode, RemoteKey, SendFlags};

/// A request for a send queue. `M` is its local memory.
///
/// Registered memory moves into the request, and comes back in its [`Completion`]. A byte slice is
/// sent inline instead: the bytes are copied during the post, and need no registration.
///
/// [`Completion`]: crate::Completion
///
/// ```
#[doc = include_str!("doc_setup/connected.rs.in")]
/// let target = pd.expose(Access::REMOTE_WRITE).allocate(12)?;
///
/// // An inline write, and a write from registered memory.
/// qp.post(Request::write("hello, ", target.remote()).tag(1))?;
/// qp.post(Request::write(pd.register(*b"world")?, target.remote().slice(7..)).tag(2))?;
///
/// let (first, second) = (cq.next(timeout)?, cq.next(timeout)?);
/// assert_eq!((first.tag(), second.tag()), (1, 2));
/// assert!(first.into_buffer().is_none() && second.into_buffer().is_some());
/// assert_eq!(target.to_vec(), b"hello, world");
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<M> {
    pub(crate) memory: M,
    pub(crate) destination: Option<Destination>,
    pub(crate) fields: WrFields,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct WrFields {
    pub(crate) tag: u64,
    pub(crate) opcode: Opcode,
    pub(crate) flags: SendFlags,
    pub(crate) remote: RemoteSlice,
    pub(crate) operands: [u64; 2],
    /// The immediate value, or the key to invalidate.
    pub(crate) extra: u32,
    /// Describes an option that does not go with the operation. Posting the request fails with this
    /// text.
    pub(crate) mistake: Option<&'static str>,
}

impl<M> Request<M> {
    #[inline]
    pub(crate) fn new(opcode: Opcode, memory: M, remote: RemoteSlice, operands: [u64; 2]) -> Self {
        let flags = SendFlags::SIGNALED;
        let fields = WrFields { tag: 0, opcode, flags, remote, operands, extra: 0, mistake: None };
        Self { memory, destination: None, fields }
    }

    /// Sets the tag, which the request's completion returns as a CQE returns a `wr_id`. The default is 0.
    #[inline]
    pub fn tag(mut self, tag: u64) -> Self {
        self.fields.tag = tag;
        self
    }

    /// Adds an immediate value, which the peer finds in a receive's completion. A write with an
    /// immediate value consumes a receive, but does not touch the receive's buffer.
    ///
    /// ```
    #[doc = include_str!("doc_setup/connected.rs.in")]
    /// let target = pd.expose(Access::REMOTE_WRITE).allocate(5)?;
    /// peer.receive(0, ())?;
    /// qp.post(Request::write("hello", target.remote()).immediate(42))?;
    ///
    /// // The receive's completion tells the peer that the write has landed.
    /// let received = peer_cq.next(timeout)?;
    /// assert_eq!((received.immediate(), received.bytes()), (Some(42), 5));
    /// assert_eq!(target.to_vec(), b"hello");
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    #[inline]
    pub fn immediate(mut self, value: u32) -> Self {
        let fields = &mut self.fields;
        fields.extra = value;
        match fields.opcode {
            Opcode::SEND | Opcode::SEND_WITH_IMMEDIATE => {
                fields.opcode = Opcode::SEND_WITH_IMMEDIATE
            }
            opcode if opcode.is_write() => fields.opcode = Opcode::WRITE_WITH_IMMEDIATE,
            _ => fields.mistake = Some("only a plain send or a write can have an immediate value"),
        }
        self
    }

    /// Makes a send invalidate `key`, the rkey of one of the peer's type 2 windows.
    #[inline]
    pub fn invalidating(mut self, key: RemoteKey) -> Self {
        let fields = &mut self.fields;
        fields.extra = key.0;
        match fields.opcode {
            Opcode::SEND | Opcode::SEND_WITH_INVALIDATE => {
                fields.opcode = Opcode::SEND_WITH_INVALIDATE
            }
            _ => fields.mistake = Some("only a plain send can invalidate a key of the peer's"),
        }
        self
    }

    /// Addresses a send on a UD queue pair.
    #[inline]
    pub fn to(mut self, destination: &Destination) -> Self {
        self.destination = Some(destination.clone());
        self
    }

    /// Wakes a receiver that is armed for [`Notify::Solicited`](crate::Notify::Solicited).
    #[inline]
    pub fn solicited(mut self) -> Self {
        self.fields.flags.insert(SendFlags::SOLICITED);
        self
    }

    /// Holds the request until the queue pair's earlier reads and atomics have finished.
    #[inline]
    pub fn fence(mut self) -> Self {
        self.fields.flags.insert(SendFlags::FENCE);
        self
    }

    /// Asks the device to generate no completion if the request succeeds.
    ///
    /// The request's slot is freed along with the slot of the next signaled request. If the request
    /// has memory, the memory then comes back in a [`Completion`](crate::Completion) of its own.
    /// The library signals one request in every half of the queue's depth, so polling always makes
    /// room. On iWARP the library signals every read.
    ///
    /// ```
    #[doc = include_str!("doc_setup/connected.rs.in")]
    /// let target = pd.expose(Access::REMOTE_WRITE).allocate(4)?;
    /// qp.post(Request::write("ab", target.remote()).tag(1).unsignaled())?;
    /// qp.post(Request::write("cd", target.remote().slice(2..)).tag(2))?;
    ///
    /// // Requests complete in order, so the second write's completion covers the first write.
    /// let done = cq.next(timeout)?;
    /// done.check()?;
    /// assert_eq!(done.tag(), 2);
    /// assert_eq!(target.to_vec(), b"abcd");
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    #[inline]
    pub fn unsignaled(mut self) -> Self {
        self.fields.flags.remove(SendFlags::SIGNALED);
        self
    }
}

impl<M: Source> Request<M> {
    /// Sends `from` into the peer's next receive.
    ///
    /// ```
    #[doc = include_str!("doc_setup/connected.rs.in")]
    /// peer.receive(0, pd.buffer(64)?)?;
    /// qp.post(Request::send("hello"))?;
    /// cq.next(timeout)?.check()?;
    /// assert_eq!(peer_cq.next(timeout)?.data(), b"hello");
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    #[inline]
    pub fn send(from: M) -> Self {
        Self::new(Opcode::SEND, from, RemoteSlice::EMPTY, [0; 2])
    }

    /// Writes `from` to the start of `to`.
    ///
    /// ```
    #[doc = include_str!("doc_setup/connected.rs.in")]
    /// let target = pd.expose(Access::REMOTE_WRITE).allocate(5)?;
    /// qp.post(Request::write(pd.register(*b"hello")?, target.remote()))?;
    /// cq.next(timeout)?.check()?;
    /// assert_eq!(target.to_vec(), b"hello");
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    #[inline]
    pub fn write(from: M, to: RemoteSlice) -> Self {
        Self::new(Opcode::WRITE, from, to, [0; 2])
    }
}

impl<M: Sink> Request<M> {
    /// Fills `into` from the start of `from`, which must be at least as long.
    ///
    /// ```
    #[doc = include_str!("doc_setup/connected.rs.in")]
    /// let source = pd.expose(Access::REMOTE_READ).register(*b"hello, world")?;
    /// qp.post(Request::read(pd.buffer(5)?, source.remote().slice(7..)))?;
    ///
    /// let done = cq.next(timeout)?;
    /// done.check()?;
    /// assert_eq!(done.data(), b"world");
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    #[inline]
    pub fn read(into: M, from: RemoteSlice) -> Self {
        Self::new(Opcode::READ, into, from, [0; 2])
    }

    /// Replaces the aligned 8 bytes at the start of `word` with `new`, if they hold `expected`. The
    /// old value goes into `old`, which must be 8 bytes.
    ///
    /// ```
    #[doc = include_str!("doc_setup/connected.rs.in")]
    /// let lock = pd.expose(Access::REMOTE_ATOMIC).allocate(8)?;
    /// let mut try_lock = |owner: u64| -> Result<bool> {
    ///     qp.post(Request::compare_and_swap(pd.buffer(8)?, lock.remote(), 0, owner))?;
    ///     let done = cq.next(timeout)?;
    ///     done.check()?;
    ///     Ok(done.data() == 0u64.to_ne_bytes())
    /// };
    /// assert!(try_lock(1)?);
    /// assert!(!try_lock(2)?);
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    #[inline]
    pub fn compare_and_swap(old: M, word: RemoteSlice, expected: u64, new: u64) -> Self {
        Self::new(Opcode::COMPARE_AND_SWAP, old, word, [expected, new])
    }

    /// Adds `amount` to the aligned 8 bytes at the start of `word`, wrapping. The old value goes
    /// into `old`, which must be 8 bytes.
    ///
    /// ```
    #[doc = include_str!("doc_setup/connected.rs.in")]
    /// let counter = pd.expose(Access::REMOTE_ATOMIC).allocate(8)?;
    /// counter.write(0, &40u64.to_ne_bytes());
    /// qp.post(Request::fetch_and_add(pd.buffer(8)?, counter.remote(), 2))?;
    ///
    /// let done = cq.next(timeout)?;
    /// done.check()?;
    /// assert_eq!(done.data(), 40u64.to_ne_bytes());
    /// assert_eq!(counter.to_vec(), 42u64.to_ne_bytes());
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    #[inline]
    pub fn fetch_and_add(old: M, word: RemoteSlice, amount: u64) -> Self {
        Self::new(Opcode::FETCH_AND_ADD, old, word, [amount, 0])
    }
}

impl Request<()> {
    /// Invalidates `key`, the key of a local type 2 window. Once the request completes, no access
    /// lands through the key.
    #[inline]
    pub fn invalidate(key: RemoteKey) -> Self {
        let mut request = Self::new(Opcode::LOCAL_INVALIDATE, (), RemoteSlice::EMPTY, [0; 2]);
        request.fields.extra = key.0;
        request
    }
}
