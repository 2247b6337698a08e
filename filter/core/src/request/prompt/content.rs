//! Reads what the JSON APIs put in a prompt: text, token ids, turns, content parts, and lists of them.

use super::digest::MAX_DEPTH;
use super::{BYTES_PER_TOKEN, Digest, Pieces};
use crate::request::body::Unreadable;
use crate::request::json::{Kind, Reader};

/// An image, clip or file costs the engine about this much, however long its encoding is.
pub(crate) const MEDIA_BYTES: u32 = 1024 * BYTES_PER_TOKEN;
/// Claude Code starts its system prompt with a part like this, and changes it on every request.
const VOLATILE_PART: &[u8] = b"x-anthropic-billing-header";

/// Appends the next value to `pieces`.
pub(crate) fn read(reader: &mut Reader, pieces: &mut Pieces) -> Result<(), Unreadable> {
    value(reader, pieces, 0)
}

/// Reads a value that the engine sees as one lump.
pub(crate) fn read_media(reader: &mut Reader, depth: u32) -> Result<Digest, Unreadable> {
    let digest = Digest::read(reader, depth)?;
    Ok(if digest.bytes == 0 { digest } else { Digest { bytes: MEDIA_BYTES, ..digest } })
}

/// Appends one image, clip or set of embeddings to `pieces`, or a list of them.
pub(crate) fn read_media_list(reader: &mut Reader, pieces: &mut Pieces) -> Result<(), Unreadable> {
    let mut read_one = |reader: &mut Reader| read_media(reader, 0).map(|digest| pieces.push_digest(digest));
    if reader.kind()? == Kind::Array { reader.array(read_one) } else { read_one(reader) }
}

/// Appends a prompt to `pieces`, or a list of prompts. Returns how many prompts the list had, or 0.
pub(crate) fn read_batch(reader: &mut Reader, pieces: &mut Pieces) -> Result<u32, Unreadable> {
    if reader.kind()? == Kind::Array { list(reader, pieces, 1) } else { read(reader, pieces).map(|()| 0) }
}

fn value(reader: &mut Reader, pieces: &mut Pieces, depth: u32) -> Result<(), Unreadable> {
    match reader.kind()? {
        Kind::String => text(reader, pieces, false),
        Kind::Array if depth < MAX_DEPTH => list(reader, pieces, depth + 1).map(drop),
        Kind::Object if depth < MAX_DEPTH => item(reader, pieces, depth + 1),
        _ => reader.skip(),
    }
}

fn text(reader: &mut Reader, pieces: &mut Pieces, is_part: bool) -> Result<(), Unreadable> {
    let (mut offset, mut volatile) = (0, false);
    reader.text(Pieces::chunk_size(0), |chunk| {
        volatile |= is_part && offset == 0 && chunk.starts_with(VOLATILE_PART);
        if !volatile {
            pieces.push_chunk(offset, chunk);
        }
        offset += chunk.len();
        Pieces::chunk_size(offset)
    })
}

/// Returns the number of items that were not token ids.
fn list(reader: &mut Reader, pieces: &mut Pieces, depth: u32) -> Result<u32, Unreadable> {
    let mut items = 0_u32;
    reader.array(|reader| {
        if reader.kind()? != Kind::Scalar {
            items = items.saturating_add(1);
            pieces.end_tokens();
            return value(reader, pieces, depth);
        }
        let digits = reader.scalar()?;
        let id = digits
            .as_bytes()
            .iter()
            .fold(0_u32, |id, digit| id.wrapping_mul(10).wrapping_add(u32::from(digit & 15)));
        pieces.push_token(id);
        Ok(())
    })?;
    pieces.end_tokens();
    Ok(items)
}

/// A turn or a content part: its `text`, then its `content`, then all else, such as tool calls.
fn item(reader: &mut Reader, pieces: &mut Pieces, depth: u32) -> Result<(), Unreadable> {
    let start = pieces.mark();
    let (mut role, mut rest, mut has_text) = (None, Digest::default(), false);
    let (mut media, mut uuid) = (Digest::default(), Digest::default());
    reader.object(|reader, key| {
        match (key, reader.kind()?) {
            (b"role", Kind::String) => role = Some(reader.short_string()?),
            (b"content", _) => value(reader, pieces, depth)?,
            (b"text", Kind::String) => {
                let from = pieces.mark();
                text(reader, pieces, true)?;
                // Moving takes time for all the pieces passed, so a key that is repeated must not do it again.
                if !std::mem::replace(&mut has_text, true) {
                    pieces.move_to(from, start);
                }
            }
            // `type` follows from the other keys. Clients move `cache_control` to the newest turn.
            (b"type" | b"cache_control", _) => reader.skip()?,
            (
                b"image_url" | b"image_embeds" | b"input_audio" | b"audio_url" | b"audio_embeds"
                | b"video_url" | b"video_embeds" | b"source" | b"file" | b"file_data" | b"data" | b"images",
                _,
            ) => media.add_member(key, read_media(reader, depth)?),
            (b"uuid", Kind::String) => uuid = read_media(reader, depth)?,
            _ => rest.add_member(key, Digest::read(reader, depth)?),
        }
        Ok(())
    })?;
    // vLLM knows media by its `uuid`, and a later request may send that alone.
    rest.add_members(if uuid.bytes > 0 && role.is_none() { uuid } else { media });
    pieces.push_digest(rest);
    if let Some(role) = role {
        pieces.end_turn(start, role.as_bytes());
    }
    Ok(())
}
