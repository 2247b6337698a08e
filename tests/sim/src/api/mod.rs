//! The inference APIs: what a request asks for. `replies` has what the answers look like.

pub mod grpc;
mod ollama;
mod replies;

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::engine::Job;
use crate::pod::{Flavor, Options};

#[derive(Clone, Copy, PartialEq)]
enum Api {
    Chat,
    Completions,
    Responses,
    Embeddings,
    Rerank,
    Messages,
    Generate,
    /// llama.cpp's own.
    Completion,
    Ollama(ollama::Api),
}

/// Each API's path, and the keys that make up its prompt, in order.
const APIS: [(&str, Api, &[&str]); 12] = [
    ("/api/chat", Api::Ollama(ollama::Api::Chat), &["tools", "messages"]),
    ("/api/generate", Api::Ollama(ollama::Api::Generate), &["system", "prompt"]),
    ("/api/embed", Api::Ollama(ollama::Api::Embed), &["input"]),
    ("/completion", Api::Completion, &["prompt"]),
    ("/chat/completions", Api::Chat, &["tools", "messages"]),
    ("/completions", Api::Completions, &["prompt"]),
    ("/responses", Api::Responses, &["tools", "instructions", "input"]),
    ("/embeddings", Api::Embeddings, &["input"]),
    ("/rerank", Api::Rerank, &["query", "documents"]),
    ("/score", Api::Rerank, &["text_1", "text_2"]),
    ("/messages", Api::Messages, &["tools", "system", "messages"]),
    ("/generate", Api::Generate, &["text", "input_ids", "token_ids"]),
];

pub struct Call {
    api: Api,
    flavor: Flavor,
    id: String,
    pub model: String,
    salt: String,
    /// The prompt as a chat template would lay it out.
    text: Vec<u8>,
    prompt_tokens: usize,
    output_tokens: usize,
    pub stream: bool,
    include_usage: bool,
}

impl Call {
    /// `None` for a path that is no inference API.
    pub fn parse(path: &str, body: &[u8], id: String, options: &Options) -> Option<Result<Self, String>> {
        if [grpc::ENGINE, grpc::INFERENCE].contains(&path) {
            return Some(Self::parse_grpc(path, body).map_err(|error| error.to_string()));
        }
        let &(_, api, keys) =
            APIS.iter().find(|(suffix, ..)| path.trim_end_matches('/').ends_with(suffix))?;
        let mut body: Value = match serde_json::from_slice(body) {
            Ok(body) => body,
            Err(error) => return Some(Err(format!("the body is not JSON: {error}"))),
        };
        let mut text = Vec::new();
        if options.system_first {
            lay_out(&take_system_prompt(&mut body), &mut text);
        }
        for key in keys {
            lay_out(&body[key], &mut text);
        }
        let limits = [
            "/max_tokens",
            "/max_completion_tokens",
            "/max_output_tokens",
            "/sampling_params/max_new_tokens",
            "/options/num_predict",
            "/n_predict",
        ];
        let limit = limits.iter().find_map(|pointer| body.pointer(pointer)?.as_u64()).unwrap_or(4);
        Some(Ok(Self {
            api,
            flavor: options.flavor,
            id,
            model: body["model"].as_str().unwrap_or("sim").to_owned(),
            salt: body["cache_salt"].to_string(),
            prompt_tokens: text.len().div_ceil(4).max(1),
            text,
            output_tokens: if matches!(api, Api::Embeddings | Api::Rerank | Api::Ollama(ollama::Api::Embed)) {
                1
            } else {
                limit.max(1) as usize
            },
            stream: body["stream"]
                .as_bool()
                .unwrap_or(matches!(api, Api::Ollama(ollama::Api::Chat | ollama::Api::Generate))),
            include_usage: body["stream_options"]["include_usage"] == true,
        }))
    }

    /// A chat completion of these lengths, with no text behind it.
    pub fn hollow(prompt_tokens: usize, output_tokens: usize) -> Self {
        let (id, model, salt) = ("0123456789abcdef0123456789abcdef".into(), "sim".into(), String::new());
        Self {
            api: Api::Chat,
            flavor: Flavor::Vllm,
            id,
            model,
            salt,
            text: Vec::new(),
            prompt_tokens,
            output_tokens,
            stream: true,
            include_usage: true,
        }
    }

    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    pub fn token_ids(&self) -> Vec<u32> {
        self.text.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes) % 128_021).collect()
    }

    pub fn all_tokens(&self) -> usize {
        self.prompt_tokens + self.output_tokens
    }

    pub fn job(&self, id: u64, block_tokens: usize) -> Job {
        let mut hash = xxh3_64_with_seed(format!("{}{}", self.model, self.salt).as_bytes(), 0);
        let chained = |block| {
            hash = xxh3_64_with_seed(block, hash);
            hash
        };
        let hashes = self.text.chunks_exact(block_tokens * 4).map(chained).collect();
        Job {
            id,
            hashes,
            prompt_tokens: self.prompt_tokens,
            output_tokens: self.output_tokens,
            ..Job::default()
        }
    }
}

fn take_system_prompt(body: &mut Value) -> Value {
    let opens_with_system = body["messages"][0]["role"] == "system";
    let places = ["/system", "/instructions"].into_iter().chain(opens_with_system.then_some("/messages/0"));
    places.filter_map(|place| body.pointer_mut(place).map(Value::take)).collect()
}

fn lay_out(value: &Value, text: &mut Vec<u8>) {
    match value {
        Value::String(string) => text.extend_from_slice(string.as_bytes()),
        Value::Number(id) => text.extend_from_slice(&(id.as_u64().unwrap_or(0) as u32).to_le_bytes()),
        Value::Array(items) => items.iter().for_each(|item| lay_out(item, text)),
        Value::Object(members) if members.contains_key("role") || members.contains_key("text") => {
            for key in &["role", "content", "text", "tool_calls"] {
                lay_out(&value[key], text);
            }
        }
        Value::Object(_) => text.extend_from_slice(value.to_string().as_bytes()),
        Value::Null | Value::Bool(_) => {}
    }
}
