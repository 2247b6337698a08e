//! Prefill pods, with llm-d's sidecar in the decode pods.

use podpick_harness::client::{Body, Connection, chat, post, streamed_chat, with_header};
use podpick_harness::podpick::{EXT_PROC, module_under_test};
use podpick_harness::pods_with;
use podpick_sim::{Fault, Flavor, Options};
use serde_json::{Value, json};

use crate::overload::refusal;
use crate::*;

const PREFILL: &str = "x-prefiller-host-port";

/// Two prefill pods, and then two decode pods.
fn two_of_each(flavor: Flavor) -> Vec<Pod> {
    let options = |has_sidecar| Options { flavor, has_sidecar, ..Options::default() };
    [false, true].into_iter().flat_map(|has_sidecar| pods_with(2, options(has_sidecar))).collect()
}

async fn run_split(pods: &[Pod], revisions: [&str; 4]) -> Podpick {
    let endpoint = |place: usize| {
        let role = if place < 2 { "prefill" } else { "decode" };
        let labels = json!({"llm-d.ai/role": role, "disaggregatedset.x-k8s.io/revision": revisions[place]});
        json!({"address": pods[place].address(), "labels": labels})
    };
    let endpoints: Vec<Value> = (0..4).map(endpoint).collect();
    let podpick =
        podpick().pools(json!({"pools": [{"name": "llama", "endpoints": endpoints}]})).run(WORKERS).await;
    podpick.until(|status| status.endpoints().all(|pod| pod["load"].is_object())).await;
    podpick
}

/// The decode pod that served a request, and the prefill pod that the request named.
async fn pair_for(
    podpick: &Podpick,
    pods: &[Pod],
    request: http::Request<Body>,
) -> (SocketAddr, Option<SocketAddr>) {
    let address = podpick.send(request).await.ok().pod();
    let headers = pod_at(pods, address).last_request().unwrap().headers;
    (address, headers.get(PREFILL).map(|value| value.to_str().unwrap().parse().unwrap()))
}

/// Returns how many of them met `broken`. Only behind the picker do their clients notice.
async fn send_120(podpick: &Podpick, broken: &Pod) -> u64 {
    let mut failures = 0;
    for topic in 0..120 {
        failures += u64::from(podpick.send(chat(topic, 9)).await.status != 200);
    }
    assert_eq!(failures, if module_under_test() == EXT_PROC { broken.received() } else { 0 });
    broken.received()
}

#[tokio::test]
async fn a_failing_prefill_pod_is_blamed_and_avoided_and_the_decode_pods_are_not() {
    let pods = two_of_each(Flavor::Vllm);
    let podpick = run_split(&pods, ["a"; 4]).await;
    pods[0].set_fault(Fault::Status(500));
    let failures = send_120(&podpick, &pods[0]).await;
    assert!((1..=8).contains(&failures), "{failures} requests met it");
    let status = podpick.until(|status| status.total("failed") == failures).await;
    assert_eq!(status.each("failed"), [failures, 0, 0, 0]);
    assert!(status.endpoints().skip(1).all(|pod| pod["state"] == "ok"), "{status:?}");
}

#[tokio::test]
async fn a_failing_decode_pod_is_still_found_out() {
    let pods = two_of_each(Flavor::Vllm);
    let podpick = run_split(&pods, ["a"; 4]).await;
    pods[2].set_fault(Fault::Status(500));
    let failures = send_120(&podpick, &pods[2]).await;
    assert!((1..=10).contains(&failures), "{failures} requests met it");
    let is_ok = |pod: &Value| pod["state"] == "ok";
    podpick.until(|status| status.endpoints().map(is_ok).eq([true, true, false, true])).await;
}

#[tokio::test]
async fn sglang_gets_a_prefill_pod_for_every_request_or_a_clear_refusal() {
    let mut pods = two_of_each(Flavor::Sglang { loads: true });
    let podpick = run_split(&pods, ["a"; 4]).await;
    eventually(async || {
        let reply = podpick.send(chat("the first scrape has reached the gateway", 1)).await;
        if reply.status == 200 { Ok(()) } else { Err(reply.text()) }
    })
    .await;
    for _ in 0..6 {
        assert!(pair_for(&podpick, &pods, chat("short and cached", 1)).await.1.is_some());
    }
    for pod in &mut pods[..2] {
        pod.kill().await;
    }
    eventually(async || {
        let reply = podpick.send(chat("short", 1)).await;
        let is_clear = reply.status == 503 && reply.text().contains("no_prefill_endpoints");
        if is_clear { Ok(()) } else { Err(reply.text()) }
    })
    .await;
}

