//! Checked runs of this process's memory, and the copies into and out of them.
//!
//! Every access to the program's own memory goes through `guarded!`, and fails if the program has
//! unmapped, protected or truncated the bytes. Such a failure may leave a part copied.

use crate::fault::Fault;
use crate::limits::SGES;
use crate::os::copy::{Atomic, Storer, Unconditional, load};
use crate::os::{self, CopyGuard, RegionId};
use crate::roce::Payload;
use crate::summed_copy;
use arrayvec::ArrayVec;

/// Evaluates `$work`, which touches only the two runs and gives an `Option`. A function would build
/// its closure in memory even for the library's own bytes, which slows a small write by a tenth.
macro_rules! guarded {
    ($one:ident, $other:ident, $work:expr) => {
        match ($one.region, $other.region) {
            (None, None) => $work,
            _ => on_program_memory([$one, $other], move || $work),
        }
        .ok_or(Fault::UNMAPPED)
    };
}

/// One run of bytes. It stays in registers, where [`Spans`] needs memory.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub(crate) start: *mut u8,
    pub(crate) length: usize,
    /// The region, if the bytes are the program's own memory.
    pub(crate) region: Option<RegionId>,
}

impl Run {
    /// Bytes that cannot go away: the library's own, or a request's inline data.
    #[inline(always)]
    pub(crate) fn stable(start: *const u8, length: usize) -> Self {
        Self { start: start.cast_mut(), length, region: None }
    }

    #[inline(always)]
    pub(crate) fn slice(self, offset: usize, length: usize) -> Self {
        Self { start: self.start.wrapping_add(offset), length, ..self }
    }

    /// # Safety
    /// The run must be registered, if it has a region.
    #[inline(always)]
    unsafe fn is_intact(self, guard: &CopyGuard) -> bool {
        // SAFETY: passed on from the caller.
        self.region.is_none_or(|id| unsafe { guard.is_intact(id, self.start, self.length) })
    }

    /// Carries out an atomic on its 8 bytes, and returns their old value.
    ///
    /// # Safety
    /// The run must be aligned, and checked for writing.
    #[inline(always)]
    pub(crate) unsafe fn atomic(self, operation: Atomic, by: impl Storer) -> Result<u64, Fault> {
        // SAFETY: passed on from the caller.
        unsafe { guarded!(self, self, by.atomic(self.start.cast(), operation)) }
    }
}

/// Runs `work`, which touches only `runs`. Both have the same length.
///
/// # Safety
/// The runs must be registered, and `work` must take no lock and own nothing.
#[inline(never)]
unsafe fn on_program_memory<T: Copy>(
    [one, other]: [Run; 2],
    work: impl FnOnce() -> Option<T> + Copy,
) -> Option<T> {
    let guard = CopyGuard::new();
    // SAFETY: passed on from the caller.
    unsafe {
        (one.is_intact(&guard) && other.is_intact(&guard)).then_some(())?;
        os::catch_faults([one.start, other.start], one.length, work)
    }
}

/// The local side of one message. Making one is safe; using it needs the memory to be registered.
#[derive(Default)]
pub(crate) struct Spans {
    runs: ArrayVec<Run, SGES>,
    length: usize,
}

impl Spans {
    #[inline]
    pub(crate) fn push(&mut self, run: Run) {
        self.runs.push(run);
        self.length += run.length;
    }

    /// The runs that make up `length` bytes from `offset` on.
    #[inline]
    pub(crate) fn part(&self, mut offset: usize, mut length: usize) -> impl Iterator<Item = Run> {
        let parts = self.runs.iter().map_while(move |run| {
            let (skipped, is_wanted) = (offset.min(run.length), length > 0);
            let taken = (run.length - skipped).min(length);
            (offset, length) = (offset - skipped, length - taken);
            is_wanted.then_some(run.slice(skipped, taken))
        });
        parts.filter(|run| run.length > 0)
    }

    /// For a copy by system call, which survives a fault and would not notice a replaced page. Gives
    /// `None` if the `length` bytes from `offset` on have a hole.
    ///
    /// # Safety
    /// The runs must be registered.
    pub(crate) unsafe fn guard(&self, offset: usize, length: usize) -> Option<CopyGuard> {
        let guard = CopyGuard::new();
        // SAFETY: passed on from the caller.
        self.part(offset, length).all(|run| unsafe { run.is_intact(&guard) }).then_some(guard)
    }

    /// Gives a packet its payload, from `offset` on.
    ///
    /// # Safety
    /// As for [`Local::gather`].
    #[inline]
    pub(crate) unsafe fn fill(&self, offset: usize, into: &mut Payload<'_>) -> Result<(), Fault> {
        let to = Run::stable(into.bytes.as_mut_ptr(), into.bytes.len());
        let whole = self.part(offset, to.length).next().filter(|run| run.length == to.length);
        // SAFETY: passed on from the caller. A sink offers its sum only for a length that suits.
        unsafe {
            let Some((from, sum)) = whole.zip(into.sum_before) else {
                return self.gather(offset, to.start, to.length);
            };
            let bytes = std::ptr::slice_from_raw_parts_mut(to.start, to.length);
            let sum = guarded!(from, to, Some(summed_copy::copy(sum, from.start, &mut *bytes)));
            sum.map(|sum| into.sum_after = Some(sum))
        }
    }
}

/// # Safety
/// Both runs must be checked for their part in the copy, and have one length.
#[inline(always)]
unsafe fn copy_run(from: Run, to: Run, by: impl Storer) -> Result<(), Fault> {
    // SAFETY: passed on from the caller.
    unsafe { guarded!(from, to, by.copy(from.start, to.start, to.length)) }
}

