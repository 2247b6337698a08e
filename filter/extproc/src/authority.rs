//! Lets an HTTP/2 server take calls from Istio.
//!
//! Envoy sends its cluster's name as the `:authority`, and Istio's names have `|` in them. The h2 crate resets such a
//! stream, and has no setting for it. So each `|` there is made a `+` before h2 reads it.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, BytesMut};
use loona_hpack::{Decoder, Encoder};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::hpack::leaves_table_alone;

const PREFACE_BYTES: usize = 24;
const FRAME_HEAD_BYTES: usize = 9;
const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;
const PRIORITY_BYTES: usize = 5;
/// These are a gRPC call's own headers, and not those of the request that it is about. This many fit one frame.
const MAX_HEADER_BYTES: usize = 12 << 10;
/// HPACK's own allowance for each header, which bounds their number too.
const HEADER_OVERHEAD: usize = 32;
/// The size of HPACK's table, which h2 leaves at its default.
const TABLE_BYTES: usize = 4096;

/// A server's connection, whose incoming headers are repaired.
pub struct Repaired<Io> {
    io: Io,
    frames: Frames,
}

impl<Io> Repaired<Io> {
    pub fn new(io: Io) -> Self {
        Self { io, frames: Frames::new() }
    }
}

/// Follows the frames of a connection, and passes all but those of headers on as they are.
struct Frames {
    input: BytesMut,
    output: BytesMut,
    /// This many of the next bytes are passed on.
    passing: usize,
    /// The headers so far, and whether they end their stream.
    block: Vec<u8>,
    ends_stream: bool,
    decoder: Decoder<'static>,
    encoder: Encoder<'static>,
    /// The latest block, unless it has changed either table.
    repeatable: Option<Repair>,
}

/// A gateway's calls mostly have the same headers. The decoder builds a Huffman table for each string, which costs
/// more than the pick does.
struct Repair {
    received: Vec<u8>,
    repaired: Vec<u8>,
}

impl Frames {
    fn new() -> Self {
        let mut decoder = Decoder::new();
        decoder.set_max_allowed_table_size(TABLE_BYTES);
        Self {
            input: BytesMut::new(),
            output: BytesMut::new(),
            passing: PREFACE_BYTES,
            block: Vec::new(),
            ends_stream: false,
            decoder,
            encoder: Encoder::new(),
            repeatable: None,
        }
    }

    /// Moves what it can from `input` to `output`.
    fn advance(&mut self) -> io::Result<()> {
        loop {
            let passed = self.input.split_to(self.passing.min(self.input.len()));
            self.passing -= passed.len();
            self.output.unsplit(passed);
            let Some(mut head) = self.input.get(..FRAME_HEAD_BYTES) else { return Ok(()) };
            let (length, kind, flags, stream) =
                (head.get_uint(3) as usize, head.get_u8(), head.get_u8(), head.get_u32());
            if kind != HEADERS && kind != CONTINUATION {
                self.passing = FRAME_HEAD_BYTES + length;
                continue;
            }
            if self.block.len() + length > MAX_HEADER_BYTES {
                return Err(io::Error::other("the headers are too large"));
            }
            if self.input.len() < FRAME_HEAD_BYTES + length {
                return Ok(());
            }
            let payload = self.input.split_to(FRAME_HEAD_BYTES + length).split_off(FRAME_HEAD_BYTES);
            if kind == HEADERS {
                self.ends_stream = flags & END_STREAM != 0;
                self.block.extend(
                    fragment(&payload, flags).ok_or_else(|| io::Error::other("a frame is too short"))?,
                );
            } else {
                self.block.extend(payload);
            }
            if flags & END_HEADERS != 0 {
                self.pass_block_on(stream)?;
            }
        }
    }

    fn pass_block_on(&mut self, stream: u32) -> io::Result<()> {
        let received = std::mem::take(&mut self.block);
        let repaired = match self.repeatable.take() {
            Some(last) if last.received == received => last.repaired,
            _ => self.repair(&received)?,
        };
        self.output.put_uint(repaired.len() as u64, 3);
        self.output.put_u8(HEADERS);
        self.output.put_u8(if self.ends_stream { END_HEADERS | END_STREAM } else { END_HEADERS });
        self.output.put_u32(stream);
        self.output.put_slice(&repaired);
        if leaves_table_alone(&received) && leaves_table_alone(&repaired) {
            self.repeatable = Some(Repair { received, repaired });
        }
        Ok(())
    }

