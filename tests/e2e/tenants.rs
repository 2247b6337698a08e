//! A pool's key and its rules stay with that pool. `kube::tenants` and `picker` have the cases with namespaces.

use podpick_harness::client::{CHAT, post, send, with_header};
use podpick_harness::envoy::MANAGER;
use podpick_harness::pods;
use podpick_sim::Fault;
use serde_json::{Value, json};

use crate::*;

/// The pools `a` and `b`, each with half of the pods and a model of its own name.
fn two_pools(pods: &[Pod]) -> Value {
    let (a, b) = pods.split_at(pods.len() / 2);
    json!({"pools": [
        {"name": "a", "models": ["a"], "endpoints": addresses(a)},
        {"name": "b", "models": ["b"], "endpoints": addresses(b)},
    ]})
}

#[tokio::test]
async fn a_search_gets_past_another_pools_401_and_then_keeps_each_key_to_its_own_pool() {
    let pods = pods(4);
    for (pod, key) in pods.iter().zip(["a", "a", "b", "b"]) {
        pod.set_fault(Fault::ApiKey(key.into()));
    }
    let with_key = |request, key: &str| with_header(request, "authorization", format!("Bearer {key}"));
    let fetch = |key: &str, pod: &Pod, number: usize| {
        with_key(get(&format!("/v1/responses/resp_{}_{number}", pod.address().port())), key)
    };
    let received = |pods: &[Pod]| pods.iter().map(Pod::received).sum::<u64>();
    let podpick = podpick().pools(two_pools(&pods)).run(WORKERS).await;
    podpick.send(with_key(get("/version"), "b")).await;
    assert!(
        pods.iter().filter_map(Pod::last_request).all(|seen| !seen.headers.contains_key("authorization"))
    );

    assert_eq!(podpick.send(fetch("b", &pods[3], 0)).await.ok().pod(), pods[3].address());
    let in_b = received(&pods[2..]);
    for number in 0..4 {
        assert_eq!(podpick.send(fetch("a", &pods[1], number)).await.ok().pod(), pods[1].address());
    }
    assert_eq!(podpick.send(fetch("a", &pods[3], 9)).await.status, 404);
    assert_eq!(received(&pods[2..]), in_b);

    let in_a = received(&pods[..2]);
    podpick.send(fetch("b", &pods[2], 1)).await.ok();
    assert_eq!(podpick.send(fetch("b", &pods[0], 9)).await.status, 404);
    assert_eq!(received(&pods[..2]), in_a);
    let status = podpick.until(|status| status.total("inFlight") == 0).await;
    assert!(status.endpoints().all(|pod| pod["state"] == "ok"), "{status:?}");
}

#[tokio::test]
async fn a_request_gets_the_rules_of_the_pool_that_serves_it_whatever_pool_header_it_has() {
    let pods = pods(2);
    let mut pools = two_pools(&pods);
    pools["pools"][0]["rewrites"] = json!([{"targets": [{"modelRewrite": "allowed"}]}]);
    let controller = podpick().pools(pools).controller().await;
    // What the pods of a and b are asked for, when a client asks for b with each of these in the header.
    let headers = ["anything", "a", "b"];
    for (removes_it, is_fixed_to_a, expected) in [
        (true, false, [(1, "b"), (1, "b"), (1, "b")]),
        (false, true, [(0, "allowed"), (0, "allowed"), (0, "allowed")]),
        (false, false, [(1, "b"), (0, "allowed"), (1, "b")]),
    ] {
        let (mut bootstrap, address) = controller.render_envoy(&["--pools=pools.yaml"]);
        let manager = bootstrap.pointer_mut(MANAGER).unwrap();
        if !removes_it {
            manager.as_object_mut().unwrap().remove("early_header_mutation_extensions").unwrap();
        }
        if is_fixed_to_a {
            manager["route_config"]["virtual_hosts"][0]["routes"] =
                json!([{"match": {"prefix": "/"}, "route": {"cluster": "podpick/a"}}]);
        }
        let _envoy = controller.start_gateway(&bootstrap, 1).await;
        for (header, (pod, model)) in headers.into_iter().zip(expected) {
            let request = with_header(post(CHAT, r#"{"model": "b"}"#), "x-podpick-pool", header);
            assert_eq!(send(address, request).await.ok().pod(), pods[pod].address(), "{header}");
            assert_eq!(pods[pod].last_request().unwrap().body, format!(r#"{{"model": "{model}"}}"#));
        }
    }
}
