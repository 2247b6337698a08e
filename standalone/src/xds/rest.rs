//! Serves the Envoys of `run` their clusters, routes, certificate, filter and gate, as JSON over REST xDS.
//!
//! Files would do too, but Envoy never sees them again once their folder has been removed.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use bytes::Bytes;
use parking_lot::Mutex;
use podpick_controller::Controller;
use podpick_render::envoy::filter::Role;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use xxhash_rust::xxh3::xxh3_64;

use super::acks::{Acks, Registration};

/// A request is answered when there is news, or after this long.
const LONG_POLL: Duration = Duration::from_secs(30);
/// An Envoy that has rejected something gets it again after this long. The cause may have been a missing file.
const RETRY_REJECTED: Duration = Duration::from_secs(2);
/// The revision of an Envoy that has the newest resources, whichever state those were made for.
const NEWEST: Option<u64> = Some(u64::MAX);

/// A kind of resource.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Kind {
    name: &'static str,
    path: &'static str,
    type_url: &'static str,
}

pub const CLUSTERS: Kind = Kind {
    name: "clusters",
    path: "/v3/discovery:clusters",
    type_url: "type.googleapis.com/envoy.config.cluster.v3.Cluster",
};
pub const ROUTES: Kind = Kind {
    name: "routes",
    path: "/v3/discovery:routes",
    type_url: "type.googleapis.com/envoy.config.route.v3.RouteConfiguration",
};
pub const FILTER: Kind = Kind {
    name: "filter",
    path: "/v3/discovery:extension_configs",
    type_url: "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig",
};
pub const CERTIFICATE: Kind = Kind {
    name: "certificate",
    path: "/v3/discovery:secrets",
    type_url: "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret",
};
/// Envoy asks for it at the filter's path, by its name.
pub const GATE: Kind = Kind { name: "gate", ..FILTER };

/// One Envoy's requests for one kind.
struct Poller {
    registration: Registration,
    /// The version that it was last sent, until it asks again.
    offered: Option<String>,
    held: String,
}

pub struct Rest {
    acks: Acks,
    /// The discovery response of each kind.
    responses: watch::Sender<BTreeMap<Kind, Value>>,
    /// By node id.
    pollers: Mutex<HashMap<(String, Kind), Poller>>,
}

/// Envoy's `config_source` for all of this.
pub fn config_source(controller_cluster: &str) -> Value {
    let request_timeout = format!("{}s", 2 * LONG_POLL.as_secs());
    json!({"api_config_source": {
        "api_type": "REST", "cluster_names": [controller_cluster], "refresh_delay": "0.01s", "request_timeout": request_timeout,
    }})
}

impl Rest {
    pub fn new(acks: Acks) -> Arc<Self> {
        Arc::new(Self { acks, responses: watch::Sender::default(), pollers: Mutex::default() })
    }

    /// They give out a private key, and so answer only our own Envoys.
    pub fn routes(self: &Arc<Self>, controller: &Arc<Controller>) -> Router {
        let mut router = Router::new();
        for kind in [CLUSTERS, ROUTES, CERTIFICATE, FILTER] {
            let controller = controller.clone();
            let handler = async move |State(rest): State<Arc<Self>>, headers: HeaderMap, body: Bytes| {
                if !controller.access.has_secret(&headers) {
                    return StatusCode::UNAUTHORIZED.into_response();
                }
                rest.answer(kind, &body).await
            };
            router = router.route(kind.path, post(handler));
        }
        router.with_state(self.clone())
    }

    pub fn set(&self, kind: Kind, mut resources: Vec<Value>) {
        for resource in &mut resources {
            resource["@type"] = kind.type_url.into();
        }
        let resources = Value::from(resources);
        let version = xxh3_64(resources.to_string().as_bytes()).to_string();
        let response = json!({"version_info": version, "type_url": kind.type_url, "resources": resources});
        self.responses.send_modify(|responses| drop(responses.insert(kind, response)));
        for (_, poller) in self.pollers.lock().iter().filter(|((_, own), _)| *own == kind) {
            self.record(kind, poller);
        }
    }

    /// A new process holds nothing, and has rejected nothing.
    pub fn forget(&self, node: &str) {
        self.pollers.lock().retain(|(known, _), _| known != node);
    }

    /// No pool waits for a new filter, which can take seconds to compile.
    fn record(&self, kind: Kind, poller: &Poller) {
        let is_current =
            self.responses.borrow().get(&kind).is_some_and(|newest| newest["version_info"] == poller.held);
        poller.registration.update(|subscriber| {
            subscriber.revision = NEWEST.filter(|_| is_current || kind == FILTER || kind == GATE);
            if is_current {
                (subscriber.owes_since, subscriber.rejection) = (None, None);
            } else {
                subscriber.owes_since.get_or_insert_with(Instant::now);
            }
        });
    }

    /// Over REST, Envoy acknowledges a version by asking with it, and rejects one by asking with the one before. Returns
    /// whether it has rejected one.
    fn handle_request(&self, node: &str, kind: Kind, held: &str) -> bool {
        let mut pollers = self.pollers.lock();
        let new = || Poller { registration: self.acks.register(), offered: None, held: String::new() };
        let poller = pollers.entry((node.to_owned(), kind)).or_insert_with(new);
        let is_rejected = poller.offered.take().is_some_and(|offered| offered != held);
        held.clone_into(&mut poller.held);
        poller.registration.update(|subscriber| {
            node.clone_into(&mut subscriber.node);
            subscriber.rejection = is_rejected
                .then(|| format!("its new {}, and keeps the old. Its log has the cause", kind.name));
        });
        self.record(kind, poller);
        is_rejected
    }

    async fn answer(&self, kind: Kind, body: &[u8]) -> Response {
        let Ok(request) = serde_json::from_slice::<Value>(body) else {
            return StatusCode::BAD_REQUEST.into_response();
        };
        let kind = if request["resource_names"][0] == Role::Gate.name() { GATE } else { kind };
        let [node, held] =
            [&request["node"]["id"], &request["version_info"]].map(|text| text.as_str().unwrap_or_default());
        if self.handle_request(node, kind, held) {
            sleep(RETRY_REJECTED).await;
        }
        let mut responses = self.responses.subscribe();
        let is_news = |all: &BTreeMap<Kind, Value>| {
            all.get(&kind).is_some_and(|response| response["version_info"] != held)
        };
        let news = async { responses.wait_for(is_news).await.map(|all| all[&kind].clone()) };
        let Ok(Ok(response)) = timeout(LONG_POLL, news).await else {
            return StatusCode::NOT_MODIFIED.into_response();
        };
        if let Some(poller) = self.pollers.lock().get_mut(&(node.to_owned(), kind)) {
            poller.offered = response["version_info"].as_str().map(str::to_owned);
        }
        Json(response).into_response()
    }
}