    fn repair(&mut self, block: &[u8]) -> io::Result<Vec<u8>> {
        let (mut headers, mut size) = (Vec::new(), 0);
        let decoded = self.decoder.decode_with_cb(block, |name, value| {
            size += name.len() + value.len() + HEADER_OVERHEAD;
            if size <= MAX_HEADER_BYTES {
                let is_authority = *name == *b":authority";
                let value = value.iter().map(|&byte| if is_authority && byte == b'|' { b'+' } else { byte });
                headers.push((name.into_owned(), value.collect::<Vec<_>>()));
            }
        });
        if decoded.is_err() || size > MAX_HEADER_BYTES {
            return Err(io::Error::other("the headers are corrupt or too large"));
        }
        Ok(self.encoder.encode(headers.iter().map(|(name, value)| (name.as_slice(), value.as_slice()))))
    }
}

/// The payload of a HEADERS frame, without its padding and priority.
fn fragment(mut payload: &[u8], flags: u8) -> Option<&[u8]> {
    if flags & PADDED != 0 {
        let (&padding, rest) = payload.split_first()?;
        payload = rest.get(..rest.len().checked_sub(padding.into())?)?;
    }
    if flags & PRIORITY != 0 { payload.get(PRIORITY_BYTES..) } else { Some(payload) }
}

impl<Io: AsyncRead + Unpin> AsyncRead for Repaired<Io> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let Self { io, frames } = self.get_mut();
        while frames.output.is_empty() {
            // The caller's own buffer is borrowed to read into.
            let start = buffer.filled().len();
            ready!(Pin::new(&mut *io).poll_read(context, buffer))?;
            let read = buffer.filled().get(start..).unwrap_or_default();
            if frames.passing >= read.len() {
                frames.passing -= read.len();
                return Poll::Ready(Ok(()));
            }
            frames.input.extend_from_slice(read);
            buffer.set_filled(start);
            frames.advance()?;
        }
        buffer.put_slice(&frames.output.split_to(buffer.remaining().min(frames.output.len())));
        Poll::Ready(Ok(()))
    }
}

impl<Io: AsyncWrite + Unpin> AsyncWrite for Repaired<Io> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, 1], payload].concat()
    }

    fn block(authority: &str) -> Vec<u8> {
        Encoder::new().encode([(&b":authority"[..], authority.as_bytes()), (b"other", b"a|b")])
    }

    #[test]
    fn only_the_authority_changes_however_the_frames_are_padded_split_and_cut() {
        let (preface, data, sent) =
            (vec![b'|'; PREFACE_BYTES], frame(0, 0, b"|||"), block("outbound|9002||a"));
        let first = frame(HEADERS, PADDED | PRIORITY, &[&[2, 0, 0, 0, 0, 0], &sent[..7], &[0, 0]].concat());
        let input = [&preface[..], &first, &frame(CONTINUATION, END_HEADERS, &sent[7..]), &data].concat();
        let expected = [preface, frame(HEADERS, END_HEADERS, &block("outbound+9002++a")), data].concat();
        for size in 1..input.len() {
            let mut frames = Frames::new();
            for chunk in input.chunks(size) {
                frames.input.extend_from_slice(chunk);
                frames.advance().unwrap();
            }
            assert_eq!(frames.output, expected, "in chunks of {size}");
        }
    }

    #[test]
    fn a_block_that_comes_again_is_read_by_the_table_as_it_is_by_then() {
        let (add_a, add_b, newest, second_newest) =
            (&b"\x40\x01a\x01x"[..], &b"\x40\x01b\x01y"[..], &b"\xbe"[..], &b"\xbf"[..]);
        let (mut frames, mut sent, mut passed) =
            (Frames { passing: 0, ..Frames::new() }, Decoder::new(), Decoder::new());
        for block in [add_a, newest, newest, add_b, newest, newest, add_a, add_a, second_newest] {
            frames.input.extend(frame(HEADERS, END_HEADERS, block));
            frames.advance().unwrap();
            let output = frames.output.split();
            assert_eq!(passed.decode(&output[FRAME_HEAD_BYTES..]).unwrap(), sent.decode(block).unwrap());
        }
    }

    #[test]
    fn damaged_headers_end_the_connection_or_pass_and_never_panic() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let mut refused = 0;
        for _ in 0..2000 {
            let mut payload = block("outbound|9002||a");
            let place = rng.usize(..payload.len());
            payload[place] = rng.u8(..);
            let mut frames = Frames { passing: 0, ..Frames::new() };
            frames.input.extend(frame(HEADERS, rng.u8(..) | END_HEADERS, &payload));
            refused += usize::from(frames.advance().is_err());
        }
        assert!((1..2000).contains(&refused));
    }
}
