//! Memory that has been checked for a request, and the copies into and out of that memory.
//!
//! An [`IoVec`] or an [`Sgl`] proves that its bytes stay registered for its lifetime, so the copies
//! are safe methods. Only the program can take the bytes away sooner, by unmapping, protecting or
//! truncating them. A copy then fails with [`WcError::UNMAPPED`], and may leave a part copied.

#![allow(unsafe_code)]

use crate::limits::{KEYS, SGES};
use crate::roce::Payload;
use crate::shm::key_table::Translation;
use crate::sys::copy::{Atomic, Storer, Unconditional, load};
use crate::sys::{self, CopyError, CopyGuard, Direction, ProcessId, RegionId, crc_copy};
use crate::wc_error::WcError;
use arrayvec::ArrayVec;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicU64};

/// Evaluates `$work`, which touches only the two iovecs and gives an `Option`. A function would
/// build its closure in memory even for the library's own bytes, which slows a small write by a tenth.
macro_rules! guarded {
    ($one:ident, $other:ident, $work:expr) => {
        match ($one.region(), $other.region()) {
            (None, None) => $work,
            _ => on_program_memory($one, $other, move || $work),
        }
        .ok_or(WcError::UNMAPPED)
    };
}

const WRITABLE: u64 = 1 << 63;
const _: () = assert!(KEYS < 1 << 30, "a `RegionId` must fit below `WRITABLE`");

/// Contiguous bytes that may be read, and perhaps written, during `'a`.
#[derive(Clone, Copy)]
pub(crate) struct IoVec<'a> {
    start: *mut u8,
    /// The length in the low half. Above it are the `RegionId`, if the bytes are the program's own
    /// memory, and [`WRITABLE`]. An iovec of two words is passed in registers.
    bits: u64,
    _bytes: PhantomData<&'a [AtomicU8]>,
}

impl<'a> From<&'a [u8]> for IoVec<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self::of_slice(bytes.as_ptr().cast_mut(), bytes.len(), false)
    }
}

impl<'a> From<&'a mut [u8]> for IoVec<'a> {
    #[inline(always)]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self::of_slice(bytes.as_mut_ptr(), bytes.len(), true)
    }
}

impl<'a> From<&'a [AtomicU8]> for IoVec<'a> {
    #[inline(always)]
    fn from(bytes: &'a [AtomicU8]) -> Self {
        Self::of_slice(bytes.as_ptr().cast_mut().cast(), bytes.len(), true)
    }
}

impl<'a> From<&'a [AtomicU64]> for IoVec<'a> {
    #[inline(always)]
    fn from(words: &'a [AtomicU64]) -> Self {
        Self::of_slice(words.as_ptr().cast_mut().cast(), size_of_val(words), true)
    }
}

