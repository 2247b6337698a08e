//! The methods and paths that reach a pod. A model server has its admin routes on the same port as its API.

use podpick_wire::paths::{AllowedPath, matches};

use super::url::Url;

/// What an API client needs of vLLM, SGLang, llama.cpp and Ollama, from the routes in their source.
///
/// Any of these may follow a prefix, such as `/v1`, Ollama's `/api`, or one that the gateway's route removes. So the
/// table has only the shortest spelling of each.
const INFERENCE: &[(&str, &[&str])] = &[
    (
        "POST",
        &[
            // OpenAI's and Anthropic's APIs, and the servers' additions to them.
            "/completions",
            "/messages",
            "/responses",
            "/embeddings",
            "/messages/count_tokens",
            "/responses/{id}/cancel",
            "/responses/compact",
            "/responses/input_tokens",
            "/chat/completions/batch",
            "/chat/completions/input_tokens",
            "/v1/decisions",
            "/v1/systemone",
            // Audio, images and video.
            "/audio/transcriptions",
            "/audio/translations",
            "/audio/speech",
            "/v1/audio/speech/batch",
            "/v1/images/generations",
            "/v1/images/edits",
            "/v1/videos",
            "/v1/videos/sync",
            "/tts",
            // The servers' own ways to generate.
            "/generate",
            "/api/chat",
            "/cohere/v2/chat",
            "/completion",
            "/infill",
            "/invocations",
            "/vertex_generate",
            // Embeddings and scores.
            "/embed",
            "/embedding",
            "/encode",
            "/pooling",
            "/classify",
            "/score",
            "/generative_scoring",
            "/rerank",
            "/reranking",
            // Tokens and templates.
            "/tokenize",
            "/detokenize",
            "/apply-template",
            "/completions/render",
            "/completions/derender",
            "/messages/render",
            "/responses/render",
            "/parse_function_call",
            "/separate_reasoning",
            "/api/show",
            // gRPC.
            "/vllm.grpc.engine.VllmEngine/Generate",
            "/vllm.grpc.engine.VllmEngine/Embed",
            "/vllm.grpc.engine.VllmEngine/GetModelInfo",
            "/vllm.grpc.engine.VllmEngine/GetTokenizer",
            "/vllm.Inference/Generate",
            "/vllm.Inference/GenerateStream",
            "/vllm.Control/GetModelInfo",
            "/sglang.grpc.scheduler.SglangScheduler/Generate",
            "/sglang.grpc.scheduler.SglangScheduler/Embed",
            "/sglang.grpc.scheduler.SglangScheduler/GetModelInfo",
            "/sglang.grpc.scheduler.SglangScheduler/GetTokenizer",
        ],
    ),
    (
        "GET",
        &[
            "/models",
            "/v1/models/*",
            "/api/tags",
            "/api/ps",
            "/v1/responses/{id}",
            "/v1/responses/{id}/input_items",
            "/v1/audio/voices",
            "/v1/images/{id}/content",
            "/v1/videos/{id}",
            "/v1/videos/{id}/content",
            // WebSockets.
            "/v1/realtime",
            "/v1/audio/speech/stream",
        ],
    ),
    ("GET", PROBES),
    ("POST", GRPC_PROBES),
    ("DELETE", &["/v1/responses/{id}", "/v1/videos/{id}"]),
];

/// These ask whether a server is up, and need no API key.
const PROBES: &[&str] = &["/health", "/ready", "/ping", "/version"];
const GRPC_PROBES: &[&str] = &[
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/vllm.grpc.engine.VllmEngine/HealthCheck",
    "/sglang.grpc.scheduler.SglangScheduler/HealthCheck",
];

/// Admin routes go on from these segments with a parameter, or with the name of an inference path.
const ADMIN_SEGMENTS: [&str; 4] = ["slots", "blobs", "dumper", "rollout"];
/// vLLM and SGLang serve their metrics on every path that starts with this.
const METRICS: &str = "metrics";
/// This bounds the work that one path can cause.
const MAX_PREFIX_SEGMENTS: usize = 8;

/// Whether the request may reach a pod. `opened` is plugin_config's `allowPaths`.
pub fn is_allowed(method: &str, url: &Url, opened: &[AllowedPath]) -> bool {
    if !has_one_reading(url.path()) {
        return false;
    }
    let opens = |entry: &AllowedPath| {
        entry.method.as_deref().is_none_or(|listed| covers(listed, method))
            && matches(&entry.pattern, url.path())
    };
    is_inference(method, url) || opened.iter().any(opens)
}

pub fn is_probe(url: &Url) -> bool {
    url.path().is_empty() || PROBES.iter().chain(GRPC_PROBES).any(|pattern| ends_in(pattern, url.path()))
}

fn is_inference(method: &str, url: &Url) -> bool {
    // Ollama's clients ask the root whether the server is up.
    if url.path().is_empty() {
        return covers("GET", method);
    }
    // llama.cpp's router reloads its models when their list is asked for in this way.
    if url.has_parameter("reload") {
        return false;
    }
    let rows = INFERENCE.iter().filter(|(listed, _)| covers(listed, method));
    rows.flat_map(|(_, patterns)| *patterns).any(|pattern| ends_in(pattern, url.path()))
}

/// A browser sends `OPTIONS` ahead of a request from another origin.
fn covers(listed: &str, method: &str) -> bool {
    method == listed || method == "OPTIONS" || (method == "HEAD" && listed == "GET")
}

