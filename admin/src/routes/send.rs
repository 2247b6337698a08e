//! `/send`: sends one request to every pod of a pool. That is how operators reach the servers' admin paths.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{Request, StatusCode};
use axum::{Extension, Json};
use bytes::Bytes;
use futures::{StreamExt, stream};
use podpick_wire::state::Endpoint;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::Failure;
use super::connections::Caller;
use crate::Admin;
use podpick_controller::publish::Published;
use podpick_controller::scrape::Probe;

/// This many pods have the request at once.
const AT_ONCE: usize = 256;
/// The rest of a pod's answer is dropped.
const LONGEST_ANSWER: usize = 64 << 10;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Order {
    /// `None` for the only pool.
    pub pool: Option<String>,
    pub method: String,
    pub path: String,
    pub headers: Vec<(String, String)>,
    pub body: String,
    /// For all the pods together.
    pub timeout_ms: u32,
}

#[derive(Deserialize, Serialize)]
pub struct PodAnswer {
    pub address: String,
    pub name: String,
    /// `None` if no whole answer came.
    pub status: Option<u16>,
    /// The answer's body, or why there is none.
    pub text: String,
    /// `text` is only the start of the body.
    pub truncated: bool,
}

pub(super) async fn handle(
    State(admin): State<Arc<Admin>>,
    Extension(caller): Extension<Caller>,
    Json(order): Json<Order>,
) -> Result<Json<Vec<PodAnswer>>, Failure> {
    caller.check_is_trusted(&admin.controller.access)?;
    let invalid = |cause: String| (StatusCode::UNPROCESSABLE_ENTITY, cause + "\n");
    let request = request_of(&order).map_err(invalid)?;
    let published =
        admin.controller.state().ok_or_else(|| invalid("the pools are not known yet".to_owned()))?;
    let place = find_pool(&published, order.pool.as_deref()).map_err(invalid)?;
    caller.keep_open();

    let deadline = Instant::now() + Duration::from_millis(order.timeout_ms.into());
    let pods = published.specs[place].pool.endpoints.iter().zip(&published.probes[place]);
    let requests: Vec<_> =
        pods.map(|(endpoint, probe)| ask(endpoint, probe, request.clone(), deadline)).collect();
    let mut answers: Vec<_> = stream::iter(requests).buffer_unordered(AT_ONCE).collect().await;
    answers.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Json(answers))
}

async fn ask(endpoint: &Endpoint, probe: &Probe, request: Request<Bytes>, deadline: Instant) -> PodAnswer {
    let (mut body, mut length) = (Vec::new(), 0);
    let keep = |bytes: &[u8]| {
        body.extend(bytes.iter().take(LONGEST_ANSWER - body.len()));
        length += bytes.len();
    };
    let (status, text) = match timeout_at(deadline, probe.serving_client().send_once(request, keep)).await {
        Ok(Ok(status)) => (Some(status.as_u16()), String::from_utf8_lossy(&body).into_owned()),
        Ok(Err(cause)) => (None, cause.into_text()),
        Err(_) => (None, "it took too long".to_owned()),
    };
    let truncated = status.is_some() && length > LONGEST_ANSWER;
    PodAnswer { address: endpoint.address.clone(), name: endpoint.name.clone(), status, text, truncated }
}

fn request_of(order: &Order) -> Result<Request<Bytes>, String> {
    if !order.path.starts_with('/') {
        return Err(format!("the path {:?} must start with /", order.path));
    }
    let mut request = Request::builder().method(order.method.as_str()).uri(&order.path);
    for (name, value) in &order.headers {
        request = request.header(name, value);
    }
    request.body(order.body.clone().into()).map_err(|error| format!("that is no HTTP request: {error}"))
}

/// Returns the pool's place in the state.
fn find_pool(published: &Published, name: Option<&str>) -> Result<usize, String> {
    let directory = &published.directory;
    let found = match name {
        Some(name) => directory.position(name),
        None => (published.specs.len() == 1).then_some(0),
    };
    let ids = || Vec::from_iter(directory.pools().map(|(id, _)| id)).join(", ");
    let place = found.ok_or_else(|| format!("--pool must name one of the pools: {}", ids()))?;
    let pool = &published.specs[place].pool;
    if pool.endpoints.is_empty() {
        return Err(format!("the pool {} has no endpoints", pool.id()));
    }
    Ok(place)
}
