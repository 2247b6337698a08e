//! The admin HTTP port.

mod metrics;
mod readiness;
pub mod status;

use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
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
    fn status(&self) -> Status {
        status::collect(&self.hub, lock(&self.children.0).clone())
    }
}

pub async fn serve(listener: TcpListener, admin: Admin) -> anyhow::Result<()> {
    let routes = Router::new()
        .route("/", get(async |State(admin): State<Admin>| crate::commands::status::to_text(&admin.status())))
        .route("/healthz", get(async || "ok\n"))
        .route(
            "/readyz",
            get(async |State(admin): State<Admin>| verdict(readiness::reasons(&admin.status()))),
        )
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

async fn metrics(State(admin): State<Admin>) -> impl IntoResponse {
    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, content_type)], metrics::page(admin.status()))
}
