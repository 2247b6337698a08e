//! Releases mix. The files that 0.1.0's users have stored still work, and so do its module and its controller.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use podpick_harness::client::{chat, send};
use podpick_harness::envoy::{Envoy, parse_yaml};
use podpick_harness::{free_address, given, helm, pods, repository};
use podpick_sim::Fault;
use serde_json::Value;

use crate::*;

pub fn stored(name: &str) -> PathBuf {
    repository().join("tests/released/0.1.0").join(name)
}

pub fn read_stored(name: &str) -> String {
    std::fs::read_to_string(stored(name)).unwrap()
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
    for (file, as_read) in
        [("pools.yaml", "pools.read.json"), ("plugin_config.json", "plugin_config.read.json")]
    {
        let now = parse_yaml(&podpick().output(["check", "--print", stored(file).to_str().unwrap()]).ok());
        assert!(includes(&now, &parse_yaml(&read_stored(as_read))), "{file} is now {now}");
    }
    let engines = podpick().output(["check", stored("engines.yaml").to_str().unwrap()]).ok();
    assert!(engines.contains("ok, mappings for"), "{engines}");
}

#[test]
fn stored_chart_values_still_render() {
    let values = format!("--values={}", stored("values.yaml").display());
    let filter = format!("--set=envoyFilter.enabled=true,envoyFilter.sha256={}", "0a".repeat(32));
    let manifests = helm(&[
        "template",
        "podpick",
        "deploy/helm/podpick",
        &values,
        &filter,
        "--set=auth.token=from-a-vault",
    ])
    .ok();
    for kind in ["Deployment", "Secret", "EnvoyFilter"] {
        assert!(manifests.contains(&format!("kind: {kind}\n")), "{manifests}");
    }
}

#[tokio::test]
async fn a_stored_envoy_yaml_routes_with_the_new_module_and_controller() {
    let pods = pods(3);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let listen = free_address();
    let config = read_stored("envoy.yaml")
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

fn old_podpick() -> Setup {
    Setup::new(given("PODPICK_RELEASED"))
}

/// An Envoy with the module and the bootstrap of `release`, in front of `controller`.
async fn gateway_of(release: Setup, controller: &Podpick) -> (Envoy, SocketAddr) {
    let (bootstrap, listen) = release.render_envoy(controller.address, &[]);
    (controller.start_gateway(&bootstrap, WORKERS).await, listen)
}

#[tokio::test]
#[ignore = "needs a build of 0.1.0: make test-upgrade"]
async fn a_module_of_one_release_works_with_the_controller_of_the_other() {
    for (controller, module) in [(podpick(), old_podpick()), (old_podpick(), podpick())] {
        let pods = pods(3);
        let controller = controller.pools(pool_of(&pods)).controller().await;
        let (_envoy, gateway) = gateway_of(module, &controller).await;
        check_gateway(gateway, &pods, &controller).await;

        controller.write("pools.yaml", pool_of(&pods[..1]));
        controller.until(|status| status.pool("llama")["ready"] == 1 && status.is_current()).await;
        assert_eq!(send(gateway, chat("comets", 1)).await.ok().pod(), pods[0].address());
    }
}

#[tokio::test]
#[ignore = "needs a build of 0.1.0: make test-upgrade"]
async fn a_conversation_keeps_its_pod_between_modules_of_both_releases_under_either_controller() {
    const TOPICS: usize = 8;
    for controller in [podpick(), old_podpick()] {
        let pods = pods(4);
        let controller = controller.pools(pool_of(&pods)).controller().await;
        let (_old_envoy, old) = gateway_of(old_podpick(), &controller).await;
        send(old, chat("first", 1)).await.ok();
        // Within two heartbeats of a gateway's first request, its Router may move to a worker. 0.1.0 loses the
        // requests that are under way at that moment, and nothing shows whether the move is still to come.
        tokio::time::sleep(Duration::from_secs(1)).await;
        let (_new_envoy, new) = gateway_of(podpick(), &controller).await;
        send(new, chat("first", 1)).await.ok();
        controller.until(|status| status.total("served") == 2).await;
        for (round, [first, second]) in [[old, new], [new, old]].into_iter().enumerate() {
            let mut homes = BTreeMap::new();
            for topic in round * TOPICS..(round + 1) * TOPICS {
                homes.insert(topic, send(first, chat(topic, 1)).await.ok().pod());
            }
            // Events are sent no later than the counts.
            controller.until(|status| status.total("served") == (2 + (2 * round + 1) * TOPICS) as u64).await;
            // Backwards, so that taking turns would not pass for affinity.
            for (topic, home) in homes.into_iter().rev() {
                assert_eq!(send(second, chat(topic, 2)).await.ok().pod(), home, "topic {topic}");
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs a build of 0.1.0: make test-upgrade"]
async fn every_metric_and_label_of_the_last_release_is_still_there() {
    let (pods, mut shapes) = (pods(1), Vec::new());
    for setup in [old_podpick(), podpick()] {
        let podpick = setup.pools(pool_of(&pods)).run(1).await;
        podpick.send(chat("otters", 1)).await.ok();
        podpick
            .until(|status| {
                status.total("outputTokens") > 0 && status.endpoints().all(|pod| pod["load"].is_object())
            })
            .await;
        let page = send(podpick.admin, get("/metrics")).await.text();
        // A sample's name and the names of its labels.
        let shape = |line: &str| line.rsplit_once(' ').unwrap().0.split('"').step_by(2).collect::<String>();
        shapes.push(BTreeSet::from_iter(page.lines().filter(|line| !line.starts_with('#')).map(shape)));
    }
    assert!(shapes[0].len() > 40, "{shapes:?}");
    assert_eq!(&shapes[0] - &shapes[1], BTreeSet::new());
}
