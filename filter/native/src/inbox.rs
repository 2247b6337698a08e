//! What has come on the gRPC stream from the controller. Envoy gives a module only the HTTP/2 stream under it.

use std::collections::VecDeque;

use podpick_wire::stream::MAX_MESSAGE_BYTES;

/// gRPC status codes.
const UNIMPLEMENTED: u32 = 12;
const UNAVAILABLE: u32 = 14;
/// A flag for compression, and a length.
const PREFIX: usize = 5;

pub fn frame(message: &[u8]) -> Vec<u8> {
    [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat()
}

#[derive(Default)]
pub struct Inbox {
    /// `None` for one that was too large to keep.
    pub messages: VecDeque<Option<Vec<u8>>>,
    /// The gRPC status, once the stream has ended.
    pub closed: Option<u32>,
    prefix: Vec<u8>,
    /// The message that is arriving, and how many of its bytes have not.
    partial: Option<Vec<u8>>,
    missing: usize,
}

impl Inbox {
    pub fn push(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let has_prefix = self.prefix.len() == PREFIX;
            let wanted = if has_prefix { self.missing } else { PREFIX - self.prefix.len() };
            let (taken, rest) = bytes.split_at(wanted.min(bytes.len()));
            bytes = rest;
            if has_prefix {
                self.missing -= taken.len();
                if let Some(partial) = &mut self.partial {
                    partial.extend_from_slice(taken);
                }
            } else {
                self.prefix.extend_from_slice(taken);
                let &[_, a, b, c, d] = self.prefix.as_slice() else { continue };
                self.missing = u32::from_be_bytes([a, b, c, d]) as usize;
                self.partial = (self.missing <= MAX_MESSAGE_BYTES).then(|| Vec::with_capacity(self.missing));
            }
            if self.missing == 0 {
                self.prefix.clear();
                self.messages.push_back(self.partial.take());
            }
        }
    }

    /// Takes the response's headers or its trailers.
    pub fn read_status<'a>(&mut self, headers: impl Iterator<Item = [&'a [u8]; 2]>) {
        for header in headers {
            self.closed = match header {
                [b"grpc-status", code] => {
                    str::from_utf8(code).ok().and_then(|code| code.parse().ok()).or(Some(UNAVAILABLE))
                }
                [b":status", b"404"] => Some(UNIMPLEMENTED),
                [b":status", status] if status != b"200" => Some(UNAVAILABLE),
                _ => self.closed,
            };
        }
    }

    pub fn close(&mut self) {
        self.closed.get_or_insert(UNAVAILABLE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_the_same_wherever_the_bytes_are_cut_and_one_too_large_is_passed_over() {
        let large = frame(&vec![7; MAX_MESSAGE_BYTES + 1]);
        let small = [frame(b"first"), frame(b""), frame(b"last")].concat();
        for size in 1..=small.len() {
            let mut inbox = Inbox::default();
            inbox.push(&large);
            small.chunks(size).for_each(|chunk| inbox.push(chunk));
            assert_eq!(
                inbox.messages,
                [None, Some(b"first".to_vec()), Some(Vec::new()), Some(b"last".to_vec())]
            );
        }
    }
}
