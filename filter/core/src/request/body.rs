//! A request body, read a window at a time.

use std::borrow::Cow;
use std::io::{self, Read};

use flate2::read::{MultiGzDecoder, ZlibDecoder};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

/// Wasm memory never shrinks, so a body is read in windows of this size.
pub const WINDOW: usize = 64 << 10;

/// A compressed body may grow to this many times its size. Prompts grow three to ten times.
const MAX_RATIO: usize = 16;
/// It may grow by this much besides, since a short prompt that repeats itself costs little to read.
const FREE_GROWTH: usize = 256 << 10;
/// Clients send one. Each costs a new decoder, however few bytes it has.
const MAX_ZSTD_FRAMES: usize = 64;

pub trait Body {
    /// Some of the bytes from `start` on. Empty only at the end of the body.
    fn window(&self, start: usize) -> Cow<'_, [u8]>;
}

impl Body for &[u8] {
    fn window(&self, start: usize) -> Cow<'_, [u8]> {
        Cow::Borrowed(self.get(start..).unwrap_or_default())
    }
}

/// The body is not in the format that its path promises. That is for the model server to judge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unreadable;

/// Why a compressed body could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undecodable {
    UnknownEncoding,
    Corrupt,
    TooLarge,
}

/// The most that a body of `size` bytes may inflate to. A client must not buy more of a worker's time than it sends bytes for.
pub fn inflation_cap(size: usize) -> usize {
    size.saturating_mul(MAX_RATIO).saturating_add(FREE_GROWTH)
}

/// The whole of a body with this `content-encoding`, if that is at most `cap` bytes.
pub fn decompress(body: &dyn Body, encoding: &str, cap: usize) -> Result<Vec<u8>, Undecodable> {
    let decoder: Box<dyn Read> = match encoding {
        "gzip" | "x-gzip" => Box::new(MultiGzDecoder::new(Cursor::new(body))),
        "deflate" => Box::new(ZlibDecoder::new(Cursor::new(body))),
        "zstd" => return decompress_zstd(Cursor::new(body), cap),
        _ => return Err(Undecodable::UnknownEncoding),
    };
    let mut plain = Vec::new();
    decoder.take(cap as u64 + 1).read_to_end(&mut plain).map_err(|_| Undecodable::Corrupt)?;
    if plain.len() > cap { Err(Undecodable::TooLarge) } else { Ok(plain) }
}

/// As a reader, the decoder would fill a window of the client's choosing before it gave up a byte to be counted.
fn decompress_zstd(mut source: Cursor, cap: usize) -> Result<Vec<u8>, Undecodable> {
    let mut plain = Vec::new();
    for _ in 0..MAX_ZSTD_FRAMES {
        let mut frame = FrameDecoder::new();
        frame.init(&mut source).map_err(|_| Undecodable::Corrupt)?;
        let past_the_cap = BlockDecodingStrategy::UptoBytes(cap.saturating_sub(plain.len()) + 1);
        let is_whole = frame.decode_blocks(&mut source, past_the_cap).map_err(|_| Undecodable::Corrupt)?;
        if !is_whole || plain.len() + frame.can_collect() > cap {
            return Err(Undecodable::TooLarge);
        }
        frame.collect_to_writer(&mut plain).map_err(|_| Undecodable::Corrupt)?;
        if source.peek().is_none() {
            return Ok(plain);
        }
    }
    Err(Undecodable::Corrupt)
}

pub(crate) fn to_vec(body: &dyn Body) -> Vec<u8> {
    let mut bytes = Vec::new();
    // A cursor's reads cannot fail.
    let _ = Cursor::new(body).read_to_end(&mut bytes);
    bytes
}

/// A position in a [`Body`] that only moves forward.
pub(crate) struct Cursor<'a> {
    body: &'a dyn Body,
    window: Cow<'a, [u8]>,
    window_start: usize,
    at: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(body: &'a dyn Body) -> Self {
        Self { body, window: Cow::Borrowed(&[]), window_start: 0, at: 0 }
    }

    pub fn offset(&self) -> usize {
        self.window_start.saturating_add(self.at)
    }

    /// The bytes at hand. Empty only at the end of the body.
    #[inline]
    pub fn rest(&mut self) -> &[u8] {
        if self.at >= self.window.len() {
            self.refill();
        }
        self.window.get(self.at..).unwrap_or_default()
    }

    #[inline]
    pub fn advance(&mut self, count: usize) {
        self.at = self.at.saturating_add(count);
    }

    #[inline]
    pub fn peek(&mut self) -> Option<u8> {
        self.rest().first().copied()
    }

    #[inline]
    pub fn byte(&mut self) -> Result<u8, Unreadable> {
        let byte = self.peek().ok_or(Unreadable)?;
        self.at += 1;
        Ok(byte)
    }

    #[cold]
    fn refill(&mut self) {
        self.window_start = self.offset();
        self.at = 0;
        // Freed first, so that the next window lands in the same, still cached, memory.
        self.window = Cow::Borrowed(&[]);
        self.window = self.body.window(self.window_start);
    }
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.rest().read(buffer)?;
        self.advance(count);
        Ok(count)
    }
}

/// A body cut into windows of one size.
#[cfg(test)]
pub(crate) struct Windowed<'a>(pub &'a [u8], pub usize);

#[cfg(test)]
impl Body for Windowed<'_> {
    fn window(&self, start: usize) -> Cow<'_, [u8]> {
        Cow::Owned(self.0.iter().skip(start).take(self.1).copied().collect())
    }
}

#[cfg(test)]
mod tests {
    use ruzstd::encoding::{CompressionLevel, compress_to_vec};

    use super::*;
    use crate::portable_test;

    fn zstd(plain: &[u8]) -> Vec<u8> {
        compress_to_vec(plain, CompressionLevel::Fastest)
    }

    #[portable_test]
    fn zstd_frames_are_read_up_to_the_cap() {
        let frames = [zstd(b"one "), zstd(b"two")].concat();
        assert_eq!(decompress(&Windowed(&frames, 3), "zstd", 7), Ok(b"one two".to_vec()));
        assert_eq!(decompress(&frames.as_slice(), "zstd", 6), Err(Undecodable::TooLarge));
        assert_eq!(decompress(&&frames[..frames.len() - 1], "zstd", 7), Err(Undecodable::Corrupt));
    }

    #[portable_test]
    fn a_zstd_bomb_is_given_up_at_the_cap_whatever_its_window() {
        // A window of 64 MiB, ten blocks that repeat one byte 128 Ki times, and then no end.
        let bomb = [&b"\x28\xb5\x2f\xfd\x00\x80"[..], &b"\x02\x00\x10x".repeat(10)].concat();
        assert_eq!(decompress(&bomb.as_slice(), "zstd", 1 << 20), Err(Undecodable::TooLarge));
    }

    #[portable_test]
    fn damaged_zstd_never_gives_more_than_the_cap() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let whole = zstd(Vec::from_iter((0..500).map(|n| (n * n % 97).to_string())).join(" ").as_bytes());
        for _ in 0..2000 {
            let mut damaged = whole.clone();
            damaged[rng.usize(4..whole.len())] = rng.u8(..);
            assert!(decompress(&damaged.as_slice(), "zstd", 2000).unwrap_or_default().len() <= 2000);
        }
    }
}
