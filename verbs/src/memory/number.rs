//! Plain numbers, whose memory can be used as bytes.

/// An integer or a floating-point number. Any bytes that a device writes make a valid number.
pub trait Number: sealed::Sealed + Copy + Send + Sync + 'static {}

mod sealed {
    pub trait Sealed {}
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Number for $type {}
        impl sealed::Sealed for $type {}
    )*};
}

numbers!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f32, f64);

/// The same memory as numbers of another type. Panics unless the memory holds whole, aligned `To`s.
#[track_caller]
pub(super) fn cast<From: Number, To: Number>(numbers: &[From]) -> &[To] {
    // SAFETY: a number has no padding, and is valid with any bits.
    let (before, cast, after) = unsafe { numbers.align_to() };
    assert_whole::<To>(before.is_empty() && after.is_empty());
    cast
}

/// As [`cast`].
#[track_caller]
pub(super) fn cast_mut<From: Number, To: Number>(numbers: &mut [From]) -> &mut [To] {
    // SAFETY: as in `cast`.
    let (before, cast, after) = unsafe { numbers.align_to_mut() };
    assert_whole::<To>(before.is_empty() && after.is_empty());
    cast
}

#[track_caller]
fn assert_whole<To>(is_whole: bool) {
    let name = std::any::type_name::<To>();
    assert!(is_whole, "the bytes are not a whole number of aligned {name}s");
}
