//! `podpick import`: what it reads, and that its result routes as the EPP's config meant to.

use podpick_harness::client::chat;
use podpick_harness::kube::objects::object;
use podpick_harness::kube::{ADMIN, Cluster};
use podpick_harness::netns::isolated;
use podpick_harness::{given, pods};
use serde_json::{Value, json};

use crate::*;

struct Imported {
    config: Value,
    notes: String,
    /// It has exited with 0.
    is_alike: bool,
}

/// Imports a file, and checks the result.
fn import(content: impl ToString) -> Imported {
    let finished = podpick().file("epp.yaml", content).output(["import", "epp.yaml"]);
    let config = serde_json::from_str(&finished.stdout).expect(&finished.stderr);
    podpick().file("f", &config).output(["check", "f"]).ok();
    Imported { config, notes: finished.stderr, is_alike: finished.success }
}

/// A config with these profiles, each of which is a name and its plugins.
fn chain(profiles: &[(&str, &[&str])]) -> Value {
    let kinds: std::collections::BTreeSet<_> = profiles.iter().flat_map(|(_, kinds)| *kinds).collect();
    let profile = |(name, kinds): &(&str, &[&str])| json!({"name": name, "plugins": Value::from_iter(kinds.iter().map(|kind| json!({"pluginRef": kind})))});
    json!({
        "kind": "EndpointPickerConfig",
        "plugins": Value::from_iter(kinds.iter().map(|kind| json!({"type": kind}))),
        "schedulingProfiles": Value::from_iter(profiles.iter().map(profile)),
    })
}

/// The Helm values of llm-d's baseline guide, as far as they bear on routing.
pub fn baseline_values() -> Value {
    let config = chain(&[("default", &["prefix-cache-affinity-filter", "token-load-scorer"])]);
    json!({"router": {"epp": {"pluginsConfigFile": "own.yaml", "pluginsCustomConfig": {"own.yaml": config.to_string()}}}})
}

async fn assert_conversations_keep_their_pods(config: &Value) {
    let pods = pods(4);
    let podpick = podpick().pools(pool_of(&pods)).config(config).run(1).await;
    let mut homes = Vec::new();
    for topic in 0..6 {
        homes.push(podpick.send(chat(topic, 20)).await.ok().pod());
    }
    for (topic, home) in homes.into_iter().enumerate().rev() {
        assert_eq!(podpick.send(chat(topic, 21)).await.ok().pod(), home, "with {config}");
    }
}

