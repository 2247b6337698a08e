//! Every query of the dashboard, the alerts and the KEDA example, in a running Prometheus against live traffic.

use std::process::Command;

use podpick_harness::client::{CHAT, chat, chat_body, post, try_send, with_header};
use podpick_harness::envoy::parse_yaml;
use podpick_harness::process::Process;
use podpick_harness::{free_address, given, pods_with, repository};
use podpick_sim::{Fault, Options};
use serde_json::{Value, json};

use crate::*;

struct Prometheus {
    address: SocketAddr,
    _process: Process,
}

impl Prometheus {
    fn scrape(podpick: &Podpick) -> Self {
        let job = json!({"job_name": "podpick", "honor_labels": true, "static_configs": [{"targets": [podpick.admin], "labels": {"namespace": "default"}}]});
        podpick
            .write("prometheus.yaml", json!({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}));
        let (address, mut command) = (free_address(), Command::new(given("PROMETHEUS")));
        command
            .current_dir(podpick.folder())
            .args(["--config.file=prometheus.yaml", "--storage.tsdb.path=data"]);
        Self { address, _process: Process::start(command.arg(format!("--web.listen-address={address}"))) }
    }

    /// Waits until the query's values satisfy `is_sensible`.
    async fn until(&self, query: &str, is_sensible: impl Fn(&[f64]) -> bool) {
        let query =
            query.replace("$pool", ".*").replace("$namespace", "default").replace("$__rate_interval", "2m");
        let escaped: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        eventually(async || {
            let reply = try_send(self.address, get(&format!("/api/v1/query?query={escaped}"))).await;
            let reply = reply.map_err(|error| error.to_string())?;
            let results =
                (reply.status == 200).then(|| reply.json()["data"]["result"].take()).ok_or(reply.text())?;
            let value = |result: &Value| result["value"][1].as_str().unwrap().parse().unwrap();
            let values: Vec<f64> = results.as_array().unwrap().iter().map(value).collect();
            if is_sensible(&values) { Ok(()) } else { Err(format!("{query} gives {values:?}")) }
        })
        .await;
    }
}

fn read(path: &str) -> Value {
    parse_yaml(&std::fs::read_to_string(repository().join("deploy").join(path)).unwrap())
}

fn alerts() -> Vec<(String, String)> {
    let rules = read("monitoring/alerts.yaml")["groups"][0]["rules"].take();
    let text = |rule: &Value, key: &str| rule[key].as_str().unwrap().to_owned();
    rules.as_array().unwrap().iter().map(|rule| (text(rule, "alert"), text(rule, "expr"))).collect()
}

async fn converse(podpick: &Podpick, topics: std::ops::Range<usize>, turns: usize) {
    for topic in topics {
        let mut body = chat_body(topic, turns);
        body["stream"] = true.into();
        body["stream_options"] = json!({"include_usage": true});
        podpick.send(post(CHAT, body.to_string())).await;
    }
}

#[tokio::test]
#[ignore = "needs Prometheus: make test-monitoring"]
async fn the_dashboard_has_sensible_values_and_alerts_hold_only_when_they_should() {
    let pods = pods_with(2, Options { time_scale: 1.0, ..Options::default() });
    let mut pools = pool_of(&pods);
    pools["pools"][0]["objectives"] = json!({"batch": -1});
    let podpick = podpick().pools(pools).run(WORKERS).await;
    converse(&podpick, 0..4, 1).await;
    podpick.until(|status| status.total("outputTokens") == 16).await;
    let prometheus = Prometheus::scrape(&podpick);
    prometheus.until("podpick_served_total", |values| !values.is_empty()).await;
    for turns in 2..6 {
        converse(&podpick, 0..4, turns).await;
    }
    prometheus.until("sum(podpick_served_total)", |values| values == [20.0]).await;
    for (_, condition) in alerts() {
        prometheus.until(&condition, <[f64]>::is_empty).await;
    }
    for trigger in read("examples/scaled-object.yaml")["spec"]["triggers"].as_array().unwrap() {
        prometheus.until(trigger["metadata"]["query"].as_str().unwrap(), |values| values == [0.0]).await;
    }

    pods[0].set_fault(Fault::Status(500));
    let mut topic = 4;
    eventually(async || {
        topic += 1;
        converse(&podpick, topic..topic + 1, 1).await;
        let status = podpick.status().await;
        if status.endpoint(pods[0].address())["failing"] == true { Ok(()) } else { Err(status.0.to_string()) }
    })
    .await;
    for pod in &pods {
        pod.set_extra_load(9, 1);
    }
    podpick.until(|status| status.pool("llama")["saturated"] == true).await;
    assert_eq!(
        podpick.send(with_header(chat(0, 1), "x-llm-d-inference-objective", "batch")).await.status,
        429
    );
    podpick.write("pools.yaml", "pools: [");
    for (name, condition) in alerts() {
        let should_hold =
            ["PodpickPodUnhealthy", "PodpickShedding", "PodpickControllerErrors"].contains(&&*name);
        prometheus.until(&condition, |values| values.is_empty() != should_hold).await;
    }

    for panel in read("monitoring/dashboard.json")["panels"].as_array().unwrap() {
        let range = match panel["fieldConfig"]["defaults"]["unit"].as_str().unwrap() {
            "s" => 0.0001..=30.0,
            "percentunit" => 0.0..=1.0,
            _ => 0.0..=1e6,
        };
        for query in panel["targets"].as_array().unwrap() {
            let is_sensible =
                |values: &[f64]| !values.is_empty() && values.iter().all(|value| range.contains(value));
            prometheus.until(query["expr"].as_str().unwrap(), is_sensible).await;
        }
    }
}
