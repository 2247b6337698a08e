//! The JSON APIs: where they are served, and which keys make up the prompt.

use super::Api;
use super::json_api::Field::{Media, Salt, System, Tools, Turns, UserInput};
use super::json_api::JsonApi;

pub(super) static OPENAI: &[&dyn Api] = &[
    &JsonApi {
        suffixes: &["/chat/completions"],
        fields: &[("cache_salt", Salt), ("tools", Tools), ("documents", System), ("messages", Turns)],
    },
    &JsonApi { suffixes: &["/completions"], fields: &[("cache_salt", Salt), ("prompt", Turns)] },
    &JsonApi {
        suffixes: &["/responses"],
        fields: &[("cache_salt", Salt), ("tools", Tools), ("instructions", System), ("input", UserInput)],
    },
    &JsonApi {
        suffixes: &["/embeddings"],
        fields: &[("cache_salt", Salt), ("input", Turns), ("messages", Turns)],
    },
    &JsonApi {
        suffixes: &["/rerank"],
        fields: &[("cache_salt", Salt), ("query", System), ("documents", Turns)],
    },
    &JsonApi {
        suffixes: &["/score"],
        fields: &[
            ("cache_salt", Salt),
            ("text_1", System),
            ("text_2", Turns),
            ("queries", System),
            ("documents", Turns),
            ("query", System),
            ("items", Turns),
        ],
    },
];

pub(super) static ANTHROPIC: &[&dyn Api] = &[&JsonApi {
    suffixes: &["/messages"],
    fields: &[("cache_salt", Salt), ("tools", Tools), ("system", System), ("messages", Turns)],
}];

pub(super) static SGLANG: &[&dyn Api] = &[&JsonApi {
    suffixes: &["/generate"],
    fields: &[
        ("extra_key", Salt),
        ("cache_salt", Salt),
        ("lora_path", Salt),
        ("image_data", Media),
        ("text", Turns),
        ("input_ids", Turns),
    ],
}];
