//! Request formats. A parser claims paths, and reads the bodies sent to them.

mod apis;
mod grpc_api;
mod json_api;
mod model_only;
mod multipart;
#[cfg(test)]
mod tests;

use std::ops::Range;

use podpick_wire::config::ParserName;
use podpick_wire::routing::PromptOrder;

pub use self::model_only::{may_name_model, read_model, read_shown_model};
use crate::request::body::{Body, Unreadable};
use crate::request::json::Reader;
use crate::request::prompt::{Digest, Pieces, Prompt, chain, mix};
use crate::request::url;
use crate::response::Format;

/// One kind of request, such as a chat completion.
pub trait Api: Sync {
    /// The last segments of the paths it is sent to, with a leading slash.
    fn suffixes(&self) -> &'static [&'static str];

    fn read(&self, body: &dyn Body) -> Result<Request, Unreadable>;

    fn response(&self) -> Format;
}

/// What a body says that bears on routing.
#[derive(Default)]
pub struct Request {
    pub model: Option<String>,
    /// A server could read another model in it than `model`, as when it has two.
    pub is_model_in_doubt: bool,
    pub stream: bool,
    /// Where the body has its model, or could have one. `None` if it cannot be rewritten.
    pub model_place: Option<ModelPlace>,
    /// A LoRA adapter that is named apart from the model.
    pub adapter: Option<String>,
    /// The hash of the session that it names.
    pub session: Option<u64>,
    /// The hash of the id of the stored response that it continues.
    pub continues: Option<u64>,
    /// How many prompts it has, if it has a list of them.
    pub batch: u32,
    /// How many answers it wants to each prompt, if it says.
    pub choices: u32,
    /// The most output that it asks for, if it says.
    pub max_output_tokens: u32,
    /// The data-parallel rank that it asks for.
    pub rank: Option<u32>,
    /// Where a member that names a rank can go, on an API that ignores the header for that.
    pub rank_place: Option<usize>,
    /// Settings that keep otherwise equal prompts apart in the engine's cache.
    salt: Digest,
    tools: Pieces,
    system: Pieces,
    turns: Pieces,
    media: Pieces,
}

/// A place in a body.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ModelPlace {
    /// A JSON value, with its quotes.
    Value(Range<usize>),
    /// There is no model, and a JSON member can go in at this offset, ahead of the others.
    Missing(usize),
    /// The content of a part of a multipart form.
    FormPart(Range<usize>),
    /// A value in a URL-encoded form.
    UrlEncoded(Range<usize>),
}

impl ModelPlace {
    /// The bytes to replace so that the body names `model`, and what to put there.
    pub fn edit(&self, model: &str) -> (Range<usize>, String) {
        let quoted = || serde_json::Value::from(model).to_string();
        match self {
            Self::Value(part) => (part.clone(), quoted()),
            Self::Missing(at) => (*at..*at, format!("\"model\":{},", quoted())),
            Self::FormPart(part) => (part.clone(), model.to_owned()),
            Self::UrlEncoded(part) => (part.clone(), url::escape(model)),
        }
    }
}

impl Request {
    /// The prompt as the engine caches it when it is sent for `model`.
    pub fn prompt(&self, hash_key: u64, model: &str, order: PromptOrder) -> Prompt {
        let seed = mix(mix(hash_key, Digest::of(model.as_bytes()).hash), self.salt.hash);
        let (tools, system, media) = (self.tools.whole(), self.system.whole(), self.media.whole());
        let (system_turns, other_turns) = self.turns.split_after_system();
        match order {
            PromptOrder::ToolsFirst => chain(seed, &[tools, system, system_turns, other_turns, media]),
            PromptOrder::SystemFirst => chain(seed, &[system, system_turns, tools, other_turns, media]),
        }
    }
}

pub(super) fn apis(parser: ParserName) -> &'static [&'static dyn Api] {
    match parser {
        ParserName::Openai => apis::OPENAI,
        ParserName::Anthropic => apis::ANTHROPIC,
        ParserName::Ollama => apis::OLLAMA,
        ParserName::Sglang => apis::SGLANG,
        ParserName::VllmGrpc => apis::VLLM_GRPC,
        ParserName::Passthrough => &[],
    }
}

/// The path that a body, or the start of one, was most likely sent to. Anthropic's messages read well enough as a chat.
pub fn guess_path(body: &dyn Body) -> &'static str {
    let mut path = "/v1/chat/completions";
    let _ = Reader::new(body).object(|reader, key| {
        match key {
            b"prompt" => path = "/v1/completions",
            b"input" => path = "/v1/responses",
            _ => {}
        }
        reader.skip()
    });
    path
}

/// The API with the longest suffix that the URL's path ends in.
pub fn select(parsers: &[ParserName], url: &url::Url) -> Option<&'static dyn Api> {
    let apis = parsers.iter().flat_map(|&parser| apis(parser));
    apis.flat_map(|&api| api.suffixes().iter().map(move |suffix| (api, suffix)))
        .filter(|(_, suffix)| url.path().ends_with(**suffix))
        .max_by_key(|(_, suffix)| suffix.len())
        .map(|(api, _)| api)
}