#[tokio::test]
async fn pods_pair_only_within_a_revision() {
    let pods = two_of_each(Flavor::Vllm);
    let podpick = run_split(&pods, ["old", "new", "old", "new"]).await;
    let pairs = [0, 1].map(|place| (pods[place + 2].address(), Some(pods[place].address())));
    for topic in 0..12 {
        let pair = pair_for(&podpick, &pods, chat(topic, 9)).await;
        assert!(pairs.contains(&pair), "{pair:?}");
        assert_eq!(list_seen_by(pod_at(&pods, pair.0)), [pair.0], "a retry would cross revisions");
    }
    assert!(pods.iter().all(|pod| pod.served() > 0));
}

#[tokio::test]
async fn a_path_that_the_sidecar_does_not_split_names_and_charges_no_prefill_pod() {
    let pods = two_of_each(Flavor::Vllm);
    let podpick = run_split(&pods, ["a"; 4]).await;
    let body = json!({"model": "sim", "input": "a long text ".repeat(1000)});
    assert_eq!(pair_for(&podpick, &pods, post("/v1/embeddings", body.to_string())).await.1, None);
    assert_eq!(podpick.until(|status| status.total("served") == 1).await.total("prefills"), 0);
}

#[tokio::test]
async fn a_prefill_pod_is_named_for_long_prompts_and_never_gets_the_request_itself() {
    let pods = pods_with(3, Options { time_scale: 1.0, ..Options::default() });
    let pool = |indexes: &[usize]| {
        let endpoint = |&index: &usize| json!({"address": pods[index].address(), "labels": {"llm-d.ai/role": if index == 0 { "prefill" } else { "decode" }}});
        json!({"pools": [{"name": "llama", "endpoints": indexes.iter().map(endpoint).collect::<Vec<_>>()}]})
    };
    let podpick = podpick().pools(pool(&[0, 1, 2])).run(WORKERS).await;
    let prefill_for = async |request| {
        let seen = pod_at(&pods, podpick.send(with_header(request, PREFILL, "127.0.0.1:1")).await.ok().pod())
            .last_request()
            .unwrap();
        seen.headers.get(PREFILL).map(|value| value.to_str().unwrap().parse::<SocketAddr>().unwrap())
    };
    assert_eq!(
        [prefill_for(chat("a", 9)).await, prefill_for(chat("a", 10)).await, prefill_for(chat("b", 1)).await],
        [Some(pods[0].address()), None, None]
    );
    podpick.until(|status| status.each("prefills") == [1, 0, 0]).await;

    // After a fallback and the first token, only the decode pod that serves is charged.
    pods[1].set_fault(Fault::Status(503));
    pods[2].set_extra_load(50, 0);
    podpick.until(|status| status.endpoint(pods[2].address())["load"]["waiting"] == 50).await;
    let stream = eventually(async || {
        let (mut connection, before) =
            (Connection::open(podpick.address, false).await.unwrap(), pods[1].received());
        let response =
            connection.begin(streamed_chat(format!("{:200}", pods[2].received()), 20_000)).await.unwrap();
        (pods[1].received() > before).then_some((response, connection)).ok_or("there was no fallback".into())
    })
    .await;
    podpick.until(|status| status.each("inFlight") == [0, 0, 1] && status.total("fallbacks") == 1).await;
    drop(stream);
    pods[2].set_fault(Fault::Status(503));
    assert_eq!((podpick.send(chat("c", 9)).await.status, pods[0].received()), (503, 0));
    podpick.until(|status| status.total("inFlight") == 0).await;

    pods[2].set_fault(Fault::None);
    podpick.write("pools.yaml", pool(&[2]));
    podpick.until(|status| status.pool("llama")["ready"] == 1 && status.is_current()).await;
    assert_eq!(prefill_for(chat("d", 9)).await, None);
    podpick.write("pools.yaml", pool(&[0]));
    podpick.until(|status| status.endpoint(pods[0].address()).is_object() && status.is_current()).await;
    assert_eq!(refusal(&podpick.send(chat("d", 9)).await), (503, Some("rejected-no-endpoints"), None));
}
