//! The port that Envoys connect to: the state stream for the filter, endpoints over xDS, and health.

mod eds;
mod health;
mod sync;

use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use envoy_types::pb::envoy::service::endpoint::v3::endpoint_discovery_service_server::EndpointDiscoveryServiceServer;
use podpick_wire::names::{GRPC_METHOD, GRPC_SERVICE};
use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::pb::health_server::HealthServer;

use crate::admin::Admin;
use crate::net::accept;

/// A standby closes each connection at once. Envoy then tries another, which a Service sends elsewhere.
pub async fn serve(listener: TcpListener, admin: Admin, more: axum::Router) -> anyhow::Result<()> {
    let hub = admin.hub.clone();
    let routes = Routes::new(EndpointDiscoveryServiceServer::new(eds::Eds(hub.clone())))
        .add_service(HealthServer::new(health::Health(admin.clone())))
        .into_axum_router()
        .route(
            &format!("/{GRPC_SERVICE}/{GRPC_METHOD}"),
            axum::routing::post(sync::handle).with_state(hub.clone()),
        )
        .merge(more)
        .layer(middleware::from_fn_with_state(admin, guard));
    loop {
        let turn_away = async {
            loop {
                accept(&listener).await;
            }
        };
        tokio::select! {
            biased;
            () = hub.until_leading(true) => {}
            () = turn_away => {}
        }
        let incoming = futures::stream::repeat(&listener);
        let server = Server::builder()
            // Finds a gateway whose node has vanished without closing the connection.
            .http2_keepalive_interval(Some(Duration::from_secs(5)))
            .http2_keepalive_timeout(Some(Duration::from_secs(10)))
            .add_routes(routes.clone().into())
            .serve_with_incoming_shutdown(
                futures::StreamExt::then(incoming, async |listener| anyhow::Ok(accept(listener).await)),
                hub.until_leading(false),
            );
        // A health watch or a frozen gateway would keep it from ending.
        let overdue = async {
            hub.until_leading(false).await;
            tokio::time::sleep(Duration::from_millis(500)).await;
        };
        tokio::select! {
            ended = server => ended?,
            () = overdue => {}
        }
    }
}

/// Probes have no token, and health tells them no more than `/readyz` does.
async fn guard(State(admin): State<Admin>, request: Request, next: Next) -> Response {
    if request.uri().path().starts_with("/grpc.health.v1.Health/") || admin.access.allows(request.headers()) {
        return next.run(request).await;
    }
    admin.access.log_refusal();
    tonic::Status::unauthenticated("the token is missing or wrong").into_http()
}
