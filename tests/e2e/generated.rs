//! Files that are made by `podpick render` or the chart and checked in must not go stale. `make generate` rewrites them.

use podpick_harness::{helm, repository};

use crate::podpick;

/// The real module's hash changes with every build.
const SHA256: &str = "--sha256=0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a";
const POOLS: &str = "
pools:
- {name: plain, endpoints: ['10.0.0.1:8000']}
- {name: secure, appProtocol: kubernetes.io/h2c, tls: {caFile: ca.pem, serverName: pods}, endpoints: ['10.0.0.2:8000']}
";

const GENERATED: &[(&str, &[&str])] = &[
    ("envoy.yaml", &["render", "envoy"]),
    ("docs/configuration.md", &["render", "reference"]),
    ("schemas/plugin-config.json", &["render", "schema", "plugin-config"]),
    ("schemas/pools.json", &["render", "schema", "pools"]),
    ("schemas/engines.json", &["render", "schema", "engines"]),
    ("deploy/helm/podpick/values.schema.json", &["render", "chart-schema"]),
    ("deploy/helm/podpick/templates/_patches.tpl", &["render", "chart-patches"]),
    ("tests/snapshots/istio.yaml", &["render", "istio", SHA256]),
    ("tests/snapshots/istio-native.yaml", &["render", "istio", "--module=native", "--retry-taken"]),
    ("tests/snapshots/envoy-gateway.yaml", &["render", "envoy-gateway", SHA256]),
    (
        "tests/snapshots/envoy-original-dst.yaml",
        &["render", "envoy", "--original-dst", "--controller=podpick:9002", "--listen=[::]:80"],
    ),
    (
        "tests/snapshots/envoy-pools.yaml",
        &[
            "render",
            "envoy",
            "--module=native",
            "--pools=pools",
            "--config=config",
            "--tls-cert=c.pem",
            "--tls-key=k.pem",
        ],
    ),
];

#[test]
fn checked_in_files_are_what_the_binary_renders() {
    let rbac = helm(&[
        "template",
        "podpick",
        "deploy/helm/podpick",
        "--namespace=podpick",
        "--set=auth.existingSecret=any",
        "--show-only=templates/rbac.yaml",
    ])
    .ok();
    let alerts = std::fs::read_to_string(repository().join("deploy/monitoring/alerts.yaml")).unwrap();
    let podpick = podpick().file("pools", POOLS).file("config", "accessLog: true");
    let rendered = GENERATED.iter().map(|(name, command)| (*name, podpick.output(*command).ok()));
    for (name, rendered) in
        rendered.chain([("deploy/rbac.yaml", rbac), ("deploy/helm/podpick/files/alerts.yaml", alerts)])
    {
        let path = repository().join(name);
        if std::env::var_os("PODPICK_REGENERATE").is_some() {
            std::fs::write(&path, &rendered).unwrap();
        }
        assert!(
            std::fs::read_to_string(&path).is_ok_and(|text| text == rendered),
            "{name} is stale: run `make generate`"
        );
    }
}