impl IoVec<'_> {
    pub(crate) const EMPTY: Self = Self::of_slice(std::ptr::dangling_mut(), 0, true);

    #[inline(always)]
    const fn of_slice(start: *mut u8, length: usize, is_writable: bool) -> Self {
        assert!(length <= u32::MAX as usize);
        let bits = length as u64 | if is_writable { WRITABLE } else { 0 };
        Self { start, bits, _bytes: PhantomData }
    }

    /// # Safety
    /// The `length` bytes at `at` must stay registered for the iovec's lifetime or, if they have no
    /// region, stay mapped. With `is_writable`, their owner must allow writes.
    #[inline(always)]
    pub(super) unsafe fn new(at: Translation, length: usize, is_writable: bool) -> Self {
        let iovec = Self::of_slice(at.address as *mut u8, length, is_writable);
        Self { bits: iovec.bits | u64::from(at.region.map_or(0, RegionId::get)) << 32, ..iovec }
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.bits as u32 as usize
    }

    #[inline(always)]
    pub(crate) fn address(self) -> u64 {
        self.start as u64
    }

    #[inline(always)]
    fn is_writable(self) -> bool {
        self.bits & WRITABLE != 0
    }

    #[inline(always)]
    pub(crate) fn region(self) -> Option<RegionId> {
        RegionId::new(((self.bits & !WRITABLE) >> 32) as u32)
    }

    /// The `length` bytes from `offset` on, which must lie within the iovec.
    #[inline(always)]
    pub(crate) fn slice(self, offset: usize, length: usize) -> Self {
        assert!(offset <= self.len() && length <= self.len() - offset);
        let bits = self.bits & !u64::from(u32::MAX) | length as u64;
        Self { start: self.start.wrapping_add(offset), bits, ..self }
    }

    /// Copies to `to`, which has the same length.
    #[inline(always)]
    pub(crate) fn copy_to(self, to: IoVec<'_>, by: impl Storer) -> Result<(), WcError> {
        assert!(to.is_writable() && self.len() == to.len());
        // SAFETY: both iovecs are checked, for this length.
        unsafe { guarded!(self, to, by.copy(self.start, to.start, to.len())) }
    }

    /// As `copy_to`, but the last aligned word lands last and at once: programs spin on that word.
    #[inline(always)]
    pub(crate) fn write_to(self, to: IoVec<'_>, by: impl Storer) -> Result<(), WcError> {
        assert!(to.is_writable() && self.len() == to.len() && to.len() > 0);
        // SAFETY: as in `copy_to`, and the length is not zero.
        unsafe { guarded!(self, to, write_last_word_last(self.start, to.start, to.len(), by)) }
    }

    /// Carries out an atomic on 8 aligned bytes, and returns their old value.
    #[inline(always)]
    pub(crate) fn atomic(self, operation: Atomic, by: impl Storer) -> Result<u64, WcError> {
        assert!(self.is_writable() && self.len() == 8 && self.address().is_multiple_of(8));
        // SAFETY: the word is checked for writing, and aligned.
        unsafe { guarded!(self, self, by.atomic(self.start.cast(), operation)) }
    }

    #[inline(always)]
    fn is_intact(self, guard: &CopyGuard) -> bool {
        // SAFETY: the region is registered for the iovec's lifetime.
        self.region().is_none_or(|id| unsafe { guard.is_intact(id, self.start, self.len()) })
    }
}

/// Runs `work`, and gives `None` if the program has taken either iovec's memory away.
///
/// # Safety
/// `work` must touch only the iovecs, which have one length. It must take no lock and own nothing.
#[inline(never)]
unsafe fn on_program_memory<T: Copy>(
    one: IoVec<'_>,
    other: IoVec<'_>,
    work: impl FnOnce() -> Option<T> + Copy,
) -> Option<T> {
    let guard = CopyGuard::new();
    (one.is_intact(&guard) && other.is_intact(&guard)).then_some(())?;
    // SAFETY: passed on from the caller.
    unsafe { sys::catch_faults([one.start, other.start], one.len(), work) }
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
    if length == 8 && to.addr().is_multiple_of(8) {
        // SAFETY: passed on from the caller.
        return unsafe { by.store::<8>(to, load::<8>(from)) };
    }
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

/// How many of the `length` bytes at `address` lie in the aligned word where they end.
#[inline]
pub(crate) fn tail_length(address: u64, length: usize) -> usize {
    ((address as usize).wrapping_add(length - 1) % 8 + 1).min(length)
}

/// Room for the iovecs of an [`Sgl`] that has more than one.
pub(crate) type IoVecs<'a> = ArrayVec<IoVec<'a>, SGES>;

/// A scatter/gather list whose entries have all been checked.
#[derive(Clone, Copy)]
pub(crate) struct Sgl<'a> {
    /// Nearly every list has only one entry, which then stays in registers.
    only: IoVec<'a>,
    /// The entries of any other list.
    many: &'a [IoVec<'a>],
    length: usize,
}

impl<'a> From<IoVec<'a>> for Sgl<'a> {
    #[inline(always)]
    fn from(only: IoVec<'a>) -> Self {
        Self { only, many: &[], length: only.len() }
    }
}

