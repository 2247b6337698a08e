//! The manual's DestinationRule, on a real istiod.

use podpick_harness::client::Reply;
use podpick_harness::envoy::parse_yaml;
use podpick_harness::kube::gateway_api::{route, to_pool};
use podpick_harness::netns::{ipv4, isolated};
use podpick_sim::{Flavor, Options};
use tempfile::TempDir;

use super::real::{GatewayPod, mesh_with_an_epp, set_endpoints};
use super::*;

fn manuals_rule(pool: &str, namespace: &str, service: &str) -> Value {
    let mut blocks = include_str!("../../../docs/gateways.md").split("```");
    let block = blocks.find(|block| block.contains("kind: DestinationRule")).unwrap();
    let text = block.strip_prefix("yaml").unwrap();
    parse_yaml(&text.replace("POOL", pool).replace("NAMESPACE", namespace).replace("SERVICE", service))
}

/// It has more streams than the gateway has workers, so one worker has two of them in a row.
async fn streams_in_a_row(gateway: &GatewayPod) -> Vec<Reply> {
    let mut replies = Vec::new();
    for topic in 0..6 {
        let mut body = chat_body(topic, 1);
        body["stream"] = true.into();
        replies.push(send(gateway.address, post(&format!("/b{CHAT}"), body.to_string())).await);
    }
    replies
}

#[test]
#[ignore = "needs istiod and its agent: make test-istio ISTIOD=path ISTIO_AGENT=path"]
fn streams_to_llama_cpp_fail_until_the_pool_has_the_manuals_destination_rule() {
    isolated(async {
        let folder = TempDir::new().unwrap();
        let (cluster, _pods, _istiod) = mesh_with_an_epp(folder.path()).await;
        let listen = (ipv4(5), 8000).into();
        let _server = Pod::start(Options { listen, flavor: Flavor::LlamaCpp, ..Options::default() }).unwrap();
        set_endpoints(&cluster, &format!("a/{SERVICE_B}"), &[("http-0", 8000)], &[ipv4(5)]).await;
        cluster.apply(route("a/other", &[("/b", &[to_pool("pool-b")])])).await;
        let gateway = GatewayPod::start(&cluster, 1).await;
        let statuses = Vec::from_iter(streams_in_a_row(&gateway).await.iter().map(|reply| reply.status));
        assert!(statuses[0] == 200 && statuses.contains(&503), "{statuses:?}");

        let listed =
            cluster.kubectl(&["get", "service", "-na", "-l", "istio.io/inferencepool-name=pool-b"]).ok();
        assert!(listed.contains(SERVICE_B) && !listed.contains(SERVICE_A), "{listed}");
        cluster.apply(manuals_rule("pool-b", "a", SERVICE_B)).await;
        eventually(async || {
            let path = "/config_dump?resource=dynamic_active_clusters&name_regex=.*pool-b.*";
            let dump = send(gateway.admin, get(path)).await.text();
            if dump.contains(r#""idle_timeout": "4s""#) { Ok(()) } else { Err(dump) }
        })
        .await;
        for reply in streams_in_a_row(&gateway).await {
            reply.ok();
        }
    });
}
