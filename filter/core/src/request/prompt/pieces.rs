//! One part of a prompt (its tools, say, or its turns) as a list of hashed pieces.

use xxhash_rust::xxh3::xxh3_64;

use super::{Digest, mix};
use crate::request::json::MAX_CHUNK;

/// Pieces past this many are counted but not kept. It is enough for 32 MiB of text.
const MAX_PIECES: usize = 1 << 14;
/// A list starts with room for this many, which saves it from growing four times.
const USUAL_PIECES: usize = 64;
/// What a chat template adds to a turn, roughly.
const TURN_OVERHEAD_BYTES: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    /// The text ran out before the chunk was full.
    Open,
    Chunk,
    Turn,
    UserTurn,
}

#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub hash: u64,
    pub bytes: u32,
    pub end: End,
}

/// Some pieces in a row.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    pub(super) list: &'a [Piece],
    /// Their length, with that of any that were too many to keep.
    pub(super) bytes: u32,
}

#[derive(Default)]
pub(crate) struct Pieces {
    list: Vec<Piece>,
    bytes: u32,
    /// How many pieces belong to the system turns that it opens with.
    system_pieces: usize,
    /// Token ids that do not yet fill a chunk.
    tokens: Vec<u8>,
    /// The bytes of the current run of token ids that are already in `list`.
    token_offset: usize,
}

impl Pieces {
    /// The size of the chunk that starts at `offset` in a text: small at first, so that short prompts match.
    pub fn chunk_size(offset: usize) -> usize {
        (offset / 4).clamp(64, MAX_CHUNK).next_power_of_two()
    }

    pub fn whole(&self) -> Span<'_> {
        Span { list: &self.list, bytes: self.bytes }
    }

    /// The system turns that it opens with, and the rest.
    pub fn split_after_system(&self) -> (Span<'_>, Span<'_>) {
        let (system, rest) = self.list.split_at(self.system_pieces.min(self.list.len()));
        let bytes = system.iter().fold(0_u32, |sum, piece| sum.saturating_add(piece.bytes));
        (Span { list: system, bytes }, Span { list: rest, bytes: self.bytes.saturating_sub(bytes) })
    }

    pub fn bytes(&self) -> u32 {
        self.bytes
    }

    /// The place of the next piece, for [`Self::end_turn`] and [`Self::move_to`].
    pub fn mark(&self) -> usize {
        self.list.len()
    }

    /// Adds the chunk that starts at `offset` in a text.
    pub fn push_chunk(&mut self, offset: usize, chunk: &[u8]) {
        let end = if chunk.len() == Self::chunk_size(offset) { End::Chunk } else { End::Open };
        self.push(Piece { hash: xxh3_64(chunk), bytes: chunk.len() as u32, end });
    }

    pub fn push_digest(&mut self, digest: Digest) {
        if digest.bytes > 0 {
            self.push(Piece { hash: digest.hash, bytes: digest.bytes, end: End::Chunk });
        }
    }

    pub fn push_token(&mut self, id: u32) {
        self.tokens.extend_from_slice(&id.to_le_bytes());
        if self.tokens.len() == Self::chunk_size(self.token_offset) {
            self.flush_tokens();
        }
    }

    /// Ends a run of [`Self::push_token`].
    pub fn end_tokens(&mut self) {
        if !self.tokens.is_empty() {
            self.flush_tokens();
        }
        self.token_offset = 0;
    }

    /// Makes the pieces from `start` on a turn by `role`.
    pub fn end_turn(&mut self, start: usize, role: &[u8]) {
        if start == self.list.len() {
            self.push(Piece { hash: 0, bytes: 0, end: End::Turn });
        }
        let turn = self.list.get_mut(start..).unwrap_or_default();
        if let Some(first) = turn.first_mut() {
            first.hash = mix(xxh3_64(role), first.hash);
            first.bytes = first.bytes.saturating_add(TURN_OVERHEAD_BYTES);
        }
        if let Some(last) = turn.last_mut() {
            last.end = if role == b"user" { End::UserTurn } else { End::Turn };
        }
        if start == self.system_pieces && matches!(role, b"system" | b"developer") {
            self.system_pieces = self.list.len();
        }
        self.bytes = self.bytes.saturating_add(TURN_OVERHEAD_BYTES);
    }

    /// Moves the pieces from `from` on back to `to`, ahead of those in between.
    pub fn move_to(&mut self, from: usize, to: usize) {
        if let Some(pieces) = self.list.get_mut(to..)
            && let Some(passed) = from.checked_sub(to).filter(|&passed| passed <= pieces.len())
        {
            pieces.rotate_left(passed);
        }
    }

    fn flush_tokens(&mut self) {
        let mut tokens = std::mem::take(&mut self.tokens);
        self.push_chunk(self.token_offset, &tokens);
        self.token_offset += tokens.len();
        tokens.clear();
        self.tokens = tokens;
    }

    fn push(&mut self, piece: Piece) {
        self.bytes = self.bytes.saturating_add(piece.bytes);
        if self.list.is_empty() {
            self.list.reserve(USUAL_PIECES);
        }
        if self.list.len() < MAX_PIECES {
            self.list.push(piece);
        }
    }
}
