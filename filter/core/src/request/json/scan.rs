//! Finds how far a string runs in its standard spelling, with SIMD.
//!
//! Each byte is judged by the one before it alone. That is right up to the first `\\`, so a run stops there too.

use memchr::memchr2;
use wide::u8x16;

/// The bytes that [`skip_strides`] judges between two branches.
const STRIDE: usize = 128;

/// The length of the run at the start of `bytes`, which must not start within an escape. Nor does the run end in one.
#[inline]
pub(super) fn standard_run(bytes: &[u8]) -> usize {
    if let [] | [b'"', ..] | [b'\\', b'u', ..] = bytes {
        return 0;
    }
    // Keys and roles end within the first vector.
    let at = match stop_in_vectors(bytes.get(..17).unwrap_or(bytes)) {
        Ok(at) => at,
        Err(_) => {
            let skipped = skip(bytes);
            skipped + first_stop(bytes.get(skipped..).unwrap_or_default())
        }
    };
    at + usize::from(bytes.get(at) != Some(&b'\\'))
}

/// The number of bytes before the first quote or backslash. On short strings it costs half of what `memchr2` does.
#[inline]
pub(crate) fn plain_run(bytes: &[u8]) -> usize {
    let is_special = |byte: &u8| matches!(byte, b'"' | b'\\');
    let Some((first, rest)) = bytes.split_first_chunk() else {
        return bytes.iter().position(is_special).unwrap_or(bytes.len());
    };
    let vector = u8x16::from_array(*first);
    match (vector.simd_eq(u8x16::splat(b'"')) | vector.simd_eq(u8x16::splat(b'\\'))).to_bitmask() {
        0 => first.len() + memchr2(b'"', b'\\', rest).unwrap_or(rest.len()),
        specials => specials.trailing_zeros() as usize,
    }
}

/// A closing quote, or an escape that needs a closer look.
#[inline(always)]
fn is_stop(before: u8, byte: u8) -> bool {
    let (is_escaped, is_letter) = (before == b'\\', byte.wrapping_sub(b'b') <= b't' - b'b');
    (is_escaped & !is_letter) ^ (byte == b'"')
}

/// The place of the byte before the first stop, or else of the last byte.
fn first_stop(bytes: &[u8]) -> usize {
    stop_in_vectors(bytes).unwrap_or_else(|at| {
        let pairs = bytes.get(at..).unwrap_or_default().array_windows();
        at + pairs.take_while(|&&[before, byte]| !is_stop(before, byte)).count()
    })
}

/// As [`first_stop`], or else how far whole vectors reached.
#[inline]
fn stop_in_vectors(bytes: &[u8]) -> Result<usize, usize> {
    let (befores, mut at) = (bytes.as_chunks().0, 0);
    for (before, byte) in befores.iter().zip(bytes.get(1..).unwrap_or_default().as_chunks().0) {
        let (before, byte) = (u8x16::from_array(*before), u8x16::from_array(*byte));
        let letter = byte - u8x16::splat(b'b');
        let is_letter = letter.min(u8x16::splat(b't' - b'b')).simd_eq(letter);
        let stops = (before.simd_eq(u8x16::splat(b'\\')) & !is_letter) ^ byte.simd_eq(u8x16::splat(b'"'));
        match stops.to_bitmask() {
            0 => at += 16,
            stops => return Ok(at + stops.trailing_zeros() as usize),
        }
    }
    Err(at)
}

fn skip(bytes: &[u8]) -> usize {
    #[cfg(target_arch = "x86_64")]
    if std::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(bytes: &[u8]) -> usize {
            skip_strides(bytes)
        }
        #[expect(unsafe_code, reason = "this processor has just been found to have AVX2")]
        return unsafe { with_avx2(bytes) };
    }
    skip_strides(bytes)
}

/// Passes over whole strides without a stop. The compiler turns the inner loop into SSE2, AVX2, NEON or simd128.
#[inline(always)]
fn skip_strides(bytes: &[u8]) -> usize {
    let strides =
        bytes.as_chunks::<STRIDE>().0.iter().zip(bytes.get(1..).unwrap_or_default().as_chunks::<STRIDE>().0);
    let mut at = 0;
    for (befores, bytes) in strides {
        if befores.iter().zip(bytes).fold(false, |found, (&before, &byte)| found | is_stop(before, byte)) {
            break;
        }
        at += STRIDE;
    }
    at
}
