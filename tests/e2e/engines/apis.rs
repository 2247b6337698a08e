//! Each API, whole and streamed: podpick must count what the server says that it has done.

use podpick_harness::client::{CHAT, send};
use serde::{Deserialize, Serialize};

use super::recording::Exchange;
use super::*;

const TOKEN_FIELDS: [&str; 3] = ["promptTokens", "outputTokens", "cachedTokens"];

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Api {
    Chat,
    Completions,
    Responses,
    Messages,
    Embeddings,
    /// SGLang's own, for one prompt and for several.
    Generate,
    GenerateList,
    /// llama.cpp's own.
    Completion,
    OllamaChat,
    OllamaGenerate,
    OllamaEmbed,
}

impl Api {
    const ALL: [Self; 11] = [
        Self::Chat,
        Self::Completions,
        Self::Responses,
        Self::Messages,
        Self::Embeddings,
        Self::Generate,
        Self::GenerateList,
        Self::Completion,
        Self::OllamaChat,
        Self::OllamaGenerate,
        Self::OllamaEmbed,
    ];

    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => CHAT,
            Self::Completions => "/v1/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::Embeddings => "/v1/embeddings",
            Self::Generate | Self::GenerateList => "/generate",
            Self::Completion => "/completion",
            Self::OllamaChat => "/api/chat",
            Self::OllamaGenerate => "/api/generate",
            Self::OllamaEmbed => "/api/embed",
        }
    }

    /// The second request has the prompt of the first, and streams if it can.
    pub fn request(self, is_second: bool) -> http::Request<Body> {
        let (text, stream) = (text(&format!("{self:?}"), 300), is_second && self.can_stream());
        let (chat, options) = (chat_about(&text, stream), json!({"num_predict": 3}));
        let sampling = json!({"max_new_tokens": 3});
        let body = match self {
            Self::Chat => chat,
            Self::Completions => {
                json!({"prompt": text, "max_tokens": 3, "stream": stream, "stream_options": chat["stream_options"]})
            }
            Self::Responses => json!({"input": text, "max_output_tokens": 16, "stream": stream}),
            Self::Messages => json!({"messages": chat["messages"], "max_tokens": 3, "stream": stream}),
            Self::Embeddings | Self::OllamaEmbed => json!({"input": text, "dimensions": 4}),
            Self::Generate => json!({"text": text, "sampling_params": sampling, "stream": stream}),
            Self::GenerateList => json!({"text": [text, "Otters"], "sampling_params": sampling}),
            Self::Completion => json!({"prompt": text, "n_predict": 3, "stream": stream}),
            Self::OllamaChat => json!({"messages": chat["messages"], "options": options, "stream": stream}),
            Self::OllamaGenerate => json!({"prompt": text, "options": options, "stream": stream}),
        };
        request(self.path(), KEY, body)
    }

    pub fn can_stream(self) -> bool {
        !matches!(self, Self::Embeddings | Self::OllamaEmbed | Self::GenerateList)
    }
}

/// The prompt, output and cached tokens that a response reports. It shares no code with podpick's reader.
pub fn reported(body: &str) -> [Option<u64>; 3] {
    let objects =
        body.lines().filter_map(|line| serde_json::from_str::<Value>(line.trim_start_matches("data: ")).ok());
    let mut latest = [None; 3];
    for object in objects {
        let items = object.as_array().cloned().unwrap_or(vec![object]);
        for (place, count) in latest.iter_mut().enumerate() {
            *count = items.iter().map(|item| reported_in(item)[place]).sum::<Option<u64>>().or(*count);
        }
    }
    latest
}

fn reported_in(object: &Value) -> [Option<u64>; 3] {
    let places = ["/usage", "/response/usage", "/message/usage", "/meta_info", "/timings"];
    let usage = places
        .iter()
        .find_map(|place| object.pointer(place).filter(|usage| usage.is_object()))
        .unwrap_or(object);
    let first = |keys: &str| keys.split(' ').find_map(|key| usage.pointer(&format!("/{key}"))?.as_u64());
    let apart: u64 = ["cache_read_input_tokens", "cache_creation_input_tokens", "cache_n"]
        .map(first)
        .iter()
        .flatten()
        .sum();
    [
        first("prompt_tokens input_tokens prompt_n prompt_eval_count").map(|tokens| tokens + apart),
        first("completion_tokens output_tokens predicted_n eval_count"),
        first(
            "prompt_tokens_details/cached_tokens input_tokens_details/cached_tokens cached_tokens cache_read_input_tokens cache_n",
        ),
    ]
}

pub async fn check_each(engine: &Engine, podpick: &Podpick, servers: &[Server; 2]) -> Vec<Exchange> {
    let (mut exchanges, mut totals, before) = (Vec::new(), [0; 3], counters(engine, servers).await);
    let mut uncounted = [0; 3];
    for api in Api::ALL {
        if !engine.apis.contains(&api) {
            assert_ne!(send(servers[0].address, api.request(false)).await.status, 200, "it has {api:?}");
            report_lack(engine, &format!("{} with this model and these flags", api.path()));
            continue;
        }
        for is_second in [false, true] {
            let reply = podpick.send(api.request(is_second)).await.ok();
            let counts = reported(&reply.text());
            if is_second && engine.uncounted_streams.contains(&api) {
                assert_eq!(counts, [None; 3]);
                report_lack(engine, &format!("token counts in streams on {}", api.path()));
                let first = exchanges.last().map(|first: &Exchange| reported(&first.answer.body())).unwrap();
                uncounted = add(uncounted, first);
            } else {
                assert!(counts[0] > Some(250), "{api:?}: {reply:?}");
            }
            totals = add(totals, counts);
            println!("{api:?}: prompt, output and cached tokens {counts:?}");
            podpick.until(|status| TOKEN_FIELDS.map(|field| status.total(field)) == totals).await;
            exchanges.push(Exchange::new(api, is_second, &reply));
        }
    }
    let expected = [exchanges.len() as u64, uncounted[1]];
    let status = podpick
        .until(|status| ["served", "estimatedOutputTokens"].map(|field| status.total(field)) == expected)
        .await;
    assert_eq!(status.total("failed"), 0);
    assert_eq!([totals[2] > 0, status.total("predictedCachedTokens") > 0], [engine.tells_cached_tokens; 2]);
    for (place, (after, before)) in counters(engine, servers).await.into_iter().zip(before).enumerate() {
        match after.zip(before) {
            Some((after, before)) => {
                assert_eq!(totals[place] + uncounted[place], after - before, "{}", TOKEN_FIELDS[place])
            }
            None => report_lack(engine, &format!("a counter to compare {} with", TOKEN_FIELDS[place])),
        }
    }
    exchanges
}

fn add(totals: [u64; 3], counts: [Option<u64>; 3]) -> [u64; 3] {
    std::array::from_fn(|place| totals[place] + counts[place].unwrap_or(0))
}

async fn counters(engine: &Engine, [first, second]: &[Server; 2]) -> [Option<u64>; 2] {
    let mut totals = [None; 2];
    for (total, name) in totals.iter_mut().zip(engine.counters) {
        if let Some(name) = name {
            *total = Some(first.counter(name).await + second.counter(name).await);
        }
    }
    totals
}
