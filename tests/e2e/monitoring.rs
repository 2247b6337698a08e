//! The alert rules and the dashboard.

use std::collections::BTreeSet;
use std::process::Command;

use podpick_harness::client::{chat, send};
use podpick_harness::envoy::parse_yaml;
use podpick_harness::podpick::Finished;
use podpick_harness::{given, helm, pods, repository};
use serde_json::{Value, json};

use crate::*;

fn promtool(args: &[&str]) {
    Finished::from(Command::new(given("PROMTOOL")).current_dir(repository()).args(args).output().unwrap())
        .ok();
}

fn read(name: &str) -> String {
    std::fs::read_to_string(repository().join("deploy/monitoring").join(name)).unwrap()
}

#[test]
#[ignore = "needs promtool: make test-monitoring"]
fn the_rules_and_the_dashboards_queries_pass_promtool() {
    promtool(&["check", "rules", "deploy/monitoring/alerts.yaml"]);
    promtool(&["test", "rules", "tests/e2e/alerts.yaml"]);
    let dashboard: Value = serde_json::from_str(&read("dashboard.json")).unwrap();
    let queries =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let as_rule = |query: &Value| json!({"record": "panel", "expr": query["expr"].as_str().unwrap().replace("$__rate_interval", "1m")});
    let (rules, file) = (queries.map(as_rule).collect::<Vec<_>>(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, json!({"groups": [{"name": "panels", "rules": rules}]}).to_string()).unwrap();
    promtool(&["check", "rules", file.path().to_str().unwrap()]);
}

#[test]
#[ignore = "needs promtool: make test-monitoring"]
fn the_charts_rules_pass_promtool_and_cover_their_own_release_alone() {
    let settings = "--set=auth.mode=mesh,serviceMonitor.enabled=true,prometheusRule.enabled=true";
    let only = "--show-only=templates/prometheusrule.yaml";
    let rules = parse_yaml(&helm(&["template", "one", "deploy/helm/podpick", "-nours", settings, only]).ok())
        ["spec"]
        .to_string();
    assert_eq!(rules.matches("podpick_").count(), rules.matches(r#"{controller=\"ours/one\""#).count());
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, rules).unwrap();
    promtool(&["check", "rules", file.path().to_str().unwrap()]);
}

#[test]
fn every_panel_and_trigger_about_pools_keeps_to_a_namespace() {
    let example = std::fs::read_to_string(repository().join("deploy/examples/scaled-object.yaml")).unwrap();
    let text = read("dashboard.json") + &example;
    let of_pools: Vec<_> =
        text.lines().filter(|line| line.contains("$pool") || line.contains("pool=")).collect();
    assert!(of_pools.len() > 20);
    for line in of_pools {
        assert!(line.contains("{namespace=") && !line.contains("by (pool"), "{line}");
    }
}

#[tokio::test]
async fn the_rules_and_the_dashboard_use_only_metrics_that_exist() {
    let pods = pods(1);
    let podpick = run(&pods).await;
    podpick.send(chat("otters", 1)).await.ok();
    podpick
        .until(|status| {
            status.total("outputTokens") > 0 && status.endpoints().all(|pod| pod["load"].is_object())
        })
        .await;
    let names = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words
            .filter(|word| word.starts_with("podpick_") || word.starts_with("inference_"))
            .map(String::from)
            .collect()
    };
    let page = send(podpick.admin, get("/metrics")).await.text();
    let samples = page.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n");
    // That one needs a cluster. kube::life_cycle finds its sample.
    let unseen = &names(&(read("alerts.yaml") + &read("dashboard.json"))) - &names(&samples);
    assert_eq!(Vec::from_iter(unseen), ["podpick_gateway_missing"]);
    let mut buckets = samples.lines().filter(|line| line.starts_with("podpick_first_token_seconds_bucket"));
    assert!(buckets.next_back().unwrap().contains("le=\"+Inf\""), "{samples}");
    assert!(samples.contains("reason=\"no_endpoints\""));
}
