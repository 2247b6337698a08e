//! llm-d's sidecar in a decode pod: it has the prefill pod run a request first, and gives that pod's error as its own.

use std::net::SocketAddr;

use bytes::Bytes;
use http::{HeaderMap, Request, header};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::pod::Flavor;

const SPLIT_PATHS: [&str; 5] =
    ["/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses", "/inference/v1/generate"];

/// Returns the status of the error that the request ends with, if it does not get as far as decoding.
pub async fn prefill(flavor: Flavor, path: &str, headers: &HeaderMap, body: &[u8]) -> Option<u16> {
    if !SPLIT_PATHS.contains(&path) {
        return None;
    }
    let Some(address) =
        headers.get("x-prefiller-host-port").and_then(|value| value.to_str().ok()?.parse().ok())
    else {
        // A disaggregated SGLang refuses a request that comes without a bootstrap room.
        return (flavor != Flavor::Vllm).then_some(400);
    };
    Some(ask(address, path, body).await.unwrap_or(502)).filter(|&status| status != 200)
}

async fn ask(address: SocketAddr, path: &str, body: &[u8]) -> anyhow::Result<u16> {
    let mut members: serde_json::Map<String, Value> = serde_json::from_slice(body)?;
    members.extend([("max_tokens".to_owned(), json!(1)), ("stream".to_owned(), json!(false))]);
    let body = Full::new(Bytes::from(serde_json::to_vec(&members)?));
    let socket = TokioIo::new(TcpStream::connect(address).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
    tokio::spawn(connection);
    let response =
        sender.send_request(Request::post(path).header(header::HOST, "prefill").body(body)?).await?;
    let status = response.status().as_u16();
    response.into_body().collect().await?;
    Ok(status)
}
