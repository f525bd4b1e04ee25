//! Copies a packet's payload and takes its CRC in one pass.
//!
//! The carry-less multiplications take longer than the loads and stores, so the copy is free. It
//! folds the bytes down to 16 that have the same CRC, and leaves those to `crc32fast`.

/// It takes lengths that are a multiple of this, as those of full packets are.
const BLOCK: usize = 256;

/// Whether `copy` can take that many bytes on this processor.
#[inline]
pub(crate) fn takes(length: usize) -> bool {
    #[cfg(target_arch = "x86_64")]
    let is_able = || wide::is_able() || narrow::is_able();
    #[cfg(not(target_arch = "x86_64"))]
    let is_able = || false;
    length > 0 && length.is_multiple_of(BLOCK) && is_able()
}

/// Fills `into`, and returns the CRC-32 that `sum` becomes with those bytes. It reads each once, so
/// the sum fits the copy even if the source changes meanwhile.
///
/// # Safety
/// `takes` must have agreed to the length, and `from` be readable for it.
#[inline]
pub(crate) unsafe fn copy(sum: u32, from: *const u8, into: &mut [u8]) -> u32 {
    // SAFETY: passed on from the caller.
    #[cfg(target_arch = "x86_64")]
    return unsafe {
        let copy = if wide::is_able() { wide::copy } else { narrow::copy };
        crate::roce::icrc::Icrc::extend(!0, &copy(sum, from, into))
    };
    #[cfg(not(target_arch = "x86_64"))]
    unreachable!("{sum} {from:?} {into:?}")
}

#[cfg(target_arch = "x86_64")]
mod narrow {
    use crate::cache::prefetch;
    use crate::roce::icrc::power_of_x;
    use std::arch::x86_64::*;
    use std::mem::transmute;

    /// Where multiplications can be wider, `crc32fast` gains more by that than the copy costs.
    #[inline]
    pub(super) fn is_able() -> bool {
        is_x86_feature_detected!("pclmulqdq") && !is_x86_feature_detected!("vpclmulqdq")
    }

    /// What moves the two halves of 16 bytes on by `BYTES`.
    #[inline]
    #[target_feature(enable = "sse2")]
    pub(super) fn factors<const BYTES: usize>() -> __m128i {
        let [low, high] = const { [power_of_x(8 * BYTES + 32), power_of_x(8 * BYTES - 32)] };
        _mm_set_epi64x(i64::from(high) << 1, i64::from(low) << 1)
    }

    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    fn fold(earlier: __m128i, factors: __m128i, later: __m128i) -> __m128i {
        let low = _mm_clmulepi64_si128::<0x00>(earlier, factors);
        let high = _mm_clmulepi64_si128::<0x11>(earlier, factors);
        _mm_xor_si128(_mm_xor_si128(low, later), high)
    }

    #[target_feature(enable = "pclmulqdq")]
    pub(super) unsafe fn copy(sum: u32, from: *const u8, into: &mut [u8]) -> [u8; 16] {
        let (to, length) = (into.as_mut_ptr(), into.len());
        let take = |line: usize| {
            // The next packet is most likely what follows.
            prefetch(from.wrapping_add(length + line));
            // SAFETY: the offsets below stay within the length.
            [0, 16, 32, 48].map(|offset| unsafe {
                let part = _mm_loadu_si128(from.add(line + offset).cast());
                _mm_storeu_si128(to.add(line + offset).cast(), part);
                part
            })
        };
        let mut parts = take(0);
        parts[0] = _mm_xor_si128(parts[0], _mm_cvtsi32_si128(!sum as i32));
        for line in (64..length).step_by(64) {
            for (part, later) in parts.iter_mut().zip(take(line)) {
                *part = fold(*part, factors::<64>(), later);
            }
        }
        let [a, b, c, d] = parts;
        let last = fold(fold(a, factors::<32>(), c), factors::<16>(), fold(b, factors::<32>(), d));
        // SAFETY: a vector is plain bytes.
        unsafe { transmute(last) }
    }
}

#[cfg(target_arch = "x86_64")]
mod wide {
    use super::BLOCK;
    use crate::cache::prefetch;
    use std::arch::x86_64::*;
    use std::mem::transmute;

    #[inline]
    pub(super) fn is_able() -> bool {
        is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("vpclmulqdq")
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn factors<const BYTES: usize>() -> __m512i {
        _mm512_broadcast_i32x4(super::narrow::factors::<BYTES>())
    }

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    fn fold(earlier: __m512i, factors: __m512i, later: __m512i) -> __m512i {
        let low = _mm512_clmulepi64_epi128::<0x00>(earlier, factors);
        let high = _mm512_clmulepi64_epi128::<0x11>(earlier, factors);
        _mm512_ternarylogic_epi64::<0x96>(low, high, later)
    }

    #[target_feature(enable = "avx512f,vpclmulqdq")]
    pub(super) unsafe fn copy(sum: u32, from: *const u8, into: &mut [u8]) -> [u8; 16] {
        let (to, length) = (into.as_mut_ptr(), into.len());
        let take = |offset: usize| {
            // The next packet is most likely what follows.
            prefetch(from.wrapping_add(length + offset));
            // SAFETY: the offsets below stay within the length.
            unsafe {
                let line = _mm512_loadu_si512(from.add(offset).cast());
                _mm512_storeu_si512(to.add(offset).cast(), line);
                line
            }
        };
        let mut lines = [take(0), take(64), take(128), take(192)];
        lines[0] = _mm512_xor_si512(lines[0], _mm512_maskz_set1_epi32(1, !sum as i32));
        for block in (BLOCK..length).step_by(BLOCK) {
            for (index, line) in lines.iter_mut().enumerate() {
                *line = fold(*line, factors::<BLOCK>(), take(block + 64 * index));
            }
        }
        let [a, b, c, d] = lines;
        let line =
            fold(fold(a, factors::<128>(), c), factors::<64>(), fold(b, factors::<128>(), d));
        let half = fold(line, factors::<32>(), _mm512_shuffle_i64x2::<0b1110>(line, line));
        let last = fold(half, factors::<16>(), _mm512_shuffle_i64x2::<1>(half, half));
        // SAFETY: a vector is plain bytes.
        unsafe { transmute(_mm512_castsi512_si128(last)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_copy_and_a_crc() {
        assert!([0, 1, BLOCK - 4, BLOCK + 64].into_iter().all(|length| !takes(length)));
        if !takes(BLOCK) {
            return eprintln!("this processor copies first and sums afterwards");
        }
        let (mut random, mut bytes) = (fastrand::Rng::with_seed(1), vec![0; 4200]);
        for length in (BLOCK..=4096).step_by(BLOCK) {
            random.fill(&mut bytes);
            let (sum, from) = (random.u32(..), &bytes[random.usize(..64)..][..length]);
            let (mut into, mut expected) =
                (vec![0; length], crc32fast::Hasher::new_with_initial(sum));
            expected.update(from);
            // SAFETY: it takes that length, which both have.
            assert_eq!(unsafe { copy(sum, from.as_ptr(), &mut into) }, expected.finalize());
            assert_eq!(into, from);
        }
    }
}
