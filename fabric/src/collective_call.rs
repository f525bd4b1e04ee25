//! What identifies a collective call, so that the ranks can compare their calls.

use crate::memory::type_name_of_code;
use crate::{Element, Op};
use std::fmt;

/// A group's id above the number of a call in that group. A collective's messages have the call's
/// id as their tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct CallId(pub(crate) u64);

impl CallId {
    /// The call's number has this many bits, and wraps around.
    pub(crate) const NUMBER_BITS: u32 = 24;
    const NUMBER_MASK: u64 = (1 << Self::NUMBER_BITS) - 1;

    /// The id that comes before the first call of a group.
    pub(crate) fn before_first(group: u64) -> Self {
        Self(group << Self::NUMBER_BITS)
    }

    #[inline]
    pub(crate) fn group(self) -> u64 {
        self.0 >> Self::NUMBER_BITS
    }

    pub(crate) fn number(self) -> u64 {
        self.0 & Self::NUMBER_MASK
    }

    /// The id of the call that is `calls` later in the same group.
    #[inline]
    pub(crate) fn plus(self, calls: i64) -> Self {
        Self(self.0 & !Self::NUMBER_MASK | self.0.wrapping_add_signed(calls) & Self::NUMBER_MASK)
    }

    /// Whether this call comes before `other`, which is of the same group.
    pub(crate) fn is_before(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0) & Self::NUMBER_MASK > Self::NUMBER_MASK / 2
    }
}

/// The calls that all ranks of a group make together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Collective {
    Barrier = 1,
    Fence,
    Finish,
    CreateWindow,
    FreeWindow,
    Broadcast,
    Gather,
    Scatter,
    Allgather,
    AllToAll,
    AllToAllVarying,
    Reduce,
    Allreduce,
}

/// For each [`Collective`], its method and the words that complete "cannot ...".
const NAMES: [(&str, &str); 13] = [
    ("barrier", "pass the barrier"),
    ("fence", "pass the fence"),
    ("finish", "finish the job"),
    ("window", "create the window"),
    ("free_window", "free the window"),
    ("broadcast", "broadcast"),
    ("gather", "gather"),
    ("scatter", "scatter"),
    ("allgather", "gather on all ranks"),
    ("all_to_all", "exchange among all ranks"),
    ("all_to_all_varying", "exchange among all ranks"),
    ("reduce", "reduce"),
    ("allreduce", "reduce on all ranks"),
];

/// What all ranks must agree on in a call. From the low end: 4 bits each for the [`Collective`],
/// the element type and the [`Op`], and a 20-bit digest of the other arguments. The signature of a
/// call is never zero, and is the `key` of the call's messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Signature(pub(crate) u32);

impl Signature {
    const PRIME_BELOW_2_20: u64 = 1_048_573;

    /// The signature of a call with no elements, no `Op` and no other argument.
    #[inline(always)]
    pub(crate) fn of(collective: Collective) -> Self {
        Self(collective as u32)
    }

    #[inline(always)]
    pub(crate) fn elements<T: Element>(self) -> Self {
        Self(self.0 | (u32::from(T::CODE) + 1) << 4)
    }

    #[inline(always)]
    pub(crate) fn op(self, op: Op) -> Self {
        Self(self.0 | (op as u32 + 1) << 8)
    }

    /// Adds a root or a window's number, and a length.
    #[inline(always)]
    pub(crate) fn arguments(self, root: usize, len: usize) -> Self {
        let mixed = (root as u64).wrapping_mul(648_055).wrapping_add(len as u64);
        Self(self.0 | ((mixed % Self::PRIME_BELOW_2_20) as u32) << 12)
    }

    /// Whether the two signatures have the same text.
    pub(crate) fn reads_like(self, other: Self) -> bool {
        (self.0 ^ other.0) & 0xfff == 0
    }

    /// One of the three 4-bit fields, which count from 1.
    fn field(self, index: u32) -> Option<u8> {
        ((self.0 >> (4 * index) & 15) as u8).checked_sub(1)
    }

    fn names(self) -> (&'static str, &'static str) {
        let names = self.field(0).and_then(|index| NAMES.get(usize::from(index)));
        names.copied().unwrap_or(("an unknown call", ""))
    }

    /// The call's name in errors.
    pub(crate) fn operation(self) -> &'static str {
        self.names().1
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (method, _) = self.names();
        match (self.field(1).map(type_name_of_code), self.field(2).and_then(Op::from_code)) {
            (Some(element), Some(op)) => write!(f, "{method} ({op:?} of {element})"),
            (Some(element), None) => write!(f, "{method} ({element})"),
            (None, _) => f.write_str(method),
        }
    }
}

/// One endpoint's collective call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Call {
    pub(crate) id: CallId,
    pub(crate) signature: Signature,
}

/// Why a rank has abandoned a collective call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum AbandonCause {
    /// The given rank's call differs. That call has the given signature, or else the signature is zero.
    Differs(usize, Signature),
    /// The rank's own arguments were refused.
    InvalidInput,
    TimedOut,
    /// Any other error, such as a lack of memory.
    Failed,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn call_numbers_wrap_around_within_their_group() {
        let last = CallId::before_first(7).plus(-1);
        let wrapped = last.plus(2);
        assert_eq!((last.group(), wrapped.group(), wrapped.number()), (7, 7, 1));
        assert!(last.is_before(wrapped) && !wrapped.is_before(last) && !last.is_before(last));
    }

    #[test]
    fn a_signature_names_its_call_and_tells_roots_and_lengths_apart() {
        let reduce = Signature::of(Collective::Allreduce).elements::<f64>().op(Op::Keep);
        assert_eq!(reduce.arguments(3, 9).to_string(), "allreduce (Keep of f64)");
        let others = (1..1 << 16).flat_map(|n| [reduce.arguments(n, 0), reduce.arguments(0, n)]);
        assert!(others.into_iter().all(|other| other != reduce && other.reads_like(reduce)));
    }
}
