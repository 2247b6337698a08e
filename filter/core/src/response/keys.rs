//! What the keys of a JSON response mean, by the object that they are in.

use super::Number;

/// An object that we look into.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    Root,
    /// A whole response that is a list, with an object for each prompt.
    List,
    /// The response or message that an event carries.
    Carried,
    /// The list of choices.
    Choices,
    Choice,
    /// What one event adds to the output.
    Delta,
    Usage,
    Details,
    Timings,
    Error,
    /// SGLang's own API gives the reason for an ending as an object.
    FinishReason,
}

/// What a value is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Meaning {
    Object(Scope),
    Number(Number),
    Id,
    Model,
    /// Output: a string, or an object that has one.
    Output,
    /// The kind of an event, or of an ending.
    Kind,
    FinishReason,
    /// An object, or a message alone.
    Error,
    ErrorCode,
    ErrorKind,
    Role,
    ToolCall,
    /// llama.cpp's reports on its prefill look like output, but for this key.
    PromptProgress,
    /// Whether this is the last of Ollama's lines.
    Done,
    Other,
}

/// Whether an event with this key at its top has output.
pub(super) fn carries_output(key: &[u8]) -> bool {
    matches!(key, b"choices" | b"delta" | b"text" | b"content" | b"output" | b"output_ids" | b"done")
}

pub(super) fn meaning(scope: Scope, key: &[u8]) -> Meaning {
    use Scope::{Carried, Choice, Choices, Delta, Details, Error, FinishReason, Root, Timings, Usage};
    match (scope, key) {
        (Root, b"choices") => Meaning::Object(Choices),
        (Root | Choice, b"delta") | (Choice, b"text") => Meaning::Output,
        (Delta, b"content" | b"text" | b"reasoning" | b"reasoning_content" | b"thinking") => Meaning::Output,
        (Delta, b"role") => Meaning::Role,
        (Delta, b"tool_calls" | b"function_call" | b"audio") => Meaning::ToolCall,
        (Root, b"response" | b"message") => Meaning::Object(Carried),
        (Root | Carried, b"usage" | b"meta_info") => Meaning::Object(Usage),
        (Root | Carried, b"id") => Meaning::Id,
        (Root | Carried, b"model") => Meaning::Model,
        (Root, b"timings") => Meaning::Object(Timings),
        (Root, b"prompt_progress") => Meaning::PromptProgress,

        (Root, b"type" | b"object") | (FinishReason, b"type") => Meaning::Kind,
        (Choice | Usage, b"finish_reason") => Meaning::FinishReason,
        (Root | Carried, b"error") => Meaning::Error,
        (Root | Error, b"code") | (Error | FinishReason, b"status_code") => Meaning::ErrorCode,
        (Error, b"type") => Meaning::ErrorKind,

        (Usage, b"prompt_tokens_details" | b"input_tokens_details") => Meaning::Object(Details),
        (Usage, b"prompt_tokens" | b"input_tokens") => Meaning::Number(Number::Prompt),
        (Usage, b"completion_tokens" | b"output_tokens") => Meaning::Number(Number::Output),
        (Usage, b"total_tokens") => Meaning::Number(Number::Total),
        (Usage, b"cache_read_input_tokens") => Meaning::Number(Number::CacheRead),
        (Usage, b"cache_creation_input_tokens") => Meaning::Number(Number::CacheWritten),
        (Usage | Details, b"cached_tokens") | (Timings, b"cache_n") => Meaning::Number(Number::Cached),
        (Root, b"done") => Meaning::Done,
        (Root, b"prompt_eval_count") => Meaning::Number(Number::Prompt),
        (Root, b"eval_count") => Meaning::Number(Number::Output),
        (Timings, b"prompt_n") => Meaning::Number(Number::Computed),
        (Timings, b"predicted_n") => Meaning::Number(Number::Predicted),
        _ => Meaning::Other,
    }
}

/// The HTTP status that an error's type or code stands for, where that is a word.
pub(super) fn status_of(word: &[u8]) -> Option<u16> {
    match word {
        b"overloaded_error" | b"rate_limit_error" | b"rate_limit_exceeded" => Some(503),
        b"invalid_request_error" | b"BadRequestError" | b"invalid_prompt" => Some(400),
        b"authentication_error" => Some(401),
        b"not_found_error" | b"NotFoundError" => Some(404),
        _ => None,
    }
}
