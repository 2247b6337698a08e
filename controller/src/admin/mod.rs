//! The admin HTTP port.

mod connections;
pub mod explain;
mod guard;
pub mod send;
pub(crate) mod standby;
pub mod versions;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{StatusCode, header};
use axum::middleware::from_fn_with_state;
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use sha2::{Digest, Sha256};
use tokio::net::TcpListener;

use crate::access::Access;
use crate::status::history::History;
use crate::status::{StatusCache, metrics, readiness};

/// Twice the default of maxBodyBytes, so that any usual request can be explained.
const MAX_BODY_BYTES: usize = 64 << 20;

/// What each group of routes works with.
pub(crate) struct Routes {
    pub status: StatusCache,
    pub history: History,
    pub explain: explain::Explainer,
    pub send: send::Sender,
    pub versions: versions::Versions,
    pub standby: standby::Standby,
    pub wasm_module: &'static [u8],
}

pub(crate) async fn serve(listener: TcpListener, routes: Routes, access: Arc<Access>) -> anyhow::Result<()> {
    let explain =
        post(explain::handle).with_state(routes.explain).layer(DefaultBodyLimit::max(MAX_BODY_BYTES));
    // A layer wraps the routes above it, so the guard runs before a standby passes anything on.
    let private = Router::new()
        .route("/resync", post(versions::resync).with_state(routes.versions.clone()))
        .route("/explain", explain)
        .route("/behind", get(versions::behind).with_state(routes.versions))
        .route("/status", get(status))
        .route("/history", get(async move || Json(routes.history.samples())))
        .route_layer(from_fn_with_state(routes.standby, standby::pass_on))
        .route("/send", post(send::handle).with_state(routes.send))
        .route_layer(from_fn_with_state(access.clone(), guard::private));
    let for_monitors = Router::new()
        .route("/readyz", get(overall_readiness))
        .route("/readyz/controller", get(controller_readiness))
        .route("/readyz/pools/{*name}", get(pool_readiness))
        .route("/metrics", get(metrics_page))
        .route_layer(from_fn_with_state(access, guard::for_monitors));
    let public =
        module_routes(routes.wasm_module).route("/", get(page)).route("/healthz", get(async || "ok\n"));
    let router = private.merge(for_monitors).with_state(routes.status).merge(public);
    connections::serve(listener, router).await
}

fn module_routes(module: &'static [u8]) -> Router {
    let download = move || ([(header::CONTENT_TYPE, "application/wasm")], module).into_response();
    let sha256 = format!("{:x}", Sha256::digest(module));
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

async fn page() -> impl IntoResponse {
    let policy =
        "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'";
    ([(header::CONTENT_SECURITY_POLICY, policy)], Html(include_str!("page.html")))
}

/// 200, or 503 with each reason on a line.
fn verdict(reasons: Vec<String>) -> (StatusCode, String) {
    if reasons.is_empty() {
        (StatusCode::OK, "ok\n".to_owned())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, reasons.join("\n") + "\n")
    }
}

async fn status(State(cache): State<StatusCache>) -> Response {
    Json(&*cache.get().await).into_response()
}

async fn overall_readiness(State(cache): State<StatusCache>) -> (StatusCode, String) {
    verdict(readiness::of_everything(&*cache.get().await))
}

async fn controller_readiness(State(cache): State<StatusCache>) -> (StatusCode, String) {
    verdict(readiness::of_controller(&*cache.get().await))
}

async fn pool_readiness(State(cache): State<StatusCache>, Path(name): Path<String>) -> (StatusCode, String) {
    readiness::of_pool(&*cache.get().await, &name)
        .map_or((StatusCode::NOT_FOUND, "no such pool\n".to_owned()), verdict)
}

async fn metrics_page(State(cache): State<StatusCache>) -> impl IntoResponse {
    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, content_type)], metrics::page(cache.get().await))
}