/// Whether every server and proxy finds the same segments in this decoded path. Some of them resolve dots, cut
/// at `#` or `;`, or decode a second time.
pub fn has_one_reading(path: &str) -> bool {
    let is_special = |byte: u8| byte.is_ascii_control() || matches!(byte, b'%' | b'?' | b'#' | b';' | b'\\');
    !path.bytes().any(is_special) && path.split('/').all(|segment| segment != "." && segment != "..")
}

/// Whether the path matches the pattern, after a prefix that leads to no admin route.
fn ends_in(pattern: &str, path: &str) -> bool {
    let is_literal = !pattern.bytes().any(|byte| matches!(byte, b'{' | b'*'));
    let mut rest = path;
    for _ in 0..=MAX_PREFIX_SEGMENTS {
        let fits = if is_literal { pattern == rest } else { matches(pattern, rest) };
        if fits {
            return true;
        }
        let Some((segment, _)) = rest.strip_prefix('/').and_then(|tail| tail.split_once('/')) else { break };
        if segment.is_empty() || segment.starts_with(METRICS) || ADMIN_SEGMENTS.contains(&segment) {
            break;
        }
        rest = rest.get(1 + segment.len()..).unwrap_or_default();
    }
    false
}

#[cfg(test)]
mod tests {
    use podpick_wire::config::ParserName;

    use super::*;
    use crate::portable_test;
    use crate::request::parser;

    /// Checks each `METHOD PATH` of a list with commas.
    fn check(requests: &str, opened: &[&str], expected: bool) {
        let opened: Vec<AllowedPath> =
            opened.iter().map(|text| text.to_string().try_into().unwrap()).collect();
        for request in requests.split(',').map(str::trim) {
            let (method, path) = request.split_once(' ').unwrap();
            assert_eq!(is_allowed(method, &Url::new(path.as_bytes()), &opened), expected, "{request}");
        }
    }

    #[portable_test]
    fn what_clients_of_the_four_engines_send_passes() {
        let requests = "POST /v1/chat/completions, POST /v1/chat/%63ompletions/?x=../y, POST /v1/messages?beta=true,
            POST /team/llama/v1/chat/completions, OPTIONS /v1/embeddings, GET /v1/models, HEAD /api/tags, HEAD /,
            GET /v1/models/org/model:q4, GET /v1/models/%2Fdata%2Fmodel, GET /v1/responses/resp_1?stream=true,
            POST /v1/responses/resp_1/cancel, POST /v2/rerank, POST /api/generate, POST /api/embed, GET /api/version";
        check(requests, &[], true);
    }

    #[portable_test]
    fn every_path_that_has_a_parser_passes() {
        for name in [
            ParserName::Openai,
            ParserName::Anthropic,
            ParserName::Ollama,
            ParserName::Sglang,
            ParserName::VllmGrpc,
        ] {
            for suffix in parser::apis(name).iter().flat_map(|api| api.suffixes()) {
                check(&format!("POST {suffix}"), &[], true);
            }
        }
    }

    #[portable_test]
    fn the_admin_routes_of_the_four_engines_are_closed() {
        let vllm = "POST /sleep, POST /v1/load_lora_adapter, POST /inference/v1/abort_requests, GET /metrics,
            GET /server_info, GET /v1/videos, POST /v1/audio/voices, POST /vllm.grpc.engine.VllmEngine/FlushCache";
        let sglang = "GET /flush_cache, POST /update_weights_from_disk, GET /v1/loads, POST /abort_request";
        let llama_cpp =
            "GET /slots, GET /props, POST /lora-adapters, POST /models, DELETE /models, POST /tools,
            POST /models/load, GET /models/sse, POST /predict, GET /v1/models?a=b&%72eload=1, GET /v1/stream,
            POST /v1/chat/completions/control";
        let ollama = "DELETE /api/delete, POST /api/pull, POST /api/create, POST /, OPTIONS /api/delete";
        for requests in [vllm, sglang, llama_cpp, ollama] {
            check(requests, &[], false);
        }
    }

    #[portable_test]
    fn no_spelling_hides_an_admin_route_behind_an_inference_path() {
        let requests = r"POST /%73leep, POST //sleep, POST /sleep/, POST /sleep?/v1/completions, POST /Sleep,
            POST /tools#/v1/completions, POST /tools%23/v1/completions, POST /tools%3F/v1/completions,
            POST /tools;/v1/completions, POST /tools%00/v1/completions, POST /tools%2523/v1/completions,
            POST /tools%u0023/v1/completions, GET /v1/models/../../slots, GET /v1/models/%2e%2E%2f..%2Fslots,
            GET /v1/models/..\..\slots, GET /v1/responses/.., GET /v1/videos/, GET //v1/models/slots,
            GET /metrics/v1/models, GET /metricsx/health, GET /team/metrics/health, POST /slots/completion,
            POST /api/blobs/generate, POST /dumper/generate, POST /rollout/generate, POST sleep/v1/completions";
        check(requests, &[], false);
    }

    #[portable_test]
    fn the_operator_opens_a_path_for_one_method_or_all_and_nothing_beside_it() {
        let opened = ["GET /props", "/v1/files/*"];
        check("GET /props, HEAD /props/, POST /v1/files, DELETE /v1/files/1", &opened, true);
        check("POST /props, GET /x/props, POST /v1/files/../../sleep, GET /slots", &opened, false);
        check("POST /sleep, POST /, GET /v1/models?reload=1", &["/*"], true);
    }
}
