//! `podpick check` and `podpick import`.

use podpick_harness::given;
use serde_json::{Value, json};

use crate::*;

const POOLS: &str = "pools:
  - name: llama
    endpoints:
      - 127.0.0.1:8001
      - {address: \"127.0.0.1:8002\", name: pod-b, labels: {llm-d.ai/role: prefill}}
    objectives: {chat: 10, batch: -1}
    rewrites:
      - matches: [{model: {value: llama}}]
        targets: [{modelRewrite: llama-3-8b, weight: 3}]
";
const CONFIG: &str = "{\n  \"maxEndpoints\": 2,\n  \"saturation\": {\"kvUsage\": 0.5}\n}\n";

fn check(content: impl ToString) -> podpick_harness::podpick::Finished {
    podpick().file("f", content).output(["check", "--print", "f"])
}

#[test]
fn files_as_people_save_them_read_as_clean_ones_do() {
    for clean in [POOLS, CONFIG] {
        let expected = check(clean).ok();
        for saved in [
            format!("\u{feff}{clean}"),
            clean.replace('\n', "\r\n"),
            format!("# why\n{}", clean.replace('\n', "  # note\n")),
            clean
                .replace(": 2,", ": \"2\",")
                .replace("0.5", "'0.5'")
                .replace(": 10", ": \"10\"")
                .replace(": 3}", ": '3'}"),
            clean.replace("- 127.0.0.1:8001", "- http://127.0.0.1:8001/\n      - 127.0.0.1:8001"),
        ] {
            assert_eq!(check(&saved).ok(), expected, "{saved}");
        }
    }
}

#[test]
fn check_points_at_the_line_and_suggests_the_key() {
    for (content, expected) in [
        (POOLS.replace("modelRewrite", "modelRewrte"), ["f: line 9", "unknown field `modelRewrte`"]),
        (POOLS.replace("pools:", "pool:"), ["f: line 1", "unknown field `pool`"]),
        (POOLS.replace("weight: 3", "weight: 0"), ["f: line 9", "from 1 to 1000000"]),
        (CONFIG.replace("kvUsage", "kvusage"), ["f: line 3", "unknown field `kvusage`"]),
        (CONFIG.replace("0.5", "80"), ["f: line 3", "from 0 to 1"]),
        ("engines:\n- {name: a, waiting: ['a b']}".into(), ["f: line 2", "is not of the form"]),
    ] {
        let error = check(content).error();
        assert!(expected.iter().all(|words| error.contains(words)), "{error}");
    }
}

/// Imports a file, checks the result, and returns it with the notes.
fn import(content: impl ToString) -> (Value, String) {
    let finished = podpick().file("epp.yaml", content).output(["import", "epp.yaml"]);
    let notes = finished.stderr.clone();
    let config = finished.ok();
    check(&config).ok();
    (serde_json::from_str(&config).unwrap(), notes)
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
    let (config, notes) = import(&source);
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
        "latency-scorer",
        "matchLengthWeight of prefix-cache-scorer",
    ];
    assert!(
        notes.lines().count() == named.len() && named.iter().all(|words| notes.contains(words)),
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

#[test]
#[ignore = "needs a folder of EndpointPickerConfig files: make test-import EPP_CONFIGS=folder"]
fn upstream_configs_import_and_each_plugin_that_is_left_behind_is_named() {
    let paths = std::fs::read_dir(given("EPP_CONFIGS")).unwrap().map(|entry| entry.unwrap().path());
    let texts: Vec<_> = paths
        .filter(|path| path.extension().is_some_and(|kind| kind == "yaml"))
        .map(|path| std::fs::read_to_string(path).unwrap())
        .collect();
    assert!(!texts.is_empty());
    for text in texts {
        let (config, notes) = import(&text);
        assert_eq!(text.contains("- flowControl"), config["flowControl"].is_object(), "{text}");
        for unsupported in [
            "token-producer",
            "encode-filter",
            "dcgm-extractor",
            "topology-affinity-scorer",
            "probabilistic-admitter",
        ] {
            assert_eq!(
                text.contains(&format!("type: {unsupported}")),
                notes.contains(unsupported),
                "{text}\n{notes}"
            );
        }
    }
}
