//! Serves each pool's endpoints to Envoy, since `override_host` only takes addresses that its cluster has.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use envoy_types::pb::envoy::config::core::v3::{Address, Metadata, SocketAddress, address, socket_address};
use envoy_types::pb::envoy::config::endpoint::v3::{
    ClusterLoadAssignment, Endpoint, LbEndpoint, LocalityLbEndpoints, lb_endpoint,
};
use envoy_types::pb::envoy::service::discovery::v3::{
    DeltaDiscoveryRequest, DeltaDiscoveryResponse, DiscoveryRequest, DiscoveryResponse,
};
use envoy_types::pb::envoy::service::endpoint::v3::endpoint_discovery_service_server::{
    EndpointDiscoveryService, EndpointDiscoveryServiceServer,
};
use envoy_types::pb::google::protobuf::value::Kind;
use envoy_types::pb::google::protobuf::{Any, Struct, Value};
use futures::StreamExt;
use futures::stream::BoxStream;
use podpick_core::directory::Route;
use podpick_wire::config::PluginConfig;
use podpick_wire::names::ALL_POOLS;
use prost::Message;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tonic::{Request, Response, Status, Streaming};

use super::acks::{Acks, LINGER, Registration};
use podpick_common::text::one_line;
use podpick_controller::Controller;
use podpick_controller::model::PoolSpec;
use podpick_controller::publish::Published;
use podpick_render::transport::{KEY_HEADERS, KEY_NAMESPACE, TLS_HOST_KEY};

const TYPE_URL: &str = "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment";
const SOCKET_MATCH: &str = "envoy.transport_socket_match";

pub struct Endpoints {
    controller: Arc<Controller>,
    acks: Acks,
}

impl Endpoints {
    pub fn server(controller: Arc<Controller>, acks: Acks) -> EndpointDiscoveryServiceServer<Self> {
        EndpointDiscoveryServiceServer::new(Self { controller, acks })
    }
}

#[tonic::async_trait]
impl EndpointDiscoveryService for Endpoints {
    type StreamEndpointsStream = BoxStream<'static, Result<DiscoveryResponse, Status>>;
    type DeltaEndpointsStream = BoxStream<'static, Result<DeltaDiscoveryResponse, Status>>;

    async fn stream_endpoints(
        &self,
        request: Request<Streaming<DiscoveryRequest>>,
    ) -> Result<Response<Self::StreamEndpointsStream>, Status> {
        let subscription = Subscription {
            controller: self.controller.clone(),
            gets_keys: self.controller.access.has_secret(request.metadata().as_ref()),
            requests: request.into_inner(),
            states: self.controller.states(),
            registration: self.acks.register(),
            names: Vec::new(),
            sent: Vec::new(),
            compared_with: Weak::new(),
            nonce: 0,
            is_accepted: false,
            has_endpoints: false,
            orphaned_since: None,
        };
        let responses = futures::stream::unfold(subscription, |mut subscription| async {
            Some((Ok(subscription.next().await?), subscription))
        });
        Ok(Response::new(Box::pin(responses.take_until(self.controller.leadership.until_not_serving()))))
    }

    async fn delta_endpoints(
        &self,
        _: Request<Streaming<DeltaDiscoveryRequest>>,
    ) -> Result<Response<Self::DeltaEndpointsStream>, Status> {
        Err(Status::unimplemented("use api_type GRPC"))
    }

    async fn fetch_endpoints(
        &self,
        _: Request<DiscoveryRequest>,
    ) -> Result<Response<DiscoveryResponse>, Status> {
        Err(Status::unimplemented("use api_type GRPC"))
    }
}

struct Subscription {
    controller: Arc<Controller>,
    /// Without a token, any user of the machine can subscribe.
    gets_keys: bool,
    requests: Streaming<DiscoveryRequest>,
    states: watch::Receiver<Option<Arc<Published>>>,
    registration: Registration,
    names: Vec<String>,
    /// The last response, and whether Envoy has accepted it.
    sent: Vec<ClusterLoadAssignment>,
    nonce: u64,
    is_accepted: bool,
    /// `sent` is known to be right for this state and for `names`, so an acknowledgement need not build it again.
    compared_with: Weak<Published>,
    /// Envoy has taken a response, from us or from an earlier controller.
    has_endpoints: bool,
    /// Since when a cluster that had a pool has had none.
    orphaned_since: Option<Instant>,
}

impl Subscription {
    /// Waits until the clusters that Envoy asked for differ from what it was last sent.
    async fn next(&mut self) -> Option<DiscoveryResponse> {
        loop {
            let lingering =
                self.orphaned_since.map(|since| since + LINGER).filter(|&end| end > Instant::now());
            tokio::select! {
                Ok(()) = self.states.changed() => {}
                request = self.requests.message() => self.handle_request(request.ok()??),
                () = sleep_until(lingering.unwrap_or_else(Instant::now)), if lingering.is_some() => {}
            }
            let Some(published) = self.states.borrow_and_update().clone() else { continue };
            if self.names.is_empty() {
                continue;
            }
            if let Some(resources) = self.changes(&published) {
                self.sent = resources;
                self.nonce += 1;
                self.is_accepted = false;
                self.registration.update(|subscriber| {
                    subscriber.owes_since.get_or_insert_with(Instant::now);
                });
                return Some(DiscoveryResponse {
                    nonce: self.nonce.to_string(),
                    version_info: published.version().to_string(),
                    resources: self.sent.iter().map(to_any).collect(),
                    type_url: TYPE_URL.to_owned(),
                    ..DiscoveryResponse::default()
                });
            }
            if self.is_accepted || self.sent.is_empty() {
                self.registration.update(|subscriber| subscriber.revision = Some(published.revision));
            }
        }
    }

