//! The port that Envoys connect to.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use futures::future::select_all;
use tonic::service::Routes;
use tonic::transport::Server;

use super::service::SyncService;
use crate::Controller;
use podpick_common::port::Port;
use podpick_wire::names::{GRPC_METHOD, GRPC_SERVICE};

/// Pings find a gateway whose node has vanished without closing the connection.
const PING_EVERY: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// A health watch or a frozen gateway would keep the server from ending, so it gets only this long.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(500);

/// Serves the state stream, and `more_routes`. A standby closes each connection at once. Envoy then tries another,
/// which a Service sends elsewhere.
pub async fn serve(controller: Arc<Controller>, ports: Vec<Port>, more_routes: Routes) -> anyhow::Result<()> {
    let routes = more_routes
        .add_service(SyncService::server(controller.clone()))
        .into_axum_router()
        .layer(middleware::from_fn_with_state(controller.clone(), guard));
    let leadership = &controller.leadership;
    let accept = async || select_all(ports.iter().map(|port| Box::pin(port.accept()))).await.0;
    loop {
        let turn_away = async {
            loop {
                accept().await;
            }
        };
        tokio::select! {
            biased;
            () = leadership.until_serving() => {}
            () = turn_away => {}
        }
        let incoming = futures::stream::repeat(());
        let server = Server::builder()
            .http2_keepalive_interval(Some(PING_EVERY))
            .http2_keepalive_timeout(Some(PING_TIMEOUT))
            .add_routes(routes.clone().into())
            .serve_with_incoming_shutdown(
                futures::StreamExt::then(incoming, async |()| anyhow::Ok(accept().await.0)),
                leadership.until_not_serving(),
            );
        let overdue = async {
            leadership.until_not_serving().await;
            tokio::time::sleep(SHUTDOWN_GRACE).await;
        };
        tokio::select! {
            ended = server => ended?,
            () = overdue => {}
        }
    }
}

/// Probes have no token, and health tells them no more than `/readyz` does.
async fn guard(State(controller): State<Arc<Controller>>, request: Request, next: Next) -> Response {
    let access = &controller.access;
    let path = request.uri().path();
    if path.starts_with("/grpc.health.v1.Health/") {
        return next.run(request).await;
    }
    // Only the state stream keeps a tenant to its own pools.
    let is_state_stream = path == format!("/{GRPC_SERVICE}/{GRPC_METHOD}");
    if access.credential(request.headers()).is_some_and(|shown| shown.tenant.is_none() || is_state_stream) {
        return next.run(request).await;
    }
    access.log_refusal();
    tonic::Status::unauthenticated("the token is missing or wrong").into_http()
}
