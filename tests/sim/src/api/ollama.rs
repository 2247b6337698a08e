//! The answers of Ollama's own API. SGLang has that too, but without counts in its streams.

use serde_json::{Value, json};

use super::Call;
use crate::pod::Flavor;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Api {
    Chat,
    Generate,
    Embed,
}

impl Api {
    /// A whole answer, or the last line of a stream.
    pub fn end(self, call: &Call, text: &str) -> Value {
        if self == Self::Embed {
            return json!({"model": call.model, "embeddings": [[0.25, -0.5]], "prompt_eval_count": call.prompt_tokens});
        }
        let mut end = self.part(call, text);
        end["done"] = json!(true);
        end["done_reason"] = json!("length");
        if call.stream && call.flavor != Flavor::Ollama {
            return end;
        }
        end["prompt_eval_count"] = json!(call.prompt_tokens);
        end["eval_count"] = json!(call.output_tokens);
        end
    }

    pub fn part(self, call: &Call, text: &str) -> Value {
        match self {
            Self::Chat => {
                json!({"model": call.model, "message": {"role": "assistant", "content": text}, "done": false})
            }
            _ => json!({"model": call.model, "response": text, "done": false}),
        }
    }
}
