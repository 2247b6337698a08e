//! Requests to the admin port of a controller or an Envoy.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use http::request::Builder;
use http::{Method, Request, StatusCode, header};
use podpick_controller::access::read_token;
use podpick_controller::net::{REQUEST_TIMEOUT, exchange};
use podpick_controller::source::address::Address;
use podpick_controller::status::Status;
use podpick_controller::text::one_line;
use podpick_wire::names::TOKEN_HEADER;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::flags::DEFAULT_ADMIN;
use crate::istio::ObjectName;

/// How much of an error's body is shown. A wrong port may answer with a whole page.
const ERROR_BYTES: usize = 300;

/// A NetworkPolicy drops the API server's packets without a word.
const PROXY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[group(skip)]
pub struct AdminClient {
    /// The controller's admin address
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADMIN, value_parser = address)]
    admin: Address,
    /// A file with the controller's token, if it has one [default: $PODPICK_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

/// An answer that is no success.
#[derive(Debug)]
pub struct Refused {
    pub status: StatusCode,
    text: String,
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.status, self.text)
    }
}

impl std::error::Error for Refused {}

/// A port alone is on loopback, so that the controller's own `--admin` value works here too.
pub fn address(text: &str) -> Result<Address, <Address as std::str::FromStr>::Err> {
    text.trim_start_matches(':')
        .parse::<u16>()
        .map_or(text.to_owned(), |port| format!("127.0.0.1:{port}"))
        .parse()
}

impl AdminClient {
    pub async fn call<T: DeserializeOwned>(&self, method: Method, path: &str) -> anyhow::Result<T> {
        self.call_with(method, path, Vec::new()).await
    }

    pub async fn call_with<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> anyhow::Result<T> {
        ask(&self.admin, self.request(method, path)?.body(body)?, REQUEST_TIMEOUT).await
    }

    /// For a route whose work may take as long as `work`.
    pub async fn post_json<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
        work: Duration,
    ) -> anyhow::Result<T> {
        let request = self.request(Method::POST, path)?.header(header::CONTENT_TYPE, "application/json");
        ask(&self.admin, request.body(serde_json::to_vec(body)?)?, work + REQUEST_TIMEOUT).await
    }

    fn request(&self, method: Method, path: &str) -> anyhow::Result<Builder> {
        let token = read_token(self.token_file.as_deref())?;
        Ok(admitted(Request::builder().method(method).uri(path), token.as_deref()))
    }
}

/// The status of the controller at `admin`, for a caller that has found the token itself.
pub async fn status_at(admin: &Address, token: Option<&str>) -> anyhow::Result<Status> {
    ask(admin, admitted(Request::get("/status"), token).body(Vec::new())?, REQUEST_TIMEOUT).await
}

/// The status of the controller behind a Service, by the API server's proxy.
pub async fn through_api_server(
    client: &kube::Client,
    service: &ObjectName,
    port: u16,
    token: Option<&str>,
) -> anyhow::Result<Status> {
    let path =
        format!("/api/v1/namespaces/{}/services/{}:{port}/proxy/status", service.namespace, service.name);
    let request = admitted(Request::get(path), token).body(Vec::new())?;
    Ok(timeout(PROXY_TIMEOUT, client.request(request)).await.context("no answer in time")??)
}

/// The body of a successful response from an Envoy's admin port.
pub async fn fetch(authority: &str, method: Method, path: &str) -> anyhow::Result<Bytes> {
    body_of(authority, Request::builder().method(method).uri(path).body(Vec::new())?, REQUEST_TIMEOUT).await
}

/// Adds what a controller needs to let the request in.
fn admitted(request: Builder, token: Option<&str>) -> Builder {
    match token {
        // The API server's proxy would take `authorization` for its own.
        Some(token) => request.header(TOKEN_HEADER, token),
        // The controller does not know by which names it can be reached.
        None => request.header(header::HOST, "localhost"),
    }
}

async fn ask<T: DeserializeOwned>(
    admin: &Address,
    request: Request<Vec<u8>>,
    patience: Duration,
) -> anyhow::Result<T> {
    let body = body_of(&admin.to_string(), request, patience).await;
    let body = body.with_context(|| format!("the controller at {admin} (--admin)"))?;
    serde_json::from_slice(&body).with_context(|| format!("{admin} is not a podpick admin port"))
}

async fn body_of(authority: &str, request: Request<Vec<u8>>, patience: Duration) -> anyhow::Result<Bytes> {
    let (head, body) = exchange(authority, request.map(Into::into), patience).await?.into_parts();
    if !head.status.is_success() {
        let text = one_line(String::from_utf8_lossy(&body[..body.len().min(ERROR_BYTES)]).trim());
        return Err(Refused { status: head.status, text }.into());
    }
    Ok(body)
}
