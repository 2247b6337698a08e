//! `grpc.health.v1`, from the status.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_server};

use crate::Admin;
use crate::status::readiness;
use podpick_controller::text::one_line;

/// The protocol has no field for a reason, so reasons go in this metadata.
const REASON: &str = "podpick-reason";
/// Metadata is small, and a probe needs no more.
const MOST_REASONS: usize = 8;
/// A watch shows a change within this time.
const WATCH_EVERY: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Health(Arc<Admin>);

pub fn server(admin: Arc<Admin>) -> health_server::HealthServer<Health> {
    health_server::HealthServer::new(Health(admin))
}

impl Health {
    /// Why `service` is not serving, or `None` if there is no such service.
    async fn reasons(&self, service: &str) -> Option<Vec<String>> {
        match service {
            "liveness" => Some(Vec::new()),
            "" | "readiness" => Some(readiness::of_everything(&*self.0.status().await)),
            "controller" => Some(readiness::of_controller(&*self.0.status().await)),
            _ => {
                readiness::of_pool(&*self.0.status().await, service.strip_prefix("pools/").unwrap_or(service))
            }
        }
    }
}

fn response(reasons: Option<&[String]>) -> HealthCheckResponse {
    let status = match reasons {
        None => ServingStatus::ServiceUnknown,
        Some([]) => ServingStatus::Serving,
        Some(_) => ServingStatus::NotServing,
    };
    HealthCheckResponse { status: status.into() }
}

#[tonic::async_trait]
impl health_server::Health for Health {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        let reasons = self
            .reasons(&request.get_ref().service)
            .await
            .ok_or_else(|| Status::not_found("no such service or pool"))?;
        let mut response = Response::new(response(Some(&reasons)));
        for reason in reasons.iter().take(MOST_REASONS).filter_map(|reason| one_line(reason).parse().ok()) {
            response.metadata_mut().append(REASON, reason);
        }
        Ok(response)
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let start = (self.clone(), request.into_inner().service, None);
        Ok(Response::new(Box::pin(futures::stream::unfold(start, async |(health, service, last)| {
            loop {
                let now = response(health.reasons(&service).await.as_deref());
                if last != Some(now) {
                    return Some((Ok(now), (health, service, Some(now))));
                }
                tokio::time::sleep(WATCH_EVERY).await;
            }
        }))))
    }
}
