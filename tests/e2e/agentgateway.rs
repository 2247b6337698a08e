//! `podpick picker` behind a real agentgateway, which is not Envoy.

use std::process::Command;

use podpick_harness::client::{CHAT, chat, chat_body, post, send, streamed_chat, try_send};
use podpick_harness::netns::isolated;
use podpick_harness::process::Process;
use podpick_harness::{free_address, given, pods};
use serde_json::json;

use crate::picker::ready_picker;
use crate::*;

/// agentgateway listens on every interface, hence the namespace.
#[test]
#[ignore = "needs agentgateway: make test-agentgateway AGENTGATEWAY=path"]
fn conversations_keep_their_pods_and_are_counted_rewritten_and_refused() {
    isolated(async {
        let pods = pods(3);
        let mut pools = pool_of(&pods);
        pools["pools"][0]["rewrites"] =
            json!([{"matches": [{"model": {"value": "alias"}}], "targets": [{"modelRewrite": "sim"}]}]);
        let controller = podpick().pools(pools).controller().await;
        let setup = podpick().args(["--plain"]).config("maxBodyBytes: 1000000");
        let picker = ready_picker(setup, &controller).await;
        let (_process, gateway) = start(picker.address).await;

        let mut homes = Vec::new();
        for topic in 0..6 {
            homes.push(send(gateway, chat(topic, 1)).await.ok().pod());
        }
        assert!(pods.iter().all(|pod| homes.contains(&pod.address())), "{homes:?}");
        for topic in (0..6).rev() {
            assert_eq!(send(gateway, streamed_chat(topic, 2)).await.ok().pod(), homes[topic]);
        }

        let mut aliased = chat_body(0, 3);
        aliased["model"] = json!("alias");
        aliased["user"] = json!("x".repeat(200_000));
        let reply = send(gateway, post(CHAT, aliased.to_string())).await.ok();
        assert_eq!((reply.pod(), &reply.json()["model"]), (homes[0], &json!("alias")));

        aliased["user"] = json!("x".repeat(1_000_000));
        let reply = send(gateway, post(CHAT, aliased.to_string())).await;
        assert_eq!((reply.status, &reply.json()["error"]["code"]), (413, &json!("body_too_large")));

        // One more than above: `start` has sent a request too.
        let status =
            controller.until(|status| status.total("served") == 14 && status.total("inFlight") == 0).await;
        assert!(status.total("outputTokens") > 0 && status.total("failed") == 0);
        assert_eq!(status.0["warnings"], json!([]));
    });
}

async fn start(picker: SocketAddr) -> (Process, SocketAddr) {
    let listen = free_address();
    let routing = json!({"endpointPicker": {"host": picker}, "destinationMode": "passthrough"});
    let backend =
        json!({"service": {"name": "a/pool", "port": 8000}, "policies": {"inferenceRouting": routing}});
    let config = json!({
        "config": {"enableIpv6": false},
        "services": [{"name": "pool", "namespace": "a", "hostname": "pool", "vips": [], "ports": {"8000": 8000}}],
        "binds": [{"port": listen.port(), "listeners": [{"protocol": "HTTP", "routes": [{"backends": [backend]}]}]}],
    });
    let process = Process::start(Command::new(given("AGENTGATEWAY")).args(["--config", &config.to_string()]));
    let reply =
        eventually(async || try_send(listen, get("/health")).await.map_err(|error| error.to_string()));
    reply.await.ok();
    (process, listen)
}
