//! Shortcut `FABRIC_MAPPED_WINDOWS`: a rank maps the windows of the ranks on its host, if the device allows
//! that. An operation on such a window is then done within its call, with no lock, record or request.
//! An 8-byte put, get or accumulate with its flush is 10 to 17 times as fast.
//!
//! Each function here says whether it has done the operation. If not, the engine starts the operation
//! afresh. So the engine alone reports errors, and knows of failed ranks.

use crate::memory::reduction::update_atomically;
use crate::memory::{Side, SideRef, atomic_flags};
use crate::window::WindowState;
use crate::worker::{Worker, WorkerGuard};
use crate::{Element, Op, Progress, Remote, Window};
use ferroce::{Access, MappedMemory, RemoteSlice};
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::fence;

/// A copy asks after each piece of this length whether the peer is still there.
const PIECE_BYTES: usize = 128 << 10;
/// A longer array goes through the engine, since its call must not wait for the whole copy.
const LONGEST_ARRAY: usize = 2 << 20;
/// For more operands than this, the target's vector loop beats a compare-and-swap for each.
const MOST_OPERANDS: usize = 32;
/// The engine takes a step after this many operations, so that a program which waits by a loop of gets
/// still serves its peers. With manual progress, it takes a step after each.
const OPERATIONS_PER_STEP: u32 = 128;

/// What an endpoint knows without its engine.
pub(crate) struct MappedAccess {
    job_id: u64,
    /// The endpoint's job-wide number.
    number: usize,
    /// For each rank, whether the engine may have operations on a window there.
    has_pending: Box<[bool]>,
    /// A longer transfer goes through the engine.
    longest: usize,
    operations_per_step: u32,
    until_step: u32,
    /// The bytes that puts and gets have moved.
    pub(super) bytes: u64,
}

impl MappedAccess {
    pub(crate) fn new(worker: &Worker, index: usize) -> Self {
        let job = &worker.job;
        let is_manual = job.progress == Progress::Manual;
        let operations_per_step = if is_manual { 1 } else { OPERATIONS_PER_STEP };
        Self {
            job_id: job.id,
            number: job.ranks[job.rank].first_endpoint + index,
            // An earlier handle of this endpoint may have left operations.
            has_pending: vec![true; job.size()].into(),
            longest: if job.has_chosen_lanes { worker.longest_unstriped } else { usize::MAX },
            operations_per_step,
            until_step: operations_per_step,
            bytes: 0,
        }
    }

