//! Checked runs of this process's memory, and the copies into and out of them.

use crate::fault::Fault;
use crate::limits::SGES;
use crate::roce::Payload;
use crate::{os, summed_copy};
use arrayvec::ArrayVec;
use std::ptr;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

/// The local side of one message. Making one is safe; using it needs the memory to be there.
#[derive(Default)]
pub(crate) struct Spans {
    runs: ArrayVec<(*mut u8, usize), SGES>,
    length: usize,
}

impl Spans {
    #[inline]
    pub(crate) fn push(&mut self, address: u64, length: usize) {
        self.runs.push((address as *mut u8, length));
        self.length += length;
    }

    /// Calls `each` with the runs that make up `length` bytes from `offset` on.
    #[inline]
    pub(crate) fn visit(
        &self,
        mut offset: usize,
        mut length: usize,
        mut each: impl FnMut(*mut u8, usize),
    ) {
        for &(start, run) in &self.runs {
            if length == 0 {
                break;
            }
            let taken = run.saturating_sub(offset).min(length);
            if taken > 0 {
                each(start.wrapping_add(offset), taken);
            }
            offset = offset.saturating_sub(run);
            length -= taken;
        }
    }

    /// Fails if the program has unmapped some of the `length` bytes from `offset` on.
    #[inline(always)]
    pub(crate) fn probe(&self, offset: usize, length: usize) -> Result<(), Fault> {
        let mut has_hole = false;
        if os::is_wary() {
            self.visit(offset, length, |start, run| has_hole |= os::has_hole(start, run));
        }
        if has_hole { Err(Fault::UNMAPPED) } else { Ok(()) }
    }

    /// Gives a packet its payload, from `offset` on.
    ///
    /// # Safety
    /// As for [`Local::gather`].
    #[inline]
    pub(crate) unsafe fn fill(&self, offset: usize, into: &mut Payload<'_>) {
        let (length, mut filled) = (into.bytes.len(), 0);
        // SAFETY: passed on from the caller. A sink offers its sum only for a length that suits.
        self.visit(offset, length, |from, run| unsafe {
            match into.sum_before.filter(|_| run == length) {
                Some(sum) => into.sum_after = Some(summed_copy::copy(sum, from, into.bytes)),
                None => copy(from, into.bytes[filled..].as_mut_ptr(), run),
            }
            filled += run;
        });
    }
}

/// One run of bytes. It stays in registers, where [`Spans`] needs memory.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub(crate) start: *mut u8,
    pub(crate) length: usize,
}

impl Local for Run {
    #[inline(always)]
    fn len(&self) -> usize {
        self.length
    }

    #[inline(always)]
    fn with_spans<R>(&self, work: impl FnOnce(&Spans) -> R) -> R {
        let mut spans = Spans::default();
        spans.push(self.start as u64, self.length);
        work(&spans)
    }

    #[inline(always)]
    unsafe fn gather(&self, offset: usize, to: *mut u8, length: usize) {
        // SAFETY: passed on from the caller.
        unsafe { copy(self.start.add(offset), to, length) }
    }

    #[inline(always)]
    unsafe fn scatter(&self, offset: usize, from: *const u8, length: usize) {
        // SAFETY: passed on from the caller.
        unsafe { copy(from, self.start.add(offset), length) }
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

    unsafe fn gather(&self, offset: usize, mut to: *mut u8, length: usize) {
        // SAFETY: the caller vouches for both sides, and the runs add up to at most `length`.
        self.visit(offset, length, |from, run| unsafe {
            copy(from, to, run);
            to = to.add(run);
        });
    }

    unsafe fn scatter(&self, offset: usize, mut from: *const u8, length: usize) {
        // SAFETY: the caller vouches for both sides, and the runs add up to at most `length`.
        self.visit(offset, length, |to, run| unsafe {
            copy(from, to, run);
            from = from.add(run);
        });
    }
}

/// The local side of a message, in either form.
pub(crate) trait Local {
    fn len(&self) -> usize;

