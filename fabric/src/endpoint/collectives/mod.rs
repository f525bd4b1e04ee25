//! Collectives: calls that the endpoints with one index make together, on every rank of a group and
//! in the same order. This file checks the arguments, and the files beside it have the algorithms.

mod all_ranks;
mod blocks;
mod call;
mod reductions;
mod rooted;
mod whole_job;

pub(crate) use call::Exchange;

use crate::collective_call::{Collective, Signature};
use crate::memory::{Side, SideRef};
use crate::{Element, Endpoint, Error, Group, Op, Result, Source};
use zerocopy::IntoBytes;

/// From this length of a member's block on, the bytes that an algorithm moves matter more than its
/// number of rounds.
const LARGE_BLOCK_BYTES: usize = 32 << 10;

/// The collective calls of one [`Group`], from [`Endpoint::among`].
///
/// A root is a rank of the job. A buffer with one block for each member has the blocks in the order of
/// [`Group::ranks`]. If a call fails, the elements that the call was to fill are unspecified.
///
/// A [`Source`] is free when its call has succeeded. After a failure, another member may still be
/// reading an [`Array`](crate::Array), until the group has passed a barrier.
#[derive(Debug)]
pub struct Collectives<'a> {
    endpoint: &'a mut Endpoint,
    /// `None` for the whole job.
    group: Option<&'a Group>,
}

impl Endpoint {
    /// The collective calls among the members of `group`. Other ranks take no part, and the calls of
    /// different groups never take each other's messages.
    ///
    /// ```
    /// use ferroce_fabric::{Job, Op, Result};
    ///
    /// let sums = Job::builder().run(4, |job| -> Result<u64> {
    ///     let same_parity = job.group((job.rank() % 2..job.size()).step_by(2))?;
    ///     let mut sum = [job.rank() as u64];
    ///     job.endpoint(0)?.among(&same_parity).allreduce(&mut sum, Op::Sum)?;
    ///     Ok(sum[0])
    /// });
    /// assert_eq!(sums.unwrap(), [2, 4, 2, 4]);
    /// ```
    pub fn among<'a>(&'a mut self, group: &'a Group) -> Collectives<'a> {
        Collectives { endpoint: self, group: Some(group) }
    }
}

impl Collectives<'_> {
    #[inline(always)]
    fn run(
        &mut self,
        signature: Signature,
        work: impl FnOnce(&mut Exchange<'_, '_>) -> Result<()>,
    ) -> Result<()> {
        self.endpoint.worker.lock().collective(self.group, signature, work)
    }

    /// As `run`, for a call with a source. `work` gets a source with no gaps.
    #[inline(always)]
    fn run_from(
        &mut self,
        signature: Signature,
        from: SideRef<'_>,
        work: impl FnOnce(&mut Exchange<'_, '_>, &SideRef<'_>) -> Result<()>,
    ) -> Result<()> {
        let packed = from.operands().is_none().then(|| from.to_vec());
        self.run(signature, |call| {
            call.guard.check_side(&from)?;
            work(call, &packed.as_deref().map_or(from, Side::Slice))
        })
    }

    /// As [`Endpoint::barrier`], among the members.
    pub fn barrier(&mut self) -> Result<()> {
        self.run(Signature::of(Collective::Barrier), |call| call.barrier())
    }

    /// As [`Endpoint::broadcast`], among the members.
    pub fn broadcast<T: Element>(&mut self, root: usize, data: &mut [T]) -> Result<()> {
        self.run(signature::<T>(Collective::Broadcast, root, data.len()), |call| {
            call.broadcast(call.position_of(root)?, data.as_mut_bytes())
        })
    }

    /// As [`Endpoint::gather`], among the members.
    #[inline]
    pub fn gather<T: Element>(
        &mut self,
        root: usize,
        from: impl Source<T>,
        into: &mut [T],
    ) -> Result<()> {
        let (from, len) = side_and_len(from);
        self.run_from(signature::<T>(Collective::Gather, root, len), from, |call, from| {
            let root = call.position_of(root)?;
            if root == call.position {
                call.check_blocks("into", into.len(), len)?;
            }
            call.gather(root, from, into.as_mut_bytes())
        })
    }

    /// As [`Endpoint::scatter`], among the members.
    #[inline]
    pub fn scatter<T: Element>(
        &mut self,
        root: usize,
        from: impl Source<T>,
        into: &mut [T],
    ) -> Result<()> {
        let (from, len) = side_and_len(from);
        self.run_from(signature::<T>(Collective::Scatter, root, into.len()), from, |call, from| {
            let root = call.position_of(root)?;
            if root == call.position {
                call.check_blocks("from", len, into.len())?;
            }
            call.scatter(root, from, into.as_mut_bytes())
        })
    }

    /// As [`Endpoint::allgather`], among the members.
    #[inline]
    pub fn allgather<T: Element>(&mut self, from: impl Source<T>, into: &mut [T]) -> Result<()> {
        let (from, len) = side_and_len(from);
        self.run_from(signature::<T>(Collective::Allgather, 0, len), from, |call, from| {
            call.check_blocks("into", into.len(), len)?;
            call.allgather(from, into.as_mut_bytes())
        })
    }

    /// As [`Endpoint::all_to_all`], among the members.
    #[inline]
    pub fn all_to_all<T: Element>(&mut self, from: impl Source<T>, into: &mut [T]) -> Result<()> {
        let (from, len) = side_and_len(from);
        self.run_from(signature::<T>(Collective::AllToAll, 0, len), from, |call, from| {
            let block = len.div_ceil(call.size);
            call.check_blocks("from", len, block)?;
            call.check_blocks("into", into.len(), block)?;
            call.all_to_all(from, into.as_mut_bytes(), block * size_of::<T>())
        })
    }

    /// As [`Endpoint::all_to_all_varying`], among the members.
    pub fn all_to_all_varying<T: Element>(
        &mut self,
        from: impl Source<T>,
        send_counts: &[usize],
        into: &mut [T],
        receive_counts: &[usize],
    ) -> Result<()> {
        let (from, len) = side_and_len(from);
        self.run_from(signature::<T>(Collective::AllToAllVarying, 0, 0), from, |call, from| {
            let sent = call.offsets::<T>("send_counts", send_counts, "from", len)?;
            let received =
                call.offsets::<T>("receive_counts", receive_counts, "into", into.len())?;
            let [sends, expects] = [send_counts, receive_counts].map(|all| all[call.position]);
            if sends != expects {
                let cause =
                    format_args!("this rank sends itself {sends} elements, and expects {expects}");
                return Err(Error::invalid(cause));
            }
            call.pairwise(
                (from, |to| sent[to]..sent[to + 1]),
                (into.as_mut_bytes(), |from| received[from]..received[from + 1]),
            )
        })
    }

    /// As [`Endpoint::reduce`], among the members.
    #[inline]
    pub fn reduce<T: Element>(&mut self, root: usize, data: &mut [T], op: Op) -> Result<()> {
        self.run(signature::<T>(Collective::Reduce, root, data.len()).op(op), |call| {
            call.reduce(call.position_of(root)?, data, op)
        })
    }

    /// As [`Endpoint::allreduce`], among the members.
    pub fn allreduce<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<()> {
        self.run(signature::<T>(Collective::Allreduce, 0, data.len()).op(op), |call| {
            call.allreduce(data, op)
        })
    }
}

