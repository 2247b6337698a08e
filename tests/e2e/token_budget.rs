//! The example of a token budget, with Envoy's own rate limit filter. The service that keeps the counts is ours.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::Code;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_server::{
    RateLimitService, RateLimitServiceServer,
};
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use podpick_harness::client::{chat, send, with_header};
use podpick_harness::envoy::{filters, parse_yaml, static_cluster};
use podpick_harness::podpick::{EXT_PROC, module_under_test};
use podpick_harness::{pods, repository};
use tokio_stream::wrappers::TcpListenerStream;
use tonic::{Request, Response, Status};

use crate::*;

const BUDGET: u64 = 200;

/// The tokens that each tenant has spent.
#[derive(Clone, Default)]
struct Spent(Arc<Mutex<BTreeMap<String, u64>>>);

#[tonic::async_trait]
impl RateLimitService for Spent {
    async fn should_rate_limit(
        &self,
        request: Request<RateLimitRequest>,
    ) -> Result<Response<RateLimitResponse>, Status> {
        let descriptor = request.into_inner().descriptors.remove(0);
        let mut tenants = self.0.lock().unwrap();
        let spent = tenants.entry(descriptor.entries[0].value.clone()).or_default();
        *spent += descriptor.hits_addend.map_or(1, |hits| hits.value);
        let code = if *spent > BUDGET { Code::OverLimit } else { Code::Ok };
        Ok(Response::new(RateLimitResponse { overall_code: code.into(), ..RateLimitResponse::default() }))
    }
}

#[tokio::test]
async fn a_tenant_is_charged_its_tokens_and_refused_once_they_are_spent() {
    let (spent, listener) = (Spent::default(), tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
    let cluster = static_cluster("rate_limits", &[listener.local_addr().unwrap()], true);
    let service = tonic::transport::Server::builder().add_service(RateLimitServiceServer::new(spent.clone()));
    tokio::spawn(service.serve_with_incoming(TcpListenerStream::new(listener)));

    let pods = pods(1);
    let controller = podpick().pools(pool_of(&pods)).file("c", "annotations: true").controller().await;
    let (mut bootstrap, gateway) = controller.render_envoy(&["--config=c"]);
    let mut example =
        std::fs::read_to_string(repository().join("deploy/examples/token-budget.yaml")).unwrap();
    if module_under_test() == EXT_PROC {
        example = example.replace(
            "FILTER_STATE(wasm.podpick.total_tokens:PLAIN)",
            "DYNAMIC_METADATA(podpick:total_tokens)",
        );
    }
    filters(&mut bootstrap).insert(0, parse_yaml(&example));
    bootstrap["static_resources"]["clusters"].as_array_mut().unwrap().push(cluster);
    let _envoy = controller.start_gateway(&bootstrap, 1).await;

    let ask = async |tenant: &str| send(gateway, with_header(chat("otters", 1), "x-tenant", tenant)).await;
    let mut tokens = 0;
    while tokens <= BUDGET {
        tokens += ask("red").await.ok().json()["usage"]["total_tokens"].as_u64().unwrap();
        eventually(async || {
            let charged = spent.0.lock().unwrap()["red"];
            if charged == tokens { Ok(()) } else { Err(format!("{charged} of {tokens} tokens were charged")) }
        })
        .await;
    }
    assert_eq!([ask("red").await.status, ask("blue").await.status], [429, 200]);
}
