//! The pod's HTTP side.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream};
use http::{Request, Response, header};
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming};
use serde_json::json;

use crate::api::Call;
use crate::engine::Token;
use crate::fault::{FAULTS_HEADER, Fault, POISON};
use crate::pod::{Flavor, Options, Seen, Server};
use crate::responses::{Body, JSON, error, redirect, streamed, whole};
use crate::{pages, sidecar};

const GRPC: &str = "application/grpc";
const LINES: &str = "application/x-ndjson";
pub const EVENTS: &str = "text/event-stream; charset=utf-8";

/// An error drops the connection.
pub async fn handle(server: Arc<Server>, mut request: Request<Incoming>) -> anyhow::Result<Response<Body>> {
    if request.uri().path() == "/sim/fault" {
        let fault = serde_json::from_slice(&request.into_body().collect().await?.to_bytes());
        return Ok(match fault {
            Ok(fault) => {
                server.record().fault = fault;
                whole(200, JSON, "{}")
            }
            Err(cause) => error(400, &cause.to_string()),
        });
    }
    while server.record().fault == Fault::Freeze {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    if let Some(site) = &server.options.site {
        let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok()?.split(':').next());
        match request.uri().to_string().strip_prefix(site.base_path) {
            Some(path) if host == Some(site.host) => *request.uri_mut() = path.parse()?,
            _ => return Ok(error(404, "no such site")),
        }
    }
    if let Some(path) = request
        .uri()
        .path()
        .strip_suffix('/')
        .filter(|path| server.options.redirects && path.starts_with("/v1"))
    {
        let host =
            request.headers().get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
        return Ok(redirect(&format!("http://{host}{path}")));
    }
    let is_controller = request.headers().get(header::USER_AGENT).is_some_and(|agent| agent == "podpick");
    let mut response = match request.uri().path() {
        path if is_controller || ["/metrics", "/health", "/v1/loads"].contains(&path) => {
            pages::observe(&server, request.uri(), request.headers()).await
        }
        path if path.ends_with("/render") => render(request).await?,
        "/v1/models" if server.options.hollow => other(&server, "/v1/models"),
        _ if server.options.hollow => hollow(&server, request).await?,
        _ => infer(&server, request).await?,
    };
    response.headers_mut().insert("x-sim-pod", server.options.listen.to_string().parse()?);
    Ok(response)
}

