use podpick_harness::envoy::parse_yaml;
use podpick_harness::netns::isolated;
use podpick_harness::podpick::Finished;
use podpick_harness::{given, helm};
use serde_json::Value;

use super::*;

const CHART: &str = "deploy/helm/podpick";

fn template(settings: &str, more: &[&str]) -> String {
    try_template(&format!("auth.token={},{settings}", "t".repeat(40)), more).ok()
}

fn try_template(settings: &str, more: &[&str]) -> Finished {
    helm(&[&["template", "podpick", CHART, "--namespace=podpick", "--set", settings], more].concat())
}

#[test]
fn without_a_cluster_the_output_is_stable_or_refused_with_what_to_set() {
    assert!(
        try_template("replicas=2", &[])
            .error()
            .contains("Set auth.existingSecret, auth.token or auth.mode=mesh")
    );
    for settings in ["auth.token=long-enough", "auth.existingSecret=mine", "auth.mode=mesh"] {
        assert_eq!(try_template(settings, &[]).ok(), try_template(settings, &[]).ok());
    }
}

#[test]
fn helm_refuses_what_the_filter_would_and_takes_what_the_filter_takes() {
    let with = |setting: &str| {
        try_template(&format!("auth.mode=mesh,envoyFilter.enabled=true,envoyFilter.{setting}"), &[])
    };
    for (setting, named) in [
        ("pluginConfig.maxEndpoint=3", "maxEndpoint"),
        ("pluginConfig.maxEndpoints=20", "maxEndpoints"),
        ("pluginConfig.maxEndpoints=many", "maxEndpoints"),
        ("pluginConfig.pools.llama.flowControl.timeout=5", "timeout"),
        ("pluginConfig.policy=weigthed", "policy"),
        ("sha256=abc", "sha256"),
        ("gateways={gw}", "gateways"),
        ("moduleUrl=https://modules.test/podpick.wasm", "needs envoyFilter.sha256"),
    ] {
        assert!(with(setting).error().contains(named), "{setting}");
    }
    with("pluginConfig.saturation.kvUsage=0.9,envoyFilter.pluginConfig.ignoreHeaders={priority}").ok();
}

#[test]
fn values_that_cannot_work_are_refused_or_warned_of() {
    for (setting, cause) in [
        ("picker.plian=true", "plian"),
        ("picker.services={a/my.picker}", "services"),
        ("picker.services={podpick/podpick}", "the controller's own Service"),
        ("image.repository=registry.test:5000/podpick:1", "image.tag"),
        ("gatewayNamespaces=null", "no gateway could reach"),
    ] {
        assert!(try_template(&format!("auth.mode=mesh,{setting}"), &[]).error().contains(cause), "{setting}");
    }
    assert!(template("picker.services={a/one},picker.replicas=0", &[]).contains("replicas: 0"));
    template("image.repository=registry.test:5000/podpick", &[]);

    let notes = |setting: &str| {
        let settings = format!("--set=auth.mode=mesh,{setting}");
        helm(&["install", "podpick", CHART, "--dry-run=client", &settings]).ok()
    };
    assert!(!notes("envoyFilter.gateways={a/gw}").contains("WARNING"));
    for (setting, warning) in [
        ("envoyFilter.gatways={a/gw}", "envoyFilter.gatways is not a setting"),
        ("envoyFilter.gateway=gw", "Did you mean envoyFilter.gateways?"),
        ("serviceMonitor.enabled=true", "networkPolicy.adminFrom"),
    ] {
        assert!(notes(setting).contains(warning), "{setting}");
    }
    assert!(
        crate::podpick().output(["render", "istio", "--rule=0"]).error().contains("NAMESPACE.HTTPROUTE.0")
    );
}

#[test]
fn with_a_pinned_module_the_controller_has_no_right_to_envoy_filters() {
    let gateways = "envoyFilter.gateways={a/gw}";
    let pinned = template(&format!("{gateways},envoyFilter.sha256={}", "0a".repeat(32)), &[]);
    for words in ["resources: [envoyfilters]", "--istio-gateway"] {
        assert!(template(gateways, &[]).contains(words) && !pinned.contains(words), "{words}");
    }
}

