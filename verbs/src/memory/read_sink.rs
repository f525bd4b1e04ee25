//! Keeps a read on iWARP from opening memory to the peer.
//!
//! iWARP delivers a Read Response as a tagged write (RFC 5040). The sink must therefore have
//! `REMOTE_WRITE`, and the Read Request tells the peer the sink's STag. So the safe API never names
//! a region as a sink unless the program has given peers that right:
//!
//! - A `Buffer` is filled from a bounce buffer when its completion is polled. Deregistering the
//!   buffer's own bytes would not do, as siw does not wait for a write that is in progress.
//! - `ExposedMemory` is registered for the one read, and the registration covers only the bytes of
//!   the read. A bounce buffer would not do, as a fenced request may need the bytes before the
//!   completion is polled.

use super::registration::Segment;
use super::{Memory, copy};
use crate::{ProtectionDomain, raw};
use ferroce_driver::{Access, Error, ErrorKind, Result, Sge, Status, hardware, page_size};
use std::sync::{Arc, Mutex, Weak};

const ACCESS: Access = hardware::Region::READ_SINK;

/// The most bytes of bounce buffers that a queue pair keeps pinned while no read uses them.
const IDLE_BYTES: usize = 16 << 20;

/// The sinks that no read uses. The sinks move between this list and slots, so they stay boxed.
type Idle = Mutex<Vec<Box<ReadSink>>>;

/// The read sinks of one connection. No other peer learns their keys.
pub(crate) struct ReadSinks {
    pd: ProtectionDomain,
    idle: Arc<Idle>,
}

/// The memory that one read has opened to the peer.
pub(crate) struct ReadSink {
    /// The bounce buffer, which has room for all of the read's buffers in sequence.
    bounce: Option<raw::Region>,
    /// The registrations of the read's exposed memory.
    registrations: Vec<Segment>,
    idle: Weak<Idle>,
}

impl ReadSinks {
    pub(crate) fn new(pd: &ProtectionDomain) -> Self {
        Self { pd: pd.clone(), idle: Arc::default() }
    }

    /// Rewrites `sges`, the SGL of a read into `memory`, to point at memory that the peer may write
    /// to.
    pub(crate) fn redirect(&self, memory: &Memory, sges: &mut [Sge]) -> Result<Box<ReadSink>> {
        let mut sink = self.take(buffer_bytes(memory))?;
        sink.redirect(memory, &mut sges.iter_mut(), &mut 0)?;
        Ok(sink)
    }

    /// The smallest idle sink with room for `bytes`, or else a new sink.
    fn take(&self, bytes: usize) -> Result<Box<ReadSink>> {
        let mut idle = self.idle.lock().unwrap();
        let fitting = (0..idle.len()).filter(|&index| idle[index].room() >= bytes);
        if let Some(index) = fitting.min_by_key(|&index| idle[index].room()) {
            return Ok(idle.swap_remove(index));
        }
        // The idle sinks are all too small. Free them, because they count toward `RLIMIT_MEMLOCK`.
        idle.clear();
        drop(idle);
        let room = bytes.next_multiple_of(page_size() as usize);
        let bounce = (room > 0).then(|| raw::Region::allocate(&self.pd, room, ACCESS, None));
        let (bounce, idle) = (bounce.transpose()?, Arc::downgrade(&self.idle));
        Ok(Box::new(ReadSink { bounce, registrations: Vec::new(), idle }))
    }
}

/// The segment of memory that is read through the bounce buffer.
fn bounced(memory: &Memory) -> Option<&Segment> {
    memory.segment().filter(|segment| match memory {
        Memory::Buffer(_) | Memory::Range(_) => true,
        _ => segment.registration.is_private,
    })
}

fn buffer_bytes(memory: &Memory) -> usize {
    match memory {
        Memory::List(list) => list.iter().map(buffer_bytes).sum(),
        _ => bounced(memory).map_or(0, |segment| segment.length),
    }
}

impl ReadSink {
    fn room(&self) -> usize {
        self.bounce.as_ref().map_or(0, |bounce| bounce.memory().len())
    }

    /// `sges` has an SGE for each segment that is not empty. `used` counts the bytes taken from
    /// `bounce`.
    fn redirect<'a>(
        &mut self,
        memory: &Memory,
        sges: &mut impl Iterator<Item = &'a mut Sge>,
        used: &mut usize,
    ) -> Result<()> {
        let mut next = || sges.next().expect("each segment has an SGE");
        match memory {
            _ if let Some(segment) = bounced(memory) => {
                let bounce = self.bounce.as_ref().expect("it has room for the buffers");
                *next() = bounce.sge(*used, segment.length as u32);
                *used += segment.length;
            }
            Memory::Exposed(exposed) if !exposed.is_empty() => {
                let sge = next();
                if !exposed.segment.registration.access.contains(ACCESS) {
                    *sge =
                        self.registrations.push_mut(exposed.segment.register_again(ACCESS)?).sge();
                }
            }
            Memory::Dma(memory) if !memory.is_empty() => {
                next();
                if !memory.segment.registration.access.contains(ACCESS) {
                    let cause =
                        "on iWARP the sink of a read needs REMOTE_WRITE, which the DmaBuffer lacks";
                    return Err(Error::new(ErrorKind::InvalidInput, "post the request", cause)
                        .with_remedy("register it through `pd.expose(Access::REMOTE_WRITE)`"));
                }
            }
            Memory::List(list) => {
                list.iter().try_for_each(|memory| self.redirect(memory, sges, used))?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Ends the read into `memory`, which must be what `redirect` was given.
    pub(crate) fn finish(mut self: Box<Self>, memory: &mut Memory, status: Status) {
        if status != Status::SUCCESS {
            return;
        }
        self.registrations.clear();
        self.fill(memory, &mut 0);
        if let Some(idle) = self.idle.upgrade() {
            let mut idle = idle.lock().unwrap();
            if idle.iter().map(|sink| sink.room()).sum::<usize>() + self.room() <= IDLE_BYTES {
                idle.push(self);
            }
        }
    }

    fn fill(&self, memory: &mut Memory, used: &mut usize) {
        if let Memory::List(list) = memory {
            list.iter_mut().for_each(|memory| self.fill(memory, used));
        } else if let Some((segment, bounce)) = bounced(memory).zip(self.bounce.as_ref()) {
            assert!(*used + segment.length <= self.room());
            // SAFETY: the assertion keeps the copy within the bounce buffer, to which the peer may still
            // write. Nothing has a reference to the bytes of a read that has not been handed back.
            unsafe {
                let from = bounce.memory().cast().add(*used).as_ptr();
                copy::between(from, segment.start.as_ptr(), segment.length);
            }
            *used += segment.length;
        }
    }
}
