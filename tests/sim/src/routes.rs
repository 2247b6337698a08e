//! The pod's HTTP side.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use http::{Request, Response, StatusCode, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use serde_json::json;

use crate::api::Call;
use crate::engine::Token;
use crate::metrics;
use crate::pod::{Fault, Seen, Server};

type Body = UnsyncBoxBody<Bytes, anyhow::Error>;

const JSON: &str = "application/json";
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
    let mut response = match request.uri().path() {
        "/metrics" => whole(200, "text/plain; version=0.0.4", metrics::page(&server)),
        "/health" => whole(200, JSON, "{}"),
        "/v1/loads" => whole(200, JSON, metrics::loads(&server).to_string()),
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
            version: head.version,
            headers: head.headers,
            trailers,
            body: body.clone(),
        });
        record.received += 1;
        (record.received, record.fault.clone())
    };
    match fault {
        Fault::Status(status) => return Ok(error(status, "a simulated fault")),
        Fault::Hang => std::future::pending().await,
        Fault::Reset => bail!("a simulated reset"),
        _ => {}
    }
    let call = match Call::parse(&path, &body, format!("{}_{id}", server.options.listen.port())) {
        None => return Ok(other(server, &path)),
        Some(Err(cause)) => return Ok(error(400, &cause)),
        Some(Ok(call)) => call,
    };
    let Some(mut tokens) = server.driver.submit(call.job(id, server.options.shape.block_tokens)) else {
        return Ok(error(400, "the prompt is longer than the context"));
    };
    let every = server.options.tokens_per_event;
    let (server, prompt_tokens) = (server.clone(), call.prompt_tokens() as u64);
    let count = move |token: &Token| {
        let mut record = server.record();
        if token.index == 0 {
            record.served += 1;
            record.prompt_tokens += prompt_tokens;
            record.cached_tokens += token.cached_tokens as u64;
        }
    };
    let mut tokens = stream::poll_fn(move |context| tokens.poll_recv(context)).inspect(count);
    if path.starts_with("/vllm.") {
        let trailers = [(header::HeaderName::from_static("grpc-status"), 0.into())].into_iter().collect();
        let frames = tokens.map(move |token| Frame::data(call.grpc_frames(&path, token).into()));
        return Ok(streamed(
            "application/grpc",
            frames.chain(stream::iter([Frame::trailers(trailers)])).map(Ok),
        ));
    }
    if call.stream {
        let tokens = tokens.filter(move |token| std::future::ready(token.last || token.index % every == 0));
        return Ok(streamed(
            EVENTS,
            tokens.map(move |token| match fault {
                Fault::BreakStream if token.index > 0 => Err(anyhow!("a simulated crash")),
                _ => Ok(Frame::data(call.events(token).into())),
            }),
        ));
    }
    while let Some(token) = tokens.next().await {
        if token.last {
            return Ok(whole(200, JSON, call.response(token.cached_tokens).to_string()));
        }
    }
    bail!("the engine has stopped")
}

/// vLLM's way of tokenizing a request without running it, which `vllm-router` needs.
async fn render(request: Request<Incoming>) -> anyhow::Result<Response<Body>> {
    let path = request.uri().path().trim_end_matches("/render").to_owned();
    let Some(Ok(call)) = Call::parse(&path, &request.into_body().collect().await?.to_bytes(), String::new())
    else {
        return Ok(error(400, "this cannot be rendered"));
    };
    let rendered = format!("{{\"token_ids\":{}}}", serde_json::to_string(&call.token_ids())?);
    Ok(whole(200, JSON, if path.ends_with("/chat/completions") { rendered } else { format!("[{rendered}]") }))
}

/// What is not an inference call: the model list, and any upload.
fn other(server: &Server, path: &str) -> Response<Body> {
    server.record().served += 1;
    let models = json!({"object": "list", "data": [{"id": "sim", "object": "model", "owned_by": "vllm"}]});
    whole(200, JSON, if path == "/v1/models" { models.to_string() } else { "{}".to_owned() })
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
