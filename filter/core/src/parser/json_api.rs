//! Reads a JSON request by a table of what its top-level keys mean.

use super::{Api, Request};
use crate::body::{Body, Unreadable};
use crate::json::{Kind, MAX_CHUNK, Reader};
use crate::prompt::{Digest, Pieces, content};

/// Model names are cut to this length.
const MAX_MODEL_BYTES: usize = 512;

#[derive(Clone, Copy)]
pub(super) enum Field {
    /// Keeps otherwise equal prompts apart in the engine's cache.
    Salt,
    Tools,
    /// Comes before the turns.
    System,
    /// Turns, text or token ids.
    Turns,
    /// Like `Turns`, but a plain string stands for one user turn.
    UserInput,
    /// Images or clips that are sent beside the prompt.
    Media,
}

/// `model` and `stream` mean the same in every API, and are not listed in `fields`.
pub(super) struct JsonApi {
    pub suffixes: &'static [&'static str],
    pub fields: &'static [(&'static str, Field)],
}

impl Api for JsonApi {
    fn suffixes(&self) -> &'static [&'static str] {
        self.suffixes
    }

    fn read(&self, body: &dyn Body) -> Result<Request, Unreadable> {
        let mut request = Request::default();
        Reader::new(body).object(|reader, key| match (key, reader.kind()?) {
            (b"model", Kind::String) => read_model(reader, &mut request),
            (b"stream", Kind::Scalar) => {
                reader.scalar().map(|value| request.stream = value.as_bytes() == b"true")
            }
            _ => match self.fields.iter().find(|(name, _)| name.as_bytes() == key) {
                Some(&(_, field)) => read_field(reader, key, field, &mut request),
                None => reader.skip(),
            },
        })?;
        Ok(request)
    }
}

fn read_model(reader: &mut Reader, request: &mut Request) -> Result<(), Unreadable> {
    let mut name = None;
    reader.string(MAX_MODEL_BYTES, |chunk| {
        name.get_or_insert_with(|| String::from_utf8_lossy(chunk).into_owned());
        MAX_CHUNK
    })?;
    request.model = Some(name.unwrap_or_default());
    Ok(())
}

fn read_field(
    reader: &mut Reader,
    key: &[u8],
    field: Field,
    request: &mut Request,
) -> Result<(), Unreadable> {
    match field {
        Field::Salt => request.salt.add_member(key, Digest::read(reader, 0)?),
        Field::Tools => request.tools.push_digest(Digest::read(reader, 0)?),
        Field::Media => request.media.push_digest(content::read_media(reader, 0)?),
        Field::System => {
            request.system = Pieces::default();
            content::read(reader, &mut request.system)?;
            if request.system.bytes() > 0 {
                request.system.end_turn(0, b"system");
            }
        }
        Field::Turns | Field::UserInput => {
            let is_user_turn = matches!((field, reader.kind()?), (Field::UserInput, Kind::String));
            let mut turns = Pieces::default();
            content::read(reader, &mut turns)?;
            if is_user_turn {
                turns.end_turn(0, b"user");
            }
            // Of alternatives such as `text` and `input_ids`, clients often send the unused one as null.
            if turns.bytes() > 0 {
                request.turns = turns;
            }
        }
    }
    Ok(())
}
