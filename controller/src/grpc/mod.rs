//! The port that Envoys connect to: the state stream for the filter, endpoints over xDS, and health.

mod eds;
mod health;
mod sync;

use std::time::Duration;

use envoy_types::pb::envoy::service::endpoint::v3::endpoint_discovery_service_server::EndpointDiscoveryServiceServer;
use podpick_wire::names::{GRPC_METHOD, GRPC_SERVICE};
use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic_health::pb::health_server::HealthServer;

use crate::admin::Admin;

pub async fn serve(listener: TcpListener, admin: Admin) -> anyhow::Result<()> {
    let hub = admin.hub.clone();
    let routes = Routes::new(EndpointDiscoveryServiceServer::new(eds::Eds(hub.clone())))
        .add_service(HealthServer::new(health::Health(admin)))
        .into_axum_router()
        .route(&format!("/{GRPC_SERVICE}/{GRPC_METHOD}"), axum::routing::post(sync::handle).with_state(hub));
    Server::builder()
        // Finds a gateway whose node has vanished without closing the connection.
        .http2_keepalive_interval(Some(Duration::from_secs(5)))
        .http2_keepalive_timeout(Some(Duration::from_secs(10)))
        .add_routes(routes.into())
        .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)))
        .await?;
    Ok(())
}
