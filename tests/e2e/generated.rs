//! Files that are made by `podpick render` or the chart and checked in must not go stale. `make generate` rewrites them.

use podpick_harness::{helm, repository};
use podpick_wire::names::OWNED_HEADERS;

use crate::podpick;

const GENERATED: &[(&str, &[&str])] = &[
    ("envoy.yaml", &["render", "envoy"]),
    ("docs/configuration.md", &["render", "reference"]),
    ("schemas/plugin-config.json", &["render", "schema", "plugin-config"]),
    ("schemas/pools.json", &["render", "schema", "pools"]),
    ("schemas/engines.json", &["render", "schema", "engines"]),
];

#[test]
fn checked_in_files_are_what_the_binary_renders() {
    let rbac = helm(&[
        "template",
        "podpick",
        "deploy/helm/podpick",
        "--namespace=podpick",
        "--show-only=templates/rbac.yaml",
    ])
    .ok();
    let rendered = GENERATED.iter().map(|(name, command)| (*name, podpick().output(*command).ok()));
    let owned_headers = format!("{:#}\n", serde_json::json!(OWNED_HEADERS));
    let others =
        [("deploy/rbac.yaml", rbac), ("deploy/helm/podpick/files/owned-headers.json", owned_headers)];
    for (name, rendered) in rendered.chain(others) {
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
