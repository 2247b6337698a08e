//! What the targets share. An input's first byte chooses the API, and its second where the rest is cut.

use std::borrow::Cow;

use podpick_core::request::body::Body;
use podpick_core::request::parser::{Api, select};
use podpick_core::request::prompt::Prompt;
use podpick_core::request::url::Url;
use podpick_wire::config::ParserName::{Anthropic, Openai, Sglang, VllmGrpc};

pub const JSON: [&str; 8] = [
    "/chat/completions",
    "/completions",
    "/responses",
    "/embeddings",
    "/rerank",
    "/score",
    "/messages",
    "/generate",
];
pub const GRPC: [&str; 4] = [
    "/vllm.grpc.engine.VllmEngine/Generate",
    "/vllm.grpc.engine.VllmEngine/Embed",
    "/vllm.Inference/GenerateStream",
    "/vllm.Inference/Generate",
];

pub fn api(paths: &[&str], choice: u8) -> &'static dyn Api {
    select(
        &[Openai, Anthropic, Sglang, VllmGrpc],
        &Url::new(paths[usize::from(choice) % paths.len()].as_bytes()),
    )
    .unwrap()
}

struct Windows<'a>(&'a [u8], usize);

impl Body for Windows<'_> {
    fn window(&self, start: usize) -> Cow<'_, [u8]> {
        Cow::Borrowed(self.0.get(start..).and_then(|rest| rest.chunks(self.1).next()).unwrap_or_default())
    }
}

/// Reads a request whole and in windows, and checks that both give the same.
pub fn read_request(api: &dyn Api, body: &[u8], cut: u8) -> Option<Prompt> {
    let read = |size| {
        let request = api.read(&Windows(body, size)).ok()?;
        Some((
            request.prompt(1, "model", Default::default()),
            request.model,
            request.model_place,
            request.stream,
            request.session,
        ))
    };
    let whole = read(usize::MAX);
    assert_eq!(whole, read(usize::from(cut) + 1));
    whole.map(|read| read.0)
}
