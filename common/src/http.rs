//! One-off requests to the admin port of an Envoy or a controller.

use std::time::Duration;

use crate::text::one_line;
use anyhow::Context;
use axum::body::Body;
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;

/// Admin routes answer within two seconds, even when a gateway is frozen.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How much of an error's body is shown. A wrong port may answer with a whole page.
const ERROR_BYTES: usize = 300;

/// An answer that is no success.
#[derive(Debug, thiserror::Error)]
#[error("{status}: {text}")]
pub struct Refused {
    pub status: StatusCode,
    text: String,
}

/// Sends one request, on a connection of its own.
pub async fn exchange(
    authority: &str,
    mut request: Request<Body>,
    patience: Duration,
) -> anyhow::Result<Response<Bytes>> {
    let exchange = async {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() = format!("http://{authority}{path}").parse()?;
        let client = Client::builder(TokioExecutor::new()).build_http();
        let (head, body) = client.request(request).await?.into_parts();
        Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
    };
    tokio::time::timeout(patience, exchange).await.context("no answer in time")?
}

/// The body of a successful response.
pub async fn body_of(
    authority: &str,
    request: Request<Vec<u8>>,
    patience: Duration,
) -> anyhow::Result<Bytes> {
    let (head, body) = exchange(authority, request.map(Into::into), patience).await?.into_parts();
    if !head.status.is_success() {
        let text = one_line(String::from_utf8_lossy(&body[..body.len().min(ERROR_BYTES)]).trim());
        return Err(Refused { status: head.status, text }.into());
    }
    Ok(body)
}

/// The same, for a request without a body.
pub async fn fetch(authority: &str, method: Method, path: &str) -> anyhow::Result<Bytes> {
    body_of(authority, Request::builder().method(method).uri(path).body(Vec::new())?, REQUEST_TIMEOUT).await
}
