//! Decodes JSON strings. Nearly every byte of a prompt passes through here, and nowhere else.

use wide::u8x16;

use crate::body::{Cursor, Unreadable};

/// The largest chunk that a caller can ask for.
pub(crate) const MAX_CHUNK: usize = 2048;
const LANES: usize = 16;

/// A chunk, and room for the vector or the escape that overshoots it.
pub(super) type Buffer = [u8; MAX_CHUNK + 2 * LANES];

/// Decodes from after the opening quote to after the closing one.
pub(super) fn decode(
    cursor: &mut Cursor,
    buffer: &mut Buffer,
    size: usize,
    mut chunk: impl FnMut(&[u8]) -> usize,
) -> Result<(), Unreadable> {
    let mut size = size.clamp(1, MAX_CHUNK);
    let mut filled = 0;
    loop {
        let closed = fill(cursor, buffer, &mut filled, size)?;
        while filled >= size || (closed && filled > 0) {
            let taken = size.min(filled);
            size = chunk(buffer.get(..taken).ok_or(Unreadable)?).clamp(1, MAX_CHUNK);
            if filled > taken {
                buffer.copy_within(taken..filled, 0);
            }
            filled -= taken;
        }
        if closed {
            return Ok(());
        }
    }
}

/// Decodes until the buffer holds `size` bytes, or a few more. Returns whether the string ended first.
fn fill(
    cursor: &mut Cursor,
    buffer: &mut Buffer,
    filled: &mut usize,
    size: usize,
) -> Result<bool, Unreadable> {
    while *filled < size {
        let (read, written) = fill_by_vectors(cursor.rest(), buffer, *filled, size);
        cursor.advance(read);
        *filled = written;
        if *filled >= size {
            break;
        }
        // The end of the string or of the window, or an escape that straddles the window's end.
        let out = buffer.get_mut(*filled..).and_then(|out| out.first_chunk_mut()).ok_or(Unreadable)?;
        *filled += match cursor.byte()? {
            b'"' => return Ok(true),
            b'\\' => unescape(|| cursor.byte().ok(), out).ok_or(Unreadable)?,
            byte => {
                *out = [byte, 0, 0, 0];
                1
            }
        };
    }
    Ok(false)
}

/// Copies 16 bytes at a time, and only then looks for a quote or backslash among them. Stops before
/// anything it cannot finish. Returns the bytes read and the buffer's new length.
#[inline]
fn fill_by_vectors(input: &[u8], buffer: &mut Buffer, mut filled: usize, size: usize) -> (usize, usize) {
    let mut rest = input;
    while filled < size.min(MAX_CHUNK) {
        let Some((lanes, after)) = rest.split_first_chunk::<LANES>() else { break };
        let Some(out) = buffer.get_mut(filled..).and_then(|out| out.first_chunk_mut::<LANES>()) else {
            break;
        };
        let vector = u8x16::from_array(*lanes);
        *out = vector.to_array();
        let special = (vector.simd_eq(u8x16::splat(b'"')) | vector.simd_eq(u8x16::splat(b'\\'))).to_bitmask();
        if special == 0 {
            rest = after;
            filled += LANES;
            continue;
        }
        let plain = special.trailing_zeros() as usize;
        filled += plain;
        rest = rest.get(plain..).unwrap_or_default();
        let [b'\\', escape @ ..] = rest else { break };
        let Some(out) = buffer.get_mut(filled..).and_then(|out| out.first_chunk_mut()) else { break };
        let mut escape = escape.iter();
        let Some(written) = unescape(|| escape.next().copied(), out) else { break };
        filled += written;
        rest = escape.as_slice();
    }
    (input.len() - rest.len(), filled)
}

/// The byte that each one-letter escape stands for, or 0. A table, because a jump would be mispredicted.
#[expect(clippy::indexing_slicing, reason = "evaluated by the compiler")]
static SHORT_ESCAPES: [u8; 256] = {
    let mut table = [0; 256];
    table[b'"' as usize] = b'"';
    table[b'\\' as usize] = b'\\';
    table[b'/' as usize] = b'/';
    table[b'b' as usize] = 0x08;
    table[b'f' as usize] = 0x0c;
    table[b'n' as usize] = b'\n';
    table[b'r' as usize] = b'\r';
    table[b't' as usize] = b'\t';
    table
};

/// Decodes what follows a backslash into `out`, and returns its length.
#[inline(always)]
fn unescape(mut next: impl FnMut() -> Option<u8>, out: &mut [u8; 4]) -> Option<usize> {
    let letter = next()?;
    if let Some(&byte @ 1..) = SHORT_ESCAPES.get(usize::from(letter)) {
        out[0] = byte;
        return Some(1);
    }
    if letter != b'u' {
        return None;
    }
    let mut code = hex(&mut next)?;
    if (0xd800..0xdc00).contains(&code) {
        if (next()?, next()?) != (b'\\', b'u') {
            return None;
        }
        let low = hex(&mut next)?.checked_sub(0xdc00).filter(|&low| low < 0x400)?;
        code = 0x10000 + ((code - 0xd800) << 10) + low;
    }
    Some(char::from_u32(code)?.encode_utf8(out).len())
}

#[inline(always)]
fn hex(next: &mut impl FnMut() -> Option<u8>) -> Option<u32> {
    (0..4).try_fold(0, |code, _| Some(code << 4 | char::from(next()?).to_digit(16)?))
}
