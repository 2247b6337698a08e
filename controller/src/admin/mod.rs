//! The admin HTTP port.

pub mod advice;
mod connections;
pub mod explain;
mod metrics;
pub mod readiness;
mod standby;
pub mod status;
pub mod versions;

use std::sync::{Arc, Mutex};

use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use tokio::net::TcpListener;

use self::status::{EnvoyStatus, Status};
use crate::access::Access;
use crate::hub::{Hub, lock};
use crate::module;

const MAX_BODY_BYTES: usize = 64 << 20;

/// The Envoys that `podpick run` supervises.
#[derive(Clone, Default)]
pub struct Children(pub Arc<Mutex<Vec<EnvoyStatus>>>);

#[derive(Clone)]
pub struct Admin {
    pub hub: Arc<Hub>,
    pub access: Arc<Access>,
    pub children: Children,
}

impl Admin {
    pub fn status(&self) -> Status {
        let mut status = status::collect(&self.hub, lock(&self.children.0).clone());
        status.warnings.extend(self.access.warning());
        status
    }
}

pub async fn serve(listener: TcpListener, admin: Admin) -> anyhow::Result<()> {
    let routes = Router::new()
        .route("/resync", post(versions::resync))
        .route("/explain", post(explain::handle).layer(DefaultBodyLimit::max(MAX_BODY_BYTES)))
        .route_layer(middleware::from_fn_with_state(admin.clone(), guard))
        .route("/behind", get(versions::behind))
        .route("/status", get(async |State(admin): State<Admin>| Json(admin.status())))
        .route_layer(middleware::from_fn_with_state(admin.clone(), standby::pass_on))
        .route("/", get(page))
        .route("/healthz", get(async || "ok\n"))
        .route(
            "/readyz",
            get(async |State(admin): State<Admin>| verdict(readiness::of_everything(&admin.status()))),
        )
        .route(
            "/readyz/controller",
            get(async |State(admin): State<Admin>| verdict(readiness::of_controller(&admin.hub))),
        )
        .route("/readyz/pools/{*name}", get(pool_readiness))
        .route("/metrics", get(metrics))
        .route("/podpick.wasm", get(async || ([(header::CONTENT_TYPE, "application/wasm")], module::WASM)))
        .route("/modules/{sha256}/podpick.wasm", get(module_by_hash))
        .route("/podpick.wasm.sha256", get(async || module::sha256() + "\n"))
        .with_state(admin);
    connections::serve(listener, routes).await
}

async fn guard(State(admin): State<Admin>, request: Request, next: Next) -> Response {
    if admin.access.allows(request.headers()) {
        return next.run(request).await;
    }
    let advice = "this needs the controller's token: set PODPICK_TOKEN, or send it as a bearer token\n";
    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], advice).into_response()
}

async fn page() -> impl IntoResponse {
    let policy =
        "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'";
    ([(header::CONTENT_SECURITY_POLICY, policy)], Html(include_str!("page.html")))
}

/// During an upgrade, the module may be another replica's. Istio's agent tries again after a 503.
async fn module_by_hash(Path(sha256): Path<String>) -> Response {
    if sha256 == module::sha256() {
        ([(header::CONTENT_TYPE, "application/wasm")], module::WASM).into_response()
    } else {
        (
            StatusCode::SERVICE_UNAVAILABLE,
            [(header::CONNECTION, "close")],
            "this controller has another module\n",
        )
            .into_response()
    }
}

/// 200, or 503 with each reason on a line.
fn verdict(reasons: Vec<String>) -> (StatusCode, String) {
    if reasons.is_empty() {
        (StatusCode::OK, "ok\n".to_owned())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, reasons.join("\n") + "\n")
    }
}

async fn pool_readiness(State(admin): State<Admin>, Path(name): Path<String>) -> (StatusCode, String) {
    readiness::of_pool(&admin.status(), &name)
        .map_or((StatusCode::NOT_FOUND, "no such pool\n".to_owned()), verdict)
}

async fn metrics(State(admin): State<Admin>) -> impl IntoResponse {
    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, content_type)], metrics::page(admin.status()))
}
