//! Copies a packet's payload and takes its CRC in one pass.
//!
//! The carry-less multiplications take longer than the loads and stores, so the copy is free. It
//! folds the bytes down to 16 that have the same CRC, and divides those by the polynomial.

use crate::roce::icrc::Lead;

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

/// Fills `into`, and returns the CRC-32 of `lead` and those bytes. It reads each once, so
/// the sum fits the copy even if the source changes meanwhile.
///
/// # Safety
/// `takes` must have agreed to the length, and `from` be readable for it.
#[inline]
pub(crate) unsafe fn copy(lead: Lead, from: *const u8, into: &mut [u8]) -> u32 {
    // SAFETY: passed on from the caller.
    #[cfg(target_arch = "x86_64")]
    return unsafe {
        if wide::is_able() { wide::copy(lead, from, into) } else { narrow::copy(lead, from, into) }
    };
    #[cfg(not(target_arch = "x86_64"))]
    unreachable!("{lead:?} {from:?} {into:?}")
}

#[cfg(target_arch = "x86_64")]
mod narrow {
    use crate::cache::prefetch;
    use crate::roce::icrc::{Lead, POLYNOMIAL, power_of_x};
    use std::arch::x86_64::*;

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

    /// What `lead` adds to the first 16 bytes.
    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    pub(super) fn begin(Lead { words, state }: Lead) -> __m128i {
        let [a, b, c, d] = words.map(u32::cast_signed);
        fold(_mm_setr_epi32(a, b, c, d), factors::<16>(), _mm_cvtsi32_si128(state.cast_signed()))
    }

    /// The polynomial with its top term, and x^64 divided by it. Both have x^32 in the lowest bit.
    const DIVISOR: i64 = (POLYNOMIAL as i64) << 1 | 1;
    const RECIPROCAL: i64 = {
        let (mut quotient, mut rest, mut bit) = (0, 1, 0);
        while bit <= 32 {
            quotient |= (rest & 1) << bit;
            (rest, bit) = ((rest ^ ((rest & 1) * DIVISOR)) >> 1, bit + 1);
        }
        quotient
    };

    /// The CRC-32 of 16 bytes: they are folded to 12 and to 8, and Barrett's method divides those.
    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    pub(super) fn finish(bytes: __m128i) -> u32 {
        let times = |first, factor| _mm_clmulepi64_si128::<0>(first, _mm_cvtsi64_si128(factor));
        let first_four = |bytes| _mm_and_si128(bytes, _mm_cvtsi32_si128(-1));
        let [by_96, by_64] = const { [power_of_x(96) as i64 * 2, power_of_x(64) as i64 * 2] };
        let twelve = _mm_xor_si128(times(bytes, by_96), _mm_srli_si128::<8>(bytes));
        let eight = _mm_xor_si128(times(first_four(twelve), by_64), _mm_srli_si128::<4>(twelve));
        let quotient = first_four(times(first_four(eight), RECIPROCAL));
        !(_mm_cvtsi128_si64(_mm_xor_si128(eight, times(quotient, DIVISOR))) >> 32) as u32
    }

    #[target_feature(enable = "pclmulqdq")]
    pub(super) unsafe fn copy(lead: Lead, from: *const u8, into: &mut [u8]) -> u32 {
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
        parts[0] = _mm_xor_si128(parts[0], begin(lead));
        for line in (64..length).step_by(64) {
            for (part, later) in parts.iter_mut().zip(take(line)) {
                *part = fold(*part, factors::<64>(), later);
            }
        }
        let [a, b, c, d] = parts;
        let last = fold(fold(a, factors::<32>(), c), factors::<16>(), fold(b, factors::<32>(), d));
        finish(last)
    }
}

#[cfg(target_arch = "x86_64")]
mod wide {
    use super::{BLOCK, Lead, narrow};
    use crate::cache::prefetch;
    use std::arch::x86_64::*;

    #[inline]
    pub(super) fn is_able() -> bool {
        is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("vpclmulqdq")
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn factors<const BYTES: usize>() -> __m512i {
        _mm512_broadcast_i32x4(narrow::factors::<BYTES>())
    }

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    fn fold(earlier: __m512i, factors: __m512i, later: __m512i) -> __m512i {
        let low = _mm512_clmulepi64_epi128::<0x00>(earlier, factors);
        let high = _mm512_clmulepi64_epi128::<0x11>(earlier, factors);
        _mm512_ternarylogic_epi64::<0x96>(low, high, later)
    }

    #[target_feature(enable = "avx512f,vpclmulqdq")]
    pub(super) unsafe fn copy(lead: Lead, from: *const u8, into: &mut [u8]) -> u32 {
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
        lines[0] = _mm512_xor_si512(lines[0], _mm512_zextsi128_si512(narrow::begin(lead)));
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
        narrow::finish(_mm512_castsi512_si128(last))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::roce::icrc::{Envelope, Icrc};
    use crate::roce::{opcode::Code, packet::Header};
    use ferroce_driver::QpNumber;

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
            #[allow(unused_mut, reason = "only x86 has a second way")]
            let mut ways = vec![copy as unsafe fn(_, _, &mut [u8]) -> u32];
            #[cfg(target_arch = "x86_64")]
            ways.push(narrow::copy);
            for copy in ways {
                into.fill(0);
                // SAFETY: it takes that length, which both have.
                let got = unsafe { copy(sum.into(), from.as_ptr(), &mut into) };
                assert_eq!((got, &*into), (expected.clone().finalize(), from));
            }
        }
    }

    #[test]
    fn a_base_header_in_the_lead_gives_the_same_icrc() {
        if !takes(BLOCK) {
            return eprintln!("this processor copies first and sums afterwards");
        }
        let (mut random, mut icrc) = (fastrand::Rng::with_seed(2), Icrc::default());
        for (id, address) in (0..64).zip(["10.0.0.1", "fd00::1"].iter().cycle()) {
            let (from, to) = (address.parse().unwrap(), address.parse().unwrap());
            let envelope = Envelope { from, from_port: random.u16(..), to };
            let header = Header::new(Code::SEND_ONLY, QpNumber(random.u32(..)), random.u32(..));
            let (payload, mut packet) = ([random.u8(..); BLOCK], [0; BLOCK + 16]);
            let lead = icrc.lead(&envelope, id, packet.len(), header.base(BLOCK));
            // SAFETY: it takes that length, which both have.
            let sum = unsafe { copy(lead, payload.as_ptr(), header.encode(BLOCK, &mut packet)) };
            icrc.seal(&envelope, id, &mut packet);
            assert_eq!(packet.last_chunk(), Some(&sum.to_le_bytes()));
        }
    }
}