impl Local for Run {
    #[inline(always)]
    fn len(&self) -> usize {
        self.length
    }

    #[inline(always)]
    fn with_spans<R>(&self, work: impl FnOnce(&Spans) -> R) -> R {
        let mut spans = Spans::default();
        spans.push(*self);
        work(&spans)
    }

    #[inline(always)]
    unsafe fn copy_to(&self, offset: usize, to: Run, by: impl Storer) -> Result<(), Fault> {
        // SAFETY: passed on from the caller.
        unsafe { copy_run(self.slice(offset, to.length), to, by) }
    }

    #[inline(always)]
    unsafe fn scatter(&self, offset: usize, from: Run) -> Result<(), Fault> {
        // SAFETY: passed on from the caller.
        unsafe { copy_run(from, self.slice(offset, from.length), Unconditional) }
    }

    #[inline(always)]
    unsafe fn write_to(&self, to: Run, by: impl Storer) -> Result<(), Fault> {
        let from = *self;
        // SAFETY: passed on from the caller.
        unsafe { guarded!(from, to, write_last_word_last(from.start, to.start, to.length, by)) }
    }
}

/// # Safety
/// `from` must be readable and `to` writable for `length` bytes, which is not zero.
#[inline(always)]
unsafe fn write_last_word_last(
    from: *const u8,
    to: *mut u8,
    length: usize,
    by: impl Storer,
) -> Option<()> {
    let tail = tail_length(to as u64, length);
    let body = length - tail;
    // SAFETY: passed on from the caller. A tail of 8 bytes is aligned.
    unsafe {
        if body > 0 {
            by.copy(from, to, body)?;
        }
        let (from, to) = (from.add(body), to.add(body));
        match tail {
            8 => by.store::<8>(to, load::<8>(from)),
            4 if to.addr().is_multiple_of(4) => by.store::<4>(to, load::<4>(from)),
            _ => (0..tail).try_for_each(|at| by.store::<1>(to.add(at), load::<1>(from.add(at)))),
        }
    }
}

impl Local for Spans {
    #[inline]
    fn len(&self) -> usize {
        self.length
    }

    #[inline]
    fn with_spans<R>(&self, work: impl FnOnce(&Spans) -> R) -> R {
        work(self)
    }

    unsafe fn copy_to(&self, offset: usize, to: Run, by: impl Storer) -> Result<(), Fault> {
        let mut done = 0;
        for from in self.part(offset, to.length) {
            // SAFETY: the caller vouches for both sides, and the runs add up to at most `to`.
            unsafe { copy_run(from, to.slice(done, from.length), by) }?;
            done += from.length;
        }
        Ok(())
    }

    unsafe fn scatter(&self, offset: usize, from: Run) -> Result<(), Fault> {
        let mut done = 0;
        for to in self.part(offset, from.length) {
            // SAFETY: the caller vouches for both sides, and the runs add up to at most `from`.
            unsafe { copy_run(from.slice(done, to.length), to, Unconditional) }?;
            done += to.length;
        }
        Ok(())
    }

    unsafe fn write_to(&self, to: Run, by: impl Storer) -> Result<(), Fault> {
        let (tail, mut word) = (tail_length(to.start as u64, self.length), [0; 8]);
        let body = self.length - tail;
        // SAFETY: passed on from the caller. The tail may come from several runs, and is stored at once.
        unsafe {
            self.copy_to(0, to.slice(0, body), by)?;
            self.gather(body, word.as_mut_ptr(), tail)?;
            Run::stable(word.as_ptr(), tail).write_to(to.slice(body, tail), by)
        }
    }
}

/// The local side of a message, in either form.
///
/// The unsafe methods need it to hold the bytes that they name, and both sides of the copy to be
/// checked for their part in it.
pub(crate) trait Local {
    fn len(&self) -> usize;

    fn with_spans<R>(&self, work: impl FnOnce(&Spans) -> R) -> R;

    /// Fills `to` with the bytes from `offset` on.
    unsafe fn copy_to(&self, offset: usize, to: Run, by: impl Storer) -> Result<(), Fault>;

    /// Puts `from` at `offset`.
    unsafe fn scatter(&self, offset: usize, from: Run) -> Result<(), Fault>;

    /// Copies `length` bytes, from `offset` on, into memory of the library's.
    #[inline(always)]
    unsafe fn gather(&self, offset: usize, to: *mut u8, length: usize) -> Result<(), Fault> {
        // SAFETY: passed on from the caller.
        unsafe { self.copy_to(offset, Run::stable(to, length), Unconditional) }
    }

    /// Copies everything to `to`, the last aligned word last: programs spin on that word. The length
    /// must not be zero.
    unsafe fn write_to(&self, to: Run, by: impl Storer) -> Result<(), Fault>;
}

/// How many of the `length` bytes at `address` lie in the aligned word where they end.
#[inline]
pub(crate) fn tail_length(address: u64, length: usize) -> usize {
    ((address as usize).wrapping_add(length - 1) % 8 + 1).min(length)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_write_copies_every_run_and_nothing_else(
            runs in prop::collection::vec(prop::collection::vec(1..=255u8, 1..40), 1..5),
            shift in 0..8usize,
        ) {
            let mut spans = Spans::default();
            runs.iter().for_each(|run| spans.push(Run::stable(run.as_ptr(), run.len())));
            let mut target = [0u8; 200];
            let to = Run::stable(target[shift..].as_mut_ptr(), spans.len());
            // SAFETY: the runs are alive, and at most 156 bytes long together.
            unsafe { spans.write_to(to, Unconditional) }.unwrap();
            let mut expected = [vec![0; shift], runs.concat()].concat();
            expected.resize(target.len(), 0);
            prop_assert_eq!(&target[..], expected);
        }
    }
}
