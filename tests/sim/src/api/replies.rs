//! Responses and server-sent events, in the shape of each API.

use serde_json::{Value, json};

use super::{Api, Call};
use crate::engine::Token;
use crate::pod::Flavor;

const WORD: &str = " sim";
const DONE: &str = "data: [DONE]\n\n";

fn event(data: &Value) -> String {
    let name = data["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default();
    format!("{name}data: {data}\n\n")
}

impl Call {
    pub fn response(&self, cached: usize) -> Value {
        let (text, usage) = (WORD.repeat(self.output_tokens), self.usage(cached));
        self.in_own_dialect(match self.api {
            Api::Chat => {
                let choice = json!({"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "length"});
                self.openai("chat.completion", json!([choice]), Some(usage))
            }
            Api::Completions => self.openai(
                "text_completion",
                json!([{"index": 0, "text": text, "finish_reason": "length"}]),
                Some(usage),
            ),
            Api::Responses => self.stored_response("completed", json!([self.output_item(&text)]), usage),
            Api::Embeddings => {
                let data = json!([{"object": "embedding", "index": 0, "embedding": [0.25, -0.5]}]);
                json!({"object": "list", "model": self.model, "data": data, "usage": usage})
            }
            Api::Rerank => {
                json!({"id": self.id, "model": self.model, "usage": usage, "results": [{"index": 0, "relevance_score": 0.5}]})
            }
            Api::Messages => {
                self.message(json!([{"type": "text", "text": text}]), json!("max_tokens"), usage)
            }
            Api::Generate => json!({"text": text, "meta_info": usage}),
            Api::Completion => json!({"content": text, "stop": true, "model": self.model, "timings": usage}),
            Api::Ollama(api) => api.end(self, &text),
        })
    }

    /// What a stream sends before its prompt has been run.
    pub fn opening_events(&self) -> String {
        let response = self.stored_response("in_progress", json!([]), json!(null));
        let kinds: &[&str] =
            if self.api == Api::Responses { &["response.created", "response.in_progress"] } else { &[] };
        kinds.iter().map(|kind| event(&json!({"type": kind, "response": response}))).collect()
    }

    /// What a stream sends when the engine fails.
    pub fn error_events(&self, code: u16) -> String {
        let error = json!({"message": "a simulated fault", "type": "InternalServerError", "code": code});
        match self.api {
            Api::Messages => event(&json!({"type": "error", "error": error})),
            Api::Responses => event(&json!({"error": error})),
            Api::Ollama(_) => format!("{}\n", json!({"error": error["message"]})),
            _ => event(&json!({"error": error})) + DONE,
        }
    }

    /// What a stream sends when `token` is ready.
    pub fn events(&self, token: Token) -> String {
        let (first, last, usage) = (token.index == 0, token.last, self.usage(token.cached_tokens));
        let finish = if last { json!("length") } else { json!(null) };
        let mut events = Vec::new();
        match self.api {
            Api::Responses => {
                let part = json!({"type": "output_text", "text": "", "annotations": []});
                let place = |kind: &str, key: &str, value: Value| json!({"type": kind, "item_id": "msg_0", "output_index": 0, "content_index": 0, key: value});
                if first {
                    events.push(place("response.output_item.added", "item", self.output_item("")));
                    events.push(place("response.content_part.added", "part", part));
                }
                events.push(place("response.output_text.delta", "delta", json!(WORD)));
                events.extend(last.then(
                    || json!({"type": "response.completed", "response": self.response(token.cached_tokens)}),
                ));
            }
            Api::Messages => {
                let counts_at_start = matches!(self.flavor, Flavor::Sglang { .. } | Flavor::LlamaCpp);
                if first {
                    let mut usage = if counts_at_start {
                        usage.clone()
                    } else {
                        json!({"input_tokens": self.prompt_tokens})
                    };
                    usage["output_tokens"] = json!(0);
                    events.push(json!({"type": "message_start", "message": self.message(json!([]), json!(null), usage)}));
                    events.push(json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}));
                }
                events.push(json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": WORD}}));
                if last {
                    let usage =
                        if counts_at_start { json!({"output_tokens": self.output_tokens}) } else { usage };
                    events.push(json!({"type": "content_block_stop", "index": 0}));
                    events.push(json!({"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": usage}));
                    events.push(json!({"type": "message_stop"}));
                }
            }
            Api::Ollama(api) => {
                let lines = [api.part(self, WORD)].into_iter().chain(last.then(|| api.end(self, "")));
                return lines.map(|line| format!("{line}\n")).collect();
            }
            Api::Completion => {
                events.push(json!({"content": WORD, "stop": false}));
                events.extend(
                    last.then(|| json!({"content": "", "stop": true, "model": self.model, "timings": usage})),
                );
            }
            Api::Generate => {
                let mut meta = usage;
                meta["completion_tokens"] = json!(token.index + 1);
                meta["finish_reason"] = finish;
                events.push(json!({"text": WORD.repeat(token.index + 1), "meta_info": meta}));
            }
            Api::Chat | Api::Completions | Api::Embeddings | Api::Rerank => {
                if first && self.api == Api::Chat {
                    let delta = json!({"role": "assistant", "content": ""});
                    let choice = json!({"index": 0, "delta": delta, "logprobs": null, "finish_reason": null});
                    events.push(self.openai("chat.completion.chunk", json!([choice]), None));
                }
                let (object, key, value) = match self.api {
                    Api::Chat => ("chat.completion.chunk", "delta", json!({"content": WORD})),
                    _ => ("text_completion", "text", json!(WORD)),
                };
                events.push(self.openai(
                    object,
                    json!([{"index": 0, key: value, "logprobs": null, "finish_reason": finish}]),
                    None,
                ));
                events.extend(
                    (last && self.include_usage).then(|| self.openai(object, json!([]), Some(usage))),
                );
            }
        }
        let done = if last && !matches!(self.api, Api::Responses | Api::Messages | Api::Completion) {
            DONE
        } else {
            ""
        };
        events.into_iter().map(|data| event(&self.in_own_dialect(data))).collect::<String>() + done
    }

    /// Removes the keys that vLLM has and this engine lacks.
    fn in_own_dialect(&self, mut reply: Value) -> Value {
        let lacking: &[(&str, &str)] = match self.flavor {
            Flavor::Vllm => &[],
            Flavor::Sglang { .. } => &[("/message", "stop_reason")],
            Flavor::LlamaCpp => &[
                ("/choices/0", "logprobs"),
                ("/usage", "output_tokens_details"),
                ("", "content_index"),
                ("", "output_index"),
            ],
            Flavor::Ollama => &[("/choices/0", "logprobs"), ("/message", "stop_reason")],
        };
        for (place, key) in lacking {
            if let Some(object) = reply.pointer_mut(place).and_then(Value::as_object_mut) {
                object.remove(*key);
            }
        }
        reply
    }

    fn usage(&self, cached: usize) -> Value {
        let (prompt, output) = (self.prompt_tokens, self.output_tokens);
        let is_sglang = matches!(self.flavor, Flavor::Sglang { .. });
        let cached = if self.flavor == Flavor::Ollama { 0 } else { cached };
        match self.api {
            Api::Chat | Api::Completions if self.flavor == Flavor::Ollama => {
                json!({"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output})
            }
            Api::Messages if self.flavor == Flavor::Ollama || (is_sglang && cached == 0) => {
                json!({"input_tokens": prompt, "output_tokens": output})
            }
            Api::Messages if self.flavor != Flavor::Vllm => {
                json!({"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": output})
            }
            Api::Completion => json!({"cache_n": cached, "prompt_n": prompt - cached, "predicted_n": output}),
            Api::Ollama(_) => Value::Null,
            Api::Chat | Api::Completions => json!({
                "prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output,
                "prompt_tokens_details": {"cached_tokens": cached},
            }),
            Api::Responses => json!({
                "input_tokens": prompt, "input_tokens_details": {"cached_tokens": cached},
                "output_tokens": output, "output_tokens_details": {"reasoning_tokens": 0}, "total_tokens": prompt + output,
            }),
            Api::Embeddings => json!({"prompt_tokens": prompt, "total_tokens": prompt}),
            Api::Rerank => json!({"total_tokens": prompt}),
            Api::Messages => {
                // vLLM counts whole blocks as written to the cache, and the rest as plain input.
                let plain = (prompt - cached) % 16;
                json!({
                    "input_tokens": plain, "cache_creation_input_tokens": prompt - cached - plain,
                    "cache_read_input_tokens": cached, "output_tokens": output,
                })
            }
            Api::Generate => {
                json!({"id": self.id, "prompt_tokens": prompt, "completion_tokens": output, "cached_tokens": cached})
            }
        }
    }

    fn openai(&self, object: &str, choices: Value, usage: Option<Value>) -> Value {
        let id = format!("chatcmpl-{}", self.id);
        let mut reply = json!({"id": id, "object": object, "created": 1_700_000_000, "model": self.model, "choices": choices});
        if let Some(usage) = usage {
            reply["usage"] = usage;
        }
        reply
    }

    fn stored_response(&self, status: &str, output: Value, usage: Value) -> Value {
        json!({
            "id": format!("resp_{}", self.id), "object": "response", "created_at": 1_700_000_000, "model": self.model,
            "status": status, "output": output, "usage": usage,
        })
    }

    fn output_item(&self, text: &str) -> Value {
        let content = if text.is_empty() {
            json!([])
        } else {
            json!([{"type": "output_text", "text": text, "annotations": []}])
        };
        json!({"id": "msg_0", "type": "message", "role": "assistant", "status": "completed", "content": content})
    }

    fn message(&self, content: Value, stop_reason: Value, usage: Value) -> Value {
        json!({
            "id": format!("msg_{}", self.id), "type": "message", "role": "assistant", "model": self.model,
            "content": content, "stop_reason": stop_reason, "usage": usage,
        })
    }
}
