//! What the users of each release have stored or scripted still works: files, commands, flags and metrics.

use std::collections::BTreeSet;
use std::path::PathBuf;

use podpick_harness::client::{chat, send};
use podpick_harness::envoy::{Envoy, parse_yaml};
use podpick_harness::{free_address, helm, pods, repository};
use podpick_sim::Fault;
use serde_json::Value;

use crate::*;

pub const RELEASES: [&str; 2] = ["0.1.0", "0.2.0"];

fn stored(release: &str, name: &str) -> PathBuf {
    repository().join("tests/released").join(release).join(name)
}

pub fn read_stored(release: &str, name: &str) -> String {
    std::fs::read_to_string(stored(release, name)).unwrap()
}

/// Whether `new` has everything that `old` has. It may have further keys.
fn includes(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (_, Value::Object(old)) => old.iter().all(|(key, old)| includes(&new[key], old)),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| includes(new, old))
        }
        _ => new == old,
    }
}

#[test]
fn stored_files_are_read_as_their_release_read_them() {
    let files = [("pools.yaml", "pools.read.json"), ("plugin_config.json", "plugin_config.read.json")];
    for release in RELEASES {
        for (file, as_read) in files {
            let path = stored(release, file);
            let now = parse_yaml(&podpick().output(["check", "--print", path.to_str().unwrap()]).ok());
            let then = parse_yaml(&read_stored(release, as_read));
            assert!(includes(&now, &then), "{file} of {release} is now {now}");
        }
        let engines = podpick().output(["check", stored(release, "engines.yaml").to_str().unwrap()]).ok();
        assert!(engines.contains("ok, mappings for"), "{engines}");
    }
}

#[test]
fn the_examples_of_the_last_manual_still_open() {
    let examples: Vec<_> = std::fs::read_dir(stored("0.2.0", "examples")).unwrap().collect();
    assert_eq!(examples.len(), 7);
    for example in examples {
        let said = podpick().output(["check", example.unwrap().path().to_str().unwrap()]).ok();
        assert!(said.contains(": ok, "), "{said}");
    }
}

#[test]
fn stored_chart_values_still_render() {
    let pinned = format!("--set=envoyFilter.enabled=true,envoyFilter.sha256={}", "0a".repeat(32));
    for (release, file, expected) in [
        ("0.1.0", "values.yaml", "name: podpick\n"),
        ("0.2.0", "values.yaml", "name: podpick\n"),
        ("0.2.0", "values-gateways.yaml", "registry.example/podpick:1"),
        ("0.2.0", "values-picker.yaml", "metadata: {name: \"podpick-picker\""),
    ] {
        let values = format!("--values={}", stored(release, file).display());
        let token = "--set=auth.token=from-a-vault";
        let manifests = helm(&["template", "podpick", "deploy/helm/podpick", &values, &pinned, token]).ok();
        for part in ["kind: Deployment\n", "kind: Secret\n", "kind: EnvoyFilter\n", expected] {
            assert!(manifests.contains(part), "{file} of {release} gives no {part:?} in {manifests}");
        }
    }
}

#[tokio::test]
async fn a_stored_envoy_yaml_routes_with_the_new_module_and_controller() {
    for release in RELEASES {
        let pods = pods(3);
        let controller = podpick().pools(pool_of(&pods)).controller().await;
        let listen = free_address();
        let config = read_stored(release, "envoy.yaml")
            .replace("port_value: 8080", &format!("port_value: {}", listen.port()))
            .replace("port_value: 9002", &format!("port_value: {}", controller.address.port()));
        let module = send(controller.admin, get("/podpick.wasm")).await.ok().body;
        let _envoy = Envoy::start_with(&config, WORKERS, |_, folder| {
            std::fs::write(folder.join("podpick.wasm"), module).unwrap()
        })
        .await;
        controller.until(|status| status.is_current()).await;
        check_gateway(listen, &pods, &controller).await;
    }
}

/// Affinity, a fallback, and counts that reach the controller.
async fn check_gateway(gateway: SocketAddr, pods: &[Pod], controller: &Podpick) {
    let home = send(gateway, chat("otters", 1)).await.ok().pod();
    for turns in 2..6 {
        assert_eq!(send(gateway, chat("otters", turns)).await.ok().pod(), home);
    }
    pod_at(pods, home).set_fault(Fault::Status(503));
    assert_ne!(send(gateway, chat("otters", 6)).await.ok().pod(), home);
    pod_at(pods, home).set_fault(Fault::None);
    controller
        .until(|status| {
            ["served", "failed", "inFlight"].map(|field| status.total(field)) == [6, 1, 0]
                && status.total("promptTokens") > 0
        })
        .await;
}

#[test]
fn every_command_and_flag_of_the_last_release_is_still_known() {
    for line in read_stored("0.2.0", "commands.txt").lines() {
        let (flags, command): (Vec<_>, Vec<_>) = line.split(' ').partition(|word| word.starts_with("--"));
        podpick().output([&command[..], &["--help"]].concat()).ok();
        for flag in flags {
            // Help leaves some flags out. A flag that is known gets help, or a complaint about its value.
            let said = podpick().output([&command[..], &[flag, "--help"]].concat());
            assert!(!said.stderr.contains("unexpected argument"), "{command:?}: {}", said.stderr);
        }
    }
}

#[tokio::test]
async fn every_metric_and_label_of_the_last_release_is_still_there() {
    let pods = pods(1);
    let podpick = podpick().pools(pool_of(&pods)).run(1).await;
    podpick.send(chat("otters", 1)).await.ok();
    podpick
        .until(|status| {
            status.total("outputTokens") > 0 && status.endpoints().all(|pod| pod["load"].is_object())
        })
        .await;
    let page = send(podpick.admin, get("/metrics")).await.text();
    let now: BTreeSet<_> = page.lines().filter(|line| !line.starts_with('#')).map(name_and_labels).collect();
    let then = read_stored("0.2.0", "metrics.txt");
    let missing: Vec<_> = then.lines().filter(|line| !now.contains(*line)).collect();
    assert!(then.lines().count() > 40 && missing.is_empty(), "{missing:?} are not among {now:?}");
}

/// A sample without its value and without the values of its labels.
fn name_and_labels(sample: &str) -> String {
    sample.rsplit_once(' ').unwrap().0.split('"').step_by(2).collect()
}
