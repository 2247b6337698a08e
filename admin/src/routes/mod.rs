//! The admin HTTP port.

mod connections;
pub mod explain;
mod guard;
mod page;
pub mod requests;
mod restart;
pub mod send;
mod standby;
pub mod versions;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::{StatusCode, header};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use podpick_common::grpc_health::Judge;
use podpick_common::port::Port;
use podpick_render::module::{WASM, wasm_sha256};
use podpick_standalone::supervisor::READY_PATH;
use serde::Deserialize;

use crate::{Admin, metrics};

/// Twice the default of maxBodyBytes, so that any usual request can be explained.
const MAX_BODY_BYTES: usize = 64 << 20;

type Failure = (StatusCode, String);

pub async fn serve(admin: Arc<Admin>, port: Port) -> anyhow::Result<()> {
    // A layer wraps the routes above it, so the guard runs before a standby passes anything on.
    let private = Router::new()
        .route("/resync", post(versions::resync))
        .route("/explain", post(explain::handle).layer(DefaultBodyLimit::max(MAX_BODY_BYTES)))
        .route("/behind", get(versions::behind))
        .route("/status", get(status))
        .route("/history", get(history))
        .route("/requests", get(requests::handle))
        .route_layer(from_fn_with_state(admin.clone(), standby::pass_on))
        .route("/send", post(send::handle))
        .route("/restart", post(restart::handle))
        .route_layer(from_fn_with_state(admin.clone(), guard::private));
    let for_monitors = Router::new()
        .route("/readyz", get(readiness))
        .route("/readyz/{*service}", get(readiness))
        .route("/metrics", get(metrics_page))
        .route_layer(from_fn_with_state(admin.clone(), guard::for_monitors));
    let public = module_routes().merge(page::routes()).route("/healthz", get(async || "ok\n"));
    let router = private.merge(for_monitors).with_state(admin.clone()).merge(public);
    tokio::select! {
        ended = connections::serve(port, router) => ended,
        ended = admin.keep_records() => ended,
    }
}

/// What the Envoys of `run` pass on from their own port. Anyone can ask that, so it gives no reasons.
pub fn for_load_balancers(admin: Arc<Admin>) -> Router {
    let answer = async move || match admin.reasons("usable").await {
        Some(reasons) if reasons.is_empty() => (StatusCode::OK, "ok\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
    };
    Router::new().route(READY_PATH, get(answer))
}

fn module_routes() -> Router {
    let download = || ([(header::CONTENT_TYPE, "application/wasm")], WASM).into_response();
    let sha256 = wasm_sha256();
    let sha256_line = format!("{sha256}\n");
    // During an upgrade, the module may be another replica's. Istio's agent tries again after a 503.
    let by_hash = async move |Path(wanted): Path<String>| {
        if wanted == sha256 {
            return download();
        }
        let close = [(header::CONNECTION, "close")];
        (StatusCode::SERVICE_UNAVAILABLE, close, "this controller has another module\n").into_response()
    };
    Router::new()
        .route("/podpick.wasm", get(async move || download()))
        .route("/modules/{sha256}/podpick.wasm", get(by_hash))
        .route("/podpick.wasm.sha256", get(sha256_line))
}

async fn status(State(admin): State<Arc<Admin>>) -> Response {
    Json(&*admin.status().await).into_response()
}

#[derive(Deserialize)]
struct HistoryQuery {
    #[serde(default)]
    since: u64,
}

async fn history(State(admin): State<Arc<Admin>>, Query(query): Query<HistoryQuery>) -> Response {
    Json(admin.history.since(query.since)).into_response()
}

/// 200, or 503 with each reason on a line. What follows `/readyz/` is the name of a service of gRPC health.
async fn readiness(State(admin): State<Arc<Admin>>, service: Option<Path<String>>) -> (StatusCode, String) {
    let service = service.map(|Path(service)| service).unwrap_or_default();
    match admin.reasons(&service).await {
        None => (StatusCode::NOT_FOUND, "no such pool\n".to_owned()),
        Some(reasons) if reasons.is_empty() => (StatusCode::OK, "ok\n".to_owned()),
        Some(reasons) => (StatusCode::SERVICE_UNAVAILABLE, reasons.join("\n") + "\n"),
    }
}

async fn metrics_page(State(admin): State<Arc<Admin>>) -> impl IntoResponse {
    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, content_type)], metrics::text(&*admin.status().await))
}
