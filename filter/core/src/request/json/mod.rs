//! A pull reader for JSON that builds nothing and holds one window of the body at a time.
//!
//! It reads all the UTF-8 that Python's `json` accepts. It also lets some invalid JSON through (control
//! characters, bad UTF-8, odd numbers and escapes), since nothing is refused on its word.

#[cfg(test)]
pub(crate) mod generate;
mod scan;
mod string;
#[cfg(test)]
mod tests;

pub(crate) use scan::plain_run;
pub(crate) use string::MAX_CHUNK;

use crate::request::body::{Body, Cursor, Unreadable};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Object,
    Array,
    String,
    /// A number, `true`, `false` or `null`.
    Scalar,
}

/// The start of a key, string or scalar: enough to compare it with the names we know.
#[derive(Clone, Copy)]
pub(crate) struct Short {
    bytes: [u8; Self::CAPACITY],
    len: usize,
}

impl Short {
    const CAPACITY: usize = 48;
    const EMPTY: Self = Self { bytes: [0; Self::CAPACITY], len: 0 };

    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }

    fn push(&mut self, byte: u8) {
        if let Some(slot) = self.bytes.get_mut(self.len) {
            *slot = byte;
            self.len += 1;
        }
    }
}

pub(crate) struct Reader<'a> {
    cursor: Cursor<'a>,
    buffer: [u8; MAX_CHUNK],
}

impl<'a> Reader<'a> {
    pub fn new(body: &'a dyn Body) -> Self {
        let mut cursor = Cursor::new(body);
        // Python's JSON parser, and so vLLM, accepts a byte order mark.
        if cursor.peek() == Some(0xef) {
            cursor.advance(3);
        }
        Self { cursor, buffer: [0; _] }
    }

    /// Where it is in the body. After [`Self::kind`], that is the start of the next value.
    pub fn offset(&self) -> usize {
        self.cursor.offset()
    }

    /// The kind of the next value.
    pub fn kind(&mut self) -> Result<Kind, Unreadable> {
        match self.token()? {
            b'{' => Ok(Kind::Object),
            b'[' => Ok(Kind::Array),
            b'"' => Ok(Kind::String),
            b'}' | b']' | b',' | b':' => Err(Unreadable),
            _ => Ok(Kind::Scalar),
        }
    }

    /// Calls `member` with each key of an object. It must read or skip the value.
    pub fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, &[u8]) -> Result<(), Unreadable>,
    ) -> Result<(), Unreadable> {
        self.sequence(b'{', b'}', |reader| {
            let key = reader.short_string()?;
            reader.expect(b':')?;
            member(reader, key.as_bytes())
        })
    }

    /// Calls `element` at each element of an array. It must read or skip it.
    pub fn array(
        &mut self,
        element: impl FnMut(&mut Self) -> Result<(), Unreadable>,
    ) -> Result<(), Unreadable> {
        self.sequence(b'[', b']', element)
    }

    /// Reads a string in its standard spelling, in chunks. The first has `size` bytes, and `chunk` returns the size of
    /// the next. Only the last can be shorter, so the chunks do not depend on how the string was escaped.
    pub fn text(&mut self, size: usize, chunk: impl FnMut(&[u8]) -> usize) -> Result<(), Unreadable> {
        self.expect(b'"')?;
        let mut chunks = string::Chunks::new(&mut self.buffer, size, chunk);
        string::spell(&mut self.cursor, |part| chunks.push(part)).map(|()| chunks.finish())
    }

    /// Decodes a string, and gives `byte` its first `most` bytes.
    pub fn decode(&mut self, mut most: usize, mut byte: impl FnMut(u8)) -> Result<(), Unreadable> {
        self.expect(b'"')?;
        string::spell(&mut self.cursor, |part| most -= string::decode(part).take(most).map(&mut byte).count())
    }

    pub fn short_string(&mut self) -> Result<Short, Unreadable> {
        if let Some(short) = self.plain_short_string()? {
            return Ok(short);
        }
        let mut short = Short::EMPTY;
        self.decode(Short::CAPACITY, |byte| short.push(byte)).map(|()| short)
    }

    /// Reads a string that has no escape and ends within the window, as nearly every key does. It leaves any other.
    fn plain_short_string(&mut self) -> Result<Option<Short>, Unreadable> {
        self.token()?;
        let [b'"', text @ ..] = self.cursor.rest() else { return Err(Unreadable) };
        let Some(bytes) = text.first_chunk() else { return Ok(None) };
        let len = plain_run(bytes);
        if bytes.get(len) != Some(&b'"') {
            return Ok(None);
        }
        let short = Short { bytes: *bytes, len };
        self.cursor.advance(len + 2);
        Ok(Some(short))
    }

    /// The text of a number, `true`, `false` or `null`.
    pub fn scalar(&mut self) -> Result<Short, Unreadable> {
        self.token()?;
        let mut short = Short::EMPTY;
        while let Some(byte @ (b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' | b'+' | b'-' | b'.')) =
            self.cursor.peek()
        {
            short.push(byte);
            self.cursor.advance(1);
        }
        if short.len == 0 { Err(Unreadable) } else { Ok(short) }
    }

    /// Passes over one value. It does not recurse, so nesting has no limit.
    pub fn skip(&mut self) -> Result<(), Unreadable> {
        let mut depth = 0_usize;
        loop {
            match self.token()? {
                b'"' => self.decode(0, drop)?,
                byte @ (b'{' | b'[' | b'}' | b']' | b',' | b':') => {
                    match byte {
                        b'{' | b'[' => depth += 1,
                        _ if depth == 0 => return Err(Unreadable),
                        b'}' | b']' => depth -= 1,
                        _ => {}
                    }
                    self.cursor.advance(1);
                }
                _ => drop(self.scalar()?),
            }
            if depth == 0 {
                return Ok(());
            }
        }
    }

    fn sequence(
        &mut self,
        open: u8,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Result<(), Unreadable>,
    ) -> Result<(), Unreadable> {
        self.expect(open)?;
        if self.token()? != close {
            item(self)?;
            while self.token()? == b',' {
                self.cursor.advance(1);
                item(self)?;
            }
        }
        self.expect(close)
    }

    fn expect(&mut self, byte: u8) -> Result<(), Unreadable> {
        if self.token()? != byte {
            return Err(Unreadable);
        }
        self.cursor.advance(1);
        Ok(())
    }

    /// Moves past whitespace, and returns the next byte without taking it.
    #[inline]
    fn token(&mut self) -> Result<u8, Unreadable> {
        loop {
            match self.cursor.peek().ok_or(Unreadable)? {
                b' ' | b'\n' | b'\r' | b'\t' => self.cursor.advance(1),
                byte => return Ok(byte),
            }
        }
    }
}
