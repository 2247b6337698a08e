use podpick_harness::envoy::parse_yaml;
use podpick_harness::netns::isolated;
use podpick_harness::podpick::Finished;
use podpick_harness::{given, helm};
use serde_json::{Value, json};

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
        ("afinity.a=b", "afinity"),
        ("envoyFilter.gatways={a/gw}", "gatways"),
        ("image.digest=abc", "digest"),
    ] {
        assert!(try_template(&format!("auth.mode=mesh,{setting}"), &[]).error().contains(cause), "{setting}");
    }
    let in_vain = try_template("auth.existingSecret=mine,auth.revokePreviousTokens=true", &[]);
    assert!(in_vain.error().contains("cannot revoke what you list yourself"));
    let nowhere = try_template("auth.mode=mesh", &["--set-json=gatewayNamespaces=[]"]);
    assert!(nowhere.error().contains("no gateway could reach"));
    assert!(template("picker.services={a/one},picker.replicas=0", &[]).contains("replicas: 0"));
    template("image.repository=registry.test:5000/podpick", &[]);

    let notes = |setting: &str| {
        let settings = format!("--set=auth.mode=mesh,{setting}");
        helm(&["install", "podpick", CHART, "--dry-run=client", &settings]).ok()
    };
    assert!(!notes("envoyFilter.gateways={a/gw}").contains("WARNING"));
    for (setting, warning) in [
        ("envoyFilter.gateway=gw", "Did you mean envoyFilter.gateways?"),
        ("serviceMonitor.enabled=true", "networkPolicy.adminFrom"),
    ] {
        assert!(notes(setting).contains(warning), "{setting}");
    }
    assert!(
        crate::podpick().output(["render", "istio", "--rule=0"]).error().contains("NAMESPACE.HTTPROUTE.0")
    );
}

/// The objects of one kind that the chart gives for these values.
fn rendered(kind: &str, values: &Value) -> Vec<Value> {
    let text = template("picker.services={a/one,b/one}", &[&format!("--set-json={values}")]);
    text.split("\n---").filter(|part| part.contains(&format!("\nkind: {kind}\n"))).map(parse_yaml).collect()
}

#[test]
fn ordinary_values_reach_the_controller_and_the_pickers() {
    let digest = format!("sha256:{}", "0a".repeat(32));
    let extras = json!({
        "extraEnv": [{"name": "OWN", "value": "1"}],
        "extraVolumes": [{"name": "key", "secret": {"secretName": "key"}}],
        "extraVolumeMounts": [{"name": "key", "mountPath": "/etc/key"}],
    });
    let mut values = json!({
        "image": {"repository": "registry.test/podpick", "tag": "1", "digest": digest},
        "affinity": {"podAntiAffinity": {}},
        "priorityClassName": "high",
        "podAnnotations": {"team": "ml"},
        "topologySpreadConstraints": [{"maxSkew": 2, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}],
        "picker": extras,
    });
    values.as_object_mut().unwrap().extend(extras.as_object().unwrap().clone());
    let (own, plain) = (rendered("Deployment", &values), rendered("Deployment", &json!({})));
    assert_eq!(own.len(), 3);
    for (own, plain) in own.iter().zip(&plain) {
        let (pod, selector) = (&own["spec"]["template"]["spec"], &own["spec"]["selector"]);
        let container = &pod["containers"][0];
        assert_eq!(container["image"], format!("registry.test/podpick:1@{digest}"));
        assert!(pod["affinity"] == values["affinity"] && pod["priorityClassName"] == "high");
        assert_eq!(own["spec"]["template"]["metadata"]["annotations"]["team"], "ml");
        for (list, key) in [
            (&container["env"], "extraEnv"),
            (&pod["volumes"], "extraVolumes"),
            (&container["volumeMounts"], "extraVolumeMounts"),
        ] {
            assert!(list.as_array().unwrap().contains(&extras[key][0]), "{key}");
        }
        for (deployment, key) in [(own, "zone"), (plain, "kubernetes.io/hostname")] {
            let spread = &deployment["spec"]["template"]["spec"]["topologySpreadConstraints"][0];
            assert!(spread["topologyKey"] == key && spread["labelSelector"] == *selector, "{spread}");
        }
    }
    let whole = format!("podpick@{digest}");
    assert!(template(&format!("image.repository={whole}"), &[]).contains(&format!("image: \"{whole}\"\n")));
}

#[test]
fn a_picker_admits_no_other_tenant_and_admits_a_load_balancer_on_its_health_port_too() {
    let checker = json!({"ipBlock": {"cidr": "35.191.0.0/16"}});
    let policies = rendered("NetworkPolicy", &json!({"picker": {"from": [checker]}}));
    let rules =
        &policies.iter().find(|policy| policy["metadata"]["namespace"] == "a").unwrap()["spec"]["ingress"];
    assert_eq!(
        rules[0]["from"][0]["namespaceSelector"]["matchExpressions"][0]["values"],
        json!(["a", "default"])
    );
    assert_eq!(rules[1], json!({"ports": [{"port": 9002}, {"port": 9003}], "from": [checker]}));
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
            "monitoring.coreos.com/v1/PrometheusRule",
        ]);
        cluster
            .kubectl(&["label", "namespace", "podpick", "pod-security.kubernetes.io/warn=restricted"])
            .ok();
        for settings in [
            "replicas=2",
            "watchNamespaces={a,b},optIn=true,prometheusRule.enabled=true,auth.mode=mesh,picker.services={a/one}",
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