async fn infer(server: &Arc<Server>, request: Request<Incoming>) -> anyhow::Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?;
    let (trailers, body) = (body.trailers().cloned(), body.to_bytes());
    let path = head.uri.path().to_owned();
    let (id, fault) = {
        let mut record = server.record();
        record.last = Some(Seen {
            path: path.clone(),
            query: head.uri.query().map(str::to_owned),
            version: head.version,
            headers: head.headers.clone(),
            trailers,
            body: body.clone(),
        });
        record.received += 1;
        (record.received, record.fault.clone())
    };
    let fault = if fault == Fault::AsAsked { fault_asked_of(server, &head.headers) } else { fault };
    let Some(rank) = server.rank_for(&path, &head.headers, &body) else {
        return Ok(error(400, "data_parallel_rank is out of range"));
    };
    if server.options.has_sidecar
        && let Some(status) = sidecar::prefill(server.options.flavor, &path, &head.headers, &body).await
    {
        return Ok(error(status, "the request could not be prefilled"));
    }
    match fault.clone() {
        Fault::Status(status) => return Ok(error(status, "a simulated fault")),
        Fault::Loading | Fault::EngineDown => return Ok(error(503, "Loading model")),
        Fault::WrongKey => return Ok(error(401, "Unauthorized")),
        Fault::ApiKey(_) if path.starts_with("/v1") && fault.refuses_key(&head.headers) => {
            return Ok(error(401, "Unauthorized"));
        }
        Fault::Poison if String::from_utf8_lossy(&body).contains(POISON) => {
            return Ok(error(500, "a simulated fault"));
        }
        Fault::QueueLimit(limit) if rank.requests() >= limit => return Ok(error(503, "the queue is full")),
        Fault::WebPage => return Ok(whole(200, "text/html", "<h1>It works</h1>")),
        Fault::Hang | Fault::Paused => std::future::pending().await,
        Fault::Reset => bail!("a simulated reset"),
        _ => {}
    }
    if lacks_stored_response(server, &path, &body) {
        return Ok(error(404, "Response not found."));
    }
    let id_text = format!("{}_{id}", server.options.listen.port());
    if let Some(job) = video_job(server, &path, &id_text) {
        return Ok(job);
    }
    let call = match Call::parse(&path, &body, id_text, &server.options) {
        None => return Ok(other(server, &path)),
        Some(Err(cause)) => return Ok(error(400, &cause)),
        Some(Ok(call)) => call,
    };
    let is_ollama = server.options.flavor == Flavor::Ollama;
    let model = if is_ollama && !call.model.contains(':') {
        format!("{}:latest", call.model)
    } else {
        call.model.clone()
    };
    let is_served = |base: &String| *base == model || server.record().adapters.contains(&model);
    if !server.options.model.as_ref().is_none_or(is_served) {
        return Ok(error(404, "The model does not exist."));
    }
    if is_ollama {
        server.record().loaded.insert(model);
    }
    let stream_type = if path.starts_with("/api/") { LINES } else { EVENTS };
    if server.options.context_tokens.is_some_and(|limit| call.all_tokens() > limit) {
        return Ok(error(400, "The request is longer than this model's maximum context length."));
    }
    let opening = call.opening_events();
    let opening = stream::iter((!opening.is_empty()).then(|| Ok(Frame::data(opening.into()))));
    match (&fault, call.stream) {
        (Fault::ErrorEvent(code), _) if path.starts_with("/vllm.") => {
            let status = if *code == 503 { 14 } else { 13 };
            return Ok(streamed(GRPC, stream::iter([Ok(grpc_trailers(status))])));
        }
        (Fault::ErrorEvent(code), true) => {
            let events = stream::iter([Ok(Frame::data(call.error_events(*code).into()))]);
            return Ok(streamed(stream_type, opening.chain(events)));
        }
        (Fault::ErrorEvent(code), false) => return Ok(error(*code, "a simulated fault")),
        (Fault::EmptyStream, _) => return Ok(streamed(stream_type, opening)),
        (Fault::ResetAfterHeaders, _) => {
            // The pause lets what comes before it reach the socket.
            let crash =
                tokio::time::sleep(Duration::from_millis(5)).map(|()| Err(anyhow!("a simulated crash")));
            return Ok(streamed(stream_type, opening.chain(stream::once(crash))));
        }
        (Fault::NoTokens | Fault::Asleep, true) => {
            return Ok(streamed(stream_type, opening.chain(stream::pending())));
        }
        (Fault::NoTokens | Fault::Asleep, false) => std::future::pending().await,
        _ => {}
    }
    let Some(mut tokens) = rank.submit(call.job(id, server.options.shape.block_tokens)) else {
        return Ok(error(400, "the prompt is longer than the context"));
    };
    let every = server.options.tokens_per_event;
    let (server, prompt_tokens) = (server.clone(), call.prompt_tokens() as u64);
    let count = move |token: &Token| {
        let mut record = server.record();
        record.generated_tokens += 1;
        if token.index == 0 {
            record.served += 1;
            record.prompt_tokens += prompt_tokens;
            record.computed_tokens += prompt_tokens.saturating_sub(token.cached_tokens as u64);
            record.cached_tokens += token.cached_tokens as u64;
        }
    };
    let mut tokens = stream::poll_fn(move |context| tokens.poll_recv(context)).inspect(count);
    if path.starts_with("/vllm.") {
        let frames = tokens.map(move |token| Frame::data(call.grpc_frames(&path, token).into()));
        return Ok(streamed(GRPC, frames.chain(stream::iter([grpc_trailers(0)])).map(Ok)));
    }
    if call.stream {
        let tokens = tokens.filter(move |token| std::future::ready(token.last || token.index % every == 0));
        let stops_early = matches!(fault, Fault::CutStream | Fault::OneToken);
        let silence = stream::pending().take((fault == Fault::OneToken).into());
        let tokens = tokens.take(if stops_early { 1 } else { usize::MAX }).chain(silence);
        let events = tokens.map(move |token| match fault {
            Fault::BreakStream if token.index > 0 => Err(anyhow!("a simulated crash")),
            _ => Ok(Frame::data(call.events(token).into())),
        });
        return Ok(streamed(stream_type, opening.chain(events)));
    }
    while let Some(token) = tokens.next().await {
        if token.last {
            return Ok(whole(200, JSON, call.response(token.cached_tokens).to_string()));
        }
    }
    bail!("the engine has stopped")
}

