//! Reads what the JSON APIs put in a prompt: text, token ids, turns, content parts, and lists of them.

use super::digest::MAX_DEPTH;
use super::{BYTES_PER_TOKEN, Digest, Pieces};
use crate::body::Unreadable;
use crate::json::{Kind, Reader};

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

fn value(reader: &mut Reader, pieces: &mut Pieces, depth: u32) -> Result<(), Unreadable> {
    match reader.kind()? {
        Kind::String => text(reader, pieces, false),
        Kind::Array if depth < MAX_DEPTH => list(reader, pieces, depth + 1),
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

fn list(reader: &mut Reader, pieces: &mut Pieces, depth: u32) -> Result<(), Unreadable> {
    reader.array(|reader| {
        if reader.kind()? != Kind::Scalar {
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
    Ok(())
}

/// A turn or a content part: its `text`, then its `content`, then all else, such as tool calls.
fn item(reader: &mut Reader, pieces: &mut Pieces, depth: u32) -> Result<(), Unreadable> {
    let start = pieces.mark();
    let (mut role, mut rest) = (None, Digest::default());
    reader.object(|reader, key| {
        match (key, reader.kind()?) {
            (b"role", Kind::String) => role = Some(reader.short_string()?),
            (b"content", _) => value(reader, pieces, depth)?,
            (b"text", Kind::String) => {
                let from = pieces.mark();
                text(reader, pieces, true)?;
                pieces.move_to(from, start);
            }
            // `type` follows from the other keys. Clients move `cache_control` to the newest turn.
            (b"type" | b"cache_control", _) => reader.skip()?,
            (
                b"image_url" | b"image_embeds" | b"input_audio" | b"audio_url" | b"video_url" | b"source"
                | b"file" | b"file_data",
                _,
            ) => rest.add_member(key, read_media(reader, depth)?),
            _ => rest.add_member(key, Digest::read(reader, depth)?),
        }
        Ok(())
    })?;
    pieces.push_digest(rest);
    if let Some(role) = role {
        pieces.end_turn(start, role.as_bytes());
    }
    Ok(())
}
