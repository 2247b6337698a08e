//! One hash for a whole JSON value, the same whatever its key order, whitespace or escapes.

use xxhash_rust::xxh3::xxh3_64;

use super::mix;
use crate::request::body::Unreadable;
use crate::request::json::{Kind, MAX_CHUNK, Reader};

/// Values nested deeper than this are passed over, which bounds the stack.
pub(super) const MAX_DEPTH: u32 = 48;

/// `null` and empty values have no bytes and change nothing: clients differ on whether they send them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Digest {
    pub hash: u64,
    /// About how long the value is as text.
    pub bytes: u32,
}

impl Digest {
    /// Reads the next value, which lies `depth` levels inside the prompt.
    pub fn read(reader: &mut Reader, depth: u32) -> Result<Self, Unreadable> {
        let mut digest = Self::default();
        match reader.kind()? {
            Kind::Object | Kind::Array if depth >= MAX_DEPTH => reader.skip()?,
            Kind::Object => reader.object(|reader, key| {
                digest.add_member(key, Self::read(reader, depth + 1)?);
                Ok(())
            })?,
            Kind::Array => {
                reader.array(|reader| Self::read(reader, depth + 1).map(|item| digest.append(item)))?
            }
            Kind::String => reader.text(MAX_CHUNK, |chunk| {
                digest.append(Self::of(chunk));
                MAX_CHUNK
            })?,
            Kind::Scalar => match reader.scalar()?.as_bytes() {
                b"null" => {}
                text => digest = Self::of(text),
            },
        }
        Ok(digest)
    }

    pub fn of(bytes: &[u8]) -> Self {
        Self { hash: xxh3_64(bytes), bytes: bytes.len() as u32 }
    }

    /// Members are summed, so their order does not matter.
    pub fn add_member(&mut self, key: &[u8], value: Self) {
        if value.bytes > 0 {
            self.hash = self.hash.wrapping_add(mix(xxh3_64(key), value.hash));
            // Quotes, a colon and a comma.
            self.bytes = self.bytes.saturating_add(value.bytes).saturating_add(key.len() as u32 + 6);
        }
    }

    /// Adds the members that were gathered in `others`.
    pub fn add_members(&mut self, others: Self) {
        self.hash = self.hash.wrapping_add(others.hash);
        self.bytes = self.bytes.saturating_add(others.bytes);
    }

    pub fn append(&mut self, next: Self) {
        self.hash = mix(self.hash, next.hash);
        self.bytes = self.bytes.saturating_add(next.bytes);
    }
}
