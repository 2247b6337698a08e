//! The routes behind `podpick wait` and `podpick resync`.

use std::collections::BTreeSet;
use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};

use super::Admin;
use super::status::{self, GatewayStatus};
use crate::gateways::Order;

/// An Envoy that was waiting for us gets its endpoints on a stream of their own, which it retries within this time.
const XDS_RETRY: Duration = Duration::from_millis(700);

#[derive(Deserialize)]
pub struct BehindQuery {
    version: Option<u64>,
}

#[derive(Deserialize, Serialize)]
pub struct Behind {
    /// The version asked about. `None` if that was the current one, and there is none yet.
    pub version: Option<String>,
    /// How many gateways there are.
    pub gateways: usize,
    /// Those that hold neither that version nor a later one.
    pub behind: Vec<GatewayStatus>,
    /// The Envoys that have not acknowledged the current endpoints, in words.
    #[serde(default)]
    pub unacknowledged: BTreeSet<String>,
}

pub async fn behind(State(admin): State<Admin>, Query(query): Query<BehindQuery>) -> Json<Behind> {
    tokio::time::sleep_until((admin.hub.started + XDS_RETRY).into()).await;
    let published = admin.hub.published();
    let current = published.as_ref().map(|published| published.version());
    let version = query.version.or(current);
    let gateways = admin.hub.gateways();
    let behind = gateways
        .present()
        .filter(|(_, gateway)| version.is_none_or(|version| !gateways.has_reached(gateway, version)));
    Json(Behind {
        version: version.map(|version| version.to_string()),
        gateways: gateways.present().count(),
        unacknowledged: published
            .map(|published| admin.hub.acks.behind(published.revision))
            .unwrap_or_default(),
        behind: behind.map(|(id, gateway)| status::gateway(id, gateway, current)).collect(),
    })
}

#[derive(Deserialize)]
pub struct ResyncQuery {
    gateway: Option<String>,
}

/// Sends the state again to one gateway, or to all that are behind. Returns their ids.
pub async fn resync(
    State(admin): State<Admin>,
    Query(query): Query<ResyncQuery>,
) -> Result<Json<Vec<String>>, (StatusCode, String)> {
    let current = admin.hub.published().map(|published| published.version());
    let mut told = Vec::new();
    for (id, gateway) in admin.hub.gateways().present().filter(|(_, gateway)| gateway.is_connected()) {
        if query.gateway.as_ref().map_or(gateway.version() != current, |wanted| wanted == id)
            && gateway.order(Order::Resync)
        {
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
