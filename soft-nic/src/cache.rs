//! Hints that start moving a cache line between cores while other work goes on. They never fault,
//! whatever the address.

use ferroce_driver::Mtu;
use std::arch::asm;

/// The line will be read soon.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch has no effect that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// The line will be written soon.
#[inline(always)]
pub(crate) fn prefetch_for_write<T>(address: *const T) {
    // SAFETY: as above.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// A message is copied a packet at a time, and `bytes` have just been. This fetches the next
/// packet's share of the `rest` while the ICRC is worked out. A larger piece is not a packet's.
#[inline(always)]
pub(crate) fn prefetch_next_packet(
    (next, rest): (*const u8, usize),
    bytes: usize,
    for_write: bool,
) {
    if rest > 0 && bytes <= Mtu::B4096.bytes() as usize {
        let lines = (0..bytes.min(rest)).step_by(64).map(|offset| next.wrapping_add(offset));
        if for_write { lines.for_each(prefetch_for_write) } else { lines.for_each(prefetch) }
    }
}
