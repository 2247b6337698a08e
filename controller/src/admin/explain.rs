//! `/explain`: reads a body as the filter would, and asks a gateway's Router how it would rank the pods.

use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use bytes::Bytes;
use podpick_core::budget::Reservations;
use podpick_core::directory::Directory;
use podpick_core::event::Pick;
use podpick_core::exchange::{Exchange, Step};
use podpick_core::fake::FakeStream;
use podpick_core::host::Site;
use podpick_wire::config::PluginConfig;
use podpick_wire::names::{ANY_POOL_CLUSTER, POOL_CLUSTER_PREFIX};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::Admin;

#[derive(Deserialize)]
pub struct Question {
    pool: Option<String>,
    path: Option<String>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    pub gateway: String,
    pub pool: String,
    pub model: String,
    /// False if the request is routed by load alone.
    pub read: bool,
    pub prompt_tokens: u32,
    pub saturated: bool,
    /// The length of the list.
    pub listed: u32,
    pub pods: Vec<Row>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub address: String,
    pub name: String,
    pub cached_tokens: u32,
    pub requests: u32,
    pub backlog_seconds: f64,
    /// `None` if it is left out.
    pub cost: Option<f64>,
    pub note: String,
}

type Failure = (StatusCode, String);

pub async fn handle(
    State(admin): State<Admin>,
    Query(question): Query<Question>,
    body: Bytes,
) -> Result<Json<Answer>, Failure> {
    let unavailable = |cause: &str| (StatusCode::SERVICE_UNAVAILABLE, format!("{cause}\n"));
    let published = admin.hub.published().ok_or_else(|| unavailable("the pools are not known yet"))?;
    let gateway = (admin
        .hub
        .gateways()
        .present()
        .filter(|(_, gateway)| gateway.is_connected() && gateway.version().is_some()))
    .find_map(|(id, gateway)| Some((id.to_owned(), gateway.config.clone()?)));
    let (gateway, config) = gateway.ok_or_else(|| {
        unavailable("no gateway is connected, and only gateways know what pods have cached")
    })?;
    let pick = read(&config, &published.directory, question, body.into())?;
    let answer = admin.hub.gateways().ask(&gateway, pick.encode_to_vec());
    let answer = tokio::time::timeout(Duration::from_secs(2), answer).await.ok().and_then(Result::ok);
    let answer = answer.ok_or_else(|| unavailable("the gateway did not answer"))?;
    let endpoints = published.directory.pool(&pick.pool).map_or(&[][..], |(_, pool)| &pool.endpoints);
    let pods = answer.pods.into_iter().map(|pod| Row {
        name: endpoints
            .iter()
            .find(|known| known.address == pod.address)
            .map(|known| known.name.clone())
            .unwrap_or_default(),
        address: pod.address,
        cached_tokens: pod.cached_tokens,
        requests: pod.requests,
        backlog_seconds: pod.backlog_seconds,
        cost: pod.cost,
        note: pod.note,
    });
    Ok(Json(Answer {
        gateway,
        read: !pick.prompt.hashes.is_empty(),
        prompt_tokens: answer.prompt_tokens,
        saturated: answer.saturated,
        listed: pick.max_endpoints,
        pods: pods.collect(),
        pool: pick.pool,
        model: pick.model,
    }))
}

fn read(
    config: &PluginConfig,
    directory: &Directory,
    question: Question,
    body: Vec<u8>,
) -> Result<Pick, Failure> {
    let cluster =
        question.pool.map_or(ANY_POOL_CLUSTER.to_owned(), |pool| format!("{POOL_CLUSTER_PREFIX}{pool}"));
    let path = question.path.unwrap_or_else(|| "/v1/chat/completions".to_owned());
    let (size, request) = (body.len(), [(":method".into(), "POST".into()), (":path".into(), path)].into());
    let (mut stream, mut exchange) =
        (FakeStream { cluster, request, body, ..FakeStream::default() }, Exchange::default());
    let site = &mut Site {
        config,
        directory: Some(directory),
        budget: &mut Reservations::default(),
        rng: &mut fastrand::Rng::with_seed(1),
    };
    if exchange.handle_request_headers(site, &mut stream, false) == Step::Hold {
        exchange.handle_request_body(site, &mut stream, size, true);
    }
    exchange.pick().cloned().ok_or_else(|| {
        let refusal = stream
            .replies
            .pop()
            .and_then(|reply| serde_json::from_str::<serde_json::Value>(&reply.body).ok());
        let cause = refusal.as_ref().and_then(|refusal| refusal["error"]["message"].as_str());
        (
            StatusCode::UNPROCESSABLE_ENTITY,
            format!("{}\n", cause.unwrap_or("there is no such pool").trim_start_matches("podpick: ")),
        )
    })
}
