//! Requests to the admin port of a controller or an Envoy.

use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use http::{Method, Request, header};
use podpick_controller::access::token_from_environment;
use podpick_controller::net::exchange;
use podpick_controller::source::address::Address;
use podpick_controller::status::Status;
use podpick_controller::text::one_line;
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
}

/// A port alone is on loopback, so that the controller's own `--admin` value works here too.
pub fn address(text: &str) -> Result<Address, <Address as std::str::FromStr>::Err> {
    text.trim_start_matches(':')
        .parse::<u16>()
        .map_or(text.to_owned(), |port| format!("127.0.0.1:{port}"))
        .parse()
}

impl AdminClient {
    pub fn new(admin: Address) -> Self {
        Self { admin }
    }

    pub async fn call<T: DeserializeOwned>(&self, method: Method, path: &str) -> anyhow::Result<T> {
        self.call_with(method, path, Vec::new()).await
    }

    pub async fn call_with<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> anyhow::Result<T> {
        let admin = self.admin.to_string();
        let body = fetch(&admin, method, path, body)
            .await
            .with_context(|| format!("the controller at {admin} (--admin)"))?;
        serde_json::from_slice(&body).with_context(|| format!("{admin} is not a podpick admin port"))
    }
}

/// The status of the controller behind a Service, by the API server's proxy.
pub async fn through_api_server(
    client: &kube::Client,
    service: &ObjectName,
    port: u16,
) -> anyhow::Result<Status> {
    let path =
        format!("/api/v1/namespaces/{}/services/{}:{port}/proxy/status", service.namespace, service.name);
    let answer = timeout(PROXY_TIMEOUT, client.request(Request::get(path).body(Vec::new())?)).await;
    Ok(answer.context("no answer in time")??)
}

/// The body of a successful response.
pub async fn fetch(authority: &str, method: Method, path: &str, body: Vec<u8>) -> anyhow::Result<Bytes> {
    let token = if method == Method::POST { token_from_environment() } else { None };
    let mut request = Request::builder().method(method).uri(path);
    if let Some(token) = token {
        request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
    }
    let (head, body) = exchange(authority, request.body(body.into())?).await?.into_parts();
    if !head.status.is_success() {
        bail!(
            "{}: {}",
            head.status,
            one_line(String::from_utf8_lossy(&body[..body.len().min(ERROR_BYTES)]).trim())
        );
    }
    Ok(body)
}
