//! Envoys that are set up in other ways: with a subset hint, ORIGINAL_DST, or no way to hold headers.

use std::collections::BTreeSet;

use podpick_harness::client::{chat, post, send, with_header};
use podpick_harness::envoy::filters;
use podpick_harness::pods;
use podpick_sim::Fault;
use serde_json::json;

use crate::*;

/// Turns the header `x-list` into a hint that is a list, and `x-string` into one that is a string.
const HINT: &str = r#"
function envoy_on_request(request)
  local hint, list = request:headers():get("x-string"), request:headers():get("x-list")
  if list then
    hint = {}
    for entry in list:gmatch("[^,]+") do table.insert(hint, entry) end
  end
  if hint then
    request:streamInfo():dynamicMetadata():set("envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset", hint)
  end
end"#;

#[tokio::test]
async fn only_the_endpoints_of_a_subset_hint_are_used_even_on_retries() {
    let pods = pods(4);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let (mut bootstrap, listen) = controller.render_envoy(&[]);
    let lua = json!({"@type": "type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua", "default_source_code": {"inline_string": HINT}});
    filters(&mut bootstrap).insert(0, json!({"name": "hint", "typed_config": lua}));
    let _envoy = controller.start_gateway(&bootstrap, WORKERS).await;

    let two = format!("{}, {},127.0.0.1:1", pods[1].address(), pods[3].address());
    for (header, hint, expected) in [
        ("x-list", &*two, vec![1, 3]),
        ("x-string", &two, vec![1, 3]),
        ("x-list", "127.0.0.1", vec![0, 1, 2, 3]),
    ] {
        let mut reached = BTreeSet::new();
        for _ in 0..12 {
            reached.insert(send(listen, with_header(get("/version"), header, hint)).await.ok().pod());
        }
        assert_eq!(reached, expected.into_iter().map(|index| pods[index].address()).collect());
    }
    for (header, hint) in [("x-list", ","), ("x-list", "127.0.0.1:1"), ("x-string", "")] {
        assert_eq!(
            send(listen, with_header(chat("otters", 1), header, hint)).await.json()["error"]["code"],
            "no_eligible_endpoints"
        );
    }

    let before: Vec<_> = pods.iter().map(Pod::received).collect();
    for index in [1, 3] {
        pods[index].set_fault(Fault::Status(503));
    }
    assert_eq!(send(listen, with_header(chat("otters", 1), "x-list", &two)).await.status, 503);
    assert_eq!(
        pods.iter().zip(before).map(|(pod, before)| pod.received() - before).collect::<Vec<_>>(),
        [0, 1, 0, 1]
    );
}

#[tokio::test]
async fn an_original_dst_cluster_gets_one_endpoint_and_never_the_clients() {
    let pods = pods(3);
    let controller = podpick().pools(pool_of(&pods[..2])).controller().await;
    let (_envoy, listen) = controller.gateway(WORKERS, &["--original-dst"]).await;
    let home = send(listen, chat("otters", 1)).await.ok().pod();
    assert_eq!(
        send(listen, with_header(chat("otters", 2), DESTINATION, pods[2].address().to_string()))
            .await
            .ok()
            .pod(),
        home
    );
    assert_eq!((list_seen_by(pod_at(&pods, home)), pods[2].received()), (vec![home], 0));
    let setup = podpick().file("c", r#"{"maxEndpoints": 3}"#);
    assert!(setup.output(["render", "envoy", "--original-dst", "--config=c"]).error().contains("must be 1"));
}

#[tokio::test]
async fn headers_only_picks_by_load_and_session_where_headers_cannot_be_held() {
    let pods = pods(3);
    let controller = podpick().pools(pool_of(&pods)).file("c", r#"{"headersOnly": true}"#).controller().await;
    let (mut bootstrap, listen) = controller.render_envoy(&["--config=c"]);
    if let Some(allowed) =
        filters(&mut bootstrap)[0].pointer_mut("/typed_config/config/allow_on_headers_stop_iteration")
    {
        *allowed = json!(false);
    }
    let _envoy = controller.start_gateway(&bootstrap, WORKERS).await;

    let mut homes = BTreeSet::new();
    for (topic, session) in (0..).zip(["x", "y", "y", "x", "x", "y"]) {
        homes.insert((
            session,
            send(listen, with_header(chat(topic, 1), "x-session-id", session)).await.ok().pod(),
        ));
    }
    assert_eq!(homes.len(), 2);
    controller.until(|status| status.total("outputTokens") == 6 * 4).await;
    pods[..2].iter().for_each(|pod| pod.set_extra_load(5000, 0));
    eventually(async || {
        let ranked = send(controller.admin, post("/explain", "{}")).await.ok().json();
        let is_known = (1..3).all(|place| ranked["pods"][place]["requests"].as_u64() > Some(4000));
        if is_known { Ok(()) } else { Err(format!("the Router sees {ranked}")) }
    })
    .await;
    let large = format!("{{\"user\": \"{}\"}}", "x".repeat(3 << 20));
    for _ in 0..4 {
        assert_eq!(send(listen, post("/v1/completions", large.clone())).await.ok().pod(), pods[2].address());
    }
}
