//! Combines the elements of a message with those of a plain slice, as the message arrives.

use super::{Element, Op};

/// How a reduction combines a peer's elements with its own.
#[derive(Clone, Copy)]
pub(crate) struct Combiner {
    apply: fn(Op, bool, &mut [u8], &[u8]),
    op: Op,
    /// Whether the own element is the left operand. The order decides the bits of a NaN, and the sign
    /// of the minimum of two zeros.
    is_own_first: bool,
}

impl Combiner {
    #[inline(always)]
    pub(crate) fn new<T: Element>(op: Op) -> Self {
        Self { apply: apply::<T>, op, is_own_first: true }
    }

    #[inline(always)]
    pub(crate) fn own_first(self, is_own_first: bool) -> Self {
        Self { is_own_first, ..self }
    }

    /// Both slices must have the same number of whole elements, which need not be aligned.
    #[inline(always)]
    pub(crate) fn apply(self, own: &mut [u8], theirs: &[u8]) {
        (self.apply)(self.op, self.is_own_first, own, theirs)
    }
}

fn apply<T: Element>(op: Op, is_own_first: bool, own: &mut [u8], theirs: &[u8]) {
    macro_rules! one_loop_each {
        ($($name:ident),*) => {
            match (op, is_own_first) {
                $((Op::$name, true) => for_each(own, theirs, |a: T, b| a.combine(Op::$name, b)),
                (Op::$name, false) => for_each(own, theirs, |a: T, b: T| b.combine(Op::$name, a)),)*
            }
        };
    }
    one_loop_each!(Sum, Product, Min, Max, And, Or, Xor, Replace, Keep);
}

/// Replaces each element of `own` by `f` of that element and the one of `theirs`.
#[inline(always)]
pub(super) fn for_each<T: Element>(own: &mut [u8], theirs: &[u8], f: impl Fn(T, T) -> T) {
    let size = size_of::<T>();
    for (own, theirs) in own.chunks_exact_mut(size).zip(theirs.chunks_exact(size)) {
        own.copy_from_slice(f(element(own), element(theirs)).as_bytes());
    }
}

#[inline(always)]
pub(super) fn element<T: Element>(bytes: &[u8]) -> T {
    T::read_from_bytes(bytes).expect("it has an element's size")
}