#[test]
fn import_carries_over_what_it_can_and_lists_the_rest() {
    let source = json!({
        "kind": "EndpointPickerConfig",
        "featureGates": ["flowControl"],
        "flowControl": {"maxBytes": "1Gi", "defaultRequestTTL": "30s", "enableEviction": true},
        "plugins": [
            {"type": "prefix-cache-scorer", "name": "p", "parameters": {"matchLengthWeight": 1}},
            {"type": "load-aware-scorer"}, {"type": "kv-cache-utilization-scorer"}, {"type": "latency-scorer"},
            {"type": "label-selector-filter", "parameters": {"matchLabels": {"gpu": "h100"}}},
            {"type": "max-score-picker", "parameters": {"maxNumOfEndpoints": 2}},
            {"type": "prefix-based-pd-decider", "parameters": {"nonCachedTokens": 16}},
        ],
        "schedulingProfiles": [{"name": "default", "plugins": [
            {"pluginRef": "p", "weight": 2.5}, {"pluginRef": "load-aware-scorer"}, {"pluginRef": "label-selector-filter"},
        ]}],
    });
    let Imported { config, notes, is_alike } = import(&source);
    let pointers = [
        "/policy",
        "/scorers/prefix",
        "/scorers/queue",
        "/scorers/kv",
        "/selector/matchLabels/gpu",
        "/maxEndpoints",
        "/minPrefillTokens",
        "/flowControl/maxBytes",
        "/flowControl/timeoutMs",
    ];
    assert_eq!(
        json!(pointers.map(|pointer| config.pointer(pointer))),
        json!(["weighted", 2.5, 1.0, 0.0, "h100", 2, 16, 1 << 30, 30_000])
    );
    let named = [
        "load-aware-scorer became",
        "flowControl.enableEviction",
        "has its own queue",
        "podpick would behave differently",
        "matchLengthWeight of prefix-cache-scorer",
    ];
    assert!(
        !is_alike && notes.lines().count() == named.len() && named.iter().all(|words| notes.contains(words)),
        "{notes}"
    );
    let broken = source.to_string().replace(r#""name":"p""#, r#""name":"q""#);
    assert!(
        podpick()
            .file("f", broken)
            .output(["import", "f"])
            .error()
            .contains("plugin p, which is not defined")
    );
}

#[tokio::test]
async fn a_chain_that_keeps_affinity_by_a_filter_a_session_or_its_prefill_profile_still_does() {
    let load: &[&str] = &["active-request-scorer"];
    let results = [
        chain(&[("default", &["prefix-cache-affinity-filter", "token-load-scorer"])]),
        chain(&[("default", &["session-affinity-scorer", "queue-scorer"])]),
        chain(&[("prefill", &["prefix-cache-affinity-filter"]), ("decode", load)]),
        chain(&[("prefill", &["prefix-cache-scorer"]), ("decode", load)]),
        chain(&[("default", &["prefix-cache-scorer", "weighted-random-picker"])]),
    ]
    .map(import);
    assert!(results.iter().all(|result| result.is_alike && result.config == results[0].config));
    assert_conversations_keep_their_pods(&results[0].config).await;
}

#[tokio::test]
async fn admission_by_concurrency_gets_no_limit_on_the_queue_or_the_cache() {
    let mut source = json!({
        "kind": "EndpointPickerConfig",
        "featureGates": ["flowControl"],
        "plugins": [{"type": "concurrency-detector", "name": "c", "parameters": {"maxConcurrency": 132}}],
        "flowControl": {"saturationDetector": {"pluginRef": "c"}},
    });
    let Imported { config, is_alike, .. } = import(&source);
    assert!(is_alike && config["saturation"]["maxRequests"] == 132 && config["saturation"]["kvUsage"] == 1.0);
    let pods = pods(1);
    pods[0].set_extra_load(50, 0);
    let podpick = podpick().pools(pool_of(&pods)).config(config).run(1).await;
    podpick.until(|status| status.endpoint(pods[0].address())["load"]["waiting"] == 50).await;
    podpick.send(chat("otters", 1)).await.ok();

    source["flowControl"] = json!({});
    assert_eq!(
        import(&source).config["saturation"],
        Value::Null,
        "the EPP ignores a detector that is not named"
    );
}

#[test]
fn it_fails_for_what_would_route_otherwise_and_only_for_that() {
    let with = |kind, parameters: Value| {
        let mut source = chain(&[("default", &["queue-scorer", kind])]);
        let plugins = source["plugins"].as_array_mut().unwrap();
        plugins.iter_mut().find(|plugin| plugin["type"] == kind).unwrap()["parameters"] = parameters;
        import(source)
    };
    for (kind, parameters, how) in [
        ("topology-affinity-filter", json!({}), "differs: topology-affinity-filter"),
        ("edf-ordering-policy", json!({}), "differs: edf-ordering-policy"),
        ("concurrency-detector", json!({"maxConcurrency": 8}), "filters pods in a profile"),
        ("core-metrics-extractor", json!({"engineConfigs": []}), "--engines"),
        ("metrics-data-source", json!({"scheme": "https"}), "--metrics-tls"),
    ] {
        let result = with(kind, parameters);
        assert!(!result.is_alike && result.notes.contains(how), "{}", result.notes);
    }
    assert!(with("token-producer", json!({"modelName": "llama"})).is_alike);
    let tiered =
        with("approx-prefix-cache-producer", json!({"autoTune": false, "lruCapacityPerServer": 41_000}));
    assert!(tiered.is_alike && tiered.config["offloadTokens"] == 656_000);
}

#[test]
fn prefill_pods_stay_in_use_whether_a_threshold_or_a_label_filter_chose_them() {
    let with_filter = |labels: Value| {
        let mut source =
            chain(&[("prefill", &["queue-scorer"]), ("decode", &["label-selector-filter", "queue-scorer"])]);
        source["plugins"][0]["parameters"] = json!({"matchLabels": labels});
        source["plugins"]
            .as_array_mut()
            .unwrap()
            .push(json!({"type": "pd-profile-handler", "parameters": {"threshold": 0}}));
        import(source)
    };
    for (labels, is_alike) in [(json!({"llm-d.ai/role": "decode"}), true), (json!({"gpu": "h100"}), false)] {
        let result = with_filter(labels);
        assert_eq!(
            (&result.config["selector"], &result.config["minPrefillTokens"]),
            (&Value::Null, &json!(1))
        );
        assert_eq!(result.is_alike, is_alike, "{}", result.notes);
    }
}

/// The EPP's Deployment and its ConfigMap, which has two configs that it does not use.
fn manifests() -> [Value; 2] {
    let mut map = object("v1", "ConfigMap", "a/llama-epp");
    let [own, other] = ["kv-cache-utilization-scorer", "queue-scorer"]
        .map(|kind| chain(&[("default", &[kind])]).to_string());
    map["data"] = json!({"default-plugins.yaml": other, "payload-agnostic.yaml": other, "own.yaml": own});
    let container = json!({
        "name": "epp", "image": "epp", "args": ["--pool-name", "llama", "--config-file", "/config/own.yaml"],
        "volumeMounts": [{"name": "plugins", "mountPath": "/config"}],
    });
    let pod = json!({"containers": [container], "volumes": [{"name": "plugins", "configMap": {"name": "llama-epp"}}]});
    let (mut deployment, labels) = (object("apps/v1", "Deployment", "a/llama-epp"), json!({"app": "epp"}));
    deployment["spec"] = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    [deployment, map]
}

#[test]
fn it_reads_a_config_map_manifests_and_helm_values_and_writes_for_one_pool() {
    let [deployment, map] = manifests();
    let list = json!({"kind": "List", "items": [deployment, map]});
    for text in [map.to_string(), format!("---\n{deployment}\n---\n{map}\n"), list.to_string()] {
        assert_eq!(import(text).config["scorers"]["kv"], 1.0);
    }
    let error = podpick().file("f", deployment).output(["import", "f"]).error();
    assert!(error.contains("in the ConfigMap llama-epp. Give that too"), "{error}");

    assert_eq!(import("router:\n  modelServers: {protocol: http}\n").config["policy"], "weighted");
    assert_eq!(import("router: {modelServers: {protocol: gRPC}}").config["parsers"], json!(["vllm-grpc"]));
    assert!(!import("router: {latencyPredictor: {enabled: true}}").is_alike);
    let files = podpick()
        .file("base", "router: {epp: {pluginsConfigFile: own.yaml}}")
        .file("guide", baseline_values());
    assert!(files.output(["import", "base"]).error().contains("Give all the values files"));
    let for_one = files.output(["import", "base", "guide", "--pool=a/llama"]).ok();
    assert_eq!(
        serde_json::from_str::<Value>(&for_one).unwrap(),
        json!({"pools": {"a/llama": {"minPrefillTokens": 0}}})
    );
}

#[test]
fn it_reads_the_running_epps_deployment() {
    isolated(async {
        let cluster = Cluster::start().await;
        for manifest in manifests() {
            cluster.apply(manifest).await;
        }
        let setup = podpick().env("KUBECONFIG", cluster.kubeconfig(ADMIN).display());
        let config: Value =
            serde_json::from_str(&setup.output(["import", "--deployment=a/llama-epp"]).ok()).unwrap();
        assert_eq!((&config["scorers"]["kv"], &config["scorers"]["queue"]), (&json!(1.0), &json!(0.0)));
        assert!(
            setup.output(["import", "--deployment=a/typo"]).error().contains("there is no Deployment typo")
        );
    });
}

#[tokio::test]
#[ignore = "needs a folder of EndpointPickerConfig files: make test-import EPP_CONFIGS=folder"]
async fn upstream_configs_keep_their_affinity_and_each_plugin_that_is_left_behind_is_named() {
    let paths = std::fs::read_dir(given("EPP_CONFIGS")).unwrap().map(|entry| entry.unwrap().path());
    let texts: Vec<_> = paths
        .filter(|path| path.extension().is_some_and(|kind| kind == "yaml"))
        .map(|path| std::fs::read_to_string(path).unwrap())
        .collect();
    assert!(!texts.is_empty());
    for text in texts {
        let Imported { config, notes, is_alike } = import(&text);
        assert_eq!(text.contains("- flowControl"), config["flowControl"].is_object(), "{text}");
        for (unsupported, matters) in [
            ("token-producer", false),
            ("dcgm-extractor", false),
            ("encode-filter", true),
            ("topology-affinity-scorer", true),
            ("probabilistic-admitter", true),
        ] {
            let has_it = text.contains(&format!("type: {unsupported}"));
            assert_eq!(has_it, notes.contains(unsupported), "{text}\n{notes}");
            assert!(!(has_it && matters && is_alike), "{text}\n{notes}");
        }
        if text.contains("pluginRef: prefix-cache-") || text.contains("pluginRef: session-affinity-") {
            assert_conversations_keep_their_pods(&config).await;
        }
    }
}