#[inline(always)]
fn signature<T: Element>(collective: Collective, root: usize, len: usize) -> Signature {
    Signature::of(collective).elements::<T>().arguments(root, len)
}

#[inline(always)]
fn side_and_len<'a, T: Element>(source: impl Source<T> + 'a) -> (SideRef<'a>, usize) {
    let side = source.side().0;
    let len = side.len() / size_of::<T>();
    (side, len)
}

/// A copy of `from` that starts with the byte at `start`, and wraps around.
fn rotated(from: &SideRef<'_>, start: usize) -> Vec<u8> {
    let mut bytes = from.to_vec();
    bytes.rotate_left(start);
    bytes
}

/// The powers of two below `limit`.
#[inline(always)]
fn distances(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().ilog2()).map(|bit| 1 << bit)
}

impl Exchange<'_, '_> {
    /// The position that is `steps` after this member's, round the ring. `steps` is at most the size.
    #[inline(always)]
    fn after(&self, steps: usize) -> usize {
        let position = self.position + steps;
        if position < self.size { position } else { position - self.size }
    }

    #[inline(always)]
    fn before(&self, steps: usize) -> usize {
        self.after(self.size - steps)
    }

    /// Whether `bytes` bytes, divided among the members, make large blocks.
    #[inline(always)]
    fn has_large_blocks(&self, bytes: usize) -> bool {
        bytes >= LARGE_BLOCK_BYTES * self.size
    }

    /// Fails unless the argument `name`, of `len` elements, has `block` elements for each member.
    #[inline(always)]
    fn check_blocks(&self, name: &str, len: usize, block: usize) -> Result<()> {
        let size = self.size;
        if block.checked_mul(size) == Some(len) {
            return Ok(());
        }
        Err(Error::invalid(format_args!(
            "`{name}` has {len} elements, and needs {block} for each of the {size} ranks"
        )))
    }

    /// Where each member's block starts in a buffer of `len` elements, in bytes, and then the buffer's end.
    fn offsets<T>(
        &self,
        counts_name: &str,
        counts: &[usize],
        buffer_name: &str,
        len: usize,
    ) -> Result<Vec<usize>> {
        let (size, given) = (self.size, counts.len());
        let sum: u128 = counts.iter().map(|count| *count as u128).sum();
        if given != size {
            let cause = format_args!("`{counts_name}` has {given} counts, for {size} ranks");
            return Err(Error::invalid(cause));
        } else if sum != len as u128 {
            return Err(Error::invalid(format_args!(
                "`{counts_name}` adds up to {sum}, and `{buffer_name}` has {len} elements"
            )));
        }
        let ends = counts.iter().scan(0, |end, count| {
            *end += count * size_of::<T>();
            Some(*end)
        });
        Ok([0].into_iter().chain(ends).collect())
    }
}
