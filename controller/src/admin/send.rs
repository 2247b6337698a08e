//! `/send`: sends one request to every pod of a pool. That is how operators reach the servers' admin paths.

use std::time::Duration;

use axum::extract::State;
use axum::http::{Request, StatusCode};
use axum::{Extension, Json};
use bytes::Bytes;
use futures::{StreamExt, stream};
use podpick_wire::state::{Endpoint, Pool};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::connections::Caller;
use crate::model::{Published, States};
use crate::scrape::Readings;

/// This many pods have the request at once.
const AT_ONCE: usize = 256;
/// The rest of a pod's answer is dropped.
const LONGEST_ANSWER: usize = 64 << 10;

#[derive(Clone)]
pub(crate) struct Sender {
    pub states: States,
    pub readings: watch::Receiver<Readings>,
    pub has_token: bool,
}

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

type Failure = (StatusCode, String);

pub(super) async fn handle(
    State(sender): State<Sender>,
    Extension(caller): Extension<Caller>,
    Json(order): Json<Order>,
) -> Result<Json<Vec<PodAnswer>>, Failure> {
    // `--allow-unauthenticated` must not open the paths that the gateways keep closed.
    if !sender.has_token && !caller.ip.to_canonical().is_loopback() {
        return Err((StatusCode::FORBIDDEN, "without a token, this is served on loopback only\n".to_owned()));
    }
    let invalid = |cause: String| (StatusCode::UNPROCESSABLE_ENTITY, cause + "\n");
    let request = request_of(&order).map_err(invalid)?;
    let published =
        sender.states.current().ok_or_else(|| invalid("the pools are not known yet".to_owned()))?;
    let pool = find_pool(&published, order.pool.as_deref()).map_err(invalid)?;
    caller.keep_open();

    let deadline = tokio::time::Instant::now() + Duration::from_millis(order.timeout_ms.into());
    let readings = sender.readings.borrow().clone();
    let ask = |Endpoint { address, name, .. }| {
        let (client, request) = (readings.serving_client(&pool.id(), &address), request.clone());
        async move {
            let (mut body, mut length) = (Vec::new(), 0);
            let keep = |bytes: &[u8]| {
                body.extend(bytes.iter().take(LONGEST_ANSWER - body.len()));
                length += bytes.len();
            };
            let outcome = match client {
                Some(client) => {
                    client.send_once(request, deadline, keep).await.map_err(|cause| cause.into_text())
                }
                None => Err("it has only just joined the pool".to_owned()),
            };
            let (status, text) = match outcome {
                Ok(status) => (Some(status.as_u16()), String::from_utf8_lossy(&body).into_owned()),
                Err(cause) => (None, cause),
            };
            PodAnswer { address, name, status, text, truncated: status.is_some() && length > LONGEST_ANSWER }
        }
    };
    let mut answers: Vec<_> =
        stream::iter(pool.endpoints.clone()).map(ask).buffer_unordered(AT_ONCE).collect().await;
    answers.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Json(answers))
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

fn find_pool<'a>(published: &'a Published, name: Option<&str>) -> Result<&'a Pool, String> {
    let directory = &published.directory;
    let found = match (name, directory.state().pools.as_slice()) {
        (Some(name), _) => directory.pool(name).map(|(_, pool)| pool),
        (None, [only]) => Some(only),
        (None, _) => None,
    };
    let ids = || Vec::from_iter(directory.pools().map(|(id, _)| id)).join(", ");
    let pool = found.ok_or_else(|| format!("--pool must name one of the pools: {}", ids()))?;
    if pool.endpoints.is_empty() {
        return Err(format!("the pool {} has no endpoints", pool.id()));
    }
    Ok(pool)
}
