//! The pod's HTTP side.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use bytes::Bytes;
use futures::{FutureExt, Stream, StreamExt, stream};
use http::{Request, Response, StatusCode, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use serde_json::json;

use crate::api::Call;
use crate::engine::Token;
use crate::fault::{FAULTS_HEADER, Fault, POISON};
use crate::pod::{Flavor, Seen, Server};
use crate::{metrics, sidecar};

type Body = UnsyncBoxBody<Bytes, anyhow::Error>;

const JSON: &str = "application/json";
const GRPC: &str = "application/grpc";
const EVENTS: &str = "text/event-stream; charset=utf-8";

/// An error drops the connection.
pub async fn handle(server: Arc<Server>, request: Request<Incoming>) -> anyhow::Result<Response<Body>> {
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
    let is_controller = request.headers().get(header::USER_AGENT).is_some_and(|agent| agent == "podpick");
    let mut response = match request.uri().path() {
        path if is_controller || ["/metrics", "/health", "/v1/loads"].contains(&path) => {
            observe(&server, request.uri()).await
        }
        path if path.ends_with("/render") => render(request).await?,
        "/v1/models" if server.options.hollow => other(&server, "/v1/models"),
        _ if server.options.hollow => hollow(&server, request).await?,
        _ => infer(&server, request).await?,
    };
    response.headers_mut().insert("x-sim-pod", server.options.listen.to_string().parse()?);
    Ok(response)
}

/// The paths that show the pod's state. They do not count as requests.
async fn observe(server: &Server, uri: &http::Uri) -> Response<Body> {
    let fault = server.record().fault.clone();
    *server.record().probes.entry(uri.path().to_owned()).or_default() += 1;
    if let (Fault::SlowMetrics(millis), "/metrics") = (&fault, uri.path()) {
        tokio::time::sleep(Duration::from_millis(*millis)).await;
    }
    let text = "text/plain; version=0.0.4";
    match (uri.path(), uri.query(), server.options.flavor) {
        _ if fault == Fault::Loading => error(503, "Loading model"),
        (path, ..) if fault == Fault::WrongKey && path.starts_with("/v1") => error(401, "Unauthorized"),
        ("/metrics", ..) => whole(200, text, metrics::page(server)),
        ("/health", ..) => whole(200, JSON, "{}"),
        ("/v1/models", ..) => whole(200, JSON, model_list(server).to_string()),
        ("/v1/loads", None, _) => whole(200, JSON, metrics::loads(server).to_string()),
        ("/v1/loads", _, Flavor::Sglang { loads: true }) => whole(200, text, metrics::loads_page(server)),
        ("/v1/loads", _, Flavor::Sglang { loads: false }) => error(401, "Unauthorized"),
        ("/v1/loads", Some(query), _) if !query.contains("prometheus") => {
            whole(200, JSON, metrics::loads(server).to_string())
        }
        _ => error(404, "Not Found"),
    }
}

fn model_list(server: &Server) -> serde_json::Value {
    let base = server.options.model.as_deref().unwrap_or("sim");
    let card = |id: &str, parent: Option<&str>| {
        let limit = server.options.context_tokens.filter(|_| parent.is_none());
        json!({"id": id, "object": "model", "owned_by": "vllm", "parent": parent, "max_model_len": limit})
    };
    let mut cards = vec![card(base, None)];
    cards.extend(server.record().adapters.iter().map(|name| card(name, Some(base))));
    json!({"object": "list", "data": cards})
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
    let Some(rank) = server.rank_for(&head.headers) else {
        return Ok(error(400, "data_parallel_rank is out of range"));
    };
    if server.options.has_sidecar
        && let Some(status) = sidecar::prefill(server.options.flavor, &path, &head.headers, &body).await
    {
        return Ok(error(status, "the request could not be prefilled"));
    }
    match fault.clone() {
        Fault::Status(status) => return Ok(error(status, "a simulated fault")),
        Fault::Loading => return Ok(error(503, "Loading model")),
        Fault::WrongKey => return Ok(error(401, "Unauthorized")),
        Fault::ApiKey(key) if path.starts_with("/v1") && !has_key(&head.headers, &key) => {
            return Ok(error(401, "Unauthorized"));
        }
        Fault::Poison if String::from_utf8_lossy(&body).contains(POISON) => {
            return Ok(error(500, "a simulated fault"));
        }
        Fault::QueueLimit(limit) if rank.requests() >= limit => return Ok(error(503, "the queue is full")),
        Fault::WebPage => return Ok(whole(200, "text/html", "<h1>It works</h1>")),
        Fault::Hang => std::future::pending().await,
        Fault::Reset => bail!("a simulated reset"),
        _ => {}
    }
    if lacks_stored_response(server, &path, &body) {
        return Ok(error(404, "Response not found."));
    }
    let call = match Call::parse(
        &path,
        &body,
        format!("{}_{id}", server.options.listen.port()),
        server.options.system_first,
    ) {
        None => return Ok(other(server, &path)),
        Some(Err(cause)) => return Ok(error(400, &cause)),
        Some(Ok(call)) => call,
    };
    let is_served = |base: &String| *base == call.model || server.record().adapters.contains(&call.model);
    if !server.options.model.as_ref().is_none_or(is_served) {
        return Ok(error(404, "The model does not exist."));
    }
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
            return Ok(streamed(EVENTS, opening.chain(events)));
        }
        (Fault::ErrorEvent(code), false) => return Ok(error(*code, "a simulated fault")),
        (Fault::EmptyStream, _) => return Ok(streamed(EVENTS, opening)),
        (Fault::ResetAfterHeaders, _) => {
            // The pause lets what comes before it reach the socket.
            let crash =
                tokio::time::sleep(Duration::from_millis(5)).map(|()| Err(anyhow!("a simulated crash")));
            return Ok(streamed(EVENTS, opening.chain(stream::once(crash))));
        }
        (Fault::NoTokens | Fault::Asleep, true) => {
            return Ok(streamed(EVENTS, opening.chain(stream::pending())));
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
        return Ok(streamed(EVENTS, opening.chain(events)));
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

fn has_key(headers: &http::HeaderMap, key: &str) -> bool {
    headers.get(header::AUTHORIZATION).is_some_and(|value| *value == format!("Bearer {key}"))
}

/// A pod has only the responses that it made itself, and their ids name its port.
fn lacks_stored_response(server: &Server, path: &str, body: &[u8]) -> bool {
    let Some((_, rest)) = path.split_once("/responses") else { return false };
    let body: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    let id = rest.strip_prefix('/').filter(|id| !id.is_empty()).or(body["previous_response_id"].as_str());
    id.is_some_and(|id| !id.starts_with(&format!("resp_{}_", server.options.listen.port())))
}

/// vLLM's way of tokenizing a request without running it, which `vllm-router` needs.
async fn render(request: Request<Incoming>) -> anyhow::Result<Response<Body>> {
    let path = request.uri().path().trim_end_matches("/render").to_owned();
    let Some(Ok(call)) =
        Call::parse(&path, &request.into_body().collect().await?.to_bytes(), String::new(), false)
    else {
        return Ok(error(400, "this cannot be rendered"));
    };
    let rendered = format!("{{\"token_ids\":{}}}", serde_json::to_string(&call.token_ids())?);
    Ok(whole(200, JSON, if path.ends_with("/chat/completions") { rendered } else { format!("[{rendered}]") }))
}

/// What is not an inference call: the model list, and any upload.
fn other(server: &Server, path: &str) -> Response<Body> {
    server.record().served += 1;
    whole(200, JSON, if path == "/v1/models" { model_list(server).to_string() } else { "{}".to_owned() })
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

fn error(status: u16, message: &str) -> Response<Body> {
    whole(status, JSON, json!({"error": {"message": message, "code": status}}).to_string())
}

fn whole(status: u16, content_type: &'static str, body: impl Into<Bytes>) -> Response<Body> {
    let mut response =
        typed(content_type, Full::new(body.into()).map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response
}

fn streamed(
    content_type: &'static str,
    frames: impl Stream<Item = anyhow::Result<Frame<Bytes>>> + Send + 'static,
) -> Response<Body> {
    typed(content_type, StreamBody::new(frames).boxed_unsync())
}

fn typed(content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
    response
}
