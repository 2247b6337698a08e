//! Reads JSON strings. Nearly every byte of a prompt passes through here, and nowhere else.
//!
//! A prompt's text is not decoded. It is put in its standard spelling, with the one-letter escapes and no others.
//! Most clients send that already, so their bytes are hashed where they lie.

use std::ops::Range;

use super::scan::standard_run;
use crate::request::body::{Cursor, Unreadable};

/// The largest chunk that a caller can ask for.
pub(crate) const MAX_CHUNK: usize = 2048;

const HIGH_SURROGATES: Range<u32> = 0xd800..0xdc00;
const LOW_SURROGATES: Range<u32> = 0xdc00..0xe000;

/// Each one-letter escape of the standard spelling, and the byte that it stands for.
const ESCAPES: [(u8, u8); 7] =
    [(b'"', b'"'), (b'\\', b'\\'), (b'b', 0x08), (b'f', 0x0c), (b'n', b'\n'), (b'r', b'\r'), (b't', b'\t')];

/// Gives `out` the standard spelling in parts, from after the opening quote to after the closing one. No part ends
/// within an escape.
#[inline]
pub(super) fn spell(cursor: &mut Cursor, mut out: impl FnMut(&[u8])) -> Result<(), Unreadable> {
    loop {
        let rest = cursor.rest();
        if let Some(run @ [_, ..]) = rest.get(..standard_run(rest)) {
            let length = run.len();
            out(run);
            cursor.advance(length);
        }
        match cursor.byte()? {
            b'"' => return Ok(()),
            b'\\' => escape(cursor, &mut out)?,
            byte => out(&[byte]),
        }
    }
}

/// The bytes that a part from [`spell`] stands for.
pub(super) fn decode(part: &[u8]) -> impl Iterator<Item = u8> {
    let mut bytes = part.iter().copied();
    std::iter::from_fn(move || match bytes.next()? {
        b'\\' => {
            let letter = bytes.next()?;
            Some(ESCAPES.iter().find(|(known, _)| *known == letter).map_or(letter, |&(_, byte)| byte))
        }
        byte => Some(byte),
    })
}

/// Gives `out` what follows a backslash.
#[inline]
fn escape(cursor: &mut Cursor, out: &mut impl FnMut(&[u8])) -> Result<(), Unreadable> {
    match cursor.byte()? {
        b'u' => code_units(cursor, out),
        letter => one_letter(letter, out),
    }
}

#[inline]
fn one_letter(letter: u8, out: &mut impl FnMut(&[u8])) -> Result<(), Unreadable> {
    match letter {
        b'"' | b'\\' | b'b'..=b't' => out(&[b'\\', letter]),
        b'/' => out(b"/"),
        _ => return Err(Unreadable),
    }
    Ok(())
}

/// Reads what follows `\u`. Python accepts half of a surrogate pair, and JavaScript writes one for a cut emoji.
#[inline]
fn code_units(cursor: &mut Cursor, out: &mut impl FnMut(&[u8])) -> Result<(), Unreadable> {
    let mut code = hex(cursor).ok_or(Unreadable)?;
    while HIGH_SURROGATES.contains(&code) && cursor.peek() == Some(b'\\') {
        cursor.advance(1);
        let letter = cursor.byte()?;
        if letter != b'u' {
            character(code, out);
            return one_letter(letter, out);
        }
        let next = hex(cursor).ok_or(Unreadable)?;
        if LOW_SURROGATES.contains(&next) {
            code = 0x10000 + ((code - HIGH_SURROGATES.start) << 10) + (next - LOW_SURROGATES.start);
        } else {
            character(code, out);
            code = next;
        }
    }
    character(code, out);
    Ok(())
}

#[inline]
fn character(code: u32, out: &mut impl FnMut(&[u8])) {
    let character = char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER);
    let escape = || ESCAPES.iter().find(|&&(_, byte)| char::from(byte) == character);
    match character.is_ascii().then(escape).flatten() {
        Some(&(letter, _)) => out(&[b'\\', letter]),
        None => out(character.encode_utf8(&mut [0; 4]).as_bytes()),
    }
}

/// A table, because a jump between digits and letters would be mispredicted.
#[expect(clippy::indexing_slicing, reason = "evaluated by the compiler")]
static DIGITS: [u32; 256] = {
    let (mut table, mut byte) = ([u32::MAX; 256], 0);
    while byte < 128 {
        if let Some(digit) = (byte as u8 as char).to_digit(16) {
            table[byte] = digit;
        }
        byte += 1;
    }
    table
};

#[inline]
fn hex(cursor: &mut Cursor) -> Option<u32> {
    let code =
        (0..4).try_fold(0, |code: u32, _| Some(code << 4 | DIGITS.get(usize::from(cursor.byte().ok()?))?));
    code.filter(|&code| code <= 0xffff)
}

/// Cuts parts into chunks. It copies only a chunk that lies across two of them.
pub(super) struct Chunks<'a, F> {
    buffer: &'a mut [u8; MAX_CHUNK],
    filled: usize,
    size: usize,
    take: F,
}

impl<'a, F: FnMut(&[u8]) -> usize> Chunks<'a, F> {
    pub fn new(buffer: &'a mut [u8; MAX_CHUNK], size: usize, take: F) -> Self {
        Self { buffer, filled: 0, size: size.clamp(1, MAX_CHUNK), take }
    }

    #[inline]
    pub fn push(&mut self, mut bytes: &[u8]) {
        while let Some((head, rest)) = bytes.split_at_checked(self.size - self.filled) {
            let chunk = if self.filled == 0 {
                head
            } else {
                self.keep(head);
                self.buffer.get(..self.size).unwrap_or_default()
            };
            (self.size, self.filled, bytes) = ((self.take)(chunk).clamp(1, MAX_CHUNK), 0, rest);
        }
        self.keep(bytes);
    }

    pub fn finish(mut self) {
        if let Some(last @ [_, ..]) = self.buffer.get(..self.filled) {
            (self.take)(last);
        }
    }

    #[inline]
    fn keep(&mut self, bytes: &[u8]) {
        if let Some(room) = self.buffer.get_mut(self.filled..self.filled + bytes.len()) {
            room.copy_from_slice(bytes);
            self.filled += bytes.len();
        }
    }
}