    fn handle_request(&mut self, request: DiscoveryRequest) {
        let is_answer = request.response_nonce == self.nonce.to_string();
        let rejection = request.error_detail.map(|error| format!("its endpoints: {}", error.message));
        self.has_endpoints = !request.version_info.is_empty();
        if is_answer {
            self.is_accepted = rejection.is_none();
        }
        if let Some(cause) = &rejection {
            tracing::error!("an Envoy rejected {}", one_line(cause));
        }
        if self.names != request.resource_names {
            self.names = request.resource_names;
            self.compared_with = Weak::new();
        }
        self.registration.update(|subscriber| {
            subscriber.clusters.clone_from(&self.names);
            // Envoy may name itself in its first request only.
            if let Some(node) = request.node {
                subscriber.node = node.id;
            }
            if is_answer {
                subscriber.owes_since = None;
                subscriber.rejection = rejection;
            }
        });
    }

    /// A cluster whose pool has gone keeps its endpoints for a while, since the filter hears of that after Envoy does.
    /// So does one whose pool a new controller cannot list yet.
    fn changes(&mut self, published: &Arc<Published>) -> Option<Vec<ClusterLoadAssignment>> {
        let pools: Vec<_> = self.names.iter().map(|name| pools_of(published, name)).collect();
        if pools.iter().any(|specs| !specs.is_empty()) {
            self.orphaned_since = None;
        } else if self.has_endpoints {
            if self.controller.gateways.lock().is_any_behind() {
                self.orphaned_since = None;
            }
            let has_just_gone = self.orphaned_since.get_or_insert_with(Instant::now).elapsed() < LINGER;
            if has_just_gone || !published.directory.state().unlisted.is_empty() {
                return None;
            }
        }
        if self.compared_with.ptr_eq(&Arc::downgrade(published)) {
            return None;
        }
        self.compared_with = Arc::downgrade(published);
        let resources: Vec<_> = self
            .names
            .iter()
            .zip(pools)
            .map(|(name, specs)| assignment(name, &specs, self.gets_keys))
            .collect();
        (resources != self.sent).then_some(resources)
    }
}

/// The pools whose endpoints a cluster has. One cluster can reach only pods that speak alike.
fn pools_of<'a>(published: &'a Published, cluster: &str) -> Vec<&'a PoolSpec> {
    let (Published { specs, directory, .. }, config) = (published, PluginConfig::default());
    match Route::of(&config, cluster) {
        Some(Route::Pool(ALL_POOLS)) => {
            let protocol = |spec: &PoolSpec| (spec.is_h2c(), spec.tls.clone());
            let open = || specs.iter().filter(|spec| !spec.pool.is_only_fallback);
            let first = open().next().map(protocol);
            open().filter(|spec| Some(protocol(spec)) == first).collect()
        }
        route => {
            let id = route.and_then(|route| directory.resolve(route).ok()?);
            id.and_then(|id| specs.get(directory.position(id)?)).into_iter().collect()
        }
    }
}

/// A cluster without a pool is sent too, so that Envoy does not wait for it.
fn assignment(name: &str, specs: &[&PoolSpec], with_keys: bool) -> ClusterLoadAssignment {
    let mut by_address = BTreeMap::new();
    for spec in specs {
        for endpoint in &spec.pool.endpoints {
            let Ok(address) = endpoint.address.parse() else { continue };
            let mut metadata = Metadata::default();
            // It chooses the name in the handshake.
            if let Some(host) = spec.hosts.get(&endpoint.address).filter(|_| spec.tls.is_some()) {
                metadata
                    .filter_metadata
                    .insert(SOCKET_MATCH.to_owned(), texts([(TLS_HOST_KEY, host.clone())]));
            }
            if let Some(key) = spec.server_keys.get(&endpoint.address).filter(|_| with_keys) {
                let headers = KEY_HEADERS.map(|(name, scheme)| (name, format!("{scheme}{}", key.text)));
                metadata.filter_metadata.insert(KEY_NAMESPACE.to_owned(), texts(headers));
            }
            by_address.insert(address, lb_endpoint(address, &endpoint.authority, metadata));
        }
    }
    let lb_endpoints = by_address.into_values().collect();
    ClusterLoadAssignment {
        cluster_name: name.to_owned(),
        endpoints: vec![LocalityLbEndpoints { lb_endpoints, ..LocalityLbEndpoints::default() }],
        ..ClusterLoadAssignment::default()
    }
}

fn to_any(assignment: &ClusterLoadAssignment) -> Any {
    Any { type_url: TYPE_URL.to_owned(), value: assignment.encode_to_vec() }
}

/// Routes with `auto_host_rewrite` send `authority` as the `host` header.
fn lb_endpoint(address: SocketAddr, authority: &str, metadata: Metadata) -> LbEndpoint {
    let socket = SocketAddress {
        address: address.ip().to_string(),
        port_specifier: Some(socket_address::PortSpecifier::PortValue(address.port().into())),
        ..SocketAddress::default()
    };
    let address = Some(Address { address: Some(address::Address::SocketAddress(socket)) });
    let endpoint = Endpoint { address, hostname: authority.to_owned(), ..Endpoint::default() };
    LbEndpoint {
        metadata: (!metadata.filter_metadata.is_empty()).then_some(metadata),
        host_identifier: Some(lb_endpoint::HostIdentifier::Endpoint(endpoint)),
        ..LbEndpoint::default()
    }
}

fn texts(fields: impl IntoIterator<Item = (&'static str, String)>) -> Struct {
    let field = |(key, text): (&str, _)| (key.to_owned(), Value { kind: Some(Kind::StringValue(text)) });
    Struct { fields: fields.into_iter().map(field).collect() }
}
