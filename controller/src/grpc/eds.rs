//! Serves each pool's endpoints to Envoy, since `override_host` only takes addresses that its cluster has.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use envoy_types::pb::envoy::config::core::v3::{Address, SocketAddress, address, socket_address};
use envoy_types::pb::envoy::config::endpoint::v3::{
    ClusterLoadAssignment, Endpoint, LbEndpoint, LocalityLbEndpoints, lb_endpoint,
};
use envoy_types::pb::envoy::service::discovery::v3::{
    DeltaDiscoveryRequest, DeltaDiscoveryResponse, DiscoveryRequest, DiscoveryResponse,
};
use envoy_types::pb::envoy::service::endpoint::v3::endpoint_discovery_service_server::EndpointDiscoveryService;
use envoy_types::pb::google::protobuf::Any;
use futures::StreamExt;
use futures::stream::BoxStream;
use podpick_core::directory::{Directory, Route};
use podpick_wire::config::PluginConfig;
use podpick_wire::names::ALL_POOLS;
use prost::Message;
use tokio::sync::watch;
use tonic::{Request, Response, Status, Streaming};

use crate::hub::{Hub, Published, one_line};

const TYPE_URL: &str = "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment";

pub struct Eds(pub Arc<Hub>);

#[tonic::async_trait]
impl EndpointDiscoveryService for Eds {
    type StreamEndpointsStream = BoxStream<'static, Result<DiscoveryResponse, Status>>;
    type DeltaEndpointsStream = BoxStream<'static, Result<DeltaDiscoveryResponse, Status>>;

    async fn stream_endpoints(
        &self,
        request: Request<Streaming<DiscoveryRequest>>,
    ) -> Result<Response<Self::StreamEndpointsStream>, Status> {
        let subscription = Subscription {
            requests: request.into_inner(),
            published: self.0.subscribe(),
            hub: self.0.clone(),
            names: Arc::default(),
            sent: Vec::new(),
        };
        let responses = futures::stream::unfold(subscription, |mut subscription| async {
            Some((Ok(subscription.next().await?), subscription))
        });
        Ok(Response::new(Box::pin(responses.take_until(self.0.until_leading(false)))))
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
    requests: Streaming<DiscoveryRequest>,
    published: watch::Receiver<Option<Arc<Published>>>,
    hub: Arc<Hub>,
    names: Arc<[String]>,
    sent: Vec<Any>,
}

impl Subscription {
    /// Waits until the clusters that Envoy asked for differ from what it was last sent.
    async fn next(&mut self) -> Option<DiscoveryResponse> {
        loop {
            tokio::select! {
                changed = self.published.changed() => changed.ok()?,
                request = self.requests.message() => {
                    let request = request.ok()??;
                    if let Some(error) = request.error_detail {
                        tracing::warn!("an Envoy rejected its endpoints: {}", one_line(&error.message));
                    }
                    self.names = request.resource_names.into();
                    self.hub.add_clusters(&self.names);
                }
            }
            let Some(published) = self.published.borrow_and_update().clone() else { continue };
            let resources: Vec<_> =
                self.names.iter().map(|name| assignment(&published.directory, name)).collect();
            if resources != self.sent {
                self.sent.clone_from(&resources);
                let version = published.version().to_string();
                return Some(DiscoveryResponse {
                    nonce: version.clone(),
                    version_info: version,
                    resources,
                    type_url: TYPE_URL.to_owned(),
                    ..DiscoveryResponse::default()
                });
            }
        }
    }
}

/// A name that stands for no pool gets no endpoints, so that Envoy does not wait for them.
fn assignment(directory: &Directory, name: &str) -> Any {
    let config = PluginConfig::default();
    let route = Route::of(&config, name);
    let wanted = route.and_then(|route| directory.resolve(route).ok()?);
    let pools =
        directory.pools().filter(|(id, _)| Some(*id) == wanted || route == Some(Route::Pool(ALL_POOLS)));
    let endpoints = pools.flat_map(|(_, pool)| &pool.endpoints);
    let addresses: BTreeSet<_> = endpoints.filter_map(|endpoint| endpoint.address.parse().ok()).collect();
    let lb_endpoints = addresses.into_iter().map(lb_endpoint).collect();
    let assignment = ClusterLoadAssignment {
        cluster_name: name.to_owned(),
        endpoints: vec![LocalityLbEndpoints { lb_endpoints, ..LocalityLbEndpoints::default() }],
        ..ClusterLoadAssignment::default()
    };
    Any { type_url: TYPE_URL.to_owned(), value: assignment.encode_to_vec() }
}

fn lb_endpoint(address: SocketAddr) -> LbEndpoint {
    let socket = SocketAddress {
        address: address.ip().to_string(),
        port_specifier: Some(socket_address::PortSpecifier::PortValue(address.port().into())),
        ..SocketAddress::default()
    };
    let address = Some(Address { address: Some(address::Address::SocketAddress(socket)) });
    let endpoint = Endpoint { address, ..Endpoint::default() };
    LbEndpoint {
        host_identifier: Some(lb_endpoint::HostIdentifier::Endpoint(endpoint)),
        ..LbEndpoint::default()
    }
}
