//! A request as an engine and a gateway see it.

use podpick_core::event::Pick;
use podpick_core::request::parser;
use podpick_core::request::url::Url;
use podpick_wire::config::ParserName;
use podpick_wire::routing::PromptOrder;

pub struct Call {
    /// The hashes of its full blocks, each covering all before it.
    pub blocks: Vec<u64>,
    /// What the filter's own parser makes of its body.
    pub pick: Pick,
    pub prompt_tokens: usize,
    pub output_tokens: usize,
    /// It asks for `prompt_logprobs`, so the engine computes all of its prompt.
    pub skips_cache: bool,
    /// It is a later turn of a conversation.
    pub is_follow_up: bool,
}

impl Call {
    pub fn new(path: &str, body: &str, blocks: Vec<u64>, prompt_tokens: usize, output_tokens: usize) -> Self {
        let api =
            parser::select(&[ParserName::Openai], &Url::new(path.as_bytes())).expect("the path has a parser");
        let request = api.read(&body.as_bytes()).expect("the body is JSON");
        let model = request.model.clone().unwrap_or_default();
        let pick = Pick {
            pool: "p".into(),
            prompt: request.prompt(1, &model, PromptOrder::default()),
            model,
            session: request.session,
            stream: request.stream,
            max_output_tokens: request.max_output_tokens,
            may_wait: true,
            body_bytes: body.len() as u32,
            max_endpoints: 1,
            ..Pick::default()
        };
        Self { blocks, pick, prompt_tokens, output_tokens, skips_cache: false, is_follow_up: false }
    }

    pub fn all_tokens(&self) -> usize {
        self.prompt_tokens + self.output_tokens
    }
}
