//! `/explain`: reads a body as the filter would, and asks a gateway's Router in which order it would list the pods.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use podpick_core::budget::Reservations;
use podpick_core::directory::Directory;
use podpick_core::event::Pick;
use podpick_core::exchange::{Exchange, Step};
use podpick_core::host::{GateSupport, WorkerContext};
use podpick_core::memory_stream::MemoryStream;
use podpick_wire::config::PluginConfig;
use podpick_wire::names::{ANY_POOL_CLUSTER, POOL_CLUSTER_PREFIX};
use podpick_wire::stream::{Explanation, Ranked};
use serde::{Deserialize, Serialize};

use super::Failure;
use crate::Admin;

/// A gateway answers within a tick or two, unless it is frozen.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// A question is lost if the gateway changes its stream just then.
const ATTEMPTS: usize = 3;

#[derive(Clone, Deserialize)]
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
pub struct Row {
    pub name: String,
    #[serde(flatten)]
    pub pod: Ranked,
}

/// The first answer to come, to any of the attempts.
async fn ask(admin: &Admin, gateway: &str, pick: &Pick) -> Option<Explanation> {
    let mut answers = FuturesUnordered::new();
    for _ in 0..ATTEMPTS {
        answers.push(admin.controller.gateways.lock().ask(gateway, pick));
        tokio::select! {
            Some(Ok(answer)) = answers.next() => return Some(answer),
            () = tokio::time::sleep(ANSWER_TIMEOUT) => {}
        }
    }
    None
}

pub(super) async fn handle(
    State(admin): State<Arc<Admin>>,
    Query(question): Query<Question>,
    body: Bytes,
) -> Result<Json<Answer>, Failure> {
    let unavailable = |cause: &str| (StatusCode::SERVICE_UNAVAILABLE, format!("{cause}\n"));
    let published = admin.controller.state().ok_or_else(|| unavailable("the pools are not known yet"))?;
    let directory = published.directory.clone().without_keys();
    let read_for = |pool_id: Option<&str>| {
        let gateways = &admin.controller.gateways;
        let one = gateways.lock().one_to_ask(pool_id).map(|(id, config)| (id.to_owned(), config.clone()));
        let (gateway, config) = one.ok_or_else(|| {
            unavailable("no gateway is connected, and only gateways know what pods have cached")
        })?;
        read(&config, &directory, question.clone(), body.to_vec()).map(|pick| (gateway, pick))
    };
    // The first reading finds the pool, since a tenant's picker may be asked only about its own.
    let (gateway, pick) = read_for(Some(&read_for(None)?.1.pool))?;
    let answer = ask(&admin, &gateway, &pick).await;
    let answer = answer.ok_or_else(|| unavailable("the gateway did not answer"))?;
    let endpoints = published.directory.pool(&pick.pool).map_or(&[][..], |(_, pool)| &pool.endpoints);
    let pods = answer.pods.into_iter().map(|pod| {
        let known = endpoints.iter().find(|known| known.address == pod.address);
        Row { name: known.map(|known| known.name.clone()).unwrap_or_default(), pod }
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
        (MemoryStream { cluster, request, body, ..MemoryStream::default() }, Exchange::default());
    let worker = &mut WorkerContext {
        config,
        directory: Some(directory),
        budget: &mut Reservations::default(),
        rng: &mut fastrand::Rng::with_seed(1),
        gate: GateSupport::Impossible,
    };
    if exchange.handle_request_headers(worker, &mut stream, false) == Step::Hold {
        exchange.handle_request_body(worker, &mut stream, size, true);
    }
    exchange.pick().cloned().ok_or_else(|| {
        let cause = exchange.refusal().map_or("there is no such pool".to_owned(), ToString::to_string);
        (StatusCode::UNPROCESSABLE_ENTITY, cause + "\n")
    })
}