fn fault_asked_of(server: &Server, headers: &http::HeaderMap) -> Fault {
    let parse = |value: &http::HeaderValue| {
        serde_json::from_slice::<HashMap<SocketAddr, Fault>>(value.as_bytes()).ok()
    };
    let asked = headers.get(FAULTS_HEADER).and_then(parse);
    asked.and_then(|mut faults| faults.remove(&server.options.listen)).unwrap_or_default()
}

/// A pod has only the responses that it made itself, and their ids name its port.
fn lacks_stored_response(server: &Server, path: &str, body: &[u8]) -> bool {
    let Some((_, rest)) = path.split_once("/responses") else { return false };
    let body: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    let id = rest.strip_prefix('/').filter(|id| !id.is_empty()).or(body["previous_response_id"].as_str());
    id.is_some_and(|id| !id.starts_with(&format!("resp_{}_", server.options.listen.port())))
}

/// A video job lives on the pod that took it, as a stored response does. `None` for any other path.
fn video_job(server: &Server, path: &str, new_id: &str) -> Option<Response<Body>> {
    let own_prefix = format!("/video_{}_", server.options.listen.port());
    Some(match path.strip_prefix("/v1/videos")? {
        "" => whole(200, JSON, json!({"id": format!("video_{new_id}"), "status": "queued"}).to_string()),
        id if id.starts_with(&own_prefix) => whole(200, JSON, json!({"status": "completed"}).to_string()),
        _ => error(404, "Video not found."),
    })
}

/// vLLM's way of tokenizing a request without running it, which `vllm-router` needs.
async fn render(request: Request<Incoming>) -> anyhow::Result<Response<Body>> {
    let path = request.uri().path().trim_end_matches("/render").to_owned();
    let Some(Ok(call)) = Call::parse(
        &path,
        &request.into_body().collect().await?.to_bytes(),
        String::new(),
        &Options::default(),
    ) else {
        return Ok(error(400, "this cannot be rendered"));
    };
    let rendered = format!("{{\"token_ids\":{}}}", serde_json::to_string(&call.token_ids())?);
    Ok(whole(200, JSON, if path.ends_with("/chat/completions") { rendered } else { format!("[{rendered}]") }))
}

/// What is not an inference call: the model list, and any upload.
fn other(server: &Server, path: &str) -> Response<Body> {
    server.record().served += 1;
    whole(200, JSON, pages::list_at(server, path).unwrap_or(json!({})).to_string())
}

/// Reads small bodies only. If one asks for a stream, its tokens come a millisecond apart, each a chunk of its own.
async fn hollow(server: &Server, request: Request<Incoming>) -> anyhow::Result<Response<Body>> {
    let (mut body, mut bytes, mut small) = (request.into_body(), 0, Vec::new());
    while let Some(frame) = body.frame().await {
        let data = frame?.into_data().unwrap_or_default();
        bytes += data.len();
        small.extend_from_slice(if bytes <= 4096 { &data } else { &[] });
    }
    let asked = str::from_utf8(&small).ok().filter(|text| text.contains(r#""stream":true"#));
    let asked =
        asked.and_then(|text| serde_json::from_str::<serde_json::Value>(text).ok()).unwrap_or_default();
    let tokens = asked["max_completion_tokens"].as_u64().map(|count| count as usize);
    server.record().served += 1;
    let call = Call::hollow(bytes / 4, tokens.unwrap_or(16));
    let Some(count) = tokens else { return Ok(whole(200, JSON, call.response(0).to_string())) };
    let token = move |index| Token { id: 0, index, last: index + 1 == count, cached_tokens: 0 };
    let [first, middle, last] = [0, 1, count - 1].map(|index| Bytes::from(call.events(token(index))));
    let chunks = stream::iter(
        [first].into_iter().chain(std::iter::repeat_n(middle, count.saturating_sub(2))).chain([last]),
    );
    Ok(streamed(
        EVENTS,
        chunks.then(|chunk| async {
            tokio::time::sleep(Duration::from_millis(1)).await;
            Ok(Frame::data(chunk))
        }),
    ))
}

fn grpc_trailers(status: u16) -> Frame<Bytes> {
    Frame::trailers([(header::HeaderName::from_static("grpc-status"), status.into())].into_iter().collect())
}
