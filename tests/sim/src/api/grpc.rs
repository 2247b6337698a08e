//! vLLM's two gRPC services, as far as routing sees them.

use prost::Message;

use super::Call;
use crate::engine::Token;

pub const ENGINE: &str = "/vllm.grpc.engine.VllmEngine/Generate";
pub const INFERENCE: &str = "/vllm.Inference/GenerateStream";

#[derive(Message)]
pub struct EngineRequest {
    #[prost(string, tag = "1")]
    pub request_id: String,
    #[prost(message, required, tag = "2")]
    pub tokenized: Tokenized,
    #[prost(bool, tag = "5")]
    pub stream: bool,
}

#[derive(Message)]
pub struct Tokenized {
    #[prost(uint32, repeated, tag = "2")]
    pub input_ids: Vec<u32>,
}

#[derive(Message)]
pub struct InferenceRequest {
    #[prost(string, tag = "1")]
    pub request_id: String,
    #[prost(string, tag = "2")]
    pub model: String,
    #[prost(string, tag = "3")]
    pub text: String,
}

/// Each is a field's number and its value.
fn numbers(fields: &[(u32, usize)]) -> Vec<u8> {
    let mut message = Vec::new();
    for &(tag, value) in fields {
        prost::encoding::uint64::encode(tag, &(value as u64), &mut message);
    }
    message
}

fn nested(tag: u32, inner: Vec<u8>) -> Vec<u8> {
    let mut message = Vec::new();
    prost::encoding::bytes::encode(tag, &inner, &mut message);
    message
}

pub fn frame(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

impl Call {
    pub(super) fn parse_grpc(path: &str, body: &[u8]) -> Result<Self, prost::DecodeError> {
        let message = body.get(5..).unwrap_or_default();
        let text: Vec<u8> = match path {
            ENGINE => EngineRequest::decode(message)?
                .tokenized
                .input_ids
                .into_iter()
                .flat_map(u32::to_le_bytes)
                .collect(),
            _ => InferenceRequest::decode(message)?.text.into(),
        };
        let call = Self::hollow(text.len().div_ceil(4).max(1), 4);
        Ok(Self { text, ..call })
    }

    /// What the method at `path` sends when `token` is ready.
    pub fn grpc_frames(&self, path: &str, token: Token) -> Vec<u8> {
        let (prompt, output, cached) = (self.prompt_tokens, self.output_tokens, token.cached_tokens);
        frame(&match (path, token.index, token.last) {
            (ENGINE, _, false) => nested(1, numbers(&[(1, 7)])),
            (ENGINE, _, true) => nested(2, numbers(&[(3, prompt), (4, output), (5, cached)])),
            (_, 0, _) => nested(1, numbers(&[(1, prompt)])),
            (_, _, false) => nested(2, numbers(&[(3, 1)])),
            (_, _, true) => nested(2, nested(8, numbers(&[(1, output), (9, cached)]))),
        })
    }
}
