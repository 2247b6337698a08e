//! The routes behind `podpick wait` and `podpick resync`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use podpick_common::watched::Progress;
use podpick_controller::stream::Command;
use serde::{Deserialize, Serialize};
use tokio::time::sleep_until;

use super::Failure;
use crate::Admin;
use crate::status::{GatewayStatus, gateway_status};

/// An Envoy that was waiting for us gets its endpoints on a stream of their own, which it retries within this time.
const XDS_RETRY: Duration = Duration::from_millis(700);

#[derive(Deserialize)]
pub struct BehindQuery {
    version: Option<u64>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Behind {
    /// The version asked about. `None` if that was the current one, and there is none yet.
    pub version: Option<String>,
    /// How many gateways there are.
    pub gateways: usize,
    /// The gateways that hold neither that version nor a later one.
    pub behind: Vec<GatewayStatus>,
    /// The Envoys that have not acknowledged the current endpoints, in words.
    pub unacknowledged: BTreeSet<String>,
    /// A file has changed, and the current version does not show that yet.
    pub is_reading: bool,
    /// What is wrong with the files, where their last good versions are in force.
    pub rejected: Vec<String>,
}

pub(super) async fn behind(
    State(admin): State<Arc<Admin>>,
    Query(query): Query<BehindQuery>,
) -> Json<Behind> {
    sleep_until(admin.started + XDS_RETRY).await;
    // A change passes through these in this order.
    let is_reading = admin.files.iter().any(Progress::is_behind) || admin.controller.has_unhandled_specs();
    let (published, gateways) = (admin.controller.state(), admin.controller.gateways.lock());
    let listed =
        published.iter().flat_map(|published| &published.specs).filter(|spec| spec.pool.namespace.is_empty());
    let bad_routing =
        listed.filter_map(|spec| Some(format!("pool {}: {}", spec.pool.name, spec.routing_error.as_ref()?)));
    let rejected = admin.files.iter().filter_map(Progress::rejection).chain(bad_routing).collect();
    let current = published.as_ref().map(|published| published.version());
    let version = query.version.or(current);
    let behind = gateways
        .present()
        .filter(|(_, gateway)| version.is_none_or(|version| !gateways.has_reached(gateway, version)));
    Json(Behind {
        version: version.map(|version| version.to_string()),
        gateways: gateways.present().count(),
        behind: behind.map(|(id, gateway)| gateway_status(id, gateway, current)).collect(),
        unacknowledged: published.map(|published| admin.acks.behind(published.revision)).unwrap_or_default(),
        is_reading,
        rejected,
    })
}

#[derive(Deserialize)]
pub struct ResyncQuery {
    gateway: Option<String>,
}

/// Sends the state again to one gateway, or to all that are behind. Returns their ids.
pub(super) async fn resync(
    State(admin): State<Arc<Admin>>,
    Query(query): Query<ResyncQuery>,
) -> Result<Json<Vec<String>>, Failure> {
    let current = admin.controller.state().map(|published| published.version());
    let mut told = Vec::new();
    for (id, gateway) in admin.controller.gateways.lock().present() {
        let is_meant = query.gateway.as_ref().map_or(gateway.version() != current, |wanted| wanted == id);
        if is_meant && gateway.command(Command::Resync) {
            told.push(id.to_owned());
        }
    }
    match query.gateway {
        Some(wanted) if told.is_empty() => {
            Err((StatusCode::NOT_FOUND, format!("no gateway {wanted:?} is connected\n")))
        }
        _ => Ok(Json(told)),
    }
}
