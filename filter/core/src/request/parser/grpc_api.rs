//! Reads the first message of a gRPC request by a table of what its fields mean.

use super::json_api::MAX_NAME_BYTES;
use super::{Api, Request};
use crate::request::body::{Body, Cursor, Unreadable};
use crate::request::json::MAX_CHUNK;
use crate::request::prompt::content::MEDIA_BYTES;
use crate::request::prompt::{Digest, Pieces};
use crate::response::{Format, ProtoTable, id_hash};

#[derive(Clone, Copy)]
pub(super) enum Field {
    Model,
    Adapter,
    Salt,
    Session,
    Stream,
    Text,
    /// Packed or not.
    Tokens,
    Media,
}

pub(super) struct GrpcApi {
    pub suffixes: &'static [&'static str],
    /// The method always streams.
    pub streams: bool,
    /// Each by the field numbers that lead to it.
    pub fields: &'static [(&'static [u64], Field)],
    pub usage: ProtoTable,
}

impl Api for GrpcApi {
    fn suffixes(&self) -> &'static [&'static str] {
        self.suffixes
    }

    fn read(&self, body: &dyn Body) -> Result<Request, Unreadable> {
        let mut cursor = Cursor::new(body);
        let is_compressed = cursor.byte()? != 0;
        let length = u32::from_be_bytes([cursor.byte()?, cursor.byte()?, cursor.byte()?, cursor.byte()?]);
        if is_compressed {
            return Err(Unreadable);
        }
        let mut request = Request { stream: self.streams, ..Request::default() };
        let end = end_of(&cursor, length.into(), usize::MAX)?;
        self.message(&mut cursor, end, &mut Vec::new(), &mut request)?;
        request.turns.end_tokens();
        Ok(request)
    }

    fn response(&self) -> Format {
        Format::Grpc(self.usage)
    }
}

impl GrpcApi {
    /// It recurses only into what the table lists, which bounds the stack.
    fn message(
        &self,
        cursor: &mut Cursor,
        end: usize,
        path: &mut Vec<u64>,
        request: &mut Request,
    ) -> Result<(), Unreadable> {
        while cursor.offset() < end {
            let tag = varint(cursor)?;
            path.push(tag >> 3);
            let field = self.fields.iter().find(|(known, _)| known == path).map(|&(_, field)| field);
            match (tag & 7, field) {
                (0, Some(Field::Stream)) => request.stream = varint(cursor)? != 0,
                (0, Some(Field::Tokens)) => request.turns.push_token(varint(cursor)? as u32),
                (0, _) => drop(varint(cursor)?),
                (1, _) => cursor.advance(8),
                (5, _) => cursor.advance(4),
                (2, _) => {
                    let length = varint(cursor)?;
                    let end = end_of(cursor, length, end)?;
                    match field {
                        Some(field) => read_field(cursor, end, field, request)?,
                        None if self.fields.iter().any(|(known, _)| known.starts_with(path)) => {
                            self.message(cursor, end, path, request)?
                        }
                        None => {}
                    }
                    cursor.advance(end.saturating_sub(cursor.offset()));
                }
                _ => return Err(Unreadable),
            }
            path.pop();
        }
        Ok(())
    }
}

fn read_field(
    cursor: &mut Cursor,
    end: usize,
    field: Field,
    request: &mut Request,
) -> Result<(), Unreadable> {
    let mut chunk = Vec::new();
    match field {
        Field::Tokens => {
            while cursor.offset() < end {
                request.turns.push_token(varint(cursor)? as u32);
            }
        }
        Field::Text => {
            let start = cursor.offset();
            while cursor.offset() < end {
                let offset = cursor.offset() - start;
                request.turns.push_chunk(offset, take(cursor, end, Pieces::chunk_size(offset), &mut chunk)?);
            }
        }
        Field::Media => {
            let mut digest = Digest::default();
            while cursor.offset() < end {
                digest.append(Digest::of(take(cursor, end, MAX_CHUNK, &mut chunk)?));
            }
            request.media.push_digest(Digest { bytes: MEDIA_BYTES, ..digest });
        }
        Field::Salt => {
            request.salt.add_member(b"salt", Digest::of(take(cursor, end, MAX_CHUNK, &mut chunk)?))
        }
        Field::Session => request.session = id_hash(take(cursor, end, MAX_NAME_BYTES, &mut chunk)?),
        Field::Model => {
            request.model =
                Some(String::from_utf8_lossy(take(cursor, end, MAX_NAME_BYTES, &mut chunk)?).into())
        }
        Field::Adapter => {
            let name = take(cursor, end, MAX_NAME_BYTES, &mut chunk)?;
            request.salt.add_member(b"adapter", Digest::of(name));
            request.adapter = Some(String::from_utf8_lossy(name).into());
        }
        Field::Stream => {}
    }
    Ok(())
}

/// Where a value of `length` bytes that starts here ends. On wasm32 a length can overflow an offset.
fn end_of(cursor: &Cursor, length: u64, limit: usize) -> Result<usize, Unreadable> {
    let end = usize::try_from(length).ok().and_then(|length| cursor.offset().checked_add(length));
    end.filter(|&end| end <= limit).ok_or(Unreadable)
}

/// Reads `most` bytes into `chunk`, or all that are left before `end`.
fn take<'a>(
    cursor: &mut Cursor,
    end: usize,
    most: usize,
    chunk: &'a mut Vec<u8>,
) -> Result<&'a [u8], Unreadable> {
    let wanted = most.min(end.saturating_sub(cursor.offset()));
    chunk.clear();
    while chunk.len() < wanted {
        let part = cursor.rest().chunks(wanted - chunk.len()).next().ok_or(Unreadable)?;
        chunk.extend_from_slice(part);
        let taken = part.len();
        cursor.advance(taken);
    }
    Ok(chunk)
}

#[inline]
fn varint(cursor: &mut Cursor) -> Result<u64, Unreadable> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = cursor.byte()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(Unreadable)
}
