//! The routes behind `podpick wait` and `podpick resync`.

use std::collections::BTreeSet;
use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};

use crate::model::States;
use crate::status::{GatewayStatus, gateway_status};
use crate::sync::{Command, SharedGateways};
use crate::xds::Acks;

/// An Envoy that was waiting for us gets its endpoints on a stream of their own, which it retries within this time.
const XDS_RETRY: Duration = Duration::from_millis(700);

#[derive(Clone)]
pub(crate) struct Versions {
    states: States,
    gateways: SharedGateways,
    acks: Acks,
    started: Instant,
}

impl Versions {
    pub fn new(states: States, gateways: SharedGateways, acks: Acks) -> Self {
        Self { states, gateways, acks, started: Instant::now() }
    }
}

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
    /// The gateways that hold neither that version nor a later one.
    pub behind: Vec<GatewayStatus>,
    /// The Envoys that have not acknowledged the current endpoints, in words.
    #[serde(default)]
    pub unacknowledged: BTreeSet<String>,
}

pub(super) async fn behind(
    State(versions): State<Versions>,
    Query(query): Query<BehindQuery>,
) -> Json<Behind> {
    sleep_until(versions.started + XDS_RETRY).await;
    let published = versions.states.current();
    let current = published.as_ref().map(|published| published.version());
    let version = query.version.or(current);
    let unacknowledged =
        published.map(|published| versions.acks.behind(published.revision)).unwrap_or_default();
    versions.gateways.with(|gateways| {
        let behind = gateways
            .present()
            .filter(|(_, gateway)| version.is_none_or(|version| !gateways.has_reached(gateway, version)));
        Json(Behind {
            version: version.map(|version| version.to_string()),
            gateways: gateways.present().count(),
            unacknowledged,
            behind: behind.map(|(id, gateway)| gateway_status(id, gateway, current)).collect(),
        })
    })
}

#[derive(Deserialize)]
pub struct ResyncQuery {
    gateway: Option<String>,
}

/// Sends the state again to one gateway, or to all that are behind. Returns their ids.
pub(super) async fn resync(
    State(versions): State<Versions>,
    Query(query): Query<ResyncQuery>,
) -> Result<Json<Vec<String>>, (StatusCode, String)> {
    let current = versions.states.current().map(|published| published.version());
    let mut told = Vec::new();
    versions.gateways.with(|gateways| {
        for (id, gateway) in gateways.present().filter(|(_, gateway)| gateway.is_connected()) {
            let is_meant = query.gateway.as_ref().map_or(gateway.version() != current, |wanted| wanted == id);
            if is_meant && gateway.command(Command::Resync) {
                told.push(id.to_owned());
            }
        }
    });
    match query.gateway {
        Some(wanted) if told.is_empty() => {
            Err((StatusCode::NOT_FOUND, format!("no gateway {wanted:?} is connected\n")))
        }
        _ => Ok(Json(told)),
    }
}
