//! What each engine has, and so what podpick must see of it.

use podpick_sim::Flavor;

use super::apis::Api;

pub struct Engine {
    /// As in podpick's mappings.
    pub name: &'static str,
    pub flavor: Flavor,
    pub apis: &'static [Api],
    /// Those of them whose streams have no token counts.
    pub uncounted_streams: &'static [Api],
    /// Its counters of prompt and output tokens, where it has them.
    pub counters: [Option<&'static str>; 2],
    pub tells_cached_tokens: bool,
    pub tells_load: bool,
    /// What it reports as the size of its cache, with the suite's flags.
    pub capacity_tokens: Option<u64>,
    pub tells_context_limit: bool,
    /// It computes in another process than the one that answers HTTP.
    pub has_worker: bool,
    /// Its metrics show each token as it is made.
    pub counts_each_token: bool,
    /// After SIGTERM it finishes the requests that it has.
    pub drains: bool,
    pub takes_several_keys: bool,
}

pub static ENGINES: [Engine; 4] = [
    Engine {
        name: "vllm",
        flavor: Flavor::Vllm,
        apis: &[Api::Chat, Api::Completions, Api::Responses, Api::Messages],
        uncounted_streams: &[],
        counters: [Some("vllm:prompt_tokens_total"), Some("vllm:generation_tokens_total")],
        tells_cached_tokens: true,
        tells_load: true,
        capacity_tokens: Some(11_648),
        tells_context_limit: true,
        has_worker: true,
        counts_each_token: true,
        drains: true,
        takes_several_keys: true,
    },
    Engine {
        name: "sglang",
        flavor: Flavor::Sglang { loads: true },
        apis: &[
            Api::Chat,
            Api::Completions,
            Api::Responses,
            Api::Messages,
            Api::Generate,
            Api::GenerateList,
            Api::OllamaChat,
            Api::OllamaGenerate,
        ],
        uncounted_streams: &[Api::OllamaChat, Api::OllamaGenerate],
        counters: [Some("sglang:prompt_tokens_total"), Some("sglang:generation_tokens_total")],
        tells_cached_tokens: true,
        tells_load: true,
        capacity_tokens: Some(8192),
        tells_context_limit: true,
        has_worker: true,
        counts_each_token: false,
        drains: true,
        takes_several_keys: false,
    },
    Engine {
        name: "llama.cpp",
        flavor: Flavor::LlamaCpp,
        apis: &[Api::Chat, Api::Completions, Api::Responses, Api::Messages, Api::Completion],
        uncounted_streams: &[],
        // Its counter of prompt tokens leaves out those that were cached.
        counters: [None, Some("llamacpp:tokens_predicted_total")],
        tells_cached_tokens: true,
        tells_load: true,
        capacity_tokens: None,
        tells_context_limit: true,
        has_worker: false,
        counts_each_token: false,
        drains: false,
        takes_several_keys: true,
    },
    Engine {
        name: "ollama",
        flavor: Flavor::Ollama,
        apis: &[
            Api::Chat,
            Api::Completions,
            Api::Responses,
            Api::Messages,
            Api::Embeddings,
            Api::OllamaChat,
            Api::OllamaGenerate,
            Api::OllamaEmbed,
        ],
        uncounted_streams: &[],
        counters: [None, None],
        tells_cached_tokens: false,
        tells_load: false,
        capacity_tokens: None,
        tells_context_limit: false,
        has_worker: true,
        counts_each_token: false,
        drains: false,
        takes_several_keys: false,
    },
];

impl Engine {
    pub fn under_test() -> &'static Self {
        let name = std::env::var("ENGINE").unwrap_or_default();
        let engine = ENGINES.iter().find(|engine| engine.name == name);
        engine.unwrap_or_else(|| panic!("ENGINE is {name:?}, and must be vllm, sglang, llama.cpp or ollama"))
    }
}
