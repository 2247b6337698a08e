//! Serves the Envoys of `run` their clusters, routes and filter, as JSON over REST xDS.
//!
//! Files would do too, but Envoy never sees them again once their folder has been removed.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use bytes::Bytes;
use podpick_controller::lock::lock;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use xxhash_rust::xxh3::xxh3_64;

/// A request is answered when there is news, or after this long.
const LONG_POLL: Duration = Duration::from_secs(30);
/// An Envoy that has rejected something gets it again after this long. The cause may have been a missing file.
const RETRY_REJECTED: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Clusters,
    Routes,
    Filter,
}

impl Kind {
    fn path(self) -> &'static str {
        match self {
            Self::Clusters => "/v3/discovery:clusters",
            Self::Routes => "/v3/discovery:routes",
            Self::Filter => "/v3/discovery:extension_configs",
        }
    }

    fn type_url(self) -> &'static str {
        match self {
            Self::Clusters => "type.googleapis.com/envoy.config.cluster.v3.Cluster",
            Self::Routes => "type.googleapis.com/envoy.config.route.v3.RouteConfiguration",
            Self::Filter => "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig",
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Clusters => "clusters",
            Self::Routes => "routes",
            Self::Filter => "filter",
        }
    }
}

/// How far one Envoy is with one kind of resource.
#[derive(Default)]
struct Progress {
    offered: Option<String>,
    held: String,
    is_rejected: bool,
}

#[derive(Default)]
pub struct Xds {
    /// The discovery response of each kind.
    responses: watch::Sender<BTreeMap<Kind, Value>>,
    /// By node id.
    progress: Mutex<HashMap<(String, Kind), Progress>>,
}

/// Envoy's `config_source` for all of this.
pub fn config_source(controller_cluster: &str) -> Value {
    let request_timeout = format!("{}s", 2 * LONG_POLL.as_secs());
    json!({"api_config_source": {
        "api_type": "REST", "cluster_names": [controller_cluster], "refresh_delay": "0.01s", "request_timeout": request_timeout,
    }})
}

impl Xds {
    pub fn routes(self: &Arc<Self>) -> Router {
        let mut router = Router::new();
        for kind in [Kind::Clusters, Kind::Routes, Kind::Filter] {
            let handler =
                async move |State(xds): State<Arc<Self>>, body: Bytes| xds.answer(kind, &body).await;
            router = router.route(kind.path(), post(handler));
        }
        router.with_state(self.clone())
    }

    pub fn set(&self, kind: Kind, mut resources: Vec<Value>) {
        for resource in &mut resources {
            resource["@type"] = kind.type_url().into();
        }
        let resources = Value::from(resources);
        let version = xxh3_64(resources.to_string().as_bytes()).to_string();
        let response = json!({"version_info": version, "type_url": kind.type_url(), "resources": resources});
        self.responses.send_modify(|responses| drop(responses.insert(kind, response)));
    }

    /// A new process holds nothing, and has rejected nothing.
    pub fn forget(&self, node: &str) {
        lock(&self.progress).retain(|(known, _), _| known != node);
    }

    pub fn is_held_by(&self, node: &str, kind: Kind) -> bool {
        let held = lock(&self.progress).get(&(node.to_owned(), kind)).map(|progress| progress.held.clone());
        self.responses
            .borrow()
            .get(&kind)
            .is_some_and(|response| response["version_info"].as_str() == held.as_deref())
    }

    pub fn rejection(&self) -> Option<String> {
        let progress = lock(&self.progress);
        let (node, kind) =
            progress.iter().filter(|(_, progress)| progress.is_rejected).map(|(key, _)| key).min()?;
        Some(format!(
            "the Envoy {node} rejected its new {}, and keeps the old. Its log has the cause",
            kind.name()
        ))
    }

    /// Over REST, Envoy acknowledges a version by asking with it, and rejects one by asking with the one before.
    async fn answer(&self, kind: Kind, body: &[u8]) -> Response {
        let Ok(request) = serde_json::from_slice::<Value>(body) else {
            return StatusCode::BAD_REQUEST.into_response();
        };
        let key = (request["node"]["id"].as_str().unwrap_or_default().to_owned(), kind);
        let held = request["version_info"].as_str().unwrap_or_default();
        let is_rejected = {
            let mut all = lock(&self.progress);
            let progress = all.entry(key.clone()).or_default();
            progress.is_rejected = progress.offered.take().is_some_and(|offered| offered != held);
            held.clone_into(&mut progress.held);
            progress.is_rejected
        };
        if is_rejected {
            sleep(RETRY_REJECTED).await;
        }
        let mut responses = self.responses.subscribe();
        let is_news = |all: &BTreeMap<Kind, Value>| {
            all.get(&kind).is_some_and(|response| response["version_info"] != held)
        };
        let news = async { responses.wait_for(is_news).await.map(|all| all[&kind].clone()) };
        if is_rejected && self.is_held_by(&key.0, kind) {
            lock(&self.progress).entry(key.clone()).or_default().is_rejected = false;
        }
        let Ok(Ok(response)) = timeout(LONG_POLL, news).await else {
            return StatusCode::NOT_MODIFIED.into_response();
        };
        lock(&self.progress).entry(key).or_default().offered =
            response["version_info"].as_str().map(str::to_owned);
        Json(response).into_response()
    }
}
