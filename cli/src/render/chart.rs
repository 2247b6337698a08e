//! The schema of the Helm chart's values, by which Helm refuses a mistyped key, and a bad plugin_config before a gateway sees it.

use schemars::Schema;
use schemars::transform::{RecursiveTransform, Transform};
use serde_json::{Value, json};

use super::reference::{self, Kind};

pub fn values_schema() -> Value {
    let mut config = reference::schema(Kind::PluginConfig);
    RecursiveTransform(allow_what_the_filter_reads).transform(&mut config);
    let mut config = config.to_value();
    config["type"] = json!(["object", "null"]);
    let namespace = "[a-z0-9]([-a-z0-9]*[a-z0-9])?";
    let names = |name: &str| {
        let item = json!({"type": "string", "pattern": format!("^{namespace}/{name}$")});
        json!({"type": "array", "uniqueItems": true, "items": item})
    };
    let token = json!({"type": "string", "pattern": "^([!-~]{8,})?$"});
    let (any, list, map) =
        (json!({}), json!({"type": ["array", "null"]}), json!({"type": ["object", "null"]}));
    let (flag, count) = (json!({"type": "boolean"}), json!({"type": "integer", "minimum": 0}));
    let mut schema = section(json!({
        "image": section(json!({
            "repository": any, "tag": any, "pullPolicy": any, "pullSecrets": list,
            "digest": {"type": "string", "pattern": "^(sha256:[0-9a-f]{64})?$"},
        })),
        "auth": section(json!({
            "mode": {"enum": ["token", "mesh"]}, "token": token, "existingSecret": any, "revision": any,
            "previousTokens": {"type": ["array", "null"], "items": token}, "revokePreviousTokens": flag,
        })),
        "networkPolicy": section(json!({"enabled": any, "adminFrom": list})),
        "envoyFilter": section(json!({
            "gateways": names("[a-z0-9]([-a-z0-9.]*[a-z0-9])?"),
            "sha256": {"type": "string", "pattern": "^([0-9a-fA-F]{64})?$"},
            "pluginConfig": config, "moduleUrl": any, "enabled": any, "gateway": any, "namespace": any,
        })),
        "picker": section(json!({
            "services": names("[a-z]([-a-z0-9]*[a-z0-9])?"),
            "replicas": count, "plain": flag, "pluginConfig": config, "resources": any, "from": list,
            "extraArgs": list, "extraEnv": list, "extraVolumes": list, "extraVolumeMounts": list,
        })),
        "serviceMonitor": section(json!({"enabled": any, "labels": map})),
        "prometheusRule": section(json!({"enabled": flag, "labels": map})),
    }));
    for (keys, kind) in [
        // Helm gives a subchart `global`, and its parent usually turns it on with `enabled`.
        (
            "global enabled replicas watchNamespace forbidPoolRouting clusterDomain platformAssignsUser priorityClassName",
            &any,
        ),
        ("watchNamespaces gatewayNamespaces tolerations topologySpreadConstraints", &list),
        ("extraArgs extraEnv extraVolumes extraVolumeMounts", &list),
        ("resources podLabels podAnnotations nodeSelector affinity", &map),
        ("optIn", &flag),
    ] {
        for key in keys.split(' ') {
            schema["properties"][key] = kind.clone();
        }
    }
    // The latest that Helm 3 knows.
    schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    schema
}

fn section(properties: Value) -> Value {
    json!({"type": "object", "additionalProperties": false, "properties": properties})
}

/// The filter also takes quoted numbers and booleans, and one older name.
fn allow_what_the_filter_reads(schema: &mut Schema) {
    let Some(members) = schema.as_object_mut() else { return };
    members.retain(|key, _| !["$schema", "default", "description", "format"].contains(&key.as_str()));
    if let Some(Value::Array(names)) = members.get_mut("enum")
        && names.contains(&json!("objective"))
    {
        names.push(json!("priority"));
    }
    let mut types = match members.get("type") {
        Some(Value::Array(types)) => types.clone(),
        one => one.into_iter().cloned().collect(),
    };
    let quoted = match types.first().and_then(Value::as_str) {
        Some("integer" | "number") => "^ *[-+]?[0-9.][-+0-9.eE]* *$",
        Some("boolean") => "^ *([tT][rR][uU][eE]|[fF][aA][lL][sS][eE]) *$",
        _ => return,
    };
    types.push(json!("string"));
    members.insert("type".to_owned(), types.into());
    members.insert("pattern".to_owned(), quoted.into());
}

#[cfg(test)]
mod tests {
    use podpick_wire::config::PluginConfig;

    use super::*;

    /// Checks each number within `schema`, and returns how many there were. `wrap` puts a value in its place.
    fn check_ranges(schema: &Value, wrap: &dyn Fn(Value) -> Value) -> usize {
        let is_read = |number: f64| PluginConfig::parse(wrap(json!(number)).to_string().as_bytes()).is_ok();
        if let Some(least) = schema["minimum"].as_f64() {
            let most = schema["maximum"].as_f64().unwrap();
            assert_eq!(
                [least - 1.0, least, most, most + 1.0].map(is_read),
                [false, true, true, false],
                "{}",
                wrap(json!(0))
            );
            return 1;
        }
        let mut children: Vec<_> = schema["properties"].as_object().into_iter().flatten().collect();
        let any_name = "name".to_owned();
        children.extend(schema.get("additionalProperties").map(|values| (&any_name, values)));
        children.into_iter().map(|(key, child)| check_ranges(child, &|value| wrap(json!({key: value})))).sum()
    }

    #[test]
    fn every_range_in_the_schema_is_the_one_that_the_filter_enforces() {
        assert!(check_ranges(reference::schema(Kind::PluginConfig).as_value(), &|value| value) > 20);
    }
}