impl<'a> Sgl<'a> {
    #[inline]
    pub(crate) fn new(many: &'a [IoVec<'a>]) -> Self {
        Self { only: IoVec::EMPTY, many, length: many.iter().map(|iovec| iovec.len()).sum() }
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.length
    }

    #[inline(always)]
    pub(crate) fn has_program_memory(self) -> bool {
        self.only.region().is_some() || self.many.iter().any(|iovec| iovec.region().is_some())
    }

    /// The iovecs that make up the bytes `range`, which must lie within the list.
    #[inline]
    pub(crate) fn parts(self, range: Range<usize>) -> impl Iterator<Item = IoVec<'a>> {
        assert!(range.start <= range.end && range.end <= self.length);
        let (mut offset, mut length) = (range.start, range.len());
        let all = std::iter::once(self.only).chain(self.many.iter().copied());
        let parts = all.map_while(move |iovec| {
            let (skipped, is_wanted) = (offset.min(iovec.len()), length > 0);
            let taken = (iovec.len() - skipped).min(length);
            (offset, length) = (offset - skipped, length - taken);
            is_wanted.then_some(iovec.slice(skipped, taken))
        });
        parts.filter(|iovec| iovec.len() > 0)
    }

    /// The bytes `range`, if they lie within one iovec.
    #[inline]
    pub(crate) fn contiguous(self, range: Range<usize>) -> Option<IoVec<'a>> {
        let length = range.len();
        self.parts(range).next().filter(|iovec| iovec.len() == length)
    }

    /// Calls `each` with the parts of `many` that correspond to `other`, which lies at `offset`.
    #[inline(never)]
    fn zip(
        many: &[IoVec<'_>],
        offset: usize,
        other: IoVec<'_>,
        each: impl Fn(IoVec<'_>, IoVec<'_>) -> Result<(), WcError>,
    ) -> Result<(), WcError> {
        let step = |done, part: IoVec<'_>| {
            each(part, other.slice(done, part.len())).map(|()| done + part.len())
        };
        Sgl::new(many).parts(offset..offset + other.len()).try_fold(0, step).map(drop)
    }

    /// Fills `to` with the bytes from `offset` on.
    #[inline(always)]
    pub(crate) fn gather(
        self,
        offset: usize,
        to: IoVec<'_>,
        by: impl Storer,
    ) -> Result<(), WcError> {
        match self.many {
            [] => self.only.slice(offset, to.len()).copy_to(to, by),
            many => Self::zip(many, offset, to, move |from, to| from.copy_to(to, by)),
        }
    }

    /// Puts `from` at `offset`.
    #[inline(always)]
    pub(crate) fn scatter(self, offset: usize, from: IoVec<'_>) -> Result<(), WcError> {
        match self.many {
            [] => from.copy_to(self.only.slice(offset, from.len()), Unconditional),
            many => Self::zip(many, offset, from, |to, from| from.copy_to(to, Unconditional)),
        }
    }

    /// As [`IoVec::write_to`], for the bytes from `offset` on.
    #[inline(always)]
    pub(crate) fn write_to(
        self,
        offset: usize,
        to: IoVec<'_>,
        by: impl Storer,
    ) -> Result<(), WcError> {
        match self.many {
            [] => self.only.slice(offset, to.len()).write_to(to, by),
            many => Self::write_many_to(many, offset, to, by),
        }
    }

    #[inline(never)]
    fn write_many_to(
        many: &[IoVec<'_>],
        offset: usize,
        to: IoVec<'_>,
        by: impl Storer,
    ) -> Result<(), WcError> {
        let sgl = Sgl::new(many);
        let (tail, mut word) = (tail_length(to.address(), to.len()), [0; 8]);
        let (body, word) = (to.len() - tail, IoVec::from(&mut word[..tail]));
        sgl.gather(offset, to.slice(0, body), by)?;
        // The tail may come from several iovecs, and is still stored at once.
        sgl.gather(offset + body, word, Unconditional)?;
        word.write_to(to.slice(body, tail), by)
    }

    /// Gives a packet its payload, from `offset` on. If the packet offers its ICRC so far, the copy
    /// carries the ICRC on.
    #[inline]
    pub(crate) fn fill(self, offset: usize, into: &mut Payload<'_>) -> Result<(), WcError> {
        let to = IoVec::from(&mut *into.bytes);
        let lead = into.sum_before.filter(|_| crc_copy::takes(to.len()));
        let Some((lead, from)) = lead.zip(self.contiguous(offset..offset + to.len())) else {
            return self.gather(offset, to, Unconditional);
        };
        let bytes = std::ptr::slice_from_raw_parts_mut(to.start, to.len());
        // SAFETY: `crc_copy` takes this length, for which both sides are checked.
        let sum =
            unsafe { guarded!(from, to, Some(crc_copy::copy(lead, from.start, &mut *bytes))) };
        sum.map(|sum| into.sum_after = Some(sum))
    }

    /// Copies between the bytes `range` and another process, with one system call. `remote` is as
    /// for [`ProcessId::copy`]. `enter` asks the other process for permission, which the result of
    /// `enter` holds. Gives `None` if permission is refused, or the program has unmapped local bytes.
    pub(crate) fn copy_with_process<T>(
        self,
        range: Range<usize>,
        (process, direction): (ProcessId, Direction),
        remote: &[[AtomicU64; 2]; 3],
        enter: impl FnOnce() -> Option<T>,
    ) -> Option<Result<(), CopyError>> {
        let parts = || self.parts(range.clone());
        assert!(direction == Direction::ToPeer || parts().all(|part| part.is_writable()));
        // The kernel survives a page fault, but would not notice a page that was replaced. The guard
        // comes first, so that no process holds up a peer's unmapping while it waits for its own.
        let guard = CopyGuard::new();
        parts().all(|part| part.is_intact(&guard)).then_some(())?;
        let _permission = enter()?;
        // SAFETY: local bytes are written only if they are checked for writing.
        Some(unsafe {
            process.copy(direction, parts().map(|part| (part.start, part.len())), remote)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_write_copies_every_iovec_and_nothing_else(
            parts in prop::collection::vec(prop::collection::vec(1..=255u8, 1..40), 1..5),
            shift in 0..8usize,
        ) {
            let iovecs: IoVecs<'_> = parts.iter().map(|part| IoVec::from(&part[..])).collect();
            let (sgl, mut target) = (Sgl::new(&iovecs), [0u8; 200]);
            sgl.write_to(0, (&mut target[shift..][..sgl.len()]).into(), Unconditional).unwrap();
            let mut expected = [vec![0; shift], parts.concat()].concat();
            expected.resize(target.len(), 0);
            prop_assert_eq!(&target[..], expected);
        }
    }

    #[test]
    #[should_panic = "is_writable"]
    fn memory_that_is_checked_only_for_reading_is_never_written() {
        let bytes = IoVec::from(&[0u8; 8][..]);
        _ = Sgl::from(bytes).scatter(0, bytes);
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn a_copy_that_carries_the_icrc_on_gives_the_same_icrc() {
        use crate::roce::icrc::{Icrc, PseudoHeader};
        use crate::roce::{opcode::Code, packet::Header};
        use ferroce_driver::QpNumber;
        const LENGTH: usize = 256;
        assert!(crc_copy::takes(LENGTH), "this processor lacks PCLMULQDQ");
        let (mut random, mut icrc) = (fastrand::Rng::with_seed(2), Icrc::default());
        for (id, address) in (0..64).zip(["10.0.0.1", "fd00::1"].iter().cycle()) {
            let (from, to) = (address.parse().unwrap(), address.parse().unwrap());
            let pseudo_header = PseudoHeader { from, from_port: random.u16(..), to };
            let header = Header::new(Code::SEND_ONLY, QpNumber(random.u32(..)), random.u32(..));
            let (bytes, mut packet) = ([random.u8(..); LENGTH], [0; LENGTH + 16]);
            header.encode(LENGTH, &mut packet);
            let sum_before = Some(icrc.lead(&pseudo_header, id, LENGTH + 16, &mut packet[..12]));
            let mut payload = Payload { sum_before, ..header.encode(LENGTH, &mut packet).into() };
            Sgl::from(IoVec::from(&bytes[..])).fill(0, &mut payload).unwrap();
            let sum = payload.sum_after.unwrap();
            icrc.seal(&pseudo_header, id, &mut packet);
            assert_eq!(packet.last_chunk(), Some(&sum.to_le_bytes()));
        }
    }
}
