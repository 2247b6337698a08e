//! The APIs: where they are served, and which keys or fields make up the prompt.

use super::Api;
use super::grpc_api::{Field as Proto, GrpcApi};
use super::json_api::Field::{
    Adapter, Batch, Continues, Embeddings, Media, Model, Salt, Session, System, Tools, Turns, UserInput,
};
use super::json_api::{JsonApi, USUAL};
use crate::response::Format;
use crate::response::Number::{Cached, Output, Prompt};

pub(super) static OPENAI: &[&dyn Api] = &[
    &JsonApi {
        suffixes: &["/chat/completions"],
        fields: &[
            ("model", Model),
            ("cache_salt", Salt),
            ("extra_key", Salt),
            ("lora_path", Adapter),
            ("tools", Tools),
            ("documents", System),
            ("messages", Turns),
        ],
        ..USUAL
    },
    &JsonApi {
        // The second is llama.cpp's own.
        suffixes: &["/completions", "/completion"],
        fields: &[
            ("model", Model),
            ("cache_salt", Salt),
            ("extra_key", Salt),
            ("lora_path", Adapter),
            ("prompt", Batch),
            ("prompt_embeds", Embeddings),
        ],
        ..USUAL
    },
    &JsonApi {
        suffixes: &["/inference/v1/generate"],
        fields: &[("model", Model), ("cache_salt", Salt), ("token_ids", Batch), ("features", Media)],
        ..USUAL
    },
    &JsonApi {
        suffixes: &["/responses"],
        fields: &[
            ("model", Model),
            ("cache_salt", Salt),
            ("tools", Tools),
            ("instructions", System),
            ("input", UserInput),
            ("previous_response_id", Continues),
            ("conversation", Session),
        ],
        response: Format::Json { stored: true },
        ..USUAL
    },
    &JsonApi {
        suffixes: &["/embeddings"],
        fields: &[("model", Model), ("cache_salt", Salt), ("input", Batch), ("messages", Turns)],
        ..USUAL
    },
    &JsonApi {
        suffixes: &["/rerank"],
        fields: &[("model", Model), ("cache_salt", Salt), ("query", System), ("documents", Batch)],
        ..USUAL
    },
    &JsonApi {
        suffixes: &["/score"],
        fields: &[
            ("model", Model),
            ("cache_salt", Salt),
            ("text_1", System),
            ("text_2", Batch),
            ("data_1", System),
            ("data_2", Batch),
            ("queries", System),
            ("documents", Batch),
            ("query", System),
            ("items", Batch),
        ],
        ..USUAL
    },
];

pub(super) static ANTHROPIC: &[&dyn Api] = &[&JsonApi {
    suffixes: &["/messages"],
    fields: &[
        ("model", Model),
        ("cache_salt", Salt),
        ("tools", Tools),
        ("system", System),
        ("messages", Turns),
    ],
    response: Format::Messages,
    ..USUAL
}];

pub(super) static OLLAMA: &[&dyn Api] = &[
    &JsonApi {
        suffixes: &["/api/chat"],
        fields: &[("model", Model), ("tools", Tools), ("messages", Turns)],
        streams_by_default: true,
        response: Format::Lines,
        ..USUAL
    },
    &JsonApi {
        suffixes: &["/api/generate"],
        fields: &[("model", Model), ("system", System), ("prompt", UserInput), ("images", Media)],
        streams_by_default: true,
        response: Format::Lines,
        ..USUAL
    },
    &JsonApi { suffixes: &["/api/embed"], fields: &[("model", Model), ("input", Batch)], ..USUAL },
];

pub(super) static SGLANG: &[&dyn Api] = &[&JsonApi {
    suffixes: &["/generate"],
    fields: &[
        ("extra_key", Salt),
        ("model", Model),
        ("cache_salt", Salt),
        ("lora_path", Adapter),
        ("session_params", Session),
        ("image_data", Media),
        ("video_data", Media),
        ("audio_data", Media),
        ("input_embeds", Embeddings),
        ("text", Batch),
        ("input_ids", Batch),
        ("token_ids", Batch),
    ],
    has_rank_in_body: true,
    ..USUAL
}];

pub(super) static VLLM_GRPC: &[&dyn Api] = &[
    &GrpcApi {
        suffixes: &["/vllm.grpc.engine.VllmEngine/Generate"],
        streams: false,
        fields: &[
            (&[2, 2], Proto::Tokens),
            (&[3], Proto::Text),
            (&[5], Proto::Stream),
            (&[7, 6], Proto::Media),
        ],
        // A chunk, and then the complete response.
        usage: &[
            (&[1, 2], Prompt),
            (&[1, 3], Output),
            (&[1, 4], Cached),
            (&[2, 3], Prompt),
            (&[2, 4], Output),
            (&[2, 5], Cached),
        ],
    },
    &GrpcApi {
        suffixes: &["/vllm.grpc.engine.VllmEngine/Embed"],
        streams: false,
        fields: &[(&[2, 2], Proto::Tokens)],
        usage: &[(&[2], Prompt)],
    },
    &INFERENCE,
    &GrpcApi { suffixes: &["/vllm.Inference/GenerateStream"], streams: true, ..INFERENCE },
];

const INFERENCE: GrpcApi = GrpcApi {
    suffixes: &["/vllm.Inference/Generate"],
    streams: false,
    fields: &[
        (&[2], Proto::Model),
        (&[3], Proto::Text),
        (&[4, 1], Proto::Tokens),
        (&[10, 2], Proto::Salt),
        (&[13], Proto::Session),
        (&[14], Proto::Media),
        (&[15], Proto::Adapter),
    ],
    usage: &[(&[1, 1], Prompt), (&[2, 8, 1], Output), (&[2, 8, 9], Cached)],
};
