//! The types that windows hold, and the ways to combine two values.

use crate::{Error, Result};
use std::fmt::Debug;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// How an operand is combined with the current value. Integers wrap around.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The smaller value. Any number is preferred to NaN.
    Min,
    /// The larger value. Any number is preferred to NaN.
    Max,
    /// Bitwise and, for integers.
    And,
    /// Bitwise or, for integers.
    Or,
    /// Bitwise exclusive or, for integers.
    Xor,
    /// The operand.
    Replace,
    /// The current value, unchanged. This makes a fetch an atomic read.
    Keep,
}

impl Op {
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        use Op::*;
        [Sum, Product, Min, Max, And, Or, Xor, Replace, Keep].get(usize::from(code)).copied()
    }

    #[inline]
    pub(crate) fn check<T: Element>(self) -> Result<()> {
        if T::IS_FLOAT && matches!(self, Self::And | Self::Or | Self::Xor) {
            let name = std::any::type_name::<T>();
            return Err(Error::invalid(format_args!("{self:?} is for integers, not for {name}")));
        }
        Ok(())
    }
}

/// An integer of 8 to 64 bits, `f32` or `f64`.
pub trait Element: Number + Copy + Default + PartialEq + Debug + Send + Sync + 'static {}

/// The operations that the crate needs of an [`Element`]. Users cannot name this trait, which seals
/// `Element`.
pub trait Number: FromBytes + IntoBytes + Immutable + Sized {
    /// Identifies the type, so that a collective can check that all ranks use the same.
    const CODE: u8;
    const IS_FLOAT: bool;
    fn combine(self, op: Op, operand: Self) -> Self;
}

/// The name of the type that has this [`Number::CODE`].
pub(crate) fn type_name_of_code(code: u8) -> &'static str {
    let names = ["u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64", "f32", "f64"];
    names.get(usize::from(code)).unwrap_or(&"an unknown type")
}

macro_rules! elements {
    ($is_float:literal, |$a:ident, $op:ident, $b:ident| $special:expr, $($type:ty = $code:literal),*) => {$(
        impl Element for $type {}

        impl Number for $type {
            const CODE: u8 = $code;
            const IS_FLOAT: bool = $is_float;

            #[inline(always)]
            fn combine(self, $op: Op, $b: Self) -> Self {
                let $a = self;
                match $op {
                    Op::Min => $a.min($b),
                    Op::Max => $a.max($b),
                    Op::Replace => $b,
                    _ => $special,
                }
            }
        }
    )*};
}

elements!(
    false,
    |a, op, b| match op {
        Op::Sum => a.wrapping_add(b),
        Op::Product => a.wrapping_mul(b),
        Op::And => a & b,
        Op::Or => a | b,
        Op::Xor => a ^ b,
        _ => a,
    },
    u8 = 0,
    i8 = 1,
    u16 = 2,
    i16 = 3,
    u32 = 4,
    i32 = 5,
    u64 = 6,
    i64 = 7
);
elements!(
    true,
    |a, op, b| match op {
        Op::Sum => a + b,
        Op::Product => a * b,
        _ => a,
    },
    f32 = 8,
    f64 = 9
);
