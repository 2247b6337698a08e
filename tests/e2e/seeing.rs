//! What an operator can see: explain, metrics, access logs, and picks that Envoy ignores.

use podpick_harness::client::{chat, chat_body, send};
use podpick_harness::envoy::static_cluster;
use podpick_harness::pods;
use podpick_sim::Fault;
use serde_json::{Value, json};

use crate::*;

#[tokio::test]
async fn explain_ranks_the_pods_as_the_next_pick_does_and_changes_nothing() {
    let pods = pods(3);
    pods[2].set_fault(Fault::Freeze);
    pods[0].set_extra_load(0, 1);
    let podpick = run(&pods).await;
    podpick.until(|status| status.endpoint(pods[2].address())["silent"] == true).await;
    podpick.write("body.json", chat_body("otters", 9));
    let explain = || {
        serde_json::from_str::<Value>(&podpick.ask(&["explain", "--json", "body.json"]).ok()).unwrap()["pods"]
            .take()
    };
    let before = eventually(async || {
        Some(explain()).filter(|pods| pods[2]["note"] == "does not answer scrapes").ok_or("not yet".into())
    })
    .await;
    // The cost of the busy pod falls with time.
    let after = explain();
    assert_eq!([&after[0], &after[1]["requests"], &after[2]], [&before[0], &json!(1), &before[2]]);
    assert_eq!(before[0]["cachedTokens"], 0);

    let home = podpick.send(chat("otters", 8)).await.ok().pod();
    assert_eq!(before[0]["address"], home.to_string());
    assert!(explain()[0]["cachedTokens"].as_u64().unwrap() > 500);
    let text = podpick.ask(&["explain", "body.json"]).ok();
    assert!(
        text.contains(&format!("\n1     {home}")) && text.contains(&format!("\nout   {}", pods[2].address())),
        "{text}"
    );
    assert!(podpick.ask(&["explain", "--pool=nope", "body.json"]).error().contains("no pool `nope`"));
    podpick.until(|status| status.total("served") == 1 && status.total("inFlight") == 0).await;
}

#[tokio::test]
async fn metrics_sum_over_gateways_by_pod_and_model_and_leave_with_their_pod() {
    let pods = pods(2);
    let controller = podpick().pools(pool_of(&pods[..1])).controller().await;
    let gateways = [controller.gateway(1, &[]).await, controller.gateway(1, &[]).await];
    for (_, listen) in &gateways {
        send(*listen, chat("otters", 1)).await.ok();
    }
    controller.until(|status| status.total("outputTokens") == 8).await;
    let (pod, model) = (
        format!(r#"{{pool="llama",pod="{0}",address="{0}"}}"#, pods[0].address()),
        r#"{pool="llama",model_name="sim",target_model_name="sim"}"#,
    );
    let page = send(controller.admin, get("/metrics")).await.text();
    for line in [
        format!("podpick_output_tokens_total{pod} 8"),
        format!("podpick_first_token_seconds_count{pod} 2"),
        format!("inference_objective_request_total{model} 2"),
        format!("llm_d_epp_request_ttft_seconds_count{model} 2"),
    ] {
        assert!(page.lines().any(|shown| shown == line), "no {line} in {page}");
    }
    controller.write("pools.yaml", pool_of(&pods[1..]));
    controller.until(|status| status.endpoint(pods[1].address()).is_object()).await;
    assert!(!send(controller.admin, get("/metrics")).await.text().contains(&pods[0].address().to_string()));
}

#[tokio::test]
async fn a_cluster_that_ignores_the_picks_is_reported_with_the_likely_cause() {
    let pods = pods(3);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let (mut bootstrap, listen) = controller.render_envoy(&[]);
    bootstrap["static_resources"]["clusters"][0] = static_cluster("podpick", &addresses(&pods), false);
    let _envoy = controller.start_gateway(&bootstrap, 1).await;
    for turn in 1..40 {
        send(listen, chat("otters", turn)).await.ok();
    }
    controller.until(|status| status.pool("llama")["picksIgnored"] == true).await;
    assert!(controller.ask(&["status"]).ok().contains("no override_host policy"));
    assert!(
        send(controller.admin, get("/metrics"))
            .await
            .text()
            .contains("podpick_picks_ignored{pool=\"llama\"} 1\n")
    );
}

#[tokio::test]
async fn an_access_log_can_show_the_list_the_pod_the_attempts_and_the_reason() {
    let pods = pods(2);
    let controller = podpick().pools(pool_of(&pods)).file("c", r#"{"accessLog": true}"#).controller().await;
    let (mut envoy, listen) = controller.gateway(WORKERS, &["--config=c"]).await;
    let home = send(listen, chat("otters", 1)).await.ok().pod();
    pod_at(&pods, home).set_fault(Fault::Status(503));
    let other = send(listen, chat("otters", 2)).await.ok().pod();
    controller.until(|status| status.total("served") == 2).await;
    envoy.process.stop();
    let log = envoy.process.log();
    for (pod, attempts, reason) in [(home, 1, "Load"), (other, 2, "Prefix")] {
        assert!(
            log.contains(&format!(
                "ms pod={pod} attempts={attempts} reason={reason} list={home},{other} fell_back_from=-\n"
            )),
            "{log}"
        );
    }
}

#[tokio::test]
async fn status_and_check_name_set_ups_that_cannot_do_what_was_meant() {
    let pods = pods(1);
    let pool = |name| json!({"name": name, "models": ["sim"], "endpoints": [pods[0].address()]});
    let config =
        "{scorers: {prefix: 1}, flowControl: , pools: {lama: {}, b: {selector: {matchLabels: {gpu: none}}}}}";
    let controller =
        podpick().pools(json!({"pools": [pool("a"), pool("b")]})).file("c", config).controller().await;
    let _gateway = controller.gateway(WORKERS, &["--config=c"]).await;
    controller
        .until(|status| {
            status.pool("a")["warnings"].to_string().contains("no Envoy has the cluster podpick/a")
        })
        .await;
    let status = controller.ask(&["status"]).ok();
    for words in
        ["pools.lama names no pool", "scorers has no effect", "leave no decode pod", "sim go to the pool a"]
    {
        assert_eq!(status.matches(words).count(), 1, "{words}: {status}");
    }
    let checked = podpick().file("c", config).output(["check", "c"]);
    assert!(
        checked.stderr.contains("scorers has no effect")
            && checked.stderr.contains("flowControl without a value")
    );

    let _other = controller.gateway(WORKERS, &["--pools=pools.yaml"]).await;
    controller.until(|status| status.pool("a")["warnings"] == json!([])).await;
}
