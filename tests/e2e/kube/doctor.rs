//! What `podpick doctor` says of sound installs and of broken ones.

use podpick_harness::kube::ADMIN;
use podpick_harness::kube::gateway_api::{envoy_filter, gateway_pod, route, to_pool};
use podpick_harness::kube::objects::{pod, pool_behind};
use podpick_harness::netns::{ipv4, isolated};
use podpick_harness::podpick::Finished;
use serde_json::json;

use super::life_cycle::{cluster_with_a_gateway, until_rendered_as};
use super::*;
use crate::podpick;

const EXT_PROC: &str = "envoy.filters.http.ext_proc";

fn doctor(cluster: &Cluster, args: &[&str]) -> Finished {
    podpick().env("KUBECONFIG", cluster.kubeconfig(ADMIN).display()).output([&["doctor"], args].concat())
}

#[test]
fn doctor_finds_each_obstacle_and_says_what_to_do() {
    isolated(async {
        let cluster = cluster_with_a_gateway().await;
        let doctor = |args: &[&str]| doctor(&cluster, args);
        cluster.apply_with_status(gateway_pod("a/gw-1", ipv4(51))).await;
        cluster.apply(envoy_filter("a/body-router", "INSERT_FIRST", "", EXT_PROC)).await;
        let before = doctor(&[]).ok();
        for words in
            ["it cannot be asked", "it runs Istio 1.31", "which podpick leaves alone", "it is on the EPP"]
        {
            assert!(before.contains(words), "{before}");
        }

        cluster.install_chart("envoyFilter.gateways={a/gw}").ok();
        let controller = cluster.start_release_pod(podpick(), ipv4(40)).await;
        until_rendered_as(&cluster, "{}", &["--rule=a.llm.1"]).await;
        let mut old = gateway_pod("a/gw-0", ipv4(50));
        old["spec"]["containers"][0]["image"] = json!("registry.test:5000/proxyv2:1.27.3");
        old["spec"]["containers"][0]["resources"] = json!({"limits": {"memory": "1Gi"}});
        cluster.apply_with_status(old).await;
        cluster.apply(route("a/lost", &[("/lost", &[to_pool("mistral")])])).await;
        cluster.apply(envoy_filter("a/tuning", "MERGE", EXT_PROC, EXT_PROC)).await;
        cluster.apply_with_status(pod("a/llama-0", "llama", ipv4(1))).await;
        cluster.kubectl(&["label", "namespace/a", "istio.io/dataplane-mode=ambient"]).ok();
        cluster
            .kubectl(&[
                "patch",
                "-na",
                "secret/podpick-token",
                "-p",
                r#"{"stringData": {"token": "another"}}"#,
            ])
            .ok();
        let after = doctor(&["--admin", &controller.admin.to_string(), "--gateway=a/gw", "--gateway=b/typo"]);
        let lines: Vec<_> = after.stdout.lines().collect();
        assert!(!after.success && after.stdout.contains("0 of its 2 ready pods"), "{after:?}");
        for (verdict, finding, advice) in [
            ("problem", "it runs Istio 1.27", "Upgrade to 1.28"),
            ("warning", "memory limit of 1Gi", "Raise it"),
            ("problem", "another token than the controller", "restart the pods"),
            ("problem", "ambient mode", "dataplane-mode=none"),
            ("problem", "the pool a/mistral, which the controller does not know", "watchNamespace"),
            ("problem", "a/tuning changes the EPP's filter", "Delete its MERGE patch"),
            ("problem", "gw-1 is not connected", "annotate"),
            ("problem", "it does not exist", "kubectl get gateways"),
        ] {
            let is_it = |pair: &[&str]| {
                pair[0].contains(verdict) && pair[0].contains(finding) && pair[1].contains(advice)
            };
            assert!(lines.windows(2).any(is_it), "no {finding} in {}", after.stdout);
        }
    });
}

#[test]
fn a_sound_picker_passes_and_the_loss_of_it_or_of_the_controller_fails_in_plain_words() {
    isolated(async {
        let cluster = cluster_with_a_gateway().await;
        let mut without_token = gateway_pod("a/gw-0", ipv4(50));
        without_token["spec"]["containers"][0]["env"] = json!([]);
        cluster.apply_with_status(without_token).await;
        cluster.kubectl(&["label", "namespace/a", "istio.io/dataplane-mode=ambient"]).ok();
        cluster.apply_with_status(pod("a/llama-0", "llama", ipv4(1))).await;
        cluster.kubectl(&["label", "-na", "pod/llama-0", "istio.io/dataplane-mode=none"]).ok();
        cluster.apply(pool_behind("a/llama", "picker")).await;
        cluster.install_chart("picker.services={a/picker}").ok();
        let mut controller = cluster.start_release_pod(podpick(), ipv4(40)).await;
        let mut picker = cluster.start_release_picker(podpick(), "a", controller.address).await;
        controller.until(|status| status.is_current() && status.pool("llama")["pickerLost"] == false).await;
        let admin = format!("--admin={}", controller.admin);
        let sound = doctor(&cluster, &[&admin]).ok();
        assert!(
            sound.contains("a/llama is on podpick, by the picker") && !sound.contains("warning"),
            "{sound}"
        );

        picker.process.signal(nix::sys::signal::Signal::SIGKILL);
        controller.until(|status| status.pool("llama")["pickerLost"] == true).await;
        let without_picker = doctor(&cluster, &[&admin]);
        controller.process.stop();
        for (broken, words) in [
            (without_picker, "none of that one's pods is connected"),
            (doctor(&cluster, &[&admin]), "it does not answer at"),
            (doctor(&cluster, &[]), "it is installed, and none of its pods is ready"),
            (doctor(&cluster, &["--release=podpick/other"]), "there is no controller podpick/other"),
        ] {
            assert!(
                !broken.success && broken.stdout.contains(words) && !broken.stdout.contains('{'),
                "{broken:?}"
            );
        }
    });
}
