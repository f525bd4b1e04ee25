//! The loops that apply an accumulate to a window: by vectors, or by one compare-and-swap for each element.
//!
//! Other threads and the device may access the same bytes meanwhile, so plain references to the
//! window cannot exist, and atomics would not be vectorised. The vector loop therefore loads and stores
//! each vector in assembly, as the copies of `ExposedMemory` do. The processor defines the outcome
//! of a race between such an access and an atomic of any size: each byte is old or new.

use super::combiner::{element, for_each};
use super::vector::{Narrow, Vector};
use super::{Element, Op};
use ferroce::{ExposedMemory, MappedMemory};
use std::arch::asm;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, fence};

/// Bytes that may be read during `'a`, and that other threads or processes may change meanwhile.
#[derive(Clone, Copy)]
pub(crate) struct Operands<'a> {
    start: *const u8,
    len: usize,
    _bytes: PhantomData<&'a [AtomicU8]>,
}

impl<'a> From<&'a [u8]> for Operands<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), _bytes: PhantomData }
    }
}

impl<'a> Operands<'a> {
    #[inline(always)]
    pub(crate) fn of_exposed(memory: &'a ExposedMemory) -> Self {
        Self { start: memory.as_ptr(), len: memory.len(), _bytes: PhantomData }
    }

    pub(crate) fn of_mapped(memory: &'a MappedMemory) -> Self {
        Self { start: memory.as_ptr(), len: memory.len(), _bytes: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { start: self.start.wrapping_add(range.start), len: range.len(), ..self }
    }

    /// The element at byte `offset`.
    #[inline(always)]
    fn element<T: Element>(self, offset: usize) -> T {
        let (from, bits) = (self.part(offset..offset + size_of::<T>()).start, &mut 0u64);
        macro_rules! load {
            ($x86:literal, $aarch64:literal) => {{
                #[cfg(target_arch = "x86_64")]
                asm!($x86, out(reg) *bits, in(reg) from, options(nostack, readonly, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($aarch64, out(reg) *bits, in(reg) from, options(nostack, readonly, preserves_flags));
            }};
        }
        // SAFETY: `part` has placed the element within the operands.
        unsafe {
            match size_of::<T>() {
                1 => load!("movzx {:e}, byte ptr [{}]", "ldrb {:w}, [{}]"),
                2 => load!("movzx {:e}, word ptr [{}]", "ldrh {:w}, [{}]"),
                4 => load!("mov {:e}, [{}]", "ldr {:w}, [{}]"),
                _ => load!("mov {}, [{}]", "ldr {:x}, [{}]"),
            }
        }
        element(&bits.to_le_bytes()[..size_of::<T>()])
    }
}

/// As `TargetMemory::apply`, for the elements at `start`, by one compare-and-swap for each.
///
/// # Safety
/// `start` must point to as many aligned elements as there are operands. Rust code may access those
/// elements meanwhile only as atomics of their size.
#[inline(always)]
pub(crate) unsafe fn update_atomically<T: Element>(
    start: *mut u8,
    op: Op,
    operands: Operands<'_>,
    expected: &[u8],
    old: &mut [u8],
) {
    let size = size_of::<T>();
    for offset in (0..operands.len / size).map(|index| index * size) {
        let operand = operands.element::<T>(offset);
        macro_rules! by {
            ($atomic:ty, $bits:ty) => {{
                let update = |bits: $bits| {
                    let bytes = bits.to_ne_bytes();
                    let changes = op != Op::Keep && (expected.is_empty() || expected == bytes);
                    let new = changes.then(|| element::<T>(&bytes).combine(op, operand))?;
                    Some(element::<$bits>(new.as_bytes()))
                };
                // SAFETY: passed on from the caller.
                let word = unsafe { <$atomic>::from_ptr(start.add(offset).cast()) };
                let (Ok(bits) | Err(bits)) = word.fetch_update(SeqCst, SeqCst, update);
                if !old.is_empty() {
                    old[offset..][..size].copy_from_slice(&bits.to_ne_bytes());
                }
            }};
        }
        match size {
            1 => by!(AtomicU8, u8),
            2 => by!(AtomicU16, u16),
            4 => by!(AtomicU32, u32),
            _ => by!(AtomicU64, u64),
        }
    }
}

/// Combines the elements from byte `offset` on with `operands`. Panics if they are out of bounds.
pub(crate) fn reduce<T: Element>(
    memory: &ExposedMemory,
    offset: usize,
    op: Op,
    operands: Operands<'_>,
) {
    macro_rules! one_loop_each {
        ($($name:ident),*) => {
            match op {
                $(Op::$name => reduce_with(memory, offset, operands, |a: T, b| a.combine(Op::$name, b)),)*
                Op::Keep => {}
            }
        };
    }
    // Pairs with the acquire of a local read: a reader that sees this accumulate also sees earlier
    // ones.
    fence(Release);
    one_loop_each!(Sum, Product, Min, Max, And, Or, Xor, Replace);
}

#[inline(always)]
fn reduce_with<T: Element>(
    memory: &ExposedMemory,
    offset: usize,
    operands: Operands<'_>,
    f: impl Fn(T, T) -> T,
) {
    assert!(offset <= memory.len() && operands.len() <= memory.len() - offset);
    let (to, size) = (memory.as_ptr().wrapping_add(offset), size_of::<T>());
    let mut vectors = 0;
    // SAFETY: the assertion has placed as many bytes in the memory as there are operands.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if operands.len >= 256 && is_x86_feature_detected!("avx2") {
            vectors = by_avx2(to, operands, &f);
        }
        vectors +=
            by_vectors::<Narrow, T>(to.add(vectors), operands.part(vectors..operands.len), &f);
    }
    for at in (0..(operands.len - vectors) / size).map(|index| vectors + index * size) {
        let value = Operands::of_exposed(memory).element(offset + at);
        memory.write(offset + at, f(value, operands.element(at)).as_bytes());
    }
}

/// # Safety
/// As for `by_vectors`, and the processor must have AVX2.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn by_avx2<T: Element>(
    to: *mut u8,
    operands: Operands<'_>,
    f: &impl Fn(T, T) -> T,
) -> usize {
    // SAFETY: passed on from the caller.
    unsafe { by_vectors::<super::vector::Avx2, T>(to, operands, f) }
}

/// Combines whole vectors, and returns how many bytes those were.
///
/// # Safety
/// `to` must point to as many writable bytes as there are operands. No plain reference may cover them.
#[inline(always)]
unsafe fn by_vectors<V: Vector, T: Element>(
    to: *mut u8,
    operands: Operands<'_>,
    f: &impl Fn(T, T) -> T,
) -> usize {
    let width = size_of::<V>();
    for at in (0..operands.len / width).map(|index| index * width) {
        // SAFETY: the vector lies within the operands.
        let (mut values, others) = unsafe { (V::load(to, at), V::load(operands.start, at)) };
        for_each(values.as_mut_bytes(), others.as_bytes(), f);
        // SAFETY: as above.
        unsafe { values.store(to, at) };
    }
    operands.len / width * width
}
