//! Protection domains, from which memory and queue pairs are made.

use crate::backend::{self, create};
use crate::memory::DeferredFree;
use crate::{
    Access, Buffer, BufferPool, Completion, CompletionQueue, Destination, Device, DmaBuffer,
    Exposure, FrozenBuffer, MemoryWindow, Number, QpAddress, QueuePairBuilder, RegisterError,
    Result, SharedReceiveQueue, WindowType,
};
use ferroce_driver::contract::Device as _;
use std::os::fd::AsFd;
use std::sync::Arc;

/// A protection domain (PD). Memory and queue pairs work together only within one PD. Clones share
/// the PD.
///
/// ```
#[doc = include_str!("doc_setup/device.rs.in")]
/// let pd = device.protection_domain()?;
/// let cq = device.completion_queue(256)?;
/// let mut qp = pd.queue_pair(&cq).build()?;
/// qp.receive(1, pd.buffer(4096)?)?;
///
/// // The queue pair refuses the memory of another PD.
/// let foreign = device.protection_domain()?.buffer(4096)?;
/// assert_eq!(qp.receive(2, foreign).unwrap_err().error().kind(), ErrorKind::InvalidInput);
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ProtectionDomain(Arc<Domain>);

#[derive(Debug)]
struct Domain {
    backend: backend::ProtectionDomain,
    device: Device,
    deferred_free: DeferredFree,
}

impl ProtectionDomain {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let backend = create!(device.backend(), |device| device.protection_domain()?);
        Ok(Self(Arc::new(Domain {
            backend,
            device: device.clone(),
            deferred_free: DeferredFree::default(),
        })))
    }

    /// The device that the PD belongs to.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Allocates a zeroed buffer, in the kind of memory that the device reaches fastest.
    ///
    /// Each call registers a region of whole pages. For many small buffers, use a
    /// [pool](Self::buffer_pool), or [split](Buffer::into_chunks) one large buffer.
    pub fn buffer(&self, length: usize) -> Result<Buffer> {
        Buffer::allocate(self, length, Access::empty())
    }

    /// Allocates a pool of `count` buffers of `size` bytes each.
    pub fn buffer_pool(&self, count: usize, size: usize) -> Result<BufferPool> {
        BufferPool::new(self, count, size)
    }

    /// As [`buffer`](Self::buffer), with [relaxed ordering](Access::RELAXED_ORDERING). A program sees a
    /// buffer's bytes only after the completion, so the order in which the bytes land does not matter.
    pub fn relaxed_buffer(&self, length: usize) -> Result<Buffer> {
        Buffer::allocate(self, length, Access::RELAXED_ORDERING)
    }

    /// Registers `length` bytes of a dma-buf, from `offset` on, for local requests only.
    /// [`Exposure::register_dma_buf`] opens a dma-buf to peers.
    pub fn register_dma_buf(
        &self,
        dma_buf: impl AsFd,
        offset: u64,
        length: usize,
    ) -> Result<DmaBuffer> {
        self.expose(Access::empty()).register_dma_buf(dma_buf, offset, length)
    }

    /// Registers memory that the program already has, such as a `Vec<u8>`, without copying it.
    /// [`Buffer::into_owner`] gives the memory back.
    ///
    /// An adapter pins a shared mapping for writing only when a request first uses the mapping as
    /// its sink, so a file that is only sent stays clean.
    pub fn register<T>(&self, owner: T) -> Result<Buffer, RegisterError<T>>
    where
        T: AsMut<[u8]> + Send + 'static,
    {
        Buffer::register(self, owner)
    }

    /// As [`register`](Self::register), for plain numbers, such as a `Vec<f32>`.
    ///
    /// ```
    /// # fn main() -> ferroce::Result<()> {
    /// # let pd = ferroce::Device::builder().device("soft0").open()?.protection_domain()?;
    /// let mut weights = pd.register_numbers(vec![0.5f32; 1000])?;
    /// weights.numbers_mut::<f32>()[0] = 2.0;
    /// assert_eq!(weights.len(), 4000);
    /// assert_eq!(weights.into_owner::<Vec<f32>>().unwrap()[..2], [2.0, 0.5]);
    /// # Ok(())
    /// # }
    /// ```
    pub fn register_numbers<T, N>(&self, owner: T) -> Result<Buffer, RegisterError<T>>
    where
        T: AsMut<[N]> + Send + 'static,
        N: Number,
    {
        Buffer::register(self, owner)
    }

    /// Registers bytes or plain numbers that the program can only read, or shares with others: a
    /// read-only `Mmap`, an `Arc<[u8]>` or `Bytes`. Nothing is copied, and an adapter pins the memory
    /// only for reading.
    ///
    /// ```
    /// # fn main() -> ferroce::Result<()> {
    /// # let pd = ferroce::Device::builder().device("soft0").open()?.protection_domain()?;
    /// let shared = std::sync::Arc::<[u8]>::from(*b"still ours too");
    /// let source = pd.register_read_only(shared.clone())?;
    /// assert_eq!(source.as_ptr(), shared.as_ptr());
    /// # Ok(())
    /// # }
    /// ```
    pub fn register_read_only<T, N>(&self, owner: T) -> Result<FrozenBuffer, RegisterError<T>>
    where
        T: AsRef<[N]> + Send + 'static,
        N: Number,
    {
        self.expose(Access::empty()).register_read_only(owner)
    }

    /// Starts making memory that peers can reach, with the rights in `access`.
    pub fn expose(&self, access: Access) -> Exposure<'_> {
        Exposure::new(self, access)
    }

    /// Creates an unbound memory window.
    pub fn memory_window(&self, kind: WindowType) -> Result<MemoryWindow> {
        MemoryWindow::new(self, kind)
    }

    /// Starts making a queue pair whose requests complete on `cq`.
    pub fn queue_pair<'a>(&'a self, cq: &'a CompletionQueue) -> QueuePairBuilder<'a> {
        QueuePairBuilder::new(self, cq)
    }

    /// Creates a shared receive queue (SRQ) for up to `depth` receives, each with up to `sges` SGEs.
    pub fn shared_receive_queue(&self, depth: u32, sges: u32) -> Result<SharedReceiveQueue> {
        SharedReceiveQueue::new(self, depth, sges)
    }

    /// Prepares to send datagrams to the UD queue pair at `address`.
    pub fn destination(&self, address: &QpAddress) -> Result<Destination> {
        Destination::of_address(self, address)
    }

    /// Prepares to answer the sender of a datagram, whose Q_Key is `qkey`. The datagram must have
    /// been received into a [`Buffer`].
    pub fn reply_destination(&self, datagram: &Completion, qkey: u32) -> Result<Destination> {
        Destination::of_sender(self, datagram, qkey)
    }

    pub(crate) fn backend(&self) -> &backend::ProtectionDomain {
        &self.0.backend
    }

    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn deferred_free(&self) -> &DeferredFree {
        &self.0.deferred_free
    }
}
