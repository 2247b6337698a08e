//! `grpc.health.v1`, for the controller and the picker.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_server};

use crate::text::one_line;

/// The protocol has no field for a reason, so reasons go in this metadata.
const REASON: &str = "podpick-reason";
/// Metadata is small, and a probe needs no more.
const MOST_REASONS: usize = 8;
/// A watch shows a change within this time.
const WATCH_EVERY: Duration = Duration::from_millis(250);

pub trait Judge: Send + Sync + 'static {
    /// Why `service` is not serving, or `None` if there is no such service. No reasons mean that it serves.
    fn reasons(&self, service: &str) -> impl Future<Output = Option<Vec<String>>> + Send;
}

pub struct Health<J>(Arc<J>);

pub fn server<J: Judge>(judge: Arc<J>) -> health_server::HealthServer<Health<J>> {
    health_server::HealthServer::new(Health(judge))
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
impl<J: Judge> health_server::Health for Health<J> {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        let reasons = self.0.reasons(&request.get_ref().service).await;
        let reasons = reasons.ok_or_else(|| Status::not_found("no such service or pool"))?;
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
        let start = (self.0.clone(), request.into_inner().service, None);
        Ok(Response::new(Box::pin(futures::stream::unfold(start, async |(judge, service, last)| {
            loop {
                let now = response(judge.reasons(&service).await.as_deref());
                if last != Some(now) {
                    return Some((Ok(now), (judge, service, Some(now))));
                }
                tokio::time::sleep(WATCH_EVERY).await;
            }
        }))))
    }
}
