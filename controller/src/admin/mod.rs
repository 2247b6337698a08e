//! The admin HTTP port.

mod metrics;
pub mod readiness;
pub mod status;
pub mod versions;

use std::sync::{Arc, Mutex};

use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use tokio::net::TcpListener;

use self::status::{EnvoyStatus, Status};
use crate::hub::{Hub, lock};
use crate::module;

/// The Envoys that `podpick run` supervises.
#[derive(Clone, Default)]
pub struct Children(pub Arc<Mutex<Vec<EnvoyStatus>>>);

#[derive(Clone)]
pub struct Admin {
    pub hub: Arc<Hub>,
    pub children: Children,
}

impl Admin {
    pub fn status(&self) -> Status {
        status::collect(&self.hub, lock(&self.children.0).clone())
    }
}

pub async fn serve(listener: TcpListener, admin: Admin) -> anyhow::Result<()> {
    let routes = Router::new()
        .route("/", get(async |State(admin): State<Admin>| crate::commands::status::to_text(&admin.status())))
        .route("/healthz", get(async || "ok\n"))
        .route(
            "/readyz",
            get(async |State(admin): State<Admin>| verdict(readiness::of_everything(&admin.status()))),
        )
        .route(
            "/readyz/controller",
            get(async |State(admin): State<Admin>| verdict(readiness::of_controller(&admin.status()))),
        )
        .route("/readyz/pools/{*name}", get(pool_readiness))
        .route("/behind", get(versions::behind))
        .route("/resync", post(versions::resync))
        .route("/status", get(async |State(admin): State<Admin>| Json(admin.status())))
        .route("/metrics", get(metrics))
        .route("/podpick.wasm", get(async || ([(header::CONTENT_TYPE, "application/wasm")], module::WASM)))
        .route("/podpick.wasm.sha256", get(async || module::sha256() + "\n"))
        .with_state(admin);
    Ok(axum::serve(listener, routes).await?)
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
