//! The list of recent requests, and what status makes of counts that a server leaves out.

use podpick_harness::client::{chat, send, streamed_chat};
use podpick_harness::{pods, pods_with};
use podpick_sim::{Fault, Flavor, Options};
use serde_json::{Value, json};

use crate::keys::chat_with;
use crate::*;

/// Oldest first.
async fn until_listed(podpick: &Podpick, count: usize) -> Vec<Value> {
    eventually(async || {
        let listed: Vec<Value> = serde_json::from_str(&podpick.ask(&["requests", "--json"]).ok()).unwrap();
        if listed.len() == count { Ok(listed) } else { Err(format!("{listed:?}")) }
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn each_request_is_listed_with_its_server_its_reason_and_its_tokens_and_nothing_of_its_prompt() {
    let pods = pods(2);
    let podpick = run(&pods).await;
    podpick.send(get("/health")).await.ok();
    let home = podpick.send(chat("otters", 9)).await.ok().pod();
    until_listed(&podpick, 1).await;
    let usage = podpick.send(chat("otters", 10)).await.ok().json()["usage"].take();
    let again = until_listed(&podpick, 2).await.remove(1);
    assert_eq!(
        [&again["server"], &again["model"], &again["why"]],
        [&*home.to_string(), "sim", "it had the prompt cached"]
    );
    assert_eq!(again["promptTokens"], usage["prompt_tokens"]);
    assert_eq!(again["cachedTokens"], usage["prompt_tokens_details"]["cached_tokens"]);
    assert!(again["firstTokenMs"].is_null());

    podpick.send(streamed_chat("beavers", 4)).await.ok();
    assert!(until_listed(&podpick, 3).await[2]["firstTokenMs"].is_u64());
    pod_at(&pods, home).set_fault(Fault::Status(500));
    let other = podpick.send(chat("otters", 11)).await.ok().pod();
    let moved = until_listed(&podpick, 4).await.remove(3);
    assert_eq!([&moved["failed"], &moved["server"]], [&json!([home]), &json!(other)]);
    let table = podpick.ask(&["requests"]).ok();
    assert!(table.contains("an earlier choice failed") && !table.contains("otters"), "{table}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unknown_model_is_in_the_list_both_logs_and_a_metric() {
    let pools = ["a", "b"].map(|name| json!({"name": name, "models": [name], "endpoints": []}));
    let podpick = podpick().pools(json!({"pools": pools})).args(["--access-log"]).run(WORKERS).await;
    assert_eq!(podpick.send(chat_with("claude\nopus")).await.status, 404);
    let listed = until_listed(&podpick, 1).await.remove(0);
    assert_eq!([&listed["model"], &listed["why"]], ["claude\nopus", "model_not_found"]);
    let metrics = send(podpick.admin, get("/metrics")).await.text();
    assert!(metrics.contains("podpick_gateway_refused_total{reason=\"model_not_found\"} 1\n"), "{metrics}");
    eventually(async || {
        let log = podpick.process.log();
        if log.matches(r#""claude\nopus""#).count() == 2 { Ok(()) } else { Err(log) }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_counts_no_cached_tokens_is_not_shown_as_having_none() {
    for (flavor, shown) in [(Flavor::Vllm, " 0% "), (Flavor::Ollama, " not reported ")] {
        let pods = pods_with(1, Options { flavor, ..Options::default() });
        let podpick = run(&pods).await;
        podpick.send(chat("otters", 1)).await.ok();
        podpick.until(|status| status.total("promptTokens") > 0).await;
        let status = podpick.ask(&["status"]).ok();
        assert!(
            status.contains(shown) && status.contains("not reported") == (flavor == Flavor::Ollama),
            "{status}"
        );
    }
}