    fn with_spans<R>(&self, work: impl FnOnce(&Spans) -> R) -> R;

    /// Copies `length` bytes, from `offset` on, to `to`.
    ///
    /// # Safety
    /// It must be readable and hold that range, and `to` be writable for `length` bytes.
    unsafe fn gather(&self, offset: usize, to: *mut u8, length: usize);

    /// Fills `length` bytes, from `offset` on, from `from`.
    ///
    /// # Safety
    /// It must be writable and hold that range, and `from` be readable for `length` bytes.
    unsafe fn scatter(&self, offset: usize, from: *const u8, length: usize);

    /// Copies everything to `to`, the last aligned word last: programs spin on it.
    ///
    /// # Safety
    /// As for `gather`, over the whole length, which must not be zero.
    #[inline(always)]
    unsafe fn write_to(&self, to: *mut u8) {
        let tail = tail_length(to as u64, self.len());
        let body = self.len() - tail;
        let mut word = [0; 8];
        // SAFETY: the caller vouches for both sides. A tail of 8 bytes is aligned. Release pairs
        // with the acquire load of a program that waits for the tail.
        unsafe {
            if body > 0 {
                self.gather(0, to, body);
            }
            if tail == 8 {
                self.gather(body, word.as_mut_ptr(), 8);
                return AtomicU64::from_ptr(to.add(body).cast())
                    .store(u64::from_ne_bytes(word), Release);
            }
            if tail == 4 && (to as usize + body).is_multiple_of(4) {
                let mut half = [0; 4];
                self.gather(body, half.as_mut_ptr(), 4);
                return AtomicU32::from_ptr(to.add(body).cast())
                    .store(u32::from_ne_bytes(half), Release);
            }
            for index in body..body + tail {
                let mut byte = 0;
                self.gather(index, &raw mut byte, 1);
                AtomicU8::from_ptr(to.add(index)).store(byte, Release);
            }
        }
    }
}

/// How many of the `length` bytes at `address` lie in the aligned word where they end.
#[inline]
pub(crate) fn tail_length(address: u64, length: usize) -> usize {
    ((address as usize).wrapping_add(length - 1) % 8 + 1).min(length)
}

/// `ptr::copy`, without a call for the sizes of flags, counters and headers.
///
/// # Safety
/// As for `ptr::copy`.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    /// Copies from one to two words' worth.
    #[inline(always)]
    unsafe fn by_ends<Word>(from: *const u8, to: *mut u8, length: usize) {
        let back = length - size_of::<Word>();
        // SAFETY: both words lie within `length`, and are read before either is written.
        unsafe {
            let [first, last] = [
                from.cast::<Word>().read_unaligned(),
                from.add(back).cast::<Word>().read_unaligned(),
            ];
            to.cast::<Word>().write_unaligned(first);
            to.add(back).cast::<Word>().write_unaligned(last);
        }
    }
    // SAFETY: passed on from the caller.
    unsafe {
        if (8..=16).contains(&length) {
            by_ends::<u64>(from, to, length);
        } else if length >= 8 {
            ptr::copy(from, to, length);
        } else if length >= 4 {
            by_ends::<u32>(from, to, length);
        } else if length >= 2 {
            by_ends::<u16>(from, to, length);
        } else if length == 1 {
            *to = *from;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_write_copies_every_run_and_nothing_else(
            mut runs in prop::collection::vec(prop::collection::vec(1..=255u8, 1..40), 1..5),
            shift in 0..8usize,
        ) {
            let mut spans = Spans::default();
            runs.iter_mut().for_each(|run| spans.push(run.as_mut_ptr() as u64, run.len()));
            let mut target = [0u8; 200];
            // SAFETY: the runs are alive, and at most 156 bytes long together.
            unsafe { spans.write_to(target[shift..].as_mut_ptr()) };
            let mut expected = [vec![0; shift], runs.concat()].concat();
            expected.resize(target.len(), 0);
            prop_assert_eq!(&target[..], expected);
        }
    }
}
