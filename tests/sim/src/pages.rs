//! The paths that show a pod's state. They do not count as requests.

use std::time::Duration;

use http::{HeaderMap, Response, Uri};
use serde_json::{Value, json};

use crate::fault::Fault;
use crate::metrics;
use crate::pod::{Flavor, Server};
use crate::responses::{Body, JSON, error, redirect, whole};

const TEXT: &str = "text/plain; version=0.0.4";

pub async fn observe(server: &Server, uri: &Uri, headers: &HeaderMap) -> Response<Body> {
    let (fault, options) = (server.record().fault.clone(), &server.options);
    *server.record().probes.entry(uri.path().to_owned()).or_default() += 1;
    if let (Fault::SlowMetrics(millis), "/metrics") = (&fault, uri.path()) {
        tokio::time::sleep(Duration::from_millis(*millis)).await;
    }
    if let Some((status, body)) = options.recorded_pages.get(&uri.to_string()) {
        return whole(*status, TEXT, body.clone());
    }
    let lacks_key = fault.refuses_key(headers);
    let wants_text = uri.query().is_some_and(|query| query.contains("prometheus"));
    match (uri.path(), options.flavor) {
        _ if fault == Fault::Loading => error(503, "Loading model"),
        (path, _) if fault == Fault::EngineDown && path != "/health" => error(503, "The engine is down"),
        (path, _) if lacks_key && path.starts_with("/v1") => error(401, "Unauthorized"),
        ("/v1/models" | "/api/tags" | "/api/ps", _) => match list_at(server, uri.path()) {
            Some(list) => whole(200, JSON, list.to_string()),
            None => error(404, "Not Found"),
        },
        ("/api/version", Flavor::Ollama) => whole(200, JSON, r#"{"version":"0.24.0"}"#),
        (_, Flavor::Ollama) => error(404, "Not Found"),
        ("/metrics", _) if options.redirects => redirect("/metrics/"),
        ("/metrics" | "/metrics/", _) => whole(200, TEXT, metrics::page(server)),
        ("/health", _) => whole(200, JSON, "{}"),
        ("/ready", Flavor::Sglang { .. }) => whole(if fault == Fault::Paused { 503 } else { 200 }, JSON, ""),
        ("/v1/loads", Flavor::Sglang { loads: false }) => error(401, "Unauthorized"),
        ("/v1/loads", Flavor::Sglang { .. }) if wants_text => whole(200, TEXT, metrics::loads_page(server)),
        // The benchmarks' `smg` asks every pod for this.
        ("/v1/loads", _) if !wants_text => whole(200, JSON, metrics::loads(server).to_string()),
        _ => error(404, "Not Found"),
    }
}

/// `None` unless the pod lists models at this path.
pub fn list_at(server: &Server, path: &str) -> Option<Value> {
    let (record, options) = (server.record(), &server.options);
    let base = options.model.as_deref().unwrap_or("sim");
    let names = || [base].into_iter().chain(record.adapters.iter().map(String::as_str));
    let tag = |name: &str| json!({"name": name, "model": name, "details": {"format": "gguf"}});
    let card = |name: &str| {
        let (parent, limit) = if name == base { (None, options.context_tokens) } else { (Some(base), None) };
        match options.flavor {
            Flavor::Ollama => json!({"id": name, "object": "model", "owned_by": "library"}),
            Flavor::LlamaCpp => {
                json!({"id": name, "object": "model", "owned_by": "llamacpp", "meta": {"n_ctx": limit}})
            }
            _ => {
                json!({"id": name, "object": "model", "owned_by": "vllm", "parent": parent, "max_model_len": limit})
            }
        }
    };
    match (path, options.flavor) {
        ("/v1/models", _) => Some(json!({"object": "list", "data": Value::from_iter(names().map(card))})),
        ("/api/tags", Flavor::Ollama | Flavor::Sglang { .. }) => {
            Some(json!({"models": Value::from_iter(names().map(tag))}))
        }
        ("/api/ps", Flavor::Ollama) => {
            Some(json!({"models": Value::from_iter(record.loaded.iter().map(|name| tag(name)))}))
        }
        _ => None,
    }
}