    /// Locks the engine for an operation on a window at `rank`.
    #[inline(always)]
    pub(super) fn lock<'a>(&mut self, worker: &'a Worker, rank: usize) -> WorkerGuard<'a> {
        self.has_pending.get_mut(rank).into_iter().for_each(|has_pending| *has_pending = true);
        worker.lock()
    }

    /// Whether a flush has nothing to wait for, and nothing to report.
    #[inline(always)]
    pub(super) fn is_flushed<T>(&self, worker: &Worker, window: &Window<T>, rank: usize) -> bool {
        self.has_pending.get(rank) == Some(&false)
            && window.local.job_id == self.job_id
            && !worker.waker.has_failures()
    }

    /// Finds out whether the engine still has operations at `rank`, if `window` is mapped there.
    #[inline(always)]
    pub(super) fn settle(&mut self, guard: &WorkerGuard<'_>, window: &WindowState, rank: usize) {
        if window.mapped_at(rank).is_some() {
            self.has_pending[rank] = guard.operations.has_window_operations(rank);
        }
    }

    /// The mapped window of `remote`, and the offset there, if the engine would have no objection.
    #[inline(always)]
    fn locate<'a, T: Element>(
        &self,
        worker: &Worker,
        remote: Remote<'a, T>,
        local: &SideRef<'_>,
    ) -> Option<(&'a MappedMemory, usize)> {
        let (window, length) = (remote.window, local.len());
        let memory = window.state.mapped_at(remote.rank)?;
        let is_ours = match *local {
            Side::Array { job_id, .. } => job_id == self.job_id && length <= LONGEST_ARRAY,
            _ => true,
        };
        let may_go = is_ours && window.local.job_id == self.job_id && length <= self.longest;
        (may_go && !worker.waker.has_failures() && memory.is_valid()).then_some(())?;
        Some((memory, remote.offset_for(length)?))
    }

    #[inline(always)]
    fn finish(&mut self, worker: &Worker, bytes: usize) {
        self.bytes += bytes as u64;
        self.until_step -= 1;
        if self.until_step == 0 {
            self.step(worker);
        }
    }

    #[cold]
    fn step(&mut self, worker: &Worker) {
        self.until_step = self.operations_per_step;
        worker.lock().step();
    }

    #[inline(always)]
    pub(super) fn put<T: Element>(
        &mut self,
        worker: &Worker,
        from: &SideRef<'_>,
        to: Remote<'_, T>,
    ) -> bool {
        let Some((memory, offset)) = self.locate(worker, to, from) else { return false };
        let is_done = for_each_piece(
            memory,
            to,
            from.len(),
            #[inline(always)]
            |at, position, length| {
                from.copy_to_mapped(position..position + length, memory, offset + at);
            },
        );
        // The put has completed, so no later load of this thread may pass its stores.
        fence(SeqCst);
        is_done.then(|| self.finish(worker, from.len())).is_some()
    }

    #[inline(always)]
    pub(super) fn get<T: Element>(
        &mut self,
        worker: &Worker,
        from: Remote<'_, T>,
        into: &mut SideRef<'_>,
    ) -> bool {
        let Some((memory, offset)) = self.locate(worker, from, into) else { return false };
        let is_done = for_each_piece(
            memory,
            from,
            into.len(),
            #[inline(always)]
            |at, position, length| {
                into.copy_from_mapped(position..position + length, memory, offset + at);
            },
        );
        fence(Acquire);
        is_done.then(|| self.finish(worker, into.len())).is_some()
    }

    /// An atomic, whose `expected` and `old` are as for `TargetMemory::apply`.
    #[inline(always)]
    pub(super) fn atomic<T: Element>(
        &mut self,
        worker: &Worker,
        (from, to, op): (&SideRef<'_>, Remote<'_, T>, Op),
        expected: &[u8],
        old: &mut [u8],
    ) -> bool {
        let (length, window) = (from.len(), &*to.window.state);
        if length > MOST_OPERANDS * size_of::<T>()
            || !to.shape.is_contiguous(length)
            || op.check::<T>().is_err()
        {
            return false;
        }
        let (Some((memory, offset)), Some(operands)) =
            (self.locate(worker, to, from), from.operands())
        else {
            return false;
        };
        // Rule M4: the atomic must not overtake one that was sent as a message.
        if self.has_pending[to.rank] && self.still_has_pending(worker, window, to.rank) {
            return false;
        }
        let Some(shown) =
            atomic_flags::show_at_origin(memory, window.regions[to.rank].len(), self.number)
        else {
            return false;
        };
        // SAFETY: the elements lie in the mapped window, whose type is `T`.
        unsafe { update_atomically::<T>(memory.as_ptr().add(offset), op, operands, expected, old) };
        drop(shown);
        self.finish(worker, 0);
        true
    }

    #[cold]
    fn still_has_pending(&mut self, worker: &Worker, window: &WindowState, rank: usize) -> bool {
        let mut guard = worker.lock();
        guard.step();
        self.settle(&guard, window, rank);
        self.has_pending[rank]
    }
}

/// Calls `copy` with the offset, the position and the length of each contiguous piece of `remote`. Says
/// whether the peer was there to the end.
#[inline(always)]
fn for_each_piece<T: Element>(
    memory: &MappedMemory,
    remote: Remote<'_, T>,
    length: usize,
    mut copy: impl FnMut(usize, usize, usize),
) -> bool {
    if length <= PIECE_BYTES && remote.shape.is_contiguous(length) {
        copy(0, 0, length);
        return true;
    }
    std::hint::cold_path();
    (0..length).step_by(PIECE_BYTES).all(|start| {
        let runs = remote.shape.runs(start, PIECE_BYTES.min(length - start));
        runs.for_each(|(at, run)| copy(at, start + run.start, run.len()));
        memory.is_valid()
    })
}

impl WorkerGuard<'_> {
    /// Tries once to map a window at `rank`, as soon as a connection to that rank is ready.
    #[inline(always)]
    pub(super) fn map_window(&self, window: &WindowState, rank: usize) {
        if window.mapped.get(rank).is_some_and(|mapped| mapped.get().is_none()) {
            self.map_window_now(window, rank);
        }
    }

    #[cold]
    fn map_window_now(&self, window: &WindowState, rank: usize) {
        let (peer, region) = (&self.job.ranks[rank], window.regions[rank]);
        let ready = self.ready[peer.first_endpoint..][..peer.endpoints].iter().flatten().next();
        if let Some(&conn) = ready {
            let length = atomic_flags::place(region.len(), self.job.endpoints()).end;
            let with_flags = RemoteSlice::new(region.addr(), length, region.rkey());
            let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
            window.mapped[rank].get_or_init(|| self.map(conn, with_flags, access));
        }
    }
}
