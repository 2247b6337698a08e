//! A prompt as the Router sees it: a chain of block hashes, and no text.
//!
//! Parsers turn each part of a request into [`Pieces`], in whatever order the body has them. [`chain`]
//! then joins the parts in the order in which the engine would.

pub(crate) mod content;
mod digest;
mod pieces;

pub(crate) use digest::Digest;
pub(crate) use pieces::Pieces;
use pieces::{End, Span};

pub use crate::shared::Prompt;

/// Text is about this many bytes to a token, and a token id is counted as this many.
pub const BYTES_PER_TOKEN: u32 = 4;

impl Prompt {
    /// A prompt of which only the size is known.
    pub fn opaque(bytes: usize) -> Self {
        Self { bytes: u32::try_from(bytes).unwrap_or(u32::MAX), ..Self::default() }
    }

    /// For a prompt that another process has hashed. If its blocks make no sense, only its size is kept.
    pub fn check(&mut self) {
        if self.hashes.len() != self.ends.len() || !self.ends.is_sorted() {
            *self = Self::opaque(self.bytes as usize);
        }
    }
}

/// Without a user turn to tell conversations apart, they are told apart by this many leading bytes.
const CONVERSATION_BYTES: u32 = 4096;
/// A block is at least this fraction of what comes before it, so a match falls short by under 1%.
const BLOCK_DIVISOR: u32 = 128;
/// Early in a prompt, blocks grow by this larger fraction, or a short prompt would have hundreds of them.
const EARLY_BLOCK_DIVISOR: u32 = 16;
/// The early growth stops at this size, which is a few milliseconds of prefill.
const EARLY_BLOCK_BYTES: u32 = 2048;

/// Joins `parts` into blocks. A block ends by what comes before it alone, so a prompt's blocks are also
/// the first blocks of every prompt that extends it.
pub(crate) fn chain(seed: u64, parts: &[Span]) -> Prompt {
    let count = parts.iter().map(|part| part.list.len()).sum::<usize>().min(1024);
    let mut prompt =
        Prompt { hashes: Vec::with_capacity(count), ends: Vec::with_capacity(count), ..Prompt::default() };
    let (mut hash, mut position, mut block_start) = (seed, 0_u32, 0);
    let mut after_first_user_turn = None;
    for part in parts {
        for piece in part.list {
            hash = mix(hash, piece.hash);
            position = position.saturating_add(piece.bytes);
            if piece.end == End::UserTurn {
                after_first_user_turn.get_or_insert((hash, position));
            }
            // Blocks grow with the prompt, which bounds their number. They end sooner at a turn's end,
            // because that is where the next request of a conversation stops matching.
            let shortest = match piece.end {
                End::Open => u32::MAX,
                End::Chunk => (block_start / EARLY_BLOCK_DIVISOR)
                    .min(EARLY_BLOCK_BYTES)
                    .max(block_start / BLOCK_DIVISOR),
                End::Turn | End::UserTurn => block_start / BLOCK_DIVISOR,
            };
            if position - block_start >= shortest.max(1) {
                prompt.hashes.push(hash);
                prompt.ends.push(position);
                block_start = position;
            }
        }
        prompt.bytes = prompt.bytes.saturating_add(part.bytes);
    }
    if position > block_start {
        prompt.hashes.push(hash);
        prompt.ends.push(position);
        prompt.open_ended = true;
    }
    let leading = prompt.ends.partition_point(|&end| end < CONVERSATION_BYTES);
    let block = prompt.hashes.iter().copied().zip(prompt.ends.iter().copied()).take(leading + 1).next_back();
    if let Some((hash, bytes)) = after_first_user_turn.or(block) {
        prompt.conversation = Some(hash);
        prompt.conversation_bytes = bytes;
    }
    prompt
}

/// Combines two hashes. Their order matters.
pub fn mix(first: u64, second: u64) -> u64 {
    let mut hash = (first.rotate_left(23) ^ second).wrapping_add(0x9e37_79b9_7f4a_7c15);
    hash = (hash ^ (hash >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    hash = (hash ^ (hash >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    hash ^ (hash >> 32)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::portable_test;

    #[portable_test]
    fn blocks_that_make_no_sense_are_dropped() {
        let sound = Prompt { hashes: vec![1, 2], ends: vec![64, 128], bytes: 130, ..Prompt::default() };
        for (ends, expected) in [
            (vec![64, 128], sound.clone()),
            (vec![128, 64], Prompt::opaque(130)),
            (vec![64], Prompt::opaque(130)),
        ] {
            let mut prompt = Prompt { ends, ..sound.clone() };
            prompt.check();
            assert_eq!(prompt, expected);
        }
    }
}
