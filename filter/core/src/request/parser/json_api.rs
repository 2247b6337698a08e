//! Reads a JSON request by a table of what its top-level keys mean.

use super::{Api, ModelPlace, Request};
use crate::request::body::{Body, Unreadable};
use crate::request::json::{Kind, Reader};
use crate::request::prompt::{Digest, Pieces, content};
use crate::response::{Format, id_hash};

/// Model names and ids are cut to this length.
pub(super) const MAX_NAME_BYTES: usize = 512;

#[derive(Clone, Copy)]
pub(super) enum Field {
    /// Keeps otherwise equal prompts apart in the engine's cache.
    Salt,
    Tools,
    /// Comes before the turns.
    System,
    /// Turns, text or token ids.
    Turns,
    /// One prompt, or a list of prompts that the engine runs apart.
    Batch,
    /// A prompt that is given as vectors, one for each token.
    Embeddings,
    /// Like `Turns`, but a plain string stands for one user turn.
    UserInput,
    /// Images or clips that are sent beside the prompt.
    Media,
    /// The model, which a rewrite may change.
    Model,
    /// A LoRA adapter that is named apart from the model.
    Adapter,
    /// An id, or an object with one.
    Session,
    /// The id of a stored response.
    Continues,
}

/// `stream`, `n`, the limits on output and the keys that name a session or a rank mean the same in every API, and are not
/// listed in `fields`.
pub(super) struct JsonApi {
    pub suffixes: &'static [&'static str],
    pub fields: &'static [(&'static str, Field)],
    pub streams_by_default: bool,
    /// The server looks for a data-parallel rank in the body alone.
    pub has_rank_in_body: bool,
    pub response: Format,
}

/// What most APIs have.
pub(super) const USUAL: JsonApi = JsonApi {
    suffixes: &[],
    fields: &[],
    streams_by_default: false,
    has_rank_in_body: false,
    response: Format::Json { stored: false },
};

impl Api for JsonApi {
    fn suffixes(&self) -> &'static [&'static str] {
        self.suffixes
    }

    fn read(&self, body: &dyn Body) -> Result<Request, Unreadable> {
        let (mut request, mut reader) = (Request::default(), Reader::new(body));
        request.stream = self.streams_by_default;
        reader.kind()?;
        let (first_member, mut has_members, mut has_model) = (reader.offset() + 1, false, false);
        reader.object(|reader, key| {
            has_members = true;
            // Ollama ignores the case of keys.
            if key.eq_ignore_ascii_case(b"model") {
                request.is_model_in_doubt |= has_model || key != b"model";
                has_model |= key == b"model";
            }
            match (key, reader.kind()?, self.fields.iter().find(|(name, _)| name.as_bytes() == key)) {
                (b"stream", Kind::Scalar, _) => reader.scalar().map(|value| {
                    request.stream = if value.as_bytes() == b"null" {
                        self.streams_by_default
                    } else {
                        value.as_bytes() == b"true"
                    }
                }),
                (b"routed_dp_rank", Kind::Scalar, _) => {
                    reader.scalar().map(|value| request.rank = number(value.as_bytes()))
                }
                (b"n", Kind::Scalar, _) => {
                    reader.scalar().map(|value| request.choices = count(value.as_bytes()))
                }
                (b"max_tokens" | b"max_completion_tokens" | b"max_output_tokens", Kind::Scalar, _) => {
                    reader.scalar().map(|value| {
                        request.max_output_tokens = request.max_output_tokens.max(count(value.as_bytes()))
                    })
                }
                (b"session_id", ..) => read_field(reader, key, Field::Session, &mut request),
                (b"prompt_cache_key", ..) => {
                    read_id(reader).map(|id| request.session = request.session.or(id))
                }
                (_, _, Some(&(_, field))) => read_field(reader, key, field, &mut request),
                _ => reader.skip(),
            }
        })?;
        if has_members && !has_model && self.fields.iter().any(|(_, field)| matches!(field, Field::Model)) {
            request.model_place = Some(ModelPlace::Missing(first_member));
        }
        if has_members && self.has_rank_in_body {
            request.rank_place = reader.offset().checked_sub(1);
        }
        Ok(request)
    }

    fn response(&self) -> Format {
        self.response
    }
}

fn number(digits: &[u8]) -> Option<u32> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn count(digits: &[u8]) -> u32 {
    number(digits).unwrap_or(0)
}

/// `None` if the next value is no string.
fn read_name(reader: &mut Reader) -> Result<Option<String>, Unreadable> {
    if reader.kind()? != Kind::String {
        return reader.skip().map(|()| None);
    }
    let mut name = Vec::new();
    reader.decode(MAX_NAME_BYTES, |byte| name.push(byte))?;
    Ok(Some(String::from_utf8_lossy(&name).into_owned()))
}

fn read_id(reader: &mut Reader) -> Result<Option<u64>, Unreadable> {
    let mut id = None;
    if reader.kind()? == Kind::Object {
        reader.object(
            |reader, key| if key == b"id" { read_name(reader).map(|name| id = name) } else { reader.skip() },
        )?;
    } else {
        id = read_name(reader)?;
    }
    Ok(id.and_then(|id| id_hash(id.as_bytes())))
}

fn read_field(
    reader: &mut Reader,
    key: &[u8],
    field: Field,
    request: &mut Request,
) -> Result<(), Unreadable> {
    match field {
        Field::Model => {
            let start = reader.offset();
            request.model = read_name(reader)?;
            request.model_place = Some(ModelPlace::Value(start..reader.offset()));
        }
        Field::Adapter => {
            request.adapter = read_name(reader)?;
            request
                .salt
                .add_member(key, Digest::of(request.adapter.as_deref().unwrap_or_default().as_bytes()));
        }
        Field::Session => request.session = read_id(reader)?.or(request.session),
        Field::Continues => request.continues = read_id(reader)?,
        Field::Salt => request.salt.add_member(key, Digest::read(reader, 0)?),
        Field::Tools => request.tools.push_digest(Digest::read(reader, 0)?),
        Field::Media => content::read_media_list(reader, &mut request.media)?,
        Field::Embeddings => request.media.push_digest(content::read_media(reader, 0)?),
        Field::System => {
            request.system = Pieces::default();
            content::read(reader, &mut request.system)?;
            if request.system.bytes() > 0 {
                request.system.end_turn(0, b"system");
            }
        }
        Field::Turns | Field::Batch | Field::UserInput => {
            let is_user_turn = matches!((field, reader.kind()?), (Field::UserInput, Kind::String));
            let mut turns = Pieces::default();
            let items = content::read_batch(reader, &mut turns)?;
            if is_user_turn {
                turns.end_turn(0, b"user");
            }
            // Of alternatives such as `text` and `input_ids`, clients often send the unused one as null.
            if turns.bytes() > 0 {
                request.turns = turns;
                request.batch = if matches!(field, Field::Batch) { items } else { 0 };
            }
        }
    }
    Ok(())
}