#[test]
fn the_chart_lints_and_the_api_server_accepts_its_output() {
    isolated(async {
        let cluster = Cluster::start().await;
        cluster.install_minimal_crds(&[
            "networking.istio.io/v1alpha3/EnvoyFilter",
            "security.istio.io/v1/PeerAuthentication",
            "security.istio.io/v1/AuthorizationPolicy",
            "monitoring.coreos.com/v1/ServiceMonitor",
        ]);
        cluster
            .kubectl(&["label", "namespace", "podpick", "pod-security.kubernetes.io/warn=restricted"])
            .ok();
        for settings in [
            "replicas=2",
            "picker.services={a/one,a/two,b/one},picker.plain=true,picker.pluginConfig.maxEndpoints=2",
            "envoyFilter.gateways={a/one,a/two,b/one},auth.revision=canary,podLabels.team=ml,forbidPoolRouting=true",
            "auth.mode=mesh,serviceMonitor.enabled=true,envoyFilter.enabled=true,envoyFilter.namespace=b",
            "replicas=1,watchNamespace=a,auth.existingSecret=mine,extraArgs={--scrape-interval=1s},networkPolicy.adminFrom[0].ipBlock.cidr=10.0.0.0/8",
        ] {
            helm(&["lint", "--strict", CHART, "--set", settings]).ok();
            cluster
                .apply_manifests(&template(settings, &[]), &["--dry-run=server", "--warnings-as-errors"])
                .ok();
        }
    });
}

#[test]
fn the_charts_own_arguments_and_token_start_a_controller_that_leads_under_its_rbac() {
    isolated(async {
        let cluster = Cluster::start().await;
        cluster.install_crds();
        cluster.apply_manifests(&template("watchNamespace=a", &[]), &[]).ok();
        let read = |args: &[&str]| {
            serde_json::from_str::<Value>(&cluster.kubectl(&[&["get", "--output=json"], args].concat()).ok())
                .unwrap()
        };
        let [ours, gateways] = ["podpick", "default"].map(|namespace| {
            read(&["secret/podpick-token", "--namespace", namespace])["data"]["token"].take()
        });
        assert!(ours == gateways && ours.as_str().unwrap().len() > 40);

        let container =
            read(&["deployment/podpick", "--namespace=podpick"])["spec"]["template"]["spec"]["containers"][0]
                .take();
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_podpick"));
        command.args(container["args"].as_array().unwrap().iter().map(|arg| arg.as_str().unwrap()));
        let process = podpick_harness::process::Process::start(
            command
                .env("KUBECONFIG", cluster.kubeconfig(CONTROLLER))
                .env("PODPICK_TOKEN", ours.as_str().unwrap()),
        );
        podpick_harness::eventually(async || {
            let probe = get(container["readinessProbe"]["httpGet"]["path"].as_str().unwrap());
            let reply = podpick_harness::client::try_send(([127, 0, 0, 1], 9090).into(), probe).await;
            if reply.is_ok_and(|reply| reply.status == 200) && process.log().contains("this replica leads") {
                Ok(())
            } else {
                Err(process.log())
            }
        })
        .await;
        assert!(!process.log().contains("forbidden"), "{}", process.log());
    });
}

#[test]
fn the_charts_envoy_filter_is_the_one_that_podpick_renders() {
    let parse = |text: String| {
        let mut filter = parse_yaml(&text);
        let config = &mut filter["spec"]["configPatches"][0]["patch"]["value"]["typed_config"]["config"]["configuration"]
            ["value"];
        *config = serde_json::from_str(config.as_str().unwrap()).unwrap();
        filter
    };
    let sha256 = "0a".repeat(32);
    let settings = format!(
        "envoyFilter.enabled=true,envoyFilter.sha256={sha256},envoyFilter.pluginConfig.maxBodyBytes=5000000"
    );
    let rendered = crate::podpick()
        .file("c", "maxBodyBytes: 5000000")
        .output(["render", "istio", "--config=c", "--sha256", &sha256])
        .ok();
    assert_eq!(parse(template(&settings, &["--show-only=templates/envoyfilter.yaml"])), parse(rendered));
}

#[test]
#[ignore = "needs Envoy Gateway's CRDs: make test-envoy-gateway ENVOY_GATEWAY_CRDS=folder"]
fn envoy_gateways_crds_accept_the_rendered_policies() {
    isolated(async {
        let cluster = Cluster::start().await;
        cluster.install_crds_from(&given("ENVOY_GATEWAY_CRDS"));
        for more in
            [&[][..], &["--module-url", &format!("oci://registry.test/podpick@sha256:{}", "0a".repeat(32))]]
        {
            let manifests =
                crate::podpick().output([&["render", "envoy-gateway", "--namespace=a"], more].concat()).ok();
            assert_eq!(cluster.apply_manifests(&manifests, &["--dry-run=server"]).ok().lines().count(), 4);
        }
    });
}
